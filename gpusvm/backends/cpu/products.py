"""Matrix products whose speed is limited by memory, on our own threads and without SciPy."""

from __future__ import annotations

import numpy as np

from ..csr import INT32_MAX
from ..native import load
from ..protocol import Matrix
from .expansion import native_matrix
from .linear import native_view

# Below this many multiplications a product runs on one thread, and NumPy is cheaper to call.
SMALL_PRODUCT = 1 << 16
_CACHED_ENTRIES = 1 << 16
# With fewer outputs `thin_product` is faster, and with more BLAS.
_AFFINE_OUTPUTS = range(5, 129)


def parts_for(entries: int) -> int:
    return min(16, 1 + entries // (1 << 17))


def is_thin(matrix: np.ndarray, vectors: int) -> bool:
    """Whether `thin_product` beats BLAS."""
    return vectors <= (32 if matrix.shape[1] >= 128 else 2)


def thin_product(matrix: np.ndarray, transposed: bool, B: np.ndarray) -> np.ndarray:
    """``matrix @ B`` or ``matrix.T @ B``, in B's dtype, for a matrix whose rows are contiguous."""
    height, width = matrix.shape
    # The longer side is shared out. Only if that is summed over does each part need its own sums.
    parts, summed = parts_for(matrix.size), (height >= width) == transposed
    sums = np.zeros((parts if summed else 1, B.shape[1], width if transposed else height), B.dtype)
    load("matvec").product(matrix, transposed, parts, np.ascontiguousarray(B.T), sums)
    return (sums.sum(axis=0) if summed else sums[0]).T


def _widened_product(A: np.ndarray, B: np.ndarray) -> np.ndarray:
    """``A @ B`` in B's dtype, to which A is converted a cached block at a time."""
    out, step = np.empty((len(A), B.shape[1]), B.dtype), max(_CACHED_ENTRIES // A.shape[1], 1)
    for start in range(0, len(A), step):
        np.matmul(A[start : start + step].astype(B.dtype), B, out=out[start : start + step])
    return out


def times(A: Matrix, B: np.ndarray) -> np.ndarray:
    """``A @ B``, where A is dense, CSR or CSC."""
    if A.size * B.shape[1] < SMALL_PRODUCT:
        return A @ B
    if isinstance(A, np.ndarray):
        stored = A if A.flags.c_contiguous else A.T
        plain = stored.flags.c_contiguous and A.itemsize <= B.itemsize
        # BLAS would need a widened copy, so mixed dtypes gain over more shapes.
        vectors, width = (16, 8) if A.itemsize < B.itemsize else (8, 16)
        gains = B.shape[1] <= vectors and stored.shape[1] >= width
        if plain and gains and is_thin(stored, B.shape[1]):
            return np.ascontiguousarray(thin_product(stored, stored is not A, B))
        return _widened_product(A, B) if A.itemsize < B.itemsize else A @ B
    fits = A.format in ("csr", "csc") and max(A.shape) <= INT32_MAX
    if not fits or A.nnz < A.shape[1]:  # B would outweigh the entries
        return A @ B
    transposed, out = A.format == "csc", np.empty((A.shape[0], B.shape[1]))
    view, _kept = native_view(A.data, A.indices, A.indptr, A.shape[:: -1 if transposed else 1], 0.0)
    load("linear").sparse_times(view, transposed, np.ascontiguousarray(B, np.float64), out)
    return out.astype(np.result_type(A.dtype, B.dtype), copy=False)


def affine(X: Matrix, weights: np.ndarray, intercept: np.ndarray) -> np.ndarray:
    fits = type(X) is np.ndarray and X.flags.c_contiguous and X.itemsize <= weights.itemsize
    # Under some dozens of rows, laying the weights out costs more than it saves.
    if not (fits and len(intercept) in _AFFINE_OUTPUTS and len(X) >= 64):
        values = times(X, weights)
        values += intercept
        return values
    out = np.empty((len(X), len(intercept)), weights.dtype)
    arrays = map(np.ascontiguousarray, (weights, intercept))
    load("affine").affine(native_matrix(X), *arrays, out)
    return out
