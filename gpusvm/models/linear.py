"""A model whose decision values are ``X @ weights + intercept``."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..backends.csr import times
from ..backends.precision import EPS32, HUGE32
from ..backends.protocol import Array, Backend, Matrix
from .arrays import Packable, cast, in_chunks, is_sparse, on_backend, on_host, widest_float


@dataclass(frozen=True, eq=False)
class LinearModel(Packable):
    """The arrays may lie on any backend, and must not be changed."""

    weights: Array  # dense, (features, outputs)
    intercept: Array  # (outputs,)
    scale: float = 1.0  # the size of a difference between decision values that matters

    @property
    def n_outputs(self) -> int:
        return self.weights.shape[1]

    def values(
        self,
        X: Matrix,
        backend: Backend,
        dtype: Any = None,
        then: Callable[[Array], Array] | None = None,
    ) -> Array:
        """Decision values of shape (rows, outputs), in `dtype` or else X's.

        `then` maps each chunk of values to the result, so that they never all exist at once.
        """
        if dtype is None:
            dtype = X.dtype
        key = (backend, X.dtype, dtype)
        weights, intercept = self._kept(key, self._pack, *key)

        def evaluate(rows: Matrix) -> Array:
            rows = rows if is_sparse(rows) else cast(rows, weights.dtype, backend)
            values = times(rows, weights) + intercept
            values = cast(values, dtype, backend)
            return values if then is None else then(values)

        width = 0 if then is None else self.n_outputs
        if weights.dtype != X.dtype and not is_sparse(X):
            width += X.shape[1]
        return in_chunks(evaluate, X, width, backend)

    def _pack(self, backend: Backend, given: Any, wanted: Any) -> tuple[Array, Array]:
        # A large intercept cancels a large product: the data lies far from the origin.
        cancels = np.abs(on_host(self.intercept)).max(initial=0) * EPS32 > 1e-5 * self.scale
        largest = np.abs(on_host(self.weights)).max(initial=0)
        fits = largest == 0 or 1 / HUGE32 < largest < HUGE32
        dtype = given if fits and not cancels else widest_float(backend)
        return (
            on_backend(self.weights, backend, dtype),
            on_backend(self.intercept, backend, backend.xp.result_type(dtype, wanted)),
        )


class BorrowedLinearModel(LinearModel):
    """Float64 host arrays, used as they lie, so that it costs nothing to make."""

    def _kept(self, key: Any, build: Any, *arguments: Any) -> Any:
        return self.weights, self.intercept
