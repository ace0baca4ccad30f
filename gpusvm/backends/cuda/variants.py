"""Which compilation of the tile kernel serves a job, and how its tile is fitted to the GPU."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..protocol import Kernel
from .operands import CHUNK_BYTES, PAIR, Engine, Method, ceil_div
from .tuning import Tiling, Tuning

# Columns of V in one pass over K, plain or split. These widths are free of bank conflicts.
WEIGHT_WIDTHS = {False: (1, 2, 6, 10, 14), True: (8, 16, 24, 32)}
_MULTIPROCESSOR_REGISTERS = 1 << 16
# A thread's registers: the most for its tile and weighted sums, and those for everything else.
_TILE_REGISTERS, _OTHER_REGISTERS = 128, 92
# Two warps for each of a multiprocessor's schedulers, so that one computes while the other waits.
_LEAST_WARPS = 8


class GpuLimits(NamedTuple):
    arch: int  # the compute capability, such as 86
    shared_bytes: int  # the most for one block

    def blocks_that_fit(self, shared_bytes: int) -> int:
        """On one multiprocessor. From sm_80 on, the driver takes a further 1 KB for each."""
        reserved = 1024 if self.arch >= 80 else 0
        return (self.shared_bytes + reserved) // (shared_bytes + reserved)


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
    steps: int  # for halves in one chunk, their 16-feature steps; otherwise 0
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
        """The size of `SharedMemory` in tile_job.h."""
        tiling, size = self.tiling, self.engine.real.itemsize
        rows, lines = 32 * tiling.warps, 1
        if self.engine.method <= Method.DIFFERENCES:
            lines = tiling.columns + (0 if self.steps else rows)
        several_chunks = self.engine.method.on_halves and not self.steps
        in_flight = ceil_div(tiling.stages, 2) if several_chunks else tiling.stages
        total = (tiling.stages * lines + (rows if self.steps else 1)) * CHUNK_BYTES
        total += in_flight * tiling.columns * (2 + max(self.width, 1)) * size
        total += rows * (2 * size + 4) + 40 + 16 * tiling.stages  # the job and the barriers
        alignment = CHUNK_BYTES * (8 if tiling.batches else 1)
        return ceil_div(total, alignment) * alignment

    def fitted(self, wanted: Tiling, gpu: GpuLimits) -> Variant:
        """With the `wanted` tiling, cut down until a multiprocessor holds enough warps.

        Stages go first and then columns. Before sm_80 copies are synchronous, so a second stage
        would hide nothing: there, one block computes while another copies.
        """
        most = self._within_registers(wanted, gpu.arch)
        if gpu.arch < 80:
            most = replace(most, stages=1)
        fewest, step = min(most.stages, 2), self._column_step(most)
        sizes = [(stages, most.columns) for stages in range(most.stages, fewest - 1, -1)]
        sizes += [(fewest, columns) for columns in range(most.columns - step, 0, -step)]
        for stages, columns in sizes:
            tiling = replace(most, stages=stages, columns=columns)
            room = gpu.blocks_that_fit(self._replace(tiling=tiling).shared_bytes())
            if room >= min(most.blocks, ceil_div(_LEAST_WARPS, most.warps)):
                break
        return self._replace(tiling=replace(tiling, blocks=max(min(most.blocks, room), 1)))

    def _column_step(self, tiling: Tiling) -> int:
        """A tile's columns are a multiple of this."""
        if tiling.batches or tiling.copy_warps:
            return 64
        return 32 if self.steps else 16 if self.split_weights else 8

    def _within_registers(self, wanted: Tiling, arch: int) -> Tiling:
        """Fewer columns and blocks, so that nothing spills. The counts follow compiler reports."""
        columns, batches, step = wanted.columns, wanted.batches, self._column_step(wanted)
        words = self.engine.real.itemsize // 4
        sums = 4 * (self.width or words) * words  # or, to store K, the addresses of four rows
        if self.split_weights:  # two sets, of which warpgroups keep one in place of a product
            sums = self.width * (1 if batches else 2)
        sums += 8 * (self.formula[0] == Kernel("sigmoid").code)  # for tanh
        sums += 8 * (arch >= 100 and words == 1)  # Blackwell's float32 code takes a few more
        room = _TILE_REGISTERS + 4 * words + 12 * self.split_weights
        while not self.steps and columns > step and columns * words + sums > room:
            columns -= step
        # Rows of one chunk hold a panel at a time, not the whole tile.
        panel = columns * words if not self.steps else {0: 32, 4: 120}.get(batches, 56)
        registers = panel + sums + _OTHER_REGISTERS
        registers += 8 * (self.split_weights and wanted.fused_exponent)
        warps = 8 if wanted.copy_warps and registers > 160 else wanted.warps  # as in tiles.cu
        blocks = min(wanted.blocks, _MULTIPROCESSOR_REGISTERS // (32 * warps * registers))
        return replace(wanted, warps=warps, columns=columns, blocks=max(blocks, 1))


def formula_of(kernel: Kernel, method: Method) -> tuple[int, int]:
    """The kernel's code and degree to compile in. Degrees 2 and 3 save a loop for each entry."""
    if method == Method.LOOKUP:
        return Kernel("precomputed").code, 0
    usual = kernel.name == "poly" and kernel.degree in (2, 3) and method == Method.SPLIT_HALVES
    return kernel.code, kernel.degree if usual else 0


def _wanted_tiling(tuning: Tuning, variant: Variant, wide: bool, groups: bool) -> Tiling:
    method = variant.engine.method
    if method.on_halves:
        shape = "short" if variant.steps else "wide" if wide else "narrow"
        tiling: Tiling = getattr(tuning, f"{'group' if groups else 'halves'}_{shape}")
        return tiling
    if method == Method.DOUBLE_MMA:
        tiling = tuning.double_wide if wide else tuning.double_narrow
        return tiling if groups else replace(tiling, copy_warps=0)
    plain = tuning.pairs if variant.engine.real == PAIR else tuning.plain
    return {Method.SPARSE: tuning.sparse, Method.LOOKUP: tuning.lookup}.get(method, plain)


@functools.cache
def with_tiling(
    variant: Variant, wide: bool, groups: bool, tuning: Tuning, gpu: GpuLimits
) -> Variant:
    """A wide tiling serves only where the GPU has room for three stages of it."""
    wanted = _wanted_tiling(tuning, variant, wide, groups)
    fitted = variant.fitted(wanted, gpu)
    if wide and fitted.tiling.stages < min(wanted.stages, 3):
        return with_tiling(variant, False, groups, tuning, gpu)
    return fitted
