"""What every estimator shares: it validates, calls training, and holds one `FittedModel`."""

from __future__ import annotations

import contextlib
import copy
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self, TypeVar

import array_api_compat as compat
import numpy as np
from scipy.sparse import csr_array, csr_matrix, sparray
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import Tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import validate_data

from ..backends import cpu_backend, is_sparse
from ..backends.protocol import Array
from ..inputs.arrays import (
    fetched,
    floating_dtype,
    is_dask,
    is_dask_frame,
    to_numpy,
    with_readable_names,
)
from ..inputs.kinds import HOST, ArrayKind
from ..inputs.matrix import InputMatrix
from ..models.fitted import RULES, FittedModel, model_on_host
from ..models.precision import LabelRule, Rule
from ..training.cross_validation import FoldFits
from ..training.data import TrainingData
from ..training.progress import ProgressBar, counting_rows, progress_bar
from . import pickles
from .folds import Folds, fitted_copies
from .onnx_registry import known_to_skl2onnx
from .parameters import DEVICE, Constraints, check_parameters
from .targets import Labels, check_targets, check_weights, encode_labels

F = TypeVar("F")

# The entries of `FittedModel.details` that are attributes too, with an underscore after the name.
DETAILS = (
    *("n_iter", "fit_status", "shape_fit", "class_weight"),
    *("solver", "residual", "loo_residuals", "agreement"),
)
_FIELDS = ("classes", "noise_scale", "density_marks")  # the same for its fields


class Fit:
    """One call of `fit`: its checked input, and the model that the caller makes of it."""

    model: FittedModel

    def __init__(self, data: TrainingData, bar: ProgressBar | None, earlier: FittedModel | None):
        self.data, self.bar, self.earlier = data, bar, earlier  # `earlier` is for a warm start


@functools.cache
def _merged_constraints(kind: type) -> Constraints:
    declared = (vars(base).get("_constraints", {}) for base in reversed(kind.__mro__))
    return {name: allowed for table in declared for name, allowed in table.items()}


@functools.cache
def _lazy_attributes(kind: type) -> list[str]:
    members = (item for base in kind.__mro__ for item in vars(base).items())
    return [name for name, each in members if isinstance(each, functools.cached_property)]


class Estimator(BaseEstimator):
    """The base of all estimators. A subclass lists its parameters' limits in `_constraints`."""

    _constraints: ClassVar[Constraints] = {"device": DEVICE}
    _public_name: ClassVar[str]  # of the public class that this is, or derives from
    _path_parameters: ClassVar[tuple[str, ...]] = ("C",)  # what `_fit_path` can vary

    device: str
    verbose: int
    classes_: Array
    n_features_in_: int
    feature_names_in_: np.ndarray
    _svm_model: FittedModel
    _array_kind: ArrayKind = HOST  # of the training X

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.__module__.startswith(f"{__package__}.") and cls.__name__ in RULES:
            cls._public_name = cls.__name__
        if hasattr(cls, "_public_name"):
            known_to_skl2onnx(cls)

    # What each family supplies

    def _training_settings(self, data: TrainingData, bar: ProgressBar | None = None) -> Any:
        """The parameters, as the family's training takes them."""
        raise NotImplementedError

    def _train_folds(
        self, data: TrainingData, trains: list[np.ndarray], candidates: list[Any]
    ) -> FoldFits:
        raise NotImplementedError

    def _convergence_warning(self, fitted: FittedModel) -> str | None:
        """Why the fit has not converged, if it has not."""
        raise NotImplementedError

    def _final_figures(self, fitted: FittedModel) -> dict[str, Any]:
        """The figures with which the progress bar ends."""
        return {"objective": float(fitted.history["objective"].sum())}

    def _check_feasible(self, data: TrainingData) -> None:
        """Refuse what the targets and weights alone rule out."""

    def _dask_obstacle(self) -> str | None:
        """Why a fit with these parameters needs all rows in one place, if it does."""
        return "an exact kernel fit compares every row with every other"

    # Fitting

    def _check_parameters(self) -> None:
        kind: Any = type(self)
        check_parameters(kind.__name__, vars(self), _merged_constraints(kind))

    def _named_kernel(self) -> str | None:
        kernel = getattr(self, "kernel", None)
        return kernel if isinstance(kernel, str) else None

    def _draw_seed(self) -> int:
        seed = getattr(self, "random_state", None) or 0
        return int(seed.randint(2**31 - 1) if isinstance(seed, np.random.RandomState) else seed)

    @contextlib.contextmanager
    def _fitting(self, X: Any, y: Any, sample_weight: Any) -> Iterator[Fit]:
        """Run a fit. If it fails or is interrupted, the estimator is left as it was before."""
        before = vars(self).copy()
        try:
            self._check_parameters()
            warm = before.get("warm_start") and self.__sklearn_is_fitted__()
            earlier = self._fitted_model() if warm else None
            data = self._start_anew(X, y, sample_weight)
            with (
                progress_bar(self.verbose, type(self).__name__) as bar,
                self._array_kind.computing(data.backend),
            ):
                yield (fit := Fit(data, bar, earlier))
                self._hold_model(self._keep_rows(fit.model, X, data))
                if bar:
                    bar.show(0, **self._final_figures(fit.model))
                data.backend.synchronize()  # the model may next be read on another stream
            self._warn_unless_converged(fit.model)  # which raises, if warnings are errors
        except BaseException:
            self.__dict__ = before
            raise

    def _warn_unless_converged(self, fitted: FittedModel) -> None:
        if message := self._convergence_warning(fitted):
            warnings.warn(message, ConvergenceWarning, stacklevel=5)  # the caller of `fit`

    def _start_anew(self, X: Any, y: Any, sample_weight: Any) -> TrainingData:
        if old := self.__dict__.pop("_svm_model", None):
            # Any other attribute belongs to the user, or to a subclass.
            names = [*old.details, *(name for name in _FIELDS if getattr(old, name) is not None)]
            names += ["n_features_in", "feature_names_in", "first_index"]
            names += ["classes"] * (old.density_marks is not None)
            kind: Any = type(self)
            lazy = [name for name in _lazy_attributes(kind) if name.endswith("_")]
            for name in *lazy, *(f"{name}_" for name in names), "_function", "_training_rows":
                self.__dict__.pop(name, None)
        data = self._read_training_data(X, y, sample_weight)
        self._array_kind = data.X.kind
        return data

    def _read_training_data(self, X: Any, y: Any, sample_weight: Any) -> TrainingData:
        kernel = self._named_kernel()
        if compat.is_dask_array(X) or is_dask_frame(X):
            from ..inputs.dask_matrix import DaskMatrix

            self._check_dask()
            distributed = DaskMatrix(X, self.device, kernel, per_row=(y, sample_weight))
            rows: InputMatrix = distributed
            y, sample_weight = distributed.per_row
        else:
            rows = InputMatrix(X, self.device, training=True, kernel=kernel)
            y, sample_weight = aligned_on_host(X, y, sample_weight)
        if kernel == "precomputed" and rows.shape[0] != rows.shape[1]:
            raise ValueError(
                "Precomputed matrix must be a square matrix. Input is a "
                f"{rows.shape[0]}x{rows.shape[1]} matrix."
            )
        self.n_features_in_ = rows.shape[1]
        if hasattr(X, "columns"):
            validate_data(self, with_readable_names(X), skip_check_array=True)
        return self._with_targets(rows, y, sample_weight)

    def _check_dask(self) -> None:
        if obstacle := self._dask_obstacle():
            raise TypeError(
                f"This {type(self).__name__} cannot be fitted on a Dask array: {obstacle}. These "
                "can: LSSVMClassifier and LSSVMRegressor with n_centers, such as 2000; and with "
                "the L2 penalty, LogisticRegression, LinearSVC(loss='squared_hinge') and "
                "LinearSVR(loss='squared_epsilon_insensitive'). Or fit on X.compute(), or on a "
                "sample: every fitted model predicts on Dask arrays."
            )

    def _with_targets(self, rows: InputMatrix, y: Any, sample_weight: Any) -> TrainingData:
        n_rows, owner, rule = rows.shape[0], type(self).__name__, RULES[self._public_name]
        classes, details = None, {}
        if rule == "one-class":
            y = None
        elif rule == "regression":
            y, dtype = check_targets(y, n_rows, owner, self._public_name == "LSSVMRegressor")
            details = {"target_dtype": dtype.name} | ({"target_is_2d": True} if y.ndim > 1 else {})
        else:
            if is_sparse(y):
                details = {"sparse_target": "array" if isinstance(y, sparray) else "matrix"}
            classes, y = encode_labels(y, n_rows, owner, multilabel=True)
            if len(classes) < 2:
                raise ValueError(
                    f"The number of classes has to be greater than one; got 1 class, "
                    f"{classes.tolist()[0]!r}. To model a single class, use OneClassSVM."
                )
        weight, class_weight = check_weights(sample_weight, n_rows), vars(self).get("class_weight")
        pairwise = self._named_kernel() == "precomputed"
        data = TrainingData(rows, y, weight, classes, class_weight, pairwise, details)
        against_rest = rule == "one-vs-one" and vars(self).get("multi_class") == "ovr"
        return replace(data, one_vs_rest=against_rest and y.ndim == 1 and data.n_classes > 2)

    def _keep_rows(
        self, fitted: FittedModel, X: Any, data: TrainingData, train: np.ndarray | None = None
    ) -> FittedModel:
        """Remember what prediction needs of the caller's X, or of its rows in a fold."""
        return fitted

    def _hold_model(self, fitted: FittedModel) -> None:
        """Become the estimator of this model. Arrays take the training X's type and device."""
        self._svm_model = fitted
        for name in fitted.details.keys() & DETAILS:
            value = fitted.details[name]
            setattr(self, f"{name}_", self._export(value) if type(value) is np.ndarray else value)
        if (classes := fitted.classes) is not None:
            as_is = self._array_kind is HOST or not self._array_kind.holds(classes)
            self.classes_ = classes if as_is else self._export(classes)
        if fitted.labels is not None:
            self._label_cache = Labels(fitted.labels, self._given_labels(fitted))

    def _export(self, values: Array) -> Array:
        """A host or backend array, in the training X's type and on its device."""
        return self._array_kind.restore(values)

    def _fit_path(
        self, X: Any, y: Any, sample_weight: Any, folds: Folds, candidates: Sequence[dict[str, Any]]
    ) -> Iterator[tuple[int, int, Self]]:
        """For `SVMSearchCV`: each candidate's index, each fold's, and a fitted copy."""
        return fitted_copies(self, X, y, sample_weight, folds, candidates)

    def _copy_with(self, parameters: dict[str, Any]) -> Self:
        """A copy with other parameters, which draws its seed as a clone would."""
        twin = copy.copy(self)
        twin.__dict__.update(parameters)
        if isinstance(state := vars(twin).get("random_state"), np.random.RandomState):
            twin.__dict__["random_state"] = copy.deepcopy(state)
        return twin

    # The fitted model

    def __sklearn_is_fitted__(self) -> bool:
        return "_svm_model" in self.__dict__

    def _check_fitted(self) -> None:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(
                f"This {type(self).__name__} instance is not fitted yet. Call 'fit' with "
                "appropriate arguments before using this estimator."
            )

    def _fitted_model(self) -> FittedModel:
        self._check_fitted()
        return self._svm_model

    def _given_labels(self, fitted: FittedModel) -> Any:
        return fitted.labels if fitted.rule == "multilabel" else self.__dict__.get("classes_")

    def _current_labels(self, fitted: FittedModel) -> Labels:
        """Predictions follow ``classes_``, which users may assign; an indicator matrix does not."""
        assert fitted.labels is not None
        labels, given = self.__dict__.get("_label_cache"), self._given_labels(fitted)
        if given is None and fitted.classes is not None:
            raise NotFittedError(f"This {type(self).__name__} has no classes_. Assign them too.")
        if labels is None or labels.source is not given:
            labels = self._label_cache = Labels(
                fitted.labels if given is None else to_numpy(given), given
            )
        if labels.values.shape != fitted.labels.shape:
            raise ValueError(
                f"classes_ has the shape {labels.values.shape}, but the model has "
                f"{len(fitted.labels)} classes."
            )
        return labels

    def _described_model(self) -> FittedModel:
        """The model on the host, with all that a file or a converter needs of the estimator."""
        fitted, state = self._fitted_model(), vars(self)
        public: Any = next(kind for kind in type(self).__mro__ if "_public_name" in vars(kind))
        parameters = {key: state[key] for key in public._get_param_names() if key != "device"}
        if getattr(parameters.get("class_weight"), "items", None):
            parameters["class_weight"] = dict(parameters["class_weight"])
        names, classes = state.get("feature_names_in_"), fitted.classes
        if classes is not None and fitted.rule != "multilabel":
            classes = self._current_labels(fitted).values
        return replace(
            fitted,
            model=model_on_host(fitted.model),
            classes=classes,
            feature_names=None if names is None else [str(each) for each in names],
            parameters=parameters,
        )

    @classmethod
    def _from_description(cls, fitted: FittedModel) -> Self:
        """The estimator, with NumPy attributes, of a model that was trained elsewhere."""
        estimator = cls()
        for key in fitted.parameters.keys() - (vars(estimator).keys() - {"device"}):
            raise ValueError(f"{cls.__name__} has no parameter {key!r} in this release.")
        names, details = fitted.feature_names, dict(fitted.details)
        if "shape_fit" in details and isinstance(details["shape_fit"], list):
            details["shape_fit"] = tuple(details["shape_fit"])
        attributes = {
            "n_features_in_": fitted.n_features,
            "feature_names_in_": None if names is None else np.asarray(names, dtype=object),
            "first_index_": 0 if fitted.first_index == 0 else None,
            "noise_scale_": fitted.noise_scale,
            "density_marks_": fitted.density_marks,
            "classes_": None if fitted.density_marks is None else np.array([-1, 1]),
        }
        attributes = {name: value for name, value in attributes.items() if value is not None}
        estimator.__dict__.update(fitted.parameters | attributes)
        estimator._hold_model(replace(fitted, estimator=cls._public_name, details=details))
        return estimator

    # Predicting

    def _query(self, X: Any, fitted: FittedModel | None = None) -> InputMatrix:
        """The rows to predict, checked against what `fit` saw."""
        fitted = fitted or self._fitted_model()
        rows = InputMatrix(X, self.device, False, "X", fitted.kernel_name)
        if "feature_names_in_" in self.__dict__ or hasattr(X, "columns"):
            self._compare_feature_names(X)
        self._check_width(rows.shape[1], fitted)
        return rows

    def _check_width(self, width: int, fitted: FittedModel) -> None:
        if width != (fitted.n_features or width):
            raise ValueError(
                f"X has {width} features, but {type(self).__name__} is expecting "
                f"{fitted.n_features} features as input."
            )

    def _compare_feature_names(self, X: Any) -> None:
        names = vars(self).get("feature_names_in_")
        given: Any = getattr(X, "columns", None)
        given = given.tolist() if hasattr(given, "tolist") else given
        # scikit-learn words every mismatch, but takes longer to find none than a prediction does.
        if names is None or given != names.tolist():
            validate_data(self, with_readable_names(X), reset=False, skip_check_array=True)

    def _apply_rule(self, X: Any, fitted: FittedModel, rule: Rule) -> Array:
        """The rule's answer for each row of X, in X's array type if that can hold it."""
        if type(X) is not np.ndarray and (compat.is_dask_array(X) or is_dask_frame(X)):
            return self._predict_lazily(X, fitted, rule)
        rows, wide = self._query(X, fitted), fitted.has_float64_targets
        function, width = fitted.answering(rule, rows.backend, wide, rows.shape[0])
        progress = functools.partial(counting_rows, type(self).__name__) if self.verbose else None
        if not isinstance(rule, LabelRule):
            return rows.map(function, width, None, progress)
        labels = self._current_labels(fitted)
        if rows.kind is HOST or not rows.kind.holds(labels.values):
            return rows.map(function, width, labels.values, progress)
        return rows.map(lambda X, on: labels.take(function(X, on), on), width, None, progress)

    def _predict_lazily(self, X: Any, fitted: FittedModel, rule: Rule) -> Array:
        from ..inputs.dask_tasks import frame_dtype, map_partitions, map_rows, row_blocks

        quiet = self._copy_with({"verbose": False})
        if framed := is_dask_frame(X):
            width, dtype = len(X.columns), frame_dtype(X)
            self._compare_feature_names(X)
        else:
            width, dtype = (X := row_blocks(X)).shape[1], floating_dtype(X.dtype)
        self._check_width(width, fitted)
        example = rule(np.zeros((1, fitted.model.n_outputs)), cpu_backend())
        if isinstance(rule, LabelRule):
            example = self._current_labels(fitted).values[example]
        else:
            example = example.astype(np.float64 if fitted.has_float64_targets else dtype)
        return (map_partitions if framed else map_rows)(
            lambda block: quiet._apply_rule(block, quiet._fitted_model(), rule), X, example
        )

    # Copies and pickles

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        return twin

    def __getstate__(self) -> dict[str, Any]:
        return pickles.plain_state(super().__getstate__().copy())  # other threads may predict

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(pickles.live_state(state, self._public_name))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        kernel = self._named_kernel()
        tags.array_api_support = True
        tags.input_tags.pairwise = kernel == "precomputed"
        tags.input_tags.sparse = kernel != "precomputed"
        tags.input_tags.positive_only = kernel == "chi2"
        return tags


def method_if(check: Callable[[Any], Any]) -> Callable[[F], F]:
    """scikit-learn's `available_if`, through which type checkers still see the method."""
    return available_if(check)


def aligned_on_host(X: Any, *per_row: Any) -> Sequence[Any]:
    """Arrays with an entry for each row of X. Lazy ones are computed together, to stay aligned."""
    if any(map(is_dask, per_row)):
        from ..inputs.dask_alignment import fetch_aligned

        per_row = tuple(fetch_aligned(X, *per_row))
    return [fetched(each) for each in per_row]


class Classifier(ClassifierMixin, Estimator):
    def _predicted_labels(self, X: Any, fitted: FittedModel, rule: LabelRule) -> Array:
        """A sparse indicator matrix in `fit` gives one here, where the result is on the host."""
        labels = self._apply_rule(X, fitted, rule)
        if type(labels) is np.ndarray and (kind := fitted.details.get("sparse_target")):
            return (csr_array if kind == "array" else csr_matrix)(labels)
        return labels

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy on the given rows.

        Parameters
        ----------
        X : array or sparse matrix of shape (n_samples, n_features)
        y : array of shape (n_samples,) or (n_samples, n_labels)
            True labels, of any array type. Of several labels, a row must have all right.
        sample_weight : array of shape (n_samples,), optional

        Returns
        -------
        float
        """
        predicted, y, sample_weight = aligned_on_host(X, self.predict(X), y, sample_weight)
        return float(accuracy_score(y, predicted, sample_weight=sample_weight))


class Regressor(RegressorMixin, Estimator):
    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the coefficient of determination, R², on the given rows.

        Parameters
        ----------
        X : array or sparse matrix of shape (n_samples, n_features)
        y : array of shape (n_samples,) or (n_samples, n_targets)
            True targets, of any array type.
        sample_weight : array of shape (n_samples,), optional

        Returns
        -------
        float
        """
        predicted, y, sample_weight = aligned_on_host(X, self.predict(X), y, sample_weight)
        return float(r2_score(y, predicted, sample_weight=sample_weight))
