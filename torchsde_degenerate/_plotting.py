"""Pictures of conditioned paths, of residuals, and of data against simulated ones."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ._base.inputs import check_count
from ._bridge import Bridge
from ._filtering.quantiles import LEVELS, binned_quantiles
from ._filtering.result import Filtered
from ._sampling.samples import Samples
from ._smc.weights import normalised

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_PANELS, _MOST_LAGS = 24, 20
_BAND = (0.05, 0.95)
_UNEXPLAINED = 0.9  # The share of a column's variance that a coordinate may leave, and still follow it.


def plot_paths(
    samples: Samples,
    coordinate: int | None = None,
    *,
    target: float | None = None,
    num: int = 60,
    ax: Any = None,
) -> Any:
    """Draw `num` paths of one coordinate of the flattened state, their mean and the target.

    The default target is the entry of y, if any, that this coordinate ends at. A series gets a 90% band, its
    forecast marked, and the data that this coordinate follows. The default coordinate is the first, or the
    one that follows a series best. Returns the axes. A batch gets a flat array of small ones, for its first
    24 rows or as many as `ax` holds. Needs the `plot` extra.
    """
    import matplotlib.pyplot as plt

    if samples.log_weights.ndim == 1:
        ax = ax or plt.subplots(figsize=(6, 3.6), layout="constrained")[1]
        _draw_paths(samples, coordinate, target, num, ax)
        ax.legend()
        return ax
    if ax is None:
        count = min(len(samples.y), _MOST_PANELS)
        across = math.ceil(math.sqrt(count))
        down = math.ceil(count / across)
        figure = plt.figure(figsize=(2.6 * across, 2 * down), layout="constrained")
        ax = figure.subplots(down, across, sharex=True, sharey=True, squeeze=False).flatten()
        for spare in ax[count:]:
            spare.remove()
        ax = ax[:count]
    axes = np.ravel(ax)[: len(samples.y)]
    for row, one in enumerate(axes):
        coordinate = _draw_paths(_row(samples, row), coordinate, target, num // 3, one)
        one.set_title(
            f"{samples.subjects[row] if samples.subjects else row}: {one.get_title()}",
            fontsize="medium",
            parse_math=False,
        )
        one.label_outer()
    axes[0].legend(fontsize="x-small")
    return axes


def plot_residuals(filtered: Filtered, *, ax: Any = None) -> Any:
    """Draw each column's residuals over time, against the normal law, and their autocorrelation.

    Grey bands hold 95% under the model. The subjects of a batch are pooled. Returns the axes, `(k, 3)`.
    """
    import matplotlib.pyplot as plt

    residuals = filtered.residuals.cpu().double()
    residuals = residuals if residuals.ndim == 3 else residuals[:, None]
    at, k = torch.atleast_2d(filtered.at).T.expand(residuals.shape[:2]), residuals.shape[2]
    if ax is None:
        ax = plt.subplots(k, 3, figsize=(10, 2.8 * k), layout="constrained")[1]
    axes, band = np.reshape(ax, (k, 3)), {"color": "grey", "alpha": 0.15, "linewidth": 0}
    for column, (z, (over_time, quantiles, correlations)) in enumerate(zip(residuals.unbind(2), axes)):
        seen, name = ~z.isnan(), _label(filtered.labels, column + 1, f"y[{column}]")
        over_time.axhspan(-1.96, 1.96, **band)
        over_time.plot(at[seen].numpy(), z[seen].numpy(), ".")
        _name_axes(over_time, _label(filtered.labels, 0, "t"), f"residual of {name}")

        count = int(seen.sum())
        expected = torch.special.ndtri((torch.arange(count, device="cpu") + 0.5) / count)
        quantiles.axline((0, 0), slope=1, color="grey", linewidth=1)
        quantiles.plot(expected.numpy(), z[seen].sort().values.numpy(), ".")
        _name_axes(quantiles, "normal quantile", "sorted residual")

        # Each subject's residuals follow one another, whatever gaps lie between them.
        packed = z.gather(0, (~seen).byte().argsort(dim=0, stable=True)) - z.nanmean()
        lags = range(1, min(_MOST_LAGS, int(seen.sum(0).max()) // 2) + 1)
        products = [packed[lag:] * packed[:-lag] for lag in lags]
        limits = np.array([1.96 / math.sqrt(int((~one.isnan()).sum())) for one in products])
        correlations.fill_between(lags, -limits, limits, **band)
        correlations.vlines(lags, 0, [float(one.nanmean() / packed.square().nanmean()) for one in products])
        correlations.axhline(0, color="grey", linewidth=1)
        _name_axes(correlations, "lag", "autocorrelation")
    return axes


def plot_predictive(
    bridge: Bridge,
    *,
    num: int = 500,
    bins: int | None = None,
    generator: torch.Generator | None = None,
    ax: Any = None,
) -> Any:
    """Draw the data's 10%, 50% and 90% quantiles over time, against those of `num` simulated studies.

    The simulated studies have the same subjects, times, doses and gaps. Each band holds 95% of them. The
    subjects are pooled in `bins` of time: by default up to 12, of at least 15 data. Returns the axes, `(k,)`.
    """
    import matplotlib.pyplot as plt

    if not isinstance(bridge, Bridge) or (at := bridge._model.chain.grid.at) is None:
        raise ValueError("plot_predictive needs a bridge that was fitted with at=, such as Estimate.bridge.")
    bins, labels = bins if bins is None else check_count(bins, "bins"), bridge._model.labels
    y = bridge._conditions(None)[0].cpu()
    simulated = bridge.simulate(num, generator=generator).cpu().double().reshape(num, *y.shape)
    if ax is None:
        ax = plt.subplots(y.shape[2], figsize=(6, 3.6 * y.shape[2]), layout="constrained")[1]
    axes = np.reshape(ax, y.shape[2])
    for column, one in enumerate(axes):
        _name_axes(one, _label(labels, 0, "t"), _label(labels, column + 1, f"y[{column}]"))
        if not (seen := ~y[..., column].isnan()).any():
            continue
        times, data = at.expand_as(seen)[seen], y[..., column][seen]
        centres, *rows = binned_quantiles(times, data, simulated[..., column][:, seen], bins)
        one.plot(times.numpy(), data.numpy(), ".", color="grey", alpha=0.4, markersize=3)
        # A band through one bin would have no width.
        span = centres if len(centres) > 1 else torch.stack([times.min(), times.max()])
        for level, observed, *band in zip(LEVELS, *rows):
            colour, (low, high) = "tab:red" if level == 0.5 else "tab:blue", band
            one.fill_between(
                span,
                low.expand_as(span),
                high.expand_as(span),
                color=colour,
                alpha=0.2,
                linewidth=0,
                label=f"simulated {level:.0%}",
            )
            one.plot(
                centres.numpy(),
                observed.numpy(),
                "o-" if level == 0.5 else "o--",
                color=colour,
                markersize=4,
                label=f"data {level:.0%}",
            )
    axes[0].legend(fontsize="x-small", ncols=len(LEVELS))
    return axes


def _label(labels: tuple[str | None, ...], place: int, default: str) -> str:
    return (labels[place] if place < len(labels) else None) or default


def _name_axes(ax: Axes, across: str, up: str) -> None:
    """A column's name is text, even with dollar signs in it."""
    ax.set_xlabel(across, parse_math=False)
    ax.set_ylabel(up, parse_math=False)


def _row(samples: Samples, row: int) -> Samples:
    at, y = samples.at, samples.y[row]
    if at is not None and at.ndim == 2:
        at, y = (one[~at[row].isnan()] for one in (at[row], y))
    return replace(
        samples, xs=samples.xs[:, row], log_weights=samples.log_weights[row], ess=samples.ess[row], y=y, at=at
    )


def _draw_paths(samples: Samples, coordinate: int | None, target: float | None, num: int, ax: Axes) -> int:
    """Returns the coordinate that it drew."""
    weights, states = normalised(samples.log_weights).cpu(), samples.xs.flatten(2).cpu()
    misfits = None if samples.at is None else _misfits(samples, samples.at, states.double(), weights.double())
    if coordinate is None:
        coordinate = 0 if misfits is None or misfits.min() >= 1 else int(misfits.amin(1).argmin())
    ts, xs = samples.ts.numpy(), states[:, :, coordinate].double()
    name = f"x[{coordinate}]"
    ax.plot(ts, xs[:, :num].numpy(), color="tab:blue", linewidth=0.6, alpha=0.3 if misfits is None else 0.12)
    ax.plot(ts, (xs @ weights).numpy(), color="black", linewidth=2 if misfits is None else 1.2, label="mean")
    if samples.at is not None and misfits is not None:
        low, high = _quantiles(xs, weights)
        ax.fill_between(ts, low, high, color="tab:blue", alpha=0.25, linewidth=0, label="90% band")
        misfit, column = misfits[coordinate].min(0)
        if misfit < 1:
            data, name = samples.y[:, column].cpu().numpy(), _label(samples.labels, int(column) + 1, name)
            ax.plot(samples.at.numpy(), data, ".", color="tab:red", label="data")
        seen = samples.at[~samples.y.isnan().all(1).cpu()]
        if len(seen) and ts[-1] > seen[-1]:
            ax.axvspan(float(seen[-1]), ts[-1], color="grey", alpha=0.12, linewidth=0, label="forecast")
    elif target is None:
        target = _endpoint(samples.y.cpu(), xs, weights)
    if target is not None:
        ax.axhline(target, color="tab:red", linestyle="--", linewidth=1, label="target")
    _name_axes(ax, _label(samples.labels, 0, "t"), name)
    ax.set_title(f"ESS {float(samples.ess):.2f}")
    return coordinate


def _endpoint(y: Tensor, xs: Tensor, weights: Tensor) -> float | None:
    mean = xs @ weights
    gaps, spread = (y - mean[-1]).abs(), ((xs - mean[:, None]).square() @ weights).sqrt()
    is_pinned = spread[-1] < 0.6 * spread.max() and gaps.min() <= 3 * spread[-1] + 1e-3 * spread.max()
    return float(y[gaps.argmin()]) if is_pinned else None


def _misfits(samples: Samples, at: Tensor, states: Tensor, weights: Tensor) -> Tensor:
    """`(n, k)`: below 1 where a coordinate follows a column of data, which only the nearest one can."""
    y, means = samples.y.cpu().double(), weights @ states
    mean, variance = (
        torch.from_numpy(np.stack([np.interp(at, samples.ts, one) for one in moment.T]))[..., None]
        for moment in (means, weights @ (states - means[:, None]).square())
    )
    gaps, spreads = (mean - y).square().nanmean(1), (variance + 0 * y).nanmean(1)
    distances = (gaps + spreads).nan_to_num(torch.inf)
    own = _UNEXPLAINED * (y - y.nanmean(0)).square().nanmean(0) + 1e-6 * y.square().nanmean(0)
    misfits = (gaps / (own + spreads).clamp_min(1e-300)).nan_to_num(torch.inf)
    return misfits.masked_fill(distances > distances.amin(0), torch.inf)


def _quantiles(xs: Tensor, weights: Tensor) -> np.ndarray:
    ordered, order = xs.sort(1)
    ranks = torch.searchsorted(weights[order].cumsum(1), xs.new_tensor(_BAND).repeat(len(xs), 1))
    return ordered.gather(1, ranks.clamp_max(xs.shape[1] - 1)).T.numpy()
