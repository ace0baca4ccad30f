"""The bordered system over one kernel matrix, and the float64 residual of its solutions."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ...backends import is_sparse, times
from ...backends.csr import is_mostly_empty, transposed, without_empty_columns
from ...backends.linalg import column_dots
from ...backends.precision import EPS32, largest_entry
from ...backends.protocol import Array, Backend, Kernel, Matrix
from ..conjugate_gradients import Operator
from ..pivoted_cholesky import Entries
from .krylov import Estimate, ratio
from .panels import LowerPanels, add_to_diagonal, spans

# Kernels with ones on the diagonal, whose other entries fall towards zero with distance.
LOCAL_KERNELS = ("rbf", "laplacian", "chi2")
# Magnitudes between which float32 has room for squares and long sums.
TINY, HUGE = 1e-12, 1e12


def as_dtype(X: Matrix, dtype: Any, backend: Backend) -> Matrix:
    return X if X.dtype == dtype else backend.asarray(X, dtype)


def float_type(bits: int, xp: Any) -> Any:
    return xp.float32 if bits == 32 else xp.float64


def is_definite(kernel: Kernel) -> bool:
    """Whether the kernel's matrices are known to be positive semi-definite."""
    if kernel.name == "poly":
        return kernel.coef0 >= 0
    return kernel.name not in ("sigmoid", "precomputed")


def fits_float32(X: Matrix, xp: Any) -> bool:
    values = X.data if is_sparse(X) else X
    return bool(values.size) and TINY < max(float(xp.max(values)), -float(xp.min(values))) < HUGE


class KernelMatrix:
    """``K(X, X)``, computed on demand. With the precomputed kernel, X is that matrix."""

    def __init__(self, kernel: Kernel, X: Matrix, backend: Backend) -> None:
        self.kernel, self.X, self.backend = kernel, X, backend
        self.n: int = X.shape[0]
        self.given = kernel.name == "precomputed"
        self.largest = self._largest()
        if not self.largest * self.n < 1e300:
            raise ValueError(
                f"The {kernel.name} kernel's values overflow on this data. "
                "Scale the features, or lower gamma or degree."
            )

    def _largest(self) -> float:
        xp = self.backend.xp
        if self.given:
            return max(float(xp.max(self.X)), -float(xp.min(self.X)))
        if self.kernel.name not in ("linear", "poly"):
            return 1.0
        return largest_entry(self.kernel, float(xp.max(self.squared_norms)))

    @cached_property
    def squared_norms(self) -> Array:
        if not is_sparse(self.X):
            return self.backend.linalg.row_squares(self.X)
        xp, X = self.backend.xp, self._double
        ones = xp.ones((X.shape[1], 1), dtype=xp.float64, device=self.backend.device)
        return times(type(X)((X.data**2, X.indices, X.indptr), X.shape), ones)[:, 0]

    @cached_property
    def _double(self) -> Matrix:
        """Rows for products among themselves, which empty columns do not change."""
        X = without_empty_columns(self.X)[0] if is_mostly_empty(self.X) else self.X
        return as_dtype(X, self.backend.xp.float64, self.backend)

    @cached_property
    def _transposed(self) -> Matrix:
        return transposed(self._double)

    @cached_property
    def _single(self) -> Matrix:
        xp, X = self.backend.xp, self.X
        if X.dtype != xp.float32 and self.kernel.name in ("rbf", "laplacian") and not is_sparse(X):
            X = X - xp.mean(X, axis=0)
        return as_dtype(X, xp.float32, self.backend)

    def block(self, rows: slice, columns: slice, dtype: Any) -> Array:
        """A new C-contiguous array."""
        if self.given:
            return self.backend.linalg.copy(self.X[rows, columns], dtype)
        X, Y = (self.X[span] if is_sparse(self.X) else self.X[span, :] for span in (rows, columns))
        return self.backend.kernel_block(self.kernel, X, Y, dtype)

    def scaled_entries(self, scale: np.ndarray, dtype: Any) -> Entries:
        """The entries of ``diag(scale) K diag(scale)``, for a pivoted Cholesky factor."""
        backend, xp = self.backend, self.backend.xp

        def picked(X: Matrix, index: np.ndarray | slice, axis: int = 0) -> Matrix:
            if isinstance(index, slice):
                return X
            index = backend.asarray(index)
            return X[index] if is_sparse(X) else xp.take(X, index, axis=axis)

        def entries(rows: np.ndarray, columns: np.ndarray | slice) -> Array:
            X = picked(self.X, rows)
            if self.given:
                values = backend.linalg.copy(picked(X, columns, 1), dtype)
            else:
                values = backend.kernel_block(self.kernel, X, picked(self.X, columns), dtype)
            values *= backend.asarray(scale[columns], dtype)
            values *= backend.asarray(scale[rows, None], dtype)
            return values

        return entries

    def diagonal(self) -> Array:
        xp = self.backend.xp
        if self.kernel.name in LOCAL_KERNELS:
            return xp.ones(self.n, dtype=xp.float64, device=self.backend.device)
        if self.kernel.name == "linear":
            return self.squared_norms
        tiles = spans(self.n, self.backend.linalg.tile // 4)
        blocks = (self.block(span, span, xp.float64) for span in tiles)
        return xp.concat([xp.asarray(xp.linalg.diagonal(block), copy=True) for block in blocks])

    def product(self, V: Array, dtype: Any) -> Array:
        """``K @ V`` in float64, from entries of `dtype`, without storing K."""
        backend, xp = self.backend, self.backend.xp
        if self.given:
            dtype = xp.result_type(dtype, self.X.dtype)
            V = xp.astype(V, dtype, copy=False)
            chunks = spans(self.n, max(1, (1 << 22) // self.n))
            rows = (xp.astype(self.X[span, :], dtype, copy=False) for span in chunks)
            values = xp.concat([backend.linalg.multiply(chunk, V) for chunk in rows])
        elif self.kernel.name == "linear":
            values = times(self._double, times(self._transposed, V))
        else:
            X = self._single if dtype == xp.float32 else self._double
            values = backend.expansion(self.kernel, X, V)(X)
        return xp.astype(values, xp.float64, copy=False)


@dataclass(frozen=True)
class LssvmSolution:
    """`error` is the worst column's relative residual, recomputed in float64.

    The primal solver's `coef` are the weights. Its `error` is that of `dual`, which may be larger
    than `model_error`, that of the model which predicts. Elsewhere the two are equal.
    """

    coef: Array  # (unknowns, outputs)
    intercept: Array
    error: float
    model_error: float
    n_iter: int
    solver: str
    loo_residuals: Array | None = None
    dual: Array | None = None

    @classmethod
    def of(
        cls, best: Estimate, n_iter: int, solver: str, loo_residuals: Array | None = None
    ) -> LssvmSolution:
        return cls(best.coef, best.intercept, best.error, best.error, n_iter, solver, loo_residuals)


@dataclass(frozen=True)
class DualSystem:
    """Each column of `targets` is centred and of unit length, or zero."""

    K: KernelMatrix
    ridge: Array  # float64, (n,)
    targets: Array  # float64, (n, outputs)
    guess: Array | None = None  # a neighbouring problem's solution, for iterations to start from

    @property
    def backend(self) -> Backend:
        return self.K.backend

    def suits_float32(self) -> bool:
        """Whether refinement from float32 is likely to converge; the trace bounds the condition."""
        xp, K = self.backend.xp, self.K
        return (
            K.largest * float(xp.sum(1 / self.ridge)) * EPS32 < 1
            and TINY < K.largest < HUGE
            and TINY < float(xp.min(self.ridge)) <= float(xp.max(self.ridge)) < HUGE
            and fits_float32(K.X, xp)
        )

    def panels(self, dtype: Any) -> LowerPanels:
        """H, ready to multiply or to factor."""
        xp = self.backend.xp
        H = LowerPanels.build(self.K.n, lambda i, j: self.K.block(i, j, dtype), self.backend)
        for span, panel in H.located():
            add_to_diagonal(panel, xp.astype(self.ridge[span], dtype, copy=False), xp)
        return H

    def product(self, V: Array, dtype: Any) -> Array:
        return self.K.product(V, dtype) + self.ridge[:, None] * V

    def start(self) -> Estimate:
        xp = self.backend.xp
        zeros = xp.zeros_like(self.targets)
        return Estimate(zeros, zeros[0, :], self.targets, float(xp.any(self.targets != 0)))

    def warm_start(self, product: Operator | None = None) -> Estimate:
        """The multiple of `guess` with the least residual, which is no worse than zeros."""
        if self.guess is None:
            return self.start()
        xp, guess = self.backend.xp, self.guess
        image = product(guess) if product else self.product(guess, xp.float64)
        centred = image - xp.mean(image, axis=0)
        scale = ratio(column_dots(centred, self.targets, xp), column_dots(centred, centred, xp), xp)
        estimate = self.assess(guess * scale, lambda _: image * scale)
        return estimate if estimate.error < 1 else self.start()

    def assess(self, coef: Array, product: Operator | None = None) -> Estimate:
        """The best intercept for `coef`, and the worst column's residual in the bordered system."""
        xp = self.backend.xp
        image = product(coef) if product else None
        if not product and math.isfinite(float(xp.max(xp.abs(coef)))):
            image = self.product(coef, xp.float64)
        if image is None:
            return Estimate(coef, coef[0, :], coef, math.inf)
        residual = self.targets - image
        intercept = xp.sum(residual, axis=0) / self.K.n
        residual -= intercept
        squares = column_dots(residual, residual, xp) + xp.sum(coef, axis=0) ** 2
        return Estimate(coef, intercept, residual, math.sqrt(float(xp.max(squares))))
