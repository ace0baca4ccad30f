"""The `VoteCounter` in one compiled pass for each step, and winners from only some pairs."""

from __future__ import annotations

import numpy as np

from .. import native
from ..protocol import Array, Kernel, Matrix
from .expansion import Block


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


def election_pays(n_classes: int, n_vectors: int, work_per_row: int) -> bool:
    """Costs are in float32 multiply-adds: for each pair, and each vector in two or three rounds."""
    return n_classes * (n_vectors + 120 * n_classes) > 300 * n_vectors + 3 * work_per_row


class CpuElection:
    def __init__(
        self,
        kernel: Kernel,
        Y: Matrix,
        V: Array,
        segments: np.ndarray,
        intercept: Array,
        rank: np.ndarray,
    ) -> None:
        self._block, self._n_vectors = Block(kernel, Y), len(V)
        arrays = (V, float), (segments, np.int64), (intercept, float), (rank, np.int32)
        self._model = [np.ascontiguousarray(*pair) for pair in arrays]

    def __call__(self, X: Matrix) -> np.ndarray:
        entries = self._block(X, np.empty((self._n_vectors, X.shape[0])))
        native.load("votes").elect(entries, *self._model, out := np.empty(X.shape[0], np.int32))
        return out
