"""What the two least-squares SVMs share: training, paths along C, and fitted attributes."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from ..backends import is_sparse
from ..backends.protocol import Array, Matrix
from ..inputs.arrays import to_numpy
from ..inputs.matrix import InputMatrix
from ..models.fitted import FittedModel
from ..training.cross_validation import FoldFits
from ..training.data import TrainingData
from ..training.lssvm import SOLVERS, LssvmSettings, lssvm_folds, lssvm_path, lssvm_targets
from ..training.progress import ProgressBar
from .kernel_machine import KernelMachine, call_kernel
from .parameters import BOOLEAN, NONE, POSITIVE, RANDOM_STATE, VERBOSE, Integer, Options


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

    solver_: str | None
    n_iter_: int
    residual_: float
    loo_residuals_: Array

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

    def _dask_obstacle(self) -> str | None:
        if callable(self.kernel) or self.kernel == "precomputed":
            return "only the built-in kernels are computed block by block"
        primal = self.kernel == "linear" and self.solver in ("auto", "primal")
        return None if self.n_centers or primal else super()._dask_obstacle()

    def _training_settings(
        self, data: TrainingData, bar: ProgressBar | None = None
    ) -> LssvmSettings:
        function, kind = self.kernel, data.X.kind

        def kernel_values(X: Matrix, Y: Matrix) -> Array:
            values = call_kernel(function, kind.restore(X), kind.restore(Y))  # type: ignore[arg-type]
            return InputMatrix(
                values, name="The kernel function's result", backend=data.backend
            ).whole()

        return LssvmSettings(
            **self._kernel_settings(),
            C=float(self.C),
            tol=float(self.tol),
            solver=self.solver,
            max_iter=int(self.max_iter),
            n_centers=self.n_centers and int(self.n_centers),
            leave_one_out=bool(self.leave_one_out),
            probability=bool(vars(self).get("probability")),
            seed=self._draw_seed(),
            function=kernel_values if callable(function) and self.n_centers else None,
            progress=bar.stage if bar else None,
            explain=bar.write if bar else None,
        )

    def _train_folds(
        self, data: TrainingData, trains: list[np.ndarray], candidates: list[Any]
    ) -> FoldFits:
        return lssvm_folds(data, trains, candidates)

    def _hold_model(self, fitted: FittedModel) -> None:
        self.solver_ = None  # unless the model says
        super()._hold_model(fitted)
        if "dual_residual" in fitted.details:
            self.residual_ = fitted.details["dual_residual"]

    def _final_figures(self, fitted: FittedModel) -> dict[str, Any]:
        return {"solver": self.solver_, "residual": self.residual_}

    def _convergence_warning(self, fitted: FittedModel) -> str | None:
        n_iter, residual, solver = (fitted.details[key] for key in ("n_iter", "residual", "solver"))
        if residual <= 2 * self.tol:
            return None
        if 0 <= self.max_iter <= n_iter:
            cause = f"It reached max_iter={self.max_iter}; raise that, or set it to -1."
        else:
            cause = (
                f"With C={self.C:g} the system is too close to singular, as happens when C is huge "
                "and rows repeat, or features are large. Lower C, scale the features, or raise tol."
            )
            if solver in ("cg", "stored_cg"):
                cause += " solver='cholesky' may also get further."
            if fitted.kernel_name == "precomputed":
                cause += " Check too that the kernel matrix is symmetric."
        return (
            f"The {solver} solver stopped at a relative residual of {residual:.3g}, "
            f"above tol={self.tol:g}. {cause}"
        )

    def _loo_path(
        self, X: Any, y: Any, sample_weight: Any, candidates: Sequence[dict[str, Any]]
    ) -> Iterator[tuple[int, np.ndarray | Exception]]:
        """For `SVMSearchCV`: each row's value under each candidate when it is left out."""
        solver = "auto" if self.solver in ("cg", "stored_cg") else self.solver
        base = self._copy_with({"leave_one_out": True, "solver": solver, "probability": False})
        try:
            base._check_parameters()
            data = base._start_anew(X, y, sample_weight)
            twins = [base._copy_with(candidate) for candidate in candidates]
            with base._array_kind.computing(data.backend):
                fits = dict(lssvm_path(data, [twin._training_settings(data) for twin in twins]))
            for index, fitted in fits.items():
                twins[index]._warn_unless_converged(fitted)
        except Exception as error:  # fit them one by one, to find those at fault
            for index, each in enumerate(candidates):
                alone = len(candidates) == 1
                yield (
                    index,
                    error if alone else next(self._loo_path(X, y, sample_weight, [each]))[1],
                )
            return
        for index, fitted in fits.items():
            residuals = fitted.details["loo_residuals"]
            yield index, lssvm_targets(data).reshape(residuals.shape) - residuals

    @cached_property
    def support_(self) -> Array:
        """The training row of each coefficient."""
        return self._export(self._support_rows().copy())

    @cached_property
    def dual_coef_(self) -> Array:
        """The coefficients of the rows, for each output."""
        coef = self._kernel_model().coef
        if "dual_residual" in self._svm_model.details:
            warnings.warn(
                f"dual_coef_ has a relative residual of {self.residual_:.3g}, and dual_coef_ @ X "
                "need not give coef_: with these features and this C, that sum cancels too many "
                "digits of float64. coef_, intercept_ and predictions have converged. For a "
                "dual_coef_ that has too, scale the features or lower C.",
                ConvergenceWarning,
                stacklevel=3,
            )
        return self._export(to_numpy(self._svm_model.details.get("dual_coef", coef)).T.copy())

    @property
    def coef_(self) -> Array:
        """The weights of the features, for the linear kernel only; CSR if nearly all are unused."""
        model = self._linear_model()
        if is_sparse(model.vectors) and not model.collapses():
            return self._export(model.sparse_weights())
        return self._export(to_numpy(model.as_linear().weights).T.copy())
