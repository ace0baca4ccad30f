"""Turns a SciPy or CuPy sparse matrix of any format into canonical CSR, without changing it.

Both libraries trust a matrix's index arrays and its cached flags. Neither is trusted here: the
arrays are checked before any compiled code follows them.
"""

from __future__ import annotations

from typing import NoReturn

import numpy as np

from ..backends import backend_of
from ..backends.arrays import is_cupy_sparse, is_scipy_sparse
from ..backends.csr import INT32_MAX, array_module, require_cupy_indices
from ..backends.protocol import Array, Matrix


def _corrupt(name: str, fault: str) -> NoReturn:
    raise ValueError(
        f"The sparse matrix {name} is corrupt: {fault}. Build it again from its source."
    )


def _check_indices(indices: Array, limit: int, name: str) -> None:
    if indices.dtype.kind not in "iu":
        _corrupt(name, f"its indices have dtype {indices.dtype}")
    if indices.size and (int(indices.min()) < 0 or int(indices.max()) >= limit):
        _corrupt(name, f"it has indices outside the range from 0 to {limit - 1}")


def _check_offsets(matrix: Matrix, n_major: int, name: str) -> int:
    """Check `indptr`, and return the number of entries that it spans."""
    indptr, indices, data = matrix.indptr, matrix.indices, matrix.data
    if indptr.shape != (n_major + 1,) or indptr.dtype.kind not in "iu":
        _corrupt(name, f"indptr should hold {n_major + 1} integers")
    if indices.shape != data.shape[:1] or data.ndim != (3 if matrix.format == "bsr" else 1):
        _corrupt(name, f"it has {indices.size} indices for values of shape {data.shape}")
    falls, count = (indptr[1:] < indptr[:-1]).view("u1"), int(indptr[-1])
    # CuPy's `max` comes compiled, where `any` compiles for seconds.
    if int(indptr[0]) or count > indices.size or (falls.size and falls.max()):
        _corrupt(name, f"indptr should rise from 0 to at most {indices.size}")
    return count


def as_csr(matrix: Matrix, name: str) -> Matrix:
    """CSR with a sound `indptr`. Its column indices are left for `canonical_rows` to check."""
    n_rows, n_columns = matrix.shape
    if is_cupy_sparse(matrix):
        require_cupy_indices(matrix.shape, matrix.data.size)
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


def canonical_rows(matrix: Matrix, start: int, stop: int, dtype: np.dtype, name: str) -> Matrix:
    """Rows of a result of `as_csr`: sorted, without duplicates, with int32 indices if they fit."""
    xp = array_module(matrix)
    first, last = int(matrix.indptr[start]) if start else 0, int(matrix.indptr[stop])
    whole = stop - start == matrix.shape[0] and last == matrix.indices.size
    data, indices, indptr = matrix.data, matrix.indices, matrix.indptr
    if not whole:
        data, indices = data[first:last], indices[first:last]
        indptr = indptr[start : stop + 1] - first
    canonical = backend_of(indices).is_canonical(indices, indptr, matrix.shape[1])
    if not canonical:
        _check_indices(indices, matrix.shape[1], name)
    index = np.int32 if max(last - first, stop - start, matrix.shape[1]) <= INT32_MAX else np.int64
    indices, indptr = xp.ascontiguousarray(indices, index), xp.ascontiguousarray(indptr, index)
    if not canonical:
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
