"""One LS-SVM problem: it scales the targets, asks for a plan, and hands that to its solvers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from ..backends import is_sparse, require_memory, times
from ..backends.csr import is_mostly_empty, with_empty_columns, without_empty_columns
from ..backends.protocol import Array, Kernel, Matrix
from ..inputs.matrix import InputMatrix
from ..models.arrays import take_rows
from ..models.kernel import KernelModel
from ..solvers.lssvm.band import BandReduction
from ..solvers.lssvm.bases import Centres, Columns
from ..solvers.lssvm.dual import solve_dual
from ..solvers.lssvm.normal_equations import NormalEquations, normal_equations, solve_on_centres
from ..solvers.lssvm.plan import (
    LssvmOptions,
    LssvmPlan,
    LssvmShape,
    centre_bytes,
    is_primal,
    plan_on,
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


@dataclass
class LssvmProblem:
    """Everything about a fit but C. `targets` (rows, outputs) and `weight` are on the host.

    With `n_centers`, the rows are only ever read in chunks. A `function` then stands for a
    precomputed kernel: it gives the kernel values between two matrices of rows.
    """

    rows: InputMatrix
    targets: np.ndarray
    weight: np.ndarray
    kernel: Kernel
    options: LssvmOptions = field(default_factory=LssvmOptions)
    n_centers: int | None = None
    seed: int = 0
    function: Callable[[Matrix, Matrix], Array] | None = None

    def __post_init__(self) -> None:
        solver = self.options.solver
        if solver == "primal" and self.kernel.name != "linear":
            raise ValueError(
                f"solver='primal' needs the linear kernel, not {self.kernel.name!r}. "
                "Use solver='auto', or set n_centers."
            )
        if self.n_centers and solver != "auto":
            raise ValueError(
                f"solver={solver!r} solves the exact problem, and n_centers={self.n_centers} asks "
                "for an approximation, which has its own solver. Use solver='auto'."
            )
        if self.options.leave_one_out == "exact" and solver in ("cg", "stored_cg"):
            raise ValueError(
                f"Leave-one-out residuals come from a factor, and solver={solver!r} makes none. "
                "Use solver='auto' or 'cholesky'."
            )
        self.backend = self.rows.backend
        self._used = np.flatnonzero(self.weight)
        self._all_used = len(self._used) == len(self.weight)
        if len(self._used) < (2 if self.options.leave_one_out == "exact" else 1):
            raise ValueError(
                f"Too few rows have a positive weight: n_samples={len(self._used)}. A fit needs "
                "one, and leave-one-out residuals need two."
            )
        # Solvers get targets that are centred and of unit length.
        used = self.targets if self._all_used else self.targets[self._used]
        size = np.abs(used).max(axis=0)
        size[size == 0] = 1.0
        self._offset = size * (used / size).mean(axis=0)
        length = size * np.linalg.norm((used - self._offset) / size, axis=0)
        self._length = np.where(length > 0, length, 1.0)

    @np.errstate(all="ignore")  # what overflows fails the check of the residual
    def fit(self, C: float, start: LssvmFit | None = None) -> LssvmFit:
        """Iterations begin at `start`, this problem's fit at another C."""
        if self.n_centers:
            return self._fit_centres(C, start)
        if self._is_primal:
            return self._fit_primal(C, start)
        return self._fit_dual(C, self._matrix, start)

    @np.errstate(all="ignore")
    def path(self, Cs: Sequence[float]) -> list[LssvmFit]:
        """A fit for each C, in order, sharing the work that does not depend on it."""
        if self.n_centers or self._is_primal or len(Cs) == 1:
            return self._along(Cs, lambda index, start: self.fit(Cs[index], start))
        for C in Cs:
            self._cost(C)  # refuses what is out of range before any work is shared
        K, options, everything = self._matrix, self.options, slice(0, len(self._used))
        plan = self._plan(self._shape(K.X, values_of_c=len(Cs), float32=False))
        if plan.store_kernel:
            whole = K.block(everything, everything, self.backend.xp.float64)
            K = KernelMatrix(Kernel("precomputed"), whole, self.backend)
        shared: list[LssvmSolution] = []
        if plan.band_reduction:
            loo = bool(options.leave_one_out)
            reduction = BandReduction(self._system(1.0, K))
            shared += reduction.solutions([float(C) for C in Cs], options.tol, loo)

        def fit(index: int, start: LssvmFit | None) -> LssvmFit:
            if shared and shared[index].error <= options.tol:
                return self._dual_result(shared[index])
            return self._fit_dual(Cs[index], K, start)

        return self._along(Cs, fit)

    def _along(
        self, Cs: Sequence[float], fit: Callable[[int, LssvmFit | None], LssvmFit]
    ) -> list[LssvmFit]:
        """Fits from the smallest C up, each given the one before it to start from."""
        fits, start = {}, None
        for index in np.argsort(Cs).tolist():
            fits[index] = last = fit(index, start)
            # A capped fit must stop where a fit on its own would.
            warm = self.options.max_iter < 0 and last.solution.model_error <= self.options.tol
            start = last if warm else None
        return [fits[index] for index in range(len(Cs))]

    def _shape(self, X: Matrix | None, **more: Any) -> LssvmShape:
        """X is some of the rows, which tells how sparse they are."""
        entries = X.nnz / X.shape[0] if X is not None and is_sparse(X) else None
        sizes = len(self._used), self.rows.shape[1], self.targets.shape[1]
        shape = LssvmShape(self.kernel, *sizes, entries, distributed=not self.rows.gathered)
        return replace(shape, **more)

    def _plan(self, shape: LssvmShape) -> LssvmPlan:
        return plan_on(self.backend, shape, self.options)

    @cached_property
    def _linear_shape(self) -> LssvmShape:
        rows = self._features[0]
        if not rows.sparse:
            return self._shape(None)
        stored = rows.whole().nnz if rows.gathered else self._column_means[1]
        empty = self.rows.shape[1] - rows.shape[1]
        return self._shape(None, sparse_entries=stored / rows.shape[0], empty_features=empty)

    @cached_property
    def _is_primal(self) -> bool:
        linear, costs = self.kernel.name == "linear", self.backend.linalg
        return linear and is_primal(self._linear_shape, costs, self.options)

    def _cost(self, C: float) -> np.ndarray:
        weights = self.weight[self._used]
        low, high = float(C) * float(weights.min()), float(C) * float(weights.max())
        if not 1e-150 < low <= high < 1e150:
            raise ValueError(
                f"C times the positive weights ranges from {low:.3g} to {high:.3g}, beyond "
                "what float64 can solve for. Keep it between 1e-150 and 1e150."
            )
        return C * self.weight

    def _unit_targets(self, rows: np.ndarray | slice) -> Array:
        return self.backend.asarray((self.targets[rows] - self._offset) / self._length)

    def _submatrix(self, indices: np.ndarray) -> Matrix:
        """These rows; of a precomputed kernel, these columns too."""
        X = self.rows.take(indices)
        if self.function:
            return self.function(X, X)
        return self._columns(X, indices) if self.kernel.name == "precomputed" else X

    def _columns(self, K: Array, indices: np.ndarray) -> Array:
        return self.backend.xp.take(K, self.backend.asarray(indices), axis=1)

    @cached_property
    def _matrix(self) -> KernelMatrix:
        # The model keeps its vectors, so they must be a copy; it keeps no precomputed kernel.
        shared = self._all_used and self.kernel.name == "precomputed"
        X = self.rows.whole() if shared else self._submatrix(self._used)
        return KernelMatrix(self.kernel, X, self.backend)

    def _system(self, C: float, K: KernelMatrix, start: LssvmFit | None = None) -> DualSystem:
        guess = start.dual_coef / self.backend.asarray(self._length) if start else None
        ridge = self.backend.asarray(1 / self._cost(C)[self._used])
        return DualSystem(K, ridge, self._unit_targets(self._used), guess)

    def _fit_dual(self, C: float, K: KernelMatrix, start: LssvmFit | None) -> LssvmFit:
        system = self._system(C, K, start)
        plan = self._plan(self._shape(K.X, kernel=K.kernel, float32=system.suits_float32()))
        return self._dual_result(solve_dual(system, plan.attempts, self.options))

    def _dual_result(self, solution: LssvmSolution) -> LssvmFit:
        fit = self._result(solution, self._matrix, self._used)
        if fit.loo_residuals is None or self._all_used:
            return fit
        # A row without weight is left out already.
        residuals, unused = np.empty_like(self.targets), np.flatnonzero(self.weight == 0)
        residuals[self._used] = fit.loo_residuals
        residuals[unused] = self.targets[unused] - self.values(fit.model, unused)
        return replace(fit, loo_residuals=residuals)

    @cached_property
    def _centres(self) -> tuple[np.ndarray, Centres]:
        """Rows drawn evenly from those of positive weight, less any that the others span."""
        assert self.n_centers
        backend, count = self.backend, min(self.n_centers, len(self._used))
        require_memory(
            backend,
            centre_bytes(count, backend.linalg.tile),
            f"A fit with {count:,} centres",
            "Lower n_centers.",
        )
        indices = np.sort(np.random.default_rng(self.seed).choice(self._used, count, replace=False))
        basis = self._basis(indices)
        kept = basis.independent()
        if len(kept) < count:
            indices, basis = indices[kept], self._basis(indices[kept])
        return indices, basis

    def _basis(self, indices: np.ndarray) -> Centres:
        K = KernelMatrix(self.kernel, self._submatrix(indices), self.backend)
        if function := self.function:
            vectors = self.rows.take(indices)
            return Centres(K, lambda X: function(X, vectors))
        return Centres(K, (lambda X: self._columns(X, indices)) if K.given else None)

    def _equations(
        self, rows: InputMatrix, basis: Centres | Columns, C: float, plan: LssvmPlan
    ) -> NormalEquations:
        targets, cost = self._unit_targets(slice(None)), self._cost(C)
        return normal_equations(rows, basis, targets, cost, plan.workspace, self.options)

    def _fit_centres(self, C: float, start: LssvmFit | None) -> LssvmFit:
        indices, basis = self._centres
        single = basis.suits_float32(float(self._cost(C).sum()))
        plan = self._plan(self._shape(basis.K.X, centres=basis.size, float32=single))
        equations = self._equations(self.rows, basis, C, plan)
        solution = solve_on_centres(equations, plan.attempts, start.solution if start else None)
        return self._result(solution, basis.K, indices)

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

    def _solve_primal(self, C: float, start: LssvmFit | None) -> LssvmSolution:
        """The weights of `_features`, and the dual coefficients of the rows in use."""
        rows, options, backend = self._features[0], self.options, self.backend
        plan, spent = self._plan(self._linear_shape), 0
        *in_dual, last = plan.attempts
        if in_dual:
            X = rows.whole() if self._all_used else rows.take(self._used)
            system = self._system(C, KernelMatrix(self.kernel, X, backend), start)
            found = solve_dual(system, in_dual, options)
            if found.error <= options.tol or 0 <= options.max_iter <= found.n_iter:
                weights = times(as_dtype(X, backend.xp.float64, backend).T, found.coef)
                return replace(found, coef=weights, dual=found.coef, solver="primal")
            spent = found.n_iter
        equations = self._equations(rows, Columns(self._column_means[0], backend), C, plan)
        equations.budget.spent = spent
        solution = solve_primal(equations, last, start.solution if start else None)
        dual = solution.dual if self._all_used else take_rows(solution.dual, self._used, backend)
        return replace(solution, dual=dual)

    def _fit_primal(self, C: float, start: LssvmFit | None) -> LssvmFit:
        backend, xp = self.backend, self.backend.xp
        solution = self._solve_primal(C, start)
        fit = self._result(solution, None, self._used)
        weights = backend.linalg.copy(fit.dual_coef.T, xp.float64)
        identity = xp.eye(weights.shape[0], dtype=xp.float64, device=backend.device)
        if (columns := self._features[1]) is not None:
            weights = with_empty_columns(weights, columns, self.rows.whole())
        return replace(
            fit,
            model=replace(fit.model, vectors=weights, coef=identity, indices=None),
            dual_coef=solution.dual * backend.asarray(self._length),
        )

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
        backend, parts = self.backend, []
        width = self.rows.shape[1] + (model.coef.shape[0] if self.function else 0)
        if self.function:
            assert model.indices is not None
            vectors, model = self.rows.take(model.indices), replace(model, indices=None)
        for part in np.array_split(indices, 1 + min(len(indices) - 1, len(indices) * width >> 22)):
            X = self.rows.take(part)
            X = self.function(X, vectors) if self.function else X
            parts.append(backend.to_host(model.values(X, backend)))
        return np.concatenate(parts)
