"""Kernel values in array-API code, a tile at a time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from ..precision import ALLOWED32, EPS32, HUGE32, RUN, TINY32, safe_radius2, worst_depth_in_runs
from ..protocol import Array, DType, Kernel, Matrix

if TYPE_CHECKING:
    from . import GenericBackend

TILE_VALUES = 1 << 19  # in any one temporary array
TILE_COLUMNS = 1024
DISTANCE_KERNELS = ("rbf", "laplacian", "chi2")


def spans(start: int, stop: int, step: int) -> Iterator[slice]:
    """Slices that cover a range and never pass its end, which the array API leaves undefined."""
    step = max(step, 1)
    return (slice(first, min(first + step, stop)) for first in range(start, stop, step))


def tile_shape(n_columns: int, n_features: int) -> tuple[int, int]:
    """Rows and columns such that neither the tile nor its operands exceed `TILE_VALUES`."""
    columns = max(1, min(n_columns, TILE_COLUMNS, TILE_VALUES // n_features))
    return max(1, TILE_VALUES // max(columns, n_features)), columns


def squared_norms(xp: ModuleType, rows: Array) -> Array:
    return xp.sum(rows * rows, axis=-1)


def _dots(xp: ModuleType, X: Array, Y: Array) -> Array:
    """Float32 sums are taken in short runs, as one long sum of like terms would drift."""
    if X.dtype != xp.float32:
        return X @ xp.matrix_transpose(Y)
    return sum(X[..., run] @ xp.matrix_transpose(Y[..., run]) for run in spans(0, X.shape[-1], RUN))


def _safe_radius2(xp: ModuleType, kernel: Kernel, X: Array) -> float:
    single, depth = X.dtype == xp.float32, X.shape[-1]
    return safe_radius2(kernel, worst_depth_in_runs(depth) if single else depth, single)


def _direct_distances(xp: ModuleType, name: str, X: Array, Y: Array) -> Array:
    n_entries = math.prod(X.shape[:-1]) * Y.shape[-2]
    total: Array = 0.0
    for features in spans(0, X.shape[-1], TILE_VALUES // n_entries):
        x, y = X[..., :, None, features], Y[..., None, :, features]
        terms = xp.abs(x - y)
        if name == "rbf":
            terms = terms * terms
        elif name == "chi2":
            terms = terms * (terms / xp.where(terms > 0, x + y, xp.ones_like(terms)))
        total = total + xp.sum(terms, axis=-1)
    return total


def _distances(xp: ModuleType, kernel: Kernel, X: Array, Y: Array) -> Array:
    if kernel.name == "rbf":
        # |x|^2 + |y|^2 - 2 x.y is one matrix product, but cancels badly far from the centre.
        centre = xp.mean(Y, axis=-2, keepdims=True)
        x, y = X - centre, Y - centre
        x2, y2 = squared_norms(xp, x), squared_norms(xp, y)
        safe = _safe_radius2(xp, kernel, X)
        if float(xp.maximum(xp.max(x2), xp.max(y2))) <= min(safe, 1e300):
            return xp.abs(x2[..., :, None] + y2[..., None, :] - 2.0 * _dots(xp, x, y))
    return _direct_distances(xp, kernel.name, X, Y)


def entries(
    xp: ModuleType, kernel: Kernel, X: Array, Y: Array, gamma: Array | None = None
) -> Array:
    """``K(X, Y)`` for matrices of one dtype, or for stacks of them.

    `gamma`, if given, holds a value for each matrix of the stack, none above the kernel's own.
    """
    gamma = float(kernel.gamma) if gamma is None else gamma
    # Libraries built on NumPy would warn of overflow, which gives 0 or 1 here, or is the caller's.
    with np.errstate(all="ignore"):
        if kernel.name in DISTANCE_KERNELS:
            distances = _distances(xp, kernel, X, Y)
            return xp.exp(-gamma * distances) if kernel.gamma else xp.ones_like(distances)
        dots = _dots(xp, X, Y)
        if kernel.name == "linear":
            return dots
        inner = gamma * dots + float(kernel.coef0)
        return xp.tanh(inner) if kernel.name == "sigmoid" else inner ** int(kernel.degree)


def _working_dtype(backend: GenericBackend) -> DType:
    return backend.xp.float64 if backend.has_float64 else backend.xp.float32


def _tile(backend: GenericBackend, kernel: Kernel, X: Matrix, Y: Matrix) -> Array:
    xp, dtype = backend.xp, _working_dtype(backend)
    X, Y = xp.astype(X, dtype, copy=False), xp.astype(Y, dtype, copy=False)
    if backend.has_float64 or _float32_suffices(xp, kernel, X, Y):
        return entries(xp, kernel, X, Y)
    on_host = backend.host.kernel_block(kernel, backend.to_host(X), backend.to_host(Y), np.float32)
    return backend.asarray(on_host)


def _float32_suffices(xp: ModuleType, kernel: Kernel, X: Array, Y: Array) -> bool:
    with np.errstate(all="ignore"):
        radius2 = float(xp.maximum(xp.max(squared_norms(xp, X)), xp.max(squared_norms(xp, Y))))
    if kernel.name in DISTANCE_KERNELS:
        return radius2 < HUGE32 and TINY32 < kernel.gamma < HUGE32
    return TINY32 < radius2 <= _safe_radius2(xp, kernel, X)


def _stack_rows(
    backend: GenericBackend, parts: Iterator[Array], shape: tuple[int, int], dtype: DType
) -> Array:
    """Join blocks of rows, in place if the library allows it, so that they are held only once."""
    xp = backend.xp
    joined = xp.empty(shape, dtype=dtype, device=backend.device)
    if 0 in shape:
        return joined
    with np.errstate(over="ignore"):
        if not backend.writable:
            return xp.concat([xp.astype(part, dtype) for part in parts], axis=0)
        start = 0
        for part in parts:
            joined[start : start + part.shape[0], :] = xp.astype(part, dtype, copy=False)
            start += part.shape[0]
    return joined


def kernel_block(
    backend: GenericBackend, kernel: Kernel, X: Matrix, Y: Matrix, dtype: DType
) -> Array:
    n_rows, n_columns = X.shape[0], Y.shape[0]
    height, width = tile_shape(n_columns, X.shape[1])

    def band(rows: slice) -> Array:
        tiles = [_tile(backend, kernel, X[rows, :], Y[at, :]) for at in spans(0, n_columns, width)]
        return backend.xp.concat(tiles, axis=1)

    height = min(height, 4 * TILE_VALUES // max(n_columns, 1))
    return _stack_rows(backend, map(band, spans(0, n_rows, height)), (n_rows, n_columns), dtype)


class GenericExpansion:
    def __init__(
        self,
        backend: GenericBackend,
        kernel: Kernel,
        Y: Matrix,
        V: Array,
        segments: np.ndarray | None,
    ) -> None:
        self.backend, self.kernel, self.Y = backend, kernel, Y
        self.V = backend.xp.astype(V, _working_dtype(backend))
        self.float32_error = 2 * EPS32 if backend.has_float64 else 2 * ALLOWED32
        self.segments = [0, Y.shape[0]] if segments is None else segments.tolist()

    def paired(self) -> None:
        return None

    def __call__(self, X: Matrix, dtype: DType = None) -> Array:
        shape = (X.shape[0], (len(self.segments) - 1) * self.V.shape[1])
        height, width = tile_shape(self.Y.shape[0], X.shape[1])
        height = min(height, TILE_VALUES // max(shape[1], 1))
        bands = (self._band(X[rows, :], width) for rows in spans(0, X.shape[0], height))
        return _stack_rows(self.backend, bands, shape, X.dtype if dtype is None else dtype)

    def _band(self, X: Matrix, width: int) -> Array:
        backend, xp, sums = self.backend, self.backend.xp, []
        for start, stop in itertools.pairwise(self.segments):
            total = xp.zeros(
                (X.shape[0], self.V.shape[1]), dtype=self.V.dtype, device=backend.device
            )
            for at in spans(start, stop, width):
                with np.errstate(all="ignore"):
                    total = total + _tile(backend, self.kernel, X, self.Y[at, :]) @ self.V[at, :]
            sums.append(total)
        return xp.concat(sums, axis=1)
