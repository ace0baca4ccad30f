"""The subproblem of a proximal Newton step: a quadratic model plus the L1 penalty."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from ...backends import backend_of
from ...backends.linear import Design
from ...backends.linear_protocol import LassoModel
from ...backends.protocol import Array
from .newton_system import NewtonSystem
from .plan import LinearPlan
from .problem import LinearProblem

ROUNDS, STORED_ROUNDS = 3, 10  # of sweeps, each followed by a solve among the non-zero weights
STORED_SWEEPS, FIRST_STORED_SWEEPS = 200, 30  # in one round; and before a solve that is certain
STORED_SHARE = 0.004  # of the tolerance: sweeps over a stored matrix are cheap


def shrink(xp: Any, values: Array, amount: Any) -> Array:
    return values - xp.minimum(xp.maximum(values, -amount), amount)


def subgradient(xp: Any, W: Array, gradient: Array, penalty: Array) -> Array:
    """The smallest one. Its magnitudes are the weights' *violations*."""
    return xp.where(W == 0, shrink(xp, gradient, penalty), gradient + penalty * xp.sign(W))


class LassoSolver:
    """Minimises ``gradient'd + d'(H + l2)d / 2 + l1 |W + d|_1`` over d, step after step."""

    def __init__(self, problem: LinearProblem, plan: LinearPlan) -> None:
        self.problem, self.plan, self.system = problem, plan, NewtonSystem(problem, plan)
        self.design, self.xp = problem.design, problem.design.xp
        self.penalty, self.ridge = problem.l1 * problem.penalised, problem.l2 * problem.penalised
        self._free_set_steps_pay = True
        self.misled = False  # whether a step has been far too long

    def solve(
        self,
        curvature: Array,
        gradient: Array,
        W: Array,
        tol: np.ndarray,
        seed: int,
        may_give_up: bool,
        rough: bool,
    ) -> Array | None:
        """``W + d``, with violations that add up to `tol`; W itself where that is infinite.

        If it `may_give_up`, it returns None once progress is slow.
        """
        system, running = self.system, np.isfinite(tol)
        model = curvature, gradient, W, tol, seed, may_give_up
        if system.expected_steps >= self.plan.working_set_after:
            V = self._on_working_set(*model)
            if V is not None:
                return V
        affordable = self.plan.stored_lasso_gain * system.expected_steps
        cost, rows = system.costs(curvature, running).stored, self.plan.hessian_rows
        if rows and not self.misled and cost * rows / self.design.n_rows <= affordable:
            sample = system.sampled(curvature, rows if rough else 4 * rows)
            return self._with_stored(sample, *model[1:])
        return (self._with_stored if cost <= affordable else self._matrix_free)(*model)

    def _on_working_set(
        self, curvature: Array, gradient: Array, W: Array, *rest: Any
    ) -> Array | None:
        """By the stored Hessian of the columns in use and the worst violators, if those are few."""
        problem, design, xp, put = self.problem, self.design, self.xp, self.design.backend.asarray
        urgency = xp.max(xp.where(W == 0, xp.abs(gradient), np.inf), axis=0)
        urgency = design.backend.to_host(urgency)[: design.n_features]
        used, room = np.count_nonzero(np.isinf(urgency)), self.plan.working_columns
        if used >= room:
            return None
        count = min(max(np.count_nonzero(urgency > problem.l1), used, 1), 2 * used + 30, room)
        features = np.sort(np.argsort(-urgency, kind="stable")[:count])
        chosen = np.append(features, np.arange(design.n_features, design.width))
        loss = problem.loss.mapped(design.take_features(put(features)), lambda values: values)
        part = LassoSolver(replace(problem, loss=loss), self.plan)
        slope, start = (xp.take(each, put(chosen), axis=1) for each in (gradient, W))
        V = np.zeros(W.shape)
        V[:, chosen] = design.backend.to_host(part._with_stored(curvature, slope, start, *rest))
        return put(V)

    def _times(self, curvature: Array, V: Array) -> Array:
        image = self.problem.loss.hessian_times(curvature, V)
        return image + self.ridge * V if self.problem.l2 else image

    def _by_problem(self, values: Array, part: slice = slice(None)) -> np.ndarray:
        """A host copy with a row for each problem."""
        shape = self.problem.shape
        values = np.broadcast_to(self.design.backend.to_host(values), (shape.batch, shape.width))
        return np.array(values[part], order="C").reshape(-1, shape.order)

    def _matrix_free(
        self,
        curvature: Array,
        slope: Array,
        V: Array,
        tol: np.ndarray,
        seed: int,
        may_give_up: bool,
    ) -> Array | None:
        diagonal = _positive(self.xp, self.problem.loss.column_moments(curvature, False)[0])
        steps = 0.0
        for rounds in range(1, ROUNDS + 1):
            start, model = V, (curvature, diagonal, slope, V, tol)
            if self.plan.lasso == "coordinate descent":
                V, used, finished = self._sweep(*model, seed + rounds)
                # They pay where a few directions hold the sweeps back, which then end at once.
                self._free_set_steps_pay &= rounds == 1 or used < self.plan.first_lasso_sweeps / 2
            else:
                V, used, finished = self._accelerated_gradients(*model)
            steps, tol = steps + used, np.where(finished, np.inf, tol)
            self.system.expected_steps = max(self.system.expected_steps, steps)
            if finished.all():
                return V
            if rounds < ROUNDS:
                slope = slope + self._times(curvature, V - start)
                V, slope = self._free_set_step(curvature, diagonal, slope, V, ~finished)
        return None if may_give_up else V

    def _sweep(
        self, curvature: Array, diagonal: Array, slope: Array, V: Array, tol: np.ndarray, seed: int
    ) -> tuple[Array, float, np.ndarray]:
        passes = self.plan.lasso_steps
        if self._free_set_steps_pay and self.plan.free_set_cg_steps:
            # Sweeps soon read only the columns in use, while a step among those reads them all.
            stretch = max(V.size // (4 * np.count_nonzero(V) + 1), 1)
            passes = min(self.plan.first_lasso_sweeps * stretch, passes)
        gradient = slope - self.ridge * V if self.problem.l2 else slope
        moved, penalty = self._by_problem(V), self._penalty_row
        rows = (each.reshape(moved.shape) for each in (gradient, diagonal))
        model = LassoModel(next(rows), next(rows), penalty, self.problem.l2)
        swept = self.design.sweeper().lasso(curvature, model, moved, tol, passes, seed)
        return moved.reshape(V.shape), swept.passes.max(), swept.converged

    @cached_property
    def _penalty_row(self) -> np.ndarray:
        shape, penalty = self.problem.shape, self.design.backend.to_host(self.penalty)
        return np.tile(penalty[0], shape.order // shape.width)

    def _free_set_step(
        self, curvature: Array, diagonal: Array, slope: Array, V: Array, running: np.ndarray
    ) -> tuple[Array, Array]:
        """Conjugate gradients with the signs held, then a search that stops weights at zero.

        Correlated columns slow sweeps and gradient steps down, but not this.
        """
        problem, xp, column = self.problem, self.xp, self.design.column
        free = xp.astype(V != 0, xp.float64) * column(running)
        ridge = self.ridge + diagonal * (1e-14 + 1e20 * (1.0 - free))
        downhill = -free * (slope + self.penalty * xp.sign(V))
        scaled = self.system.diagonal_preconditioner(curvature, ridge, 1.0)
        accuracy, limit = np.full(problem.count, 0.03), self.plan.free_set_cg_steps
        step = free * self.system.iterate(curvature, ridge, downhill, accuracy, limit, scaled)[0]
        for length in 1.0, 0.3, 0.1, 0.01:
            move = length * step
            move = xp.where((V + move) * V * self.penalty < 0, -V, move)
            image = self._times(curvature, move)
            lower = running & (problem.dots(move, image / 2 - downhill) < 0)
            V, slope = V + column(lower) * move, slope + column(lower) * image
            if not (running := running & ~lower).any():
                break
        return V, slope

    def _accelerated_gradients(
        self, curvature: Array, diagonal: Array, slope: Array, V: Array, tol: np.ndarray
    ) -> tuple[Array, float, np.ndarray]:
        """FISTA (Beck and Teboulle, 2009), diagonally scaled, with backtracking and restarts."""
        problem, xp, column = self.problem, self.xp, self.design.column
        ahead, ahead_slope, diagonal = V, slope, diagonal + self.ridge
        bound, age, live = np.ones(problem.count), np.zeros(problem.count), np.isfinite(tol)
        for step in range(self.plan.lasso_steps):
            rate = 1.0 / (column(bound) * diagonal)
            move = shrink(xp, ahead - rate * ahead_slope, rate * self.penalty) - ahead
            image = self._times(curvature, move)
            needed = problem.dots(move, image) / problem.dots(move, diagonal * move)
            taken = live & ~(needed > bound * (1 + 1e-9))
            bound = np.where(taken | ~live, 0.97 * bound, np.maximum(needed, 1.5 * bound))
            new = xp.where(column(taken) > 0, ahead + move, V)
            new_slope = xp.where(column(taken) > 0, ahead_slope + image, slope)
            uphill = problem.dots(diagonal * move, new - V) < 0
            age = np.where(uphill, 0, age + taken)
            momentum, waits = column(age / (age + 3)), column(taken) == 0
            ahead = xp.where(waits, ahead, new + momentum * (new - V))
            ahead_slope = xp.where(waits, ahead_slope, new_slope + momentum * (new_slope - slope))
            V, slope = new, new_slope
            if step % 4 == 3:
                violations = xp.abs(subgradient(xp, V, slope, self.penalty))
                live &= problem.totals(xp.sum(violations, axis=1)) > tol
                if not live.any():
                    break
        return V, step + 1, ~live

    def _with_stored(
        self,
        curvature: Array,
        gradient: Array,
        W: Array,
        tol: np.ndarray,
        seed: int,
        may_give_up: bool,
    ) -> Array | None:
        """Sweeps over a small matrix are serial work, which the host does best."""
        backend, V, slope = self.design.backend, self._by_problem(W), self._by_problem(gradient)
        ridge = self._penalty_row * (self.problem.l2 / self.problem.l1)
        for part, H, rounding in self.system.stored(curvature, np.isfinite(tol)):
            if H is not None:
                H = np.array(backend.to_host(H), order="C")
                diagonal = np.einsum("kii->ki", H)
                diagonal[:] = _positive(np, diagonal + ridge) + backend.to_host(rounding)
                model = slope[part], V[part], STORED_SHARE * tol[part]
                if not self._solve_stored(H, *model, seed, may_give_up):
                    return None
        return backend.asarray(V.reshape(W.shape))

    @cached_property
    def _host(self) -> Design:
        """For its sweeps and factorisations of stored matrices."""
        no_rows = np.zeros((1, 1))
        return backend_of(no_rows).linear(no_rows, 0.0)

    def _solve_stored(
        self,
        H: np.ndarray,
        gradient: np.ndarray,
        V: np.ndarray,
        tol: np.ndarray,
        seed: int,
        may_give_up: bool,
    ) -> bool:
        """Coordinate descent finds the signs; where it is slow, an exact solve finds the values."""
        start, diagonal = V.copy(), np.einsum("kii->ki", H).copy()

        def slope() -> np.ndarray:
            return gradient + np.einsum("kij,kj->ki", H, V - start)

        def sweep(tol_factor: float, passes: int) -> bool:
            model = LassoModel(slope(), diagonal, self._penalty_row, 0.0)
            swept = self._host.sweeper().lasso(H, model, V, tol_factor * tol, passes, seed)
            tol[swept.converged] = np.inf
            return bool(swept.converged.all())

        # Small violations can hide a long way to go between columns that nearly cancel.
        unsolved = np.isfinite(tol) & self.problem.free_bias
        for rounds in range(STORED_ROUNDS):
            if not sweep(1, FIRST_STORED_SWEEPS if unsolved.any() else STORED_SWEEPS):
                if may_give_up:
                    return False
                sweep(25, 1)  # the slow ones may have come far enough
            unsolved = np.isfinite(tol) | (unsolved & (rounds == 0))
            if not unsolved.any():
                break
            slopes = slope()
            for k in np.flatnonzero(unsolved):
                self._solve_free_set(H[k], slopes[k], V[k])
        return True

    def _solve_free_set(self, H: np.ndarray, slope: np.ndarray, v: np.ndarray) -> None:
        """Move v towards the minimum with its signs held, dropping weights that reach zero."""
        penalty, free = self._penalty_row, np.flatnonzero(v)
        block, downhill = H[np.ix_(free, free)], -(slope + penalty * np.sign(v))[free]
        for _ in range(10):
            if not len(free):
                return
            step = self._host.solve(block[None], 1e-14 * np.diag(block)[None], downhill[None])[0]
            room = np.where((step * v[free] < 0) & (penalty[free] > 0), -v[free] / step, np.inf)
            if not (first := room.min()) < 1:
                v[free] += step if np.isfinite(step).all() else 0
                return
            # The first weight to reach zero ends the sure descent. Going on may drop many at once.
            lengths = first ** np.linspace(0, 1, 5)[:, None]
            moves = np.where(room <= lengths, -v[free], lengths * step)
            images = np.einsum("ij,kj->ki", block, moves)
            best = np.argmin(np.sum(moves * (images / 2 - downhill), axis=1))
            v[free] += moves[best]
            kept = np.flatnonzero(v[free])
            free, block = free[kept], block[kept][:, kept]
            downhill = (downhill - images[best])[kept]


def _positive(xp: Any, diagonal: Array) -> Array:
    """A column with no curvature still needs a finite step."""
    return xp.where(diagonal > 0, diagonal, 1e-8)
