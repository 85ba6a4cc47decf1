"""What `estimate` returns."""

from __future__ import annotations

import math
import numbers
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from statistics import NormalDist
from typing import Any

import torch
from torch import Tensor

from .._base.inputs import check_count
from .._base.naming import labels
from .._base.random import systematic
from .._base.substitution import changed
from .._bridge import Bridge
from .._conditions.labels import own_labels
from .._io import bridge as saved_bridge
from .._io import estimate as saved
from .._io.folder import read_folder, write_folder
from .._sampling.samples import Samples
from .._smc.weights import normalised
from .findings import Findings
from .objective import Objective
from .posterior import Importance
from .predictive import posterior_paths
from .profiles import profile_intervals


@dataclass(repr=False, eq=False)
class Estimate:
    """Parameters learned from data. It prints as a table.

    Attributes:
        values: By name, the maximum of the likelihood, or with priors the posterior means.
        std_errors: From the observed information, or with priors the posterior sds. They are infinite for
            what the data do not determine, and NaN on a boundary.
        log_likelihood: At `values`.
        log_likelihood_se: Its Monte Carlo error. It is NaN for an estimate that was saved by release 0.3.
        converged: Whether the search or the sampling came to its proper end.
        notes: In words, whatever keeps this from being an ordinary result.
        cov: The covariance of all the numbers in `values`, flattened in its order. Off its diagonal it is NaN
            for a number with no finite standard error.
        num_data: The number of values in y that are not missing.
        grid_error: The largest error of a value that is due to the step, in its standard errors.
        draws: With priors: by name, equally weighted posterior draws `(num_draws, *shape)`.
        log_evidence: With priors: log p(y), with the parameters integrated out.
        ess: With priors: the number of independent draws that the weighted ones behind `draws` are worth.
        effects: For each random effect, the subjects' posterior means of that parameter, `(B, *shape)`.
    """

    values: dict[str, Tensor]
    std_errors: dict[str, Tensor]
    log_likelihood: float
    converged: bool
    notes: list[str]
    cov: Tensor
    num_data: int
    grid_error: float
    draws: dict[str, Tensor] | None = None
    log_evidence: float | None = None
    ess: float | None = None
    effects: dict[str, Tensor] = field(default_factory=dict)
    log_likelihood_se: float = field(default=math.nan, kw_only=True)
    _num_free: int = field(kw_only=True)  # Fewer than the numbers in `values`, if a constraint ties some.
    _bounds: Tensor = field(kw_only=True)  # `(p, 2)`, of the constraints.
    _y: Tensor = field(kw_only=True)
    _fit: Callable[[], Bridge] = field(kw_only=True)
    _profile: Callable[[float], Tensor] | None = field(default=None, kw_only=True)
    _profiles: dict[float, Tensor] = field(default_factory=dict, kw_only=True)
    _importance: Importance | None = field(default=None, kw_only=True)
    _is_batch: bool = field(default=False, kw_only=True)
    _effect_sds: dict[str, Tensor] = field(default_factory=dict, kw_only=True)
    _subjects: Sequence[str] = field(default=(), kw_only=True)

    @cached_property
    def bridge(self) -> Bridge:
        """The model given the data, at `values` whatever becomes of your parameters.

        It is fitted on first use, from near the steps that the estimate needed.
        """
        return self._fit()

    @property
    def aic(self) -> float:
        """Akaike's criterion: twice the number of free unknowns, less twice `log_likelihood`."""
        return 2 * self._num_free - 2 * self.log_likelihood

    def conf_int(self, level: float = 0.95, *, profile: bool = False) -> dict[str, tuple[Tensor, Tensor]]:
        """By name, `(low, high)`. With priors, these are the posterior's quantiles.

        Otherwise they are Wald's, on a scale that keeps them within the constraints. With `profile`, they
        hold the values that a likelihood ratio test would not reject, which also serves on a boundary. An end
        that the data leave open is the constraint's bound, or infinite.
        """
        low, high = (self._by_name(ends) for ends in self._intervals(level, profile).T)
        return {name: (low[name], high[name]) for name in self.values}

    def to_frame(self, level: float = 0.95, *, profile: bool = False) -> Any:
        """A pandas frame with a row for each number: its `estimate`, `std_error`, `low` and `high`."""
        import pandas

        table, columns = self._table(level, profile).numpy(), ["estimate", "std_error", "low", "high"]
        return pandas.DataFrame(table, pandas.Index(self._labels(), name="parameter"), columns)

    def effects_frame(self) -> Any:
        """A pandas frame with a row for each subject, and for each effect the columns "name" and "sd(name)".

        They are the mean and the sd of that subject's own value of the parameter, given the data.
        """
        if not self.effects:
            raise ValueError("This estimate has no random effects. Pass random_effects to estimate.")
        import pandas

        columns: dict[str, list[float]] = {}
        for name, means in self.effects.items():
            sds = self._effect_sds.get(name, math.nan * means)  # Earlier releases saved none.
            for label, mean, sd in zip(
                labels(name, means.shape[1:]), *(one.reshape(len(one), -1).T for one in (means, sds))
            ):
                columns |= {label: mean.tolist(), f"sd({label})": sd.tolist()}
        subjects = own_labels(self._subjects) or range(len(self._y))
        return pandas.DataFrame(columns, pandas.Index(subjects, name="subject", tupleize_cols=False))

    def to_arviz(self) -> Any:
        """The draws as one chain, with the data. `ess` and `log_evidence` are in the posterior's `attrs`."""
        if self.draws is None:
            raise ValueError("ArviZ takes a posterior: pass priors to estimate. For a table, use to_frame.")
        import arviz

        groups: Any = {
            "posterior": {name: draws[None].cpu().numpy() for name, draws in self.draws.items()},
            "observed_data": {"y": (self._y if self._is_batch else self._y[0]).cpu().numpy()},
        }
        data = arviz.from_dict(**groups) if arviz.__version__.startswith("0.") else arviz.from_dict(groups)
        data["posterior"].attrs.update(ess=self.ess, log_evidence=self.log_evidence)
        return data

    def sample(self, num_samples: int = 1, *, generator: torch.Generator | None = None) -> Samples:
        """Paths given the data, each with its own draw of the parameters.

        Their `log_likelihood` is the evidence.
        """
        if self._importance is None and self.draws is not None:
            raise ValueError(
                "A loaded estimate cannot draw new parameters. Use bridge.sample, or estimate again."
            )
        if (earlier := self._importance) is None:
            raise ValueError(
                "Paths with the parameters' uncertainty need a posterior: pass priors to estimate. For paths "
                "at the estimated values, use bridge.sample."
            )
        with torch.inference_mode(False), torch.no_grad():
            return posterior_paths(
                earlier, check_count(num_samples, "num_samples"), generator, self._is_batch
            )

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the folder that `load` reads. It holds `bridge` too, which is fitted first if need be."""
        parts = {"estimate": saved.write(vars(self))}
        try:
            parts |= {"scheduler": saved_bridge.scheduler_part(self.bridge.ts), "bridge": self.bridge._pack()}
        except (ValueError, RuntimeError) as refusal:
            warnings.warn(f"The estimate is saved without its bridge. {refusal}", stacklevel=2)
        write_folder(Path(folder), parts)

    @classmethod
    def load(
        cls,
        folder: str | os.PathLike[str],
        *,
        sde: Any = None,
        observe: Any = None,
        x0: Any = None,
        likelihood: Any = None,
        interventions: Any = None,
    ) -> Estimate:
        """The numbers need no code. For `bridge`, pass it again as to `Bridge.load`.

        Its parameters may have any values, and are left as they are.
        """
        parts = read_folder(Path(folder))
        if "estimate" not in parts:
            raise ValueError(f"{folder} holds no estimate. For a bridge, use Bridge.load.")
        code = {
            "sde": sde,
            "observe": observe,
            "x0": x0,
            "likelihood": likelihood,
            "interventions": interventions,
        }

        def refuse() -> Bridge:
            remedy = "Pass sde= and observe= to load." if "bridge" in parts else "It was saved without one."
            raise ValueError(f"This estimate was loaded with no bridge. {remedy}")

        try:
            found = cls(**saved.read(*parts["estimate"]), _fit=refuse)
            if "bridge" in parts and any(one is not None for one in code.values()):
                with changed(*(pinned := saved.pinned(found.values, code))):
                    vars(found)["bridge"] = Bridge(*saved_bridge.read(*parts["bridge"], code, pinned))
        except (KeyError, TypeError, RuntimeError) as error:
            raise ValueError(f"The estimate in {folder} is incomplete or does not fit: {error!r}") from error
        return found

    def __repr__(self) -> str:
        titles = ("estimate", "std error") if self.draws is None else ("mean", "sd")
        rows: list[tuple[str, ...]] = [("", *titles, "2.5%", "97.5%")]
        for label, (value, error, *ends) in zip(self._labels(), self._table(0.95, False).tolist()):
            rows.append(
                (label, _rounded(value, error), f"{error:.3g}", *(_rounded(end, error) for end in ends))
            )
        widths = [max(map(len, column)) for column in zip(*rows)]
        lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
        noise = f" ± {self.log_likelihood_se:.2f}" * math.isfinite(self.log_likelihood_se)
        lines.append(
            f"log likelihood {self.log_likelihood:.2f}{noise}, AIC {self.aic:.2f}, {self.num_data:,} data"
        )
        if self.log_evidence is not None:
            lines.append(f"log evidence {self.log_evidence:.2f}, ESS {self.ess:.0f}")
        return "\n".join([*lines, *self.notes])

    def _labels(self) -> list[str]:
        return [label for name, value in self.values.items() for label in labels(name, value.shape)]

    def _by_name(self, flat: Tensor) -> dict[str, Tensor]:
        pieces = flat.split([value.numel() for value in self.values.values()])
        return {
            name: one.reshape(value.shape).to(value)
            for (name, value), one in zip(self.values.items(), pieces)
        }

    def _table(self, level: float, profile: bool) -> Tensor:
        return torch.column_stack(
            [_flat(self.values), _flat(self.std_errors), self._intervals(level, profile)]
        )

    def _intervals(self, level: float, profile: bool) -> Tensor:
        if isinstance(level, bool) or not isinstance(level, numbers.Real) or not 0 < float(level) < 1:
            raise ValueError(f"level must be a share between 0 and 1, such as 0.95; got {level!r}.")
        if level < 0.5:  # statsmodels takes the share that an interval misses.
            raise ValueError(
                f"level is the share that the intervals cover, and must be at least 0.5; got {level:g}. For "
                f"alpha = {level:g}, pass {1 - level:g}."
            )
        level, z = float(level), NormalDist().inv_cdf((1 + level) / 2)
        if self.draws is not None:
            if profile:
                raise ValueError("A posterior has no profile. Leave out profile=True for its quantiles.")
            draws = torch.cat([one.reshape(len(one), -1).cpu().double() for one in self.draws.values()], 1)
            return draws.quantile(draws.new_tensor([1 - level, 1 + level]) / 2, 0).T
        if not profile:
            return _wald(_flat(self.values), z * _flat(self.std_errors), *self._bounds.T)
        if level not in self._profiles:
            if self._profile is None:
                raise ValueError(
                    "A profile starts from a search that has converged, in this process. Estimate again; "
                    "profiles that are asked for before save are saved too."
                )
            with torch.inference_mode(False), torch.no_grad():
                self._profiles[level] = self._profile(z)
        return self._profiles[level].clone()


def report(
    objective: Objective,
    findings: Findings,
    importance: Importance | None,
    num_draws: int,
    fit: Callable[[], Bridge],
) -> Estimate:
    unknowns, coordinates, y = objective.unknowns, objective.coordinates, objective.unknowns.y
    found = Estimate(
        unknowns.by_name(findings.theta.clone()),
        unknowns.by_name(findings.covariance.diagonal().sqrt()),
        findings.height,
        findings.failure is None,
        _notes(unknowns.labels(), findings),
        findings.covariance.to(unknowns.parameters[0].device),
        int(y.isnan().logical_not().sum()),
        findings.grid_error,
        log_likelihood_se=findings.height_error,
        _num_free=len(coordinates.scales),
        _bounds=coordinates.bounds(),
        _y=y,
        _fit=fit,
        _importance=importance,
        _subjects=unknowns.subject_names,
    )
    for matrix in coordinates.matrices if found.converged else ():
        is_held = (objective.held.isfinite() & ~objective.is_idle).tolist()
        if any(is_held[place - len(findings.theta)] for place in matrix.places):  # They end u, as they do θ.
            found.notes.append(
                f"The maximum is on the boundary where {', '.join(one.name for one in matrix.pairs)} make a "
                "singular matrix, so fewer effects fit as well. The standard errors take that as known."
            )
    if findings.optimum is not None and found.converged:
        found._profile = partial(profile_intervals, objective, findings.optimum)
    if importance is not None:
        rows = systematic(normalised(importance.log_weights), num_draws, objective.generator)
        found.draws = unknowns.by_name(coordinates.theta(importance.u[rows]))
        found.log_evidence, found.ess = importance.log_evidence, importance.size
    return found


def _notes(names: list[str], findings: Findings) -> list[str]:
    notes, variances = [], findings.covariance.diagonal().tolist()
    if findings.failure is not None:
        notes.append(f"The search did not converge: {findings.failure}")
    if undetermined := [name for name, one in zip(names, variances) if math.isinf(one)]:
        notes.append(
            f"The data do not determine {', '.join(undetermined)}: other values fit them as well. Fix one, "
            "or give priors."
        )
    if findings.failure is None and (
        bounded := [name for name, one in zip(names, variances) if math.isnan(one)]
    ):
        notes.append(
            f"The maximum is on the boundary for {', '.join(bounded)}, or at infinity, or the data "
            "cannot tell it from there. So it has no standard error, and the others take it as known."
        )
    return notes + findings.notes


def _flat(values: dict[str, Tensor]) -> Tensor:
    return torch.cat([value.flatten().cpu().double() for value in values.values()])


def _wald(values: Tensor, margins: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Symmetric in the log of the distance from a bound, or in the log odds between two."""
    below = (values - low)[:, None]
    above = (high - values)[:, None]
    moves = margins.outer(values.new_tensor([-1, 1]))
    odds = (moves * (1 / below + 1 / above)).exp()
    ends = torch.where(below.isfinite(), low[:, None] + below * odds, high[:, None] - above / odds)
    between = low[:, None] + (below + above) / (1 + above / (below * odds))
    ends = torch.where((below + above).isfinite(), between, ends)
    ends = torch.where(below.isfinite() | above.isfinite(), ends, values[:, None] + moves)
    ends = torch.where(margins[:, None] == 0, values[:, None], ends)
    return torch.where(margins.isinf()[:, None], torch.stack([low, high], 1), ends)


def _rounded(value: float, error: float) -> str:
    """To three digits of its error, and at least four of its own."""
    is_known = value != 0 and math.isfinite(value) and 0 < error < math.inf
    extra = math.floor(math.log10(abs(value))) - math.floor(math.log10(error)) if is_known else 0
    return f"{value:.{max(4, 3 + extra)}g}"
