"""The loss with a user's own network, masks, labels and data sets."""

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import torchsde_degenerate as td
from tests.diffusers_classes import tiny
from tests.helpers import rng

RIGHT = (torch.arange(4) >= 2).expand(4, 4)
QUICK = {"steps": 3, "batch_size": 4, "seed": 0, "progress": False}


def usual_unet(channels, **config):
    return diffusers.UNet2DModel.from_config(
        tiny.unet().config, in_channels=2 * channels + 1, out_channels=channels, **config
    )


class ExactGaussian(torch.nn.Module):
    """For independent Gaussian values the bridge's own estimate is exact, so the best correction is none."""

    def forward(self, x, t, *, hint=None):
        self.seen = x, hint
        return torch.zeros_like(x[:, : x.shape[1] // 2])


def pipeline(unet, subspace):
    return td.DegenerateBridgePipeline(
        td.DegenerateBridgeScheduler(timestep_spacing="cosine"), unet, subspace
    )


def test_latents_have_the_loss_and_the_law_of_the_closed_form():
    latents, network = 3 + 5 * torch.randn(4000, 4, 4, 4), ExactGaussian()
    subspace, masks = td.ImageSubspace.from_images(latents), torch.rand(4000, 1, 4, 4) < 0.5
    assert abs(td.InpaintingLoss(subspace)(network, latents, mask=masks, hint="any") - 1) < 0.03
    (_, masked, mask), hint = network.seen[0].split(4, 1), network.seen[1]
    assert torch.equal(mask, masks.float()) and hint == "any"
    assert_close(masked, (latents - 3) / 5 * ~masks, atol=0.1, rtol=0)
    drawn = pipeline(network, subspace)(
        latents[:1].masked_fill(RIGHT, torch.nan), 1000, mask_image=RIGHT
    ).images
    assert torch.equal(drawn[0, ..., :2], latents[0, ..., :2])
    assert abs(drawn[..., 2:].mean() - 3) < 0.15 and abs(drawn[..., 2:].std() - 5) < 0.15


@pytest.mark.slow
def test_labels_decide_what_is_hidden_and_the_model_is_saved_whole(tmp_path):
    labels = torch.arange(200) % 2
    images = torch.where(RIGHT, 0.2 + 0.6 * labels.view(-1, 1, 1, 1), torch.rand(200, 1, 4, 4))
    options = QUICK | {"steps": 150, "batch_size": 16, "learning_rate": 1e-2}
    pipe = td.train_inpainting(
        TensorDataset(images, labels), RIGHT, unet=usual_unet(1, num_class_embeds=2), **options
    )
    pipe.save_pretrained(tmp_path)
    drawn, again = (
        model(images[:2], 20, generator=rng(), output_type="pt", class_labels=[1, 0]).images
        for model in (pipe, td.DegenerateBridgePipeline.from_pretrained(tmp_path))
    )
    assert_close(drawn[..., 2:].reshape(2, -1).mean(1), torch.tensor([0.8, 0.2]), atol=0.1, rtol=0)
    assert torch.equal(drawn, again)


def test_a_text_conditioned_network_on_latents_of_three_channels(tmp_path, monkeypatch):
    latents, text = torch.randn(2, 3, 4, 4), torch.randn(2, 5, 8)
    unet = tiny.conditional_unet(in_channels=7, out_channels=3)
    subspace = td.ImageSubspace.from_images(latents, bounded=False)
    td.InpaintingLoss(subspace)(unet, latents, mask=RIGHT, encoder_hidden_states=text).backward()
    assert unet.conv_in.weight.grad.any()
    pipeline(unet, subspace).save_pretrained(tmp_path)
    pipe = td.DegenerateBridgePipeline.from_pretrained(tmp_path)
    both = pipe(latents, 2, 3, [*map(rng, range(4))], mask_image=RIGHT, encoder_hidden_states=text).images
    monkeypatch.setattr("torchsde_degenerate._diffusers.pipeline._PIXELS_AT_ONCE", 16)  # One at a time.
    second = pipe(
        latents[1:], 2, 3, [rng(2), rng(3)], mask_image=RIGHT, encoder_hidden_states=text[1:]
    ).images
    assert_close(both[2:], second, atol=1e-4, rtol=0)
    assert both.min() < 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_a_transformer_is_saved_whole(dtype, tmp_path):
    """Its table of positions is in no state dict."""
    images, sizes = torch.rand(2, 1, 4, 4), {"num_layers": 1, "sample_size": 4, "num_embeds_ada_norm": 2}
    network = diffusers.DiTTransformer2DModel(1, 8, 3, 1, **sizes).eval()
    pipe = pipeline(network, td.ImageSubspace.from_images(images)).to(dtype)
    pipe.save_pretrained(tmp_path)
    state = torch.get_rng_state()
    loaded = td.DegenerateBridgePipeline.from_pretrained(tmp_path)
    drawn, again = (
        one(images, 1, 3, rng(), "pt", mask_image=RIGHT, class_labels=[0, 1]).images for one in (pipe, loaded)
    )
    assert torch.equal(drawn, again) and torch.equal(torch.get_rng_state(), state)


def test_a_network_that_could_not_be_loaded_is_not_saved(tmp_path):
    namesake, adapted = usual_unet(1), usual_unet(1)
    namesake.__class__ = type("UNet2DModel", (diffusers.UNet2DModel,), {})
    adapted.conv_in = torch.nn.Sequential(adapted.conv_in)
    for unet, message in [(ExactGaussian(), "own model"), (namesake, "own model"), (adapted, "at conv_in")]:
        with pytest.raises((TypeError, ValueError), match=message):
            pipeline(unet, td.ImageSubspace(shape=[1, 4, 4])).save_pretrained(tmp_path)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["AutoModel", "DDPMScheduler", "utils", "os.system"])
def test_a_folder_may_name_only_a_model_class(name, tmp_path):
    pipeline(usual_unet(1), td.ImageSubspace(shape=[1, 4, 4])).save_pretrained(tmp_path)
    for path in (tmp_path / "model_index.json", tmp_path / "unet" / "config.json"):
        path.write_text(path.read_text().replace("UNet2DModel", name))
    with pytest.raises(ValueError, match=f"foreign class '{name}'"):
        td.DegenerateBridgePipeline.from_pretrained(tmp_path)


@pytest.mark.parametrize("bounded", [True, False])
def test_a_subspace_is_fitted_to_a_data_set_or_a_loader(bounded):
    images = torch.rand(10, 3, 4, 4) * (1 if bounded else 9)
    expected, labelled = (
        td.ImageSubspace.from_images(images, RIGHT, bounded=bounded),
        TensorDataset(images, torch.arange(10)),
    )
    for data in (DataLoader(images, 3), labelled, DataLoader(labelled, 4, shuffle=True)):
        assert_close(
            td.ImageSubspace.from_images(data, RIGHT, bounded=bounded).state_dict(), expected.state_dict()
        )


@pytest.mark.parametrize("make", [usual_unet, lambda c: td.ImageSubspace(shape=[c, 4, 4]).make_unet((8,))])
def test_each_image_has_its_own_mask_in_any_form(make):
    images, masks = torch.rand(3, 5, 4, 4), torch.rand(3, 1, 4, 4) < 0.5
    unet, loss_fn = make(5), td.InpaintingLoss(td.ImageSubspace.from_images(images))

    def loss(mask):
        torch.manual_seed(0)
        return loss_fn(unet, images, mask=mask)

    for form in (masks.float(), masks[:, 0], masks.numpy(), [Image.fromarray(m[0].numpy()) for m in masks]):
        assert loss(form) == loss(masks)
    alone = [loss(masks & (torch.arange(3) == i).view(3, 1, 1, 1)) for i in range(3)]
    assert_close(sum(alone), loss(masks))


class Recorder(list):
    """Keeps what `train_inpainting` gives the loss."""

    def __init__(self, monkeypatch):
        def loss(_, unet, images, **keywords):
            self.append((images, keywords))
            return next(unet.parameters()).sum()

        monkeypatch.setattr(td.InpaintingLoss, "__call__", loss)


LEVELS = torch.arange(8) * 30
SHADES = (LEVELS / 255).view(8, 1, 1, 1).expand(8, 1, 4, 4)
MASKS = (torch.arange(16).view(4, 4) <= torch.arange(8).view(8, 1, 1, 1)).contiguous()
ITEMS = [
    {
        "image": Image.new("L", (4, 4), int(level)),
        "mask": MASKS[i, 0].numpy(),
        "label": i,
        "caption": "a shade",
    }
    for i, level in enumerate(LEVELS)
]


def mask_by_shade(images):
    return MASKS[(images.mean((1, 2, 3)) * 255 / 30).round().long()]


@pytest.mark.parametrize(
    "data, mask, has_labels",
    [
        (SHADES, MASKS, False),
        (SHADES, mask_by_shade, False),
        (ITEMS, None, True),
        ([(item["image"], item["label"]) for item in ITEMS], mask_by_shade, True),
        (TensorDataset(SHADES), mask_by_shade, False),
        (DataLoader(SHADES, 3), mask_by_shade, False),
        (DataLoader(SHADES[:, 0], 3), mask_by_shade, False),
        (DataLoader(TensorDataset(SHADES, torch.arange(8)), 5, shuffle=True), mask_by_shade, True),
    ],
)
def test_training_keeps_each_image_with_its_mask_and_label(data, mask, has_labels, monkeypatch):
    calls = Recorder(monkeypatch)
    pipe = td.train_inpainting(data, mask, unet=usual_unet(1, num_class_embeds=8), **QUICK | {"steps": 5})
    assert len(calls) == 5 and pipe.subspace.config.hidden is None
    assert_close(pipe.subspace.mean, SHADES.mean(0))
    for images, keywords in calls:
        assert torch.equal(keywords.pop("mask"), mask_by_shade(images))
        if has_labels:
            assert_close(SHADES[keywords.pop("class_labels")], images)
        assert not keywords


def test_the_default_network_trains_on_a_loader_and_ignores_its_labels():
    pipe = td.train_inpainting(DataLoader(TensorDataset(SHADES, LEVELS), 4), RIGHT, **QUICK)
    assert pipe.unet.conv_out.weight.any() and np.shape(pipe(SHADES[:1], 1, 2).images[0]) == (4, 4)


@pytest.mark.parametrize(
    "pairs",
    [
        (SHADES, SHADES),
        [SHADES.numpy(), SHADES.numpy()],
        (list(SHADES), list(SHADES)),
        list(zip(SHADES, SHADES)),
        [[shade, shade] for shade in SHADES],
        [(item["image"], item["image"]) for item in ITEMS],
        TensorDataset(SHADES, SHADES),
        DataLoader(TensorDataset(SHADES, SHADES), 4),
    ],
)
def test_pairs_are_never_trained_on_unpaired(pairs):
    with pytest.raises(ValueError, match="pairs.*start="):
        td.train_inpainting(pairs, **QUICK)


def test_bad_input_is_named():
    unet, subspace = usual_unet(1), td.ImageSubspace.from_images(SHADES)
    loss_fn, pipe = td.InpaintingLoss(subspace), pipeline(usual_unet(1, num_class_embeds=8), subspace)
    fixed = td.InpaintingLoss(td.ImageSubspace.from_images(SHADES, RIGHT))
    for call, message in [
        (lambda: loss_fn(unet, 2 * SHADES - 1), r"\[0, 1\].*bounded=False"),
        (lambda: loss_fn(unet, SHADES[..., :2]), r"shape \(8, 1, 4, 4\)"),
        (lambda: loss_fn(unet, SHADES, mask=MASKS[:3]), "one for each image"),
        (lambda: loss_fn(unet, SHADES, class_labels=LEVELS), "no class embedding"),
        (lambda: loss_fn(tiny.unet(1), SHADES), "in_channels=3"),
        (lambda: fixed(unet, SHADES, mask=MASKS), "fixed mask"),
        (lambda: pipe(SHADES, mask_image=RIGHT, class_labels=[1, 2]), "class_labels must have one row"),
        (lambda: pipe(SHADES, mask_image=RIGHT, guidance_scale=2), "keyword guidance_scale"),
        (lambda: td.train_inpainting(ITEMS, RIGHT), "masks of its own"),
        (lambda: td.train_inpainting(TensorDataset(SHADES), MASKS), "under the key 'mask'"),
        (lambda: td.train_inpainting([{"photo": SHADES[0]}]), "under one of"),
        (lambda: td.train_inpainting(iter(SHADES)), "Expected an image"),
        (lambda: td.train_inpainting(torch.rand(2, 8, 8, 4)), "1 or 3 channels"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()
