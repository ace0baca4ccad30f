"""A bound on the rounding in the gradients, and their recomputation where it could hide a gap.

A kernel entry, and its part in a sum, errs by at most ``eps * r[i] * r[j]``, where a row's r
follows from its norm and from `precision.entry_error`. The errors of different entries are never
assumed to cancel, as those of equal or nearly equal rows do not. So gradient i errs by at most
``eps * r[i] * sum_j r[j] * travel[j]``.
"""

from __future__ import annotations

import functools
import itertools
import math

import numpy as np

from ...backends import precision
from ...backends.precision import EPS32, EPS64
from ...backends.protocol import Array, Backend, Duals, DualSource, Kernel
from .batch import KktGaps, VariableSubset, fetch, only, variables_of
from .duals import DualBatch, overflow_error
from .plan import SmoPlan

_MOST_UNITS = 1e12  # of eps in one entry; far below it, backends turn to direct differences


class GradientErrors:
    """Host arrays have an entry for each problem."""

    float32_error: np.ndarray  # as in `SmoShape`
    # Estimates of float64's own rounding, which no recomputation removes: the least gap that can be
    # seen, and how far the exact gap may be from one that is seen.
    float64_floor: np.ndarray
    gap_error: np.ndarray

    def __init__(
        self, batch: DualBatch, kernel: Kernel, source: DualSource, backend: Backend
    ) -> None:
        self._batch, self._kernel, self._source, self._backend = batch, kernel, source, backend
        xp, radius2 = backend.xp, source.radius2
        scales = {gamma: self._scales(gamma) for gamma in set(batch.gamma.tolist())}
        table = np.array([scales[gamma] for gamma in batch.gamma.tolist()])
        self._largest, units, self._unit_base, self._unit_slope, self._floors = table.T
        width, self._linear = fetch(
            [xp.max(batch.upper - batch.lower, axis=1), xp.max(xp.abs(batch.linear), axis=1)],
            backend,
        )
        in_range = (self._largest > 1e-12) & (self._largest < 1e12) & (batch.gamma < 1e12)
        in_range &= (width >= 1e-12) & (radius2 < 1e18 and source.has_float32)
        error = EPS32 * units * self._largest * np.minimum(width, 1e12)
        self.float32_error = np.where(in_range, error, math.inf) / (
            self._linear + (self._linear == 0)
        )
        self._largest_r2 = (units + backend.smo_costs.sum_error) * self._largest
        # The bound for each gradient, up to when `travel` was last cleared. It is made only where
        # a quick one, for the worst gradient of a problem, does not settle the matter.
        self._errors: Array = 0.0
        self._worst_earlier = self._worst = self._added = np.zeros(len(width))
        self._eps = self.float64_floor = self.gap_error = np.zeros(len(width))

    def _scales(self, gamma: float) -> tuple[float, ...]:
        kernel, source = self._kernel, self._source
        kernel = Kernel(kernel.name, gamma, kernel.degree, kernel.coef0)
        largest = precision.largest_entry(kernel, source.radius2)
        if not largest < 1e300:
            raise overflow_error()
        # In units of eps times the largest entry, the error is linear in the squared norm.
        base = precision.entry_error(kernel, 0.0, source.depth)
        at_one = Kernel(kernel.name, 1.0, kernel.degree, kernel.coef0)
        slope = gamma * (precision.entry_error(at_one, 1.0, source.depth) - base)
        if kernel.name in ("laplacian", "chi2"):
            # Rounding the rows themselves. Where it would cost more, backends keep them exact.
            base += min(2 * gamma * math.sqrt(source.radius2), precision.ALLOWED32 / EPS32)
        units = base + (min(slope * source.radius2, _MOST_UNITS) if slope else 0.0)
        # A dot-product kernel's largest entry is an outlier's, and overstates the error as it is.
        # Past some hundreds of units the expanded RBF gives way to direct differences.
        floors = 1.5 if kernel.name in ("linear", "poly") else 4 + 0.3 * min(units, 600)
        return largest, units, base, slope, floors

    def update(self, duals: Duals, precise: np.ndarray, n_iter: np.ndarray) -> None:
        """Take note of the rounds just run. `precise` may change only after a recomputation."""
        xp = self._backend.xp
        travel, squares = fetch(
            [xp.sum(duals.travel, axis=1), xp.vecdot(duals.coef, duals.coef)], self._backend
        )
        self.float64_floor = 2 * EPS64 * (self._largest * np.sqrt(squares) + 2 * self._linear)
        self.gap_error = self._floors * self.float64_floor
        self._eps = np.where(precise, EPS64, EPS32)
        self._added = EPS64 * self._linear * n_iter  # each update rounds the gradient it adds to
        self._worst = self._worst_earlier + self._eps * self._largest_r2 * travel + self._added

    def recheck_gaps(
        self, duals: Duals, gaps: KktGaps, among: np.ndarray, allowed: np.ndarray, plan: SmoPlan
    ) -> KktGaps:
        """Recompute gradients in float64 until the gaps of the problems `among` can be trusted.

        Afterwards a gap that is within `allowed` is so in float64 too, and a larger one is at most
        5% too small. Take a window of that width about the gradients' middle: this holds once each
        gradient has been recomputed, or is inside the window or beyond it on its harmless side,
        whatever its error.
        """
        for attempt in itertools.count():
            width = np.where(gaps.gap <= allowed, allowed, 1.05 * gaps.gap)
            among = among & (gaps.gap + 2 * self._worst > width)
            if not among.any():
                break
            if not attempt:
                self._charge_travel(duals)
                width = 0.95 * width  # recomputing will move the middle a little
            middle = (gaps.extremes.least + gaps.extremes.most) / 2
            in_doubt = gaps.crossing(middle - width / 2, middle + width / 2, among, self._errors)
            in_doubt &= self._errors > 0
            subset = VariableSubset(in_doubt, self._backend)
            if not len(subset.problems):
                break
            among = subset.counts > 0
            if (
                not attempt
                and (cheaper := self._worth_tightening(duals, subset, width, plan)).any()
            ):
                self._tighten(duals, only(cheaper, in_doubt, self._backend))
                subset = VariableSubset(only(~cheaper, in_doubt, self._backend), self._backend)
            self._recompute(duals, subset)
            gaps = KktGaps(duals, self._source, self._backend)
        return gaps

    def recompute_all(self, duals: Duals, among: np.ndarray) -> None:
        """Give these problems float64 gradients."""
        self._charge_travel(duals)
        variables = variables_of(among, duals, self._backend)
        self._recompute(duals, VariableSubset(variables, self._backend))

    @functools.cached_property
    def _r(self) -> Array:
        """The module's r for each variable."""
        backend, xp, batch, kernel = self._backend, self._backend.xp, self._batch, self._kernel
        norms = xp.minimum(self._source.row_norms(), 1e300)
        norms = xp.reshape(xp.take(norms, xp.reshape(batch.rows, (-1,))), batch.rows.shape)
        base = self._unit_base + backend.smo_costs.sum_error
        table = backend.asarray(np.stack([base, self._unit_slope, batch.gamma])[..., None])
        squares = table[0, ...] + xp.minimum(table[1, ...] * norms, _MOST_UNITS)
        if kernel.name == "poly":
            squares *= (table[2, ...] * norms + abs(kernel.coef0)) ** kernel.degree
        elif kernel.name in ("linear", "precomputed"):
            squares *= norms
        return xp.sqrt(squares)

    def _charge_travel(self, duals: Duals) -> None:
        """Add to each gradient's error what `travel` may have caused, and clear that."""
        backend, xp = self._backend, self._backend.xp
        eps, added = backend.asarray(self._eps), backend.asarray(self._added[:, None])
        factor = eps * xp.vecdot(self._r, duals.travel)
        self._errors = self._r * factor[:, None] + (added + self._errors)
        self._worst_earlier, duals.travel = self._worst, xp.zeros_like(duals.travel)

    def _recompute(self, duals: Duals, subset: VariableSubset) -> None:
        if len(subset.problems):
            exact = subset.times(duals.coef, duals, self._source, precise=True)
            duals.gradient = subset.put(duals.gradient, exact + subset.take(self._batch.linear))
            self._errors = subset.put(self._errors, self._backend.xp.zeros_like(exact))

    def _worth_tightening(
        self, duals: Duals, subset: VariableSubset, width: np.ndarray, plan: SmoPlan
    ) -> np.ndarray:
        worth = (subset.counts * duals.sizes > plan.tighten_from) & (self._eps == EPS32)
        if worth.any():
            xp = self._backend.xp
            (typical,) = fetch([xp.vecdot(self._r**2, xp.abs(duals.coef))], self._backend)
            worth &= EPS32 * typical < plan.tighten_below * width / 2
        return worth

    def _tighten(self, duals: Duals, chosen: Array) -> None:
        """Compute RBF gradients afresh in float32, with a bound that is several times smaller.

        Their travel is then just the coefficients, and an RBF entry's error is in proportion to it.
        """
        subset, source = VariableSubset(chosen, self._backend), self._source
        fresh = subset.times(duals.coef, duals, source, precise=False)
        sums = subset.times(
            self._r * self._backend.xp.abs(duals.coef), duals, source, precise=False
        )
        duals.gradient = subset.put(duals.gradient, fresh + subset.take(self._batch.linear))
        self._errors = subset.put(self._errors, EPS32 * subset.take(self._r) * sums)
