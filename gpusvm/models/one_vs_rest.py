"""One-vs-rest classification: a value for each class or, with two, one that favours the second."""

from __future__ import annotations

import numpy as np

from ..backends.protocol import Array, Backend


def best_class(values: Array, backend: Backend, order: np.ndarray | None = None) -> Array:
    """The index of each row's class, for values of shape (rows, 1) or (rows, classes).

    Ties go to the lowest class, unless `order` lists the classes as LIBLINEAR numbered them: then
    to the one that comes first in it, but a single value of zero to the one that comes last.
    """
    xp = backend.xp
    if values.shape[1] == 1 and (order is None or len(order) == 2):
        second = values[:, 0] > 0 if order is None or order[0] == 1 else values[:, 0] >= 0
        return xp.astype(second, xp.int32)
    if order is None:
        return xp.argmax(values, axis=1)
    index = backend.asarray(order.astype(np.int32))
    return xp.take(index, xp.argmax(xp.take(values, index, axis=1), axis=1))


def logistic_probabilities(values: Array, backend: Backend) -> Array:
    """Each class's sigmoid, divided by their sum."""
    xp = backend.xp
    with np.errstate(over="ignore"):
        if values.shape[1] == 1:
            return 1 / (1 + xp.exp(xp.concat([values, -values], axis=1)))
        # A common factor keeps the largest from vanishing.
        shift = xp.minimum(xp.max(values, axis=1, keepdims=True), 0.0)
        shares = 1 / (xp.exp(shift) + xp.exp(shift - values))
    return shares / xp.sum(shares, axis=1, keepdims=True)


def softmax(values: Array, backend: Backend) -> Array:
    xp = backend.xp
    shares = xp.exp(values - xp.max(values, axis=1, keepdims=True))
    return shares / xp.sum(shares, axis=1, keepdims=True)
