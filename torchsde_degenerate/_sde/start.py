"""The start: one state, or a law that is conditioned along with the path (equation 2).

The start is the chain's step −1, and its noise w stands for the state. Where the law has a density, w holds
its unconstrained coordinates, standardised, so that any w is a possible start. A law of a few integers has
such a density too, with each one's mass spread over the numbers that round to it. Otherwise w is the state.
Random effects come last in both w and the state, and are standard normal.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import (
    Categorical,
    Distribution,
    Independent,
    MixtureSameFamily,
    MultivariateNormal,
    Normal,
    Transform,
    biject_to,
    constraints,
    identity_transform,
)
from torch.nn.functional import pad

from .._base.densities import log_density, log_masses
from .._base.inputs import as_states, check_shape
from .._base.limits import CALL_VALUES, LARGEST_STATE
from .._base.linalg import by_row, identity_like
from .._base.naming import arguments
from .._base.random import CommonGenerator, draw_seed, quick_normal, seeded, uniform
from .._compile.code import Code
from .context import Context

_DRAWS = 4096  # That standardise a density's coordinates.
_LEAST_DRAWS = 64  # For the moments of each of many groups.
_PAIRS = 16  # Of normal points that have exactly their first two moments.
_MOST_INTEGERS = 8  # In a start. With more, few points of a Gaussian would round into the support.


class Start:
    """`x0` is a state, a torch distribution, a function that returns either, or a sampler `num -> states`.

    Attributes:
        example: A batch of one start, which sets the shape, dtype and device of all.
        is_drawn: Whether `x0` is random. `random` also holds if there are random effects.
        is_rounded: Whether it has a density only because w is rounded to integers.
        d: The size of w.
    """

    def __init__(
        self, x0: Any, sde: Any, example: Tensor | None = None, context: Context | None = None
    ) -> None:
        self.x0: Any = example if x0 is None else x0
        self.sde, self.context = sde, context or Context()
        self._is_deferred = callable(x0) and not _takes_count(x0)
        self.groups: Tensor | None = None
        self._is_levelled = False
        given = self._given()
        self.is_drawn = isinstance(given, Distribution) or (callable(x0) and not self._is_deferred)
        if example is not None:
            self.example = example
        elif self.is_drawn:
            with seeded(0):
                self.example = self._batch(as_states(self._sample(3), sde), 3)[:1]
        else:
            self.example = _one_state(as_states(given, sde).clone())
            if self._is_deferred and not torch.equal(as_states(given, sde), as_states(self._given(), sde)):
                raise ValueError(
                    "x0() gave two different states. For a random start, return a torch distribution, or "
                    "take the number of starts as an argument."
                )
        if not (self.is_drawn or self._is_deferred or isinstance(self.x0, Tensor)):
            self.x0 = self.example.clone()  # For `per_subject` to name.
        if not self.example.numel():
            raise ValueError("x0 is empty; it must hold at least one number.")
        if self.example.device.type == "mps":
            raise ValueError("Weights need float64, which Apple's MPS lacks. Move the SDE and x0 to the CPU.")
        self.example = self.example.to(torch.promote_types(self.example.dtype, torch.float32))

        self._effects = self.context.effect_size
        self.random = self.is_drawn or self._effects > 0
        self.has_density, self.is_rounded = self.random and not self.is_drawn, False
        self._size = 0 if self.has_density else self.example.numel()  # Of the part of w that is x0's.
        self._is_normal = False
        if isinstance(given, Distribution) and self._size <= LARGEST_STATE:
            self._standardise(given)
            self._is_normal = _is_normal(given)
        self.d = self._size + self._effects

    @property
    def present(self) -> Tensor:
        """`example`, or if x0 is a parameter or a function that returns a state, that as it is now."""
        is_live = self._is_deferred or (isinstance(self.x0, Tensor) and self.x0.requires_grad)
        if self.is_drawn or not (is_live or self.context.varies("x0")):
            return self.example
        given = self._given()
        given = given if isinstance(given, Tensor) else as_states(given, self.sde)
        return given.to(self.example).reshape(self.example.shape)

    def within(self, context: Context) -> Start:
        start = copy.copy(self)
        start.context, start.groups = context, None
        return start

    def for_groups(self, groups: Tensor) -> Start:
        """For rows in those `groups`, which are as in `Context`."""
        start = copy.copy(self)
        start.groups = groups if self.context.size > 1 else None
        return start

    def levelled(self) -> Start | None:
        """With equal odds for all its possible categories, or parts of a mixture, if it has any."""
        if not self.has_density or not self.is_drawn or not _levelled(self._given()):
            return None
        start = copy.copy(self)
        start._is_levelled = True
        return start

    def select(self, rows: Tensor) -> Start:
        return self if self.groups is None else self.for_groups(self.groups[rows])

    def draw(self, num: int, generator: torch.Generator | None) -> Tensor:
        """States `(num, n)` from the prior."""
        z = quick_normal((num, self._effects), self.example, generator) if self._effects else None
        z = self.example.new_empty(num, 0) if z is None else z
        if not self.is_drawn:
            return self._states(z)
        copies = (
            generator.copies if isinstance(generator, CommonGenerator) and generator.is_shared(num) else 1
        )
        seed, pieces = draw_seed(generator), list[Tensor]()
        for groups, own in zip(by_row(self.context.blocks(self.groups, z), z).chunk(copies), z.chunk(copies)):
            if not pieces or self.context.varies("x0"):
                with seeded(seed):
                    drawn = self.for_groups(_in_blocks(groups))._states(own, "different")
            pieces.append(drawn)
        return torch.cat(pieces)

    def typical(self) -> Tensor:
        """States `(groups or 1, N, n)` from each group's prior, all by the same random numbers."""
        groups = self.context.size if self.context.varies("x0") else 1
        size = self.example.numel()
        points = self._whitened(size * self._is_normal + self._effects)
        noise, z = points.repeat(groups, 1).tensor_split([size * self._is_normal], 1)
        if not self.is_drawn:
            return self._states(z).unflatten(0, (groups, -1))
        count = min(_DRAWS // 2, CALL_VALUES // (8 * groups * size))
        each = 1 if self._is_normal else max(_LEAST_DRAWS, count // len(points))  # For each z.

        def drawn(noise: Tensor) -> Tensor:
            if self._is_normal:
                mean, root = self._normal().to(noise).tensor_split([size], 1)
                return mean + noise @ root.view(size, size).T
            with seeded(0):
                return self._drawn(len(noise) * each).reshape(len(noise), -1)

        x = self._call(drawn, noise, z, "same").reshape(-1, size).to(z)
        as_states(x, None)  # Names a start that is not finite.
        return torch.cat([x, z.repeat_interleave(each, 0)], 1).unflatten(0, (groups, -1))

    def is_gaussian(self, effects: Sequence[Tensor]) -> bool:
        """Whether the graph shows a fixed state or a normal law, whose mean is affine in those tensors."""
        if self.is_drawn and not self._is_normal:
            return False
        code, size = Code(lambda _: [self._normal()], [self.example], [], self.example), self.example.numel()
        degrees = [math.inf] if code.listing is None else code.degrees(code.inputs(effects))
        return max(degrees[:size]) <= 1 and max(degrees[size:], default=0) <= 0

    def given_effects(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """For a fixed or normal x0: its mean in the rows with those effects, and a root of its covariance."""
        size = self.example.numel()
        mean, root = self._call(lambda _: self._normal(), z, z).double().tensor_split([size], 1)
        return mean, root.unflatten(1, (size, size * self.is_drawn))

    def moments(self, groups: int) -> tuple[Tensor, Tensor]:
        """The mean `(groups, n)` and the covariance of a start that `is_gaussian`."""
        z = pad(identity_like(self.example.new_empty(self._effects).double()), (0, 0, 1, 0)).repeat(groups, 1)
        means, roots = self.given_effects(z)
        means = torch.cat([means, z], 1).unflatten(0, (groups, -1))
        own = pad(roots[:: self._effects + 1], (0, 0, 0, self._effects))
        root = torch.cat([own, (means[:, 1:] - means[:, :1]).mT], 2)
        return means[:, 0], root @ root.mT

    def draw_noise(self, num: int, generator: torch.Generator | None) -> Tensor:
        """w `(num, d)` from the prior, in float64."""
        x = self.draw(num, generator).double()
        if self.is_rounded:
            x[:, : self._size] += uniform((num, self._size), x, generator) - 0.5
        return self.noise_of(x)

    def noise_of(self, x: Tensor) -> Tensor:
        if not self.has_density:
            return x
        x, z = x.tensor_split([self.example.numel()], 1)
        if not self.is_drawn:
            return z
        return torch.cat(
            [(self._call(self._unconstrained, x, z).detach() - self._centre) / self._scale, z], 1
        )

    def next(self, noise: Tensor) -> Tensor:
        if not self.has_density:
            return noise
        w, z = noise.tensor_split([self._size], 1)
        return torch.cat([self._call(self._constrained, w, z), z], 1) if self.is_drawn else self._states(z)

    def log_density(self, noise: Tensor) -> Tensor:
        """Of w, under the prior."""
        w, z = noise.tensor_split([self._size], 1)
        total = -0.5 * (z.square().sum(1) + self._effects * math.log(2 * math.pi))
        if self.is_drawn:
            total = total + self._call(self._log_density, w, z) + self._scale.log().sum()
        return total.masked_fill(~total.isfinite(), -torch.inf)  # Rounding has reached the support's edge.

    def probe(self) -> list[Tensor]:
        """What the user's own code gives, outside any group."""
        if not self.is_drawn:
            return [self._given().clone()] if isinstance(self._given(), Tensor) else []
        with seeded(0):
            results = [self._drawn(_LEAST_DRAWS)]
        if self.has_density:
            results += [self._log_density(self._scale.new_full((2, self._size), 0.3))]
        return results

    def _call(
        self, function: Callable[[Tensor], Tensor], rows: Tensor, z: Tensor, how: str = "error"
    ) -> Tensor:
        (result,) = self.context.call("x0", lambda own: [function(own)], [rows], self.groups, z, None, how)
        return result.expand(len(rows), *result.shape[1:])

    def _states(self, z: Tensor, randomness: str = "error") -> Tensor:
        def states(rows: Tensor) -> Tensor:
            return self._drawn(len(rows)) if self.is_drawn else self.present.flatten(1)

        x = self._call(states, z, z, randomness)
        if self.is_drawn:
            as_states(x, None)  # Names a start that is not finite.
        return torch.cat([x.to(z), z], 1)

    def _normal(self) -> Tensor:
        """One row with the mean, and for a normal law a root of its covariance."""
        if not self.is_drawn:
            return self.present.flatten(1)
        law = _innermost(self._given())
        root = law.scale.flatten().diag() if isinstance(law, Normal) else law.scale_tril.tril()  # type: ignore[attr-defined]
        root = torch.where(root.diagonal(0, -2, -1) > 0, root, math.nan)
        return torch.cat([law.mean.flatten(), root.flatten()])[None].to(self.example.device)

    def _whitened(self, size: int) -> Tensor:
        """Normal points `(N, size)`, whose mean is zero and whose covariance is the identity."""
        if not size:
            return self.example.new_empty(1, 0).double()
        z = quick_normal((max(_PAIRS, 2 * size), size), self.example, torch.Generator().manual_seed(0))
        z = torch.cat([z, -z]).double()
        return z @ torch.linalg.inv(torch.linalg.cholesky(z.T @ z / len(z))).T

    def _given(self) -> Any:
        """A distribution is copied, or it would keep what it derives from its present parameters."""
        given = self.x0() if self._is_deferred else _copied(self.x0)
        return _levelled(given) if self._is_levelled else given

    def _drawn(self, num: int) -> Tensor:
        x = self._sample(num)
        x = self._batch(x if isinstance(x, Tensor) else as_states(x, None), num)
        return check_shape(x, "The result of x0", (num, *self.example.shape[1:])).flatten(1).to(self.example)

    def _constrained(self, w: Tensor) -> Tensor:
        return _transform(self._given())(self._coordinates(w)).reshape(len(w), -1).to(w)

    def _log_density(self, w: Tensor) -> Tensor:
        v, transform = self._coordinates(w), _transform(law := self._given())
        x = transform(v)
        terms = log_density(law, x.to(self._native)), transform.log_abs_det_jacobian(v, x)
        density, change = (term.reshape(len(v), -1).sum(1).to(w) for term in terms)
        return density + change

    def _coordinates(self, w: Tensor) -> Tensor:
        return (self._centre + self._scale * w).to(self._native.device).reshape(len(w), *self._shape)

    def _unconstrained(self, x: Tensor) -> Tensor:
        shaped = x.to(self._native.device).reshape(len(x), *self._native.shape[1:])
        return _transform(self._given()).inv(shaped).reshape(len(x), -1).to(x)

    def _standardise(self, prior: Distribution) -> None:
        with seeded(0), torch.no_grad():
            x = prior.sample((_DRAWS,))
            try:
                v = _transform(prior).inv(x)
                log_density(prior, x)
            except NotImplementedError:  # The law has no density.
                return
            is_rounded = isinstance(_transform(prior), _Rounding)
            if is_rounded and self._size > _MOST_INTEGERS:
                return
            v = v + torch.rand(v.shape, device=v.device) - 0.5 if is_rounded else v
        self._native, self._shape = x[:0], v.shape[1:]
        v = v.reshape(_DRAWS, -1).to(self.example.device, torch.float64)
        low, self._centre, high = v.quantile(v.new_tensor([0.16, 0.5, 0.84]), 0)
        self._scale = (high - low) / 2
        if (self._scale > 0).all():
            self.has_density, self.is_rounded, self._size = True, is_rounded, v.shape[1]

    def _sample(self, num: int) -> Any:
        given = self._given()
        return given.sample((num,)) if isinstance(given, Distribution) else given(num)

    def _batch(self, x: Tensor, num: int) -> Tensor:
        if x.shape[:1] != (num,):
            raise ValueError(f"x0({num}) must return {num} states, (num, *state); got {tuple(x.shape)}.")
        if x.ndim == 1:
            return x[:, None]
        is_law = self._is_deferred or isinstance(self.x0, Distribution)
        return x[:, 0] if x.ndim == 3 and x.shape[1] == 1 and is_law else x


def _takes_count(function: Callable[..., Any]) -> bool:
    """Whether it draws a given number of starts. A default that is no integer only binds a variable."""
    if not (parameters := arguments(function)):
        return parameters is None
    first = parameters[0]
    is_positional = first.kind not in (first.KEYWORD_ONLY, first.VAR_KEYWORD)
    return is_positional and (first.default is first.empty or isinstance(first.default, int | None))


def _one_state(x: Tensor) -> Tensor:
    if x.ndim == 2 and len(x) > 1:
        raise ValueError(
            f"x0 must be one state, (n,) or (1, n); got shape {tuple(x.shape)}. For a random start pass a "
            "callable or a distribution; for a start for each subject, per_subject={'x0': starts}; for a "
            "matrix-valued state add a leading axis of 1. f and g must take any batch size."
        )
    # (1, H, W) is a grey image; any other leading 1 is a batch of one.
    return x if x.ndim in (2, 4) and len(x) == 1 else torch.atleast_1d(x)[None]


def _copied(value: Any) -> Any:
    if not isinstance(value, Distribution):
        return value
    law = copy.copy(value)
    vars(law).update({name: _copied(part) for name, part in vars(law).items()})
    return law


def _levelled(law: Distribution) -> Distribution | None:
    if isinstance(law, Categorical):
        return Categorical((log_masses(law) > -math.inf).to(law.probs), validate_args=False)
    level = copy.copy(law)
    parts = {name: _levelled(part) for name, part in vars(law).items() if isinstance(part, Distribution)}
    vars(level).update({name: part for name, part in parts.items() if part})
    return level if any(parts.values()) else None


class _Rounding(Transform):
    domain = codomain = constraints.real

    def _call(self, x: Tensor) -> Tensor:
        return x.round()

    def _inverse(self, y: Tensor) -> Tensor:
        return y

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return torch.zeros_like(x)


def _is_normal(law: Distribution) -> bool:
    law = law.base_dist if type(law) is Independent else law
    return type(law) is Normal or type(law) is MultivariateNormal and law.batch_shape.numel() == 1


def _innermost(law: Distribution) -> Distribution:
    part = getattr(law, "base_dist", None) or getattr(law, "component_distribution", None)
    return _innermost(part) if part else law


def _transform(law: Distribution) -> Transform:
    support: Any = law.support  # Its bounds may be parameters.
    inner: Any = _innermost(law).support
    if inner.is_discrete and support.is_discrete and not inner.event_dim:
        return _Rounding()
    if inner.is_discrete:
        raise NotImplementedError("Its values are not all the integers of a range.")
    if isinstance(law, MixtureSameFamily):
        return identity_transform  # Each component has its own.
    return biject_to(support)


def _in_blocks(groups: Tensor) -> Tensor:
    """One for each run of rows, if the runs are equally long."""
    distinct, counts = groups.unique_consecutive(return_counts=True)
    return distinct if (counts == counts[0]).all() else groups
