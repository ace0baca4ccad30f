"""The kernel classifiers."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
from sklearn.exceptions import NotFittedError
from sklearn.utils.metaestimators import available_if

from ..backends.protocol import Array, Backend, Matrix
from ..models import OneVsOne, Platt
from ..models.voting import plain_voting
from ..training.forms import SvmFit
from ..training.weights import resolve_class_weight
from .base import Classifier, Fit
from .parameters import BOOLEAN, CLASS_WEIGHT, RANDOM_STATE, Options
from .svm_base import BaseSVM, Targets
from .svm_docs import documented


def _wants_probabilities(estimator: BaseSVC) -> bool:
    # "deprecated" is scikit-learn's default, which get_params() hands on.
    return bool(estimator.probability) and not isinstance(estimator.probability, str)


def _has_probabilities(estimator: BaseSVC) -> bool:
    if not _wants_probabilities(estimator):
        raise AttributeError("predict_proba is not available when probability=False")
    return True


class BaseSVC(Classifier, BaseSVM):
    """One-vs-one classification."""

    _constraints = {
        "probability": [BOOLEAN, Options("deprecated")],
        "class_weight": CLASS_WEIGHT,
        "decision_function_shape": [Options("ovr", "ovo")],
        "break_ties": [BOOLEAN],
        "random_state": RANDOM_STATE,
    }

    probability: bool
    class_weight: Any
    decision_function_shape: str
    break_ties: bool
    random_state: Any
    _voting: OneVsOne

    @documented
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train a classifier for every pair of classes.

        Parameters
        ----------
        {X}
        y : array of shape (n_samples,)
            Labels of any type, on any device.
        {sample_weight}

        Returns
        -------
        self
        """
        self._fit(X, y, sample_weight)
        return self

    def _targets(self, fit: Fit, y: Any, sample_weight: Any) -> Targets:
        classes, codes = fit.labels(y)
        return Targets(codes, fit.weights(sample_weight), classes)

    def _reweigh(self, targets: Targets) -> Targets:
        codes, weight, classes = targets
        assert codes is not None
        factors = resolve_class_weight(self.class_weight, np.asarray(classes), codes)
        self.class_weight_ = self._export(factors)
        if self.class_weight is None:
            return targets
        return Targets(codes, factors[codes] * (1.0 if weight is None else weight), classes)

    def _calibrates(self) -> bool:
        return _wants_probabilities(self)

    def _fold_generator(self) -> np.random.Generator | None:
        if not self._calibrates():
            return None
        seed = self.random_state
        if isinstance(seed, np.random.RandomState):
            seed = seed.randint(2**31 - 1)
        return np.random.default_rng(seed or 0)

    def _keep(self, result: SvmFit) -> None:
        super()._keep(result)
        self._voting, self._platt = plain_voting(len(self._classes.values)), result.platt

    @cached_property
    def _platt(self) -> Platt | None:
        """Set by `fit`. A search leaves `_calibrate` in its place, to be called if need be."""
        return self.__dict__.pop("_calibrate", lambda: None)()

    def _sign(self) -> float:
        # LIBSVM's values favour the first class; between two, scikit-learn's favour the second.
        return -1.0 if self._voting.n_classes == 2 else 1.0

    def _through(self, step: Callable[..., Array]) -> Callable[[Matrix, Backend], Array]:
        return lambda X, backend: self._model.values(
            X, backend, None, partial(step, backend=backend)
        )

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
            of classes, positive for its first.
        """
        self._check_fitted()
        model, k = self._model, self._voting.n_classes
        if k == 2:
            return self._predict_values(X, lambda X, backend: -model.values(X, backend)[:, 0])
        if self.decision_function_shape == "ovo":
            return self._predict_values(X, model.values, model.n_outputs)
        return self._predict_values(X, self._through(self._voting.scores), k)

    @documented
    def predict(self, X: Any) -> Array:
        """Return the class that wins the most pairs.

        Parameters
        ----------
        {X}

        Returns
        -------
        array of shape (n_samples,)
            In X's array type, or NumPy's if that cannot hold the labels.
        """
        self._check_fitted()
        if self.break_ties and self.decision_function_shape == "ovo":
            raise ValueError("break_ties must be False when decision_function_shape is 'ovo'")
        voting = self._voting
        step = voting.best_scores if self.break_ties and voting.n_classes > 2 else voting.winners
        return self._predict_labels(X, self._through(step))

    @available_if(_has_probabilities)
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
            The columns follow ``classes_``.
        """
        return self._probabilities(X, log=False)

    @available_if(_has_probabilities)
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
        self._check_fitted()
        platt = self._platt
        if platt is None:
            raise NotFittedError(
                "predict_proba is not available when fitted with probability=False"
            )

        def step(values: Array, backend: Backend) -> Array:
            probabilities = platt.probabilities(values, backend)
            return backend.xp.log(probabilities) if log else probabilities

        return self._predict_values(X, self._through(step), self._voting.n_classes)

    @cached_property
    def probA_(self) -> Array:
        """The slopes of Platt's sigmoids."""
        self._check_fitted()
        return self._export(np.empty(0) if self._platt is None else self._platt.slope.copy())

    @cached_property
    def probB_(self) -> Array:
        """The offsets of Platt's sigmoids."""
        self._check_fitted()
        return self._export(np.empty(0) if self._platt is None else self._platt.offset.copy())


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

    _form = "c_svc"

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

    _form = "nu_svc"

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
    ) -> None:
        self._set_all(locals())
