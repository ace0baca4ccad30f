"""SMO rounds on a batch, with settled variables dropped along the way."""

from __future__ import annotations

import dataclasses

import numpy as np

from ...backends.protocol import Array, Backend, Duals, DualSource, Effort
from .duals import SmoSettings
from .kkt import Subset, Violation, only, used

# Shrinking pays when at most this share of the variables is left.
_WORTH_SHRINKING = 0.7
# As shares of the gap: how far from violating a variable must be to be dropped, and how far the
# rest is solved before the dropped ones are looked at again.
_SLACK, _GOAL = 0.3, 0.003
# The same for a start from a sample, and the gap to which the sample is solved.
_SAMPLE_SLACK, _SAMPLE_GOAL, _SAMPLE_GAP = 0.15, 0.02, 0.05
SAMPLED_FROM = 6000


def overflow_error() -> ValueError:
    return ValueError(
        "Kernel values overflow, so the dual coefficients are not finite. The input has very large "
        "values: scale the features (with StandardScaler, say), or lower gamma, degree or C."
    )


def products(
    source: DualSource, backend: Backend, duals: Duals, rows: Subset, weights: Array, precise: bool
) -> Array:
    """``K @ weights`` at the variables in `rows`, in their layout. Zero weights cost nothing."""
    wanted = rows.counts > 0
    columns = Subset(only(wanted, weights != 0, backend), backend, problems=rows.problems)
    return source.product(
        rows.take(duals.rows), rows.sizes, columns.take(duals.rows), columns.sizes,
        columns.take(weights), duals.gamma[rows.problems], precise,
    )  # fmt: skip


def add_products(
    source: DualSource, backend: Backend, duals: Duals, chosen: Array, weights: Array, precise: bool
) -> None:
    """Add ``K @ weights`` to the gradients of the `chosen` variables."""
    rows = Subset(chosen, backend)
    if len(rows.problems):
        change = products(source, backend, duals, rows, weights, precise)
        duals.gradient = rows.put(duals.gradient, rows.take(duals.gradient) + change)


class Descent:
    """Runs the backend's SMO rounds in one precision."""

    def __init__(
        self, source: DualSource, backend: Backend, settings: SmoSettings, precise: bool
    ) -> None:
        self.source, self.backend, self.settings, self.precise = source, backend, settings, precise

    def run(
        self, duals: Duals, tol: np.ndarray, budget: np.ndarray, hidden: int = 0
    ) -> tuple[np.ndarray, Violation]:
        """Go on until each problem reaches `tol`, spends its `budget` of steps or is stuck.

        Returns the steps taken and where that leaves the problems. `hidden` counts the non-zero
        coefficients that were dropped before this call.
        """
        settings, spent = self.settings, np.zeros(len(tol), np.int64)
        while True:
            effort = Effort(tol, budget - spent, self.precise, settings.shrinking)
            steps = self.source.advance(duals, effort)
            spent += steps
            found = Violation.of(duals, self.backend)
            if not (found.gap < np.inf).all():
                raise overflow_error()
            if settings.progress is not None:
                settings.progress(max(float(found.gap.max()), 0.0), hidden + self._nonzeros(duals))
            running = (found.gap > tol) & (steps > 0) & (spent < budget)
            if not running.any():
                return spent, found
            budget = np.where(running, budget, spent)
            if settings.shrinking:
                active = found.unsettled(self.backend, _SLACK * np.maximum(found.gap, 0), running)
                goal = np.maximum(tol, _GOAL * found.gap)
                spent += self._run_part(duals, active, goal, budget - spent, hidden)

    def start_from_sample(self, duals: Duals, tol: np.ndarray, budget: np.ndarray) -> np.ndarray:
        """From zero coefficients, solve a quarter of the rows, then those its model gets wrong.

        Early rounds move many coefficients that later ones move back. This way the rows that are
        easy from the start, often most of them, follow only the net result.
        """
        backend, xp = self.backend, self.backend.xp
        budget = budget * (duals.sizes > SAMPLED_FROM)
        if not budget.any():
            return budget
        everything = only(budget > 0, used(duals, backend), backend)
        # Fibonacci hashing spreads the sample over any order of the rows; neighbours stay together.
        pairs = xp.arange(everything.shape[1], device=backend.device) // 2
        sample = everything & (pairs * 40503 % 65536 < 65536 // 4)
        gap = np.maximum(Violation.of(duals, backend).gap, 0)
        spent = self._run_part(
            duals, sample, np.maximum(tol, _SAMPLE_GAP * gap), budget, 0, cold=True
        )
        moved = dataclasses.replace(
            duals,
            lower=xp.where(sample, duals.lower, 0.0),
            upper=xp.where(sample, duals.upper, 0.0),
        )
        level = Violation.of(moved, backend).multipliers()
        found = Violation.of(duals, backend)._replace(least=level, most=level)
        active = found.unsettled(backend, _SAMPLE_SLACK * gap, spent > 0)
        return spent + self._run_part(
            duals, active, np.maximum(tol, _SAMPLE_GOAL * gap), budget - spent, 0
        )

    def _run_part(
        self,
        duals: Duals,
        active: Array,
        tol: np.ndarray,
        budget: np.ndarray,
        hidden: int,
        cold: bool = False,
    ) -> np.ndarray:
        """Solve for the `active` variables alone, where they are few enough for that to pay.

        The dropped gradients then catch up in one product with each coefficient's net change,
        which never costs more than following every round would have.
        """
        backend, xp, spent = self.backend, self.backend.xp, np.zeros(len(tol), np.int64)
        left = backend.to_host(xp.count_nonzero(active, axis=1))
        worthwhile = (budget > 0) & (left > 0) & (left < _WORTH_SHRINKING * duals.sizes)
        if not worthwhile.any():
            return spent
        subset = Subset(only(worthwhile, active, backend), backend)
        part, chosen = subset.of(duals), subset.problems
        before = xp.asarray(part.coef, copy=True)
        if self.settings.progress is not None:
            hidden += self._nonzeros(duals) - self._nonzeros(part)
        if cold:
            spent[chosen] = self.start_from_sample(part, tol[chosen], budget[chosen])
        spent[chosen] += self.run(part, tol[chosen], (budget - spent)[chosen], hidden)[0]

        duals.coef = subset.put(duals.coef, part.coef)
        duals.gradient = subset.put(duals.gradient, part.gradient)
        changes = subset.put(xp.zeros_like(duals.coef), part.coef - before)
        dropped = only(worthwhile, used(duals, backend) & ~active, backend)
        add_products(self.source, backend, duals, dropped, changes, self.precise)
        return spent

    def _nonzeros(self, duals: Duals) -> int:
        return int(self.backend.xp.count_nonzero(duals.coef))
