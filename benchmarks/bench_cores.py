"""The CPU backend's speed-up on 4 and 16 cores, for fits that take seconds on one.

The ratio in the row "1 core" is the speed-up.
"""

import time

import joblib
from threadpoolctl import threadpool_limits

from .harness import OURS, Case, Job, Unavailable, compare, datasets
from .harness.estimators import Fit

FITS = [
    Fit("SVC", "100000x32"),
    Fit("SVC", "a9a", {"C": 10}),
    Fit("SVC", "fashion10:30000", {"C": 10}),
    Fit("SVR", "embeddings-15000x768"),
    Fit("LSSVMClassifier", "20000x32"),
    Fit("LinearSVC", "fashion10:20000"),
]
TARGETS = {4: {}, 16: {"1 core": 8}}
one_core_seconds = {}  # measured once for both numbers of cores


def cores_job(contender, settings, fit, cores):
    import gpusvm

    available = joblib.cpu_count()
    if available < cores and not settings.small:
        raise Unavailable(f"this process has {available} cores")
    data, model = datasets.load(fit.data, settings), getattr(gpusvm, fit.estimator)(**fit.params)
    model.fit(data.X[:200], data.y[:200])  # loads the libraries whose threads are then limited

    def seconds(threads):
        with threadpool_limits(threads):
            start = time.perf_counter()
            model.fit(data.X, data.y)
            return time.perf_counter() - start

    def on_one_core():
        if str(fit) not in one_core_seconds:
            one_core_seconds[str(fit)] = seconds(1)
        return one_core_seconds[str(fit)]

    if contender != OURS:
        return Job(on_one_core, self_timed=True)
    figures = {"physical cores": joblib.cpu_count(only_physical_cores=True)}
    return Job(lambda: seconds(min(cores, available)), lambda _: figures, self_timed=True)


test_cores = compare(
    [
        Case(f"{cores} cores", str(fit), cores_job, (fit, cores), (), ("1 core",), targets)
        for fit in FITS
        for cores, targets in TARGETS.items()
    ]
)
