"""Cross-validated predictions, and LIBSVM's probability terms for regression and one class."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..backends.protocol import Backend, Matrix
from ..models.arrays import take_rows
from ..models.predictor import N_DENSITY_MARKS
from ..solvers.duals import SmoSettings
from .forms import SvmFit, SvmSettings, formulate
from .points import Points, TrainingSet
from .svm import Trial, train_together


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


def svm_path(
    data: TrainingSet,
    weight: np.ndarray | None,
    folds: np.ndarray,
    path: Sequence[SvmSettings],
    smo: SmoSettings,
) -> Iterator[tuple[np.ndarray, list[SvmFit]]]:
    """For each of the settings, every row's held-out decision values, and the folds' fits.

    The folds are solved in one batch, and begin from their solutions for the previous settings.
    """
    numbers = range(folds.max() + 1)
    kept = ((folds != fold) * (1.0 if weight is None else weight) for fold in numbers)
    forms = [formulate(path[0].form, Points(data, each)) for each in kept]
    fits: Sequence[SvmFit | None] = [None] * len(forms)
    for settings in path:
        trials = [Trial(form, settings, start) for form, start in zip(forms, fits, strict=True)]
        fits = solved = train_together(trials, smo)
        values = np.empty((data.n_rows, solved[0].model.n_outputs))
        for fold, fit in enumerate(solved):
            rows = np.flatnonzero(folds == fold)
            values[rows] = host_values(fit.model, data.X, data.backend, rows)
        yield values, solved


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
