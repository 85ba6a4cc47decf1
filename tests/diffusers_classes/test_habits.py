"""The everyday calls of a diffusers user, on an image pipeline."""

import pytest
import torch

import torchsde_degenerate as td
from examples import fashion
from tests.helpers import ROOT, rng

Pipeline = td.DegenerateBridgePipeline


@pytest.fixture
def pipe():
    return Pipeline.from_pretrained(fashion.MODEL)


def complete(pipe, **options):
    return pipe(ROOT / "examples" / "shirt.png", 1, 3, rng(), "pt", **options).images


def test_from_pretrained_takes_diffusers_arguments(pipe):
    options = {"subfolder": fashion.MODEL.name, "use_safetensors": True, "force_download": True}
    assert torch.equal(complete(Pipeline.from_pretrained(fashion.MODEL.parent, **options)), complete(pipe))
    for name in ("dtype", "torch_dtype"):
        low = Pipeline.from_pretrained(fashion.MODEL, **{name: torch.bfloat16})
        assert (low.unet.dtype, low.subspace.axes.dtype) == (torch.bfloat16, torch.float32)
    assert Pipeline.from_pretrained(fashion.MODEL, unet=low.unet).unet is low.unet
    for options, message in [
        ({"use_safetensors": False}, "use_safetensors=False"),
        ({"dtype": torch.half, "torch_dtype": torch.float}, "differ"),
        ({"dtype": "auto"}, "one torch.dtype"),
        ({"observe": abs}, "does not take observe="),
        ({"variant": "../x"}, "one word"),
    ]:
        with pytest.raises(ValueError, match=message):
            Pipeline.from_pretrained(fashion.MODEL, **options)


def test_variants_stand_side_by_side(pipe, tmp_path):
    pipe.save_pretrained(tmp_path, safe_serialization=True)
    pipe.to(torch.bfloat16).save_pretrained(tmp_path, variant="bf16")
    assert (tmp_path / "unet" / "diffusion_pytorch_model.bf16.safetensors").exists()
    assert Pipeline.from_pretrained(tmp_path).dtype == torch.float32
    assert torch.equal(complete(Pipeline.from_pretrained(tmp_path, variant="bf16")), complete(pipe))
    pipe.unet = pipe.subspace.make_unet((8,))
    with pytest.raises(ValueError, match="variant of another model"):
        pipe.save_pretrained(tmp_path)


def test_a_compiled_network_saves(pipe, tmp_path):
    expected = complete(pipe)
    pipe.unet = torch.compile(pipe.unet, backend="eager")
    pipe.save_pretrained(tmp_path)
    assert torch.equal(complete(Pipeline.from_pretrained(tmp_path)), expected)


@pytest.mark.parametrize("kind", ["model_cpu", "sequential_cpu", "group"])
def test_offload(pipe, kind, device):
    expected = complete(pipe.to(device))
    options = (
        {"onload_device": device, "offload_type": "leaf_level"} if kind == "group" else {"device": device}
    )
    getattr(pipe, f"enable_{kind}_offload")(**options)
    for module in pipe.unet.modules():  # diffusers says "cpu:0", on which accelerate fails for any pipeline.
        if hasattr(module, "_hf_hook"):
            module._hf_hook.execution_device = device
    assert torch.equal(complete(pipe), expected) and torch.equal(complete(pipe), expected)


def test_offloaded_layers_are_not_saved_as_empty(pipe, tmp_path):
    expected = complete(pipe)
    pipe.enable_sequential_cpu_offload(device="cpu")
    with pytest.raises(ValueError, match="remove_all_hooks"):
        pipe.save_pretrained(tmp_path)
    pipe.remove_all_hooks()
    pipe.save_pretrained(tmp_path)
    assert torch.equal(complete(Pipeline.from_pretrained(tmp_path)), expected)


def test_a_callback_interrupts_one_call(pipe):
    expected, seen = complete(pipe), []

    def callback(pipe, step, timestep, tensors):
        seen.append((step, pipe.num_timesteps))
        pipe._interrupt = step == 1
        return tensors

    assert not torch.equal(complete(pipe, callback_on_step_end=callback), expected)
    assert seen == [(0, 3), (1, 3)] and torch.equal(complete(pipe), expected)


def test_image_and_mask_image_are_keywords(pipe):
    shirt, options = ROOT / "examples" / "shirt.png", {"num_inference_steps": 3, "output_type": "pt"}
    images = pipe(image=shirt, mask_image=fashion.MASK, generator=rng(), **options).images
    assert torch.equal(images, complete(pipe))
    for call in (pipe, lambda: pipe(shirt, image=shirt)):
        with pytest.raises(TypeError, match="either first, or as image="):
            call()


def test_the_scheduler_of_a_saved_image_model_asks_for_its_subspace(pipe, tmp_path):
    pipe.scheduler = td.DegenerateBridgeScheduler()
    pipe.save_pretrained(tmp_path)
    scheduler = td.DegenerateBridgeScheduler.from_pretrained(tmp_path, subfolder="scheduler")
    with pytest.raises(ValueError, match="set_sde"):
        scheduler.step(torch.zeros(1, 1, 28, 28), 0, torch.zeros(1, 1, 28, 28))


def test_saving_a_pipeline_leaves_its_scheduler_as_it_was(pipe, tmp_path):
    """As when a training loop shares that scheduler, and saves a checkpoint."""
    pipe.scheduler = td.DegenerateBridgeScheduler()
    pipe.scheduler.set_sde(lambda v: 0.2 * v, [3.0])
    arguments = torch.ones(4, 1), torch.ones(4, 1), torch.tensor([500.0])
    before = pipe.scheduler.add_noise(*arguments)
    pipe.save_pretrained(tmp_path)
    assert torch.equal(pipe.scheduler.add_noise(*arguments), before)
    with pytest.raises(ValueError, match=r"set_sde\(sde, x0\) again"):
        td.DegenerateBridgePipeline.from_pretrained(tmp_path).scheduler.add_noise(*arguments)
