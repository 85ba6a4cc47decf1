"""The likelihood of a study whose SDE, given the random effects, is linear or has no noise."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._base.limits import MOST_PATHS
from .._base.random import make_generator, uniform
from .._proposals.model import Model
from .._smc.weights import effective_size, log_mean, normalised
from .kalman import is_gaussian
from .laplace import LATTICE_REACH, Draws, Integrand, Peaks, climb, on_lattice, standard_draws
from .mixture import sobol
from .subsets import Subset
from .surface import Coupling, Surface, subject_moments
from .unknowns import Unknowns

_MOST_EFFECTS = 8  # Newton's method takes their square in paths.
_ROUNDS, _COLD_ROUNDS, _SETTLING = 4, 10, 30  # Of that method: from the anchors, from zero, and to move them.
_LEAST_PAIRS = 4  # Of draws in a replicate.
_PILOT_PAIRS, _EVEN = 64, 0.5  # And the effective share of those draws that shows a sound proposal.
_STARTS, _SPREAD = 2, 1.5  # Pairs of climbs to other peaks for each effect, and their scale in prior sds.
_APART, _NEGLIGIBLE = 3.0, math.log(1000)  # Such a peak is so many sds off, and at most so much lower.
_CORNER, _MOST_CORNERS = 0.05, 0.2  # A change of Laplace's value that shows one, and the share that may.
_MOST_DOUBTS = 3
_SPACING, _LEAST_SD = 2.0, 0.03  # Of a lattice, in sds of the narrowest peak, and that in the prior's.
_CPU = torch.device("cpu")


def is_integrable(unknowns: Unknowns) -> bool:
    effects = unknowns.problem.effects
    if not 0 < sum(one.tensor.numel() for one in effects) <= _MOST_EFFECTS:
        return False
    is_noise_fixed = all(one.tensor is not unknowns.problem.noise_std for one in effects)
    return unknowns.is_noiseless or is_noise_fixed and is_gaussian(unknowns.model, ())


class IntegratedSurface(Surface):
    """Integrates around one peak of each subject's effects.

    Where that peak has a corner, or is not all of their law, one effect is summed over a lattice with that
    `_spacing`. Failing that, it `_needs_paths` and is as any other surface.
    """

    _peaks: Peaks | None = None
    _spacing: float | None = None
    _needs_paths = False
    _doubts = _MOST_DOUBTS - 1  # The moves in a row that have found corners. At first one is enough.

    def anchors(self) -> list[Any]:
        return [*super().anchors(), self._peaks]

    def restore(self, anchors: Sequence[Any]) -> None:
        super().restore([one for one in anchors if isinstance(one, Subset)])
        self._anchor(next((one for one in anchors if isinstance(one, Peaks)), None))

    def settle(self, theta: Tensor) -> None:
        if not self._needs_paths and self._spacing is None:
            try:
                with self.running():
                    self._settle(theta[None])
            except Exception as error:
                self._record(error)
        if self._needs_paths:
            super().settle(theta)

    def inherit(self, other: Surface) -> None:
        # Without any peaks, its steps may have been too long.
        if isinstance(other, IntegratedSurface) and other._peaks:
            self._peaks, self._needs_paths, self._doubts = other._peaks, other._needs_paths, other._doubts
            self._spacing = other._spacing
        if self._needs_paths:
            super().inherit(other)

    def adapt(self, earlier: Sequence[Subset] = ()) -> None:
        with self.running():
            peaks, is_alone, spacing = self._highest()
            log_weights = self._drawn(self.centre[None], peaks, _PILOT_PAIRS, 1, make_generator(0, _CPU))[1]
            is_sound = is_alone and not self._has_corners(self.centre[None], peaks)
        self._anchor(peaks)
        is_sound = is_sound and bool((effective_size(log_weights) > _EVEN * 2 * _PILOT_PAIRS).all())
        self._spacing = None if is_sound else spacing
        self._needs_paths = not is_sound and spacing is None
        if self._needs_paths:
            super().adapt(earlier)

    def allocate(self, variances: Tensor) -> float:
        return super().allocate(variances) if self._needs_paths else 1.0

    def simulate(self, thetas: Tensor, count: int, replicates: int, seed: int, coupling: Coupling) -> Tensor:
        if self._needs_paths:
            return super().simulate(thetas, count, replicates, seed, coupling)
        pairs, subjects = max(_LEAST_PAIRS, count // 2), len(self.model.data)
        independent, is_common = make_generator(seed, _CPU), coupling is not Coupling.NONE

        def work(thetas: Tensor) -> Tensor:
            generator = make_generator(seed, _CPU) if is_common else independent
            if self._spacing is not None:
                log_weights = self._summed(self._whole, thetas, pairs, replicates, generator, is_common)[1]
                return log_mean(log_weights.view(len(thetas), subjects, replicates, -1)).mT.cpu()
            is_near = coupling is Coupling.ANCESTORS and self._peaks is not None
            peaks = self._climbed(thetas, self._peaks, _ROUNDS if is_near else _COLD_ROUNDS)
            if is_near:  # `approximate` is about to be asked for these.
                self._known |= zip(((False, *one) for one in thetas.tolist()), self._totals(peaks).tolist())
            at_once = max(1, 4 * MOST_PATHS // (subjects * pairs))
            runs = [
                self._drawn(thetas, peaks, pairs, len(some), generator, is_common).log_likelihoods(
                    peaks, len(some)
                )
                for some in torch.arange(replicates, device=_CPU).split(at_once)
            ]
            return torch.cat(runs, 1).view(len(thetas), subjects, -1).mT.cpu()

        with self.running():
            each = pairs if self._spacing is None else max(pairs, math.ceil(LATTICE_REACH / self._spacing))
            size = max(1, 4 * MOST_PATHS // (subjects * each * replicates))
            return torch.cat(
                [self._defined(work, some, (replicates, subjects)) for some in thetas.split(size)]
            )

    def _effects(self, thetas: Tensor, count: int, seed: int) -> dict[str, Tensor]:
        if self._needs_paths:
            return super()._effects(thetas, count, seed)
        generator, found = make_generator(seed, _CPU), []
        with self.running():
            for part in self.subsets:
                if self._spacing is None:
                    peaks = self._climbed(
                        thetas, self._peaks and self._peaks.select(part.rows), _SETTLING, part
                    )
                    z, log_weights, _ = self._drawn(thetas, peaks, count // 2, 1, generator, False, part)
                else:
                    z, log_weights = self._summed(part, thetas, count // 2, 1, generator, False)
                shares = normalised(log_weights).unflatten(0, (len(thetas), -1)) / len(thetas)
                tables = self._at(part, thetas).chain.context.effect_tables()
                found.append(
                    [subject_moments(shares, one).to(one) for one in tables.values(z.flatten(0, 1), None)]
                )
        return {one.name: torch.cat(own, 1) for one, own in zip(self.unknowns.problem.effects, zip(*found))}

    def _approximate(self, thetas: Tensor, is_cold: bool) -> Tensor:
        if self._needs_paths:
            return super()._approximate(thetas, is_cold)
        if self._spacing is not None:
            return self.simulate(
                thetas, math.ceil(4 * LATTICE_REACH / self._spacing), 1, 0, Coupling.NOISE
            ).sum((1, 2))
        start = None if is_cold else self._peaks

        def work(thetas: Tensor) -> Tensor:
            return self._totals(self._climbed(thetas, start, _ROUNDS if start else _COLD_ROUNDS))

        with self.running():
            size = max(1, MOST_PATHS // len(self.model.data))
            return torch.cat([self._defined(work, some, ()) for some in thetas.split(size)])

    def _integrand(self, model: Model) -> Integrand:
        return Integrand(model, not self.unknowns.is_noiseless)

    def _settle(self, theta: Tensor) -> None:
        peaks = self._climbed(theta, self._peaks, _SETTLING)
        if self._peaks and not peaks.value.isfinite().all():
            peaks = self._climbed(theta, None, _SETTLING)
        if peaks.value.isfinite().all():
            self._anchor(peaks)
            self._doubts = self._doubts + 1 if self._has_corners(theta, peaks) else 0
        if self._peaks is None or self._doubts >= _MOST_DOUBTS:
            self._needs_paths, self._known = True, {}

    def _has_corners(self, theta: Tensor, peaks: Peaks) -> bool:
        """At one, narrower differences find more curvature. That spoils Laplace's value, if it is in use."""
        if not self.is_smooth:
            return False
        closer = self._climbed(theta, peaks._replace(root=peaks.root / 2), 1)
        return bool((~((closer.value - peaks.value).abs() < _CORNER)).double().mean() > _MOST_CORNERS)

    def _anchor(self, peaks: Peaks | None) -> None:
        self._known = self._known if peaks is self._peaks else {}
        self._peaks = peaks

    def _totals(self, peaks: Peaks) -> Tensor:
        return peaks.value.view(-1, len(self.model.data)).sum(1).cpu()

    def _climbed(self, thetas: Tensor, start: Peaks | None, rounds: int, part: Subset | None = None) -> Peaks:
        """For groups that are ordered by θ and then by subject."""
        model = self._at(part or self._whole, thetas)
        rows = torch.arange(len(model.data), device=model.data.device)
        start = start or Peaks.guess(model.data.new_zeros(1, model.chain.context.effect_size))
        return climb(self._integrand(model), rows, start.select(rows % len(start.z)), rounds)

    def _drawn(
        self,
        thetas: Tensor,
        peaks: Peaks,
        pairs: int,
        replicates: int,
        generator: torch.Generator,
        is_common: bool = False,
        part: Subset | None = None,
    ) -> Draws:
        """Each replicate of each subject shifts Sobol's points at random, which makes them independent."""
        model, (groups, size) = self._at(part or self._whole, thetas), peaks.z.shape
        points, copies = sobol(pairs, size + 1, generator), len(thetas) if is_common else 1
        levels = (points + uniform((groups // copies, replicates, 1, size + 1), points, generator)) % 1
        draws = standard_draws(levels.clamp(1e-12, 1 - 1e-12).to(peaks.z))
        rows = torch.arange(groups, device=peaks.z.device)
        return Draws.around(
            peaks, self._integrand(model), *(one.flatten(1, 2)[rows % len(one)] for one in draws)
        )

    def _summed(
        self,
        part: Subset,
        thetas: Tensor,
        pairs: int,
        replicates: int,
        source: torch.Generator,
        is_common: bool,
    ) -> tuple[Tensor, Tensor]:
        """On a lattice with at least that many pairs of points."""
        assert self._spacing is not None
        model, copies = self._at(part, thetas), len(thetas) if is_common else 1
        shifts = uniform((len(model.data) // copies, replicates), model.data, source).repeat(copies, 1)
        return on_lattice(self._integrand(model), shifts, min(self._spacing, LATTICE_REACH / pairs))

    def _highest(self) -> tuple[Peaks, bool, float | None]:
        """Each subject's peak at `centre`, and whether climbs from around the prior find no other of note.

        Then the spacing of a lattice that covers and resolves them all, if a small one does.
        """
        model, rows = self._at(self._whole, self.centre[None]), self._whole.rows
        size = model.chain.context.effect_size
        starts = _SPREAD * torch.special.ndtri(sobol(_STARTS * size, size, make_generator(0, _CPU)))
        starts = torch.cat([0 * starts[:1], starts, -starts]).to(model.data)
        guesses = Peaks.guess(starts.repeat(len(rows), 1))
        found = climb(self._integrand(model), rows.repeat_interleave(len(starts)), guesses, _SETTLING)
        values = found.value.view(len(rows), -1)
        best = found.select(rows * len(starts) + values.argmax(1))
        gaps = torch.linalg.solve(best.root, (found.z.view(len(rows), -1, size) - best.z[:, None]).mT)
        is_rival = (gaps.norm(dim=1) > _APART) & (values > best.value[:, None] - _NEGLIGIBLE)
        is_noted = (values > best.value[:, None] - _NEGLIGIBLE).flatten()
        if size > 1 or not best.value.isfinite().all():
            return best, not is_rival.any(), None
        z, sds = found.z[is_noted, 0], found.root[is_noted, 0, 0]
        fits = (z.abs() + 3 * sds).max() < LATTICE_REACH - 1 and sds.min() > _LEAST_SD
        return best, not is_rival.any(), float(_SPACING * sds.min()) if fits else None
