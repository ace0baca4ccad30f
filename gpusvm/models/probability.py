"""Class probabilities from decision values."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ..backends.protocol import Array, Backend, DType
from ..backends.votes import pair_slots
from .arrays import cast, widest_float
from .multilabel import CERTAIN_ODDS
from .precision import Float32Pass, ProbabilityRule
from .voting import OneVsOne

# LIBSVM keeps pairwise probabilities this far from 0 and 1, so that coupling stays well posed.
MIN_PROBABILITY = 1e-7
# Tempered log odds go no further, so that sums of their exponentials fit in float32.
MOST_ODDS = 60.0
N_DENSITY_MARKS = 10


@dataclass(frozen=True, eq=False)
class Platt(ProbabilityRule):
    """A pair's first class has probability ``1 / (1 + exp(slope * value + offset))``.

    `terms` has the slopes and the offsets, LIBSVM's probA and probB, on the host.
    The pairs are then coupled by LIBSVM's iteration; a single pair only if `couples_two`, as in
    scikit-learn, which thereby moves it by up to 0.005.
    """

    voting: OneVsOne
    terms: np.ndarray
    couples_two: bool = False

    @property
    def iterates(self) -> bool:
        return self.voting.n_classes > 2 or self.couples_two

    def odds_error(self, rough: Float32Pass) -> float:
        # The least error can change where the iteration stops, and with that its result.
        return math.inf if self.iterates else float(abs(self.terms[0, 0]) * rough.likely[0])

    def __call__(self, values: Array, backend: Backend) -> Array:
        terms = self.cached(backend, backend.asarray, self.terms, widest_float(backend))
        counter, limit = (
            self.voting.counter(backend, values.dtype),
            math.log(1 / MIN_PROBABILITY - 1),
        )
        return counter.probabilities(values, terms, limit, self.iterates)


@dataclass(frozen=True, eq=False)
class Tempered(ProbabilityRule):
    """Temperature scaling for pairs: each value over one temperature is that pair's log odds.

    A class's share is one over the sum of all classes' odds against it (Price, Knerr, Personnaz
    and Dreyfus, 1994). That is the softmax, if the values are differences of classes' scores.
    `terms` is laid out as `Platt`'s.
    """

    n_classes: int
    terms: np.ndarray

    @classmethod
    def of(cls, temperature: float, n_classes: int, platt: np.ndarray) -> Tempered:
        """A pair that lacks a class keeps the certainty that its sigmoid has."""
        idle = (platt[0] == 0) & (np.abs(platt[1]) == CERTAIN_ODDS)
        return cls(n_classes, np.stack([np.where(idle, 0, -1 / temperature), platt[1] * idle]))

    def _tables(self, backend: Backend, dtype: DType) -> tuple[Array, Array]:
        places = np.concatenate(pair_slots(self.n_classes)).argsort().astype(np.int32)
        return backend.asarray(self.terms, dtype), backend.asarray(places)

    def __call__(self, values: Array, backend: Backend) -> Array:
        xp, k, (n_rows, n_pairs) = backend.xp, self.n_classes, values.shape
        terms, places = self.cached((backend, values.dtype), self._tables, backend, values.dtype)
        step, sums = max(backend.chunk_bytes // (128 * n_pairs), 1), []
        for start in range(0, n_rows, step):
            odds = values[start : min(start + step, n_rows), :] * terms[0, :] + terms[1, :]
            odds = xp.exp(xp.clip(odds, -MOST_ODDS, MOST_ODDS))
            against = xp.take(xp.concat([odds, 1 / odds], axis=1), places, axis=1)
            sums.append(xp.sum(xp.reshape(against, (-1, k, k - 1)), axis=2))
        shares = 1 / (1 + xp.concat(sums))
        return shares / xp.sum(shares, axis=1, keepdims=True)

    def odds_error(self, rough: Float32Pass) -> float:
        return 2 * float(np.max(rough.likely * -self.terms[0]))


@dataclass(frozen=True, eq=False)
class Sigmoids(ProbabilityRule):
    """Each class's sigmoid, divided by their sum. `terms` has slopes and offsets of log odds."""

    terms: np.ndarray | None = None

    def _terms(self, dtype: DType, backend: Backend) -> Array | None:
        if self.terms is None:
            return None
        return self.cached((backend, dtype), backend.asarray, self.terms, dtype)

    def _log_odds(self, values: Array, backend: Backend) -> Array:
        terms = self._terms(values.dtype, backend)
        return values if terms is None else values * terms[0, :] + terms[1, :]

    def _log_sigmoids(self, values: Array, backend: Backend) -> Array:
        if backend.log_sigmoids:
            return backend.log_sigmoids(values, self._terms(values.dtype, backend))
        xp, odds = backend.xp, self._log_odds(values, backend)
        odds = xp.concat([-odds, odds], axis=1) if values.shape[1] == 1 else odds
        return -xp.logaddexp(xp.zeros_like(odds), -odds)

    def __call__(self, values: Array, backend: Backend) -> Array:
        if backend.log_sigmoids:  # the fewest launches
            return Softmax()(self._log_sigmoids(values, backend), backend)
        xp, odds = backend.xp, self._log_odds(values, backend)
        with np.errstate(over="ignore"):
            if values.shape[1] == 1:
                return 1 / (1 + xp.exp(xp.concat([odds, -odds], axis=1)))
            # A common factor keeps the largest from vanishing.
            shift = xp.minimum(xp.max(odds, axis=1, keepdims=True), 0.0)
            shares = 1 / (xp.exp(shift) + xp.exp(shift - odds))
        return shares / xp.sum(shares, axis=1, keepdims=True)

    def narrowed(self, values: Array, backend: Backend) -> Array:
        if values.shape[1] > 1:  # rounding would spoil the differences between large log odds
            return self(values, backend)
        return Sigmoids()(
            cast(self._log_odds(values, backend), backend.xp.float32, backend), backend
        )

    def logarithms(self, values: Array, backend: Backend) -> Array:
        return Softmax().logarithms(self._log_sigmoids(values, backend), backend)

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
        return 2 * rough.largest_likely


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
