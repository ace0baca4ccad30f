"""RBF prediction on a GPU: 1,000,000 rows against 50,000 support vectors."""

import copy
import functools

from .bench_gpu_ceilings import copy_job
from .harness import OURS, Case, Job, compare
from .harness.baselines import TiledRbf, compiled_rbf, gemm_job, keops_rbf, to_torch
from .harness.datasets import normal, to_host
from .harness.estimators import Fit, fit_job
from .harness.optimality import product_error

ROWS, VECTORS = 1_000_000, 50_000
PEER_ROWS = 1 << 18  # the peers work tile by tile, so their rate shows on fewer rows
PEERS = ("cublas", "torch.compile", "keops", "cuml")


@functools.cache
def fitted(contender, settings, n_features, n_classes=2, n_vectors=VECTORS):
    """With so small a C, nearly every training row becomes a support vector."""
    fit = Fit("SVC", f"{n_vectors}x{n_features}:{n_classes}", {"C": 1e-4, "gamma": 1 / n_features})
    return fit_job(contender, settings, fit).run()


def decision_job(contender, settings, n_features):
    """Work is in kernel entries."""
    if contender == "gemm":
        job = gemm_job(settings)
        job.work /= 2 * n_features
        return job
    X = normal((settings.size(ROWS if contender == OURS else PEER_ROWS), n_features), settings, 1)
    gamma, bias = 1 / n_features, 0.0
    if contender in (OURS, "cuml"):
        model = fitted(contender, settings, n_features)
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


def voting_job(contender, settings, n_features):
    if contender == "binary":
        return decision_job(OURS, settings, n_features)
    model = fitted(OURS, settings, n_features, 10)
    X = normal((settings.size(ROWS), n_features), settings, 1)
    return Job(lambda: model.predict(X), work=len(X) * len(model.support_))


def one_row_job(contender, settings):
    model, x = fitted(OURS, settings, 32), normal((1, 32), settings, 1)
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


def decision_case(dtype, n_features, **targets):
    options = {"peers": PEERS, "ceilings": ("gemm",) * ("gemm" in targets), "targets": targets}
    group, name = f"decision_function {dtype}", f"{n_features} features"
    return case(group, name, decision_job, n_features, dtype=dtype, **options)


VOTING = {"ceilings": ("binary",), "targets": {"binary": 0.7}}
STREAMING = {
    "ceilings": ("copy", "compute"),
    "targets": {"copy": 0.8, "compute": 0.8},
    "any_target": True,  # whichever is the slower
}

test_decision_function = compare(
    [
        decision_case("float32", 32, rate=1.5e12, peer=4),
        decision_case("float32", 128, rate=5e11, peer=4),
        decision_case("float32", 784, rate=1e11, peer=3),
        decision_case("float64", 32, peer=1.5),
        decision_case("float64", 128, peer=1.1),
        decision_case("float64", 784, gemm=0.8),
    ]
)
test_voting = compare(
    [case("ten classes", f"{d} features", voting_job, d, **VOTING) for d in (32, 128, 784)]
)
test_one_row = compare([case("one row", "predict", one_row_job, targets={"seconds": 150e-6})])
test_streaming = compare(
    [
        case("streaming", f"{n} vectors {d} features", streaming_job, n, d, **STREAMING)
        for n, d in ((VECTORS, 32), (1000, 64))
    ]
)
