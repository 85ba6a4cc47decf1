"""A first look at the SDE: a few thousand of its own paths, and some far-flung ones."""

from __future__ import annotations

from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from .._base.calculus import magnitude, spread
from .._base.errors import TooCoarse
from .._base.limits import POOL_VALUES, check_memory, paths_within_budget
from .._base.random import quick_normal
from .._conditions.observation import Observation, Pool
from .._proposals.defensive import amplified_noise
from .._sde.chain import Chain
from .._sde.dynamics import check_finite, scale_noise
from .._sde.noise import Dense
from .._sde.projection import row_basis

_PATHS, _SERIES_PATHS = 2048, 256
_SERIES_STEPS = (20, 400)  # The fewest and the most that show what the G of a series is like.
_MOST_BLOWN = 0.01  # The share of the SDE's own paths that may blow up. In a series, the data hold them back.
_MOST_BLOWN_IN_SERIES = 0.5
_LEAST_ROUNDINGS, _LEAST_NOISE = 20, 4  # Roundings that the spread of paths must span, and the noise of data.
_OFFSET = 1e-4  # Of a spread: a rounding that only a far origin gives. Data may be sharper than any other.
_CHEAP_RANK = 8  # Up to this many channels, P costs little for each path.
_PROBED = 64  # The paths on which σ is inspected.
_OFTEN = 0.1  # A share of states that counts, as where σ has a kernel.


class Trial(NamedTuple):
    xs: Tensor  # The ordinary paths, in float64.
    dB: Tensor
    pool: Pool


def try_paths(chain: Chain, generator: torch.Generator, last_node: int | None = None) -> Trial:
    """To the end, or for a series whose data end at `last_node`, through its first steps."""
    dynamics, is_series = chain.dynamics, last_node is not None
    steps = dynamics.K
    if last_node is not None:
        steps = min(max(last_node, _SERIES_STEPS[0]), _SERIES_STEPS[1], steps)
    values = (steps + 1) * (2 * dynamics.n + 2 * dynamics.d)
    num = max(8, min(_SERIES_PATHS if is_series else _PATHS, paths_within_budget(values)))
    check_memory((num, values), torch.float64, f"The {num} trial paths of fit", "Use a coarser grid")
    hs = dynamics.clock.diff()[:steps]
    noise = [
        quick_normal((steps, num, dynamics.d), hs, generator),
        amplified_noise(hs, num // 8 + 2, dynamics.d, generator),
    ]
    dB = torch.cat(noise, 1)
    del noise
    xs, dB = chain.replay(dB, generator), scale_noise(dynamics, dB)
    is_sound = (xs[-1].abs() <= chain.largest).all(1)
    if (~is_sound[:num]).double().mean() > (_MOST_BLOWN_IN_SERIES if is_series else _MOST_BLOWN):
        _explain_blow_up(chain, xs[:, :num])
    has_noise = any(chain.at(k, x[:_PROBED])[1].values().any() for k, x in enumerate(xs[:-1]))
    if not has_noise and not chain.start.random and not is_series:
        raise ValueError("σ is zero on every trial path, so there is no noise to steer. Check the SDE's g.")
    usual = int(is_sound[:num].sum())
    xs, dB = (xs, dB) if is_sound.all() else (xs[:, is_sound], dB[:, is_sound])
    times = xs[-1:] if not is_series else xs[1:].flip(0)[:: -(-steps // 8)]
    size = max(16, POOL_VALUES // dynamics.n)
    ordinary = times[:, :usual].transpose(0, 1).flatten(0, 1)[:size]
    far = times[:, usual:].flatten(0, 1)[: size // 8]
    return Trial(
        xs[:, :usual], dB[:, :usual].to(dynamics.like), Pool(torch.cat([ordinary, far]), len(ordinary))
    )


def _explain_blow_up(chain: Chain, xs: Tensor) -> None:
    dynamics, xs = chain.dynamics, xs.to(chain.dynamics.like)
    is_sound = xs.isfinite().all(2)
    chain.check_changes()
    try:
        for k in (is_sound[:-1] & ~is_sound[1:]).any(1).nonzero()[:, 0].tolist():
            dynamics.at(k, xs[k, is_sound[k], : chain.start.example.numel()])
    except Exception as error:
        raise TooCoarse(
            f"The SDE raised an error on its own paths: {error!r}. f and g must be defined wherever a step "
            "can land (clamp what goes under a root)."
        ) from error
    check_finite(dynamics.ts, xs)


def check_resolution(chain: Chain, pool: Pool, observation: Observation | None) -> None:
    """Refuse paths whose spread or data are lost in the rounding of the dtype that the user's code sees."""
    eps, states = torch.finfo(chain.dynamics.like.dtype).eps, pool.states[: pool.usual]
    remedy = "Use float64, or subtract" if eps > torch.finfo(torch.float64).eps else "Subtract"
    pairs = [(spread(states), magnitude(states), "the state", any)]
    if observation is not None and not observation.tilt:
        g = observation.g[: observation.pool.usual]
        pairs.append((spread(g), magnitude(g) * ~observation.is_label, "observe", all))
    for spreads, sizes, name, enough in pairs:
        resolved = (spreads > _LEAST_ROUNDINGS * eps * sizes)[spreads > 0].tolist()
        if resolved and not enough(resolved):
            raise ValueError(
                f"The noise moves {name} by no more than a few roundings of {chain.dynamics.like.dtype}: its "
                f"spread is {spreads.tolist()!s:.80} around {sizes.tolist()!s:.80}. {remedy} the offset."
            )
    if observation is not None and (blur := _blur(observation)):
        raise ValueError(
            f"The state is so far from zero that one rounding of {chain.dynamics.like.dtype} moves observe "
            f"by {blur:.2g}, which these data would show. {remedy} the offset."
        )


def _blur(observation: Observation) -> float:
    """The rounding of a column of G, if a far origin has made it too coarse for the noise of its data."""
    rounding = observation.eps * observation.size
    rounding = rounding * (rounding > _OFFSET * observation.scale)
    if observation.tilt or not observation.dtype.is_floating_point or not rounding.any():
        return 0.0
    g = observation.g[: observation.pool.usual]
    for one in observation.measurements:
        covariates, own = observation.context.datum(one.covariates, None, None, g), rounding[one.columns]
        with suppress(NotImplementedError, ValueError):  # It has no moments, or rejects the moved values.
            law, moved = (one.law(g[:, one.columns] + shift, *covariates) for shift in (0, own))
            is_blurred = (moved.mean - law.mean).abs() > law.stddev / _LEAST_NOISE
            if is_blurred.reshape(len(g), -1).any(1).double().mean() > _OFTEN:
                return float(own.max())
    if not observation.has_noise_std:
        return 0.0
    noise = observation.noise_at(g.new_zeros(1).long()).amax((0, 1))
    return float((rounding * ((noise > 0) & (rounding > noise / _LEAST_NOISE))).max())


def needs_projection(chain: Chain, xs: Tensor) -> bool:
    """Whether σ often has a kernel, and P is cheap."""
    for k in range(0, len(xs) - 1, -(-len(xs) // 4)):
        sigma = chain.at(k, xs[k + 1, :_PROBED])[1]
        values = sigma.values()
        if not isinstance(sigma, Dense) and chain.dynamics.diagonal:
            ranks = (values != 0).sum(1)
        elif chain.dynamics.d <= _CHEAP_RANK or (values == values[:1]).all():
            matrix = sigma.matrix()[: _PROBED if chain.dynamics.d <= _CHEAP_RANK else 1]
            ranks = row_basis(matrix.to(chain.dynamics.like)).any(1).sum(0)
        else:
            return False
        if (ranks < chain.dynamics.d).double().mean() > _OFTEN:
            return True
    return False
