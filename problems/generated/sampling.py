"""A problem for `fit` and `sample`, and how their answer is judged."""

import math
from dataclasses import dataclass
from typing import Any

import torch

import torchsde_degenerate as td
from problems.generated.conditions import Condition
from problems.generated.judge import STANDARD_ERRORS, Verdict, grid_error
from problems.generated.reference import Answer

SAMPLES = 10_000
LOG_P_SLACK, PER_DATUM = 0.05, 0.001  # The tolerance is the larger.
MEAN_SLACK = 0.1  # In sds. The sampler's own error is no excuse here.
MEAN_TOLERANCE = 0.05  # What the step may add to that.
_ROUNDING = 1e-4  # Of log p in float32, for each observation. It matters where the Monte Carlo error is nil.
_MISS = 1e-3  # In standard units: how far rounding may leave a path from its exact observation.


@dataclass
class Problem:
    words: str
    sde: Any
    condition: Condition  # In standard units.
    keywords: dict  # For `fit`, in the SDE's own units.
    tuned: bool  # Whether `fit` is told y.
    probes: list  # The steps at which the answer has the law of that `coordinate`.
    answer: Answer  # Its log p is in the SDE's own units, and its moments in standard ones.
    coordinate: int = 0

    def run(self, seed, **options):
        keywords = dict(self.keywords)
        y = None if self.tuned else keywords.pop("y")
        bridge = td.fit(self.sde, self.sde.x0, **keywords, seed=seed, progress=False, **options)
        return bridge.sample(y, SAMPLES, generator=torch.Generator().manual_seed(seed))

    def assess(self, samples):
        answer, ts, data = self.answer, self.sde.ts, max(1, len(self.condition.ys))
        steps = (samples.ts[:, None] - ts).abs().argmin(1).tolist()
        zs = dict(zip(steps, self.sde.standard(samples.xs.double())))
        means = (zs[k][:, self.coordinate].mean() for k in self.probes)
        # There is no probe if every step is observed exactly.
        shift = max(
            (float(abs(a - b) / sd) for a, b, sd in zip(means, answer.means, answer.sds)), default=0.0
        )
        met = bool(samples.xs.isfinite().all()) and self._meets(zs)
        return compare(samples, answer, data, shift, met, self.keywords["method"] == "euler")

    def _meets(self, zs):
        """Whether every path shows its events and its exact observations, at the steps that `zs` holds."""
        observation = self.condition.observation
        if observation is None or not (observation.exact or observation.event):
            return True
        for k in self.condition.ys.keys() & zs.keys():
            y = self.condition.ys[k]
            # A path on a jump of G may round to either side of it.
            gaps = [(observation.g(zs[k] + nudge).double() - y).abs() for nudge in (-1e-5, 0, 1e-5)]
            if (torch.stack(gaps).amin(0) > _MISS * (1 + y.abs())).any():
                return False
        return True


def compare(samples, answer, data, shift, met, is_euler=False):
    """Euler's answer has no error but Monte Carlo's. The SDE's may add its tolerance and `grid_error`.

    `shift` is the largest error of a mean, in sds, and `met` whether the paths show their exact `data`.
    """
    miss, se = float(samples.log_likelihood) - answer.log_p, float(samples.log_likelihood_se)
    error, grid = math.hypot(se, answer.error + _ROUNDING * data), grid_error(samples)
    tolerance = max(LOG_P_SLACK, PER_DATUM * data)
    if is_euler:
        precise = right = abs(miss) <= max(LOG_P_SLACK, STANDARD_ERRORS * error) and shift <= MEAN_SLACK
    else:
        precise = abs(miss) <= tolerance + 1.96 * error and shift <= MEAN_SLACK
        right = abs(miss) <= tolerance + grid + STANDARD_ERRORS * error
        right &= shift <= MEAN_SLACK + MEAN_TOLERANCE + grid
    detail = (
        f"log p is off {answer.log_p:.3f} by {miss:+.3f} ± {se:.3f} (grid {grid:.3f}), a mean by "
        f"{shift:.3f} sd, at an ESS of {float(samples.ess):.2f}{'' if met else '; paths miss their y'}"
    )
    covered = abs(miss) <= 1.96 * error + grid
    return Verdict("right" if right and met else "wrong", detail, covered, precise and met, grid / tolerance)
