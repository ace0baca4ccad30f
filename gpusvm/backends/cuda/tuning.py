"""Tile shapes and work sizes. A benchmark may replace a backend's `tuning` between calls."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Tiling:
    """A block's tile has 32 rows for each warp. `Variant.fitted` cuts it down to what fits."""

    warps: int  # an even number
    columns: int  # a multiple of 8
    stages: int  # chunks of the tile in shared memory at once
    blocks: int  # for each multiprocessor; it sets the compiler's register limit
    # Batches of Hopper's warpgroup products in flight: 1 or 2, or 0 for single warps. Up to 32
    # features also 4, which runs the next 64 columns' products during these ones' exponentials.
    batches: int = 0
    copy_warps: int = 0  # on Hopper, 4 further warps may do the copies for one block of 8 or 12
    fused_exponent: bool = False  # the float32 RBF exponent in two multiply-adds, not four steps


@dataclass(frozen=True)
class Tuning:
    """A setting may change how results round, but each keeps the promised accuracy."""

    # With few features the exponentials dominate, and small blocks overlap theirs with other
    # blocks' products. With many, large tiles cut the traffic through L2.
    halves_short: Tiling = Tiling(4, 128, 2, 4)  # rows of one chunk; columns by 32s
    halves_narrow: Tiling = Tiling(4, 64, 2, 3)  # longer rows, where the wide tiling does not serve
    halves_wide: Tiling = Tiling(8, 128, 4, 1)
    # The same three on Hopper: warps by 4s and columns by 64s.
    group_short: Tiling = Tiling(4, 128, 2, 3, 2)
    group_narrow: Tiling = Tiling(4, 64, 2, 3, 1)
    group_wide: Tiling = Tiling(8, 128, 4, 1, 1)
    double_narrow: Tiling = Tiling(4, 32, 2, 3)
    double_wide: Tiling = Tiling(8, 64, 4, 1)
    plain: Tiling = Tiling(4, 32, 2, 3)  # without tensor cores
    pairs: Tiling = Tiling(4, 16, 2, 4)
    sparse: Tiling = Tiling(4, 8, 2, 8)
    lookup: Tiling = Tiling(4, 16, 2, 4)
    wide_chunks: int = 3  # wide tilings serve rows of at least this many 128-byte chunks
    wide_entries: int = 1 << 22  # and at least this many kernel entries
    group_work: int = 1 << 28  # the least entries times chunks for which Hopper uses warpgroups
    waves: int = 16  # columns are split until each multiprocessor has this many blocks
    wide_splits: int = 8  # and up to this often for wide rows, to keep a wave's rows in L2
    workspace: int = 1 << 28  # bytes of packed rows and partial sums for one part of X

    working_set: int = 1024  # a multiple of 32, at most 2048
    whole_problem: int = 2048  # a problem up to this size, at most 2048, is its own working set
    gram_bytes: int = 1 << 31  # for the working sets' kernel matrices
    round_shrink: float = 0.25  # a round ends at this share of its starting gap
    rounds_per_check: int = 8
