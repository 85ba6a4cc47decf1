"""Random effects: time and memory against the subjects, the coverage of intervals, and theophylline."""

import argparse
import resource

import numpy as np
import torch
import torchsde
from torch import nn

import torchsde_degenerate as td
from benchmarks.report import clock, header, row
from problems.random_effects import (
    NOISE,
    Relaxing,
    exact_maximum,
    linear_study,
)


class Logistic(torchsde.SDEIto):
    def __init__(self, log_rate):
        super().__init__(noise_type="diagonal")
        self.log_rate = log_rate

    def f(self, t, x):
        return self.log_rate.exp() * x * (1 - x)

    def g(self, t, x):
        return torch.full_like(x, 0.03)


def scale(sizes):
    header("Subjects", "Error, in standard errors", "Error of a standard error", "Seconds", "Peak MiB")
    for subjects in sizes or (30, 300, 3000):
        at, y = linear_study(subjects, 0)
        options = {
            "at": at,
            "y": y,
            "noise_std": NOISE,
            "random_effects": ["level"],
            "seed": 0,
            "progress": False,
        }
        with clock() as taken:
            found = td.estimate(Relaxing(), 0.0, [0, 3], lambda x: x, **options)
        (values, errors), table = exact_maximum(at, y), found.to_frame()
        misses = np.abs(table["estimate"] - values) / errors, np.abs(table["std_error"] / errors - 1)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
        row(subjects, f"{misses[0].max():.3f}", f"{misses[1].max():.1%}", f"{taken.cpu_seconds:.1f}", peak)


def coverage(counts):
    """Logistic growth in 30 subjects, whose log rates are N(0, 0.3²)."""
    truth, covered = np.array([0.0, 0.3]), []
    with clock() as taken:
        for seed in range(counts[0] if counts else 100):
            torch.manual_seed(seed)
            ts, x0 = torch.linspace(0, 3, 301), torch.full((30, 1), 0.2)
            xs = torchsde.sdeint(Logistic(0.3 * torch.randn(30, 1)), x0, ts, method="euler", dt=0.01)
            y = xs[100::100].transpose(0, 1) + 0.05 * torch.randn(30, 3, 1)
            options = {
                "at": [1, 2, 3],
                "y": y,
                "noise_std": 0.05,
                "random_effects": ["log_rate"],
                "progress": False,
            }
            sde = Logistic(nn.Parameter(torch.tensor(0.3)))
            table = td.estimate(sde, 0.2, [0, 3], lambda x: x, **options).to_frame()
            covered.append((table["low"] <= truth) & (truth <= table["high"]))
    header("Studies", "Cover the mean", "Cover the sd", "Seconds each")
    row(len(covered), *np.sum(covered, 0), f"{taken.cpu_seconds / len(covered):.1f}")


def theophylline(_):
    from examples.theophylline import estimate

    with clock() as taken:
        print(estimate(seed=0, progress=False))
    print(f"{taken.cpu_seconds:.1f} s")


if __name__ == "__main__":
    commands = {command.__name__: command for command in (scale, coverage, theophylline)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=commands)
    parser.add_argument("sizes", nargs="*", type=int)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    commands[arguments.command](arguments.sizes)
