"""Fitted SDE bridges and image bridges as a diffusers pipeline."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from diffusers import DiffusionPipeline, ModelMixin
from diffusers.utils import BaseOutput
from diffusers.utils.torch_utils import is_compiled_module
from huggingface_hub import snapshot_download
from torch import Tensor

from .._base.inputs import check_choice, check_count
from .._base.limits import check_memory
from .._bridge import Bridge
from .._io.folder import Part, read_folder, weights_name, write_folder
from .images import as_output, load_data
from .masks import fit_masks, read_masks, warn_if_empty
from .models import pack, unpack
from .networks import for_each_sample, map_tensors
from .scheduler import DegenerateBridgeScheduler, Generators
from .subspace import ImageSubspace

_IMAGE_STEPS = 20
_PIXELS_AT_ONCE = 2**17


@dataclass
class DegenerateBridgePipelineOutput(BaseOutput):
    """`images` from an image model, and the others from an SDE bridge; `reached_at` if it has `reach`."""

    images: Any = None
    paths: Any = None
    ts: Any = None
    ess: Any = None
    log_likelihood: Any = None
    reached_at: Any = None


class DegenerateBridgePipeline(DiffusionPipeline):
    """Completes images (`unet` and `subspace`), or samples the conditioned paths of a `bridge`."""

    _optional_components = ["unet", "subspace", "bridge"]
    _callback_tensor_inputs = ["latents"]
    model_cpu_offload_seq = "unet"
    _exclude_from_cpu_offload = ["subspace"]  # It has no forward, on which a hook could fetch it.

    def __init__(
        self,
        scheduler: DegenerateBridgeScheduler,
        unet: ModelMixin | None = None,
        subspace: ImageSubspace | None = None,
        bridge: Bridge | None = None,
    ) -> None:
        super().__init__()
        if (unet is None) != (subspace is None) or (unet is None) == (bridge is None):
            raise ValueError("Pass either unet and subspace, for images, or bridge, for an SDE.")
        if subspace is not None:
            subspace.check_unet(unet)
        self.register_modules(scheduler=scheduler, unet=unet, subspace=subspace, bridge=bridge)
        self._interrupt, self._num_timesteps = False, 0

    @classmethod
    def from_bridge(cls, bridge: Bridge) -> DegenerateBridgePipeline:
        scheduler = DegenerateBridgeScheduler(
            t0=float(bridge.ts[0]),
            t1=float(bridge.ts[-1]),
            prediction_type="control",
            timestep_spacing="uniform",
        )
        return cls(scheduler, bridge=bridge)

    def save_pretrained(
        self,
        save_directory: str | os.PathLike[str],
        safe_serialization: bool = True,
        variant: str | None = None,
        *,
        push_to_hub: bool = False,
        repo_id: str | None = None,
        **hub: Any,
    ) -> None:
        """Write JSON and safetensors. A save that fails leaves the folder's earlier model whole.

        With `push_to_hub`, the model also goes to `repo_id`, by default the folder's name, and `hub` holds
        further arguments of that method.
        """
        if not push_to_hub and (hub or repo_id):
            raise TypeError(
                f"save_pretrained does not take {', '.join(hub) or 'repo_id'} without push_to_hub."
            )
        write_folder(Path(save_directory), self._parts(safe_serialization), variant)
        if push_to_hub:
            self.push_to_hub(repo_id or Path(save_directory).name, variant=variant, **hub)

    def push_to_hub(
        self,
        repo_id: str,
        commit_message: str | None = None,
        private: bool | None = None,
        token: str | None = None,
        create_pr: bool = False,
        safe_serialization: bool = True,
        variant: str | None = None,
        **options: Any,
    ) -> str:
        """As in diffusers."""
        # diffusers creates the repository before it saves, so refuse now whatever cannot be saved.
        self._parts(safe_serialization)
        weights_name(variant)
        return super().push_to_hub(
            repo_id, commit_message, private, token, create_pr, True, variant, **options
        )

    def _parts(self, safe_serialization: bool) -> dict[str, Part]:
        _check_safetensors("safe_serialization", safe_serialization)
        parts: dict[str, Part] = {}
        for name, part in self.components.items():
            part = part._orig_mod if is_compiled_module(part) else part
            if isinstance(part, Bridge):
                parts[name] = part._pack()
            elif part is not None:
                parts[name] = pack(name, part)
        if self.subspace is not None:  # Loaded alone, the scheduler must ask for it.
            config = parts["scheduler"][0]
            config["_needs"] = sorted({"sde", *config.get("_needs", ())})
        return parts

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: str | os.PathLike[str],
        *,
        scheduler: DegenerateBridgeScheduler | None = None,
        unet: ModelMixin | None = None,
        subspace: ImageSubspace | None = None,
        bridge: Bridge | None = None,
        dtype: torch.dtype | None = None,
        torch_dtype: torch.dtype | None = None,
        variant: str | None = None,
        subfolder: str | None = None,
        use_safetensors: bool | None = None,
        low_cpu_mem_usage: bool = True,
        revision: str | None = None,
        cache_dir: str | None = None,
        token: str | bool | None = None,
        force_download: bool = False,
        local_files_only: bool = False,
        **code: Any,
    ) -> DegenerateBridgePipeline:
        """Load a folder or a Hub id.

        Code is never saved, so `code` is what an SDE bridge was fitted with, such as `sde` and `observe`:
        the keywords of `Bridge.load`. The other arguments are diffusers' own. A component that is passed is
        used as it is, and weights are always loaded as under `low_cpu_mem_usage`.
        """
        code = _as_for_bridge(code)
        _check_safetensors("use_safetensors", use_safetensors is not False)
        dtype = _one_dtype(dtype, torch_dtype)
        source, within = pretrained_model_name_or_path, f"{subfolder}/" if subfolder else ""
        if not Path(source).is_dir():
            if not isinstance(source, str) or source.count("/") != 1 or source.startswith(("/", ".")):
                raise FileNotFoundError(f"{source} is neither a folder nor a Hub id like 'owner/name'.")
            source = snapshot_download(
                source,
                revision=revision,
                cache_dir=cache_dir,
                token=token,
                force_download=force_download,
                local_files_only=local_files_only,
                allow_patterns=[f"{within}*.json", f"{within}*/{weights_name(variant)}"],
            )
        parts = read_folder(Path(source, within), variant)
        if "estimate" in parts:
            raise ValueError(f"{source} holds an estimate. Load it with Estimate.load.")
        given = dict[str, Any](scheduler=scheduler, unet=unet, subspace=subspace, bridge=bridge)
        taken = [*parts, *(code if "bridge" in parts and bridge is None else ())]
        if extra := [
            name for name, value in (code | given).items() if value is not None and name not in taken
        ]:
            raise ValueError(f"This model does not take {extra[0]}=; leave it out.")
        try:
            for name, part in parts.items():
                if given[name] is None:
                    given[name] = _load(name, part, code, dtype)
        except (KeyError, TypeError, RuntimeError) as error:
            raise ValueError(f"The model in {source} is incomplete or does not fit: {error!r}") from error
        return cls(**given)

    def enable_model_cpu_offload(self, *args: Any, **kwargs: Any) -> None:
        self._check_offload()
        super().enable_model_cpu_offload(*args, **kwargs)

    def enable_sequential_cpu_offload(self, *args: Any, **kwargs: Any) -> None:
        self._check_offload()
        super().enable_sequential_cpu_offload(*args, **kwargs)

    def enable_group_offload(self, *args: Any, exclude_modules: Any = None, **kwargs: Any) -> None:
        self._check_offload()
        excluded = [exclude_modules] if isinstance(exclude_modules, str) else exclude_modules or []
        super().enable_group_offload(*args, exclude_modules=[*excluded, "subspace"], **kwargs)

    def _check_offload(self) -> None:
        if self.bridge is not None:
            raise ValueError(
                "CPU offload is for image models: an SDE bridge needs all its parts at each step."
            )

    def to(self, *args: Any, **kwargs: Any) -> DegenerateBridgePipeline:
        """As in diffusers. Grids, bases and statistics never drop below float32."""
        if self.bridge is None:
            return super().to(*args, **kwargs)
        self.bridge.to(*args, **kwargs)
        return self

    @property
    def device(self) -> torch.device:
        return self.bridge.device if self.bridge else getattr(self.unet, "device", self.subspace.device)

    @property
    def dtype(self) -> torch.dtype:
        return self.bridge.dtype if self.bridge else getattr(self.unet, "dtype", self.subspace.dtype)

    @property
    def num_timesteps(self) -> int:
        """The number of steps in the present or last call."""
        return self._num_timesteps

    @property
    def interrupt(self) -> bool:
        """As in diffusers, a callback stops an image model by setting `pipe._interrupt = True`."""
        return self._interrupt

    @torch.no_grad()
    def __call__(
        self,
        condition: Any = None,
        num_samples: int = 1,
        num_inference_steps: int | None = None,
        generator: Generators = None,
        output_type: str | None = None,
        *,
        image: Any = None,
        mask_image: Any = None,
        return_dict: bool = True,
        callback_on_step_end: Callable[..., dict[str, Tensor] | None] | None = None,
        callback_on_step_end_tensor_inputs: Sequence[str] = ("latents",),
        **model_kwargs: Any,
    ) -> DegenerateBridgePipelineOutput | tuple[Any, ...]:
        """Draw `num_samples` for each condition, grouped by condition.

        Args:
            condition: y for an SDE bridge. For an image model: an image, a list, or `(B, C, H, W)` in [0, 1].
            num_inference_steps: The default is the bridge's own grid, or 20 for images.
            generator: One, or one for each sample.
            output_type: `"pil"` (the default for images), `"np"` or `"pt"` (that for latents and paths).
            image: diffusers' name for an image model's `condition`.
            mask_image: White where to repaint. Only for a model trained on random masks.
            callback_on_step_end: Called as `(pipe, step, timestep, {"latents": state})`. An image model
                continues from the `"latents"` it returns; an SDE bridge only shows its first proposals.
            model_kwargs: For the network, such as `class_labels`, with one row or one for each condition.
        """
        num_samples = check_count(num_samples, "num_samples")
        kinds = ("pil", "np", "pt") if self.bridge is None and self.subspace.is_bounded else ("pt", "np")
        output_type = output_type or kinds[0]
        check_choice(output_type, "output_type", kinds)
        for name in callback_on_step_end_tensor_inputs:
            check_choice(name, "callback_on_step_end_tensor_inputs", self._callback_tensor_inputs)

        def on_step(k: int, x: Tensor) -> Tensor:
            bar.update()
            if callback_on_step_end is None:
                return x
            changed = callback_on_step_end(self, k, self.scheduler.timesteps[k], {"latents": x})
            if self.interrupt and self.bridge is not None:
                raise RuntimeError(
                    "The callback interrupted an SDE bridge, which has no weights before its end."
                )
            return (changed or {}).get("latents", x)

        self._interrupt = False
        if self.bridge is None:
            if (condition is None) == (image is None):
                raise TypeError("Pass the image to complete once: either first, or as image=.")
            images, masks = self._read_condition(
                image if condition is None else condition, mask_image, num_samples
            )
            keywords = for_each_sample(self.unet, model_kwargs, len(images) // num_samples, num_samples)
            steps = _IMAGE_STEPS if num_inference_steps is None else num_inference_steps
            self.scheduler.set_timesteps(steps, images.device)
            self._num_timesteps = steps
            with self.progress_bar(total=steps) as bar:
                result = self._complete(images, masks, keywords, generator, on_step)
            self.maybe_free_model_hooks()
            fields = {"images": as_output(result, output_type)}
        else:
            if image is not None or mask_image is not None:
                name = "mask_image" if image is None else "image"
                raise ValueError(f"{name} is for image models; this pipeline holds an SDE bridge.")
            if model_kwargs:
                raise TypeError(f"An SDE bridge does not take the keyword {next(iter(model_kwargs))}.")
            bridge = self._bridge_on_grid(num_inference_steps)
            self._num_timesteps = len(bridge.ts) - 1
            with self.progress_bar(total=self.num_timesteps) as bar:
                fields = _sample_paths(bridge, condition, num_samples, generator, on_step)
            if output_type == "np":
                fields = {name: value.cpu().numpy() for name, value in fields.items()}
        return DegenerateBridgePipelineOutput(**fields) if return_dict else tuple(fields.values())

    def _read_condition(self, condition: Any, mask_image: Any, num_samples: int) -> tuple[Tensor, Tensor]:
        space = self.subspace
        channels, *size = space.config.shape
        if mask_image is not None:
            given = read_masks(mask_image)
        elif space.config.hidden is None:
            raise ValueError("This model was trained on random masks: pass mask_image, white to repaint.")
        else:
            given = [space.mask]
        masks = fit_masks(given, size, space.config.resizes).to(space.device)
        if space.config.hidden is not None and (masks != space.mask).any():
            raise ValueError(
                "This model was trained for one fixed mask, and mask_image differs from it. Leave "
                "mask_image out, or train without a mask to choose one at each call."
            )
        warn_if_empty(masks)
        new_size = size if space.config.resizes else None
        images = load_data(condition, channels, new_size, given, space.is_bounded).to(space.mean)
        check_memory((8 * num_samples, *images.shape), images.dtype, "These samples", "Ask for fewer")
        masks = masks.expand(len(images), -1, -1, -1)
        return images.repeat_interleave(num_samples, 0), masks.repeat_interleave(num_samples, 0)

    def _complete(
        self,
        images: Tensor,
        masks: Tensor,
        keywords: dict[str, Any],
        generator: Generators,
        on_step: Callable[[int, Tensor], Tensor],
    ) -> Tensor:
        space, scheduler = self.subspace, self.scheduler
        if (scheduler.config.t0, scheduler.config.t1) != (0, 1):
            raise ValueError("Image models run from t0 = 0 to t1 = 1; give the scheduler those times.")
        scheduler.set_sde(space)
        x = space.mean.expand_as(images)
        chunk = max(1, _PIXELS_AT_ONCE // images[0, 0].numel())

        def predict(first: int) -> tuple[Tensor, Tensor, Tensor]:
            rows = slice(first, first + chunk)
            own = map_tensors(lambda value: value[rows] if value.ndim else value, keywords)
            return space.predict(self.unet, x[rows], 1000 * t, images[rows], masks[rows], **own)

        for k, timestep in enumerate(scheduler.timesteps):
            t = scheduler.ts[k]
            predictions = map(predict, range(0, len(x), chunk))
            output, variance, _ = (torch.cat(column) for column in zip(*predictions))
            if scheduler.config.prediction_type == "control":
                with torch.autocast(x.device.type, enabled=False):
                    output = space.sigma().solve((output - x).flatten(1)) / float(1 - t)
            x = on_step(k, scheduler.step(output, timestep, x, generator, False, variance)[0])
            if self.interrupt:
                break
        if not x.isfinite().all():
            raise RuntimeError("The network returned NaN or infinity. Run it in float32, or train it again.")
        return torch.where(masks, x.clamp(0, 1) if space.is_bounded else x, images)

    def _bridge_on_grid(self, steps: int | None) -> Bridge:
        bridge, scheduler = self.bridge, self.scheduler
        span = bridge.ts[-1] - bridge.ts[0]
        if steps is None or steps == len(bridge.ts) - 1:
            scheduler.set_timesteps(timesteps=(bridge.ts[:-1] - bridge.ts[0]) / span * len(scheduler))
            return bridge
        scheduler.set_timesteps(steps)
        share = (scheduler.ts - scheduler.ts[0]) / (scheduler.ts[-1] - scheduler.ts[0])
        return bridge.regrid(bridge.ts[0] + share * span)


def _sample_paths(
    bridge: Bridge, y: Any, num: int, generator: Generators, on_step: Callable[[int, Tensor], Any]
) -> dict[str, Any]:
    batch, is_batch = bridge._conditions(y)
    if isinstance(generator, list):
        ys = batch.repeat_interleave(num, 0).split(1) if is_batch else [y] * num
        if len(generator) != len(ys):
            raise ValueError(f"Got {len(generator)} generators for {len(ys)} samples; pass one for each.")
        runs = [
            bridge.sample(one, 1, generator=own, callback=None if i else on_step)
            for i, (one, own) in enumerate(zip(ys, generator))
        ]
    else:
        runs = [bridge.sample(y, num, generator=generator, callback=on_step)]
    fields = {"paths": torch.cat([run.xs.flatten(1, 2) if is_batch else run.xs for run in runs], 1)}
    fields["ts"] = runs[0].ts
    for name in ("ess", "log_likelihood", "reached_at"):
        if getattr(runs[0], name) is not None:
            fields[name] = torch.cat([getattr(run, name).flatten() for run in runs])
    return fields


def _as_for_bridge(code: dict[str, Any]) -> dict[str, Any]:
    """The signature of `Bridge.load` is the one list of the code that a bridge can need."""
    parameters = inspect.signature(Bridge.load).parameters.values()
    defaults = {one.name: one.default for one in parameters if one.kind is one.KEYWORD_ONLY}
    if unknown := [name for name in code if name not in defaults]:
        raise TypeError(f"from_pretrained does not take the keyword {unknown[0]}.")
    return defaults | code


def _check_safetensors(name: str, value: bool) -> None:
    if not value:
        raise ValueError(
            f"{name}=False asks for pickled weights, which are never written or read. Leave it out."
        )


def _one_dtype(dtype: Any, torch_dtype: Any) -> torch.dtype | None:
    if None not in (dtype, torch_dtype) and dtype != torch_dtype:
        raise ValueError(
            f"dtype={dtype} and its older name torch_dtype={torch_dtype} differ; pass only dtype."
        )
    dtype = torch_dtype if dtype is None else dtype
    if not isinstance(dtype, torch.dtype | None):
        raise ValueError(f"dtype must be one torch.dtype, such as torch.bfloat16; got {dtype!r}.")
    return dtype


def _load(name: str, part: Part, code: dict[str, Any], dtype: torch.dtype | None) -> Any:
    if name != "bridge":
        return unpack(name, part, dtype)
    bridge = Bridge._unpack(*part, code)
    return bridge if dtype is None else bridge.to(dtype)
