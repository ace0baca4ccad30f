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

# By candidate and fold: the times, and either a "failure" or scores such as "test_score". A scorer
# that returned its scores by name adds "named".
Outcomes = dict[tuple[int, int], dict[str, Any]]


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
    """`scoring` in any of its forms. A single score is called "score"."""

    def __init__(self, estimator: Any, scoring: Any, error_score: Any) -> None:
        self.scoring, self.error_score = scoring, error_score
        self.scorer = check_scoring(estimator, scoring)
        if isinstance(scoring, list | tuple | set | dict):
            each = scoring if isinstance(scoring, dict) else {name: name for name in scoring}
            self.scorer = {name: check_scoring(estimator, one) for name, one in each.items()}
        self._unweighted: set[str] = set()

    def __call__(self, fitted: Any, data: Data, side: str) -> dict[str, Any]:
        """The entries of an outcome for one side of a fold, "test" or "train"."""
        scorers = self.scorer if isinstance(self.scorer, dict) else {"score": self.scorer}
        is_plain = type(data.y) is np.ndarray and data.y.ndim == 1 and not data.params
        is_ours = getattr(type(fitted), "score", None) is Classifier.score
        if is_plain and is_ours and self.scoring in (None, "accuracy"):
            scorers = {"score": _accuracy}
        fitted, outcome = HostResults(fitted) if is_foreign(data.X) else fitted, {}
        for name, scorer in scorers.items():
            score = self._guarded(name, scorer, fitted, data)
            for key, value in score.items() if isinstance(score, dict) else [(name, score)]:
                outcome[f"{side}_{key}"] = _as_number(key, value)
            if isinstance(score, dict) and score:
                outcome["named"] = True
        return outcome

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
            message = "Scoring failed, so the score of this candidate on this fold is set to"
            cause = f"{type(error).__name__}: {error}"
            warnings.warn(f"{message} {self.error_score}. {cause}", stacklevel=2)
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
    candidates: Sequence[Parameters], n_folds: int, outcomes: Outcomes, error_score: Any
) -> dict[str, Any]:
    """``cv_results_``, laid out as by `GridSearchCV`."""
    cells = [outcomes[key] for key in sorted(outcomes)]
    keys = dict.fromkeys(key for cell in cells for key in cell if key[:5] in ("test_", "train"))
    filler = np.nan if error_score == "raise" else error_score

    def table_of(key: str) -> np.ndarray:
        return np.array([cell.get(key, filler) for cell in cells], float).reshape(-1, n_folds)

    results: dict[str, Any] = {}
    for key in "fit_time", "score_time":
        results[f"mean_{key}"], results[f"std_{key}"] = table_of(key).mean(1), table_of(key).std(1)
    for name in dict.fromkeys(name for candidate in candidates for name in candidate):
        results[f"param_{name}"] = _column(candidates, name)
    results["params"] = list(candidates)
    for key in keys or ["test_score"]:
        table = table_of(key)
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
    dtype = np.array(list(values.values())).dtype if numeric else object
    column = np.ma.masked_all(len(candidates), dtype)
    for index, value in values.items():
        column[index] = value
    return column
