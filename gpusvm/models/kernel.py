"""A model whose decision values are weighted sums of kernel values, plus intercepts."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from ..backends import backend_of, times
from ..backends.csr import without_empty_columns
from ..backends.protocol import Array, Backend, Expansion, Kernel, Matrix
from ..backends.votes import class_pairs, pair_slots
from ..inputs.arrays import to_numpy
from .arrays import Packable, cast, is_sparse, on_backend, take_rows, widest_float
from .duplicates import first_copies
from .linear import LinearModel

# Turning a dot product into a kernel value takes as long as this many multiply-adds.
ENTRY_WORK = 12
# Linear weights may take this many entries even where sparse vectors take fewer.
SMALL_WEIGHTS = 1 << 22


@dataclass(frozen=True, eq=False)
class KernelModel(Packable):
    """``K(X, vectors) @ coef + intercept``, or with `segments` its one-vs-one form.

    One-vs-one follows LIBSVM. The vectors are sorted by class, and `coef` has a column for each
    of a vector's other classes, ascending. There is one output for each pair of classes, in the
    order and with the sign that `backends.votes` describes; that holds for two classes too.

    With the precomputed kernel there are no vectors: X holds kernel values, and `indices` picks
    its columns (all of them, if None). The arrays may lie on any backend and must not be changed.
    """

    kernel: Kernel
    vectors: Matrix | None  # dense or CSR, (vectors, features)
    coef: Array  # float64, (vectors, columns)
    intercept: Array  # float64, (outputs,)
    segments: np.ndarray | None = None  # int64 offsets of the classes, from 0 to len(coef)
    indices: np.ndarray | None = None  # the training row of each vector
    scale: float = 1.0  # the size of a difference between decision values that matters

    @property
    def n_outputs(self) -> int:
        return self.intercept.shape[0]

    @property
    def sums_by_class(self) -> bool:
        """Whether there are over two classes. Two have one column, which needs no segments."""
        return self.segments is not None and len(self.segments) > 3

    @property
    def work_per_row(self) -> int:
        return 0 if self.vectors is None else self.cached("work", self._work)

    def for_width(self, n_features: int) -> KernelModel | LinearModel:
        return self.as_linear() if self.kernel.name == "linear" and self.collapses() else self

    def values(self, X: Matrix, backend: Backend) -> Array:
        """Decision values in float64, of shape (rows, outputs)."""
        if (model := self.for_width(X.shape[1])) is not self:
            return model.values(X, backend)
        if self.vectors is not None:
            return self.values_in(backend.xp.float64, X, backend)
        if self.indices is not None:
            columns = self.cached(("columns", backend), backend.asarray, self.indices)
            X = X[:, columns] if is_sparse(X) else backend.xp.take(X, columns, axis=1)
        return self.joined(self._times_coef(cast(X, backend.xp.float64, backend), backend), backend)

    def values_in(self, dtype: Any, X: Matrix, backend: Backend) -> Array:
        """Values that are as accurate as an `Expansion` promises for that dtype."""
        if self.coef.shape[0]:
            return self.joined(self.expansion(backend)(X, dtype), backend)
        shape = X.shape[0], self.n_outputs * (1 + self.sums_by_class)
        return self.joined(backend.xp.zeros(shape, dtype=dtype, device=backend.device), backend)

    def expansion(self, backend: Backend) -> Expansion:
        return self.cached(backend, self._expansion, backend)

    def merged(self, backend: Backend) -> KernelModel:
        """The same values from arrays on `backend`, and one vector in place of many copies."""
        return self.cached(("merged", backend), self._merged, backend)

    def joined(self, sums: Array, backend: Backend) -> Array:
        """From the sums over each class to a value for each output."""
        key = backend, sums.dtype
        counter, intercept = self.cached(key, self._joining, *key)
        return sums + intercept if counter is None else counter.pair_values(sums, intercept)

    def some_vectors(self, rows: np.ndarray, backend: Backend) -> Matrix:
        """The vectors at these host indices, on `backend`."""
        home = backend_of(self.vectors)
        with home.activated():
            part = to_numpy(take_rows(self.vectors, rows, home))
        return on_backend(part, backend)

    def output_sums(self, terms: np.ndarray) -> np.ndarray:
        """For a host table shaped as `coef`, the sum of each output's entries."""
        if self.segments is None or not self.sums_by_class:
            return terms.sum(axis=0)
        sums = np.concatenate([terms[start:stop].sum(axis=0) for start, stop in self._spans()])
        first, second = pair_slots(len(self.segments) - 1)
        return sums[first] + sums[second]

    def as_linear(self) -> LinearModel:
        """The same values from weights, summed in float64. For the linear kernel only."""
        return self.cached("linear", self._collapse)

    def sparse_weights(self) -> Matrix:
        """A linear kernel's weights for sparse vectors, as a host CSR of (outputs, features)."""
        vectors = to_numpy(self.vectors)
        kind, (narrow, used) = type(vectors), without_empty_columns(vectors)
        weights = kind(replace(self, vectors=narrow).as_linear().weights.T)
        parts = weights.data, used[weights.indices], weights.indptr
        return kind(parts, shape=(self.n_outputs, vectors.shape[1]))

    def with_classes(self, order: np.ndarray) -> KernelModel:
        """The one-vs-one model, on the host, whose class i is this one's class ``order[i]``."""
        assert self.segments is not None
        k, counts = len(order), np.diff(self.segments)[order]
        rows = np.concatenate([np.arange(*self.segments[old : old + 2]) for old in order])
        own = np.repeat(np.arange(k), counts)[:, None]
        other = np.arange(k - 1) + (np.arange(k - 1) >= own)
        columns = order[other] - (order[other] > order[own])
        signs = np.where((own < other) == (order[own] < order[other]), 1.0, -1.0)
        pairs, flips = reordered_pairs(order)
        return replace(
            self,
            vectors=None if self.vectors is None else to_numpy(self.vectors)[rows],
            coef=to_numpy(self.coef)[rows[:, None], columns] * signs,
            intercept=to_numpy(self.intercept)[pairs] * flips,
            segments=np.concatenate([[0], np.cumsum(counts)]),
            indices=None if self.indices is None else self.indices[rows],
        )

    def collapses(self) -> bool:
        """Whether dense weights take little more room than the vectors do."""
        n_weights = self.vectors.shape[1] * self.n_outputs  # type: ignore[union-attr]
        return n_weights <= SMALL_WEIGHTS or n_weights <= 4 * _stored_entries(self.vectors)

    def _work(self) -> int:
        return _stored_entries(self.vectors) + ENTRY_WORK * self.coef.shape[0]

    def _collapse(self) -> LinearModel:
        vectors: Any = self.vectors
        backend = backend_of(vectors)
        if not backend.has_float64:
            vectors = to_numpy(vectors)
            backend = backend_of(vectors)
        with backend.activated():
            weights = self._times_coef(cast(vectors, backend.xp.float64, backend).T, backend)
            if self.sums_by_class:
                counter, zeros = self._joining(backend, weights.dtype)
                weights = counter.pair_values(weights, backend.xp.zeros_like(zeros))
            backend.synchronize()
        return LinearModel(weights, self.intercept, self.scale)

    def _expansion(self, backend: Backend) -> Expansion:
        model = self.merged(backend)
        return backend.expansion(self.kernel, model.vectors, model.coef, model.segments)

    def _merged(self, backend: Backend) -> KernelModel:
        narrow = None if backend.has_float64 else backend.xp.float32
        vectors, coef = on_backend(self.vectors, backend, narrow), self.coef
        offsets = self.segments if self.sums_by_class else None
        first = first_copies(vectors, backend)
        if first is not None:
            kept, coef, offsets = _merge_copies(first, to_numpy(coef), offsets)
            vectors = take_rows(vectors, kept, backend)
        coef = on_backend(coef, backend, widest_float(backend))
        return replace(self, vectors=vectors, coef=coef, segments=offsets, indices=None)

    def _spans(self) -> Iterable[tuple[int, int]]:
        return pairwise(self.segments.tolist())  # type: ignore[union-attr]

    def _times_coef(self, A: Matrix, backend: Backend) -> Array:
        """``A @ coef``, with the sums over each class side by side."""
        coef = self.cached(("coef", backend), on_backend, self.coef, backend, backend.xp.float64)
        if not self.sums_by_class:
            return times(A, coef)
        parts = [times(A[:, start:stop], coef[start:stop, :]) for start, stop in self._spans()]
        return backend.xp.concat(parts, axis=1)

    def _joining(self, backend: Backend, dtype: Any) -> tuple[Any, Array]:
        intercept = on_backend(self.intercept, backend, dtype)
        if not self.sums_by_class:
            return None, intercept
        return backend.vote_counter(np.arange(self.coef.shape[1] + 1), dtype), intercept


def _stored_entries(vectors: Any) -> int:
    return vectors.nnz if is_sparse(vectors) else vectors.shape[0] * vectors.shape[1]


def reordered_pairs(order: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """When class i becomes the old ``order[i]``: each new pair's old index, and -1 if it flips.

    Intercepts and Platt's offsets change sign with a flip; Platt's slopes do not.
    """
    k = len(order)
    first, second = (order[classes] for classes in class_pairs(k))
    low, high = np.minimum(first, second), np.maximum(first, second)
    return low * (2 * k - low - 1) // 2 + high - low - 1, np.where(first < second, 1.0, -1.0)


def _merge_copies(
    first: np.ndarray, coef: np.ndarray, offsets: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """One vector for all copies within a segment, with the sum of their coefficients."""
    keys = first
    if offsets is not None:
        keys = first + len(first) * np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
    order = np.argsort(keys, kind="stable")
    starts = np.flatnonzero(np.diff(keys[order], prepend=-1))
    merged = np.add.reduceat(coef[order], starts, axis=0)
    return order[starts], merged, None if offsets is None else np.searchsorted(starts, offsets)
