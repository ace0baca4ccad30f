"""The exact solvers, whose unknowns are the coefficients of the rows.

Each supplies corrections, in float32 if the plan says so. The residual that decides when to stop
is always recomputed in float64.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from ...backends import require_memory
from ...backends.protocol import Array
from ..conjugate_gradients import Operator
from .krylov import (
    REACH32,
    REACH64,
    Budget,
    Estimate,
    conjugate_gradients,
    minimal_residuals,
    ratio,
    refine,
)
from .panels import LowerPanels, TiledFactor, panel_bytes
from .plan import Attempt, LssvmOptions
from .preconditioner import LowRankPreconditioner
from .system import LOCAL_KERNELS, DualSystem, LssvmSolution, float_type, is_definite


class Bordered:
    """From a solver of ``H z = r``, one of ``H z + b = r`` with ``sum(z) = 0``."""

    def __init__(self, solve: Operator, system: DualSystem) -> None:
        self._solve, self._xp = solve, system.backend.xp
        self._along = solve(self._xp.ones_like(system.targets[:, :1]))
        self._share = ratio(self._along, self._xp.sum(self._along, axis=0), self._xp)

    def __call__(self, R: Array) -> Array:
        Z = self._solve(R)
        Z = Z - self._share * self._xp.sum(Z, axis=0)
        # The first subtraction may cancel many digits.
        return Z - self._share * self._xp.sum(Z, axis=0)

    def diagonal(self, unbordered: Array) -> Array:
        """This operator's diagonal, given that of ``inv(H)``."""
        return unbordered[:, None] - self._along * self._share


def solve_dual(
    system: DualSystem, attempts: Sequence[Attempt], options: LssvmOptions
) -> LssvmSolution:
    """Make the attempts in turn until one reaches the tolerance, and return the best solution."""
    budget = Budget.of(options.max_iter, system.K.n, options.progress)
    H: LowerPanels | None = None  # only one stored matrix is ever alive
    iterated: Estimate | None = None
    solutions = []
    for attempt in attempts:
        dtype, factors = float_type(attempt.bits, system.backend.xp), attempt.method == "cholesky"
        if not (factors or budget.begin(attempt.max_iterations)):
            continue
        if attempt.method == "cg" or (H and H.panels[0].dtype != dtype):
            H = None
        if attempt.method != "cg":
            H = H or _store(system, attempt.bits)
        if H and factors:
            solutions.append(_factor(system, H, attempt, options))
            H = None
        else:
            iterated = _iterate(system, H, attempt, iterated, options.tol, budget)
            solutions.append(LssvmSolution.of(iterated, budget.spent, attempt.method))
        if solutions[-1].error <= options.tol:
            break
    return min(reversed(solutions), key=lambda each: each.error)


def _store(system: DualSystem, bits: int) -> LowerPanels:
    backend, n = system.backend, system.K.n
    require_memory(
        backend,
        panel_bytes(n, bits // 8, backend.linalg.tile),
        f"The kernel matrix of {n:,} rows",
        "Use solver='cg', which does not store it but has no leave-one-out residuals, "
        "or set n_centers.",
    )
    return system.panels(float_type(bits, backend.xp))


def _factor(
    system: DualSystem, H: LowerPanels, attempt: Attempt, options: LssvmOptions
) -> LssvmSolution:
    """Overwrites H."""
    backend, product = system.backend, None
    if attempt.keep_copy:
        copies = [backend.linalg.copy(panel, panel.dtype) for panel in H.panels]
        product = LowerPanels(copies, backend).__matmul__
    if system.K.kernel.name in LOCAL_KERNELS and len(H.panels) > 1:
        # As sum(a) = 0, a constant changes no solution. It keeps out slow denormal numbers.
        for panel in H.panels:
            panel += 2.0**-12
    factor = TiledFactor(H)
    for share in factor.steps():
        if options.progress:
            options.progress("factored", share)
    solve, budget = Bordered(factor.solve, system), Budget(math.inf)

    def correct(estimate: Estimate) -> Array:
        budget.spent += 1
        return solve(estimate.residual / estimate.error) * estimate.error

    best = refine(
        system.start(), correct, lambda coef: system.assess(coef, product), options.tol, budget
    )
    loo_residuals = None
    if options.leave_one_out:
        loo_residuals = best.coef / solve.diagonal(factor.inverse_diagonal())
    return LssvmSolution.of(best, budget.spent, "cholesky", loo_residuals)


def _iterate(
    system: DualSystem,
    H: LowerPanels | None,
    attempt: Attempt,
    start: Estimate | None,
    tol: float,
    budget: Budget,
) -> Estimate:
    """Iterate within the plane ``sum(a) = 0``, so that the border costs no extra column."""
    xp, K, single = system.backend.xp, system.K, attempt.bits == 32
    dtype = float_type(attempt.bits, xp)

    def product(V: Array) -> Array:
        if H is None:
            return system.product(V, dtype)
        return xp.astype(H @ xp.astype(V, dtype, copy=False), xp.float64, copy=False)

    def centred_product(V: Array) -> Array:
        size = float(xp.max(xp.abs(V)))
        if not 0 < size < math.inf:
            return V
        image = product(V / size) * size
        return image - xp.mean(image, axis=0)

    if attempt.rank:
        precondition = Bordered(LowRankPreconditioner(system, attempt, budget.progress), system)
    else:
        diagonal = (xp.abs(K.diagonal()) + system.ridge)[:, None]
        precondition = Bordered(lambda R: R / diagonal, system)
    method: Callable[..., Any] = conjugate_gradients if is_definite(K.kernel) else minimal_residuals

    def correct(estimate: Estimate) -> Array:
        iterates = method(centred_product, precondition, estimate.residual, system.backend, True)
        return budget.run(iterates, estimate.error, REACH32 if single else REACH64, tol)

    exact = None if single or H is None else product
    start = start or system.warm_start(exact)
    return refine(start, correct, lambda coef: system.assess(coef, exact), tol, budget)
