"""Partial Cholesky factors of a symmetric matrix that is too large to store.

Pivots are added a block at a time, so that the work is in matrix products. `PartialCholesky` keeps
the factor, and a rule for choosing pivots drives it: `GreedyCholesky` here, or the random one of
the LS-SVM preconditioner.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ..backends import require_memory
from ..backends.precision import EPS64
from ..backends.protocol import Array, Backend

# From host indices of rows and of columns to those entries, as a new C-contiguous array on the
# backend. ``slice(None)`` stands for all columns.
Entries = Callable[[np.ndarray, np.ndarray | slice], Array]
# A pivot may have this many times less gain than the best row outside its pool.
PIVOT_SLACK = 16


class PartialCholesky:
    """``factor' diag(signs) factor`` approaches the matrix.

    `remaining`, on the host, is the diagonal of what is left: the Schur complement.
    """

    def __init__(
        self, entries: Entries, diagonal: np.ndarray, backend: Backend, dtype: Any
    ) -> None:
        self.backend, self._entries = backend, entries
        self.remaining = np.array(diagonal, np.float64)
        self.signs = np.empty(0)
        self._storage = backend.xp.empty((0, len(diagonal)), dtype=dtype, device=backend.device)

    @property
    def rank(self) -> int:
        return len(self.signs)

    @property
    def factor(self) -> Array:
        """Of shape (rank, rows of the matrix)."""
        return self._storage[: self.rank, :]

    def reserve(self, rank: int, way_out: str = "Use fewer rows or centres.") -> None:
        """Make room for this rank, which saves copying the factor as it grows."""
        old, backend = self._storage, self.backend
        if rank > old.shape[0]:
            shape = (rank, old.shape[1])
            n_bytes = rank * shape[1] * backend.xp.finfo(old.dtype).bits // 8
            what = f"A factor of rank {rank:,} for {shape[1]:,} rows"
            require_memory(backend, n_bytes, what, way_out)
            self._storage = backend.xp.empty(shape, dtype=old.dtype, device=backend.device)
            if self.rank:
                self._storage[: self.rank, :] = old[: self.rank, :]

    def schur(self, rows: np.ndarray, columns: np.ndarray | slice = slice(None)) -> Array:
        """These entries of the Schur complement."""
        backend, values = self.backend, self._entries(rows, columns)
        if self.rank:
            right, take = self.factor, backend.xp.take
            left = take(right, backend.asarray(rows), axis=1).T
            left = left * backend.asarray(self.signs, right.dtype)
            if not isinstance(columns, slice):
                right = take(right, backend.asarray(columns), axis=1)
            backend.linalg.accumulate(values, left, right, -1.0)
        return values

    def append(self, mix: Array, rows: Array, signs: np.ndarray) -> Array:
        """Add ``mix @ rows`` to the factor, and return it.

        `rows` come from `schur`, and are overwritten with the squares of the result. With P their
        columns at the pivots, ``mix P mix'`` must be ``diag(signs)``.
        """
        backend, count = self.backend, len(signs)
        if self.rank + count > self._storage.shape[0]:
            self.reserve(max(self.rank + count, min(2 * self.rank, len(self.remaining))))
        new, squares = self._storage[self.rank : self.rank + count, :], rows[:count, :]
        new[...] = 0.0
        backend.linalg.accumulate(new, mix, rows)
        squares[...] = new
        squares *= new
        explained = backend.linalg.multiply(squares.T, backend.asarray(signs[:, None], new.dtype))
        self.remaining -= backend.to_host(explained)[:, 0]
        self.signs = np.concatenate([self.signs, signs])
        return new


class GreedyCholesky(PartialCholesky):
    """Takes the pivots of most gain, in float64, and ignores what is negative in the matrix.

    A row's gain is its remaining diagonal. With `targets`, of shape (rows, outputs), it is how much
    the pivot lowers the squared error of their interpolant in the kernel's own norm:
    ``|unexplained target|^2 / remaining`` (the f/P-greedy rule of Müller and Schaback). A row with
    no more than the share `tol` of its diagonal left, or only rounding error, is never a pivot.

    Each round factors the `pool` best rows among themselves and keeps up to a quarter of them.
    """

    def __init__(
        self,
        entries: Entries,
        diagonal: np.ndarray,
        backend: Backend,
        *,
        tol: float = 0.0,
        pool: int = 256,
        targets: np.ndarray | None = None,
    ) -> None:
        super().__init__(entries, diagonal, backend, backend.xp.float64)
        self.pivots: list[int] = []
        self._sizes, self._tol, self._pool = np.abs(diagonal), tol, pool
        self._unexplained, self._negligible = np.empty((len(diagonal), 0)), 0.0
        if targets is not None:
            self._unexplained = targets / max(np.abs(targets).max(), 1e-300)
            self._negligible = 1e-24 / max(self._sizes.max(), 1e-280)  # a gain of rounding alone

    def grow(self, rank: int) -> None:
        """Add whole rounds of pivots until the factor has this rank, or none is left to add."""
        while self.rank < rank:
            gains = _gains(self.remaining, self._unexplained, self._floor(0) * self._sizes)
            useful = np.flatnonzero(gains > self._negligible)
            if not len(useful):
                return
            ranked = useful[np.argsort(-gains[useful], kind="stable")]
            pool, outside = ranked[: self._pool], gains[ranked[self._pool :]].max(initial=0.0)
            with self.backend.linalg.one_thread:
                self._add_round(pool, max(outside / PIVOT_SLACK, self._negligible))

    def _floor(self, pending: int) -> float:
        """The share of its diagonal that a pivot must have left. Rounding grows with the rank."""
        return max(self._tol, 16 * EPS64 * (self.rank + pending + 1))

    def _add_round(self, pool: np.ndarray, least_gain: float) -> None:
        from scipy.linalg import lapack

        square = self.backend.to_host(self.schur(pool, pool))
        # Taking these afresh drops a row whose gain was rounding error, so that `grow` ends.
        self.remaining[pool] = remaining = square.diagonal().copy()
        unexplained, root, picks = self._unexplained[pool], np.empty_like(square), []
        sizes = self._sizes[pool]
        for count in range(self._pool // 4):
            gains = _gains(remaining, unexplained, self._floor(count) * sizes)
            best = int(gains.argmax())
            if not gains[best] > least_gain:
                break
            row = square[best] - root[:count, best] @ root[:count]
            row[best] = remaining[best]
            root[count] = row = row / np.sqrt(remaining[best])
            unexplained -= row[:, None] * (unexplained[best] / row[best])
            remaining -= row * row
            remaining[best] = 0.0
            picks.append(best)
        if picks:
            chosen, lower = pool[picks], np.tril(root[: len(picks), picks].T)
            inverse = lapack.dtrtri(lower, lower=True)[0]
            new = self.append(
                self.backend.asarray(inverse), self.schur(chosen), np.ones(len(picks))
            )
            if self._unexplained.size:
                weights = self.backend.asarray(inverse @ self._unexplained[chosen])
                self._unexplained -= self.backend.to_host(
                    self.backend.linalg.multiply(new.T, weights)
                )
            self.remaining[chosen] = 0.0
            self.pivots += chosen.tolist()


def _gains(remaining: np.ndarray, unexplained: np.ndarray, floor: np.ndarray) -> np.ndarray:
    if not unexplained.size:
        return np.where(remaining > floor, remaining, 0.0)
    squares = np.einsum("ij,ij->i", unexplained, unexplained)
    # Among equal gains, the floor favours the largest pivot, which magnifies rounding least.
    return np.divide(squares, remaining + floor, np.zeros(len(squares)), where=remaining > floor)
