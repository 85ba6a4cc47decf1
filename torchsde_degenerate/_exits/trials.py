"""`Exits`, and its tables as tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._base.inputs import as_data, as_tensor
from .._conditions.labels import Entries, Labels, by_subject, entries, name_subjects, names_of
from .._sde.grid import snapped

INSIDE = -1  # In place of an exit, for a trial that is censored.


@dataclass(frozen=True, eq=False)
class Exits:
    """When each trial first left a region, and by which way. Pass it as `exits=` of `fit` or `estimate`.

    Args:
        where: By name, functions from states to `(N,)` that are negative inside, and positive beyond that
            exit. One may also name an argument `t`.
        at: For each trial, the time at which it left, plus `delay`.
        by: For each trial, the name of its exit. `None` or NaN means that it was still inside. With one exit,
            `by` may be left out.
        delay: A number or a parameter.
        lapse: The share of trials that are uniform over `ts` and the exits. It may be a parameter.
    """

    where: Mapping[Any, Callable[..., Any]]
    at: Any
    by: Any = None
    _: KW_ONLY
    delay: Any = 0.0
    lapse: Any = 0.0

    def __post_init__(self) -> None:
        where = self.where
        if not isinstance(where, Mapping) or not where or not all(map(callable, where.values())):
            raise TypeError(
                "where must be a dict from names to functions, like {'upper': lambda x: x[:, 0] - 1}; got "
                f"{where!r:.80}."
            )
        if self.by is None and len(where) > 1:
            raise ValueError(f"There are {len(where)} exits, so pass by=, with each trial's name for one.")
        for name, most in ("delay", math.inf), ("lapse", 1):
            value = as_tensor(given := getattr(self, name), name)
            if value.numel() != 1 or not 0 <= value < most:
                raise ValueError(f"{name} must be one number in [0, {most}); got {value.tolist()!s:.80}.")
            if isinstance(given, Tensor) and not given.is_leaf:
                raise ValueError(
                    f"{name} was computed from a parameter, so it cannot follow it. Make it one."
                )
            is_own = isinstance(given, Tensor) and given._base is None  # Then `per_subject` may name it.
            object.__setattr__(self, name, given if is_own else value.double().clone())


class Trials(NamedTuple):
    """`(B,)` on the CPU: each one's time since the start, with the delay, and the number of its exit."""

    times: Tensor
    exits: Tensor
    labels: Labels

    @classmethod
    def read(cls, exits: Exits, ts: Tensor, others: Mapping[str, Entries], known: Labels | None) -> Trials:
        """`others` are the further arguments with an entry for each trial, and `known` a series' subjects."""
        own = {"The exits' at": _listed(exits.at, "The exits' at")}
        own |= {} if exits.by is None else {"by": _listed(exits.by, "by")}
        if not (labels := name_subjects(own | dict(others), known)):
            raise ValueError("The exits' at must list one time for each trial; got none.")
        at, *by = (by_subject(value, labels, name) for name, value in own.items())
        times = as_data(at, "The exits' at").to(ts)
        if times.numel() != len(labels):
            raise ValueError(
                f"The exits' at must list one time for each trial; got shape {tuple(times.shape)}."
            )
        times = snapped(ts[[0, -1]], times.flatten())
        if len(rows := (~((times >= ts[0]) & (times <= ts[-1]))).nonzero()):
            raise ValueError(
                f"Trial {labels[int(rows[0])]} has the time {float(times[rows[0]]):.10g}, but each must lie "
                f"within the range of ts, [{ts[0]:.10g}, {ts[-1]:.10g}]. For a trial that never left, give "
                "the time until which it was watched, and None in by. For a later one, extend ts."
            )
        numbers = _numbers(list(exits.where), by[0], labels) if by else [0] * len(labels)
        return cls(times - ts[0], torch.tensor(numbers, device="cpu"), labels)


def _listed(value: Any, name: str) -> Entries:
    """A single number or name is one trial."""
    is_single = isinstance(value, str) or not hasattr(value, "__len__") or getattr(value, "ndim", 1) == 0
    return Entries([value]) if is_single else entries(value, name)


def _numbers(names: list[Any], by: list[Any], labels: Labels) -> list[int]:
    def plain(name: Any) -> str:
        name = name.item() if hasattr(name, "item") else name
        return names_of([int(name) if isinstance(name, bool) else name])[0]

    known, numbers = {plain(name): number for number, name in enumerate(names)}, []
    for label, name in zip(labels, by):
        is_missing = name is None or name is np.ma.masked or plain(name) in ("nan", "<NA>")
        if not is_missing and plain(name) not in known:
            raise ValueError(
                f"Trial {label} left by {plain(name)!r}, but where names only {names!s:.200}. For a trial "
                "that was still inside, give None or NaN."
            )
        numbers.append(INSIDE if is_missing else known[plain(name)])
    return numbers
