"""What estimators with a `kernel` parameter share: resolving it, and calling it if it is code."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from ..backends import is_sparse
from ..backends.protocol import KERNEL_NAMES, Array, Kernel, Matrix
from ..inputs.arrays import from_cuda_interface, is_cudf, is_dask, is_exotic, is_foreign, to_numpy
from ..inputs.kinds import unwrap
from ..inputs.matrix import InputMatrix
from ..models.arrays import CHUNK_ENTRIES
from ..models.fitted import FittedModel
from ..models.kernel import KernelModel
from ..training.data import TrainingData
from .base import Estimator
from .parameters import CALLABLE, GAMMA, Integer, Number, Options
from .subsets import subset

_RESULT = "The kernel function's result"


class KernelMachine(Estimator):
    """A callable kernel is trained and applied as the precomputed matrix that it returns."""

    _constraints = {
        "kernel": [Options(*KERNEL_NAMES), CALLABLE],
        "degree": [Integer(0, 2**31 - 1)],
        "gamma": GAMMA,
        "coef0": [Number()],
    }

    kernel: str | Callable[..., Any]
    degree: int
    gamma: str | float
    coef0: float
    _function: Callable[..., Any] | None = None  # the fitted kernel, if it was callable
    _training_rows: Any = None  # what `_function` is called with

    def _kernel_settings(self) -> dict[str, Any]:
        """The `kernel` and `gamma_rule` of the family's settings."""
        if callable(self.kernel):
            return {"kernel": Kernel("precomputed")}
        rule, number = (self.gamma, 1.0) if isinstance(self.gamma, str) else (None, self.gamma)
        kernel = Kernel(self.kernel, float(number), int(self.degree), float(self.coef0))
        return {"kernel": kernel, "gamma_rule": rule}

    def _read_training_data(self, X: Any, y: Any, sample_weight: Any) -> TrainingData:
        # With centres, a callable kernel's whole matrix is never needed.
        if not callable(self.kernel) or is_dask(X) or vars(self).get("n_centers"):
            return super()._read_training_data(X, y, sample_weight)
        X = from_cuda_interface(X)
        # The function may be slow, so all else is checked first.
        data = self._with_targets(InputMatrix(np.zeros((count_samples(X), 1))), y, sample_weight)
        self._check_feasible(data)
        K = InputMatrix(call_kernel(self.kernel, X, X), self.device, training=True)
        return replace(data, X=K, is_kernel_matrix=True)

    def _keep_rows(
        self, fitted: FittedModel, X: Any, data: TrainingData, train: np.ndarray | None = None
    ) -> FittedModel:
        if not callable(self.kernel):
            if data.is_kernel_matrix:
                self.n_features_in_ = fitted.width
            return fitted
        if data.is_kernel_matrix:
            X = from_cuda_interface(X) if train is None else subset(X, train)
        else:
            centres = fitted.details["support"]
            X = self._export(data.X.take(centres if train is None else train[centres]))
        self._keep_kernel(X)
        if "shape_fit" in fitted.details:
            shape = tuple(getattr(X, "shape", [count_samples(X)]))
            return replace(fitted, details=fitted.details | {"shape_fit": shape})
        return fitted

    def _keep_kernel(self, X: Any) -> None:
        """Remember a callable kernel and the rows, in copies that `set_params` cannot reach."""
        function: Any = self.kernel
        self._function = copy.deepcopy(function) if hasattr(function, "set_params") else function
        self._training_rows = _copy_of(X)

    def _query(self, X: Any, fitted: FittedModel | None = None) -> InputMatrix:
        if self._function is None:
            return super()._query(X, fitted)
        X, training_rows = from_cuda_interface(X), self._training_rows
        if type(X) is not type(training_rows) and (is_foreign(X) or is_foreign(training_rows)):
            training_rows = unwrap(X)[1].restore(unwrap(training_rows)[0])
        return _CalledKernel(self._function, X, training_rows, self.device)

    def _check_width(self, width: int, fitted: FittedModel) -> None:
        if self._function is None:
            super()._check_width(width, fitted)

    def _kernel_model(self) -> KernelModel:
        if not isinstance(model := self._fitted_model().model, KernelModel):
            raise AttributeError("This model is an approximation that has no support vectors.")
        return model

    def _linear_model(self) -> KernelModel:
        if (model := self._kernel_model()).kernel.name != "linear":
            raise AttributeError("coef_ is only available when using a linear kernel")
        return model

    def _support_rows(self) -> np.ndarray:
        model = self._kernel_model()
        rows = np.arange(len(model.coef)) if model.indices is None else model.indices
        return self._svm_model.details.get("support", rows)

    @cached_property
    def support_vectors_(self) -> Array:
        """The rows that have coefficients; empty for a precomputed or callable kernel."""
        vectors = self._kernel_model().vectors
        if self._svm_model.details.get("solver") == "primal":
            raise AttributeError("The primal solver keeps coef_, not rows. Use X[support_].")
        return self._export(np.empty((0, 0)) if vectors is None else vectors)

    @cached_property
    def intercept_(self) -> Array:
        """The constant in each output's decision function."""
        fitted = self._fitted_model()
        model: Any = fitted.model
        return self._export(to_numpy(model.intercept) * fitted.value_rule.sign)


def count_samples(rows: Any) -> int:
    if hasattr(rows, "shape") and len(rows.shape):
        return rows.shape[0]
    if hasattr(rows, "__len__") and not hasattr(rows, "shape"):
        return len(rows)
    raise TypeError(f"X must be an array or a sequence of samples. Got {type(rows).__name__}.")


def _copy_of(rows: Any) -> Any:
    if is_cudf(rows) or not is_foreign(rows):
        return copy.deepcopy(rows)
    if is_exotic(rows):  # borrowing would widen it
        return subset(rows, np.arange(len(rows)))
    borrowed, kind = unwrap(rows)
    with kind.computing(kind.home):
        return kind.restore(borrowed.copy() if hasattr(borrowed, "copy") else to_numpy(rows).copy())


def call_kernel(function: Callable[..., Any], X: Any, Y: Any) -> Any:
    expected = count_samples(X), count_samples(Y)
    K = function(X, Y)
    if is_sparse(K):
        K = K.toarray()
    elif not is_foreign(K):
        K = to_numpy(K)
    if tuple(K.shape) != expected:
        raise ValueError(
            f"{_RESULT} has shape {tuple(K.shape)} for {expected[0]} and {expected[1]} samples. "
            "It must have a row for each sample of its first argument, and a column for each of "
            "its second."
        )
    return K


class _CalledKernel(InputMatrix):
    """A function's kernel values against the training rows, computed one chunk at a time."""

    def __init__(self, function: Callable[..., Any], X: Any, training_rows: Any, device: str):
        self._function, self._samples, self._training_rows = function, X, training_rows
        n_rows, width = count_samples(X), count_samples(training_rows)
        # The values of one row are enough to tell where the rest will lie.
        self._small = n_rows * width <= CHUNK_ENTRIES
        super().__init__(self._values(0, n_rows if self._small else 1), device, name=_RESULT)
        self.shape = (n_rows, width)

    def _values(self, start: int, stop: int) -> Any:
        X = self._samples
        if stop - start < count_samples(X):
            X = X.tocsr() if is_sparse(X) else getattr(X, "iloc", X)
            X = X[start:stop, ...] if is_foreign(X) and not is_sparse(X) else X[start:stop]
        return call_kernel(self._function, X, self._training_rows)

    def _is_ready(self) -> bool:
        return self._small and super()._is_ready()

    def slice(self, start: int, stop: int) -> Matrix:
        if self._small:
            return super().slice(start, stop)
        values = self._values(start, min(stop, self.shape[0]))
        return InputMatrix(values, name=_RESULT, backend=self.backend).whole()

    # The function may use the GPU itself, which only the caller's thread is set up for.
    _streamed = InputMatrix._in_turn
