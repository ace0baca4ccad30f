"""Fitting and scoring a search's candidates, here or on joblib's workers."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from joblib import effective_n_jobs
from joblib.parallel import get_active_backend
from sklearn.utils.parallel import Parallel, delayed

from ..estimators.base import Estimator
from .fits import Data, Fits, Fold, Parameters, grouped, overridden
from .scores import Outcomes, Scoring

# Jobs differ in cost, and the workers that finish early need some left to take.
_JOBS_PER_WORKER = 2


class Evaluation(NamedTuple):
    """All that a worker needs of a search, besides the data."""

    estimator: Any
    fit_all: Callable[..., Fits]
    scoring: Scoring
    with_train: bool

    def run(
        self,
        candidates: Sequence[Parameters],
        folds: Sequence[Fold],
        data: tuple[Data, Data],
        show: Callable[[int], None] = lambda _: None,
    ) -> Outcomes:
        """Fit on the first of `data` and score on the second, so that few fits exist at a time."""
        # Together, the test rows of the usual folds take as much memory as X does. Other people's
        # code may change rows in place, so it gets a new copy each time.
        ours = isinstance(self.estimator, Estimator) and not overridden(self.estimator)
        rows: Callable[[int, int], Data] = lru_cache(maxsize=10 if ours else 0)(
            lambda fold, side: data[1].take(folds[fold][side], folds[fold][0])
        )
        outcomes: Outcomes = {}
        fit_time, began = 0.0, time.perf_counter()
        for index, fold, fitted in self.fit_all(self.estimator, candidates, data[0], folds):
            fit_time += (arrived := time.perf_counter()) - began
            show(1)
            if not isinstance(fitted, Exception):
                outcome = self.scoring(fitted, rows(fold, 1), "test")
                outcome["score_time"] = time.perf_counter() - arrived
                if self.with_train:
                    outcome |= self.scoring(fitted, rows(fold, 0), "train")
            elif self.scoring.error_score == "raise":
                raise fitted
            else:
                outcome = {"failure": f"{type(fitted).__name__}: {fitted}", "score_time": 0.0}
            outcomes[index, fold], began = outcome, time.perf_counter()
        return {
            key: each | {"fit_time": fit_time / len(outcomes)} for key, each in outcomes.items()
        }

    def run_in_jobs(
        self,
        candidates: Sequence[Parameters],
        folds: Sequence[Fold],
        data: tuple[Data, Data],
        show: Callable[[int], None],
        n_jobs: int | None,
        pre_dispatch: int | str,
    ) -> Outcomes:
        """As `run`, with a job for each path along C.

        Each C starts from the solution for the one before, so a path is never cut. Its folds go to
        separate jobs only when there are too few paths for the workers.
        """
        paths = grouped(candidates, lambda each: {k for k in each if k.split("__")[-1] == "C"})
        wanted = math.ceil(_JOBS_PER_WORKER * effective_n_jobs(n_jobs) / len(paths))
        shares = np.array_split(np.arange(len(folds)), min(len(folds), wanted))
        backend = get_active_backend()[0]
        if hasattr(backend, "client"):
            from ..inputs.dask_tasks import on_every_worker

            # Left to joblib, the data would travel with every job, or be lost with a single worker.
            data = on_every_worker(backend.client, data)
        returning = "generator" if backend.supports_return_generator else "list"
        outcomes: Outcomes = {}
        for part in Parallel(n_jobs, return_as=returning, pre_dispatch=pre_dispatch, batch_size=1)(
            delayed(self._job)(*path, {i: folds[i] for i in share.tolist()}, data)
            for share in shares
            for path in paths
        ):
            outcomes |= part
            show(len(part))
        return outcomes

    def _job(
        self, shared: Parameters, path: dict[int, Parameters], folds: dict[int, Fold], data: Any
    ) -> Outcomes:
        # Joined only here, because candidates train together if they hold the very same objects.
        found = self.run([shared | each for each in path.values()], list(folds.values()), data)
        indices, numbers = list(path), list(folds)
        return {(indices[i], numbers[j]): each for (i, j), each in found.items()}
