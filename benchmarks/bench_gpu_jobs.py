"""Users' jobs on a GPU, each beside the same job on that machine's CPU backend."""

import functools
import pickle

import numpy as np

from .harness import OUR_CPU, OURS, Case, Job, Unavailable, compare, datasets
from .harness.datasets import Data, to_host
from .harness.estimators import Fit, score

TARGETS = {"slow peer": 5, "delay": 0.1}
CAP = 8.0  # seconds for one call
PREDICTED_ROWS = 20_000
GRID = {"C": [0.1, 1, 10, 100], "gamma": [0.01, 0.03, 0.1]}

FLOAT64 = [Fit("SVC", "cod-rna", {"C": 10})]
FLOAT32 = [
    Fit("SVC", "table-1000x20:2"),
    Fit("SVC", "letter", {"C": 10}),
    Fit("SVC", "a9a"),
    Fit("SVC", "a9a", {"C": 100}),
    Fit("SVC", "cod-rna", {"C": 10}),
    Fit("SVC", "skin"),
    Fit("SVC", "fashion10:60000", {"C": 10}),
    Fit("SVC", "table-300000x20:2"),
    Fit("SVR", "embeddings-10000x2048", {"C": 16}),
    Fit("SVR", "embeddings-100000x768"),
    Fit("SVC", "embeddings-50000x512:100", {"C": 10}),
    Fit("SVC", "embeddings-30000x256:1000", {"C": 10}),
    Fit("SVC", "news4:sparse"),
    Fit("SVC", "w8a:sparse"),
    Fit("SVC", "text-20000x50000:2"),
    Fit("SVC", "letter", {"C": 10, "probability": True}),
    Fit("SVC", "a9a", {"kernel": "linear"}),
    Fit("SVC", "table-30000x12:2", {"kernel": "poly", "coef0": 1}),
    Fit("SVC", "table-50000x100:2", {"kernel": "laplacian"}),
    Fit("SVC", "table-100000x8:2", {"C": 10, "gamma": 2.0}),
    Fit("NuSVR", "cadata:scaled"),
    Fit("OneClassSVM", "table-200000x16:2", {"nu": 0.05}),
    Fit("LSSVMRegressor", "table-20000x32"),
    Fit("LSSVMClassifier", "fashion10:60000", {"C": 10}),
    Fit("LSSVMClassifier", "table-2000000x28:2", {"n_centers": 5000}),
    Fit("LinearSVC", "fashion10:60000"),
    Fit("LinearSVC", "table-1000000x50:2", {"loss": "hinge"}),
    Fit("LinearSVC", "text-200000x100000:2", {"penalty": "l1"}),
    Fit("LogisticRegression", "text-500000x100000:2"),
    Fit("LogisticRegression", "embeddings-100000x768:100"),
    Fit("SVMSearchCV", "letter:scaled"),
]


@functools.lru_cache(maxsize=1)  # a fit's prediction comes next, and has the same data
def load(name, contender, settings):
    data = datasets.load(name, settings)
    return Data(*map(to_host, data)) if contender == OUR_CPU else data


def fit_job(contender, settings, fit):
    import gpusvm

    data, params = load(fit.data, contender, settings), dict(fit.params)
    if fit.estimator == "SVMSearchCV":
        params = {"estimator": gpusvm.SVC(), "param_grid": GRID, "cv": 3}
    if "n_centers" in params:
        params["n_centers"] = settings.size(params["n_centers"], 50)

    def run():
        return getattr(gpusvm, fit.estimator)(**params).fit(data.X, data.y)

    def check(model):
        if contender == OURS:
            fit.path(OURS, settings).write_bytes(pickle.dumps(model))
        vectors = len(model.support_) if hasattr(model, "support_") else None
        return score(model, data, settings, fit.estimator) | {"vectors": vectors}

    return Job(run, check, warm_up=lambda: contender == OURS and run())


def predict_job(contender, settings, fit):
    """Both backends use the GPU's model, so their predictions must agree."""
    path = fit.path(OURS, settings)
    if not path.exists():
        raise Unavailable("the GPU's fit did not finish, or was not chosen")
    model, Z = pickle.loads(path.read_bytes()), load(fit.data, contender, settings).Z
    Z, saved = Z[:PREDICTED_ROWS], path.with_name(f"{path.name}.npy")

    def check(predicted):
        if contender == OURS:
            np.save(saved, to_host(predicted))
        elif saved.exists():
            return {"largest difference": float(np.abs(predicted - np.load(saved)).max())}
        return {}

    first = Z if contender == OURS else Z[:100]  # the CPU has nothing to compile
    return Job(lambda: model.predict(Z), check, warm_up=lambda: model.predict(first))


def cases(settings):
    options = {"peers": (OUR_CPU,), "targets": TARGETS, "device": "cuda", "cap": CAP}
    for dtype, fits in (("float32", FLOAT32), ("float64", FLOAT64)):
        for fit in fits:
            name = f"{fit} float64" if dtype == "float64" else str(fit)
            yield Case("users' fits", name, fit_job, (fit,), dtype=dtype, **options)
            yield Case("users' predictions", name, predict_job, (fit,), dtype=dtype, **options)


test_jobs = compare(cases)
