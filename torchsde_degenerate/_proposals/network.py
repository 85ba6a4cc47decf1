"""The default network, and the standardisation that makes any network indifferent to units."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._base.calculus import magnitude, spread
from .._base.inputs import as_tensor, check_count, check_shape
from .._base.limits import CALL_VALUES, LARGEST_STATE
from .._sde.paths import Paths

_CHANNEL_WIDTH = 16
_COUPLING = 0.1  # Slows the layers that see all channels at once, which learn from far fewer examples.


class Moment(NamedTuple):
    """All that a network's features need of one time, or of one for each state."""

    times: Tensor  # Their own three.
    overall: tuple[Tensor, Tensor]  # The state's shift and gain, over all times,
    local: tuple[Tensor, Tensor] | None  # and at this one.
    of_y: tuple[Tensor, Tensor]

    def features(self, x: Tensor, y: Tensor, z: Tensor | None) -> Tensor:
        # Features go along the first axis, where each is one long vector operation.
        columns, dtype = x.T.contiguous(), self.times.dtype
        rows = [self.times.T, (columns - self.overall[0].T).to(dtype) * self.overall[1].T]
        rows.append(((y - self.of_y[0]) * self.of_y[1]).to(dtype).T)
        if self.local is not None:
            rows.append(3 * ((columns - self.local[0].T).to(dtype) * self.local[1].T).tanh())
        if z is not None:
            rows.append(4 * (z.T.to(dtype) / 4).tanh())
        return torch.cat([row.expand(-1, len(x)) for row in rows]).clamp(-100, 100).T


class _ChannelNetwork(nn.Module):
    """For diagonal noise: each channel's shift and scale from its own inputs, by weights that all share.

    Many coordinates are then many examples, rather than many more functions to learn.
    """

    def __init__(self, n: int) -> None:
        super().__init__()
        self.of_time, self.of_own = nn.Linear(3, _CHANNEL_WIDTH), nn.Linear(4, _CHANNEL_WIDTH, bias=False)
        self.identities = nn.Parameter(torch.zeros(n, _CHANNEL_WIDTH))
        self.rest = nn.Sequential(
            nn.SiLU(),
            nn.Linear(_CHANNEL_WIDTH, _CHANNEL_WIDTH),
            nn.SiLU(),
            _zeroed(nn.Linear(_CHANNEL_WIDTH, 2)),
        )

    def forward(self, times: Tensor, own: Tensor) -> Tensor:
        return self.rest(self.of_own(own) + self.of_time(times)[:, None] + 0.1 * self.identities)


def _zeroed(layer: nn.Linear) -> nn.Linear:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


class ControlNetwork(nn.Module):
    """A control `(t, x, y) -> u` with standardised inputs, whose output grows like 1/√(T − t).

    Build it with `from_paths`. The statistics are buffers, so they are saved with the weights, and
    distributed training copies those of the first process to the others.
    """

    grid: Tensor
    shift: Tensor
    gain: Tensor
    y_shift: Tensor
    y_gain: Tensor

    def __init__(
        self,
        *,
        t0: float,
        t1: float,
        steps: int,
        state_shape: Sequence[int],
        noise_shape: Sequence[int],
        k: int,
        extra: int = 0,
        width: int = 64,
        depth: int = 3,
        own: nn.Module | None = None,
        reshaping: int = 0,
        by_channel: bool = False,
    ) -> None:
        super().__init__()
        shapes = {"state_shape": list(state_shape), "noise_shape": list(noise_shape), "k": k, "extra": extra}
        sizes = {"width": check_count(width, "width"), "depth": check_count(depth, "depth")}
        self.config: dict[str, Any] = {"t0": t0, "t1": t1, "steps": steps, **shapes, **sizes}
        self.config["reshaping"] = reshaping  # Further outputs, by which `fit` shapes the noise's covariance.
        self.config["by_channel"] = by_channel
        self.d, self.outputs = math.prod(noise_shape), math.prod(noise_shape) + reshaping
        self.n, self.own = math.prod(state_shape), own
        # Row 0 standardises over all times. Row 1 + k does so at step k, where paths may still be close.
        self.local = own is None and self.n <= LARGEST_STATE
        self.register_buffer("grid", torch.zeros(steps))
        self.register_buffer("shift", torch.zeros(1 + steps * self.local, self.n))
        self.register_buffer("gain", torch.ones(1 + steps * self.local, self.n))
        self.register_buffer("y_shift", torch.zeros(k))
        self.register_buffer("y_gain", torch.ones(k))
        self.size = 3 + self.n * (1 + self.local) + k + extra
        self.channels = _ChannelNetwork(self.n) if by_channel else None
        if own is None:
            widths = [self.size, *[width] * depth]
            layers = [part for pair in zip(widths, widths[1:]) for part in (nn.Linear(*pair), nn.SiLU(True))]
            last = nn.Linear(width, self.d if by_channel else self.outputs)
            self.layers = nn.Sequential(*layers, _zeroed(last))

    @classmethod
    def from_paths(cls, paths: Paths, y: Any, *, width: int = 64, depth: int = 3) -> ControlNetwork:
        """A network that starts at u = 0, standardised on `paths` and their conditions `y` `(N, k)`."""
        y = as_tensor(y, "y").to(paths.xs)
        y = check_shape(y[:, None] if y.ndim == 1 else y, "y", (len(paths), y.numel() // len(paths)))
        noise_shape = paths.dynamics().noise_shape if paths.dB is None else paths.dB.shape[2:]
        return standardised(paths.ts, paths.xs, y, noise_shape, width=width, depth=depth)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> ControlNetwork:
        statistics = dict(self.named_buffers(recurse=False))
        super()._apply(fn, recurse)
        if self.grid.dtype in (torch.float16, torch.bfloat16):  # Half precision would merge the grid's times.
            self._buffers.update({name: value.to(self.grid.device) for name, value in statistics.items()})
        return self

    def forward(self, t: Tensor | float, x: Tensor, y: Tensor) -> Tensor:
        u = self.body(self.features(t, x.flatten(1), y))[:, : self.d] * self.scale(t)[..., None]
        return u.to(x.dtype).unflatten(1, self.config["noise_shape"])

    def scale(self, t: Tensor | float) -> Tensor:
        """1/√τ."""
        return (self._left(self._share(t)) * (self.config["t1"] - self.config["t0"])).rsqrt()

    def features(self, t: Tensor | float, x: Tensor, y: Tensor, z: Tensor | None = None) -> Tensor:
        """`(N, size)`, in the dtype of the statistics. `z` holds the `extra` inputs, already standard."""
        return self.moment(t).features(x, y, z)

    def moment(self, t: Tensor | float) -> Moment:
        share = self._share(t).reshape(-1)
        left, local = self._left(share), None
        times = torch.stack([3 * share - 1.5, 0.6 * left.log() + 0.6, 4 * left.sqrt() - 2.6], 1)
        if self.local:
            k = torch.searchsorted(self.grid, share + 1e-7, right=True).clamp_min(1)
            local = self.shift[k], self.gain[k] / 3
        return Moment(times, (self.shift[:1], self.gain[:1]), local, (self.y_shift[None], self.y_gain[None]))

    def body(self, features: Tensor) -> Tensor:
        """`(N, d + reshaping)`, before scaling."""
        is_ours = self.own is None
        like = self.layers.get_parameter("0.weight") if is_ours else next(self.parameters(), features)
        inputs = features.to(like.dtype)
        if self.channels is not None:
            shifts, scales = self.channels(inputs[:, :3], self._of_channels(inputs)).unbind(2)
            return torch.cat([_COUPLING * self.layers(inputs) + shifts, scales], 1).to(features.dtype)
        if self.own is None:
            return self.layers(inputs).to(features.dtype)
        t, _, x, y, _ = inputs.split([1, 2, self.n, self.config["k"], self.config["extra"]], 1)
        u = self.own((t[:, 0] + 1.5) / 3, x.unflatten(1, self.config["state_shape"]).contiguous(), y)
        u = check_shape(u, "The network's output", (len(x), *self.config["noise_shape"]))
        return u.flatten(1).to(features.dtype)

    def _of_channels(self, inputs: Tensor) -> Tensor:
        """`(N, n, 4)`: each coordinate standardised in two ways, and the last two blocks of extra inputs."""
        n, local = self.n, 3 + self.n + self.config["k"]
        blocks = inputs[:, 3 : 3 + n], inputs[:, local : local + n], inputs[:, -2 * n : -n], inputs[:, -n:]
        return torch.stack(blocks, 2)

    def _share(self, t: Tensor | float) -> Tensor:
        t = torch.as_tensor(t, dtype=torch.float64, device=self.grid.device)
        return ((t - self.config["t0"]) / (self.config["t1"] - self.config["t0"])).to(self.grid)

    def _left(self, share: Tensor) -> Tensor:
        return (1 - torch.minimum(share, self.grid[-1])).clamp_min(1e-7)


def standardised(
    ts: Tensor,
    xs: Tensor,
    y: Tensor,
    noise_shape: Sequence[int],
    dtype: torch.dtype | None = None,
    **options: Any,
) -> ControlNetwork:
    """A `ControlNetwork` for the paths `xs` `(K + 1, N, *state)`. A constant y is left out of its inputs."""
    span: dict[str, Any] = {"t0": float(ts[0]), "t1": float(ts[-1]), "steps": len(ts) - 1}
    with torch.device("cpu"):  # So that a seed gives the same weights whatever the default device.
        network = ControlNetwork(
            **span, state_shape=xs.shape[2:], noise_shape=noise_shape, k=y.shape[1], **options
        )
    network.to(xs.device, dtype or xs.dtype)
    xs = xs.flatten(2)
    means = xs.mean(1)
    spreads = torch.cat([spread(some.transpose(0, 1)) for some in xs.split(1 + CALL_VALUES // xs[0].numel())])
    overall = torch.hypot(spread(means), spreads.mean(0))
    rounding = 100 * torch.finfo(xs.dtype).eps
    overall = torch.where(overall > rounding * magnitude(means), overall, math.inf)
    scales = torch.cat([overall[None], torch.maximum(spreads[:-1], 0.02 * overall)])
    network.grid.copy_((ts[:-1] - ts[0]) / (ts[-1] - ts[0]))
    network.shift.copy_(torch.cat([means.mean(0, keepdim=True), means[:-1]])[: len(network.shift)])
    network.gain.copy_(1 / scales[: len(network.gain)])
    network.y_shift.copy_(y.mean(0))
    network.y_gain.copy_(torch.where((y != y[0]).any(0), 1 / spread(y), 0))
    return network
