"""Proximal Newton for smooth losses with an L1 term in the penalty (Yuan, Ho and Lin, 2012)."""

from __future__ import annotations

import numpy as np

from ...backends.protocol import Array
from .interior import interior_start
from .lasso import LassoSolver, shrink, subgradient
from .plan import is_nearly_separated
from .problem import OBJECTIVE_SHARE, LinearControl, LinearProblem, LinearSolution, require_finite

MAX_HALVINGS = 50


def solve_l1(problem: LinearProblem, control: LinearControl, start: Array | None) -> LinearSolution:
    """Lower the smallest subgradient as far as `control` asks, and close the duality gap."""
    design, xp, loss, batch = problem.design, problem.design.xp, problem.loss, problem.shape.batch
    lasso, penalty = LassoSolver(problem, control.plan), problem.l1 * problem.penalised
    W, Z = design.zeros(batch, design.width), design.zeros(batch, design.n_rows)
    point = loss.at(Z)
    descent, negligible = design.backward(point.duals), problem.negligible(loss.totals(point.value))
    at_zero = problem.totals(xp.sum(xp.abs(shrink(xp, descent, penalty)), axis=1))
    enough = problem.primal_tol(control.tol) * at_zero
    # C is no more than the smallest useful one, but for rounding.
    converged = at_zero <= (0 if problem.free_bias else 1e-10 * problem.l1)
    if start is not None:
        Z = design.forward(start)
        helps = design.column(
            ~converged & (problem.objective(start, Z) < problem.totals(point.value))
        )
        W, Z = start * helps, Z * helps
        point = loss.at(Z)
        descent = design.backward(point.duals)
    objective = problem.penalty(W) + problem.totals(point.value)
    predicted = np.full(problem.count, np.inf)  # the last step's decrease, by its model
    n_iter, idle = np.zeros(problem.count, int), np.zeros(problem.count, int)
    interior_after, tightenings = control.plan.interior_after, np.zeros(problem.count)
    while True:
        gradient = problem.l2 * problem.penalised * W - descent if problem.l2 else -descent
        smallest = subgradient(xp, W, gradient, penalty)
        error = problem.totals(xp.sum(xp.abs(smallest), axis=1))
        require_finite(objective, error**2)
        control.report(objective)
        size = np.maximum(objective, negligible)
        close = ~converged & (predicted <= OBJECTIVE_SHARE * size)
        if control.max_gradient is None:
            close &= error <= enough
        else:
            close &= problem.largest(smallest) <= control.max_gradient
        if close.any():
            # The duality gap is only of first order in the violations, so it gets more room.
            gap = objective - _dual_objective(problem, point.duals, descent)
            converged |= close & (gap <= 100 * OBJECTIVE_SHARE * size)
            tightenings = np.minimum(tightenings + close, 12)  # a gap that stays needs better steps
        converged |= (idle >= 2) & (predicted <= 1e-8 * size)
        running = ~converged & (n_iter < control.max_iter) & (idle < 4)
        if not running.any():
            return LinearSolution(W, None, objective, n_iter, converged)

        # Rough steps are the quickest way down, but understate what is left.
        rough = predicted > 30 * OBJECTIVE_SHARE * size
        tol = np.where(running, np.where(rough, 0.3, 0.1 * 0.5**tightenings) * error, np.inf)
        V = None
        if n_iter.max() < interior_after:
            may_give_up = interior_after < np.inf and is_nearly_separated(
                problem.shape, lasso.system.curved_rows(point.curvature)[running].mean()
            )
            seed = control.seed + n_iter.max()
            curvature = point.curvature
            if lasso.misled and rough.any() and loss.family == "logistic":
                # A row far on the wrong side has a slope but no curvature, so no bound on its step.
                curvature = xp.maximum(curvature, xp.abs(point.duals) / 100)
            V = lasso.solve(curvature, gradient, W, tol, seed, may_give_up, rough.all())
        if V is None:
            V = interior_start(problem, control.plan, W, point.duals, running)
            interior_after = np.inf
        V = _least_penalty(problem, V) if loss.shift_invariant else V
        step = V - W
        change = gradient * step + penalty * (xp.abs(V) - xp.abs(W))
        decrement = np.abs(problem.totals(xp.sum(change, axis=1)))
        require_finite(decrement)
        line = design.line(loss, Z, design.forward(step))
        length, before = running.astype(float), objective
        for halvings in range(MAX_HALVINGS + 1):
            moved = W + design.column(length) * step
            objective = problem.penalty(moved) + line.move(length, range(problem.count))[0]
            lowered = objective <= before * (1 + 1e-14) - 0.01 * length * decrement
            if (lowered | (length == 0)).all():
                break
            length = np.where(lowered, length, length / 2 if halvings < MAX_HALVINGS - 1 else 0)
        lasso.misled |= halvings >= 4
        W, Z, point = moved, line.Z, line.point
        del line
        descent = design.backward(point.duals)
        idle = np.where(before - objective > 1e-15 * before, 0, idle + 1)
        predicted = np.where(running, decrement * (1 + 4 * rough), predicted)
        n_iter += running


def _dual_objective(problem: LinearProblem, duals: Array, descent: Array) -> np.ndarray:
    """A lower bound on the optimum, given ``descent = duals X``; with a free bias, an estimate."""
    loss, descent = problem.loss, problem.penalised * descent
    overshoot = np.maximum(problem.largest(descent) / problem.l1, 1.0)
    value = problem.totals(loss.dual_value(duals / problem.design.column(overshoot)))
    if not problem.l2:
        return value
    beyond = shrink(problem.design.xp, descent, problem.l1)
    unscaled = problem.totals(loss.dual_value(duals))
    return np.maximum(value, unscaled - problem.dots(beyond, beyond) / (2 * problem.l2))


def _least_penalty(problem: LinearProblem, V: Array) -> Array:
    """V less, for each feature, the constant over all classes that leaves the least penalty.

    That changes no probability, and coordinate descent would take very long to find it. The
    constant is a median of the weights and of the places where the penalty's slope may vanish
    between them (Li and Osher, 2009). A free bias loses its mean.
    """
    design, xp, classes = problem.design, problem.design.xp, V.shape[0]
    means, slopes = xp.mean(V, axis=0), np.linspace(-1, 1, classes + 1)
    if problem.l2:
        between = means + design.column(slopes * (problem.l1 / problem.l2))
    else:
        between = xp.zeros_like(means) + design.column(np.round(slopes, 12) * 1e300)
    medians = xp.sort(xp.concat([V, between]), axis=0, stable=False)[classes, :]
    return V - xp.where(problem.penalised > 0, medians, means)
