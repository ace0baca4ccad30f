"""BLAS on strided views, in place and without the GIL. kernels/cpu/core/blas.cpp says how."""

from __future__ import annotations

import ctypes
import os
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import numpy as np
import scipy.linalg
import threadpoolctl
from scipy.linalg import cython_blas

from .. import native
from ..linalg import DenseCosts, Linalg
from .products import SMALL_PRODUCT, is_thin, parts_for, thin_product

# Up to this many vectors, reading a symmetric matrix only once makes its product faster.
_FEW_VECTORS = 8
# Up to this size an eigendecomposition takes a fraction of a second. Larger ones keep
# BLAS's threads.
_BRIEF_EIGH = 1200


def _hold_openblas() -> Any:
    """A context in which the loaded copies of OpenBLAS use one thread.

    A BLAS that runs on OpenMP or on the system's threads is left to share its work out itself.
    """
    context = native.load("blas").OneBlasThread()
    libraries = threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers
    if all(
        each.internal_api == "openblas" and each.threading_layer != "openmp" for each in libraries
    ):
        for library in libraries:
            name = next(name for name in library.check_symbols if hasattr(library.dynlib, name))
            functions = (library.dynlib[each] for each in (name, name.replace("_get_", "_set_")))
            context.add_library(*(ctypes.cast(each, ctypes.c_void_p).value for each in functions))
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=context.reset)
    return context


_ONE_THREAD = _hold_openblas()


def _row_stride(A: np.ndarray) -> int:
    """Entries from one row to the next, or 0 unless rows are contiguous and in order."""
    (rows, columns), (down, across) = A.shape, A.strides
    if columns > 1 and across != A.itemsize:
        return 0
    if rows == 1:
        return columns
    return down // A.itemsize if down >= columns * A.itemsize and down % A.itemsize == 0 else 0


def _operand(A: np.ndarray) -> tuple[np.ndarray, bool, int]:
    """An array with contiguous rows, whether A is its transpose, and its `_row_stride`."""
    if stride := _row_stride(A):
        return A, False, stride
    if stride := _row_stride(A.T):
        return A.T, True, stride
    return np.ascontiguousarray(A), False, A.shape[1]


def _product(out: np.ndarray, A: np.ndarray, B: np.ndarray, scale: float) -> None:
    """``out += scale * A @ B``."""
    (rows, columns), depth, stride = out.shape, A.shape[1], _row_stride(out)
    if not (stride and A.shape[0] == rows and B.shape == (depth, columns)):
        raise ValueError(f"cannot put {A.shape} @ {B.shape} into the rows of {out.shape}")
    if not out.dtype == A.dtype == B.dtype:
        raise TypeError(f"cannot put {A.dtype} @ {B.dtype} into {out.dtype}")
    a, a_transposed, a_stride = _operand(A)
    if is_thin(a, columns):
        total = thin_product(a, a_transposed, B)
        out += total if scale == 1 else scale * total
        return
    b, b_transposed, b_stride = _operand(B)
    gemm = cython_blas.__pyx_capi__["sgemm" if out.itemsize == 4 else "dgemm"]
    strides = stride, a_stride, b_stride
    with _ONE_THREAD:
        _ONE_THREAD.accumulate(gemm, out, a, a_transposed, b, b_transposed, strides, scale)


class CpuLinalg(Linalg):
    costs = DenseCosts(summed_columns=(600, 3000))
    one_thread = _ONE_THREAD

    def __init__(self) -> None:
        super().__init__(np)

    def copy(self, A: np.ndarray, dtype: Any) -> np.ndarray:
        return A.astype(dtype, order="C")

    def multiply(self, A: np.ndarray, B: np.ndarray) -> np.ndarray:
        if A.size * B.shape[1] < SMALL_PRODUCT:
            return A @ B
        out = np.zeros((A.shape[0], B.shape[1]), A.dtype)
        _product(out, A, B, 1.0)
        return out

    def accumulate(self, out: np.ndarray, A: np.ndarray, B: np.ndarray, scale: float = 1.0) -> None:
        if A.size * B.shape[1] < SMALL_PRODUCT:
            out += scale * (A @ B)
        else:
            _product(out, A, B, float(scale))

    def gram(self, A: np.ndarray) -> np.ndarray:
        width = A.shape[1]
        out, step = np.zeros((width, width), A.dtype), max(width // 6, 96)
        for start in range(0, width, step):
            span = slice(start, start + step)
            self.accumulate(out[start:, span], A[:, start:].T, A[:, span])
            out[span, span.stop :] = out[span.stop :, span].T
        return out

    def symmetric_product(self, panels: list[np.ndarray], V: np.ndarray) -> np.ndarray:
        n, count = V.shape
        if count > _FEW_VECTORS:
            return super().symmetric_product(panels, V)
        sums = np.zeros((parts_for(n * n // 2), count, n), V.dtype)
        native.load("matvec").symmetric_product(panels, np.ascontiguousarray(V.T), sums)
        return self.copy(sums.sum(axis=0).T, V.dtype)

    def inverse_cholesky(self, A: np.ndarray) -> np.ndarray | None:
        inverse = np.empty(A.shape)
        native.load("linear").inverse_cholesky(np.ascontiguousarray(A, np.float64), inverse)
        with np.errstate(over="ignore"):
            inverse = inverse.astype(A.dtype, copy=False)
        return inverse if np.isfinite(inverse).all() else None

    def eigh(self, A: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if len(A) <= _BRIEF_EIGH:
            with _ONE_THREAD:
                return scipy.linalg.eigh(A, driver="evd", check_finite=False)
        # Ctrl-C cannot end the call, but it can end the wait. Only NumPy's releases the GIL.
        pool = ThreadPoolExecutor(1)
        try:
            future = pool.submit(np.linalg.eigh, A)
            while not future.done():
                wait([future], timeout=0.1)  # on Windows, Ctrl-C is seen only between waits
            return future.result()
        finally:
            pool.shutdown(wait=False)

    def svd(self, A: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        with _ONE_THREAD:
            return scipy.linalg.svd(A, check_finite=False, lapack_driver="gesvd")
