"""Class probabilities from decision values."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ..backends.protocol import Array, Backend
from ..backends.votes import class_pairs
from .arrays import cast, widest_float
from .precision import Float32Pass, ProbabilityRule
from .voting import OneVsOne

# LIBSVM keeps pairwise probabilities this far from 0 and 1, so that coupling stays well posed.
MIN_PROBABILITY = 1e-7
N_DENSITY_MARKS = 10


@dataclass(frozen=True, eq=False)
class Platt(ProbabilityRule):
    """A pair's first class has probability ``1 / (1 + exp(slope * value + offset))``.

    `slope` and `offset` are LIBSVM's probA and probB: host arrays with an entry for each pair.
    The pairs are then coupled by LIBSVM's iteration; a single pair only if `couples_two`, as in
    scikit-learn, which thereby moves it by up to 0.005.
    """

    voting: OneVsOne
    slope: np.ndarray
    offset: np.ndarray
    couples_two: bool = False

    @property
    def iterates(self) -> bool:
        return self.voting.n_classes > 2 or self.couples_two

    def odds_error(self, rough: Float32Pass) -> float:
        # The least error can change where the iteration stops, and with that its result.
        return math.inf if self.iterates else float(abs(self.slope[0]) * rough.likely[0])

    def __call__(self, values: Array, backend: Backend) -> Array:
        xp, k = backend.xp, self.voting.n_classes
        slope, offset, source, rank = self.cached(backend, self._pack, backend)
        exponent = cast(values, slope.dtype, backend).T * slope + offset
        limit = float(np.log(1 / MIN_PROBABILITY - 1))
        odds = xp.exp(xp.clip(exponent, -limit, limit))
        first = 1 / (1 + odds)
        both = [first, odds * first]
        if not self.iterates:
            result = xp.concat(both)
        else:
            zeros = xp.zeros_like(first[:1, :])
            pairwise = xp.reshape(xp.take(xp.concat([*both, zeros]), source, axis=0), (k, k, -1))
            result = xp.take(backend.couple(pairwise), rank, axis=0)
        return cast(xp.reshape(xp.reshape(result.T, (-1,)), (-1, k)), values.dtype, backend)

    def _pack(self, backend: Backend) -> tuple[Array, ...]:
        n_pairs, rank = len(self.slope), self.voting.rank
        first, second = (rank[classes] for classes in class_pairs(len(rank)))
        source = np.full((len(rank), len(rank)), 2 * n_pairs)
        source[first, second] = np.arange(n_pairs)
        source[second, first] = np.arange(n_pairs) + n_pairs
        dtype = widest_float(backend)
        return (
            backend.asarray(self.slope[:, None], dtype),
            backend.asarray(self.offset[:, None], dtype),
            backend.asarray(source.ravel().astype(np.int32)),
            backend.asarray(rank.astype(np.int32)),
        )


@dataclass(frozen=True, eq=False)
class Sigmoids(ProbabilityRule):
    """Each class's sigmoid, divided by their sum. `terms` has slopes and offsets of log odds."""

    terms: np.ndarray | None = None

    def _log_odds(self, values: Array, backend: Backend) -> Array:
        """With a column for each class, even if there are two."""
        if self.terms is not None:
            terms = self.cached((backend, values.dtype), backend.asarray, self.terms, values.dtype)
            values = values * terms[0, :] + terms[1, :]
        return backend.xp.concat([-values, values], axis=1) if values.shape[1] == 1 else values

    def __call__(self, values: Array, backend: Backend) -> Array:
        xp, odds = backend.xp, self._log_odds(values, backend)
        with np.errstate(over="ignore"):
            if values.shape[1] == 1:
                return 1 / (1 + xp.exp(-odds))
            # A common factor keeps the largest from vanishing.
            shift = xp.minimum(xp.max(odds, axis=1, keepdims=True), 0.0)
            shares = 1 / (xp.exp(shift) + xp.exp(shift - odds))
        return shares / xp.sum(shares, axis=1, keepdims=True)

    def logarithms(self, values: Array, backend: Backend) -> Array:
        xp, odds = backend.xp, self._log_odds(values, backend)
        return Softmax().logarithms(-xp.logaddexp(xp.zeros_like(odds), -odds), backend)

    def odds_error(self, rough: Float32Pass) -> float:
        errors = rough.likely if self.terms is None else rough.likely * np.abs(self.terms[0])
        return float(errors.max()) * min(len(errors), 2)


class Softmax(ProbabilityRule):
    def __call__(self, values: Array, backend: Backend) -> Array:
        xp = backend.xp
        shares = xp.exp(values - xp.max(values, axis=1, keepdims=True))
        return shares / xp.sum(shares, axis=1, keepdims=True)

    def logarithms(self, values: Array, backend: Backend) -> Array:
        xp = backend.xp
        values = values - xp.max(values, axis=1, keepdims=True)
        return values - xp.log(xp.sum(xp.exp(values), axis=1, keepdims=True))

    def odds_error(self, rough: Float32Pass) -> float:
        return 2 * float(rough.likely.max())


def density_levels() -> np.ndarray:
    """An inlier's probability, by the number of marks that its decision value has reached."""
    return np.clip(np.arange(N_DENSITY_MARKS + 1) / N_DENSITY_MARKS, 0.001, 0.999)


@dataclass(frozen=True, eq=False)
class Density(ProbabilityRule):
    """The probabilities of outlier and inlier (Que and Lin, 2022)."""

    marks: np.ndarray

    def __call__(self, values: Array, backend: Backend) -> Array:
        xp = backend.xp
        reached = xp.searchsorted(backend.asarray(self.marks), values[:, 0], side="right")
        inlier = xp.take(backend.asarray(density_levels()), reached)
        return xp.stack([1 - inlier, inlier], axis=1)


class Certainty(ProbabilityRule):
    """Of the only class."""

    def __call__(self, values: Array, backend: Backend) -> Array:
        return backend.asarray(np.ones((values.shape[0], 1)))
