"""CuPy's array-API namespace, with the functions replaced that are slow at the solvers' shapes.

CuPy gives each result of a reduction along an axis one thread block. That leaves the GPU idle
for a few long rows, and starts millions of blocks for an axis of length one. Its `vecdot` is a
batch of matrix products, and `clip` waits for the device four times.

Contiguous sums, minima and maxima come compiled. Any other reduction along the last axis compiles
CUB's headers on first use, which takes as long as twenty plain kernels.
"""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

import array_api_compat.cupy
import cupy

from ..protocol import Array

Reduction = Callable[..., Array]

# An axis is folded in pieces if it is this long and there are too few results to fill a GPU.
_LONG, _FEW_RESULTS, _PIECE = 1 << 16, 1 << 10, 1 << 11


def _in_pieces(reduce: Reduction) -> Reduction:
    """A sum, minimum or maximum over many blocks, in an order fixed by the shape."""

    def reduction(x: Array, axis: Any = None, keepdims: bool = False, **options: Any) -> Array:
        if not isinstance(axis, int) or x.size == 0:
            return reduce(x, axis=axis, keepdims=keepdims, **options)
        length = x.shape[axis]
        if length == 1 and x.dtype in (cupy.float64, cupy.int64) and not options:
            return (x if keepdims else x.squeeze(axis)).copy()
        if x.size == length:  # one result: the reduction of a whole array comes compiled
            return reduce(x, **options).reshape((1,) * (x.ndim if keepdims else x.ndim - 1))
        if length < _LONG or x.size > _FEW_RESULTS * length:
            return reduce(x, axis=axis, keepdims=keepdims, **options)
        axis, whole = axis % x.ndim, length - length % _PIECE
        before = (slice(None),) * axis
        pieces = x[*before, :whole].reshape(*x.shape[:axis], -1, _PIECE, *x.shape[axis + 1 :])
        parts = [reduce(pieces, axis=axis + 1, **options)]
        if whole < length:
            parts.append(reduce(x[*before, whole:], axis=axis, keepdims=True, **options))
        return reduce(cupy.concatenate(parts, axis=axis), axis=axis, keepdims=keepdims)

    return reduction


_sum = _in_pieces(cupy.sum)


def _count_nonzero(x: Array, **options: Any) -> Array:
    return _sum(x.astype(bool, copy=False).astype(cupy.int64), **options)


def _argmax(x: Array, axis: int | None = None) -> Array:
    """Column-major rows share blocks, where row-major ones would get one each."""
    return cupy.argmax(x.astype(x.dtype, order="F", copy=False) if axis == 1 else x, axis=axis)


def _mean(x: Array, axis: int | None = None) -> Array:
    return cupy.mean(x) if axis is None else _sum(x, axis) / x.shape[axis]


def _clip(x: Array, low: float | None = None, high: float | None = None) -> Array:
    x = x if low is None else cupy.maximum(x, x.dtype.type(low))
    return x if high is None else cupy.minimum(x, x.dtype.type(high))


xp = ModuleType(__name__)
vars(xp).update(
    {name: value for name, value in vars(array_api_compat.cupy).items() if name[0] != "_"},
    sum=_sum,
    min=_in_pieces(cupy.min),
    max=_in_pieces(cupy.max),
    count_nonzero=_count_nonzero,
    any=lambda x, **options: _count_nonzero(x, **options) > 0,
    all=lambda x, **options: _count_nonzero(cupy.logical_not(x), **options) == 0,
    argmax=_argmax,
    mean=_mean,
    clip=_clip,
    vecdot=lambda x, y: _sum(x * y, -1),
)
