"""The kernel classifiers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
from sklearn.exceptions import NotFittedError

from ..backends.protocol import Array
from ..models.fitted import FittedModel
from ..models.precision import Logarithms
from ..training.data import TrainingData
from ..training.forms import SvmSettings
from ..training.progress import ProgressBar
from ..training.svm import train_svm
from .base import Classifier, method_if
from .parameters import BOOLEAN, CLASS_WEIGHT, RANDOM_STATE, Options
from .svm_base import BaseSVM
from .svm_docs import documented


def _wants_probabilities(estimator: BaseSVC) -> bool:
    # "deprecated" is scikit-learn's default, which get_params() hands on.
    return bool(estimator.probability) and not isinstance(estimator.probability, str)


def _has_probabilities(estimator: BaseSVC) -> bool:
    if not _wants_probabilities(estimator):
        raise AttributeError("predict_proba is not available when probability=False")
    return True


class BaseSVC(Classifier, BaseSVM):
    """Classification by pairs of classes, or by each class or label against the rest."""

    _constraints = {
        "probability": [BOOLEAN, Options("deprecated")],
        "class_weight": CLASS_WEIGHT,
        "decision_function_shape": [Options("ovr", "ovo")],
        "break_ties": [BOOLEAN],
        "calibration": [Options("auto", "coupling", "temperature")],
        "multi_class": [Options("ovo", "ovr")],
        "random_state": RANDOM_STATE,
    }

    probability: bool
    calibration: str
    class_weight: Any
    decision_function_shape: str
    break_ties: bool
    random_state: Any
    class_weight_: Array

    @documented
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train a classifier for every pair of classes, or for every class or label.

        Parameters
        ----------
        {X}
        {labels}
        {sample_weight}

        Returns
        -------
        self
        """
        with self._fitting(X, y, sample_weight) as fit:
            fit.model = train_svm(fit.data, self._training_settings(fit.data, fit.bar), fit.earlier)
        return self

    def _training_settings(self, data: TrainingData, bar: ProgressBar | None = None) -> SvmSettings:
        settings = super()._training_settings(data, bar)
        if not _wants_probabilities(self):
            return settings
        if self.calibration == "temperature" and data.n_heads:
            raise ValueError(
                "calibration='temperature' is for pairs of classes. A multilabel or one-vs-rest "
                "model has a sigmoid for each output: leave calibration out."
            )
        return settings._replace(calibration_seed=self._draw_seed(), calibration=self.calibration)

    def _keep_rows(
        self, fitted: FittedModel, X: Any, data: TrainingData, train: np.ndarray | None = None
    ) -> FittedModel:
        if train is not None and _wants_probabilities(self):
            # Most of a search's scorers never ask for probabilities, which cost five more fits.
            self._fit_with_sigmoids = partial(
                _fit_again, data, train, self._copy_with({})._training_settings(data)
            )
        return super()._keep_rows(fitted, X, data, train)

    def _with_sigmoids(self) -> FittedModel:
        if fit_again := self.__dict__.pop("_fit_with_sigmoids", None):
            other = fit_again()
            found = {name: getattr(other, name) for name in ("platt", "sigmoids", "temperature")}
            self._svm_model = replace(self._svm_model, **found)
        return self._fitted_model()

    @documented
    def decision_function(self, X: Any) -> Array:
        """Return decision values.

        Parameters
        ----------
        {X}

        Returns
        -------
        array of shape (n_samples,), (n_samples, n_classes) or (n_samples, n_pairs)
            Between two classes, one value, positive for the second. Otherwise, with "ovr", each
            class's votes plus less than a third to order ties; with "ovo", a value for each pair
            of classes, positive for its first. After a multilabel or one-vs-rest fit, a value for
            each label or class, positive if it applies.
        """
        fitted, by_pair = self._fitted_model(), self.decision_function_shape == "ovo"
        return self._apply_rule(X, fitted, fitted.value_rule if by_pair else fitted.score_rule)

    @documented
    def predict(self, X: Any) -> Array:
        """Return the class that wins the most pairs or has the largest value, or each row's labels.

        Parameters
        ----------
        {X}

        Returns
        -------
        array of shape (n_samples,) or (n_samples, n_labels)
            In X's array type, or NumPy's if that cannot hold the labels.
        """
        fitted = self._fitted_model()
        if self.break_ties and self.decision_function_shape == "ovo" and not fitted.other_rule:
            raise ValueError("break_ties must be False when decision_function_shape is 'ovo'")
        rule = fitted.tie_breaking_rule if self.break_ties else fitted.label_rule
        return self._predicted_labels(X, fitted, rule)

    @method_if(_has_probabilities)
    @documented
    def predict_proba(self, X: Any) -> Array:
        """Return the probability of each class. Needs ``probability=True``.

        Near a boundary, the likeliest class may differ from what `predict` returns.

        Parameters
        ----------
        {X}

        Returns
        -------
        array of shape (n_samples, n_classes)
            The columns follow ``classes_``. Those of several labels need not add up to one.
        """
        return self._probabilities(X, log=False)

    @method_if(_has_probabilities)
    @documented
    def predict_log_proba(self, X: Any) -> Array:
        """Return the logarithm of `predict_proba`.

        Parameters
        ----------
        {X}

        Returns
        -------
        array of shape (n_samples, n_classes)
        """
        return self._probabilities(X, log=True)

    def _probabilities(self, X: Any, log: bool) -> Array:
        fitted = self._with_sigmoids()
        if not fitted.has_probabilities:
            raise NotFittedError(
                "predict_proba is not available when fitted with probability=False"
            )
        rule = fitted.probability_rule
        return self._apply_rule(X, fitted, Logarithms(rule) if log else rule)

    @cached_property
    def probA_(self) -> Array:
        """The slopes of Platt's sigmoids."""
        return self._platt_terms(0)

    @cached_property
    def probB_(self) -> Array:
        """The offsets of Platt's sigmoids."""
        return self._platt_terms(1)

    @property
    def temperature_(self) -> float | None:
        """What divides the pairs' values to give their log odds; None if they are not tempered."""
        return self._with_sigmoids().temperature

    def _platt_terms(self, row: int) -> Array:
        fitted = self._with_sigmoids()
        # Each output's are those of a classifier of two classes.
        terms = fitted.platt if fitted.sigmoids is None else fitted.sigmoids * [[-1], [1]]
        return self._export(np.empty(0) if terms is None else terms[row].copy())


def _fit_again(data: TrainingData, train: np.ndarray, settings: SvmSettings) -> FittedModel:
    with data.X.kind.computing(data.backend):
        return train_svm(data.take(train), settings)


@documented
class SVC(BaseSVC):
    """Support vector classification, with the interface of scikit-learn's.

    Parameters
    ----------
    {C}
    {kernel}
    {solver}
    {classifier}

    Attributes
    ----------
    {classifier attributes}
    {attributes}

    Examples
    --------
    >>> from gpusvm import SVC
    >>> SVC().fit([[0, 0], [0, 1], [2, 2], [2, 3]], ["a", "a", "b", "b"]).predict([[2, 2.5]])
    array(['b'], dtype='<U1')
    """

    C: float

    def __init__(
        self,
        *,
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
        probability: bool = False,
        class_weight: Any = None,
        decision_function_shape: str = "ovr",
        break_ties: bool = False,
        random_state: Any = None,
        multi_class: str = "ovo",
        calibration: str = "auto",
    ) -> None:
        self._set_all(locals())


@documented
class NuSVC(BaseSVC):
    """Support vector classification that is told a share of errors instead of their cost.

    Parameters
    ----------
    nu : float, default=0.5
        For each pair of classes, at most this share of the rows falls inside the margin, and at
        least this share supports it. In (0, 1], and at most twice the smaller class's share.
    {kernel}
    {solver}
    {classifier}

    Attributes
    ----------
    {classifier attributes}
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
        probability: bool = False,
        class_weight: Any = None,
        decision_function_shape: str = "ovr",
        break_ties: bool = False,
        random_state: Any = None,
        multi_class: str = "ovo",
        calibration: str = "auto",
    ) -> None:
        self._set_all(locals())
