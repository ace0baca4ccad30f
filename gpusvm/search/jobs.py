"""Running a search on joblib's workers, in jobs that each still train many fits in one batch."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from joblib import effective_n_jobs
from joblib.parallel import get_active_backend
from sklearn.utils.parallel import Parallel, delayed

from .fits import Data, Fold, Parameters, grouped

# Jobs differ in cost, and the workers that finish early need some left to take.
_JOBS_PER_WORKER = 2


@dataclass
class Tables:
    """Arrays of shape (candidates, folds) by name, and the messages of the fits that failed."""

    shape: tuple[int, int]
    filler: float  # for a score that is missing
    seconds: dict[str, np.ndarray] = field(init=False)
    scores: dict[str, np.ndarray] = field(default_factory=dict)
    failures: Counter[str] = field(default_factory=Counter)
    named: bool = False  # whether a scorer has returned several scores by name

    def __post_init__(self) -> None:
        self.seconds = {"fit_time": np.zeros(self.shape), "score_time": np.zeros(self.shape)}

    def score(self, name: str) -> np.ndarray:
        if name not in self.scores:
            self.scores[name] = np.full(self.shape, self.filler, np.float64)
        return self.scores[name]

    def insert(self, part: Tables, candidates: list[int], folds: list[int]) -> None:
        cells = np.ix_(candidates, folds)
        for name, table in part.seconds.items():
            self.seconds[name][cells] = table
        for name, table in part.scores.items():
            self.score(name)[cells] = table
        self.failures += part.failures
        self.named |= part.named


Evaluate = Callable[[Sequence[Parameters], Sequence[Fold], Data, Data], Tables]


def evaluate_in_jobs(
    evaluate: Evaluate,
    candidates: Sequence[Parameters],
    folds: Sequence[Fold],
    data: Sequence[Data],
    n_jobs: int | None,
    pre_dispatch: int | str,
    show: Callable[[int], None],
) -> Tables:
    """What `evaluate` would return for everything, from a call for each path along C.

    Each C starts from the solution for the one before, so a path is never cut. Its folds go to
    separate jobs only when there are too few paths for the workers.
    """
    paths = grouped(candidates, lambda name: name.rpartition("__")[2] != "C")
    n_shares = min(len(folds), math.ceil(_JOBS_PER_WORKER * effective_n_jobs(n_jobs) / len(paths)))
    shares = [share.tolist() for share in np.array_split(np.arange(len(folds)), n_shares)]
    jobs = [(shared, members, share) for share in shares for shared, members in paths]
    backend = get_active_backend()[0]
    if hasattr(backend, "client"):
        from ..inputs.dask_tasks import on_every_worker

        # Left to joblib, the data would travel with every job, or be lost with a single worker.
        data = on_every_worker(backend.client, data)
    returning = "generator" if backend.supports_return_generator else "list"
    parallel = Parallel(n_jobs, return_as=returning, pre_dispatch=pre_dispatch, batch_size=1)
    parts = parallel(
        delayed(_job)(evaluate, shared, list(members.values()), [folds[i] for i in share], data)
        for shared, members, share in jobs
    )
    tables = None
    for part, (_, members, share) in zip(parts, jobs, strict=True):
        tables = tables or Tables((len(candidates), len(folds)), part.filler)
        tables.insert(part, list(members), share)
        show(len(members) * len(share))
    assert tables is not None
    return tables


def _job(
    evaluate: Evaluate,
    shared: Parameters,
    path: list[Parameters],
    folds: list[Fold],
    data: Sequence[Data],
) -> Tables:
    # Joined only here, because candidates train together if they hold the very same objects.
    return evaluate([shared | each for each in path], folds, *data)
