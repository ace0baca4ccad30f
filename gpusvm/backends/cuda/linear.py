"""The linear models' products on CUDA: our kernels for CSR and float32 rows, else cuBLAS."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import cupy
import numpy as np

from ..linear import Design
from ..linear_protocol import REGRESSION, LinearCosts, LossTerms
from ..protocol import Array, Matrix
from .operands import RawMatrix, ceil_div

_THREADS = 256  # kThreads in linear.cu
_WIDENED_ENTRIES = 1 << 27  # a float32 X up to this size is converted once
# Each problem reads X for itself. Beyond this many, widening X for cuBLAS should cost less.
_FEW_PROBLEMS = 8
_SMALL_GRAM_ENTRIES = 1 << 23
_INTERIOR_WIDTH, _INTERIOR_SCRATCH = 48, 12  # kMaxWidth and kScratch in interior.cu
# Rows times the squared width, in float32 operations, that one block solves in a few milliseconds.
_INTERIOR_WORK = 1 << 22
_SLAB_BLOCKS, _LEAST_SLAB = 4096, 64


def cuda_design(backend: Any, X: Matrix, bias: float) -> Design:
    if not isinstance(X, cupy.ndarray):
        return SparseCudaDesign(backend, X, bias)
    if X.size <= _WIDENED_ENTRIES:
        X = X.astype(cupy.float64, copy=False)
    return CudaDesign(backend, X, bias)


def _lanes(wanted: int, most: int) -> int:
    """The largest power of two up to both."""
    return min(1 << (max(wanted, 1).bit_length() - 1), most)


class CudaDesign(Design):
    chunk_entries = 1 << 25
    backend: Any
    _columns: Array = None  # a small X', dense and with the bias, from the first `gram` on

    @cached_property
    def costs(self) -> LinearCosts:
        # A step makes twenty launches, and waits twice for a result.
        costs = self._dense_costs(multiply_add=0.02, call=5e7)
        has_room = self.X.dtype == cupy.float32 or costs.product <= _WIDENED_ENTRIES
        gain = self.backend.float64_cost
        work = gain * self.n_rows * max(self.width, 8) ** 2
        return replace(
            costs,
            float32_gain=gain if has_room else 1.0,
            float32_gram_gain=gain,
            interior=self.width <= _INTERIOR_WIDTH and work <= _INTERIOR_WORK,
        )

    def interior_point(self, terms: LossTerms) -> tuple[Array, Array]:
        columns, problems = self._all_columns(), len(terms.target)
        W, duals = cupy.empty((problems, self.width)), cupy.empty((problems, self.n_rows))
        self.backend.module("interior.cu").launch(
            "interior_point",
            problems,
            _THREADS,
            *(columns, self.n_rows, self.width),
            *map(cupy.ascontiguousarray, (terms.target, terms.cost)),
            *(1 + (terms.kind == REGRESSION), float(terms.epsilon)),
            cupy.empty((*duals.shape, _INTERIOR_SCRATCH)),
            *(W, duals),
        )
        self._columns = columns
        return W, duals

    def rough(self) -> Design:
        return Float32CudaDesign(self)

    def summed_outers(self, D: Array, outer: Callable[[Array, Array], Array]) -> Array:
        """For a small batch, one product with no wait to find the rows that count."""
        if D.size * self.width > _SMALL_GRAM_ENTRIES:
            return super().summed_outers(D, outer)
        if self._columns is None:
            self._columns = self._all_columns()
        return outer(D, self._columns)

    def _all_columns(self) -> Array:
        columns = cupy.full((self.width, self.n_rows), self.bias)
        columns[: self.n_features] = self.X.T
        return columns

    def forward(self, W: Array) -> Array:
        return super().forward(W) if self._columns is None else W @ self._columns

    def backward(self, U: Array) -> Array:
        return super().backward(U) if self._columns is None else U @ self._columns.T

    def _times(self, W: Array) -> Array:
        problems = W.shape[0]
        if not self._reads_in_place(problems):
            return super()._times(W)
        lanes = _lanes(self.n_features // 8, 32)
        out = cupy.empty((problems, self.n_rows))
        blocks = ceil_div(self.n_rows * lanes, _THREADS) * problems
        self._launch("dense_product", blocks, W, lanes, out)
        return out

    def _transposed_times(self, U: Array, squared: bool) -> Array:
        problems = U.shape[0]
        if not self._reads_in_place(problems):
            return super()._transposed_times(U, squared)
        lanes = _lanes(2 * self.n_features - 1, _THREADS)
        strips = ceil_div(self.n_features, lanes)
        slab = max(ceil_div(self.n_rows * strips, _SLAB_BLOCKS), _LEAST_SLAB * _THREADS // lanes)
        slabs = ceil_div(self.n_rows, slab)
        out = cupy.empty((slabs, problems, self.n_features))
        grid = (strips * problems, slabs)
        self._launch("dense_transposed_product", grid, U, lanes, slab, int(squared), out)
        return out.sum(axis=0)

    def _reads_in_place(self, problems: int) -> bool:
        return self.X.dtype == cupy.float32 and self.X.size > 0 and problems <= _FEW_PROBLEMS

    def _launch(self, name: str, grid: int | tuple[int, int], V: Array, *rest: Any) -> None:
        X, V = cupy.ascontiguousarray(self.X), cupy.ascontiguousarray(V, cupy.float64)
        module = self.backend.module("linear.cu", REAL=X.dtype)
        module.launch(name, grid, _THREADS, X, *X.shape, V, len(V), *rest)


class Float32CudaDesign(Design):
    """Takes and gives float64. Results beyond float32's range are not finite."""

    def __init__(self, exact: Design) -> None:
        super().__init__(exact.backend, exact.X, exact.bias)
        self._exact = exact

    @cached_property
    def _narrowed(self) -> Array:
        return self.X.astype(cupy.float32, copy=False)

    def _times(self, W: Array) -> Array:
        return (W.astype(cupy.float32) @ self._narrowed.T).astype(cupy.float64)

    def _transposed_times(self, U: Array, squared: bool) -> Array:
        total, U = 0, U.astype(cupy.float32)
        for part in self._slices(self.n_rows) if squared else [slice(None)]:
            rows = self._narrowed[part]
            total = total + U[:, part] @ (rows * rows if squared else rows)
        return cupy.asarray(total, cupy.float64)

    def take(self, rows: Array) -> Design:
        return self._exact.take(rows).rough()

    def gram(self, D: Array) -> Array:
        return self._exact.summed_outers(D, self.outer)

    def outer(self, D: Array, columns: Array) -> Array:
        scaled = cupy.empty((len(D), *columns.shape), cupy.float32)
        cupy.multiply(D[:, None, :], columns, out=scaled)  # D alone might underflow
        grams = scaled.reshape(-1, D.shape[1]) @ columns.astype(cupy.float32).T
        return grams.astype(cupy.float64).reshape(len(D), self.width, self.width)

    def solve(self, H: Array, ridge: Array, B: Array) -> Array:
        scales, A = self._unit_diagonal(H, ridge)
        return scales * cupy.linalg.solve(A, (scales * B).astype(A.dtype)[..., None])[..., 0]

    def preconditioner(self, H: Array, ridge: Array) -> Callable[[Array], Array]:
        """Through a triangular inverse, so that rounding leaves it definite."""
        scales, root = self._unit_diagonal(H, ridge)
        for matrix in root:
            inverse = self.backend.linalg.inverse_cholesky(matrix)
            matrix[...] = np.nan if inverse is None else inverse

        def solve(B: Array) -> Array:
            half = root @ (scales * B).astype(root.dtype)[..., None]
            return scales * (root.transpose(0, 2, 1) @ half)[..., 0]

        return solve

    def _unit_diagonal(self, H: Array, ridge: Array) -> tuple[Array, Array]:
        A = self._ridged(H, ridge)
        scales = 1 / cupy.sqrt(A.diagonal(0, 1, 2))
        return scales, (A * scales[:, None, :] * scales[..., None]).astype(cupy.float32)


class SparseCudaDesign(CudaDesign):
    """Keeps a transposed copy, so that both products add up in a fixed order."""

    @cached_property
    def costs(self) -> LinearCosts:
        product = 3.0 * self.X.nnz + self.n_rows
        return replace(super().costs, product=product, sparse=True, float32_gain=1.0)

    @cached_property
    def _transposed(self) -> Matrix:
        return self.X.T.tocsr()

    def take(self, rows: Array) -> Design:
        return SparseCudaDesign(self.backend, self.X[rows], self.bias)

    def take_features(self, features: Array) -> Design:
        return SparseCudaDesign(self.backend, self._transposed[features].T.tocsr(), self.bias)

    def _all_columns(self) -> Array:
        return self.forward(self.backend.asarray(np.eye(self.width)))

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
        lanes = _lanes(threads, _THREADS)
        parts = max(min(threads // (8 * _THREADS), 64), 1)
        blocks = ceil_div(n_rows * lanes, _THREADS) * problems
        out = cupy.empty((parts, problems, n_rows))
        raw = RawMatrix.of(A)  # CuPy picks index dtypes by rules of its own
        self.backend.module("linear.cu", REAL=A.dtype).launch(
            "csr_product",
            (blocks, parts),
            _THREADS,
            *(raw.data, raw.indices, raw.indptr),
            *A.shape,
            cupy.ascontiguousarray(V, cupy.float64),
            problems,
            lanes,
            int(squared),
            out,
        )
        return out[0] if parts == 1 else out.sum(axis=0)
