"""The `VoteCounter` in array-API code."""

from __future__ import annotations

import numpy as np

from ..protocol import Array, Backend, DType
from ..votes import class_pairs, pair_slots
from .coupling import couple

# Up to here a product with the pairs' incidence matrix beats gathering, despite its zeros.
MAX_CLASSES_BY_PRODUCT = 64


class GenericVoteCounter:
    """Holds the tables for values of one dtype on one backend."""

    def __init__(self, backend: Backend, rank: np.ndarray, dtype: DType) -> None:
        k = len(rank)
        self._backend, self._n_classes, self._dtype = backend, k, dtype
        self._rank, (first, second) = rank.astype(np.int32), class_pairs(k)
        pairs, slots = np.arange(len(first)), pair_slots(k)
        self._slots = [backend.asarray(half) for half in slots]
        # Votes if every pair went to its second class.
        self._losses = backend.asarray(np.arange(k), dtype)
        self._losses_and_ties = backend.asarray(np.arange(k) - rank / (2 * k), dtype)
        swapped = rank[first] > rank[second]
        self._takes_zero = backend.asarray(swapped) if swapped.any() else None

        signs: np.ndarray
        if k <= MAX_CLASSES_BY_PRODUCT:
            signs = np.zeros((len(pairs), k))
            signs[pairs, first], signs[pairs, second] = 1, -1
        else:
            source, signs = np.empty(2 * len(pairs), np.int32), np.ones(2 * len(pairs))
            source[slots[0]], source[slots[1]], signs[slots[1]] = pairs, pairs, -1
            self._source, signs = backend.asarray(source), signs.reshape(k, k - 1)
        self._signs = backend.asarray(signs, dtype)

    def pair_values(self, sums: Array, intercept: Array) -> Array:
        take, (first, second) = self._backend.xp.take, self._slots
        return take(sums, first, axis=1) + take(sums, second, axis=1) + intercept

    def winners(self, values: Array, error: float = 0.0) -> Array:
        xp = self._backend.xp
        if error:
            # The compiled counters leave fewer rows in doubt: they bound each class's wins.
            standings = self._standings(values)
            leaders = xp.count_nonzero(
                standings == xp.max(standings, axis=1, keepdims=True), axis=1
            )
            sure = xp.all(abs(values) > error, axis=1) & (leaders == 1)
            return xp.where(sure, xp.argmax(standings, axis=1), -1)
        if self._n_classes == 2 and self._takes_zero is None:
            return xp.astype(values[:, 0] <= 0, xp.int32)
        return xp.argmax(self._standings(values), axis=1)

    def _standings(self, values: Array) -> Array:
        """Each class's votes, less a fraction for its rank."""
        won = values > 0
        if self._takes_zero is not None:
            won = won | ((values == 0) & self._takes_zero)
        return self._balance(self._backend.xp.astype(won, self._dtype)) + self._losses_and_ties

    def scores(self, values: Array) -> Array:
        votes = self._balance(self._backend.xp.astype(values >= 0, self._dtype)) + self._losses
        confidence = self._balance(values)
        return votes + confidence / (3 * (abs(confidence) + 1))

    def probabilities(self, values: Array, terms: Array, limit: float, iterate: bool) -> Array:
        xp, k, rank = self._backend.xp, self._n_classes, self._rank
        first, second = (rank[classes] for classes in class_pairs(k))
        source, pairs = np.full((k, k), 2 * len(first), np.int32), np.arange(len(first))
        source[first, second], source[second, first] = pairs, pairs + len(first)
        odds = xp.exp(xp.clip(values * terms[0, :] + terms[1, :], -limit, limit)).T
        both = xp.concat([1 / (1 + odds), odds / (1 + odds), xp.zeros_like(odds[:1, :])])
        if not iterate:
            return both[:2, :].T
        pairwise = xp.reshape(
            xp.take(both, self._backend.asarray(source.ravel()), axis=0), (k, k, -1)
        )
        return xp.take(couple(pairwise, self._backend), self._backend.asarray(rank), axis=0).T

    def _balance(self, values: Array) -> Array:
        """For each class, the values of the pairs that it leads less those that it follows."""
        k, xp = self._n_classes, self._backend.xp
        if k <= MAX_CLASSES_BY_PRODUCT:
            return values @ self._signs
        table = xp.reshape(xp.take(values, self._source, axis=1), (-1, k, k - 1))
        return xp.sum(table * self._signs, axis=2)
