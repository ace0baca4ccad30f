"""One-vs-one classification: from pair values to classes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..backends.protocol import Array, Backend, Matrix
from .arrays import on_backend
from .kernel import KernelModel
from .precision import VALUE_ERROR, Float32Pass, LabelRule, Rule


@dataclass(frozen=True, eq=False)
class OneVsOne(LabelRule):
    """The class that wins most pairs, for values ordered as `backends.votes` says.

    `order` lists the classes as LIBSVM numbered them, if not ascending. A tied vote goes to the
    class that comes first in it, and a pair value of exactly zero to the one that comes last.
    """

    n_classes: int
    order: np.ndarray | None = None

    @property
    def rank(self) -> np.ndarray:
        return np.arange(self.n_classes) if self.order is None else np.argsort(self.order)

    def __call__(self, values: Array, backend: Backend) -> Array:
        return self.counter(backend, values.dtype).winners(values)

    def within(self, values: Array, error: float, backend: Backend) -> tuple[Array, Array]:
        winners = self.counter(backend, values.dtype).winners(values, error)
        return winners, winners < 0

    def election(self, model: Any, backend: Backend) -> Callable[[Matrix], Array] | None:
        """A way to a model's winners that skips most pairs, where that pays."""
        if self.n_classes < 4 or not isinstance(model, KernelModel):
            return None
        return model.cached((backend, self), self._election, model, backend)

    def _election(self, model: KernelModel, backend: Backend) -> Callable[[Matrix], Array] | None:
        vectors = model.vectors if model.sums_by_class else None
        if vectors is None or model.for_width(vectors.shape[1]) is not model:
            return None
        shape = self.n_classes, model.coef.shape[0], model.work_per_row
        if not (model.coef.shape[0] and backend.election_pays(*shape)):
            return None
        own, intercept = model.merged(backend), on_backend(model.intercept, backend)
        assert own.segments is not None
        return backend.election(
            own.kernel, own.vectors, own.coef, own.segments, intercept, self.rank
        )

    def counter(self, backend: Backend, dtype: Any) -> Any:
        return self.cached((backend, dtype), lambda: backend.vote_counter(self.rank, dtype))


@functools.lru_cache(maxsize=16)
def plain_voting(n_classes: int) -> OneVsOne:
    """Voting among classes in ascending order, whose tables all such models share."""
    return OneVsOne(n_classes)


@dataclass(frozen=True, eq=False)
class VoteScores(Rule):
    """scikit-learn's one-vs-rest scores: each class's votes, plus less than a third."""

    voting: OneVsOne

    def __call__(self, values: Array, backend: Backend) -> Array:
        return self.voting.counter(backend, values.dtype).scores(values)

    def pays(self, rough: Float32Pass) -> bool:
        # Each pair puts about that share of the rows in doubt.
        return rough.relative <= min(VALUE_ERROR, 0.3 / rough.model.n_outputs)

    def checked(
        self, values: Array, rough: Float32Pass, sizes: Array | None, backend: Backend
    ) -> tuple[Array, Array]:
        # A score jumps by one where any of its pairs changes sign.
        scaled = values if sizes is None else values / sizes
        nearest = backend.xp.min(abs(scaled), axis=1)
        return self(values, backend), ~(nearest > rough.largest_likely)


@dataclass(frozen=True, eq=False)
class BestScore(LabelRule):
    """The class of the highest of `VoteScores`."""

    voting: OneVsOne

    def __call__(self, values: Array, backend: Backend) -> Array:
        return backend.xp.argmax(VoteScores(self.voting)(values, backend), axis=1)

    def within(self, values: Array, error: float, backend: Backend) -> tuple[Array, Array]:
        # Among classes of equal rank, a vote that may be tied is in doubt.
        level = np.zeros(self.voting.n_classes, np.int32)
        winners = self.cached(
            (backend, values.dtype), backend.vote_counter, level, values.dtype
        ).winners(values, error)
        return winners, winners < 0
