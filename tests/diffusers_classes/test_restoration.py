import diffusers
import hypothesis
import numpy as np
import pytest
import torch
from hypothesis import strategies as st
from PIL import Image
from torch.nn.functional import avg_pool2d, conv2d
from torch.testing import assert_close

import torchsde_degenerate as td
from tests.diffusers_classes import mixture, tiny
from tests.helpers import rng
from torchsde_degenerate._diffusers.measurement import LinearMeasurement
from torchsde_degenerate._diffusers.operators import read_inputs

FEW = {"num_inference_steps": 4, "output_type": "pt"}
HOLE = torch.nn.functional.pad(torch.ones(2, 2), (1, 1, 1, 1)).bool()


def top_row(images):
    return images[..., 0, :]


def halve(images):
    return avg_pool2d(images, 2)


def blur(images):
    bell = torch.tensor([1.0, 4, 6, 4, 1]).to(images) / 16
    return conv2d(images, bell.outer(bell).expand(3, 1, 5, 5), padding=2, groups=3)


def errors(images, mean, sd):
    """The largest error of a pixel's mean, in sds, and of its sd, as a share. Known pixels are left out."""
    x, is_free = images.flatten(1), sd > 0.01
    return ((x.mean(0) - mean) / sd)[is_free].abs().max(), (x.std(0) / sd - 1)[is_free].abs().max()


@pytest.mark.slow
@pytest.mark.parametrize("noise_std", [0, 0.03])
def test_particles_reach_the_closed_form_posterior(noise_std):
    # Short steps make the pipeline's own law that of the mixture.
    pipe = mixture.pipeline(diffusers.DDPMScheduler(250, beta_schedule="squaredcos_cap_v2"))
    y, num = top_row(pipe.unet.draw(1, rng(3))), 500
    options = {"noise_std": noise_std, "num_samples": num, "num_inference_steps": 250, "output_type": "pt"}
    one, many = (
        errors(
            td.restore(pipe, y, top_row, num_particles=count, **options).images,
            *pipe.unet.posterior(top_row, y, noise_std),
        )
        for count in (1, 16)
    )
    assert many[0] < 4 / num**0.5 and many[1] < 4 / (2 * num) ** 0.5 and max(many) < max(one)


@pytest.mark.parametrize(
    "config, call, noise_std",
    [
        ({}, {}, 0),
        ({"variance_type": "fixed_large"}, {}, 0.02),
        ({"timestep_spacing": "trailing", "variance_type": "fixed_large"}, {}, 0),
        ({}, {"eta": 0.6}, 0.02),
    ],
)
def test_particles_reach_the_pipelines_own_law_on_a_coarse_grid(config, call, noise_std):
    """There that law is far from the mixture's. The answer weights plain images by the density of y."""
    kind = diffusers.DDIMPipeline if call else diffusers.DDPMPipeline
    pipe, num = mixture.pipeline(diffusers.DDPMScheduler(**config), kind), 500
    call = call | {"num_inference_steps": 6, "output_type": "pt"}
    plain = pipe(100_000, **call).images.flatten(1)
    y = plain[:, 0].quantile(0.8).view(1, 1)
    weights = (-(((plain[:, 0] - y[0]) / (noise_std or 1 / 255)) ** 2) / 2).softmax(0)
    mean = weights @ plain
    options = {"noise_std": noise_std, "num_samples": num, "num_particles": 100}
    images = td.restore(pipe, y, lambda x: x[:, 0, 0, :1], **options, **call).images
    found, error = (
        errors(images, mean, (weights @ (plain - mean) ** 2).sqrt()),
        1 / num + weights.square().sum(),
    )
    assert found[0] < 4 * error**0.5 and found[1] < 4 * (error / 2) ** 0.5


class LearnedVariance(mixture.Mixture):
    def forward(self, x, t):
        output = super().forward(x, t)
        output.sample = torch.cat([output.sample, 0.8 * x.tanh()], 1)
        return output


def test_a_learned_variance_is_weighed():
    """A y that says nothing leaves the pipeline's law as it is, though the proposal's variance is fixed."""
    scheduler = diffusers.DDPMScheduler(variance_type="learned_range", beta_end=0.001, steps_offset=100)
    pipe = diffusers.DDPMPipeline(LearnedVariance(scheduler, (1, 1, 1)), scheduler)
    plain = pipe(50_000, **FEW).images.flatten(1)
    options = {"noise_std": 100, "num_samples": 4000, "num_particles": 30}
    images = td.restore(pipe, plain[:1], lambda x: x.flatten(1), **options, **FEW).images
    assert max(errors(images, plain.mean(0), plain.std(0))) < 4 / 4000**0.5


def test_one_particle_is_close_to_the_posterior_at_one_evaluation_a_step():
    pipe, rows = mixture.pipeline(shape=(3, 4, 4)), []
    pipe.unet.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    truth = pipe.unet.draw(200, rng())
    images = td.restore(pipe, truth, HOLE, num_samples=2, output_type="pt").images.view(200, 2, 3, 4, 4)
    best = torch.stack(
        [pipe.unet.posterior(lambda x: x * ~HOLE, (x * ~HOLE)[None], 0)[1] for x in truth[:50]]
    )
    assert rows == [400] * 20
    # An exact sample's squared error is twice the posterior variance, as is that between two samples.
    for gap in (images[:, 0] - truth, images[:, 0] - images[:, 1]):
        assert 0.7 < (gap.square().mean() / (2 * best.square().mean())).sqrt() < 1.4


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize(
    "operator",
    [halve, blur, lambda x: 255 * x.mean(1), lambda x: torch.view_as_real(torch.fft.fft2(x)[..., :2])],
)
def test_an_exact_y_is_met_by_images_in_range(operator, count, device):
    pipe = diffusers.DDPMPipeline(tiny.unet(), diffusers.DDPMScheduler()).to(device)
    y = operator(
        (1.4 * torch.rand(2, 3, 4, 4, device=device) - 0.2).clamp(0, 1)
    )  # Some pixels are saturated.
    images = td.restore(pipe, y, operator, num_samples=2, num_particles=count, **FEW).images
    assert images.min() >= 0 and images.max() <= 1
    assert_close(operator(images), y.repeat_interleave(2, 0), atol=1e-5 * y.max().item(), rtol=0)


def test_a_nearly_exact_y_is_met_within_its_noise_though_the_image_is_clamped():
    y = blur(torch.rand(2, 3, 4, 4).round())
    images = td.restore(tiny.ddpm()[0], y, blur, noise_std=0.001, **FEW).images
    assert (blur(images) - y).square().mean().sqrt() < 0.003


@hypothesis.given(st.integers(1, 14), st.integers(1, 12), st.sampled_from([0, 0.01, 1]), st.integers(0, 99))
def test_the_update_is_that_of_dense_algebra(values, rank, noise_std, seed):
    options = {"generator": rng(seed), "dtype": torch.float64}
    matrix = (
        torch.linalg.qr(torch.randn(14, 12, **options))[0][:values, :rank] @ torch.eye(12).double()[:rank]
    )
    x, std = torch.rand(2, 2, 2, 3, **options), 0.2 + torch.rand(2, 2, 3, **options)
    y = torch.rand(2, 12, **options) @ matrix.T
    measurement = LinearMeasurement(read_inputs(y, lambda images: images.flatten(1) @ matrix.T), noise_std, x)
    root = measurement.cosines.synthesise(std * torch.eye(12).double().view(12, 2, 2, 3)).flatten(1)
    inverse = torch.linalg.pinv(
        matrix @ root.T @ root @ matrix.T + 4 * noise_std**2 * torch.eye(values), rtol=1e-12
    )
    residual = 2 * y - (x.flatten(1) + 1) @ matrix.T
    expected = x.flatten(1) + residual @ inverse @ matrix @ root.T @ root
    assert_close(measurement.corrected(x, std).flatten(1), expected, atol=0.02, rtol=0)


def test_masks_and_images_as_users_have_them():
    pipe, pixels = tiny.ddpm()[0], torch.randint(256, (2, 4, 4, 3), dtype=torch.uint8).numpy()
    truth, masks = torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255, torch.stack([HOLE, ~HOLE])[:, None]
    expected = td.restore(pipe, truth, masks, num_samples=2, generator=rng(), **FEW).images
    kept = ~masks.repeat_interleave(2, 0)
    assert_close(expected * kept, truth.repeat_interleave(2, 0) * kept, atol=1e-6, rtol=0)
    for y, mask in [
        (truth.masked_fill(masks, torch.nan).double(), masks[:, 0].float()),
        ([*map(Image.fromarray, pixels)], [Image.fromarray(mask[0].numpy()) for mask in masks]),
        (pixels, masks.numpy()),
        (pixels / 255, masks),
        (list(truth), masks),
    ]:
        with torch.inference_mode():
            images = td.restore(pipe, y, mask, num_samples=2, generator=rng(), **FEW).images
        assert_close(images, expected, atol=1e-4, rtol=0)
    grey = Image.new("RGB", (4, 4), (90, 90, 90))
    assert (np.array(td.restore(pipe, grey, HOLE, num_inference_steps=2).images[0])[0] == 90).all()
    coloured = td.restore(pipe, grey, lambda x: x.mean(1), **FEW).images
    assert_close(coloured.mean(1), torch.full((1, 4, 4), 90 / 255))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize(
    "make, count", [(tiny.ddim, 1), (tiny.ddim, 2), (tiny.deepfloyd, 1), (tiny.deepfloyd, 2)]
)
def test_other_pipelines_are_restored_and_left_as_they_were(make, count, dtype):
    (pipe, call), y = make(), torch.rand(2, 3, 2, 2)
    pipe.to(dtype)
    before, state = dict(vars(pipe.scheduler)), torch.get_rng_state()
    out = td.restore(pipe, y, halve, num_particles=count, generator=rng(), output_type="pt", **call)
    assert_close(halve(out.images).float(), y, atol=1e-5, rtol=0)
    assert vars(pipe.scheduler).keys() == before.keys() and pipe.scheduler.timesteps is before["timesteps"]
    assert torch.equal(torch.get_rng_state(), state) and out.ess.shape == (2,)


@pytest.mark.parametrize("steps", [1, 2, 40, 50])
def test_any_number_of_steps(steps):
    pipe, seen = mixture.pipeline(diffusers.DDPMScheduler(50, beta_schedule="squaredcos_cap_v2")), []
    pipe.unet.register_forward_pre_hook(lambda _, inputs: seen.append(int(inputs[1])))
    td.restore(pipe, torch.full((1, 1, 2), 0.5), top_row, num_inference_steps=steps)
    assert len(seen) == steps and seen == sorted(set(seen), reverse=True) and 0 <= seen[-1] <= seen[0] < 50


def test_a_safety_checker_outranks_y():
    pipe, call = tiny.deepfloyd()
    tiny.forbid_all(pipe)
    assert not td.restore(pipe, torch.rand(1, 3, 4, 4), HOLE, output_type="pt", **call).images.any()


@pytest.mark.parametrize(
    "options, message",
    [
        ({"operator": lambda x: halve(x) ** 2}, "not linear"),
        ({"operator": lambda x: halve(x) + 0.1}, "not linear"),
        ({"operator": lambda x: halve(x).clamp(0, 1)}, "not linear"),
        ({"operator": lambda x: halve(x + x.detach()) / 2}, "not linear"),
        ({"operator": lambda x: halve(x).detach()}, "autograd"),
        ({"operator": lambda x: halve(x).numpy()}, "torch function"),
        ({"operator": lambda x: halve(x) + 0.05 * torch.randn(len(x), 3, 2, 2)}, "no random noise"),
        ({"operator": lambda x: halve(x).mean(0)}, "one row for each image"),
        ({"y": torch.rand(3, 2, 2)}, r"shape \(B, 3, 2, 2\).*y\[None\]"),
        ({"y": torch.rand(1, 3, 4, 4)}, r"shape \(B, 3, 2, 2\)"),
        ({"y": torch.full((1, 3, 2, 2), torch.nan)}, "NaN"),
        ({"y": torch.full((1, 3, 2, 2), -0.5)}, r"No image in \[0, 1\]"),
        ({"y": torch.full((1, 3, 2, 2), 200.0), "noise_std": 0.05}, r"No image in \[0, 1\]"),
        ({"y": torch.rand(1, 3, 4, 4) * HOLE, "operator": HOLE}, "invert"),
        ({"y": torch.rand(1, 3, 4, 4), "operator": HOLE[:3]}, r"size \(4, 4\)"),
        ({"y": torch.rand(3, 3, 4, 4), "operator": [HOLE, HOLE]}, "one for each"),
        ({"noise_std": -1}, "noise_std"),
        ({"num_samples": 10**10}, "limit"),
        ({"pipeline": tiny.stable_diffusion()[0]}, "denoises latents"),
        ({"pipeline": tiny.ddim()[0], "num_particles": 2}, r"eta=1\.0"),
    ],
)
def test_bad_input_is_named(options, message):
    arguments = {"pipeline": tiny.ddpm()[0], "y": torch.rand(1, 3, 2, 2), "operator": halve} | options
    with pytest.raises(ValueError, match=message):
        td.restore(**arguments, **FEW)
