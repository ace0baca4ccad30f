"""An interior-point start for the squared hinge with the L1 penalty (Mehrotra, 1992).

On rows that can be separated, a large C makes that problem all but a linear programme. Proximal
Newton then needs hundreds of steps, and this method still about twenty.

Pairs of positive numbers approach a product of zero: each row's dual with its slack beyond the
margin, and each weight's positive and negative part with the room that its gradient has left.
"""

from __future__ import annotations

import dataclasses

import numpy as np

from ...backends.protocol import Array
from .newton_system import SLICE_ENTRIES
from .plan import LinearPlan
from .problem import LinearProblem

MAX_STEPS = 40
ROUGH_GAP, FINE_GAP = 1e-2, 1e-8  # as shares of the penalty
MAX_ROUNDS = 20


class _CentralPath:
    """`x` and `s` hold the pairs, end to end: the rows', the positive and the negative parts'."""

    def __init__(self, problem: LinearProblem) -> None:
        self.problem, design, xp = problem, problem.design, problem.design.xp
        cost, ones = problem.loss.cost, xp.ones_like(problem.loss.cost)
        # An unpenalised bias and rows without cost get next to none: this is only a start.
        penalty = xp.maximum(problem.penalised, 1e-6)
        self._constant = xp.concat([-ones[:1, :], penalty, penalty], axis=1)
        self._inverse_curvature = 0.5 / xp.maximum(cost, 1e-12 * xp.max(cost))
        # The columns' sizes set the units of the weights and of the duals.
        sizes = xp.sqrt(design.squares(ones[:1, :]) / design.n_rows)
        self._unit = 1 / max(float(xp.mean(sizes)), 1e-100)
        self.s = design.zeros(problem.count, self._constant.shape[1]) + 1
        self.x = self._unit * self.s

    def _parts(self, V: Array) -> tuple[Array, Array, Array]:
        n_rows, width = self.problem.design.n_rows, self.problem.design.width
        return V[:, :n_rows], V[:, n_rows : n_rows + width], V[:, n_rows + width :]

    def _reach(self, dx: Array, ds: Array) -> np.ndarray:
        xp = self.problem.design.xp
        shrinking = self.problem.totals(xp.max(xp.maximum(-dx / self.x, -ds / self.s), axis=1))
        return 1 / np.maximum(shrinking, 0.99)

    def _step(self, gap: np.ndarray) -> tuple[Array, Array]:
        """A predictor that aims at products of zero, and then its corrector."""
        design, xp, x, s = self.problem.design, self.problem.design.xp, self.x, self.s
        target, (duals, plus, minus) = self.problem.loss.target, self._parts(x)
        gradient = design.backward(target * duals)
        margins = target * design.forward(plus - minus) + self._inverse_curvature * duals
        error = self._constant + xp.concat([margins, -gradient, gradient], axis=1) - s
        on_rows, on_plus, on_minus = self._parts(x / s)
        curvature, ridge = 1 / (1 / on_rows + self._inverse_curvature), 1 / (on_plus + on_minus)
        H = design.gram(curvature)
        solve = design.factor(H, ridge + 1e-14 * xp.linalg.diagonal(H))

        def direction(wanted: Array) -> tuple[Array, Array]:
            of_rows, of_plus, of_minus = self._parts(wanted / x - error)
            free = on_plus * of_plus - on_minus * of_minus
            dW = solve(design.backward(target * curvature * of_rows) + ridge * free)
            rows, change = curvature * (of_rows - target * design.forward(dW)), ridge * (dW - free)
            parts = [rows, on_plus * (of_plus + change), on_minus * (of_minus - change)]
            dx = xp.concat(parts, axis=1)
            return dx, (wanted - s * dx) / x

        dx, ds = direction(-x * s)
        length = design.column(np.minimum(self._reach(dx, ds), 1))
        centring = (self.problem.dots(x + length * dx, s + length * ds) / gap) ** 3
        return direction(design.column(centring * gap / x.shape[1]) - x * s - dx * ds)

    def follow(self, share: float) -> None:
        problem, xp, column = self.problem, self.problem.design.xp, self.problem.design.column
        running, infeasible = np.ones(problem.count, bool), np.ones(problem.count)
        for _ in range(MAX_STEPS):
            duals, plus, minus = self._parts(self.x)
            size = problem.totals(xp.sum(plus + minus, axis=1))
            size += 1e-3 * problem.dots(duals, self._inverse_curvature * duals)
            gap = problem.dots(self.x, self.s)
            running &= (gap > share * size) | (infeasible > 1e-3)
            if not running.any():
                return
            dx, ds = self._step(gap)
            length = 0.99 * self._reach(dx, ds)
            running &= length > 0
            infeasible *= 1 - length
            moves, scale = column(running) > 0, column(length)
            self.x = xp.where(moves, self.x + scale * dx, self.x)
            self.s = xp.where(moves, self.s + scale * ds, self.s)

    @property
    def duals(self) -> Array:
        return self.problem.loss.target * self._parts(self.x)[0]

    @property
    def weights(self) -> Array:
        """Zero where a weight has vanished faster than its gradient's room."""
        kept = self.problem.design.xp.where(self.x > self._unit * self.s, self.x, 0.0)
        _, plus, minus = self._parts(kept)
        return plus - minus


def _on_columns(problem: LinearProblem, plan: LinearPlan, W: Array, duals: Array) -> Array:
    """Solve one problem on more and more of its columns: those with the steepest gradients."""
    design, backend = problem.design, problem.design.backend
    chosen = np.flatnonzero(backend.to_host(W)[0, : design.n_features])
    chosen = chosen if len(chosen) <= plan.max_interior_columns / 3 else chosen[:0]
    path, fine = None, False
    for rounds in range(MAX_ROUNDS):
        magnitudes = np.abs(backend.to_host(design.backward(duals))[0, : design.n_features])
        # Dropping columns for ever could cycle.
        kept = chosen[magnitudes[chosen] > 0.7] if 0 < rounds < 5 else chosen
        magnitudes[chosen] = 0.0
        wanted = int(np.count_nonzero(magnitudes > 1.001))
        if path is None or wanted:
            count = max(len(kept) + min(2 * wanted + 30, len(kept)), plan.interior_columns)
            if count > plan.max_interior_columns:
                break
            magnitudes[kept] = np.inf
            chosen = np.sort(np.argsort(-magnitudes, kind="stable")[:count])
            loss = problem.loss.mapped(design.take_features(backend.asarray(chosen)), lambda V: V)
            path = _CentralPath(dataclasses.replace(problem, loss=loss))
        elif fine:
            break
        fine = wanted < 0.05 * len(chosen)
        path.follow(FINE_GAP if fine else ROUGH_GAP)
        duals = path.duals
    assert path is not None
    found = np.zeros((1, design.width))
    places = np.append(chosen, np.arange(design.n_features, design.width))
    found[:, places] = backend.to_host(path.weights)
    return backend.asarray(found)


def interior_start(
    problem: LinearProblem, plan: LinearPlan, W: Array, duals: Array, wanted: np.ndarray
) -> Array:
    """W, with weights near the optimum and exact zeros for the problems in the mask `wanted`."""
    design, xp = problem.design, problem.design.xp
    found, indices = [W[k : k + 1, :] for k in range(problem.count)], np.flatnonzero(wanted)
    if plan.interior_columns < design.width:
        for k in indices.tolist():
            found[k] = _on_columns(problem.some(np.array([k])), plan, found[k], duals[k : k + 1, :])
        return xp.concat(found)
    step = max(2, SLICE_ENTRIES // design.width**2)
    for part in np.split(indices, range(step, len(indices), step)):
        path = _CentralPath(problem.some(part))
        path.follow(FINE_GAP)
        weights = path.weights
        for place, k in enumerate(part.tolist()):
            found[k] = weights[place : place + 1, :]
    return xp.concat(found)
