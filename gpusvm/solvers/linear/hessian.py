"""Newton directions, from a stored Hessian, the rows' products or conjugate gradients, by cost."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ...backends.protocol import Array
from .problem import Problem

STORED_ENTRIES = 1 << 24  # over all problems of a batch
SLICE_ENTRIES = 1 << 19  # built and factorised at one time
MAX_CG_STEPS = 500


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
        # Per slice of the batch: the curvature that was used, its matrix, the largest diagonal.
        self._kept: dict[int, tuple[Array, Array, Array]] = {}
        n_rows = self.design.n_rows
        few_rows = n_rows < self.design.width and self.batch * n_rows**2 <= STORED_ENTRIES
        self._by_rows = few_rows and not (self.coupled or problem.free_bias or problem.l1)
        self._steps_taken = 0
        self._row_products: Array | None = None

    def _count(self, mask: Array) -> int:
        return int(self.xp.count_nonzero(mask))

    def steps_worth_storing(self, curvature: Array, running: np.ndarray) -> float:
        """The number of iterative steps that cost as much as building and factorising."""
        design = self.design
        if self.problem.count * self.order**2 > STORED_ENTRIES:
            return np.inf
        if design.gram_cost < 6 * design.product_cost and self.order <= 200:
            return 0.0
        active = self._count(curvature != 0) / design.n_rows
        factorise = design.flop_cost * running.sum() * (self.order + 200) * self.order**2 / 2
        step = 2 * active * design.product_cost + self.batch * (design.n_rows + 20 * design.width)
        return (active * design.gram_cost + factorise) / (step + design.call_cost)

    def stored(self, curvature: Array, running: np.ndarray) -> Iterator[tuple[slice, Array, Array]]:
        """Slices of the batch, their matrices, and a ridge that outweighs their rounding errors.

        A slice whose problems have all stopped gets None for both.
        """
        step = self.batch if self.coupled else max(1, SLICE_ENTRIES // self.order**2)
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
        xp, shares = self.xp, self.loss.shares(curvature)
        lines = []
        for m in range(self.batch):
            own = self.design.column(np.arange(self.batch) == m)
            blocks = self.design.gram(curvature[m, :] * (own - shares))
            lines.append(xp.reshape(blocks, (self.order, self.design.width)))
        return xp.concat(lines, axis=1)[None, ...]

    def operator(self, curvature: Array) -> tuple[Callable[[Array], Array], Array]:
        """The product with a batch of vectors, and the diagonal."""
        design = self.design
        if not self.coupled:
            return lambda V: design.normal(curvature, V), design.squares(curvature)
        shares = self.loss.shares(curvature)

        def times(V: Array) -> Array:
            Z = design.forward_where(curvature, V)
            return design.backward(curvature * (Z - self.xp.sum(shares * Z, axis=0)))

        return times, design.squares(curvature * (1 - shares))

    def solve(
        self, curvature: Array, ridge: Array, B: Array, accuracy: np.ndarray, running: np.ndarray
    ) -> Array:
        """Solve ``(H + diag(ridge)) x = b``, at least to a relative residual of `accuracy`.

        B and the result are zero for the problems that are not `running`.
        """
        if self._rows_pay(running):
            solution = self._through_rows(curvature, B)
            residual = B - self.design.normal(curvature, solution) - solution
            dots = self.problem.dots
            # Rounding swamps it where the curvature is extreme.
            if (dots(residual, residual) <= 0.01 * dots(B, B)).all():
                return solution
        affordable = self.steps_worth_storing(curvature, running)
        if affordable > self.expected_steps:
            active = curvature if running.all() else curvature * self.design.column(running)
            limit = int(min(MAX_CG_STEPS, affordable + 1))
            solution, steps = self.conjugate_gradients(active, ridge, B, accuracy, limit)
            self.expected_steps = max(1.5 * steps, self.expected_steps)
            self._steps_taken += steps
            if steps <= affordable:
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

    def _rows_pay(self, running: np.ndarray) -> bool:
        """Whether iterating has cost as much as ``X X'`` would, and costs more than its factor."""
        design = self.design
        if not self._by_rows or self._steps_taken * self.batch < design.n_rows:
            return False
        step = 2 * running.sum() * design.product_cost + design.call_cost
        factorise = self.batch * design.n_rows**2 * (design.flop_cost * design.n_rows / 2 + 10)
        return factorise < self.expected_steps * step

    def _through_rows(self, curvature: Array, B: Array) -> Array:
        """For a unit ridge, ``b - X' S inv(I + S X X' S) S X b`` with ``S^2 = diag(curvature)``."""
        design, xp, n_rows = self.design, self.xp, self.design.n_rows
        if self._row_products is None:
            step, rows = max(1, SLICE_ENTRIES // design.width), np.arange(n_rows)
            units = (
                design.backend.asarray(1.0 * (rows[i : i + step, None] == rows))
                for i in rows[::step]
            )
            self._row_products = xp.concat([design.forward(design.backward(U)) for U in units])
        roots = xp.sqrt(curvature)
        gram = roots[:, :, None] * self._row_products * roots[:, None, :]
        ridge = 1.0 + 1e-15 * xp.linalg.diagonal(gram)
        return B - design.backward(roots * design.solve(gram, ridge, roots * design.forward(B)))

    def conjugate_gradients(
        self, curvature: Array, ridge: Array, B: Array, accuracy: np.ndarray, limit: int
    ) -> tuple[Array, int]:
        """As `solve`, in at most `limit` steps, whose number is returned too."""
        dots, column = self.problem.dots, self.design.column
        times, diagonal = self.operator(curvature)
        # A blend with the identity does better on sparse text (Hsia, Chiang and Lin, 2018).
        inverse = 1.0 / (ridge + 0.01 * diagonal)
        solution, residual = self.xp.zeros_like(B), B
        direction = inverse * residual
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
            scaled = inverse * residual
            before, size = size, np.where(live, dots(residual, scaled), 0)
            direction = scaled + column(np.where(live, size / before, 0)) * direction
        return solution, limit
