"""What is asked of the package on a `Study`, and how each answer is judged."""

import math

import torch

import torchsde_degenerate as td
from problems.generated.grids import Unsuitable
from problems.generated.judge import STANDARD_ERRORS, Verdict, grid_error
from problems.generated.peaks import climb, derivatives, posterior

VALUE_SLACK, ERROR_SLACK = 0.3, 0.2  # In standard errors, and as a share of one.
TOLERANCE = 0.1  # In standard errors: the precision that is promised.
LOWER_PEAK = 1.0  # In log p. A maximum so far under the highest is another peak.
MEAN_SLACK, LOG_P_SLACK = 0.15, 0.2  # Of a posterior, whose thousand draws are good to 0.03 in each.
_GRADIENTS = 6


class Maximum:
    """Peaks of one height, such as mirror images, are equally right."""

    def __init__(self, study):
        self.study, self.words, self.best = study, study.words, study.peaks(study.log_likelihood)[0]

    def run(self, seed, **options):
        return td.estimate(**self.study.arguments()[0], seed=seed, progress=False, **options)

    def assess(self, found):
        study, sde = self.study, self.study.sde
        if not found.converged:
            return Verdict("refused", f"Not converged: {' '.join(found.notes)}")
        values, errors = sde.read(found.values, study.names), sde.read(found.std_errors, study.names, True)
        peak = next(iter(climb(study.log_likelihood, values[None])), self.best)
        off, spread = (
            ((values - peak.place) / peak.errors).abs().max(),
            (errors / peak.errors - 1).abs().max(),
        )
        short, miss = (
            self.best.height - peak.height,
            found.log_likelihood - study.arguments()[1] - peak.height,
        )
        right = off <= VALUE_SLACK + grid_error(found) and spread <= ERROR_SLACK and short <= LOWER_PEAK
        detail = (
            f"a value is off by {off:.3f} se, an se by {spread:.1%}, log p by {miss:+.2f}, on a peak "
            f"{short:.1f} under the best; got {rounded(values)}, and the best is {rounded(self.best.place)}. "
            + " ".join(found.notes)
        )
        return verdict(found, right, off, detail)


class Posterior:
    def __init__(self, study):
        self.study, self.words = study, study.words
        peaks = study.peaks(lambda thetas: study.log_joint(thetas, is_bounded=False))
        self.answer = posterior(study.log_joint, peaks, 8192 if study.system.is_linear else 256)
        self._check_tails()

    def _check_tails(self):
        """The reference's draws miss a far tail that holds little mass, but much of a variance."""
        study, (mean, sd, log_evidence) = self.study, self.answer
        with torch.random.fork_rng(devices=[]):
            priors = [study.prior(name) for name in study.names]
            thetas = torch.stack(
                [prior.sample((2048 if study.system.is_linear else 128,)) for prior in priors], 1
            )
        weights = (study.log_likelihood(thetas).nan_to_num(-math.inf) - log_evidence).exp() / len(thetas)
        squares = ((thetas - mean) / sd).square()
        if (weights @ (squares * (squares > 100))).max() > ERROR_SLACK:
            raise Unsuitable("A far tail holds much of a variance.")

    def run(self, seed, **options):
        study, sde = self.study, self.study.sde
        priors = {name: study.prior(name, sde.scales[name], sde.origins[name]) for name in study.names}
        priors = {"noise_std" if name == "noise" else name: prior for name, prior in priors.items()}
        return td.estimate(**study.arguments()[0], priors=priors, seed=seed, progress=False, **options)

    def assess(self, found):
        study, (mean, sd, log_evidence) = self.study, self.answer
        if not found.converged:
            return Verdict("refused", f"Not converged: {' '.join(found.notes)}")
        means, sds = (
            study.sde.read(found.values, study.names),
            study.sde.read(found.std_errors, study.names, True),
        )
        off, spread = ((means - mean) / sd).abs().max(), (sds / sd - 1).abs().max()
        miss, slack = found.log_evidence - study.arguments()[1] - log_evidence, grid_error(found)
        right = off <= MEAN_SLACK + slack and spread <= ERROR_SLACK and abs(miss) <= LOG_P_SLACK + slack
        detail = (
            f"a mean is off by {off:.3f} sd, an sd by {spread:.1%}, the evidence by {miss:+.2f}; got "
            f"{rounded(means)} ± {rounded(sds)} for {rounded(mean)} ± {rounded(sd)}"
        )
        return verdict(found, right, off, detail)


class Gradient:
    """Of `Bridge.log_likelihood`, a standard error from the maximum. The step that it implies is judged."""

    def __init__(self, study):
        self.study, self.words, self.best = study, study.words, study.peaks(study.log_likelihood)[0]
        place = self.best.place + self.best.errors * torch.randn(len(study.names)).sign()
        self.place, self.gradient = place, derivatives(study.log_likelihood, place[None])[1][0]

    def run(self, seed, **options):
        study, sde, keywords = self.study, self.study.sde, self.study.arguments()[0]
        held = dict(sde.named_parameters()) | (
            {"noise_std": keywords["noise_std"]} if "noise" in study.names else {}
        )
        for name, value in zip(study.names, self.place.tolist()):
            sde.entry({key: one.data for key, one in held.items()}, name).fill_(sde.shown(name, value))
        bridge, generator = td.fit(**keywords, seed=seed, progress=False, **options), torch.Generator()
        values = (bridge.log_likelihood(generator=generator.manual_seed(run)) for run in range(_GRADIENTS))
        found = (dict(zip(held, torch.autograd.grad(value, list(held.values())))) for value in values)
        each = ([float(sde.entry(one, name)) * sde.scales[name] for name in study.names] for one in found)
        return next(each), each

    def assess(self, result):
        """Only the first gradient is timed. The others measure its noise."""
        gradients = [result[0], *result[1]]
        misses = (
            (self.gradient.new_tensor(gradients) - self.gradient) @ self.best.covariance / self.best.errors
        )
        off, error = misses.mean(0).abs(), misses.std(0) / math.sqrt(_GRADIENTS)
        right = bool((off <= TOLERANCE + STANDARD_ERRORS * error).all())
        detail = f"Newton's step is off by {rounded(off)} ± {rounded(error)} se"
        return Verdict("right" if right else "wrong", detail, precise=bool(off.max() <= TOLERANCE))


def verdict(found, right, off, detail):
    precise, coarseness = bool(right and off <= TOLERANCE), grid_error(found) / TOLERANCE
    return Verdict("right" if right else "wrong", detail, precise=precise, coarseness=coarseness)


def rounded(values):
    return f"({', '.join(f'{value:.3g}' for value in values.tolist())})"
