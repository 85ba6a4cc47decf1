"""What the examples' pictures share."""

from pathlib import Path

import matplotlib.pyplot as plt


def panels(count):
    return plt.subplots(1, count, figsize=(3.6 * count + 0.6, 3.2), sharey=True, layout="constrained")[1]


def draw_well(ax, ts, x1, title):
    """`x1` is `(K + 1, N)`."""
    ax.plot(ts, x1[:, :60], color="tab:blue", linewidth=0.6, alpha=0.3)
    ax.plot(ts, x1.mean(1), color="black", linewidth=2, label="mean")
    ax.axhline(-1, color="tab:red", linestyle="--", linewidth=1, label="target")
    ax.set(xlabel="t", title=title)


def save(name):
    path = Path("out") / name
    path.parent.mkdir(exist_ok=True)
    plt.savefig(path, dpi=110)
    print(f"Saved {path}")
