"""Passes over all the numbers in an array, in bounded memory."""

from __future__ import annotations

from collections.abc import Iterator
from types import ModuleType

import numpy as np

from .protocol import Array, Backend, Moments


def blocks(values: Array, xp: ModuleType, size: int = 1 << 18) -> Iterator[Array]:
    flat = xp.reshape(values, (-1,))
    for start in range(0, flat.shape[0], size):
        yield flat[start : min(start + size, flat.shape[0])]


def largest_magnitude(values: Array, backend: Backend) -> float:
    xp = backend.xp
    return max((float(xp.max(xp.abs(block))) for block in blocks(values, xp)), default=0.0)


def block_moments(values: Array, xp: ModuleType, size: int) -> list[Moments]:
    """`Backend.moments`, for blocks of this size."""
    parts = []
    for block in blocks(values, xp, size):
        first, shifted = float(block[0]), xp.astype(block, xp.float64)
        shifted -= first
        mean = float(xp.sum(shifted)) / block.shape[0]
        shifted -= mean
        # NumPy's `vecdot` would start BLAS threads, which then spin against ours.
        squares = np.einsum("i,i", shifted, shifted) if xp is np else xp.vecdot(shifted, shifted)
        parts.append((block.shape[0], first + mean, float(squares)))
    return parts
