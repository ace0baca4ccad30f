"""Weighted training rows as the solver sees them: sorted by class, with exact copies merged."""

from __future__ import annotations

import numpy as np

from ..models.duplicates import first_copies
from .data import TrainingData
from .problems import ragged_range


class SortedRows:
    """A matrix and its targets, with their order and their copies, for any number of fits.

    Data with several heads has no order of its own, but `outputs` that each have one.
    """

    def __init__(self, data: TrainingData, whole: SortedRows | None = None) -> None:
        X, y, backend, n_classes = data.X.whole(), data.y, data.backend, data.n_classes
        self.X, self.y, self.backend, self.n_classes = X, y, backend, n_classes
        self.n_rows: int = X.shape[0]
        first = (
            whole.first if whole else None if data.is_kernel_matrix else first_copies(X, backend)
        )
        self.first: np.ndarray | None = first
        self.outputs = [SortedRows(head, self) for head in data.heads()] if data.n_heads else []
        # Rows in the order of their points, and a number that only a point's copies share.
        self.order: np.ndarray
        self.copy_of: np.ndarray | None = None
        if self.outputs:
            self.n_classes = 0  # none of its own
        elif y is None or n_classes:
            keys = np.arange(self.n_rows) if first is None else first
            if y is not None:
                keys = y if first is None else first + self.n_rows * y.astype(np.int64)
            self.order = _stable_order(keys)
            self.copy_of = None if first is None else keys[self.order]
        elif first is None:
            self.order = np.arange(self.n_rows)
        else:
            self.order = np.lexsort((y, first))
            differs = (np.diff(first[self.order]) != 0) | (np.diff(y[self.order]) != 0)
            self.copy_of = np.concatenate([[0], differs.cumsum()])


class Points:
    """The distinct (row, target) pairs of positive weight. A point weighs what its copies do.

    Copies have the same gradient, so one variable with the sum of their bounds stands for them.
    """

    def __init__(self, data: SortedRows, weight: np.ndarray | None) -> None:
        members, copy_of = data.order, data.copy_of
        if weight is None:
            weight = np.ones(data.n_rows)
        else:
            weight = weight[members]
            if not weight.all():
                kept = weight.nonzero()[0]
                members, weight = members[kept], weight[kept]
                copy_of = None if copy_of is None else copy_of[kept]
        self.data, self._members, self._member_weight = data, members, weight
        self._starts: np.ndarray | None = None
        if copy_of is not None:
            self._starts = np.flatnonzero(np.diff(copy_of, prepend=-1))
            members, weight = members[self._starts], np.add.reduceat(weight, self._starts)
        self.rows, self.weight = members.astype(np.int32), weight
        self.y = None if data.y is None else data.y[members]

    def thinned(self, stride: int) -> Points:
        """One point in every `stride`, and one of every class, standing for those left out."""
        chosen = np.arange(len(self.rows)) % stride == 0
        if self.y is not None and self.data.n_classes:
            chosen[1:] |= np.diff(self.y) != 0
        weight = np.zeros(self.data.n_rows)
        weight[self.rows[chosen]] = stride * self.weight[chosen]
        return Points(self.data, weight)

    def gather(self, rows: np.ndarray, coef: np.ndarray) -> np.ndarray:
        """Each point's sum of the coefficients that these training rows hold."""
        table = np.zeros((self.data.n_rows, coef.shape[1]))
        table[rows] = coef
        table = table[self._members]
        return table if self._starts is None else np.add.reduceat(table, self._starts, axis=0)

    def to_rows(self, coef: np.ndarray, C: float) -> tuple[np.ndarray, np.ndarray]:
        """The support rows, by class and then ascending, and their share of points' coefficients.

        Copies fill up in order, so at most one of them is neither empty nor at its bound.
        """
        support = np.flatnonzero(coef.any(axis=1))
        coef = coef if len(support) == len(coef) else coef.take(support, axis=0)
        if self._starts is None:
            return self._members[support], coef
        copies = np.diff(self._starts, append=len(self._members))[support]
        members = ragged_range(self._starts[support], copies)
        weight = self._member_weight[members]
        before = weight_before(weight, copies)
        with np.errstate(invalid="ignore"):
            taken = np.where(before > 0, C * before, 0.0)[:, None]
        full = np.repeat(np.abs(coef) >= C * self.weight[support, None], copies, axis=0)
        coef, bound = np.repeat(coef, copies, axis=0), C * weight[:, None]
        coef = np.copysign(np.where(full, bound, np.clip(np.abs(coef) - taken, 0, bound)), coef)
        kept = np.flatnonzero(coef.any(axis=1))
        rows = self._members[members[kept]]
        keys = rows + self.data.n_rows * self.data.y[rows] if self.data.n_classes else rows  # type: ignore[index]
        order = keys.argsort()
        return rows[order], coef[kept[order]]


def weight_before(weight: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """For each entry, the sum of the earlier ones in its run. No run is empty."""
    before = np.zeros(len(weight))
    weight[:-1].cumsum(out=before[1:])
    before -= before[lengths.cumsum() - lengths].repeat(lengths)
    return before


def _stable_order(keys: np.ndarray) -> np.ndarray:
    """A stable argsort of integers that are not negative; a plain sort is several times quicker."""
    bits = len(keys).bit_length()
    if bits < 11 or int(keys.max()).bit_length() + bits > 63:
        return keys.argsort(kind="stable")
    return np.sort(keys.astype(np.int64) << bits | np.arange(len(keys))) & ((1 << bits) - 1)
