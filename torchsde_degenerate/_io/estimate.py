"""An estimate as JSON and tensors. Keys are spelt out here, so that renaming code breaks no saved one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._base.naming import named_tensors, plain_name
from .._conditions.study import code_owners
from .._sde.context import Table
from .folder import Part

# Their keys, and the fields of `Estimate` that they fill.
_SETTINGS = {"converged": "converged", "notes": "notes", "num_data": "num_data"}
_SETTINGS |= {"num_free": "_num_free", "is_batch": "_is_batch"}
_TENSORS = {"cov": "cov", "bounds": "_bounds", "y": "_y"}
# As tensors, since JSON has no NaN.
_NUMBERS = "log_likelihood", "log_likelihood_se", "grid_error", "log_evidence", "ess"
_BY_NAME = "values", "std_errors", "draws", "effects"


def write(fields: Mapping[str, Any]) -> Part:
    config = {"_class_name": "Estimate", "format": 1} | {
        key: fields[field] for key, field in _SETTINGS.items()
    }
    tensors = {key: fields[field] for key, field in _TENSORS.items()}
    for key in (key for key in _NUMBERS if fields[key] is not None):
        tensors[key] = torch.tensor(fields[key], dtype=torch.float64, device="cpu")
    for key, tables in ({key: fields[key] for key in _BY_NAME} | {"profiles": fields["_profiles"]}).items():
        config[key] = None if tables is None else list(tables)
        tensors |= {f"{key}.{j}": table for j, table in enumerate((tables or {}).values())}
    return config, tensors


def read(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    def by_name(key: str) -> dict[Any, Tensor] | None:
        return (
            None
            if config[key] is None
            else {name: tensors[f"{key}.{j}"] for j, name in enumerate(config[key])}
        )

    fields = {field: config[key] for key, field in _SETTINGS.items()}
    fields |= {field: tensors[key] for key, field in _TENSORS.items()}
    fields |= {key: float(tensors[key]) for key in _NUMBERS if key in tensors}
    return fields | {key: by_name(key) for key in _BY_NAME} | {"_profiles": by_name("profiles")}


def pinned(values: Mapping[str, Tensor], code: Mapping[str, Any]) -> Table:
    """The tensors of `code` that `values` are for. A bridge holds the others, such as the noise, by value."""
    values = {plain_name(name): one for name, one in values.items()}
    change = (
        code["interventions"][1] if isinstance(code["interventions"], tuple | list) else code["interventions"]
    )
    found: dict[str, Tensor] = {}
    for name, tensor in named_tensors(
        code_owners(code["sde"], code["observe"], code["likelihood"], None, code["x0"], change)
    ):
        while name in found and found[name] is not tensor:  # As `estimate` tells namesakes apart.
            name += "_"
        if name in values and tensor.shape == values[name].shape:
            found[name] = tensor
    return Table(list(found.values()), [values[name].to(one) for name, one in found.items()])
