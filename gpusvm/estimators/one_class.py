"""Outlier detection with a kernel."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any, Self

import numpy as np
from sklearn.base import OutlierMixin

from ..backends.protocol import Array, Backend, Matrix
from ..models.arrays import on_host
from .base import Fit
from .svm_base import BaseSVM, Targets
from .svm_docs import documented


@documented
class OneClassSVM(OutlierMixin, BaseSVM):
    """Enclose all but about a fraction `nu` of the training rows.

    Parameters
    ----------
    nu : float, default=0.5
        At most this share of the rows falls outside, and at least this share supports the
        boundary. In (0, 1].
    {kernel}
    {solver}

    Attributes
    ----------
    offset_ : array of shape (1,)
        ``decision_function = score_samples - offset_``.
    {attributes}
    """

    _form = "one_class"
    # LIBSVM calls a row on the boundary an outlier, so a model from one of its files does too.
    _boundary_is_inside = True

    def __init__(
        self,
        *,
        nu: float = 0.5,
        kernel: str | Callable[..., Any] = "rbf",
        degree: int = 3,
        gamma: str | float = "scale",
        coef0: float = 0.0,
        shrinking: bool = True,
        tol: float = 1e-3,
        cache_size: float = 200,
        verbose: int = False,
        max_iter: int = -1,
        warm_start: bool = False,
        device: str = "auto",
    ) -> None:
        self._set_all(locals())

    @documented
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Find the boundary around X.

        Parameters
        ----------
        {X}
        y : ignored
        {sample_weight}

        Returns
        -------
        self
        """
        self._fit(X, y, sample_weight)
        return self

    def _targets(self, fit: Fit, y: Any, sample_weight: Any) -> Targets:
        self.__dict__.pop("_boundary_is_inside", None)
        return Targets(None, fit.weights(sample_weight))

    def _values(self, X: Matrix, backend: Backend) -> Array:
        return self._model.values(X, backend)[:, 0]

    @documented
    def decision_function(self, X: Any) -> Array:
        """Return values that are negative outside the boundary.

        Parameters
        ----------
        {X}

        Returns
        -------
        array of shape (n_samples,)
        """
        return self._predict_values(X, self._values)

    @documented
    def score_samples(self, X: Any) -> Array:
        """Return the decision values without their intercept; lower is more unusual.

        Parameters
        ----------
        {X}

        Returns
        -------
        array of shape (n_samples,)
        """
        self._check_fitted()
        intercept = float(on_host(self._model.intercept)[0])
        return self._predict_values(X, lambda X, backend: self._values(X, backend) - intercept)

    @documented
    def predict(self, X: Any) -> Array:
        """Return -1 for outliers and 1 for other rows.

        Parameters
        ----------
        {X}

        Returns
        -------
        array of shape (n_samples,)
        """

        def labels(X: Matrix, backend: Backend) -> Array:
            xp, values = backend.xp, self._values(X, backend)
            inside = values >= 0 if self._boundary_is_inside else values > 0
            return xp.astype(inside, xp.int64 if backend.has_float64 else xp.int32) * 2 - 1

        return self._predict_values(X, labels)

    @cached_property
    def offset_(self) -> Array:
        """What `decision_function` takes off `score_samples`."""
        self._check_fitted()
        return self._export(np.negative(on_host(self._model.intercept)))
