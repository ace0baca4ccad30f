"""One-vs-one labels from the pairs of a single class for each row.

A class that beats all others is the label, and its pairs need only the vectors with a coefficient
in them: often a third. So guess the class, play its pairs between rounded points, and if it loses,
try the class that beat it most.
"""

from __future__ import annotations

from itertools import pairwise

import numpy as np

from ..backends.protocol import Backend, Duels, Matrix
from ..backends.votes import slot_pairs
from ..inputs.arrays import to_numpy
from .arrays import take_rows
from .rounded import RoundedPass

ROUNDS = 3
# A round needs this many rows for each class, or its panels are mostly empty.
CLASS_ROWS = 16
# A row takes about one and a half rounds, so they pay up to this share of the vectors in each.
MOST_SHARE = 0.5
# Each class has a copy of its vectors. Beyond this many entries, all may come to so many copies.
FEW_ENTRIES, MOST_COPIES = 1 << 25, 4.5


class DuelPass:
    """Its arrays are on the host, as only such backends offer `Duels`."""

    def __init__(self, full: RoundedPass, duels: Duels) -> None:
        model, self.full, self._duels = full.model, full, duels
        self._n_classes = k = model.coef.shape[1] + 1
        self._intercepts = to_numpy(model.intercept)[slot_pairs(k)].astype(np.float32)
        self._signs = np.where(np.arange(k - 1) >= np.arange(k)[:, None], 1, -1).astype(np.float32)
        # The first guess is the class whose vectors' mean is nearest.
        vectors: Matrix = model.vectors
        sums = [vectors[a:b].sum(axis=0, dtype=float) for a, b in pairwise(full.offsets)]
        means = np.asarray(np.vstack(sums)) / np.maximum(np.diff(full.offsets), 1)[:, None]
        self._guess = np.ascontiguousarray(means.T), -(means * means).sum(axis=1) / 2

    def winners(self, X: Matrix) -> np.ndarray:
        """Each row's class, or -1 unless that surely beats all others."""
        backend, rows = self.full.backend, np.arange(X.shape[0])
        winners = np.full(len(rows), -1, np.int32)
        classes = backend.affine(X, *self._guess).argmax(axis=1)
        for _ in range(ROUNDS):
            found = self._duels(X, classes)
            leads = (found.sums + self._intercepts[classes]) * self._signs[classes]
            rivals, errors = leads.argmin(axis=1), self.full.errors(found)
            least = leads[np.arange(len(rows)), rivals]
            winners[rows] = np.where(least > errors, classes, -1)
            lost = np.flatnonzero(least < -errors)
            if len(lost) < CLASS_ROWS * self._n_classes:
                break
            X, rows = take_rows(X, lost, backend), rows[lost]
            classes = (rivals + (rivals >= classes))[lost]
        return winners


def duel_pass(full: RoundedPass, n_rows: int, backend: Backend) -> DuelPass | None:
    """The pass that goes before `full`, where it pays for so many rows."""
    model = full.model
    if not model.sums_by_class or n_rows < 2 * CLASS_ROWS * (model.coef.shape[1] + 1):
        return None
    return model.cached(("duels", backend), _set_up, full)


def _set_up(full: RoundedPass) -> DuelPass | None:
    m, columns = full.model.coef.shape
    copies = 1 + np.count_nonzero(to_numpy(full.model.coef)) / m
    entries = copies * m * full.n_features
    if copies > MOST_SHARE * (columns + 1) or (copies > MOST_COPIES and entries > FEW_ENTRIES):
        return None
    duels = full.expansion.duels()
    return None if duels is None else DuelPass(full, duels)
