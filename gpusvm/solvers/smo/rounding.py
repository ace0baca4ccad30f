"""A bound on the rounding in the gradients, and their recomputation where it could hide a gap.

A kernel entry, and its part in a sum, errs by at most ``eps * r[i] * r[j]``, where a row's r
follows from its norm and from `precision.entry_error`. The errors of different entries are never
assumed to cancel, as those of equal or nearly equal rows do not. So gradient i errs by at most
``eps * r[i] * sum_j r[j] * travel[j]``. Rows that were rounded to 16 bits add to that sum, by
`RoundedSource.rounding_error`.
"""

from __future__ import annotations

import itertools
import math
from typing import cast

import numpy as np

from ...backends import precision
from ...backends.precision import EPS32, EPS64
from ...backends.protocol import Array, Backend, Kernel, Matrix
from ...backends.smo_protocol import Duals, DualSource, RefiningSource, RoundedSource
from .batch import KktGaps, VariableSubset, fetch, only, variables_of
from .duals import DualBatch, overflow_error
from .plan import SmoPlan
from .shared import SharedProducts

_MOST_UNITS = 1e12  # of eps in one entry; far below it, backends turn to direct differences
# Where float64 is slow, pairs of floats replace it while they err by under this share of `tol`.
_PAIRED_SHARE = 1e-3


class GradientErrors:
    """Host arrays have an entry for each problem."""

    float32_error: np.ndarray  # as in `SmoShape`
    # Estimates of float64's own rounding, which no recomputation removes: the least gap that can be
    # seen, and how far the exact gap may be from one that is seen.
    float64_floor: np.ndarray
    gap_error: np.ndarray
    float32_floor: np.ndarray  # the first of those, for float32 entries

    def __init__(
        self,
        batch: DualBatch,
        kernel: Kernel,
        X: Matrix,
        source: DualSource,
        backend: Backend,
        tol: np.ndarray,
    ) -> None:
        self._batch, self._kernel, self._source, self._backend = batch, kernel, source, backend
        self._X, self._recomputer = X, source
        xp, radius2 = backend.xp, source.radius2
        gammas = sorted(set(batch.gamma.tolist()))
        table = np.array([*map(self._scales, gammas)])[np.array(gammas).searchsorted(batch.gamma)]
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
        self._units = units + backend.smo_costs.sum_error
        # Gradient i's bound is ``r[i] * factor + added - removed[i]``. The last term is what
        # recomputing has removed. `worst` is a quicker bound for all of a problem's gradients.
        self._factor, self._worst_before, self._paired_error = np.zeros((3, len(width)))
        self._paired, self._paired_limit = (
            source.paired(batch.gamma),
            _PAIRED_SHARE * np.minimum(tol, 1),
        )
        self._removed = xp.zeros(batch.linear.shape, dtype=xp.float64, device=backend.device)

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
        """Take note of the rounds just run. Call `recompute_all` before changing `precise`."""
        xp = self._backend.xp
        travel, squares = fetch(
            [xp.sum(duals.travel, axis=1), xp.vecdot(duals.coef, duals.coef)], self._backend
        )
        self.float64_floor = 2 * EPS64 * (self._largest * np.sqrt(squares) + 2 * self._linear)
        self.float32_floor = self.float64_floor * (EPS32 / EPS64)
        self.gap_error = self._floors * self.float64_floor
        self._recomputer = self._source
        if self._paired is not None:
            error = self._paired[1] * np.sqrt(duals.sizes * squares) + 1e-25  # less would vanish
            if (error <= self._paired_limit).all():
                self._recomputer = self._paired[0]
                self._paired_error = np.maximum(self._paired_error, error)
            self.gap_error += 2 * self._paired_error
        # Gradients follow a precomputed matrix's own entries; float32 only steers the pair steps.
        self._eps = np.where(precise | (self._kernel.name == "precomputed"), EPS64, EPS32)
        self._added = EPS64 * self._linear * n_iter  # each update rounds the gradient it adds to
        self._worst = self._worst_before + self._eps * self._units * self._largest * travel

    def charge_rounded_rows(
        self, source: RoundedSource, duals: Duals, before: tuple[Array, Array], n_iter: np.ndarray
    ) -> None:
        """Add to the bounds the error of `source`, which alone made all changes since `before`.

        That holds the coefficients and gradients. Their changes give the moves' norm under K'.
        """
        coef, gradient = before
        backend, xp, moves = self._backend, self._backend.xp, duals.coef - coef
        sums = [xp.sum(xp.abs(moves), axis=1), xp.sum(duals.travel, axis=1)]
        squares, moved, travel = fetch(
            [xp.vecdot(moves, duals.gradient - gradient), *sums], backend
        )
        squares += moved * (EPS32 * self._units * travel + EPS64 * self._linear * (n_iter + 1))
        a, b = source.rounding_error(duals.rows, moves, duals.gamma, np.sqrt(np.abs(squares)))
        # By Cauchy-Schwarz, a |x| + b is at most this times r.
        base = self._unit_base + backend.smo_costs.sum_error
        self._factor += np.sqrt(a**2 / self._unit_slope + b**2 / base)
        self._worst_before += a * math.sqrt(source.radius2) + b

    def recheck_gaps(
        self, duals: Duals, gaps: KktGaps, among: np.ndarray, allowed: np.ndarray, plan: SmoPlan
    ) -> KktGaps:
        """Recompute gradients in float64 until the gaps of the problems `among` can be trusted.

        Afterwards a gap that is within `allowed` is so in float64 too, and a larger one is at most
        5% too small. Take a window of that width about the middle of the gap: this holds once no
        gradient's error can carry it out of the window on the side that violates the conditions.
        """
        backend, worst = self._backend, self._worst + self._added
        plain = among & (duals.sizes <= plan.plain_recheck_up_to)
        among, plain = among & ~plain, plain & (gaps.gap + 2 * worst > allowed)
        if plain.any():
            # No other gradient can be part of a violating pair, so this settles the matter.
            self._recompute(duals, VariableSubset(gaps.unsettled(2 * worst, plain), backend))
            gaps = KktGaps(duals, self._source, backend)
        for attempt in itertools.count():
            width = np.where(gaps.gap <= allowed, allowed, 1.05 * gaps.gap)
            among = among & (gaps.gap + 2 * worst > width)
            if not among.any():
                break
            if not attempt:
                self._charge_travel(duals, among)
                width = 0.95 * width  # recomputing will move the middle a little
            in_doubt = self._in_doubt(duals, gaps, among, width)
            counts = np.asarray(backend.to_host(backend.xp.count_nonzero(in_doubt, axis=1)))
            if not (among := counts > 0).any():
                break
            costly = (counts * duals.sizes > plan.tighten_from) & (self._eps == EPS32)
            costly &= EPS32 * self._units < 0.01  # else an entry says little about its own error
            tightens = not attempt and costly.any() and self._kernel.name == "rbf"
            if tightens and plan.refine and len(counts) > 1:
                support = backend.to_host(backend.xp.count_nonzero(duals.coef, axis=1))
                tightens = not self._products().beats_refining(counts * support, duals.gamma)
            if tightens:
                limit, trial = (width - gaps.gap) / 2, plan.tighten_trial
                for refine in (False, True) if plan.refine else (False,):
                    taken = self._would_tighten(duals, in_doubt, costly, limit, trial, refine)
                    self._tighten(duals, only(taken, in_doubt, backend), refine)
                    in_doubt, costly = only(~taken, in_doubt, backend), costly & ~taken
            self._make_exact(duals, in_doubt)
            gaps = KktGaps(duals, self._source, backend)
        return gaps

    def recompute_all(self, duals: Duals, among: np.ndarray) -> None:
        """Give these problems float64 gradients."""
        self._charge_travel(duals, among)
        self._make_exact(duals, variables_of(among, duals, self._backend))

    def _r(self, subset: VariableSubset) -> Array:
        """The module's r for these variables."""
        backend, xp, kernel = self._backend, self._backend.xp, self._kernel
        rows = subset.take(self._batch.rows)
        norms = xp.take(self._source.row_norms(), xp.reshape(rows, (-1,)))
        norms = xp.minimum(xp.reshape(norms, rows.shape), 1e300)
        base = self._unit_base + backend.smo_costs.sum_error
        table = np.stack([base, self._unit_slope, self._batch.gamma])[:, subset.problems, None]
        base, slope, gamma = xp.unstack(backend.asarray(table))
        squares = base + xp.minimum(slope * norms, _MOST_UNITS)
        if kernel.name == "poly":
            squares *= (gamma * norms + abs(kernel.coef0)) ** kernel.degree
        elif kernel.name in ("linear", "precomputed"):
            squares *= norms
        return xp.sqrt(squares)

    def _accrued(self, subset: VariableSubset) -> Array:
        """These gradients' bounds, had none been recomputed."""
        table = np.stack([self._factor, self._added])[:, subset.problems, None]
        factor, added = self._backend.xp.unstack(self._backend.asarray(table))
        return self._r(subset) * factor + added

    def _charge_travel(self, duals: Duals, among: np.ndarray) -> None:
        """Add to the bounds what `travel` may have caused, and clear that."""
        backend, xp = self._backend, self._backend.xp
        moved = VariableSubset(only(among, duals.travel > 0, backend), backend)
        if len(moved.problems):
            travel = moved.take(duals.travel)
            (sums,) = fetch([xp.vecdot(self._r(moved), travel)], backend)
            self._factor[moved.problems] += self._eps[moved.problems] * sums
            duals.travel = moved.put(duals.travel, xp.zeros_like(travel))
        self._worst_before = np.where(among, self._worst, self._worst_before)

    def _in_doubt(self, duals: Duals, gaps: KktGaps, among: np.ndarray, width: np.ndarray) -> Array:
        """The gradients that are not exact, and may lie outside the window."""
        middle, worst = (gaps.extremes.least + gaps.extremes.most) / 2, self._worst + self._added
        low, high = middle - width / 2, middle + width / 2
        mask = gaps.crossing(low + worst, high - worst, among)
        near = VariableSubset(mask, self._backend)
        if not len(own := near.problems):
            return mask
        accrued = self._accrued(near)
        errors = accrued - near.take(self._removed)
        part = KktGaps(near.of(duals), self._source, self._backend)
        return near.put(
            mask,
            part.crossing(low[:, own], high[:, own], among[own], errors)
            & (errors > 1e-12 * accrued),
        )

    def _products(self) -> SharedProducts:
        return SharedProducts(self._recomputer, self._kernel, self._X, self._backend)

    def _recompute(self, duals: Duals, subset: VariableSubset) -> None:
        if len(subset.problems):
            exact = subset.times(duals.coef, duals, self._products(), precise=True)
            duals.gradient = subset.put(duals.gradient, exact + subset.take(self._batch.linear))

    def _make_exact(self, duals: Duals, chosen: Array) -> None:
        """Recompute these gradients, and clear their bounds."""
        self._recompute(duals, subset := VariableSubset(chosen, self._backend))
        if len(subset.problems):
            self._removed = subset.put(self._removed, self._accrued(subset))

    def _fresh_errors(self, duals: Duals, subset: VariableSubset) -> Array:
        """The bound on RBF gradients computed afresh in float32: several times below the plain one.

        Their travel is just the coefficients, and an entry's error is in proportion to the entry.
        """
        backend, xp = self._backend, self._backend.xp
        support = VariableSubset(only(subset.counts > 0, duals.coef != 0, backend), backend)
        weights = xp.zeros_like(duals.coef)
        if len(support.problems):
            weights = support.put(weights, self._r(support) * xp.abs(support.take(duals.coef)))
        return EPS32 * self._r(subset) * subset.times(weights, duals, self._source, False)

    def _refined(self, duals: Duals, subset: VariableSubset) -> tuple[Array, Array]:
        """Such gradients, less their linear term, and a bound that wide rows make far smaller."""
        source = cast(RefiningSource, self._source)
        return source.refined_product(*subset.operands(duals.coef, duals))

    def _would_tighten(
        self,
        duals: Duals,
        chosen: Array,
        among: np.ndarray,
        limit: np.ndarray,
        count: int,
        refine: bool,
    ) -> np.ndarray:
        """The problems in which that bound is within `limit` for half of the first few `chosen`."""
        if not count or not among.any():
            return among
        backend, xp = self._backend, self._backend.xp
        rank = xp.cumulative_sum(xp.astype(chosen, xp.int32), axis=1)
        few = VariableSubset(only(among, chosen & (rank <= count), backend), backend)
        errors = self._refined(duals, few)[1] if refine else self._fresh_errors(duals, few)
        above = backend.to_host(errors) > limit[few.problems, None]
        within = np.zeros(len(among), bool)
        within[few.problems] = 2 * above.sum(axis=1) <= few.sizes
        return within

    def _tighten(self, duals: Duals, chosen: Array, refine: bool) -> None:
        """Compute these gradients afresh in float32, and give them that bound."""
        subset = VariableSubset(chosen, self._backend)
        if len(subset.problems):
            if refine:
                fresh, errors = self._refined(duals, subset)
            else:
                errors = self._fresh_errors(duals, subset)
                fresh = subset.times(duals.coef, duals, self._source, False)
            duals.gradient = subset.put(duals.gradient, fresh + subset.take(self._batch.linear))
            self._removed = subset.put(self._removed, self._accrued(subset) - errors)
