import contextlib
import copy
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

import torchsde_degenerate as td
from examples import fashion
from problems import completion
from tests.helpers import rng

MASK = (torch.arange(10) >= 5).expand(7, 10)


def plain_colours(count, channels=3):
    images = (0.1 + 0.8 * torch.rand(count, channels, 1, 1)).repeat(1, 1, 7, 10)
    images[:, :, 0] = 0  # Pixels that never vary.
    return images


@pytest.fixture(scope="module")
def shirts():
    if not Path(fashion.DEBIAN_FOLDER).is_dir():
        pytest.skip("needs Debian's dataset-fashion-mnist")
    return td.DegenerateBridgePipeline.from_pretrained(fashion.MODEL)


@pytest.fixture(scope="module")
def any_mask():
    torch.manual_seed(0)
    return td.train_inpainting(plain_colours(300), steps=300, batch_size=16, seed=0, progress=False)


@pytest.mark.slow
def test_shirts_beat_the_linear_completion(shirts):
    truth = fashion.shirts("test")[:24]
    crps, spread = completion.bridge(shirts, truth, 10)
    assert crps < 0.92 * completion.linear_gaussian(fashion.shirts("train"), truth)[0] and spread > 0.75


def test_paths_stay_on_the_subspace(shirts):
    states = []
    shirts(
        fashion.shirts("test")[:2],
        2,
        callback_on_step_end=lambda pipe, i, t, seen: states.append(seen["latents"]),
    )
    hidden = fashion.shirts("train")
    hidden = torch.cat([hidden, hidden.flip(3)])[..., 14:].flatten(1).double()
    axes = torch.linalg.svd(hidden - hidden.mean(0), full_matrices=False).Vh
    offsets = torch.cat(states)[..., 14:].flatten(1) - hidden.mean(0)
    assert len(states) == 20 and shirts.subspace.noise_size == 648
    assert (offsets @ axes[256:].T).abs().max() < 1e-4 < offsets.std()


def test_visible_pixels_return_and_hidden_ones_have_no_effect(shirts):
    truth = fashion.shirts("test")[:2]
    a, b = (shirts(x, 3, 4, rng(), "pt").images for x in (truth, truth.masked_fill(fashion.MASK, torch.nan)))
    assert torch.equal(a, b) and torch.equal(a[..., :14], truth.repeat_interleave(3, 0)[..., :14])
    assert not torch.equal(a[0], a[1])


def test_diffusers_habits(shirts, device):
    pipe, truth = copy.deepcopy(shirts).to(device), fashion.shirts("test")[:1]
    picture = Image.fromarray((truth[0, 0] * 255).round().byte().numpy())
    expected = pipe(truth, 2, 4, [rng(0), rng(1)], "pt").images.cpu()
    assert isinstance(pipe, diffusers.DiffusionPipeline)
    assert_close(
        pipe(picture.convert("RGB"), 1, 4, rng(1), "pt").images.cpu(), expected[1:], atol=1e-2, rtol=0
    )
    (array,) = pipe([picture], 2, 4, [rng(0), rng(1)], "np", return_dict=False)
    assert np.allclose(array, expected.permute(0, 2, 3, 1), atol=1e-5)
    assert pipe(picture, 1, 2).images[0].size == (28, 28)
    for change, same in [({"prediction_type": "control"}, True), ({"timestep_spacing": "uniform"}, False)]:
        pipe.scheduler = td.DegenerateBridgeScheduler.from_config(pipe.scheduler.config, **change)
        assert (
            torch.allclose(pipe(truth, 2, 4, [rng(0), rng(1)], "pt").images.cpu(), expected, atol=1e-2)
            == same
        )
    pipe.scheduler = shirts.scheduler
    low = pipe.to(torch.bfloat16)(truth, 2, 4, [rng(0), rng(1)], "pt").images.cpu()
    assert pipe.subspace.axes.dtype == torch.float32 and (low - expected).abs().mean() < 0.01


@pytest.mark.slow
def test_a_model_of_random_masks_takes_one_at_each_call(any_mask):
    truth = plain_colours(8)
    for mask in (MASK, ~MASK.numpy(), Image.fromarray(MASK.byte().numpy() * 255)):
        images = any_mask(truth, mask_image=mask, generator=rng(), output_type="pt").images
        assert 0 < (images - truth).abs().mean() < 0.035  # Guessing scores 0.11.


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"components": 2}, {"window": 0.2}])
def test_a_fixed_mask(options, device):
    images = plain_colours(200, 1)
    is_regressed = "components" in options
    if is_regressed:  # So hide a shade that no linear regression can learn.
        images = torch.where(MASK, 0.1 + 2 * (images[..., 1:2, :1] - 0.5).abs(), images)
    images = images.to(device)

    def error(steps):
        pipe = td.train_inpainting(images, MASK, steps=steps, batch_size=8, seed=0, progress=False, **options)
        return (pipe(images[:16], output_type="pt").images - images[:16])[..., MASK].abs().mean()

    assert error(200) < (0.12 if is_regressed else 0.07) and error(1) > 0.16


def test_the_loss_is_the_same_under_autocast(shirts):
    losses = []
    for low in (False, True):
        torch.manual_seed(0)
        with torch.autocast("cpu", enabled=low), torch.no_grad():
            losses.append(td.InpaintingLoss(shirts.subspace)(shirts.unet, fashion.shirts("test")[:4]))
    assert_close(*losses, rtol=0.02, atol=0)


def test_bad_masks_and_images(any_mask, shirts):
    for pipe, arguments, message in [
        (any_mask, {"condition": plain_colours(1)}, "pass mask_image"),
        (any_mask, {"condition": plain_colours(1), "mask_image": MASK.T}, r"size \(7, 10\)"),
        (any_mask, {"condition": 9 * plain_colours(1), "mask_image": MASK}, r"\[0, 1\]"),
        (shirts, {"condition": plain_colours(1)}, r"size \(28, 28\)"),
        (shirts, {"condition": torch.zeros(28, 28), "mask_image": ~fashion.MASK}, "fixed mask"),
        (shirts, {"condition": torch.zeros(28, 28), "num_samples": 10**8}, "limit"),
    ]:
        with pytest.raises(ValueError, match=message):
            pipe(**arguments)


def test_a_model_trained_with_resizing_takes_any_photo(tmp_path):
    mask = (torch.arange(20) >= 10).expand(14, 20)
    trained = td.train_inpainting(torch.rand(8, 3, 14, 20), mask, size=(7, 10), steps=2, progress=False)
    trained.save_pretrained(tmp_path)
    pipe = td.DegenerateBridgePipeline.from_pretrained(tmp_path)
    photo = torch.full((3, 28, 60), 0.25)  # The crop takes columns 10 to 50, and the mask those from 30.
    photo[..., 30:] = torch.nan
    for given in (None, MASK, photo[0].isnan()):
        images = pipe(photo, 1, 2, output_type="pt", mask_image=given).images
        assert_close(images[..., :5], torch.full((1, 3, 7, 5), 0.25))
    with pytest.raises(ValueError, match="hides nothing once it is cropped"):
        pipe(photo, mask_image=(torch.arange(60) < 5).expand(28, 60))


def test_a_mask_that_hides_nothing_is_never_silent(any_mask):
    truth = plain_colours(2)
    with pytest.warns(UserWarning, match=r"hides nothing \(number 1 of 2\)"):
        images = any_mask(truth, 1, 2, output_type="pt", mask_image=[MASK, MASK & False]).images
    assert torch.equal(images[1], truth[1])
    with pytest.raises(ValueError, match="has marks but hides nothing"):
        any_mask(truth, mask_image=0.3 * torch.rand(7, 10))
    with pytest.raises(ValueError, match="hides nothing"):
        td.train_inpainting(truth, MASK & False)


@pytest.mark.parametrize("embedding", ["fourier", "learned"])
def test_a_time_embedding_that_cannot_work_is_refused_before_training(embedding):
    config = td.ImageSubspace(shape=[3, 7, 10]).make_unet((8,)).config
    unet = diffusers.UNet2DModel.from_config(config, time_embedding_type=embedding, num_train_timesteps=1000)
    with pytest.raises(ValueError, match=f"time_embedding_type='positional'; got '{embedding}'"):
        td.train_inpainting(plain_colours(4), unet=unet)


def test_training_runs_where_the_users_network_is(monkeypatch):
    """The meta device stands in for an accelerator. It has no values, so the run ends at the first loss."""
    unet, seen = td.ImageSubspace(shape=[3, 7, 10]).make_unet((8,)).to("meta"), []

    def loss(self, unet, images):
        seen.extend([unet.device, images.device, self.subspace.device])
        raise StopIteration

    monkeypatch.setattr(td.InpaintingLoss, "__call__", loss)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())
    with pytest.raises(StopIteration):
        td.train_inpainting(plain_colours(4), unet=unet, progress=False)
    assert {device.type for device in [*seen, unet.device]} == {"meta"}
