"""Plans and launches the tile kernel of kernels/cuda/tiles.cu."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import cupy
import numpy as np

from ..protocol import Array, Kernel
from .operands import CHUNK_BYTES, FLOAT64, Engine, Method, Packed, Subset, by_value, ceil_div
from .packing import launch_pass
from .tuning import Tiling, Tuning

if TYPE_CHECKING:
    from . import CudaBackend

# Columns of V in one pass over K. These widths are free of bank conflicts.
WEIGHT_WIDTHS = (1, 2, 6, 10, 14)
_REGISTERS = 1 << 16
_OTHER_REGISTERS = 96  # what a thread needs beside its tile and its sums
_LEAST_STEPS = 4  # a shorter block spends its time starting up


def weight_passes(n_weights: int) -> tuple[int, int]:
    """How many passes take `n_weights` columns of V, and the width of each."""
    passes = ceil_div(n_weights, WEIGHT_WIDTHS[-1])
    return passes, next(width for width in WEIGHT_WIDTHS if width * passes >= n_weights)


def preferred_tiling(tuning: Tuning, method: Method, wide: bool) -> Tiling:
    if method == Method.SPLIT_HALVES:
        return tuning.halves_wide if wide else tuning.halves_narrow
    if method == Method.DOUBLE_MMA:
        return tuning.double_wide if wide else tuning.double_narrow
    return {Method.SPARSE: tuning.sparse, Method.LOOKUP: tuning.lookup}.get(method, tuning.plain)


@functools.cache
def fit_tiling(tiling: Tiling, engine: Engine, width: int, shared_limit: int) -> tuple[Tiling, int]:
    """`tiling` within the card's shared memory and registers, and its shared bytes."""
    threads, size, sums = 32 * tiling.warps, engine.real.itemsize, max(width, 1)
    tiles = threads + tiling.columns if engine.method <= Method.DIFFERENCES else 2
    stage = CHUNK_BYTES * (tiles + ceil_div(tiling.columns * (2 + sums) * size, CHUNK_BYTES))
    stages = min(tiling.stages, (shared_limit - 4 * threads) // stage)
    registers = (tiling.columns + 4 * sums) * size // 4 + _OTHER_REGISTERS
    blocks = max(min(tiling.blocks, _REGISTERS // (threads * registers)), 1)
    return Tiling(tiling.warps, tiling.columns, stages, blocks), stages * stage + 4 * threads


def tile_macros(
    kind: int, engine: Engine, stored: np.dtype, width: int, n_features: int, tiling: Tiling
) -> dict[str, Any]:
    single_chunk = engine.method == Method.SPLIT_HALVES and n_features <= 32
    return {
        "KIND": 0 if engine.method == Method.LOOKUP else kind,
        "METHOD": engine.method,
        "REAL": engine.real,
        "STORED": stored,
        "WEIGHTS": width,
        "STEPS": 1 + (n_features > 16) if single_chunk else 0,
        "WARPS": tiling.warps,
        "COLUMNS": tiling.columns,
        "STAGES": tiling.stages,
        "BLOCKS": tiling.blocks,
    }


class Target(NamedTuple):
    """Where entry (problem, row, column) of a result goes, from the first element of `array`."""

    array: Array
    problem_stride: int
    row_stride: int
    scatter: Array | None = None


class Tiles:
    """One shape of launch: `problems` blocks of K, each at most `n_rows` by `n_columns`.

    With `n_weights` it multiplies them into that many columns of V; without, it stores them.
    """

    def __init__(
        self,
        backend: CudaBackend,
        kernel: Kernel,
        y: Packed,
        shape: tuple[int, int, int],
        n_weights: int = 0,
        stored: np.dtype | None = None,
    ) -> None:
        problems, n_rows, n_columns = shape
        tuning, engine = backend.tuning, y.engine
        self._backend, self._kernel, self._y, self._n_weights = backend, kernel, y, n_weights
        self._passes, self._width = weight_passes(n_weights) if n_weights else (1, 0)

        chunks = y.stride // CHUNK_BYTES if engine.method <= Method.DIFFERENCES else 1
        large = n_rows >= 256 and problems * n_rows * n_columns >= tuning.wide_entries
        for wide in (large and chunks >= tuning.wide_chunks, False):
            wanted = preferred_tiling(tuning, engine.method, wide)
            tiling, self._shared = fit_tiling(wanted, engine, self._width, backend.shared_limit)
            if tiling.stages >= min(wanted.stages, 3):
                break
        self._threads = 32 * tiling.warps
        stored = engine.real if stored is None else stored
        macros = tile_macros(kernel.code, engine, stored, self._width, y.n_features, tiling)
        self._module = backend.module("tiles.cu", **macros)

        row_blocks = max(problems * ceil_div(n_rows, self._threads) * self._passes, 1)
        splits = ceil_div(tuning.waves * backend.multiprocessors, row_blocks)
        splits = max(splits, tuning.wide_splits if wide else 1)
        slab_tiles = ceil_div(n_columns, splits * tiling.columns)
        self._slab = max(slab_tiles, ceil_div(_LEAST_STEPS, chunks)) * tiling.columns
        self._splits = max(ceil_div(n_columns, self._slab), 1)
        self.sums_per_row = self._splits * self._passes * self._width

    def partials(self, sums: Array | None, n_rows: int) -> np.ndarray:
        """The struct for `sums_per_row` doubles for each row of each problem."""
        return by_value(sums, self._splits, self._slab, n_rows, self._passes * self._width)

    def bind(
        self,
        x: Packed,
        rows: Subset,
        columns: Subset,
        problems: int,
        *,
        gammas: tuple[Any, int] = (None, 0),
        weights: Array | None = None,
        sums: Array | None = None,
        target: Target | None = None,
    ) -> functools.partial[None]:
        """A launch, ready to repeat, that fills `sums` from `weights` or else stores in `target`.

        `gammas` is a pointer and a stride. `weights` is shaped (passes, columns, width).
        """
        kernel = self._kernel
        blocks = problems * ceil_div(rows.size, self._threads) * self._splits
        formula = by_value(
            *gammas, float(kernel.gamma), float(kernel.coef0), kernel.degree, self._y.n_features
        )
        return functools.partial(
            self._module.launch,
            "kernel_tiles",
            (blocks, self._passes),
            self._threads,
            *(x.struct, by_value(*rows), self._y.struct, by_value(*columns), formula),
            weights,
            0 if weights is None else weights.size // self._passes,
            self.partials(sums, rows.size),
            by_value(*(target or Target(None, 0, 0))),
            shared=self._shared,
        )

    def multiply(
        self,
        x: Packed,
        rows: Subset,
        columns: Subset,
        problems: int,
        weights: Array,
        target: Target,
        gammas: tuple[Any, int] = (None, 0),
    ) -> None:
        """Write each problem's ``K @ weights`` to `target`, for the rows that it has."""
        sums = cupy.empty(problems * rows.size * self.sums_per_row, FLOAT64)
        self.bind(x, rows, columns, problems, gammas=gammas, weights=weights, sums=sums)()
        launch_pass(
            self._backend,
            "collect_sums",
            problems * rows.size * self._n_weights,
            *(self.partials(sums, rows.size), by_value(*rows), by_value(*columns)),
            *(problems, self._n_weights, by_value(*target), int(target.array.dtype == FLOAT64)),
        )
