"""A model as JSON and tensors. Keys are spelt out here, so that renaming code breaks no saved model."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._conditions.audit import EarlySteps
from .._conditions.evidence import Evidence
from .._conditions.interventions import Interventions, check_as_saved
from .._conditions.observation import Observation, Pool
from .._conditions.route import make_route
from .._guides.forecast import ForecastGuide, Tables
from .._guides.refined import Refiner
from .._proposals.control import Control
from .._proposals.defensive import Shares
from .._proposals.model import Model
from .._proposals.network import ControlNetwork
from .._sde.chain import Chain
from .._sde.context import Table
from .._sde.grid import Grid, Steps, padded
from .._sde.modes import simulating
from .._sde.schemes import SCHEMES
from .._sde.start import Start
from .context import pack_context, unpack_context
from .folder import Part
from .migration import from_format_1, from_format_2
from .probes import probe, verify

Tensors = dict[str, Tensor]

_ON_CPU = "ts", "at", "breaks", "own_breaks", "interventions"
_TABLES = {  # Their keys, and the fields of `Tables` that they fill.
    "guide.offset": "offset",
    "guide.on_state": "on_state",
    "guide.carry": "carry",
    "guide.persists": "persistence",
    "guide.centre": "centre",
    "guide.reach": "reach",
    "guide.future": "future",
    "guide.present": "present",
    "guide.bias": "bias",
    "guide.rest": "rest",
    "guide.floor": "floor",
}
_NETWORK = (
    "t0",
    "t1",
    "steps",
    "state_shape",
    "noise_shape",
    "k",
    "extra",
    "width",
    "depth",
    "reshaping",
    "by_channel",
)


def write(model: Model, losses: list[float], target: str | None, is_batch: bool) -> Part:
    config, tensors = _pack(model)
    tensors |= probe(model) | {"losses": model.dynamics.ts.new_tensor(losses)}
    # These two may be parameters, which hold an estimate's values only for now.
    tensors |= {key: tensors[key].clone() for key in ("x0", "noise_std") if key in tensors}
    return {"_class_name": "Bridge", "format": 3, "target": target, "is_batch": is_batch, **config}, tensors


def read(
    config: dict[str, Any], tensors: Tensors, code: Mapping[str, Any], pinned: Table | None = None
) -> tuple[Model, list[float], str | None, bool]:
    if missing := [name for name in config["needs"] if code.get(name) is None]:
        raise ValueError(
            f"Code is never saved, so this model needs {' and '.join(f'{name}=' for name in missing)} again, "
            "as given when it was fitted."
        )
    optional = [*config["needs"], "toward"]  # Only the search reads that one.
    if extra := [name for name, value in code.items() if value is not None and name not in optional]:
        raise ValueError(
            f"This model does not take {' or '.join(f'{name}=' for name in extra)}; leave it out."
        )
    sde = code["sde"]
    owned = [*sde.parameters(), *sde.buffers()] if isinstance(sde, nn.Module) else []
    with torch.inference_mode(False):
        device = owned[0].device if owned else "cpu"
        tensors = {
            key: value.to("cpu" if key in _ON_CPU else device, copy=True) for key, value in tensors.items()
        }
        if config.get("format", 1) < 3:
            config, tensors = from_format_2(config, tensors)
        given = code.get("interventions")  # Their times were saved, so the function alone will do.
        acts = Interventions(*given) if isinstance(given, tuple | list) else Interventions(change=given)
        chain = _chain(config, tensors, code := {**code, "interventions": acts.change}, pinned)
        if acts.times is not None and chain.grid.interventions is not None:
            check_as_saved(acts, chain.grid.interventions, chain.context.by_event)
        if "format" not in config:
            config, tensors = from_format_1(config, tensors, chain)
        model = _unpack(config, tensors, code, chain)
    verify(model, tensors)
    return model, tensors["losses"].tolist(), config["target"], config["is_batch"]


def moved(model: Model, wanted: Tensor) -> Model:
    """On the device of `wanted`, and in its dtype. The user's modules move in place."""
    like = wanted.to(torch.promote_types(wanted.dtype, torch.float32))
    with model.chain.context.holding():
        (config, tensors), code = _pack(model), model.code()
    for name, tensor in tensors.items():
        if name.startswith(("x0", "network.", "scorer.", "per_event.")) and tensor.is_floating_point():
            tensors[name] = tensor.to(
                wanted if name.startswith(("network.layers.", "network.channels.", "network.own.")) else like
            )
        elif name not in _ON_CPU:
            tensors[name] = tensor.to(like.device)
    for part in code.values():
        if isinstance(part, nn.Module):
            part.to(like)
    code["x0"] = model.chain.start.x0  # It may be a parameter, and so may the noise.
    noise = getattr(model.evidence.observation, "noise_std", None)
    tensors |= {"noise_std": noise} if isinstance(noise, Tensor) and noise.requires_grad else {}
    with model.chain.context.holding():
        return _unpack(config, tensors, code, _chain(config, tensors, code, model.chain.context.pinned))


def scheduler_part(ts: Tensor) -> Part:
    """What the pipeline would save beside a bridge on this grid."""
    config = {"_class_name": "DegenerateBridgeScheduler", "t0": float(ts[0]), "t1": float(ts[-1])}
    return config | {"prediction_type": "control", "timestep_spacing": "uniform"}, {}


def _pack(model: Model) -> tuple[dict[str, Any], Tensors]:
    dynamics, evidence, control = model.dynamics, model.evidence, model.control
    config: dict[str, Any] = {
        "needs": [name for name, value in model.code().items() if value is not None and name != "toward"],
        "names": dynamics.names,
        "noise_size": dynamics.d,
        "is_series": evidence.is_series,
        "labels": list(model.labels),
        "is_smoothed": model.is_smoothed,
        "is_external": control.is_external,
        "projects": control.projects,
        "resamples": model.resamples,
        "free_share": model.shares.free,
        "amplified_share": model.shares.amplified,
        "kicked_share": model.shares.kicked,
        "leads": [[last, early.steps, early.floor.tolist()] for last, early in evidence.early_steps.items()],
    }
    grid = model.chain.grid
    scheme, longest, halvings, breaks, own_breaks = grid.steps
    config["steps"] = {
        "scheme": scheme.name,
        "longest": min(longest, sys.float_info.max),
        "halvings": halvings,
        "error": None if model.grid_error is None or not model.grid_error < math.inf else model.grid_error,
    }
    tensors = {"ts": grid.requested, "breaks": grid.ts.new_tensor(breaks), "x0": model.chain.start.present}
    tensors |= {name: one for name in ("at", "interventions") if (one := getattr(grid, name)) is not None}
    tensors |= {"own_breaks": padded(own_breaks, grid.ts)} if own_breaks else {}
    config["context"], tables = pack_context(model)
    tensors |= tables
    if model.y is not None:
        tensors["y"] = model.y
    if model.leaps is not None:
        tensors["leaps"] = model.leaps
    if (observation := evidence.observation) is not None:
        config["observation"] = {"tilt": observation.tilt, "usual": observation.pool.usual}
        noise = torch.as_tensor(observation.noise_std)
        tensors |= {"pool": observation.pool.states, "noise_std": noise.detach()}
    if isinstance(guide := control.guide, ForecastGuide):  # A smoother is fitted again from its data.
        config["guide"] = {"is_affine": guide.is_affine, "is_additive": guide.is_additive}
        tensors |= {key: getattr(guide.tables, field) for key, field in _TABLES.items()}
        tensors["guide.columns"] = guide.columns
    for name, network in (("network", control.network), ("scorer", model.scorer)):
        if isinstance(network, ControlNetwork):
            config[name] = {key: network.config[key] for key in _NETWORK}
        if isinstance(network, nn.Module):
            tensors |= {f"{name}.{key}": value for key, value in network.state_dict().items()}
    if model.refiner is not None:
        tensors |= {f"refiner.{key}": value for key, value in model.refiner.state_dict().items()}
    return config, tensors


def _chain(
    config: Mapping[str, Any], tensors: Tensors, code: Mapping[str, Any], pinned: Table | None = None
) -> Chain:
    context, x0 = unpack_context(config.get("context"), tensors, code)
    start = Start(x0, code["sde"], tensors["x0"], replace(context, pinned=pinned or Table()))
    scheme, longest, halvings = (config["steps"][key] for key in ("scheme", "longest", "halvings"))
    own = tuple(tuple(row[~row.isnan()].tolist()) for row in tensors.get("own_breaks", ()))
    steps = Steps(SCHEMES[scheme], longest, halvings, tuple(tensors["breaks"].tolist()), own)
    grid = Grid(tensors["ts"], tensors.get("at"), steps, tensors.get("interventions"))
    return Chain.on(
        grid, code["sde"], start, config["names"], config["noise_size"], code.get("interventions")
    )


def _unpack(config: Mapping[str, Any], tensors: Tensors, code: Mapping[str, Any], chain: Chain) -> Model:
    observed, guide = None, None
    with simulating(chain.dynamics, *code.values()):
        route = make_route(chain, code.get("reach"), code.get("stay"), code.get("toward"))
        if (settings := config.get("observation")) is not None:
            pool = Pool(tensors["pool"], settings["usual"])
            parts = code["observe"], tensors["noise_std"], code.get("likelihood"), settings["tilt"]
            observed = partial(Observation, chain.dynamics, pool, *parts, chain.context)
        evidence = Evidence.of(chain, observed, config["is_series"], route)
    observation = evidence.observation
    if observation is not None and (settings := config.get("guide")) is not None:
        tables = Tables(**{field: tensors[key] for key, field in _TABLES.items()})
        guide = ForecastGuide(
            chain,
            observation,
            tensors["guide.columns"],
            settings["is_affine"],
            settings["is_additive"],
            tables,
        )
    like = chain.dynamics.clock
    early_steps = {last: EarlySteps(steps, like.new_tensor(floor)) for last, steps, floor in config["leads"]}
    evidence = replace(evidence, early_steps=early_steps)
    network = _network(config, tensors, "network", code.get("network"))
    control = Control(chain, guide, network, config["is_external"], config["projects"])
    shares = Shares(config["free_share"], config["amplified_share"], config["kicked_share"])
    model = Model(
        evidence,
        control,
        tensors.get("y"),
        _network(config, tensors, "scorer", None),
        shares,
        config["resamples"],
        grid_error=config["steps"].get("error"),
    )
    model = replace(model, labels=tuple(config.get("labels", ())), leaps=tensors.get("leaps"))
    if not config["is_smoothed"] or evidence.is_series:
        return model
    with model.running():
        return model.aimed(model.data, _refiner(tensors, chain.dynamics.n))


def _refiner(tensors: Tensors, n: int) -> Refiner | None:
    if (channels := tensors.get("refiner.channels")) is None:
        return None
    return _network({}, tensors, "refiner", Refiner(n, channels.to("meta"))).requires_grad_(False)


def _network(config: Mapping[str, Any], tensors: Tensors, name: str, own: Any) -> Any:
    if name in config:
        with torch.device("meta"):
            own = ControlNetwork(**{key: config[name][key] for key in _NETWORK}, own=own).eval()
    if isinstance(own, nn.Module):
        weights = {
            key.removeprefix(f"{name}."): value
            for key, value in tensors.items()
            if key.startswith(f"{name}.")
        }
        own.load_state_dict(weights, assign=True)  # `assign` keeps the saved dtype.
    return own
