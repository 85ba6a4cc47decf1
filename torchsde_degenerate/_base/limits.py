"""Every budget of memory, and the one refusal for going past the limit."""

from __future__ import annotations

import math
import os

import torch

LIMIT_VARIABLE = "TORCHSDE_DEGENERATE_MAX_GIB"
RESULT_GIB = 8  # For any one result or table, unless that variable says otherwise.
ROUND_BYTES = 2**28  # For the paths drawn together, and again for the training points made from them.
MOST_PATHS = 2**15  # Drawn together. More would leave the processor's cache and gain nothing.
CALL_VALUES = 2**21  # In one call of a user's function on copies of a batch.
CACHE_VALUES = 2**16  # In each array of work that is done piece by piece, to stay in the processor's cache.
POOL_VALUES = 2**18  # In the trial states that a bridge keeps.
BATCH_VALUES = 2**18  # Of state, in one batch of training.
NOISE_SLOPE_VALUES = 2**25  # In a series guide's table of ∂σ/∂x. If it needs more, it does without.
LARGEST_STATE = 128  # Above this size nothing of shape n × n is formed.


def paths_within_budget(values_each: int) -> int:
    """How many paths of that many float64 values make one round."""
    return ROUND_BYTES // (8 * values_each)


def check_memory(shape: tuple[int, ...], dtype: torch.dtype, what: str, remedy: str) -> None:
    """Refuse, before allocating, a result that is larger than the limit."""
    limit = float(os.environ.get(LIMIT_VARIABLE, RESULT_GIB))
    size = math.prod(shape) * dtype.itemsize / 2**30
    if size > limit:
        raise ValueError(
            f"{what} would take {size:,.1f} GiB of memory, over the limit of {limit:g} GiB. "
            f"{remedy}, or raise the limit with the environment variable {LIMIT_VARIABLE}."
        )
