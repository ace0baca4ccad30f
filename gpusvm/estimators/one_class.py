"""Outlier detection with a kernel."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any, Self

import numpy as np
from sklearn.base import OutlierMixin

from ..backends.protocol import Array
from ..inputs.arrays import to_numpy
from ..models.approximate import TableModel
from ..models.precision import Values
from ..training.svm import train_svm
from .base import method_if
from .svm_base import BaseSVM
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

    nu: float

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
        with self._fitting(X, y, sample_weight) as fit:
            fit.model = train_svm(fit.data, self._training_settings(fit.data, fit.bar), fit.earlier)
        return self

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
        fitted = self._fitted_model()
        return self._apply_rule(X, fitted, fitted.value_rule)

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
        offset = float(self._host_offset()[0])
        return self._apply_rule(X, self._svm_model, Values(flat=True, shift=offset))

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
        fitted = self._fitted_model()
        return self._apply_rule(X, fitted, fitted.label_rule)

    @method_if(lambda self: hasattr(self, "density_marks_"))
    @documented
    def predict_proba(self, X: Any) -> Array:
        """Return probabilities, for a model from a LIBSVM file that has marks for them.

        Parameters
        ----------
        {X}

        Returns
        -------
        array of shape (n_samples, 2)
            Of being an outlier, and an inlier.
        """
        return self._apply_rule(X, self._svm_model, self._svm_model.probability_rule)

    def _host_offset(self) -> np.ndarray:
        fitted = self._fitted_model()
        if isinstance(fitted.model, TableModel):  # which has no intercept
            return np.array([fitted.details.get("offset", 0.0)])
        return np.negative(to_numpy(fitted.model.intercept))

    @cached_property
    def offset_(self) -> Array:
        """What `decision_function` takes off `score_samples`."""
        return self._export(self._host_offset())
