"""Follows a batch's plan, and hands slow coordinate descent over to the plan's main method."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ...backends.protocol import Array
from .distributed import summed_on_host
from .lagrangian import solve_nonsmooth
from .newton import solve_smooth
from .one_class import solve_one_class
from .problem import OBJECTIVE_SHARE, LinearControl, LinearProblem, LinearSolution, require_finite
from .proximal import solve_l1
from .softmax_sweeps import solve_by_softmax_sweeps


def solve_linear(
    problem: LinearProblem,
    control: LinearControl,
    W: Array | None = None,
    duals: Array | None = None,
) -> LinearSolution:
    """Solve every problem of the batch, from weights and feasible dual variables if given."""
    with np.errstate(all="ignore"):  # the solvers look for overflow themselves
        if control.plan.method == "proximal Newton":
            return solve_l1(problem, control, W)
        if problem.shape.one_class:
            return solve_one_class(problem, control)
        design, budget = problem.design, np.full(problem.count, control.max_iter)
        if control.plan.weights_on_host:
            on_host = replace(
                problem, loss=summed_on_host(problem.loss, control.plan.float32_matrices)
            )
            W = None if W is None else design.backend.to_host(W)
            solution = solve_smooth(on_host, control, W, budget)
            return replace(solution, W=design.backend.asarray(solution.W))
        if control.plan.softmax_sweeps and W is None:
            return solve_by_softmax_sweeps(problem, control, budget)
        passes = min(control.plan.dual_sweeps, control.max_iter // 2)
        if not passes:
            return _finish(problem, control, W, duals, budget)

        # Sweeps still shorten the way when the criterion is Newton's, on the primal gradient.
        dual = design.n_rows < design.width if control.dual is None else control.dual
        primal = problem.loss.smooth and not dual
        solution = _sweep(problem, control, duals, passes, primal)
        solution.converged &= not primal
        unfinished = np.flatnonzero(~solution.converged)
        budget = np.where(solution.converged, 0, budget - solution.n_iter)
        # Smooth problems share their products; the others each narrow down to their own rows.
        together = problem.loss.smooth or problem.loss.coupled
        for k in unfinished[:1] if together else unfinished:
            rows = slice(None) if together else slice(k, k + 1)
            part = problem if together else problem.some(np.array([k]))
            assert solution.duals is not None
            end = _finish(part, control, solution.W[rows], solution.duals[rows], budget[rows])
            solution.W[rows], solution.objective[rows] = end.W, end.objective
            solution.n_iter[rows] += end.n_iter
            solution.converged[rows] |= end.converged
            if end.duals is not None:
                solution.duals[rows] = end.duals
            elif end.n_iter.max() > 1:  # too slow for a warm start to try sweeps again
                solution.duals = None
        return solution


def _finish(
    problem: LinearProblem,
    control: LinearControl,
    W: Array | None,
    duals: Array | None,
    budget: np.ndarray,
) -> LinearSolution:
    if control.plan.method == "Newton":
        return solve_smooth(problem, control, W, budget)
    design, batch = problem.design, problem.loss.target.shape[0]
    if control.plan.interior_start and budget.min() > 1:
        start = design.interior_point(problem.loss.terms)
        end = solve_nonsmooth(problem, control, *start, budget - 1)
        return replace(end, n_iter=end.n_iter + 1)
    W = design.zeros(batch, design.width) if W is None else W
    duals = design.zeros(batch, design.n_rows) if duals is None else duals
    return solve_nonsmooth(problem, control, W, duals, budget)


def _stretched(
    problem: LinearProblem, W: Array, Z: Array, violation: np.ndarray, objective: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """A factor on the weights, and the objective with it.

    At a large C, the last violations of the margin cost far more than slightly longer weights do.
    """
    stretch = np.ones(problem.count)
    if not (problem.loss.regression or problem.loss.family == "logistic"):
        for factor in 1 + violation / 2, 1 + violation / 4:
            column = problem.design.column(factor)
            value = problem.objective(column * W, column * Z)
            stretch = np.where(value < objective, factor, stretch)
            objective = np.fmin(value, objective)
    return stretch, objective


def _sweep(
    problem: LinearProblem,
    control: LinearControl,
    start: Array | None,
    limit: int,
    rough: bool,
) -> LinearSolution:
    """Dual coordinate descent, until both LIBLINEAR's criterion and the duality gap are met.

    If the result may be `rough`, only the gap counts.
    """
    design, loss, sweeper = problem.design, problem.loss, problem.design.sweeper()
    duals = np.zeros(loss.target.shape) if start is None else np.array(start, order="C")
    W = design.backward(duals)
    tol = problem.dual_tol(max(control.tol, 0.03) if rough else control.tol)
    passes = np.zeros(problem.count)
    converged, running = np.zeros(problem.count, bool), np.ones(problem.count, bool)
    stretch, objective, seed = np.ones(problem.count), np.zeros(problem.count), control.seed
    while running.any():
        left = (limit - passes) * running
        swept = sweeper.duals(loss.terms, duals, W, tol, left, seed, control.plan.free_set)
        passes += swept.passes
        Z = design.forward(W)
        objective = np.where(running, problem.objective(W, Z), objective)
        require_finite(objective)
        control.report(objective)
        lowest = problem.totals(loss.dual_value(duals)) - problem.penalty(W)
        stretch[running] = 1.0
        if (short := swept.converged & (objective - lowest > OBJECTIVE_SHARE * objective)).any():
            factors, values = _stretched(problem, W, Z, tol, objective)
            stretch[short], objective[short] = factors[short], values[short]
        gap = objective - lowest
        converged |= swept.converged & (gap <= OBJECTIVE_SHARE * objective)
        running &= swept.converged & ~converged & (swept.passes > 0)
        # The gap falls about as fast as the violations, or as their square if the loss is smooth.
        wanted = np.nan_to_num(OBJECTIVE_SHARE * objective / np.abs(gap))
        tol = tol * np.clip(0.7 * wanted ** (0.5 if loss.smooth else 1.0), 0.01, 0.5)
        seed += 1
    return LinearSolution(
        W * design.column(stretch), duals, objective, np.ceil(passes).astype(int), converged
    )
