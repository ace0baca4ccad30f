"""One candidate's answer for every row, from the fold that held the row out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..backends import is_sparse
from ..inputs.arrays import to_numpy
from .fits import Data, Fits, Fold

# What a model answers for a class that its fold lacked.
_ABSENT = {"predict_proba": 0.0, "predict_log_proba": -np.inf}


def check_partition(folds: Sequence[Fold], n_rows: int) -> None:
    counts = np.bincount(np.concatenate([test for _, test in folds]), minlength=n_rows)
    if (counts != 1).any():
        row = int((counts != 1).argmax())
        raise ValueError(
            f"keep_predictions needs folds that test every row once, but row {row} is tested "
            f"{counts[row]} times. Use KFold, StratifiedKFold or GroupKFold."
        )


def out_of_fold(fits: Fits, method: str, data: Data, folds: Sequence[Fold]) -> np.ndarray:
    """The answers of one fit for each fold, on the host and in the order of the rows."""
    parts: dict[int, np.ndarray] = {}
    for _, fold, fitted in fits:
        if isinstance(fitted, Exception):
            raise fitted
        train, test = folds[fold]
        values = to_numpy(getattr(fitted, method)(data.take(test, train).X))
        values = values.toarray() if is_sparse(values) else values
        parts[fold] = values if method == "predict" else _by_class(values, fitted, method, data.y)
    joined = np.concatenate([parts[fold] for fold in range(len(folds))])
    return joined[np.concatenate([test for _, test in folds]).argsort()]


def _by_class(values: np.ndarray, fitted: Any, method: str, y: Any) -> np.ndarray:
    """With a column for each class of y, though the fold may have lacked some."""
    if not hasattr(fitted, "classes_") or y.shape[1:] > (1,):
        return values
    classes, own = np.unique(y), to_numpy(fitted.classes_)
    if len(own) == len(classes):
        return values
    if method not in _ABSENT:
        raise ValueError(
            f"A fold has only {len(own)} of the {len(classes)} classes, so its decision values do "
            "not match the others'. Use stratified folds, or keep_predictions='predict_proba'."
        )
    wide = np.full((len(values), len(classes)), _ABSENT[method], values.dtype)
    wide[:, classes.searchsorted(own)] = values
    return wide
