"""The linear models' view of a data matrix, in array-API code. CPU and CUDA refine it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import numpy as np

from .linear_protocol import (
    LinearCosts,
    LossLine,
    LossPoint,
    LossTerms,
    RowSystems,
    SmoothLoss,
    Sweeper,
)
from .protocol import Array, Backend, Kernel, Matrix


class FormulaLine:
    """A `LossLine` by the loss's own array-API formulas."""

    def __init__(self, design: Design, loss: SmoothLoss, start: Array, shift: Array) -> None:
        self._design, self._loss, self._start, self._shift = design, loss, start, shift

    def move(self, lengths: np.ndarray, changed: Sequence[int]) -> list[list[float]]:
        design, loss, shift = self._design, self._loss, self._shift
        self.Z = self._start + (shift if (lengths == 1).all() else design.column(lengths) * shift)
        self.point = loss.formula(self.Z)
        sums = self.point.value, design.dots(self.point.duals, shift)
        return [loss.totals(each).tolist() for each in sums]

    def second_derivatives(self) -> list[float]:
        loss = self._loss
        return loss.totals(loss.curvature_along(self.point.curvature, self._shift)).tolist()


class Design:
    """X with one more, constant, column when `bias` is not zero. X is never changed.

    Every method works on a batch of problems in float64, whatever X's dtype. Weights have the
    shape (problems, width), and values per row the shape (problems, n_rows).
    """

    batch_entries = 1 << 24  # the size of a batch's largest array, if one problem fits in it
    chunk_entries = 1 << 22  # of X, widened or scaled at one time

    def __init__(self, backend: Backend, X: Matrix, bias: float) -> None:
        self.backend, self.xp, self.X, self.bias = backend, backend.xp, X, float(bias)
        self.n_rows, self.n_features = X.shape
        self.width = self.n_features + (bias != 0)

    @cached_property
    def costs(self) -> LinearCosts:
        return self._dense_costs(multiply_add=0.05, call=2e6)

    def _dense_costs(self, multiply_add: float, call: float) -> LinearCosts:
        entries, one_row = float(self.n_rows * self.width), multiply_add * self.width
        return LinearCosts(entries, entries * one_row, one_row + 10, multiply_add, call, call / 2)

    def sweeper(self) -> Sweeper:
        raise NotImplementedError("Coordinate descent needs rows on the CPU: see `costs.sweeps`.")

    def interior_point(self, terms: LossTerms) -> tuple[Array, Array]:
        """Weights and dual variables near the optimum, for a piecewise linear loss and L2."""
        raise NotImplementedError("This needs a few rows on CUDA: see `costs.interior`.")

    def evaluate(self, loss: SmoothLoss, Z: Array) -> LossPoint:
        return loss.formula(Z)

    def line(
        self, loss: SmoothLoss, start: Array, shift: Array, spare: LossPoint | None = None
    ) -> LossLine:
        """The line may overwrite the arrays of a `spare` point, which saves page faults."""
        return FormulaLine(self, loss, start, shift)

    def rough(self) -> Design:
        """For Hessians only: their products, matrices and factors, which may be in float32."""
        return self

    def shifted(self, offsets: np.ndarray) -> Design:
        """A copy with these host values, which X's dtype holds exactly, taken from each row."""
        X, put = self.X, self.backend.asarray
        if not hasattr(X, "indptr"):
            return self.backend.linear(X - put(offsets, X.dtype), self.bias)
        used = np.flatnonzero(offsets)
        return self.less(used, put(np.tile(offsets[used], (self.n_rows, 1)), X.dtype))

    def less(self, columns: np.ndarray, values: Array) -> Design:
        """A copy, with `values` of shape (n_rows, columns) taken from these host columns."""
        X, put = self.X, self.backend.asarray
        if not hasattr(X, "indptr"):
            spread = put(columns[:, None] == np.arange(self.n_features), values.dtype)
            return self.backend.linear(X - values @ spread, self.bias)
        places = np.tile(columns, self.n_rows), np.arange(self.n_rows + 1) * len(columns)
        parts = self.xp.reshape(values, (-1,)), *(put(each, X.indices.dtype) for each in places)
        return self.backend.linear(X - type(X)(parts, shape=X.shape), self.bias)

    def take(self, rows: Array) -> Design:
        """Some rows, for products and `rows` only."""
        return type(self)(self.backend, self.xp.take(self.X, rows, axis=0), self.bias)

    def rows(self, rows: Array) -> Matrix:
        """A copy of some rows of X."""
        return self.take(rows).X

    def take_features(self, features: Array) -> Design:
        """A copy of some columns of X, with the same bias."""
        return type(self)(self.backend, self.xp.take(self.X, features, axis=1), self.bias)

    def zeros(self, *shape: int) -> Array:
        return self.xp.zeros(shape, dtype=self.xp.float64, device=self.backend.device)

    def column(self, values: np.ndarray) -> Array:
        """One host number per problem, shaped to scale a batch."""
        return self.backend.asarray(np.asarray(values, dtype=np.float64)[:, None])

    def dots(self, A: Array, B: Array) -> Array:
        """The inner product of each problem's two vectors."""
        return self.xp.sum(A * B, axis=1)

    def forward(self, W: Array) -> Array:
        """``W X'``."""
        Z = self._times(W[:, : self.n_features])
        return Z + self.bias * W[:, self.n_features :] if self.bias else Z

    def forward_where(self, D: Array, W: Array) -> Array:
        """``W X'`` where D is not zero, and any finite value elsewhere."""
        return self.forward(W)

    def backward(self, U: Array) -> Array:
        """``U X``."""
        return self._with_constant(self._transposed_times(U, False), U, self.bias)

    def normal(self, D: Array, V: Array) -> Array:
        """``X' diag(D) X v`` for each problem."""
        return self.backward(D * self.forward(V))

    def coupled_normal(self, D: Array, V: Array) -> Array:
        """As `normal`, where the batch holds one problem's classes.

        Each row's values first lose their mean over the classes, weighted by D.
        """
        xp, weighted = self.xp, D * self.forward_where(D, V)
        means = xp.sum(weighted, axis=0) / xp.maximum(xp.sum(D, axis=0), 1e-300)
        return self.backward(weighted - D * means)

    def squares(self, D: Array) -> Array:
        """The diagonal of ``X' diag(D) X`` for each problem."""
        return self._with_constant(self._transposed_times(D, True), D, self.bias**2)

    def gram(self, D: Array) -> Array:
        """``X' diag(D) X``, of shape (problems, width, width). D may have either sign."""
        return self.summed_outers(D, self.outer)

    def pair_grams(self, A: Array, B: Array) -> Array:
        """The `gram` of ``A[i] * B[j]`` for each i < j, in the order of `np.triu_indices`."""
        xp, put, blocks = self.xp, self.backend.asarray, []
        first, second = np.triu_indices(A.shape[0], 1)
        step = max(self.batch_entries // self.n_rows, 2)
        for start in range(0, len(first), step):
            weights = xp.take(A, put(first[start : start + step]), axis=0)
            weights *= xp.take(B, put(second[start : start + step]), axis=0)
            blocks.append(self.gram(weights))
        return xp.concat(blocks)

    def outer(self, D: Array, columns: Array) -> Array:
        """`gram` for some rows, given as dense `columns` that include the bias."""
        scaled = self.xp.reshape(D[:, None, :] * columns, (-1, D.shape[1]))
        return self.xp.reshape(scaled @ columns.T, (-1, self.width, self.width))

    def summed_outers(self, D: Array, outer: Callable[[Array, Array], Array]) -> Array:
        xp = self.xp
        grams = []
        for k in range(D.shape[0]):
            used = xp.nonzero(D[k, :])[0]
            total = self.zeros(self.width, self.width)
            for part in self._slices(used.shape[0]):
                weights = xp.take(D[k, :], used[part])[None, :]
                total = total + outer(weights, self._dense_columns(used[part]))[0, ...]
            grams.append(total)
        return xp.stack(grams)

    def solve(self, H: Array, ridge: Array, B: Array) -> Array:
        """Solve ``(H + diag(ridge)) x = b`` for each problem, where H is positive semidefinite."""
        return self.xp.linalg.solve(self._ridged(H, ridge), B[..., None])[..., 0]

    def factor(self, H: Array, ridge: Array) -> Callable[[Array], Array]:
        """`solve` as a function of B, for a few calls."""
        return lambda B: self.solve(H, ridge, B)

    def preconditioner(self, H: Array, ridge: Array) -> Callable[[Array], Array]:
        """As `factor`, for many calls that may be less accurate."""
        inverse = self.xp.linalg.inv(self._ridged(H, ridge))
        return lambda B: (inverse @ B[..., None])[..., 0]

    def _ridged(self, H: Array, ridge: Array) -> Array:
        eye = self.xp.eye(H.shape[1], dtype=H.dtype, device=self.backend.device)
        return H + eye * ridge[:, None, :]

    def row_products(self, rows: np.ndarray, columns: np.ndarray) -> Array:
        """``X X'`` at these host indices."""
        A, B = (self.rows(self.backend.asarray(each)) for each in (rows, columns))
        K = self.backend.kernel_block(Kernel("linear"), A, B, self.xp.float64)
        K += self.bias**2
        return K

    def solve_rows(self, K: Array, systems: RowSystems, b: np.ndarray) -> np.ndarray:
        """The solutions, on the host as the right-hand sides are."""
        xp, put, solution = self.xp, self.backend.asarray, b.copy()
        for part in map(slice, systems.starts[:-1], systems.starts[1:]):
            if not solution[part].size:
                continue
            rows, inverses, ridge = (put(each[part]) for each in (systems.rows, *systems[3:]))
            H = xp.take(xp.take(K, rows, axis=0), rows, axis=1)
            H += xp.astype(rows[:, None] == rows, xp.float64) * inverses
            if systems.pairs.size:
                units = np.eye(systems.pairs.max() + 1)
                E = put(units[systems.pairs[:, 0]] - units[systems.pairs[:, 1]])
                H *= E @ E.T
            x = self.solve(H[None, ...], ridge[None, :], put(b[None, part]))
            solution[part] = self.backend.to_host(x)[0]
        return solution

    def _with_constant(self, sums: Array, U: Array, constant: float) -> Array:
        if not self.bias:
            return sums
        return self.xp.concat([sums, constant * self.xp.sum(U, axis=1, keepdims=True)], axis=1)

    def _slices(self, count: int) -> Iterator[slice]:
        step = max(1, self.chunk_entries // self.width)
        return (slice(start, min(start + step, count)) for start in range(0, count, step))

    def _widened(self, rows: Array) -> Array:
        return self.xp.astype(rows, self.xp.float64, copy=False)

    def _dense_rows(self, rows: Array) -> Array:
        return self._widened(self.xp.take(self.X, rows, axis=0))

    def _dense_columns(self, rows: Array) -> Array:
        parts = [self._dense_rows(rows), self.zeros(rows.shape[0], 1) + self.bias]
        return (self.xp.concat(parts, axis=1) if self.bias else parts[0]).T

    def _times(self, W: Array) -> Array:
        if self.X.dtype == self.xp.float64:
            return W @ self.X.T
        parts = [W @ self._widened(self.X[part, :]).T for part in self._slices(self.n_rows)]
        return self.xp.concat(parts, axis=1)

    def _transposed_times(self, U: Array, squared: bool) -> Array:
        if self.X.dtype == self.xp.float64 and not squared:
            return U @ self.X
        total = self.zeros(U.shape[0], self.n_features)
        for part in self._slices(self.n_rows):
            rows = self._widened(self.X[part, :])
            total = total + U[:, part] @ (rows * rows if squared else rows)
        return total
