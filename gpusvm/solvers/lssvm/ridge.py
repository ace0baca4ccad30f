"""Ridge regression on a `Basis`, in passes over chunks of rows.

It minimises ``sum(cost * (y - F coef - b)^2) + coef' P coef``, with ``cost = C w``, by conjugate
gradients on the normal equations. The preconditioner is the same equations over a sample of the
rows; over all of them it is a direct solver. The intercept b is the last row of the unknowns.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ...backends import is_sparse, times
from ...backends.linalg import column_dots
from ...backends.precision import EPS32
from ...backends.protocol import Array, Matrix
from ...inputs.matrix import InputMatrix
from .bases import Basis, Centres, Columns
from .exact import Settings, Solution
from .krylov import (
    REACH32,
    REACH64,
    Estimate,
    Operator,
    conjugate_gradients,
    minimal_residuals,
    refine,
)
from .system import TINY
from .triangle import Factor, Triangle, add_to_diagonal, spans, tile_size

# The sample has at least this many rows for each centre.
SAMPLE_PER_CENTRE = 8
# It may take as long as this many float32 passes over all rows, since it saves as many.
SAMPLE_PASSES = 0.7
MIN_PASSES = 20
# Float32 products must promise to leave less than this share of a residual.
MAX_REACH32 = 0.03


class Ridge:
    """`targets` is float64 on the backend; `cost` is on the host, and zero for rows left out.

    Only `moments`, `squares`, `pulls`, `fitted` and `forms` read the rows.
    """

    keeps_rows = True  # prepared, if they make a single chunk
    first_row = 0  # where these rows begin, if they are a part of a problem's

    def __init__(
        self, rows: InputMatrix, basis: Basis, targets: Array, cost: np.ndarray, settings: Settings
    ) -> None:
        self.rows, self.basis, self.targets, self.settings = rows, basis, targets, settings
        self.backend, self.xp = rows.backend, rows.backend.xp
        self._host_cost, self.cost = cost, self.backend.asarray(cost[:, None])
        self._lengths = self.xp.sqrt(column_dots(targets, self.cost * targets, self.xp))
        self._lengths = self.xp.where(self._lengths > 0, self._lengths, 1.0)
        self._only_chunk: dict[Any, Matrix] = {}
        self._factor: Factor | None = None
        self.direct = False
        self.budget = settings.budget(basis.size)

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
        entries = self.backend.linalg.workspace // 128
        if isinstance(self.basis, Centres) and self.basis.K.given:
            return max(1, entries // max(self.rows.shape[1], self.basis.size))
        if self.rows.sparse and isinstance(self.basis, Columns):
            return self.rows.shape[0]
        return max(1, entries // (64 + (0 if self.rows.sparse else self.rows.shape[1])))

    def _blocks(self, X: Matrix) -> Iterator[tuple[slice, Array]]:
        """The whitened features of a few rows at a time."""
        step = max(1, self.backend.linalg.workspace // 256 // self.basis.size)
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

    def moments(self, share: float, dtype: Any, tile: int) -> tuple[float, Array, list[Array]]:
        """A sample's weight, the sums of its whitened features, and panels of their products."""
        backend, xp, linalg, size = self.backend, self.xp, self.backend.linalg, self.basis.size

        def zeros(*shape: int) -> Array:
            return xp.zeros(shape, dtype=dtype, device=backend.device)

        panels = [zeros(size - span.start, span.stop - span.start) for span in spans(size, tile)]
        gram, sums, total, done = Triangle(panels, backend), zeros(size, 1), 0.0, 0
        for X, weight in self._sample(share, dtype):
            total += float(weight.sum())
            if isinstance(self.basis, Columns) and (found := self.basis.moments(X, weight)):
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
                if self.settings.progress:
                    self.settings.progress("rows", done)
        return total, sums, panels

    def factor(self, sample_size: float, dtype: Any) -> None:
        """Factor the whitened normal equations over a sample, with the intercept eliminated."""
        backend, xp, linalg = self.backend, self.xp, self.backend.linalg
        self.direct = sample_size >= int(np.count_nonzero(self._host_cost))
        share = 0.0 if self.direct else float(self._host_cost.sum()) / int(sample_size)
        tile = tile_size(self.basis.size, backend)
        self._total, sums, panels = self.moments(share, xp.float64 if self.direct else dtype, tile)
        panels[:] = (xp.astype(panel, xp.float64, copy=False) for panel in panels)
        gram, sums = Triangle(panels, backend), xp.astype(sums, xp.float64)
        self._mean = sums / self._total
        for span, panel in gram.located():
            linalg.accumulate(panel, sums[span.start :, :], self._mean[span, :].T, -1.0)
            add_to_diagonal(panel, self.basis.signs[span], xp)
            if not math.isfinite(float(xp.max(xp.abs(panel)))):
                raise ValueError(
                    "Sums of squared features overflow on this data. Scale the features, or lower "
                    "C, gamma or degree."
                )
        self._factor = Factor.of(gram)

    def use_diagonal(self, uniform: bool = False) -> None:
        """Precondition sparse columns by a hundredth of their diagonal, as LIBLINEAR does."""
        assert isinstance(self.basis, Columns)
        self._total = float(self._host_cost.sum())
        spread = self.squares() - self._total * self.basis.mean[:, None] ** 2
        self._diagonal = 1 + 0.01 * self.xp.abs(spread)
        if uniform:
            self._diagonal = self.xp.mean(self._diagonal)

    def squares(self) -> Array:
        return sum(
            times(X.multiply(X).T, self.cost[span, :]) for span, X in self.chunks(self.xp.float64)
        )

    def precondition(self, G: Array, signed: bool = False) -> Array:
        """Positive definite unless `signed`."""
        top, last = G[:-1, :], G[-1:, :]
        if self._factor is None:
            return self.xp.concat([top / self._diagonal, last / self._total])
        U = self._factor.forward(self.basis.whiten(top) - self._mean * last)
        U = self._factor.backward(self._factor.signed(U) if signed else U)
        intercept = last / self._total - self.xp.sum(self._mean * U, axis=0)
        return self.xp.concat([self.basis.unwhiten(U), intercept])

    def _normal(self, unknowns: Array | None, aimed: bool, dtype: Any) -> Array:
        """One pass: the normal equations' right-hand side if `aimed`, less their left."""
        top, last = self.pulls(unknowns, aimed, dtype)
        if unknowns is not None:
            top = top - self.basis.penalty(unknowns[:-1, :])
        return self.xp.concat([top, last])

    def pulls(self, unknowns: Array | None, aimed: bool, dtype: Any) -> tuple[Array, Array]:
        """The rows' part of `_normal`, for the coefficients and for the intercept."""
        xp, basis = self.xp, self.basis
        top: Any = 0.0
        last: Any = 0.0
        if unknowns is not None:
            evaluate = basis.evaluator(unknowns[:-1, :])
        for span, X in self.chunks(dtype):
            R: Any = self.targets[span, :] if aimed else 0.0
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
        scaled = residual / self._lengths
        energy = float(xp.max(xp.abs(column_dots(scaled, self.precondition(scaled), xp))))
        return Estimate(unknowns, unknowns[-1, :], residual, math.sqrt(energy))

    def start(self, guess: Solution | None) -> Estimate:
        """A neighbouring problem's solution, if iterations follow and it is better than zeros."""
        if guess is not None and not self.direct:
            estimate = self.assess(self.xp.concat([guess.coef, guess.intercept[None, :]]))
            if estimate.error < 1:
                return estimate
        return self.assess(None)

    def solve(self, start: Estimate, tol: float, reach32: float = 1.0) -> Estimate:
        """`reach32` is the share of a residual that float32 products can be trusted to leave."""
        xp, budget, best = self.xp, self.budget, start
        method = conjugate_gradients if self.basis.definite else minimal_residuals

        def directly(estimate: Estimate) -> Array:
            budget.spent += 1
            return self.precondition(estimate.residual, signed=True)

        def iterating(dtype: Any, reach: float) -> Operator:
            def product(V: Array) -> Array:
                size = float(xp.max(xp.abs(V)))
                return -size * self._normal(V / size, False, dtype) if 0 < size < math.inf else V

            def correct(estimate: Estimate) -> Array:
                rhs = estimate.residual / self._lengths
                iterates = method(product, self.precondition, rhs, self.backend, False)
                return budget.run(iterates, estimate.error, reach, tol) * self._lengths

            return correct

        if self.direct:
            # With an exact preconditioner, only rounding error can slow the iterations.
            budget.patience = 5
        attempts: list[Operator] = [directly] if self.direct else []
        if reach32 < MAX_REACH32:
            attempts.append(iterating(xp.float32, max(reach32, REACH32)))
        for correct in (*attempts, iterating(xp.float64, REACH64)):
            best = refine(best, correct, self.assess, tol, budget)
        return best

    def fitted(self, coef: Array) -> Array:
        """``F @ coef`` for every row."""
        evaluate = self.basis.evaluator(coef)
        return self.xp.concat([evaluate(X) for _, X in self.chunks(self.xp.float64)])

    def loo_residuals(self, residuals: Array) -> Array:
        """Each residual over one less its row's leverage. The solver must be direct."""
        assert self._factor is not None
        forms = self.forms(self._factor, self._mean)
        return residuals / (1 - self.cost * (forms[:, None] + 1 / self._total))

    def forms(self, factor: Factor, mean: Array) -> Array:
        """Each row's whitened features, less `mean`, in the quadratic form of the inverse."""
        forms = [
            factor.inverse_forms(self.backend.linalg.copy(F - mean, F.dtype))
            for _, X in self.chunks(self.xp.float64)
            for _, F in self._blocks(X)
        ]
        return self.xp.concat(forms)

    def solution(self, estimate: Estimate, solver: str) -> Solution:
        coef, loo = estimate.coef[:-1, :], None
        if self.settings.leave_one_out and self.direct:
            loo = self.loo_residuals(self.targets - self.fitted(coef) - estimate.intercept)
        return Solution(coef, estimate.intercept, estimate.error, self.budget.spent, solver, loo)


class DistributedRidge(Ridge):
    """The rows lie on a Dask cluster, where a `Ridge` beside each block reads them."""

    def __init__(
        self, rows: Any, basis: Basis, targets: Array, cost: np.ndarray, settings: Settings
    ) -> None:
        super().__init__(rows, basis, targets, cost, settings)
        self._portable = rows.portable
        self._shards = rows.distribute(_ridge_of_part, rows.portable(basis), [targets, cost])

    def moments(self, share: float, dtype: Any, tile: int) -> tuple[float, Array, list[Array]]:
        return self._shards.total("moments", share, dtype, tile)

    def squares(self) -> Array:
        return self._shards.total("squares")

    def pulls(self, unknowns: Array | None, aimed: bool, dtype: Any) -> tuple[Array, Array]:
        return self._shards.total("pulls", unknowns, aimed, dtype)

    def fitted(self, coef: Array) -> Array:
        return self._shards.joined("fitted", coef)

    def forms(self, factor: Factor, mean: Array) -> Array:
        return self._shards.joined("forms", self._portable(factor), mean)


def _ridge_of_part(
    rows: InputMatrix, first_row: int, basis: Basis, targets: Array, cost: Array
) -> Ridge:
    ridge = Ridge(rows, basis, rows.backend.asarray(targets), cost, Settings())
    ridge.first_row, ridge.keeps_rows = first_row, False
    return ridge


def ridge_for(rows: InputMatrix, *arguments: Any) -> Ridge:
    return (Ridge if rows.gathered else DistributedRidge)(rows, *arguments)


def solve_on_centres(
    rows: InputMatrix,
    basis: Centres,
    targets: Array,
    cost: np.ndarray,
    settings: Settings,
    guess: Solution | None = None,
) -> Solution:
    """The coefficients of the centres."""
    xp, size, n_rows = rows.backend.xp, basis.size, rows.shape[0]
    ridge = ridge_for(rows, basis, targets, cost, settings)
    # The rounding errors of a float32 product are about independent, and of this size in all.
    rounding = EPS32 * basis.K.largest * math.sqrt(cost.sum())
    single = (
        basis.allows_float32
        and TINY < cost.sum() * basis.K.largest < 1 / EPS32
        and rounding * basis.gain < 0.1
    )
    sample = max(
        SAMPLE_PER_CENTRE * size, SAMPLE_PASSES * (1 + single) * n_rows * basis.cost / size
    )
    if settings.leave_one_out == "exact" or 2 * sample > n_rows:
        sample = n_rows
    ridge.factor(sample, xp.float32 if single else xp.float64)
    reach32 = 1.0
    if basis.allows_float32 and not ridge.direct:
        noise = rows.backend.asarray(np.random.default_rng(0).normal(size=(size + 1, 1)))
        reach32 = 0.1 * rounding * math.sqrt(abs(float(xp.sum(noise * ridge.precondition(noise)))))
    limit = ridge.budget.limit
    if not ridge.direct:
        # A sample may miss rows of high leverage. Iterate only while that beats taking them all.
        passes = MIN_PASSES + (1 + (reach32 < MAX_REACH32)) * size / basis.cost
        ridge.budget.limit, ridge.budget.forecast = min(limit, passes), passes < limit
    best = ridge.solve(ridge.start(guess), settings.tol, reach32)
    if best.error > settings.tol and not ridge.direct and ridge.budget.spent < limit:
        ridge.budget = replace(ridge.budget, limit=limit, forecast=False, exhausted=False)
        ridge.factor(n_rows, xp.float64)
        best = ridge.solve(ridge.assess(best.coef), settings.tol)
    return ridge.solution(best, "nystrom")
