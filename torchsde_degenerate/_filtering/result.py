"""The result of `Bridge.filter`."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import chain, repeat
from typing import Any

from torch import Tensor

from .._conditions.labels import own_labels
from .._proposals.model import Model
from .sweep import Answers


@dataclass
class Filtered:
    """What the model says at each of the M times of a series, with no use of later data.

    For a batch, each tensor but `at` and `y` gains that axis after time, and is NaN after a subject's last.

    Attributes:
        at, y: The times and the data.
        mean, std: Of the state, given the data up to and including each time, `(M, *state)`.
        predicted: N draws of each datum, given the earlier ones, `(M, N, k)`.
        log_likelihoods: Of each datum given the earlier ones, `(M,)`. They sum to log p(y).
        residuals: `(M, k)`. Under the model, each column is independent standard normals, also for counts.
            They are NaN where y is missing.
        predicted_mean, predicted_std: Of the state, given the earlier data, `(M, *state)`.
        labels: The names of time and of y's columns, where they came with names.
        subjects: The names of the subjects in the order of the batch, if they have any.
    """

    at: Tensor
    y: Tensor
    mean: Tensor
    std: Tensor
    predicted: Tensor
    log_likelihoods: Tensor
    residuals: Tensor
    predicted_mean: Tensor
    predicted_std: Tensor
    labels: tuple[str | None, ...] = ()
    subjects: tuple[str, ...] = ()

    def to_frame(self) -> Any:
        """A pandas frame with a row for each value of y that is not missing.

        Its columns are `subject`, `time`, `column`, `value`, `prediction` and `residual`. A prediction is the
        mean given the earlier data. Subjects and columns with no names are numbered from 0.
        """
        import pandas

        y = self.y.cpu().reshape(-1, *self.y.shape[-2:])
        means, residuals = (
            one.cpu().reshape(y.shape[1], len(y), -1).transpose(0, 1)
            for one in (self.predicted.mean(-2), self.residuals)
        )
        subjects = own_labels(self.subjects) or range(len(y))
        names = [name or j for j, name in zip(range(y.shape[2]), chain(self.labels[1:], repeat(None)))]
        rows, times, columns = places = (~y.isnan()).nonzero(as_tuple=True)
        table = {
            "subject": [subjects[row] for row in rows.tolist()],
            "time": self.at.expand(y.shape[:2])[rows, times].numpy(),
            "column": [names[j] for j in columns.tolist()],
        }
        numbers = {"value": y, "prediction": means, "residual": residuals}
        return pandas.DataFrame(table | {name: one[places].numpy() for name, one in numbers.items()})

    @classmethod
    def of(cls, answers: Answers, model: Model, y: Tensor, is_batch: bool) -> Filtered:
        dynamics, grid = model.dynamics, model.chain.grid
        totals = answers.log_likelihood
        tables = [dynamics.shaped(answers.mean), dynamics.shaped(answers.std), answers.predicted]
        tables += [totals.diff(dim=1, prepend=0 * totals[:, :1]), answers.residuals]
        tables += [dynamics.shaped(answers.predicted_mean), dynamics.shaped(answers.predicted_std)]
        y, *tables = (grid.gathered(table).to(dynamics.like) for table in (y, *tables))
        at = grid.requested[-1:] if grid.at is None else grid.at.squeeze(0)
        fields: list[Any] = [one.transpose(0, 1) if is_batch else one[0] for one in tables]
        fields += [model.labels, model.chain.context.subject_names]
        return cls(at.clone(), y if is_batch else y[0], *fields)
