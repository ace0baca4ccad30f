"""The least-squares SVMs."""

from __future__ import annotations

from typing import Any, Self

from sklearn.exceptions import NotFittedError

from ..backends.protocol import Array
from ..training.lssvm import train_lssvm
from .base import Classifier, Regressor, method_if
from .lssvm_base import BaseLSSVM
from .parameters import BOOLEAN, CLASS_WEIGHT
from .svm_docs import documented


@documented
class LSSVMClassifier(Classifier, BaseLSSVM):
    """Least-squares SVM classifier: one linear system in place of a quadratic programme.

    Each class or label is regressed against the rest on targets of -1 and +1, all with one matrix.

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
        Whether to show the solver's plan and a progress bar.
    device : {"auto", "cpu", "cuda", "cuda:N"}, default="auto"
        Where to compute. "auto" follows the array, in `fit` and in each prediction.
    probability : bool, default=False
        Whether to fit `predict_proba`, by Platt scaling of leave-one-out values where the solver
        makes a factor, and of five folds otherwise.
    class_weight : dict or "balanced", optional
        A factor on the weight of each class's rows. "balanced" gives every class the same total.
        With several labels it applies to each one's 0 and 1, and each then needs its own matrix.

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
        The worst output's relative residual, recomputed in float64. If the primal solver's `coef_`
        has converged but float64 cannot hold a `dual_coef_` that gives it, this is above `tol`,
        and reading `dual_coef_` warns.
    n_iter_ : int
        Iterations or, with a factor, steps of refinement.
    n_features_in_ : int
    feature_names_in_ : ndarray of str
        Defined when X was a data frame whose column names are strings.
    classes_ : array of shape (n_classes,)
        There is one output for each class or, between two, one that is positive for the second.
        For a multilabel y, the numbers of its columns.
    class_weight_ : array of shape (n_classes,) or (n_labels, 2)

    Examples
    --------
    >>> from gpusvm import LSSVMClassifier
    >>> model = LSSVMClassifier().fit([[0, 0], [1, 1], [0, 1], [1, 0]], ["a", "a", "b", "b"])
    >>> model.predict([[0.9, 0.9]]).tolist()
    ['a']
    """

    _constraints = {"probability": [BOOLEAN], "class_weight": CLASS_WEIGHT}

    class_weight_: Array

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
        """Solve for every class or label at once.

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
            fit.model = train_lssvm(fit.data, self._training_settings(fit.data, fit.bar))
        return self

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
        fitted = self._fitted_model()
        return self._apply_rule(X, fitted, fitted.value_rule)

    @documented
    def predict(self, X: Any) -> Array:
        """Return the class with the largest decision value, or the labels with a positive one.

        Parameters
        ----------
        {X}

        Returns
        -------
        array of shape (n_samples,) or (n_samples, n_labels)
            In X's array type, or NumPy's if that cannot hold the labels.
        """
        fitted = self._fitted_model()
        return self._predicted_labels(X, fitted, fitted.label_rule)

    @method_if(lambda self: self.probability)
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
        fitted = self._fitted_model()
        if fitted.sigmoids is None:
            raise NotFittedError(
                "predict_proba is not available when fitted with probability=False"
            )
        return self._apply_rule(X, fitted, fitted.probability_rule)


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
        with self._fitting(X, y, sample_weight) as fit:
            fit.model = train_lssvm(fit.data, self._training_settings(fit.data, fit.bar))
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
            Shaped as the training targets were.
        """
        fitted = self._fitted_model()
        return self._apply_rule(X, fitted, fitted.value_rule)
