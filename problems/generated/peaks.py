"""The maxima and the posterior of a log density that takes a batch of a few unknowns, `(P, q)`."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from problems.generated.grids import Unsuitable

_STEP = (
    1e-4  # Of the differences. The unknowns are of order one, and the density has all of float64's digits.
)


class Peak(NamedTuple):
    place: Tensor
    height: float
    covariance: Tensor  # The inverse of the information, or NaN if this is no proper maximum.

    @property
    def errors(self):
        return self.covariance.diagonal().sqrt()


def derivatives(function, points):
    """Values `(P,)`, gradients `(P, q)` and Hessians `(P, q, q)`, from one call."""
    q = points.shape[1]
    eye, (i, j) = torch.eye(q).double(), torch.triu_indices(q, q, 1)
    moves = _STEP * torch.cat([eye, eye[i] + eye[j]])
    values = function((points[:, None] + torch.cat([0 * moves[:1], moves, -moves])).flatten(0, 1))
    centre, up, down = values.view(len(points), -1).split([1, len(moves), len(moves)], 1)
    bends = (up + down - 2 * centre) / _STEP**2
    hessians = bends[:, :q].diag_embed()
    hessians[:, i, j] = hessians[:, j, i] = (bends[:, q:] - bends[:, i] - bends[:, j]) / 2
    return centre[:, 0], (up - down)[:, :q] / (2 * _STEP), hessians


def climb(function, points):
    """The distinct peaks above those `points`, highest first, by Newton's method in a trust region."""
    values, gradients, hessians = derivatives(function, points)
    keep = values.isfinite() & hessians.isfinite().flatten(1).all(1)
    points, values, gradients, hessians = (one[keep] for one in (points, values, gradients, hessians))
    radii = torch.full_like(values, 0.3)
    for _ in range(40):
        curvatures, axes = torch.linalg.eigh(-hessians)
        moves = (axes @ (axes.mT @ gradients[..., None] / curvatures.abs().clamp_min(1e-3)[..., None]))[
            ..., 0
        ]
        is_done = (moves * gradients).sum(1) < 1e-6
        if not len(rows := (~is_done & (radii > 1e-5)).nonzero()[:, 0]):
            break
        tried = (points + moves * (radii / moves.norm(dim=1)).clamp_max(1)[:, None])[rows]
        found = derivatives(function, tried)
        is_better = (found[0] > values[rows]) & found[2].isfinite().flatten(1).all(1)
        for old, new in zip((points, values, gradients, hessians), (tried, *found)):
            old[rows[is_better]] = new[is_better]
        radii[rows] *= torch.where(is_better, 1.5, 0.25)
    peaks = []
    for row in values.argsort(descending=True).tolist():
        if all((points[row] - peak.place).norm() > 1e-2 for peak in peaks):
            is_proper = is_done[row] and curvatures[row].min() > 1e-2
            covariance = (-hessians[row]).inverse() if is_proper else hessians[row] * math.nan
            peaks.append(Peak(points[row], float(values[row]), covariance))
    return peaks


def posterior(log_joint, peaks, num):
    """Means, sds and the log evidence, by importance sampling from a Student's t at each of the `peaks`."""
    peaks = [peak for peak in peaks if peak.height > peaks[0].height - 12]
    if not all(peak.covariance.isfinite().all() for peak in peaks):
        raise Unsuitable("A peak is not proper.")
    places = torch.stack([peak.place for peak in peaks])
    roots = 1.3 * torch.linalg.cholesky(torch.stack([peak.covariance for peak in peaks]))
    q, log_volumes = places.shape[1], roots.logdet()
    shares = 0.8 * (log_volumes + roots.new_tensor([peak.height for peak in peaks])).softmax(0) + 0.2 / len(
        peaks
    )
    u = torch.quasirandom.SobolEngine(q + 3, scramble=True, seed=0).draw(num, dtype=torch.float64)
    which = torch.searchsorted(shares.cumsum(0)[:-1].contiguous(), u[:, 0].contiguous())
    stretch = (-2 / u[:, 1:3].log().sum(1, keepdim=True)).sqrt()  # Four degrees of freedom.
    points = places[which] + (roots[which] @ (torch.special.ndtri(u[:, 3:]) * stretch)[..., None])[..., 0]
    squares = (roots.inverse() @ (points - places[:, None]).mT).square().sum(1)
    level = math.lgamma(2 + q / 2) - q / 2 * math.log(4 * math.pi)
    log_q = ((shares.log() - log_volumes)[:, None] + level - (2 + q / 2) * (squares / 4).log1p()).logsumexp(0)
    log_weights = log_joint(points).nan_to_num(-math.inf) - log_q
    weights = log_weights.softmax(0)
    if not weights.square().sum() * num < 3:
        raise Unsuitable("The posterior is far from its peaks' shapes.")
    mean = weights @ points
    return mean, (weights @ (points - mean) ** 2).sqrt(), float(log_weights.logsumexp(0)) - math.log(num)
