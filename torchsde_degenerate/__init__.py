"""Condition any torchsde SDE on what was observed of it, degenerate noise included."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from ._bridge import Bridge
from ._compiled import Compiled
from ._estimation.estimate import estimate
from ._estimation.result import Estimate
from ._exits.trials import Exits
from ._filtering.result import Filtered
from ._fitting import fit, fit_endpoint_law
from ._mixin import DegenerateSDEMixin
from ._paper.dataset import PathDataset
from ._paper.loss import DegenerateBridgeLoss
from ._paper.recording import record
from ._plotting import plot_paths, plot_predictive, plot_residuals
from ._proposals.network import ControlNetwork
from ._sampling.samples import Samples
from ._sde.paths import Paths
from ._sde.projection import project, projector
from ._sde.torchsde import RecordingBrownian

if TYPE_CHECKING:
    from ._diffusers import (
        DegenerateBridgePipeline,
        DegenerateBridgeScheduler,
        DiffusersSDE,
        ImageSubspace,
        InpaintingLoss,
        load_images,
        restore,
        steer,
        train_inpainting,
    )

__version__ = "0.3.0"
__all__ = [
    "Bridge",
    "Compiled",
    "ControlNetwork",
    "DegenerateBridgeLoss",
    "DegenerateBridgePipeline",
    "DegenerateBridgeScheduler",
    "DegenerateSDEMixin",
    "DiffusersSDE",
    "Estimate",
    "Exits",
    "Filtered",
    "ImageSubspace",
    "InpaintingLoss",
    "PathDataset",
    "Paths",
    "RecordingBrownian",
    "Samples",
    "estimate",
    "fit",
    "fit_endpoint_law",
    "load_images",
    "plot_paths",
    "plot_predictive",
    "plot_residuals",
    "project",
    "projector",
    "record",
    "restore",
    "steer",
    "train_inpainting",
]


def __getattr__(name: str) -> Any:
    # Importing diffusers takes seconds, so only those who use it pay.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("._diffusers", __name__), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
