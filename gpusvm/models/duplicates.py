"""Finding the rows of a matrix that repeat an earlier row exactly."""

from __future__ import annotations

import numpy as np

from ..backends import times
from ..backends.protocol import Array, Backend, Matrix
from .arrays import (
    CHUNK_ENTRIES,
    cast,
    is_sparse,
    sparse_row_dots,
    take_rows,
    widest_float,
)

# With fewer rows or repeats, or a smaller share of repeats, merging costs more than it saves.
MIN_ROWS, MIN_REPEATS, MIN_SHARE = 1000, 300, 0.04
_SPARSE_HASH_WIDTH = 65521


def first_copies(X: Matrix, backend: Backend) -> np.ndarray | None:
    """For each row, the index of its first copy; None if too few rows repeat to be worth merging.

    Rows are sorted by a hash and compared with their neighbours, so a collision can only hide a
    repeat, never invent one.
    """
    n_rows = X.shape[0]
    if n_rows < MIN_ROWS:
        return None
    xp = backend.xp
    hashes = _hash_rows(X, backend)
    ascending = xp.sort(hashes, stable=False)
    tied = ascending[1:] == ascending[:-1]
    if int(xp.count_nonzero(tied)) < max(MIN_REPEATS, MIN_SHARE * n_rows):
        return None

    order = backend.to_host(xp.astype(xp.argsort(hashes, stable=False), xp.int32))
    suspects = np.flatnonzero(backend.to_host(tied))
    is_new = np.ones(n_rows, bool)
    step = len(suspects) if is_sparse(X) else max(CHUNK_ENTRIES // X.shape[1], 1)
    for begin in range(0, len(suspects), step):
        at = suspects[begin : begin + step]
        is_new[at + 1] = ~_rows_equal(X, order[at], order[at + 1], backend)
    first = np.empty(n_rows, np.intp)
    starts = np.flatnonzero(is_new)
    first[order] = np.minimum.reduceat(order, starts).repeat(np.diff(starts, append=n_rows))
    return first


def _hash_rows(X: Matrix, backend: Backend) -> Array:
    dtype = widest_float(backend)
    width = min(X.shape[1], _SPARSE_HASH_WIDTH) if is_sparse(X) else X.shape[1]
    # Small enough that no finite row overflows.
    direction = np.random.default_rng(0).uniform(0.25, 0.5, width) / X.shape[1]
    direction = backend.asarray(direction, dtype)
    if is_sparse(X) and width == X.shape[1]:
        return times(X, direction[:, None])[:, 0]
    if is_sparse(X):
        return sparse_row_dots(X, direction[X.indices % width], backend)
    step = max(backend.chunk_bytes // (8 * width), 1)
    parts = (X[start : min(start + step, X.shape[0]), :] for start in range(0, X.shape[0], step))
    return backend.xp.concat([backend.xp.vecdot(cast(x, dtype, backend), direction) for x in parts])


def _rows_equal(X: Matrix, these: np.ndarray, those: np.ndarray, backend: Backend) -> np.ndarray:
    left, right = take_rows(X, these, backend), take_rows(X, those, backend)
    if is_sparse(X):
        difference = left - right
        distances = sparse_row_dots(difference, backend.xp.sign(difference.data), backend)
        return backend.to_host(distances == 0)
    return backend.to_host(backend.xp.all(left == right, axis=1))
