"""The RBF expansion between rounded points, on the compiled extension."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .. import native
from ..precision import EPS32, HUGE32, TINY32
from ..protocol import Array, Duels, Matrix, RoundedSums
from .expansion import native_matrix

# Up to this many features the exponential outweighs the products, and points stay in float32.
NARROW_FEATURES = 16
_MOST_FEATURES = 1 << 16
_SAMPLE_ROWS = 256
# The error of `rough_exp2` in kernels/cpu/tiles/rounded.h.
EXP_ERROR = 3.1e-6


def _engine(n_features: int) -> Any:
    """The compiled class for points of this width, or None."""
    name = "Float32" if n_features <= NARROW_FEATURES else "Int16"
    return getattr(native.load("rounded"), name, None) if n_features <= _MOST_FEATURES else None


def _sample(Y: Matrix) -> Matrix:
    return Y[:: 1 + Y.shape[0] // _SAMPLE_ROWS]


def rounded_cost(Y: Matrix, n_columns: int) -> float:
    """Both passes' times are in dense float32 features an entry, as measured under AVX2."""
    n_vectors, d = Y.shape
    if _engine(d) is None:
        return math.inf
    stored = Y.nnz / n_vectors if hasattr(Y, "nnz") else np.count_nonzero(_sample(Y), axis=1).mean()
    plain = 2 * stored if d >= 24 and stored <= 0.3 * d else d
    rounded = d if d <= NARROW_FEATURES else 0.55 * d + 4
    sums = min(n_columns - 1, 16)
    return float((rounded + 8.5 + sums) / (plain + 15 + sums))


class CpuRoundedVectors:
    """Points in the units that kernels/cpu/tiles/points.h describes."""

    def __init__(self, gamma: float, Y: Matrix) -> None:
        n_vectors, d = Y.shape
        self.gamma, self.engine, self.narrow = gamma, _engine(d), d <= NARROW_FEATURES
        self.scale = math.sqrt(2**24 * gamma / math.log(2))
        self.centre = np.asarray(_sample(Y).mean(axis=0, dtype=float)).ravel()
        width, dtype = (d, "float32") if self.narrow else (d + -d % 4, "int16")
        self.values = np.empty((n_vectors, width), dtype)
        found = np.empty((n_vectors, 2), np.float32)
        self.engine.round(native_matrix(Y), self.centre, self.scale, self.values, found)
        self.steps, self.in_range = found[:, 0], bool(np.isfinite(found).all())

    def points(self, start: int, stop: int) -> Array:
        steps = self.steps[start:stop, None].astype(float) / self.scale
        return self.values[start:stop, : len(self.centre)] * steps

    def expansion(self, V: Array, segments: np.ndarray | None) -> CpuRoundedExpansion:
        return CpuRoundedExpansion(self, V, np.array([0, len(V)]) if segments is None else segments)


def rounded(gamma: float, Y: Matrix) -> CpuRoundedVectors | None:
    if not TINY32 < gamma < HUGE32 or _engine(Y.shape[1]) is None:
        return None
    vectors = CpuRoundedVectors(gamma, Y)
    return vectors if vectors.in_range else None


class CpuRoundedExpansion:
    def __init__(self, Y: CpuRoundedVectors, V: Array, segments: np.ndarray) -> None:
        self._Y, self._V, self._segments = Y, V, segments
        self._compiled = self._packed(np.arange(len(V)), V, segments)
        # The roundings that a term passes in a tile's sum, and that an exponent passes.
        in_sum, in_exponent = 34 if V.shape[1] == 1 else 64, len(Y.centre) + 2 if Y.narrow else 4
        self.error = EXP_ERROR + in_sum * EPS32, 2 * in_exponent * EPS32 * Y.gamma

    def _packed(self, rows: np.ndarray, V: Array, segments: np.ndarray) -> Any:
        """The compiled expansion of these vectors, for which V has the weights."""
        # A tile's squares are weighted by its largest weight, so like sizes go together.
        Y, sizes = self._Y, np.abs(V).max(axis=1)
        owners = np.repeat(np.arange(len(segments) - 1), np.diff(segments))
        order = np.argsort(owners + sizes / (2 * sizes.max(initial=1e-300)), kind="stable")
        rows, offsets = rows[order], segments.tolist()
        return Y.engine(Y.values[rows], Y.steps[rows], Y.centre, Y.scale, V[order], offsets)

    def _evaluate(self, parts: list[Any], X: Matrix, order: Any, counts: Any) -> RoundedSums:
        """Each of the compiled parts, for its count of the rows in `order`."""
        widths = (parts[0].n_segments * parts[0].n_columns,), (parts[0].n_segments,), (), ()
        out = RoundedSums(*(np.empty((X.shape[0], *width), np.float32) for width in widths))
        self._Y.engine.evaluate(parts, native_matrix(X), order, counts, *out)
        return out

    def __call__(self, X: Matrix) -> RoundedSums:
        order = np.arange(X.shape[0], dtype=np.int32)
        return self._evaluate([self._compiled], X, order, [len(order)])

    def duels(self) -> Duels:
        V, segments, k = self._V, self._segments, len(self._segments) - 1
        every, owners = np.arange(len(V)), np.repeat(np.arange(k), np.diff(segments))
        own, others = [], []
        for c in range(k):
            rows = every[segments[c] : segments[c + 1]]
            own.append(self._packed(rows, V[rows], np.array([0, len(rows)])))
            column = V[every, np.minimum(c - (c > owners), k - 2)] * (owners != c)
            rows = np.flatnonzero(column)
            others.append(self._packed(rows, column[rows, None], rows.searchsorted(segments)))

        def play(X: Matrix, classes: np.ndarray) -> RoundedSums:
            groups = classes.argsort().astype(np.int32), np.bincount(classes, minlength=k).tolist()
            mine, theirs = (self._evaluate(parts, X, *groups) for parts in (own, others))
            is_own = np.arange(k) == classes[:, None]
            theirs.squares[is_own] = mine.squares[:, 0]
            return theirs._replace(sums=mine.sums + theirs.sums[~is_own].reshape(-1, k - 1))

        return play
