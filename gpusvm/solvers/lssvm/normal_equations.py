"""Ridge regression on a `Basis`, in passes over chunks of rows.

It minimises ``sum(cost * (y - F coef - b)^2) + coef' P coef``, with ``cost = C w``, by conjugate
gradients on the normal equations. The preconditioner is the same equations over a sample of the
rows; over all of them it is a direct solver. The intercept b is the last row of the unknowns.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np

from ...backends import is_sparse, times
from ...backends.linalg import column_dots
from ...backends.precision import EPS64
from ...backends.protocol import Array, Matrix
from ...inputs.matrix import InputMatrix
from ..conjugate_gradients import Operator
from .bases import Basis, Centres, Columns
from .krylov import (
    REACH32,
    REACH64,
    Budget,
    Estimate,
    conjugate_gradients,
    minimal_residuals,
    refine,
)
from .panels import LowerPanels, TiledFactor, add_to_diagonal, panel_width, spans
from .plan import Attempt, LssvmOptions
from .system import LssvmSolution, float_type

# Float32 products must promise to leave less than this share of a residual.
MAX_REACH32 = 0.03
# A factor is accurate to three digits if no feature's variance inflation is above this.
MAX_INFLATION = 1e-3 / EPS64


class NormalEquations:
    """`targets` is float64 on the backend; `cost` is on the host, and zero for rows left out.

    Only `moments`, `squares`, `error_sums`, `fitted` and `forms` read the rows. They hold up to a
    quarter of `workspace` bytes.
    """

    variances: Array  # of the columns, once `factor` or `use_diagonal` has run
    keeps_rows = True  # prepared, if they make a single chunk
    first_row = 0  # where these rows begin, if they are a part of a problem's

    def __init__(
        self,
        rows: InputMatrix,
        basis: Basis,
        targets: Array,
        cost: np.ndarray,
        workspace: int,
        options: LssvmOptions,
    ) -> None:
        self.rows, self.basis, self.targets, self.options = rows, basis, targets, options
        self._workspace = workspace
        self.backend, self.xp = rows.backend, rows.backend.xp
        self._host_cost, self.cost = cost, self.backend.asarray(cost[:, None])
        self._lengths = self.xp.sqrt(column_dots(targets, self.cost * targets, self.xp))
        self._lengths = self.xp.where(self._lengths > 0, self._lengths, 1.0)
        self._only_chunk: dict[Any, Matrix] = {}
        self._factor: TiledFactor | None = None
        self.direct = False
        self.budget = Budget.of(options.max_iter, basis.size, options.progress)

    def chunks(self, dtype: Any) -> Iterator[tuple[slice, Matrix]]:
        n_rows = self.rows.shape[0]
        if dtype in self._only_chunk:
            yield slice(0, n_rows), self._only_chunk[dtype]
            return
        for start, X in self.rows.chunks(self._chunk_rows()):
            X = self.basis.prepare(X, dtype)
            if X.shape[0] == n_rows and self.keeps_rows:
                self._only_chunk[dtype] = X
            yield slice(start, start + X.shape[0]), X

    def _chunk_rows(self) -> int:
        entries = self._workspace // 128
        if isinstance(self.basis, Centres) and self.basis.K.given:
            return max(1, entries // max(self.rows.shape[1], self.basis.size))
        if self.rows.sparse and isinstance(self.basis, Columns):
            return self.rows.shape[0]
        return max(1, entries // (64 + (0 if self.rows.sparse else self.rows.shape[1])))

    def _blocks(self, X: Matrix) -> Iterator[tuple[slice, Array]]:
        """The whitened features of a few rows at a time."""
        step = max(1, self._workspace // 256 // self.basis.size)
        for span in spans(X.shape[0], step):
            yield span, self.basis.whitened(X[span] if is_sparse(X) else X[span, :])

    def _sample(self, share: float, dtype: Any) -> Iterator[tuple[Matrix, np.ndarray]]:
        """Rows and their weights: one row for each `share` of the cost, or all if that is zero."""
        cost = self._host_cost
        if not share:
            yield from ((X, cost[span]) for span, X in self.chunks(self.xp.float64))
            return
        random = np.random.Generator(np.random.PCG64(0).advance(self.first_row))
        drawn = np.flatnonzero(random.random(len(cost)) < np.minimum(cost / share, 1.0))
        for span in spans(len(drawn), self._chunk_rows()):
            X = self.basis.prepare(self.rows.take(drawn[span]), dtype)
            yield X, np.maximum(cost[drawn[span]], share)

    def moments(
        self, share: float, attempt: Attempt, width: int
    ) -> tuple[float, Array, list[Array]]:
        """A sample's weight, the sums of its whitened features, and panels of their products."""
        backend, xp, linalg, size = self.backend, self.xp, self.backend.linalg, self.basis.size
        dtype = float_type(attempt.bits, xp)
        # A Dask worker may have another device than the one that the plan was made for.
        compiled = attempt.compiled_gram and backend.on_host

        def zeros(*shape: int) -> Array:
            return xp.zeros(shape, dtype=dtype, device=backend.device)

        panels = [zeros(size - span.start, span.stop - span.start) for span in spans(size, width)]
        gram, sums, total, done = LowerPanels(panels, backend), zeros(size, 1), 0.0, 0
        for X, weight in self._sample(share, dtype):
            total += float(weight.sum())
            if compiled and (found := cast(Columns, self.basis).moments(X, weight)):
                sums += found[0][:, None]
                for span, panel in gram.located():
                    panel += found[1][span.start :, span]
                continue
            roots = backend.asarray(np.sqrt(weight), dtype)
            for part, F in self._blocks(X):
                F = xp.astype(F, dtype, copy=False)
                F *= roots[part]
                linalg.accumulate(sums, F, roots[part][:, None])
                for span, panel in gram.located():
                    linalg.accumulate(panel, F[span.start :, :], F[span, :].T)
                done += F.shape[1]
                if self.options.progress:
                    self.options.progress("rows", done)
        return total, sums, panels

    def factor(self, attempt: Attempt) -> None:
        """Factor the whitened equations of a sample or all rows, without the intercept."""
        backend, xp, linalg = self.backend, self.xp, self.backend.linalg
        self.direct, self._factor = attempt.method == "normal_cholesky", None
        share = 0.0 if self.direct else float(self._host_cost.sum()) / attempt.sample_rows
        width = panel_width(self.basis.size, linalg.tile)
        self._total, sums, panels = self.moments(share, attempt, width)
        panels[:] = (xp.astype(panel, xp.float64, copy=False) for panel in panels)
        gram, sums = LowerPanels(panels, backend), xp.astype(sums, xp.float64)
        self._mean = sums / self._total
        for span, panel in gram.located():
            linalg.accumulate(panel, sums[span.start :, :], self._mean[span, :].T, -1.0)
            add_to_diagonal(panel, self.basis.signs[span], xp)
            if not math.isfinite(float(xp.max(xp.abs(panel)))):
                raise ValueError(
                    "Sums of squared features overflow on this data. Scale the features, or lower "
                    "C, gamma or degree."
                )
        # With a unit diagonal, a large feature's rounding errors do not drown the small features.
        diagonal = xp.concat([xp.linalg.diagonal(panel) for panel in gram.panels])
        self._scale = 1 / xp.sqrt(xp.clip(xp.abs(diagonal), 1.0, None))[:, None]
        self.variances = (diagonal[:, None] - 1) / self._total
        for span, panel in gram.located():
            panel *= self._scale[span.start :, :]
            panel *= self._scale[span, :].T
        self._factor = TiledFactor.of(gram)

    def factor_is_accurate(self) -> bool:
        """Whether the errors that `assess` measures by the factor can be trusted."""
        factor = self._factor
        if not (factor and self.direct and factor.is_cholesky):
            return False
        return float(self.xp.max(factor.inverse_diagonal())) < MAX_INFLATION

    def use_diagonal(self) -> None:
        """Precondition sparse columns by a hundredth of their diagonal, as LIBLINEAR does."""
        assert isinstance(self.basis, Columns)
        self._total = float(self._host_cost.sum())
        self.variances = self.xp.abs(self.squares() / self._total - self.basis.mean[:, None] ** 2)
        self._diagonal = 1 + 0.01 * self._total * self.variances

    def squares(self) -> Array:
        return sum(
            times(X.multiply(X).T, self.cost[span, :]) for span, X in self.chunks(self.xp.float64)
        )

    def precondition(self, G: Array, signed: bool = False) -> Array:
        """Positive definite unless `signed`."""
        top, last = G[:-1, :], G[-1:, :]
        if self._factor is None:
            return self.xp.concat([top / self._diagonal, last / self._total])
        U = self._factor.forward((self.basis.whiten(top) - self._mean * last) * self._scale)
        U = self._factor.backward(self._factor.signed(U) if signed else U) * self._scale
        intercept = last / self._total - self.xp.sum(self._mean * U, axis=0)
        return self.xp.concat([self.basis.unwhiten(U), intercept])

    def _normal(self, unknowns: Array | None, with_targets: bool, dtype: Any) -> Array:
        """One pass: the normal equations' right-hand side if `with_targets`, less their left."""
        top, last = self.error_sums(unknowns, with_targets, dtype)
        if unknowns is not None:
            top = top - self.basis.penalty(unknowns[:-1, :])
        return self.xp.concat([top, last])

    def error_sums(
        self, unknowns: Array | None, with_targets: bool, dtype: Any
    ) -> tuple[Array, Array]:
        """The rows' part of `_normal`: sums of weighted errors, times each feature and alone."""
        xp, basis = self.xp, self.basis
        top: Any = 0.0
        last: Any = 0.0
        if unknowns is not None:
            evaluate = basis.evaluator(unknowns[:-1, :])
        for span, X in self.chunks(dtype):
            R: Any = self.targets[span, :] if with_targets else 0.0
            if unknowns is not None:
                R = R - xp.astype(evaluate(X), xp.float64, copy=False) - unknowns[-1:, :]
            R = R * self.cost[span, :]
            top = top + xp.astype(basis.transposed(X, R), xp.float64, copy=False)
            last = last + xp.sum(R, axis=0, keepdims=True)
        return top, last

    def assess(self, unknowns: Array | None) -> Estimate:
        """The error estimates that of the fitted values, relative to the targets."""
        xp = self.xp
        if unknowns is not None and not math.isfinite(float(xp.max(xp.abs(unknowns)))):
            return Estimate(unknowns, unknowns[-1, :], unknowns, math.inf)
        residual = self._normal(unknowns, True, xp.float64)
        unknowns = xp.zeros_like(residual) if unknowns is None else unknowns
        return Estimate(unknowns, unknowns[-1, :], residual, self._size(residual))

    def _size(self, residual: Array) -> float:
        xp, scaled = self.xp, residual / self._lengths
        return math.sqrt(float(xp.max(xp.abs(column_dots(scaled, self.precondition(scaled), xp)))))

    def start(self, guess: LssvmSolution | None) -> Estimate:
        """A neighbouring problem's solution, if iterations follow and it is better than zeros."""
        if guess is not None and not self.direct:
            estimate = self.assess(self.xp.concat([guess.coef, guess.intercept[None, :]]))
            if estimate.error < 1:
                return estimate
        return self.assess(None)

    def _iterate(self, residual: Array, size: float, dtype: Any, reach: float, tol: float) -> Array:
        def product(V: Array) -> Array:
            peak = float(self.xp.max(self.xp.abs(V)))
            return -peak * self._normal(V / peak, False, dtype) if 0 < peak < math.inf else V

        method = conjugate_gradients if self.basis.definite else minimal_residuals
        iterates = method(product, self.precondition, residual / self._lengths, self.backend, False)
        step = self.budget.run(iterates, size, reach, tol)
        return self.xp.zeros_like(residual) + step * self._lengths

    def correction(self, residual: Array, reach: float) -> Array:
        """The step that leaves the share `reach` of a residual, or less."""
        if not self.direct:
            reach = max(reach, REACH64)
            return self._iterate(residual, self._size(residual), self.xp.float64, reach, 0.0)
        self.budget.spent += 1
        return self.precondition(residual, signed=True)

    def solve(self, start: Estimate, tol: float, reach32: float = 1.0) -> Estimate:
        """`reach32` is the share of a residual that float32 products can be trusted to leave."""

        def iterating(dtype: Any, reach: float) -> Operator:
            return lambda at: self._iterate(at.residual, at.error, dtype, reach, tol)

        corrections: list[Operator] = []
        if self.direct:
            # With an exact preconditioner, only rounding error can slow the iterations.
            self.budget.patience = 5
            corrections.append(lambda at: self.correction(at.residual, 0.0))
        if reach32 < MAX_REACH32:
            corrections.append(iterating(self.xp.float32, max(reach32, REACH32)))
        for correct in (*corrections, iterating(self.xp.float64, REACH64)):
            start = refine(start, correct, self.assess, tol, self.budget)
        return start

    def fitted(self, coef: Array) -> Array:
        """``F @ coef`` for every row."""
        evaluate = self.basis.evaluator(coef)
        return self.xp.concat([evaluate(X) for _, X in self.chunks(self.xp.float64)])

    def loo_residuals(self, residuals: Array) -> Array:
        """Each residual over one less its row's leverage. The solver must be direct."""
        assert self._factor is not None
        forms = self.forms(self._factor, self._mean, self._scale)
        return residuals / (1 - self.cost * (forms[:, None] + 1 / self._total))

    def forms(self, factor: TiledFactor, mean: Array, scale: Array) -> Array:
        """The inverse's quadratic form in each row's whitened, centred and scaled features."""
        forms = [
            factor.inverse_forms(self.backend.linalg.copy((F - mean) * scale, F.dtype))
            for _, X in self.chunks(self.xp.float64)
            for _, F in self._blocks(X)
        ]
        return self.xp.concat(forms)

    def solution(self, estimate: Estimate, solver: str) -> LssvmSolution:
        coef, loo = estimate.coef[:-1, :], None
        if self.options.leave_one_out and self.direct:
            loo = self.loo_residuals(self.targets - self.fitted(coef) - estimate.intercept)
        return replace(LssvmSolution.of(estimate, self.budget.spent, solver, loo), coef=coef)


class DistributedEquations(NormalEquations):
    """The rows lie on a Dask cluster, where `NormalEquations` beside each block read them."""

    def __init__(
        self,
        rows: Any,
        basis: Basis,
        targets: Array,
        cost: np.ndarray,
        workspace: int,
        options: LssvmOptions,
    ) -> None:
        super().__init__(rows, basis, targets, cost, workspace, options)
        self._portable = rows.portable
        self._shards = rows.distribute(
            _of_block, rows.portable((basis, workspace)), [targets, cost]
        )

    def moments(
        self, share: float, attempt: Attempt, width: int
    ) -> tuple[float, Array, list[Array]]:
        return self._shards.total("moments", share, attempt, width)

    def squares(self) -> Array:
        return self._shards.total("squares")

    def error_sums(
        self, unknowns: Array | None, with_targets: bool, dtype: Any
    ) -> tuple[Array, Array]:
        return self._shards.total("error_sums", unknowns, with_targets, dtype)

    def fitted(self, coef: Array) -> Array:
        return self._shards.joined("fitted", coef)

    def forms(self, factor: TiledFactor, mean: Array, scale: Array) -> Array:
        return self._shards.joined("forms", self._portable(factor), mean, scale)


def _of_block(
    rows: InputMatrix, first_row: int, shared: tuple[Basis, int], targets: Array, cost: Array
) -> NormalEquations:
    (basis, workspace), targets = shared, rows.backend.asarray(targets)
    equations = NormalEquations(rows, basis, targets, cost, workspace, LssvmOptions())
    equations.first_row, equations.keeps_rows = first_row, False
    return equations


def normal_equations(rows: InputMatrix, *arguments: Any) -> NormalEquations:
    return (NormalEquations if rows.gathered else DistributedEquations)(rows, *arguments)


def solve_on_centres(
    equations: NormalEquations, attempts: Sequence[Attempt], guess: LssvmSolution | None = None
) -> LssvmSolution:
    """The coefficients of the centres."""
    basis, xp, tol, best = equations.basis, equations.xp, equations.options.tol, None
    assert isinstance(basis, Centres)
    for attempt in attempts:
        if (best and best.error <= tol) or not equations.budget.begin(attempt.max_iterations):
            break
        equations.factor(attempt)
        reach32 = 1.0
        if basis.allows_float32 and not equations.direct:
            noise = basis.backend.asarray(np.random.default_rng(0).normal(size=(basis.size + 1, 1)))
            gain = math.sqrt(abs(float(xp.sum(noise * equations.precondition(noise)))))
            reach32 = 0.1 * gain * basis.rounding32(float(xp.sum(equations.cost)))
        start = equations.assess(best.coef) if best else equations.start(guess)
        best = equations.solve(start, tol, reach32)
    assert best is not None
    return equations.solution(best, "nystrom")
