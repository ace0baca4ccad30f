"""Plans and launches the tile kernel of kernels/cuda/tiles.cu."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import cupy
import numpy as np

from ..protocol import Array, Kernel
from .operands import (
    CHUNK_BYTES,
    FLOAT64,
    PAIR,
    Method,
    PackedMatrix,
    RowSelection,
    Struct,
    by_value,
    ceil_div,
)
from .packing import launch_pass
from .variants import GpuLimits, Variant, formula_of, weight_passes, with_tiling

if TYPE_CHECKING:
    from . import CudaBackend

# The fewest chunks that a block works through, and enough to hide its start, which takes about two.
_LEAST_STEPS, _GOOD_STEPS = 4, 16


class PackedWeights:
    """Columns of V for so many `positions`, laid out for the kernel as sums.h says.

    If they are split in halves, `largest` is the largest magnitude in each segment and column.
    """

    def __init__(self, data: Array, positions: int, largest: Array | None = None) -> None:
        self._data, self.largest, self.struct = data, largest, by_value(data, positions)


class Target(NamedTuple):
    """Where entry (problem, row, column) of a result goes, from the first element of `array`."""

    array: Array
    problem_stride: int
    row_stride: int
    scatter: Array | None = None


_NO_TARGET, _NO_WEIGHTS = by_value(*Target(None, 0, 0)), PackedWeights(None, 0)


class Tiles:
    """One shape of launch: `problems` blocks of K, each at most `n_rows` by `n_columns`.

    With `n_weights` it multiplies them into that many columns of V; without, it stores them.
    """

    def __init__(
        self,
        backend: CudaBackend,
        kernel: Kernel,
        y: PackedMatrix,
        shape: tuple[int, int, int],
        n_weights: int = 0,
        stored: np.dtype | None = None,
        split_weights: bool = False,
    ) -> None:
        problems, n_rows, n_columns = shape
        tuning, engine = backend.tuning, y.engine
        self._backend, self._y, self._n_weights = backend, y, n_weights
        self._constants = float(kernel.gamma), float(kernel.coef0), kernel.degree, y.n_features
        self._formula = by_value(None, 0, *self._constants)
        self._passes, self._width = weight_passes(n_weights, split_weights) if n_weights else (1, 0)

        chunks = y.stride // CHUNK_BYTES if engine.method <= Method.DIFFERENCES else 1
        entries = problems * n_rows * n_columns
        wide = n_rows >= 256 and entries >= tuning.wide_entries and chunks >= tuning.wide_chunks
        groups = backend.has_warpgroups and n_rows >= 128 and entries * chunks >= tuning.group_work
        steps = max(ceil_div(y.n_features, 16), 1) if engine.method.on_halves and chunks == 1 else 0
        stored = (FLOAT64 if engine.real == PAIR else engine.real) if stored is None else stored
        formula = formula_of(kernel, engine.method)
        variant = Variant(formula, engine, stored, self._width, split_weights, steps)
        variant = with_tiling(
            variant, wide, groups, tuning, GpuLimits(backend.arch, backend.shared_limit)
        )
        self._variant, tiling = variant, variant.tiling
        self._rows, self._threads = 32 * tiling.warps, 32 * (tiling.warps + tiling.copy_warps)
        self._shared = variant.shared_bytes()
        self._module = backend.module("tiles.cu", **variant.macros())

        row_blocks = max(problems * ceil_div(n_rows, self._rows) * self._passes, 1)

        def tiles_in_slab(blocks_each: int, least_splits: int = 1) -> int:
            splits = ceil_div(blocks_each * backend.multiprocessors, row_blocks)
            return ceil_div(n_columns, max(splits, least_splits, 1) * tiling.columns)

        # Many blocks even out the load. Blocks under _GOOD_STEPS are used only to fill the GPU.
        balanced = tiles_in_slab(tuning.waves, min(tuning.wide_splits, chunks // 3) if wide else 1)
        filling = min(tiles_in_slab(tiling.blocks), ceil_div(_GOOD_STEPS, chunks))
        self._slab = max(balanced, filling, ceil_div(_LEAST_STEPS, chunks)) * tiling.columns
        self._splits = max(ceil_div(n_columns, self._slab), 1)
        self.sums_per_row = self._splits * self._passes * self._width

    def partials(self, sums: Array | None, n_rows: int) -> Struct:
        """The `Partials` of operands.h; `sums` has `sums_per_row` doubles for each row."""
        return by_value(sums, self._splits, self._slab, n_rows, self._passes * self._width)

    def bind(
        self,
        x: PackedMatrix,
        rows: RowSelection,
        columns: RowSelection,
        problems: int,
        *,
        gammas: tuple[Any, int] | None = None,
        weights: PackedWeights = _NO_WEIGHTS,
        partials: Struct | None = None,
        target: Target | None = None,
    ) -> functools.partial[None]:
        """A launch, ready to repeat, that fills `partials` from `weights` or else `target` from K.

        `gammas` is a pointer and a stride.
        """
        return functools.partial(
            self._module.launch,
            "kernel_tiles",
            (problems * ceil_div(rows.size, self._rows) * self._splits, self._passes),
            self._threads,
            *(x.struct, rows.struct, self._y.struct, columns.struct),
            self._formula if gammas is None else by_value(*gammas, *self._constants),
            weights.struct,
            self.partials(None, rows.size) if partials is None else partials,
            _NO_TARGET if target is None else by_value(*target),
            shared=self._shared,
        )

    def multiply(
        self,
        x: PackedMatrix,
        rows: RowSelection,
        columns: RowSelection,
        problems: int,
        weights: PackedWeights,
        target: Target,
        gammas: tuple[Any, int] | None = None,
    ) -> None:
        """Write each problem's ``K @ weights`` to `target`, for the rows that it has."""
        sums = cupy.empty(problems * rows.size * self.sums_per_row, FLOAT64)
        partials = self.partials(sums, rows.size)
        self.bind(x, rows, columns, problems, gammas=gammas, weights=weights, partials=partials)()
        launch_pass(
            self._backend,
            "collect_sums",
            problems * rows.size * self._n_weights,
            *(partials, rows.struct, columns.struct, problems, self._n_weights, weights.largest),
            *(by_value(*target), int(target.array.dtype == FLOAT64)),
        )
