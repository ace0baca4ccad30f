"""Multilabel answers: each output is a classifier of its own, and positive if its label applies."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..backends.protocol import Array, Backend
from .precision import PROBABILITY_ERROR, Float32Pass, LabelRule, ProbabilityRule

# The log odds of a label that no training row has, negated, and of one that all have.
CERTAIN_ODDS = 50.0


class EachLabel(LabelRule):
    """For each row and output, 1 if the value is positive and otherwise 0."""

    def __call__(self, values: Array, backend: Backend) -> Array:
        return backend.xp.astype(values > 0, backend.xp.int32)

    def within(self, values: Array, error: float, backend: Backend) -> tuple[Array, Array]:
        return self(values, backend), ~backend.xp.all(abs(values) > error, axis=1)


@dataclass(frozen=True, eq=False)
class LabelProbabilities(ProbabilityRule):
    """Each output's sigmoid. `terms` has the slopes and offsets of log odds."""

    terms: np.ndarray | None = None

    def _log_odds(self, values: Array, backend: Backend) -> Array:
        if self.terms is None:
            return values
        terms = self.cached((backend, values.dtype), backend.asarray, self.terms, values.dtype)
        return values * terms[0, :] + terms[1, :]

    def __call__(self, values: Array, backend: Backend) -> Array:
        with np.errstate(over="ignore"):
            return 1 / (1 + backend.xp.exp(-self._log_odds(values, backend)))

    def logarithms(self, values: Array, backend: Backend) -> Array:
        odds = self._log_odds(values, backend)
        return -backend.xp.logaddexp(backend.xp.zeros_like(odds), -odds)

    def odds_error(self, rough: Float32Pass) -> float:
        return float(np.max(rough.likely * (1.0 if self.terms is None else np.abs(self.terms[0]))))

    def checked(
        self, values: Array, rough: Float32Pass, sizes: Array | None, backend: Backend
    ) -> tuple[Array, Array | None]:
        # A probability p moves by p (1 - p) times its log odds.
        result, error = self(values, backend), self.odds_error(rough)
        if sizes is None and error / 4 <= PROBABILITY_ERROR:
            return result, None
        error = error * (1.0 if sizes is None else sizes[:, 0])
        steepest = backend.xp.max(result * (1 - result), axis=1)
        return result, ~(error * (steepest + error) <= PROBABILITY_ERROR)


def rarest_labels(indicator: np.ndarray, counts: np.ndarray | None = None) -> np.ndarray:
    """Each row's label of least count, as a class to stratify by. No label is one further class."""
    order = (indicator.sum(axis=0) if counts is None else counts).argsort(kind="stable")
    return np.where(indicator.any(axis=1), order[indicator[:, order].argmax(axis=1)], len(order))
