"""The linear kernel's weights w, by ridge regression on the columns of X.

The dual coefficients a are the weighted errors of the fit, and ``X'a`` should give w back. That sum
cancels: on large features, the last bit of w moves it by more than w itself. So a is refined as an
unknown of its own (Björck, 1967), and checked in the bordered system, like any other solver's.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...backends import times
from ...backends.linalg import column_dots
from ...backends.precision import EPS64
from ...backends.protocol import Array
from ...inputs.matrix import InputMatrix
from .bases import Columns
from .krylov import refine
from .normal_equations import NormalEquations
from .plan import Attempt
from .system import LssvmSolution, as_dtype


def column_sums(rows: InputMatrix, weights: np.ndarray) -> tuple[Array, int]:
    """``X' @ weights``, and how many entries X stores if it is sparse."""
    backend, shares, stored = rows.backend, rows.backend.asarray(weights), 0
    sums: Array = 0.0
    for start, X in rows.chunks():
        X, stored = as_dtype(X, backend.xp.float64, backend), stored + (X.nnz if rows.sparse else 0)
        part = shares[start : start + X.shape[0], :]
        sums = sums + (times(X.T, part) if rows.sparse else backend.linalg.multiply(X.T, part))
    return sums, stored


def solve_primal(
    equations: NormalEquations, attempts: Sequence[Attempt], guess: LssvmSolution | None
) -> LssvmSolution:
    """Make the attempts in turn until the dual coefficients, one for every row, reach `tol`."""
    system = _WeightsAndDuals(equations)
    if guess is not None:
        shift = equations.xp.sum(system.mean * guess.coef, axis=0)
        guess = replace(guess, intercept=guess.intercept + shift)
    for attempt in attempts:
        equations.budget.begin(attempt.max_iterations)
        if equations.prepare(attempt):
            solution = system.completed(equations.solve(equations.start(guess)))
            if solution.dual_error <= equations.settings.tol:
                break
    return solution


class _WeightsAndDuals:
    """The unknowns are stacked: the weights, the intercept of the centred columns, and then a."""

    def __init__(self, equations: NormalEquations) -> None:
        assert isinstance(equations.basis, Columns)
        self.equations, self.xp = equations, equations.xp
        self.mean, self.size = equations.basis.mean[:, None], equations.basis.size

    def completed(self, first: LssvmSolution) -> LssvmSolution:
        """From a solution of the normal equations, one of the bordered system."""
        equations, xp, size, tol = self.equations, self.xp, self.size, self.equations.settings.tol
        # At first the dual coefficients are the weighted errors.
        unknowns, total = first.coef, first.residual[-1, :]
        errors, image = self._errors(unknowns, first.residual[:-1, :] + self.mean * total)
        dual = equations.cost * errors
        error = self._error(image, dual, total)
        # That is right to within a small factor, so far below `tol` it needs no closer look.
        if not (equations.direct and error < tol / 100):
            start = self._assess(xp.concat([unknowns, dual]))
            best = refine(start, self._correct, self._assess, tol, equations.budget)
            dual = best.coef[size + 1 :, :]
            if best.error <= tol or not equations.direct:
                unknowns = best.coef[: size + 1, :]
            elif best is not start:  # corrections that rounding dominates only harm the weights
                best = self._assess(xp.concat([unknowns, dual]))
            error = best.error
        weights = unknowns[:-1, :]
        intercept = unknowns[-1, :] - xp.sum(self.mean * weights, axis=0)
        if not equations.direct and error <= tol:
            # Iterations stray in directions that no training row sees; X'a does not.
            weights = weights + best.residual[:-1, :] + self.mean * best.residual[-1:, :]
        # Where float64 cannot hold the dual coefficients, an accurate factor checks the weights.
        checked = error > tol and equations.factor_is_accurate()
        solution = replace(equations.finish(first, "primal"), coef=weights, intercept=intercept)
        model_error = min(first.error, error) if checked else error
        return replace(solution, error=model_error, dual=dual, dual_error=error)

    def _errors(self, unknowns: Array, gap: Array) -> tuple[Array, Array]:
        """The errors of the fit, and ``X @ gap`` for the uncentred X, in one pass."""
        xp, outputs = self.xp, gap.shape[1]
        both = self.equations.passes.fitted(xp.concat([unknowns[: self.size, :], gap], axis=1))
        errors = self.equations.targets - both[:, :outputs] - unknowns[self.size, :]
        return errors, both[:, outputs:] + xp.sum(self.mean * gap, axis=0)

    def _error(self, residual: Array, dual: Array, total: Array) -> float:
        """The worst norm, plus the rounding of ``X X'a``, which refinement would otherwise fit."""
        xp, equations = self.xp, self.equations
        residual = xp.where(equations.cost > 0, residual, 0.0)
        squares = equations.variances + self.mean * self.mean
        sizes = xp.sqrt(column_dots(squares, squares, xp)) * xp.sqrt(column_dots(dual, dual, xp))
        norms = xp.sqrt(column_dots(residual, residual, xp) + total * total)
        return float(xp.max(norms + 3 * EPS64 * math.sqrt(dual.shape[0]) * sizes))

    def _assess(self, stacked: Array) -> LssvmSolution:
        """The error is that of the bordered system; the residual, that of the normal equations."""
        xp, equations, dual = self.xp, self.equations, stacked[self.size + 1 :, :]
        sums, _ = equations.rows.total(column_sums, equations.backend.to_host(dual))
        gap, total = equations.backend.asarray(sums) - stacked[: self.size, :], xp.sum(dual, axis=0)
        errors, image = self._errors(stacked, gap)
        ridged = dual / xp.where(equations.cost > 0, equations.cost, 1.0)
        residual = xp.concat([gap - self.mean * total, total[None, :]])
        error = self._error(errors - ridged - image, dual, total)
        return LssvmSolution(stacked, stacked[self.size, :], residual, error)

    def _correct(self, at: LssvmSolution) -> Array:
        equations = self.equations
        reach = min(0.01, 0.1 * equations.settings.tol / at.error)
        step = equations.correction(at.residual, reach)
        moved = equations.passes.fitted(step[:-1, :]) + step[-1:, :]
        return self.xp.concat([step, -equations.cost * moved])
