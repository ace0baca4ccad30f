"""Kernel fits, predictions and kernel functions on the CPU, at shapes drawn from ``SWEEP_SEED``.

A new seed gives data, shapes and parameters that no tuning has seen.
"""

import importlib
from typing import NamedTuple

import numpy as np

from .harness import Case, compare
from .harness.baselines import gemm_job
from .harness.cases import OURS, Job
from .harness.datasets import normal
from .harness.estimators import LIBRARIES, score
from .harness.optimality import default_gamma, kkt_gap
from .harness.shapes import SEED, between, draw_cost, generate

N_FITS, N_PREDICTIONS = 36, 14
# Rows squared times features, so that one fit takes seconds at most.
MOST_WORK = 4e11


class Draw(NamedTuple):
    estimator: str
    rows: int
    features: int
    classes: int  # 0 for regression
    sparse: bool
    dtype: str
    kernel: str
    C: float
    width: float  # gamma, as a multiple of "scale"
    seed: int

    def __str__(self):
        classes = f"x{self.classes}" * (self.classes > 2)
        cost = f" C{self.C:g}" * (self.estimator not in ("NuSVC", "OneClassSVM"))
        shape = f"{self.rows}x{self.features}{classes}{' sparse' * self.sparse}"
        return f"{self.estimator} {shape} {self.dtype} {self.kernel}{cost} gamma{self.width:g}"


def draw(index):
    rng = np.random.default_rng([SEED, index])
    estimator = ["SVC", "SVR", "SVC", "NuSVC", "SVC", "NuSVR", "SVC", "OneClassSVM"][index % 8]
    features = round(between(rng, 2, 5000))
    rows = round(between(rng, 100, min(200_000, (MOST_WORK / (features + 8)) ** 0.5)))
    classes = min(round(between(rng, 2, 100)), rows // 20) if rng.random() < 0.4 else 2
    return Draw(
        estimator,
        rows,
        features,
        classes if estimator.endswith("SVC") else 0,
        features > 50 and rng.random() < 0.4,
        str(rng.choice(["float32", "float64"])),
        str(rng.choice(["rbf", "linear", "poly", "sigmoid"], p=[0.6, 0.15, 0.15, 0.1])),
        draw_cost(rng),
        float(f"{between(rng, 0.1, 10):.0g}"),
        int(rng.integers(2**31)),
    )


def maker(contender, case, X):
    module, params = LIBRARIES[contender]
    estimator = getattr(importlib.import_module(module), case.estimator)
    params = params | {"kernel": case.kernel, "gamma": case.width * default_gamma(X)}
    if "C" in estimator().get_params():
        params["C"] = case.C
    return lambda: estimator(**params)


def fit_job(contender, settings, case):
    data = generate(case, settings)
    make = maker(contender, case, data.X)

    def check(model):
        figures = score(model, data, settings, case.estimator) | {"vectors": len(model.support_)}
        wanted = contender == OURS or settings.peer_gaps
        if wanted and case.kernel == "rbf" and case.rows <= 20_000:
            figures["gap"] = kkt_gap(case.estimator, model, data.X, data.y)
        return figures

    return Job(lambda: make().fit(data.X, data.y), check)


def predict_job(contender, settings, case, batch):
    data = generate(case, settings)
    model = maker(contender, case, data.X)().fit(data.X, data.y)
    Z = data.Z[np.arange(settings.size(batch)) % data.Z.shape[0]]
    return Job(lambda: model.predict(Z), lambda _: {"vectors": len(model.support_)})


def kernel_job(contender, settings, function, kernel, n_rows, n_features):
    if contender == "gemm":
        return gemm_job(settings)
    n_rows = settings.size(n_rows)
    X, Y = (abs(normal((n_rows, n_features), settings, SEED + i)) for i in (0, 1))
    v, work = normal((n_rows,), settings), 2 * n_rows**2 * n_features
    params = {} if kernel == "linear" else {"gamma": 1 / n_features}
    if contender == OURS:
        import gpusvm

        operands = (X, Y, v) if function == "kernel_matmul" else (X, Y)
        return Job(lambda: getattr(gpusvm, function)(*operands, kernel=kernel, **params), work=work)
    from sklearn.metrics import pairwise_kernels

    params |= {"coef0": 0.0} if kernel in ("poly", "sigmoid") else {}
    return Job(lambda: pairwise_kernels(X, Y, metric=kernel, **params), work=work)


def peers(case):
    return ("sklearn",) if case.estimator == "OneClassSVM" else ("intelex", "sklearn")


def prediction_case(index):
    case = draw(1000 + index)
    # Each peer fits its own model first, so that must be quick.
    case = case._replace(rows=min(case.rows, 3000), C=min(case.C, 1.0))
    batch = min(10 ** (index % 7), 10**8 // case.features, 10**9 // case.rows)
    return Case("sweep predict", f"{case} batch{batch}", predict_job, (case, batch), peers(case))


def kernel_cases():
    rng = np.random.default_rng([SEED, 2000])
    for dtype in ("float32", "float64"):
        for n_features in (64, int(rng.integers(65, 500)), int(rng.integers(500, 5000))):
            args = "kernel_matmul", "rbf", int((4e10 / n_features) ** 0.5), n_features
            name, target = f"{args[2]}x{n_features} {dtype}", {"gemm": 0.7}
            yield Case(args[0], name, kernel_job, args, (), ("gemm",), target, dtype=dtype)
    for kernel in ("linear", "poly", "rbf", "sigmoid", "laplacian", "chi2"):
        args = "kernel_matrix", kernel, int(rng.integers(1000, 3000)), int(rng.integers(2, 200))
        yield Case(args[0], f"{kernel} {args[2]}x{args[3]}", kernel_job, args, ("sklearn",))


def tenfold_cases():
    """Pairs of jobs that differ in one size, for gpusvm alone."""
    usual = Draw("SVC", 20_000, 16, 2, False, "float64", "rbf", 1.0, 1.0, SEED)
    pairs = [
        (usual, {"rows": 200_000}),
        (usual._replace(estimator="SVR", rows=10_000, classes=0), {"rows": 100_000}),
        (usual._replace(features=2000, rows=4000, sparse=True), {"rows": 40_000}),
        (usual._replace(features=500, rows=4000), {"features": 5000}),
        (usual._replace(classes=10), {"classes": 100}),
    ]
    for small, larger in pairs:
        for case in (small, small._replace(**larger)):
            yield Case("tenfold", str(case), fit_job, (case,))
    for batch in (100_000, 1_000_000):
        yield Case("tenfold", f"{usual} batch{batch}", predict_job, (usual, batch))


FITS = [draw(index) for index in range(N_FITS)]
# Few wide rows, where the peers too spend their time in matrix products: the worst draws so far.
WIDE = [
    Draw("SVC", 1597, 4722, 2, False, "float32", "poly", 30.0, 1.0, 2065215334),
    Draw("SVC", 1995, 4899, 2, True, "float64", "rbf", 2.0, 0.2, 850609830),
]

test_fit = compare([Case("sweep fit", str(case), fit_job, (case,), peers(case)) for case in FITS])
test_wide = compare([Case("wide fit", str(case), fit_job, (case,), peers(case)) for case in WIDE])
test_predict = compare([prediction_case(index) for index in range(N_PREDICTIONS)])
test_kernel = compare(list(kernel_cases()))
test_tenfold = compare(list(tenfold_cases()))
