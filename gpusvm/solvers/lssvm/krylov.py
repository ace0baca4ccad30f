"""Preconditioned Krylov iterations on all columns at once, and refinement around them.

The iterations are generators of ``(solution, error)``; the caller decides when to stop.
`error` is the worst column's residual, in the Euclidean norm or the preconditioner's.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from ...backends.linalg import column_dots, ratio
from ...backends.protocol import Array, Backend
from ..conjugate_gradients import Operator, iterates
from .panels import Progress
from .system import LssvmSolution

Iterates = Iterator[tuple[Array, float]]

# A float32 product cannot reduce a residual much further in one run.
REACH32 = 1e-6
REACH64 = 1e-13


def krylov(
    product: Operator,
    precondition: Operator,
    rhs: Array,
    backend: Backend,
    definite: bool,
    euclidean: bool,
) -> Iterates:
    """Conjugate gradients for a definite system, and otherwise MINRES."""

    def in_range(V: Array) -> Array:  # of float32, in which `product` may work
        peak = float(backend.xp.max(backend.xp.abs(V)))
        return product(V / peak) * peak if 0 < peak < math.inf else V

    method = _conjugate_gradients if definite else _minimal_residuals
    return method(in_range, precondition, rhs, backend, euclidean)


def _conjugate_gradients(
    product: Operator, precondition: Operator, rhs: Array, backend: Backend, euclidean: bool
) -> Iterates:
    """For definite systems, with a preconditioner that may work in float32.

    The Euclidean residuals can rise for a long while, so each iterate is blended with the best
    one so far (minimal residual smoothing).
    """
    xp, solution, residual = backend.xp, 0.0, rhs

    def dots(A: Array, B: Array) -> np.ndarray:
        return backend.to_host(column_dots(A, B, xp))

    for state in iterates(product, precondition, rhs, dots, backend.asarray, flexible=True):
        if not euclidean:
            yield state.solution, math.sqrt(np.abs(state.energy).max())
            continue
        change = state.residual - residual
        share = -ratio(column_dots(residual, change, xp), column_dots(change, change, xp), xp)
        solution = solution + share * (state.solution - solution)
        residual = residual + share * change
        yield solution, math.sqrt(float(xp.max(column_dots(residual, residual, xp))))


def _minimal_residuals(
    product: Operator, precondition: Operator, rhs: Array, backend: Backend, euclidean: bool
) -> Iterates:
    """MINRES (Paige and Saunders, 1975), for any symmetric system and a definite preconditioner."""
    xp = backend.xp

    def normalised(vector: Array) -> tuple[Array, Array, Array]:
        scaled = precondition(vector)
        length = xp.sqrt(xp.abs(column_dots(vector, scaled, xp)))
        inverse = ratio(xp.ones_like(length), length, xp)
        return vector * inverse, scaled * inverse, length

    basis, scaled, remaining = normalised(rhs)
    solution = old_basis = direction = old_direction = xp.zeros_like(rhs)
    residual = rhs
    coupling = sine = old_sine = xp.zeros_like(remaining)
    cosine = old_cosine = xp.ones_like(remaining)
    while True:
        image = product(scaled) - coupling * old_basis
        diagonal = column_dots(scaled, image, xp)
        new_basis, new_scaled, new_coupling = normalised(image - diagonal * basis)
        # Two earlier rotations and a new one keep the Lanczos matrix triangular.
        far, near = old_sine * coupling, cosine * old_cosine * coupling + sine * diagonal
        unrotated = cosine * diagonal - sine * old_cosine * coupling
        pivot = xp.hypot(unrotated, new_coupling)
        old_cosine, old_sine = cosine, sine
        cosine, sine = ratio(unrotated, pivot, xp), ratio(new_coupling, pivot, xp)
        new_direction = ratio(scaled - near * direction - far * old_direction, pivot, xp)
        solution = solution + cosine * remaining * new_direction
        remaining = -sine * remaining
        residual = sine * sine * residual + cosine * remaining * new_basis
        old_basis, basis, scaled, coupling = basis, new_basis, new_scaled, new_coupling
        old_direction, direction = direction, new_direction
        squares = column_dots(residual, residual, xp) if euclidean else remaining * remaining
        yield solution, math.sqrt(float(xp.max(squares)))


@dataclass
class Budget:
    """Counts iterations over all the runs of one solve."""

    limit: float
    progress: Progress | None = None
    # A run has stalled if halving its error takes this many iterations more than all before.
    patience: int = 1000
    spent: int = 0
    exhausted: bool = False  # for the present attempt
    _share: float = math.inf  # where that attempt ends, if before `limit`

    @classmethod
    def of(cls, max_iter: int, unknowns: int, progress: Progress | None) -> Budget:
        return cls(max_iter if max_iter >= 0 else 10 * unknowns + 1000, progress)

    def begin(self, iterations: float) -> bool:
        """Start an attempt that gives up once it expects to need more. False if none are left."""
        self.exhausted, self._share = False, self.spent + iterations
        return not self.spent or self.spent < self.limit

    def run(self, steps: Iterates, start: float, reach: float, tol: float) -> Array:
        """Iterate from the error `start` until it is `tol`, or `reach` times what it was."""
        goal = max(0.7 * tol, reach * start)
        best, least, milestone, reached = 0.0, math.inf, start, 0
        for count, (solution, error) in enumerate(steps, 1):
            self.spent += 1
            if error < least:
                best, least = solution, error
            if error < milestone / 2:
                milestone, reached = error, count
            if self.progress:
                self.progress("residual", error)
            if not goal < error < math.inf or count > 2 * reached + self.patience:
                break
            needed = 0.0
            if self._share < self.limit and count >= max(6, self._share / 5):
                rate = math.log(start / least) / count
                needed = math.log(least / (tol or goal)) / rate if rate > 0 else math.inf
            if self.spent + needed >= min(self.limit, self._share):
                self.exhausted = True
                break
        return best


def refine(
    start: LssvmSolution,
    correct: Callable[[LssvmSolution], Array],
    assess: Callable[[Array], LssvmSolution],
    tol: float,
    budget: Budget,
) -> LssvmSolution:
    """Add corrections until the error is `tol` or stops falling fast; return the best solution."""
    best = start
    while best.error > tol and not budget.exhausted:
        trial = assess(best.coef + correct(best))
        stalled = not trial.error < 0.3 * best.error
        best = trial if trial.error < best.error else best
        if stalled:
            break
    return best
