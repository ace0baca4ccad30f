"""Logistic regression, with scikit-learn's objective or LIBLINEAR's."""

from __future__ import annotations

import math
import warnings
from dataclasses import replace
from typing import Any, ClassVar

from ..backends.protocol import Array
from ..training.data import TrainingData
from ..training.linear import LinearSettings
from ..training.progress import ProgressBar
from .linear_base import LinearClassifier, Supported
from .parameters import BOOLEAN, NONE, Constraints, Integer, Number, Options

_SUPPORTED: Supported = {("l2", "logistic"): (True, False), ("l1", "logistic"): (False,)}


class LogisticRegression(LinearClassifier):
    """Logistic regression: minimises ``penalty(w) + C * sum(weight * -log p(y))``.

    As in scikit-learn, more than two classes share one multinomial model, and the intercept is not
    penalised. With ``solver="liblinear"`` it is, and each class is fitted against the rest.

    Parameters
    ----------
    penalty : {"auto", "l2", "l1", "elasticnet", None}, default="auto"
        ``|w|^2 / 2``, ``|w|_1``, their mixture, or none. "auto" leaves the choice to `l1_ratio`.
    C : float, default=1.0
        The weight of the loss against the penalty. ``np.inf`` removes the penalty.
    l1_ratio : float, default=0.0
        The L1 term's share of the penalty, from 0 to 1.
    dual : bool or "auto", default="auto"
        As in `LinearSVC`. True needs ``solver="liblinear"``.
    tol : float, default=1e-4
        The bound on each entry of the gradient of the objective, divided by C and the total
        weight. With ``solver="liblinear"``, as in `LinearSVC`.
    fit_intercept, class_weight, random_state, verbose, device
        As in `LinearSVC`.
    intercept_scaling : float, default=1
        As in `LinearSVC`, for ``solver="liblinear"`` only.
    solver : str, default="lbfgs"
        Names the objective, not the method. "lbfgs", "newton-cg", "newton-cholesky", "sag" and
        "saga" all give the same fit, with any penalty. "liblinear" takes L2 or L1.
    max_iter : int, default=100
        The limit on Newton steps plus whole sweeps of dual coordinate descent.
    warm_start : bool, default=False
        Start from `coef_` and `intercept_`, except with ``solver="liblinear"``.
    n_jobs : int, optional
        Has no effect, as in scikit-learn.

    Attributes
    ----------
    coef_ : array of shape (n_classes, n_features), or (1, n_features) for two classes
    intercept_ : array with one entry per row of `coef_`
        Zeros without `fit_intercept`, or 0.0 with ``solver="liblinear"``.
    classes_ : array of shape (n_classes,)
        For a multilabel y, the numbers of its columns; `coef_` has a row for each.
    n_iter_ : array of shape (1,)
        With ``solver="liblinear"`` or several labels, one entry per row of `coef_`.
    n_features_in_ : int
    feature_names_in_ : array of shape (n_features,)
        Only when X has column names.
    """

    _constraints: ClassVar[Constraints] = {
        # "deprecated" is scikit-learn's name for "auto".
        "penalty": [Options("auto", "l1", "l2", "elasticnet", "deprecated"), NONE],
        "C": [Number(0.0, math.inf, "right")],
        "l1_ratio": [Number(0, 1, "both"), NONE],
        "tol": [Number(0.0)],
        "solver": [Options("lbfgs", "liblinear", "newton-cg", "newton-cholesky", "sag", "saga")],
        "warm_start": [BOOLEAN],
        "n_jobs": [Integer(), NONE],
    }

    def __init__(
        self,
        penalty: str | None = "auto",
        *,
        C: float = 1.0,
        l1_ratio: float | None = 0.0,
        dual: bool | str = "auto",
        tol: float = 1e-4,
        fit_intercept: bool = True,
        intercept_scaling: float = 1,
        class_weight: Any = None,
        random_state: Any = None,
        solver: str = "lbfgs",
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

    def _penalty(self) -> str:
        """As `LinearSettings` names it."""
        if self.penalty is None or math.isinf(self.C):
            return "none"
        if self.penalty in ("l1", "l2"):
            return self.penalty
        if self.penalty == "elasticnet" and self.l1_ratio is None:
            raise ValueError("l1_ratio must be specified when penalty is elasticnet.")
        return "l2" if not self.l1_ratio else "l1" if self.l1_ratio == 1 else "elasticnet"

    def _objective(self) -> LinearSettings:
        penalty = self._penalty()
        if self.solver == "liblinear":
            if penalty in ("elasticnet", "none"):
                raise ValueError(
                    f"Unsupported set of arguments: solver='liblinear' with penalty={penalty!r}. "
                    "Use penalty='l2' or 'l1' and a finite C, or the default solver."
                )
            return self._checked(penalty, "logistic", _SUPPORTED)
        if self.dual not in ("auto", False):
            raise ValueError(
                f"Solver {self.solver} supports only dual=False, got dual={self.dual}. Leave dual "
                "out, or pass solver='liblinear' for LIBLINEAR's one-vs-rest model."
            )
        ratio = float(self.l1_ratio or 0)
        return LinearSettings(
            "logistic", penalty, penalize_bias=False, multinomial=True, l1_ratio=ratio
        )

    def _training_settings(
        self, data: TrainingData, bar: ProgressBar | None = None
    ) -> LinearSettings:
        settings = super()._training_settings(data, bar)
        if (
            self.l1_ratio
            and self.penalty in ("l1", "l2")
            and self.l1_ratio != (self.penalty == "l1")
        ):
            warnings.warn(
                f"penalty={self.penalty!r} overrides l1_ratio={self.l1_ratio}. Leave penalty out "
                "for l1_ratio to count.",
                stacklevel=3,
            )
        if not settings.multinomial:
            return settings
        C = 1.0 if settings.penalty == "none" else settings.C
        return replace(settings, C=C, bias=float(self.fit_intercept))

    def predict_proba(self, X: Any) -> Array:
        """Return the softmax of the decision values, or their sigmoid for two classes.

        With ``solver="liblinear"``, each class's sigmoid, divided by their sum. With several
        labels, each one's sigmoid.

        Parameters
        ----------
        X : array or sparse matrix of shape (n_samples, n_features)

        Returns
        -------
        array of shape (n_samples, n_classes)
        """
        return self._probabilities(X)

    def predict_log_proba(self, X: Any) -> Array:
        """Return the logarithm of `predict_proba`, finite even where that rounds to zero.

        Parameters
        ----------
        X : array or sparse matrix of shape (n_samples, n_features)

        Returns
        -------
        array of shape (n_samples, n_classes)
        """
        return self._probabilities(X, log=True)
