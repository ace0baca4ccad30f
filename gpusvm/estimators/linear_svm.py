"""Linear support vector machines."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, ClassVar, Self

import numpy as np

from ..backends.protocol import Array
from ..inputs.matrix import InputMatrix
from ..training.linear import REGRESSION_LOSSES, LinearSettings, smallest_c, train_linear
from .base import Regressor
from .linear_base import LinearClassifier, LinearEstimator, Supported
from .parameters import BOOLEAN, NON_NEGATIVE, POSITIVE, Constraints, Options, check_parameters
from .targets import encode_labels

_CLASSIFICATION: Supported = {
    ("l2", "squared_hinge"): (True, False),
    ("l2", "hinge"): (True,),
    ("l1", "squared_hinge"): (False,),
}
_REGRESSION: Supported = {
    ("l2", "epsilon_insensitive"): (True,),
    ("l2", "squared_epsilon_insensitive"): (True, False),
}


class LinearSVC(LinearClassifier):
    """Linear support vector classification: minimises ``penalty(w) + C * sum(loss)``.

    Parameters
    ----------
    penalty : {"l2", "l1"}, default="l2"
        ``|w|^2 / 2``, or ``|w|_1``, which gives sparse weights and needs the squared hinge.
    loss : {"squared_hinge", "hinge"}, default="squared_hinge"
    dual : "auto" or bool, default="auto"
        Whether the CPU begins with dual coordinate descent. The optimum is the same either way.
        The hinge loss refuses False, and the L1 penalty True.
    tol : float, default=1e-4
        LIBLINEAR's stopping tolerance.
    C : float, default=1.0
        The weight of the loss against the penalty.
    multi_class : {"ovr", "crammer_singer"}, default="ovr"
        One problem per class, or one joint problem that ignores `penalty`, `loss` and `dual`.
    fit_intercept : bool, default=True
    intercept_scaling : float, default=1
        The intercept is the weight of a constant feature of this value, and is penalised like
        any other. A larger value penalises it less.
    class_weight : dict or "balanced", optional
        A factor on C for each class.
    verbose : int or bool, default=0
        Show a progress bar.
    random_state : int or RandomState, optional
        Seeds the order of coordinate descent. None is a fixed seed.
    max_iter : int, default=1000
        The limit on Newton steps plus whole sweeps of coordinate descent.
    device : {"auto", "cpu", "cuda", "cuda:N"}, default="auto"
        Where to compute; "auto" follows the array.

    Attributes
    ----------
    coef_ : array of shape (n_classes, n_features), or (1, n_features) for two classes
    intercept_ : array with one entry per row of `coef_`, or 0.0 without `fit_intercept`
    classes_ : array of shape (n_classes,)
        For a multilabel y, the numbers of its columns; `coef_` has a row for each.
    n_iter_ : int
        The most iterations that any class took.
    n_features_in_ : int
    feature_names_in_ : array of shape (n_features,)
        Only when X has column names.
    """

    _constraints: ClassVar[Constraints] = {
        "penalty": [Options("l1", "l2")],
        "loss": [Options("hinge", "squared_hinge")],
        "multi_class": [Options("ovr", "crammer_singer")],
    }

    def __init__(
        self,
        penalty: str = "l2",
        loss: str = "squared_hinge",
        *,
        dual: bool | str = "auto",
        tol: float = 1e-4,
        C: float = 1.0,
        multi_class: str = "ovr",
        fit_intercept: bool = True,
        intercept_scaling: float = 1,
        class_weight: Any = None,
        verbose: int = 0,
        random_state: Any = None,
        max_iter: int = 1000,
        device: str = "auto",
    ) -> None:
        self.penalty = penalty
        self.loss = loss
        self.dual = dual
        self.tol = tol
        self.C = C
        self.multi_class = multi_class
        self.fit_intercept = fit_intercept
        self.intercept_scaling = intercept_scaling
        self.class_weight = class_weight
        self.verbose = verbose
        self.random_state = random_state
        self.max_iter = max_iter
        self.device = device

    def _objective(self) -> LinearSettings:
        if self.multi_class == "crammer_singer":
            return LinearSettings("crammer_singer")
        return self._checked(self.penalty, self.loss, _CLASSIFICATION)


class LinearSVR(LinearEstimator, Regressor):
    """Linear support vector regression: minimises ``|w|^2 / 2 + C * sum(loss)``.

    Parameters
    ----------
    epsilon : float, default=0.0
        Errors up to this size cost nothing.
    tol : float, default=1e-4
        LIBLINEAR's stopping tolerance.
    C : float, default=1.0
        The weight of the loss against the penalty.
    loss : {"epsilon_insensitive", "squared_epsilon_insensitive"}, default="epsilon_insensitive"
    fit_intercept, intercept_scaling, dual, verbose, random_state, max_iter, device
        As in `LinearSVC`. The first loss refuses ``dual=False``.

    Attributes
    ----------
    coef_ : array of shape (n_features,) or (n_targets, n_features)
    intercept_ : array of shape (1,) or (n_targets,), or 0.0 without `fit_intercept`
    n_iter_ : int
        The most iterations that any target took.
    n_features_in_ : int
    feature_names_in_ : array of shape (n_features,)
        Only when X has column names.
    """

    _constraints: ClassVar[Constraints] = {
        "epsilon": NON_NEGATIVE,
        "loss": [Options(*REGRESSION_LOSSES)],
    }

    def __init__(
        self,
        *,
        epsilon: float = 0.0,
        tol: float = 1e-4,
        C: float = 1.0,
        loss: str = "epsilon_insensitive",
        fit_intercept: bool = True,
        intercept_scaling: float = 1.0,
        dual: bool | str = "auto",
        verbose: int = 0,
        random_state: Any = None,
        max_iter: int = 1000,
        device: str = "auto",
    ) -> None:
        self.epsilon = epsilon
        self.tol = tol
        self.C = C
        self.loss = loss
        self.fit_intercept = fit_intercept
        self.intercept_scaling = intercept_scaling
        self.dual = dual
        self.verbose = verbose
        self.random_state = random_state
        self.max_iter = max_iter
        self.device = device

    def _objective(self) -> LinearSettings:
        settings = self._checked("l2", self.loss, _REGRESSION)
        return dataclasses.replace(settings, epsilon=float(self.epsilon))

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model.

        Parameters
        ----------
        X : array or sparse matrix of shape (n_samples, n_features)
        y : array of shape (n_samples,) or (n_samples, n_targets)
            Targets.
        sample_weight : array of shape (n_samples,), optional
            A factor on C for each row.

        Returns
        -------
        self
        """
        with self._fitting(X, y, sample_weight) as fit:
            fit.model = train_linear(fit.data, self._training_settings(fit.data, fit.bar))
        return self

    def predict(self, X: Any) -> Array:
        """Return ``X @ coef_.T + intercept_``.

        Parameters
        ----------
        X : array or sparse matrix of shape (n_samples, n_features)

        Returns
        -------
        array of shape (n_samples,) or (n_samples, n_targets)
        """
        fitted = self._fitted_model()
        return self._apply_rule(X, fitted, fitted.value_rule)


def l1_min_c(
    X: Any,
    y: Any,
    *,
    loss: str = "squared_hinge",
    fit_intercept: bool = True,
    intercept_scaling: float = 1.0,
) -> float:
    """Return the largest C at which an unweighted L1-penalised classifier is all zeros.

    Parameters
    ----------
    X : array or sparse matrix of shape (n_samples, n_features)
    y : array of shape (n_samples,) or (n_samples, n_labels)
        Class labels, or a multilabel indicator matrix.
    loss : {"squared_hinge", "log"}, default="squared_hinge"
        That of `LinearSVC` or of ``LogisticRegression(solver="liblinear")``.
    fit_intercept : bool, default=True
    intercept_scaling : float, default=1.0
        Both as they will be given to the classifier.

    Returns
    -------
    float
    """
    given = {"loss": loss, "fit_intercept": fit_intercept, "intercept_scaling": intercept_scaling}
    allowed: Constraints = {
        "loss": [Options("squared_hinge", "log")],
        "fit_intercept": [BOOLEAN],
        "intercept_scaling": POSITIVE,
    }
    check_parameters("l1_min_c", given, allowed)
    rows = InputMatrix(X, "auto", training=True)
    classes, codes = encode_labels(y, rows.shape[0], "l1_min_c", multilabel=True)
    bias = float(intercept_scaling) if fit_intercept else 0.0
    settings = LinearSettings("logistic" if loss == "log" else loss, "l1", bias=bias)
    if codes.ndim == 2:  # a constant label has no weights at any C
        codes = codes[:, codes.any(axis=0) & ~codes.all(axis=0)]
        settings = dataclasses.replace(settings, multilabel=True)
    with rows.kind.computing(rows.backend), np.errstate(all="ignore"):
        C = smallest_c(rows.whole(), codes, rows.backend, settings, n_classes=len(classes))
    if math.isinf(C):
        raise ValueError(
            "Ill-posed l1_min_c calculation: no feature is correlated with the labels, so the L1 "
            "penalty gives zero weights at every C."
        )
    return C
