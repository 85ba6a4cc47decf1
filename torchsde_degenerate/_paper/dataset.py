"""Fresh paths for an ordinary `DataLoader`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed
from torch.utils.data import Dataset

from .._base.inputs import as_grid, check_count
from .._base.random import draw_seed, make_generator, normal
from .._conditions.measurement import as_noise
from .._conditions.observation import call_observe
from .._sde.paths import Paths
from .._sde.start import Start
from .recording import record

# A seeded path must not depend on the batch that asks for it, so such paths are drawn in fixed blocks.
_BLOCK_PATHS = 256
_BLOCK_VALUES = 2**21  # Fewer paths, where a block would hold more state values than this.

Pair = tuple[Paths, Tensor]


# Not an IterableDataset: accelerate would draw those in one process and scatter them, which needs tensors.
class PathDataset(Dataset[Pair]):
    """`size` pairs of a path and its y for each epoch, which collate to `(Paths, (N, k))`.

    Every worker and process draws different noise. So does every epoch, unless `seed` fixes the paths, as
    for validation. A host that shards data sets shares `size` among its processes. The other arguments are
    those of `fit`.
    """

    def __init__(
        self,
        sde: Any,
        x0: Any,
        ts: Any,
        observe: Callable[[Tensor], Any],
        *,
        size: int,
        noise_std: Any = 0.0,
        names: Mapping[str, str] | None = None,
        seed: int | None = None,
    ) -> None:
        self.sde, self.start, self.ts, self.observe = sde, Start(x0, sde), as_grid(ts), observe
        self.size, self.noise_std, self.names, self.seed = check_count(size, "size"), noise_std, names, seed
        self._block = max(1, min(_BLOCK_PATHS, _BLOCK_VALUES // (len(self.ts) * self.start.example.numel())))
        self._rank = 0

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker is outside the process group, so its rank travels with it.
        return vars(self) | {"_rank": self._current_rank()}

    def __len__(self) -> int:
        return self.size

    def __iter__(self) -> Iterator[Pair]:
        for first in range(0, self.size, self._block):
            yield from self.__getitems__(range(first, min(first + self._block, self.size)))

    def __getitem__(self, index: int) -> Pair:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Pair]:
        """A whole batch, which a `DataLoader` asks for in one call."""
        places = [divmod(range(self.size)[index], self._block) for index in indices]
        if self.seed is None:
            # The index keeps workers apart even if a worker_init_fn has seeded them alike.
            paths, y = self._draw(len(places), draw_seed(None), int(indices[0]) % self.size)
            return [(paths[i], y[i]) for i in range(len(y))]
        blocks = {block: self._draw(self._block, self.seed, block) for block in dict(places)}
        return [(blocks[block][0][i], blocks[block][1][i]) for block, i in places]

    def _draw(self, num: int, seed: int, block: int) -> Pair:
        example, entropy = self.start.example, [seed, self._current_rank(), block]
        generator = make_generator(int(np.random.SeedSequence(entropy).generate_state(1)[0]), example.device)
        x0 = self.start.draw(num, generator).unflatten(1, example.shape[1:])
        paths = record(self.sde, x0, self.ts, generator=generator, names=self.names)
        with torch.no_grad():
            g = call_observe(self.observe, paths.xs[-1]).to(x0.dtype)
        return paths, g + as_noise(self.noise_std, g) * normal(g.shape, g, generator)

    def _current_rank(self) -> int:
        return (
            distributed.get_rank()
            if distributed.is_available() and distributed.is_initialized()
            else self._rank
        )
