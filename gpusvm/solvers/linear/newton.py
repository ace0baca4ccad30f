"""Newton's method with a line search, for smooth losses with the L2 penalty or none."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ...backends.linear_protocol import LossPoint
from ...backends.protocol import Array
from .line_search import search_line
from .newton_system import NewtonSystem
from .problem import OBJECTIVE_SHARE, LinearControl, LinearProblem, LinearSolution, require_finite


@dataclass
class NewtonState:
    """Host arrays have one entry a problem."""

    W: Array
    Z: Array
    point: LossPoint
    objective: np.ndarray
    downhill: Array  # the negative gradient
    norm: np.ndarray  # of that
    # The most by which the objective exceeds the optimum, norm^2 / 2. It is an estimate for
    # unpenalised weights, and where rounding keeps the gradient from falling further.
    excess: np.ndarray
    n_iter: np.ndarray
    converged: np.ndarray


class _Damping:
    """Helps out a weak penalty, with a share of the Hessian's diagonal at zero (Marquardt, 1963).

    Bare Newton steps are huge along columns whose rows have all but lost their curvature, and the
    line search then leaves nothing of the rest.
    """

    FIRST, SLIGHT, LEAST = 0.1, 1e-12, 1e-16  # the last keeps steps finite along dependent columns

    def __init__(self, problem: LinearProblem, W: Array, weak_reach: float) -> None:
        self._problem, self._least = problem, 0.0 if problem.l2 else self.LEAST
        self._share = self._used = np.full(problem.count, self._least)
        # A fair penalty, or a warm start, is damping enough until a step shows otherwise.
        if weak_reach < np.inf and (cold := problem.largest(W) == 0).any():
            reach = problem.totals(problem.design.xp.sum(self._diagonal, axis=1))
            self._share[cold & (reach >= weak_reach * problem.design.n_rows)] = self.FIRST

    @cached_property
    def _diagonal(self) -> Array:
        design, loss = self._problem.design, self._problem.loss
        at_zero = loss.at(design.zeros(self._problem.shape.batch, design.n_rows))
        return loss.column_moments(at_zero.curvature, False)[0]

    def added_to(self, ridge: Array) -> Array:
        if not self._share.any():
            return ridge
        return self._problem.design.column(self._share) * self._diagonal + (ridge + 1e-200)

    def trusted(self, predicted: np.ndarray) -> np.ndarray:
        """A damped step says nothing of what the flat directions have left to give."""
        return np.where(self._used <= self.SLIGHT, predicted, np.inf)

    def adapt(self, length: np.ndarray, gain: np.ndarray, running: np.ndarray) -> None:
        """After a step of this `length`, which predicted a `gain` as a share of the objective."""
        blocked = (length < 0.5) & (gain > 1e-10)
        factor = np.where(blocked, 3 / np.maximum(length, 0.01), np.minimum(gain**1.5, 0.2))
        self._used = np.where(running, self._share, self._used)
        onset = blocked & (length < 0.2) & (self._used <= self.LEAST)
        share = np.where(onset, 0.01 * gain, self._used * factor)
        self._share = np.where(share > self.LEAST, np.minimum(share, self.FIRST), self._least)


def minimise(
    problem: LinearProblem,
    W: Array,
    Z: Array,
    done: Callable[[NewtonState], np.ndarray],
    budget: np.ndarray,
    system: NewtonSystem,
    scale: np.ndarray,
    max_gradient: float | None = None,
    point: LossPoint | None = None,
    column_noise: np.ndarray | None = None,
) -> NewtonState:
    """Step until `done`, until rounding hides all progress, or for `budget` steps.

    `scale` is the least size that the objective counts as having. `point` is the loss at Z, and
    is overwritten. `max_gradient` is the bound that `done` puts on each entry, if it has one.
    `column_noise` is that of `LinearControl`, for a problem with no penalty.
    """
    design, penalised = problem.design, problem.l2 * problem.penalised
    point = point or problem.loss.at(Z)
    loss = problem.totals(point.value)
    objective = problem.penalty(W) + loss
    predicted, idle = np.full(problem.count, np.inf), np.zeros(problem.count, int)
    n_iter, converged = np.zeros(problem.count, int), np.zeros(problem.count, bool)
    first_norm, tightenings = None, np.zeros(problem.count, int)
    length = np.ones(problem.count)
    damping = _Damping(problem, W, system.plan.damped_reach)
    while True:
        of_penalty = (
            penalised * W if problem.linear_term is None else penalised * W - problem.linear_term
        )
        downhill = problem.without_shift(design.backward(point.duals) - of_penalty)
        norm = np.sqrt(problem.dots(downhill, downhill))
        require_finite(objective, norm)
        size = np.maximum(np.abs(objective), scale)
        excess = norm**2 / 2
        if not problem.l2:
            # Long steps chase weights that have no finite optimum, which can hide further gains.
            # But the loss is never negative.
            excess = np.minimum(damping.trusted(predicted) * (1 + 30 * (length > 1.2)), objective)
        elif problem.free_bias:
            of_bias = design.xp.abs(downhill[:, -1]) * (design.xp.abs(W[:, -1]) + 1 / design.bias)
            excess += np.minimum(damping.trusted(predicted), problem.totals(of_bias))
        at_rounding = (idle >= 2) & (damping.trusted(predicted) <= 1e-8 * size)
        excess = np.where(at_rounding, np.minimum(excess, predicted), excess)
        state = NewtonState(W, Z, point, objective, downhill, norm, excess, n_iter, converged)
        converged |= done(state) | at_rounding
        running = ~converged & (n_iter < budget) & (idle < 4)
        if not running.any():
            return state

        first_norm = norm if first_norm is None else first_norm
        # Steps that predict far less than the gradient allows may have stopped too early.
        tightenings += predicted < 1e-3 * np.minimum(excess, size)
        accuracy = np.fmin(np.maximum(np.sqrt(norm / first_norm), 0.03), 0.1)
        if problem.shape.multinomial and problem.l2:
            # While steps take off much of the objective, the quadratic model is rough anyway.
            accuracy = np.where((predicted > 0.3 * size) & (n_iter > 0), 0.3, accuracy)
        if max_gradient is not None and problem.l2:
            accuracy = _last_accuracy(problem, state, size, max_gradient, accuracy)
        accuracy *= 0.5 ** np.minimum(np.maximum(tightenings - 2, 0), 12)
        ridge = damping.added_to(penalised)
        if problem.free_bias and problem.loss.family != "logistic":
            ridge = ridge + (1.0 - problem.penalised) * _bias_ridge(problem, point.curvature)
        # Once the rows are separated, longer weights alone take away the loss that is left.
        outward = np.zeros(problem.count) if problem.l2 else problem.dots(downhill, W)
        separated = running & (outward > 2 * np.abs(loss))
        step, shift, decrement = 0.0, 0.0, np.zeros(problem.count)
        if (solved := running & ~separated).any():
            downhill = downhill if solved.all() else downhill * design.column(solved)
            step, shift, decrement = system.step(point.curvature, ridge, downhill, accuracy, solved)
        if separated.any():
            step, shift = step + design.column(separated) * W, shift + design.column(separated) * Z
            decrement = np.where(separated, outward, decrement)
        require_finite(decrement)
        # Under the other losses, `system` compares the old curvature with the new.
        spare = point if problem.loss.family == "logistic" else None
        line = design.line(problem.loss, Z, shift, spare)
        del state, point, spare, shift
        along = problem.dots(of_penalty, step), problem.dots(step, penalised * step)
        length, loss = search_line(line, loss, *along, decrement, 1e-13 * size)
        if column_noise is not None:
            # Near the end, a step that gains no more than rounding could is taken back.
            noise = design.xp.abs(step) * design.backend.asarray(column_noise)
            error = length * problem.totals(design.xp.sum(noise, axis=1)) * objective
            if (chasing := solved & (predicted < 1e-3 * size) & (objective - loss < error)).any():
                length, loss = length * ~chasing, np.where(chasing, objective, loss)
                line.move(length, np.flatnonzero(chasing).tolist())
                converged |= chasing
        W, Z, point = W + design.column(length) * step, line.Z, line.point
        del line
        before, objective = objective, problem.penalty(W) + loss
        idle = np.where(before - objective > 1e-15 * size, 0, idle + 1) * running + idle * ~running
        predicted = np.where(running, np.abs(decrement) * np.maximum(length, 1), predicted)
        n_iter += running
        if problem.loss.family == "logistic":
            damping.adapt(length, predicted / np.maximum(objective, scale), running)


def _last_accuracy(
    problem: LinearProblem, state: NewtonState, size: np.ndarray, bound: float, usual: np.ndarray
) -> np.ndarray:
    """Within a factor of 100 of stopping, the accuracy at which one more step should be enough.

    The `usual` one would often just miss, or go much further than needed.
    """
    left = OBJECTIVE_SHARE * size / state.excess
    if (left > 0.01).any():
        left = np.minimum(left, bound / problem.largest(state.downhill))
    # Twice that, since conjugate gradients overshoot by a part of a step.
    return np.where(left > 0.01, np.minimum(2 * left, 0.3), usual)


def _bias_ridge(problem: LinearProblem, curvature: Array) -> Array:
    """Next to nothing for an unpenalised bias; about one row's curvature if no row has any."""
    xp, loss = problem.design.xp, problem.loss
    total = xp.sum(curvature, axis=1, keepdims=True)
    one_row = getattr(loss, "sigma", 1.0) * xp.max(loss.cost)
    return xp.where(total > 0, 1e-11 * total, one_row) * problem.design.bias**2


class KnownStart(NamedTuple):
    Z: Array  # of the starting weights
    lowest: np.ndarray  # that the objective can be


def solve_smooth(
    problem: LinearProblem,
    control: LinearControl,
    start: Array | None,
    budget: np.ndarray,
    known: KnownStart | None = None,
) -> LinearSolution:
    """Lower the gradient as far as `control` asks, from the weights `start` if they help."""
    design, batch = problem.design, problem.shape.batch
    W, Z = design.zeros(batch, design.width), design.zeros(batch, design.n_rows)
    points = [problem.loss.at(Z)]  # a list, so that `minimise` can free the point
    at_zero, enough = problem.totals(points[0].value), None
    share = problem.primal_tol(control.tol) if control.max_gradient is None else 0.0
    if start is not None:
        if control.max_gradient is None:
            gradient = design.backward(points[0].duals)
            enough = share * np.sqrt(problem.dots(gradient, gradient))
        points.clear()
        W = start if known else problem.without_shift(start)
        Z = known.Z if known else design.forward(W)
        points.append(problem.loss.at(Z))
        helps = (problem.penalty(W) + problem.totals(points[0].value) < at_zero) | (budget < 1)
        if not helps.all():
            W, Z = W * design.column(helps), Z * design.column(helps)
            points[0] = problem.loss.at(Z)
    negligible, lowest = problem.negligible(at_zero), known.lowest if known else -np.inf

    def done(state: NewtonState) -> np.ndarray:
        nonlocal enough
        enough = share * state.norm if enough is None else enough
        control.report(state.objective)
        excess = np.minimum(state.excess, state.objective - lowest)
        close = excess <= OBJECTIVE_SHARE * np.maximum(state.objective, negligible)
        if control.max_gradient is None or not close.any():
            return close & (state.norm <= enough)
        flat = problem.largest(state.downhill) <= control.max_gradient
        if not problem.l2:  # on huge columns, only fitting their rounding errors would get there
            flat |= state.excess <= control.tol / 200 * np.maximum(state.objective, negligible)
        return close & flat

    system = NewtonSystem(problem, control.plan)
    end = minimise(
        problem,
        W,
        Z,
        done,
        budget,
        system,
        negligible,
        control.max_gradient,
        points.pop(),
        control.column_noise,
    )
    return LinearSolution(end.W, None, end.objective, end.n_iter, end.converged)
