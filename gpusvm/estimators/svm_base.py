"""What the five kernel SVMs share: training, its warnings, and scikit-learn's fitted attributes."""

from __future__ import annotations

import copy
import math
import warnings
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from ..backends import is_sparse
from ..backends.protocol import Array, Kernel
from ..models import KernelModel
from ..models.arrays import on_host
from ..solvers.duals import SmoSettings
from ..training.forms import SvmFit, SvmSettings
from ..training.progress import progress_bar
from ..training.svm import check_feasible, train_svm
from .base import Fit
from .kernel_machine import KernelMachine, count_samples
from .parameters import BOOLEAN, NON_NEGATIVE, POSITIVE, VERBOSE, Integer, Number
from .search_svm import SvmPaths


class Targets(NamedTuple):
    """What a fit learns from beside X, on the host, in the form that `train_svm` takes."""

    y: np.ndarray | None
    weight: np.ndarray | None
    classes: np.ndarray | Sequence[object] = ()


class BaseSVM(KernelMachine):
    """Fitted attributes are views of one `KernelModel`, made when they are first read."""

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
    _form: ClassVar[str]
    _path_parameters = ("C", "gamma", "nu", "epsilon", "tol")

    tol: float
    shrinking: bool
    cache_size: float
    verbose: int
    max_iter: int
    warm_start: bool
    _model: KernelModel
    _last_fit: SvmFit | None = None

    def _set_all(self, arguments: dict[str, Any]) -> None:
        """Store a constructor's arguments as they came."""
        self.__dict__.update((name, value) for name, value in arguments.items() if name != "self")

    def _fit(self, X: Any, y: Any, sample_weight: Any) -> None:
        if callable(self.kernel):
            self._check_without_kernel(X, y, sample_weight)
        with self._fitting(X) as fit:
            targets = self._reweigh(self._targets(fit, y, sample_weight))
            settings = self._settings(self._resolve_kernel(fit.X, fit.backend))
            with progress_bar(self.verbose, type(self).__name__) as bar:
                result = train_svm(
                    fit.X,
                    targets.y,
                    fit.backend,
                    settings,
                    self._smo_settings(None if bar is None else bar.smo),
                    classes=targets.classes,
                    weight=targets.weight,
                    probability=self._fold_generator(),
                    start=self._last_fit if self.warm_start else None,
                )
                if bar is not None:
                    bar.smo(result.gap.max(), len(result.model.coef))
            self._keep_kernel(X)
            self.shape_fit_ = tuple(
                getattr(X, "shape", fit.rows.shape[: 2 - callable(self.kernel)])
            )
            self._keep(result)
        self._warn_unless_solved(result)

    def _check_without_kernel(self, X: Any, y: Any, sample_weight: Any) -> None:
        """Refuse what can be refused before a kernel function, which may be slow, is called."""
        self._check_parameters()
        probe = copy.copy(self)
        probe.kernel = "linear"
        with probe._fitting(np.zeros((count_samples(X), 1))) as fit:
            y, weight, classes = probe._reweigh(probe._targets(fit, y, sample_weight))
            check_feasible(y, weight, self._settings(Kernel("precomputed")), classes)

    def _targets(self, fit: Fit, y: Any, sample_weight: Any) -> Targets:
        raise NotImplementedError

    def _reweigh(self, targets: Targets) -> Targets:
        """The targets with any class weights applied."""
        return targets

    def _fit_path(
        self,
        X: Any,
        y: Any,
        sample_weight: Any,
        folds: Sequence[tuple[np.ndarray, np.ndarray]],
        candidates: Sequence[dict[str, Any]],
    ) -> Iterator[tuple[int, int, BaseSVM]]:
        """For `SVMSearchCV`: a fitted copy for each candidate and fold."""
        return SvmPaths(self, X, y, sample_weight).fits([train for train, _ in folds], candidates)

    def _calibrates(self) -> bool:
        return False

    def _fold_generator(self) -> np.random.Generator | None:
        return None

    def _settings(self, kernel: Kernel) -> SvmSettings:
        own = vars(self)
        given = {name: float(own[name]) for name in ("C", "nu", "epsilon", "tol") if name in own}
        return SvmSettings(self._form, kernel, **given)

    def _smo_settings(self, progress: Any = None) -> SmoSettings:
        cache_bytes = int(min(self.cache_size * 2**20, 2**62))
        max_iter = min(int(self.max_iter), 2**62)
        return SmoSettings(self.tol, max_iter, bool(self.shrinking), cache_bytes, progress)

    def _keep(self, result: SvmFit) -> None:
        self._last_fit, self._model = result, result.model
        self.fit_status_ = int(not result.converged.all())

    def _warn_unless_solved(self, result: SvmFit) -> None:
        if self.fit_status_ and 0 <= self.max_iter <= result.n_iter.max():
            message = (
                f"Solver terminated early (max_iter={self.max_iter}).  Consider pre-processing "
                "your data with StandardScaler or MinMaxScaler. Otherwise raise max_iter, or set "
                "it to -1."
            )
        elif self.fit_status_:
            lower = "raise nu" if self._form in ("nu_svc", "one_class") else "lower C"
            message = (
                f"The solver stopped making progress at a KKT gap of {result.gap.max():.3g}, "
                f"with tol={self.tol:g}. Scale the features, for example with StandardScaler, "
                f"{lower}, or raise tol."
            )
            if result.settings.kernel.name == "precomputed":
                message += " Check too that the kernel matrix is symmetric."
        elif result.lacks_margin:
            message = (
                f"With nu={result.settings.nu:g} the margin between two classes is "
                f"{np.abs(result.margin).min():.3g}, too close to zero to scale decision values "
                "by: the classes overlap more than nu allows. Raise nu, change the kernel, or use "
                "SVC."
            )
        else:
            return
        warnings.warn(message, ConvergenceWarning, stacklevel=4)

    def _kernel_model(self) -> KernelModel:
        self._check_fitted()
        if not isinstance(self._model, KernelModel):
            raise AttributeError("This model is an approximation that has no support vectors.")
        return self._model

    def _sign(self) -> float:
        """What turns the model's outputs into scikit-learn's."""
        return 1.0

    @property
    def _gamma(self) -> float:
        return self._kernel_model().kernel.gamma

    @cached_property
    def support_(self) -> Array:
        """The training row of each support vector."""
        model = self._kernel_model()
        indices = np.arange(len(model.coef)) if model.indices is None else model.indices
        return self._export(indices.astype(np.int32))

    @cached_property
    def support_vectors_(self) -> Array:
        """The support vectors; empty for a precomputed or callable kernel."""
        vectors = self._kernel_model().vectors
        return self._export(np.empty((0, 0)) if vectors is None else vectors)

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
        coef = np.multiply(on_host(model.coef).T, self._sign(), order="C")
        if is_sparse(model.vectors):
            coef = type(on_host(model.vectors))(coef)
        return self._export(coef)

    @cached_property
    def intercept_(self) -> Array:
        """The constants in the decision function."""
        self._check_fitted()
        return self._export(on_host(self._model.intercept) * self._sign())

    @cached_property
    def n_iter_(self) -> Any:
        """The solver's pair steps: a number, or for a classifier one for each pair of classes."""
        self._check_fitted()
        if self._last_fit is None:
            raise AttributeError("n_iter_ is not known for a model that was trained elsewhere.")
        n_iter = self._last_fit.n_iter
        return self._export(n_iter.copy()) if self._form.endswith("svc") else int(n_iter[0])

    @property
    def coef_(self) -> Array:
        """The weights of the features, for the linear kernel only. Read-only."""
        model = self._kernel_model()
        if model.kernel.name != "linear":
            raise AttributeError("coef_ is only available when using a linear kernel")
        if is_sparse(model.vectors):
            coef = self._export(model.sparse_weights() * self._sign())
        else:
            weights = on_host(model.as_linear().weights)
            coef = self._export(np.multiply(weights.T, self._sign(), order="C"))
        values = coef.data if is_sparse(coef) else coef
        if isinstance(values, np.ndarray):
            values.flags.writeable = False
        return coef
