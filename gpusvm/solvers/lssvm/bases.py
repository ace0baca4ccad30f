"""Finite sets of features in which LS-SVM is ridge regression: X's columns, or kernel centres.

A basis has features F of the rows, and the matrix P of the penalty ``coef' P coef``. Its whitened
features are those in which P is close to a diagonal of `signs`. `Columns` describes the methods.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from ...backends import is_sparse, times
from ...backends.precision import EPS32, EPS64
from ...backends.protocol import Array, Backend, Matrix
from ..pivoted_cholesky import GreedyCholesky
from .panels import LowerPanels, TiledFactor
from .system import TINY, KernelMatrix, as_dtype, fits_float32, is_definite

# A centre adds nothing if the others explain all but this share of its squared norm.
DEPENDENT = 1e-10


def noise(size: int, backend: Backend) -> Array:
    """A fixed column of normal random numbers, with which to estimate a trace."""
    return backend.asarray(np.random.default_rng(0).normal(size=(size, 1)))


class Columns:
    """The columns of X less their `mean`. Sparse rows are centred only in effect."""

    definite = True

    def __init__(self, mean: Array, backend: Backend) -> None:
        self.mean, self.backend, self.size = mean, backend, mean.shape[0]
        self.signs = backend.xp.ones_like(mean)

    def prepare(self, X: Matrix, dtype: Any) -> Matrix:
        """Rows as the next three methods take them, for products in `dtype` or better."""
        X = as_dtype(X, self.backend.xp.float64, self.backend)
        return X if is_sparse(X) else X - self.mean

    def evaluator(self, coef: Array) -> Callable[[Matrix], Array]:
        """The function from rows to ``F @ coef``."""
        multiply = self.backend.linalg.multiply
        offset = multiply(self.mean[None, :], coef)
        return lambda X: times(X, coef) - offset if is_sparse(X) else multiply(X, coef)

    def transposed(self, X: Matrix, R: Array) -> Array:
        """``F' @ R``."""
        if is_sparse(X):
            return times(X.T, R) - self.mean[:, None] * self.backend.xp.sum(R, axis=0)
        return self.backend.linalg.multiply(X.T, R)

    def whitened(self, X: Matrix) -> Array:
        """The whitened features, with one column for each row, as a new array of X's dtype."""
        if is_sparse(X):
            return (X.toarray() - self.mean).T
        return self.backend.xp.asarray(X, copy=True).T

    def moments(self, X: Matrix, weight: np.ndarray) -> tuple[Array, Array] | None:
        """The weighted sums of the features and of their products, by one compiled pass."""
        both = self.backend.linear(X, 1.0).gram(weight[None])[0]
        products, sums, total = both[:-1, :-1], both[:-1, -1], both[-1, -1]
        if not is_sparse(X):
            return sums, products
        squares, centred = products.diagonal().copy(), sums - total * self.mean
        left, right = np.c_[sums, self.mean], np.stack([self.mean, centred])
        self.backend.linalg.accumulate(products, left, right, -1.0)
        # Centring afterwards must not cancel many digits.
        return (centred, products) if (squares <= 1e3 * products.diagonal()).all() else None

    def penalty(self, coef: Array) -> Array:
        """``P @ coef``."""
        return coef

    # From sums of features to sums of whitened ones; from whitened coefficients to plain ones.
    whiten = unwhiten = penalty


class Centres:
    """Kernel values against a few rows, as in Falkon (Rudi, Carratino and Rosasco, 2017).

    `K` is the centres' own kernel matrix. `evaluate` gives the kernel values of any rows against
    the centres, where K is precomputed or those values are to be kept.
    """

    def __init__(self, K: KernelMatrix, evaluate: Callable[[Matrix], Array] | None = None) -> None:
        self.K, self.backend, self.size, self.evaluate = K, K.backend, K.n, evaluate
        xp = self.backend.xp
        self.definite = is_definite(K.kernel)
        # Distances survive the rounding to float32 only near the origin.
        centred = K.kernel.name in ("rbf", "laplacian") and not is_sparse(K.X)
        double = as_dtype(K.X, xp.float64, self.backend)
        self._origin = xp.mean(double, axis=0) if centred else None
        self._centres = double - self._origin if centred else double
        self.allows_float32 = not K.given and fits_float32(self._centres, xp)

        # Close centres make this matrix singular. The shift reaches only the preconditioner.
        shift = 10 * K.n * EPS64 * (K.largest or 1.0)
        self._use(TiledFactor.of(K.panels(xp.float64).shifted(shift)))
        positive = bool(xp.all(self.signs > 0))
        sound = self.gain * self.gain * K.largest * DEPENDENT < 1
        self._singular = not sound or (self.definite and not positive)
        if not (sound or self.definite or positive):
            # An indefinite matrix has no pivoted Cholesky factor to pick centres by.
            self._use(self._truncated_factor())
            self._singular = False

    def with_blocks(self) -> Centres:
        """The same basis, whose prepared rows are their kernel values in float64."""
        backend, double, twin = self.backend, self.backend.xp.float64, copy.copy(self)
        twin.evaluate = lambda X: backend.kernel_block(self.K.kernel, X, self.K.X, double)
        return twin

    def _truncated_factor(self) -> TiledFactor:
        """That of a pseudo-inverse of K, without the eigenvalues that are too small."""
        K, xp, linalg = self.K, self.backend.xp, self.backend.linalg
        values, vectors = linalg.eigh(K.block(slice(0, K.n), slice(0, K.n), xp.float64))
        kept = xp.astype(xp.abs(values) > DEPENDENT * K.largest, xp.float64)
        root = linalg.copy((vectors * (kept / xp.sqrt(xp.abs(values) + (1 - kept)))).T, xp.float64)
        signs = xp.sign(values) * kept + (1 - kept)
        return TiledFactor(LowerPanels([root], self.backend), [signs[:, None]])

    def _use(self, root: TiledFactor) -> None:
        xp, self._root = self.backend.xp, root
        self.signs = xp.ones(self.size, dtype=xp.float64, device=self.backend.device)
        for (span, _), signs in zip(root.lower.located(), root.signs, strict=True):
            self.signs[span] = 1.0 if signs is None else signs[:, 0]
        # About the root of the trace of the inverse: how much whitening amplifies errors.
        self.gain = math.sqrt(float(xp.sum(self.whiten(noise(self.size, self.backend)) ** 2)))

    def rounding32(self, total_cost: float) -> float:
        """The size of a float32 product's rounding errors, which are about independent, in all."""
        return EPS32 * self.K.largest * math.sqrt(total_cost)

    def suits_float32(self, total_cost: float) -> bool:
        """Whether normal equations that are summed in float32 make a good preconditioner."""
        in_range = TINY < total_cost * self.K.largest < 1 / EPS32
        return self.allows_float32 and in_range and self.rounding32(total_cost) * self.gain < 0.1

    def independent(self) -> np.ndarray:
        """The centres that the others do not span to within rounding error, by pivoted Cholesky."""
        backend, K, xp = self.backend, self.K, self.backend.xp
        if not self._singular:
            return np.arange(K.n)
        diagonal = backend.to_host(K.diagonal())
        scale = 1 / np.sqrt(np.where(diagonal > 0, diagonal, np.inf))
        entries = K.scaled_entries(scale, xp.float64)
        cholesky = GreedyCholesky(entries, diagonal * scale**2, backend, tol=DEPENDENT)
        cholesky.grow(K.n)
        return np.sort(cholesky.pivots or [0])

    def prepare(self, X: Matrix, dtype: Any) -> Matrix:
        xp = self.backend.xp
        if self.evaluate:
            return as_dtype(self.evaluate(X), xp.float64, self.backend)
        if self._origin is not None:
            X = xp.astype(X, xp.float64, copy=False) - self._origin
        single = dtype == xp.float32 and fits_float32(X, xp)
        return as_dtype(X, xp.float32 if single else xp.float64, self.backend)

    def evaluator(self, coef: Array) -> Callable[[Matrix], Array]:
        if self.evaluate:
            return lambda K: self.backend.linalg.multiply(K, coef)
        return self.backend.expansion(self.K.kernel, self._centres, coef)

    def transposed(self, X: Matrix, R: Array) -> Array:
        if self.evaluate:
            return self.backend.linalg.multiply(X.T, R)
        centres = as_dtype(self._centres, X.dtype, self.backend)
        return self.backend.expansion(self.K.kernel, X, R)(centres)

    def whitened(self, X: Matrix) -> Array:
        if self.evaluate:
            return self.whiten(X.T)
        root = self._root if X.dtype == self._root.dtype else self._single_root
        return root.forward(self.backend.kernel_block(self.K.kernel, self._centres, X, X.dtype))

    @cached_property
    def _single_root(self) -> TiledFactor:
        return TiledFactor(self._root.lower.copy(self.backend.xp.float32), self._root.signs)

    def penalty(self, coef: Array) -> Array:
        return self.K.product(coef, self.backend.xp.float64)

    def whiten(self, G: Array) -> Array:
        return self._root.forward(self.backend.linalg.copy(G, G.dtype))

    def unwhiten(self, U: Array) -> Array:
        return self._root.backward(self.backend.linalg.copy(U, U.dtype))


Basis = Columns | Centres
