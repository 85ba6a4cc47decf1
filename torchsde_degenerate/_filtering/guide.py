"""A guide that looks one datum ahead, as in the auxiliary particle filter (Pitt and Shephard, 1999).

The smoother's chain is cut after each datum, and begins again there from the filtered Gaussian. Each interval
is then smoothed on its own, and all of them at once.
"""

from __future__ import annotations

import torch
from torch import Tensor

from .._base.calculus import zeroed
from .._base.linalg import shrinkage, symmetric
from .._conditions.observation import Pool
from .._guides.sigma_points import Belief
from .._guides.smoother import SeriesGuide, Twists
from .._guides.smoother_fit import Smoother
from .._guides.surprises import explaining

_ROUNDS = 3  # Of linearisation. A number that depended on all the data would let later ones in.


class OneAhead(Smoother):
    def guide(self, is_cut: Tensor, pool: Pool) -> SeriesGuide:
        """`is_cut` `(nodes, groups)` says at which grid points each group has a datum.

        It steers to a far state if that explains a datum, since free paths cover the near ones.
        """
        belief, cut = explaining(self._filtered(), self.sites, pool)[0], is_cut[: self.K, :, None, None]
        for _ in range(_ROUNDS):
            steps, eta, J = self._linearised(belief)
            carried = steps.A @ belief.covariance[:-1] @ steps.A.mT
            apart = steps._replace(A=steps.A * ~cut, C=steps.C + carried * cut)
            twists, smoothed = self._smoothed(belief, apart, eta, J)
            is_sound = (smoothed.mean.sum(2) + smoothed.covariance.sum((2, 3))).isfinite()[..., None]
            belief = Belief(
                torch.where(is_sound, smoothed.mean, belief.mean),
                torch.where(is_sound[..., None], smoothed.covariance, belief.covariance),
            )
        # Particles are resampled by the next datum, which the cut has hidden from their grid point.
        J, ahead = twists.J[1:], steps.A.mT @ shrinkage(steps.C, twists.J[1:]).mT
        later_eta, later_J = ahead @ (twists.eta[1:, ..., None] - J @ steps.b), symmetric(ahead @ J @ steps.A)
        twists = Twists(*map(zeroed, twists._replace(later_eta=later_eta[..., 0], later_J=later_J)))
        return SeriesGuide(self.chain.dynamics, self.nodes, self.is_additive, twists, [])
