"""One-vs-one bookkeeping in array-API code: pair values from class sums, and votes from those.

Pairs (i, j) with i < j come in lexicographic order, and a positive value favours class i.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from .protocol import Array, Backend

# Up to here a product with the pairs' incidence matrix beats gathering, despite its zeros.
MAX_CLASSES_BY_PRODUCT = 64


@functools.lru_cache(maxsize=16)
def class_pairs(n_classes: int) -> tuple[np.ndarray, np.ndarray]:
    """The first and the second class of every pair. The arrays are shared: do not change them."""
    first, second = np.triu_indices(n_classes, 1)
    return first, second


def pair_slots(n_classes: int) -> tuple[np.ndarray, np.ndarray]:
    """Where each pair's two halves lie in a flattened (class, other class) table without diagonal.

    That is the layout of an expansion over class segments with LIBSVM's coefficient columns.
    """
    first, second = class_pairs(n_classes)
    return first * (n_classes - 1) + second - 1, second * (n_classes - 1) + first


class Tally:
    """The tables for values of one dtype on one backend.

    A tied vote goes to the class of the lowest `rank`, and a pair value of exactly zero to the
    class of the higher one.
    """

    def __init__(self, backend: Backend, rank: np.ndarray, dtype: Any) -> None:
        k = len(rank)
        self._backend, self._n_classes, self._dtype = backend, k, dtype
        first, second = class_pairs(k)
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
        """From sums laid out as `pair_slots` says, to values in the intercept's dtype."""
        take, (first, second) = self._backend.xp.take, self._slots
        return take(sums, first, axis=1) + take(sums, second, axis=1) + intercept

    def winners(self, values: Array, error: float = 0.0) -> Array:
        """The index of each row's class, or -1 if that much error in the values might change it.

        The compiled versions clear more rows: all whose leader's sure wins exceed each other
        class's possible wins.
        """
        xp = self._backend.xp
        if error:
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
        """scikit-learn's one-vs-rest scores: votes, plus summed values squashed to within 1/3.

        Here, as there, a pair value of exactly zero is a vote for the pair's first class.
        """
        votes = self._balance(self._backend.xp.astype(values >= 0, self._dtype)) + self._losses
        confidence = self._balance(values)
        return votes + confidence / (3 * (abs(confidence) + 1))

    def _balance(self, values: Array) -> Array:
        """For each class, the values of the pairs that it leads less those that it follows."""
        k, xp = self._n_classes, self._backend.xp
        if k <= MAX_CLASSES_BY_PRODUCT:
            return values @ self._signs
        table = xp.reshape(xp.take(values, self._source, axis=1), (-1, k, k - 1))
        return xp.sum(table * self._signs, axis=2)
