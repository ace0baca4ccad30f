"""Compiled products for the linear models."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ..csr import INT32_MAX
from ..linear import Design
from ..linear_protocol import LinearCosts, LossLine, LossPoint, RowSystems, SmoothLoss, Sweeper
from ..native import load
from ..protocol import Backend, Matrix
from .sweeps import CpuSweeper

WIDE_ROW = 64  # dense rows this long are read about as fast out of order
SPARSE_SHARE = 0.125  # dense rows with no more non-zeros than this are copied without their zeros


def native_view(
    values: np.ndarray, columns: Any, offsets: Any, shape: tuple[int, int], bias: float
) -> tuple[Any, list[Any]]:
    """Dense or CSR rows for compiled code, and the arrays that must outlive the view.

    Dense rows have no `columns`, and their `offsets`, if any, pick some of them.
    """
    arrays = [np.ascontiguousarray(values), columns, offsets]
    if columns is not None and shape[1] > INT32_MAX:
        raise ValueError(
            f"The sparse X has {shape[1]:,} rows or features, and linear models take at most "
            f"{INT32_MAX:,}. Drop empty columns, or hash the features into fewer."
        )
    return load("linear").matrix(*arrays, *shape, bias), arrays


def _entries(X: Matrix) -> tuple[Any, Any, Any]:
    """Values, columns and offsets. The last two are None for rows that stay dense."""
    if not isinstance(X, np.ndarray):
        return X.data, X.indices, X.indptr
    X, (n_rows, width) = np.ascontiguousarray(X), X.shape
    sample = X[:: max(n_rows // 61, 1)]
    if X.size < 1 << 14 or np.count_nonzero(sample) > SPARSE_SHARE * sample.size:
        return X, None, None
    index, step = np.dtype("int32" if X.size < 2**31 else "int64"), max(1, (1 << 18) // width)
    parts, total = [], 0
    for start in range(0, n_rows, step):
        block = X[start : start + step].ravel()
        places = np.flatnonzero(block != 0)
        ends = np.searchsorted(places, np.arange(width, block.size + 1, width))
        parts.append((block[places], places.astype(index) % width, total + ends))
        total += len(places)
        if total > 2 * SPARSE_SHARE * X.size:  # the sample misled
            return X, None, None
    values, columns, ends = map(np.concatenate, zip(*parts, strict=True))
    return values, columns, np.append(0, ends).astype(index)


class CompiledLine:
    """A `LossLine` that finds the loss and both derivatives in one pass, in reused arrays."""

    def __init__(
        self, loss: SmoothLoss, start: np.ndarray, shift: np.ndarray, spare: LossPoint | None
    ) -> None:
        self._given, self._sums = (*loss.terms, start, shift), np.empty((3, loss.count))
        self.Z = np.empty(start.shape)
        arrays = spare[1:] if spare else (np.empty(start.shape), np.empty(start.shape))
        self.point = LossPoint(self._sums[0], *arrays)

    def move(self, lengths: np.ndarray, changed: Sequence[int]) -> list[list[float]]:
        if len(changed) < len(lengths):  # NaN skips a problem
            lengths, new = np.full(len(lengths), np.nan), lengths[changed]
            lengths[changed] = new
        load("linear").try_lengths(*self._given, lengths, self.Z, *self.point[1:], self._sums)
        return self._sums[:2].tolist()

    def second_derivatives(self) -> list[float]:
        return self._sums[2].tolist()


class CpuDesign(Design):
    """Reads dense or CSR rows. Problems, or chunks of rows, go to separate threads."""

    def __init__(self, backend: Backend, X: Matrix, bias: float) -> None:
        if not isinstance(X, np.ndarray) and X.nnz == X.shape[0] * X.shape[1]:
            X = X.data[: X.nnz].reshape(X.shape)
        super().__init__(backend, X, bias)
        self.xp = np
        self.view, self._arrays = native_view(*_entries(X), X.shape, self.bias)
        self.sparse = self._arrays[1] is not None
        # Problems share a pass over dense rows. Where that saves little, they stay in cache.
        self.batch_entries = min(max(0 if self.sparse else X.size // 16, 1 << 17), 1 << 20)

    @cached_property
    def costs(self) -> LinearCosts:
        multiply_add, n_rows = 0.08, self.n_rows
        if self.sparse:
            product, sizes = self._arrays[0].size + 5.0 * n_rows, np.diff(self._arrays[2]) + 4.0
            gram, row_product = float(np.sum(sizes * sizes)) / 2, 0.3 * product / n_rows + 10
        else:
            product, one_row = (0.3 * self.n_features + 5) * n_rows, multiply_add * self.width
            gram, row_product = one_row * n_rows * self.width / 2 + product, one_row + 10
        return LinearCosts(product, gram, row_product, multiply_add, 1e5, 1e4, True, self.sparse)

    def sweeper(self) -> Sweeper:
        return CpuSweeper(self.view, self.bias, lambda: self.transposed.view)

    def evaluate(self, loss: SmoothLoss, Z: np.ndarray) -> LossPoint:
        duals, curvature, sums = np.empty(Z.shape), np.empty(Z.shape), np.empty((3, loss.count))
        lengths = np.zeros(loss.count)
        load("linear").try_lengths(*loss.terms, Z, Z, lengths, duals, duals, curvature, sums)
        return LossPoint(sums[0], duals, curvature)

    def line(
        self, loss: SmoothLoss, start: np.ndarray, shift: np.ndarray, spare: LossPoint | None = None
    ) -> LossLine:
        return CompiledLine(loss, start, shift, spare)

    def take(self, rows: np.ndarray) -> CpuDesign:
        wide = not self.sparse and self.n_features >= WIDE_ROW
        return _Picked(self, rows) if wide else CpuDesign(self.backend, self.rows(rows), self.bias)

    def rows(self, rows: np.ndarray) -> Matrix:
        return self.X[rows]

    def take_features(self, features: np.ndarray) -> CpuDesign:
        dense = isinstance(self.X, np.ndarray)
        X = self.X.take(features, axis=1) if dense else self.transposed.X[features].T.tocsr()
        return CpuDesign(self.backend, X, self.bias)

    def zeros(self, *shape: int) -> np.ndarray:
        return np.zeros(shape)

    def column(self, values: np.ndarray) -> np.ndarray:
        return np.asarray(values, dtype=np.float64)[:, None]

    def dots(self, A: np.ndarray, B: np.ndarray) -> np.ndarray:
        # Not BLAS, whose idle threads would spin against ours and whose sums follow its threads.
        return np.einsum("ij,ij->i", A, B)

    def _product(self, name: str, shape: tuple[int, ...], *batches: np.ndarray) -> np.ndarray:
        out = np.empty((len(batches[0]), *shape))
        getattr(load("linear"), name)(self.view, *batches, out)
        return out

    def _shares_entries(self, batch: np.ndarray) -> bool:
        """Whether one pass over sparse rows for the whole batch repays transposing it."""
        return (
            self.sparse
            and len(batch) >= 4
            and self._arrays[0].size > 4 * (self.width + self.n_rows)
        )

    def _side_by_side(self, transposed: bool, batch: np.ndarray, length: int) -> np.ndarray:
        out = np.empty((length, len(batch)))
        load("linear").sparse_times(self.view, transposed, batch.T.copy(), out)
        return out.T.copy()

    def forward(self, W: np.ndarray) -> np.ndarray:
        if self._shares_entries(W):
            return self._side_by_side(False, W, self.n_rows)
        return self._product("forward", (self.n_rows,), W)

    def forward_where(self, D: np.ndarray, W: np.ndarray) -> np.ndarray:
        return self._product("forward_where", (self.n_rows,), D, W)

    def backward(self, U: np.ndarray) -> np.ndarray:
        if self._shares_entries(U) and U[:, :64].all():  # else rows are skipped
            return self._side_by_side(True, U, self.width)
        return self._product("backward", (self.width,), U)

    def normal(self, D: np.ndarray, V: np.ndarray) -> np.ndarray:
        return self._product("normal", (self.width,), D, V)

    def coupled_normal(self, D: np.ndarray, V: np.ndarray) -> np.ndarray:
        return self._product("coupled_normal", (self.width,), D, V)

    def squares(self, D: np.ndarray) -> np.ndarray:
        return self._product("squares", (self.width,), D)

    def gram(self, D: np.ndarray) -> np.ndarray:
        return self._product("gram", (self.width, self.width), D)

    def pair_grams(self, A: np.ndarray, B: np.ndarray) -> np.ndarray:
        """Short rows fill `gram`'s tiles badly. Many pairs share the products of their columns."""
        first, second = np.triu_indices(len(A), 1)
        # Measured: twice as quick at 325 pairs, and even at 45. `gram` skips weights of zero.
        if self.sparse or self.width > 40 or len(first) < 100 or 2 * np.count_nonzero(A) < A.size:
            return super().pair_grams(A, B)
        left, right = np.triu_indices(self.width)
        sums = np.zeros((len(first), len(left)))
        step = max((1 << 18) // max(sums.shape), 64)
        for start in range(0, self.n_rows, step):
            part = slice(start, start + step)
            rows = self.rows(np.arange(start, min(start + step, self.n_rows)))
            rows = np.c_[rows, np.full(len(rows), self.bias)]
            products, weights = rows.take(left, axis=1), A[:, part].take(first, axis=0)
            products *= rows.take(right, axis=1)
            weights *= B[:, part].take(second, axis=0)
            sums += CpuDesign(self.backend, products, 0.0).backward(weights)
        grams = np.empty((len(first), self.width, self.width))
        grams[:, left, right] = grams[:, right, left] = sums
        return grams

    def factor(self, H: np.ndarray, ridge: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        factors = load("linear").Factors(H, ridge)

        def solve(B: np.ndarray) -> np.ndarray:
            factors.solve(solution := B.copy())
            return solution

        return solve

    preconditioner = factor

    def solve(self, H: np.ndarray, ridge: np.ndarray, B: np.ndarray) -> np.ndarray:
        return self.factor(H, ridge)(B)

    def solve_rows(self, K: np.ndarray, systems: RowSystems, b: np.ndarray) -> np.ndarray:
        load("linear").solve_rows(K, *systems, solution := b.copy())
        return solution

    @cached_property
    def transposed(self) -> CpuDesign:
        """A copy of X by columns, without the bias."""
        X = self.X.T
        return CpuDesign(self.backend, X if isinstance(X, np.ndarray) else X.tocsr(), 0.0)


class _Picked(CpuDesign):
    """Some rows of a dense design, read where they lie. `X` still has all of them."""

    def __init__(self, whole: CpuDesign, rows: np.ndarray) -> None:
        Design.__init__(self, whole.backend, whole.X, whole.bias)
        picked = np.ascontiguousarray(whole._picked[rows] if isinstance(whole, _Picked) else rows)
        self._picked: np.ndarray = picked.astype(np.int64, copy=False)
        self.xp, self.sparse, self.n_rows = np, False, len(rows)
        self.batch_entries = whole.batch_entries
        shape = self.n_rows, self.n_features
        self.view, self._arrays = native_view(
            whole._arrays[0], None, self._picked, shape, self.bias
        )

    def rows(self, rows: np.ndarray) -> Matrix:
        return self.X[self._picked[rows]]
