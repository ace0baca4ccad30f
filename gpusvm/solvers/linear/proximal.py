"""Proximal Newton for smooth losses with the L1 penalty (Yuan, Ho and Lin, 2012)."""

from __future__ import annotations

import numpy as np

from ...backends.protocol import Array
from .hessian import Hessian
from .interior import MAX_COLUMNS, interior_start, is_narrow
from .lasso import solve_model, violation
from .losses import Piecewise
from .problem import OBJECTIVE_SHARE, Control, Problem, Solution, require_finite

MAX_HALVINGS = 50
NARROW_STEPS, WIDE_STEPS = 20, 40


def _patience(problem: Problem) -> float:
    """The steps to take before an interior-point start; infinite if that cannot help."""
    if not isinstance(problem.loss, Piecewise):
        return np.inf
    if is_narrow(problem.design):
        return NARROW_STEPS
    return WIDE_STEPS if problem.design.n_rows < 5 * MAX_COLUMNS else np.inf


def _separates(problem: Problem, curvature: Array, running: np.ndarray) -> bool:
    """Whether the rows that still have a loss are about as few as the weights."""
    design = problem.design
    counts = problem.host(design.xp.count_nonzero(curvature, axis=1))[running]
    return bool(counts.mean() < 3 * design.width > design.n_rows / 20)


def solve_l1(problem: Problem, control: Control, start: Array | None) -> Solution:
    """Lower the smallest subgradient to LIBLINEAR's share of its norm at zero."""
    design, xp, loss = problem.design, problem.design.xp, problem.loss
    penalty, hessian = problem.penalised(), Hessian(problem)
    W, Z = design.zeros(problem.count, design.width), design.zeros(problem.count, design.n_rows)
    point = loss.at(Z)
    gradient = -design.backward(point.pull)
    at_zero = problem.host(violation(xp, W, gradient, penalty))
    enough = problem.primal_tol(control.tol) * at_zero
    converged = at_zero <= 1e-10  # C is no more than the smallest useful one, but for rounding
    if start is not None:
        W = start * design.column(~converged)
        Z = design.forward(W)
        point = loss.at(Z)
        gradient = -design.backward(point.pull)
    objective = problem.penalty(W) + problem.host(point.value)
    promised = np.full(problem.count, np.inf)
    n_iter, idle = np.zeros(problem.count, int), np.zeros(problem.count, int)
    patience, doubts = _patience(problem), np.zeros(problem.count)
    while True:
        error = problem.host(violation(xp, W, gradient, penalty))
        require_finite(objective, error**2)
        control.report(objective)
        close = (error <= enough) & (promised <= OBJECTIVE_SHARE * objective)
        if (close & ~converged).any():
            # The duality gap is only of first order in the violations, so it gets more room.
            steepest = xp.maximum(xp.max(xp.abs(gradient), axis=1, keepdims=True), 1.0)
            gap = objective - problem.host(loss.dual_value(point.pull / steepest))
            converged |= close & (gap <= 100 * OBJECTIVE_SHARE * objective)
            doubts = np.minimum(doubts + close, 12)  # a gap that stays calls for better steps
        converged |= (idle >= 2) & (promised <= 1e-8 * objective)
        running = ~converged & (n_iter < control.max_iter) & (idle < 4)
        if not running.any():
            return Solution(W, None, objective, n_iter, converged)

        # Rough steps are the quickest way down, but understate what is left.
        rough = promised > 30 * OBJECTIVE_SHARE * objective
        tol = np.where(running, np.where(rough, 0.3, 0.1 * 0.5**doubts) * error, np.inf)
        seed = control.seed + n_iter.max()
        V = None
        if n_iter.max() < patience:
            persist = patience == np.inf or not _separates(problem, point.curvature, running)
            V = solve_model(hessian, point.curvature, gradient, W, tol, seed, persist)
        if V is None:
            V, patience = interior_start(problem, W, point.pull, running), np.inf
        step = V - W
        shift = design.forward(step)
        change = gradient * step + penalty * (xp.abs(V) - xp.abs(W))
        decrement = -problem.host(xp.sum(change, axis=1))
        require_finite(decrement)
        length, before = running.astype(float), objective
        for halvings in range(MAX_HALVINGS + 1):
            moved, shifted = W + design.column(length) * step, Z + design.column(length) * shift
            point = loss.at(shifted)
            objective = problem.penalty(moved) + problem.host(point.value)
            lowered = objective <= before * (1 + 1e-14) - 0.01 * length * np.abs(decrement)
            if (lowered | (length == 0)).all():
                break
            length = np.where(lowered, length, length / 2 if halvings < MAX_HALVINGS - 1 else 0)
        W, Z = moved, shifted
        gradient = -design.backward(point.pull)
        idle = np.where(before - objective > 1e-15 * before, 0, idle + 1)
        promised = np.where(running, np.abs(decrement) * (1 + 4 * rough), promised)
        n_iter += running
