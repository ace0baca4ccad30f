"""One LS-SVM problem: it scales the targets, asks for a plan, and hands that to its solvers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ..backends import is_sparse, require_memory, times
from ..backends.csr import is_mostly_empty, with_empty_columns, without_empty_columns
from ..backends.linalg import column_dots
from ..backends.protocol import Array, Kernel, Matrix
from ..inputs.arrays import to_numpy
from ..inputs.matrix import InputMatrix
from ..models.arrays import take_rows
from ..models.kernel import KernelModel
from ..solvers.lssvm.band import BandReduction
from ..solvers.lssvm.bases import Basis, Centres, Columns
from ..solvers.lssvm.centre_path import solve_path_on_centres
from ..solvers.lssvm.dual import solve_dual
from ..solvers.lssvm.normal_equations import NormalEquations, solve_on_centres
from ..solvers.lssvm.panels import panel_bytes
from ..solvers.lssvm.plan import (
    SMALL_BYTES,
    LssvmPlan,
    LssvmSettings,
    LssvmShape,
    centre_bytes,
    is_primal,
    plan_lssvm,
)
from ..solvers.lssvm.primal import column_sums, solve_primal
from ..solvers.lssvm.system import DualSystem, KernelMatrix, LssvmSolution, as_dtype


@dataclass(frozen=True)
class LssvmFit:
    """`dual_coef` has a row for each training row in `support`.

    The primal solver's model has the weights as its vectors, and no training rows.
    """

    model: KernelModel
    dual_coef: Array
    support: np.ndarray
    loo_residuals: np.ndarray | None  # on the host, for every training row
    solution: LssvmSolution  # for the scaled targets


def side_by_side(fits: Sequence[LssvmFit], rows: InputMatrix) -> LssvmFit:
    """One fit from those of single outputs, all primal or none. Only primal ones need vectors."""
    backend, first = rows.backend, fits[0]
    support = np.unique(np.concatenate([fit.support for fit in fits]))
    table = np.zeros((len(support), len(fits)))
    for j, fit in enumerate(fits):
        table[support.searchsorted(fit.support), j] = to_numpy(fit.dual_coef)[:, 0]
    dual = backend.asarray(table)
    if first.solution.solver == "primal":
        import scipy.sparse

        weights = [to_numpy(fit.model.vectors) for fit in fits]
        stacked = (
            scipy.sparse.vstack(weights, "csr") if is_sparse(weights[0]) else np.vstack(weights)
        )
        parts = {"vectors": backend.asarray(stacked), "coef": backend.asarray(np.eye(len(fits)))}
    else:
        vectors = None if first.model.kernel.name == "precomputed" else rows.take(support)
        parts = {"vectors": vectors, "coef": dual, "indices": support}
    intercept = backend.xp.concat([fit.model.intercept for fit in fits])
    scale = min(fit.model.scale for fit in fits)
    model = replace(first.model, intercept=intercept, scale=scale, **parts)
    residuals = [fit.loo_residuals for fit in fits if fit.loo_residuals is not None]
    loo = np.hstack(residuals) if residuals else None
    worst = {
        name: max(getattr(fit.solution, name) for fit in fits)
        for name in ("error", "dual_error", "n_iter")
    }
    return LssvmFit(model, dual, support, loo, replace(first.solution, **worst))


# Fits one C. Iterations may start from the solution for another.
Fitter = Callable[[float, LssvmSolution | None], LssvmFit]


@dataclass
class LssvmProblem:
    """Everything about a fit but C. `targets` (rows, outputs) and `weight` are on the host."""

    rows: InputMatrix
    targets: np.ndarray
    weight: np.ndarray
    settings: LssvmSettings

    def __post_init__(self) -> None:
        settings, backend = self.settings, self.rows.backend
        self.kernel, self.backend, solver = settings.kernel, backend, settings.solver
        own = backend.linalg.costs._replace(float64_cost=backend.float64_cost)
        self.costs = settings.costs or own
        if solver == "primal" and self.kernel.name != "linear":
            raise ValueError(
                f"solver='primal' needs the linear kernel, not {self.kernel.name!r}. "
                "Use solver='auto', or set n_centers."
            )
        if settings.n_centers and solver != "auto":
            raise ValueError(
                f"solver={solver!r} solves the exact problem, and n_centers={settings.n_centers} "
                "asks for an approximation, which has its own solver. Use solver='auto'."
            )
        if settings.leave_one_out and solver in ("cg", "stored_cg"):
            raise ValueError(
                f"Leave-one-out residuals come from a factor, and solver={solver!r} makes none. "
                "Use solver='auto' or 'cholesky'."
            )
        self._used = np.flatnonzero(self.weight)
        self._all_used = len(self._used) == len(self.weight)
        if len(self._used) < (2 if settings.leave_one_out else 1):
            raise ValueError(
                f"Too few rows have a positive weight: n_samples={len(self._used)}. A fit needs "
                "one, and leave-one-out residuals need two."
            )
        # Solvers get targets that are centred and of unit length.
        used = self.targets if self._all_used else self.targets[self._used]
        size = np.maximum(used.max(axis=0), -used.min(axis=0))
        size[size == 0] = 1.0
        scaled = used / size
        scaled -= (mean := scaled.mean(axis=0))
        self._offset, length = size * mean, size * np.sqrt(column_dots(scaled, scaled, np))
        self._length = np.where(length > 0, length, 1.0)

    @np.errstate(all="ignore")  # what overflows fails the check of the residual
    def path(self, Cs: Sequence[float]) -> list[LssvmFit]:
        """A fit for each C. They share what work they can, and iterations go from small C up."""
        settings, weights = self.settings, self.weight[self._used]
        ascending = sorted({float(C) for C in Cs})
        low, high = ascending[0] * float(weights.min()), ascending[-1] * float(weights.max())
        if not 1e-150 < low <= high < 1e150:
            raise ValueError(
                f"C times the positive weights ranges from {low:.3g} to {high:.3g}, beyond "
                "what float64 can solve for. Keep it between 1e-150 and 1e150."
            )
        if settings.n_centers:
            fit = self._centres_fitter(ascending)
        else:
            linear = self.kernel.name == "linear"
            primal = linear and is_primal(self._linear_shape, self.costs, settings)
            fit = self._fit_primal if primal else self._dual_fitter(ascending)
        fits, start = {}, None
        for C in ascending:
            fits[C] = last = fit(C, start)
            # A capped fit must stop where a fit on its own would.
            warm = settings.max_iter < 0 and last.solution.error <= settings.tol
            start = last.solution if warm else None
        return [fits[float(C)] for C in Cs]

    def _shape(self, X: Matrix | None, **more: Any) -> LssvmShape:
        """X is some of the rows, which tells how sparse they are."""
        entries = X.nnz / X.shape[0] if X is not None and is_sparse(X) else None
        sizes = len(self._used), self.rows.shape[1], self.targets.shape[1]
        shape = LssvmShape(self.kernel, *sizes, entries, distributed=not self.rows.gathered)
        return replace(shape, **more)

    def _plan(self, shape: LssvmShape, unknowns: int) -> LssvmPlan:
        entries = max(unknowns * unknowns, shape.rows * (shape.sparse_entries or unknowns))
        free = math.inf if 8 * entries < SMALL_BYTES else self.backend.free_memory()
        plan = self.settings.plan or plan_lssvm(shape, self.costs, free, self.settings)
        if self.settings.explain:
            self.settings.explain(str(plan))
        return plan

    @cached_property
    def _linear_shape(self) -> LssvmShape:
        rows = self._features[0]
        if not rows.sparse:
            return self._shape(None)
        stored = rows.whole().nnz if rows.gathered else self._column_means[1]
        empty = self.rows.shape[1] - rows.shape[1]
        return self._shape(None, sparse_entries=stored / rows.shape[0], empty_features=empty)

    def _unit_targets(self, rows: np.ndarray | slice) -> Array:
        targets = self.targets[slice(None) if self._all_used else rows] - self._offset
        targets /= self._length
        return self.backend.asarray(targets)

    def _kernel_matrix(self, indices: np.ndarray) -> KernelMatrix:
        """That of these rows. It holds a copy of them, which the model may keep."""
        function, given = self.settings.function, self.kernel.name == "precomputed"
        if given and not function and len(indices) == len(self.weight):
            X = self.rows.whole()  # no model keeps a precomputed kernel
        else:
            X = self.rows.take(indices)
            X = function(X, X) if function else self._columns(X, indices) if given else X
        return KernelMatrix(self.kernel, X, self.backend, self.costs.tile)

    def _columns(self, K: Array, indices: np.ndarray) -> Array:
        return self.backend.xp.take(K, self.backend.asarray(indices), axis=1)

    def _system(self, C: float, K: KernelMatrix, guess: Array | None = None) -> DualSystem:
        ridge = self.backend.asarray(1 / (C * self.weight[self._used]))
        return DualSystem(K, ridge, self._unit_targets(self._used), guess)

    def _dual_fitter(self, Cs: list[float]) -> Fitter:
        """Does the work that the plan shares among these values of C."""
        K = own = self._kernel_matrix(self._used)
        settings, backend, shared = self.settings, self.backend, {}
        if len(Cs) > 1:
            plan = self._plan(self._shape(K.X, values_of_c=len(Cs), float32=False), K.n)
            if plan.store_kernel:
                whole = K.block(slice(0, K.n), slice(0, K.n), backend.xp.float64)
                K = KernelMatrix(Kernel("precomputed"), whole, backend, K.tile)
            if plan.one_reduction:
                reduction = BandReduction(self._system(1.0, K))
                shared = reduction.solutions(Cs, settings.tol, settings.wants_loo)

        def fit(C: float, start: LssvmSolution | None) -> LssvmFit:
            solution = shared.get(C)
            if not (solution and solution.error <= settings.tol):
                system = self._system(C, K, start and start.coef)
                shape = self._shape(K.X, kernel=K.kernel, float32=system.suits_float32())
                solution = solve_dual(system, self._plan(shape, K.n).attempts, settings)
            found = self._result(solution, own, self._used)
            if found.loo_residuals is None or self._all_used:
                return found
            # A row without weight is left out already.
            residuals, unused = np.empty_like(self.targets), np.flatnonzero(self.weight == 0)
            residuals[self._used] = found.loo_residuals
            residuals[unused] = self.targets[unused] - self.values(found.model, unused)
            return replace(found, loo_residuals=residuals)

        return fit

    @cached_property
    def _centres(self) -> tuple[np.ndarray, Centres]:
        """Rows drawn evenly from those of positive weight, less any that the others span."""
        count = min(self.settings.n_centers or 0, len(self._used))
        what, n_bytes = f"A fit with {count:,} centres", centre_bytes(count, self.costs.tile)
        require_memory(self.backend, n_bytes, what, "Lower n_centers.")
        random = np.random.default_rng(self.settings.seed)
        indices = np.sort(random.choice(self._used, count, replace=False))
        basis = self._basis(indices)
        kept = basis.independent()
        if len(kept) < count:
            indices, basis = indices[kept], self._basis(indices[kept])
        return indices, basis

    def _basis(self, indices: np.ndarray) -> Centres:
        K = self._kernel_matrix(indices)
        if function := self.settings.function:
            vectors = self.rows.take(indices)
            return Centres(K, lambda X: function(X, vectors))
        return Centres(K, (lambda X: self._columns(X, indices)) if K.given else None)

    def _equations(
        self, rows: InputMatrix, basis: Basis, C: float, plan: LssvmPlan
    ) -> NormalEquations:
        targets = self._unit_targets(slice(None))
        return NormalEquations(rows, basis, targets, C * self.weight, plan, self.settings)

    def _centres_fitter(self, Cs: list[float]) -> Fitter:
        """Does the work that the plan shares among these values of C."""
        (indices, basis), shared = self._centres, {}

        def plan_for(C: float, count: int) -> LssvmPlan:
            single = basis.suits_float32(C * float(self.weight.sum()))
            shape = self._shape(basis.K.X, centres=basis.size, float32=single, values_of_c=count)
            return self._plan(shape, basis.size)

        def basis_for(plan: LssvmPlan) -> Centres:
            return basis.with_blocks() if plan.store_kernel else basis

        if len(Cs) > 1 and (plan := plan_for(Cs[-1], len(Cs))).one_reduction:
            data = self.rows, basis_for(plan), self._unit_targets(slice(None)), self.weight
            shared = solve_path_on_centres(*data, Cs, plan, self.settings)

        def fit(C: float, start: LssvmSolution | None) -> LssvmFit:
            if not (solution := shared.get(C)):
                plan = plan_for(C, 1)
                equations = self._equations(self.rows, basis_for(plan), C, plan)
                solution = solve_on_centres(equations, plan.attempts, start)
            return self._result(solution, basis.K, indices)

        return fit

    @cached_property
    def _features(self) -> tuple[InputMatrix, Array | None]:
        """The rows without their empty columns if those are most, and then the columns kept."""
        rows = self.rows
        if not (rows.sparse and rows.gathered and is_mostly_empty(rows.whole())):
            return rows, None
        X, columns = without_empty_columns(rows.whole())
        return InputMatrix(X, backend=self.backend), columns

    @cached_property
    def _column_means(self) -> tuple[Array, int]:
        """The weighted means of `_features`, and how many entries they store if sparse."""
        shares = self.weight / self.weight.max()
        sums, stored = self._features[0].total(column_sums, shares[:, None] / shares.sum())
        return sums[:, 0], stored

    def _solve_primal(self, C: float, start: LssvmSolution | None) -> LssvmSolution:
        """The weights of `_features`, and the dual coefficients of the rows in use."""
        rows, settings, backend = self._features[0], self.settings, self.backend
        plan, size, spent = self._plan(self._linear_shape, self.rows.shape[1]), rows.shape[1], 0
        if in_dual := plan.attempts[0].method == "cg":
            X = rows.whole() if self._all_used else rows.take(self._used)
            K = KernelMatrix(self.kernel, X, backend, self.costs.tile)
            system = self._system(C, K, start and start.dual)
            found = solve_dual(system, plan.attempts[:1], settings)
            if found.error <= settings.tol or 0 <= settings.max_iter <= found.n_iter:
                weights = times(as_dtype(X, backend.xp.float64, backend).T, found.coef)
                return replace(found, coef=weights, dual=found.coef, solver="primal")
            spent = found.n_iter
        if plan.attempts[-1].method == "normal_cholesky":
            what = f"The primal system for {size:,} features"
            require_memory(backend, panel_bytes(size, 8, plan.tile), what, "Use solver='cg'.")
        equations = self._equations(rows, Columns(self._column_means[0], backend), C, plan)
        equations.budget.spent = spent
        solution = solve_primal(equations, plan.attempts[in_dual:], start)
        dual = solution.dual if self._all_used else take_rows(solution.dual, self._used, backend)
        return replace(solution, dual=dual)

    def _fit_primal(self, C: float, start: LssvmSolution | None) -> LssvmFit:
        backend, xp = self.backend, self.backend.xp
        solution = self._solve_primal(C, start)
        fit = self._result(solution, None, self._used)
        weights = backend.linalg.copy(fit.dual_coef.T, xp.float64)
        identity = xp.eye(weights.shape[0], dtype=xp.float64, device=backend.device)
        if (columns := self._features[1]) is not None:
            weights = with_empty_columns(weights, columns, self.rows.whole())
        model = replace(fit.model, vectors=weights, coef=identity, indices=None)
        return replace(fit, model=model, dual_coef=solution.dual * backend.asarray(self._length))

    def _result(
        self, solution: LssvmSolution, K: KernelMatrix | None, support: np.ndarray
    ) -> LssvmFit:
        """Undo the scaling of the targets."""
        backend, loo = self.backend, solution.loo_residuals
        length = backend.asarray(self._length)
        model = KernelModel(
            self.kernel,
            None if K is None or K.given else K.X,
            solution.coef * length,
            solution.intercept * length + backend.asarray(self._offset),
            indices=support,
            scale=float(self._length.min()) / len(self._used) ** 0.5,
        )
        loo = None if loo is None else backend.to_host(loo) * self._length
        return LssvmFit(model, model.coef, support, loo, solution)

    def values(self, model: KernelModel, indices: np.ndarray) -> np.ndarray:
        """A model's values for some of the training rows, on the host."""
        if not self.rows.gathered:
            return self.rows.map(model.values)[indices]
        backend, function, parts = self.backend, self.settings.function, []
        width = self.rows.shape[1] + (model.coef.shape[0] if function else 0)
        if function:
            assert model.indices is not None
            vectors, model = self.rows.take(model.indices), replace(model, indices=None)
        for part in np.array_split(indices, 1 + min(len(indices) - 1, len(indices) * width >> 22)):
            X = self.rows.take(part)
            X = function(X, vectors) if function else X
            parts.append(backend.to_host(model.values(X, backend)))
        return np.concatenate(parts)
