"""Decides whether a data file counts its features from 0 or from 1.

Zeros are left out of a file, so the absence of index 0 proves nothing. The evidence is how the
entries fit the features that the model saw in training and, failing that, what `evidence.py`
weighs. Where it leaves doubt, the command stops.
"""

from __future__ import annotations

from typing import NoReturn

import numpy as np

from ..backends import is_sparse
from ..formats.files import FormatError
from ..formats.liblinear import is_from_arrays
from ..formats.rows import ParsedRows, distinct
from ..models.fitted import FittedModel
from ..models.linear import LinearModel
from ..models.steps import Scaling
from .evidence import evidence_for_zero, sampled_vectors

SAMPLE_ENTRIES = 20_000
# A misfit is an entry on a feature that the model never saw. A numbering is ruled out if it has
# this many times the misfits of the other, plus one for every second row and at least MIN_MISFITS.
MISFIT_RATIO, MIN_MISFITS = 1.5, 20
# The evidence that casts or lifts a doubt, and that which decides where neither is the default.
TELLING, DECISIVE = 5.0, 10.0
DOUBT = (
    "cannot tell whether the file counts features from 0 or from 1: {}. Add --zero-based if its "
    "index 0 is the first feature that was trained on, or --one-based if its index 1 is"
)


def seen_columns(fitted: FittedModel) -> np.ndarray:
    """The ascending columns that the model shows were not always zero. Empty if it cannot tell."""
    model, parameters = fitted.model, fitted.parameters
    if not Scaling(fitted.scalers, np.float64).keeps_zeros:
        return np.empty(0, np.int64)
    if (vectors := getattr(model, "vectors", None)) is not None:
        if is_sparse(vectors):
            return distinct(vectors.indices[vectors.data != 0])
        return np.flatnonzero(vectors.any(axis=0))
    # Under an L1 penalty, a weight of zero says nothing about the data.
    has_l1 = parameters.get("penalty") == "l1" or parameters.get("l1_ratio")
    if isinstance(model, LinearModel) and not has_l1:
        return np.flatnonzero(model.weights.any(axis=1))
    return np.empty(0, np.int64)


class Numbering:
    """The index in one data file of the first feature of a `fitted` model, or of scaling ranges.

    `seen` lists the columns, from 0, that were not always zero in training, and `own` is the first
    index of the training file. A model made from arrays has no such file, but a known width.
    `given` is the user's option. For a model, index 0 and clear evidence overrule `own`.
    """

    def __init__(
        self, seen: np.ndarray, own: int, given: int | None, fitted: FittedModel | None = None
    ) -> None:
        self._seen, self._own, self._given, self._fitted = seen, own, given, fitted
        self._width = fitted.width if fitted and own == 1 and is_from_arrays(fitted) else None
        self._first: int | None = None
        self._is_settled = False

    def first_index(self, rows: ParsedRows) -> int:
        """The first block decides. A later one that casts doubt on that raises FormatError."""
        if self._first is None:
            fit = self._clear_fit(rows)
            self._first = self._decide(rows, fit)
            self._is_settled = self._given is not None or (fit == 1 and self._width is None)
        elif rows.first_index < self._first and not self._is_settled:
            row = rows.row_of(rows.indices.argmin())
            raise rows.error(DOUBT.format("index 0 first occurs here"), row)
        return self._first

    def _decide(self, rows: ParsedRows, fit: int | None) -> int:
        def stop(cause: str) -> NoReturn:
            raise FormatError(DOUBT.format(cause), rows.name)

        own, width, has_zero = self._own, self._width, rows.first_index == 0
        fitted = self._fitted
        if self._given is not None:
            if width is None and fit == own != self._given:
                cause = "its indices match those of the training file as they are"
                option = "--one-based" if self._given else "--zero-based"
                raise FormatError(f"{cause}, and {option} would shift them; drop it", rows.name)
            return self._given
        if fitted and width is not None:
            has_last = rows.largest_index >= width
            if has_zero != has_last:
                return int(has_last)
            if has_zero:
                stop(f"it has index 0, and also more than the model's {width} features")
            if fit is not None:
                return fit
            evidence = evidence_for_zero(rows, fitted, sampled_vectors(fitted))
            if abs(evidence) < DECISIVE:
                stop(f"its first rows have neither index 0 nor index {width}")
            return int(evidence < 0)
        if has_zero and own == 1:
            if fit is None or (fit == 0 and not fitted):
                stop("it has index 0, which did not occur in training")
            return fit
        if not has_zero and fit == 1 - own:
            stop("its entries match the features seen in training only when shifted by one")
        if not has_zero and fit is None and fitted and self._may_be_shifted(rows, fitted):
            stop("it has no index 0, but suits the model as well or better when shifted by one")
        return own

    def _clear_fit(self, rows: ParsedRows) -> int | None:
        """The first index under which the rows fit the seen features far better, if either."""
        n_rows = int(np.searchsorted(rows.indptr[:-1], SAMPLE_ENTRIES))
        sample = slice(rows.indptr[n_rows])
        indices, seen = rows.indices[sample][rows.values[sample] != 0], self._seen
        if not (len(indices) and len(seen)):
            return None

        def misfits(columns: np.ndarray) -> int:
            nearest = seen.take(np.searchsorted(seen, columns), mode="clip")
            return int(np.count_nonzero(nearest != columns))

        for first in 0, 1:
            columns = indices[indices >= first] - first
            # A few rows suffice if they have just the seen features, or if they reach the last
            # one under the numbering of the training file.
            same = len(seen) > 1 and np.array_equal(distinct(columns), seen)
            is_usual = first == self._own and self._width is None
            least = 1 if same or (is_usual and indices.max() - first == seen[-1]) else MIN_MISFITS
            excess = misfits(indices - (1 - first)) - MISFIT_RATIO * misfits(columns)
            if excess >= max(n_rows / 2, least):
                return first
        return None

    def _may_be_shifted(self, rows: ParsedRows, fitted: FittedModel) -> bool:
        """Whether rows without index 0 cast real doubt on the numbering of the training file.

        Most sparse files lack the last feature. But many dense rows seldom do by chance, nor does
        any row if no support vector does. Such a file has to show that it counts from 1.
        """
        vectors = sampled_vectors(fitted)
        last = self._seen[-1] if len(self._seen) else fitted.width - 1
        evidence, indices = evidence_for_zero(rows, fitted, vectors), rows.indices[rows.values != 0]
        if self._own == 0:
            return evidence < -TELLING
        is_dense = len(rows) >= MIN_MISFITS and 2 * len(indices) >= len(rows) * last
        all_have = vectors is not None and MIN_MISFITS <= len(vectors) == np.sum(
            vectors.indices == last
        )
        is_suspect = 0 < indices.max(initial=0) == last and (is_dense or all_have)
        return evidence > (-TELLING if is_suspect else TELLING)
