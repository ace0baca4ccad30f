"""A grid search that trains its folds and candidates together."""

from __future__ import annotations

import time
import warnings
from collections import Counter
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
from joblib import effective_n_jobs
from sklearn import get_config
from sklearn.base import is_classifier
from sklearn.exceptions import FitFailedWarning
from sklearn.model_selection import GridSearchCV, ParameterGrid, ParameterSampler, check_cv
from sklearn.utils import assert_all_finite, check_consistent_length, get_tags
from sklearn.utils.metadata_routing import process_routing

from ..estimators import parameters as allowed
from ..estimators.base import aligned_on_host
from ..estimators.kernel_machine import count_samples
from ..estimators.onnx_registry import known_to_skl2onnx
from ..inputs.arrays import from_cuda_interface, is_dask, is_foreign, to_numpy
from ..training.progress import progress_bar
from .fits import RESPONSES, Data, Fold, Parameters, configured, fit_all
from .grid import default_grid
from .jobs import Evaluation
from .leave_one_out import check_closed_form, left_out_fits
from .out_of_fold import check_partition, out_of_fold
from .scores import HostResults, Outcomes, Scoring, answering, results_table

_REAL = allowed.Constraint(lambda value: isinstance(value, Real), "a float")
_CONSTRAINTS = {
    "estimator": [allowed.Constraint(lambda value: hasattr(value, "fit"), "an object with 'fit'")],
    "n_jobs": [allowed.Integer(), allowed.NONE],
    "refit": [allowed.BOOLEAN, allowed.Instance(str), allowed.CALLABLE],
    "verbose": allowed.VERBOSE,
    "error_score": [allowed.Options("raise"), _REAL],
    "return_train_score": [allowed.BOOLEAN],
    "n_iter": [allowed.Integer(1), allowed.NONE],
    "random_state": allowed.RANDOM_STATE,
    "keep_predictions": [allowed.BOOLEAN, allowed.Options(*RESPONSES)],
}

_NO_WINNER = "keep_predictions needs a best candidate. Set refit to the metric that decides."

# The attributes that a fit sets only with some parameters. None may remain from an earlier fit.
_OPTIONAL_RESULTS = (
    *("best_estimator_", "best_index_", "best_params_", "best_score_"),
    *("refit_time_", "feature_names_in_", "best_predictions_"),
)


@known_to_skl2onnx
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
        Lists of values by parameter name. The default is a grid scaled to the data. With `n_iter`,
        a distribution may stand for a list.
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
        leave-one-out values of all rows as one split, from one decomposition for each gamma. A
        Pipeline's transformers are then fitted once, on all rows and without y.
    verbose : int, default=0
        Whether to show a progress bar.
    pre_dispatch : int or str, default="2*n_jobs"
        How many jobs joblib hands out ahead.
    error_score : "raise" or float, default=nan
        The score of a fit that fails.
    return_train_score : bool, default=False
        Whether to score the training rows too.
    n_iter : int, optional
        Draw so many candidates, as `RandomizedSearchCV` does, in place of trying them all.
    random_state : int or RandomState, optional
        Draws the candidates. None is the same as 0.
    keep_predictions : bool or str, default=False
        Whether to keep ``best_predictions_``; or the method that gives them, such as
        "predict_proba". True is "predict". The folds must test every row once.

    Attributes
    ----------
    cv_results_ : dict of arrays
        As `GridSearchCV`'s. The fits share their total time evenly.
    param_grid_ : dict or list of dicts
        The grid that was searched.
    best_estimator_, best_params_, best_score_, best_index_ : the winner
    best_predictions_ : ndarray with an entry for each row of X
        The winner's answer for each row, from the fold that held it out. Needs `keep_predictions`.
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
        n_iter: int | None = None,
        random_state: Any = None,
        keep_predictions: bool | str = False,
    ) -> None:
        self.__dict__.update((name, value) for name, value in locals().items() if name != "self")

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Parameters added since the pickle was made get their defaults."""
        super().__setstate__(vars(SVMSearchCV(None)) | state)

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
        allowed.check_parameters(type(self).__name__, vars(self), _CONSTRAINTS)
        scoring = Scoring(self.estimator, self.scoring, self.error_score)
        if named := isinstance(scoring.scorer, dict):
            self._check_refit(list(scoring.scorer))
        if is_dask(X):
            raise TypeError(
                "X is a Dask collection, but every fit of a search needs its rows in one place. "
                "Pass X.compute() or a sample, and run the search itself on the cluster with "
                "n_jobs=-1 under joblib.parallel_config(backend='dask')."
            )
        X = from_cuda_interface(X)
        if hasattr(X, "__array__") and not hasattr(X, "shape"):
            X = np.asarray(X)
        data, scored, split_params = self._route(X, y, params)
        grid = self.param_grid
        grid = default_grid(self.estimator, X, data.y) if grid is None else grid
        is_loo = isinstance(self.cv, str) and self.cv == "loo"
        candidates, folds = self._candidates(grid), self._split(data, split_params, is_loo)
        if not candidates or not folds:
            raise ValueError("No fits were performed: the grid or the list of folds is empty.")

        kept = self._kept_method(candidates, folds, count_samples(X), is_loo)
        for candidate in candidates if is_loo else ():
            check_closed_form(configured(self.estimator, candidate))
        fitter = left_out_fits if is_loo else fit_all
        evaluation = Evaluation(self.estimator, fitter, scoring, self.return_train_score)
        with progress_bar(self.verbose, type(self).__name__, len(candidates) * len(folds)) as bar:
            work = candidates, folds, (data, scored), bar.show if bar else lambda _: None
            if effective_n_jobs(self.n_jobs) == 1:
                outcomes = evaluation.run(*work)
            else:
                outcomes = evaluation.run_in_jobs(*work, self.n_jobs, self.pre_dispatch)
        self._report_failures(outcomes)
        results = results_table(candidates, len(folds), outcomes, self.error_score)
        named = named or any("named" in each for each in outcomes.values())
        found: dict[str, Any] = {"cv_results_": results, "param_grid_": grid}
        found |= {"scorer_": scoring.scorer, "multimetric_": named, "n_splits_": len(folds)}
        if named:
            self._check_refit([key[10:] for key in results if key.startswith("mean_test_")])
        if self.refit or not named:
            found |= self._best(results, self.refit if named else "score")
        if kept:
            if "best_params_" not in found:
                raise ValueError(_NO_WINNER)
            fits = fitter(self.estimator, [found["best_params_"]], data, folds)
            found["best_predictions_"] = out_of_fold(fits, kept, data, folds)
        if self.refit:
            began, best = time.perf_counter(), configured(self.estimator, found["best_params_"])
            y = data.y if is_dask(y) else y
            best.fit(X, **data.params) if y is None else best.fit(X, y, **data.params)
            found |= {"best_estimator_": best, "refit_time_": time.perf_counter() - began}
            if hasattr(best, "feature_names_in_"):
                found["feature_names_in_"] = best.feature_names_in_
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
        best = HostResults(best) if is_foreign(X) else best
        vars(on_host).update(vars(self), best_estimator_=best)
        return on_host.score(X, y, **dict(zip(params, values, strict=False)))

    def _candidates(self, grid: Any) -> list[Parameters]:
        if self.n_iter is not None:
            seed = 0 if self.random_state is None else self.random_state
            return list(ParameterSampler(grid, self.n_iter, random_state=seed))
        for part in grid if isinstance(grid, list | tuple) else [grid]:
            for name, values in part.items() if isinstance(part, dict) else ():
                if hasattr(values, "rvs"):
                    raise ValueError(
                        f"param_grid has a distribution for {name!r}. Set n_iter to the number of "
                        "candidates to draw."
                    )
        return list(ParameterGrid(grid))

    def _kept_method(
        self, candidates: list[Parameters], folds: list[Fold], n_rows: int, is_loo: bool
    ) -> str | None:
        """The method whose out-of-fold answers to keep, checked before any fit."""
        if not (kept := self.keep_predictions):
            return None
        method = kept if isinstance(kept, str) else "predict"
        if not self.refit and isinstance(self.scoring, list | tuple | set | dict):
            raise ValueError(_NO_WINNER)
        check_partition(folds, n_rows)
        if is_loo and method.endswith("proba"):
            raise ValueError("cv='loo' gives no probabilities. Keep 'decision_function' instead.")
        if not all(hasattr(configured(self.estimator, each), method) for each in candidates):
            raise ValueError(f"keep_predictions={kept!r}, but the estimator has no such method.")
        return method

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
            to_fit, to_score = routed.estimator.fit, routed.scorer.score
            to_split = routed.splitter.split
        else:
            to_fit, to_split = params, {"groups": params.pop("groups", None)}
            weight = params.get("sample_weight")
            to_score = {} if weight is None else {"sample_weight": weight}
        n_rows = count_samples(X)
        if y is not None:
            y = y if hasattr(y, "shape") else np.asarray(y)
            assert_all_finite(y, input_name="y")
            check_consistent_length(range(n_rows), y)
        pairwise = get_tags(self.estimator).input_tags.pairwise
        if pairwise and tuple(getattr(X, "shape", ())) != (n_rows, n_rows):
            raise ValueError("X should be a square kernel matrix, as an array.")
        return Data(X, y, dict(to_fit), pairwise), Data(X, y, dict(to_score), pairwise), to_split

    def _split(self, data: Data, params: Parameters, is_loo: bool) -> list[Fold]:
        rows = np.arange(count_samples(data.X))
        if is_loo:
            if self.return_train_score:
                raise ValueError(
                    "cv='loo' is a closed form, and has no training scores. Pass a number of "
                    "folds, or LeaveOneOut() to fit once for each row."
                )
            return [(rows, rows)]
        splitter = check_cv(self.cv, data.y, classifier=is_classifier(self.estimator))
        # Splitters count the rows of a device array, and indexing turns masks into indices.
        X = rows[:, None] if is_foreign(data.X) else data.X
        folds = splitter.split(X, data.y, **params)
        return [(rows[to_numpy(train)], rows[to_numpy(test)]) for train, test in folds]

    def _report_failures(self, outcomes: Outcomes) -> None:
        n_fits = len(outcomes)
        failures = Counter(each["failure"] for each in outcomes.values() if "failure" in each)
        details = "".join(f"\n{count} fits: {message}" for message, count in failures.items())
        advice = f"Set error_score='raise' to debug them.{details}"
        if failures.total() == n_fits:
            raise ValueError(f"All the {n_fits} fits failed. {advice}")
        if failures:
            count = f"{failures.total()} fits failed out of a total of {n_fits}"
            message = f"{count}, and score {self.error_score}. {advice}"
            warnings.warn(message, FitFailedWarning, stacklevel=3)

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
