"""The linear kernel's weights w, by ridge regression on the columns of X.

The dual coefficients a are the weighted errors of the fit, and ``X'a`` should give w back. That sum
cancels: on large features, the last bit of w moves it by more than w itself. So a is refined as an
unknown of its own (Björck, 1967), and checked in the bordered system, like any other solver's.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from ...backends import require_memory, times
from ...backends.linalg import column_dots
from ...backends.precision import EPS64
from ...backends.protocol import Array
from ...inputs.matrix import InputMatrix
from .bases import Columns
from .krylov import Estimate, column_norms, refine
from .normal_equations import NormalEquations
from .panels import panel_bytes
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
    equations: NormalEquations, attempt: Attempt, guess: LssvmSolution | None = None
) -> LssvmSolution:
    """`equations` are those of `Columns`. The solution has a dual coefficient for every row."""
    backend, xp, tol = equations.backend, equations.xp, equations.options.tol
    system = _WeightsAndDuals(equations)
    mean, size = system.mean, equations.basis.size
    if attempt.method == "normal_cholesky":
        what, n_bytes = (
            f"The primal system for {size:,} features",
            panel_bytes(size, 8, backend.linalg.tile),
        )
        require_memory(backend, n_bytes, what, "Use solver='cg'.")
        equations.factor(attempt)
    else:
        equations.use_diagonal()
    if guess is not None:
        guess = replace(guess, intercept=guess.intercept + xp.sum(mean * guess.coef, axis=0))
    first = equations.solve(equations.start(guess), tol)
    unknowns, (dual, error) = first.coef, system.duals_of(first)

    # An error that is far below `tol` needs no closer look.
    if not (equations.direct and error < tol / 100):
        start = system.assess(xp.concat([unknowns, dual]))
        best = refine(start, system.correct, system.assess, tol, equations.budget)
        dual = best.coef[size + 1 :, :]
        if best.error <= tol or not equations.direct:
            unknowns = best.coef[: size + 1, :]
        elif best is not start:  # corrections that rounding dominates only harm the weights
            best = system.assess(xp.concat([unknowns, dual]))
        error = best.error
    weights = unknowns[:-1, :]
    intercept = unknowns[-1, :] - xp.sum(mean * weights, axis=0)
    if not equations.direct and error <= tol:
        # Iterations on scaled columns stray in directions that no training row sees; X'a does not.
        weights = weights + best.residual[:-1, :] + mean * best.residual[-1:, :]
    solution = replace(
        equations.solution(first, "primal"), coef=weights, intercept=intercept, error=error
    )
    # Where float64 cannot hold the dual coefficients, an accurate factor still checks the weights.
    checked = error > tol and equations.factor_is_accurate()
    return replace(solution, dual=dual, model_error=min(first.error, error) if checked else error)


class _WeightsAndDuals:
    """The unknowns are stacked: the weights, the intercept of the centred columns, and then a."""

    def __init__(self, equations: NormalEquations) -> None:
        assert isinstance(equations.basis, Columns)
        self.equations, self.xp = equations, equations.xp
        self.mean, self.size = equations.basis.mean[:, None], equations.basis.size

    def _errors(self, unknowns: Array, gap: Array) -> tuple[Array, Array]:
        """The errors of the fit, and ``X @ gap`` for the uncentred X, in one pass."""
        xp, outputs = self.xp, gap.shape[1]
        both = self.equations.fitted(xp.concat([unknowns[: self.size, :], gap], axis=1))
        errors = self.equations.targets - both[:, :outputs] - unknowns[self.size, :]
        return errors, both[:, outputs:] + xp.sum(self.mean * gap, axis=0)

    def _error(self, residual: Array, dual: Array, total: Array) -> float:
        """The worst norm, plus the rounding of ``X X'a``, which refinement would otherwise fit."""
        xp, equations = self.xp, self.equations
        residual = xp.where(equations.cost > 0, residual, 0.0)
        squares = column_norms(equations.variances + self.mean**2, xp)
        rounding = 3 * EPS64 * math.sqrt(dual.shape[0]) * squares * column_norms(dual, xp)
        return float(xp.max(xp.sqrt(column_dots(residual, residual, xp) + total**2) + rounding))

    def duals_of(self, estimate: Estimate) -> tuple[Array, float]:
        """The dual coefficients of some weights, and their error to within a small factor."""
        total = estimate.residual[-1, :]
        errors, image = self._errors(estimate.coef, estimate.residual[:-1, :] + self.mean * total)
        dual = self.equations.cost * errors
        return dual, self._error(image, dual, total)

    def assess(self, stacked: Array) -> Estimate:
        """The error is that of the bordered system; the residual, that of the normal equations."""
        xp, equations, dual = self.xp, self.equations, stacked[self.size + 1 :, :]
        sums, _ = equations.rows.total(column_sums, equations.backend.to_host(dual))
        gap, total = equations.backend.asarray(sums) - stacked[: self.size, :], xp.sum(dual, axis=0)
        errors, image = self._errors(stacked, gap)
        ridged = dual / xp.where(equations.cost > 0, equations.cost, 1.0)
        residual = xp.concat([gap - self.mean * total, total[None, :]])
        error = self._error(errors - ridged - image, dual, total)
        return Estimate(stacked, stacked[self.size, :], residual, error)

    def correct(self, estimate: Estimate) -> Array:
        equations = self.equations
        reach = min(0.01, 0.1 * equations.options.tol / estimate.error)
        step = equations.correction(estimate.residual, reach)
        moved = equations.fitted(step[:-1, :]) + step[-1:, :]
        return self.xp.concat([step, -equations.cost * moved])
