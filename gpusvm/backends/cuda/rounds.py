"""Rounds of two-level SMO, queued several at a time with all of their state on the device."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import cupy
import numpy as np

from ..protocol import Array, Kernel
from ..smo_protocol import AdvanceLimits, Duals, RoundPlan
from .operands import FLOAT32, FLOAT64, PackedMatrix, RowSelection, by_value, ceil_div
from .tiles import PackedWeights, Target, Tiles

if TYPE_CHECKING:
    from . import CudaBackend

# `ProblemState` in kernels/cuda/duals.h.
PROBLEM = np.dtype(
    [
        *[(name, np.int64) for name in ("begin", "size", "per_sign", "max_steps")],
        *[(name, np.float64) for name in ("gamma", "tol")],
        *[(name, np.int64) for name in ("working", "moved", "steps", "stalled")],
        ("gap", np.float64),
        ("level", np.float64, 2),
    ]
)
_WORDS = PROBLEM.itemsize // 8
# As in select.cu and solve.cu.
_MAX_BUCKETS, _OWN_BUCKETS, _MAX_SLICES, _OWN_VARIABLES = 4096, 8, 8, 4
# A whole problem's round ends at this share of its gap, where its gradients' rounding matters.
_WHOLE_SHARE = {4: 1e-4, 8: 1e-12}
_WHOLE_STEPS, _STEPS_PER_SLOT = 1 << 14, 4
_ASSUMED_FREE = 1 << 24


def _whole_warps(threads: int) -> int:
    return 32 * max(ceil_div(threads, 32), 1)


def _field(table: Array, name: str) -> tuple[int, int]:
    """The address and stride of one field of the problems."""
    return table.data.ptr + PROBLEM.fields[name][1], _WORDS  # type: ignore[index]


class Rounds:
    """The launches of one round, bound once to the `chosen` problems of `duals`.

    Bound launches hold addresses, so this object keeps the arrays behind them alive.
    """

    def __init__(
        self,
        backend: CudaBackend,
        kernel: Kernel,
        packed: PackedMatrix,
        duals: Duals,
        limits: AdvanceLimits,
        plan: RoundPlan,
        chosen: np.ndarray,
    ) -> None:
        self._backend, self._kernel, self._packed, self._duals = backend, kernel, packed, duals
        count, self._size = len(chosen), int(duals.sizes[chosen].max())
        # The set's matrix only steers the steps, so it may be narrower than what gradients follow.
        tuning, followed = backend.tuning, packed.engine.real
        real = FLOAT32 if backend.slow_float64 and not limits.precise else followed
        self.whole = self._size <= plan.whole_variables
        self.capacity = 8 * ceil_div(self._size, 8) if self.whole else plan.working_set
        self._share = _WHOLE_SHARE[real.itemsize] if self.whole else float(plan.round_share)

        problems = np.zeros(count, PROBLEM)
        problems["begin"] = chosen * duals.rows.shape[1]
        problems["per_sign"] = duals.per_sign[chosen]
        problems["size"] = problems["working"] = duals.sizes[chosen]
        problems["gamma"], problems["tol"] = duals.gamma[chosen], limits.tol[chosen]
        problems["max_steps"] = limits.max_steps[chosen]
        self._variables = by_value(duals.rows, duals.lower, duals.upper, duals.coef, duals.gradient)
        self._table = cupy.asarray(problems.view(np.int64).reshape(count, _WORDS))

        shape = (count, self.capacity)
        self._set_arrays = [] if self.whole else [cupy.empty(shape, np.int32) for _ in range(2)]
        self._stamps = None if self.whole else cupy.zeros(duals.rows.shape, np.int32)
        self._moved_rows, self._changes = cupy.empty(shape, np.int32), cupy.empty(shape, followed)

        # The problems take turns with the scratch, which changes none of their arithmetic.
        gram_bytes, allowed = self.capacity**2 * real.itemsize, tuning.gram_bytes
        if count * gram_bytes > _ASSUMED_FREE:
            allowed = min(allowed, backend.free_memory() // 2)
        group = ceil_div(count, ceil_div(count, max(allowed // gram_bytes, 1)))
        self._grams = cupy.empty((group, self.capacity, self.capacity), real)
        self._solves = [self._bind_solve(slice(p, p + group)) for p in range(0, count, group)]
        self._update, partials = self._bind_update()
        self._find_candidates, self._choose = self._bind_selection(partials)
        self._round = 0
        self._select()

    def queue(self) -> None:
        """Queue one round. It does nothing for a problem that has stopped."""
        grams_stay = self.whole and len(self._solves) == 1 and self._round > 1
        for fill_grams, solve in self._solves:
            if not grams_stay:
                fill_grams()
            solve()
        self._update()
        self._select()

    def problems(self) -> np.ndarray:
        """The problems' state, once the queued rounds have run."""
        return np.asarray(self._table.get()).view(PROBLEM)[:, 0]

    def _select(self) -> None:
        self._round += 1
        self._find_candidates()
        self._choose(self._round)

    def _all_rows(self, table: Array, size: int, count: str) -> RowSelection:
        """Each problem's own rows, as many as its field `count` says."""
        return RowSelection(
            size, *_field(table, count), _field(table, "begin")[0], 0, self._duals.rows
        )

    def _sets(self, group: slice) -> np.ndarray:
        arrays = [None, None] if self.whole else [array[group] for array in self._set_arrays]
        return by_value(*arrays, self.capacity)

    def _bind_solve(self, group: slice) -> tuple[Callable[[], None], Callable[[], None]]:
        backend, capacity, table = self._backend, self.capacity, self._table[group]
        count, real = len(table), self._grams.dtype
        rows = self._all_rows(table, capacity, "working")
        if not self.whole:
            rows = replace(rows, begins=None, stride=capacity, rows=self._set_arrays[1][group])
        tiles = Tiles(backend, self._kernel, self._packed, (count, capacity, capacity), 0, real)
        target = Target(self._grams, capacity**2, capacity)
        gammas = _field(table, "gamma")
        fill_grams = tiles.bind(self._packed, rows, rows, count, gammas=gammas, target=target)
        solve = functools.partial(
            backend.module("solve.cu", REAL=real).launch,
            *("solve", count, _whole_warps(capacity // _OWN_VARIABLES)),
            *(self._variables, table, self._sets(group), self._grams),
            self._share,
            _WHOLE_STEPS if self.whole else _STEPS_PER_SLOT * capacity,
            *(self._moved_rows[group], self._changes[group], int(self._changes.dtype == FLOAT64)),
            self._duals.travel,
            shared=16 * capacity,
        )
        return fill_grams, solve

    def _bind_update(self) -> tuple[Callable[[], None], np.ndarray]:
        table, size = self._table, self._size
        count = len(table)
        tiles = Tiles(self._backend, self._kernel, self._packed, (count, size, self.capacity), 1)
        sums = self._sums = cupy.empty(count * size * tiles.sums_per_row, FLOAT64)
        rows = self._all_rows(table, size, "size")
        capacity = self.capacity
        moved = RowSelection(
            capacity, *_field(table, "moved"), stride=capacity, rows=self._moved_rows
        )
        gammas, changes = _field(table, "gamma"), PackedWeights(self._changes, self._changes.size)
        partials = tiles.partials(sums, size)
        update = tiles.bind(
            self._packed, rows, moved, count, gammas=gammas, weights=changes, partials=partials
        )
        return update, partials

    def _bind_selection(
        self, partials: np.ndarray
    ) -> tuple[Callable[[], None], Callable[[int], None]]:
        count, lists = len(self._table), 4 if self._duals.per_sign.any() else 2
        # A whole problem needs only its gap.
        buckets = 32 if self.whole else min(_whole_warps(self._size), _MAX_BUCKETS)
        slices = min(ceil_div(self._size, 4 * buckets), _MAX_SLICES)
        self._candidates = [cupy.empty((count, lists, buckets), t) for t in (FLOAT64, np.int32)]
        candidates = by_value(*self._candidates, lists, buckets)
        launch = self._backend.module("select.cu").launch
        state = self._variables, self._table
        find_candidates = functools.partial(
            launch,
            "find_candidates",
            count * buckets // 32,
            32 * slices,
            *state,
            partials,
            candidates,
        )
        choose = functools.partial(
            launch,
            *("choose", count, _whole_warps(buckets // _OWN_BUCKETS)),
            *(*state, candidates, self._sets(slice(None)), self._stamps),
        )
        return find_candidates, choose
