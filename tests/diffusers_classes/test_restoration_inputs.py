"""Sizes, operators, pictures and generators as users give them to `restore`, and the work that it does."""

import re

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import torchsde_degenerate as td
from problems.restoration import TASKS
from tests.diffusers_classes import mixture, tiny
from tests.diffusers_classes.test_restoration import FEW, HOLE, blur, errors, halve, top_row
from tests.helpers import rng
from torchsde_degenerate._diffusers.measurement import LinearMeasurement
from torchsde_degenerate._diffusers.operators import read_inputs
from torchsde_degenerate._diffusers.spectrum import power_spectrum


def k_space(images):
    return torch.fft.fft2(images, norm="ortho")[..., :2]


def restored(pipe, y, operator, **options):
    return td.restore(pipe, y, operator, **FEW | {"generator": rng()} | options).images


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("make", [tiny.ddpm, tiny.ddim, tiny.deepfloyd])
def test_any_size_that_the_network_can(make, count):
    (pipe, call), truth, mask = make(), torch.rand(1, 3, 6, 10), torch.rand(6, 10) < 0.5
    call = call | {"num_particles": count}
    assert_close(restored(pipe, truth, mask, **call) * ~mask, truth * ~mask)
    assert_close(halve(restored(pipe, halve(truth), halve, height=6, width=10, **call)), halve(truth))
    assert restored(pipe, halve(truth[..., :4, :]), halve, width=10, **call).shape == (1, 3, 4, 10)
    assert pipe.unet.config.sample_size == pipe.unet.config["sample_size"] == 4


@pytest.mark.parametrize("wrap", [lambda unet: unet, lambda unet: torch.compile(unet, backend="eager")])
def test_another_size_gives_what_a_network_of_that_size_does(wrap):
    pipe, truth, mask = tiny.ddpm()[0], torch.rand(1, 3, 8, 12), torch.rand(8, 12) < 0.5
    large = diffusers.UNet2DModel.from_config(pipe.unet.config, sample_size=(8, 12))
    large.load_state_dict(pipe.unet.state_dict())
    pipe.unet = wrap(pipe.unet)
    expected = restored(diffusers.DDPMPipeline(large, pipe.scheduler), truth, mask)
    assert_close(restored(pipe, truth, mask), expected)
    assert pipe.unet.config.sample_size == 4


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("noise_std", [0, 0.02])
def test_each_input_may_have_its_own_operator_and_generator(count, noise_std):
    """Their norms, shapes and kinds differ, and each image is the one that a call of its own gives."""
    pipe, truth = mixture.pipeline(shape=(3, 4, 4)), 0.2 + 0.6 * torch.rand(4, 1, 3, 4, 4)
    operators = [lambda x: 30 * blur(x), HOLE, k_space, lambda x: x.flip(2) * ~HOLE]
    ys = [own(x)[0] if callable(own) else x[0] for own, x in zip(operators, truth)]
    options = {"num_samples": 2, "num_particles": count, "noise_std": noise_std}
    together = restored(pipe, ys, operators, generator=[*map(rng, range(8))], **options)
    for i, (y, operator) in enumerate(zip(ys, operators)):
        alone = restored(pipe, y[None], operator, generator=(rng(2 * i), rng(2 * i + 1)), **options)
        assert_close(together[2 * i : 2 * i + 2], alone, atol=0.01, rtol=0)
    assert (together[2] - together[3]).abs().max() > 0.01  # The comparison can tell two samples apart.


@pytest.mark.slow
def test_operators_of_different_lengths_give_each_input_its_posterior():
    pipe, num = mixture.pipeline(diffusers.DDPMScheduler(100, beta_schedule="squaredcos_cap_v2")), 300
    operators = [top_row, lambda x: 5 * x[:, 0, 1, :1]]
    ys = [own(x[None])[0] for own, x in zip(operators, pipe.unet.draw(2, rng(3)))]
    options = {"noise_std": 0.03, "num_samples": num, "num_particles": 16, "num_inference_steps": 100}
    for images, operator, y in zip(restored(pipe, ys, operators, **options).split(num), operators, ys):
        mean_error, sd_error = errors(images, *pipe.unet.posterior(operator, y[None], 0.03))
        assert mean_error < 4 / num**0.5 and sd_error < 4 / (2 * num) ** 0.5


@pytest.mark.parametrize("count", [1, 2])
def test_a_list_of_generators_keeps_each_prompt_with_its_input(count):
    pipe, y = tiny.deepfloyd()[0], torch.rand(2, 3, 2, 2)
    prompts = {name: torch.randn(2, 3, 8) for name in ("prompt_embeds", "negative_prompt_embeds")}
    both = restored(pipe, y, halve, num_particles=count, generator=[rng(1), rng(2)], **prompts)
    second = {name: value[1:] for name, value in prompts.items()}
    alone = restored(pipe, y[1:], halve, num_particles=count, generator=rng(2), **second)
    assert_close(both[1:], alone, atol=1e-3, rtol=0)


@pytest.mark.parametrize("noise_std", [0, 0.05])
def test_a_complex_value_counts_as_its_two_parts(noise_std):
    pipe, y = tiny.ddpm()[0], k_space(torch.rand(2, 3, 4, 4))
    parts = torch.view_as_real(y), lambda x: torch.view_as_real(k_space(x))
    expected = restored(pipe, *parts, noise_std=noise_std)
    for form in (y, y.numpy().astype(complex), list(y), list(y.numpy()), y.tolist()):
        assert_close(restored(pipe, form, k_space, noise_std=noise_std), expected)
    assert_close(restored(pipe, y.conj(), lambda x: k_space(x).conj()), restored(pipe, y, k_space))


@pytest.mark.parametrize("unit", [2.0**-50, 2.0**40])  # Powers of two, so that both calls round alike.
@pytest.mark.parametrize("noise_std", [0, 0.05])
def test_the_unit_of_y_does_not_matter(unit, noise_std):
    pipe, y = tiny.ddpm()[0], halve(torch.rand(2, 3, 4, 4))
    scaled = restored(pipe, unit * y, lambda x: unit * halve(x), noise_std=unit * noise_std)
    assert_close(scaled, restored(pipe, y, halve, noise_std=noise_std))


def test_a_y_under_vast_noise_changes_nothing():
    pipe, ys = tiny.ddpm()[0], torch.rand(2, 1, 3, 2, 2)
    assert_close(*(restored(pipe, y, halve, noise_std=1e30) for y in ys), atol=1e-3, rtol=0)


def test_a_blurred_picture_is_known_to_be_rounded():
    pipe = mixture.pipeline(shape=(3, 8, 8))
    truth = pipe.unet.draw(4, rng())
    pixels = (255 * blur(truth)).round().byte()
    expected = restored(pipe, pixels / 255 + 1e-5, blur, noise_std=1 / 255 / 12**0.5)  # Off the grey levels.
    pictures = [Image.fromarray(one) for one in pixels.permute(0, 2, 3, 1).numpy()]
    for y in (pixels, pictures, np.stack(pictures), np.stack(pictures) / 255):
        assert_close(restored(pipe, y, blur), expected, atol=0.005, rtol=0)
    assert (blur(expected) - pixels / 255).square().mean().sqrt() < 1 / 255


def test_a_rounded_picture_is_met_as_nearly_as_any_image_can():
    def low_pass(x):
        return torch.fft.irfft2(torch.fft.rfft2(x)[..., :2], x.shape[2:])

    pixels = (255 * low_pass(0.3 + 0.4 * torch.rand(2, 3, 4, 4))).round().byte()
    assert_close(low_pass(restored(tiny.ddpm()[0], pixels, low_pass)), low_pass(pixels / 255))


def test_a_step_that_is_nan_gives_no_images():
    scheduler = diffusers.DDIMScheduler(
        rescale_betas_zero_snr=True, prediction_type="v_prediction", timestep_spacing="trailing"
    )
    pipe = diffusers.DDIMPipeline(tiny.unet(), scheduler)
    assert pipe(eta=1.0, **FEW).images.isnan().all()
    with pytest.raises(RuntimeError, match="step at timestep 999 is NaN"):
        restored(pipe, torch.rand(1, 3, 2, 2), halve, num_particles=3, eta=1.0)


@pytest.mark.parametrize("count", [1, 3])
def test_a_step_that_is_nan_for_one_particle_gives_no_images(count):
    class Faulty(diffusers.DDPMScheduler):
        def step(self, model_output, timestep, sample, generator=None, return_dict=True):
            model_output = model_output.clone()
            model_output[1:2] *= torch.nan if timestep < 500 else 1
            return super().step(model_output, timestep, sample, generator, return_dict)

    pipe = diffusers.DDPMPipeline(tiny.unet(), Faulty())
    with pytest.raises(RuntimeError, match=r"step at timestep \d+ is NaN"):
        restored(pipe, torch.rand(2, 3, 2, 2), halve, num_particles=count)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"y": torch.rand(1, 3, 3, 5)}, "pass height= and width="),
        ({"height": 5}, "multiples of 2; got 5 × 4"),
        ({"width": 0}, "width must be a positive integer"),
        ({"height": 10**5, "width": 10**5}, "smaller size"),
        ({"y": torch.rand(1, 3, 4, 4), "operator": HOLE, "height": 8}, r"size \(8, 4\)"),
        ({"y": torch.rand(1, 3, 4, 4) + 0j, "operator": HOLE}, "real images"),
        ({"y": torch.rand(1, 3, 2, 2) + 0j}, "real values, but y is complex"),
        ({"y": torch.rand(1, 3, 4, 2), "operator": k_space}, "complex values, but y is real"),
        ({"y": np.array(["2020-01-01"], "datetime64[D]")}, "pictures, or numbers"),
        ({"operator": [halve, halve]}, "one for each y; got 2 for 1"),
        ({"operator": lambda x: halve(x) * torch.ones(2, 1, 1, 1)}, "a list with an operator for each"),
        ({"operator": lambda x: halve(x) * torch.nan}, "operator gave NaN"),
        ({"operator": lambda x: k_space(x).abs()}, "not linear.*deepinv"),
        ({"generator": [rng(), rng()]}, "each of 1 images; got 2"),
        ({"generator": 0}, "torch.Generator"),
        ({"noise_std": 1j}, "noise_std must be one number"),
        ({"noise_std": float("nan")}, "noise_std must be one number"),
    ],
)
def test_a_refusal_names_the_cause_and_no_sde(options, message):
    with pytest.raises((ValueError, TypeError), match=message) as raised:
        restored(tiny.ddpm()[0], **{"y": torch.rand(1, 3, 2, 2), "operator": halve} | options)
    assert not re.search(r"\bSDE", str(raised.value))


def box(side):
    """Zero in a hole in the middle."""
    return torch.nn.functional.pad(torch.zeros(side // 2, side // 2), (side // 4,) * 4, value=1)


@pytest.mark.parametrize("side", [16, 64])
def test_a_hole_takes_few_calls_of_the_operator_at_any_size(side):
    calls, visible = [], box(side)

    def operator(x):
        calls.append(len(x))
        return visible * x

    y = visible * torch.rand(1, 3, side, side)
    images = restored(tiny.ddpm()[0], y, operator, height=side, width=side, num_inference_steps=20)
    assert_close(visible * images, y)
    assert len(calls) < 500


class Reads(TorchDispatchMode):
    """Counts the operations for which the host would wait on an accelerator."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += any(
            name in function.name() for name in ("_local_scalar_dense", "is_nonzero", "nonzero")
        )
        return function(*args, **kwargs or {})


def test_a_rough_update_never_waits_for_the_device_and_errs_less_than_a_steps_noise(device):
    truth, x = torch.rand(2, 1, 3, 32, 32, device=device).cumsum(3).cumsum(4).sin().mul(0.4)
    visible = box(32).to(device)
    measurement = LinearMeasurement(read_inputs(visible * (truth + 1) / 2, visible.mul), 0.0, x)
    std = (1 / power_spectrum(3, 32, 32) + 1 / 0.5**2).rsqrt().to(x)
    with Reads() as rough_reads:
        rough = measurement.roughly_corrected(x, std, 0.5)
    with Reads() as full_reads:
        full = measurement.corrected(x, std)
    assert rough_reads.count == 0 < full_reads.count <= 13
    assert (rough - full).square().mean().sqrt() < 0.1 * 0.5


@pytest.mark.parametrize("level", [0.1, 0.5, 2.0, 8.0])
def test_a_rough_update_of_a_blur_errs_less_than_the_noise_of_y(level):
    """Without the limit on each pattern's deviation, it errs by twice that noise at the highest level."""
    truth = torch.rand(1, 3, 32, 32, generator=rng()).cumsum(2).cumsum(3).sin().mul(0.4)
    operator, std = TASKS["Deblurring"], (1 / power_spectrum(3, 32, 32).float() + 1 / level**2).rsqrt()
    measurement = LinearMeasurement(read_inputs(operator((truth + 1) / 2), operator), 0.02, truth)
    x = truth + measurement.cosines.synthesise(std * torch.randn(truth.shape, generator=rng(1)))
    error = measurement.roughly_corrected(x, std, level) - measurement.corrected(x, std, 1000)
    assert error.square().mean().sqrt() < measurement.noise_std
