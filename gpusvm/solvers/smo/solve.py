"""Solves a batch of dual problems, and checks the result before calling it converged."""

from __future__ import annotations

from collections.abc import Iterator
from typing import cast

import numpy as np

from ...backends import is_sparse
from ...backends.protocol import Array, Backend, Kernel, Matrix
from ...backends.smo_protocol import Duals, RoundingSource
from .batch import KktGaps, VariableSubset, fetch, variables_of
from .duals import DualBatch, DualSolutions, Ending, SmoSettings, overflow_error
from .margins import MarginSearch
from .plan import SmoPlan, SmoShape
from .rounding import GradientErrors
from .shrinking import Descent


def solve_duals(
    batch: DualBatch, kernel: Kernel, X: Matrix, backend: Backend, settings: SmoSettings
) -> DualSolutions:
    """Minimise ``c'Kc/2 + linear'c`` over a box, with the sums fixed, for every problem at once.

    Each round optimises each problem's worst violators and freezes the rest (Joachims, 1999).
    A problem counts as converged if, and only if, its KKT gap in float64 is shown to be at most
    twice `tol`. One that SMO is slow on gets Newton steps, and one that neither helps is given up.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        return _Solver(batch, kernel, X, backend, settings).solve()


class _Solver:
    """The state of one solve. Masks and counts are host arrays with an entry for each problem."""

    def __init__(
        self, batch: DualBatch, kernel: Kernel, X: Matrix, backend: Backend, settings: SmoSettings
    ) -> None:
        self.batch, self.kernel, self.X = batch, kernel, X
        self.backend, self.settings = backend, settings
        self.source = settings.source or backend.dual_source(kernel, X, settings.cache_bytes)
        xp, count = backend.xp, len(batch.sizes)
        self.tol = np.full(count, settings.tol, np.float64)
        self.errors = GradientErrors(batch, kernel, X, self.source, backend, self.tol)
        self.plan = self.make_plan()
        self.source.set_plan(self.plan.rounds)
        self.precise = self.plan.float64.copy()
        self.rounded = cast(RoundingSource, self.source).rounded() if self.plan.rounded else None
        self.before: tuple[Array, Array] = 0.0, batch.linear  # what its next error is measured from
        self.n_iter, self.idle_tries = np.zeros((2, count), np.int64)
        self.best = np.full((2, count), np.inf)  # objective and gap

        start = batch.start
        if start is None:
            shape = batch.linear.shape
            coef, travel = (
                xp.zeros(shape, dtype=xp.float64, device=backend.device) for _ in range(2)
            )
        else:
            coef, travel = xp.asarray(start, copy=True), xp.abs(start)
        duals = self.duals = Duals(
            batch.rows, batch.lower, batch.upper, coef, xp.asarray(batch.linear, copy=True),
            travel, batch.sizes, batch.gamma, batch.per_sign,
        )  # fmt: skip
        for precise, among in self.by_precision(np.full(count, start is not None)):
            subset = VariableSubset(variables_of(among, duals, backend), backend)
            products = subset.times(coef, duals, self.rounded or self.source, precise)
            duals.gradient = subset.put(duals.gradient, subset.take(batch.linear) + products)

    def make_plan(self) -> SmoPlan:
        settings, source, (n_rows, n_features) = self.settings, self.source, self.X.shape
        shape = SmoShape(
            kernel=self.kernel,
            n_rows=n_rows,
            n_features=n_features,
            row_values=max(self.X.nnz // n_rows, 1) if is_sparse(self.X) else n_features,
            sparse=source.sparse,
            entry_costs=(source.entry_cost(False), source.entry_cost(True)),
            radius2=source.radius2,
            gamma=self.batch.gamma,
            float32_error=self.errors.float32_error,
            sizes=self.batch.sizes,
            tol=self.tol,
            from_zero=self.batch.start is None,
            max_iter=settings.max_iter,
            shrinking=settings.shrinking,
        )
        plan = settings.planner(shape, self.backend.smo_costs)
        if settings.explain is not None:
            settings.explain(str(plan))
        return plan

    def solve(self) -> DualSolutions:
        plan, errors, tol = self.plan, self.errors, self.tol
        running, rechecks = np.ones(len(tol), bool), np.zeros(len(tol), np.int64)
        target, allowance, on_trial = tol, plan.newton_after, plan.float32_trial > 0
        steps = np.where(on_trial, plan.float32_trial, allowance)
        share = self.settings.margin_share
        margins = None if share is None else MarginSearch(tol, share, self.batch.sizes, plan)
        while True:
            gaps = self.descend(running, target, steps)
            errors.update(self.duals, self.precise, self.n_iter)
            revised = switching = np.zeros(len(tol), bool)
            if margins is not None:
                failing = (self.idle_tries > 0) | (rechecks > plan.float64_after + 1)
                revised, tol = margins.update(gaps, self.n_iter, failing), margins.tol
                switching = revised & (tol < self.tol) & (tol < errors.float32_floor)
            # The gap that proves convergence. Where float64 cannot show one so small, go as far
            # as was asked, or as it can show.
            allowed = 2 * tol - errors.gap_error
            provable = allowed > errors.float64_floor
            reached = (gaps.gap <= target) & ~revised
            target = np.maximum(
                errors.float64_floor, np.minimum(tol, np.where(provable, allowed, tol))
            )
            reached = running & (reached | (gaps.gap <= target))
            last = self.n_iter >= plan.step_limit
            if np.count_nonzero(slow := running & ~reached & ~last & ~revised):
                last |= self.stalled(slow, gaps)

            ending = running & (reached | last)
            allowed = np.where(last, 2 * self.tol - errors.gap_error, allowed)
            gaps = errors.recheck_gaps(self.duals, gaps, ending, allowed, plan)
            rechecks += ending
            enough = gaps.gap <= np.where(provable, allowed, 1.5 * target)
            running &= ~(ending & (enough | last | (rechecks >= plan.most_rechecks)))
            if not np.count_nonzero(running):
                return self.solutions(gaps)
            if self.rounded and (slow.any() or rechecks.max() >= plan.rounded):
                self.rounded, rechecks[:] = None, 0
            lost = on_trial & ~self.precise & ~revised
            switching = switching | lost | (rechecks == plan.float64_after)
            if np.count_nonzero(switching := switching & running & ~self.precise):
                self.rounded = None
                errors.recompute_all(self.duals, switching)
                self.precise |= switching
            if np.count_nonzero(slow := slow & running & ~lost):
                self.take_newton_steps(slow, target)
                allowance = np.where(slow, np.minimum(2 * allowance, plan.step_limit), allowance)
            if self.rounded:
                self.before = self.duals.coef.copy(), self.duals.gradient.copy()
            steps = allowance if margins is None else np.minimum(allowance, margins.steps_left)

    def by_precision(self, among: np.ndarray) -> Iterator[tuple[bool, np.ndarray]]:
        for precise in (False, True):
            if np.count_nonzero(chosen := among & (self.precise == precise)):
                yield precise, chosen

    def descend(self, running: np.ndarray, target: np.ndarray, allowance: np.ndarray) -> KktGaps:
        """Run SMO until each running problem reaches its `target` or has had `allowance` steps."""
        plan, rounded = self.plan, self.rounded
        for precise, among in self.by_precision(running):
            source = rounded or self.source
            descent = Descent(source, self.backend, plan, self.settings.progress, precise)
            budget = among * np.minimum(allowance, plan.step_limit - self.n_iter)
            if self.duals.rows.shape[1] > plan.subsample_from:
                steps = descent.start_from_subsample(
                    self.duals, target, budget * (self.n_iter == 0)
                )
                self.n_iter += steps
                budget -= steps
            steps, gaps = descent.run(self.duals, target, budget)
            self.n_iter += steps
        if rounded:
            self.errors.charge_rounded_rows(rounded, self.duals, self.before, self.n_iter)
        return gaps

    def objective(self) -> np.ndarray:
        duals = self.duals
        twice = self.backend.xp.vecdot(duals.coef, duals.gradient + self.batch.linear)
        return fetch([twice], self.backend)[0] / 2

    def stalled(self, slow: np.ndarray, gaps: KktGaps) -> np.ndarray:
        """Which `slow` problems have lowered neither objective nor gap in their last tries."""
        if self.kernel.name == "precomputed" and _is_asymmetric(self.X, self.backend):
            return slow
        now = np.stack([self.objective(), gaps.gap])
        better = (now + np.abs(now) * [[1e-9], [0.1]] < self.best).any(axis=0)
        self.best = np.where(slow, np.minimum(self.best, now), self.best)
        self.idle_tries = np.where(slow & better, 0, self.idle_tries + slow)
        return slow & (self.idle_tries >= self.plan.most_idle_tries)

    def take_newton_steps(self, slow: np.ndarray, target: np.ndarray) -> None:
        from .newton import newton_step  # it imports SciPy, which most fits can do without

        duals, kernel, X, backend = self.duals, self.kernel, self.X, self.backend
        self.errors.recompute_all(duals, slow)
        self.precise |= slow & (self.idle_tries > 0)
        for p in np.flatnonzero(slow).tolist():
            solves = self.n_iter[p] / backend.smo_costs.newton_steps
            ranks = self.plan.newton_ranks(solves, int(duals.sizes[p]), kernel.max_rank(X.shape[1]))
            tol = float(target[p])
            self.precise[p] |= newton_step(duals, p, kernel, X, self.source, backend, tol, ranks)

    def solutions(self, gaps: KktGaps) -> DualSolutions:
        levels = gaps.multipliers()
        first, last = levels[0], np.where(self.batch.per_sign, levels[-1], levels[0])
        intercept, margin = -(first + last) / 2, (first - last) / 2
        if not np.isfinite(intercept).all():
            raise overflow_error()
        gap, error = np.maximum(gaps.gap, 0), self.errors.gap_error
        ending = np.full(len(gap), Ending.CONVERGED, np.int8)
        if np.count_nonzero(failed := ~(gaps.gap <= 2 * self.tol - error)):
            limited = np.where(self.n_iter >= self.plan.step_limit, Ending.STEP_LIMIT, Ending.STALL)
            hidden = gap <= np.maximum(1.5 * self.tol, error)
            ending[failed] = np.where(hidden, Ending.ROUNDING, limited)[failed]
        return DualSolutions(
            self.duals.coef,
            intercept,
            margin,
            self.objective(),
            gap,
            error,
            self.tol,
            self.n_iter,
            ending,
        )


def _is_asymmetric(K: Matrix, backend: Backend) -> bool:
    """Whether a matrix is so far from symmetric that SMO has no objective to lower, and cycles."""
    step = 1 + K.shape[0] // 512
    sample = np.asarray(backend.to_host(K[::step, ::step]), np.float64)
    return bool((sample - sample.T).std() > 0.01 * sample.std())
