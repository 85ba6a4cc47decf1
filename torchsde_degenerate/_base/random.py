"""All randomness comes from one generator, so that a seed leaves the global state alone."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from .turns import turn


class CommonGenerator(torch.Generator):
    """Common random numbers for that many `copies` of a set of groups, which have `count` particles each.

    A draw for each group, or some draws for each particle, repeats what the first copy gets. If it
    `is_paired`, every second particle gets the opposite of the normals of the one before.
    """

    is_paired: bool = False
    copies: int = 1
    groups: int = 1
    count: int = 1

    def is_shared(self, rows: int) -> bool:
        return self.copies > 1 and (rows == self.groups or rows % (self.groups * self.count) == 0)


def _drawn(
    sample: Callable[..., Tensor], shape: tuple[int, ...], generator: torch.Generator | None, **options: Any
) -> Tensor:
    if isinstance(generator, CommonGenerator) and shape and generator.is_shared(shape[0]):
        one = sample((shape[0] // generator.copies, *shape[1:]), generator=generator, **options)
        return one.expand(generator.copies, *one.shape).reshape(shape)
    return sample(shape, generator=generator, **options)


def normal(shape: tuple[int, ...], like: Tensor, generator: torch.Generator | None) -> Tensor:
    device = like.device if generator is None else generator.device
    return torch.randn(shape, generator=generator, dtype=like.dtype, device=device).to(like.device)


def quick_normal(shape: tuple[int, ...], like: Tensor, generator: torch.Generator | None) -> Tensor:
    """Drawn in float32, which is several times faster, and cast to the dtype of `like`."""
    device = like.device if generator is None else generator.device
    values = _drawn(torch.randn, shape, generator, dtype=torch.float32, device=device).to(like)
    if (
        isinstance(generator, CommonGenerator)
        and generator.is_paired
        and len(values) == generator.groups * generator.count
    ):
        values[1::2] = -values[::2]
    return values


def uniform(shape: tuple[int, ...], like: Tensor, generator: torch.Generator | None) -> Tensor:
    device = like.device if generator is None else generator.device
    return _drawn(torch.rand, shape, generator, dtype=like.dtype, device=device).to(like.device)


def draw_seed(generator: torch.Generator | None) -> int:
    device = "cpu" if generator is None else generator.device
    with turn() if generator is None else nullcontext():
        return int(torch.randint(2**62, (), generator=generator, device=device))


def make_generator(seed: int | None, device: torch.device | None = None) -> torch.Generator:
    """A generator of our own. Without a seed, it takes one from the global state."""
    if seed is not None and (isinstance(seed, bool) or not isinstance(seed, numbers.Integral)):
        raise ValueError(f"seed must be an integer or None; got {seed!r}.")
    return torch.Generator(device).manual_seed(draw_seed(None) if seed is None else int(seed))


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global state for code that takes no generator, and put it back. One thread at a time.

    CUDA is left alone until something else has started it: starting it would break forked workers.
    """
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with turn(), torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            torch.cuda.default_generators[gpu].manual_seed(seed)
        yield


def choose(weights: Tensor, generator: torch.Generator | None) -> Tensor:
    """One index for each row of `weights` `(N, J)`, with probability proportional to its weight."""
    total = weights.cumsum(1)
    level = uniform((len(total), 1), total, generator) * total[:, -1:]
    return (total <= level).sum(1).clamp_max(weights.shape[1] - 1)


def systematic(weights: Tensor, num: int, generator: torch.Generator | None) -> Tensor:
    """`num` indices in random order, each appearing in proportion to its weight, give or take one."""
    total = weights.double().cumsum(0)
    levels = (torch.arange(num, device=total.device) + uniform((1,), total, generator)) / num
    index = torch.searchsorted(total, levels * total[-1], right=True).clamp_max(len(total) - 1)
    device = total.device if generator is None else generator.device
    return index[torch.randperm(num, generator=generator, device=device).to(index.device)]
