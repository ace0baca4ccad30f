"""Questions about the backends' arrays, answered without importing SciPy or CuPy."""

from __future__ import annotations

import sys
from typing import Any

import array_api_compat as compat
import numpy as np

from .protocol import Array

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
_STANDARD_DTYPES = (
    *("float32", "float64", "bool"),
    *(f"{sign}int{bits}" for bits in (64, 32, 16, 8) for sign in ("", "u")),
    *("complex64", "complex128"),
)


def _is_sparse_in(module: str, values: Any) -> bool:
    sparse = sys.modules.get(module)
    return sparse is not None and sparse.issparse(values)


def is_scipy_sparse(values: Any) -> bool:
    return _is_sparse_in("scipy.sparse", values)


def is_cupy_sparse(values: Any) -> bool:
    return _is_sparse_in("cupyx.scipy.sparse", values)


def is_sparse(values: Any) -> bool:
    """Whether `values` is a SciPy or CuPy sparse matrix."""
    return type(values) is not np.ndarray and (is_scipy_sparse(values) or is_cupy_sparse(values))


def numpy_dtype(values: Array) -> np.dtype:
    """The NumPy dtype that matches an array's own; float32 for a narrow float that NumPy lacks."""
    if isinstance(values.dtype, np.dtype):
        return values.dtype
    xp = compat.array_namespace(values)
    names = (name for name in _STANDARD_DTYPES if values.dtype == getattr(xp, name, None))
    return np.dtype(next(names, "float32"))
