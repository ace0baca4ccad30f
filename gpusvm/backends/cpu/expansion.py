"""Kernel blocks and expansions on the compiled extension."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from .. import native, precision
from ..csr import INT32_MAX, without_empty_columns
from ..protocol import Array, Kernel, Matrix

# The extension's threads keep a table entry for each feature; past this many, only those in use.
_TABLED_FEATURES = 1 << 24


def native_matrix(X: Matrix) -> Any:
    if isinstance(X, np.ndarray):
        return native.load("kernels").Matrix(X)
    indices = np.ascontiguousarray(X.indices, np.int32)
    starts = np.ascontiguousarray(X.indptr, np.int64)
    return native.load("kernels").Matrix(np.ascontiguousarray(X.data), indices, starts, X.shape[1])


def _folded(X: Matrix, columns: np.ndarray, kernel: Kernel) -> Matrix:
    """These columns of X, and a last one that is as far from zero as all the others together."""
    from scipy.sparse import csr_array, hstack

    X = csr_array(X)
    rows = np.arange(X.shape[0]).repeat(np.diff(X.indptr))
    known, rest = np.isin(X.indices, columns, kind="sort"), np.zeros(X.shape[0])
    if kernel.name in ("rbf", "laplacian", "chi2"):
        join = np.hypot if kernel.name == "rbf" else np.add
        with np.errstate(over="ignore"):
            join.at(rest, rows[~known], np.abs(X.data[~known], dtype=np.float64))
    places = rows[known], columns.searchsorted(X.indices[known])
    kept = csr_array((X.data[known], places), shape=(X.shape[0], len(columns)))
    return hstack([kept, csr_array(np.nan_to_num(rest)[:, None])], format="csr")


@functools.lru_cache(maxsize=256)
def safe_norms(kernel: Kernel, row_cost: int) -> tuple[float, float]:
    """The row norms up to which float32, and float64 short of direct differences, will do."""
    depth = precision.depth_in_runs(row_cost)
    single = precision.safe_radius2(kernel, precision.worst_depth_in_runs(row_cost), single=True)
    if kernel.name not in ("laplacian", "chi2"):
        return single, precision.safe_radius2(kernel, depth, single=False)
    # Here a norm is a sum of absolute values. Rounding the rows, or correcting that sum for a
    # sparse row's entries, disturbs the distance in proportion to it.
    per_norm = max(kernel.gamma, precision.TINY32) * 2
    single = min(single, precision.ALLOWED32 / precision.EPS32 / per_norm)
    return single, precision.ALLOWED64 / precision.EPS64 / per_norm / precision.dot_error(depth)


class StoredRows:
    """One side of a kernel product, handed to the extension."""

    def __init__(self, kernel: Kernel, X: Matrix) -> None:
        if X.shape[1] > INT32_MAX:
            raise ValueError(
                f"X has {X.shape[1]:,} features, and kernels take at most {INT32_MAX:,}. "
                "Drop the empty columns, or hash to fewer."
            )
        self._kernel, self._columns = kernel, None
        if X.shape[1] > _TABLED_FEATURES and not isinstance(X, np.ndarray):
            X, self._columns = without_empty_columns(X, spare=1)
        self._module = native.load("kernels")
        self._formula = self._module.Formula(kernel.code, kernel.gamma, kernel.coef0, kernel.degree)
        self._store = self._module.RowStore(native_matrix(X), kernel.code)
        self._safe = safe_norms(kernel, self._store.row_cost)

    def _limits(self, dtype: Any) -> tuple[float, float]:
        return self._safe if dtype == np.float32 else (-1.0, self._safe[1])

    def _queries(self, X: Matrix) -> Any:
        return native_matrix(
            X if self._columns is None else _folded(X, self._columns, self._kernel)
        )


class Block(StoredRows):
    def __call__(self, Y: Matrix, out: np.ndarray) -> np.ndarray:
        limits = self._limits(out.dtype)
        self._module.kernel_block(self._formula, self._store, self._queries(Y), limits, out)
        return out


class CpuExpansion(StoredRows):
    def __init__(self, kernel: Kernel, Y: Matrix, V: Array, segments: np.ndarray | None) -> None:
        super().__init__(kernel, Y)
        V = np.ascontiguousarray(V, np.float64)
        offsets = [0, Y.shape[0]] if segments is None else segments.tolist()
        self._expansion = self._module.Expansion(self._formula, self._store, V, offsets)
        self._n_outputs = (len(offsets) - 1) * V.shape[1]
        # A tile's sum has two runs of 32 terms, each of which passes 16 roundings on average.
        depth = precision.worst_depth_in_runs(self._store.row_cost)
        self.float32_error = precision.float32_error(kernel, self._store.radius, depth, 20)
        if not 1e-12 < max(V.max(initial=0.0), -V.min(initial=0.0)) < 1e12:
            self._safe = self._limits(np.float64)  # float32 sums could overflow or vanish

    def paired(self) -> None:
        return None

    def __call__(self, X: Matrix, dtype: Any = None) -> np.ndarray:
        out = np.empty((X.shape[0], self._n_outputs), X.dtype if dtype is None else dtype)
        self._expansion.evaluate(self._queries(X), self._limits(out.dtype), out)
        return out
