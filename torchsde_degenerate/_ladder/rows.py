"""The rows of a large batch on which its steps are checked."""

from __future__ import annotations

import torch
from torch import Tensor

from .._base.calculus import zeroed
from .._proposals.model import Model

_ROWS = 64  # That are chosen by their data, and at most as many again by their subjects' traits.
_EXTREMES, _STATES = 3, 8  # Subjects at each end of a trait, and the states and steps that compare drifts.


def checked_rows(model: Model, y: Tensor) -> Tensor:
    """They range from the middle of the batch to its edge, and hold the most unusual subjects."""
    if len(y) <= _ROWS:
        return torch.arange(len(y), device=y.device)
    gaps = (y - y.nanmedian(0).values).abs().flatten(1)
    distances = (gaps / gaps.nanmean(0)).nan_to_num(0).mean(1)
    shares = 1 - torch.linspace(0, 1, _ROWS, device=y.device) ** 2
    rows = distances.argsort()[(shares * (len(y) - 1)).round().long()]
    if model.chain.context.size == len(y):
        order = _traits(model).argsort(0)
        rows = torch.cat([rows, torch.cat([order[:_EXTREMES], order[-_EXTREMES:]]).T.flatten()[:_ROWS]])
    return rows.unique()


def _traits(model: Model) -> Tensor:
    """For each subject: how much its drift varies, and the range of its covariates, doses and error bars."""
    context, (states, usual) = model.chain.context, model.evidence.observed.pool
    x = states[torch.arange(_STATES, device=states.device) * usual // _STATES]
    steps = {j * (model.dynamics.K - 1) // (_STATES - 1) for j in range(_STATES)}
    drifts = torch.cat([model.chain.at(k, x.repeat(context.size, 1))[0] for k in sorted(steps)], 1)
    found = [drifts.unflatten(0, (context.size, -1)).std(1).norm(dim=1).nan_to_num(torch.inf)]
    for table in *context.by_subject.values, *context.by_event.values(), *context.by_datum.values():
        if len(table) > 1:
            own = zeroed(table[context.subjects].to(x)).reshape(context.size, -1)
            found += [own.amax(1), own.amin(1)]
    return torch.stack(found, 1)
