"""The augmented Lagrangian method for non-smooth losses with the L2 penalty.

Each round minimises the loss smoothed around the current dual variables by semismooth Newton
steps, takes the duals there as the new ones, and sharpens the smoothing (Rockafellar,
1976; Yan and Li, 2020). Unlike coordinate descent, it is not slowed by the columns' scales.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from ...backends.protocol import Array
from .newton import NewtonState, minimise
from .newton_system import NewtonSystem
from .problem import OBJECTIVE_SHARE, LinearControl, LinearProblem, LinearSolution

GROWTH, QUICK_GROWTH = 4.0, 10.0  # of sigma per round, and after one of two steps at most
PATIENCE = 25  # Newton steps in a round, before sigma is taken to be too large
RETREAT = 100.0
MAX_GROWTH = 1e9  # beyond it, the rounding of Z would swamp the duals


def solve_nonsmooth(
    problem: LinearProblem,
    control: LinearControl,
    W: Array,
    duals: Array,
    budget: np.ndarray,
    least: float = 0.0,
) -> LinearSolution:
    """Continue from W and feasible `duals` until LIBLINEAR's KKT criterion and the gap are met.

    A gap of `least` is always small enough.
    """
    design, xp = problem.design, problem.design.xp
    loss: Any = problem.loss
    Z = design.forward(W)
    objective = problem.objective(W, Z)
    floor = np.maximum(1e-14 * np.abs(objective), least)  # the optimum may be zero
    enough = problem.dual_tol(control.tol)
    typical = _typical_sigma(problem, Z)
    # Duals that are still far from C call for more smoothing at first.
    share = 10 * float(xp.sum(xp.abs(duals))) / float(xp.sum(loss.cost))
    sigma, largest = typical * (share if 0 < share < 1 else 1.0), typical * MAX_GROWTH
    system, reach, patience = NewtonSystem(problem, control.plan), None, PATIENCE
    n_iter, converged = np.zeros(problem.count, int), np.zeros(problem.count, bool)
    best, stale = np.full(problem.count, np.inf), np.zeros(problem.count, int)
    while (running := ~converged & (n_iter < budget) & (stale < 10)).any():
        smoothed = dataclasses.replace(problem, loss=loss.smoothed(duals, sigma))
        size = np.abs(objective) + floor
        left = np.where(running, np.minimum(budget - n_iter, patience), 0)
        end = _round(smoothed, W, Z, duals, reach, left, system, size)
        n_iter += np.maximum(end.n_iter, running)
        if (running & ~end.converged & (n_iter < budget)).any():
            # So sharp a kink lets each step find only a few of the rows on the margin.
            W, Z, reach = end.W, end.Z, None
            sigma, patience = sigma / RETREAT, patience + 10
            objective = problem.objective(W, Z)
            continue

        # How far each row is from its KKT conditions, in units of the decision value.
        updated = xp.where(design.column(running) > 0, end.point.duals, duals)
        violations = xp.abs(updated - duals) * loss.inverse_cost / sigma
        if loss.regression:
            violation = problem.totals(xp.sum(violations, axis=1))
        else:
            violation = 2 * problem.largest(violations)
        if design.n_rows >= control.plan.screen_from_rows:
            moved = xp.max(xp.abs(end.Z - Z), axis=0)
            reach = moved + 2 * xp.mean(moved)
        W, Z, duals = end.W, end.Z, updated

        value = problem.totals(loss.value(Z))
        objective = problem.penalty(W) + value
        gap = value - problem.totals(loss.dual_value(duals)) + problem.dots(duals, Z) + end.excess
        size = np.abs(objective) + floor
        stale = np.where(violation < best / 2, 0, stale + (sigma >= largest))
        best = np.minimum(best, violation)
        reached = (violation <= enough) | (stale >= 3) & (gap <= 1e-9 * size)
        converged |= running & end.converged & reached & (gap <= OBJECTIVE_SHARE * size + floor)
        control.report(objective)
        growth = QUICK_GROWTH if end.n_iter.max() <= 2 else GROWTH
        sigma = min(sigma * growth, largest)
    return LinearSolution(W, duals, objective, n_iter, converged)


def _typical_sigma(problem: LinearProblem, Z: Array) -> float:
    """Smooth over about the width of a typical residual."""
    loss, xp = problem.loss, problem.design.xp
    if loss.coupled:
        return 1.0
    residual = float(xp.sum(loss.cost * xp.abs(loss.target - Z)))
    return float(xp.sum(loss.cost)) / residual if residual > 0 else 1.0


def _round(
    problem: LinearProblem,
    W: Array,
    Z: Array,
    anchor: Array,
    reach: Array | None,
    budget: np.ndarray,
    system: NewtonSystem,
    scale: np.ndarray,
) -> NewtonState:
    """Minimise a smoothed problem, reading only the rows within `reach` of a change of their duals.

    The other rows are checked afterwards, and join in if they turn out to matter.
    """
    design, xp = problem.design, problem.design.xp
    loss: Any = problem.loss
    used = np.zeros(problem.count, int)
    if reach is not None:
        duals = loss.at(Z).duals
        keep = (loss.slack(Z) <= reach) | xp.any(duals != anchor, axis=0)
    while (
        reach is not None
        and 0 < int(xp.count_nonzero(keep)) < system.plan.screen_share * design.n_rows
    ):
        part, rows = problem.restricted(keep, duals)
        within = NewtonSystem(part, system.plan)
        within.expected_steps = system.expected_steps
        end = _inner(
            part,
            W,
            xp.take(Z, rows, axis=1),
            xp.take(anchor, rows, axis=1),
            budget - used,
            within,
            scale,
        )
        system.expected_steps = within.expected_steps
        del part, within  # or two copies of rows would be alive at once
        used += end.n_iter
        reached = design.forward(end.W)
        point = loss.at(reached)
        missed = ~keep & xp.any(point.duals != duals, axis=0)
        if not xp.any(missed):
            return dataclasses.replace(end, Z=reached, point=point, n_iter=used)
        before = problem.objective(W, Z)
        if (problem.penalty(end.W) + problem.totals(point.value) <= before).all():
            W, Z = end.W, reached
        reach = 2 * reach
        keep = keep | missed | (loss.slack(Z) <= reach)
        if (used >= budget).all():
            break
    end = _inner(problem, W, Z, anchor, budget - used, system, scale)
    end.n_iter += used
    return end


def _inner(
    problem: LinearProblem,
    W: Array,
    Z: Array,
    anchor: Array,
    budget: np.ndarray,
    system: NewtonSystem,
    scale: np.ndarray,
) -> NewtonState:
    """Minimise until the error left is small beside the dual variables' move."""
    loss: Any = problem.loss

    def done(state: NewtonState) -> np.ndarray:
        move = state.point.duals - anchor
        distance = problem.dots(move, move * loss.inverse_cost) / (2 * loss.sigma)
        return state.excess <= 0.2 * distance

    return minimise(problem, W, Z, done, budget, system, scale)
