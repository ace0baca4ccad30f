"""LS-SVM against `KernelRidge`, and against Cholesky's factorisation in SciPy or PyTorch."""

from types import SimpleNamespace

import numpy as np

from .harness import OURS, Case, Job, compare, datasets
from .harness.baselines import to_torch
from .harness.datasets import to_host
from .harness.estimators import score
from .harness.optimality import default_gamma, lssvm_residual


def scipy_solve(X, right_sides, gamma):
    import scipy.linalg
    from sklearn.metrics.pairwise import rbf_kernel

    K = rbf_kernel(X, gamma=gamma)
    K.flat[:: len(K) + 1] += 1
    factor = scipy.linalg.cho_factor(K.T, overwrite_a=True, check_finite=False)
    return scipy.linalg.cho_solve(factor, right_sides, check_finite=False)


def torch_solve(X, right_sides, gamma):
    import torch

    norms = gamma * (X * X).sum(1)
    K = torch.addmm(-norms, X, X.T, alpha=2 * gamma).sub_(norms[:, None]).exp_()
    K.diagonal().add_(1)
    return torch.cholesky_solve(right_sides, torch.linalg.cholesky(K)).cpu().numpy()


def lssvm_job(contender, settings, name, params):
    data = datasets.load(name, settings)
    classes, codes = np.unique(to_host(data.y), return_inverse=True)
    targets = np.where(codes[:, None] == np.arange(len(classes)), 1.0, -1.0)
    targets = targets[:, 1:] if len(classes) == 2 else targets

    def residual(model):
        return {"residual": lssvm_residual(model, data.X, targets)}

    if contender == OURS:
        import gpusvm

        def fit(n_rows=None):
            return gpusvm.LSSVMClassifier(C=1, **params).fit(data.X[:n_rows], data.y[:n_rows])

        return Job(
            fit,
            lambda model: score(model, data, settings, "LSSVMClassifier") | residual(model),
            warm_up=lambda: fit(50_000),
        )

    X, gamma = data.X, default_gamma(data.X)
    if contender == "sklearn":  # with no intercept, so its residual is not comparable
        from sklearn.kernel_ridge import KernelRidge

        return Job(lambda: KernelRidge(kernel="rbf", gamma=gamma).fit(X, targets.astype(X.dtype)))
    right_sides = settings.xp.asarray(np.c_[np.ones(len(codes)), targets], dtype=settings.dtype)
    solve = scipy_solve if contender == "scipy" else torch_solve
    if contender == "torch":
        X, right_sides = to_torch(X, settings), to_torch(right_sides, settings)

    def check(solved):
        intercept = solved[:, 1:].sum(0) / solved[:, 0].sum()
        alpha = solved[:, 1:] - solved[:, :1] * intercept
        return residual(SimpleNamespace(dual_coef_=alpha, intercept_=intercept, C=1))

    return Job(lambda: solve(X, right_sides, gamma), check)


def case(name, params, **options):
    return Case("lssvm fit", name, lssvm_job, (name, params), **options)


CPU_PEERS = "scipy", "sklearn"
ITERATIVE = {"solver": "cg", "tol": 1e-4}

test_lssvm = compare(
    [
        *(case(name, {}, peers=CPU_PEERS) for name in ("2000x32", "10000x32", "letter")),
        case("50000x32", {}, peers=("torch",), targets={"peer": 2}, device="cuda", allowance=2),
        case("1000000x32", ITERATIVE, targets={"seconds": 12}, device="cuda", allowance=35),
    ]
)


def targets_job(contender, settings, n_targets):
    X = datasets.load("embeddings-3000x384:20", settings).X
    Y = settings.xp.tanh(X @ datasets.normal((X.shape[1], settings.size(n_targets)), settings))
    if contender == OURS:
        from gpusvm import LSSVMRegressor as estimator
    else:
        from sklearn.kernel_ridge import KernelRidge as estimator
    return Job(lambda: estimator(kernel="rbf", gamma=1.0).fit(X, Y))


test_many_targets = compare(
    [
        Case(
            "lssvm targets",
            f"{count} targets",
            targets_job,
            (count,),
            ("sklearn",),
            targets={"peer": 2},
        )
        for count in (50, 500)
    ]
)
