"""A model whose decision values are weighted sums of kernel values, plus intercepts."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from ..backends import backend_of
from ..backends.csr import times, without_empty_columns
from ..backends.memory import finish_work, using
from ..backends.precision import EPS32, largest_entry
from ..backends.protocol import Array, Backend, Kernel, Matrix
from ..backends.tally import class_pairs
from .arrays import (
    Packable,
    cast,
    in_chunks,
    is_sparse,
    on_backend,
    on_host,
    sparse_row_dots,
    take_rows,
    widest_float,
)
from .duplicates import first_copies
from .linear import LinearModel
from .voting import plain_voting

# Score in float64 once one float32 rounding of every term could move a value by this much of scale.
MAX_FLOAT32_NOISE = 1e-2
# Linear weights may take this many entries even where sparse vectors take fewer.
SMALL_WEIGHTS = 1 << 22


@dataclass(frozen=True, eq=False)
class KernelModel(Packable):
    """``K(X, vectors) @ coef + intercept``, or with `segments` its one-vs-one form.

    One-vs-one follows LIBSVM. The vectors are sorted by class, and `coef` has a column for each
    of a vector's other classes, ascending. There is one output for each pair of classes, in the
    order and with the sign that `backends.tally` describes; that holds for two classes too.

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

    def values(
        self,
        X: Matrix,
        backend: Backend,
        dtype: Any = None,
        then: Callable[[Array], Array] | None = None,
    ) -> Array:
        """Decision values of shape (rows, outputs), in `dtype` or else X's.

        `then` maps each chunk of values to the result, so that they never all exist at once.
        """
        if self.kernel.name == "linear" and self.collapses():
            return self.as_linear().values(X, backend, dtype, then)
        if dtype is None:
            dtype = X.dtype
        key = (backend, X.dtype, dtype)
        evaluate, width = self._kept(key, self._evaluator, *key)
        if then is None:
            return in_chunks(evaluate, X, width, backend)
        return in_chunks(lambda rows: then(evaluate(rows)), X, width, backend)

    def as_linear(self) -> LinearModel:
        """The same values from weights, summed in float64. For the linear kernel only."""
        return self._kept("linear", self._collapse)

    def sparse_weights(self) -> Matrix:
        """A linear kernel's weights for sparse vectors, as a host CSR of (outputs, features)."""
        vectors = on_host(self.vectors)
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
            vectors=None if self.vectors is None else on_host(self.vectors)[rows],
            coef=on_host(self.coef)[rows[:, None], columns] * signs,
            intercept=on_host(self.intercept)[pairs] * flips,
            segments=np.concatenate([[0], np.cumsum(counts)]),
            indices=None if self.indices is None else self.indices[rows],
        )

    @property
    def _class_offsets(self) -> np.ndarray | None:
        """The segments, unless there are but two classes, whose one column needs none."""
        return self.segments if self.segments is not None and len(self.segments) > 3 else None

    def collapses(self) -> bool:
        """Whether dense weights take little more room than the vectors do."""
        vectors: Any = self.vectors
        stored = vectors.nnz if is_sparse(vectors) else vectors.shape[0] * vectors.shape[1]
        return vectors.shape[1] * self.n_outputs <= max(4 * stored, SMALL_WEIGHTS)

    def _collapse(self) -> LinearModel:
        vectors: Any = self.vectors
        backend = backend_of(vectors)
        if not backend.has_float64:
            vectors = on_host(vectors)
            backend = backend_of(vectors)
        with using(backend):
            sums = self._segment_products(backend)(cast(vectors, backend.xp.float64, backend).T)
            zeros = backend.asarray(np.zeros(self.n_outputs))
            weights = self._joiner(backend, sums.dtype)(sums, zeros)
            finish_work(backend)
        return LinearModel(weights, self.intercept, self.scale)

    def _evaluator(
        self, backend: Backend, given: Any, wanted: Any
    ) -> tuple[Callable[[Matrix], Array], int]:
        """The function from rows to values, and the entries that it needs for each row."""
        width = 2 * self.n_outputs
        working = given
        if self.vectors is None:
            working = widest_float(backend)
            sums = self._precomputed_sums(backend)
            width += self.coef.shape[0]
        else:
            sums = self._kept(backend, self._expansion, backend)
            if given != widest_float(backend) and self._outgrows_float32():
                working = widest_float(backend)
                width += 0 if is_sparse(self.vectors) else self.vectors.shape[1]
        join = self._joiner(backend, working)
        intercept = on_backend(self.intercept, backend, backend.xp.result_type(working, wanted))
        widens = self.vectors is not None and working != given
        narrows = intercept.dtype != wanted

        def evaluate(X: Matrix) -> Array:
            values = join(sums(cast(X, working, backend) if widens else X), intercept)
            return cast(values, wanted, backend) if narrows else values

        return evaluate, width

    def _outgrows_float32(self) -> bool:
        vectors: Any = self.vectors
        radius2 = 0.0
        if self.kernel.name in ("linear", "poly") and vectors.shape[0]:
            backend = backend_of(vectors)
            wide = cast(vectors, widest_float(backend), backend)
            if is_sparse(wide):
                radius2 = float(sparse_row_dots(wide, wide.data, backend).max())
            else:
                radius2 = float(backend.xp.max(backend.xp.vecdot(wide, wide)))
        mass = float(np.abs(on_host(self.coef)).sum(axis=0).max(initial=0))
        return mass * largest_entry(self.kernel, radius2) * EPS32 > MAX_FLOAT32_NOISE * self.scale

    def _expansion(self, backend: Backend) -> Callable[[Matrix], Array]:
        vectors: Any = self.vectors
        if not backend.has_float64:
            vectors = on_backend(vectors, backend, backend.xp.float32)
        vectors = on_backend(vectors, backend)
        coef, offsets = self.coef, self._class_offsets
        if not coef.shape[0]:
            n_sums = self.n_outputs * (1 if offsets is None else 2)
            return lambda X: backend.xp.zeros(
                (X.shape[0], n_sums), dtype=X.dtype, device=backend.device
            )
        first = first_copies(vectors, backend)
        if first is not None:
            kept, coef, offsets = _merge_copies(first, on_host(coef), offsets)
            vectors = take_rows(vectors, kept, backend)
        coef = on_backend(coef, backend, widest_float(backend))
        return backend.expansion(self.kernel, vectors, coef, offsets)

    def _precomputed_sums(self, backend: Backend) -> Callable[[Matrix], Array]:
        products = self._segment_products(backend)
        columns = None if self.indices is None else backend.asarray(self.indices.astype(np.int32))

        def sums(K: Matrix) -> Array:
            if columns is not None:
                K = K[:, columns] if is_sparse(K) else backend.xp.take(K, columns, axis=1)
            return products(cast(K, widest_float(backend), backend))

        return sums

    def _segment_products(self, backend: Backend) -> Callable[[Matrix], Array]:
        """``A -> A @ coef``, with the sums over each class side by side."""
        coef = on_backend(self.coef, backend, widest_float(backend))
        if self._class_offsets is None:
            return lambda A: times(A, coef)
        spans = [slice(*ends) for ends in pairwise(self._class_offsets.tolist())]
        return lambda A: backend.xp.concat(
            [times(A[:, span], coef[span, :]) for span in spans], axis=1
        )

    def _joiner(self, backend: Backend, dtype: Any) -> Callable[[Array, Array], Array]:
        """From sums over each class, and the intercepts, to values for each pair of classes."""
        if self._class_offsets is None:
            return operator.add
        return plain_voting(len(self._class_offsets) - 1).tally(backend, dtype).pair_values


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
