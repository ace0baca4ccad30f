"""Newton's method with a line search, for smooth losses with the L2 penalty."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ...backends.protocol import Array
from .hessian import Hessian
from .line import Line
from .losses import Point
from .problem import OBJECTIVE_SHARE, Control, Problem, Solution, require_finite


@dataclass
class Iterate:
    """Host arrays have one entry a problem."""

    W: Array
    Z: Array
    point: Point
    objective: np.ndarray
    norm: np.ndarray  # of the gradient
    # The most by which the objective exceeds the optimum, norm^2 / 2. It is an estimate for an
    # unpenalised bias, and where rounding keeps the gradient from falling further.
    excess: np.ndarray
    n_iter: np.ndarray
    converged: np.ndarray


def minimise(
    problem: Problem,
    W: Array,
    Z: Array,
    done: Callable[[Iterate], np.ndarray],
    budget: np.ndarray,
    hessian: Hessian,
    scale: np.ndarray | None = None,
) -> Iterate:
    """Step until `done`, until rounding hides all progress, or for `budget` steps.

    `scale` is the size of the objective, for problems that omit a constant from it.
    """
    design, penalised = problem.design, problem.penalised()
    point = problem.loss.at(Z)
    loss = problem.host(point.value)
    objective = problem.penalty(W) + loss
    promised, idle = np.full(problem.count, np.inf), np.zeros(problem.count, int)
    n_iter, converged = np.zeros(problem.count, int), np.zeros(problem.count, bool)
    first_norm, doubts = None, np.zeros(problem.count, int)
    while True:
        outer = penalised * W if problem.tilt is None else penalised * W - problem.tilt
        downhill = design.backward(point.pull) - outer
        norm = np.sqrt(problem.dots(downhill, downhill))
        require_finite(objective, norm)
        size = np.abs(objective) if scale is None else np.maximum(np.abs(objective), scale)
        excess = norm**2 / 2
        if problem.free_bias:
            swing = design.xp.abs(downhill[:, -1]) * (design.xp.abs(W[:, -1]) + 1 / design.bias)
            excess += np.minimum(promised, problem.host(swing))
        exhausted = (idle >= 2) & (promised <= 1e-8 * size)
        excess = np.where(exhausted, np.minimum(excess, promised), excess)
        iterate = Iterate(W, Z, point, objective, norm, excess, n_iter, converged)
        converged |= done(iterate) | exhausted
        running = ~converged & (n_iter < budget) & (idle < 4)
        if not running.any():
            return iterate

        first_norm = norm if first_norm is None else first_norm
        # Steps that promise far less than the gradient allows may have stopped too early.
        doubts += promised < 1e-3 * np.minimum(excess, size)
        accuracy = np.fmin(np.maximum(np.sqrt(norm / first_norm), 0.03), 0.1)
        accuracy *= 0.5 ** np.minimum(np.maximum(doubts - 2, 0), 12)
        downhill = downhill if running.all() else downhill * design.column(running)
        ridge = penalised
        if problem.free_bias:
            ridge = ridge + (1.0 - penalised) * _bias_ridge(problem, point.curvature)
        step = hessian.solve(point.curvature, ridge, downhill, accuracy, running)
        decrement = problem.dots(downhill, step)
        require_finite(decrement)
        line = Line(problem, Z, design.forward(step))
        del iterate, point
        along = problem.dots(outer, step), problem.dots(step, penalised * step)
        length, loss = line.search(loss, *along, decrement, 1e-13 * size)
        W, Z, point = W + design.column(length) * step, line.Z, line.point
        del line
        before, objective = objective, problem.penalty(W) + loss
        idle = np.where(before - objective > 1e-15 * size, 0, idle + 1) * running + idle * ~running
        promised = np.where(running, np.abs(decrement) * np.maximum(length, 1), promised)
        n_iter += running


def _bias_ridge(problem: Problem, curvature: Array) -> Array:
    """Next to nothing for an unpenalised bias; about one row's curvature if no row has any."""
    xp, loss = problem.design.xp, problem.loss
    total = xp.sum(curvature, axis=1, keepdims=True)
    one_row = getattr(loss, "sigma", 1.0) * xp.max(loss.cost)
    return xp.where(total > 0, 1e-11 * total, one_row) * problem.design.bias**2


def solve_smooth(
    problem: Problem,
    control: Control,
    W: Array | None,
    budget: np.ndarray,
    hessian: type[Hessian] = Hessian,
) -> Solution:
    """Lower the gradient to LIBLINEAR's share of its norm at zero, starting from W if it helps."""
    design, batch = problem.design, problem.count
    zeros, Z = design.zeros(batch, design.width), design.zeros(batch, design.n_rows)
    share = problem.primal_tol(control.tol)
    enough = None
    if W is None:
        W = zeros
    else:
        point, start = problem.loss.at(Z), design.forward(W)
        gradient = design.backward(point.pull)
        enough = share * np.sqrt(problem.dots(gradient, gradient))
        helps = design.column(
            (problem.objective(W, start) < problem.host(point.value)) | (budget < 1)
        )
        W, Z = W * helps, start * helps

    def done(iterate: Iterate) -> np.ndarray:
        nonlocal enough
        if enough is None:
            enough = share * iterate.norm
        control.report(iterate.objective)
        return (iterate.norm <= enough) & (iterate.excess <= OBJECTIVE_SHARE * iterate.objective)

    end = minimise(problem, W, Z, done, budget, hessian(problem))
    return Solution(end.W, None, end.objective, end.n_iter, end.converged)
