"""Passes over all the numbers in an array, in bounded memory."""

from __future__ import annotations

from collections.abc import Iterator
from types import ModuleType

from .protocol import Array, Backend


def blocks(values: Array, xp: ModuleType, size: int = 1 << 18) -> Iterator[Array]:
    flat = xp.reshape(values, (-1,))
    for start in range(0, flat.shape[0], size):
        yield flat[start : min(start + size, flat.shape[0])]


def largest_magnitude(values: Array, backend: Backend) -> float:
    xp = backend.xp
    return max((float(xp.max(xp.abs(block))) for block in blocks(values, xp)), default=0.0)


from .moved import __getattr__  # noqa  # TRANSITIONAL
