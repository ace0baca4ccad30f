"""How much better rows without index 0 suit a model when counted from 0 than from 1.

Evidence is a log likelihood ratio, and positive in favour of 0. It is about zero where the rows
suit both numberings, or neither.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ..backends import cpu_backend
from ..formats.rows import SMALL_IN_A_COMMAND, ParsedRows
from ..models.approximate import TableModel
from ..models.fitted import FittedModel
from ..models.steps import Scaling

SAMPLE_ROWS, SAMPLE_VECTORS = 200, 1000
# A value's kind is its sign and binary exponent. Entries are counted by column and kind.
KINDS = 1 << 13
# So many standard errors are taken off each ratio of two counts.
DISCOUNT = 1.5
# Errors in the vectors' frequencies are common to all rows, so more rows than this add nothing.
INDEPENDENT_ROWS = 10
# Labels count for no more than this share of explained variance, which few rows reach by chance.
MAX_EXPLAINED = 0.9


def _sample(rows: ParsedRows) -> ParsedRows:
    """Rows from all over the block, which may be sorted by label, without their zeros."""
    step = -(-len(rows) // SAMPLE_ROWS)
    starts, counts = rows.indptr[:-1:step], np.diff(rows.indptr)[::step]
    indptr = np.append(0, np.cumsum(counts))
    entries = np.repeat(starts - indptr[:-1], counts) + np.arange(indptr[-1])
    sample = ParsedRows(rows.leading[::step], indptr, rows.indices[entries], rows.values[entries])
    return sample.where(sample.values != 0)


def sampled_vectors(fitted: FittedModel) -> ParsedRows | None:
    """Some of the model's support vectors, with features counted from 0, if it has several.

    Scaled ones say nothing about a file's values.
    """
    vectors = getattr(fitted.model, "vectors", None)
    if vectors is None or vectors.shape[0] < 2 or fitted.scalers:
        return None
    vectors = vectors[:: -(-vectors.shape[0] // SAMPLE_VECTORS)]
    return ParsedRows.of_matrix(np.empty((vectors.shape[0], 0)), vectors, first_index=0)


def _keys(rows: ParsedRows) -> np.ndarray:
    kinds = 2 * np.frexp(rows.values)[1] + (rows.values < 0) + KINDS // 2
    return rows.indices.astype(np.int64) * KINDS + kinds


def _of_values(rows: ParsedRows, vectors: ParsedRows) -> float:
    """From how often the vectors have each entry's kind of value in its column, or have none."""
    known, own = np.sort(_keys(vectors)), _keys(rows)

    def count(keys: np.ndarray, span: int) -> np.ndarray:
        return known.searchsorted(keys + span) - known.searchsorted(keys)

    def log_ratios(from_0: np.ndarray, from_1: np.ndarray) -> np.ndarray:
        ratios = np.log((from_0 + 0.5) / (from_1 + 0.5))
        errors = np.sqrt(1 / (from_0 + 1) + 1 / (from_1 + 1))
        return np.sign(ratios) * np.maximum(np.abs(ratios) - DISCOUNT * errors, 0)

    columns = own - own % KINDS
    absent = (len(vectors) - count(keys, KINDS) for keys in (columns, columns - KINDS))
    total = log_ratios(count(own, 1), count(own - KINDS, 1)).sum() - log_ratios(*absent).sum()
    return float(total) * min(INDEPENDENT_ROWS / len(rows), 1)


def _of_labels(rows: ParsedRows, fitted: FittedModel) -> float:
    """From how well the predictions correlate with the file's labels. Placeholders give zero."""
    true, labels, backend = rows.leading, fitted.labels, cpu_backend()
    is_usable = fitted.model.n_outputs == 1 or fitted.rule.startswith("one-vs")
    if not (is_usable and np.isfinite(true).all() and true.min() < true.max() and len(true) > 2):
        return 0.0
    # A lookup table refuses the rows that a shift takes off its grid.
    if isinstance(fitted.model, TableModel) or (
        labels is not None and labels.dtype.kind not in "biuf"
    ):
        return 0.0

    def unexplained(first: int) -> float:
        known = rows.where((rows.indices >= first) & (rows.indices - first < fitted.width))
        X = known.to_matrix(first, fitted.width, SMALL_IN_A_COMMAND)
        found: Any = fitted.model.values(Scaling(fitted.scalers, X.dtype)(X), backend)
        wanted = true if labels is None else true == labels
        if labels is not None and len(labels) == 2:
            found, wanted = fitted.value_rule(found, backend).reshape(-1, 1), wanted[:, 1:]
        elif labels is not None:
            found = fitted.winners(found, backend)[:, None] == np.arange(len(labels))
        found, wanted = (each - each.mean(axis=0) for each in (found, wanted))
        correlation = (found * wanted).sum() / np.sqrt((found**2).sum() * (wanted**2).sum())
        return 1 - min(correlation**2, MAX_EXPLAINED) if correlation > 0 else 1.0

    with np.errstate(all="ignore"):
        return (len(rows) - 2) / 2 * float(np.log(unexplained(1) / unexplained(0)))


def evidence_for_zero(rows: ParsedRows, fitted: FittedModel, vectors: ParsedRows | None) -> float:
    """`vectors` are those of `sampled_vectors`."""
    rows = _sample(rows)
    return _of_labels(rows, fitted) + (0.0 if vectors is None else _of_values(rows, vectors))
