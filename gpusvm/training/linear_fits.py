"""Linear training: data and settings in, fitted models out."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..inputs.arrays import to_numpy
from ..models.fitted import FittedModel
from ..models.linear import LinearModel
from .cross_validation import FoldFits, fold_by_fold
from .data import TrainingData
from .linear import REGRESSION_LOSSES, LinearSettings, train_linear, train_spread


def fit_linear(
    data: TrainingData, settings: LinearSettings, earlier: FittedModel | None = None
) -> FittedModel:
    """`earlier` is a model of the same rows with another C, or a warm start.

    The history has each problem's `n_iter`, `converged` and `objective`, and the solver's `fit`.
    """
    arguments: dict[str, Any] = {"settings": settings, "weight": data.weight}
    if data.n_classes:
        factors = data.class_factors()
        if (weight := data.weight_with(factors)) is not None and not weight.any():
            raise ValueError(
                "Every row has zero weight once class_weight and sample_weight are multiplied, "
                "so there is nothing to fit. Give some rows a positive weight."
            )
        arguments |= {"n_classes": data.n_classes, "class_weight": factors}
    if data.X.gathered:
        start = earlier.history.get("fit") if earlier else None
        fit = train_linear(data.X.whole(), data.y, data.backend, start=start, **arguments)
    else:
        assert data.y is not None
        fit = train_spread(data.X, data.y, **arguments)
    coef, intercept = fit.coef, fit.intercept
    if settings.loss == "crammer_singer" and coef.shape[0] == 2:
        coef, intercept = coef[1:, :] - coef[:1, :], intercept[1:] - intercept[:1]
    model = LinearModel(coef.T.copy() if type(coef) is np.ndarray else coef.T, intercept)
    name = "LinearSVR" if settings.loss in REGRESSION_LOSSES else "LinearSVC"
    name = {"logistic": "LogisticRegression", "one_class": "OneClassSVM"}.get(settings.loss, name)
    n_iter = fit.n_iter.astype(np.int32) if settings.loss == "logistic" else int(fit.n_iter.max())
    history = {
        "n_iter": fit.n_iter,
        "converged": fit.converged,
        "objective": fit.objective,
        "fit": fit,
    }
    return data.fitted(name, model, {"n_iter": n_iter}, history=history)


def support_counts(data: TrainingData, settings: LinearSettings, fitted: FittedModel) -> np.ndarray:
    """How many dual variables of each problem are not zero."""
    if not settings.loss.startswith("squared"):
        duals = (to_numpy(batch.duals) for batch in fitted.history["fit"].batches)
        counts = np.concatenate([np.count_nonzero(each, axis=1) for each in duals])
        # Crammer and Singer have a variable for each class; two classes are solved as one.
        both = 2 if data.n_classes == 2 else 1
        return counts.sum(keepdims=True) * both if settings.loss == "crammer_singer" else counts
    # Newton's method keeps no duals. Under a squared loss, they belong to the rows with a loss.
    assert data.y is not None
    values = to_numpy(data.X.map(fitted.model.values, fitted.width_per_row))
    if not data.n_classes:
        return np.count_nonzero(np.abs(values - data.y[:, None]) > settings.epsilon, axis=0)
    own = data.y[:, None] == np.arange(data.n_classes)[-values.shape[1] :]
    return np.count_nonzero(np.where(own, values, -values) < 1, axis=0)


def linear_folds(
    data: TrainingData, trains: Sequence[np.ndarray], candidates: Sequence[LinearSettings]
) -> FoldFits:
    """Candidates differ in C alone. Each starts from the one with the next smaller C."""

    def fit_path(_: int, part: TrainingData) -> Iterator[tuple[int, FittedModel]]:
        fitted = None
        for index, settings in sorted(enumerate(candidates), key=lambda item: item[1].C):
            yield index, (fitted := fit_linear(part, settings, fitted))

    return fold_by_fold(map(data.take, trains), fit_path)
