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
    Engine,
    Method,
    Packed,
    Struct,
    Subset,
    by_value,
    ceil_div,
)
from .packing import launch_pass
from .tuning import Tiling, Tuning

if TYPE_CHECKING:
    from . import CudaBackend

# Columns of V in one pass over K, plain or split. These widths are free of bank conflicts.
WEIGHT_WIDTHS = {False: (1, 2, 6, 10, 14), True: (8, 16, 24, 32)}
_REGISTERS, _JOB_BYTES = 1 << 16, 40
# What a thread can spend on its tile and further columns of sums, and what it needs besides.
_TILE_REGISTERS, _OTHER_REGISTERS = 128, 92
# Chunks for a block to work through. Starting it takes about as long as two.
_LEAST_STEPS, _GOOD_STEPS = 4, 16


class Weights:
    """Columns of V for so many `positions`, laid out for the kernel as sums.h says.

    If they are split in halves, `largest` has each segment's and column's, before scaling.
    """

    def __init__(self, data: Array, positions: int, largest: Array | None = None) -> None:
        self._data, self.largest, self.struct = data, largest, by_value(data, positions)


def weight_passes(n_weights: int, split: bool) -> tuple[int, int]:
    """How many passes take `n_weights` columns of V, and the width of each."""
    widths = WEIGHT_WIDTHS[split]
    passes = ceil_div(n_weights, widths[-1])
    return passes, next(width for width in widths if width * passes >= n_weights)


class Variant(NamedTuple):
    """One compilation of the tile kernel."""

    formula: tuple[int, int]  # the kernel's code, and its degree if that is compiled in
    engine: Engine
    stored: np.dtype
    width: int  # columns of V in a pass, or 0 to store K
    split_weights: bool
    steps: int  # for split halves in one chunk, their 16-feature steps; otherwise 0
    tiling: Tiling = Tiling(0, 0, 0, 0)

    def macros(self) -> dict[str, Any]:
        tiling = {name.upper(): value for name, value in vars(self.tiling).items()}
        method, real = self.engine
        return tiling | {
            "KIND": self.formula[0],
            "DEGREE": self.formula[1],
            "METHOD": method,
            "REAL": real,
            "STORED": self.stored,
            "WEIGHTS": self.width,
            "SPLIT_WEIGHTS": self.split_weights,
            "STEPS": self.steps,
        }

    def shared_bytes(self) -> int:
        """The size of `Shared` in tile_job.h."""
        tiling, size = self.tiling, self.engine.real.itemsize
        rows, lines = 32 * tiling.warps, 1
        if self.engine.method <= Method.DIFFERENCES:
            lines = tiling.columns + (0 if self.steps else rows)
        several_chunks = self.engine.method == Method.SPLIT_HALVES and not self.steps
        in_flight = ceil_div(tiling.stages, 2) if several_chunks else tiling.stages
        total = (tiling.stages * lines + (rows if self.steps else 1)) * CHUNK_BYTES
        total += in_flight * tiling.columns * (2 + max(self.width, 1)) * size
        total += rows * (2 * size + 4) + _JOB_BYTES
        alignment = CHUNK_BYTES * (8 if tiling.batches else 1)
        return ceil_div(total, alignment) * alignment

    def fitted(self, wanted: Tiling, shared_limit: int) -> Variant:
        """With the `wanted` tiling, cut down to the card's registers and shared memory."""
        warps, columns, stages, blocks, batches = vars(wanted).values()
        words = self.engine.real.itemsize // 4
        sums = 4 * (self.width or words) * words  # to store, the rows' addresses
        if self.split_weights:  # a group's second set of sums takes the place of its products
            sums = self.width * (1 if batches else 2)
        sums += 8 * (self.formula[0] == Kernel("sigmoid").code)  # for tanh
        room = _TILE_REGISTERS + 4 * words + 12 * self.split_weights
        less = 64 if batches else 16 if self.split_weights else 8
        while not self.steps and columns > less and columns * words + sums > room:
            columns -= less
        panel = columns if not self.steps else 56 if batches else 32
        registers = panel * words + sums + _OTHER_REGISTERS
        blocks = max(min(blocks, _REGISTERS // (32 * warps * registers)), 1)
        for fewer in range(stages, 1, -1):
            variant = self._replace(tiling=Tiling(warps, columns, fewer, blocks, batches))
            if variant.shared_bytes() <= shared_limit:
                break
        return variant


def formula_of(kernel: Kernel, method: Method) -> tuple[int, int]:
    """What of a kernel is compiled in. The usual degrees are, which saves a loop for each entry."""
    if method == Method.LOOKUP:
        return Kernel("precomputed").code, 0
    usual = kernel.name == "poly" and kernel.degree in (2, 3) and method == Method.SPLIT_HALVES
    return kernel.code, kernel.degree if usual else 0


def preferred_tiling(tuning: Tuning, variant: Variant, wide: bool, groups: bool) -> Tiling:
    method = variant.engine.method
    if method == Method.SPLIT_HALVES:
        shape = "short" if variant.steps else "wide" if wide else "narrow"
        tiling: Tiling = getattr(tuning, f"{'group' if groups else 'halves'}_{shape}")
        return tiling
    if method == Method.DOUBLE_MMA:
        return tuning.double_wide if wide else tuning.double_narrow
    return {Method.SPARSE: tuning.sparse, Method.LOOKUP: tuning.lookup}.get(method, tuning.plain)


@functools.cache
def with_tiling(
    variant: Variant, wide: bool, groups: bool, tuning: Tuning, shared_limit: int
) -> Variant:
    """A wide tiling serves only where the card has room for three stages of it."""
    wanted = preferred_tiling(tuning, variant, wide, groups)
    fitted = variant.fitted(wanted, shared_limit)
    if wide and fitted.tiling.stages < min(wanted.stages, 3):
        return with_tiling(variant, False, groups, tuning, shared_limit)
    return fitted


class Target(NamedTuple):
    """Where entry (problem, row, column) of a result goes, from the first element of `array`."""

    array: Array
    problem_stride: int
    row_stride: int
    scatter: Array | None = None


_NO_TARGET, _NO_WEIGHTS = by_value(*Target(None, 0, 0)), Weights(None, 0)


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
        short = engine.method == Method.SPLIT_HALVES and chunks == 1
        steps = 1 + (y.n_features > 16) if short else 0
        stored = engine.real if stored is None else stored
        formula = formula_of(kernel, engine.method)
        variant = Variant(formula, engine, stored, self._width, split_weights, steps)
        variant = with_tiling(variant, wide, groups, tuning, backend.shared_limit)
        tiling = variant.tiling
        self._threads, self._shared = 32 * tiling.warps, variant.shared_bytes()
        self._module = backend.module("tiles.cu", **variant.macros())

        row_blocks = max(problems * ceil_div(n_rows, self._threads) * self._passes, 1)

        def tiles_in_slab(blocks_each: int, least_splits: int = 1) -> int:
            splits = ceil_div(blocks_each * backend.multiprocessors, row_blocks)
            return ceil_div(n_columns, max(splits, least_splits, 1) * tiling.columns)

        # Many blocks even out the load, but are made short only to fill the card.
        balanced = tiles_in_slab(tuning.waves, min(tuning.wide_splits, chunks // 3) if wide else 1)
        filling = min(tiles_in_slab(tiling.blocks), ceil_div(_GOOD_STEPS, chunks))
        self._slab = max(balanced, filling, ceil_div(_LEAST_STEPS, chunks)) * tiling.columns
        self._splits = max(ceil_div(n_columns, self._slab), 1)
        self.sums_per_row = self._splits * self._passes * self._width

    def partials(self, sums: Array | None, n_rows: int) -> Struct:
        """The struct for `sums_per_row` doubles for each row of each problem."""
        return by_value(sums, self._splits, self._slab, n_rows, self._passes * self._width)

    def bind(
        self,
        x: Packed,
        rows: Subset,
        columns: Subset,
        problems: int,
        *,
        gammas: tuple[Any, int] | None = None,
        weights: Weights = _NO_WEIGHTS,
        partials: Struct | None = None,
        target: Target | None = None,
    ) -> functools.partial[None]:
        """A launch, ready to repeat, that fills `partials` from `weights` or else `target` from K.

        `gammas` is a pointer and a stride.
        """
        return functools.partial(
            self._module.launch,
            "kernel_tiles",
            (problems * ceil_div(rows.size, self._threads) * self._splits, self._passes),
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
        x: Packed,
        rows: Subset,
        columns: Subset,
        problems: int,
        weights: Weights,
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
