"""Float64 products for problems that lie on the same rows, with each entry computed once.

Many targets, labels, folds or values of C would otherwise each compute nearly the whole matrix.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from ...backends import is_sparse, precision
from ...backends.protocol import Array, Backend, Kernel, Matrix
from ...backends.smo_protocol import DualSource
from .plan import shares_entries

# In units of eps, the error up to which a source too takes float64 entries from dot products.
_MOST_UNITS = precision.ALLOWED64 / precision.EPS64 / 10_000


class SharedProducts:
    """Stands in for a source in precise calls of `product`, and hands it the rest."""

    def __init__(self, source: DualSource, kernel: Kernel, X: Matrix, backend: Backend) -> None:
        self._source, self._kernel, self._X, self._backend = source, kernel, X, backend
        self._row_values = X.nnz / X.shape[0] if is_sparse(X) else X.shape[1]

    def beats_refining(self, entries: np.ndarray, gamma: np.ndarray) -> bool:
        """Whether products of so many entries each are quicker here than as refined ones."""
        pays = shares_entries(self._kernel, entries, self._X.shape[0], self._row_values, True)
        return pays and bool((gamma == gamma[0]).all()) and self._is_exact(gamma[0])

    def product(
        self,
        rows: Array,
        n_rows: np.ndarray,
        columns: Array,
        n_columns: np.ndarray,
        weights: Array,
        gamma: np.ndarray,
        precise: bool,
    ) -> Array:
        """As `DualSource.product`."""
        backend, X, entries = self._backend, self._X, n_rows * n_columns

        def pays(own: np.ndarray, n_shared: int) -> bool:
            return shares_entries(self._kernel, entries[own], n_shared, self._row_values)

        gammas = np.unique(gamma) if precise and len(gamma) > 1 else ()
        groups = [gamma == each for each in gammas if self._is_exact(each)]
        groups = [own for own in groups if pays(own, n_columns[own].max())]
        if not groups:
            return self._source.product(rows, n_rows, columns, n_columns, weights, gamma, precise)
        left, right, values = map(backend.to_host, (rows, columns, weights))
        out, apart = np.zeros(left.shape), np.ones(len(gamma), bool)
        for own in groups:
            problems = own.nonzero()[0].tolist()
            used = np.zeros(X.shape[0], bool)
            for p in problems:
                used[left[p, : n_rows[p]]] = used[right[p, : n_columns[p]]] = True
            if not pays(own, size := int(np.count_nonzero(used))):
                continue
            place, apart[own] = used.cumsum() - 1, False
            V = np.column_stack(
                [
                    np.bincount(place[right[p, : n_columns[p]]], values[p, : n_columns[p]], size)
                    for p in problems
                ]
            )
            sums = self._symmetric_product(gamma[problems[0]], used.nonzero()[0], V)
            for p, column in zip(problems, sums.T, strict=True):
                out[p, : n_rows[p]] = column[place[left[p, : n_rows[p]]]]
        counts = n_rows * apart, n_columns * apart
        rest = self._source.product(rows, counts[0], columns, counts[1], weights, gamma, precise)
        return rest + backend.asarray(out)

    def _is_exact(self, gamma: float) -> bool:
        """Whether a block's entries are as good as the source's. It has a centre of its own."""
        kernel, source = replace(self._kernel, gamma=float(gamma)), self._source
        units = precision.entry_error(kernel, 4 * source.radius2, source.depth)
        return self._backend.has_float64 and units <= _MOST_UNITS

    def _symmetric_product(self, gamma: float, rows: np.ndarray, V: np.ndarray) -> np.ndarray:
        """``K @ V`` among these rows, on the host, from the blocks on and above the diagonal."""
        backend, xp, X = self._backend, self._backend.xp, self._X
        kernel = replace(self._kernel, gamma=float(gamma))
        count = math.ceil(len(rows) / math.isqrt(backend.chunk_bytes // 32))
        indices, factors = ([*map(backend.asarray, np.array_split(x, count))] for x in (rows, V))
        sums = [xp.zeros_like(each) for each in factors]

        def block(i: int) -> Matrix:
            return X[indices[i]] if is_sparse(X) else xp.take(X, indices[i], axis=0)

        for i in range(count):
            own = block(i)
            for j in range(i, count):
                K = backend.kernel_block(kernel, own, block(j), xp.float64)
                sums[i] = sums[i] + backend.times(K, factors[j])
                if j > i:
                    sums[j] = sums[j] + backend.times(K.T, factors[i])
        return backend.to_host(xp.concat(sums))
