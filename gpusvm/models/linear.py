"""A model whose decision values are ``X @ weights + intercept``."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..backends import backend_of
from ..backends.precision import HUGE32
from ..backends.protocol import Array, Backend, Matrix
from ..inputs.arrays import to_numpy
from .arrays import Packable, cast, on_backend


@dataclass(frozen=True, eq=False)
class LinearModel(Packable):
    """The arrays may lie on any backend. Float64 ones are used there as they are, never copied."""

    weights: Array  # dense, (features, outputs)
    intercept: Array  # (outputs,)
    scale: float = 1.0  # the size of a difference between decision values that matters

    @property
    def n_outputs(self) -> int:
        return self.weights.shape[1]

    @property
    def work_per_row(self) -> int:
        return self.weights.shape[0] * self.weights.shape[1]

    def values(self, X: Matrix, backend: Backend) -> Array:
        """Decision values in float64, of shape (rows, outputs)."""
        return self.values_in(backend.xp.float64, X, backend)

    def weight_norms(self) -> np.ndarray:
        """For each output, on the host."""
        return self.cached("norms", lambda: np.linalg.norm(to_numpy(self.weights), axis=0))

    def fits_float32(self) -> bool:
        return bool(1 / HUGE32 < self.weight_norms().max() < HUGE32**0.75)

    def values_in(self, dtype: Any, X: Matrix, backend: Backend) -> Array:
        weights, intercept = self._arrays(backend, dtype)
        X = cast(X, dtype, backend) if dtype == backend.xp.float32 else X
        return backend.affine(X, weights, intercept)

    def _arrays(self, backend: Backend, dtype: Any) -> tuple[Array, Array]:
        arrays = weights, intercept = self.weights, self.intercept
        alike = type(weights) is type(intercept) and backend_of(weights) is backend
        if alike and weights.dtype == dtype == intercept.dtype:
            return arrays
        return self.cached(
            (backend, dtype), lambda: tuple(on_backend(a, backend, dtype) for a in arrays)
        )
