"""One-vs-one classification: from pair values to classes."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..backends.protocol import Array, Backend
from .arrays import Packable


@dataclass(frozen=True, eq=False)
class OneVsOne(Packable):
    """Turns values of shape (rows, pairs), ordered as `backends.tally` says, into classes.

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
        return self.tally(backend, values.dtype).winners(values)

    def best_scores(self, values: Array, backend: Backend) -> Array:
        """As `winners`, but a tie goes to the highest of `scores`."""
        return backend.xp.argmax(self.scores(values, backend), axis=1)

    def scores(self, values: Array, backend: Backend) -> Array:
        """scikit-learn's one-vs-rest scores."""
        return self.tally(backend, values.dtype).scores(values)

    def tally(self, backend: Backend, dtype: Any) -> Any:
        return self._kept((backend, dtype), lambda: backend.tally(self.rank, dtype))


@functools.lru_cache(maxsize=16)
def plain_voting(n_classes: int) -> OneVsOne:
    """Voting among classes in ascending order, whose tables all such models share."""
    return OneVsOne(n_classes)
