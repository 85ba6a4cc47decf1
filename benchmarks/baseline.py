"""Calls `particles_baseline.py` and `kalman_baseline.py`, each in its own environment."""

import json
import os
import subprocess
from pathlib import Path

from problems.series import SERIES

HERE = Path(__file__).parent
_ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS"], "1")


def can_filter(series):
    """No particle of a bootstrap filter meets an exact observation."""
    return "noise_std" in series.data or "likelihood" in series.data


def bootstrap(name, num_particles, repeats, seed=0):
    """`log_ps`, one for each run of the filter, and the `cpu_seconds` of all together."""
    return _call(
        "particles", name, method="bootstrap", seed=seed, num_particles=num_particles, repeats=repeats
    )


def pmmh(name, starts, num_particles, iterations, seed=0):
    """`draws` by name with the burn-in left in, `acceptance` and `cpu_seconds`.

    `starts` maps each unknown to its first value. Their priors are LogNormal(0, 1).
    """
    options = {"num_particles": num_particles, "iterations": iterations, "starts": starts}
    return _call("particles", name, method="pmmh", seed=seed, **options)


def kalman(name, starts):
    """The `values` at an extended Kalman filter's maximum, `std_errors`, and `cpu_seconds` with compiling."""
    return _call("kalman", name, starts=starts)


def _call(baseline, name, **options):
    if not (python := HERE.parent / ".venv" / baseline / "bin" / "python").exists():
        raise SystemExit(f"The baseline needs its environment: run `make {baseline}`, or pass --no-baseline.")
    p = SERIES[name]()
    y = p.data["y"].reshape(len(p.data["at"]), -1)
    seen, h = ~y.isnan().all(1), float(p.ts[1] - p.ts[0])
    steps = (p.data["at"][seen].diff(prepend=p.ts[:1]) / h).round().long().tolist()
    x0 = p.x0 if isinstance(p.x0, list) else None
    setting = {"x0": x0, "h": h, "steps": steps, "noise_std": p.data.get("noise_std")}
    request = {"name": name, "setting": setting, "y": y[seen].tolist(), **options}
    printed = subprocess.check_output(
        [python, HERE / f"{baseline}_baseline.py"],
        input=json.dumps(request),
        env=os.environ | _ONE_THREAD,
        text=True,
    )
    return json.loads(printed)
