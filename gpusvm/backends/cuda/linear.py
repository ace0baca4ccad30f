"""The linear models' products on CUDA: cuBLAS for dense rows, and one kernel for CSR."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import cupy

from ..linear import Design
from ..protocol import Array, Matrix

_THREADS = 256  # kThreads in linear.cu
_WIDENED_ENTRIES = 1 << 27  # a float32 X up to this size is converted once, not in each product


def cuda_design(backend: Any, X: Matrix, bias: float) -> Design:
    if not isinstance(X, cupy.ndarray):
        return SparseCudaDesign(backend, X, bias)
    if X.size <= _WIDENED_ENTRIES:
        X = X.astype(cupy.float64, copy=False)
    return CudaDesign(backend, X, bias)


class CudaDesign(Design):
    chunk_entries = 1 << 25
    call_cost = 5e7  # a step's twenty launches and two reads of the result
    flop_cost = 0.02


class SparseCudaDesign(CudaDesign):
    """Keeps a transposed copy, so that both products add up in a fixed order."""

    backend: Any

    @property
    def product_cost(self) -> float:
        return 3.0 * self.X.nnz + self.n_rows

    @cached_property
    def _transposed(self) -> Matrix:
        return self.X.T.tocsr()

    def take(self, rows: Array) -> Design:
        return SparseCudaDesign(self.backend, self.X[rows], self.bias)

    def take_features(self, features: Array) -> Design:
        return SparseCudaDesign(self.backend, self._transposed[features].T.tocsr(), self.bias)

    def _dense_rows(self, rows: Array) -> Array:
        return self._widened(self.X[rows].toarray(order="C"))

    def _times(self, W: Array) -> Array:
        return self._product(self.X, W, False)

    def _transposed_times(self, U: Array, squared: bool) -> Array:
        return self._product(self._transposed, U, squared)

    def _product(self, A: Matrix, V: Array, squared: bool) -> Array:
        """``V A'``, with about four entries for each thread."""
        n_rows, problems = A.shape[0], V.shape[0]
        threads = max(A.nnz // (4 * n_rows), 1)
        lanes = min(1 << (threads.bit_length() - 1), _THREADS)
        parts = max(min(threads // (8 * _THREADS), 64), 1)
        blocks = -(-n_rows * lanes // _THREADS) * problems
        out = cupy.empty((parts, problems, n_rows))
        arrays = (cupy.ascontiguousarray(each) for each in (A.data, A.indices, A.indptr))
        self.backend.module("linear.cu", REAL=A.dtype).launch(
            "csr_product",
            (blocks, parts),
            _THREADS,
            *arrays,
            *A.shape,
            cupy.ascontiguousarray(V),
            problems,
            lanes,
            int(squared),
            out,
        )
        return out[0] if parts == 1 else out.sum(axis=0)
