"""The grid that a search uses when it is given none."""

from __future__ import annotations

from typing import Any

import numpy as np
from sklearn.base import clone, is_classifier
from sklearn.pipeline import Pipeline

from ..estimators.base import Estimator
from ..estimators.svm_base import BaseSVM
from ..inputs.arrays import to_numpy
from ..inputs.matrix import InputMatrix
from ..training.gamma import resolve_gamma

COSTS = np.array([0.1, 1.0, 10.0, 100.0, 1000.0])
# Multiples of the gamma that suits the data's spread. Dot-product kernels need smaller ones.
GAMMAS = np.array([1 / 16, 1 / 4, 1.0, 4.0, 16.0])
DOT_GAMMAS = np.array([1 / 16, 1 / 4, 1.0])
NUS = np.array([0.05, 0.15, 0.3, 0.5, 0.75])
EPSILONS = np.array([0.03, 0.1, 0.3])


def default_grid(estimator: Any, X: Any, y: Any) -> dict[str, list[float]]:
    """Values for those of C, gamma, nu and epsilon that the estimator uses, in the data's units."""
    if isinstance(estimator, Pipeline):
        name, last = estimator.steps[-1]
        X = clone(estimator[:-1]).fit_transform(X, y) if len(estimator) > 1 else X
        return {f"{name}__{key}": values for key, values in default_grid(last, X, y).items()}
    if not isinstance(estimator, Estimator):
        raise TypeError(
            f"There is no default grid for {type(estimator).__name__}, which is not one of "
            "gpusvm's estimators. Pass param_grid."
        )
    has, kernel = vars(estimator), getattr(estimator, "kernel", "linear")
    grid = {"C": COSTS} if "C" in has else {}
    if isinstance(kernel, str) and kernel != "precomputed":
        rows = InputMatrix(X, estimator.device, training=True, kernel=kernel)
        rule = "median" if kernel in ("laplacian", "chi2") else "scale"
        with rows.kind.computing(rows.backend):
            unit = resolve_gamma(rule, "rbf" if kernel == "linear" else kernel, rows, rows.backend)
        if kernel != "linear":
            grid["gamma"] = unit * (DOT_GAMMAS if kernel in ("poly", "sigmoid") else GAMMAS)
        elif "C" in has:
            grid["C"] = COSTS * unit
    if "epsilon" in has or (isinstance(estimator, BaseSVM) and "nu" in has and "C" in has):
        spread = float(np.std(to_numpy(y), dtype=np.float64)) or 1.0
        # A squared loss grows with the target as the penalty does; an absolute one does not.
        if not has.get("loss", "").startswith("squared"):
            grid["C"] = grid["C"] * spread
        if "epsilon" in has:
            grid["epsilon"] = EPSILONS * spread
    if "nu" in has and "C" not in has:
        grid["nu"] = NUS
        if is_classifier(estimator):
            counts = np.unique(to_numpy(y), return_counts=True)[1]
            grid["nu"] = NUS * 2 * counts.min() / (counts.min() + counts.max())
    return {name: [float(f"{value:.3g}") for value in values] for name, values in grid.items()}
