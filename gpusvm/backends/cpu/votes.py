"""The `VoteCounter` in one compiled pass for each step."""

from __future__ import annotations

import numpy as np

from .. import native


class CpuVoteCounter:
    def __init__(self, rank: np.ndarray) -> None:
        self._module, self._rank = native.load("votes"), rank.astype(np.int32)

    def pair_values(self, sums: np.ndarray, intercept: np.ndarray) -> np.ndarray:
        values = np.empty((len(sums), len(intercept)), intercept.dtype)
        sums, intercept = np.ascontiguousarray(sums), np.ascontiguousarray(intercept)
        self._module.join_pairs(sums, len(self._rank), intercept, values)
        return values

    def winners(self, values: np.ndarray, error: float = 0.0) -> np.ndarray:
        winners = np.empty(len(values), np.int32)
        self._module.winners(np.ascontiguousarray(values), self._rank, winners, error)
        return winners

    def scores(self, values: np.ndarray) -> np.ndarray:
        scores = np.empty((len(values), len(self._rank)), values.dtype)
        self._module.class_scores(np.ascontiguousarray(values), scores)
        return scores

    def probabilities(
        self, values: np.ndarray, terms: np.ndarray, limit: float, iterate: bool
    ) -> np.ndarray:
        values, out = np.ascontiguousarray(values, float), np.empty((len(values), len(self._rank)))
        native.load("coupling").couple(
            values, self._rank, np.ascontiguousarray(terms), limit, iterate, out
        )
        return out
