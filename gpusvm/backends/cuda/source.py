"""Training rows on the device: kernel products for any batch, and SMO rounds over them."""

from __future__ import annotations

import copy
import math
from dataclasses import replace
from typing import TYPE_CHECKING

import cupy
import numpy as np

from ..precision import bounding_depth
from ..protocol import Array, Kernel, Matrix
from ..smo_protocol import AdvanceLimits, Duals, KktExtremes, RoundPlan, SmoCosts
from .operands import (
    CHUNK_BYTES,
    FLOAT64,
    Engine,
    Method,
    PackedMatrix,
    RawMatrix,
    RowSelection,
    by_value,
    ceil_div,
)
from .packing import as_dense, converted, largest_magnitudes
from .rounds import Rounds
from .summaries import THREADS, span_for
from .tiles import PackedWeights, Target, Tiles
from .tuning import Tuning
from .vectors import Vectors

if TYPE_CHECKING:
    from . import CudaBackend

# Work is counted in the time that tensor cores take for 32 features of one entry, estimated
# from instruction rates: a data-centre GPU should do about 2e12 of these a second.
_CHUNK_WORK = {
    Method.SPLIT_HALVES: 1,
    Method.DOUBLE_MMA: 2,
    Method.PRODUCTS: 4,
    Method.DIFFERENCES: 8,
}
_LOOKUP_WORK, _WORK_PER_STORED = 8, 6
# No more than this is queued at once, so that Ctrl-C is noticed in time.
_WORK_PER_CHECK = 2e10
_CHECKS_PER_CALL = 32


def smo_costs(tuning: Tuning) -> SmoCosts:
    """Estimated from instruction rates, in the unit of work above."""
    return SmoCosts(
        working_set=tuning.working_set,
        costly_working_set=tuning.working_set,
        whole_problem=tuning.whole_problem,
        newton_steps=10_000,
        round_share=tuning.round_shrink,
        read_cost=_LOOKUP_WORK,
        store_reused_from=3 * _LOOKUP_WORK,
        store_any_from=3 * _LOOKUP_WORK,
        shrink_work=2e10,
        sum_error=36.0,  # runs of 128 terms
        float32_error=0.03,
        costly_recheck=2e10,
        quick_float32=True,
    )


class CudaDualSource:
    def __init__(self, backend: CudaBackend, kernel: Kernel, X: Matrix, cache_bytes: int) -> None:
        self._backend, self._kernel, self._n_rows = backend, kernel, X.shape[0]
        self._cache_bytes, self._in_pairs = cache_bytes, False
        self._vectors: Vectors | None = None
        self._last_used: PackedMatrix | None = None
        # The whole kernel matrix, and the engine and gamma that it stands in for.
        self._stored: PackedMatrix | None = None
        self._stored_for: tuple[Engine, float] | None = None
        if kernel.name == "precomputed":
            K = as_dense(backend, RawMatrix.of(X)).data
            self._stored = PackedMatrix.stored(K, FLOAT64)
            self.radius2 = largest_magnitudes(backend, K, RowSelection(len(K)), len(K) + 1).item()
        else:
            self._vectors = Vectors(backend, kernel, RawMatrix.of(X))
            self.radius2 = self._vectors.radius2
        self.sparse = self._vectors is not None and self._vectors.matrix.sparse
        self.has_float32 = self._vectors.has_float32 if self._vectors else backend.slow_float64
        self.depth = 1
        if self._vectors is not None and self.has_float32:
            in_runs = 0 if self.sparse else bounding_depth(X.shape[1])
            self.depth = max(self._vectors.float32_depth, in_runs)

    def row_norms(self) -> Array:
        packed = self._last_used
        with self._backend.device:
            if packed is None or self.sparse:
                return cupy.full(self._n_rows, self.radius2)
            return cupy.minimum(packed.terms(self._n_rows)[:, 0].astype(FLOAT64), self.radius2)

    def entry_cost(self, precise: bool) -> float:
        if self._vectors is None:
            return _LOOKUP_WORK
        return self._entry_work(
            self._vectors.training_engine(np.array([self._kernel.gamma]), precise)
        )

    def paired(self, gamma: np.ndarray) -> tuple[CudaDualSource, float] | None:
        vectors = self._vectors
        error = max(map(vectors.paired_error, (gamma.min(), gamma.max()))) if vectors else math.inf
        if error == math.inf:
            return None
        twin = copy.copy(self)
        twin._in_pairs, twin._stored, twin._stored_for = True, None, None
        return twin, error

    def set_plan(self, plan: RoundPlan) -> None:
        self._plan = plan

    def kkt_extremes(self, duals: Duals) -> KktExtremes:
        (problems, width), backend = duals.coef.shape, self._backend
        groups, span = 2 if duals.per_sign.any() else 1, span_for(width)
        with backend.device:
            second = None
            if groups == 2:
                second = (duals.lower < 0) & backend.asarray(duals.per_sign[:, None])
            rising, falling = cupy.empty((2, problems, width))
            table = cupy.empty((groups, problems, ceil_div(width, span), 4))
            arrays = duals.lower, duals.upper, duals.coef, duals.gradient
            contiguous = [cupy.ascontiguousarray(array, FLOAT64) for array in arrays]
            backend.module("summaries.cu").launch(
                *("find_kkt_extremes", (problems * table.shape[2], groups), THREADS),
                *(by_value(None, *contiguous), second, width, span, rising, falling, table),
            )
            least, negated_most, total, count = np.moveaxis(table.get(), -1, 0)
        ends = least.min(axis=-1), -negated_most.min(axis=-1)
        return KktExtremes(rising, falling, *ends, total.sum(axis=-1), count.sum(axis=-1))

    def product(
        self,
        rows: Array,
        n_rows: np.ndarray,
        columns: Array,
        n_columns: np.ndarray,
        weights: Array,
        gamma: np.ndarray,
        precise: bool,
    ) -> Array:
        with self._backend.device:
            out = cupy.zeros(rows.shape, FLOAT64)
            if not (n_rows.any() and n_columns.any()):
                return out
            if self._in_pairs and self._vectors is not None:
                packed = self._vectors.packed(self._vectors.paired_engine)
            else:
                packed = self._packed(gamma, precise)
            words = [n_rows, n_columns, np.array(gamma, FLOAT64).view(np.int64)]
            row_counts, column_counts, gammas = cupy.asarray(np.array(words, np.int64))
            rows, columns = (cupy.ascontiguousarray(side, np.int32) for side in (rows, columns))
            left = RowSelection(int(n_rows.max()), row_counts, 1, None, rows.shape[1], rows)
            right = RowSelection(
                int(n_columns.max()), column_counts, 1, None, columns.shape[1], columns
            )
            flat = PackedWeights(
                converted(self._backend, weights, packed.engine.real), weights.size
            )
            tiles = Tiles(self._backend, self._kernel, packed, (len(out), left.size, right.size), 1)
            target = Target(out, out.shape[1], 1)
            tiles.multiply(packed, left, right, len(out), flat, target, (gammas, 1))
            return out

    def advance(self, duals: Duals, limits: AdvanceLimits) -> np.ndarray:
        steps = np.zeros(len(duals.sizes), np.int64)
        chosen = np.flatnonzero((limits.max_steps > 0) & (duals.sizes > 0))
        if len(chosen) == 0:
            return steps
        with self._backend.device:
            packed = self._store_if_it_pays(
                duals.sizes[chosen], duals.gamma[chosen], limits.precise
            )
            duals.rows = cupy.ascontiguousarray(duals.rows, np.int32)
            for name in ("lower", "upper", "coef", "gradient", "travel"):
                setattr(duals, name, cupy.ascontiguousarray(getattr(duals, name), FLOAT64))
            rounds = Rounds(self._backend, self._kernel, packed, duals, limits, self._plan, chosen)
            work_per_row = self._entry_work(packed.engine) * rounds.capacity / 2
            steps[chosen] = self._run(rounds, work_per_row * duals.sizes[chosen])
        return steps

    def _run(self, rounds: Rounds, round_work: np.ndarray) -> np.ndarray:
        """Run rounds until the problems stop or the caller can make them cheaper; count steps."""
        most = 1 if rounds.whole else self._backend.tuning.rounds_per_check
        shrink_work = self._plan.shrink_work if self._plan.shrink_rows < math.inf else math.inf
        running, work, done = np.ones(len(round_work), bool), 0.0, 0
        for _ in range(_CHECKS_PER_CALL):
            queued = min(max(int(_WORK_PER_CHECK / round_work[running].sum()), 1), most)
            for _ in range(queued):
                rounds.queue()
            work, done = work + queued * round_work[running].sum(), done + queued
            problems = rounds.problems()
            running = problems["working"] > 0
            # A stopped problem still costs its empty blocks, until the next call leaves it out.
            idle = round_work[~running].sum() > max(round_work[running].sum(), self._plan.idle_work)
            cheaper = idle or work >= shrink_work
            if not running.any() or (cheaper and done >= self._plan.least_rounds):
                break
        return problems["steps"]

    def _packed(self, gamma: np.ndarray, precise: bool) -> PackedMatrix:
        if self._vectors is not None:
            engine = self._vectors.training_engine(gamma, precise)
            if self._stored_for != (engine, gamma[0]) or (gamma != gamma[0]).any():
                self._last_used = self._vectors.packed(engine)
                return self._last_used
        assert self._stored is not None
        return self._stored

    def _entry_work(self, engine: Engine) -> float:
        if self._vectors is None or engine.method == Method.LOOKUP:
            return _LOOKUP_WORK
        X = self._vectors.matrix
        if engine.method == Method.SPARSE:
            return _WORK_PER_STORED * (1 + X.data.size / self._n_rows)
        return _CHUNK_WORK[engine.method] * (1 + engine.row_bytes(X.n_features) / CHUNK_BYTES)

    def _store_if_it_pays(
        self, sizes: np.ndarray, gamma: np.ndarray, precise: bool
    ) -> PackedMatrix:
        """Keep the whole kernel matrix if the plan caches and the batch will use most of them."""
        n, packed = self._n_rows, self._packed(gamma, precise)
        if (
            self._plan.cache == "none"
            or packed is self._stored
            or n * n * packed.engine.real.itemsize > self._cache_bytes
            or 2 * np.square(sizes, dtype=float).sum() < n * n
            or (gamma != gamma[0]).any()
        ):
            return packed
        self._stored = self._stored_for = None
        K = cupy.empty((n, n), packed.engine.real)
        tiles = Tiles(self._backend, replace(self._kernel, gamma=gamma[0]), packed, (1, n, n))
        tiles.bind(packed, RowSelection(n), RowSelection(n), 1, target=Target(K, 0, n))()
        self._stored, self._stored_for = PackedMatrix.stored(K, K.dtype), (packed.engine, gamma[0])
        return self._stored
