"""What `fit` returns for exit times."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from .._base.inputs import check_count, check_positive
from .._base.naming import named_tensors
from .._base.random import make_generator, uniform
from .._bridge import Bridge, nodes_at
from .._compile.session import session
from .._compiled import Compiled
from .._conditions.labels import columns
from .._sampling.samples import Samples
from .._sde.calls import reasons
from .._training.setup import Problem
from .likelihood import settled
from .process import Process
from .sampling import sampled
from .simulation import check_defined, sound_halvings, wander
from .survey import surveyed
from .trials import INSIDE, Exits


class ExitBridge(Bridge):
    """Trials given their exits. Nothing is trained, and each call uses the parameters as they are then.

    The calls do the work, so the `seed` and `max_seconds` of `fit` are theirs.
    """

    def __init__(
        self,
        problem: Problem,
        exits: Exits,
        seed: int | None = None,
        max_seconds: float | None = None,
        process: Process | None = None,
    ) -> None:
        """A `process` shows that the problem has been checked already."""
        self._problem, self._exits, self.losses, self.target = problem, exits, [], None
        self._max_seconds = None if max_seconds is None else check_positive(max_seconds, "max_seconds")
        self._process = process or surveyed(problem, exits)
        self._generator = None if seed is None else make_generator(seed, self.device)

    @property
    def _model(self) -> NoReturn:  # type: ignore[override]
        raise ValueError(
            "A bridge with exits has sample, log_likelihood and simulate, and nothing else. It holds no "
            "trained control, so in place of saving or changing it, call fit again."
        )

    @property
    def ts(self) -> Tensor:
        return self._process.ts.clone()

    @property
    def device(self) -> torch.device:
        return self._process.dynamics.like.device

    @property
    def dtype(self) -> torch.dtype:
        return self._process.dynamics.like.dtype

    @property
    def compiled(self) -> Compiled:
        with self._process.running():
            return Compiled(reasons())

    def refresh(self) -> Bridge:
        bridge = copy.copy(self)
        bridge._process = self._for(None)
        return bridge

    @session()
    def log_likelihood(  # type: ignore[override]
        self,
        y: Any = None,
        *,
        exits: Exits | None = None,
        at: Any = None,
        per_subject: Mapping[str, Any] | None = None,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """`(B,)`: each trial's log density, or if it is censored its log chance. It has no gradient.

        With `exits`, it is for those trials, with their own covariates and series.
        """
        process = self._for(exits, y, at, per_subject)
        with process.running():
            values = settled(process, generator or self._generator, self._max_seconds).values
        is_learned = any(one.requires_grad for _, one in named_tensors(process.owners))
        return _NoGradient.apply(values.to(process.dynamics.like), torch.zeros((), requires_grad=is_learned))

    @session()
    def sample(  # type: ignore[override]
        self,
        y: Any = None,
        num_samples: int = 1,
        *,
        exits: Exits | None = None,
        at: Any = None,
        per_subject: Mapping[str, Any] | None = None,
        generator: torch.Generator | None = None,
        times: Any = None,
    ) -> Samples:
        """The paths behind each trial, `(times, B, N, *state)`. They rest where they left.

        They are NaN after a trial was censored, and where it was a lapse.
        """
        process, num = self._for(exits, y, at, per_subject), check_count(num_samples, "num_samples")
        ts = process.ts.clone() if times is None else process.ts[nodes_at(process.ts, times)]
        with process.running():
            return sampled(process, ts, num, generator or self._generator, self._max_seconds)

    @session()
    def simulate(self, num: int = 1, *, generator: torch.Generator | None = None) -> tuple[Any, ...]:  # type: ignore[override]
        """New `at` and `by`, `(num, B)`, for trials with the same covariates. The end of `ts` censors them.

        With a series, y `(num, B, M, k)` follows, with NaN after each exit.
        """
        process, num, generator = self._for(None), check_count(num, "num"), generator or self._generator
        trials, span = torch.arange(len(process.kinds), device="cpu"), process.span
        with process.running():
            fates = wander(process, trials, num, sound_halvings(process, generator), generator)
            check_defined(fates)
            delay, lapse = (process.value_of(name).T for name in ("delay", "lapse"))
            at, ways = fates.times.cpu().view(-1, num) + delay, fates.exits.cpu().view(-1, num)
            chance, when, which = uniform((3, *at.shape), at, generator)
            ways = torch.where(
                chance < lapse, (which * len(self._exits.where)).long(), ways.masked_fill(at > span, INSIDE)
            )
            at = torch.where(chance < lapse, when * span, at.clamp_max(span))
            names = np.fromiter([*self._exits.where, None], object)
            found = (at.T + process.ts[0]).to(self.device), names[ways.T.numpy()]
            if process.observation is None:
                return found
            observation = process.observation.within(process.within(trials))
            y = observation.simulate(observation.value(fates.seen.flatten(0, 1)), generator)
        is_seen = (process.at[:, None] <= at[..., None]).to(y.device)
        y = y.view(*is_seen.shape, -1).masked_fill(~is_seen[..., None], math.nan)
        return *found, y.transpose(0, 1).to(self.dtype)

    def _for(self, exits: Exits | None, y: Any = None, at: Any = None, per_subject: Any = None) -> Process:
        if exits is not None:
            given = columns(per_subject, "per_subject")
            if missing := [name for name in self._process.context.names if name not in given]:
                raise ValueError(f"Other trials need {missing} in per_subject= too, as the fitted ones had.")
            return surveyed(replace(self._problem, y=y, at=at, per_subject=per_subject), exits)
        if any(one is not None for one in (y, at, per_subject)):
            raise ValueError("Other trials need their exits= too. Pass num_samples by name.")
        return surveyed(self._problem, self._exits)


class _NoGradient(torch.autograd.Function):
    """A sum with other terms would otherwise take the gradient to be zero."""

    @staticmethod
    def forward(context: Any, values: Tensor, _: Tensor) -> Tensor:
        return values.clone()

    @staticmethod
    def backward(context: Any, *_: Tensor) -> NoReturn:
        raise RuntimeError("The log likelihood of exits has no gradient. To learn parameters, use estimate.")
