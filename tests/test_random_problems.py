"""The package's defaults on a few random problems."""

import dataclasses

import pytest

from benchmarks.random_problems import generate, judge

# Picked by their descriptions, to cover each kind of model and of condition.
SEEDS = {
    ("endpoint", "euler"): [2, 3, 5, 7, 10, 13, 18, 25, 32, 36, 45, 54, 1053, 1113, 2099],
    ("series", "euler"): [1, 2, 4, 7, 8],
    ("path", "euler"): [0, 1, 3, 4, 7],
    ("modes", "euler"): [103, 107],
    ("linear", "euler"): [101, 111, 120],
    ("estimate", "euler"): [3],
    ("subjects", "euler"): [1],
    ("gradient", "euler"): [0],
    ("endpoint", None): [21, 25],
    ("series", None): [3, 21],
    ("path", None): [23],
    ("linear", None): [1, 7],
    ("estimate", None): [2],
    ("posterior", None): [1],
}
# Each of these was once wrong or refused.
HARD = {
    "a y that paths drift to after their noise has vanished": ("endpoint", "euler", [2037, 2107, 3072]),
    "an exact value beside a jump of the noise": ("series", None, [200015]),
    "a noise that jumps, with no exact value": ("series", None, [300017]),
    "a large y in a batch, beside the roots of others": ("endpoint", "euler", [4088]),
    "arrival at the start, by a leap at any step, or before a far root": (
        "path",
        "euler",
        [4006, 4040, 4126, 5056],
    ),
}
CASES = [(*key, seed) for key, seeds in SEEDS.items() for seed in seeds]
CASES += [(family, method, seed) for family, method, seeds in HARD.values() for seed in seeds]


@pytest.mark.slow
@pytest.mark.parametrize("family, method, seed", CASES)
def test_the_package_is_right(family, method, seed):
    problem = generate(family, seed, method)
    verdict = judge(problem, seed)
    assert verdict.outcome == "right", (verdict.detail, problem.words)


@pytest.mark.slow
@pytest.mark.parametrize("seed, steps", [(2037, 600)])
def test_a_y_that_paths_drift_to_is_right_after_little_training(seed, steps):
    verdict = judge(generate("endpoint", seed, "euler"), seed, steps=steps)
    assert verdict.outcome == "right", verdict.detail


def test_the_judge_catches_each_kind_of_error():
    problem = generate("endpoint", 17)
    samples, unit = problem.run(0, steps=300), problem.sde.unit
    assert problem.condition.observation.exact and problem.assess(samples).outcome == "right"
    shifted, missing = samples.xs.clone(), samples.xs.clone()
    shifted[problem.probes[0]] += 0.2 * unit * problem.answer.sds[0]
    missing[-1, 0] += 0.1 * unit
    for change in ({"xs": shifted}, {"xs": missing}, {"log_likelihood": samples.log_likelihood + 0.2}):
        assert problem.assess(dataclasses.replace(samples, **change)).outcome == "wrong"
