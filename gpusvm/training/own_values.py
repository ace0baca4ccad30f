"""A kernel SVM's decision values on training rows, for probabilities and pilot fits."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..models.arrays import CHUNK_ENTRIES, take_rows
from ..models.kernel import KernelModel
from .forms import pairs_by_class
from .points import SortedRows

# From so many classes, all pairs' values cost more than NumPy's passes for a row's own do.
_CLASS_BY_CLASS_FROM = 100


def own_values(model: Any, data: SortedRows, rows: np.ndarray, rough: bool = False) -> np.ndarray:
    """Decision values of training rows, on the host; for a classifier, of each row's own pairs."""
    backend, xp, k = data.backend, data.backend.xp, data.n_classes
    model = model.for_width(data.X.shape[1])
    has_vectors = isinstance(model, KernelModel) and model.vectors is not None
    if has_vectors and k >= _CLASS_BY_CLASS_FROM and backend.on_host and len(model.coef):
        return _class_by_class(model, data, rows)
    table = np.empty((len(rows), k - 1 if k else model.n_outputs))
    rough = rough and has_vectors
    step = max(CHUNK_ENTRIES // data.X.shape[1], 1024)
    step = min(step, max(CHUNK_ENTRIES // model.n_outputs, 8))
    for begin in range(0, len(rows), step):
        part = rows[begin : begin + step]
        X = take_rows(data.X, part, backend)
        values = model.values_in(X.dtype, X, backend) if rough else model.values(X, backend)
        if k > 2:
            own = pairs_by_class(k)[data.y[part]]  # type: ignore[index]
            own += np.arange(len(part))[:, None] * model.n_outputs
            values = xp.take(xp.reshape(values, (-1,)), backend.asarray(own.ravel()))
        table[begin : begin + step] = backend.to_host(values).reshape(len(part), -1)
    return table


def _class_by_class(model: KernelModel, data: SortedRows, rows: np.ndarray) -> np.ndarray:
    """A class's pairs take all columns of its own vectors, and one column of every other's."""
    assert data.y is not None and model.segments is not None
    backend, k, coef, segments = data.backend, data.n_classes, model.coef, model.segments
    owner, filled = np.arange(k).repeat(np.diff(segments)), np.flatnonzero(np.diff(segments))
    table, order = np.empty((len(rows), k - 1)), data.y[rows].argsort(kind="stable")
    step = max(CHUNK_ENTRIES // len(coef), 64)
    for part in np.split(order, range(step, len(order), step)) if len(order) else ():
        X, codes = take_rows(data.X, rows[part], backend), data.y[rows[part]]
        K = backend.kernel_block(model.kernel, X, model.vectors, np.float64)
        for c in np.unique(codes).tolist():
            own, span = slice(*codes.searchsorted([c, c + 1])), slice(*segments[c : c + 2])
            column = coef[np.arange(len(coef)), np.minimum(c - (c > owner), k - 2)]
            sums = np.zeros((len(part[own]), k))
            sums[:, filled] = np.add.reduceat(K[own] * column, segments[filled], axis=1)
            values = np.delete(sums, c, axis=1) + backend.times(K[own, span], coef[span])
            table[part[own]] = values + model.intercept[pairs_by_class(k)[c]]
    return table
