"""The user's priors, as a law of u that is a product of independent factors."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, Independent, MixtureSameFamily, constraints

from .._base.calculus import differentiating
from .._base.densities import log_density
from .._base.random import draw_seed, seeded
from .coordinates import Coordinates
from .correlations import Matrix

_TRIED = 2**17  # Draws, which give the share of valid correlation matrices to about 0.3%.


def checked(priors: Mapping[str, Distribution], parameters: Mapping[str, Tensor]) -> dict[str, Distribution]:
    """In the order of the parameters."""
    if missing := [name for name in parameters if name not in priors]:
        raise ValueError(f"{missing} have no prior. Give each one, or fix it with requires_grad_(False).")
    laws = {}
    for name, parameter in parameters.items():
        if not isinstance(prior := priors[name], Distribution):
            raise TypeError(f"The prior of {name} must be a torch distribution; got {prior!r:.80}.")
        shape = prior.batch_shape + prior.event_shape
        if len(shape) > parameter.ndim or any(
            a not in (1, b) for a, b in zip(shape[::-1], parameter.shape[::-1])
        ):
            raise ValueError(f"{name} has shape {tuple(parameter.shape)}, but its prior has {tuple(shape)}.")
        try:
            with seeded(0), differentiating():
                density = log_density(prior, prior.sample())
        except NotImplementedError:
            raise ValueError(
                f"The prior of {name} needs sample and log_prob: its support is searched by drawing from it."
            ) from None
        if density.requires_grad:
            raise ValueError(
                f"The prior of {name} depends on a parameter, which it cannot follow. For its present value, "
                "detach it. For a hierarchy, write the parameter as mean + sd * z, with a prior on each."
            )
        while isinstance(prior, Independent):
            prior = prior.base_dist
        laws[name] = prior
    return laws


def support(prior: Distribution) -> Any:
    """For a mixture of bounded laws, the range that holds them all."""
    if not isinstance(prior, MixtureSameFamily):
        return prior.support
    each = support(prior.component_distribution)
    if prior.event_shape or not hasattr(each, "lower_bound") or each.is_discrete:
        return each

    def bounds(name: str) -> Tensor:
        weights = prior.mixture_distribution.probs
        return torch.as_tensor(getattr(each, name), device=weights.device) + 0 * weights

    if hasattr(each, "upper_bound"):
        return constraints.interval(bounds("lower_bound").amin(-1), bounds("upper_bound").amax(-1))
    return constraints.greater_than(bounds("lower_bound").amin(-1))


class Prior:
    """`factors` `(F, q)` marks the coordinates of each factor: an entry, or a parameter with a joint law.

    The correlations in `matrices` are the last factor: the product of their laws, given that they are valid.
    """

    def __init__(
        self, laws: Mapping[str, Distribution], coordinates: Coordinates, matrices: Sequence[Matrix] = ()
    ) -> None:
        self.laws, self.coordinates, self.matrices = list(laws.values()), coordinates, matrices
        with seeded(0):
            self._likes = [law.sample() for law in self.laws]
        sizes = [math.prod(block.free_shape) for block in coordinates.blocks]
        marks = [torch.eye(size, device="cpu") for size in sizes]
        marks = [one.sum(0, keepdim=True) if law.event_shape else one for law, one in zip(self.laws, marks)]
        self._tied = sum(len(one.places) for one in matrices)
        if matrices:
            marks[-self._tied :] = [torch.ones(1, self._tied, device="cpu")]
            self._share = float(self._is_valid(self._drawn(_TRIED, 0)).double().mean())
            if self._share < 1e-3:
                raise ValueError("The correlations' priors all but never give a valid correlation matrix.")
        self.factors = torch.block_diag(*marks).bool()

    def log_factors(self, u: Tensor) -> Tensor:
        """`(G, F)`."""
        values, columns = self.coordinates.values(theta := self.coordinates.theta(u)), []
        for law, like, value, slope in zip(self.laws, self._likes, values, self.coordinates.log_slopes(u)):
            # A joint law may solve with matrices of its own dtype. Others keep the digits of u.
            density = log_density(law, value.to(like if law.event_shape else like.device)).to(u)
            density, slope = density.reshape(len(u), -1), slope.reshape(len(u), -1)
            columns.append((density.sum(1) + slope.sum(1))[:, None] if law.event_shape else density + slope)
        if self.matrices:
            given = (self._is_valid(theta).to(u) / self._share).log()[:, None]
            columns[-self._tied :] = [sum(columns[-self._tied :], given)]
        total = torch.cat(columns, 1)
        return total.masked_fill(~total.isfinite(), -math.inf)

    def draw(self, num: int, generator: torch.Generator) -> Tensor:
        """`(num, q)`."""
        theta = self._drawn(num, draw_seed(generator))
        while len(theta := theta[self._is_valid(theta)]) < num:
            theta = torch.cat([theta, self._drawn(math.ceil(num / self._share), draw_seed(generator))])
        # A draw that rounding puts on a bound is infinitely far away in u.
        return self.coordinates.u(theta[:num]).nan_to_num(0, 700, -700)

    def _is_valid(self, theta: Tensor) -> Tensor:
        is_valid = torch.ones_like(theta[:, 0], dtype=torch.bool)
        for matrix in self.matrices:
            is_valid &= matrix.is_valid(theta)
        return is_valid

    def _drawn(self, num: int, seed: int) -> Tensor:
        """θ, from each law on its own."""
        pieces = []
        with seeded(seed):
            for law, like, block in zip(self.laws, self._likes, self.coordinates.blocks):
                shape = (1,) * (len(block.shape) - like.ndim) + like.shape
                copies = [wanted // own for wanted, own in zip(block.shape, shape)]
                draws = law.sample((num * math.prod(copies),)).reshape(num, *copies, *shape)
                paired = [1 + axis + side for axis in range(len(shape)) for side in (0, len(shape))]
                pieces.append(draws.permute(0, *paired).reshape(num, -1).cpu().double())
        return torch.cat(pieces, 1)
