"""Newton directions, from a stored Hessian, the rows' products or conjugate gradients, by cost."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ...backends.protocol import Array
from .few_rows import MOST_ROWS, FewRows
from .losses import Logistic
from .problem import Problem

STORED_ENTRIES = 1 << 24  # over all problems of a batch
SLICE_ENTRIES = 1 << 19  # built and factorised at one time
MAX_CG_STEPS = 500
SAMPLE_PER_WEIGHT, SAMPLED_STEPS = 8, 6  # rows in a sampled Hessian, and the steps that it leaves


def _scaled(factors: Array, V: Array) -> Array:
    return factors * V


class Hessian:
    """``X' diag(curvature) X`` for each problem, as the curvature changes from step to step.

    The choice of method rests on counts alone, so that a fit repeats exactly.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem, self.design, self.xp = problem, problem.design, problem.design.xp
        self.loss: Any = problem.loss
        self.coupled = problem.loss.coupled
        self.batch = problem.loss.target.shape[0]
        self.order = self.design.width * (self.batch if self.coupled else 1)
        self.expected_steps = 8.0  # of an iterative solve, from the last one
        self.face_steps_pay = True  # in the L1 subproblems, so far
        # Per slice of the batch: the curvature that was used, its matrix, the largest diagonal.
        self._kept: dict[int, tuple[Array, Array, Array]] = {}
        tall = self.design.n_rows > 3 * SAMPLE_PER_WEIGHT * self.order
        # Under the other losses few rows change, so an exact matrix is cheap to keep up.
        self._samples = tall and self.design.samples_gram and isinstance(self.loss, Logistic)
        unit_ridge = not (problem.free_bias or problem.l1)
        self._rows = FewRows(self.design, self.coupled) if unit_ridge else None

    def _count(self, mask: Array) -> int:
        return int(self.xp.count_nonzero(mask))

    def steps_worth(self, curvature: Array, running: np.ndarray) -> tuple[float, float]:
        """How many iterative steps cost as much as a solve by `stored` matrices, and by rows."""
        design, order = self.design, self.order
        storable = self.problem.count * order**2 <= STORED_ENTRIES
        if storable and design.gram_cost < 6 * design.product_cost and order <= 60:
            return 0.0, np.inf
        counts = design.backend.to_host(self.xp.count_nonzero(curvature, axis=1))
        counts = counts.sum(keepdims=True) if self.coupled else counts[running]
        active = counts.sum() / design.n_rows
        step = 2 * active * design.product_cost + self.batch * (design.n_rows + 20 * design.width)
        step += design.call_cost

        stored = active * design.gram_cost + len(counts) * design.factor_cost(order)
        orders = counts * (0.6 if self.coupled else 1.0)
        if self._rows is None or orders.max() > MOST_ROWS:
            return stored / step if storable else np.inf, np.inf
        # The rows' products serve several steps.
        rows = min(orders.sum(), design.n_rows)
        products = design.row_product_cost * rows * max(rows - len(self._rows), 0.05 * rows) / 4
        by_rows = (
            design.factor_cost(orders).sum() + products + (3 + len(counts) / 4) * design.call_cost
        )
        return stored / step if storable else np.inf, 2 + by_rows / step

    def stored(self, curvature: Array, running: np.ndarray) -> Iterator[tuple[slice, Array, Array]]:
        """Slices of the batch, their matrices, and a ridge that outweighs their rounding errors.

        A slice whose problems have all stopped gets None for both.
        """
        step = self.batch if self.coupled else max(2, SLICE_ENTRIES // self.order**2)
        for start in range(0, self.batch, step):
            part = slice(start, min(start + step, self.batch))
            if not running[part].any():
                self._kept.pop(start, None)
                yield part, None, None
                continue
            gram, peak = self._updated(start, curvature[part, :])
            yield part, gram, 1e-14 * peak

    def _updated(self, key: int, curvature: Array) -> tuple[Array, Array]:
        xp = self.xp
        if self.coupled:
            gram = self._coupled_gram(curvature)
            return gram, xp.linalg.diagonal(gram)
        old = self._kept.pop(key, None)
        # With a piecewise quadratic loss, few rows change between steps.
        if old is not None and self._count(curvature != old[0]) < self._count(curvature != 0) / 2:
            gram = old[1] + self.design.gram(curvature - old[0])
            peak = xp.maximum(old[2], xp.linalg.diagonal(gram))
        else:
            gram = self.design.gram(curvature)
            peak = xp.linalg.diagonal(gram)
        self._kept[key] = curvature, gram, peak
        return gram, peak

    def _coupled_gram(self, curvature: Array) -> Array:
        xp, design = self.xp, self.design
        rows = xp.nonzero(xp.max(curvature, axis=0))[0]
        if 0 < rows.shape[0] < design.n_rows / 3:
            design, curvature = design.take(rows), xp.take(curvature, rows, axis=1)
        shares, lines = self.loss.shares(curvature), []
        for m in range(self.batch):
            own = self.design.column(np.arange(self.batch) == m)
            blocks = design.gram(curvature[m, :] * (own - shares))
            lines.append(xp.reshape(blocks, (self.order, self.design.width)))
        return xp.concat(lines, axis=1)[None, ...]

    def operator(self, curvature: Array) -> Callable[[Array], Array]:
        """The product with a batch of vectors."""
        design = self.design
        if not self.coupled:
            return lambda V: design.normal(curvature, V)
        shares = self.loss.shares(curvature)

        def times(V: Array) -> Array:
            Z = design.forward_where(curvature, V)
            return design.backward(curvature * (Z - self.xp.sum(shares * Z, axis=0)))

        return times

    def diagonal(self, curvature: Array) -> Array:
        if self.coupled:
            curvature = curvature * (1 - self.loss.shares(curvature))
        return self.design.squares(curvature)

    def solve(
        self, curvature: Array, ridge: Array, B: Array, accuracy: np.ndarray, running: np.ndarray
    ) -> Array:
        """Solve ``(H + diag(ridge)) x = b``, at least to a relative residual of `accuracy`.

        B and the result are zero for the problems that are not `running`.
        """
        stored, by_rows = self.steps_worth(curvature, running)
        active = curvature if running.all() else curvature * self.design.column(running)
        if by_rows < stored:
            solution = self._iterated(active, ridge, B, accuracy, by_rows)
            solution = self._through_rows(active, B) if solution is None else solution
            if solution is not None:
                return solution
        if self._samples and 2 * SAMPLED_STEPS < stored < np.inf:
            solution = self._sampled(active, ridge, B, accuracy, stored)
        else:
            solution = self._iterated(active, ridge, B, accuracy, stored)
        if solution is not None:
            return solution
        xp = self.xp
        ridge = xp.broadcast_to(ridge, B.shape)
        parts = []
        for part, gram, rounding in self.stored(curvature, running):
            b = B[part, :]
            if gram is not None:
                ridges = xp.reshape(ridge[part, :], rounding.shape) + rounding
                x = self.design.solve(gram, ridges, xp.reshape(b, rounding.shape))
                b = xp.reshape(x, b.shape)
            parts.append(b)
        return xp.concat(parts)

    def _iterated(
        self, curvature: Array, ridge: Array, B: Array, accuracy: np.ndarray, affordable: float
    ) -> Array | None:
        """None if conjugate gradients need more steps than are `affordable`."""
        if affordable <= self.expected_steps:
            return None
        limit = int(min(MAX_CG_STEPS, affordable + 1))
        solution, steps = self.conjugate_gradients(curvature, ridge, B, accuracy, limit)
        self.expected_steps = max(1.5 * steps, self.expected_steps)
        return solution if steps <= affordable else None

    def _sampled(
        self, curvature: Array, ridge: Array, B: Array, accuracy: np.ndarray, affordable: float
    ) -> Array | None:
        """As `_iterated`, with the Hessian of a sample of the rows to precondition if that pays."""
        design, xp, size = self.design, self.xp, SAMPLE_PER_WEIGHT * self.order
        cost = SAMPLED_STEPS + affordable * size / design.n_rows
        solution = self._iterated(curvature, ridge, B, accuracy, min(cost, affordable))
        if solution is not None:
            return solution
        # A row is drawn whenever the running sum of the curvature passes a mark.
        sums = xp.cumulative_sum(curvature, axis=1, include_initial=True)
        unit = xp.maximum(sums[:, -1:] / size, 1e-300)
        marks = xp.floor(sums / unit)
        gram = design.gram((marks[:, 1:] - marks[:, :-1]) * unit)
        factor = design.factor(gram, ridge + 1e-12 * xp.linalg.diagonal(gram))
        del sums, marks, gram
        limit = int(affordable) + 1
        solution, steps = self.conjugate_gradients(curvature, ridge, B, accuracy, limit, factor)
        self._samples = steps + cost - SAMPLED_STEPS < affordable
        return solution if steps < limit else None

    def _through_rows(self, curvature: Array, B: Array) -> Array | None:
        """None, now and later, if the rows are too many or the curvature so large that it fails."""
        solution = None if self._rows is None else self._rows.solve(curvature, B)
        if solution is not None:
            residual = B - self.operator(curvature)(solution) - solution
            if (self.problem.dots(residual, residual) <= 0.01 * self.problem.dots(B, B)).all():
                return solution
        self._rows = None
        return None

    def conjugate_gradients(
        self,
        curvature: Array,
        ridge: Array,
        B: Array,
        accuracy: np.ndarray,
        limit: int,
        precondition: Callable[[Array], Array] | None = None,
    ) -> tuple[Array, int]:
        """As `solve`, in at most `limit` steps, whose number is returned too."""
        dots, column = self.problem.dots, self.design.column
        times = self.operator(curvature)
        if precondition is None:
            # A blend with the identity does better on sparse text (Hsia, Chiang and Lin, 2018).
            inverse = 1.0 / (ridge + 0.01 * self.diagonal(curvature))
            precondition = functools.partial(_scaled, inverse)
        solution, residual = self.xp.zeros_like(B), B
        direction = precondition(residual)
        size = dots(residual, direction)
        enough = accuracy**2 * size
        for step in range(limit):
            live = size > enough
            if not live.any():
                return solution, step
            image = times(direction) + ridge * direction
            bend = dots(direction, image)
            live &= bend > 0
            length = column(np.where(live, size / bend, 0))
            solution = solution + length * direction
            residual = residual - length * image
            scaled = precondition(residual)
            before, size = size, np.where(live, dots(residual, scaled), 0)
            direction = scaled + column(np.where(live, size / before, 0)) * direction
        return solution, limit
