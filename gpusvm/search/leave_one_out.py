"""``cv="loo"``: each candidate's answer for every row, from a model that was fitted without it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.base import clone, is_classifier
from sklearn.pipeline import Pipeline

from ..backends import cpu_backend, is_sparse
from ..inputs.arrays import to_numpy
from ..models.one_vs_rest import BestClass
from . import fits
from .fits import RESPONSES, Data, Fits, Fold, Parameters, configured
from .scores import answering


def check_closed_form(estimator: Any) -> None:
    while type(estimator) is Pipeline:
        estimator = estimator.steps[-1][1]
    if not hasattr(estimator, "_loo_path"):
        raise ValueError(
            "cv='loo' is the closed form of LSSVMClassifier and LSSVMRegressor, alone or at the "
            f"end of a plain Pipeline. {type(estimator).__name__} has none. Pass a number of "
            "folds, or LeaveOneOut() to fit once for each row."
        )


def left_out_fits(
    estimator: Any, candidates: Sequence[Parameters], data: Data, folds: Sequence[Fold]
) -> Fits:
    """For each candidate, an estimator that gives those answers, as the fit of a single fold."""
    if type(estimator) is Pipeline:
        for index, _, _, last in fits.last_steps(
            estimator, candidates, _named_for_last(estimator, data), folds, left_out_fits, False
        ):
            yield index, 0, last
        return
    if fits.overridden(estimator):
        for index, candidate in enumerate(candidates):
            yield index, 0, _by_refitting(configured(estimator, candidate), data)
        return
    if unknown := set(data.params) - {"sample_weight"}:
        raise TypeError(f"cv='loo' takes only sample_weight. Got {sorted(unknown)}.")
    for shared, members in fits.group_by_path(estimator, candidates):
        base, indices = configured(estimator, shared), list(members)
        weight = data.params.get("sample_weight")
        for index, result in base._loo_path(data.X, data.y, weight, list(members.values())):
            if not isinstance(result, Exception):
                candidate = configured(base, members[indices[index]])
                result = _from_values(candidate, to_numpy(result), data.y)
            yield indices[index], 0, result


def _named_for_last(pipeline: Pipeline, data: Data) -> Data:
    """Routed metadata has no step in its name."""
    last = pipeline.steps[-1][0]
    return data._replace(
        params={name if "__" in name else f"{last}__{name}": x for name, x in data.params.items()}
    )


def _from_values(estimator: Any, values: np.ndarray, y: Any) -> Any:
    if not is_classifier(estimator):
        return answering(estimator, {"predict": values})
    if y.ndim == 2 and y.shape[1] > 1:
        estimator.classes_, labels = np.arange(y.shape[1]), (values > 0).astype(np.int64)
    else:
        estimator.classes_ = classes = np.unique(y)
        labels = classes[BestClass()(values.reshape(len(values), -1), cpu_backend())]
    return answering(estimator, {"predict": labels, "decision_function": values})


def _by_refitting(estimator: Any, data: Data) -> Any:
    """One fit for each row, since the closed form would bypass a subclass's own methods."""
    rows = np.arange(data.y.shape[0])
    answers: dict[str, list[np.ndarray]] = {name: [] for name in RESPONSES}
    for row in rows:
        fitted = fits.fit_plainly(clone(estimator), data, train := np.delete(rows, row))
        if isinstance(fitted, Exception):
            return fitted
        for name in filter(lambda name: hasattr(estimator, name), RESPONSES):
            answer = getattr(fitted, name)(data.take(rows[row : row + 1], train).X)
            answers[name].append(answer.toarray() if is_sparse(answer) else to_numpy(answer))
    if any(len({part.shape for part in parts}) > 1 for parts in answers.values()):
        return ValueError("Leaving out the only row of a class leaves a model without that class.")
    joined = {name: np.concatenate(parts) for name, parts in answers.items() if parts}
    return answering(fitted, joined)
