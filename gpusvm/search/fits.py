"""Fitting every candidate on every fold, by the cheapest way that an estimator offers.

An estimator joins in with `_path_parameters`, the names that it can vary within one call, and
``_fit_path(X, y, sample_weight, folds, candidates)``, which yields in any order a candidate's
index, a fold's index, and a fitted copy. What it leaves out is fitted plainly: cloned, and given
to `fit`. So is a subclass that changes how the estimator is fitted.
"""

from __future__ import annotations

import contextlib
import copy
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone
from sklearn.pipeline import Pipeline
from sklearn.utils import get_tags

from ..estimators.kernel_machine import count_samples
from ..estimators.subsets import subset

Parameters = dict[str, Any]
Fold = tuple[np.ndarray, np.ndarray]
# A candidate's index, a fold's index, and the fitted estimator or the reason that there is none.
Fits = Iterator[tuple[int, int, Any]]
# For each group: the parameters that its candidates share, and the rest of each, by its index.
Groups = list[tuple[Parameters, dict[int, Parameters]]]

# Besides `__init__` and `score`, what Python and scikit-learn add to any class.
_HARMLESS = re.compile(r"__init__|score|__dict__|__weakref__|set_\w+_request")
_WITHOUT_Y = (
    "cv='loo' fits a Pipeline's transformers on all rows, and so without y, which would leak. If "
    "a step needs y, pass a number of folds. One failed with:"
)
# The methods that answer for rows.
RESPONSES = ("predict", "decision_function", "predict_proba", "predict_log_proba")


class Data(NamedTuple):
    """X with what goes with it. A parameter that has an entry for each row is split with X."""

    X: Any
    y: Any
    params: Parameters
    pairwise: bool = False

    def take(self, rows: np.ndarray, train: np.ndarray) -> Data:
        X, n_rows = subset(self.X, rows, train if self.pairwise else None), count_samples(self.X)
        params = {
            name: subset(value, rows) if _has_rows(value, n_rows) else value
            for name, value in self.params.items()
        }
        return Data(X, subset(self.y, rows), params, self.pairwise)


def _has_rows(value: Any, n_rows: int) -> bool:
    if isinstance(value, list | tuple):
        return len(value) == n_rows
    return tuple(getattr(value, "shape", ()))[:1] == (n_rows,)


def configured(estimator: Any, parameters: Parameters) -> Any:
    return clone(estimator).set_params(**clone(parameters, safe=False))


def overridden(estimator: Any) -> set[str]:
    """The methods of a gpusvm estimator that a subclass replaces, but `__init__` and `score`."""
    ancestors = type(estimator).__mro__
    public = (
        k for k in ancestors if k.__module__.startswith("gpusvm.") and "_public_name" in vars(k)
    )
    ours = next(public, ancestors[0])
    return {
        name
        for kind in set(ancestors) - set(ours.__mro__)
        for name, member in vars(kind).items()
        if hasattr(member, "__get__") and hasattr(ours, name) and not _HARMLESS.fullmatch(name)
    }


def fit_all(
    estimator: Any, candidates: Sequence[Parameters], data: Data, folds: Sequence[Fold]
) -> Fits:
    """Each candidate on each fold, exactly once."""
    # A subclass of Pipeline may resample, and routed metadata has no step in its name.
    if type(estimator) is Pipeline and all("__" in name for name in data.params):
        for index, fold, whole, last in last_steps(estimator, candidates, data, folds, fit_all):
            if not isinstance(last, Exception):
                whole = copy.copy(whole)
                whole.steps, last = [*whole.steps[:-1], (whole.steps[-1][0], last)], whole
            yield index, fold, last
        return
    for shared, members in group_by_path(estimator, candidates):
        base = configured(estimator, shared)
        own = data._replace(pairwise=get_tags(base).input_tags.pairwise)
        yield from _fit_group(base, members, own, folds)


def _has_path(estimator: Any) -> bool:
    return hasattr(estimator, "_fit_path") and overridden(estimator).issubset(RESPONSES)


def group_by_path(estimator: Any, candidates: Sequence[Parameters]) -> Groups:
    """Candidates that differ in path parameters alone. One with a bad value joins no others."""
    names = set(estimator._path_parameters if _has_path(estimator) else ())
    names &= estimator.get_params(deep=False).keys() & vars(estimator).keys()

    def varied(candidate: Parameters) -> set[str]:
        try:
            if names:
                estimator._copy_with(candidate)._check_parameters()
        except ValueError:
            return set()
        return names

    return grouped(candidates, varied)


def grouped(candidates: Sequence[Parameters], varied: Callable[[Parameters], set[str]]) -> Groups:
    groups: dict[Hashable, tuple[Parameters, dict[int, Parameters]]] = {}
    for index, candidate in enumerate(candidates):
        names = varied(candidate)
        shared = {name: value for name, value in candidate.items() if name not in names}
        # A grid repeats the very same objects, which need not be hashable or comparable.
        key = tuple((name, id(value)) for name, value in shared.items())
        rest = {name: value for name, value in candidate.items() if name in names}
        groups.setdefault(key, (shared, {}))[1][index] = rest
    return list(groups.values())


def _fit_group(
    base: Any, members: dict[int, Parameters], data: Data, folds: Sequence[Fold]
) -> Fits:
    indices, candidates = list(members), list(members.values())
    done = np.zeros((len(folds), len(members)), bool)
    if _has_path(base) and set(data.params) <= {"sample_weight"}:
        weight = data.params.get("sample_weight")
        # If the batch fails, the plain fits below find the candidates and folds at fault.
        with contextlib.suppress(ValueError, TypeError, MemoryError, Warning):
            for index, fold, fitted in base._fit_path(data.X, data.y, weight, folds, candidates):
                done[fold, index] = True
                yield indices[index], fold, fitted
    for fold, index in np.argwhere(~done).tolist():
        # Each fit gets rows of its own, which it may change in place.
        estimator = configured(base, candidates[index])
        yield indices[index], fold, fit_plainly(estimator, data, folds[fold][0])


def fit_plainly(estimator: Any, data: Data, train: np.ndarray) -> Any:
    """The estimator fitted on these rows, or the exception that `fit` raised."""
    X, y, params, _ = data.take(train, train)
    try:
        estimator.fit(X, **params) if y is None else estimator.fit(X, y, **params)
    except Exception as error:
        return error
    return estimator


def last_steps(
    pipeline: Pipeline,
    candidates: Sequence[Parameters],
    data: Data,
    folds: Sequence[Fold],
    fitter: Callable[..., Fits],
    supervised: bool = True,
) -> Iterator[tuple[int, int, Pipeline, Any]]:
    """Fit the transformers once for each fold, and the last step by `fitter` on their output.

    As `Fits` of the last step, with the pipeline of the fitted transformers before each. Those are
    given y only if `supervised`.
    """
    prefix = f"{pipeline.steps[-1][0]}__"
    groups = grouped(candidates, lambda each: {name for name in each if name.startswith(prefix)})
    for shared, members in groups:
        indices, lasts = list(members), [_without_prefix(each, prefix) for each in members.values()]
        for fold, (train, _) in enumerate(folds):
            whole = configured(pipeline, shared)
            head, last = whole[:-1], whole.steps[-1][1]
            X, y, params, _ = data.take(train, train)
            try:
                if len(head):
                    early = {key: params[key] for key in params if not key.startswith(prefix)}
                    X = head.fit_transform(X, y if supervised else None, **early)
                    whole.steps[:-1] = head.steps
            except Exception as error:
                failure = error if supervised else ValueError(f"{_WITHOUT_Y} {error}")
                yield from ((index, fold, whole, failure) for index in members)
                continue
            rows = np.arange(len(train))
            fits = fitter(last, lasts, Data(X, y, _without_prefix(params, prefix)), [(rows, rows)])
            yield from ((indices[index], fold, whole, fitted) for index, _, fitted in fits)


def _without_prefix(parameters: Parameters, prefix: str) -> Parameters:
    return {k.removeprefix(prefix): v for k, v in parameters.items() if k.startswith(prefix)}
