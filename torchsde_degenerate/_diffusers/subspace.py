"""The image SDE of section 5.3, dX = A S dB from the training mean, and its endpoint model.

With a fixed mask the noise channels are the whitened visible pixels, then the r whitened principal
components of the hidden ones. Those r are rotated so that, given the visible pixels, a linear-Gaussian
model makes them independent; a rotation of B changes no law. With no fixed mask, each pixel is a channel.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from diffusers import ConfigMixin, ModelMixin, UNet2DModel
from diffusers.configuration_utils import register_to_config
from torch import Tensor, nn

from .._base.inputs import check_shape
from .._sde.noise import Diagonal, Projection, Sigma
from .batches import Stream, is_dataset
from .images import load_data
from .masks import fit_masks, read_masks
from .mirror import Mirror
from .networks import call_padded, is_gated

_READ_AT_ONCE = 64  # Images of a data set.
_LEAST_SCALE = 0.02  # Pixels that never vary in training must still be able to reach a new image.


class ImageSubspace(ModelMixin, ConfigMixin):
    """Where image paths live. Build it with `from_images`.

    Args:
        shape: `(C, H, W)`.
        hidden: How many values the fixed mask hides, or `None` if the mask is given at each call.
        components: How many principal components of the hidden values are kept, or `None` for all pixels.
        skipped: How many columns on the left and on the right the network is not run on; see `Mirror`.
        resizes: Whether the training images were cropped and scaled to `shape`, as later ones then are.
        bounded: Whether values are pixels in [0, 1], and not latents. By default, with 1 or 3 channels.
    """

    mean: Tensor
    scale: Tensor
    mask: Tensor
    order: Tensor
    axes: Tensor
    sizes: Tensor
    rotation: Tensor
    regression: Tensor
    residual: Tensor

    @register_to_config
    def __init__(
        self,
        *,
        shape: list[int],
        hidden: int | None = None,
        components: int | None = None,
        skipped: Sequence[int] = (0, 0),
        resizes: bool = False,
        bounded: bool | None = None,
    ) -> None:
        super().__init__()
        n = shape[0] * shape[1] * shape[2]
        self.noise_size, self.is_bounded = n, shape[0] in (1, 3) if bounded is None else bounded
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("scale", torch.ones(n))
        if hidden is not None:
            self.register_buffer("mask", torch.zeros(1, *shape[1:], dtype=torch.bool))
        if hidden is not None and components is not None:
            self.visible = n - hidden
            self.noise_size = self.visible + components
            self.register_buffer("order", torch.arange(n))
            self.register_buffer("axes", torch.zeros(hidden, components))
            self.register_buffer("sizes", torch.ones(components))
            self.register_buffer("rotation", torch.eye(components))
            self.register_buffer("regression", torch.zeros(self.visible, components))
            self.register_buffer("residual", torch.ones(components))

    @classmethod
    def from_images(
        cls,
        images: Any,
        mask: Any = None,
        components: int | None = None,
        size: Sequence[int] | None = None,
        *,
        bounded: bool | None = None,
    ) -> ImageSubspace:
        """Fit the statistics. `mask` is white where hidden; `components` needs one.

        `images` are as for `train_inpainting`. Of a data set or `DataLoader`, 17 million values are read.
        With `size`, images and masks are cropped and scaled to that `(H, W)`, now and when sampling. A float
        tensor with other than 1 or 3 channels may have any range. For others like it, pass `bounded=False`.
        """
        if is_dataset(images):
            images = Stream(images, _READ_AT_ONCE, size, bounded=bounded).examples()[0]
        images, resizes = load_data(images, size=size, bounded=bounded), size is not None
        if len(images) < 2:
            raise ValueError(f"Training needs at least two images; got {len(images)}.")
        shape, hidden, x = list(images.shape[1:]), None, images.flatten(1)
        skipped = [0, 0]
        if mask is not None:
            masks = fit_masks(read_masks(mask), shape[1:], resizes)
            if (masks != masks[0]).any():
                raise ValueError(f"Training takes one fixed mask, or none; got {len(masks)} that differ.")
            mask = masks[0].to(x.device)
            hidden = int(mask.sum()) * shape[0]
            if not hidden:
                raise ValueError("The mask hides nothing; it must be white where pixels are repainted.")
            skipped = Mirror.skippable(mask)
        if components is not None and (hidden is None or not 0 < components <= min(hidden, len(x) - 1)):
            raise ValueError(
                f"components needs a fixed mask, and must be at most the number of hidden values ({hidden}) "
                f"and less than the number of images ({len(x)}); got {components}."
            )
        self = cls(
            shape=shape,
            hidden=hidden,
            components=components,
            skipped=skipped,
            resizes=resizes,
            bounded=bounded,
        )
        self.to(x.device)
        self.mean.copy_(images.mean(0))
        self.scale.copy_(x.std(0).clamp_min(_LEAST_SCALE * (1 if self.is_bounded else float(x.std()) or 1)))
        if mask is not None:
            self.mask.copy_(mask)
        if components is not None:
            self.order.copy_(mask.expand(shape).flatten().int().argsort(stable=True))
            self._fit_components((x - self.mean.flatten())[:, self.order].double(), components)
        return self

    def _fit_components(self, x: Tensor, r: int) -> None:
        seen, hidden = x[:, : self.visible], x[:, self.visible :]
        _, s, vh = torch.linalg.svd(hidden, full_matrices=False)
        sizes = (s[:r] / (len(x) - 1) ** 0.5).clamp_min(1e-3)
        z = hidden @ vh[:r].T / sizes

        # Ridge regression of z on the visible pixels, judged by its leave-one-out residuals.
        u, s, wh = torch.linalg.svd(seen, full_matrices=False)

        def residuals(ridge: float) -> Tensor:
            shrunk = u * (s**2 / (s**2 + ridge))
            return (z - shrunk @ (u.T @ z)) / (1 - 1 / len(x) - (shrunk * u).sum(1, keepdim=True))

        ridge = min((3.0**p for p in range(-3, 9)), key=lambda a: float((residuals(a) * sizes).norm()))
        left = residuals(ridge)
        variances, rotation = torch.linalg.eigh(left.T @ left / len(x))
        self.axes.copy_(vh[:r].T)
        self.sizes.copy_(sizes)
        self.rotation.copy_(rotation)
        self.regression.copy_(wh.T * (s / (s**2 + ridge)) @ (u.T @ z) @ rotation)
        self.residual.copy_(variances.clamp_min(1e-4))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> ImageSubspace:
        # Follow `.to()` to another device or to float64, but never down to half precision.
        def move(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            return tensor.to(moved.device) if moved.dtype in (torch.float16, torch.bfloat16) else moved

        return super()._apply(move, recurse)

    def make_unet(self, widths: tuple[int, ...] = (32, 48, 64)) -> UNet2DModel:
        """A small network for `predict`, which starts by making no correction."""
        channels, *size = self.config.shape
        unet = UNet2DModel(
            sample_size=size,
            in_channels=7 * channels + 1,
            out_channels=3 * channels,
            block_out_channels=widths,
            down_block_types=("DownBlock2D",) * len(widths),
            up_block_types=("UpBlock2D",) * len(widths),
            layers_per_block=1,
            norm_num_groups=4,
            add_attention=False,
        )
        for parameter in unet.conv_out.parameters():
            nn.init.zeros_(parameter)
        return unet

    def check_unet(self, unet: Any) -> Any:
        is_gated(unet, self.config.shape[0])
        return unet

    def sigma(self) -> Sigma:
        return Diagonal(self.scale[None]) if self.config.components is None else _Factored(self)

    def predict(
        self,
        unet: nn.Module,
        sample: Tensor,
        timesteps: Tensor,
        images: Tensor,
        masks: Tensor,
        **keywords: Any,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The endpoint given the state `sample` and the pixels of `images` outside `masks`.

        The visible part is known. The hidden part is the linear-Gaussian estimate plus the network's
        correction. Returns the endpoint, the Gaussian variance in each noise channel, and the size of
        that uncertainty in pixels, `(B, 1, 1, 1)`, which is the right scale for a loss.
        """
        sigma, mean = self.sigma(), self.mean
        t = (timesteps.to(mean).expand(len(sample)) / 1000).clamp_max(1 - 1e-6)[:, None]
        known = torch.where(masks, 0, images.to(mean) - mean)
        with torch.autocast(mean.device.type, enabled=False):
            prior = sigma.solve(known.flatten(1))
            if self.config.components is None:
                variance = masks.expand_as(known).flatten(1).to(mean)
                power = self.scale**2
            else:
                prior[:, self.visible :] = known.flatten(1)[:, self.order[: self.visible]] @ self.regression
                variance = nn.functional.pad(self.residual, (self.visible, 0))
                power = nn.functional.pad(self.sizes**2 @ self.rotation**2, (self.visible, 0))
            # B_t = t B_1 + noise of variance t (1 − t) in each channel.
            gain = variance / (t * variance + 1 - t)
            z = prior + gain * (sigma.solve((sample.to(mean) - mean).flatten(1)) - t * prior)
            variance = gain * (1 - t)
            count = masks.expand_as(known).sum((1, 2, 3)).clamp_min(1)
            size = ((variance @ power) / count).sqrt().clamp_min(1e-4).view(-1, 1, 1, 1)
            first, estimate = (mean + sigma.apply(v).view_as(known) for v in (prior, z))

        t, masks = t[..., None, None], masks.expand(len(sample), -1, -1, -1)

        def network(*inputs: Tensor) -> Tensor:
            return call_padded(unet, torch.cat(inputs, 1), 1000 * t.flatten(), keywords).to(mean)

        if is_gated(unet, len(mean)):
            correction = self._gated(network, masks, sample, first, estimate, size, t)
        else:
            # The variance of B_t is t, so this shows the state as a variance-preserving model would see it.
            state = torch.where(masks, mean + (sample.to(mean) - mean) / t.clamp_min(1e-6).sqrt(), first)
            output = network(self._standard(state), self._standard(mean + known) * ~masks, masks)
            correction = size * check_shape(output, "The network's output", sample.shape)
        with torch.autocast(mean.device.type, enabled=False):
            correction = sigma.apply(sigma.solve((correction * masks).flatten(1))).view_as(known)
        return estimate + correction, variance, size

    def _standard(self, x: Tensor) -> Tensor:
        """Pixels in [−1, 1], or latents with mean 0 and variance 1 in each channel."""
        if self.is_bounded:
            return 2 * x - 1
        variance, mean = torch.var_mean(self.mean, (1, 2), correction=0, keepdim=True)
        return (x - mean) / (variance + self.scale.view_as(self.mean).square().mean((1, 2), True)).sqrt()

    def _gated(
        self,
        network: Callable[..., Tensor],
        masks: Tensor,
        sample: Tensor,
        first: Tensor,
        estimate: Tensor,
        size: Tensor,
        t: Tensor,
    ) -> Tensor:
        """The correction by the network of `make_unet`, which sees seven views and has two gates."""
        news, mirror = estimate - first, Mirror(first, self.config.skipped)
        inputs = [
            masks,
            self._standard(sample),
            2 * self._standard(first),  # The visible pixels, and what they alone say of the others.
            2 * self._standard(mirror.view),
            2 * self._standard(estimate),
            10 * news if self.is_bounded else 5 * (self._standard(estimate) - self._standard(first)),
            # Pixels pile up at the ends of [0, 1], so show the distance to them at the error's own scale.
            3 * torch.tanh(estimate / (2 * size)),
            3 * torch.tanh(2 * (estimate.clamp(0, 1) - estimate) / size),
        ]
        shift, noisy, symmetric = mirror.uncrop(network(*map(mirror.crop, inputs))).chunk(3, 1)
        # A gate lets a small network say "smooth here" without drawing the pixels.
        return size * (shift + mirror.copy(symmetric)) + noisy * news * (1 - t).sqrt()


class _Factored(Sigma):
    """σ = A S as its factors. Its columns are independent, so P is the identity."""

    def __init__(self, space: ImageSubspace) -> None:
        self.space = space
        self.seen, self.hidden = space.order[: space.visible], space.order[space.visible :]

    def apply(self, v: Tensor) -> Tensor:
        space, split = self.space, len(self.seen)
        v = v.to(space.scale)
        x = v.new_empty(len(v), len(space.order))
        x[:, self.seen] = v[:, :split] * space.scale[self.seen]
        x[:, self.hidden] = v[:, split:] @ space.rotation.T * space.sizes @ space.axes.T
        return x

    def solve(self, v: Tensor) -> Tensor:
        space = self.space
        v = v.to(space.scale)
        components = v[:, self.hidden] @ space.axes / space.sizes @ space.rotation
        return torch.cat([v[:, self.seen] / space.scale[self.seen], components], 1)

    def projection(self) -> Projection:
        return lambda v: v
