"""A search's fits of one estimator: all folds and candidates trained on one copy of the data."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..training.data import TrainingData

Folds = Sequence[tuple[np.ndarray, np.ndarray]]


def fitted_copies(
    estimator: Any,
    X: Any,
    y: Any,
    sample_weight: Any,
    folds: Folds,
    candidates: Sequence[dict[str, Any]],
) -> Iterator[tuple[int, int, Any]]:
    """Copies that are fitted as `fit` would fit them on each fold's rows alone.

    A fold that lacks a class, and a candidate that cannot be trained, are left out.
    """
    base = copy.copy(estimator)
    base._check_parameters()
    data = base._start_anew(X, y, sample_weight)
    twins = [base._copy_with(candidate) for candidate in candidates]
    able = np.array([_able(twins, data.labels_of(train)) for train, _ in folds])
    chosen, used = (np.flatnonzero(able.any(axis=axis)).tolist() for axis in (0, 1))
    settings = [twins[index]._copy_with({})._training_settings(data) for index in chosen]
    fits = base._train_folds(data, [folds[i][0] for i in used], settings) if len(used) else None
    while fits:
        with base._array_kind.computing(data.backend):
            if (found := next(fits, None)) is None:
                return
            index, fold, fitted = chosen[found[0]], used[found[1]], found[2]
            twin, train = copy.copy(twins[index]), folds[fold][0]
            twin._hold_model(twin._keep_rows(fitted, X, data, train))
        if able[fold, index]:
            twin._warn_unless_converged(fitted)
            yield index, fold, twin


def _able(twins: Sequence[Any], part: TrainingData) -> list[bool]:
    """Whether each estimator can be fitted on these targets and weights, with all the classes."""
    able = [False] * len(twins)
    k = 0 if part.is_multilabel else part.n_classes  # a label may be constant
    whole = not k or np.bincount(part.y, minlength=k).all()  # type: ignore[arg-type]
    if whole and (part.weight is None or part.weight.any()):
        for index, twin in enumerate(twins):
            with contextlib.suppress(ValueError):
                twin._check_feasible(part)
                able[index] = True
    return able
