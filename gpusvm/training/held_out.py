"""Folds, and LIBSVM's probability terms for regression and one class."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np

from ..backends.protocol import Backend, Matrix
from ..models.arrays import take_rows
from ..models.fitted import N_DENSITY_MARKS


def draw_folds(n_rows: int, n_folds: int, seed: int, codes: np.ndarray | None) -> np.ndarray:
    """Each row's fold; given class indices, every fold gets its share of each class."""
    if n_rows < 2:
        raise ValueError("Cross-validation needs at least two rows, but there is one.")
    if n_folds > n_rows:
        message = f"# folds ({n_folds}) > # data ({n_rows}); using leave-one-out instead."
        warnings.warn(message, stacklevel=2)
    rows = np.random.default_rng(seed).permutation(n_rows)
    if codes is not None:
        rows = rows[codes[rows].argsort(kind="stable")]
    folds = np.empty(n_rows, np.int64)
    folds[rows] = np.arange(n_rows) % n_folds
    return folds


def host_values(model: Any, X: Matrix, backend: Backend, rows: np.ndarray | None = None) -> Any:
    X = X if rows is None else take_rows(X, rows, backend)
    return backend.to_host(model.values(X, backend))


def laplace_scale(residuals: np.ndarray) -> float:
    """The mean absolute error, without errors beyond five standard deviations."""
    errors = np.abs(residuals)
    return float(errors[errors <= 5 * np.sqrt(2) * errors.mean()].mean())


def density_marks(values: np.ndarray) -> np.ndarray | None:
    """Midpoints between quantiles of the negative and of the other training values.

    None if either side has too few (Que and Lin, 2022).
    """
    half, ordered = N_DENSITY_MARKS // 2, np.sort(values)
    below, above = ordered[ordered < 0], ordered[ordered >= 0]
    if min(len(below), len(above)) < half:
        return None
    steps = np.arange(half)
    low, high = below[steps * len(below) // half], above[(steps + 1) * len(above) // half - 1]
    quantiles = np.concatenate([low, [0.0], high])
    return (quantiles[:-1] + quantiles[1:]) / 2
