"""The grid that a search uses when it is given none."""

from __future__ import annotations

from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, clone, is_classifier
from sklearn.pipeline import Pipeline

from ..estimators.base import Estimator
from ..estimators.svm_base import BaseSVM
from ..inputs.arrays import to_numpy
from ..inputs.matrix import InputMatrix
from ..training.gamma import resolve_gamma

COSTS = np.array([0.1, 1.0, 10.0, 100.0, 1000.0])
# Multiples of the gamma that suits the data's variance. Dot-product kernels need smaller ones.
GAMMAS = np.array([1 / 16, 1 / 4, 1.0, 4.0, 16.0])
DOT_GAMMAS = np.array([1 / 16, 1 / 4, 1.0])
NUS = np.array([0.05, 0.15, 0.3, 0.5, 0.75])
EPSILONS = np.array([0.03, 0.1, 0.3])


class _LastStep(BaseEstimator):
    """Records what reaches the end of a pipeline."""

    def fit(self, X: Any, y: Any = None) -> _LastStep:
        self.X_, self.y_ = X, y
        return self


def _smallest_share(y: Any, against_rest: bool) -> float:
    """The least share that either side has of the rows of any one problem."""
    if y.ndim == 2 and y.shape[1] > 1:
        shares = np.ravel((y != 0).sum(axis=0)) / y.shape[0]
        return np.min(np.minimum(shares, 1 - shares), where=shares % 1 > 0, initial=0.5)
    counts = np.unique(y, return_counts=True)[1]
    return counts.min() / (counts.sum() if against_rest else counts.min() + counts.max())


def default_grid(estimator: Any, X: Any, y: Any) -> dict[str, list[float]]:
    """Values for those of C, gamma, nu and epsilon that the estimator uses, in the data's units."""
    if isinstance(estimator, Pipeline):
        name, last = estimator.steps[-1]
        # Samplers change y too, and run only when the whole pipeline is fitted.
        seen = clone(estimator).set_params(**{name: _LastStep()}).fit(X, y)[-1]
        inner = default_grid(last, seen.X_, seen.y_)
        return {f"{name}__{key}": values for key, values in inner.items()}
    if not isinstance(estimator, Estimator):
        raise TypeError(
            f"There is no default grid for {type(estimator).__name__}, which is not one of "
            "gpusvm's estimators. Pass param_grid."
        )
    has, kernel = vars(estimator), getattr(estimator, "kernel", "linear")
    grid = {"C": COSTS} if "C" in has else {}
    if isinstance(kernel, str) and kernel != "precomputed":
        if getattr(X, "ndim", 2) > 2:  # for a subclass that flattens its rows
            X = to_numpy(X).reshape(X.shape[0], -1)
        rows = InputMatrix(X, estimator.device, training=True, kernel=kernel)
        rule = "median" if kernel in ("laplacian", "chi2") else "scale"
        with rows.kind.computing(rows.backend):
            unit = resolve_gamma(rule, "rbf" if kernel == "linear" else kernel, rows, rows.backend)
        if kernel != "linear":
            grid["gamma"] = unit * (DOT_GAMMAS if kernel in ("poly", "sigmoid") else GAMMAS)
        elif "C" in has:
            grid["C"] = COSTS * unit
    if "epsilon" in has or (isinstance(estimator, BaseSVM) and "nu" in has and "C" in has):
        deviation = float(np.var(to_numpy(y), axis=0, dtype=np.float64).mean() ** 0.5) or 1.0
        # A squared loss grows with the target as the penalty does; an absolute one does not.
        if not has.get("loss", "").startswith("squared"):
            grid["C"] = grid["C"] * deviation
        if "epsilon" in has:
            grid["epsilon"] = EPSILONS * deviation
    if "nu" in has and "C" not in has:
        grid["nu"] = NUS
        if is_classifier(estimator):
            grid["nu"] = NUS * 2 * _smallest_share(to_numpy(y), has.get("multi_class") == "ovr")
    # A subclass may fix some parameters, and not take them.
    names = [name for name in grid if name in estimator.get_params(deep=False)]
    return {name: [float(f"{value:.3g}") for value in grid[name]] for name in names}
