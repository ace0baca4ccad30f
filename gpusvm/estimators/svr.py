"""The kernel regressors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

from ..backends.protocol import Array
from ..training.svm import train_svm
from .base import Regressor
from .svm_base import BaseSVM
from .svm_docs import documented


class BaseSVR(Regressor, BaseSVM):
    """Regression, with a problem for each target."""

    C: float

    @documented
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train the regressor.

        Parameters
        ----------
        {X}
        y : array of shape (n_samples,) or (n_samples, n_targets)
        {sample_weight}

        Returns
        -------
        self
        """
        with self._fitting(X, y, sample_weight) as fit:
            fit.model = train_svm(fit.data, self._training_settings(fit.data, fit.bar), fit.earlier)
        return self

    @documented
    def predict(self, X: Any) -> Array:
        """Return the predicted targets.

        Parameters
        ----------
        {X}

        Returns
        -------
        array of shape (n_samples,) or (n_samples, n_targets)
            In the wider of X's and the training target's floating dtypes.
        """
        fitted = self._fitted_model()
        return self._apply_rule(X, fitted, fitted.value_rule)


@documented
class SVR(BaseSVR):
    """Support vector regression, with the interface of scikit-learn's.

    Parameters
    ----------
    {C}
    epsilon : float, default=0.1
        Errors up to this size, in the target's units, cost nothing.
    {kernel}
    {solver}

    Attributes
    ----------
    {attributes}
    """

    epsilon: float

    def __init__(
        self,
        *,
        C: float = 1.0,
        epsilon: float = 0.1,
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
class NuSVR(BaseSVR):
    """Support vector regression that finds its own epsilon.

    Parameters
    ----------
    nu : float, default=0.5
        At most this share of the rows has an error that costs anything, and at least this share
        supports the model. In (0, 1].
    C : float, default=1.0
        The cost of an error, against a smooth model. Positive and finite.
    {kernel}
    {solver}

    Attributes
    ----------
    {attributes}
    """

    nu: float

    def __init__(
        self,
        *,
        nu: float = 0.5,
        C: float = 1.0,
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
