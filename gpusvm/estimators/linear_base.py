"""What the linear estimators share: training, warm starts, and weights that users may edit."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import scipy.sparse
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

from ..backends import is_sparse, to_numpy
from ..backends.arrays import FLOAT64, is_scipy_sparse
from ..backends.protocol import Array, Backend, Matrix
from ..models.linear import BorrowedLinearModel, LinearModel
from ..models.one_vs_rest import best_class
from ..training.linear import SMOOTH_LOSSES, LinearFit, LinearSettings, train_linear, train_spread
from ..training.progress import progress_bar
from ..training.weights import resolve_class_weight
from .base import Classifier, Estimator, Fit
from .parameters import (
    BOOLEAN,
    CLASS_WEIGHT,
    POSITIVE,
    RANDOM_STATE,
    VERBOSE,
    Constraints,
    Integer,
    Options,
)
from .subsets import subset

MANY_WEIGHTS = 1 << 14

# The values of `dual` that each (penalty, loss) allows.
Supported = dict[tuple[str, str], tuple[bool, ...]]


class LinearEstimator(Estimator):
    """Predictions follow ``coef_`` and ``intercept_``, through a model rebuilt when they change."""

    _constraints: ClassVar[Constraints] = {
        "C": POSITIVE,
        "tol": POSITIVE,
        "dual": [BOOLEAN, Options("auto")],
        "fit_intercept": [BOOLEAN],
        "intercept_scaling": POSITIVE,
        "class_weight": CLASS_WEIGHT,
        "verbose": VERBOSE,
        "random_state": RANDOM_STATE,
        "max_iter": [Integer(0)],
    }
    _path_parameters = ("C",)
    _model_type: type[LinearModel] = LinearModel

    C: float
    tol: float
    dual: bool | str
    fit_intercept: bool
    intercept_scaling: float
    verbose: int
    random_state: Any
    max_iter: int

    def _objective(self) -> LinearSettings:
        """The loss and the penalty."""
        raise NotImplementedError

    def _checked(self, penalty: str, loss: str, supported: Supported) -> LinearSettings:
        allowed = supported.get((penalty, loss), ())
        if not allowed or self.dual not in ("auto", *allowed):
            listed = "; ".join(
                f"penalty={pair[0]!r}, loss={pair[1]!r}, dual={' or '.join(map(str, duals))}"
                for pair, duals in supported.items()
            )
            raise ValueError(
                f"Unsupported set of arguments: penalty={penalty!r}, loss={loss!r}, "
                f"dual={self.dual!r}. Use dual='auto' or as listed with one of: {listed}."
            )
        return LinearSettings(loss, penalty)

    def _settings(self) -> LinearSettings:
        seed = self.random_state or 0
        return dataclasses.replace(
            self._objective(),
            dual=None if self.dual == "auto" else bool(self.dual),
            C=float(self.C),
            tol=float(self.tol),
            max_iter=min(int(self.max_iter), 1 << 40),
            bias=float(self.intercept_scaling) if self.fit_intercept else 0.0,
            seed=int(seed.randint(2**31 - 1) if isinstance(seed, np.random.RandomState) else seed),
        )

    def _dask_obstacle(self) -> str | None:
        objective = self._objective()
        if objective.penalty == "l2" and objective.loss in SMOOTH_LOSSES:
            return None
        return f"loss={objective.loss!r} with penalty={objective.penalty!r} is not smooth"

    def _training_targets(self, fit: Fit, y: Any, weight: Any) -> dict[str, Any]:
        """The arguments of `train_linear` that depend on y."""
        return {"y": fit.targets(y)}

    def _fit(self, X: Any, y: Any, sample_weight: Any, start: LinearFit | None = None) -> LinearFit:
        with self._fitting(X) as fit, progress_bar(self.verbose, type(self).__name__) as bar:
            settings = self._settings()
            if bar is not None:
                show = bar.show
                settings = dataclasses.replace(settings, progress=lambda f: show(objective=f))
            weight = fit.weights(sample_weight)
            targets = self._training_targets(fit, y, weight)
            arguments = {"settings": settings, "weight": weight, **targets}
            if fit.rows.gathered:
                trained = train_linear(fit.X, backend=fit.backend, start=start, **arguments)
            else:
                trained = train_spread(fit.rows, **arguments)
            coef, intercept = trained.coef, trained.intercept
            if settings.loss == "crammer_singer" and coef.shape[0] == 2:
                coef, intercept = coef[1:, :] - coef[:1, :], intercept[1:] - intercept[:1]
            self._model = LinearModel(
                coef.T.copy() if type(coef) is np.ndarray else coef.T, intercept
            )
            self._set_n_iter(trained.n_iter)
            if not trained.converged.all():
                self._warn(trained)
        return trained

    def _set_n_iter(self, n_iter: np.ndarray) -> None:
        self.n_iter_ = int(n_iter.max())

    def _warn(self, trained: LinearFit) -> None:
        if trained.n_iter[~trained.converged].max() >= self.max_iter:
            cause = f"within max_iter={self.max_iter}. Increase it, or tol"
        else:
            cause = "because rounding hides all further progress. Use a smaller C"
        warnings.warn(
            f"{type(self).__name__} failed to converge {cause}, or centre and scale the data.",
            ConvergenceWarning,
            stacklevel=4,
        )

    def _fit_path(
        self,
        X: Any,
        y: Any,
        sample_weight: Any,
        folds: Sequence[tuple[np.ndarray, np.ndarray]],
        candidates: Sequence[dict[str, Any]],
    ) -> Iterator[tuple[int, int, Self | Exception]]:
        """Fit each fold along increasing C, starting each fit from the one before."""
        order = sorted(range(len(candidates)), key=lambda i: candidates[i].get("C", self.C))
        for fold, (train, _) in enumerate(folds):
            data = [subset(each, train) for each in (X, y, sample_weight)]
            start = None
            for index in order:
                result: Any = clone(self).set_params(**candidates[index])
                try:
                    start = result._fit(*data, start)
                except Exception as error:
                    result = error
                yield index, fold, result

    @property
    def _model(self) -> LinearModel:
        state = self.__dict__
        model = state.get("_built")
        if model is None or not self._agrees(model):
            coef, intercept = to_numpy(self.coef_), to_numpy(self.intercept_)
            weights = np.array(coef.toarray() if is_sparse(coef) else coef, float, ndmin=2).T
            model = self._model_type(weights, intercept + np.zeros(weights.shape[1]))
            self._remember(model)
        return model

    @_model.setter
    def _model(self, model: LinearModel) -> None:
        self._model_type = type(model)
        self.coef_ = self._export(_copy(self._coef_of(model)))
        self.intercept_ = self._export(_copy(model.intercept)) if self.fit_intercept else 0.0
        self._remember(model)

    def _model_for(self, X: Any) -> LinearModel:
        """Looking for edits among many weights would take longer than a few rows' products."""
        self._check_fitted()
        coef = self.coef_
        many = type(coef) is np.ndarray and coef.size > MANY_WEIGHTS and coef.dtype == FLOAT64
        if (
            many
            and self.device in ("auto", "cpu")
            and (type(X) is np.ndarray or is_scipy_sparse(X))
        ):
            weights = np.atleast_2d(coef).T
            if X.shape[1:] == weights.shape[:1] and (
                X.dtype == FLOAT64 or X.size <= 4 * len(weights)
            ):
                return BorrowedLinearModel(weights, to_numpy(self.intercept_))
        return self._model

    def _coef_of(self, model: LinearModel) -> Array:
        return model.weights.T

    def _remember(self, model: LinearModel) -> None:
        """NumPy attributes are remembered by value, which catches edits in place."""
        self._built = model
        self._seen_coef, self._seen_intercept = (
            (each, _content(each)) for each in (self.coef_, self.intercept_)
        )

    def _agrees(self, model: LinearModel) -> bool:
        return _same(self.coef_, self._seen_coef) and _same(self.intercept_, self._seen_intercept)

    def __getstate__(self) -> dict[str, Any]:
        dropped = ("_built", "_seen_coef", "_seen_intercept")
        return {k: v for k, v in super().__getstate__().items() if k not in dropped}

    def sparsify(self) -> Self:
        """Store ``coef_`` as a SciPy CSR array, which pickles smaller when most of it is zero.

        Returns
        -------
        self
        """
        self._check_fitted()
        self.coef_ = scipy.sparse.csr_array(to_numpy(self.coef_))
        return self

    def densify(self) -> Self:
        """Store ``coef_`` as a dense array again.

        Returns
        -------
        self
        """
        self._check_fitted()
        if is_sparse(self.coef_):
            self.coef_ = self._export(self.coef_.toarray())
        return self


def _copy(values: Array) -> Array:
    return values.copy("K") if type(values) is np.ndarray else values + 0.0


def _content(values: Any) -> bytes | None:
    return values.tobytes("A") if type(values) is np.ndarray else None


def _same(now: Any, seen: tuple[Any, bytes | None]) -> bool:
    return now is seen[0] and _content(now) == seen[1]


class LinearClassifier(LinearEstimator, Classifier):
    class_weight: Any
    _order: np.ndarray | None = None  # the classes in a LIBLINEAR file's order, which breaks ties

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model.

        Parameters
        ----------
        X : array or sparse matrix of shape (n_samples, n_features)
        y : array of shape (n_samples,)
            Class labels.
        sample_weight : array of shape (n_samples,), optional
            A factor on C for each row.

        Returns
        -------
        self
        """
        self._fit(X, y, sample_weight)
        return self

    def _training_targets(self, fit: Fit, y: Any, weight: Any) -> dict[str, Any]:
        classes, codes = fit.labels(y)
        self.__dict__.pop("_order", None)
        class_weight = resolve_class_weight(self.class_weight, classes, codes, weight)
        if not (class_weight[codes] if weight is None else class_weight[codes] * weight).any():
            raise ValueError(
                "Every row has zero weight once class_weight and sample_weight are multiplied, "
                "so there is nothing to fit. Give some rows a positive weight."
            )
        return {"y": codes, "n_classes": len(classes), "class_weight": class_weight}

    def _mapped_values(self, X: Any, then: Any, labels: bool = False) -> Array:
        """``then(values, backend)`` for the rows of X."""
        model = self._model_for(X)

        def evaluate(rows: Matrix, backend: Backend) -> Array:
            return model.values(rows, backend, then=lambda values: then(values, backend))

        return (self._predict_labels if labels else self._predict_values)(X, evaluate)

    def decision_function(self, X: Any) -> Array:
        """Return ``X @ coef_.T + intercept_``.

        Parameters
        ----------
        X : array or sparse matrix of shape (n_samples, n_features)

        Returns
        -------
        array of shape (n_samples, n_classes)
            With two classes, of shape (n_samples,) and positive for ``classes_[1]``.
        """
        return self._mapped_values(X, lambda Z, _: Z[:, 0] if Z.shape[1] == 1 else Z)

    def predict(self, X: Any) -> Array:
        """Return the class with the highest decision value.

        Parameters
        ----------
        X : array or sparse matrix of shape (n_samples, n_features)

        Returns
        -------
        array of shape (n_samples,)
        """
        return self._mapped_values(X, lambda Z, on: best_class(Z, on, self._order), labels=True)
