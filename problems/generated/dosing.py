"""Random dosing studies, with correlated effects and a table of events, and their answers on a lattice."""

import numpy as np
import pandas as pd
import torch
import torchsde
from torch import nn

import torchsde_degenerate as td
from problems.generated.estimates import VALUE_SLACK
from problems.generated.gaussian import covariance
from problems.generated.grids import Unsuitable
from problems.generated.judge import STANDARD_ERRORS, Verdict
from problems.generated.peaks import climb

_END, _UPTAKE, _NODES, _REACH = 12.0, 2.5, 121, 6
_EFFECTS = "log_rate", "log_gain"
_NAMES = [*_EFFECTS, "noise_std", "sd(log_rate)", "sd(log_gain)", "corr(log_rate, log_gain)"]


class Drug(torchsde.SDEIto):
    """The gut, and the blood."""

    def __init__(self, first, sigma):
        super().__init__(noise_type="diagonal")
        self.log_rate, self.log_gain = (nn.Parameter(torch.tensor(value)) for value in first)
        self.sigma = sigma

    def f(self, t, x):
        return torch.stack([-_UPTAKE * x[:, 0], _UPTAKE * x[:, 0] - self.log_rate.exp() * x[:, 1]], 1)

    def g(self, t, x):
        return x.new_tensor([0, self.sigma]).expand_as(x)

    def dosed(self, t, x, amount, compartment):
        return x + (self.log_gain.exp() * amount)[:, None] * (compartment[:, None] == torch.arange(2))

    def read(self, values, names, are_errors=False):
        return torch.stack([values[name].double() for name in names])


class Dosed:
    """A study for `Maximum`. Doses may share a time with each other or with a datum."""

    names = _NAMES

    def __init__(self, rng):
        self.rng, self.sigma = np.random.default_rng(rng.getrandbits(32)), rng.choice([0.0, 0.0, 0.15])
        ranges = (-1.5, -0.7), (-0.3, 0.3), (0.15, 0.3), (0.2, 0.4), (0.2, 0.4), (-0.7, 0.7)
        self.truth = torch.tensor([rng.uniform(*one) for one in ranges], dtype=torch.float64)
        self.law = self._effects(self.truth)
        subjects = rng.sample(range(100, 999), rng.randint(15, 30))
        self.doses, self.levels = self.design(subjects)
        for subject, effects in zip(subjects, self.law.sample((len(subjects),))):
            mean, matrix = self.moments(self.doses, self.levels, subject, effects[None])
            matrix = matrix[0] + self.truth[2] ** 2 * torch.eye(mean.shape[1])
            y = torch.distributions.MultivariateNormal(mean[0], matrix).sample()
            self.levels.loc[self.levels["subject"] == subject, "level"] = y.numpy()

        offsets = torch.linspace(-_REACH, _REACH, _NODES, dtype=torch.float64)
        self.nodes = self.truth[:2] + self.truth[3:5] * torch.cartesian_prod(offsets, offsets)
        self.log_cell = (self.truth[3:5] * (offsets[1] - offsets[0])).log().sum()
        self.spectra = [self._spectrum(subject) for subject in subjects]
        dtype, self.form = (
            rng.choice([torch.float32, torch.float64]),
            rng.choice(["groups", "dicts", "index"]),
        )
        self.sde = Drug([float(one) + rng.uniform(-0.7, 0.7) for one in self.truth[:2]], self.sigma).to(dtype)
        self.noise = float(self.truth[2]) * 2 ** rng.uniform(-1, 1)
        self.words = (
            f"{len(subjects)} subjects, {len(self.doses)} doses as {self.form}, {len(self.levels)} data, "
            f"σ = {self.sigma}, {dtype}"
        )

    def design(self, subjects, end=_END):
        rng, doses, levels = self.rng, [], []
        for subject in subjects:
            for hours in np.sort(np.append(0, rng.integers(0, end - 2, rng.integers(0, 5)))):
                doses.append((subject, float(hours), rng.uniform(1, 4), rng.integers(2)))
            for hours in np.sort(rng.integers(1, 2 * end, rng.integers(4, 8))) / 2:
                levels.append((subject, hours, np.nan))
        return (
            pd.DataFrame(doses, columns=["subject", "hours", "amount", "compartment"]),
            pd.DataFrame(levels, columns=["subject", "hours", "level"]),
        )

    def moments(self, doses, levels, subject, effects):
        """Of the blood at that subject's times, for each row of `effects`."""
        at = torch.tensor(levels[levels["subject"] == subject]["hours"].to_numpy())
        hours, amounts, is_direct = torch.tensor(doses[doses["subject"] == subject].to_numpy()[:, 1:]).T
        (rate, gain), lags = effects.exp().T[..., None, None], (at[:, None] - hours).clamp_min(0)
        oral = _UPTAKE * ((-rate * lags).exp() - (-_UPTAKE * lags).exp()) / (_UPTAKE - rate)
        responses = torch.where(is_direct == 1, (-rate * lags).exp() * (lags > 0), oral)
        return (gain * responses) @ amounts, covariance(at, rate, self.sigma)

    def _spectrum(self, subject):
        """At each node, the variances that the process adds along its axes, and the squared misses there."""
        mean, matrix = self.moments(self.doses, self.levels, subject, self.nodes)
        y = torch.tensor(self.levels[self.levels["subject"] == subject]["level"].to_numpy())
        variances, axes = (one.repeat_interleave(_NODES, 0) for one in torch.linalg.eigh(matrix[::_NODES]))
        return variances, ((y - mean)[:, None] @ axes)[:, 0] ** 2

    @staticmethod
    def _effects(theta):
        first, second, correlation = theta[3:]
        root = torch.stack([first, 0 * first, second * correlation, second * (1 - correlation**2).sqrt()])
        return torch.distributions.MultivariateNormal(
            theta[:2], scale_tril=root.view(2, 2), validate_args=False
        )

    def _given_effects(self, noise):
        """`(subjects, nodes)`."""
        terms = (
            misses / (own + noise**2) + (2 * np.pi * (own + noise**2)).log() for own, misses in self.spectra
        )
        return torch.stack([-one.sum(1) / 2 for one in terms])

    def log_likelihood(self, thetas, every=1):
        tables = {noise: self._given_effects(noise) for noise in thetas[:, 2].unique().tolist()}
        joints = (tables[float(one[2])] + self._effects(one).log_prob(self.nodes) for one in thetas)
        return torch.stack(
            [(one[:, ::every].logsumexp(1) + self.log_cell + np.log(every)).sum() for one in joints]
        )

    def peaks(self, function):
        peaks = climb(function, self.truth[None])
        if not peaks or not (peaks[0].errors[3:] < self.truth.new_tensor([0.12, 0.12, 0.35])).all():
            raise Unsuitable("The data hardly determine an unknown.")
        if 1 - peaks[0].place[5].abs() < VALUE_SLACK * peaks[0].errors[5]:
            raise Unsuitable("A correlation on its boundary, with no standard error, would be as right.")
        self.sure_log_likelihood(peaks[0].place)
        return peaks

    def sure_log_likelihood(self, theta):
        fine, coarse = (float(self.log_likelihood(theta[None], every)) for every in (1, 2))
        if not abs(fine - coarse) < 0.02:
            raise Unsuitable("The nodes are too far apart.")
        return fine

    def events(self, doses):
        def column(name):
            if self.form == "index":
                return doses.set_index("subject")[name]
            groups = doses.groupby("subject")[name]
            return groups if self.form == "groups" else {key: one.tolist() for key, one in [*groups][::-1]}

        return column("hours"), {name: column(name) for name in ("amount", "compartment")}

    def arguments(self):
        (times, values), levels, like = (
            self.events(self.doses),
            self.levels.groupby("subject"),
            self.sde.log_rate,
        )
        keywords = {"sde": self.sde, "x0": [0, 0], "ts": [0, _END], "observe": lambda x: x[:, 1]}
        keywords |= {"at": levels["hours"], "y": levels["level"], "random_effects": [_EFFECTS]}
        noise = nn.Parameter(like.new_tensor(self.noise))
        return keywords | {"noise_std": noise, "interventions": (times, self.sde.dosed, values)}, 0.0


class Published:
    """A `Dosed` study at its true values: its log likelihood, and the mean data of a longer design."""

    def __init__(self, study):
        self.study, self.words, self.design = study, study.words, study.design([3, 1, 2], int(2 * _END))
        self.log_p = study.sure_log_likelihood(study.truth)
        shares = study.law.log_prob(study.nodes).softmax(0)
        self.means = [shares @ study.moments(*self.design, one, study.nodes)[0] for one in (1, 2, 3)]

    def run(self, seed, **options):
        study, (doses, levels), generator = self.study, self.design, torch.Generator().manual_seed(seed)
        for name, value in zip(_EFFECTS, study.truth):
            getattr(study.sde, name).data.fill_(value)
        known = {
            "noise_std": float(study.truth[2]),
            "random_effects": {_EFFECTS: study.law.covariance_matrix},
        }
        bridge = td.fit(**study.arguments()[0] | known, seed=seed, progress=False, **options)
        design = {"at": levels.groupby("subject")["hours"], "interventions": study.events(doses)}
        samples = bridge.sample(num_samples=1000, generator=generator)
        return samples, bridge.simulate(4000, generator=generator, **design)

    def assess(self, result):
        samples, data = result
        miss, error = (
            float(samples.log_likelihood.sum()) - self.log_p,
            float(samples.log_likelihood_se.norm()),
        )
        owns = [own[:, : len(mean), 0] - mean for own, mean in zip(data.unbind(1), self.means)]
        off = max(float((one.mean(0) / one.std(0)).abs().max()) for one in owns)
        right = abs(miss) < 0.1 + STANDARD_ERRORS * error and off < 0.03 + STANDARD_ERRORS / len(data) ** 0.5
        detail = f"log p is off by {miss:+.3f} ± {error:.3f}, and a simulated mean by {off:.3f} sd"
        return Verdict("right" if right else "wrong", detail, covered=abs(miss) < 1.96 * error)
