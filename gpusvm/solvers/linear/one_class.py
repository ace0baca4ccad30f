"""The one-class problem: ``|w|^2 / 2 - nu n rho + sum max(0, rho - w.x)``.

``-rho`` is an unpenalised bias, so the dual variables keep their sum, and move in pairs.
"""

from __future__ import annotations

import numpy as np

from ...backends.linear import Design
from .lagrangian import solve_nonsmooth
from .losses import Piecewise
from .problem import OBJECTIVE_SHARE, LinearControl, LinearProblem, LinearSolution, require_finite


def one_class_problem(design: Design, weights: np.ndarray, nu: float) -> LinearProblem:
    """The design has a bias of one, and the rows' `weights` are on the host."""
    put, term = design.backend.asarray, np.zeros((1, design.width))
    term[0, -1] = -nu * weights.sum()
    loss = Piecewise(design, design.zeros(1, design.n_rows), put(weights[None]))
    return LinearProblem(loss, free_bias=True, linear_term=put(term))


def solve_one_class(problem: LinearProblem, control: LinearControl) -> LinearSolution:
    design, loss, xp = problem.design, problem.loss, problem.design.xp
    total = -float(xp.sum(problem.linear_term))
    # Equal dual variables, and the boundary through the mean row.
    duals, penalised = loss.cost * (total / xp.sum(loss.cost)), problem.penalised
    W = design.backward(duals) * penalised
    W = W - design.dots(W, W)[:, None] / xp.sum(duals) * (1.0 - penalised)
    end = LinearSolution(W, duals, np.zeros(1), np.zeros(1, int), np.zeros(1, bool))
    # Below this, an objective is lost in the rounding of w.
    floor = 1e-16 * total * float(xp.sum(design.squares(duals) * penalised))
    require_finite(np.array([floor]))

    def near_zero() -> bool:
        """The optimum lies between zero and ``-|w|^2 / 2``, for the w of any dual variables."""
        return bool(problem.dots(end.W, penalised * end.W)[0] / 2 <= floor)

    if control.plan.dual_sweeps and not near_zero():
        end = _sweep(problem, W, total, control)
    if not end.converged[0] and near_zero():
        end.converged[0], end.objective[0] = True, np.inf
    if not end.converged[0]:
        swept = end.n_iter
        end = solve_nonsmooth(problem, control, end.W, end.duals, control.max_iter - swept, floor)
        end.n_iter += swept
    if end.objective[0] > 0:
        # The rows surround the origin, and iterations only approach the optimum, which is zero.
        end.W, end.objective = xp.zeros_like(end.W), np.zeros(1)
    return end


def _lowest(values: np.ndarray, cost: np.ndarray, total: float) -> tuple[np.ndarray, float]:
    """Dual variables that give `total` to the rows of lowest value, and the last one's value."""
    order, duals = np.argsort(values), np.empty_like(cost)
    sums = np.cumsum(cost[order])
    duals[order] = np.clip(total - (sums - cost[order]), 0.0, cost[order])
    return duals, float(values[order[np.searchsorted(sums[:-1], total)]])


def _sweep(
    problem: LinearProblem, W: np.ndarray, total: float, control: LinearControl
) -> LinearSolution:
    """Coordinate descent on pairs, until both LIBLINEAR's criterion and the duality gap are met."""
    rows, cost = problem.design.backend.linear(problem.design.X, 0.0), problem.loss.cost
    duals = _lowest(rows.forward(W[:, :-1])[0], cost[0], total)[0][None]
    w, tol, passes = rows.backward(duals), control.tol, 0.0
    limit = min(control.plan.dual_sweeps, control.max_iter // 2)
    while True:
        swept = rows.sweeper().pairs(cost, duals, w, tol, limit - passes)
        passes, Z = passes + swept.passes[0], rows.forward(w)
        rho = _lowest(Z[0], cost[0], total)[1]
        W = np.append(w, -rho)[None]
        objective = problem.objective(W, Z - rho)
        require_finite(objective)
        control.report(objective)
        closed = objective + rows.dots(w, w) / 2 <= OBJECTIVE_SHARE * np.abs(objective)
        if closed[0] or not swept.converged[0]:
            n_iter = np.ceil([passes]).astype(int)
            return LinearSolution(W, duals, objective, n_iter, closed & swept.converged)
        tol /= 5
