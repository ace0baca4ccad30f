"""Questions about a user's array, answered without importing the library that it belongs to."""

from __future__ import annotations

import sys
from typing import Any

import array_api_compat as compat
import numpy as np

from ..backends import backend_of
from ..backends.arrays import FLOAT32, FLOAT64, is_cupy_sparse, is_scipy_sparse
from ..backends.diagnostics import require_cuda
from ..backends.protocol import Array

_ADDED_DTYPE = 2  # `dtype.isbuiltin` for those that ml_dtypes adds to NumPy


def is_dask(values: Any) -> bool:
    """Whether `values` is a Dask array, or another of Dask's lazy collections."""
    return hasattr(type(values), "__dask_graph__")


def is_dask_frame(values: Any) -> bool:
    return is_dask(values) and hasattr(type(values), "columns") and values.ndim == 2


def is_frame(X: Any, library: str) -> bool:
    return library in sys.modules and isinstance(X, sys.modules[library].DataFrame)


def is_cudf(values: Any) -> bool:
    """Whether `values` is a cuDF frame or series."""
    cudf = sys.modules.get("cudf")
    return cudf is not None and isinstance(values, cudf.DataFrame | cudf.Series)


def is_foreign(values: Any) -> bool:
    """Whether `values` belongs to an array library other than NumPy and SciPy."""
    if isinstance(values, np.ndarray | np.generic | list | tuple | type):
        return False
    if compat.is_dask_array(values) or compat.is_pydata_sparse_array(values):
        return False
    if compat.is_array_api_obj(values) or is_cupy_sparse(values):
        return True
    return is_cudf(values) or hasattr(values, "__cuda_array_interface__")


def from_cuda_interface(values: Any) -> Any:
    """A CuPy view of an array that only ``__cuda_array_interface__`` describes, such as Numba's.

    Anything else is left as it is. CuPy waits for the stream that the interface names.
    """
    if compat.is_array_api_obj(values) or is_cudf(values):
        return values
    return require_cuda().asarray(values) if hasattr(values, "__cuda_array_interface__") else values


def with_readable_names(X: Any) -> Any:
    """X, or a stand-in whose width and feature names every release of scikit-learn can read."""
    is_other = is_frame(X, "cudf") or is_frame(X, "polars") or is_dask_frame(X)
    if is_other and "pandas" in sys.modules:
        return sys.modules["pandas"].DataFrame(columns=X.columns)
    return from_cuda_interface(X)


def _cudf_columns(values: Any) -> dict[Any, Any]:
    """The columns by name, none of which may have nulls."""
    columns = dict(values.items()) if values.ndim == 2 else {values.name: values}
    if missing := [name for name, column in columns.items() if column.has_nulls]:
        raise ValueError(
            f"The cuDF columns {missing} contain nulls. Impute or drop the rows concerned."
        )
    return columns


def _from_cudf(values: Any) -> Array:
    dtypes = {name: column.dtype for name, column in _cudf_columns(values).items()}
    if others := {name: str(dtype) for name, dtype in dtypes.items() if dtype.kind not in "biuf"}:
        raise TypeError(f"The cuDF columns {others} hold no plain numbers. Encode or cast them.")
    require_cuda().cuda.Stream.null.synchronize()  # cuDF's stream, which CuPy's need not wait for
    return values.to_cupy(np.result_type(bool, *{dtype.type for dtype in dtypes.values()}))


def floating_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype in which numbers of `dtype` are computed: float32 for narrow floats."""
    narrow = (dtype.kind == "f" and dtype.itemsize <= 4) or dtype.isbuiltin == _ADDED_DTYPE
    return FLOAT32 if narrow else FLOAT64


def carries_gradient(values: Any) -> bool:
    """Whether `values` is a tensor that PyTorch differentiates, in reverse or in forward mode.

    Within `torch.func`, any tensor may be, and only a node of the graph can read its values.
    """
    if not compat.is_torch_array(values):
        return False
    torch = sys.modules["torch"]
    if values.requires_grad or torch._C._are_functorch_transforms_active():
        return True
    return torch.autograd.forward_ad.unpack_dual(values).tangent is not None


def detached(values: Array) -> Array:
    """Another library's array as plain values on one device, with no gradient or labels."""
    if is_cudf(values):
        return _from_cudf(values)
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
                "or through jax.pure_callback. Gradients flow only through PyTorch tensors."
            )
        if len(values.devices()) > 1:
            values = jax.device_put(values, min(values.devices(), key=lambda device: device.id))
    return from_cuda_interface(values)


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
    if is_cudf(values):  # labels may be strings or categories, which CuPy cannot hold
        _cudf_columns(values)
        return np.asarray(values.to_pandas())
    values = widened(detached(values))
    if compat.is_torch_array(values):
        return values.cpu().numpy()
    return np.asarray(values) if compat.is_jax_array(values) else backend_of(values).to_host(values)


def fetched(value: Any) -> Any:
    """Another library's array as NumPy's; anything else, such as a list or None, as it is."""
    return to_numpy(value) if is_foreign(value) or is_dask(value) else value
