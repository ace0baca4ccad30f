"""What the linear estimators share: training, warm starts, and weights that users may edit."""

from __future__ import annotations

import dataclasses
import math
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import scipy.sparse
from array_api_compat import is_writeable_array

from ..backends import is_sparse
from ..backends.protocol import Array
from ..inputs.arrays import is_foreign, to_numpy
from ..inputs.kinds import unwrap
from ..models.fitted import FittedModel, model_on_host
from ..models.linear import LinearModel
from ..models.precision import Logarithms
from ..training.cross_validation import FoldFits
from ..training.data import TrainingData
from ..training.linear import LinearSettings, linear_folds, train_linear
from ..training.progress import ProgressBar
from .base import Classifier, Estimator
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

    C: float
    tol: float
    dual: bool | str
    fit_intercept: bool
    intercept_scaling: float
    random_state: Any
    max_iter: int
    coef_: Array
    intercept_: Array
    n_iter_: Any
    # `_svm_model` has all but the weights. This is the whole model, after the two attributes that
    # it was made of and the content of a sparse `coef_`.
    _built: tuple[Any, Any, bytes | None, FittedModel] | None = None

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

    def _training_settings(
        self, data: TrainingData, bar: ProgressBar | None = None
    ) -> LinearSettings:
        return dataclasses.replace(
            self._objective(),
            dual=None if self.dual == "auto" else bool(self.dual),
            C=float(self.C),
            tol=float(self.tol),
            max_iter=min(int(self.max_iter), 1 << 40),
            bias=float(self.intercept_scaling) if self.fit_intercept else 0.0,
            seed=self._draw_seed(),
            progress=partial(bar.stage, "objective") if bar else None,
            explain=bar.write if bar else None,
        )

    def _dask_obstacle(self) -> str | None:
        objective = self._objective()
        if objective.smooth:
            return None
        return f"loss={objective.loss!r} with penalty={objective.penalty!r} is not smooth"

    def _train_folds(
        self, data: TrainingData, trains: list[np.ndarray], candidates: list[Any]
    ) -> FoldFits:
        return linear_folds(data, trains, candidates)

    def _convergence_warning(self, fitted: FittedModel) -> str | None:
        n_iter, converged = fitted.history["n_iter"], fitted.history["converged"]
        if converged.all():
            return None
        if n_iter[~converged].max() >= self.max_iter:
            cause = f"within max_iter={self.max_iter}. Increase it, or tol"
        else:
            cause = "because rounding hides all further progress. Use a smaller C"
        return f"{type(self).__name__} failed to converge {cause}, or centre and scale the data."

    def _hold_model(self, fitted: FittedModel) -> None:
        model: Any = fitted.model
        is_new, fitted = "solutions" in fitted.history, dataclasses.replace(fitted, history={})
        hollow = type(model)(np.zeros((1, model.n_outputs)), np.zeros(model.n_outputs))
        super()._hold_model(
            dataclasses.replace(fitted, model=hollow, n_features=fitted.n_features and 1)
        )
        coef = self._coef_of(model)
        self.coef_ = self._export(coef if is_new and type(coef) is np.ndarray else _copy(coef))
        has_intercept = self.fit_intercept or fitted.multinomial or to_numpy(model.intercept).any()
        self.intercept_ = self._export(_copy(model.intercept)) if has_intercept else 0.0
        # JAX's copy of the weights may be narrower than the model's, and cannot be edited.
        self._built = (self.coef_, self.intercept_, None, fitted) if _frozen(self.coef_) else None
        self._fitted_model()

    def _coef_of(self, model: LinearModel) -> Array:
        flat = self._svm_model.classes is None and model.n_outputs == 1
        return model.weights[:, 0] if flat else model.weights.T

    def __sklearn_is_fitted__(self) -> bool:
        return "coef_" in self.__dict__ and "intercept_" in self.__dict__

    def _fitted_model(self) -> FittedModel:
        self._check_fitted()
        coef, intercept, built = self.coef_, self.intercept_, self._built
        content = (
            coef.tocsr().data.tobytes() + to_numpy(intercept).tobytes() if is_sparse(coef) else None
        )
        # The model looks into dense attributes, and so sees edits, until it has made copies.
        stale = built and built[3].model.has_cache and content is None and not _frozen(coef)
        if (
            built
            and not stale
            and built[0] is coef
            and built[1] is intercept
            and built[2] == content
        ):
            return built[3]
        self._built = (
            coef,
            intercept,
            content,
            (fitted := self._model_from_weights(coef, intercept)),
        )
        return fitted

    def _model_from_weights(self, coef: Any, intercept: Any) -> FittedModel:
        coef, intercept = _view(coef.toarray() if is_sparse(coef) else coef), _view(intercept)
        weights = coef.T if coef.ndim == 2 else coef[:, None] if coef.ndim else coef[None, None]
        if (
            weights.ndim != 2
            or 0 in weights.shape
            or math.prod(intercept.shape) not in (1, weights.shape[1])
        ):
            raise ValueError(
                f"coef_ has the shape {coef.shape} and intercept_ {intercept.shape}, but they need "
                "a row and an entry for each output."
            )
        width, n_outputs = weights.shape
        rest: Any = self.__dict__.get("_svm_model")
        if rest is None or rest.model.n_outputs != n_outputs:  # the user has assigned the weights
            classes = np.arange(max(n_outputs, 2)) if isinstance(self, Classifier) else None
            multinomial = vars(self).get("solver", "liblinear") != "liblinear"
            model = LinearModel(weights, intercept)
            rest = FittedModel(
                self._public_name, model, classes, n_features=1, multinomial=multinomial
            )
        if intercept.shape != (n_outputs,):
            intercept = np.broadcast_to(to_numpy(intercept).reshape(-1), n_outputs)
        model = type(rest.model)(weights, intercept)
        return dataclasses.replace(rest, model=model, n_features=rest.n_features and width)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        if self._built and _frozen(self.coef_):  # keep the weights at their full precision
            model: Any = model_on_host(self._fitted_model().model)
            state["coef_"] = model.weights.T.reshape(state["coef_"].shape)
            if is_foreign(self.intercept_):
                state["intercept_"] = np.array(model.intercept)
        return state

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


def _frozen(values: Any) -> bool:
    return is_foreign(values) and not is_writeable_array(values)


def _view(values: Any) -> Array:
    """An array of a backend that shares the memory of `values`, if that is an array."""
    return unwrap(values)[0] if is_foreign(values) and not _frozen(values) else to_numpy(values)


def _copy(values: Array) -> Array:
    return values.copy("K") if type(values) is np.ndarray else values + 0.0


class LinearClassifier(LinearEstimator, Classifier):
    class_weight: Any

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model.

        Parameters
        ----------
        X : array or sparse matrix of shape (n_samples, n_features)
        y : array of shape (n_samples,), or array or sparse matrix of shape (n_samples, n_labels)
            Class labels, or a multilabel indicator matrix of 0 and 1.
        sample_weight : array of shape (n_samples,), optional
            A factor on C for each row.

        Returns
        -------
        self
        """
        with self._fitting(X, y, sample_weight) as fit:
            fit.model = train_linear(
                fit.data, self._training_settings(fit.data, fit.bar), fit.earlier
            )
        return self

    def _probabilities(self, X: Any, log: bool = False) -> Array:
        fitted = self._fitted_model()
        rule = fitted.probability_rule
        return self._apply_rule(X, fitted, Logarithms(rule) if log else rule)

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
        fitted = self._fitted_model()
        return self._apply_rule(X, fitted, fitted.value_rule)

    def predict(self, X: Any) -> Array:
        """Return the class with the highest decision value, or the labels with a positive one.

        Parameters
        ----------
        X : array or sparse matrix of shape (n_samples, n_features)

        Returns
        -------
        array of shape (n_samples,) or (n_samples, n_labels)
        """
        fitted = self._fitted_model()
        return self._predicted_labels(X, fitted, fitted.label_rule)
