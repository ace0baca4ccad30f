"""Training on a GPU, and the wait for a new process's first result."""

import os
import shutil
import subprocess
import sys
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
    cache, parts = settings.scratch / "kernel cache", {}

    def run():
        if cold:
            shutil.rmtree(cache, ignore_errors=True)
        environment = os.environ | {"CUPY_CACHE_DIR": str(cache), "CUDA_CACHE_PATH": str(cache)}
        script = Path(__file__).with_name("first_call.py")
        command = [sys.executable, script, str(settings.size(5000))]
        printed = subprocess.check_output(command, env=environment)
        parts["import s"], parts["call s"] = map(float, printed.split())
        return sum(parts.values())

    # The cold case leaves the cache filled for the warm one.
    return Job(run, lambda _: parts, None, lambda: cold or cache.exists() or run(), self_timed=True)


def case(group, name, setup, *args, allowance, seconds=None, peers=()):
    targets = {"seconds": seconds} if seconds else {}
    return Case(
        group, name, setup, args, peers, targets=targets, device="cuda", allowance=allowance
    )


def fit_case(fit, peers=GPU_PEERS, **times):
    return case("fit", str(fit), fit_job, fit, peers=peers, **times)


test_fit = compare(
    [
        fit_case(Fit("SVC", "letter", {"C": 10}), seconds=0.025, allowance=2),
        fit_case(Fit("SVC", "letter:split", {"C": 10}), (), allowance=1),  # for its test accuracy
        fit_case(Fit("SVC", "a9a"), seconds=0.04, allowance=2),
        fit_case(Fit("SVC", "fashion10:60000", {"C": 10}), seconds=0.1, allowance=4),
        fit_case(Fit("SVC", "500000x54"), seconds=0.8, allowance=7),
        fit_case(Fit("LinearSVC", "5000000x256"), ("cuml",), seconds=1, allowance=10),
    ]
)
test_search = compare(
    [case("search", "a9a 5 folds 25 settings", search_job, seconds=5, allowance=7)]
)
test_first_call = compare(
    [
        case("first call", "cold kernel cache", first_call_job, True, seconds=5, allowance=9),
        case("first call", "warm kernel cache", first_call_job, False, seconds=0.5, allowance=4),
    ]
)
