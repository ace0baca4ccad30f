"""Solves for Newton steps, in whichever way of the plan's costs least."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from ...backends.protocol import Array
from ..conjugate_gradients import Operator, conjugate_gradients
from .few_rows import FewRows
from .losses import Loss
from .plan import FIRST_CG_STEPS, MAX_CG_STEPS, SAMPLED_CG_STEPS, LinearPlan, StepCosts, step_costs
from .problem import LinearProblem

SLICE_ENTRIES = 1 << 19  # of the matrices built and factorised at one time, to stay in cache
MAX_REFINEMENTS = 30
ROUNDING32 = 1e-6  # of a matrix made or factorised in float32, as a share of its diagonal


def _reshaping(solve: Operator, shape: tuple[int, ...], xp: Any) -> Operator:
    """`solve` for arrays with a row for each class, where it takes one for each problem."""
    return lambda B: xp.reshape(solve(xp.reshape(B, shape)), B.shape)


class NewtonSystem:
    """The loss's Hessian H for each problem, as the rows' curvature changes from step to step."""

    def __init__(self, problem: LinearProblem, plan: LinearPlan) -> None:
        self.problem, self.plan, self.loss = problem, plan, problem.loss
        self.design, self.xp = problem.design, problem.design.xp
        self.expected_steps: float = FIRST_CG_STEPS  # of an iterative solve, from the last one
        # Per slice of the batch: the curvature that was used, its matrix, the largest diagonal.
        self._kept: dict[int, tuple[Array, Array, Array]] = {}
        self._rows = FewRows(self.design, self.loss.coupled, plan.max_product_rows)
        self._rows_fail = False
        self._factor: Operator | None = None  # of a sample of the rows, from an earlier step
        self._factor_steps = 0  # that it has preconditioned
        self._sampling_pays, self._draws = True, 0
        self._float32_serves, self._used_float32 = plan.float32_products, False
        self._float32_matrices = plan.float32_matrices

    @cached_property
    def _rough_loss(self) -> Loss:
        return self.loss.rough()

    @property
    def _product_loss(self) -> Loss:
        return self._rough_loss if self._float32_serves else self.loss

    @property
    def _matrix_loss(self) -> Loss:
        return self._rough_loss if self._float32_matrices else self.loss

    def _forget_float32_matrices(self) -> None:
        self._float32_matrices, self._kept, self._factor = False, {}, None

    def costs(self, curvature: Array, running: np.ndarray) -> StepCosts:
        if self.plan.systems == ("stored Hessian",):
            return StepCosts(0.0, np.inf, np.inf)
        curved = self.curved_rows(curvature)[running]
        return step_costs(self.plan, self.problem.shape, self.design.costs, curved, len(self._rows))

    def curved_rows(self, curvature: Array) -> np.ndarray:
        """How many of each problem's curvatures are not zero."""
        if self.loss.family == "logistic":
            return np.full(self.problem.count, curvature.size // self.problem.count)
        return self.loss.totals(self.xp.count_nonzero(curvature, axis=1))

    def step(
        self, curvature: Array, ridge: Array, B: Array, accuracy: np.ndarray, running: np.ndarray
    ) -> tuple[Array, Array, np.ndarray]:
        """The result of `solve`, its decision values, and its inner product with B."""
        problem, self._used_float32 = self.problem, False
        step = self.solve(curvature, ridge, B, accuracy, running)
        shift, decrement = self.design.forward(step), problem.dots(B, step)
        if self._used_float32:
            # Conjugate gradients keep x'Hx equal to x'b, unless rounding has spoilt them.
            exact = problem.totals(self.loss.curvature_along(curvature, shift))
            error = np.abs(exact + problem.dots(step, ridge * step) - decrement)
            if not (error < 0.02 * decrement)[running].all():
                self._float32_serves, self.expected_steps = False, FIRST_CG_STEPS
                return self.step(curvature, ridge, B, accuracy, running)
        return step, shift, decrement

    def solve(
        self, curvature: Array, ridge: Array, B: Array, accuracy: np.ndarray, running: np.ndarray
    ) -> Array:
        """Solve ``(H + diag(ridge)) x = b``, at least to a relative residual of `accuracy`.

        Conjugate gradients run until they have cost as much as the next method would. B and the
        result are zero for the problems that are not `running`.
        """
        stored, by_rows, sampling = self.costs(curvature, running)
        whole = running.all() or self.loss.distributed
        active = curvature if whole else curvature * self.design.column(running)
        # A stopped problem is left with its ridge alone, which a free bias lacks.
        padded = ridge if whole else ridge + self.design.column(~running)
        system, solution = (active, padded, B, accuracy), None
        if by_rows < stored and not self._rows_fail:
            solution = self._by_diagonal(*system, by_rows)
            solution = self._by_rows(active, B) if solution is None else solution
        if solution is None and self._sampling_pays and sampling < stored / 2:
            solution = self._by_diagonal(*system, min(sampling + SAMPLED_CG_STEPS, 1e9 * sampling))
            solution = self._by_sample(*system, sampling, stored) if solution is None else solution
        elif solution is None:
            solution = self._by_diagonal(*system, stored)
        if solution is None:
            return self._by_stored(curvature, ridge, B, accuracy, running)
        return solution

    def stored(self, curvature: Array, running: np.ndarray) -> Iterator[tuple[slice, Array, Array]]:
        """Slices of the batch, their matrices, and a ridge that outweighs their rounding errors.

        A slice whose problems have all stopped gets None for both.
        """
        shape = self.problem.shape
        whole = shape.coupled or shape.distributed
        step = shape.batch if whole else max(2, SLICE_ENTRIES // shape.order**2)
        for start in range(0, shape.batch, step):
            part = slice(start, min(start + step, shape.batch))
            if not running[part].any():
                self._kept.pop(start, None)
                yield part, None, None
                continue
            H, peak = self._updated(start, curvature[part, :])
            # In float32, the constant outweighs whatever has underflowed.
            yield part, H, ROUNDING32 * peak + 1e-36 if self._float32_matrices else 1e-14 * peak

    def _updated(self, key: int, curvature: Array) -> tuple[Array, Array]:
        xp, shape, old = self.xp, self.problem.shape, self._kept.pop(key, None)
        count = xp.count_nonzero
        if old is not None and count(curvature != old[0]) < count(curvature) // 2:
            H = old[1] + self._matrix_loss.hessian(curvature - old[0])
            peak = xp.maximum(old[2], xp.linalg.diagonal(H))
        else:
            H = self._matrix_loss.hessian(curvature)
            peak = xp.linalg.diagonal(H)
        # With a piecewise quadratic loss, few rows change between steps.
        if not (shape.loss == "logistic" or shape.coupled or shape.distributed):
            self._kept[key] = curvature, H, peak
        return H, peak

    def _by_stored(
        self, curvature: Array, ridge: Array, B: Array, accuracy: np.ndarray, running: np.ndarray
    ) -> Array:
        """By a damped factor, which then preconditions if the damping has changed the result."""
        xp, problem, design = self.xp, self.problem, self._matrix_loss.design
        rough, damping = self._float32_matrices, []
        # A stored matrix squares the columns' condition, so that rounding can outweigh the ridge.
        # Products with X do not. A single logistic problem can afford them, and so safer damping.
        margin = 1.0 if rough or problem.count > 1 or problem.shape.loss != "logistic" else 1e3
        ridges, parts = xp.broadcast_to(ridge, B.shape), []
        for part, H, rounding in self.stored(curvature, running):
            if H is not None:
                factor = design.factor(
                    H, xp.reshape(ridges[part, :], rounding.shape) + margin * rounding
                )
                solve = _reshaping(factor, rounding.shape, xp)
            parts.append(B[part, :] if H is None else solve(B[part, :]))
            damping.append(B[part, :] if H is None else xp.reshape(rounding, parts[-1].shape))
        solution = problem.without_shift(xp.concat(parts))
        if margin == 1 and not rough:
            return solution
        damped = margin * problem.dots(solution, xp.concat(damping) * solution)
        if (damped <= (0.1 if rough else 0.01) * problem.dots(solution, B)).all():
            return solution
        if rough:
            self._forget_float32_matrices()
            return self._by_stored(curvature, ridge, B, accuracy, running)
        return self.iterate(curvature, ridge, B, 0.01 * accuracy, MAX_REFINEMENTS, solve)[0]

    def _by_rows(self, curvature: Array, B: Array) -> Array | None:
        """None, now and later, if the rows are too many or the curvature so large that it fails."""
        solution, dots = self._rows.solve(curvature, B), self.problem.dots
        if solution is not None:
            residual = B - self.loss.hessian_times(curvature, solution) - solution
            if (dots(residual, residual) <= 0.01 * dots(B, B)).all():
                return solution
        self._rows_fail, self._rows = True, FewRows(self.design, self.loss.coupled, 0)
        return None

    def _by_diagonal(
        self, curvature: Array, ridge: Array, B: Array, accuracy: np.ndarray, affordable: float
    ) -> Array | None:
        """None if conjugate gradients need more steps than are `affordable`."""
        if affordable <= self.expected_steps:
            return None
        limit = int(min(MAX_CG_STEPS, affordable + 1))
        scaled = self.diagonal_preconditioner(curvature, ridge, self.plan.diagonal_share)
        solution, steps = self.iterate(curvature, ridge, B, accuracy, limit, scaled)
        self.expected_steps = max(1.5 * steps, self.expected_steps)
        return solution if steps <= affordable else None

    def diagonal_preconditioner(self, curvature: Array, ridge: Array, share: float) -> Operator:
        """Divides by the ridge plus a `share` of H's diagonal.

        With a free bias, the columns count as centred on their means, which takes them apart from
        the bias however far from zero they lie.
        """
        problem, xp, design = self.problem, self.xp, self.design
        squares, *sums = self._product_loss.column_moments(curvature, problem.free_bias)
        if not sums:
            inverse = 1.0 / (ridge + share * squares)
            return lambda R: inverse * R
        of_bias = squares[:, -1:] + ridge[:, -1:]
        means = problem.penalised * sums[0] * (design.bias / of_bias)
        rounding = ROUNDING32 if self._float32_serves else 1e-14
        centred = xp.maximum(squares - means * means * of_bias, rounding * squares)
        unpenalised = 1.0 - problem.penalised
        inverse = 1.0 / (ridge + centred * (share + (1.0 - share) * unpenalised))

        def precondition(R: Array) -> Array:
            scaled = means * -R[:, -1:]
            scaled += R
            scaled *= inverse
            scaled[:, -1] -= design.dots(means, scaled)
            return scaled

        return precondition

    def _by_sample(
        self,
        curvature: Array,
        ridge: Array,
        B: Array,
        accuracy: np.ndarray,
        cost: float,
        affordable: float,
    ) -> Array | None:
        """As `_by_diagonal`. A factor is renewed once its steps have cost as much as it did."""
        if self._factor is None or self._factor_steps > cost:
            self._factor, self._factor_steps = None, 0  # frees the old one first
            self._factor = self._sampled_factor(curvature, ridge)
        fresh, limit = not self._factor_steps, int(min(MAX_CG_STEPS, max(affordable, 20) + 1))
        solution, steps = self.iterate(curvature, ridge, B, accuracy, limit, self._factor)
        if self._float32_matrices and not 0 < steps < limit:
            self._forget_float32_matrices()
            return self._by_sample(curvature, ridge, B, accuracy, cost, affordable)
        self._factor_steps += steps
        self._sampling_pays = not fresh or steps + cost < max(affordable, 20)
        return solution if steps < limit or limit == MAX_CG_STEPS else None

    @cached_property
    def _dither(self) -> Array:
        multiples = np.arange(self.design.n_rows) * 0.6180339887498949
        return self.design.backend.asarray(multiples - np.floor(multiples))

    @cached_property
    def _leverage(self) -> np.ndarray:
        """The sum of a dense host row's shares in the columns' sums of squares."""
        design = self.design
        sizes = design.squares(np.ones((1, design.n_rows)))[0, : design.n_features]
        inverse = 1 / np.maximum(sizes, 1e-300)
        return np.einsum("ij,j,ij->i", design.X, inverse, design.X) + 1 / design.n_rows

    def sampled(self, curvature: np.ndarray, rows: int) -> np.ndarray:
        """A coupled loss's curvature, moved to about so many rows, without bias.

        A row's chance grows with its curvature and its leverage, which keeps rare columns in.
        """
        totals = np.maximum(curvature.sum(axis=0), 1e-300)
        sizes = self._leverage * (totals - np.einsum("ki,ki->i", curvature, curvature) / totals)
        chances = np.clip(sizes * (rows / max(sizes.sum(), 1e-300)), 1e-6, 1.0)
        self._draws += 1
        return curvature * (((self._dither + self._draws * 2**0.5) % 1.0 < chances) / chances)

    def _sampled_factor(self, curvature: Array, ridge: Array) -> Operator:
        design, xp = self._matrix_loss.design, self.xp
        draws = self.loss.own_curvature(curvature)
        # Each row is drawn about as many times as it has units of curvature. Multiples of the
        # golden ratio do the rounding, as random numbers would.
        unit = xp.maximum(xp.sum(draws, axis=1, keepdims=True) / self.plan.sample_rows, 1e-300)
        draws = draws / unit
        draws += self._dither
        H = design.gram(xp.floor(draws))
        H *= unit[..., None]
        # More of a ridge would hide flat directions, and a fit with no penalty would stop early.
        share = 10 * ROUNDING32 if self._float32_matrices else 1e-12
        return design.preconditioner(H, ridge + share * xp.linalg.diagonal(H))

    def iterate(
        self,
        curvature: Array,
        ridge: Array,
        B: Array,
        accuracy: np.ndarray,
        limit: int,
        precondition: Operator,
    ) -> tuple[Array, int]:
        """As `solve`, by at most `limit` steps of conjugate gradients, whose number is returned."""
        problem = self.problem
        loss, self._used_float32 = self._product_loss, self._float32_serves

        def product(V: Array) -> Array:
            image = loss.hessian_times(curvature, V)
            image += ridge * V
            return image

        return conjugate_gradients(
            product,
            lambda R: problem.without_shift(precondition(R)),
            B,
            problem.dots,
            self.design.column,
            accuracy=accuracy,
            max_steps=limit,
            wary=precondition is self._factor,
        )
