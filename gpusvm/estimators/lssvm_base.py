"""What the two least-squares SVMs share: training, paths along C, and fitted attributes."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from ..backends import is_sparse, to_numpy
from ..backends.protocol import Array, Matrix
from ..inputs.matrix import InputMatrix
from ..models import KernelModel
from ..models.arrays import on_host
from ..solvers.lssvm.exact import Settings
from ..training.lssvm import SOLVERS, LssvmFit, Problem
from ..training.progress import ProgressBar, progress_bar
from .base import Estimator, Fit
from .kernel_machine import KernelMachine, _gram
from .parameters import BOOLEAN, NONE, POSITIVE, RANDOM_STATE, VERBOSE, Integer, Options
from .subsets import subset


class BaseLSSVM(KernelMachine):
    _constraints = {
        "C": POSITIVE,
        "tol": POSITIVE,
        "solver": [Options(*SOLVERS)],
        "n_centers": [Integer(1), NONE],
        "leave_one_out": [BOOLEAN],
        "max_iter": [Integer(-1)],
        "random_state": RANDOM_STATE,
        "verbose": VERBOSE,
    }
    _path_parameters = ("C",)

    _model: KernelModel
    _support: np.ndarray
    _dual_coef: Array

    def __init__(
        self,
        *,
        C: float = 1.0,
        kernel: Any = "rbf",
        degree: int = 3,
        gamma: str | float = "scale",
        coef0: float = 0.0,
        tol: float = 1e-6,
        solver: str = "auto",
        n_centers: int | None = None,
        leave_one_out: bool = False,
        max_iter: int = -1,
        random_state: Any = None,
        verbose: int = False,
        device: str = "auto",
    ) -> None:
        self.C = C
        self.kernel = kernel
        self.degree = degree
        self.gamma = gamma
        self.coef0 = coef0
        self.tol = tol
        self.solver = solver
        self.n_centers = n_centers
        self.leave_one_out = leave_one_out
        self.max_iter = max_iter
        self.random_state = random_state
        self.verbose = verbose
        self.device = device

    def _targets(
        self, fit: Fit, y: Any, sample_weight: Any
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """The targets, with a column for each output, and the weights."""
        raise NotImplementedError

    def _shaped(self, values: np.ndarray) -> np.ndarray:
        """From a column for each output to the shape of predictions."""
        raise NotImplementedError

    def _wants_probabilities(self) -> bool:
        return False

    def _calibrate(self, problem: Problem, result: LssvmFit) -> None:
        """Fit whatever turns decision values into probabilities."""

    def _fitting(self, X: Any, features: bool = True) -> Any:
        # With centres, a callable kernel's whole matrix is never needed.
        if self.n_centers is not None:
            return Estimator._fitting(self, X, features)
        return super()._fitting(X, features)

    def _dask_obstacle(self) -> str | None:
        if callable(self.kernel) or self.kernel == "precomputed":
            return "only the built-in kernels are computed block by block"
        primal = self.kernel == "linear" and self.solver in ("auto", "primal")
        return None if self.n_centers or primal else super()._dask_obstacle()

    def _problem(self, fit: Fit, y: Any, sample_weight: Any, bar: ProgressBar | None) -> Problem:
        targets, weight = self._targets(fit, y, sample_weight)
        seed, function, rows = self.random_state, self.kernel, fit.rows
        if isinstance(seed, np.random.RandomState):
            seed = seed.randint(2**31 - 1)
        settings = Settings(
            float(self.tol),
            self.solver,
            int(self.max_iter),
            "exact" if self.leave_one_out else "cheap" if self._wants_probabilities() else None,
            None if bar is None else lambda stage, figure: bar.show(1, **{stage: figure}),
        )

        def kernel_values(X: Matrix, Y: Matrix) -> Array:
            assert callable(function)
            values = _gram(function, rows.origin.restore(X), rows.origin.restore(Y))
            return InputMatrix(
                values, name="The kernel function's result", backend=rows.backend
            ).whole()

        return Problem(
            rows,
            targets,
            np.ones(fit.n_rows) if weight is None else weight,
            self._resolve_kernel(rows, fit.backend),
            settings,
            self.n_centers and int(self.n_centers),
            seed or 0,
            kernel_values if callable(function) and self.n_centers else None,
        )

    def _fit(self, X: Any, y: Any, sample_weight: Any) -> None:
        with self._fitting(X) as fit, progress_bar(self.verbose, type(self).__name__) as bar:
            problem = self._problem(fit, y, sample_weight, bar)
            result = problem.fit(float(self.C))
            self._keep(X, problem, result)
            if bar is not None:
                bar.show(0, solver=result.solver, residual=result.residual)
        self._warn_unless_solved()

    def _keep(self, X: Any, problem: Problem, result: LssvmFit) -> None:
        self._calibrate(problem, result)
        self._model, self._support, self._dual_coef = result.model, result.support, result.dual_coef
        if problem.function:
            X = self._export(problem.rows.take(result.support))
            self._model = replace(result.model, indices=None)
        self._keep_kernel(X)
        self.solver_, self.n_iter_, self.residual_ = result.solver, result.n_iter, result.residual
        if self.leave_one_out:
            assert result.loo_residuals is not None
            self.loo_residuals_ = self._export(self._shaped(result.loo_residuals))

    def _warn_unless_solved(self) -> None:
        if self.residual_ <= 2 * self.tol:
            return
        if 0 <= self.max_iter <= self.n_iter_:
            cause = f"It reached max_iter={self.max_iter}; raise that, or set it to -1."
        else:
            cause = (
                f"With C={self.C:g} the system is too close to singular, as happens when C is huge "
                "and rows repeat, or features are large. Lower C, scale the features, or raise tol."
            )
            if self.solver_ in ("cg", "stored_cg"):
                cause += " solver='cholesky' may also get further."
            if self._model.kernel.name == "precomputed":
                cause += " Check too that the kernel matrix is symmetric."
        warnings.warn(
            f"The {self.solver_} solver stopped at a relative residual of {self.residual_:.3g}, "
            f"above tol={self.tol:g}. {cause}",
            ConvergenceWarning,
            stacklevel=4,
        )

    def _fitted_along(
        self, X: Any, y: Any, sample_weight: Any, Cs: Sequence[float]
    ) -> tuple[list[BaseLSSVM], np.ndarray]:
        """A fitted copy for each C, and the targets."""
        base, copies = copy.copy(self), []
        base.random_state = copy.deepcopy(self.random_state)  # each fit draws as a clone would
        with base._fitting(X) as fit:
            problem = base._problem(fit, y, sample_weight, None)
            for C, result in zip(Cs, problem.path([float(C) for C in Cs]), strict=True):
                copies.append(copy.copy(base).set_params(C=C))
                copies[-1]._keep(X, problem, result)
        for fitted in copies:
            fitted._warn_unless_solved()
        return copies, problem.targets

    def _fit_path(
        self,
        X: Any,
        y: Any,
        sample_weight: Any,
        folds: Sequence[tuple[np.ndarray, np.ndarray]],
        candidates: Sequence[dict[str, Any]],
    ) -> Iterator[tuple[int, int, BaseLSSVM | Exception]]:
        """For `SVMSearchCV`: a fitted copy, or the reason for none, for each candidate and fold."""
        for fold, (train, _) in enumerate(folds):
            rows = subset(X, train, train if self.kernel == "precomputed" else None)
            given = subset(y, train), subset(sample_weight, train)
            for index, outcome in self._outcomes(rows, given[0], given[1], candidates):
                yield index, fold, outcome if isinstance(outcome, Exception) else outcome[0]

    def _loo_path(
        self, X: Any, y: Any, sample_weight: Any, candidates: Sequence[dict[str, Any]]
    ) -> Iterator[tuple[int, np.ndarray | Exception]]:
        """For `SVMSearchCV`: each row's value under each candidate when it is left out."""
        solver = "auto" if self.solver in ("cg", "stored_cg") else self.solver
        exact = copy.copy(self).set_params(leave_one_out=True, solver=solver)
        for index, outcome in exact._outcomes(X, y, sample_weight, candidates):
            if isinstance(outcome, Exception):
                yield index, outcome
            else:
                fitted, targets = outcome
                yield index, fitted._shaped(targets) - to_numpy(fitted.loo_residuals_)

    def _outcomes(
        self, X: Any, y: Any, sample_weight: Any, candidates: Sequence[dict[str, Any]]
    ) -> list[tuple[int, tuple[BaseLSSVM, np.ndarray] | Exception]]:
        """Fit all candidates together or, to find the ones at fault if that fails, one by one."""
        try:
            Cs = [candidate.get("C", self.C) for candidate in candidates]
            copies, targets = self._fitted_along(X, y, sample_weight, Cs)
        except Exception as error:
            if len(candidates) == 1:
                return [(0, error)]
            alone = (self._outcomes(X, y, sample_weight, [each])[0][1] for each in candidates)
            return list(enumerate(alone))
        return [(index, (fitted, targets)) for index, fitted in enumerate(copies)]

    @cached_property
    def support_(self) -> Array:
        """The training row of each coefficient."""
        self._check_fitted()
        return self._export(self._support.copy())

    @cached_property
    def support_vectors_(self) -> Array:
        """The rows that have coefficients; empty for a precomputed or callable kernel."""
        self._check_fitted()
        if self.solver_ == "primal":
            raise AttributeError("The primal solver keeps coef_, not rows. Use X[support_].")
        vectors = self._model.vectors
        return self._export(np.empty((0, 0)) if vectors is None else vectors)

    @cached_property
    def dual_coef_(self) -> Array:
        """The coefficients of the rows, for each output."""
        self._check_fitted()
        return self._export(on_host(self._dual_coef).T.copy())

    @cached_property
    def intercept_(self) -> Array:
        """The constant of each output."""
        self._check_fitted()
        return self._export(on_host(self._model.intercept).copy())

    @property
    def coef_(self) -> Array:
        """The weights of the features, for the linear kernel only; CSR if nearly all are unused."""
        self._check_fitted()
        if self._model.kernel.name != "linear":
            raise AttributeError("coef_ is only available when using a linear kernel")
        if is_sparse(self._model.vectors) and not self._model.collapses():
            return self._export(self._model.sparse_weights())
        return self._export(on_host(self._model.as_linear().weights).T.copy())
