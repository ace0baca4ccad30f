"""Single passes that sum up an array, in array-API code."""

from __future__ import annotations

from types import ModuleType

from ..protocol import Array, Moments
from ..values import blocks

_BLOCK = 1 << 22


def all_finite(values: Array, xp: ModuleType) -> bool:
    return all(xp.all(xp.isfinite(block)) for block in blocks(values, xp, _BLOCK))


def moments(values: Array, xp: ModuleType) -> list[Moments]:
    parts = []
    for block in blocks(values, xp, _BLOCK):
        first, size = float(block[0]), block.shape[0]
        shifted = xp.astype(block, xp.float64) - first
        mean = float(xp.sum(shifted)) / size
        shifted -= mean
        parts.append((size, first + mean, float(xp.vecdot(shifted, shifted))))
    return parts
