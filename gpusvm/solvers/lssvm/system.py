"""The bordered system over one kernel matrix, and the float64 residual of its solutions."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from ...backends import is_sparse, require_memory, times
from ...backends.csr import is_mostly_empty, transposed, without_empty_columns
from ...backends.linalg import column_dots, ratio
from ...backends.precision import ALLOWED64, EPS32, EPS64, largest_entry
from ...backends.protocol import Array, Backend, Kernel, Matrix
from ..pivoted_cholesky import Entries
from .panels import LowerPanels, panel_bytes, panel_width, spans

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
    return bool(values.size) and TINY < _largest_magnitude(values, xp) < HUGE


def _largest_magnitude(values: Array, xp: Any) -> float:
    return max(float(xp.max(values)), -float(xp.min(values)))


class KernelMatrix:
    """``K(X, X)``, computed on demand. With the precomputed kernel, X is that matrix."""

    def __init__(self, kernel: Kernel, X: Matrix, backend: Backend, tile: int) -> None:
        self.kernel, self.X, self.backend, self.tile = kernel, X, backend, tile
        self.n: int = X.shape[0]
        self.given, self.largest, xp = kernel.name == "precomputed", 1.0, backend.xp
        if self.given:
            self.largest = _largest_magnitude(X, xp)
        elif kernel.name in ("linear", "poly"):
            self.largest = largest_entry(kernel, float(xp.max(self.squared_norms)))
        if not self.largest * self.n < 1e300:
            raise ValueError(
                f"The {kernel.name} kernel's values overflow on this data. "
                "Scale the features, or lower gamma or degree."
            )

    @cached_property
    def squared_norms(self) -> Array:
        return self._row_squares(self._double)

    @cached_property
    def rounding(self) -> Array:
        """The error of ``K @ a`` is about ``|rounding * a|``. Refinement would fit it unnoticed.

        That of the linear kernel lies in the span of X's columns, as it comes from ``X'a``.
        """
        xp, kernel = self.backend.xp, self.kernel
        if kernel.name == "linear":
            squares = self._row_squares(self._transposed) / (self.largest or 1.0)
            return 3 * EPS64 * self.largest * math.sqrt(float(xp.sum(squares * squares)) / self.n)
        if kernel.name == "poly":  # a power multiplies the error of its base
            bases = kernel.gamma * self.squared_norms[:, None] + abs(kernel.coef0)
            sizes = (1 + kernel.degree) * bases ** (kernel.degree / 2)
        elif self.given:
            sizes = xp.sqrt(xp.abs(xp.astype(xp.linalg.diagonal(self.X), xp.float64)))[:, None]
        else:
            sizes = 1.0
        return 2 * EPS64 * math.sqrt(self.largest) * sizes

    def _row_squares(self, X: Matrix) -> Array:
        xp = self.backend.xp
        if not is_sparse(X):
            return column_dots(X.T, X.T, xp)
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

    def block(self, rows: slice, columns: slice, dtype: Any, slack: float = 0.0) -> Array:
        """A new C-contiguous array. Here and below, `slack` is as in `DualSystem`."""
        if self.given:
            return self.backend.linalg.copy(self.X[rows, columns], dtype)
        X, Y = (self.X[span] if is_sparse(self.X) else self.X[span, :] for span in (rows, columns))
        if slack and dtype == self.backend.xp.float64:
            return self.backend.paired_block(self.kernel, X, Y, slack)
        return self.backend.kernel_block(self.kernel, X, Y, dtype)

    def panels(self, dtype: Any, slack: float = 0.0) -> LowerPanels:
        width = panel_width(self.n, self.tile)
        return LowerPanels.build(
            self.n, width, lambda i, j: self.block(i, j, dtype, slack), self.backend
        )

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
        tiles = spans(self.n, self.tile // 4)
        blocks = (self.block(span, span, xp.float64) for span in tiles)
        return xp.concat([xp.asarray(xp.linalg.diagonal(block), copy=True) for block in blocks])

    def product(self, V: Array, dtype: Any, slack: float = 0.0) -> Array:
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
            expansion = backend.expansion(self.kernel, X, V)
            offer = expansion.paired() if slack and dtype == xp.float64 else None
            values = offer[0](X) if offer and offer[1] <= slack else expansion(X)
        return xp.astype(values, xp.float64, copy=False)


@dataclass(frozen=True)
class LssvmSolution:
    """`error` is the worst column's relative `residual`, recomputed in float64.

    The primal solver's `coef` are the weights. It gives the coefficients of the rows as `dual`,
    whose error may be larger.
    """

    coef: Array  # (unknowns, outputs)
    intercept: Array
    residual: Array
    error: float
    n_iter: int = 0
    solver: str = ""
    loo_residuals: Array | None = None
    dual: Array | None = None
    dual_error: float = 0.0


@dataclass(frozen=True)
class DualSystem:
    """Each column of `targets` is centred and of unit length, or zero."""

    K: KernelMatrix
    ridge: Array  # float64, (n,)
    targets: Array  # float64, (n, outputs)
    guess: Array | None = None  # a neighbouring problem's solution, for iterations to start from
    stored: dict[int, LowerPanels] = field(default_factory=dict)  # H, by its bits
    slack: float = 0.0  # the error allowed in an entry of 64 bits, for the sake of a cheaper method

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

    def with_slack(self, tol: float) -> DualSystem:
        """The system whose entries may err by what adds at most half of `tol` to a residual.

        Such errors have a norm of at most n times the slack, and a solution's is at most one over
        the least ridge.
        """
        slack = min(tol, 1e-6) * float(self.backend.xp.min(self.ridge)) / (2 * self.K.n)
        return replace(self, slack=min(slack, ALLOWED64))

    def store(self, wanted: set[int]) -> None:
        """Keep H in these precisions and in no other."""
        backend, K, stored = self.backend, self.K, self.stored
        for bits in set(stored) - wanted:
            del stored[bits]
        for bits in sorted(wanted - set(stored), reverse=True):
            require_memory(
                backend,
                panel_bytes(K.n, bits // 8, K.tile),
                f"The kernel matrix of {K.n:,} rows",
                "Use solver='cg', which does not store it but has no leave-one-out residuals, "
                "or set n_centers.",
            )
            dtype = float_type(bits, backend.xp)
            ridge = backend.xp.astype(self.ridge, dtype, copy=False)
            exact = stored.get(64)
            stored[bits] = (
                exact.copy(dtype) if exact else K.panels(dtype, self.slack).shifted(ridge)
            )

    def product(self, V: Array, bits: int = 64) -> Array:
        """``H @ V`` in float64, from entries of so many bits."""
        xp, dtype = self.backend.xp, float_type(bits, self.backend.xp)
        if H := self.stored.get(bits):
            return xp.astype(H @ xp.astype(V, dtype, copy=False), xp.float64, copy=False)
        return self.K.product(V, dtype, self.slack) + self.ridge[:, None] * V

    def zeros(self) -> LssvmSolution:
        xp = self.backend.xp
        zeros, error = xp.zeros_like(self.targets), float(_largest_magnitude(self.targets, xp) > 0)
        return LssvmSolution(zeros, zeros[0, :], self.targets, error)

    def warm_start(self) -> LssvmSolution:
        """The multiple of `guess` with the least residual, which is no worse than zeros."""
        if self.guess is None:
            return self.zeros()
        xp, image = self.backend.xp, self.product(self.guess)
        centred = image - xp.mean(image, axis=0)
        scale = ratio(column_dots(centred, self.targets, xp), column_dots(centred, centred, xp), xp)
        start = self.assess(self.guess * scale, image * scale)
        return start if start.error < 1 else self.zeros()

    def assess(self, coef: Array, image: Array | None = None) -> LssvmSolution:
        """`coef` with its best intercept, and their residual. `image` is ``H @ coef``, if known."""
        xp = self.backend.xp
        if not math.isfinite(_largest_magnitude(coef, xp)):
            return LssvmSolution(coef, coef[0, :], coef, math.inf)
        residual = self.targets - (self.product(coef) if image is None else image)
        intercept, total = xp.mean(residual, axis=0), xp.sum(coef, axis=0)
        residual -= intercept
        noise = (self.K.rounding + self.K.n * self.slack) * coef
        squares = column_dots(residual, residual, xp) + column_dots(noise, noise, xp) + total**2
        return LssvmSolution(coef, intercept, residual, math.sqrt(float(xp.max(squares))))
