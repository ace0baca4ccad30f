"""How far rounding may have carried the gradients of a batch of dual problems."""

from __future__ import annotations

import dataclasses

import numpy as np

from ..backends import precision
from ..backends.protocol import Array, Backend, Kernel, Matrix
from .duals import DualBatch
from .kkt import fetch
from .shrinking import overflow_error

# What the sums within a tile add to an entry's own error, in units of eps.
_SUMMATION_ERROR = 16.0
# Up to this many variables float32 saves nothing, unless the data has more values than this too.
_SMALL, _SMALL_DATA = 256, 1 << 14
# The multiply-adds of a check in float64 from which the CPU tries a sample of it first, and the
# sample's size.
_WORTH_SAMPLING, _SAMPLE = 1e7, 24


class Rounding:
    """Error estimates, one a problem, on the host."""

    def __init__(
        self,
        batch: DualBatch,
        kernel: Kernel,
        X: Matrix,
        radius2: float,
        tol: np.ndarray,
        backend: Backend,
    ) -> None:
        self._backend, xp = backend, backend.xp
        depth = max(1, X.nnz // X.shape[0]) if hasattr(X, "nnz") else X.shape[1]
        cheap = kernel.name == "precomputed" or X.shape[0] * depth <= _SMALL_DATA
        self._tol = tol
        self._discount: np.ndarray | float = 1.0
        self._checked: tuple[Array, Array] | None = None  # variables, and the coefficients then
        self._row_work = batch.sizes * (12.0 + depth * (kernel.name != "precomputed"))
        if backend.name == "cpu":
            depth = precision.depth_in_runs(depth)
        scales = {}
        for gamma in set(batch.gamma.tolist()):
            own = dataclasses.replace(kernel, gamma=gamma)
            largest = precision.largest_entry(own, radius2)
            if not largest < 1e300:
                raise overflow_error()
            units = precision.entry_error(own, radius2, depth)
            in_range = 1e-12 < largest < 1e12 and gamma < 1e12 and radius2 < 1e18
            scales[gamma] = largest, units if units < 1e12 else 1e12, in_range
        self._largest, self._units, in_range = np.array([scales[g] for g in batch.gamma.tolist()]).T
        width, self._linear = fetch(
            [xp.max(batch.upper - batch.lower, axis=1), xp.max(xp.abs(batch.linear), axis=1)],
            backend,
        )
        # Float32 serves while one coefficient's error is small beside the gradients to be levelled.
        # What error is left then goes when the gradients are recomputed.
        error = (
            precision.EPS32
            * self._units
            * np.minimum(self._largest, 1e12)
            * np.minimum(width, 1e12)
        )
        scale = np.where(self._linear > 0, self._linear, 1.0)
        self.needs_float64 = (in_range == 0) | (width < 1e-12) | (error > 0.02 * scale)
        self.needs_float64 |= (batch.sizes <= _SMALL) & (cheap | (tol < 1e-4))
        # A dot-product kernel's largest entry is an outlier's, and overstates the error as it is.
        # Past some hundreds of units the expanded RBF gives way to direct differences.
        bounded = kernel.name not in ("linear", "poly")
        self._floors = 4 + 0.4 * np.minimum(self._units, 450) if bounded else 1.5
        self._eps = np.where(self.needs_float64, precision.EPS64, precision.EPS32)
        self._sum = self._root = self._root_now = np.zeros(len(width))

    def observe(self, coef: Array) -> None:
        """Note the coefficients' size. Rounding stays in the gradients after they have shrunk."""
        total, self._root_now = self._norms(coef)
        self._sum, self._root = np.maximum(self._sum, total), np.maximum(self._root, self._root_now)

    def _norms(self, coef: Array) -> tuple[np.ndarray, np.ndarray]:
        xp = self._backend.xp
        total, squares = fetch([xp.sum(xp.abs(coef), axis=1), xp.vecdot(coef, coef)], self._backend)
        return total, np.sqrt(squares)

    def gradient_error(self, sweeps: np.ndarray) -> np.ndarray:
        """A generous estimate of the worst gradient's error, after `sweeps` steps a variable."""
        return self._discount * self._error(self._sum, self._root, sweeps)

    def _error(self, total: np.ndarray, root: np.ndarray, sweeps: np.ndarray) -> np.ndarray:
        """Entries' errors mostly cancel, but those of equal rows add up, hence the second term."""
        independent = (self._units + _SUMMATION_ERROR * np.sqrt(1 + sweeps)) * root
        aligned = 0.1 * self._units * total
        return self._eps * self._largest * (independent + aligned) + self.floor()

    def still_doubtful(
        self, chosen: Array, coef: Array, sweeps: np.ndarray, among: np.ndarray
    ) -> Array:
        """Of the `chosen` gradients, those that the caller must now recompute.

        One that was recomputed before has only the error of the steps taken since.
        """
        if self._backend.name != "cpu":
            return chosen
        exact, then = self._checked or (np.zeros_like(chosen), coef)
        drift = self._error(*self._norms(coef - then), sweeps)
        anew = (among & ((4 * drift > self._tol) | ~exact.any(axis=1)))[:, None]
        exact = exact & ~anew
        self._checked = exact | chosen, np.where(anew, coef, then)
        return chosen & ~exact

    def sample(self, chosen: Array, among: np.ndarray) -> Array | None:
        """A few of the `chosen` variables, evenly spread, in each problem where that pays."""
        if self._backend.name != "cpu":
            return None
        counts = chosen.sum(axis=1)
        among = among & (counts >= 4 * _SAMPLE) & (counts * self._row_work >= _WORTH_SAMPLING)
        if not among.any():
            return None
        stride = np.maximum(-(-counts // _SAMPLE), 1)[:, None]
        return chosen & among[:, None] & (chosen.cumsum(axis=1) % stride == 0)

    def measured(self, estimate: np.ndarray, sample: Array, errors: Array) -> np.ndarray:
        """`gradient_error`, revised by the errors that a `sample` really had.

        The estimate is typically 300 times too large. It comes near only where all rows err alike,
        which a sample shows. A sample misses outliers, for which a share of the estimate remains.
        """
        seen = np.where(sample, np.abs(errors), 0.0).max(axis=1)
        revised = np.where(sample.any(axis=1), np.maximum(16 * seen, estimate / 32), estimate)
        self._discount = self._discount * revised / np.maximum(estimate, 1e-300)
        return revised

    def doubt(self) -> np.ndarray:
        """How much larger the true gap may be than one from gradients recomputed in float64."""
        return self._floors * self.floor()

    def floor(self) -> np.ndarray:
        """The least error of a gradient recomputed in float64: no smaller gap can be seen."""
        return 2 * precision.EPS64 * (self._largest * self._root_now + 2 * self._linear)
