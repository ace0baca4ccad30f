"""How far rounding may have carried the gradients of a batch of dual problems."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ...backends import precision
from ...backends.costs import solver_costs
from ...backends.directions import fetch
from ...backends.protocol import Array, Backend, Duals, Kernel, Matrix
from .duals import DualBatch
from .kkt import only
from .shrinking import overflow_error

# What the sums within a tile add to an entry's own error, in units of eps.
_SUMMATION_ERROR = 16.0
# Float32 saves nothing on data of up to this many rows and values.
_SMALL, _SMALL_DATA = 256, 1 << 14
# The gradients recomputed to see how large the rounding really is: some evenly spread, and some of
# the likeliest to err. The worst error is taken to be so many times the largest of each kind.
_SPREAD, _SUSPECTS = 16, 8
_SPREAD_FACTOR, _SUSPECT_FACTOR = 16.0, 4.0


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
        dear = X.shape[0] * depth > _SMALL_DATA and kernel.name != "precomputed"
        cheap = X.shape[0] <= _SMALL and not dear
        self._tol, self._sizes, self._costs = tol, batch.sizes, solver_costs(backend)
        self._entry_work = 12.0 + depth * (kernel.name != "precomputed")
        self._discount: np.ndarray | float = 1.0
        self._sampled = np.zeros(len(tol), bool)
        self._checked: tuple[Array, Array] | None = None  # variables, and the coefficients then
        depth, scales = self._costs.depth(depth), {}
        for gamma in set(batch.gamma.tolist()):
            own = Kernel(kernel.name, gamma, kernel.degree, kernel.coef0)
            largest = precision.largest_entry(own, radius2)
            if not largest < 1e300:
                raise overflow_error()
            units = precision.entry_error(own, radius2, depth)
            units, in_range = min(1e12, units), 1e-12 < largest < 1e12 and gamma < 1e12
            # One coefficient's error in float32, for each unit of its range.
            error = precision.EPS32 * units * largest if in_range and radius2 < 1e18 else math.inf
            # A dot-product kernel's largest entry is an outlier's, and overstates the error as it
            # is. Past some hundreds of units the expanded RBF gives way to direct differences.
            floors = 1.5 if kernel.name in ("linear", "poly") else 4 + 0.4 * min(units, 450)
            scales[gamma] = largest, units, floors, error
        table = np.array([scales[gamma] for gamma in batch.gamma.tolist()])
        self._largest, self._units, self._floors, error = table.T
        width, self._linear = fetch(
            [xp.max(batch.upper - batch.lower, axis=1), xp.max(xp.abs(batch.linear), axis=1)],
            backend,
        )
        # Float32 serves while one coefficient's error is small beside the gradients to be levelled.
        # What error is left then goes when the gradients are recomputed.
        scale = np.where(self._linear > 0, self._linear, 1.0)
        allowed = self._costs.float32_error * scale
        self.needs_float64 = (width < 1e-12) | (error * np.minimum(width, 1e12) > allowed)
        self.needs_float64 |= (batch.sizes <= _SMALL) & (cheap or tol < 1e-4)
        self._eps = np.where(self.needs_float64, precision.EPS64, precision.EPS32)
        self._sum = self._root = self._floor = np.zeros(len(width))

    def observe(self, coef: Array) -> None:
        """Note the coefficients' size. Rounding stays in the gradients after they have shrunk."""
        total, root = self._norms(coef)
        self._sum, self._root = np.maximum(self._sum, total), np.maximum(self._root, root)
        self._floor = 2 * precision.EPS64 * (self._largest * root + 2 * self._linear)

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
        backend, xp = self._backend, self._backend.xp
        among = among & self._is_dear(self._sizes)
        if not among.any():
            return chosen
        if self._checked is None:
            self._checked = only(among, chosen, backend), xp.asarray(coef, copy=True)
            return chosen
        exact, then = self._checked
        drifted = 4 * self._error(*self._norms(coef - then), sweeps) > self._tol
        anew = backend.asarray(among[:, None]) & (
            backend.asarray(drifted[:, None]) | ~xp.any(exact, axis=1, keepdims=True)
        )
        exact = exact & ~anew
        self._checked = exact | only(among, chosen, backend), xp.where(anew, coef, then)
        return chosen & ~exact

    def _is_dear(self, counts: np.ndarray) -> np.ndarray:
        """Whether so many gradients are dear to recompute, and then far more exact than before."""
        work = self._entry_work * counts * self._sizes
        return (work >= self._costs.dear_check) & ~self.needs_float64

    def sample(self, duals: Duals, source: Any, chosen: Array, among: np.ndarray) -> Array | None:
        """A factor for each of a few `chosen` variables, once for a problem, if that pays."""
        backend, xp = self._backend, self._backend.xp
        among = among & ~self._sampled & self._is_dear(self._sizes)
        if not among.any():
            return None
        counts = backend.to_host(xp.count_nonzero(chosen, axis=1))
        among &= (counts >= 4 * (_SPREAD + _SUSPECTS)) & self._is_dear(counts)
        if not among.any():
            return None
        self._sampled = self._sampled | among
        chosen = only(among, chosen, backend)

        def ranks(mask: Array) -> Array:
            return xp.cumulative_sum(xp.astype(mask, xp.int32), axis=1, dtype=xp.int32)

        stride = backend.asarray(np.maximum(-(-counts // _SPREAD), 1)[:, None], xp.int32)
        spread = chosen & (ranks(chosen) % stride == 0)
        # An entry errs most between far rows that are close to each other, as a row is to itself.
        norms = xp.take(source.row_norms(), xp.reshape(duals.rows, (-1,)))
        typical = backend.asarray((self._sum / self._sizes)[:, None])
        risk = xp.reshape(norms, chosen.shape) * (xp.abs(duals.coef) + typical)
        risk = xp.where(chosen, risk, -1.0)
        bar = xp.sort(risk, axis=1, stable=False)[:, -_SUSPECTS, None]
        tied = chosen & (risk == bar)
        suspects = (risk > bar) | (tied & (ranks(tied) == 1))
        return xp.where(suspects, _SUSPECT_FACTOR, xp.where(spread, _SPREAD_FACTOR, 0.0))

    def measured(
        self, estimate: np.ndarray, sample: Array, errors: Array, coef: Array
    ) -> np.ndarray:
        """`gradient_error`, revised by the `errors` that a `sample` really had.

        The estimate is typically 300 times too large, but a share of it remains, for what the
        sample may have missed. So does the worst error of a single term.
        """
        xp = self._backend.xp
        largest = [xp.max(sample * xp.abs(errors), axis=1), xp.max(sample, axis=1)]
        seen, sampled, peak = fetch([*largest, xp.max(xp.abs(coef), axis=1)], self._backend)
        seen = np.maximum(seen, self._eps * self._largest * self._units * peak)
        factor = np.where(sampled > 0, np.maximum(seen / (estimate + 1e-300), 1 / 32), 1.0)
        self._discount = self._discount * factor
        return estimate * factor

    def doubt(self) -> np.ndarray:
        """How much larger the true gap may be than one from gradients recomputed in float64."""
        return self._floors * self.floor()

    def floor(self) -> np.ndarray:
        """The least error of a gradient recomputed in float64: no smaller gap can be seen."""
        return self._floor
