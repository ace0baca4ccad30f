"""RBF prediction on a GPU: up to 1,000,000 rows against 50,000 support vectors."""

import copy
import functools

from .bench_gpu_ceilings import copy_job
from .harness import OURS, Case, Job, compare
from .harness.baselines import TiledRbf, compiled_rbf, gemm_job, keops_rbf, to_torch
from .harness.datasets import normal, to_host
from .harness.estimators import Fit, fit_job
from .harness.optimality import product_error, rbf_matmul

ROWS, VECTORS = 1_000_000, 50_000
FEWER_ROWS = 1 << 18  # enough to show the rate of a peer, or of a call that takes over 0.1 s
PEERS = ("torch.compile", "cublas", "keops", "cuml")


@functools.cache
def fitted(contender, settings, n_features, n_classes, n_vectors=VECTORS, C=1e-3):
    """With the small default C, nearly every training row becomes a support vector.

    With a smaller one the values would vary so little that they would be computed in float64.
    """
    fit = Fit("SVC", f"{n_vectors}x{n_features}:{n_classes}", {"C": C, "gamma": 1 / n_features})
    return fit_job(contender, settings, fit).run()


def decision_job(contender, settings, n_features):
    """Work is in kernel entries."""
    if contender == "gemm":
        job = gemm_job(settings)
        job.work /= 2 * n_features
        return job
    if contender == "half-gemm":  # three half-precision products make one float32 entry
        job = gemm_job(settings, "float16")
        job.work /= 3 * 2 * n_features
        return job
    quick = contender == OURS and settings.dtype == "float32" and n_features <= 128
    X = normal((settings.size(ROWS if quick else FEWER_ROWS), n_features), settings, 1)
    gamma, bias = 1 / n_features, 0.0
    if contender in (OURS, "cuml"):
        model = fitted(contender, settings, n_features, 2)
        Y, v, bias = model.support_vectors_, model.dual_coef_[0], to_host(model.intercept_)
        run = functools.partial(model.decision_function, X)
    else:
        Y = normal((settings.size(VECTORS), n_features), settings, 2)
        v = normal((len(Y),), settings, 3)
        if contender == "cublas":
            run = functools.partial(TiledRbf(Y, v[:, None], gamma), X)
        else:
            build = keops_rbf if contender == "keops" else compiled_rbf
            tensors = [to_torch(array, settings) for array in (X, Y, v)]
            run = functools.partial(build(*tensors[1:], gamma), tensors[0])

    def check(values):
        return {"vectors": len(Y), "error": product_error(values, X, Y, v, gamma, bias)}

    return Job(run, check, work=len(X) * len(Y))


def labels_job(contender, settings, n_features, n_classes=2):
    """A usual C, since the share of rows that a rough first pass leaves in doubt grows with it."""
    model = fitted(OURS, settings, n_features, n_classes, C=1.0)
    X = normal((settings.size(ROWS), n_features), settings, 1)

    def check(labels):
        if n_classes > 2:  # the CPU backend's labels, which its tests hold to float64's
            exact = copy.deepcopy(model).set_params(device="cpu").predict(to_host(X[:2000]))
        else:
            Y, v = model.support_vectors_, to_host(model.dual_coef_).T
            values = rbf_matmul(X[:20_000], Y, v, 1 / n_features)[:, 0]
            exact = values + to_host(model.intercept_) > 0
        wrong = int((to_host(exact) != to_host(labels[: len(exact)])).sum())
        return {"vectors": len(model.support_), "labels unlike float64's": wrong}

    return Job(lambda: model.predict(X), check, work=len(X) * len(model.support_))


def voting_job(contender, settings, n_features):
    model = fitted(OURS, settings, n_features, 2 if contender == "binary" else 10)
    X = normal((settings.size(ROWS if n_features <= 128 else FEWER_ROWS), n_features), settings, 1)
    return Job(lambda: model.predict(X), work=len(X) * len(model.support_))


def one_row_job(contender, settings):
    model, x = fitted(OURS, settings, 32, 2), normal((1, 32), settings, 1)
    return Job(lambda: model.predict(x))


def streaming_job(contender, settings, n_vectors, n_features):
    """Work is in bytes of input."""
    X = normal((settings.size(4 * ROWS), n_features), settings, 1)
    if contender == "copy":
        return copy_job("pinned", settings, X.nbytes)
    model = fitted(OURS, settings, n_features, 2, n_vectors)
    if contender == OURS:
        model, X = copy.deepcopy(model).set_params(device="cuda"), X.get()
    return Job(lambda: model.decision_function(X), work=X.nbytes)


def case(group, name, setup, *args, **options):
    return Case(group, name, setup, args, device="cuda", **options)


def decision_case(dtype, n_features, allowance, targets):
    ceilings = tuple(name for name in targets if name.endswith("gemm"))
    options = {"peers": PEERS, "ceilings": ceilings, "targets": targets, "allowance": allowance}
    group, name = f"decision_function {dtype}", f"{n_features} features"
    return case(group, name, decision_job, n_features, dtype=dtype, **options)


VOTING = {"ceilings": ("binary",), "targets": {"binary": 0.8}, "allowance": 2.5}
STREAMING = {
    "ceilings": ("copy", "compute"),
    "targets": {"copy": 0.8, "compute": 0.8},
    "any_target": True,  # whichever is the slower
    "allowance": 3,
}

test_decision_function = compare(
    [
        decision_case("float32", 32, 1.5, {"rate": 2.4e12, "peer": 4}),
        decision_case("float32", 128, 2, {"rate": 5e11, "half-gemm": 0.8, "peer": 4}),
        decision_case("float32", 784, 2.5, {"rate": 1e11, "half-gemm": 0.8, "peer": 3}),
        decision_case("float64", 32, 1.5, {"peer": 1.5}),
        decision_case("float64", 128, 1.5, {"peer": 1.1}),
        decision_case("float64", 784, 4, {"gemm": 0.9}),
    ]
)
test_labels = compare(
    [
        case("predict", f"{d} features", labels_job, d, targets={"rate": rate}, allowance=3)
        for d, rate in ((128, 1.4e12), (784, 2.8e11))
    ]
    + [case("predict", "784 features, ten classes", labels_job, 784, 10, allowance=4)]
)
test_voting = compare(
    [case("ten classes", f"{d} features", voting_job, d, **VOTING) for d in (32, 128, 784)]
)
test_one_row = compare(
    [case("one row", "predict", one_row_job, targets={"seconds": 150e-6}, allowance=0.5)]
)
test_streaming = compare(
    [
        case("streaming", f"{n} vectors {d} features", streaming_job, n, d, **STREAMING)
        for n, d in ((VECTORS, 32), (1000, 64))
    ]
)
