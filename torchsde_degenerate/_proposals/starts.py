"""Where a random start is drawn.

Each path picks its start from J candidates in proportion to a score ≈ log p(y | x0). The weight 1/(J p)
undoes the choice whatever the score is worth. Where the start has a density, most candidates come from a
Gaussian fitted to the prior times that score.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .._base.calculus import jacobian, zeroed
from .._base.limits import CALL_VALUES
from .._base.linalg import by_row, cholesky_pair, identity_like, log_diagonal, matvec
from .._base.random import choose, uniform
from .._guides.sigma_points import Belief
from .._sde.start import Start
from .._sde.transitions import standard_log_density
from .._smc.laws import FullScale, GaussianLaw
from .._smc.protocols import Draw
from .._smc.tempering import tempered
from .._smc.weights import effective_size, normalised

Score = Callable[[Tensor], Tensor]
Gaussian = tuple[Tensor, FullScale]  # For each group, in the start's coordinates w.

_TRIAL = 4096  # Candidates by which a source is fitted and judged, and the most that one path picks from.
_LEAST_TRIAL, _ALL_TRIALS = 64, 2**18  # For each of many groups, and for all of them together.
_WIDTHS = (4.0, 16.0, 64.0)  # Widths, in the prior's sds, at which a far mode of it is looked for.
_WIDE_SHARE = 0.1
_INSIDE_SHARE, _FARTHEST_INSIDE = 0.2, 7.0  # In the prior's sds. Beyond that, such starts hold no weight.
_UNFORESEEN, _RAREST = 3.0, -20.0  # Log densities of a far start: over a Gaussian's, and over the highest.
_LEVEL_SHARE = 0.15  # Of the candidates, that give every category or peak of the prior the same odds.
_PATH_COST = 400  # In candidates, roughly. More than √(that × their variance) would cost more than they save.
_CHOICE_VARIANCE = 1 / 24  # J candidates leave (1/ESS − 1)/J of relative variance.
_MOST_ROUNDS = 30
_KEPT = 0.05  # The effective share of candidates that each round of fitting keeps.
_WIDENING = 1.1  # Of a fitted covariance. One that is too narrow would give heavy-tailed weights.


@dataclass(frozen=True)
class Source:
    """The candidates for that many `groups`, one for each y. The share `caution` of them, and of
    the choices, ignores the score. Some come from `inside`, where a start meets `reach` at once,
    since a learned score is too smooth for that. Some come from `level`, so that no rare peak is lost.
    """

    start: Start
    groups: int = 1
    score: Score | None = None
    gaussian: Gaussian | None = None
    candidates: int = 1
    widths: Sequence[float] = ()
    caution: float = 0.03
    inside: Gaussian | None = None
    level: Start | None = None

    def draw(self, num: int, generator: torch.Generator | None) -> tuple[Tensor, Tensor]:
        """w, and the log of its density under the prior over that under the source."""
        noise = self.start.draw_noise(num, generator)
        if parts := self._parts(noise):
            bounds = noise.new_tensor([share for share, _ in parts]).cumsum(0)
            which = torch.searchsorted(bounds, uniform((num,), noise, generator))
            for j, (_, law) in enumerate(parts):
                own = (
                    law.draw_noise(num, generator) if isinstance(law, Start) else law.sample(generator).noise
                )
                noise = torch.where((which == j)[:, None], own, noise)
        return noise, self.log_ratio(noise)

    def log_ratio(self, noise: Tensor) -> Tensor:
        if not (parts := self._parts(noise)):
            return noise.new_zeros(len(noise))
        with torch.no_grad():
            log_prior = self.start.log_density(noise)
            densities = [math.log(share) + _log_density(law, noise) for share, law in parts]
        densities.append(math.log1p(-sum(share for share, _ in parts)) + log_prior)
        return log_prior - torch.stack(densities).logsumexp(0)

    def _parts(self, like: Tensor) -> list[tuple[float, GaussianLaw | Start]]:
        """The laws beside the prior, with their shares."""
        parts: list[tuple[float, GaussianLaw | Start]] = [(_LEVEL_SHARE, self.level)] if self.level else []
        parts += [(_WIDE_SHARE, _isotropic(like, width)) for width in self.widths]
        if self.inside is not None:
            parts.append((_INSIDE_SHARE, _law(self.inside, like)))
        if self.gaussian is not None:
            parts.append((1 - self.caution - sum(share for share, _ in parts), self.law(like)))
        return parts

    def scored(self, num: int, generator: torch.Generator | None) -> tuple[Tensor, Tensor, Tensor]:
        noise, log_ratio = self.draw(num, generator)
        with torch.no_grad():
            total = log_ratio + (0 if self.score is None else self.score(self.start.next(noise)))
        return noise, log_ratio, total.masked_fill(~(total < math.inf), -math.inf)

    def pick(self, num: int, generator: torch.Generator | None) -> tuple[Tensor, Tensor]:
        if (J := self.candidates) == 1:
            return self.draw(num, generator)
        picked, each = [], num // self.groups
        at_once = max(1, min(_ALL_TRIALS, CALL_VALUES // self.start.d) // (J * self.groups))
        for done in range(0, each, at_once):
            noise, log_ratio, total = self.scored(self.groups * min(at_once, each - done) * J, generator)
            odds = normalised(total.view(-1, J)) * (1 - self.caution) + self.caution / J
            odds = odds / odds.sum(1, keepdim=True)
            rows = choose(odds, generator) + J * torch.arange(len(odds), device=odds.device)
            rows = rows.view(self.groups, -1)
            picked.append((noise[rows], log_ratio[rows] - (J * odds.flatten()[rows]).log()))
        noise, log_ratio = (torch.cat(column, 1).flatten(0, 1) for column in zip(*picked))
        return noise, log_ratio

    def law(self, like: Tensor) -> GaussianLaw:
        return GaussianLaw(torch.zeros_like(like)) if self.gaussian is None else _law(self.gaussian, like)


@dataclass
class StartLaw:
    """The law of step −1, for `num` particles."""

    source: Source
    num: int

    def sample(self, generator: torch.Generator | None) -> Draw:
        start, (noise, log_ratio) = self.source.start, self.source.pick(self.num, generator)
        if start.has_density and torch.is_grad_enabled():
            # Only the prior's density moves with its parameters.
            log_prior = start.log_density(noise)
            log_ratio = log_ratio + torch.where(log_prior > -math.inf, log_prior - log_prior.detach(), 0)
        return Draw(noise, log_ratio)

    def across(self, frame: Tensor, xi: Tensor) -> tuple[Tensor, Tensor]:
        return self.source.law(xi).across(frame, xi)


def fit_source(guess: Source, score: Score, generator: torch.Generator, holds_far: bool = True) -> Source:
    """A source for prior × exp(`score`), by the cross-entropy method where `guess` is not already good.

    `holds_far` says that the score can be believed far outside the prior's bulk.
    """
    start = guess.start
    groups = guess.groups
    source = replace(guess, score=score, level=guess.start.levelled())
    num = max(16, min(_TRIAL, CALL_VALUES // start.d, max(_LEAST_TRIAL, _ALL_TRIALS // groups)))
    if start.has_density:
        num, source = min(num, _TRIAL // 2 * start.d), replace(source, widths=_WIDTHS if holds_far else ())
        for _ in range(_MOST_ROUNDS):
            noise, _, total = (
                part.unflatten(0, (groups, -1)) for part in source.scored(groups * num, generator)
            )
            is_good = effective_size(total) >= _KEPT * num
            widening = torch.where(is_good, _WIDENING, 1 + 1 / math.sqrt(start.d))
            mean, covariance = _moments(noise, normalised(tempered(total, _KEPT * num)))
            is_due = ~is_good if source.gaussian is not None else torch.ones_like(is_good)
            gaussian, is_new = _gaussian(mean, widening[:, None, None] * covariance, is_due, source.gaussian)
            if not is_new.any():
                break
            source = replace(source, gaussian=gaussian)
        source = replace(source, widths=())
    sizes = effective_size(source.scored(groups * num, generator)[2].view(groups, -1))
    variance = float((num / sizes.clamp_min(1) - 1).quantile(0.9))
    candidates = min(variance / _CHOICE_VARIANCE, math.sqrt(_PATH_COST * max(variance, 0)), num)
    return replace(source, candidates=max(1, math.ceil(candidates - 0.5)))


def start_within(start: Start, level: Score, generator: torch.Generator) -> Gaussian | None:
    """About the prior where `level` is positive, if it has a density and comes near there."""
    if not start.has_density:
        return None
    found = fit_source(Source(start), lambda x: (level(x) > 0).to(x).log(), generator).gaussian
    return found if found is not None and found[0].norm() < _FARTHEST_INSIDE else None


def far_starts(start: Start, bulk: Belief, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """For each group of `bulk`, the likeliest start that is far likelier than that Gaussian says.

    Also gives its log density over the highest, which is −∞ where none was found.
    """
    groups = len(bulk.mean)
    if not start.has_density:
        return bulk.mean, torch.full_like(bulk.mean[:, 0], -math.inf)
    count = max(_LEAST_TRIAL, min(_TRIAL // 4, _ALL_TRIALS // groups))
    noise = Source(start, groups, widths=_WIDTHS, level=start.levelled()).draw(groups * count, generator)[0]
    x, log_priors = start.next(noise).view(groups, count, -1), start.log_density(noise).view(groups, count)
    log_priors = log_priors - log_priors.amax(1, keepdim=True)
    distances = (x - bulk.mean[:, None]).square() / bulk.covariance.diagonal(0, 1, 2)[:, None]
    is_far = log_priors + 0.5 * distances.nan_to_num(0, 0).amax(2) > _UNFORESEEN
    log_priors, rows = log_priors.masked_fill(~is_far | (log_priors < _RAREST), -math.inf).max(1)
    return x[torch.arange(groups, device=x.device), rows], log_priors


def linearised_source(start: Start, centre: Tensor, precision: Tensor, slope: Tensor) -> Source:
    """A guess for the scores −½ δᵀ `precision` δ + `slope`·δ, with δ = x − `centre`, by Gauss–Newton."""
    groups = torch.arange(len(centre), device=centre.device)
    if not start.has_density or start.is_rounded:
        return Source(start, len(groups))
    typical = start.typical()
    draws = start.for_groups(groups[: len(typical)]).noise_of(typical.flatten(0, 1)).nan_to_num(0, 5, -5)
    draws = draws.view(*typical.shape[:2], -1)
    level, covariance = _moments(draws, torch.full_like(draws[..., 0], 1 / draws.shape[1]))
    w, prior = level.expand(len(groups), -1), torch.linalg.pinv(covariance, hermitian=True)

    def states(copies: Tensor) -> Tensor:
        return start.for_groups(groups.repeat(len(copies) // len(groups))).next(copies)

    for _ in range(_MOST_ROUNDS):
        D = jacobian(states, w, 1e-3, centre.shape[1])
        curvature = prior + D.mT @ precision @ D
        gradient = matvec(D.mT, slope - matvec(precision, states(w) - centre)) - matvec(prior, w - level)
        step = zeroed(torch.linalg.solve_ex(curvature, gradient[..., None]).result[..., 0])
        w = w + step / (step.abs().amax(1, keepdim=True) / 2).clamp_min(1)
        if not (step * matvec(curvature, step)).sum(1).max() > 1e-4:
            break
    covariance = _WIDENING * torch.linalg.inv_ex(curvature).inverse
    gaussian, is_sound = _gaussian(w, (covariance + covariance.mT) / 2, groups >= 0, None)
    return Source(start, len(groups), gaussian=gaussian if is_sound.any() else None)


def _moments(noise: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Of `(groups, N, d)`."""
    gaps = noise - (mean := weights[:, None] @ noise)
    return mean[:, 0], gaps.mT @ (gaps * weights[..., None])


def _gaussian(
    mean: Tensor, covariance: Tensor, is_due: Tensor, old: Gaussian | None
) -> tuple[Gaussian, Tensor]:
    """The new one where it `is_due` and sound, and which those are. Elsewhere the `old`, or N(0, I)."""
    root, inverse = cholesky_pair(covariance + 1e-9 * torch.diag_embed(covariance.diagonal(0, 1, 2)))
    is_new, identity = is_due & (inverse.sum((1, 2)) + mean.sum(1)).isfinite(), identity_like(root)
    old_mean, (old_root, old_inverse, _) = old or (0, (identity, identity, 0))
    root, inverse = (
        torch.where(is_new[:, None, None], *pair) for pair in ((root, old_root), (inverse, old_inverse))
    )
    return (
        torch.where(is_new[:, None], mean, old_mean),
        FullScale(root, inverse, log_diagonal(root)),
    ), is_new


def _law(gaussian: Gaussian, like: Tensor) -> GaussianLaw:
    return GaussianLaw(by_row(gaussian[0], like), [gaussian[1]])


def _isotropic(like: Tensor, width: float) -> GaussianLaw:
    identity = identity_like(like)[None]
    log_det = like.new_full((1,), like.shape[1] * math.log(width))
    return GaussianLaw(torch.zeros_like(like), [FullScale(width * identity, identity / width, log_det)])


def _log_density(law: GaussianLaw | Start, noise: Tensor) -> Tensor:
    if isinstance(law, Start):
        return law.log_density(noise)
    return standard_log_density(law.whiten(noise - law.mean)) - sum(
        by_row(one.log_det, noise) for one in law.scales
    )
