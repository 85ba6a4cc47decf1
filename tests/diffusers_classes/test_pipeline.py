"""SDE bridges in the pipeline, and the saved format."""

import json
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch.distributions import Normal, StudentT
from torch.testing import assert_close

import torchsde_degenerate as td
from examples import fashion
from tests.diffusers_classes.hub import stand_in
from tests.helpers import ROOT, TS, bistable, euler_fit, first, fit, on_grid, oscillator, python, rng, whole
from tests.test_fitting import Own

Pipeline = td.DegenerateBridgePipeline
FIXTURE = ROOT / "tests" / "fixtures" / "format-1"


@pytest.fixture(scope="module")
def bridge():
    return fit(bistable(), 0.5, TS, whole, steps=300)


@pytest.fixture
def saved(bridge, tmp_path):
    Pipeline.from_bridge(bridge).save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def load(folder, **changes):
    return Pipeline.from_pretrained(folder, **{"sde": bistable(), "observe": whole} | changes)


def paths(pipe, y=-1.0):
    return pipe(y, 4, generator=rng()).paths


def test_pipeline_samples_as_the_bridge_does(bridge):
    pipe, steps = Pipeline.from_bridge(bridge), []
    assert torch.equal(paths(pipe), bridge.sample(-1.0, 4, generator=rng()).xs)
    output = pipe(
        [[-1], [1]], 3, output_type="np", callback_on_step_end=lambda pipe, i, t, seen: steps.append(i)
    )
    assert output.paths[-1, :, 0].round(4).tolist() == [-1] * 3 + [1] * 3 and steps == list(range(20))
    assert torch.equal(
        pipe(-1.0, 2, generator=[rng(1), rng(2)]).paths[:, 1:], pipe(-1.0, generator=rng(2)).paths
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "code, data",
    [
        ({"reach": lambda x: x[:, 0] - 1, "stay": lambda x: x[:, 0] + 1, "toward": lambda x: x[:, 0]}, {}),
        ({"observe": whole}, {"at": [0.5, 1.0], "y": [0.2, 0.8], "noise_std": 0.2}),
    ],
    ids=["path", "series"],
)
def test_a_pipeline_holds_any_condition(code, data, tmp_path):
    bridge = td.fit(bistable(), 0.5, TS, **code, **data, steps=5, seed=0, progress=False)
    Pipeline.from_bridge(bridge).save_pretrained(tmp_path)
    pipe = Pipeline.from_pretrained(tmp_path, sde=bistable(), **code)
    output, expected = pipe(num_samples=4, generator=rng()), bridge.sample(num_samples=4, generator=rng())
    assert_close([output.paths, output.reached_at], [expected.xs, expected.reached_at], atol=0, rtol=0)
    assert torch.equal(pipe(None, 2, generator=[rng(1), rng(2)]).paths[:, 1:], pipe(generator=rng(2)).paths)
    assert len(pipe(num_inference_steps=10).paths) == 11


def test_another_number_of_steps_gives_that_chain(bridge):
    x = Pipeline.from_bridge(bridge)(-1.0, 4000, 10).paths
    mean, sd, _ = on_grid(bistable(), 0.5, TS[::2], 5, y=-1.0)
    assert len(x) == 11 and abs(x[5].mean() - mean) < 0.1 * sd


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_to_moves_the_sde_and_keeps_the_law(dtype, device):
    sde = oscillator()
    pipe = Pipeline.from_bridge(fit(sde, [0, 0], TS, first, steps=50)).to(device, dtype)
    output = pipe(1.0, 4000)
    assert sde.A.dtype == output.paths.dtype == torch.promote_types(dtype, torch.float32)
    assert torch.equal(output.ts, TS) and output.paths.device == device
    assert abs(output.log_likelihood - sde.conditioned([0, 0], TS, 10, [[1, 0]], [1.0])[2]) < 0.02


@pytest.mark.slow
@settings(max_examples=12)
@given(
    dtype=st.sampled_from([torch.float32, torch.float64]),
    observe=st.sampled_from([whole, lambda x: x > 0, lambda x: x**3 + x]),
    kind=st.sampled_from(["plain", "tuned", "noisy", "likelihood", "random", "own", "outside"]),
)
def test_save_and_load_is_exact(tmp_path_factory, dtype, observe, kind):
    x0, ts, code, folder = torch.tensor([0.5], dtype=dtype), TS[::2], {}, tmp_path_factory.mktemp("model")
    if kind == "random":
        code["x0"] = x0 = Normal(x0, 0.2)
    if kind == "likelihood":
        code["likelihood"] = lambda g: StudentT(5, g, 0.5)
    if kind == "outside":
        some = bistable().record(x0.expand(9, 1), ts)
        bridge = td.Bridge.from_control(
            td.ControlNetwork.from_paths(some, some.xs[-1]), bistable(), x0, ts, observe
        )
    else:
        options = {"tuned": {"y": 1}, "noisy": {"noise_std": 0.2}, "own": {"network": Own()}}.get(kind, {})
        bridge = euler_fit(
            bistable(), x0, ts, observe, steps=10, likelihood=code.get("likelihood"), **options
        )
    pipe = Pipeline.from_bridge(bridge)
    pipe.save_pretrained(folder)
    loaded = load(folder, observe=observe, **code, **({"network": Own()} if kind == "own" else {}))
    assert torch.equal(paths(loaded, 1), paths(pipe, 1)) and loaded.bridge.losses == bridge.losses
    assert {path.suffix for path in folder.rglob("*") if path.is_file()} == {".json", ".safetensors"}


@pytest.mark.slow
def test_a_fresh_process_gives_the_same_bits(tmp_path):
    sde = Pipeline.from_bridge(fit(bistable(), torch.tensor([0.5]).double(), TS, whole, steps=20))
    images = Pipeline.from_pretrained(fashion.MODEL).to(torch.float64)
    sde.save_pretrained(tmp_path / "sde")
    images.save_pretrained(tmp_path / "images")
    code = """
import sys, torch, torchsde_degenerate as td
from tests.helpers import bistable, rng, whole
load = td.DegenerateBridgePipeline.from_pretrained
print(load(sys.argv[1], sde=bistable(), observe=whole)(-1.0, 4, generator=rng()).paths.tolist())
print(load(sys.argv[2])(torch.zeros(28, 28), 1, 2, rng(), "pt").images.tolist())
"""
    expected = [paths(sde).tolist(), images(torch.zeros(28, 28), 1, 2, rng(), "pt").images.tolist()]
    assert [
        *map(json.loads, python("-c", code, tmp_path / "sde", tmp_path / "images").splitlines())
    ] == expected


def test_the_released_format_opens():
    """The folder is never written again: every later release must open it."""
    expected, bridge = load_file(FIXTURE / "expected.safetensors"), load(FIXTURE).bridge
    assert_close(
        bridge.control(expected["t"], expected["x"], expected["y"]), expected["u"], atol=1e-4, rtol=1e-4
    )
    samples = bridge.sample(-1.0, 4000)
    assert (
        abs(samples.log_likelihood - on_grid(bistable(), 0.5, TS, 10, y=-1.0, euler=True)[2]) < 0.05
        and samples.ess > 0.65
    )


def test_missing_or_changed_code_is_named(saved):
    for changes, message in [
        ({"sde": None}, "needs sde="),
        ({"observe": None}, "needs observe="),
        ({"sde": bistable(lambda x: 3.05 * x * (1 - x**2))}, "sde= differs"),
        ({"observe": lambda x: x + 0.01}, "observe= differs"),
    ]:
        with pytest.raises(ValueError, match=message):
            load(saved, **changes)


@pytest.mark.parametrize(
    "file, change, message",
    [
        ("bridge/diffusion_pytorch_model.safetensors", lambda data: data[:-9], "truncated"),
        ("bridge/config.json", lambda data: data[:40], "truncated"),
        ("bridge/config.json", lambda data: data.replace(b'"noise_size"', b'"other"'), "incomplete"),
        ("scheduler/scheduler_config.json", None, "incomplete"),
        ("model_index.json", lambda data: data.replace(b'version": ', b'version": 10'), "upgrade"),
        ("model_index.json", lambda data: data.replace(b'"torchsde_degenerate"', b'"os"'), "foreign class"),
    ],
)
def test_damaged_folders(saved, file, change, message):
    if change:
        (saved / file).write_bytes(change((saved / file).read_bytes()))
    else:
        (saved / file).unlink()
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        load(saved)


@pytest.mark.parametrize(
    "method, calls", [("write_text", 1), ("replace", 0), ("replace", 2), ("rename", 0), ("rename", 1)]
)
def test_an_interrupted_save_leaves_the_earlier_model(saved, monkeypatch, method, calls):
    before, other = paths(load(saved)), Pipeline.from_bridge(fit(bistable(), 0.0, TS[::2], whole, steps=5))
    (saved / "README.md").write_text("mine")
    original, count = getattr(Path, method), iter(range(99))

    def failing(*args, **kwargs):
        if next(count) >= calls:
            raise KeyboardInterrupt
        return original(*args, **kwargs)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, method, failing)
        other.save_pretrained(saved)
    assert torch.equal(paths(load(saved)), before)
    other.save_pretrained(saved)
    assert torch.equal(paths(load(saved)), paths(other)) and (saved / "README.md").read_text() == "mine"


@pytest.mark.slow
def test_the_hub_against_a_local_stand_in(saved, tmp_path):
    code = """
import pytest, sys
from tests.diffusers_classes.test_pipeline import load, paths
pipe = load(sys.argv[1])
with pytest.raises(ValueError, match="pickled"):
    pipe.push_to_hub("lab/refused", safe_serialization=False)
pipe.push_to_hub("lab/model")
pipe.save_pretrained(sys.argv[1], variant="copy", push_to_hub=True, repo_id="lab/model", subfolder="inner")
print(paths(load("lab/model")).tolist())
print(paths(load("lab/model", variant="copy", subfolder="inner", force_download=True)).tolist())
"""
    with stand_in() as server:
        hub = {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "cache"), "HF_HUB_DISABLE_XET": "1"}
        printed = python(
            "-c", code, saved, **hub, HF_HUB_OFFLINE="0", NO_PROXY="127.0.0.1", no_proxy="127.0.0.1"
        )
    assert [*map(json.loads, printed.splitlines())] == 2 * [paths(load(saved)).tolist()]
    assert server.repositories == {"model"} and "README.md" in server.files


def test_what_a_bridge_cannot_do_is_refused_by_name(bridge):
    pipe = Pipeline.from_bridge(bridge)
    for offload in (pipe.enable_model_cpu_offload, pipe.enable_sequential_cpu_offload):
        with pytest.raises(ValueError, match="CPU offload is for image models"):
            offload(device="cpu")
    with pytest.raises(RuntimeError, match="interrupted an SDE bridge"):
        pipe(1.0, callback_on_step_end=lambda pipe, *_: setattr(pipe, "_interrupt", True))
    assert len(pipe(1.0).paths) == pipe.num_timesteps + 1 == 21
