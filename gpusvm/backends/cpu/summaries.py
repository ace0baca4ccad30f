"""Single passes that sum up a host array."""

from __future__ import annotations

import math

import numpy as np

from .. import csr
from ..native import load

# BLAS starts threads for longer vectors, which would then spin against ours.
_SHORT = 8192
# From these sizes, a compiled pass repays waking our threads.
_MANY_VALUES, _MANY_INDICES = 1 << 18, 1 << 12


def all_finite(values: np.ndarray) -> bool:
    # If the sum of squares is finite, so is every term. If not, it may only have overflowed.
    if values.size <= _SHORT and math.isfinite(np.vdot(values, values)):
        return True
    if values.size <= _MANY_VALUES:
        return bool(np.isfinite(values).all())
    return bool(load("matvec").all_finite(values.reshape(-1)))


def is_canonical(indices: np.ndarray, indptr: np.ndarray, n_columns: int) -> bool:
    if indices.size > _MANY_INDICES and indices.dtype == indptr.dtype == np.int32:
        return bool(load("matvec").is_canonical(indices, indptr, n_columns))
    return csr.is_canonical(indices, indptr, n_columns, np)
