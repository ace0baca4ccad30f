"""The linear kernel's weights, by ridge regression on the columns of X."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from ...backends import require_memory, times
from ...backends.linalg import column_dots
from ...backends.protocol import Array
from ...inputs.matrix import InputMatrix
from .bases import Columns
from .exact import Settings, Solution
from .krylov import (
    Estimate,
    column_norms,
)
from .ridge import Ridge, ridge_for
from .system import as_dtype
from .triangle import triangle_bytes

# Sparse columns beyond this count are never gathered into a dense matrix unasked.
MAX_SPARSE_COLUMNS = 8192
# The share of the weights that may remain in doubt after iterations on scaled columns.
MAX_STRAY = 1e-5


def _column_sums(rows: InputMatrix, weights: np.ndarray) -> tuple[Array, int]:
    """``weights @ X``, and how many entries X stores if it is sparse."""
    backend, shares, stored = rows.backend, rows.backend.asarray(weights), 0
    sums: Array = 0.0
    for start, X in rows.chunks():
        X, stored = as_dtype(X, backend.xp.float64, backend), stored + (X.nnz if rows.sparse else 0)
        part = shares[start : start + X.shape[0]][:, None]
        sums = (
            sums + (times(X.T, part) if rows.sparse else backend.linalg.multiply(X.T, part))[:, 0]
        )
    return sums, stored


def is_factored(rows: InputMatrix, stored: int, settings: Settings) -> bool:
    """Whether the primal solver factors its system, for rows that store this many entries."""
    n_rows, size = rows.shape
    cheap = size <= MAX_SPARSE_COLUMNS and n_rows * size * size <= 1e5 * stored
    return cheap or not rows.sparse or settings.leave_one_out == "exact"


def solve_primal(
    rows: InputMatrix,
    targets: Array,
    cost: np.ndarray,
    settings: Settings,
    guess: Solution | None = None,
) -> tuple[Solution, Array]:
    """The linear kernel's weights, and the dual coefficients ``cost * residual``."""
    backend, (n_rows, size) = rows.backend, rows.shape
    xp, (mean, stored) = backend.xp, rows.total(_column_sums, cost / cost.sum())
    ridge = ridge_for(rows, Columns(mean, backend), targets, cost, settings)
    if is_factored(rows, stored, settings):
        what = f"The primal system for {size:,} features"
        require_memory(backend, triangle_bytes(size, 8, backend), what, "Use solver='cg'.")
        ridge.factor(n_rows, xp.float64)
    else:
        ridge.use_diagonal()

    if guess is not None:
        guess = replace(guess, intercept=guess.intercept + mean @ guess.coef)
    best, error, fitted = _settle(ridge, ridge.start(guess))
    # Scaling the columns lets iterations stray in directions that no training row sees. The dual
    # coefficients' own weights, which differ by the residual, have no such part.
    weights, gap = best.coef[:-1, :], best.residual[:-1, :]
    if not ridge.direct and error <= settings.tol:
        weights = weights + gap
    elif not (ridge.direct or ridge.budget.exhausted) and xp.any(
        column_norms(gap, xp) > MAX_STRAY * column_norms(weights, xp)
    ):
        ridge.use_diagonal(uniform=True)
        best, error, fitted = _settle(ridge, ridge.assess(None))
        weights = best.coef[:-1, :]
    dual = ridge.cost * (targets - fitted - best.intercept)
    intercept = best.intercept - xp.sum(mean[:, None] * weights, axis=0)
    error = error if ridge.budget.exhausted else min(error, best.error)
    solution = ridge.solution(best, "primal")
    return replace(solution, coef=weights, intercept=intercept, error=error), dual


def _settle(ridge: Ridge, best: Estimate) -> tuple[Estimate, float, Array]:
    """A primal solution, its residual in the bordered system, and its fitted values.

    That residual is X times the normal equations'. On unscaled columns no float64 vector makes it
    small, though the weights are right: then the latter must do.
    """
    xp, tol, goal = ridge.xp, ridge.settings.tol, ridge.settings.tol
    while True:
        best = ridge.solve(best, goal)
        both = ridge.fitted(xp.concat([best.residual[:-1, :], best.coef[:-1, :]], axis=1))
        outputs = best.coef.shape[1]
        dual = xp.where(ridge.cost > 0, both[:, :outputs], 0.0)
        error = math.sqrt(float(xp.max(column_dots(dual, dual, xp) + best.residual[-1, :] ** 2)))
        if not (error > tol and 0 < best.error <= goal):
            return best, error, both[:, outputs:]
        goal = best.error * min(0.01, 0.1 * tol / error)
