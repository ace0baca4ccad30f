"""Turns a SciPy or CuPy sparse matrix of any format into canonical CSR, without changing it.

Both libraries trust a matrix's index arrays and its cached flags. Neither is trusted here: the
arrays are checked before any compiled code follows them.
"""

from __future__ import annotations

import sys
from typing import Any, NoReturn

import numpy as np

from .arrays import is_cupy_sparse, is_scipy_sparse
from .dispatch import backend_of
from .protocol import Array, Matrix

_INT32_MAX = 2**31 - 1
_FEW_COLUMNS = 1 << 16
# Below this many multiplications a product runs on one thread, and NumPy is cheaper to call.
SMALL_PRODUCT = 1 << 16


def _array_module(matrix: Matrix) -> Any:
    return np if is_scipy_sparse(matrix) else sys.modules["cupy"]


def _corrupt(name: str, fault: str) -> NoReturn:
    raise ValueError(
        f"The sparse matrix {name} is corrupt: {fault}. Build it again from its source."
    )


def _check_indices(indices: Array, limit: int, name: str) -> None:
    if indices.dtype.kind not in "iu":
        _corrupt(name, f"its indices have dtype {indices.dtype}")
    if indices.size and bool((indices.min() < 0) | (indices.max() >= limit)):
        _corrupt(name, f"it has indices outside the range from 0 to {limit - 1}")


def _check_offsets(matrix: Matrix, n_major: int, name: str) -> int:
    """Check `indptr`, and return the number of entries that it spans."""
    indptr, indices, data = matrix.indptr, matrix.indices, matrix.data
    if indptr.shape != (n_major + 1,) or indptr.dtype.kind not in "iu":
        _corrupt(name, f"indptr should hold {n_major + 1} integers")
    if indices.shape != data.shape[:1] or data.ndim != (3 if matrix.format == "bsr" else 1):
        _corrupt(name, f"it has {indices.size} indices for values of shape {data.shape}")
    if bool((indptr[0] != 0) | (indptr[1:] < indptr[:-1]).any() | (indptr[-1] > indices.size)):
        _corrupt(name, f"indptr should rise from 0 to at most {indices.size}")
    return int(indptr[-1])


def as_csr(matrix: Matrix, name: str) -> Matrix:
    """CSR with a sound `indptr`. Its column indices are left for `canonical_rows` to check."""
    n_rows, n_columns = matrix.shape
    if matrix.format == "csc":
        _check_indices(matrix.indices[: _check_offsets(matrix, n_columns, name)], n_rows, name)
    elif matrix.format == "bsr":
        height, width = matrix.blocksize
        count = _check_offsets(matrix, n_rows // height, name)
        _check_indices(matrix.indices[:count], n_columns // width, name)
    elif matrix.format == "coo":
        if not matrix.row.shape == matrix.col.shape == matrix.data.shape:
            _corrupt(name, "its rows, columns and values differ in length")
        _check_indices(matrix.row, n_rows, name)
        _check_indices(matrix.col, n_columns, name)
    elif matrix.format == "lil":
        if len(matrix.rows) != n_rows or [*map(len, matrix.rows)] != [*map(len, matrix.data)]:
            _corrupt(name, "its lists of columns and of values differ in length")
    elif matrix.format == "dia" and matrix.offsets.shape != matrix.data.shape[:1]:
        _corrupt(name, "its offsets and diagonals differ in number")
    matrix = matrix if matrix.format == "csr" else matrix.tocsr()
    _check_offsets(matrix, n_rows, name)
    return matrix


def _assemble(like: Matrix, data: Array, indices: Array, indptr: Array) -> Matrix:
    shape = indptr.size - 1, like.shape[1]
    # The constructors pick an index dtype by rules of their own, and SciPy's copies small views.
    matrix = type(like)(shape if is_scipy_sparse(like) else (data, indices, indptr), shape=shape)
    matrix.data, matrix.indices, matrix.indptr = data, indices, indptr
    return matrix


def _strictly_rising(xp: Any, indices: Array, indptr: Array) -> bool:
    rising = xp.ones(indices.size + 1, dtype=bool)
    xp.greater(indices[1:], indices[:-1], out=rising[1:-1])
    rising[indptr] = True
    return bool(rising.all())


def canonical_rows(matrix: Matrix, start: int, stop: int, dtype: np.dtype, name: str) -> Matrix:
    """Rows of a result of `as_csr`: sorted, without duplicates, with int32 indices if they fit."""
    xp = _array_module(matrix)
    first, last = int(matrix.indptr[start]) if start else 0, int(matrix.indptr[stop])
    whole = stop - start == matrix.shape[0] and last == matrix.indices.size
    data, indices, indptr = matrix.data, matrix.indices, matrix.indptr
    if not whole:
        data, indices = data[first:last], indices[first:last]
        indptr = indptr[start : stop + 1] - first
    checked = False
    if xp is np and indices.size > 4096:
        from .cpu.products import is_canonical

        checked = is_canonical(indices, indptr, matrix.shape[1])
    if not checked:
        _check_indices(indices, matrix.shape[1], name)
    index = np.int32 if max(last - first, stop - start, matrix.shape[1]) <= _INT32_MAX else np.int64
    indices, indptr = xp.ascontiguousarray(indices, index), xp.ascontiguousarray(indptr, index)
    if not (checked or _strictly_rising(xp, indices, indptr)):
        merged = _assemble(matrix, data.copy(), indices.copy(), indptr.copy())
        merged.sum_duplicates()
        data = merged.data
        indices, indptr = (
            part.astype(index, copy=False) for part in (merged.indices, merged.indptr)
        )
    data = xp.ascontiguousarray(data, dtype)
    if data is matrix.data and indices is matrix.indices and indptr is matrix.indptr:
        return matrix
    return _assemble(matrix, data, indices, indptr)


def times(A: Matrix, B: Array) -> Array:
    """``A @ B`` for a dense B. A may be CSR or its transpose, and equal input gives equal bits.

    cuSPARSE does not promise that.
    """
    if type(A) is np.ndarray or not is_cupy_sparse(A):
        if type(B) is not np.ndarray or A.size * B.shape[1] < SMALL_PRODUCT:
            return A @ B
        from .cpu import products

        return products.times(A, B)
    dtype = np.result_type(A.dtype, B.dtype)
    if 0 in A.shape:
        return sys.modules["cupy"].zeros((A.shape[0], B.shape[1]), dtype)
    return backend_of(B).linear(A.tocsr(), 0.0).forward(B.T).T.astype(dtype, order="C", copy=False)


def transposed(X: Matrix) -> Matrix:
    """``X.T``, in the form that is quickest for repeated calls of `times`."""
    return X.T.tocsr() if is_cupy_sparse(X) else X.T


def is_mostly_empty(X: Matrix) -> bool:
    """Whether X is sparse, and a value for each column would outweigh its entries."""
    return hasattr(X, "indptr") and X.shape[1] > max(X.nnz, _FEW_COLUMNS)


def without_empty_columns(X: Matrix, spare: int = 0) -> tuple[Matrix, Array]:
    """A CSR matrix of X's columns in use and `spare` empty ones, and which columns those are."""
    xp = _array_module(X)
    used, indices = xp.unique(X.indices, return_inverse=True)
    shape = X.shape[0], max(used.size + spare, 1)
    return type(X)((X.data, indices.astype(X.indptr.dtype), X.indptr), shape=shape), used


def with_empty_columns(A: Array, used: Array, like: Matrix) -> Matrix:
    """A CSR matrix as wide as `like`, whose `used` columns are those of the dense A."""
    xp, n_rows = _array_module(like), A.shape[0]
    starts = xp.arange(n_rows + 1) * used.size
    parts = A[:, : used.size].ravel(), xp.tile(used, n_rows), starts
    return type(like)(parts, shape=(n_rows, like.shape[1]))
