"""A grid search that trains its folds and candidates together."""

from __future__ import annotations

import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
from joblib import effective_n_jobs
from sklearn import get_config
from sklearn.base import is_classifier
from sklearn.exceptions import FitFailedWarning
from sklearn.model_selection import GridSearchCV, ParameterGrid, check_cv
from sklearn.utils import assert_all_finite, get_tags
from sklearn.utils.metadata_routing import process_routing

from ..estimators.base import Estimator, aligned_on_host
from ..estimators.kernel_machine import count_samples
from ..estimators.parameters import (
    BOOLEAN,
    CALLABLE,
    NONE,
    VERBOSE,
    Constraint,
    Instance,
    Integer,
    Options,
    check_parameters,
)
from ..inputs.arrays import is_dask, is_foreign, to_numpy
from ..training.progress import progress_bar
from .fits import RESPONSES, Data, Fits, Fold, Parameters, configured, fit_all, overridden
from .grid import default_grid
from .jobs import Tables, evaluate_in_jobs
from .leave_one_out import left_out_fits
from .scores import HostResults, Scoring, answering, results_table

_CONSTRAINTS = {
    "estimator": [Constraint(lambda value: hasattr(value, "fit"), "an object with 'fit'")],
    "n_jobs": [Integer(), NONE],
    "refit": [BOOLEAN, Instance(str), CALLABLE],
    "verbose": VERBOSE,
    "error_score": [Options("raise"), Constraint(lambda value: isinstance(value, Real), "a float")],
    "return_train_score": [BOOLEAN],
}

# The attributes that a fit sets only with some parameters. None may remain from an earlier fit.
_OPTIONAL_RESULTS = (
    *("best_estimator_", "best_index_", "best_params_", "best_score_"),
    *("refit_time_", "feature_names_in_"),
)


class SVMSearchCV(GridSearchCV):
    """Search a grid of parameters by cross-validation, for the price of a few fits.

    The interface and the results are `GridSearchCV`'s. Folds, class pairs and parameter values
    are trained in one batch, and each value of C starts from the solution for the one before.

    Parameters
    ----------
    estimator : estimator
        A gpusvm estimator, or a Pipeline that ends in one. Any other is fitted one by one, and so
        is a subclass with a `fit` of its own.
    param_grid : dict or list of dicts, optional
        Lists of values by parameter name. The default is a grid scaled to the data.
    scoring : str, callable, list, tuple or dict, optional
        One or several metrics. The default is the estimator's `score`.
    n_jobs : int, optional
        How many of joblib's workers share the search; -1 for all. One already uses every core, or
        the whole GPU, so more pay mostly on a cluster, through joblib's Dask backend.
    refit : bool, str or callable, default=True
        Whether to fit the best candidate on all rows; with several metrics, the name of the one
        that decides; or a function from ``cv_results_`` to the best index.
    cv : int, splitter, iterable or "loo", optional
        The folds; five by default, stratified for a classifier. For LS-SVM, "loo" scores the
        leave-one-out values of all rows as one split, from one decomposition for each gamma.
    verbose : int, default=0
        Whether to show a progress bar.
    pre_dispatch : int or str, default="2*n_jobs"
        How many jobs joblib hands out ahead.
    error_score : "raise" or float, default=nan
        The score of a fit that fails.
    return_train_score : bool, default=False
        Whether to score the training rows too.

    Attributes
    ----------
    cv_results_ : dict of arrays
        As `GridSearchCV`'s. The fits share their total time evenly.
    param_grid_ : dict or list of dicts
        The grid that was searched.
    best_estimator_, best_params_, best_score_, best_index_ : the winner
    scorer_, multimetric_, n_splits_, refit_time_ : as `GridSearchCV`'s

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from gpusvm import SVC, SVMSearchCV
    >>> SVMSearchCV(SVC()).fit(*load_iris(return_X_y=True)).best_score_ > 0.95
    np.True_
    """

    def __init__(
        self,
        estimator: Any,
        param_grid: Any = None,
        *,
        scoring: Any = None,
        n_jobs: int | None = None,
        refit: Any = True,
        cv: Any = None,
        verbose: int = 0,
        pre_dispatch: int | str = "2*n_jobs",
        error_score: float | str = np.nan,
        return_train_score: bool = False,
    ) -> None:
        self.__dict__.update((name, value) for name, value in locals().items() if name != "self")

    def fit(self, X: Any, y: Any = None, **params: Any) -> Self:
        """Score every candidate, and refit the best.

        Parameters
        ----------
        X : array or sparse matrix of shape (n_samples, n_features)
        y : array of shape (n_samples,) or (n_samples, n_targets)
        **params
            `groups` goes to the splitter, and the rest to the estimator's `fit`. `sample_weight`
            goes to the scorers too.

        Returns
        -------
        self
        """
        check_parameters(type(self).__name__, vars(self), _CONSTRAINTS)
        scoring = Scoring(self.estimator, self.scoring, self.error_score)
        if scoring.named:
            self._check_refit(list(scoring.scorer))
        if is_dask(X):
            raise TypeError(
                "X is a Dask collection, but every fit of a search needs its rows in one place. "
                "Pass X.compute() or a sample, and run the search itself on the cluster with "
                "n_jobs=-1 under joblib.parallel_config(backend='dask')."
            )
        if hasattr(X, "__array__") and not hasattr(X, "shape"):
            X = np.asarray(X)
        data, scored, split_params = self._route(X, y, params)
        grid = (
            default_grid(self.estimator, X, data.y) if self.param_grid is None else self.param_grid
        )
        candidates = list(ParameterGrid(grid))
        if self._leaves_one_out():
            if not hasattr(self.estimator, "_loo_path") or self.return_train_score:
                raise ValueError(
                    "cv='loo' is the closed form of LSSVMClassifier and LSSVMRegressor: it cannot "
                    "refit a Pipeline's transformers or another estimator, and has no training "
                    "scores. Pass a number of folds, or LeaveOneOut() to fit once for each row."
                )
            everything = np.arange(count_samples(X))
            folds = [(everything, everything)]
        else:
            folds = self._split(data, split_params)
        if not candidates or not folds:
            raise ValueError("No fits were performed: the grid or the list of folds is empty.")

        tables = self._search(candidates, folds, (data, scored))
        self._report(tables.failures, len(candidates) * len(folds))
        scores = tables.scores or {"test_score": tables.score("test_score")}
        scoring.named = tables.named
        found = {
            "cv_results_": results_table(candidates, tables.seconds, scores),
            "param_grid_": grid,
            "n_splits_": len(folds),
            "scorer_": scoring.scorer,
            "multimetric_": scoring.named,
        }
        if scoring.named:
            self._check_refit([key[5:] for key in scores if key.startswith("test_")])
        if self.refit or not scoring.named:
            found |= self._best(found["cv_results_"], self.refit if scoring.named else "score")
        if self.refit:
            found |= self._refitted(
                found["best_params_"], X, data.y if is_dask(y) else y, data.params
            )
        for name in _OPTIONAL_RESULTS:
            self.__dict__.pop(name, None)
        self.__dict__.update(found)
        return self

    def score(self, X: Any, y: Any = None, **params: Any) -> float:
        """Return the best estimator's score under the search's own scoring.

        Parameters
        ----------
        X : array or sparse matrix of shape (n_samples, n_features)
        y : array of shape (n_samples,) or (n_samples, n_targets)
        **params
            Metadata for the scorer, if scikit-learn's routing is enabled.

        Returns
        -------
        float
        """
        best = vars(self).get("best_estimator_")
        if best is None or self.scoring is None:
            return super().score(X, y, **params)  # the estimator's own, which takes any array
        names = [name for name in RESPONSES if hasattr(best, name)] if is_dask(X) else []
        lazy = [getattr(best, name)(X) for name in names]
        y, *values = aligned_on_host(X, y, *params.values(), *lazy)
        best = answering(best, dict(zip(names, values[len(params) :], strict=True)))
        on_host = GridSearchCV.__new__(GridSearchCV)
        vars(on_host).update(
            vars(self), best_estimator_=HostResults(best) if is_foreign(X) else best
        )
        return on_host.score(X, y, **dict(zip(params, values, strict=False)))

    def _check_refit(self, metrics: Sequence[str]) -> None:
        if self.refit is not False and not callable(self.refit) and self.refit not in metrics:
            raise ValueError(
                f"For multi-metric scoring, the parameter refit must be set to a scorer key, one "
                f"of {list(metrics)}, or to a callable or False. Got {self.refit!r}."
            )

    def _route(self, X: Any, y: Any, params: Parameters) -> tuple[Data, Data, Parameters]:
        """What the estimator is given, what the scorers are, and what the splitter is."""
        y, *values = aligned_on_host(X, y, *params.values())
        params = dict(zip(params, values, strict=True))
        if get_config()["enable_metadata_routing"]:
            routed = process_routing(self, "fit", **params)
            to_fit, to_score, to_split = (
                routed.estimator.fit,
                routed.scorer.score,
                routed.splitter.split,
            )
        else:
            to_fit, to_split = params, {"groups": params.pop("groups", None)}
            weight = params.get("sample_weight")
            to_score = {} if weight is None else {"sample_weight": weight}
        n_rows = count_samples(X)
        if y is not None:
            y = y if hasattr(y, "shape") else np.asarray(y)
            assert_all_finite(y, input_name="y")
        if y is not None and count_samples(y) != n_rows:
            raise ValueError(
                "Found input variables with inconsistent numbers of samples: "
                f"[{n_rows}, {count_samples(y)}]"
            )
        pairwise = get_tags(self.estimator).input_tags.pairwise
        if pairwise and tuple(getattr(X, "shape", ())) != (n_rows, n_rows):
            raise ValueError("X should be a square kernel matrix, as an array.")
        return Data(X, y, dict(to_fit), pairwise), Data(X, y, dict(to_score), pairwise), to_split

    def _split(self, data: Data, params: Parameters) -> list[Fold]:
        splitter = check_cv(self.cv, data.y, classifier=is_classifier(self.estimator))
        rows = np.arange(count_samples(data.X))
        # Splitters count the rows of a device array, and indexing turns masks into indices.
        X = rows[:, None] if is_foreign(data.X) else data.X
        folds = splitter.split(X, data.y, **params)
        return [(rows[to_numpy(train)], rows[to_numpy(test)]) for train, test in folds]

    def _search(
        self, candidates: Sequence[Parameters], folds: Sequence[Fold], data: tuple[Data, Data]
    ) -> Tables:
        """Evaluate everything, here or in jobs."""
        with progress_bar(self.verbose, type(self).__name__, len(candidates) * len(folds)) as bar:
            show = (lambda _: None) if bar is None else bar.show
            if effective_n_jobs(self.n_jobs) == 1:
                return self._evaluate(candidates, folds, *data, show)
            # A worker needs neither earlier results nor the splitter, which may be a generator.
            bare = SVMSearchCV(
                self.estimator,
                scoring=self.scoring,
                cv="loo" if self._leaves_one_out() else None,
                error_score=self.error_score,
                return_train_score=self.return_train_score,
            )
            return evaluate_in_jobs(
                bare._evaluate, candidates, folds, data, self.n_jobs, self.pre_dispatch, show
            )

    def _leaves_one_out(self) -> bool:
        return isinstance(self.cv, str) and self.cv == "loo"

    def _evaluate(
        self,
        candidates: Sequence[Parameters],
        folds: Sequence[Fold],
        to_fit: Data,
        data: Data,
        show: Callable[[int], None] = lambda _: None,
    ) -> Tables:
        """Score each fit on `data` as it arrives, so that few exist at a time."""
        if self._leaves_one_out():
            fits = left_out_fits(self.estimator, candidates, to_fit)
        else:
            fits = fit_all(self.estimator, candidates, to_fit, folds)
        scoring = Scoring(self.estimator, self.scoring, self.error_score)
        filler = np.nan if self.error_score == "raise" else float(self.error_score)
        tables = Tables((len(candidates), len(folds)), filler)
        sides = {"test": 1, "train": 0} if self.return_train_score else {"test": 1}
        # Together, the test rows of the usual folds take as much memory as X does. Other people's
        # code may change rows in place, so it gets a new copy each time.
        ours = isinstance(self.estimator, Estimator) and not overridden(self.estimator)
        rows: Callable[[int, int], Data] = lru_cache(maxsize=10 if ours else 0)(
            lambda fold, side: data.take(folds[fold][side], folds[fold][0])
        )
        for index, fold, fitted in _timed(fits, tables.seconds["fit_time"]):
            show(1)
            if isinstance(fitted, Exception):
                if self.error_score == "raise":
                    raise fitted
                tables.failures[f"{type(fitted).__name__}: {fitted}"] += 1
                continue
            for kind, side in sides.items():
                began = time.perf_counter()
                for name, score in scoring(fitted, rows(fold, side)).items():
                    tables.score(f"{kind}_{name}")[index, fold] = score
                tables.seconds["score_time"][index, fold] += side * (time.perf_counter() - began)
        tables.named = scoring.named
        return tables

    def _report(self, failures: Counter[str], n_fits: int) -> None:
        details = "".join(f"\n{count} fits: {message}" for message, count in failures.items())
        advice = f"Set error_score='raise' to debug them.{details}"
        if failures.total() == n_fits:
            raise ValueError(f"All the {n_fits} fits failed. {advice}")
        if failures:
            warnings.warn(
                f"{failures.total()} fits failed out of a total of {n_fits}, and score "
                f"{self.error_score}. {advice}",
                FitFailedWarning,
                stacklevel=3,
            )

    def _best(self, results: dict[str, Any], metric: str) -> dict[str, Any]:
        found = {}
        if callable(self.refit):
            index = self.refit(results)
            if not isinstance(index, Integral):
                raise TypeError(f"best_index_ returned is not an integer: refit gave {index!r}.")
            if not 0 <= int(index) < len(results["params"]):
                raise IndexError(f"best_index_ index out of range: refit gave {index}.")
        else:
            index = results[f"rank_test_{metric}"].argmin()
            found["best_score_"] = results[f"mean_test_{metric}"][index]
        return found | {"best_index_": index, "best_params_": results["params"][index]}

    def _refitted(self, best: Parameters, X: Any, y: Any, params: Parameters) -> dict[str, Any]:
        began, estimator = time.perf_counter(), configured(self.estimator, best)
        estimator.fit(X, **params) if y is None else estimator.fit(X, y, **params)
        found = {"best_estimator_": estimator, "refit_time_": time.perf_counter() - began}
        if hasattr(estimator, "feature_names_in_"):
            found["feature_names_in_"] = estimator.feature_names_in_
        return found


# Pickles then name the class by its public place, which never moves.
SVMSearchCV.__module__ = "gpusvm"


def _timed(fits: Fits, seconds: np.ndarray) -> Iterator[tuple[int, int, Any]]:
    """Pass the fits on, and share the time that it took to make them evenly."""
    total, began = 0.0, time.perf_counter()
    for fit in fits:
        total += time.perf_counter() - began
        yield fit
        began = time.perf_counter()
    seconds[:] = total / seconds.size
