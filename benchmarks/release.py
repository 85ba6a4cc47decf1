"""CPU seconds from an SDE to its answer, beside an earlier release, on one thread and with compiling counted.

python -m benchmarks.release FOLDER [series endpoints ...]     # from `git worktree add FOLDER d5ec741`
"""

import argparse
import json
import statistics
import subprocess
import sys
import warnings

import numpy as np
import torch

import torchsde_degenerate as td
from benchmarks.report import clock, header, rng, row
from problems.endpoints import PROBLEMS
from problems.generated import generate
from problems.paths import PATHS
from problems.series import SERIES

GROUPS = {
    "series": [name for name in SERIES if name != "lorenz96"],
    "random series": [f"series:{seed}" for seed in range(31_000, 31_012)],
    "endpoints": ["well", "rare-well", "friction", "switch", "fhn", "fhn-rare", "nclar", "sir"],
    "barriers": ["excursion-watched", "survival", "overflow", "barrier", "committor"],
    "eager": ["lorenz96", "flu in numpy", "fhn-series in numpy", "fhn in numpy", "flu in numpy, with t"],
}
# The package is imported from that folder, and all else from here.
_WITHIN = """import sys; sys.path.insert(0, sys.argv[1]); import torchsde_degenerate; del sys.path[0]
import importlib, json
print(json.dumps(getattr(importlib.import_module(sys.argv[2]), sys.argv[3])(*json.loads(sys.argv[4]))))"""


def within(folder, function, *arguments):
    """`function(*arguments)` in a fresh process, with the package of that folder."""
    module = sys.modules[function.__module__].__spec__.name
    command = [sys.executable, "-c", _WITHIN, folder, module, function.__name__, json.dumps(arguments)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def problem(name):
    """The arguments and the keywords of `fit`."""
    if " in numpy" in name:
        (sde, *others), keywords = problem(name.split()[0])
        drift, time = sde.f, torch.zeros(())

        def through_numpy(x):
            return torch.from_numpy(np.array(x.detach().numpy()))

        def timed_drift(t, x):  # It hands t on, so it must be taken to depend on it.
            return drift(t, through_numpy(x))

        sde.f = timed_drift if name.endswith("with t") else lambda t, x: drift(time, through_numpy(x))
        return (sde, *others), keywords
    if name in SERIES:
        return (p := SERIES[name]()).model, p.data
    if name in PATHS:
        return PATHS[name].model, PATHS[name].condition
    if name in PROBLEMS:
        p = PROBLEMS[name]
        return (p.sde, torch.tensor(p.x0), p.ts, p.observe), {"noise_std": p.noise_std, "y": p.y}
    family, seed = name.split(":")
    p = generate(family, int(seed), None)
    return (p.sde, p.sde.x0), p.keywords


def timed(names):
    """For each: the seconds of `fit` plus 1,000 samples, and log p."""
    torch.set_num_threads(1)
    results = []
    for model, keywords in map(problem, names):
        with clock() as taken, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                samples = td.fit(*model, **keywords, seed=0, progress=False).sample(
                    None, 1000, generator=rng(0)
                )
                answer = f"{samples.log_likelihood:.2f}"
            except (ValueError, RuntimeError):
                answer = "refused"
        results.append((taken.cpu_seconds, answer))
    return results


def steps(names=("flu", "fhn-series"), paths=2**15):
    """For each: the nanoseconds of one guided step of one path, and how much faster two threads are."""
    results = []
    for model, keywords in map(problem, names):
        bridge, seconds = td.fit(*model, **keywords, seed=0, progress=False), {1: [], 2: []}
        for threads in (1, 2) * 3:
            torch.set_num_threads(threads)
            with clock() as taken:
                bridge.sample(None, paths, resample=False, times=bridge.ts[-1:])
            seconds[threads].append(taken.seconds)
        one, two = map(min, seconds.values())
        results.append((1e9 * one / (paths * bridge._model.dynamics.K), one / two))
    return dict(zip(names, results))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("release", help="the folder that holds the earlier torchsde_degenerate")
    parser.add_argument("groups", nargs="*", default=[*GROUPS, "steps"], help=f"steps, {', '.join(GROUPS)}")
    options = parser.parse_args()
    if "steps" in options.groups:
        header("Guided step", "ns a path", "Two threads, times as fast")
        for name, (nanoseconds, gain) in within(".", steps).items():
            row(name, f"{nanoseconds:.0f}", f"{gain:.2f}")
    for group in (one for one in options.groups if one != "steps"):
        header(group.capitalize(), "Seconds", "log p", "Release, s", "Its log p", "Ratio")
        names, ratios = GROUPS[group], []
        for name, own, earlier in zip(
            names, within(".", timed, names), within(options.release, timed, names)
        ):
            ratios.append(earlier[0] / own[0])
            row(name, f"{own[0]:.2f}", own[1], f"{earlier[0]:.2f}", earlier[1], f"{ratios[-1]:.1f}")
        row("Geometric mean", *[""] * 4, f"{statistics.geometric_mean(ratios):.1f}")
