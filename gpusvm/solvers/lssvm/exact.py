"""The exact solvers, and the choice between them.

Each one supplies corrections, in float32 if that may work. The residual that decides when to stop
is always recomputed in float64, and a solver that stalls in float32 starts again in float64.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from ...backends import is_sparse, require_memory
from ...backends.protocol import Array
from .krylov import (
    REACH32,
    REACH64,
    Budget,
    Estimate,
    Operator,
    Progress,
    conjugate_gradients,
    minimal_residuals,
    ratio,
    refine,
)
from .lowrank import LowRank
from .system import LOCAL_KERNELS, System, is_definite
from .triangle import Factor, Triangle, triangle_bytes

# Up to this many tiles a side, a float64 factor is about as fast as anything else.
SMALL_TILES = 3
# Up to this many, leave-one-out values from a factor cost less than five more iterative fits.
LOO_TILES = 16
# Above this `entry_cost`, computing the kernel matrix again costs more than keeping it in float64.
COSTLY_ENTRY = 500.0
EASY_ITERATIONS = 250


@dataclass(frozen=True)
class Solution:
    """`error` is the worst column's relative residual, recomputed in float64."""

    coef: Array  # (n, outputs)
    intercept: Array
    error: float
    n_iter: int
    solver: str
    loo_residuals: Array | None = None


@dataclass(frozen=True)
class Settings:
    tol: float = 1e-6
    solver: str = "auto"
    max_iter: int = -1
    # "exact": required, from a float64 factor. "cheap": from any factor, if there is one.
    leave_one_out: str | None = None
    progress: Progress | None = None

    def budget(self, unknowns: int) -> Budget:
        return Budget(self.max_iter if self.max_iter >= 0 else 10 * unknowns + 1000, self.progress)


class Bordered:
    """From a solver of ``H z = r``, one of ``H z + b = r`` with ``sum(z) = 0``."""

    def __init__(self, solve: Operator, system: System) -> None:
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


def solve_exactly(system: System, settings: Settings) -> Solution:
    """Solve the bordered system by `settings.solver`; "auto" goes by size, kernel and memory."""
    xp, n = system.backend.xp, system.K.n
    linalg, K = system.backend.linalg, system.K
    # With very wide rows, the factor takes no longer than the matrix itself.
    wide = K.entry_cost > n and not is_sparse(K.X) and 16 * n * n < linalg.workspace
    small = n <= SMALL_TILES * linalg.tile or wide
    solver = "cholesky" if small and settings.solver == "auto" else settings.solver
    if settings.leave_one_out == "exact":
        return _factor_and_refine(system, settings, [xp.float64])
    single = not (small and solver == "cholesky") and system.suits_float32()
    dtypes = [xp.float32, xp.float64] if single else [xp.float64]
    if solver == "cholesky":
        return _factor_and_refine(system, settings, dtypes)
    if solver == "auto":
        return _choose(system, settings, dtypes)
    stored = solver == "stored_cg"
    return _iterate(system, settings, _iteration_dtypes(system, dtypes, stored), stored)[0]


def _choose(system: System, settings: Settings, dtypes: list[Any]) -> Solution:
    """Iterate for as long as that promises to be cheaper than a factor that fits in memory."""
    backend, K = system.backend, system.K
    room = 0.8 * backend.free_memory()
    fitting = [dtype for dtype in dtypes if _bytes(system, dtype) < room]
    if not fitting:
        return _iterate(system, settings, dtypes, False)[0]
    # Storing the matrix takes as long as about twenty products with it.
    stored = _free_cost(system) > 3 * _stored_cost(system) and (
        _bytes(system, dtypes[0]) <= backend.linalg.workspace or K.entry_cost > COSTLY_ENTRY
    )
    dtype = _iteration_dtypes(system, dtypes, stored)[0]
    stored = stored and dtype in fitting
    # A forecast can be wrong, so it has to promise a clear gain.
    limit = 0.25 * K.n**3 / (_stored_cost(system) if stored else _free_cost(system))
    kept: list[Triangle] = []
    if limit >= 8 and not (settings.leave_one_out and K.n <= LOO_TILES * backend.linalg.tile):
        budget = settings.budget(K.n)
        budget = replace(budget, limit=min(budget.limit, limit), forecast=True)
        solution, kept = _iterate(system, settings, [dtype], stored, budget)
        if solution.error <= settings.tol:
            return solution
    solution = _factor_and_refine(system, settings, fitting, kept)
    if solution.error > settings.tol and backend.xp.float64 not in fitting:
        return _iterate(system, settings, [backend.xp.float64], False)[0]
    return solution


def _iteration_dtypes(system: System, dtypes: list[Any], stored: bool) -> list[Any]:
    """A stored float64 matrix serves the final check too, which saves computing it again."""
    return dtypes[-1:] if stored and system.K.entry_cost > COSTLY_ENTRY else dtypes


def _bytes(system: System, dtype: Any) -> int:
    return triangle_bytes(system.K.n, system.backend.xp.finfo(dtype).bits // 8, system.backend)


def _free_cost(system: System) -> float:
    return system.K.product_cost(system.targets.shape[1])


def _stored_cost(system: System) -> float:
    """The work of one product with the stored matrix, in the units of `entry_cost`."""
    outputs = system.targets.shape[1]
    return system.K.n**2 * min(20.0 + 5.5 * outputs, 120.0 + 2 * outputs)


def _store(system: System, dtype: Any) -> Triangle:
    require_memory(
        system.backend,
        _bytes(system, dtype),
        f"The kernel matrix of {system.K.n:,} rows",
        "Use solver='cg', which does not store it but has no leave-one-out residuals, "
        "or set n_centers.",
    )
    return system.triangle(dtype)


def _factor_and_refine(
    system: System, settings: Settings, dtypes: list[Any], kept: list[Triangle] | None = None
) -> Solution:
    """`kept` may hold the matrix already; it is emptied, so that only one is ever alive."""
    if kept and kept[0].panels[0].dtype != dtypes[0]:
        kept.clear()
    for dtype in dtypes:
        solution = _factor(system, settings, kept.pop() if kept else _store(system, dtype))
        if solution.error <= settings.tol:
            break
    return solution


def _factor(system: System, settings: Settings, H: Triangle) -> Solution:
    backend, K, product = system.backend, system.K, None
    costly = K.product_cost(1) > COSTLY_ENTRY * K.n**2 and 16 * K.n**2 < backend.linalg.workspace
    if costly and H.panels[0].dtype == backend.xp.float64:
        # A copy for the final check saves computing the matrix again.
        copies = [backend.linalg.copy(panel, panel.dtype) for panel in H.panels]
        product = Triangle(copies, backend).__matmul__
    if system.K.kernel.name in LOCAL_KERNELS and len(H.panels) > 1:
        # As sum(a) = 0, a constant changes no solution. It keeps out slow denormal numbers.
        for panel in H.panels:
            panel += 2.0**-12
    factor = Factor(H)
    for share in factor.steps():
        if settings.progress:
            settings.progress("factored", share)
    solve, budget = Bordered(factor.solve, system), Budget(math.inf)

    def correct(estimate: Estimate) -> Array:
        budget.spent += 1
        return solve(estimate.residual / estimate.error) * estimate.error

    best = refine(
        system.start(), correct, lambda coef: system.assess(coef, product), settings.tol, budget
    )
    loo_residuals = None
    if settings.leave_one_out:
        loo_residuals = best.coef / solve.diagonal(factor.inverse_diagonal())
    return Solution(best.coef, best.intercept, best.error, budget.spent, "cholesky", loo_residuals)


def _iterate(
    system: System,
    settings: Settings,
    dtypes: list[Any],
    stored: bool,
    budget: Budget | None = None,
) -> tuple[Solution, list[Triangle]]:
    """The solution, and the matrix if it was stored."""
    budget = budget or settings.budget(system.K.n)
    best = None
    kept: list[Triangle] = []
    for dtype in dtypes:
        kept.clear()
        if stored:
            kept.append(_store(system, dtype))
        best = _krylov(system, best, dtype, kept[0] if stored else None, settings.tol, budget)
        if best.error <= settings.tol or budget.exhausted:
            break
    assert best is not None
    name = "stored_cg" if stored else "cg"
    return Solution(best.coef, best.intercept, best.error, budget.spent, name), kept


def _krylov(
    system: System,
    start: Estimate | None,
    dtype: Any,
    H: Triangle | None,
    tol: float,
    budget: Budget,
    approximate: Operator | None = None,
) -> Estimate:
    """Iterate within the plane ``sum(a) = 0``, so that the border costs no extra column.

    `approximate` is a preconditioner for H, in place of the low-rank one.
    """
    xp, K = system.backend.xp, system.K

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

    cost = _free_cost(system) if H is None else _stored_cost(system)
    precondition = Bordered(approximate or LowRank(system, dtype, cost, budget.progress), system)
    method: Callable[..., Any] = conjugate_gradients if is_definite(K.kernel) else minimal_residuals
    single = dtype == xp.float32

    def correct(estimate: Estimate) -> Array:
        iterates = method(centred_product, precondition, estimate.residual, system.backend, True)
        return budget.run(iterates, estimate.error, REACH32 if single else REACH64, tol)

    exact = None if single or H is None else product
    start = start or system.warm_start(exact)
    return refine(start, correct, lambda coef: system.assess(coef, exact), tol, budget)


def solve_if_easy(system: System, settings: Settings) -> Solution:
    """A few iterations under the linear kernel on sparse rows, with the diagonal to precondition.

    With more columns than rows, these have shorter vectors than the primal's.
    """
    K, xp, budget = system.K, system.backend.xp, settings.budget(system.K.n)
    budget = replace(budget, limit=min(budget.limit, EASY_ITERATIONS), forecast=True)
    diagonal = (K.squared_norms + system.ridge)[:, None]
    best = _krylov(system, None, xp.float64, None, settings.tol, budget, lambda R: R / diagonal)
    return Solution(best.coef, best.intercept, best.error, budget.spent, "primal")
