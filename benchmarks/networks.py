"""A neural SDE on 256 irregular series: its likelihood against a GRU with `logqp`, at equal CPU time."""

import argparse
import time

import torch

from benchmarks.report import clock, header, row
from integrations import neural_likelihood as neural
from integrations.variational import Posterior, interpolated

SAMPLES = 64
SEEN, IMPUTED, FORECAST = [0, 1, 3, 5, 6, 8], [2, 4, 7], [9, 10, 11]  # Of a held-out series' 12 data.


def crps(draws, y):
    """The fair ensemble score of `draws` `(B, samples, M)` with the measurement's noise added."""
    draws = draws + neural.NOISE_STD * torch.randn_like(draws)
    spread = (draws[:, :, None] - draws[:, None]).abs().sum((1, 2)) / (2 * SAMPLES * (SAMPLES - 1))
    return ((draws - y[:, None]).abs().mean(1) - spread).mean(0)


def by_bridge(sde, at, y):
    ts = torch.linspace(0, neural.END, 61)
    bridge = neural.condition(sde, at[:2, SEEN], y[:2, SEEN]).regrid(ts)
    return bridge.sample(y[:, SEEN], SAMPLES, at=at[:, SEEN]).xs[..., 0].flatten(1).T


def by_encoder(posterior, at, y):
    return posterior.paths(*(part[:, SEEN].repeat_interleave(SAMPLES, 0) for part in (at, y)))[0]


def scores(positions, at, y):
    draws = interpolated(positions, at.repeat_interleave(SAMPLES, 0)).unflatten(0, (len(y), -1))
    each = crps(draws, y)
    return f"{each[IMPUTED].mean():.3f}", f"{each[FORECAST].mean():.3f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    (at, y), held_out = neural.measure(256, 0), neural.measure(32, 1)
    header("Objective", "Updates", "Seconds for one", "Imputed CRPS", "Forecast CRPS", "Noise")
    row("The true model", "", "", *scores(by_bridge(neural.van_der_pol(), *held_out), *held_out), 0.8)
    for name in "The likelihood", "`logqp`":
        torch.manual_seed(arguments.seed)
        sde, began = neural.untrained(), time.process_time()
        loss = Posterior(sde) if name == "`logqp`" else neural.Loss(sde, at[:2], y[:2])
        with clock() as taken:
            updates = neural.train(
                loss, at, y, lambda _, began=began: (time.process_time() - began) / arguments.seconds
            )
        with torch.no_grad():
            positions = by_encoder(loss, *held_out) if name == "`logqp`" else by_bridge(sde, *held_out)
        figures = *scores(positions, *held_out), f"{sde.log_sigma.detach().exp():.2f}"
        row(name, updates, f"{taken.cpu_seconds / updates:.2f}", *figures)


if __name__ == "__main__":
    main()
