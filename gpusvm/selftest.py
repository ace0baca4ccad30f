"""The jobs of ``gpusvm selftest``, and the right answer to each.

Only gpusvm's public names are used. Checks take their answers from NumPy and scikit-learn in
float64. Each new dtype, kernel or width compiles CUDA code, which is most of a first run's time.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from sklearn import linear_model, svm
from sklearn.metrics import pairwise_kernels
from sklearn.model_selection import GridSearchCV

import gpusvm

PROMISED = {"float32": 1e-5, "float64": 1e-9}  # the error of a kernel product, over its scale
SOLVED = 5e-3  # the difference between two solvers' decision values, which are of order 1


class Task(NamedTuple):
    """`compute(device)` must be within `tolerance` of `expected`, or without it, of the CPU's."""

    name: str
    compute: Callable[[str], np.ndarray]
    tolerance: float
    expected: np.ndarray | None = None


def checks() -> Iterator[Task]:
    """Small jobs that cover each kernel and each estimator."""
    for kernel in ("rbf", "linear", "poly", "sigmoid", "laplacian", "chi2"):
        yield _product(kernel, "float32", 20)
    yield _product("rbf", "float32", 200)
    yield _product("rbf", "float64", 20)
    yield _product("rbf", "float64", 2000, density=0.01)

    X, y, target = _data(400, 20)
    for name, labels in (("NuSVC", y), ("SVR", target), ("NuSVR", target), ("OneClassSVM", y)):
        yield _like_sklearn(svm, name, X, labels, tol=1e-4)
    yield _like_sklearn(svm, "SVC", *_data(2500, 20)[:2], tol=1e-4)  # several working sets
    yield _like_sklearn(svm, "SVC", pairwise_kernels(X, metric="rbf"), y, kernel="precomputed")
    yield _least_squares("LSSVMClassifier", X, 2.0 * y - 1, solver="cholesky")
    yield _least_squares("LSSVMRegressor", X, target, solver="cg")
    yield _like_sklearn(svm, "LinearSVC", X, y, tol=1e-6)
    yield _like_sklearn(svm, "LinearSVR", X, target, loss="squared_epsilon_insensitive", tol=1e-6)
    yield _like_sklearn(linear_model, "LogisticRegression", *_data(400, 20, 3)[:2], tol=1e-6)
    yield _search(X, target, {"C": [0.3, 3.0]})

    X, y, _ = _data(300, 20, classes=10)
    model = gpusvm.SVC(probability=True, random_state=0).fit(X, y)
    for method, tolerance in (("predict", 0.0), ("predict_proba", 1e-4)):
        expected = getattr(gpusvm.to_sklearn(model), method)(X.astype(np.float64))
        yield Task(f"SVC.{method}, 10 classes", _calling(model, method, X), tolerance, expected)


def timed_jobs(rows: int = 20_000) -> Iterator[Task]:
    """Jobs of a few tenths of a second on two cores, which reach a GPU's paths for big data."""
    X, y, _ = _data(10 * rows, 20)
    for name, n in (("SVC", rows), ("LSSVMClassifier", rows // 3), ("LinearSVC", 10 * rows)):
        fit = _fitting(name, X[:n], y[:n], {})
        yield Task(f"{name}.fit, {n:,} x 20", fit, 10 * SOLVED)  # the default tol is looser
    for Z, labels in ((X, y), _data(rows, 512)[:2]):
        model = gpusvm.SVC().fit(Z[: rows // 4], labels[: rows // 4])
        shape = f"{len(Z):,} x {Z.shape[1]}"
        tolerance = 2 * PROMISED["float32"] * float(np.abs(model.dual_coef_).sum())
        scores = _calling(model, "decision_function", Z)
        yield Task(f"SVC.decision_function, {shape}", scores, min(tolerance, SOLVED))
    yield Task(f"SVC.predict, {shape}", _calling(model, "predict", Z), 0.0)
    X, y, _ = _data(5 * rows, 20, classes=10)
    model = gpusvm.SVC().fit(X[: rows // 4], y[: rows // 4])
    yield Task(f"SVC.predict, {len(X):,} x 20, 10 classes", _calling(model, "predict", X), 0.0)
    # Last, as CuPy's sparse routines take the longest to compile.
    fit = _fitting("LinearSVC", scipy.sparse.csr_matrix(Z * (Z > 2)), labels, {"C": 0.1})
    yield Task(f"LinearSVC.fit, sparse {shape}", fit, 10 * SOLVED)


def why_no_gpu() -> str:
    """The error that a user gets on asking for one."""
    try:
        gpusvm.kernel_matrix(np.ones((1, 1)), device="cuda")
    except (ImportError, RuntimeError) as error:
        return str(error)
    raise RuntimeError("a GPU computes, but is missing from the list of devices")


def _data(rows: int, features: int, classes: int = 2) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Float32 rows, their classes, and a target for regression."""
    X = np.random.default_rng(0).standard_normal((rows, features), dtype=np.float32)
    y = np.arange(rows) % classes
    X[np.arange(rows), y] += 2
    return X, y, np.sin(X[:, 0]) + X[:, 1] / 2


def _product(kernel: str, dtype: str, features: int, density: float = 1.0) -> Task:
    random = np.random.default_rng(0)
    values = random.random((300, features)) * (random.random((300, features)) < density)
    X, weights = values.astype(dtype), random.standard_normal(130).astype(dtype)
    options: dict[str, Any] = {"gamma": 1 / (features * density), "coef0": 0.5, "degree": 3}
    exact = X.astype(np.float64)
    K = pairwise_kernels(exact, exact[:130], kernel, filter_params=True, **options)
    rows = X if density == 1 else scipy.sparse.csr_matrix(X)

    def compute(device: str) -> np.ndarray:
        Y = rows[:130]
        return gpusvm.kernel_matmul(rows, Y, weights, kernel=kernel, device=device, **options)

    name = f"{kernel} kernel, {dtype}, {features} {'sparse ' * (density < 1)}features"
    return Task(name, compute, PROMISED[dtype] * np.abs(weights).sum() * K.max(), K @ weights)


def _like_sklearn(module: Any, name: str, X: Any, y: np.ndarray, **options: Any) -> Task:
    exact = X.astype(np.float64)
    expected = _scores(getattr(module, name)(**options | {"tol": 1e-7}).fit(exact, y), exact)
    label = f"{name}, {options['kernel']}" if "kernel" in options else name
    return Task(label, _fitting(name, X, y, options), SOLVED, expected)


def _least_squares(name: str, X: np.ndarray, y: np.ndarray, solver: str) -> Task:
    K, ones = pairwise_kernels(X.astype(np.float64), metric="rbf", gamma=0.05), np.ones((len(y), 1))
    system = np.block([[K + np.eye(len(y)), ones], [ones.T, 0]])
    expected = np.hstack([K, ones]) @ np.linalg.solve(system, np.append(y, 0))
    fit = _fitting(name, X, y, {"gamma": 0.05, "solver": solver})
    return Task(f"{name}, {solver}", fit, 1e-3, expected[:200])


def _search(X: np.ndarray, y: np.ndarray, grid: dict[str, Any]) -> Task:
    def scores(search: Any) -> np.ndarray:
        return np.asarray(search.fit(X, y).cv_results_["mean_test_score"])

    def compute(device: str) -> np.ndarray:
        return scores(gpusvm.SVMSearchCV(gpusvm.SVR(device=device), grid, cv=2, refit=False))

    return Task("SVMSearchCV", compute, SOLVED, scores(GridSearchCV(svm.SVR(), grid, cv=2)))


def _fitting(name: str, X: Any, y: np.ndarray, options: dict[str, Any]) -> Callable[[str], Any]:
    return lambda device: _scores(getattr(gpusvm, name)(device=device, **options).fit(X, y), X)


def _calling(model: Any, method: str, X: np.ndarray) -> Callable[[str], Any]:
    return lambda device: getattr(model.set_params(device=device), method)(X)


def _scores(model: Any, X: Any) -> np.ndarray:
    return np.asarray(getattr(model, "decision_function", model.predict)(X[:200]))
