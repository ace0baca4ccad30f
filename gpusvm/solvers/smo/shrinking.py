"""SMO rounds on a batch, with settled variables dropped along the way."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import numpy as np

from ...backends.protocol import Array, Backend
from ...backends.smo_protocol import AdvanceLimits, Duals, DualSource
from .batch import KktGaps, VariableSubset, only, variables_of
from .duals import overflow_error
from .plan import SmoPlan


@dataclasses.dataclass
class Descent:
    """Runs the backend's SMO rounds in one precision. Budgets count pair steps for each problem."""

    source: DualSource
    backend: Backend
    plan: SmoPlan
    progress: Callable[[float, int], None] | None
    precise: bool

    def run(
        self, duals: Duals, tol: np.ndarray, budget: np.ndarray, hidden: int = 0
    ) -> tuple[np.ndarray, KktGaps]:
        """Go on until each problem reaches `tol`, spends its `budget` or is stuck.

        Returns the steps taken and where that leaves the problems. `hidden` counts the non-zero
        coefficients that were dropped before this call.
        """
        spent, stage = np.zeros(len(tol), np.int64), self.plan.shrink
        while True:
            steps = self.source.advance(duals, AdvanceLimits(tol, budget - spent, self.precise))
            spent += steps
            gaps = KktGaps(duals, self.source, self.backend)
            if not (gaps.gap < np.inf).all():
                raise overflow_error(float(self.backend.xp.max(duals.upper)) == np.inf)
            if self.progress is not None:
                self.progress(max(float(gaps.gap.max()), 0.0), hidden + self._nonzeros(duals))
            running = (gaps.gap > tol) & (steps > 0) & (spent < budget)
            if not running.any():
                return spent, gaps
            budget = np.where(running, budget, spent)
            if self.plan.shrink_share:
                active = gaps.unsettled(stage.slack * gaps.gap, running)
                goal = np.maximum(tol, stage.goal * gaps.gap)
                spent += self._run_part(duals, active, goal, budget - spent, hidden)

    def start_from_subsample(self, duals: Duals, tol: np.ndarray, budget: np.ndarray) -> np.ndarray:
        """From zero coefficients, solve a quarter of the rows, then those its model gets wrong.

        Early rounds move many coefficients that later ones move back. This way the rows that are
        easy from the start, often most of them, follow only the net result.
        """
        backend, xp, plan = self.backend, self.backend.xp, self.plan
        budget = budget * (duals.sizes > plan.subsample_from)
        if not budget.any():
            return budget
        # Fibonacci hashing picks evenly whatever the order of the rows; neighbours stay together.
        pairs = xp.arange(duals.rows.shape[1], device=backend.device) // 2
        quarter = variables_of(budget > 0, duals, backend) & (pairs * 40503 % 65536 < 65536 // 4)
        gap = np.maximum(KktGaps(duals, self.source, backend).gap, 0)
        goal = np.maximum(tol, plan.subsample_goal * gap)
        spent = self._run_part(duals, quarter, goal, budget, 0, from_zero=True)

        lower, upper = xp.where(quarter, duals.lower, 0.0), xp.where(quarter, duals.upper, 0.0)
        solved = dataclasses.replace(duals, lower=lower, upper=upper)
        level = KktGaps(solved, self.source, backend).multipliers()
        slack, goal = plan.after_subsample.slack * gap, plan.after_subsample.goal * gap
        gaps = KktGaps(duals, self.source, backend)
        active = gaps.crossing(level + slack, level - slack, spent > 0)
        return spent + self._run_part(duals, active, np.maximum(tol, goal), budget - spent, 0)

    def _run_part(
        self,
        duals: Duals,
        active: Array,
        tol: np.ndarray,
        budget: np.ndarray,
        hidden: int,
        from_zero: bool = False,
    ) -> np.ndarray:
        """Solve for the `active` variables alone, where they are few enough for that to pay.

        The dropped gradients then catch up in one product with each coefficient's net change,
        which never costs more than following every round would have.
        """
        backend, xp, spent = self.backend, self.backend.xp, np.zeros(len(tol), np.int64)
        left = backend.to_host(xp.count_nonzero(active, axis=1))
        worthwhile = (budget > 0) & (left > 0) & (left < self.plan.shrink_share * duals.sizes)
        if not worthwhile.any():
            return spent
        subset = VariableSubset(only(worthwhile, active, backend), backend)
        part, chosen = subset.of(duals), subset.problems
        before = xp.asarray(part.coef, copy=True)
        if self.progress is not None:
            hidden += self._nonzeros(duals) - self._nonzeros(part)
        if from_zero:
            spent[chosen] = self.start_from_subsample(part, tol[chosen], budget[chosen])
        spent[chosen] += self.run(part, tol[chosen], (budget - spent)[chosen], hidden)[0]

        duals.coef = subset.put(duals.coef, part.coef)
        duals.gradient = subset.put(duals.gradient, part.gradient)
        duals.travel = subset.put(duals.travel, part.travel)
        changes = subset.put(xp.zeros_like(duals.coef), part.coef - before)
        dropped = VariableSubset(variables_of(worthwhile, duals, backend) & ~active, backend)
        if len(dropped.problems):
            missed = dropped.times(changes, duals, self.source, self.precise)
            duals.gradient = dropped.put(duals.gradient, dropped.take(duals.gradient) + missed)
        return spent

    def _nonzeros(self, duals: Duals) -> int:
        return int(self.backend.xp.count_nonzero(duals.coef))
