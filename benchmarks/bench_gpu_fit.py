"""Training on a GPU, and the wait for a new process's first result."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from .harness import Case, Job, compare, datasets
from .harness.estimators import GPU_PEERS, Fit, fit_job, score


def search_job(contender, settings):
    import gpusvm

    data, steps = datasets.load("a9a", settings), settings.size(5, 2)
    grid = {"C": np.logspace(-2, 2, steps), "gamma": np.logspace(-3, -1, steps)}
    search = gpusvm.SVMSearchCV(gpusvm.SVC(), grid, cv=5)

    def check(search):
        return search.best_params_ | score(search, data, settings, "SVC")

    return Job(
        lambda: search.fit(data.X, data.y),
        check,
        warm_up=lambda: search.fit(data.X[:5000], data.y[:5000]),
    )


def first_call_job(contender, settings, cold):
    warm_cache, parts = tempfile.mkdtemp(dir=settings.scratch), {}

    def run():
        cache = tempfile.mkdtemp(dir=settings.scratch) if cold else warm_cache
        environment = os.environ | {"CUPY_CACHE_DIR": cache, "CUDA_CACHE_PATH": cache}
        script = Path(__file__).with_name("first_call.py")
        command = [sys.executable, script, str(settings.size(5000))]
        printed = subprocess.check_output(command, env=environment)
        parts["import s"], parts["call s"] = map(float, printed.split())
        return sum(parts.values())

    return Job(run, lambda _: parts, warm_up=(lambda: None) if cold else run, self_timed=True)


def case(group, name, setup, *args, seconds=None, peers=()):
    targets = {"seconds": seconds} if seconds else {}
    return Case(group, name, setup, args, peers, targets=targets, device="cuda")


def fit_case(fit, seconds, peers=GPU_PEERS):
    return case("fit", str(fit), fit_job, fit, seconds=seconds, peers=peers)


test_fit = compare(
    [
        fit_case(Fit("SVC", "letter", {"C": 10}), 0.05),
        fit_case(Fit("SVC", "letter:split", {"C": 10}), None, ()),  # for its test accuracy
        fit_case(Fit("SVC", "a9a"), 0.25),
        fit_case(Fit("SVC", "fashion10:60000", {"C": 10}), 0.5),
        fit_case(Fit("SVC", "500000x54"), 5),
        fit_case(Fit("LinearSVC", "5000000x256"), 1, ("cuml",)),
    ]
)
test_search = compare([case("search", "a9a 5 folds 25 settings", search_job, seconds=5)])
test_first_call = compare(
    [
        case("first call", "cold kernel cache", first_call_job, True, seconds=5),
        case("first call", "warm kernel cache", first_call_job, False, seconds=0.5),
    ]
)
