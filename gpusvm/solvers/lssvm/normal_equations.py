"""Ridge regression on a `Basis`, in passes over chunks of rows.

It minimises ``sum(cost * (y - F coef - b)^2) + coef' P coef``, with ``cost = C w``, by conjugate
gradients on the normal equations. The preconditioner is the same equations over a sample of the
rows; over all of them it is a direct solver. The intercept b is the last row of the unknowns.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...backends.linalg import column_dots
from ...backends.precision import EPS64
from ...backends.protocol import Array
from ...inputs.matrix import InputMatrix
from ..conjugate_gradients import Operator
from .bases import Basis, Centres, Columns, noise
from .krylov import REACH32, REACH64, Budget, krylov, refine
from .panels import LowerPanels, TiledFactor
from .passes import RowPasses, distributed_passes
from .plan import Attempt, LssvmPlan, LssvmSettings
from .system import LssvmSolution, float_type

# Float32 products must promise to leave less than this share of a residual.
MAX_REACH32 = 0.03
# A factor is accurate to three digits if no feature's variance inflation is above this.
MAX_INFLATION = 1e-3 / EPS64


class NormalEquations:
    """`targets` is float64 on the backend; `cost` is on the host, and zero for rows left out."""

    variances: Array  # of the columns, after `prepare`

    def __init__(
        self,
        rows: InputMatrix,
        basis: Basis,
        targets: Array,
        cost: np.ndarray,
        plan: LssvmPlan,
        settings: LssvmSettings,
    ) -> None:
        self.rows, self.basis, self.targets, self.settings = rows, basis, targets, settings
        self.backend, self.xp, self.plan = rows.backend, rows.backend.xp, plan
        self.cost, self._total_cost = self.backend.asarray(cost[:, None]), float(cost.sum())
        self._lengths = self.xp.sqrt(column_dots(targets, self.cost * targets, self.xp))
        self._lengths = self.xp.where(self._lengths > 0, self._lengths, 1.0)
        self.budget = Budget.of(settings.max_iter, basis.size, settings.progress)
        if rows.gathered:
            self.passes = RowPasses(rows, 0, (basis, plan), targets, cost)
            self.passes.progress, self.passes.keeps_rows = settings.progress, True
        else:
            self.passes = distributed_passes(rows, (basis, plan), targets, cost)

    def prepare(self, attempt: Attempt) -> bool:
        """Make the attempt's preconditioner. False if that is beyond the range of float32."""
        self.direct = attempt.method == "normal_cholesky"
        self._factor: TiledFactor | None = None
        if self.direct or attempt.sample_rows:
            return self._make_factor(attempt)
        # Sparse columns get a hundredth of their diagonal, as in LIBLINEAR.
        assert isinstance(self.basis, Columns)
        self._total, mean = self._total_cost, self.basis.mean[:, None]
        self.variances = self.xp.abs(self.passes.squares() / self._total - mean * mean)
        self._diagonal = 1 + 0.01 * self._total * self.variances
        return True

    def _make_factor(self, attempt: Attempt) -> bool:
        """Factor the whitened equations of a sample or all rows, without the intercept."""
        xp, sampled = self.xp, 0 < attempt.sample_rows < self.rows.shape[0]
        share = self._total_cost / attempt.sample_rows if sampled else 0.0
        self._total, sums, panels = self.passes.moments(share, attempt)
        panels[:] = (xp.astype(panel, xp.float64, copy=False) for panel in panels)
        gram, sums = LowerPanels(panels, self.backend), xp.astype(sums, xp.float64)
        self._mean = sums / self._total
        for span, panel in gram.located():
            self.backend.linalg.accumulate(panel, sums[span.start :, :], self._mean[span, :].T, -1)
        if not all(math.isfinite(float(xp.max(xp.abs(panel)))) for panel in panels):
            if attempt.bits == 32:
                return False
            raise ValueError(
                "Sums of squared features overflow on this data. Scale the features, or lower "
                "C, gamma or degree."
            )
        self._factorize(gram, attempt)
        return True

    def _factorize(self, gram: LowerPanels, attempt: Attempt) -> None:
        """Add the penalty to the centred sums of products, and factor them in place."""
        xp, panels = self.xp, gram.shifted(self.basis.signs).panels
        # With a unit diagonal, a large feature's rounding errors do not drown the small features.
        diagonal = xp.concat([xp.linalg.diagonal(panel) for panel in panels])[:, None]
        self._scale = 1 / xp.sqrt(xp.clip(xp.abs(diagonal), 1.0, None))
        self.variances = (diagonal - 1) / self._total
        for span, panel in gram.located():
            panel *= self._scale[span.start :, :]
            panel *= self._scale[span, :].T
        dtype = float_type(attempt.factor_bits, xp)
        panels[:] = (xp.astype(panel, dtype, copy=False) for panel in panels)
        self._factor = TiledFactor.of(gram)

    def _penalty(self, coef: Array) -> Array:
        return self.basis.penalty(coef)

    def factor_is_accurate(self) -> bool:
        """Whether the errors that `assess` measures by the factor can be trusted."""
        factor = self._factor
        if not (factor and self.direct and all(signs is None for signs in factor.signs)):
            return False
        return float(self.xp.max(factor.inverse_diagonal())) < MAX_INFLATION

    def precondition(self, G: Array, signed: bool = False) -> Array:
        """Positive definite unless `signed`."""
        top, last = G[:-1, :], G[-1:, :]
        if self._factor is None:
            return self.xp.concat([top / self._diagonal, last / self._total])
        U = (self.basis.whiten(top) - self._mean * last) * self._scale
        U = self._factor.solve(U, signed) * self._scale
        intercept = last / self._total - self.xp.sum(self._mean * U, axis=0)
        return self.xp.concat([self.basis.unwhiten(U), intercept])

    def _residual(self, unknowns: Array | None, with_targets: bool, dtype: Any) -> Array:
        """One pass: the normal equations' right-hand side if `with_targets`, less their left."""
        top, last = self.passes.error_sums(unknowns, with_targets, dtype)
        if unknowns is not None:
            top = top - self._penalty(unknowns[:-1, :])
        return self.xp.concat([top, last])

    def assess(self, unknowns: Array | None) -> LssvmSolution:
        """The error estimates that of the fitted values, relative to the targets."""
        xp = self.xp
        if unknowns is not None and not math.isfinite(float(xp.max(xp.abs(unknowns)))):
            return LssvmSolution(unknowns, unknowns[-1, :], unknowns, math.inf)
        residual = self._residual(unknowns, True, xp.float64)
        unknowns = xp.zeros_like(residual) if unknowns is None else unknowns
        return LssvmSolution(unknowns, unknowns[-1, :], residual, self._size(residual))

    def _size(self, residual: Array) -> float:
        xp, scaled = self.xp, residual / self._lengths
        return math.sqrt(float(xp.max(xp.abs(column_dots(scaled, self.precondition(scaled), xp)))))

    def start(self, guess: LssvmSolution | None) -> LssvmSolution:
        """A neighbouring problem's solution, if iterations follow and it is better than zeros."""
        if guess is not None and not self.direct:
            start = self.assess(self.xp.concat([guess.coef, guess.intercept[None, :]]))
            if start.error < 1:
                return start
        return self.assess(None)

    def _iterate(self, residual: Array, size: float, dtype: Any, reach: float, tol: float) -> Array:
        def product(V: Array) -> Array:
            return -self._residual(V, False, dtype)

        rhs, definite = residual / self._lengths, self.basis.definite
        steps = krylov(product, self.precondition, rhs, self.backend, definite, euclidean=False)
        step = self.budget.run(steps, size, reach, tol)
        return self.xp.zeros_like(residual) + step * self._lengths

    def correction(self, residual: Array, reach: float) -> Array:
        """The step that leaves the share `reach` of a residual, or less."""
        if not self.direct:
            reach = max(reach, REACH64)
            return self._iterate(residual, self._size(residual), self.xp.float64, reach, 0.0)
        self.budget.spent += 1
        return self.precondition(residual, signed=True)

    def _reach32(self) -> float:
        """The share of a residual that float32 products can be trusted to leave."""
        if not (isinstance(self.basis, Centres) and self.basis.allows_float32):
            return 1.0
        probe = noise(self.basis.size + 1, self.backend)
        gain = math.sqrt(abs(float(self.xp.sum(probe * self.precondition(probe)))))
        return max(0.1 * gain * self.basis.rounding32(self._total_cost), REACH32)

    def solve(self, start: LssvmSolution) -> LssvmSolution:
        """Refine by the factor or by iterations in float32, and then by iterations in float64."""
        tol, corrections = self.settings.tol, list[Operator]()

        def iterating(dtype: Any, reach: float) -> Operator:
            return lambda at: self._iterate(at.residual, at.error, dtype, reach, tol)

        if self.direct:
            # With an exact preconditioner, only rounding error can slow the iterations.
            self.budget.patience = 5
            corrections.append(lambda at: self.correction(at.residual, 0.0))
        elif (reach := self._reach32()) < MAX_REACH32:
            corrections.append(iterating(self.xp.float32, reach))
        for correct in (*corrections, iterating(self.xp.float64, REACH64)):
            start = refine(start, correct, self.assess, tol, self.budget)
        return start

    def finish(self, best: LssvmSolution, solver: str) -> LssvmSolution:
        """Take the intercept out of `coef`, and add any leave-one-out residuals."""
        coef, loo = best.coef[:-1, :], None
        if self.settings.wants_loo and self.direct and self._factor:
            forms = self.passes.forms(self._factor, self._mean, self._scale)
            leverage = self.cost * (self.xp.reshape(forms, (forms.shape[0], -1)) + 1 / self._total)
            loo = (self.targets - self.passes.fitted(coef) - best.intercept) / (1 - leverage)
        return replace(best, coef=coef, n_iter=self.budget.spent, solver=solver, loo_residuals=loo)


def solve_on_centres(
    equations: NormalEquations, attempts: Sequence[Attempt], guess: LssvmSolution | None
) -> LssvmSolution:
    """Make the attempts in turn until one reaches the tolerance."""
    best = None
    for attempt in attempts:
        if equations.budget.begin(attempt.max_iterations) and equations.prepare(attempt):
            best = equations.solve(equations.assess(best.coef) if best else equations.start(guess))
            if best.error <= equations.settings.tol:
                break
    assert best is not None
    return equations.finish(best, "nystrom")
