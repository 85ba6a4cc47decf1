"""The numbers in the user's code, which show whether it is still the model that steps were chosen for."""

from __future__ import annotations

import torch
from torch import Tensor

from .._base.calculus import zeroed
from .._base.naming import named_tensors
from .._proposals.model import Model

_MOVED = 0.05  # The relative change after which the steps are checked again.
_MOST_PARAMETERS = 64  # In one tensor.
_PROBED = 8  # Trial states, on which the code is run: at every time, if it has no graph.


def settings(model: Model) -> list[Tensor] | None:
    """The tensors that it holds, and the numbers in its graph, and its values. Given steps need none."""
    chain = model.chain
    if chain.grid.steps.are_given:
        return None
    with model.running():
        code, observation = chain.dynamics.code, model.evidence.observation
        owned = named_tensors(
            {name: one for name, one in model.owners().items() if code.listing is None or name}
        )
        found = [*{id(one): one for _, one in owned}.values(), *code.captured]
        x = chain.start.example.flatten(1) if observation is None else observation.pool.states
        x, times = x[:: 1 + len(x) // _PROBED], chain.grid.shown_times.to(chain.dynamics.times)
        if code.listing is not None:
            numbers = [float.fromhex(one.value) for one in code.listing.lines if one.op == "constant"]
            found += torch.tensor(numbers, dtype=torch.float64, device="cpu")
            # A small move of a parameter may be a large one of a rate, as in Arrhenius's law.
            found += [zeroed(one).abs().mean() for one in chain.probe(x, times[:1])]
        else:
            found += chain.probe(x, times[: None if chain.dynamics.reads_time else 1])
        return [
            zeroed(one.detach().to("cpu", torch.float64, copy=True)) for one in found if not one.is_complex()
        ]


def has_moved(model: Model, before: list[Tensor] | None) -> bool:
    """Any move counts if the SDE reads the time or jumps with a clock, since it may move a jump."""
    steps = model.chain.grid.steps
    with model.running():
        now = settings(model)
        has_clock = bool(steps.breaks or steps.own_breaks) and model.dynamics.may_read_a_clock
        share = _MOVED * (not (model.dynamics.reads_time or has_clock))
    if before is None or now is None:
        return False
    if [one.shape for one in before] != [one.shape for one in now]:
        return True
    return any(((new - old).abs() > share * _sizes(old)).any() for old, new in zip(before, now))


def _sizes(values: Tensor) -> Tensor:
    """Among the weights of a network, some are always near zero. Parameters each have their own units."""
    return values.abs() + (values.abs().median() if values.numel() > _MOST_PARAMETERS else 0)
