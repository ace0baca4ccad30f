"""The rows Y of ``K(., Y)``, such as support vectors, and the engine that is accurate on them."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import cupy
import numpy as np

from ..precision import ALLOWED64, HUGE32, TINY32, safe_radius2
from ..protocol import Array, Kernel
from .operands import (
    FLOAT32,
    FLOAT64,
    PAIR,
    Engine,
    Method,
    PackedMatrix,
    RawMatrix,
    RowSelection,
    first_rows,
)
from .packing import NormCheck, as_dense, as_sparse, centre_of, measure_rows, pack

if TYPE_CHECKING:
    from . import CudaBackend

# Sparse rows are made dense if that stores at most this many values for each non-zero: tensor
# cores multiply that many in the time that merging two sparse rows takes for one.
_DENSE_PER_STORED = 32
_ALWAYS_DENSE_FEATURES = 64
# Split halves keep 22 bits, which costs as much accuracy as a float32 sum of this many terms.
_SPLIT_AS_FEATURES = 128
# Equal terms round the same way, so a float32 sum over more chunks could drift too far.
_MOST_SINGLE_FEATURES = 4096
# Rows too far out for a float32 or float64 norm are taken to be infinitely far, which is right
# above these gammas.
_LEAST_GAMMA = {True: 1e-20, False: 1e-290}
# Rounding sparse rows to float32 changes an RBF entry by up to 1.8 eps times the square root of
# gamma times the squared norm. Up to this product, that leaves room for the other roundings.
_SPARSE_REACH = 1000.0
# Within these gammas, no part of a pair that matters can overflow or vanish.
_PAIR_GAMMAS = 1e-12, 1e12
# Worst cases in units of 2^-48: an RBF entry's exponential and a sum of 128 such; and for each of
# the two squared norms in its exponent, the scaling and the formula, and each dense feature.
_PAIR_UNIT, _PAIR_BASE, _PAIR_SLOPE, _PAIR_FEATURE = 2.0**-48, 512, 64, 6

T = TypeVar("T")


class Route(NamedTuple):
    """`engine` serves all rows; `fallback` redoes those with squared norms outside [low, high]."""

    engine: Engine
    fallback: Engine | None = None
    low: float = 0.0
    high: float = math.inf

    @property
    def engines(self) -> list[Engine]:
        return [self.engine] if self.fallback is None else [self.engine, self.fallback]


class BuiltOnce:
    """Device data built once and waited for, and then read from any thread and stream."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, Any] = {}

    def get(self, key: Hashable, build: Callable[[], T]) -> T:
        if key not in self._entries:
            value = build()
            cupy.cuda.get_current_stream().synchronize()
            self._entries.setdefault(key, value)  # of two racing threads, one wins
        return self._entries[key]


def is_packed_densely(n_rows: int, n_features: int, n_stored: int) -> bool:
    return (
        n_features <= _ALWAYS_DENSE_FEATURES or n_rows * n_features <= _DENSE_PER_STORED * n_stored
    )


class Vectors:
    """Y, measured once (which waits for the GPU), and packed for each engine on demand."""

    def __init__(self, backend: CudaBackend, kernel: Kernel, Y: RawMatrix) -> None:
        if is_packed_densely(Y.n_rows, Y.n_features, Y.data.size):
            Y = as_dense(backend, Y)
        self.backend, self.kernel, self.matrix = backend, kernel, Y
        # The length of the plain float32 dot product that errs as much as split halves do. Sparse
        # rows' sums are compensated, so their length does not count.
        self.float32_depth = max(0 if Y.sparse else Y.n_features, _SPLIT_AS_FEATURES)
        # A merge is mostly integer work, so float32 saves little where float64 is fast.
        self.has_float32 = not Y.sparse or backend.slow_float64
        self._centre = centre_of(backend, Y) if kernel.name == "rbf" and not Y.sparse else None
        limit = self._safe_radius2(kernel, single=True)
        self.radius2, self._n_unsafe = measure_rows(backend, Y, self._centre, limit)
        self._built = BuiltOnce()

    def packed(self, engine: Engine) -> PackedMatrix:
        return self._built.get(
            engine, lambda: pack(self.backend, self.matrix, engine, self._centre)
        )

    def passes(
        self, X: RawMatrix, route: Route, far: float = HUGE32, roundings: Array | None = None
    ) -> Iterator[tuple[PackedMatrix, RowSelection, Array | None]]:
        """X packed for each engine of `route`: its rows, and where each one's result belongs.

        The fallback's rows are counted on the device, so nothing waits for it. Without a fallback,
        `pack` gets `far` and `roundings`.
        """
        if route.fallback is None:
            packed = pack(self.backend, X, route.engine, self._centre, far=far, roundings=roundings)
            yield packed, first_rows(X.n_rows), None
            return
        X = as_sparse(X) if self.matrix.sparse else as_dense(self.backend, X)
        count, unsafe = cupy.zeros(1, np.int64), cupy.empty(X.n_rows, np.int32)
        check = NormCheck(route.low, route.high, count, unsafe)
        yield pack(self.backend, X, route.engine, self._centre, check), first_rows(X.n_rows), None
        redone = RowSelection(X.n_rows, count, count_stride=0)
        gathered = replace(redone, rows=unsafe)
        packed = pack(self.backend, X, route.fallback, None, selection=gathered)
        yield packed, gathered if X.sparse else redone, unsafe

    def row_bytes(self, X: RawMatrix, route: Route) -> int:
        """The memory that `passes` takes for each row of X."""
        if self.matrix.sparse:
            return 1 if X.sparse else 24 * X.n_features
        dense = X.n_features * X.data.itemsize if X.sparse else 0
        return dense + sum(engine.row_bytes(X.n_features) + 20 for engine in route.engines)

    def route(self, single: bool, x_dtype: np.dtype) -> Route:
        """The fastest way to entries as accurate as float32 (`single`) or float64 promises."""
        kernel, single = self.kernel, single and self.has_float32
        if kernel.name in ("laplacian", "chi2"):
            return Route(self._differences(kernel, single and x_dtype == FLOAT32))
        if kernel.name != "rbf":
            return self._dot_route() if single else Route(self._products(False))
        if self.matrix.sparse:
            return Route(self._sparse_rbf(kernel, single))

        # An entry's error is in proportion to the entry, and rows of very different norms are far
        # apart. So a pair is safe if either of its rows is.
        limit = self._safe_radius2(kernel, single)
        if self.radius2 <= limit:
            return Route(self._products(single))
        direct = self._differences(kernel, single and x_dtype == FLOAT32)
        if single and (limit < 0 or 2 * self._n_unsafe > self.matrix.n_rows):
            return Route(direct) if direct.real == FLOAT32 else self.route(False, x_dtype)
        return Route(direct) if limit < 0 else Route(self._products(single), direct, high=limit)

    def paired_route(self) -> Route | None:
        """The way to float64's promise in pairs of floats, where that pays."""
        gamma = self.kernel.gamma
        if (error := self.paired_error(gamma)) <= ALLOWED64:
            return Route(self.paired_engine)
        if error == math.inf or self.matrix.sparse or 2 * self._n_unsafe > self.matrix.n_rows:
            return None
        limit = ((ALLOWED64 / _PAIR_UNIT - _PAIR_BASE) / self._pair_slope - 0.4) / gamma
        return Route(self.paired_engine, Engine(Method.DIFFERENCES, FLOAT64), high=limit)

    def paired_error(self, gamma: float) -> float:
        """A bound on the error of a sum in pairs over its weights' absolute sum; inf if none pays.

        It holds for any row, since one beyond the radius has smaller entries.
        """
        in_range = _PAIR_GAMMAS[0] < gamma < _PAIR_GAMMAS[1] and self.radius2 < HUGE32 / 4
        if not (self.backend.slow_float64 and self.kernel.name == "rbf" and in_range):
            return math.inf
        return _PAIR_UNIT * (_PAIR_BASE + self._pair_slope * (gamma * self.radius2 + 0.4))

    @property
    def paired_engine(self) -> Engine:
        return Engine(Method.SPARSE if self.matrix.sparse else Method.PRODUCTS, PAIR)

    @property
    def _pair_slope(self) -> float:
        n_features = 0 if self.matrix.sparse else self.matrix.n_features
        return 2.5 * (_PAIR_SLOPE + _PAIR_FEATURE * n_features)  # as in `float32_error`

    def training_engine(self, gammas: np.ndarray, precise: bool) -> Engine:
        """The engine for K(Y, Y). Unless `precise`, the solver has found float32 good enough."""
        ends = [replace(self.kernel, gamma=float(end)) for end in (gammas.min(), gammas.max())]
        single = (
            not precise
            and self.has_float32
            and TINY32 < self.radius2 < HUGE32
            and all(_LEAST_GAMMA[True] < end.gamma < HUGE32 for end in ends)
        )
        if self.kernel.name in ("laplacian", "chi2"):
            return self._differences(ends[1], single)
        if self.kernel.name == "rbf" and self.matrix.sparse:
            return self._sparse_rbf(ends[1], single)
        if self.kernel.name == "rbf" and any(
            self.radius2 > self._safe_radius2(e, False) for e in ends
        ):
            return Engine(Method.DIFFERENCES, FLOAT64)
        return self._products(single)

    def _sparse_rbf(self, kernel: Kernel, single: bool) -> Engine:
        in_range = _LEAST_GAMMA[True] < kernel.gamma < HUGE32
        single = single and in_range and kernel.gamma * self.radius2 <= _SPARSE_REACH
        return Engine(Method.SPARSE, FLOAT32 if single else FLOAT64)

    def _products(self, single: bool) -> Engine:
        if self.matrix.sparse:
            return Engine(Method.SPARSE, FLOAT32 if single else FLOAT64)
        if single:
            return Engine(Method.SPLIT_HALVES, FLOAT32)
        return Engine(Method.DOUBLE_MMA if self.backend.arch >= 80 else Method.PRODUCTS, FLOAT64)

    def _differences(self, kernel: Kernel, single: bool) -> Engine:
        """Direct differences, in float32 only if the rows are float32 and so need no rounding."""
        as_direct = Kernel("laplacian", kernel.gamma)
        single = (
            single
            and self.matrix.data.dtype == FLOAT32
            and self.radius2 <= self._safe_radius2(as_direct, True)
        )
        method = Method.SPARSE if self.matrix.sparse else Method.DIFFERENCES
        return Engine(method, FLOAT32 if single else FLOAT64)

    def _safe_radius2(self, kernel: Kernel, single: bool) -> float:
        if single and self.float32_depth > _MOST_SINGLE_FEATURES:
            return -1.0
        if kernel.name == "rbf" and not kernel.gamma > _LEAST_GAMMA[single]:
            return -1.0
        n_features = self.float32_depth if single else self.matrix.n_features
        return float(safe_radius2(kernel, n_features, single))

    def _dot_route(self) -> Route:
        """Float32, but float64 for rows whose dot products could overflow or underflow, or are so
        large that their rounding would show in a sigmoid.
        """
        kernel, radius2 = self.kernel, self.radius2
        limit = self._safe_radius2(kernel, True)
        if not TINY32 <= radius2 <= limit:
            return Route(self._products(False))
        least_base = TINY32 ** (1 / max(kernel.degree, 1)) if kernel.name == "poly" else TINY32
        least_dot = max(least_base - abs(kernel.coef0), 0.0) / kernel.gamma
        low = max(float(least_dot) ** 2 / radius2, TINY32)
        high = min(limit**2 / radius2, HUGE32)
        return Route(self._products(True), self._products(False), low, high)
