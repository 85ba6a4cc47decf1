"""Saved folders: written so that the earlier model survives a failure, read without running their code."""

from __future__ import annotations

import json
import re
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load, save_file
from torch import Tensor

FORMAT_VERSION = 3
INDEX = "model_index.json"
# The only classes a folder may name. These names are part of the format and never follow the code.
# `None` stands for any of that library's model classes, which the pipeline checks before it builds one.
CLASSES = {
    "scheduler": ("torchsde_degenerate", "DegenerateBridgeScheduler"),
    "unet": ("diffusers", None),
    "subspace": ("torchsde_degenerate", "ImageSubspace"),
    "bridge": ("torchsde_degenerate", "Bridge"),
    "estimate": ("torchsde_degenerate", "Estimate"),
}
_MODELS = (
    {"scheduler", "bridge"},
    {"scheduler", "unet", "subspace"},
    {"estimate"},
    {"estimate", "scheduler", "bridge"},
)
_PIPELINE = "DegenerateBridgePipeline"
_WEIGHTS = "diffusion_pytorch_model"
_PREVIOUS = ".previous"

Part = tuple[dict[str, Any], dict[str, Tensor]]


def weights_name(variant: str | None) -> str:
    """The file of a part's tensors, named as in diffusers."""
    if variant is None:
        return f"{_WEIGHTS}.safetensors"
    if not isinstance(variant, str) or not re.fullmatch(r"[\w-]+", variant):
        raise ValueError(f"variant must be one word, such as 'fp16'; got {variant!r}.")
    return f"{_WEIGHTS}.{variant}.safetensors"


def _files(name: str, variant: str | None) -> list[str]:
    if name == "scheduler":
        return ["scheduler/scheduler_config.json"]
    return [f"{name}/config.json", f"{name}/{weights_name(variant)}"]


def _other_variants(folder: Path, parts: dict[str, Part], variant: str | None) -> list[str]:
    """The weights that a save leaves in place. They share its configs, so those must not change."""

    def settings(config: dict[str, Any]) -> Any:
        return json.loads(json.dumps({key: config[key] for key in config if not key.startswith("_")}))

    files = []
    for name in CLASSES:
        for path in (folder / name).glob(f"{_WEIGHTS}*.safetensors"):
            if path.name == weights_name(variant):
                continue
            saved = _read(path.with_name("config.json"), json.loads)
            if name not in parts or settings(saved) != settings(parts[name][0]):
                raise ValueError(
                    f"{path} is a variant of another model, whose config this save would replace. Remove "
                    "it, or choose another folder."
                )
            files.append(f"{name}/{path.name}")
    return files


def write_folder(folder: Path, parts: dict[str, Part], variant: str | None = None) -> None:
    """Replace the model in `folder`, and leave its other files and variants alone.

    While files are being replaced, a whole copy of the earlier model stands in `.previous`, where
    `read_folder` looks first. One rename then removes it, so a save that dies anywhere changes nothing.
    """
    owned = [file for name in CLASSES for file in _files(name, variant)] + [INDEX]
    kept = _other_variants(_current(folder), parts, variant)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".saving-") as scratch:
        new, old = Path(scratch, "new"), Path(scratch, "old")
        index = {"_class_name": _PIPELINE, "format_version": FORMAT_VERSION}
        kinds = {name: [CLASSES[name][0], config["_class_name"]] for name, (config, _) in parts.items()}
        _write_json(new / INDEX, index | kinds)
        for name, (config, tensors) in parts.items():
            _write_json(new / _files(name, variant)[0], config)
            if tensors:
                copies = {key: value.detach().cpu().contiguous().clone() for key, value in tensors.items()}
                save_file(copies, new / name / weights_name(variant), metadata={"format": "pt"})
                shutil.copymode(new / INDEX, new / name / weights_name(variant))

        if (folder / INDEX).exists() and not (folder / _PREVIOUS).exists():
            _transfer(folder, old, owned + kept, shutil.copyfile)
            old.rename(folder / _PREVIOUS)
        stale = [file for file in owned if not (new / file).exists() and (folder / _PREVIOUS / file).exists()]
        _transfer(new, folder, owned, Path.replace)
        for file in stale:
            (folder / file).unlink(missing_ok=True)
        if (folder / _PREVIOUS).exists():
            (folder / _PREVIOUS).rename(Path(scratch, "replaced"))


def _transfer(source: Path, target: Path, files: list[str], how: Callable[[Path, Path], Any]) -> None:
    for file in files:
        if (source / file).exists():
            (target / file).parent.mkdir(parents=True, exist_ok=True)
            how(source / file, target / file)


def _write_json(path: Path, value: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def _current(folder: Path) -> Path:
    """Where the whole model stands: after an interrupted save, that is the copy of the earlier one."""
    return folder / _PREVIOUS if (folder / _PREVIOUS).exists() else folder


def read_folder(folder: Path, variant: str | None = None) -> dict[str, Part]:
    folder = _current(folder)
    index = _read(folder / INDEX, json.loads)
    version = index.pop("format_version", None)
    if (kind := index.pop("_class_name", None)) != _PIPELINE:
        raise ValueError(f"{folder} names the foreign class {kind!r}; expected {_PIPELINE}.")
    if version not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"{folder} has format version {version!r}, but this release reads up to version "
            f"{FORMAT_VERSION}. If the folder is newer, upgrade torchsde-degenerate."
        )
    names = [name for name in index if not name.startswith("_")]
    for name in names:
        match index[name]:
            case [str(library), str(kind)] if CLASSES.get(name) in ((library, kind), (library, None)):
                continue
        raise ValueError(
            f"{folder / INDEX} names the foreign class {index[name]!r} for {name!r}. Code that a folder "
            "names is never loaded."
        )
    if set(names) not in _MODELS:
        raise ValueError(f"{folder / INDEX} is incomplete: it lists only {names}. Save the model again.")
    parts = {}
    for name in names:
        config, *weights = (folder / file for file in _files(name, variant))
        settings = _read(config, json.loads)
        if (kind := settings.get("_class_name")) != index[name][1]:
            raise ValueError(f"{config} names the foreign class {kind!r}; expected {index[name][1]}.")
        parts[name] = settings, _read(weights[0], load) if weights else {}
    return parts


def _read(path: Path, parse: Callable[[bytes], Any]) -> dict[str, Any]:
    if not path.is_file():
        raise FileNotFoundError(f"The saved model is incomplete: {path} is missing. Copy or save it again.")
    try:
        return dict(parse(path.read_bytes()))
    except (ValueError, TypeError, SafetensorError) as error:
        raise ValueError(f"{path} is truncated or damaged ({error}). Copy or save it again.") from error
