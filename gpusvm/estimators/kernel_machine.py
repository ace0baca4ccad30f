"""What estimators with a `kernel` parameter share: resolving it, and calling it if it is code."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

from ..backends import is_sparse, to_numpy
from ..backends.arrays import is_dask, is_foreign
from ..backends.protocol import KERNEL_NAMES, Backend, Kernel, Matrix
from ..inputs.kinds import unwrap
from ..inputs.matrix import InputMatrix
from ..models.arrays import CHUNK_ENTRIES
from ..training.gamma import resolve_gamma
from .base import Estimator
from .parameters import CALLABLE, GAMMA, Integer, Number, Options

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
    _model: Any
    _function: Callable[..., Any] | None = None  # the fitted kernel, if it was callable
    _training_rows: Any = None  # what `_function` is called with

    def _fitting(self, X: Any, features: bool = True) -> Any:
        """As the base's; for a callable kernel, the fit's X is the kernel matrix."""
        if not callable(self.kernel) or is_dask(X):
            return super()._fitting(X, features)
        self._check_parameters()
        return super()._fitting(_gram(self.kernel, X, X), False)

    def _keep_kernel(self, X: Any) -> None:
        """Within a fit, remember a callable kernel and a copy of the caller's rows."""
        if callable(self.kernel):
            self._function, self._training_rows = self.kernel, _copy_of(X)
        elif self._function is not None:
            self._function = self._training_rows = None

    def _resolve_kernel(self, X: Matrix | InputMatrix, backend: Backend) -> Kernel:
        if callable(self.kernel):
            return Kernel("precomputed")
        gamma = resolve_gamma(self.gamma, self.kernel, X, backend)
        return Kernel(self.kernel, gamma, int(self.degree), float(self.coef0))

    def _fitted_kernel(self) -> str | None:
        kernel = getattr(self._model, "kernel", None)
        return None if kernel is None else kernel.name

    def _query(self, X: Any, features: bool = True) -> InputMatrix:
        if self._function is None:
            return super()._query(X, features)
        training_rows = self._training_rows
        if type(X) is not type(training_rows) and (is_foreign(X) or is_foreign(training_rows)):
            training_rows = unwrap(X)[1].restore(unwrap(training_rows)[0])
        return _CalledKernel(self._function, X, training_rows, self.device)


def count_samples(rows: Any) -> int:
    if hasattr(rows, "shape") and len(rows.shape):
        return rows.shape[0]
    if hasattr(rows, "__len__") and not hasattr(rows, "shape"):
        return len(rows)
    raise TypeError(f"X must be an array or a sequence of samples. Got {type(rows).__name__}.")


def _copy_of(rows: Any) -> Any:
    if not is_foreign(rows):
        return copy.deepcopy(rows)
    borrowed, origin = unwrap(rows)
    return origin.restore(borrowed.copy() if hasattr(borrowed, "copy") else to_numpy(rows).copy())


def _gram(function: Callable[..., Any], X: Any, Y: Any) -> Any:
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
        return _gram(self._function, X, self._training_rows)

    def _is_ready(self) -> bool:
        return self._small and super()._is_ready()

    def slice(self, start: int, stop: int) -> Matrix:
        if self._small:
            return super().slice(start, stop)
        values = self._values(start, min(stop, self.shape[0]))
        return InputMatrix(values, name=_RESULT, backend=self.backend).whole()

    # The function may use the card itself, which only the caller's thread is set up for.
    _streamed = InputMatrix._in_turn
