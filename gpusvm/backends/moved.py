"""TRANSITIONAL: old homes of names that have moved. Delete once nothing imports them from there."""

import importlib
from typing import Any

_HOMES = {
    "inputs.arrays": "to_numpy is_dask is_foreign fetched floating_dtype is_exotic widened",
    "inputs.checks": "check_real host_floats",
    "inputs.sparse": "canonical_rows",
    "backends.dispatch": "times",
    "backends.cpu.products": "SMALL_PRODUCT",
}
_WRAPPERS: dict[str, Any] = {
    "using": lambda backend: backend.activated(),
    "finish_work": lambda backend: backend.synchronize(),
    "moments": lambda values, backend: backend.moments(values),
    "check_finite": lambda values, xp, name: importlib.import_module(
        "gpusvm.inputs.checks"
    ).check_finite(values, name),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names.split():
            return getattr(importlib.import_module(f"gpusvm.{home}"), name)
    if name in _WRAPPERS:
        return _WRAPPERS[name]
    raise AttributeError(name)
