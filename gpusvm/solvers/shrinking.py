"""SMO rounds on a batch, with settled variables dropped along the way."""

from __future__ import annotations

import os

import numpy as np

from ..backends.protocol import Array, Backend, Duals, DualSource, Effort
from .duals import SmoSettings
from .kkt import Subset, Violation, only, used

# A shrunken problem may have lost variables it needs, so it is solved only to this share of the gap.
_SHARE_OF_GAP = float(os.environ.get("K_RATIO", 0.03))
# Shrinking pays when at most this share of the variables is left.
_SHARE_LEFT = float(os.environ.get("K_KEEP", 0.7))
MARGIN = float(os.environ.get("K_MARGIN", 0.0))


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
            effort = Effort(tol, budget - spent, self.precise, settings.shrinking, settings.cache_bytes)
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
                spent += self._run_shrunk(duals, found, tol, budget - spent, hidden)

    def _run_shrunk(
        self, duals: Duals, found: Violation, tol: np.ndarray, budget: np.ndarray, hidden: int
    ) -> np.ndarray:
        """Drop the variables that have settled at a bound, and solve for the rest part of the way.

        The dropped gradients then catch up in one product with each coefficient's net change,
        which never costs more than following every round would have.
        """
        backend, xp, spent = self.backend, self.backend.xp, np.zeros(len(tol), np.int64)
        active = found.unsettled(backend, MARGIN * np.maximum(found.gap, 0), budget > 0)
        left = backend.to_host(xp.count_nonzero(active, axis=1))
        worthwhile = (budget > 0) & (left < _SHARE_LEFT * duals.sizes)
        if not worthwhile.any():
            return spent
        subset = Subset(only(worthwhile, active, backend), backend)
        part, chosen = subset.of(duals), subset.problems
        before = xp.asarray(part.coef, copy=True)
        if self.settings.progress is not None:
            hidden += self._nonzeros(duals) - self._nonzeros(part)
        goal = np.maximum(tol, _SHARE_OF_GAP * found.gap)
        spent[chosen], _ = self.run(part, goal[chosen], budget[chosen], hidden)

        duals.coef = subset.put(duals.coef, part.coef)
        duals.gradient = subset.put(duals.gradient, part.gradient)
        changes = subset.put(xp.zeros_like(duals.coef), part.coef - before)
        dropped = only(worthwhile, used(duals, backend) & ~active, backend)
        add_products(self.source, backend, duals, dropped, changes, self.precise)
        return spent

    def _nonzeros(self, duals: Duals) -> int:
        return int(self.backend.xp.count_nonzero(duals.coef))
