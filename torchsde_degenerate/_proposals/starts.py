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

from .._base.calculus import jacobian
from .._base.limits import CALL_VALUES
from .._base.linalg import cholesky_pair, identity_like, log_diagonal
from .._base.random import choose, uniform
from .._sde.chain import standard_log_density
from .._sde.start import Start
from .._smc.laws import FullScale, GaussianLaw
from .._smc.protocols import Draw
from .._smc.tempering import tempered
from .._smc.weights import effective_size, normalised

Score = Callable[[Tensor], Tensor]
Gaussian = tuple[Tensor, FullScale]  # In the start's coordinates w.

_TRIAL = 4096  # Candidates by which a source is fitted and judged, and the most that one path picks from.
_SCOUTS = (4.0, 16.0, 64.0)  # Widths, in the prior's sds, at which a far mode of it is looked for.
_SCOUT_SHARE = 0.1
_INSIDE_SHARE, _FARTHEST_INSIDE = 0.2, 7.0  # In the prior's sds. Beyond that, such starts hold no weight.
_PATH_COST = 400  # In candidates, roughly. More than √(that × their variance) would cost more than they save.
_CHOICE_VARIANCE = 1 / 24  # J candidates leave (1/ESS − 1)/J of relative variance.
_MOST_ROUNDS = 30
_KEPT = 0.05  # The effective share of candidates that each round of fitting keeps.
_WIDENING = 1.1  # Of a fitted covariance. One that is too narrow would give heavy-tailed weights.


@dataclass(frozen=True)
class Source:
    """The candidates for one y. The share `caution` of them, and of the choices, ignores the score.

    Some come from `inside`, where a start meets `reach` at once. A learned score is too smooth for that.
    """

    start: Start
    score: Score | None = None
    gaussian: Gaussian | None = None
    candidates: int = 1
    scouts: Sequence[float] = ()
    caution: float = 0.03
    inside: Gaussian | None = None

    def draw(self, num: int, generator: torch.Generator | None) -> tuple[Tensor, Tensor]:
        """w, and the log of its density under the prior over that under the source."""
        noise = self.start.draw_noise(num, generator)
        if parts := self._parts(noise):
            bounds = noise.new_tensor([share for share, _ in parts]).cumsum(0)
            which = torch.searchsorted(bounds, uniform((num,), noise, generator))
            for j, (_, law) in enumerate(parts):
                noise = torch.where((which == j)[:, None], law.sample(generator).noise, noise)
        return noise, self.log_ratio(noise)

    def log_ratio(self, noise: Tensor) -> Tensor:
        if not (parts := self._parts(noise)):
            return noise.new_zeros(len(noise))
        with torch.no_grad():
            log_prior = self.start.log_density(noise)
        densities = [math.log(share) + _log_density(law, noise) for share, law in parts]
        densities.append(math.log1p(-sum(share for share, _ in parts)) + log_prior)
        return log_prior - torch.stack(densities).logsumexp(0)

    def _parts(self, like: Tensor) -> list[tuple[float, GaussianLaw]]:
        """The laws beside the prior, with their shares."""
        parts = [(_SCOUT_SHARE, _isotropic(like, width)) for width in self.scouts]
        if self.inside is not None:
            parts.append((_INSIDE_SHARE, GaussianLaw(self.inside[0].expand_as(like), [self.inside[1]])))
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
        picked, at_once = [], max(1, min(16 * _TRIAL, CALL_VALUES // self.start.d) // J)
        for done in range(0, num, at_once):
            noise, log_ratio, total = self.scored(min(at_once, num - done) * J, generator)
            odds = normalised(total.view(-1, J)) * (1 - self.caution) + self.caution / J
            odds = odds / odds.sum(1, keepdim=True)
            rows = choose(odds, generator) + J * torch.arange(len(odds), device=odds.device)
            picked.append((noise[rows], log_ratio[rows] - (J * odds.flatten()[rows]).log()))
        noise, log_ratio = (torch.cat(column) for column in zip(*picked))
        return noise, log_ratio

    def law(self, like: Tensor) -> GaussianLaw:
        if self.gaussian is None:
            return GaussianLaw(torch.zeros_like(like))
        return GaussianLaw(self.gaussian[0].expand_as(like), [self.gaussian[1]])


@dataclass
class StartLaw:
    """The law of step −1, with a source for each group of `count` particles."""

    sources: Sequence[Source]
    count: int

    def sample(self, generator: torch.Generator | None) -> Draw:
        start = self.sources[0].start
        picks = [source.pick(self.count, generator) for source in self.sources]
        noise, log_ratio = map(torch.cat, zip(*picks))
        if start.has_density and torch.is_grad_enabled():
            # Only the prior's density moves with its parameters.
            log_prior = start.log_density(noise)
            log_ratio = log_ratio + torch.where(log_prior > -math.inf, log_prior - log_prior.detach(), 0)
        return Draw(noise, log_ratio)

    def sample_across(self, frame: Tensor, generator: torch.Generator | None) -> tuple[Tensor, Tensor]:
        like = frame.new_empty(self.count, frame.shape[2])
        frames = frame.split(self.count) if len(frame) > 1 else [frame] * len(self.sources)
        draws = (source.law(like).sample_across(own, generator) for source, own in zip(self.sources, frames))
        noise, log_density = map(torch.cat, zip(*draws))
        return noise, log_density


def fit_source(
    start: Start,
    score: Score,
    generator: torch.Generator,
    guess: Source | None = None,
    holds_far: bool = True,
) -> Source:
    """A source for prior × exp(`score`), by the cross-entropy method unless `guess` is already good.

    `holds_far` says that the score can be believed far outside the prior's bulk.
    """
    source, num = Source(start, score), max(16, min(_TRIAL, CALL_VALUES // start.d))
    num = min(num, _TRIAL // 2 * start.d) if start.has_density else num
    if start.has_density:
        source = replace(guess or source, score=score, scouts=_SCOUTS if holds_far else ())
        for _ in range(_MOST_ROUNDS):
            noise, _, total = source.scored(num, generator)
            size = float(effective_size(total))
            if size >= 4 * _KEPT * num and source.gaussian is not None:
                break
            widening = _WIDENING if size >= _KEPT * num else 1 + 1 / math.sqrt(start.d)
            if (gaussian := _fitted(noise, normalised(tempered(total, _KEPT * num)), widening)) is None:
                break
            if size >= _KEPT * num and source.gaussian is not None:
                break
            source = replace(source, gaussian=gaussian)
        source = replace(source, scouts=())
    share = max(float(effective_size(source.scored(num, generator)[2])) / num, 1 / num)
    variance = 1 / share - 1
    candidates = min(variance / _CHOICE_VARIANCE, math.sqrt(_PATH_COST * max(variance, 0)), num)
    return replace(source, candidates=max(1, math.ceil(candidates - 0.5)))


def start_within(start: Start, level: Score, generator: torch.Generator) -> Gaussian | None:
    """About the prior where `level` is positive, if it has a density and comes near there."""
    if not start.has_density:
        return None
    found = fit_source(start, lambda x: (level(x) > 0).to(x).log(), generator).gaussian
    return found if found is not None and found[0].norm() < _FARTHEST_INSIDE else None


def linearised_source(start: Start, centre: Tensor, precision: Tensor, slope: Tensor) -> Source:
    """A guess for the score −½ δᵀ `precision` δ + `slope`·δ, with δ = x − `centre`, by Gauss–Newton."""
    if not start.has_density:
        return Source(start)
    draws = start.draw_noise(_TRIAL, torch.Generator().manual_seed(0)).clamp(-5, 5)
    level = w = draws.mean(0)
    prior = torch.linalg.pinv(torch.cov(draws.T).reshape(start.d, start.d), hermitian=True)
    for _ in range(_MOST_ROUNDS):
        D = jacobian(start.next, w[None], 1e-3, len(centre))[0]
        curvature = prior + D.T @ precision @ D
        gradient = D.T @ (slope - precision @ (start.next(w[None])[0] - centre)) - prior @ (w - level)
        step = torch.linalg.solve_ex(curvature, gradient).result
        w = w + step / (step.abs().max() / 2).clamp_min(1)
        if not step @ curvature @ step > 1e-4:
            break
    root, inverse = cholesky_pair(curvature[None] / _WIDENING)
    if not (w.sum() + root.sum()).isfinite():
        return Source(start)
    return Source(start, gaussian=(w, FullScale(inverse.mT, root.mT, -log_diagonal(root))))


def _fitted(noise: Tensor, weights: Tensor, widening: float) -> Gaussian | None:
    mean = weights @ noise
    covariance = (noise - mean).T @ ((noise - mean) * weights[:, None])
    root, inverse = cholesky_pair((widening * covariance + 1e-9 * covariance.diag().diag())[None])
    return (mean, FullScale(root, inverse, log_diagonal(root))) if inverse.isfinite().all() else None


def _isotropic(like: Tensor, width: float) -> GaussianLaw:
    identity = identity_like(like)[None]
    log_det = like.new_full((1,), like.shape[1] * math.log(width))
    return GaussianLaw(torch.zeros_like(like), [FullScale(width * identity, identity / width, log_det)])


def _log_density(law: GaussianLaw, noise: Tensor) -> Tensor:
    return standard_log_density(law.whiten(noise - law.mean)) - sum(scale.log_det for scale in law.scales)
