"""One-vs-rest labels: a value for each class or, with two, one that favours the second."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..backends.protocol import Array, Backend
from .precision import Float32Pass, LabelRule


@dataclass(frozen=True, eq=False)
class BestClass(LabelRule):
    """The class of the highest value.

    Ties go to the lowest class, unless `order` lists the classes as LIBLINEAR numbered them: then
    to the one that comes first in it, but a single value of zero to the one that comes last.
    """

    order: np.ndarray | None = None

    def __call__(self, values: Array, backend: Backend) -> Array:
        xp, order = backend.xp, self.order
        if values.shape[1] == 1:
            second = values[:, 0] > 0 if order is None or order[0] == 1 else values[:, 0] >= 0
            return xp.astype(second, xp.int32)
        if order is None:
            return xp.argmax(values, axis=1)
        index = self.cached(backend, backend.asarray, order.astype(np.int32))
        return xp.take(index, xp.argmax(xp.take(values, index, axis=1), axis=1))

    def within(self, values: Array, error: float, backend: Backend) -> tuple[Array, Array]:
        xp, best = backend.xp, self(values, backend)
        if values.shape[1] == 1:
            return best, ~(abs(values[:, 0]) > error)
        close = values >= xp.take_along_axis(values, best[:, None], axis=1) - 2 * error
        return best, xp.count_nonzero(close, axis=1) != 1


class OnlyClass(LabelRule):
    """LIBSVM and LIBLINEAR train on a single class too."""

    def __call__(self, values: Array, backend: Backend) -> Array:
        return backend.asarray(np.zeros(values.shape[0], np.int32))

    def pays(self, rough: Float32Pass) -> bool:
        return False
