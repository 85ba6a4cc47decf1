"""The one place that reads a torchsde SDE.

Inside the package states are flat, `(N, n)`, and so is noise, `(N, d)`. The user's methods still see
the shape and the dtype of x0, whatever dtype the caller works in.
"""

from __future__ import annotations

import copy
import dis
import inspect
import math
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._base.calculus import differentiating
from .._base.errors import FINER, TooCoarse
from .._base.inputs import check_choice, check_count, check_real, check_shape, model_times
from .._base.limits import LARGEST_STATE
from .._base.random import normal
from .._compile.branches import each_way
from .._compile.code import Code
from .._compile.facts import may_jump
from .._compile.session import session
from .modes import evaluating
from .noise import Dense, Diagonal, Implicit, Projection, Sigma, distinct

_METHODS = {
    "drift": "f",
    "diffusion": "g",
    "prior_drift": "h",
    "diffusion_prod": "g_prod",
    "drift_and_diffusion": "f_and_g",
    "drift_and_diffusion_prod": "f_and_g_prod",
}
_NOISE_TYPES = "diagonal", "scalar", "additive", "general"
_MOST_GUESSED_CHANNELS = 64
_MOST_BOUNDED, _BOUNDARY_STATES = 32, 32  # Coordinates that are tried at zero, and the states for each.


class Dynamics:
    """An SDE on a grid. `x` is any batch of its states; it fixes their shape, dtype and device.

    The SDE's state has `size` numbers. The chain's has `n`, since it ends in that many `effects`. With
    `keeps_digits` it gets the time in float64.
    """

    def __init__(
        self,
        sde: Any,
        x: Tensor,
        ts: Tensor,
        names: Mapping[str, str] | None = None,
        noise_size: int | None = None,
        effects: int = 0,
        keeps_digits: bool = False,
    ) -> None:
        check_choice(getattr(sde, "noise_type", None), "sde.noise_type", _NOISE_TYPES)
        check_choice(getattr(sde, "sde_type", None), "sde.sde_type", ("ito", "stratonovich"))
        self.sde, self.names, self.methods = sde, dict(names or {}), _find_methods(sde, names or {})
        self._mentions_time = any(mentions_time(one) for name, one in self.methods.items() if name != "h")
        # Merging the ways through each method, and not through a whole step, keeps their number small.
        self.methods = {name: partial(each_way, one) for name, one in self.methods.items()}
        self._is_joint = "f_and_g" in self.methods or "f_and_g_prod" in self.methods
        if hasattr(sde, "check_grid"):  # An SDE that stands for a discrete chain has only one.
            sde.check_grid(ts)
        self.ts, self.times, self.K = ts, model_times(ts, x, keeps_digits), len(ts) - 1
        self.clock = ts.to(x.device)  # Every digit, for our own use.
        self.hs: list[float] = ts.diff().tolist()
        self.state_shape, self.size = tuple(x.shape[1:]), x[0].numel()
        self.n, self.diagonal = self.size + effects, sde.noise_type == "diagonal"
        self.like = x.new_empty(0)
        self._factored: tuple[Tensor, Projection] | None = None

        # An odd batch size that is not n exposes a result which only broadcasts to the right shape.
        self._example = probe = x[:1].flatten(1).repeat(5 if self.size == 3 else 3, 1)
        if torch.is_grad_enabled() and self.size <= LARGEST_STATE:
            with suppress(Exception):  # A value that the SDE computes once and keeps then shows its origin.
                self._probe(probe, noise_size, torch.enable_grad)
        try:
            self._adapt(probe, noise_size)
        except (RuntimeError, IndexError) as error:
            raise ValueError(
                f"The SDE failed on a batch of {len(probe)} states of shape {self.state_shape}, {x.dtype}, "
                f"on {x.device}: {error}\nGive x0 the shape, dtype and device that the SDE's methods expect. "
                "f and g must take any batch size, so they cannot hold one context for each path."
            ) from error
        self.noise_shape = self.state_shape if self.diagonal else (self.d,)

    def _adapt(self, x: Tensor, noise_size: int | None) -> None:
        """To what `sdeint` allows: a layer that takes only float32 times, and a force that is a gradient."""
        plain = self.methods
        autograd: dict[str, Callable[..., Any]] = {
            name: partial(_with_autograd, one) for name, one in plain.items()
        }
        ways = [(one, times) for one in (plain, autograd) for times in (self.times, self.times.to(x.dtype))]
        for self.methods, self.times in ways[:-1]:
            with suppress(RuntimeError):
                return self._probe(x, noise_size)
        self.methods, self.times = ways[-1]
        self._probe(x, noise_size)

    def _probe(self, x: Tensor, noise_size: int | None, mode: Any = torch.no_grad) -> None:
        with mode(), evaluating(self.sde):
            self.d = self.size if self.diagonal else self._count_channels(x, noise_size)
            self.given(self.times[0], x)[1].apply(x.new_zeros(len(x), self.d))
            self._coupled = self.sde.sde_type == "stratonovich" and self._is_coupled(x)

    def parted(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The SDE's state, and the random effects."""
        return x[:, : self.size] if self.n > self.size else x, x[:, self.size :]

    def shaped(self, x: Tensor) -> Tensor:
        x = x[..., : self.size] if self.n > self.size else x
        return x if len(self.state_shape) == 1 else x.unflatten(-1, self.state_shape)

    def shown(self, x: Tensor) -> Tensor:
        """Flat states as the user's functions take them."""
        return self.shaped(x.to(self.like.dtype))

    def at(self, k: int, x: Tensor) -> tuple[Tensor, Sigma]:
        return self(self.times[k], x)

    def __call__(self, t: Tensor, x: Tensor) -> tuple[Tensor, Sigma]:
        """Itô's drift, and σ."""
        b, sigma = self.given(t, x)
        if self.sde.sde_type == "stratonovich" and (len(x) == 1 or len(sigma.values()) > 1):
            b = b + self._ito_correction(t, x, sigma)
        return b, sigma

    def drift(self, t: Tensor, x: Tensor) -> Tensor:
        """Itô's drift alone."""
        if self._is_joint or self.sde.sde_type == "stratonovich":
            return self(t, x)[0]
        return self.methods["f"](t, self.shown(x)).flatten(1).to(x.dtype)

    def diffusion(self, t: Tensor, x: Tensor) -> Sigma:
        """σ alone."""
        if self._is_joint or "g_prod" in self.methods:
            return self.given(t, x)[1]
        return self._matrix(self.methods["g"](t, self.shown(x)), x)

    @property
    def key(self) -> Hashable:
        """The same for all that read one SDE in one way."""
        return id(self.sde), tuple(self.names.items()), self.state_shape, self.like.dtype, self.times.dtype

    @property
    def code(self) -> Code:
        """Of b and σ as the SDE states them, at a state and a time."""

        def given(x: Tensor, t: Tensor) -> list[Tensor]:
            b, sigma = self.given(t, x)
            return [b, sigma.values()]

        with session() as own, evaluating(self.sde):
            if (key := (Dynamics, self.key)) not in own.known:
                code = Code(given, [self._example], [self.times[0]], self._example[:1])
                if code.listing is None and self._mentions_time and self.size <= LARGEST_STATE:
                    _check_forgets(partial(given, self._example), self.times)
                own.known[key] = code, self.sde
            return own.known[key][0]

    @property
    def reads_time(self) -> bool:
        """Whether b or σ can depend on the time, at any state and any values of the SDE's tensors."""
        return self._mentions_time and self.code.may_read[1]

    @property
    def may_read_a_clock(self) -> bool:
        """Whether a coordinate may run at a fixed rate, while the SDE is no polynomial."""
        may_have_one = self.code.listing is None or min(self.code.degrees([0])[: self.size]) <= 0
        return self.size > 1 and may_have_one and max(self.degrees()) == math.inf

    def degrees(self, variables: Collection[int] = (0,)) -> tuple[float, float]:
        """Of b and of σ, in the state or in those inputs of `code`, as `degrees` gives them. ∞ if unknown."""
        if self.code.listing is None:
            return math.inf, math.inf
        found = self.code.degrees(variables)
        return max(found[: self.size]), max(found[self.size :])

    def jumps_in(self, tensors: Iterable[Tensor]) -> bool:
        """Whether the graph shows that b or σ may jump as those move."""
        return self.code.listing is not None and any(may_jump(self.code.listing, self.code.inputs(tensors)))

    @property
    def may_jump(self) -> tuple[bool, bool]:
        """Whether b can as the state moves, and whether σ can."""
        found = [True] * (self.size + 1) if self.code.listing is None else may_jump(self.code.listing, [0])
        return any(found[: self.size]), any(found[self.size :])

    @property
    def is_compiled(self) -> bool:
        return self.code.listing is not None

    @property
    def noise_may_vary(self) -> bool:
        """Whether σ depends on the state. Without a graph that is a guess, which affects only the cost."""
        return self._seems_to_vary if self.code.listing is None else self.degrees()[1] > 0

    @cached_property
    def _seems_to_vary(self) -> bool:
        """NaN shows that even where a parameter now hides it."""
        x = self._example[:1]
        shifts = x.new_tensor([0, math.nan, -100, -3, -0.1, 0.1, 3, 100])[:, None]
        try:
            with torch.no_grad(), evaluating(self.sde):
                times = self.times[:: 1 + self.K // 8] if self.reads_time else self.times[:1]
                values = [self.diffusion(t, x + shifts * (1 + x.abs())).values() for t in times]
        except Exception:
            return True
        return not all((one == one[:1]).all() for one in values)

    @cached_property
    def lowest(self) -> Tensor | None:
        """`(1, n)`: zero for coordinates that seem unable to turn negative, as a population is, or else −∞.

        It is `None` where that does not matter to a guide, which alone may use this guess.
        """
        if self.size > _MOST_BOUNDED or self.degrees()[0] <= 1:
            return None
        start, is_own = self._example[:1], torch.eye(self.size, device=self.like.device)[:, None] > 0
        shifts = normal((_BOUNDARY_STATES, self.size), start, torch.Generator().manual_seed(0))
        x = torch.where(is_own, 0, start + shifts * (1 + start.abs()))
        with suppress(Exception), torch.no_grad(), evaluating(self.sde):
            b, sigma = self.given(self.times[0], x.flatten(0, 1))
            is_held = ((b >= 0) & (sigma.matrix() == 0).all(2)).view_as(x)
            if (is_bounded := (is_held | ~is_own).flatten(1).all(1) & (start[0] >= 0)).any():
                return pad(torch.where(is_bounded, 0, -math.inf), (0, self.n - self.size), value=-math.inf)[
                    None
                ]
        return None

    def given(self, t: Tensor, x: Tensor) -> tuple[Tensor, Sigma]:
        """The drift and σ as the SDE states them, from the methods that torchsde's Euler would call."""
        methods, state = self.methods, self.shown(x)
        if "f_and_g_prod" in methods:
            b = methods["f_and_g_prod"](t, state, self._shaped_noise(x.new_zeros(len(x), self.d)))[0]
            sigma = self._product(lambda v: methods["f_and_g_prod"](t, state, v)[1], x)
        elif "g_prod" in methods and "f" in methods:
            b = methods["f"](t, state)
            sigma = self._product(lambda v: methods["g_prod"](t, state, v), x)
        else:
            b, g = self._f_and_g(t, state)
            sigma = self._matrix(g, x)
        check_real(check_shape(b, "The drift f", state.shape), "The drift f")
        return b.flatten(1).to(x.dtype), sigma

    def projection(self, sigma: Sigma) -> Projection:
        """v ↦ P v. A matrix that all paths share is factored again only when it changes."""
        if isinstance(sigma, Diagonal) or len(matrix := distinct(sigma.matrix())) > 1:
            return (sigma if isinstance(sigma, Diagonal) else Dense(matrix.to(self.like))).projection()
        factored = self._factored
        if factored is None or factored[0].dtype != matrix.dtype or not torch.equal(matrix, factored[0]):
            # The rank is judged in the dtype that σ was computed in.
            factored = self._factored = matrix.detach().clone(), Dense(matrix.to(self.like)).projection()
        return factored[1]

    def is_additive(self, xs: Tensor) -> bool:
        """Whether σ is the same on all the paths `xs`, whatever the SDE's `noise_type` claims."""
        steps = range(self.K - 1, -1, -max(1, self.K // 16))
        return all((g == g[:1]).all() for g in (self.given(self.times[k], xs[k])[1].values() for k in steps))

    def _f_and_g(self, t: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        if "f_and_g" in self.methods:
            return self.methods["f_and_g"](t, state)
        return self.methods["f"](t, state), self.methods["g"](t, state)

    def _shaped_noise(self, v: Tensor) -> Tensor:
        return self.shown(v) if self.diagonal else v.to(self.like.dtype)

    def _matrix(self, g: Tensor, x: Tensor) -> Sigma:
        num = len(x)
        shape = (num, *self.state_shape) if self.diagonal else (num, *self.state_shape, self.d)
        if self.diagonal or getattr(g, "shape", None) != (num, self.size, self.d):
            check_shape(g, f"With {self.sde.noise_type} noise, the diffusion g", shape)
        check_real(g, "The diffusion g")
        g = (g[:1] if g.stride(0) == 0 else g).to(x.dtype)
        return Diagonal(g.flatten(1)) if self.diagonal else Dense(g.flatten(1, -2))

    def _product(self, g_prod: Callable[[Tensor], Tensor], x: Tensor) -> Sigma:
        def product(v: Tensor) -> Tensor:
            moved = check_shape(g_prod(self._shaped_noise(v)), "g_prod", (len(x), *self.state_shape))
            return moved.flatten(1).to(x.dtype)

        return Diagonal(product(torch.ones_like(x))) if self.diagonal else Implicit(product, x, self.d)

    def _count_channels(self, x: Tensor, declared: int | None) -> int:
        t, state = self.times[0], self.shaped(x)
        if self.sde.noise_type == "scalar":
            return 1
        if "g" in self.methods or "f_and_g" in self.methods:
            g = self.methods["f_and_g"](t, state)[1] if "f_and_g" in self.methods else None
            g = self.methods["g"](t, state) if g is None else g
            return g.shape[-1] if getattr(g, "ndim", 0) else 1
        if (declared := declared or getattr(self.sde, "noise_size", None)) is not None:
            return check_count(declared, "sde.noise_size")
        # A product alone does not state its width, but it usually accepts only one.
        accepted = []
        for self.d in range(1, _MOST_GUESSED_CHANNELS + 1):
            try:
                self.given(t, x)[1].apply(x.new_ones(len(x), self.d))
                accepted.append(self.d)
            except (RuntimeError, IndexError, ValueError):
                continue
        if len(accepted) == 1 or (len(accepted) == 2 and accepted[0] == 1):  # Width 1 may broadcast.
            return accepted[-1]
        raise ValueError(
            "The SDE defines its noise only as a product, which does not tell the number of noise "
            "channels. Set it as the attribute `noise_size` on the SDE."
        )

    def _is_coupled(self, x: Tensor) -> bool:
        """Whether an entry of σ may depend on other coordinates than its own row's."""
        if not self.diagonal or self.size <= 16:
            return True
        index = torch.arange(self.size, device=x.device)
        before = self.given(self.times[0], x)[1].values()
        for bit in range(self.size.bit_length()):
            for moved in ((index >> bit) % 2 == 0, (index >> bit) % 2 == 1):
                after = self.given(self.times[0], x + moved * (0.1 * x.abs() + 0.1))[1].values()
                if (after != before)[:, ~moved].any():
                    return True
        return False

    def with_difference(self, difference: Tensor) -> Dynamics:
        other = copy.copy(self)
        vars(other)["difference"] = difference
        return other

    @cached_property
    def difference(self) -> Any:
        """For Itô's correction: a tenth of the noise of the shortest step that is not a sliver."""
        hs = self.ts.diff()
        return 0.1 * math.sqrt(hs[hs > 1e-4 * hs.mean()].min())

    def _ito_correction(self, t: Tensor, x: Tensor, sigma: Sigma) -> Tensor:
        """½ Σ_j (∂σ_j) σ_j by central differences, so that σ needs no autograd."""
        delta = self.difference
        total = torch.zeros_like(x)
        for j in range(self.d if self._coupled else 1):
            e = x.new_zeros(len(x), self.d)
            e[:, j if self._coupled else slice(None)] = 1
            shift = delta * sigma.apply(e)
            total = total + self.given(t, x + shift)[1].apply(e) - self.given(t, x - shift)[1].apply(e)
        return total / (4 * delta)


def mentions_time(method: Callable[..., Any]) -> bool:
    """A plain function that never names its first argument cannot read it, whatever else it does."""
    if not inspect.isfunction(function := getattr(method, "__func__", method)):
        return True
    return _names_argument(function.__code__, int(function is not method))


@lru_cache
def _names_argument(code: CodeType, place: int) -> bool:
    if code.co_argcount <= place or {"locals", "vars", "eval", "exec"} & set(code.co_names):
        return True
    named = (
        one.argval if isinstance(one.argval, tuple) else (one.argval,) for one in dis.get_instructions(code)
    )
    return any(code.co_varnames[place] in one for one in named)


def _check_forgets(given: Callable[[Tensor], list[Tensor]], times: Tensor) -> None:
    """A solver calls the SDE in order of time, and we do not. One that is random is not judged."""
    is_changed = False
    with suppress(Exception), torch.no_grad():
        order = times[0], times[0], *times[:: 1 + len(times) // 8], times[-1], times[0]
        first, again, *_, last = (torch.cat([one.flatten() for one in given(t)]) for t in order)
        is_changed = torch.equal(first, again) and not torch.allclose(first, last)
    if is_changed:
        raise ValueError(
            "The SDE gives other values at the first time once it has been called at later ones, so it keeps "
            "a state. Compute f and g from t and x alone, as in `rate = late if t > 15 else early`."
        )


def _with_autograd(method: Callable[..., Any], t: Tensor, x: Tensor, *more: Tensor) -> Any:
    if torch.is_grad_enabled() and x.requires_grad:
        return method(t, x, *more)
    with differentiating():
        return method(t.clone(), x.detach().clone().requires_grad_(), *(v.clone() for v in more))


def _find_methods(sde: Any, names: Mapping[str, str]) -> dict[str, Callable[..., Any]]:
    for key, name in names.items():
        check_choice(key, "A key of names", _METHODS)
        if not hasattr(sde, name):
            raise ValueError(f"names[{key!r}] is {name!r}, but the SDE has no such method.")
    wanted = {method: names.get(key, method) for key, method in _METHODS.items()}
    found = {method: getattr(sde, name) for method, name in wanted.items() if hasattr(sde, name)}
    ways = ({"f", "g"}, {"f", "g_prod"}, {"f_and_g"}, {"f_and_g_prod"})
    if not any(way <= found.keys() for way in ways):
        raise ValueError(
            "The SDE must define f and g, f and g_prod, f_and_g or f_and_g_prod, or name its own methods "
            f"through names=; it has {sorted(found) or 'none of them'}."
        )
    return found


def scale_noise(dynamics: Dynamics, noise: Tensor) -> Tensor:
    """Standard normal `(K, N, d)` to ΔB, in place."""
    return noise.mul_(dynamics.ts[: len(noise) + 1].diff().sqrt().to(noise)[:, None, None])


def check_finite(ts: Tensor, xs: Tensor) -> None:
    """Raise if a path of `xs` `(K + 1, N, n)` blew up. A state that is not finite never recovers."""
    blown = ~xs[-1].isfinite().all(1)
    if blown.any():
        first = int(xs[:, blown].isfinite().flatten(1).all(1).sum())
        raise TooCoarse(
            f"The SDE blew up: {int(blown.sum())} of {len(blown)} paths ({blown.float().mean():.1%}) "
            f"became NaN or infinite, the first at t = {ts[first]:.6g}. Check that f and g are finite "
            f"wherever a step can land (clamp what goes under a square root). {FINER}."
        )
