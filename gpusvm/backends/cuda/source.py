"""Training rows on the device: kernel products for any batch, and SMO rounds over them."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import cupy
import numpy as np

from ..protocol import Array, Duals, Effort, Kernel, Matrix
from .operands import CHUNK_BYTES, FLOAT64, Engine, Method, PackedMatrix, RawMatrix, RowSelection
from .packing import as_dense, largest_magnitudes
from .rounds import Rounds
from .tiles import PackedWeights, Target, Tiles
from .vectors import Vectors

if TYPE_CHECKING:
    from . import CudaBackend

# Work is counted in the time that tensor cores take for 32 features of one entry, estimated
# from instruction rates: a data-centre card should do about 2e12 of these a second.
_CHUNK_WORK = {
    Method.SPLIT_HALVES: 1,
    Method.DOUBLE_MMA: 2,
    Method.PRODUCTS: 4,
    Method.DIFFERENCES: 8,
}
_LOOKUP_WORK, _WORK_PER_STORED = 8, 6
# After this much, it is worth the caller's while to look for settled variables.
_WORK_BEFORE_SHRINKING = 2e10
# No more than this is queued at once, so that Ctrl-C is noticed in time.
_WORK_PER_CHECK = 2e10
_IDLE_WORK = 2e8
# A call starts without the last working set, which slows its first rounds.
_LEAST_ROUNDS, _CHECKS_PER_CALL = 16, 32


class CudaDualSource:
    patience = 10_000

    def __init__(self, backend: CudaBackend, kernel: Kernel, X: Matrix, cache_bytes: int) -> None:
        self._backend, self._kernel, self._n_rows = backend, kernel, X.shape[0]
        self._cache_bytes = cache_bytes
        self._vectors: Vectors | None = None
        # The whole kernel matrix, and the engine and gamma that it stands in for.
        self._stored: PackedMatrix | None = None
        self._stored_for: tuple[Engine, float] | None = None
        if kernel.name == "precomputed":
            K = as_dense(backend, RawMatrix.of(X)).data
            self._stored = PackedMatrix.stored(K)
            self.radius2 = largest_magnitudes(backend, K, RowSelection(len(K)), len(K) + 1).item()
        else:
            self._vectors = Vectors(backend, kernel, RawMatrix.of(X))
            self.radius2 = self._vectors.radius2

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
            packed = self._packed(gamma, precise)
            words = [n_rows, n_columns, np.array(gamma, FLOAT64).view(np.int64)]
            row_counts, column_counts, gammas = cupy.asarray(np.array(words, np.int64))
            rows, columns = (cupy.ascontiguousarray(side, np.int32) for side in (rows, columns))
            left = RowSelection(int(n_rows.max()), row_counts, 1, None, rows.shape[1], rows)
            right = RowSelection(
                int(n_columns.max()), column_counts, 1, None, columns.shape[1], columns
            )
            flat = PackedWeights(cupy.ascontiguousarray(weights, packed.engine.real), weights.size)
            tiles = Tiles(self._backend, self._kernel, packed, (len(out), left.size, right.size), 1)
            target = Target(out, out.shape[1], 1)
            tiles.multiply(packed, left, right, len(out), flat, target, (gammas, 1))
            return out

    def advance(self, duals: Duals, effort: Effort) -> np.ndarray:
        steps = np.zeros(len(duals.sizes), np.int64)
        chosen = np.flatnonzero((effort.max_steps > 0) & (duals.sizes > 0))
        if len(chosen) == 0:
            return steps
        with self._backend.device:
            packed = self._store_if_it_pays(duals.sizes[chosen], duals.gamma[chosen], effort)
            duals.rows = cupy.ascontiguousarray(duals.rows, np.int32)
            for name in ("lower", "upper", "coef", "gradient"):
                setattr(duals, name, cupy.ascontiguousarray(getattr(duals, name), FLOAT64))
            rounds = Rounds(self._backend, self._kernel, packed, duals, effort, chosen)
            work_per_row = self._entry_work(packed) * rounds.capacity / 2
            steps[chosen] = self._run(rounds, work_per_row * duals.sizes[chosen], effort.shrinking)
        return steps

    def _run(self, rounds: Rounds, round_work: np.ndarray, shrinking: bool) -> np.ndarray:
        """Run rounds until the problems stop or the caller can make them cheaper; count steps."""
        most = 1 if rounds.whole else self._backend.tuning.rounds_per_check
        running, work, done = np.ones(len(round_work), bool), 0.0, 0
        for _ in range(_CHECKS_PER_CALL):
            queued = min(max(int(_WORK_PER_CHECK / round_work[running].sum()), 1), most)
            for _ in range(queued):
                rounds.queue()
            work, done = work + queued * round_work[running].sum(), done + queued
            problems = rounds.problems()
            running = problems["working"] > 0
            # A stopped problem still costs its empty blocks, until the next call leaves it out.
            idle = round_work[~running].sum() > max(round_work[running].sum(), _IDLE_WORK)
            cheaper = idle or (shrinking and work >= _WORK_BEFORE_SHRINKING)
            if not running.any() or (cheaper and done >= _LEAST_ROUNDS):
                break
        return problems["steps"]

    def _packed(self, gamma: np.ndarray, precise: bool) -> PackedMatrix:
        if self._vectors is not None:
            engine = self._vectors.training_engine(gamma, precise)
            if self._stored_for != (engine, gamma[0]) or (gamma != gamma[0]).any():
                return self._vectors.packed(engine)
        assert self._stored is not None
        return self._stored

    def _entry_work(self, packed: PackedMatrix) -> float:
        method = packed.engine.method
        if method == Method.LOOKUP:
            return _LOOKUP_WORK
        if method == Method.SPARSE:
            return _WORK_PER_STORED * (1 + packed.data.size / self._n_rows)
        return _CHUNK_WORK[method] * (1 + packed.stride / CHUNK_BYTES)

    def _store_if_it_pays(
        self, sizes: np.ndarray, gamma: np.ndarray, effort: Effort
    ) -> PackedMatrix:
        """Keep the whole kernel matrix if entries are dear and the batch will use most of them."""
        n, packed = self._n_rows, self._packed(gamma, effort.precise)
        if (
            self._entry_work(packed) < 3 * _LOOKUP_WORK
            or n * n * packed.engine.real.itemsize > self._cache_bytes
            or 2 * np.square(sizes, dtype=float).sum() < n * n
            or (gamma != gamma[0]).any()
        ):
            return packed
        self._stored = self._stored_for = None
        K = cupy.empty((n, n), packed.engine.real)
        tiles = Tiles(self._backend, replace(self._kernel, gamma=gamma[0]), packed, (1, n, n))
        tiles.bind(packed, RowSelection(n), RowSelection(n), 1, target=Target(K, 0, n))()
        self._stored, self._stored_for = PackedMatrix.stored(K), (packed.engine, gamma[0])
        return self._stored
