"""Every kind of model saved in format 2 still opens whole, steers as it did, and is right."""

import json
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import torchsde_degenerate as td
from tests.helpers import assert_law, rng
from tests.io.format_2_models import FOLDER, IMAGE_FOLDER, IMAGE_KINDS, inpainted, models
from tests.io.test_released_models import KEPT_ESS, by_bridge, by_pipeline

KINDS = list(models())
WEIGHTS = "bridge/diffusion_pytorch_model.safetensors"


def test_every_saved_kind_is_tested():
    assert sorted(folder.name for folder in FOLDER.iterdir()) == sorted(KINDS)
    assert sorted(folder.name for folder in IMAGE_FOLDER.iterdir()) == sorted(IMAGE_KINDS)


def test_the_kinds_hold_every_part_of_the_format():
    configs = [json.loads((FOLDER / kind / "bridge/config.json").read_text()) for kind in KINDS]
    for flag in ("is_series", "is_batch", "is_smoothed", "is_external", "resamples", "leads", "scorer"):
        assert {bool(config.get(flag)) for config in configs} == {False, True}, flag
    assert "refiner.channels" in load_file(FOLDER / "refined-end" / WEIGHTS)


@pytest.mark.parametrize("load", [by_pipeline, by_bridge])
@pytest.mark.parametrize("kind", [kind for kind in KINDS if (FOLDER / kind / "control.safetensors").exists()])
def test_the_control_is_as_released(kind, load):
    model, saved = models()[kind], load_file(FOLDER / kind / "control.safetensors")
    bridge = load(FOLDER / kind, **model.code)
    assert_close(bridge.control(saved["t"], saved["x"], model.y), saved["u"], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_the_law_is_right(kind):
    model, released = models()[kind], json.loads((FOLDER / kind / "released.json").read_text())
    samples = by_bridge(FOLDER / kind, **model.code).sample(model.y, 4000, generator=rng())
    means, sds, log_ps = model.law()
    subjects = [samples]
    if samples.ess.ndim:
        names = ("log_weights", "ess", "log_likelihood", "num_drawn", "grid_error")
        rows = zip(samples.xs.unbind(1), *(getattr(samples, name) for name in names))
        subjects = [SimpleNamespace(**dict(zip(("xs", *names), row))) for row in rows]
    laws = zip(means, sds, log_ps) if isinstance(log_ps, list) else [(means, sds, log_ps)]
    for subject, law in zip(subjects, laws, strict=True):
        assert_law(subject, model.judged_at, *law, least_ess=KEPT_ESS * released["ess"])


@pytest.mark.parametrize("kind", KINDS)
def test_saving_again_loses_nothing(kind, tmp_path):
    model = models()[kind]
    bridge = by_bridge(FOLDER / kind, **model.code)
    bridge.save(tmp_path)
    kept = load_file(tmp_path / WEIGHTS).values()
    for key, old in load_file(FOLDER / kind / WEIGHTS).items():
        if key.startswith(("network.", "scorer.", "refiner.", "losses")):
            assert any(new.dtype == old.dtype and new.equal(old) for new in kept), key
    again = by_bridge(tmp_path, **models()[kind].code)
    first, second = (one.sample(model.y, 8, resample=False, generator=rng()).xs for one in (bridge, again))
    assert torch.equal(first, second)


@pytest.mark.parametrize("kind", IMAGE_KINDS)
def test_an_image_model_draws_the_released_images(kind):
    expected = load_file(IMAGE_FOLDER / kind / "expected.safetensors")
    pipe = td.DegenerateBridgePipeline.from_pretrained(IMAGE_FOLDER / kind)
    assert_close(inpainted(pipe, kind, expected["given"]), expected["images"], atol=1e-4, rtol=0)
