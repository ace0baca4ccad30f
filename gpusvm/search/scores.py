"""Scoring a search's fits with scikit-learn's scorers, and laying out ``cv_results_``."""

from __future__ import annotations

import copy
import functools
import warnings
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import numpy as np
from scipy.stats import rankdata
from sklearn.metrics import check_scoring

from ..estimators.base import Classifier
from ..inputs.arrays import is_foreign, to_numpy
from .fits import RESPONSES, Data, Parameters


class HostResults:
    """A fitted estimator whose answers are NumPy arrays, which is what metrics can read."""

    def __init__(self, estimator: Any) -> None:
        self._wrapped = estimator

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._wrapped, name)
        if name in RESPONSES:
            return functools.wraps(value)(lambda X: to_numpy(value(X)))
        return to_numpy(value) if name == "classes_" else value


def answering(estimator: Any, answers: dict[str, np.ndarray]) -> Any:
    """A copy of the estimator whose methods of these names return the given values for any X."""
    twin = copy.copy(estimator)
    for name, values in answers.items():
        method = functools.partial(lambda values, X: values, values)
        method.__name__ = name  # type: ignore[attr-defined]  # scorers read it
        setattr(twin, name, method)
    return twin


class Scoring:
    """`scoring` in any of its forms. Scores come back by name; a single one is called "score"."""

    def __init__(self, estimator: Any, scoring: Any, error_score: Any) -> None:
        self.scoring, self.error_score = scoring, error_score
        self.named = isinstance(scoring, list | tuple | set | dict)
        self.scorer = check_scoring(estimator, scoring)
        if self.named:
            each = scoring if isinstance(scoring, dict) else {name: name for name in scoring}
            self.scorer = {name: check_scoring(estimator, one) for name, one in each.items()}
        self._unweighted: set[str] = set()

    def __call__(self, fitted: Any, data: Data) -> dict[str, float]:
        if self._is_accuracy(fitted, data):
            return {"score": self._guarded("score", _accuracy, fitted, data)}
        fitted = HostResults(fitted) if is_foreign(data.X) else fitted
        scores: dict[str, Any] = {}
        scorers = self.scorer if isinstance(self.scorer, dict) else {"score": self.scorer}
        for name, scorer in scorers.items():
            score = self._guarded(name, scorer, fitted, data)
            if isinstance(score, dict):
                self.named = True
            scores |= score if isinstance(score, dict) else {name: score}
        return {name: _as_number(name, score) for name, score in scores.items()}

    def _is_accuracy(self, fitted: Any, data: Data) -> bool:
        if getattr(type(fitted), "score", None) is not Classifier.score or data.params:
            return False
        plain = type(data.y) is np.ndarray and data.y.ndim == 1
        return plain and not self.named and self.scoring in (None, "accuracy")

    def _guarded(self, name: str, scorer: Callable[..., Any], fitted: Any, data: Data) -> Any:
        params = {} if name in self._unweighted else data.params
        try:
            return scorer(fitted, data.X, data.y, **params)
        except Exception as error:
            if isinstance(error, TypeError) and params and "sample_weight" in str(error):
                self._unweighted.add(name)
                message = f"The scoring {scorer} takes no sample_weight, so it ignores the weights."
                warnings.warn(message, UserWarning, stacklevel=2)
                return self._guarded(name, scorer, fitted, data)
            if self.error_score == "raise":
                raise
            warnings.warn(
                f"Scoring failed, so the score of this candidate on this fold is set to "
                f"{self.error_score}. {type(error).__name__}: {error}",
                UserWarning,
                stacklevel=2,
            )
            return {} if callable(self.scoring) else self.error_score


def _accuracy(fitted: Any, X: Any, y: np.ndarray) -> float:
    """`accuracy_score` without its checks of y, which take longer than a small fit."""
    return np.count_nonzero(to_numpy(fitted.predict(X)).reshape(y.shape) == y) / len(y)


def _as_number(name: str, score: Any) -> float:
    score = score.item() if hasattr(score, "item") and np.size(score) == 1 else score
    if not isinstance(score, Real):
        raise ValueError(f"scoring must return a number, but {name!r} is {score!r}.")
    return float(score)


def results_table(
    candidates: Sequence[Parameters],
    seconds: dict[str, np.ndarray],
    scores: dict[str, np.ndarray],
) -> dict[str, Any]:
    """``cv_results_`` from arrays of shape (candidates, folds), keyed as in "test_score"."""
    results: dict[str, Any] = {}
    for key, table in seconds.items():
        results[f"mean_{key}"], results[f"std_{key}"] = table.mean(axis=1), table.std(axis=1)
    for name in dict.fromkeys(name for candidate in candidates for name in candidate):
        results[f"param_{name}"] = _column(candidates, name)
    results["params"] = list(candidates)
    for key, table in scores.items():
        results |= {f"split{fold}_{key}": column for fold, column in enumerate(table.T)}
        with np.errstate(invalid="ignore"):
            mean, std = table.mean(axis=1), table.std(axis=1)
        results[f"mean_{key}"], results[f"std_{key}"] = mean, std
        if not np.isfinite(mean).all():
            message = f"One or more of the {key.partition('_')[0]} scores are non-finite: {mean}"
            warnings.warn(message, UserWarning, stacklevel=3)
        if key.startswith("test_"):
            worst_last = np.where(np.isnan(mean), np.inf, -mean)
            results[f"rank_{key}"] = rankdata(worst_last, method="min").astype(np.int32)
    return results


def _column(candidates: Sequence[Parameters], name: str) -> np.ma.MaskedArray:
    values = {index: each[name] for index, each in enumerate(candidates) if name in each}
    numeric = all(isinstance(value, Real) for value in values.values())
    column = np.ma.masked_all(
        len(candidates), np.array(list(values.values())).dtype if numeric else object
    )
    for index, value in values.items():
        column[index] = value
    return column
