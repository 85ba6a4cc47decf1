"""Finding the parameters of the user's code, naming them, and fixing them at other values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._base.inputs import as_grid
from .._base.naming import labels, named_tensors, registered
from .._base.random import make_generator
from .._base.substitution import Usage, changed, source
from .._proposals.model import Model
from .._sde.context import Context, Dependence, Probe, Table, agree, nudged
from .._sde.effects import correlations
from .._sde.grid import Steps
from .._sde.schemes import EULER
from .._training.setup import Problem
from .correlations import matrices
from .intervals import has_independent_intervals

Inspected = dict[tuple[str, ...], dict[str, Dependence]]  # By the names of the covariates.

_SLIVER = 1e-5  # Of the span: breaks so close are those of one jump.
_SHORTER = 4  # Times, that each further trial is.


def set_up(problem: Problem, like: Model | None = None, inspected: Inspected | None = None) -> Model:
    """With the trial states of a model that it is `like`, or else its own.

    At a poor θ the SDE's own paths may blow up, although the data hold them back. Shorter trials then serve.
    """
    chain, nodes = problem.chain()
    if inspected is not None:
        known = inspected.setdefault(tuple(chain.context.names), {})
        chain = chain.within(replace(chain.context, dependences=known))
    if like is not None and like.dynamics.n == chain.dynamics.n:
        return problem.model(chain, like.evidence.observed.pool)
    last, first_error = nodes[-1], None
    while True:
        try:
            return problem.set_up(chain, (last,), make_generator(0, chain.dynamics.like.device))[0]
        except ValueError as error:
            first_error, last = first_error or error, last // _SHORTER
            if last < _SHORTER or problem.at is None:
                raise first_error from first_error.__cause__


class Unknowns:
    """What `estimate` estimates. A row of θ holds them all, flattened in the order of `names`.

    `supports` are the user's constraints, which set the scale of each of the `random_effects`. Their sds and
    then their correlations come last, and are in `problem`, which is the user's with those effects.

    Attributes:
        model: The user's, at the start and with no random effects.
        inspected: What the models at other θ and on other steps need not find out again.
        y: The data `(B, M, k)`.
        steps: The coarsest that are sensible at the start, or `None` for Euler's on the user's grid.
    """

    def __init__(
        self,
        problem: Problem,
        model: Model,
        random_effects: Any = None,
        supports: Mapping[str, Any] | None = None,
    ) -> None:
        probes, owners = model.evidence.probes(), model.owners()
        named = named_unknowns(owners, list(probes.values()))
        if random_effects is not None:
            problem = problem.with_effects(random_effects, named, supports)
        if (effects := problem.effects) and len(model.data) < 2:
            raise ValueError("Random effects vary between subjects, so y must hold at least two.")
        named |= {f"sd({effect.name})": effect.sd.requires_grad_() for effect in effects}
        named |= {one.name: one.value.requires_grad_() for one in correlations(effects)}
        if not named:
            raise ValueError("There is nothing to estimate. Make each unknown an nn.Parameter of the SDE.")
        self.problem, self.names, self.parameters = problem, list(named), list(named.values())
        self.model = model
        self.inspected: Inspected = {}
        self.start = torch.cat([one.detach().flatten().double().cpu() for one in self.parameters])
        self.matrices = matrices(correlations(effects), len(self.start))

        grid = model.chain.grid
        self.y, self.steps = grid.gathered(model.data), None if grid.steps.scheme == EULER else grid.steps
        if self.steps is not None and model.dynamics.reads_time and not self.start.all():
            # An input in time whose size starts at zero shows its breaks only at another size.
            with suppress(ValueError):
                found = self.problem_on(self.lively, None).chain()[0].grid.steps
                self.steps = self.steps._replace(breaks=found.breaks, own_breaks=found.own_breaks)
        if self.steps is not None and not model.dynamics.reads_time and any(model.dynamics.may_jump):
            self._check_pulses(self.steps, float(grid.ts[-1] - grid.ts[0]))
        by_point = Table(self.parameters, self.split(self.start[None]))
        self._context = replace(model.chain.context, by_point=by_point, effects=effects, dependences={})
        # An effect on the noise makes a likelihood of it, which `model` does not yet have.
        is_remade = any(effect.tensor is problem.noise_std for effect in effects)
        self._context.inspect(set_up(self.problem).evidence.probes() if is_remade else probes)
        self.has_independent_intervals = has_independent_intervals(self.problem, model, self._context)

    def _check_pulses(self, steps: Steps, span: float) -> None:
        """Only a switch in t is averaged over its step. One by a clock makes the likelihood a staircase."""
        gaps = self.start.new_tensor(steps.breaks).diff()
        if ((gaps > _SLIVER * span) & (gaps < 2 * steps.longest)).any():
            moved = self.problem_on(nudged(self.start), None).chain()[0].grid.steps
            if len(moved.breaks) != len(steps.breaks) or not np.allclose(
                moved.breaks, steps.breaks, 0, _SLIVER * span
            ):
                raise ValueError(
                    "An unknown moves a brief input that a clock among the states switches on. Write that "
                    "input in t, or fix the unknown with requires_grad_(False)."
                )

    @cached_property
    def is_noiseless(self) -> bool:
        """Whether σ is zero at every state, time and θ, with a fixed start and no exact datum."""
        model, observation, dynamics = self.model, self.model.evidence.observed, self.model.dynamics
        with model.running():
            noise = observation.noise_at(torch.arange(len(model.evidence.nodes), device=model.data.device))
            if model.chain.start.is_drawn or ((noise.transpose(0, 1) == 0) & ~model.data.isnan()).any():
                return False
            effects = (one.tensor for one in self.problem.effects)
            varied = [*self.parameters, *model.chain.context.by_subject.tensors, *effects]
            is_constant = dynamics.degrees([0, 1, *dynamics.code.inputs(varied)])[1] <= 0
            x = dynamics.parted(observation.pool.states[:1])[0]
            return is_constant and not dynamics.diffusion(dynamics.times[0], x).values().any()

    @property
    def subject_names(self) -> tuple[str, ...]:
        return self.model.chain.context.subject_names

    @property
    def lively(self) -> Tensor:
        """The start, with no zero that could switch a part of the model off."""
        return torch.where(self.start == 0, nudged(self.start), self.start)

    @property
    def num_times(self) -> int:
        """At which anything is observed, over all subjects."""
        return int(self.y.isfinite().any(2).sum())

    @property
    def positive(self) -> list[str]:
        """The names of those that are standard deviations."""
        sds = [self.problem.noise_std, *(effect.sd for effect in self.problem.effects)]
        return [name for name, one in zip(self.names, self.parameters) if any(one is sd for sd in sds)]

    @property
    def supports(self) -> dict[str, Any]:
        """By name, further constraints that hold unless the user gives others."""
        return {}

    def split(self, theta: Tensor) -> list[Tensor]:
        """`(..., p)` as the parameters, each with those leading axes."""
        pieces = theta.split([one.numel() for one in self.parameters], -1)
        return [
            piece.reshape((*theta.shape[:-1], *one.shape)).to(one)
            for piece, one in zip(pieces, self.parameters)
        ]

    def by_name(self, theta: Tensor) -> dict[str, Tensor]:
        return dict(zip(self.names, self.split(theta)))

    def labels(self) -> list[str]:
        return [label for name, one in zip(self.names, self.parameters) for label in labels(name, one.shape)]

    def problem_at(self, theta: Tensor) -> Problem:
        """With the parameters pinned at `theta` `(p,)`, whatever becomes of the user's."""
        return replace(self.problem, pinned=Table(self.parameters, self.split(theta.clone())))

    def problem_on(self, theta: Tensor, steps: Steps | None) -> Problem:
        """As `problem_at`, with no more steps than the likelihood needs. Without any, they are chosen."""
        problem = replace(self.problem_at(theta), steps=steps)
        # `ts` may mark a brief input, so it stays until the steps have their breaks.
        return problem if steps is None else replace(problem, ts=as_grid(problem.ts)[[0, -1]])

    def context(self, base: Context, thetas: Tensor, subjects: Tensor) -> Context:
        """Groups ordered by the rows of `thetas`, and then by those `subjects` of `base`."""
        known = self._context
        context = replace(known, places=base.places, pinned=base.pinned, by_subject=base.by_subject)
        if base.names != known.names:  # The subjects are intervals, each with its own start.
            context = replace(context, dependences=known.dependences | {"x0": base.dependence("x0")})
        return context.at_points(self.split(thetas), subjects)


def named_unknowns(owners: Mapping[str, Any], probes: Sequence[Probe]) -> dict[str, Tensor]:
    """Registered parameters count even if they are never read. Others go by the variable that holds them."""

    def outputs() -> list[Tensor]:
        return [one.detach().clone() for probe in probes for one in probe()]

    with Usage() as usage:
        before = outputs()
    used = {id(tensor): tensor for tensor in map(source, usage.used.values())}
    if stale := [tensor for tensor in used.values() if not tensor.is_leaf]:
        raise ValueError(
            f"The model holds a tensor of shape {tuple(stale[0].shape)} that was computed from a parameter "
            f"beforehand (by {type(stale[0].grad_fn).__name__}), so it cannot follow that parameter. Compute "
            "it inside the function that uses it, or make it the parameter and give it a constraint."
        )

    def matters(tensor: Tensor) -> bool:
        """For one that torch's operations were not seen to read, as inside TorchScript."""
        with suppress(Exception), changed([tensor], [nudged(tensor)]):
            return not agree(outputs(), before, 0)
        return True

    named: dict[str, Tensor] = {}
    known, counted = set(), used.keys() | {id(tensor) for _, tensor in registered(owners)}
    for name, tensor in named_tensors(owners):
        if tensor.requires_grad and tensor.is_leaf and id(tensor) not in known:
            known.add(id(tensor))
            while name in named:
                name += "_"
            named |= {name: tensor} if id(tensor) in counted or matters(tensor) else {}
    if nameless := used.keys() - known:
        raise ValueError(
            f"The model reads {len(nameless)} parameters that have no name. Register them on the SDE, or fix "
            "them with requires_grad_(False)."
        )
    return named
