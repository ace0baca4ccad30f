"""scikit-learn's L2-penalised logistic regression, by dual coordinate descent.

Where C times a row's squared norm is small, as on text and embeddings, a few sweeps in float32
reach the optimum. Newton's method then only checks it.
"""

from __future__ import annotations

import numpy as np

from .newton import KnownStart, solve_smooth
from .problem import OBJECTIVE_SHARE, LinearControl, LinearProblem, LinearSolution

FLOAT32_RANGE = 1e-10, 1e10  # for costs and squared norms, whose products must fit


def solve_by_softmax_sweeps(
    problem: LinearProblem, control: LinearControl, budget: np.ndarray
) -> LinearSolution:
    design, loss, plan = problem.design, problem.loss, control.plan
    # One weight vector is the difference of two classes', whose penalty is half as large.
    binary = not loss.coupled
    labels = (loss.target[0] > 0) if binary else np.arange(len(loss.target)) @ loss.target
    labels, cost = labels.astype(np.int64), loss.cost[0] / (1 + binary)
    totals = np.bincount(labels, cost, max(len(loss.target), 2))
    reach = design.squares(cost[None])[0, : design.n_features].sum() / np.count_nonzero(cost)
    norm2, (least, most) = reach / cost[cost > 0].mean(), FLOAT32_RANGE
    in_range = least < min(norm2, totals.min()) and max(norm2, cost.max()) < most
    if not (in_range and reach <= plan.softmax_reach):
        return solve_smooth(problem, control, None, budget)

    # The more mobile the intercepts, the sooner they settle, but the shorter the other steps.
    mobility = problem.free_bias * (norm2 / 8 + 2 / totals)
    intercepts = problem.free_bias * np.log(totals / totals.mean())
    limit = min(plan.softmax_sweeps, control.max_iter // 2)
    bound = control.max_gradient if problem.free_bias else None
    # The sweeps overestimate the gap, and see only a part of the gradient.
    tol = 1.5 * OBJECTIVE_SHARE, max(bound or np.inf, 1e-5 * cost.sum()) / 3
    W, duals, swept = design.sweeper().softmax(
        labels, cost, intercepts, mobility, design.width, tol, limit, control.seed
    )
    if binary:
        W, duals, mobility = W[1:] - W[:1], 2 * duals[1:], mobility.mean(keepdims=True)
    sums = design.backward(duals)
    lowest = problem.totals(loss.dual_value(duals)) - problem.penalty(sums)
    W, passes = problem.without_shift(W), int(swept.passes[0])
    Z = design.forward(W)
    if problem.free_bias:
        # A true bound would need each class's dual variables to add up to zero.
        lowest -= W[:, -1] @ sums[:, -1] + 4 * mobility @ (sums[:, -1] / design.bias) ** 2
        shift = _intercept_step(problem, Z)
        W[:, -1:] += shift / design.bias
        Z += shift
    end = solve_smooth(problem, control, W, budget - passes, KnownStart(Z, lowest))
    end.n_iter += passes
    return end


def _intercept_step(problem: LinearProblem, Z: np.ndarray) -> np.ndarray:
    """Sweeps leave most noise in the intercepts' gradients. This is about a Newton step on them."""
    point = problem.loss.at(Z)
    curvature = problem.loss.own_curvature(point.curvature).sum(axis=1, keepdims=True)
    step = point.duals.sum(axis=1, keepdims=True) / (curvature + 1e-300)
    return problem.without_shift(np.clip(step, -0.1, 0.1)) * (1 - problem.loss.coupled / len(Z))
