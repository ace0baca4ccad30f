"""Passes over a stored matrix that memory bounds, on our own threads and without SciPy."""

from __future__ import annotations

import numpy as np

from ..protocol import Matrix
from .linear import native_view
from .native import load


def parts_for(entries: int) -> int:
    return min(16, 1 + entries // (1 << 17))


def is_thin(matrix: np.ndarray, vectors: int) -> bool:
    """Whether `thin_product` beats BLAS."""
    return vectors <= (32 if matrix.shape[1] >= 128 else 2)


def thin_product(matrix: np.ndarray, transposed: bool, B: np.ndarray) -> np.ndarray:
    """``matrix @ B`` or ``matrix.T @ B``, in one dtype, for a matrix whose rows are contiguous."""
    height, width = matrix.shape
    # The longer side is shared out. Only if that is summed over does each part need its own sums.
    parts, summed = parts_for(matrix.size), (height >= width) == transposed
    sums = np.zeros((parts if summed else 1, B.shape[1], width if transposed else height), B.dtype)
    load("matvec").product(matrix, transposed, parts, np.ascontiguousarray(B.T), sums)
    return (sums.sum(axis=0) if summed else sums[0]).T


def times(A: Matrix, B: np.ndarray) -> np.ndarray:
    """``A @ B``, where A is dense, CSR or CSC."""
    if isinstance(A, np.ndarray):
        stored = A if A.flags.c_contiguous else A.T
        plain = stored.flags.c_contiguous and A.dtype == B.dtype
        if plain and B.shape[1] <= 8 and is_thin(stored, B.shape[1]) and stored.shape[1] >= 16:
            return np.ascontiguousarray(thin_product(stored, stored is not A, B))
        return A @ B
    if A.nnz < A.shape[1] or A.format not in ("csr", "csc"):  # B would outweigh the entries
        return A @ B
    transposed, out = A.format == "csc", np.empty((A.shape[0], B.shape[1]))
    view, _kept = native_view(A.data, A.indices, A.indptr, A.shape[:: -1 if transposed else 1], 0.0)
    load("linear").sparse_times(view, transposed, np.ascontiguousarray(B, np.float64), out)
    return out.astype(np.result_type(A.dtype, B.dtype), copy=False)


def all_finite(values: np.ndarray) -> bool:
    """For a contiguous array."""
    return bool(load("matvec").all_finite(values.reshape(-1)))


def is_canonical(indices: np.ndarray, indptr: np.ndarray, n_columns: int) -> bool:
    """Whether int32 indices are in range and rise along each row of a sound `indptr`."""
    fits = indices.dtype == indptr.dtype == np.int32
    return fits and bool(load("matvec").is_canonical(indices, indptr, n_columns))
