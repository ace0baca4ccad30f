"""Checks and measures of the numbers in an array, in bounded memory."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from .protocol import Array, Backend

# BLAS starts threads for longer vectors, which would then spin against ours.
_SHORT = 8192
_BLOCK, _CACHED_BLOCK = 1 << 18, 1 << 15


def _blocks(values: Array, xp: Any, size: int = _BLOCK) -> Iterator[Array]:
    flat = xp.reshape(values, (-1,))
    for start in range(0, flat.shape[0], size):
        yield flat[start : min(start + size, flat.shape[0])]


def check_finite(values: Array, xp: Any, name: str) -> None:
    """Refuse NaN and infinity in a contiguous floating array."""
    # A finite sum clears every term. Any other may only have overflowed.
    if type(values) is np.ndarray:
        if values.size <= _SHORT and math.isfinite(np.vdot(values, values)):
            return
        xp = np
        if values.size > _BLOCK:
            from .cpu.products import all_finite

            if all_finite(values):
                return
    else:
        with np.errstate(all="ignore"):
            if math.isfinite(float(xp.sum(values))):
                return
    for block in _blocks(values, xp):
        if not xp.all(xp.isfinite(block)):
            found = "NaN" if xp.any(xp.isnan(block)) else "infinity or a value too large"
            raise ValueError(
                f"Input {name} contains {found}. Every value must be finite: impute or drop the "
                "rows concerned."
            )


def check_not_negative(values: Array, xp: Any, name: str) -> None:
    if math.prod(values.shape) and (lowest := float(xp.min(values))) < 0:
        raise ValueError(
            f"Negative values in data passed as {name} (down to {lowest:g}): the chi2 kernel is "
            "defined only for values of 0 and above, such as counts. Rescale, or change kernel."
        )


def largest_magnitude(values: Array, backend: Backend) -> float:
    xp = backend.xp
    return max((float(xp.max(xp.abs(block))) for block in _blocks(values, xp)), default=0.0)


def moments(values: Array, backend: Backend) -> list[tuple[int, float, float]]:
    """Each block's size, mean, and sum of squares about that: exactly zero for equal values."""
    if backend.name == "cuda":
        from .cuda import summaries

        return summaries.moments(values, backend)
    xp, on_host, parts = backend.xp, backend.name == "cpu", []
    for block in _blocks(values, xp, _CACHED_BLOCK if on_host else 16 * _BLOCK):
        first, size = float(block[0]), block.shape[0]
        if on_host:
            shifted = np.subtract(block, first, dtype=np.float64)
        else:
            shifted = xp.astype(block, xp.float64) - first
        mean = float(shifted.sum() if on_host else xp.sum(shifted)) / size
        shifted -= mean
        squares = np.einsum("i,i", shifted, shifted) if on_host else xp.vecdot(shifted, shifted)
        parts.append((size, first + mean, float(squares)))
    return parts


def check_real(dtype: np.dtype, name: str) -> None:
    if dtype.kind == "c":
        raise ValueError(
            f"Complex data not supported: {name} has dtype {dtype}. Pass its real and imaginary "
            "parts as separate columns."
        )
    if dtype.kind in "mM" or dtype.type is np.void:
        raise TypeError(
            f"{name} has dtype {dtype}, which holds no plain numbers. Convert it to float."
        )


def host_floats(values: np.ndarray, dtype: np.dtype, name: str) -> np.ndarray:
    """A C-contiguous, aligned array of `dtype`; `values` itself if it is one."""
    try:
        with np.errstate(over="ignore"):
            return np.require(values, dtype, ["C", "A", "E"])
    except (TypeError, ValueError, OverflowError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{name} must hold only numbers, but: {error}") from None
