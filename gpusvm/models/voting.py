"""One-vs-one classification: pair values from class sums, and votes from pair values.

Pairs (i, j) with i < j come in lexicographic order, and a positive value favours class i.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..backends.protocol import Array, Backend
from .arrays import Packable, cast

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


@dataclass(frozen=True, eq=False)
class OneVsOne(Packable):
    """Turns pair values of shape (rows, pairs) into classes.

    `order` lists the classes as LIBSVM numbered them, if not ascending. A tied vote goes to the
    class that comes first in it, and a pair value of exactly zero to the one that comes last.
    """

    n_classes: int
    order: np.ndarray | None = None

    @property
    def rank(self) -> np.ndarray:
        return np.arange(self.n_classes) if self.order is None else np.argsort(self.order)

    def winners(self, values: Array, backend: Backend) -> Array:
        """The index of each row's class."""
        if self.n_classes == 2 and self.order is None:
            return cast(values[:, 0] <= 0, backend.xp.int32, backend)
        tally = self._tally(backend, values.dtype)
        return backend.xp.argmax(tally.wins(values) + tally.losses_and_ties, axis=1)

    def best_scores(self, values: Array, backend: Backend) -> Array:
        """As `winners`, but a tie goes to the highest of `scores`."""
        return backend.xp.argmax(self.scores(values, backend), axis=1)

    def scores(self, values: Array, backend: Backend) -> Array:
        """scikit-learn's one-vs-rest scores: votes, plus summed values squashed to within 1/3.

        Here, as there, a pair value of exactly zero is a vote for the pair's first class.
        """
        tally = self._tally(backend, values.dtype)
        votes = tally.balance(cast(values >= 0, values.dtype, backend)) + tally.losses
        confidence = tally.balance(values)
        return votes + confidence / (3 * (abs(confidence) + 1))

    def _tally(self, backend: Backend, dtype: Any) -> _Tally:
        return self._kept((backend, dtype), _Tally, self, backend, dtype)


@functools.lru_cache(maxsize=16)
def plain_voting(n_classes: int) -> OneVsOne:
    """Voting among classes in ascending order, whose tables all such models share."""
    return OneVsOne(n_classes)


class _Tally:
    """The tables that sum pair values by class, on one backend."""

    def __init__(self, voting: OneVsOne, backend: Backend, dtype: Any) -> None:
        self.backend, self.n_classes = backend, voting.n_classes
        k, rank = voting.n_classes, voting.rank
        first, second = class_pairs(k)
        pairs = np.arange(len(first))
        # Votes if every pair went to its second class.
        self.losses = backend.asarray(np.arange(k), dtype)
        self.losses_and_ties = backend.asarray(np.arange(k) - rank / (2 * k), dtype)
        swapped = rank[first] > rank[second]
        self.takes_zero = backend.asarray(swapped) if swapped.any() else None

        signs: np.ndarray
        if k <= MAX_CLASSES_BY_PRODUCT:
            signs = np.zeros((len(pairs), k))
            signs[pairs, first], signs[pairs, second] = 1, -1
        else:
            as_first, as_second = pair_slots(k)
            source, signs = np.empty(2 * len(pairs), np.int32), np.ones(2 * len(pairs))
            source[as_first], source[as_second], signs[as_second] = pairs, pairs, -1
            self.source, signs = backend.asarray(source), signs.reshape(k, k - 1)
        self.signs = backend.asarray(signs, dtype)

    def balance(self, values: Array) -> Array:
        """For each class, the values of the pairs that it leads less those that it follows."""
        k, xp = self.n_classes, self.backend.xp
        if k <= MAX_CLASSES_BY_PRODUCT:
            return values @ self.signs
        table = xp.reshape(xp.take(values, self.source, axis=1), (-1, k, k - 1))
        return xp.sum(table * self.signs, axis=2)

    def wins(self, values: Array) -> Array:
        won = values > 0
        if self.takes_zero is not None:
            won = won | ((values == 0) & self.takes_zero)
        return self.balance(cast(won, values.dtype, self.backend))
