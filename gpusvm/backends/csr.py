"""Array code for the CSR matrices of SciPy and CuPy alike."""

from __future__ import annotations

import sys
from types import ModuleType

import numpy as np

from .arrays import is_cupy_sparse, is_scipy_sparse
from .diagnostics import require_cupy_version
from .protocol import Array, Matrix

INT32_MAX = 2**31 - 1
_FEW_COLUMNS = 1 << 16


def array_module(matrix: Matrix) -> ModuleType:
    return np if is_scipy_sparse(matrix) else sys.modules["cupy"]


def require_cupy_indices(shape: tuple[int, int], n_entries: int) -> None:
    """Refuse a matrix whose indices CuPy would cut to 32 bits, as it silently does before 14.2."""
    if max(*shape, n_entries) > INT32_MAX:
        what = f"A sparse matrix of shape {shape} with {n_entries:,} entries on a GPU"
        require_cupy_version((14, 2), what)


def is_canonical(indices: Array, indptr: Array, n_columns: int, xp: ModuleType) -> bool:
    """`Backend.is_canonical`. CuPy's `min` comes compiled, where `all` compiles for seconds."""
    if indices.dtype.kind not in "iu" or not indices.size:
        return indices.dtype.kind in "iu"
    rising = xp.ones(indices.size + 1, dtype=bool)
    xp.greater(indices[1:], indices[:-1], out=rising[1:-1])
    rising[indptr] = True
    return (
        bool(rising.view("u1").min()) and int(indices.min()) >= 0 and int(indices.max()) < n_columns
    )


def transposed(X: Matrix) -> Matrix:
    """``X.T``, in the form that is quickest for repeated calls of `times`."""
    return X.T.tocsr() if is_cupy_sparse(X) else X.T


def is_mostly_empty(X: Matrix) -> bool:
    """Whether X is sparse, and a value for each column would outweigh its entries."""
    return hasattr(X, "indptr") and X.shape[1] > max(X.nnz, _FEW_COLUMNS)


def without_empty_columns(X: Matrix, spare: int = 0) -> tuple[Matrix, Array]:
    """A CSR matrix of X's columns in use and `spare` empty ones, and which columns those are."""
    xp = array_module(X)
    used, indices = xp.unique(X.indices, return_inverse=True)
    shape = X.shape[0], max(used.size + spare, 1)
    return type(X)((X.data, indices.astype(X.indptr.dtype), X.indptr), shape=shape), used


def with_empty_columns(A: Array, used: Array, like: Matrix) -> Matrix:
    """A CSR matrix as wide as `like`, whose `used` columns are those of the dense A."""
    xp, n_rows = array_module(like), A.shape[0]
    if is_cupy_sparse(like):
        require_cupy_indices((n_rows, like.shape[1]), n_rows * used.size)
    starts = xp.arange(n_rows + 1) * used.size
    parts = A[:, : used.size].ravel(), xp.tile(used, n_rows), starts
    return type(like)(parts, shape=(n_rows, like.shape[1]))
