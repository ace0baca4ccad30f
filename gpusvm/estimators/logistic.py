"""Logistic regression with LIBLINEAR's objective."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np

from ..backends.protocol import Array, Backend
from ..models.one_vs_rest import logistic_probabilities
from ..training.linear import LinearSettings
from .linear_base import LinearClassifier, Supported
from .parameters import BOOLEAN, NONE, Constraints, Integer, Number, Options

_SUPPORTED: Supported = {("l2", "logistic"): (True, False), ("l1", "logistic"): (False,)}


class LogisticRegression(LinearClassifier):
    """One-vs-rest logistic regression: minimises ``penalty(w) + C * sum(log(1 + exp(-y f)))``.

    This is scikit-learn's ``solver="liblinear"``, not its default: the intercept is penalised,
    and several classes are fitted one against the rest rather than as one multinomial model.

    Parameters
    ----------
    penalty : {"auto", "l2", "l1"}, default="auto"
        ``|w|^2 / 2`` or ``|w|_1``. "auto" leaves the choice to `l1_ratio`.
    C : float, default=1.0
        The weight of the loss against the penalty.
    l1_ratio : {0, 1}, default=0
        0 for the L2 penalty and 1 for L1. There is no elastic net.
    dual, tol, fit_intercept, intercept_scaling, class_weight, random_state, verbose, device
        As in `LinearSVC`.
    solver : {"liblinear"}, default="liblinear"
        Names the objective.
    max_iter : int, default=100
        The limit on Newton steps plus whole sweeps of coordinate descent.
    warm_start : bool, default=False
    n_jobs : int, optional
        These two have no effect, as with scikit-learn's ``solver="liblinear"``.

    Attributes
    ----------
    coef_ : array of shape (n_classes, n_features), or (1, n_features) for two classes
    intercept_ : array with one entry per row of `coef_`, or 0.0 without `fit_intercept`
    classes_ : array of shape (n_classes,)
    n_iter_ : array with one entry per row of `coef_`
    n_features_in_ : int
    feature_names_in_ : array of shape (n_features,)
        Only when X has column names.
    """

    _constraints: ClassVar[Constraints] = {
        "penalty": [Options("auto", "l1", "l2")],
        "l1_ratio": [Number(0, 1, "both"), NONE],
        "solver": [Options("liblinear")],
        "warm_start": [BOOLEAN],
        "n_jobs": [Integer(), NONE],
    }

    def __init__(
        self,
        penalty: str = "auto",
        *,
        C: float = 1.0,
        l1_ratio: float | None = 0.0,
        dual: bool | str = "auto",
        tol: float = 1e-4,
        fit_intercept: bool = True,
        intercept_scaling: float = 1,
        class_weight: Any = None,
        random_state: Any = None,
        solver: str = "liblinear",
        max_iter: int = 100,
        verbose: int = 0,
        warm_start: bool = False,
        n_jobs: int | None = None,
        device: str = "auto",
    ) -> None:
        self.penalty = penalty
        self.C = C
        self.l1_ratio = l1_ratio
        self.dual = dual
        self.tol = tol
        self.fit_intercept = fit_intercept
        self.intercept_scaling = intercept_scaling
        self.class_weight = class_weight
        self.random_state = random_state
        self.solver = solver
        self.max_iter = max_iter
        self.verbose = verbose
        self.warm_start = warm_start
        self.n_jobs = n_jobs
        self.device = device

    def _objective(self) -> LinearSettings:
        if self.l1_ratio not in (None, 0, 1) or (self.l1_ratio and self.penalty == "l2"):
            raise ValueError(
                f"Unsupported set of arguments: penalty={self.penalty!r}, "
                f"l1_ratio={self.l1_ratio!r}. Use l1_ratio=0 or penalty='l2' for the L2 penalty, "
                "and l1_ratio=1 or penalty='l1' for L1. There is no elastic net."
            )
        penalty = "l1" if self.l1_ratio or self.penalty == "l1" else "l2"
        return self._checked(penalty, "logistic", _SUPPORTED)

    def _set_n_iter(self, n_iter: np.ndarray) -> None:
        self.n_iter_ = self._export(n_iter.astype(np.int32))

    def predict_proba(self, X: Any) -> Array:
        """Return each class's sigmoid, divided by their sum.

        Parameters
        ----------
        X : array or sparse matrix of shape (n_samples, n_features)

        Returns
        -------
        array of shape (n_samples, n_classes)
        """
        return self._mapped_values(X, logistic_probabilities)

    def predict_log_proba(self, X: Any) -> Array:
        """Return the logarithm of `predict_proba`, finite even where that rounds to zero.

        Parameters
        ----------
        X : array or sparse matrix of shape (n_samples, n_features)

        Returns
        -------
        array of shape (n_samples, n_classes)
        """
        return self._mapped_values(X, _log_probabilities)


def _log_probabilities(values: Array, backend: Backend) -> Array:
    """Only a small probability loses its logarithm to underflow: take it from the largest."""
    xp = backend.xp
    both = xp.concat([-values, values], axis=1) if values.shape[1] == 1 else values
    surprise = xp.logaddexp(xp.zeros_like(both), -both)
    largest = xp.max(logistic_probabilities(values, backend), axis=1, keepdims=True)
    return xp.log(largest) + (xp.min(surprise, axis=1, keepdims=True) - surprise)
