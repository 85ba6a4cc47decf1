"""Whatever `train_inpainting` is given, as an endless stream of batches of images and the loss's keywords."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, default_collate

from .images import load_data
from .masks import masks_for
from .networks import takes, takes_labels

Batch = tuple[Tensor, dict[str, Any]]
_EXAMPLE_VALUES = 2**24  # Of a data set, from which its mean and scale are taken.
_IMAGE_KEYS, _LABEL_KEYS = ("image", "img", "pixel_values"), ("label", "labels", "class_labels")
_PAIRS = (
    "Inpainting takes one set of images, but got pairs of them. To learn one from the other, use "
    "DegenerateBridgeScheduler.add_noise(..., start=). To train on both, join them with torch.cat. If the "
    "second holds masks, pass it as mask=, or in a data set under the key 'mask'."
)


def is_dataset(images: Any) -> bool:
    if isinstance(images, list | tuple):
        first = images[0] if images else None
        holds_images = isinstance(first, list) and bool(first) and np.ndim(first[0]) > 1
        return holds_images or isinstance(first, tuple | Mapping)
    is_indexed = hasattr(images, "__getitem__") and not isinstance(
        images, Tensor | np.ndarray | str | Mapping
    )
    return is_indexed or isinstance(images, DataLoader | IterableDataset)


def check_unpaired(images: Any) -> None:
    if isinstance(images, list | tuple) and len(images) == 2:
        is_batch = [isinstance(part, list) or getattr(part, "ndim", 0) == 4 for part in images]
        if all(is_batch) and len(images[0]) == len(images[1]) > 1:
            raise ValueError(_PAIRS)


def from_tensor(data: Tensor, masks: Tensor | None, batch_size: int) -> Iterator[Batch]:
    while True:
        rows = torch.randint(len(data), (batch_size,))
        yield data[rows], {} if masks is None else {"mask": masks[rows]}


class Stream:
    """A `DataLoader`, or a data set of images, of (image, label) or of dicts. It is read as training goes."""

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        size: Sequence[int] | None,
        unet: Any = None,
        bounded: bool | None = None,
    ) -> None:
        if not isinstance(dataset, DataLoader):
            shuffle = not isinstance(dataset, IterableDataset)
            dataset = DataLoader(dataset, batch_size, shuffle, collate_fn=_columns)
        self.loader, self.size, self.unet, self.bounded = dataset, size, unet, bounded
        self.channels: int | None = None

    def examples(self) -> tuple[Tensor, bool]:
        """The first images, and whether they come with masks."""
        found, values = [], 0
        for images, keywords in map(self._read, self.loader):
            found.append(images)
            has_masks = "mask" in keywords
            if (values := values + images.numel()) >= _EXAMPLE_VALUES:
                break
        if not found:
            raise ValueError("The data set is empty.")
        examples = load_data(found, bounded=self.bounded)
        self.channels = examples.shape[1]  # A batch of a colour set may happen to be all grey.
        return examples, has_masks

    def __iter__(self) -> Iterator[Batch]:
        while True:
            batch = None
            for batch in self.loader:
                yield self._read(batch)
            if batch is None:
                raise ValueError("The data set can be read only once. It must start again at each iter().")

    def _read(self, batch: Any) -> Batch:
        columns = _named(batch) if not isinstance(batch, Tensor) else {"image": batch}
        if not (key := next((key for key in _IMAGE_KEYS if key in columns), None)):
            raise ValueError(f"The items need their image under one of {_IMAGE_KEYS}; got {list(columns)}.")
        images = columns[key]
        if isinstance(images, Tensor) and images.ndim == 3:  # Collated grey images, never one in colour.
            images = images[:, None]
        images, keywords = load_data(images, self.channels, self.size, bounded=self.bounded), dict[str, Any]()
        for name, column in columns.items():
            if name == "mask":
                keywords[name] = masks_for(column, images, self.size is not None)
            elif name in _LABEL_KEYS and self.unet is not None and takes_labels(self.unet):
                keywords["class_labels"] = _collated(column)
            elif name not in (key, *_LABEL_KEYS) and self.unet is not None and takes(self.unet, name):
                keywords[name] = _collated(column)
        return images, keywords


def _columns(items: list[Any]) -> dict[str, list[Any]]:
    """Unlike torch's own collation, this takes PIL images of any size."""
    named = [_named(item) if isinstance(item, tuple | list | Mapping) else {"image": item} for item in items]
    return {name: [item[name] for item in named] for name in named[0]}


def _named(item: Any) -> Mapping[str, Any]:
    if isinstance(item, Mapping):
        return item
    if len(item) > 2:
        raise ValueError(f"An item must be an image, (image, label) or a dict; got {len(item)} parts.")
    if len(item) == 2 and np.ndim(item[1]) > 1:
        raise ValueError(_PAIRS)
    return dict(zip(("image", "label"), item))


def _collated(column: Any) -> Any:
    return default_collate(column) if isinstance(column, list) else column
