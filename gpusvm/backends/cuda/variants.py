"""Which compilation of the tile kernel serves a job, and what it needs of the card."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

from ..protocol import Kernel
from .operands import CHUNK_BYTES, Engine, Method, ceil_div
from .tuning import Tiling, Tuning

# Columns of V in one pass over K, plain or split. These widths are free of bank conflicts.
WEIGHT_WIDTHS = {False: (1, 2, 6, 10, 14), True: (8, 16, 24, 32)}
_REGISTERS, _JOB_BYTES = 1 << 16, 40
# What a thread can spend on its tile and further columns of sums, and what it needs besides.
_TILE_REGISTERS, _OTHER_REGISTERS = 128, 92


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
        # A group's panel has 64 columns, but no fragments of them wait in registers.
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
