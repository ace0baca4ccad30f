"""What ``predict`` computes for a row: a label or a quantity, and any further numbers."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..backends.protocol import Array, Backend, Matrix
from ..inputs.matrix import InputMatrix
from ..models.fitted import FittedModel
from ..models.kernel import reordered_pairs
from ..models.one_vs_rest import BestClass
from ..models.precision import Rule, Values
from .options import Options

# Answers are made in pieces of this many numbers, to bound memory with many classes.
PIECE_NUMBERS = 1 << 21


class Piece(NamedTuple):
    rows: slice  # within the matrix
    winners: np.ndarray | None  # indices into the labels, one or several a row; None if it has none
    numbers: np.ndarray  # a regressor's targets, or the probabilities and then the decision values


class Answers:
    """Classes and pairs come in the order, and with the signs, of LIBSVM and LIBLINEAR."""

    def __init__(
        self, fitted: FittedModel, options: Options, backend: Backend, n_rows: int | None
    ) -> None:
        self.fitted, self.backend, self.n_rows = fitted, backend, n_rows
        self.probability = bool(options.probability) and fitted.labels is not None
        self.decision_values = options.decision_values and fitted.labels is not None
        self._is_multilabel = fitted.rule == "multilabel"
        if fitted.labels is None:
            return
        if self._is_multilabel:
            self.order = self._outputs = np.arange(fitted.model.n_outputs)
            self._signs = np.ones(len(self.order))
            return
        self.order = order = np.array([1, 0]) if fitted.rule == "one-class" else fitted.listed_order
        if fitted.rule == "one-vs-one":
            self._outputs, self._signs = reordered_pairs(order)
        elif len(order) == 2:
            self._outputs, self._signs = np.zeros(1, int), np.array([2.0 * order[0] - 1])
        else:
            self._outputs, self._signs = order, np.ones(len(order))

    def number_names(self) -> list[str]:
        """A name for each of a classifier's further numbers."""
        classes: Any = self.fitted.classes if self._is_multilabel else self.fitted.labels
        names = [str(label) for label in classes[self.order].tolist()]
        names = ["normal", "outlier"] if self.fitted.rule == "one-class" else names
        found = [f"probability_{name}" for name in names] * self.probability
        if self.decision_values and self.fitted.rule == "one-vs-one":
            found += [f"decision_{a}_vs_{b}" for a, b in itertools.combinations(names, 2)]
        elif self.decision_values:
            found += [f"decision_{name}" for name in names[: len(self._outputs)]]
        return found

    def pieces(self, X: Matrix, factors: np.ndarray | None = None) -> Iterator[Piece]:
        """`factors` multiply each row's kernel values."""
        fitted, backend = self.fitted, self.backend
        is_plain = factors is None and not (self.probability or self.decision_values)
        kernel = "chi2" if fitted.kernel_name == "chi2" else None  # it takes no negative values
        is_narrow = is_plain and fitted.labels is not None and not self._is_multilabel
        step = X.shape[0] if is_narrow else max(1, PIECE_NUMBERS // (fitted.width_per_row + 3))
        for start in range(0, X.shape[0], step):
            part = slice(start, start + step)
            rows = InputMatrix(X if step >= X.shape[0] else X[part], kernel=kernel, backend=backend)
            if is_plain:
                found = rows.map(*fitted.answering(self._rule(), backend, True, self.n_rows or 0))
                if fitted.labels is not None:
                    yield Piece(part, found, np.empty((len(found), 0)))
                    continue
            else:
                with backend.activated():
                    share = None if factors is None else backend.asarray(factors[part, None])
                    found = backend.to_host(self._in_float64(rows.whole(), share))
            if fitted.labels is None:
                yield Piece(part, None, found)
            elif self._is_multilabel:
                marks, numbers = np.hsplit(found, [len(self.order)])
                yield Piece(part, marks.astype(np.intp), numbers)
            else:
                yield Piece(part, found[:, 0].astype(np.intp), found[:, 1:])

    def _rule(self) -> Rule:
        """Gives labels or quantities alone."""
        fitted = self.fitted
        if fitted.labels is None:
            return Values()
        return fitted.tie_breaking_rule if fitted.breaks_ties else fitted.label_rule

    def _in_float64(self, X: Matrix, share: Array | None) -> Array:
        """A regressor's targets; otherwise each label's index, and then the further numbers."""
        fitted, backend, xp = self.fitted, self.backend, self.backend.xp
        model: Any = fitted.model
        values = model.values(X, backend)
        if share is not None:
            values = share * values + (1 - share) * backend.asarray(model.intercept)
        if fitted.labels is None:
            return values
        winners, parts = fitted.winners(values, backend), []
        if self.probability:
            probabilities = fitted.probabilities(values, backend)
            parts.append(xp.take(probabilities, backend.asarray(self.order), axis=1))
            is_calibrated = fitted.platt is not None or fitted.sigmoids is not None
            if is_calibrated and len(self.order) > 1 and not self._is_multilabel:
                # With -b 1, svm-predict gives the likeliest class rather than the vote's winner.
                winners = BestClass(self.order)(probabilities, backend)
        if self.decision_values:
            picked = xp.take(values, backend.asarray(self._outputs), axis=1)
            parts.append(picked * backend.asarray(self._signs))
        winners = xp.reshape(xp.astype(winners, values.dtype), (X.shape[0], -1))
        return xp.concat([winners, *parts], axis=1)
