"""Newton systems through the rows with curvature, which are often fewer than the weights.

With a unit ridge and ``H = A' inv(S) A``, the solution is ``b - A' inv(S + A A') A b``. A has a
line for each such row. In Crammer and Singer's problem it has one for each class that ties with the
row's first, which takes the difference between those two classes' values.
"""

from __future__ import annotations

from functools import cached_property

import numpy as np

from ...backends.linear import Design
from ...backends.linear_protocol import RowSystems
from ...backends.protocol import Array


class FewRows:
    """Keeps the products of the rows that have had curvature, since most of them keep it."""

    def __init__(self, design: Design, coupled: bool, max_rows: int) -> None:
        self.design, self.coupled, self.max_rows = design, coupled, max_rows
        self._known = np.empty(0, np.int64)
        self._products: Array = None
        self._norms = np.empty(0)

    @cached_property
    def _place(self) -> np.ndarray:
        return np.full(self.design.n_rows, -1)

    def __len__(self) -> int:
        return len(self._known)

    def _places(self, rows: np.ndarray) -> np.ndarray | None:
        """Where these rows are in the products, which are extended to hold them if they can."""
        design, xp = self.design, self.design.xp
        wanted = np.zeros(design.n_rows, bool)
        wanted[rows] = True
        new = np.flatnonzero(wanted & (self._place < 0))
        if len(self) + len(new) > self.max_rows:
            self._known, self._products, new = self._known[:0], None, np.flatnonzero(wanted)
            self._place[:] = -1
            if len(new) > self.max_rows:
                return None
        if len(new):
            old, self._known = len(self), np.append(self._known, new)
            self._place[new] = np.arange(old, len(self))
            band = design.row_products(new, self._known)
            if old:
                grown = design.zeros(len(self), len(self))
                grown[:old, :old], grown[:old, old:] = self._products, band[:, :old].T
                grown[old:, :] = band
            self._products = grown if old else band
            self._norms = design.backend.to_host(xp.linalg.diagonal(self._products))
        return self._place[rows]

    def solve(self, curvature: Array, B: Array) -> Array | None:
        """None if the rows are too many."""
        design, backend = self.design, self.design.backend
        D, Z = backend.to_host(curvature), backend.to_host(design.forward_where(curvature, B))
        if self.coupled:
            rows, lines = np.nonzero(D.T)
            firsts = np.argmax(D[:, rows] > 0, axis=0)
            rows, pairs = rows[lines != firsts], np.c_[lines, firsts][lines != firsts]
            lines, firsts = pairs.T
            starts, b = np.array([0, len(rows)]), Z[lines, rows] - Z[firsts, rows]
        else:
            (lines, rows), pairs = np.nonzero(D), np.empty((0, 2), np.int64)
            starts, b = np.searchsorted(lines, np.arange(len(D) + 1)), Z[lines, rows]
        if not len(rows):
            return B
        if (places := self._places(rows)) is None:
            return None
        systems = RowSystems(starts, places, pairs, 1 / D[lines, rows], 1e-15 * self._norms[places])
        U = np.zeros(D.shape)
        U[lines, rows] = x = design.solve_rows(self._products, systems, b)
        if self.coupled:
            np.subtract.at(U, (firsts, rows), x)
        return B - design.backward(backend.asarray(U))
