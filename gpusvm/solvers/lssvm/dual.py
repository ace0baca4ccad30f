"""The exact solvers, whose unknowns are the coefficients of the rows.

Each supplies corrections, in float32 if the plan says so. The residual that decides when to stop
is always recomputed in float64.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from ...backends.arrays import FLOAT64
from ...backends.linalg import ratio
from ...backends.protocol import Array
from ..conjugate_gradients import Operator
from .krylov import REACH32, REACH64, Budget, krylov, refine
from .panels import TiledFactor
from .plan import Attempt, LssvmSettings, checks_in_pairs
from .preconditioner import preconditioner
from .system import LOCAL_KERNELS, DualSystem, LssvmSolution, is_definite


class Bordered:
    """From a solver of ``H z = r``, one of ``H z + b = r`` with ``sum(z) = 0``.

    The solver returns a new array.
    """

    def __init__(self, solve: Operator, system: DualSystem) -> None:
        self._solve, self._xp, self._backend = solve, system.backend.xp, system.backend
        self._along = solve(self._xp.ones_like(system.targets[:, :1]))
        self._share = ratio(self._along, self._xp.sum(self._along, axis=0), self._xp)

    def __call__(self, R: Array) -> Array:
        Z = self._backend.contiguous(self._solve(R), FLOAT64)
        for _ in range(2):  # the first subtraction may cancel many digits
            sums = self._xp.sum(Z, axis=0, keepdims=True)
            self._backend.linalg.accumulate(Z, self._share, sums, -1.0)
        return Z

    def diagonal(self, unbordered: Array) -> Array:
        """This operator's diagonal, given that of ``inv(H)``."""
        return unbordered[:, None] - self._along * self._share


def solve_dual(
    system: DualSystem, attempts: Sequence[Attempt], settings: LssvmSettings
) -> LssvmSolution:
    """Make the attempts in turn until one reaches the tolerance, and return the best solution."""
    budget = Budget.of(settings.max_iter, system.K.n, settings.progress)
    solutions, iterated = [], None
    if checks_in_pairs(
        attempts[0], system.K.kernel, system.backend.slow_float64, settings.wants_loo
    ):
        system = system.with_slack(settings.tol)
    for attempt in attempts:
        if attempt.method != "cholesky" and not budget.begin(attempt.max_iterations):
            continue
        system.store(attempt.stored_bits)
        if attempt.method == "cholesky":
            solutions.append(_factor(system, attempt, settings))
        else:
            iterated = _iterate(system, attempt, iterated, settings.tol, budget)
            solutions.append(iterated)
        if solutions[-1].error <= settings.tol:
            break
    return min(reversed(solutions), key=lambda each: each.error)


def _factor(system: DualSystem, attempt: Attempt, settings: LssvmSettings) -> LssvmSolution:
    if attempt.keep_float64 and attempt.bits == 64:
        H = system.stored[64].copy(system.backend.xp.float64)
    else:
        H = system.stored.pop(attempt.bits)
    if system.K.kernel.name in LOCAL_KERNELS and len(H.panels) > 1:
        # As sum(a) = 0, a constant changes no solution. It keeps out slow denormal numbers.
        for panel in H.panels:
            panel += 2.0**-12
    factor = TiledFactor.of(H, settings.progress)
    diagonal = factor.inverse_diagonal() if settings.wants_loo else None
    return solve_by_factor(system, factor.solve, diagonal, settings.tol)


def solve_by_factor(
    system: DualSystem, solve: Operator, diagonal: Array | None, tol: float
) -> LssvmSolution:
    """`solve` is close to ``inv(H)``, whose `diagonal` gives the leave-one-out residuals."""
    bordered, budget = Bordered(solve, system), Budget(math.inf)

    def correct(at: LssvmSolution) -> Array:
        budget.spent += 1
        step = bordered(at.residual / at.error)
        step *= at.error
        return step

    best = refine(system.zeros(), correct, system.assess, tol, budget)
    loo = None if diagonal is None else best.coef / bordered.diagonal(diagonal)
    return replace(best, n_iter=budget.spent, solver="cholesky", loo_residuals=loo)


def _iterate(
    system: DualSystem, attempt: Attempt, start: LssvmSolution | None, tol: float, budget: Budget
) -> LssvmSolution:
    """Iterate within the plane ``sum(a) = 0``, so that the border costs no extra column."""
    backend, definite = system.backend, is_definite(system.K.kernel)
    precondition = Bordered(preconditioner(system, attempt, budget.progress), system)

    def product(V: Array) -> Array:
        image = system.product(V, attempt.bits)
        return image - backend.xp.mean(image, axis=0)

    def correct(at: LssvmSolution) -> Array:
        steps = krylov(product, precondition, at.residual, backend, definite, euclidean=True)
        return budget.run(steps, at.error, REACH32 if attempt.bits == 32 else REACH64, tol)

    best = refine(start or system.warm_start(), correct, system.assess, tol, budget)
    return replace(best, n_iter=budget.spent, solver=attempt.method)
