"""A study's covariates and random effects as JSON and tensors. The user's tensors go by their names."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._conditions.labels import names_of, own_labels
from .._conditions.measurement import NOISE
from .._conditions.study import code_owners
from .._conditions.subjects import find_tensor
from .._proposals.model import Model
from .._sde.context import Context, Table
from .._sde.effects import Correlation, Effect, correlations

_LARGEST = sys.float_info.max  # Stands for infinity, which JSON lacks.


def pack_context(model: Model) -> tuple[dict[str, Any], dict[str, Tensor]]:
    context, owners = model.chain.context, model.owners()
    varied = [
        *zip(context.names, context.by_subject.tensors),
        *((one.name, one.tensor) for one in context.effects),
    ]
    config = {
        "subjects": context.size,
        "labels": pack_labels(context.subject_names),
        "per_subject": list(context.names),
        "per_datum": list(context.by_datum),
        "per_event": list(context.by_event),
        "correlations": [
            [effect.name, one.name, one.row, one.column]
            for effect in context.effects
            for one in effect.correlations
        ],
        "effects": [[one.name, max(one.low, -_LARGEST), min(one.high, _LARGEST)] for one in context.effects],
        # These two are saved by value, so they would lose their tie to a tensor of the user's.
        "aliases": {key: name for key in ("x0", NOISE) for name, one in varied if one is owners[key]},
    }
    tables = {"per_subject": context.by_subject.values, "per_datum": context.by_datum.values()}
    tables["effect_sd"] = [effect.sd.detach().clone() for effect in context.effects]
    tables["per_event"] = context.by_event.values()
    tables["correlation"] = [one.value.detach().clone() for one in correlations(context.effects)]
    return config, {f"{kind}.{j}": table for kind, some in tables.items() for j, table in enumerate(some)}


def pack_labels(names: Sequence[str]) -> list[str | int]:
    """Whole numbers stay so, and other labels become text."""
    return [own if type(own) is int else str(name) for name, own in zip(names, own_labels(names))]


def unpack_context(
    config: Mapping[str, Any] | None, tensors: dict[str, Tensor], code: Mapping[str, Any]
) -> tuple[Context, Any]:
    """Also gives x0, and leaves the tensor that stands for the noise in `tensors`."""
    x0 = tensors["x0"].clone() if code.get("x0") is None else code["x0"]
    if config is None:
        return Context(), x0
    parts = code.get("observe"), code.get("likelihood"), tensors.get(NOISE), x0, code.get("interventions")
    owners = code_owners(code["sde"], *parts)

    def found(name: str) -> Tensor:
        return find_tensor(name, owners, "The saved model")

    def bound(value: float) -> float:
        return value * 2 if abs(value) == _LARGEST else value

    def pairs(effect: str) -> list[Correlation]:
        listed = enumerate(config.get("correlations", ()))
        return [
            Correlation(name, row, column, tensors[f"correlation.{j}"])
            for j, (owner, name, row, column) in listed
            if owner == effect
        ]

    aliases = {key: found(name) for key, name in config["aliases"].items()}
    tensors |= {NOISE: aliases[NOISE]} if NOISE in aliases else {}
    varied, count = [found(name) for name in config["per_subject"]], config["subjects"]
    context = Context(
        subjects=torch.arange(count, device=tensors["x0"].device) if count > 1 else None,
        labels=names_of(config.get("labels", ())) or range(count),
        names=config["per_subject"],
        by_subject=Table(varied, [tensors[f"per_subject.{j}"].to(one) for j, one in enumerate(varied)]),
        by_datum={name: tensors[f"per_datum.{j}"] for j, name in enumerate(config["per_datum"])},
        by_event={name: tensors[f"per_event.{j}"] for j, name in enumerate(config.get("per_event", ()))},
        effects=[
            Effect(name, found(name), tensors[f"effect_sd.{j}"], bound(low), bound(high), pairs(name))
            for j, (name, low, high) in enumerate(config["effects"])
        ],
    )
    return context, aliases.get("x0", x0)
