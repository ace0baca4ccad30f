"""Training rows in the compiled extension: kernel products for any batch, and SMO rounds."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from .. import precision
from ..protocol import Array, Kernel, Matrix
from ..smo_protocol import AdvanceLimits, Duals, KktExtremes, RoundPlan, SmoCosts
from .expansion import StoredRows, safe_norms
from .memory import free_memory

# Measured on one thread. Costs are in dense features of one kernel entry.
SMO_COSTS = SmoCosts(
    working_set=1024,
    costly_working_set=384,
    whole_problem=2048,
    newton_steps=200_000,
    methods=frozenset({"single rows", "active set", "collapse", "refine", "round"}),
    read_cost=16,
    store_reused_from=64,
    store_any_from=128,
    keeps_rows=True,
    shrink_work=1e8,
    sum_error=10.0,  # two runs of 32 terms
    float32_error=0.3,
    separable_from=200,
    costly_recheck=6e7,
    cheap_rank=200,
)
# The extension's ways to compute kernel values: Accuracy in kernels/cpu/core/rows.h.
ROUNDED, SINGLE, DOUBLE, DIRECT = range(-1, 3)
_ALWAYS_CACHED = 32 << 20  # bytes that are taken without asking how many are free
# The most values, and features, in a block of roundings. Its norm costs their product.
_BLOCK_VALUES, _BLOCK_FEATURES = 1 << 22, 400
_MARGIN = 1.02  # covers the rounding of that bound itself


class CpuDualSource(StoredRows):
    has_float32 = True

    def __init__(self, kernel: Kernel, X: Matrix, cache_bytes: int) -> None:
        super().__init__(kernel, X)
        # These kernels measure a row by the sum of its absolute values.
        self._power = 2 if kernel.name in ("laplacian", "chi2") else 1
        self.radius2: float = self._store.radius**self._power
        self.depth = precision.bounding_depth(self._store.longest_row)
        self.sparse: bool = self._store.sparse
        (self._n_rows, self._n_features), self._cache_bytes = X.shape, cache_bytes
        self._source = self._module.DualSource(self._formula, self._store)

    def row_norms(self) -> np.ndarray:
        self._store.copy_norms(norms := np.empty(self._n_rows))
        return norms**self._power

    def entry_cost(self, precise: bool) -> float:
        return self._store.row_cost

    def paired(self, gamma: np.ndarray) -> None:
        return None

    def rounded(self) -> CpuRoundedSource | None:
        return CpuRoundedSource(self) if self._source.can_round else None

    def set_plan(self, plan: RoundPlan) -> None:
        n_bytes = 0 if plan.cache == "none" else self._cache_bytes
        if min(n_bytes, 8 * self._n_rows**2) > _ALWAYS_CACHED:
            # The cache changes no bit of the result, so free memory may have a say. Each thread
            # also holds a working set's kernel matrix and its factor.
            each = 8 * plan.whole_variables**2
            working = (each + max(each, plan.whole_bytes)) * self._module.max_threads()
            n_bytes = min(n_bytes, max(free_memory() - working, 0) // 2)
        self._source.set_plan(plan, n_bytes)

    def kkt_extremes(self, duals: Duals) -> KktExtremes:
        rising, falling = np.empty(duals.coef.shape), np.empty(duals.coef.shape)
        table = np.empty((4, 2 if duals.per_sign.any() else 1, len(duals.sizes)))
        arrays = duals.lower, duals.upper, duals.coef, duals.gradient, duals.per_sign
        self._module.kkt_extremes(*arrays, rising, falling, table)
        return KktExtremes(rising, falling, table[0], table[1], table[2], table[3])

    def _accuracy(self, gamma: np.ndarray, precise: bool) -> int:
        if not precise and self._power == 1:
            return SINGLE
        widest = dataclasses.replace(self._kernel, gamma=float(gamma.max()))
        single, double = safe_norms(widest, self._store.row_cost)
        if not precise and self._store.radius <= single:
            return SINGLE
        # Coefficients magnify an entry's error, so training leaves the expanded form early.
        return DOUBLE if self._store.radius <= min(double / 10_000, 1e280) else DIRECT

    def product(
        self,
        rows: Array,
        n_rows: np.ndarray,
        columns: Array,
        n_columns: np.ndarray,
        weights: Array,
        gamma: np.ndarray,
        precise: bool,
    ) -> np.ndarray:
        out = np.zeros(rows.shape)
        accuracy = self._accuracy(gamma, precise)
        self._source.product(accuracy, rows, n_rows, columns, n_columns, weights, gamma, out)
        return out

    def refined_product(
        self,
        rows: Array,
        n_rows: np.ndarray,
        columns: Array,
        n_columns: np.ndarray,
        weights: Array,
        gamma: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        base = precision.entry_error(self._kernel, 0.0, self.depth)
        at_one = precision.entry_error(Kernel("rbf", 1.0), 1.0, self.depth)
        slope = (at_one - base) * gamma
        units = np.column_stack([np.full(len(gamma), base + SMO_COSTS.sum_error), slope])
        out, bounds = np.zeros((2, *rows.shape))
        self._source.refine(rows, n_rows, columns, n_columns, weights, gamma, units, out, bounds)
        return out, bounds

    def advance(self, duals: Duals, limits: AdvanceLimits) -> np.ndarray:
        steps = np.zeros(len(duals.sizes), np.int64)
        self._source.advance(
            self._accuracy(duals.gamma, limits.precise),
            duals.rows, duals.lower, duals.upper, duals.coef, duals.gradient, duals.travel,
            duals.sizes, duals.gamma, duals.per_sign, limits.tol, limits.max_steps, steps,
        )  # fmt: skip
        return steps


class CpuRoundedSource(CpuDualSource):
    def __init__(self, exact: CpuDualSource) -> None:
        vars(self).update(vars(exact))

    def _accuracy(self, gamma: np.ndarray, precise: bool) -> int:
        return super()._accuracy(gamma, precise) if precise else ROUNDED

    def rounding_error(
        self, rows: Array, weights: Array, gamma: np.ndarray, norms: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each row y is its point plus a rest e, and the rests are the rows of E.

        Rounding x moves the sum by at most ``norms * sqrt(2 gamma) |e|``, in the kernel's own
        space. By Taylor's theorem, rounding y moves an entry k by ``2 gamma k (x - y).e``, to
        within ``gamma |e|^2``. Write 2k as 1 + t, where ``|t| <= 1``. The sum of ``w t x.e`` is at
        most ``|x| |w| ||E||``, and as rests point every way, that spectral norm is small.
        """
        from .linalg import CpuLinalg  # it imports SciPy, which most fits can do without

        count, d, moved = len(gamma), self._n_features, self._source.farthest_moved
        totals, spectral = np.zeros((count, d)), 0.0
        squares, fixed = np.zeros((2, count))
        with CpuLinalg.one_thread:  # the bound's bits must not depend on the thread count
            for ids, W in _weights_by_row(rows, weights, _BLOCK_VALUES // max(d, count, 512)):
                rests, along = np.empty((len(ids), d), np.float32), np.empty(len(ids))
                self._source.rests(ids, rests, along)  # e / moved, and y.e
                totals += W.astype(np.float32) @ rests
                squares += np.vecdot(W, W)
                fixed += np.abs(W @ along) + np.abs(W) @ (np.abs(along) + moved**2)
                for block in np.array_split(rests, -(-d // _BLOCK_FEATURES), axis=1):
                    if size := float(np.vecdot(block, block).sum(dtype=float)):
                        block /= math.sqrt(size)
                        spectral += size * precision.squared_spectral_norm(block, np, 4)
        slope = gamma * moved * (np.linalg.norm(totals, axis=1) + np.sqrt(squares * spectral))
        return _MARGIN * slope, _MARGIN * (gamma * fixed + norms * np.sqrt(2 * gamma) * moved)


def _weights_by_row(
    rows: np.ndarray, weights: np.ndarray, step: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The data rows that have a weight, `step` at a time, with each problem's weights on them."""
    problems, variables = np.nonzero(weights)
    ids, places = np.unique(rows[problems, variables], return_inverse=True)
    values = weights[problems, variables]
    for start in range(0, len(ids), step):
        part, own = ids[start : start + step], places // step == start // step
        cells = problems[own] * len(part) + places[own] - start
        yield part, np.bincount(cells, values[own], len(weights) * len(part)).reshape(-1, len(part))
