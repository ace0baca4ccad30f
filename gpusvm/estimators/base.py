"""What every estimator shares: the one way in for input, and the one way out for results."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Self

import array_api_compat as compat
import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.exceptions import NotFittedError
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import Tags
from sklearn.utils.validation import validate_data

from ..backends import to_numpy
from ..backends.arrays import FLOAT32, FLOAT64, fetched
from ..backends.memory import finish_work
from ..backends.protocol import Array, Backend, Matrix
from ..inputs.kinds import HOST, ArrayKind, unwrap
from ..inputs.matrix import InputMatrix, Progress
from ..training.progress import counting_rows
from .parameters import DEVICE, Constraints, check_parameters
from .validation import Classes, check_targets, check_weights, encode_labels

RowFunction = Callable[[Matrix, Backend], Array]


class Fit:
    """The checked input of one call of `fit`."""

    def __init__(self, estimator: Estimator, rows: InputMatrix, previous: dict[str, Any]) -> None:
        self._estimator, self._owner = estimator, type(estimator).__name__
        self.rows, self.backend, self.n_rows = rows, rows.backend, rows.shape[0]
        self.previous = previous  # the estimator's attributes before this fit

    @property
    def X(self) -> Matrix:
        return self.rows.whole()

    def labels(self, y: Any, min_classes: int = 2) -> tuple[np.ndarray, np.ndarray]:
        """The sorted classes and each row's index into them, on the host. Sets ``classes_``."""
        classes, codes = encode_labels(y, self.n_rows, self._owner)
        if len(classes) < min_classes:
            raise ValueError(
                f"The number of classes has to be greater than one; got 1 class, "
                f"{classes.tolist()[0]!r}. To model a single class, use OneClassSVM."
            )
        self._estimator._set_classes(classes)
        return classes, codes

    def targets(self, y: Any, multi_output: bool = False) -> np.ndarray:
        """Regression targets in float64, on the host."""
        targets, dtype = check_targets(y, self.n_rows, self._owner, multi_output)
        self._estimator._target_dtype = dtype
        return targets

    def weights(self, sample_weight: Any) -> np.ndarray | None:
        """Float64 weights on the host, which may be the caller's own array."""
        return check_weights(sample_weight, self.n_rows)


@functools.cache
def _merged_constraints(kind: type) -> Constraints:
    declared = (vars(base).get("_constraints", {}) for base in reversed(kind.__mro__))
    return {name: allowed for table in declared for name, allowed in table.items()}


class Estimator(BaseEstimator):
    """The base of all estimators. A subclass lists its parameters' limits in `_constraints`."""

    _constraints: ClassVar[Constraints] = {"device": DEVICE}

    device: str
    _origin: ArrayKind  # of the training X; present only once fitted
    _classes: Classes
    _target_dtype: np.dtype

    def _check_parameters(self) -> None:
        kind: Any = type(self)
        check_parameters(kind.__name__, vars(self), _merged_constraints(kind))

    def _named_kernel(self) -> str | None:
        kernel = getattr(self, "kernel", None)
        return kernel if isinstance(kernel, str) else None

    def _fitted_kernel(self) -> str | None:
        """The name of the fitted model's kernel, which decides what X may be at prediction."""
        return None

    @contextlib.contextmanager
    def _fitting(self, X: Any, features: bool = True) -> Iterator[Fit]:
        """Run a fit. If it fails or is interrupted, the estimator is left as it was before."""
        self._check_parameters()
        kernel = self._named_kernel()
        if compat.is_dask_array(X):
            rows = self._dask_rows(X, kernel)
        else:
            rows = InputMatrix(X, self.device, training=True, kernel=kernel)
        if kernel == "precomputed" and rows.shape[0] != rows.shape[1]:
            raise ValueError(
                "Precomputed matrix must be a square matrix. Input is a "
                f"{rows.shape[0]}x{rows.shape[1]} matrix."
            )
        previous = vars(self).copy()
        try:
            self._start_anew(rows.origin)
            if features:
                self.n_features_in_ = rows.shape[1]
                if hasattr(X, "columns"):
                    validate_data(self, X, skip_check_array=True)
            with rows.origin.computing(rows.backend):
                yield Fit(self, rows, previous)
                finish_work(rows.backend)  # the model may next be read on another stream
        except BaseException:
            self.__dict__ = previous
            raise

    def _dask_obstacle(self) -> str | None:
        """Why a fit with these parameters needs all rows in one place, if it does."""
        return "an exact kernel fit compares every row with every other"

    def _dask_rows(self, X: Any, kernel: str | None) -> InputMatrix:
        from ..inputs.dask_matrix import DaskMatrix

        if obstacle := self._dask_obstacle():
            raise TypeError(
                f"This {type(self).__name__} cannot be fitted on a Dask array: {obstacle}. These "
                "can: LSSVMClassifier and LSSVMRegressor with n_centers, such as 2000; and with "
                "the L2 penalty, LogisticRegression, LinearSVC(loss='squared_hinge') and "
                "LinearSVR(loss='squared_epsilon_insensitive'). Or fit on X.compute(), or on a "
                "sample: every fitted model predicts on Dask arrays."
            )
        return DaskMatrix(X, self.device, kernel)

    def _start_anew(self, origin: ArrayKind) -> None:
        if "_origin" in vars(self):
            for name in [name for name in vars(self) if name[-1] == "_" and name[0] != "_"]:
                delattr(self, name)
        self._origin = origin

    def _adopt(
        self,
        n_features: int | None,
        classes: Any = None,
        feature_names: Sequence[str] | None = None,
        target_dtype: Any = FLOAT32,
    ) -> None:
        """Count as fitted on NumPy input, for a model that was trained elsewhere."""
        self._origin, self._target_dtype = HOST, np.dtype(target_dtype)
        if n_features is not None:
            self.n_features_in_ = n_features
        if classes is not None:
            self._set_classes(to_numpy(classes))
        if feature_names is not None:
            self.feature_names_in_ = np.asarray(feature_names, dtype=object)

    def _set_classes(self, classes: np.ndarray) -> None:
        self._classes = Classes(classes)
        as_is = self._origin is HOST or not self._origin.holds(classes)
        self.classes_ = classes if as_is else self._export(classes)

    def _export(self, values: Array) -> Array:
        """A host or backend array, in the training X's type and on its device."""
        return self._origin.restore(values)

    def __sklearn_is_fitted__(self) -> bool:
        return "_origin" in vars(self)

    def _check_fitted(self) -> None:
        if "_origin" not in self.__dict__:
            raise NotFittedError(
                f"This {type(self).__name__} instance is not fitted yet. Call 'fit' with "
                "appropriate arguments before using this estimator."
            )

    def _query(self, X: Any, features: bool = True) -> InputMatrix:
        """The rows to predict, checked against what `fit` saw."""
        self._check_fitted()
        rows = InputMatrix(X, self.device, False, "X", self._fitted_kernel())
        if features:
            state = self.__dict__
            if "feature_names_in_" in state or hasattr(X, "columns"):
                self._compare_feature_names(X)
            if rows.shape[1] != state.get("n_features_in_", rows.shape[1]):
                raise ValueError(
                    f"X has {rows.shape[1]} features, but {type(self).__name__} is expecting "
                    f"{self.n_features_in_} features as input."
                )
        return rows

    def _compare_feature_names(self, X: Any) -> None:
        names = vars(self).get("feature_names_in_")
        given: Any = getattr(X, "columns", None)
        given = given.tolist() if hasattr(given, "tolist") else given
        # scikit-learn words every mismatch, but takes longer to find none than a prediction does.
        if names is None or given != names.tolist():
            validate_data(self, X, reset=False, skip_check_array=True)

    def _predict_values(
        self, X: Any, function: RowFunction, width: int = 0, features: bool = True
    ) -> Array:
        """Apply `function` to X in chunks, as `InputMatrix.map` does."""
        if compat.is_dask_array(X):
            return self._predict_lazily(Estimator._predict_values, X, function, width, features)
        return self._query(X, features).map(function, width, None, self._progress())

    def _predict_labels(
        self, X: Any, function: RowFunction, width: int = 0, features: bool = True
    ) -> Array:
        """The labels at the indices that `function` gives; NumPy if X's type cannot hold them."""
        if compat.is_dask_array(X):
            return self._predict_lazily(Estimator._predict_labels, X, function, width, features)
        rows = self._query(X, features)
        classes, progress = self._classes, self._progress()
        if rows.origin is HOST or not rows.origin.holds(classes.values):
            return rows.map(function, width, classes.values, progress)
        return rows.map(lambda X, on: classes.take(function(X, on), on), width, None, progress)

    def _predict_targets(
        self,
        X: Any,
        function: Callable[[Matrix, Backend, Any], Array],
        width: int = 0,
        features: bool = True,
    ) -> Array:
        """As `_predict_values`; `function` also gets the wider of X's and the target's dtype."""
        if compat.is_dask_array(X):
            return self._predict_lazily(Estimator._predict_targets, X, function, width, features)
        rows = self._query(X, features)
        wide = FLOAT64 in (rows.dtype, self._target_dtype) and rows.backend.has_float64
        dtype = rows.backend.xp.float64 if wide else rows.backend.xp.float32
        return rows.map(lambda X, on: function(X, on, dtype), width, None, self._progress())

    def _progress(self) -> Progress | None:
        if not self.__dict__.get("verbose"):
            return None
        return functools.partial(counting_rows, type(self).__name__)

    def _predict_lazily(self, method: Callable[..., Array], X: Any, *arguments: Any) -> Array:
        """A Dask array of ``method(self, block, *arguments)`` for the blocks of X."""
        from ..inputs.dask_tasks import map_rows, row_blocks

        self._check_fitted()
        X, quiet = row_blocks(X), object.__new__(type(self))
        # One row shows the shape and dtype of the result, on a machine that may have no card.
        quiet.__dict__.update(vars(self), verbose=False, device="cpu")
        row = np.ones((1, X.shape[1]), X.dtype)
        if vars(self).get("_function") is not None:
            row = unwrap(X._meta)[1].restore(row)  # a kernel function may insist on the type
        example = method(quiet, row, *arguments)
        quiet.device = self.device
        return map_rows(lambda block: method(quiet, block, *arguments), X, example)

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        return twin

    def __getstate__(self) -> dict[str, Any]:
        return {name: fetched(value) for name, value in super().__getstate__().items()}

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        kernel = self._named_kernel()
        tags.array_api_support = True
        tags.input_tags.pairwise = kernel == "precomputed"
        tags.input_tags.sparse = kernel != "precomputed"
        tags.input_tags.positive_only = kernel == "chi2"
        return tags


class Classifier(ClassifierMixin, Estimator):
    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy on the given rows.

        Parameters
        ----------
        X : array or sparse matrix of shape (n_samples, n_features)
        y : array of shape (n_samples,)
            True labels, of any array type.
        sample_weight : array of shape (n_samples,), optional

        Returns
        -------
        float
        """
        predicted = to_numpy(self.predict(X))
        return float(accuracy_score(fetched(y), predicted, sample_weight=fetched(sample_weight)))


class Regressor(RegressorMixin, Estimator):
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
        predicted = to_numpy(self.predict(X))
        return float(r2_score(fetched(y), predicted, sample_weight=fetched(sample_weight)))
