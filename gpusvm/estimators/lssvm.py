"""The least-squares SVMs."""

from __future__ import annotations

from typing import Any, Self

import numpy as np
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags
from sklearn.utils.metaestimators import available_if

from ..backends.protocol import Array, Backend, Matrix
from ..models.one_vs_rest import best_class, logistic_probabilities
from ..training.lssvm import LssvmFit, Problem, one_vs_rest
from ..training.weights import resolve_class_weight
from .base import Classifier, Fit, Regressor
from .lssvm_base import BaseLSSVM
from .parameters import BOOLEAN, CLASS_WEIGHT
from .svm_docs import documented


@documented
class LSSVMClassifier(Classifier, BaseLSSVM):
    """Least-squares SVM classifier: one linear system in place of a quadratic programme.

    Each class is regressed against the rest on targets of -1 and +1, all with one matrix.

    Parameters
    ----------
    C : float, default=1.0
        The cost of a squared error, against a smooth model. Positive and finite.
    {kernel}
    tol : float, default=1e-6
        The relative residual at which to stop. A fit that does not warn is within twice this.
    solver : {"auto", "cholesky", "cg", "stored_cg", "primal"}, default="auto"
        All find the same solution. "cholesky" and "stored_cg" keep half of the kernel matrix,
        "cg" keeps none of it, and "primal" is for the linear kernel. "auto" goes by size, kernel
        and free memory.
    n_centers : int, optional
        Approximate the model with this many training rows, drawn at random. X is then read in
        chunks, and may be a memory map.
    leave_one_out : bool, default=False
        Whether to compute ``loo_residuals_``.
    max_iter : int, default=-1
        The most iterations. With -1 the solver stops when it has converged or stalled.
    random_state : int or RandomState, optional
        Draws the centres, and the folds for `probability`. None is the same as 0.
    verbose : bool, default=False
        Whether to show a progress bar.
    device : {"auto", "cpu", "cuda", "cuda:N"}, default="auto"
        Where to compute. "auto" follows the array, in `fit` and in each prediction.
    probability : bool, default=False
        Whether to fit `predict_proba`, by Platt scaling of leave-one-out values where the solver
        makes a factor, and of five folds otherwise.
    class_weight : dict or "balanced", optional
        A factor on the weight of each class's rows. "balanced" gives every class the same total.

    Attributes
    ----------
    dual_coef_ : array of shape (n_outputs, n_support)
    intercept_ : array of shape (n_outputs,)
    support_ : array of shape (n_support,)
        The training row of each coefficient: those of positive weight, or the centres.
    support_vectors_ : array or sparse matrix of shape (n_support, n_features)
        Empty for a precomputed or callable kernel, and absent after the primal solver.
    coef_ : array of shape (n_outputs, n_features)
        The weights of the features, for the linear kernel only.
    loo_residuals_ : array, shaped as the decision values of the training rows
        Each target, less its value under a fit without that row. Needs `leave_one_out`.
    solver_ : {"cholesky", "cg", "stored_cg", "primal", "nystrom"}
    residual_ : float
        The worst output's relative residual, recomputed in float64.
    n_iter_ : int
        Iterations or, with a factor, steps of refinement.
    n_features_in_ : int
    feature_names_in_ : ndarray of str
        Defined when X was a data frame whose column names are strings.
    classes_ : array of shape (n_classes,)
        There is one output for each class or, between two, one that is positive for the second.
    class_weight_ : array of shape (n_classes,)

    Examples
    --------
    >>> from gpusvm import LSSVMClassifier
    >>> model = LSSVMClassifier().fit([[0, 0], [1, 1], [0, 1], [1, 0]], ["a", "a", "b", "b"])
    >>> model.predict([[0.9, 0.9]]).tolist()
    ['a']
    """

    _constraints = {"probability": [BOOLEAN], "class_weight": CLASS_WEIGHT}
    _sigmoids: np.ndarray | None = None

    def __init__(
        self,
        *,
        C: float = 1.0,
        kernel: Any = "rbf",
        degree: int = 3,
        gamma: str | float = "scale",
        coef0: float = 0.0,
        tol: float = 1e-6,
        solver: str = "auto",
        n_centers: int | None = None,
        leave_one_out: bool = False,
        max_iter: int = -1,
        random_state: Any = None,
        verbose: int = False,
        device: str = "auto",
        probability: bool = False,
        class_weight: Any = None,
    ) -> None:
        super().__init__(
            C=C,
            kernel=kernel,
            degree=degree,
            gamma=gamma,
            coef0=coef0,
            tol=tol,
            solver=solver,
            n_centers=n_centers,
            leave_one_out=leave_one_out,
            max_iter=max_iter,
            random_state=random_state,
            verbose=verbose,
            device=device,
        )
        self.probability = probability
        self.class_weight = class_weight

    @documented
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Solve for every class at once.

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

    def _targets(
        self, fit: Fit, y: Any, sample_weight: Any
    ) -> tuple[np.ndarray, np.ndarray | None]:
        (classes, codes), weight = fit.labels(y), fit.weights(sample_weight)
        factors = resolve_class_weight(self.class_weight, classes, codes, weight)
        self.class_weight_ = self._export(factors)
        if self.class_weight is not None:
            weight = factors[codes] * (1.0 if weight is None else weight)
        return one_vs_rest(codes, len(classes)), weight

    def _shaped(self, values: Array) -> Array:
        return values[:, 0] if values.shape[1] == 1 else values

    def _wants_probabilities(self) -> bool:
        return bool(self.probability)

    def _calibrate(self, problem: Problem, result: LssvmFit) -> None:
        self._sigmoids = problem.calibrate(float(self.C), result) if self.probability else None

    @documented
    def decision_function(self, X: Any) -> Array:
        """Return decision values, which estimate the targets of -1 and +1.

        Parameters
        ----------
        {X}

        Returns
        -------
        array of shape (n_samples,) or (n_samples, n_classes)
            Between two classes, one value, positive for the second.
        """
        self._check_fitted()
        model = self._model
        return self._predict_values(
            X, lambda X, backend: self._shaped(model.values(X, backend)), model.n_outputs
        )

    @documented
    def predict(self, X: Any) -> Array:
        """Return the class with the largest decision value.

        Parameters
        ----------
        {X}

        Returns
        -------
        array of shape (n_samples,)
            In X's array type, or NumPy's if that cannot hold the labels.
        """

        def classes(X: Matrix, backend: Backend) -> Array:
            return self._model.values(X, backend, None, lambda values: best_class(values, backend))

        return self._predict_labels(X, classes)

    @available_if(_wants_probabilities)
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
        self._check_fitted()
        if self._sigmoids is None:
            raise NotFittedError(
                "predict_proba is not available when fitted with probability=False"
            )

        def probabilities(X: Matrix, backend: Backend) -> Array:
            terms = backend.asarray(self._sigmoids, X.dtype)
            odds = self._model.values(X, backend) * terms[0, :] + terms[1, :]
            return logistic_probabilities(odds, backend)

        return self._predict_values(X, probabilities, 4 * len(self._classes.values))


class LSSVMRegressor(Regressor, BaseLSSVM):
    """Least-squares SVM regressor: kernel ridge regression with an unpenalised intercept.

    Several targets share one matrix.

    Parameters
    ----------
    C, kernel, degree, gamma, coef0, tol, solver, n_centers, leave_one_out
        As in `LSSVMClassifier`.
    max_iter, random_state, verbose, device
        As in `LSSVMClassifier`.

    Attributes
    ----------
    dual_coef_, intercept_, support_, support_vectors_, coef_, loo_residuals_
        As in `LSSVMClassifier`, with one output for each target.
    solver_, residual_, n_iter_, n_features_in_, feature_names_in_
        As in `LSSVMClassifier`.

    Examples
    --------
    >>> from gpusvm import LSSVMRegressor
    >>> model = LSSVMRegressor(kernel="linear", C=1e6).fit([[0], [1], [2]], [1, 3, 5])
    >>> model.predict([[3]]).round(3).tolist()
    [7.0]
    """

    _flat: bool  # whether the training targets had one dimension

    @documented
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Solve for every target at once.

        Parameters
        ----------
        {X}
        y : array of shape (n_samples,) or (n_samples, n_targets)
        {sample_weight}

        Returns
        -------
        self
        """
        self._fit(X, y, sample_weight)
        return self

    def _targets(
        self, fit: Fit, y: Any, sample_weight: Any
    ) -> tuple[np.ndarray, np.ndarray | None]:
        targets = fit.targets(y, multi_output=True)
        self._flat = targets.ndim == 1
        return targets.reshape(fit.n_rows, -1), fit.weights(sample_weight)

    def _shaped(self, values: Array) -> Array:
        return values[:, 0] if self._flat else values

    @documented
    def predict(self, X: Any) -> Array:
        """Return the predicted targets.

        Parameters
        ----------
        {X}

        Returns
        -------
        array of shape (n_samples,) or (n_samples, n_targets)
            Shaped as the training targets were.
        """
        self._check_fitted()
        model = self._model
        return self._predict_targets(
            X, lambda *arguments: self._shaped(model.values(*arguments)), model.n_outputs
        )

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags
