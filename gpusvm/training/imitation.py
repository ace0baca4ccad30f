"""What a compressed model is fitted to and judged on. Rows and models are on the host."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ..backends import cpu_backend, is_sparse
from ..backends.protocol import Backend, Matrix
from ..inputs.matrix import InputMatrix
from ..models.fitted import FittedModel, Model
from ..models.multilabel import rarest_labels

# More rows than these add little to a fit, or to a measurement.
ENOUGH_ROWS, ROWS_PER_UNKNOWN = 20_000, 20
# The most decision values of the original that are kept in memory.
MAX_VALUES = 1 << 25
# A class with fewer rows in X is given the support vectors that the original assigns to it.
SCARCE_CLASS_ROWS = 50
# So many rows of each class are fitted however rare it is, and are judged beside the held-out ones.
ROWS_PER_CLASS = 1000
# A class with less than this share of the largest one's rows is given neighbours of its rows.
RARE_SHARE = 0.2
# How far made rows lie from real ones, in units of the distance between two rows.
NEIGHBOUR_STEPS, OUTLIER_STEPS = np.linspace(0.1, 0.5, 2500), np.geomspace(0.3, 100, 2500)
# One probability may move this many times as far as a class's may on average.
LARGEST_TO_MEAN = 5


def decision_values(
    model: Model, X: Matrix, backend: Backend, rule: Callable[..., Any] = lambda values, _: values
) -> np.ndarray:
    """The model's float64 values for host rows, or what `rule` makes of them."""
    if not X.shape[0]:
        return np.empty((0, model.n_outputs))
    width = model.n_outputs + len(getattr(model, "phases", ()))
    return InputMatrix(X, backend=backend).map(lambda X, on: rule(model.values(X, on), on), width)


class Imitation:
    """Rows to fit and rows to judge by, with the original's decision values on them.

    A row's *group* is the label that the original gives it. Each group is split and judged on its
    own, so that a large one cannot hide the loss of a small one. Rows made for a label form a
    further group, numbered after the labels. A regressor has a single group. With several labels,
    a row's rarest one counts, and each label's rows and the others are judged apart.

    `held_out` is the share of each group that is not fitted. With `add_rows`, rows are added for
    rare classes and for outliers, of which X may have few or none.
    """

    def __init__(
        self,
        original: FittedModel,
        X: Matrix,
        backend: Backend,
        held_out: float,
        seed: int,
        add_rows: bool,
    ) -> None:
        self.original, self.backend, self.rng = original, backend, np.random.default_rng(seed)
        self.multilabel, self._label_counts = original.rule == "multilabel", None
        n_labels = 0 if original.labels is None else len(original.labels)
        self._n_groups = original.model.n_outputs + 1 if self.multilabel else n_labels
        X = self._thinned(X)
        self.X, self.groups = X, np.zeros(X.shape[0], int)
        self._values = np.full((X.shape[0], original.model.n_outputs), np.nan)
        if original.labels is not None:
            self._values = decision_values(original.model, X, backend)
            self.groups = self._groups_of(self._values)
            if add_rows and original.rule == "one-class":
                self._add_moved_rows(np.arange(X.shape[0]), OUTLIER_STEPS, label=0)
            elif add_rows:
                self._add_rare_classes(self._n_groups)

        order = self.rng.permutation(len(self.groups))
        priority, judged = np.full(len(order), np.inf), []
        self._is_held_out = np.zeros(len(order), bool)
        for group in np.unique(self.groups):
            rows = order[self.groups[order] == group]
            count = min(max(round(held_out * len(rows)), 1), len(rows) - 1)
            judged.append(rows[: min(count, ENOUGH_ROWS)])
            fitted, self._is_held_out[rows[:count]] = rows[count:], True
            priority[fitted] = np.linspace(0, 1, len(fitted))
            if original.labels is not None:
                judged.append(fitted[:ROWS_PER_CLASS])
                priority[judged[-1]] = 0
        by_priority = order[np.argsort(priority[order], kind="stable")]
        self._fitted = by_priority[np.isfinite(priority[by_priority])]
        rows = np.concatenate(judged)
        self._judged, self._expected = self.X[rows], self._outcomes(self.values_at(rows))
        self._starts = np.cumsum([0, *filter(None, map(len, judged))])
        # Held-out and fitted rows, of X and made ones.
        self._kinds = self._is_held_out[rows] + 2 * (self.groups[rows] >= self._n_groups)

    def _groups_of(self, values: Any, backend: Backend | None = None) -> Any:
        backend = backend or cpu_backend()
        winners = self.original.winners(values, backend)
        if not self.multilabel:
            return winners
        indicator = backend.to_host(winners)
        if self._label_counts is None:  # the first rows settle which labels are rare
            self._label_counts = indicator.sum(axis=0)
        return backend.asarray(rarest_labels(indicator, self._label_counts))

    def _thinned(self, X: Matrix) -> Matrix:
        """X, with only a sample of its large classes if it has too many decision values."""
        original, n_rows = self.original, MAX_VALUES // self.original.model.n_outputs
        if X.shape[0] <= n_rows or original.labels is None:
            return X
        labels = decision_values(original.model, X, self.backend, self._groups_of)
        order, most = self.rng.permutation(len(labels)), n_rows // self._n_groups
        classes = (order[labels[order] == label] for label in np.unique(labels))
        return X[np.concatenate([rows[: max(most, 5 * SCARCE_CLASS_ROWS)] for rows in classes])]

    def _add_rare_classes(self, n_classes: int) -> None:
        model: Any = self.original.model
        counts = np.bincount(self.groups, minlength=n_classes)
        if counts.min() < SCARCE_CLASS_ROWS:
            values = decision_values(model, model.vectors, self.backend)
            labels = self._groups_of(values)
            for label in np.flatnonzero(counts < SCARCE_CLASS_ROWS).tolist():
                chosen = self.rng.permutation(np.flatnonzero(labels == label))[:ROWS_PER_CLASS]
                self._append(model.vectors[chosen], values[chosen], label)
        rare = counts < min(ROWS_PER_CLASS, RARE_SHARE * counts.max())
        for label in np.flatnonzero(rare).tolist():
            if len(rows := np.flatnonzero(self.groups == label)):
                self._add_moved_rows(rows, NEIGHBOUR_STEPS, label)

    def _add_moved_rows(self, sources: np.ndarray, steps: np.ndarray, label: int) -> None:
        """Move rows by `steps` times the difference of two others. Keep those that get `label`."""
        original: Any = self.original
        pairs = self.rng.integers(len(self.groups), size=(2, len(steps)))
        shifts, steps = self.X[pairs[0]] - self.X[pairs[1]], steps[:, None]
        shifts = shifts.multiply(steps).tocsr() if is_sparse(shifts) else shifts * steps
        rows = self.X[self.rng.choice(sources, len(steps))] + shifts
        rows = abs(rows) if original.model.kernel.name == "chi2" else rows
        values = decision_values(original.model, rows, self.backend)
        kept = np.flatnonzero(self._groups_of(values) == label)
        self._append(rows[kept], values[kept], self._n_groups + label)

    def _append(self, rows: Matrix, values: np.ndarray, group: int) -> None:
        if is_sparse(self.X):
            import scipy.sparse

            self.X = scipy.sparse.vstack([self.X, scipy.sparse.csr_matrix(rows)], format="csr")
        else:
            self.X = np.concatenate([self.X, rows.toarray() if is_sparse(rows) else rows])
        self._values = np.concatenate([self._values, values])
        self.groups = np.concatenate([self.groups, np.full(len(values), group)])

    def rows_to_fit(self, unknowns: int) -> np.ndarray:
        """The indices in `X` of as many rows as a fit of this size can use."""
        return self._fitted[: max(ENOUGH_ROWS, ROWS_PER_UNKNOWN * unknowns)]

    def values_at(self, rows: np.ndarray) -> np.ndarray:
        """The original's decision values. A regressor's are computed when first asked for."""
        if len(new := rows[np.isnan(self._values[rows, 0])]):
            self._values[new] = decision_values(self.original.model, self.X[new], self.backend)
        return self._values[rows]

    def weights(self, values: np.ndarray) -> np.ndarray:
        """Labels depend most on rows near the boundary, and probabilities on a wider band."""
        if self.original.labels is None or values.shape[1] > 1:
            return np.ones(len(values))
        band = (np.median(np.abs(values)) or 1.0) / (1 if self.original.has_probabilities else 4)
        return 0.03 + 1 / (1 + np.square(np.minimum(np.abs(values[:, 0]) / band, 1e9)))

    def _outcomes(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """The predictions and, if the original has them, the probabilities."""
        original, host = self.original, cpu_backend()
        if original.labels is None:
            return values, None
        chances = original.probabilities(values, host) if original.has_probabilities else None
        return original.winners(values, host), chances

    def agreement(self, model: Model) -> float:
        """How well `model` imitates the original, in the group or target where it does worst."""
        ours, our_chances = self._outcomes(decision_values(model, self._judged, self.backend))
        theirs, their_chances = self._expected
        if self.original.labels is None:
            variance = np.maximum(theirs.var(axis=0), 1e-18 * np.mean(theirs**2, axis=0) + 1e-300)
            return float(1 - np.max(np.mean((ours - theirs) ** 2, axis=0) / variance))
        error = self._worst_mean(ours != theirs)
        if our_chances is not None:
            change = np.abs(our_chances - their_chances)
            change = change if self.multilabel else change.max(axis=1)
            error = max(error, self._worst_mean(change), float(change.max()) / LARGEST_TO_MEAN)
        return 1 - error

    def _worst_mean(self, errors: np.ndarray) -> float:
        if self.multilabel:
            kinds, has = np.unique(self._kinds), self._expected[0] > 0
            masks = (x & (self._kinds == kind)[:, None] for kind in kinds for x in (has, ~has))
            return max(
                np.max((errors * x).sum(axis=0) / x.sum(axis=0).clip(1)) for x in masks
            ).item()
        sums = np.add.reduceat(errors.astype(float), self._starts[:-1])
        return float(np.max(sums / np.diff(self._starts)))
