"""Coordinates u in which every value is allowed, and a step of one changes a parameter by about its own size.

A constrained parameter goes through torch's bijection. A free one is s sinh(u), which is logarithmic far from
zero and passes through it, so that the search is the same in any units. u and θ are float64, on the CPU.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Transform, biject_to, constraints

from .._base.calculus import differentiating
from .correlations import Matrix
from .newton import ROUNDINGS

_LINEAR_BELOW = 1 / 3  # The share of a free parameter's start below which its coordinate is linear.


class PositiveOrFixed(constraints.Constraint):
    """For standard deviations of which some are zero. Those mean exact values, and stay as they are."""

    lower_bound = 0

    def __init__(self, is_positive: Tensor) -> None:
        self.places = is_positive.flatten().nonzero()[:, 0].tolist()
        self.shape = is_positive.shape


class _SomePositive(Transform):
    domain, codomain = constraints.real, constraints.nonnegative

    def __init__(self, support: PositiveOrFixed) -> None:
        super().__init__()
        self.places, self.shape = support.places, support.shape

    def _call(self, v: Tensor) -> Tensor:
        value = v.new_zeros(*v.shape[:-1], self.shape.numel())
        value[..., self.places] = v.exp()
        return value.unflatten(-1, self.shape)

    def _inverse(self, value: Tensor) -> Tensor:
        return value.flatten(-len(self.shape))[..., self.places].log()

    def inverse_shape(self, shape: Any) -> Any:
        return (len(self.places),)


class Block:
    """One parameter and its bijection, which runs on the device of the constraint's bounds."""

    def __init__(self, name: str, parameter: Tensor, support: Any) -> None:
        self.shape, self.eps = parameter.shape, torch.finfo(parameter.dtype).eps
        self.support, self.transform = _bijection(name, support)
        bounds = [one for one in getattr(self.support, "__dict__", {}).values() if isinstance(one, Tensor)]
        self.device = bounds[0].device if bounds else "cpu"
        self.free_shape = self.shape if self.transform is None else self.transform.inverse_shape(self.shape)

    def value(self, v: Tensor) -> Tensor:
        return v if self.transform is None else self.transform(v.to(self.device)).cpu()

    def inverse(self, value: Tensor) -> Tensor:
        return value if self.transform is None else self.transform.inv(value.to(self.device)).cpu()

    def log_slope(self, v: Tensor) -> Tensor:
        if self.transform is None:
            return torch.zeros_like(v)
        return self.transform.log_abs_det_jacobian(v := v.to(self.device), self.transform(v)).cpu()

    def bounds(self) -> Tensor:
        """`(entries, 2)`."""
        default = (0, 1) if self.support is constraints.simplex else (-math.inf, math.inf)
        ends = (
            getattr(self.support, name, end) for name, end in zip(("lower_bound", "upper_bound"), default)
        )
        each = [torch.as_tensor(end, dtype=torch.float64, device="cpu").expand(self.shape) for end in ends]
        return torch.stack(each, -1).view(-1, 2)

    def holds(self, value: Tensor) -> bool:
        """Whether `value` is strictly inside."""
        if self.transform is None:
            return True
        # An interval's bijection clamps what lies above it. In float32, a bound may round to below itself.
        if hasattr(self.support, "upper_bound"):
            upper = torch.as_tensor(self.support.upper_bound, dtype=value.dtype, device="cpu")
            if (value >= upper - self.eps * upper.abs()).any():
                return False
        is_finite = self.inverse(value).abs() < -math.log(torch.finfo(value.dtype).tiny) / 2
        return bool(self.transform.codomain.check(value.to(self.device)).all() and is_finite.all())


class Coordinates:
    """For `parameters` by name, which start at `start` `(p,)`. `matrices` go by partial correlations.

    Attributes:
        is_free: Which of u belong to a parameter with no constraint.
        scales: Their s.
        signs: ±1 for those of them that keep their sign, and are ± exp(u). Otherwise 0.
    """

    def __init__(
        self,
        parameters: Mapping[str, Tensor],
        start: Tensor,
        supports: Mapping[str, Any],
        matrices: Sequence[Matrix] = (),
    ) -> None:
        self.matrices = [one for one in matrices if len(one.pairs) > 1]
        self.blocks = [Block(name, one, supports.get(name)) for name, one in parameters.items()]
        for name, block, value in zip(parameters, self.blocks, self.values(self._partial(start))):
            if not block.holds(value):
                raise ValueError(
                    f"{name} starts at {value.tolist()!s:.80}, which is not strictly inside "
                    f"{supports[name]}. Start it inside."
                    + " Give random_effects a covariance to start from."
                    * name.startswith("corr(")
                )
        self.is_free = _joined(
            [start.new_full(one.free_shape, one.transform is None, dtype=torch.bool) for one in self.blocks]
        )
        self._eps = _joined([start.new_full(one.shape, one.eps) for one in self.blocks])
        v = self._unconstrained(start)
        self.scales, self.signs = torch.where(v == 0, 1, _LINEAR_BELOW * v.abs()), torch.zeros_like(v)

    def theta(self, u: Tensor) -> Tensor:
        """`(..., p)` for u `(..., q)`."""
        theta = _joined([one.value(v) for one, v in zip(self.blocks, self._pieces(u))], u.shape[:-1])
        for matrix in self.matrices:
            theta = matrix.from_partial(theta)
        return theta

    def u(self, theta: Tensor) -> Tensor:
        v = self._unconstrained(theta)
        free = torch.where(self.signs != 0, v.abs().log(), (v / self.scales).asinh())
        return torch.where(self.is_free, free, v)

    def values(self, theta: Tensor) -> list[Tensor]:
        return _split(theta, [one.shape for one in self.blocks])

    def bounds(self) -> Tensor:
        """The least and the greatest that each of θ may be, `(p, 2)`."""
        signs = _split(self.signs, [one.free_shape for one in self.blocks])
        bounds = [one.bounds() for one in self.blocks]
        for block, own, sign in zip(self.blocks, bounds, signs):
            if block.transform is None:
                own[sign.flatten() > 0, 0], own[sign.flatten() < 0, 1] = 0, 0
        return torch.cat(bounds)

    def slopes(self, u: Tensor) -> Tensor:
        """∂θ/∂u, `(p, q)`."""
        with differentiating():
            return torch.autograd.functional.jacobian(self.theta, u.clone())

    def log_slopes(self, u: Tensor) -> list[Tensor]:
        """log |∂θ/∂u| for u `(G, q)`: of each parameter's entries, or of its rows if they are tied."""
        own = _split(self.is_free * (self.scales * u.cosh()).log(), [one.free_shape for one in self.blocks])
        triples = zip(self.blocks, self._pieces(u), own)
        return [free if one.transform is None else one.log_slope(v) for one, v, free in triples]

    def resolution(self, u: Tensor) -> Tensor:
        """The shortest difference in each of u that survives the parameters' rounding to their dtype."""
        roundings = self._eps * self.theta(u).abs().log2().floor().exp2()
        moves = self.slopes(u).abs() / roundings.clamp_min(1e-300)[:, None]
        return (ROUNDINGS / moves.amax(0)).clamp(1e-13, 0.1)

    def _pieces(self, u: Tensor) -> list[Tensor]:
        free = u * self.is_free
        free = torch.where(self.signs != 0, self.signs * free.exp(), self.scales * free.sinh())
        return _split(torch.where(self.is_free, free, u), [one.free_shape for one in self.blocks])

    def _unconstrained(self, theta: Tensor) -> Tensor:
        pieces = [one.inverse(value) for one, value in zip(self.blocks, self.values(self._partial(theta)))]
        return _joined(pieces, theta.shape[:-1])

    def _partial(self, theta: Tensor) -> Tensor:
        for matrix in self.matrices:
            theta = matrix.to_partial(theta)
        return theta


def _split(flat: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    pieces = flat.split([math.prod(shape) for shape in shapes], -1)
    return [piece.reshape((*flat.shape[:-1], *shape)) for piece, shape in zip(pieces, shapes)]


def _joined(pieces: Sequence[Tensor], batch: Sequence[int] = ()) -> Tensor:
    return torch.cat([one.reshape(*batch, math.prod(one.shape[len(batch) :])) for one in pieces], -1)


def _bijection(name: str, support: Any) -> tuple[Any, Transform | None]:
    """The constraint on one entry or row, and the map onto it."""
    if support is None:
        return None, None
    if not isinstance(support, constraints.Constraint):
        raise TypeError(
            f"The constraint of {name} must be one of torch.distributions.constraints, such as positive or "
            f"interval(0, 1); got {support!r:.80}."
        )
    if isinstance(support, PositiveOrFixed):
        return support, _SomePositive(support)
    inner = support
    while hasattr(inner, "base_constraint"):
        inner = inner.base_constraint
    try:
        return inner, None if inner is constraints.real else biject_to(inner)
    except NotImplementedError:
        raise ValueError(
            f"{name} cannot be estimated within {support}, for which torch has no bijection. Build it from "
            "parameters that are real, positive, in an interval or on a simplex."
        ) from None
