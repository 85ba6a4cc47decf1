"""Response times beside PyDDM, which `pip install pyddm` provides: one coherence, and then all of them."""

import logging

import numpy as np
import pandas as pd
import torch
from scipy import optimize

import torchsde_degenerate as td
from benchmarks import report
from examples.decisions import TS, Decision, simulated
from problems.exit_times import wiener
from problems.generated.peaks import climb

COHERENCE = 0.128
RANGES = {"gain": (0, 20), "bound": (0.3, 3), "collapse": (0, 3), "delay": (0, 0.4)}


def row(method, seconds, values, log_p, best, errors):
    off = np.abs((np.asarray(values) - best) / errors).max()
    report.row(
        method, f"{seconds:.2f}", ", ".join(f"{one:.4f}" for one in values), f"{off:.2f}", f"{log_p:.2f}"
    )


def ours(sde, arguments, seed):
    with report.clock() as taken:
        found = td.estimate(sde, 0.0, TS, **arguments, seed=seed, progress=False)
    values, errors = (
        np.array([float(one) for one in each.values()]) for each in (found.values, found.std_errors)
    )
    return taken.cpu_seconds, values, found.log_likelihood, errors


def pyddm_fit(data, step, collapses, start=None):
    """By its default search or, on a grid too fine for that, by Nelder and Mead's from the `start`."""
    import pyddm

    logging.disable(logging.WARNING)
    ranges = {name: one for name, one in RANGES.items() if collapses or name != "collapse"}
    model = pyddm.gddm(
        drift=(lambda gain, coherence: gain * coherence) if collapses else (lambda gain: gain),
        bound=(lambda bound, collapse, t: bound * np.exp(-collapse * t))
        if collapses
        else (lambda bound: bound),
        nondecision=lambda delay: delay,
        mixture_coef=0.02 * collapses,
        parameters=ranges,
        conditions=["coherence"] * collapses,
        **{"dx": step, "dt": step, "T_dur": TS[1]},
    )
    sample = pyddm.Sample.from_pandas_dataframe(data.astype(float), "seconds", "correct")
    names = model.get_model_parameter_names()
    order = [names.index(name) for name in ranges]

    def loss(values):
        model.set_model_parameters(list(values[np.argsort(order)]))
        return pyddm.get_model_loss(model, sample)

    with report.clock() as taken:
        if start is None:
            model.fit(sample, verbose=False, fitparams={"seed": 0})
            values = np.array(model.get_model_parameters(), float)[order]
        else:
            simplex = start * np.vstack([np.ones_like(start), 1 + 0.03 * np.eye(len(start))])
            options = {"initial_simplex": simplex, "xatol": 1e-3, "fatol": 1e-2}
            values = optimize.minimize(loss, start, method="Nelder-Mead", options=options).x
    return taken.cpu_seconds, values, -loss(values)


def one_coherence(data, seeds, has_baseline):
    data, sde = data[data["coherence"] == COHERENCE].dropna(), Decision(1.0, 1.2, 0.0, 0.2)
    at, signs = data["seconds"].to_numpy(), 2 * data["correct"].to_numpy(float) - 1

    def exact(points):
        with np.errstate(all="ignore"):
            return points.new_tensor(
                [wiener(at - delay, v * signs, -B, B).sum() for v, B, delay in points.tolist()]
            )

    peak = climb(exact, torch.tensor([[1, 1.2, at.min() / 2]]).double())[0]
    best = peak.place.numpy(), peak.errors.numpy()
    report.header(f"{len(data)} trials", "CPU seconds", "Drift, bound, delay", "Off, in se", "log p")
    row("Closed form", 0, best[0], peak.height, *best)
    sde.collapse.requires_grad_(False), sde.coherence.fill_(1)
    where = {1: lambda x: x[:, 0] - sde.bound, 0: lambda x: -x[:, 0] - sde.bound}
    for seed in range(seeds):
        exits = td.Exits(where, data["seconds"], data["correct"], delay=sde.delay)
        row(f"Ours, seed {seed}", *ours(sde, {"exits": exits}, seed)[:3], *best)
    for step in (0.005, 0.002, 0.001, 0.0005) * has_baseline:
        row(f"PyDDM, step {step}", *pyddm_fit(data, step, False), *best)


def all_coherences(data, seeds, has_baseline):
    sde = Decision()
    results = [ours(sde, sde.trials(data), seed) for seed in range(seeds)]
    best = results[0][1], results[0][3]
    report.header(
        f"{len(data)} trials", "CPU seconds", "Gain, bound, collapse, delay", "From seed 0, in se", "log p"
    )
    for seed, result in enumerate(results):
        row(f"Ours, seed {seed}", *result[:3], *best)
    for step, start in ((0.005, None), (0.002, best[0]), (0.001, best[0])) * has_baseline:
        row(
            f"PyDDM, step {step}" + ", from ours" * (start is not None),
            *pyddm_fit(data, step, True, start),
            *best,
        )


if __name__ == "__main__":
    parts = {"one": one_coherence, "all": all_coherences}
    parser = report.options(__doc__, parts, 3)
    parser.add_argument(
        "--data", help="a CSV file of coherence, seconds and correct; by default it is simulated"
    )
    args = parser.parse_args()
    data = simulated() if args.data is None else pd.read_csv(args.data)
    for name in args.names:
        parts[name](data, args.seeds, not args.no_baseline)
