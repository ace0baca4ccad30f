"""LS-SVM at size: matrix-free fits, centres, and leave-one-out against a grid search."""

import numpy as np

from .bench_lssvm import lssvm_job
from .harness import OURS, Case, Job, compare, datasets
from .harness.estimators import score
from .harness.optimality import default_gamma

CENTRES, PEER_ROWS = 2000, 100_000


def signs(y):
    return np.where(y == y.max(), 1.0, -1.0)


def products_job(contender, settings, name, params):
    """An exact fit, beside the kernel products that a hundred iterations would make."""
    if contender == OURS:
        return lssvm_job(contender, settings, name, params)
    import gpusvm

    data = datasets.load(name, settings)
    rows, vector = data.X.astype(np.float32), signs(data.y)[:, None].astype(np.float32)
    gamma = default_gamma(data.X)
    return Job(lambda: gpusvm.kernel_matmul(rows, rows, vector, gamma=gamma), work=0.01)


def centres_job(contender, settings, name, params):
    """The peer would hold every row's features at once, so it is timed per row on some."""
    data, count = datasets.load(name, settings), settings.size(CENTRES, 20)
    n_rows = len(data.y) if contender == OURS else min(len(data.y), PEER_ROWS)
    if contender == OURS:
        import gpusvm

        model = gpusvm.LSSVMClassifier(n_centers=count, **params)
    else:
        from sklearn.kernel_approximation import Nystroem
        from sklearn.linear_model import RidgeClassifier
        from sklearn.pipeline import make_pipeline

        features = Nystroem(gamma=default_gamma(data.X), n_components=count, random_state=0)
        model = make_pipeline(features, RidgeClassifier())
    return Job(
        lambda: model.fit(data.X[:n_rows], data.y[:n_rows]),
        lambda model: score(model, data, settings, "LSSVMClassifier"),
        work=n_rows,
    )


def pass_job(contender, settings, name, params):
    """One product, as the iterations make it. Equal rates mean time grows as n^2, or as n."""
    import gpusvm

    X = datasets.load(name, settings).X
    Y = X[: params.get("n_centers")]
    V = np.ones((len(Y), 1), X.dtype)
    return Job(lambda: gpusvm.kernel_matmul(X, Y, V, gamma=1 / X.shape[1]), work=len(X) * len(Y))


def loo_job(contender, settings, name, params):
    data, Cs = datasets.load(name, settings), np.logspace(-2, 3, 20)
    options = {"scoring": "neg_mean_squared_error", "refit": False}
    if contender == OURS:
        import gpusvm

        search = gpusvm.SVMSearchCV(gpusvm.LSSVMRegressor(), {"C": Cs}, cv="loo", **options)
    else:
        from sklearn.kernel_ridge import KernelRidge
        from sklearn.model_selection import GridSearchCV

        model = KernelRidge(kernel="rbf", gamma=default_gamma(data.X))
        search = GridSearchCV(model, {"alpha": 1 / Cs}, cv=5, **options)
    return Job(
        lambda: search.fit(data.X, signs(data.y)),
        lambda search: {"best squared error": -search.best_score_},
    )


def case(group, setup, name, params, **options):
    title = " ".join([name, *(f"{key}={value}" for key, value in params.items())])
    return Case(f"lssvm {group}", title, setup, (name, params), **options)


PRODUCTS = {"ceilings": ("100 products",), "targets": {"100 products": 1}}
test_lssvm_scale = compare(
    [
        case("exact", products_job, "cod-rna", {"tol": 1e-4}, **PRODUCTS),
        *(
            case("centres", centres_job, name, {}, peers=("sklearn",), targets={"peer": 3})
            for name in ("50000x16", "1000000x16")
        ),
        case("leave-one-out", loo_job, "4000x32", {}, peers=("sklearn",), targets={"peer": 5}),
        *(case("pass", pass_job, name, {}, dtype="float32") for name in ("6000x16", "60000x16")),
        *(
            case("pass", pass_job, name, {"n_centers": CENTRES}, dtype="float32")
            for name in ("100000x16", "1000000x16")
        ),
    ]
)
