"""A start for many hinge or squared-hinge problems on the same sparse rows.

Sweeps in float32 take a vector register of problems through each row at once. The usual sweeps go
on from there, so the stopping rule is theirs, and mostly one of them is enough.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from .problem import LinearControl, LinearProblem, LinearSolution
from .softmax_sweeps import FLOAT32_RANGE
from .solve import solve_linear

FLOAT32_TOL = 2e-5  # rounding hides smaller violations


class HeadStart:
    """For the batches of one model, with `count` problems in all."""

    @np.errstate(all="ignore")  # the solvers look for overflow
    def __init__(
        self, batches: Iterable[LinearProblem], count: int, control: LinearControl
    ) -> None:
        first, most = 0, 0.0
        for problem in batches:
            design, loss = problem.design, problem.loss
            if not first:
                self._shares = np.empty((count, design.n_rows), np.float32)
            self._shares[first : first + loss.count] = loss.target * loss.cost
            first, most = first + loss.count, max(most, loss.cost.max())
        norm2 = design.squares(np.ones((1, design.n_rows))).sum() / design.n_rows
        fits = max(most, norm2) < FLOAT32_RANGE[1]  # else the start is zero
        limit = min(control.plan.side_by_side_sweeps, control.max_iter // 4) if fits else 0
        self._passes = design.sweeper().side_by_side(
            loss.smooth, self._shares, max(control.tol, FLOAT32_TOL), limit, control.seed
        )

    def solve(self, problem: LinearProblem, control: LinearControl, own: slice) -> LinearSolution:
        """Finish the batch that has these of the problems."""
        duals = self._shares[own] * problem.loss.target * problem.loss.cost
        passes = int(self._passes[own].max())
        control = replace(control, max_iter=control.max_iter - passes)
        solution = solve_linear(problem, control, None, duals)
        return replace(solution, n_iter=solution.n_iter + passes)
