"""The parts of the docstrings that the kernel SVMs have in common."""

from __future__ import annotations

import inspect
from typing import TypeVar

T = TypeVar("T")

_PARTS = {
    "C": """
        C : float, default=1.0
            The cost of an error, against a smooth model. Positive; ``inf`` allows no error.
    """,
    "kernel": """
        kernel : str or callable, default="rbf"
            One of "linear", "poly", "rbf", "sigmoid", "laplacian", "chi2" and "precomputed", or
            a function ``kernel(X, Y)`` that returns the kernel matrix of two sets of samples.
        degree : int, default=3
            The degree of the "poly" kernel.
        gamma : {"scale", "auto", "median"} or float, default="scale"
            The kernel's coefficient. "scale" is ``1 / (n_features * X.var())``, "auto" is
            ``1 / n_features``, and "median" is one over the median distance between rows.
        coef0 : float, default=0.0
            The constant in the "poly" and "sigmoid" kernels.
    """,
    "solver": """
        shrinking : bool, default=True
            Whether the solver may set aside variables that have settled at a bound.
        tol : float, default=1e-3
            The KKT gap at which to stop. A fit that does not warn is within twice this.
        cache_size : float, default=200
            The most memory, in MB, to spend on stored kernel rows.
        verbose : bool, default=False
            Whether to show a progress bar with the gap and the number of support vectors.
        max_iter : int, default=-1
            The most pair steps for each problem. With -1 the solver stops when it has converged
            or stalled.
        warm_start : bool, default=False
            Whether to start from the last fit's coefficients, if it had as many rows.
        device : {"auto", "cpu", "cuda", "cuda:N"}, default="auto"
            Where to compute. "auto" follows the array, in `fit` and in each prediction.
    """,
    "classifier": """
        probability : bool, default=False
            Whether to fit `predict_proba`, by Platt scaling on five folds. It does not change
            what `predict` returns.
        class_weight : dict or "balanced", optional
            A factor on the weight of each class's rows. "balanced" is
            ``n_samples / (n_classes * np.bincount(y))``.
        decision_function_shape : {"ovr", "ovo"}, default="ovr"
            Whether `decision_function` has a column for each class or for each pair of classes.
        break_ties : bool, default=False
            Whether a tied vote goes to the largest decision value, not to the first class.
        random_state : int or RandomState, optional
            Draws the folds for `probability`. None is the same as 0.
        multi_class : {"ovo", "ovr"}, default="ovo"
            Whether over two classes are trained in pairs, or each against the rest. With "ovr",
            as with a multilabel y, there are no pairs for `decision_function_shape` and
            `break_ties` to apply to, and "balanced" balances each output's two sides.
        calibration : {"auto", "coupling", "temperature"}, default="auto"
            How pairs of classes give probabilities: by LIBSVM's coupling of a sigmoid for each, or
            by one temperature for all, which stays sharp with many classes. From ten classes,
            "auto" takes the temperature if its held-out log loss is clearly lower, or the classes
            are too small to tell.
    """,
    "attributes": """
        support_ : array of shape (n_SV,)
            The training row of each support vector.
        support_vectors_ : array or sparse matrix of shape (n_SV, n_features)
            Empty for a precomputed or callable kernel.
        n_support_ : array of shape (n_classes,) or (1,)
            How many support vectors each class has; without pairs of classes, their total.
        dual_coef_ : array or sparse matrix of shape (n_classes - 1, n_SV) or (n_outputs, n_SV)
            The support vectors' coefficients.
        intercept_ : array of shape (n_classes * (n_classes - 1) / 2,) or (n_outputs,)
            The constants in the decision function. An output is a target, a label, or a class
            against the rest.
        coef_ : array or sparse matrix of shape (n_intercepts, n_features)
            The weights of the features, for the linear kernel only.
        n_iter_ : int, or array shaped as ``intercept_`` for a classifier or several targets
            The solver's pair steps. The CPU's active-set work counts as the steps it is worth.
        fit_status_ : int
            0 if the fit converged, and 1 if it warned that it did not.
        shape_fit_ : tuple of int
            The shape of the training X.
        n_features_in_ : int
        feature_names_in_ : ndarray of str
            Defined when X was a data frame whose column names are strings.
    """,
    "classifier attributes": """
        classes_ : array of shape (n_classes,)
            For a multilabel y, the numbers of its columns.
        class_weight_ : array of shape (n_classes,) or (n_outputs, 2)
            The factor on each class's weights, or on each output's negative and positive rows.
        probA_, probB_ : arrays shaped as ``intercept_``
            The slopes and offsets of Platt's sigmoids; empty unless `probability` is set.
        temperature_ : float or None
            None unless probabilities come from temperature scaling.
    """,
    "X": """
        X : array or sparse matrix of shape (n_samples, n_features)
            For a precomputed kernel, its values against the training rows, of shape
            (n_samples, n_training_samples).
    """,
    "labels": """
        y : array of shape (n_samples,), or array or sparse matrix of shape (n_samples, n_labels)
            Labels of any type, on any device; or a multilabel indicator matrix of 0 and 1.
    """,
    "sample_weight": """
        sample_weight : array of shape (n_samples,), optional
            A row of weight 2 counts as two rows. Rows without positive weight are left out.
    """,
}


def documented(thing: T) -> T:
    """Replace each line of the form ``{name}`` in a docstring by the part of that name."""
    lines = inspect.cleandoc(thing.__doc__ or "").splitlines()
    parts = (inspect.cleandoc(_PARTS[x[1:-1]]).rstrip() if x[:1] == "{" else x for x in lines)
    thing.__doc__ = "\n".join(parts)
    return thing
