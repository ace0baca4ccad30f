"""Questions about a user's array, answered without importing the library that it belongs to."""

from __future__ import annotations

import sys
from typing import Any

import array_api_compat as compat
import numpy as np

from ..backends import backend_of
from ..backends.arrays import FLOAT32, FLOAT64, is_cupy_sparse, is_scipy_sparse
from ..backends.protocol import Array

_ADDED_DTYPE = 2  # `dtype.isbuiltin` for those that ml_dtypes adds to NumPy


def is_dask(values: Any) -> bool:
    """Whether `values` is a Dask array, or another of Dask's lazy collections."""
    return hasattr(type(values), "__dask_graph__")


def is_foreign(values: Any) -> bool:
    """Whether `values` belongs to an array library other than NumPy and SciPy."""
    if isinstance(values, np.ndarray | np.generic | list | tuple | type):
        return False
    if compat.is_dask_array(values) or compat.is_pydata_sparse_array(values):
        return False
    return compat.is_array_api_obj(values) or is_cupy_sparse(values)


def floating_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype in which numbers of `dtype` are computed: float32 for narrow floats."""
    narrow = (dtype.kind == "f" and dtype.itemsize <= 4) or dtype.isbuiltin == _ADDED_DTYPE
    return FLOAT32 if narrow else FLOAT64


def detached(values: Array) -> Array:
    """A PyTorch or JAX array as plain values on one device, with no gradient to follow."""
    if compat.is_torch_array(values):
        import torch

        if values.layout != torch.strided:
            raise TypeError(
                f"A PyTorch tensor with layout {values.layout} cannot be read. "
                "Pass a SciPy or CuPy sparse matrix, or call to_dense()."
            )
        return values.detach().resolve_neg().resolve_conj()
    if compat.is_jax_array(values):
        import jax

        if isinstance(values, jax.core.Tracer):
            raise TypeError(
                "A traced JAX array has no values to read. Call gpusvm outside jit, grad and vmap, "
                "or through jax.pure_callback."
            )
        if len(values.devices()) > 1:
            values = jax.device_put(values, min(values.devices(), key=lambda device: device.id))
    return values


def is_exotic(values: Array) -> bool:
    """Whether a PyTorch or JAX array has a dtype that NumPy lacks, such as bfloat16."""
    if compat.is_torch_array(values):
        narrow = values.is_floating_point() and values.itemsize < 4
        return narrow and values.dtype != sys.modules["torch"].float16
    return compat.is_jax_array(values) and values.dtype.isbuiltin == _ADDED_DTYPE


def widened(values: Array) -> Array:
    """`values` in float32 if its dtype is exotic."""
    if not is_exotic(values):
        return values
    return values.float() if compat.is_torch_array(values) else values.astype("float32")


def to_numpy(values: Any) -> Any:
    """A NumPy array or SciPy sparse matrix, which may share memory with `values`."""
    if type(values) is np.ndarray or is_scipy_sparse(values):
        return values
    if not is_foreign(values):
        return to_numpy(values.compute()) if is_dask(values) else np.asarray(values)
    values = widened(detached(values))
    if compat.is_torch_array(values):
        return values.cpu().numpy()
    return np.asarray(values) if compat.is_jax_array(values) else backend_of(values).to_host(values)


def fetched(value: Any) -> Any:
    """Another library's array as NumPy's; anything else, such as a list or None, as it is."""
    return to_numpy(value) if is_foreign(value) or is_dask(value) else value
