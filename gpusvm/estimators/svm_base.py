"""What the five kernel SVMs share: training, its warnings, and scikit-learn's fitted attributes."""

from __future__ import annotations

import math
from functools import cached_property
from typing import Any

import numpy as np

from ..backends import is_sparse
from ..backends.protocol import Array
from ..inputs.arrays import to_numpy
from ..models.fitted import FittedModel
from ..solvers.smo import Ending, SmoSettings
from ..training.cross_validation import FoldFits
from ..training.data import TrainingData
from ..training.forms import FORMS, SvmSettings
from ..training.progress import ProgressBar
from ..training.svm import svm_weights, why_unconverged
from ..training.svm_checks import check_feasible
from ..training.svm_paths import svm_folds
from .kernel_machine import KernelMachine
from .parameters import BOOLEAN, NON_NEGATIVE, POSITIVE, VERBOSE, Integer, Number

_FORM_OF = {estimator: form for form, estimator in FORMS.items()}


class BaseSVM(KernelMachine):
    """The attributes that describe the model are made when they are first read."""

    _constraints = {
        "C": [Number(0.0, math.inf, closed="right")],
        "nu": [Number(0.0, 1.0, closed="right")],
        "epsilon": NON_NEGATIVE,
        "tol": POSITIVE,
        "shrinking": [BOOLEAN],
        "cache_size": POSITIVE,
        "verbose": VERBOSE,
        "max_iter": [Integer(-1)],
        "warm_start": [BOOLEAN],
    }
    _path_parameters = ("C", "gamma", "nu", "epsilon", "tol")

    tol: float
    shrinking: bool
    cache_size: float
    max_iter: int
    warm_start: bool
    n_iter_: Any
    fit_status_: int
    shape_fit_: tuple[int, ...]

    def _set_all(self, arguments: dict[str, Any]) -> None:
        """Store a constructor's arguments as they came."""
        self.__dict__.update((name, value) for name, value in arguments.items() if name != "self")

    def _training_settings(self, data: TrainingData, bar: ProgressBar | None = None) -> SvmSettings:
        own = vars(self)
        given: Any = {
            name: float(own[name]) for name in ("C", "nu", "epsilon", "tol") if name in own
        }
        smo = SmoSettings(
            max_iter=min(int(self.max_iter), 2**62),
            shrinking=bool(self.shrinking),
            cache_bytes=int(min(self.cache_size * 2**20, 2**62)),
            progress=bar.smo if bar else None,
            explain=bar.write if bar else None,
        )
        return SvmSettings(_FORM_OF[self._public_name], smo=smo, **self._kernel_settings(), **given)

    def _train_folds(
        self, data: TrainingData, trains: list[np.ndarray], candidates: list[Any]
    ) -> FoldFits:
        return svm_folds(data, trains, candidates)

    def _check_feasible(self, data: TrainingData) -> None:
        check_feasible(data, svm_weights(data)[1], BaseSVM._training_settings(self, data))

    def _final_figures(self, fitted: FittedModel) -> dict[str, Any]:
        return {
            "gap": float(fitted.history["gap"].max()),
            "support_vectors": len(self._support_rows()),
        }

    def _convergence_warning(self, fitted: FittedModel) -> str | None:
        history = fitted.history
        if self.max_iter >= 0 and (history["ending"] == Ending.STEP_LIMIT).any():
            return (
                f"Solver terminated early (max_iter={self.max_iter}).  Consider pre-processing "
                "your data with StandardScaler or MinMaxScaler. Otherwise raise max_iter, or set "
                "it to -1."
            )
        if self.fit_status_:
            lower = "raise nu" if self._public_name in ("NuSVC", "OneClassSVM") else "lower C"
            symmetry = " Check too that the kernel matrix is symmetric."
            return (
                f"The solver {why_unconverged(history)}. "
                f"Scale the features, for example with StandardScaler, {lower}, or raise tol."
                f"{symmetry * (fitted.kernel_name == 'precomputed')}"
            )
        if history["lacks_margin"]:
            return (
                f"With nu={vars(self)['nu']:g} the margin between two classes is "
                f"{np.abs(history['margin']).min():.3g}, too close to zero to scale decision "
                "values by at the precision reached: the classes overlap about as much as nu "
                "allows, or more. Raise nu, change the kernel or use SVC. A lower tol searches "
                "further for a margin."
            )
        return None

    @property
    def _gamma(self) -> float:
        """scikit-learn's name for the fitted gamma, which other libraries read."""
        return self._kernel_model().kernel.gamma

    @cached_property
    def support_(self) -> Array:
        """The training row of each support vector."""
        return self._export(self._support_rows().astype(np.int32))

    @cached_property
    def n_support_(self) -> Array:
        """The number of support vectors of each class."""
        model = self._kernel_model()
        counts = [len(model.coef)] if model.segments is None else np.diff(model.segments)
        return self._export(np.asarray(counts, np.int32))

    @cached_property
    def dual_coef_(self) -> Array:
        """The support vectors' coefficients, in scikit-learn's layout; CSR after a sparse fit."""
        model = self._kernel_model()
        coef = np.multiply(to_numpy(model.coef).T, self._svm_model.value_rule.sign, order="C")
        if is_sparse(model.vectors):
            coef = type(to_numpy(model.vectors))(coef)
        return self._export(coef)

    @property
    def coef_(self) -> Array:
        """The weights of the features, for the linear kernel only. Read-only."""
        model = self._linear_model()
        if is_sparse(model.vectors):
            coef = self._export(model.sparse_weights() * self._svm_model.value_rule.sign)
        else:
            weights = to_numpy(model.as_linear().weights)
            coef = self._export(np.multiply(weights.T, self._svm_model.value_rule.sign, order="C"))
        values = coef.data if is_sparse(coef) else coef
        if isinstance(values, np.ndarray):
            values.flags.writeable = False
        return coef
