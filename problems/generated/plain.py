"""A series from a plainly written model, and how `sample` and `filter` are judged."""

import math
from dataclasses import dataclass

import numpy as np
import torch
import torchsde

import torchsde_degenerate as td
from problems.generated.judge import Verdict
from problems.generated.reference import Answer
from problems.generated.sampling import LOG_P_SLACK, PER_DATUM, SAMPLES, compare

LEAST_SD = 0.01  # A pinned state has no spread to measure an error by.
LEAST_ABSORBED_SD = 0.1  # Nor has an absorbed one, which any step leaves a little beyond its boundary.
# A filter's answers may be worth only 100 paths each, so single errors reach a few tenths of an sd.
_USUAL_MISS, _WORST_MISS = 0.15, 0.5
_PER_ROOT_DATUM = 0.04  # Four standard errors of log p, where each datum's is 0.01.


class Diagonal(torchsde.SDEIto):
    """From functions of the state alone."""

    def __init__(self, drift, noise):
        super().__init__(noise_type="diagonal")
        self.drift, self.noise = drift, noise

    def f(self, t, x):
        return self.drift(x)

    def g(self, t, x):
        return self.noise(x)


@dataclass
class Case:
    words: str
    keywords: dict  # For `fit`. Its `ts` are the start, then the times of `smoothed`.
    smoothed: Answer  # Its moments are `(times, coordinates)`, given all the data.
    filtered: Answer  # At each datum, given the data up to it.
    least_sd: float = LEAST_SD

    def misses(self, values, exact, sds):
        return np.abs(values.double().numpy() - exact) / np.maximum(sds, self.least_sd)


class Smoothing:
    def __init__(self, case):
        self.case, self.words = case, case.words

    def run(self, seed, **options):
        bridge = td.fit(**self.case.keywords, seed=seed, progress=False, **options)
        return bridge.sample(num_samples=SAMPLES, generator=torch.Generator().manual_seed(seed))

    def assess(self, samples):
        keywords, answer = self.case.keywords, self.case.smoothed

        def states(times):
            return samples.xs[(samples.ts - torch.tensor(times)[:, None]).abs().argmin(1)].double()

        shift = self.case.misses(states(keywords["ts"][1:]).mean(1), answer.means, answer.sds).max()
        met = bool(samples.xs.isfinite().all())
        if keywords["noise_std"] == 0:
            met &= bool(
                (states(keywords["at"])[..., 0] - torch.tensor(keywords["y"])[:, None]).abs().max() < 1e-3
            )
        return compare(samples, answer, len(keywords["at"]), float(shift), met)


class Filtering(Smoothing):
    def run(self, seed, **options):
        bridge = td.fit(**self.case.keywords, seed=seed, progress=False, **options)
        return bridge.filter(generator=torch.Generator().manual_seed(seed))

    def assess(self, filtered):
        answer, data = self.case.filtered, len(self.case.keywords["at"])
        pairs = (filtered.mean, answer.means), (filtered.std, answer.sds)
        errors = np.stack([self.case.misses(*pair, answer.sds) for pair in pairs])
        usual, worst = np.sqrt((errors**2).mean(1)).max(1), errors.max((1, 2))
        miss = float(filtered.log_likelihoods.double().sum()) - answer.log_p
        tolerance = max(LOG_P_SLACK, PER_DATUM * data) + answer.error
        right = abs(miss) <= tolerance + _PER_ROOT_DATUM * math.sqrt(data)
        right &= usual.max() <= _USUAL_MISS and worst.max() <= _WORST_MISS
        detail = (
            f"log p is off {answer.log_p:.3f} by {miss:+.3f}, the means by {usual[0]:.2f} sd and at most "
            f"{worst[0]:.2f}, the sds by {usual[1]:.0%} and at most {worst[1]:.0%}"
        )
        return Verdict("right" if right else "wrong", detail, precise=bool(right and abs(miss) <= tolerance))
