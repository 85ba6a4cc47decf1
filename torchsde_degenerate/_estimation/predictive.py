"""Paths given the data, with the parameters' uncertainty."""

from __future__ import annotations

import copy
import math
from typing import Any

import torch
from torch import Tensor

from .._base.limits import check_memory
from .._base.random import draw_seed, make_generator, systematic
from .._sampling.samples import Samples
from .posterior import Importance
from .weighing import REPLICATES, Weighed, Weigher


def posterior_paths(
    earlier: Importance, num: int, generator: torch.Generator | None, is_batch: bool
) -> Samples:
    """By importance sampling afresh from the proposal that `earlier` arrived at, with one path for each θ."""
    objective = copy.copy(earlier.weigher.objective)
    own = make_generator(draw_seed(generator), torch.device("cpu"))
    objective.keeps_paths, objective.generator = True, own
    objective.surface = objective.adapted(objective.theta)
    weigher = Weigher(objective, earlier.weigher.peaks)
    model = weigher.objective.surface.model
    dynamics, grid, subjects = model.dynamics, model.chain.grid, len(model.data)
    check_memory(
        (4 * num, subjects, dynamics.K, dynamics.n), dynamics.like.dtype, "These samples", "Ask for fewer"
    )
    kept: list[list[Tensor]] = []

    def redraw(u: Tensor, weighed: Weighed) -> Tensor:
        pieces, order = [], weighed.samplers.argsort(stable=True).argsort()
        for index in weighed.samplers.unique().tolist():
            sampler = weigher.samplers[index]
            thetas = weigher.objective.coordinates.theta(u[weighed.samplers == index])
            values, xs, energy = sampler.surface.paths(thetas, REPLICATES * sampler.paths, draw_seed(own))
            pieces.append((values.sum(1), xs.transpose(0, 1), energy))
        values, *paths = (torch.cat(parts)[order] for parts in zip(*pieces))
        kept.append(paths)
        return values

    importance = Importance(weigher, earlier.proposal, own, redraw)
    importance.run(num // 2)
    rows, drawn = systematic(importance.log_weights.softmax(0), num, own), len(importance.u)
    xs, energy = (torch.cat(parts)[rows] for parts in zip(*kept))
    xs, each = xs.permute(1, 2, 0, 3), dynamics.like.new_ones(subjects)
    fields: dict[str, Any] = {
        "log_weights": importance.log_evidence * each[:, None].repeat(1, num),
        "ess": each * importance.size / drawn,
        "log_likelihood": each * importance.log_evidence,
        "log_likelihood_se": each * math.sqrt(max(1 / importance.size - 1 / drawn, 0)),
        "energy": energy.T,
        "y": grid.gathered(model.data).to(each),
        "num_drawn": torch.full_like(each, drawn, dtype=torch.long),
    }
    fields = {name: value if is_batch else value[0] for name, value in fields.items()}
    at = None if grid.at is None else grid.at.squeeze(0).clone()
    fields |= {"labels": model.labels, "subjects": model.chain.context.subject_names}
    return Samples(grid.shown_times, dynamics.shaped(xs if is_batch else xs[:, 0]), at=at, **fields)
