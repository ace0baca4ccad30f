"""The 16-bit pass: rows rounded to their high halves, whose products take one tensor-core step."""

from __future__ import annotations

import itertools
import math
from typing import TYPE_CHECKING

import cupy
import numpy as np

from ..precision import EPS32
from ..protocol import Array, Kernel, Matrix, RoundedSums
from .expansion import CudaExpansion
from .operands import CHUNK_BYTES, FLOAT32, FLOAT64, Engine, Method, RawMatrix, ceil_div
from .vectors import Route, Vectors, is_packed_densely

if TYPE_CHECKING:
    from . import CudaBackend

_ENGINE = Engine(Method.HIGH_HALVES, FLOAT32)
# From instruction counts, in the time of one feature of split halves: an entry's exponential and
# first weight, and the error bound's sum beside them.
_ENTRY_FEATURES, _BOUND_FEATURES = 32, 12
# Up to this gamma times a squared norm, an exponent errs by under 2%.
_REACH = 500.0
# The errors below are worst cases, in units of eps times the terms' absolute sum. A tensor step
# cuts each of 16 terms to 24 bits below the largest, and truncates up to four partial sums.
_STEP_ERROR = 16 + 4 * 2
# An exponent's further roundings, for each squared norm in it: the norm, gamma and three sums.
_EXPONENT_ERROR = 10
# The exponential, the weight and a sum of 128 terms. Split weights add six steps, the product of
# the low halves, and the roundings of an exponent that is raised by 14.
_SUM_ERRORS = {False: 140, True: 140 + 6 * _STEP_ERROR + 12 + 34}


def rounded_cost(Y: Matrix, n_columns: int) -> float:
    """Up to 32 features the exponentials take longer than the products, so nothing is gained."""
    n_rows, n_features = Y.shape
    n_stored = getattr(Y, "nnz", n_rows * n_features)
    if n_features <= _ENTRY_FEATURES or not is_packed_densely(n_rows, n_features, n_stored):
        return math.inf
    rest = _ENTRY_FEATURES + 2 * n_columns
    return (rest + _BOUND_FEATURES + n_features / 3) / (rest + n_features)


class CudaRoundedVectors(Vectors):
    def __init__(self, backend: CudaBackend, gamma: float, Y: RawMatrix) -> None:
        super().__init__(backend, Kernel("rbf", gamma), Y)
        self.centre: Array = None if self._centre is None else self._centre[: Y.n_features]
        self.in_range = not self.matrix.sparse and 1e-18 < gamma < 1e18
        self.in_range &= gamma * self.radius2 <= _REACH

    def route(self, single: bool, x_dtype: np.dtype) -> Route:
        return Route(_ENGINE)

    def points(self, start: int, stop: int) -> Array:
        with self.backend.device:
            packed, n_rows = self.packed(_ENGINE), self.matrix.n_rows
            halves = packed.data[: n_rows * packed.stride].view(np.float16)
            runs = halves.reshape(n_rows, -1, 2, 2, 16)[start:stop].swapaxes(2, 3)  # see operands.h
            values = runs.astype(FLOAT64, order="C").reshape(len(runs), packed.stride // 2)
            return values[:, : packed.n_features] * packed.terms(n_rows)[start:stop, 1:]

    def expansion(self, V: Array, segments: np.ndarray | None) -> CudaRoundedExpansion:
        with self.backend.device:
            return CudaRoundedExpansion(self.backend, self, cupy.asnumpy(V), segments)


class CudaRoundedExpansion:
    """The weights of `RoundedSums.squares` travel as a first column of V."""

    def __init__(
        self, backend: CudaBackend, vectors: Vectors, V: np.ndarray, segments: np.ndarray | None
    ) -> None:
        self._backend, self._width, gamma = backend, 1 + V.shape[1], vectors.kernel.gamma
        self._far = _REACH / gamma
        # The factor covers the error of the squares themselves.
        V = np.hstack([1.05 * np.abs(V).max(axis=1, keepdims=True), V])
        parts = [] if segments is None else itertools.pairwise(segments)
        may_split = all(_splits_accurately(V[start:stop]) for start, stop in parts)
        self._expansion = CudaExpansion(backend, vectors, cupy.asarray(V), segments, may_split)

        n_features = vectors.matrix.n_features
        steps, chunks = ceil_div(n_features, 16), _ENGINE.row_bytes(n_features) // CHUNK_BYTES
        slope = 1.03 * EPS32 * gamma * (min(steps, 4) * _STEP_ERROR + chunks + _EXPONENT_ERROR)
        sum_error = EPS32 * _SUM_ERRORS[self._expansion.splits_weights]
        self.error = sum_error, slope

    def __call__(self, X: Matrix) -> RoundedSums:
        with self._backend.device:
            n_rows = X.shape[0]
            roundings = cupy.empty((n_rows, 2), FLOAT32)
            out = self._expansion.sums(X, FLOAT32, far=self._far, roundings=roundings)
            n_segments = out.shape[1] // self._width
            out = out.reshape(n_rows, n_segments, self._width)
            sums = out[:, :, 1:].reshape(n_rows, n_segments * (self._width - 1))
            return RoundedSums(sums, out[:, :, 0], roundings[:, 0], roundings[:, 1])

    def duels(self) -> None:
        return None


def _splits_accurately(V: np.ndarray) -> bool:
    """Whether halves hold these weights to 5e-12 of each column's absolute sum, or to 22 bits.

    A weight under 2^-17 of its column's largest errs by up to 2^-39 of that one.
    """
    sizes = np.abs(V)
    largest = sizes.max(axis=0, initial=0.0)
    n_tiny = np.count_nonzero((sizes > 0) & (sizes < 2.0**-17 * largest), axis=0)
    return bool(np.all(n_tiny * 2.0**-39 * largest <= 5e-12 * sizes.sum(axis=0)))
