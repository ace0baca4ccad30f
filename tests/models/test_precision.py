"""Float32 rows get the answers that float64 gives for the same values."""

import numpy as np
import pytest
import scipy.sparse
from helpers import blobs, kernel_oracle, to_host
from numpy.testing import assert_allclose, assert_array_equal

import gpusvm
from gpusvm.backends.protocol import Kernel
from gpusvm.models import precision
from gpusvm.models.kernel import KernelModel
from gpusvm.models.voting import OneVsOne


@pytest.fixture(autouse=True)
def eager_float32(backend, monkeypatch):
    """Batches as small as these would go straight to float64."""
    monkeypatch.setattr(backend, "float32_from", 0.0)
    monkeypatch.setattr(precision, "FLOAT64_ROWS", np.inf)
    monkeypatch.setattr(precision, "LINEAR_OUTPUTS", 9)


def dataset(name, classes):
    X, y = blobs(240, classes, 50 if name.startswith("wide") else 3, seed=1)
    if name == "coordinates":
        X = [52.52, 13.40, 34.0] + 0.003 * X
    elif name.endswith("year"):
        X[:, -1] = 2024
    elif name == "counters":
        start = np.random.default_rng(0).integers(4e6, 8e6, len(X))
        X = start[:, None] + np.rint(3 * X)
    return X.astype(np.float32), y


def on_the_boundary(model, X):
    """Rows a few float32 steps to either side of a change of label, found by bisection."""
    labels = model.predict(X := X.astype(float))
    differ = labels[:-1] != labels[1:]
    low, high, own = X[:-1][differ][:60], X[1:][differ][:60], labels[:-1][differ][:60]
    for _ in range(28 * bool(len(low))):
        same = (model.predict(middle := (low + high) / 2) == own)[:, None]
        low, high = np.where(same, middle, low), np.where(same, high, middle)
    return np.vstack([X, low, high, 3 * X[:5], 1e6 * X[:2]]).astype(np.float32)


MODELS = {
    "svc": (lambda: gpusvm.SVC(probability=True), 2),
    "svc-5": (lambda: gpusvm.SVC(probability=True), 5),
    "break-ties": (lambda: gpusvm.SVC(break_ties=True, gamma=2.0), 5),
    "pairs": (lambda: gpusvm.NuSVC(decision_function_shape="ovo", kernel="laplacian"), 3),
    "large-c": (lambda: gpusvm.SVC(C=1e3), 2),
    "tiny-gamma": (lambda: gpusvm.SVC(gamma=1e-9), 2),
    "poly": (lambda: gpusvm.SVC(kernel="poly", degree=2, coef0=1, probability=True), 2),
    "sigmoid": (lambda: gpusvm.SVC(kernel="sigmoid"), 3),
    "one-class": (lambda: gpusvm.OneClassSVM(nu=0.3), 2),
    "lssvm": (lambda: gpusvm.LSSVMClassifier(C=30, probability=True), 3),
    "logistic": (lambda: gpusvm.LogisticRegression(), 2),
    "logistic-10": (lambda: gpusvm.LogisticRegression(), 10),
    "linear-svc-10": (lambda: gpusvm.LinearSVC(), 10),
}


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("data", ["plain", "coordinates", "year", "counters", "wide", "wide-year"])
@pytest.mark.parametrize("name", MODELS)
def test_answers_do_not_depend_on_the_dtype(put, name, data):
    make, classes = MODELS[name]
    X, y = dataset(data, classes)
    model = make().fit(X, y)
    Z = on_the_boundary(model, X)
    single, double = put(Z), put(Z.astype(float))

    assert_array_equal(to_host(model.predict(single)), to_host(model.predict(double)))
    values, exact = (
        to_host(model.decision_function(single)),
        to_host(model.decision_function(double)),
    )
    assert values.dtype == np.float32
    allowed = 1e-3 * exact[: len(X)].std(axis=0) + 2.0**-23 * np.abs(exact)
    assert (np.abs(values - exact) <= allowed).all()
    if hasattr(model, "predict_proba"):
        found = to_host(model.predict_proba(single))
        assert_allclose(found, to_host(model.predict_proba(double)), rtol=0, atol=1e-4)


@pytest.mark.parametrize("data", ["plain", "coordinates", "year"])
@pytest.mark.parametrize("estimator", [gpusvm.SVR(epsilon=1e-4), gpusvm.LSSVMRegressor(C=1e6)])
def test_small_targets_keep_three_digits(put, estimator, data):
    X, y = dataset(data, 4)
    exact = estimator.fit(X, 1e-3 * y).predict(X.astype(float))
    assert_allclose(to_host(estimator.predict(put(X))), exact, rtol=0, atol=1e-3 * exact.std())


@pytest.mark.parametrize("n_odd", [1, 16])
def test_odd_rows_do_not_cost_the_others_their_accuracy(put, n_odd):
    X, y = dataset("wide", 10)
    X[:, :8] += 1e5
    model = gpusvm.LogisticRegression().fit(X, y)
    exact, X[:n_odd] = model.decision_function(X.astype(float))[n_odd:], 0
    assert_allclose(
        to_host(model.decision_function(put(X)))[n_odd:], exact, atol=1e-3 * exact.std()
    )


def test_only_the_rows_in_doubt_are_redone(put, monkeypatch):
    X, y = dataset("plain", 2)
    model, redone = gpusvm.SVC().fit(X, y), []
    Z, redo = on_the_boundary(model, X), precision._from_float64
    monkeypatch.setattr(
        precision, "_from_float64", lambda *a: redone.append(a[2].shape[0]) or redo(*a)
    )
    model.predict(put(Z))
    assert len(redone) == 1 and 0 < redone[0] <= len(Z) - len(X) + 2


def test_a_shrunken_bound_gets_labels_wrong(monkeypatch):
    """So the rows of `on_the_boundary` do test the bound."""
    X, y = dataset("plain", 2)
    model = gpusvm.SVC(C=100).fit(X, y)
    Z, within = on_the_boundary(model, X), OneVsOne.within
    monkeypatch.setattr(gpusvm.backends.cpu_backend(), "float32_from", 0.0)
    monkeypatch.setattr(OneVsOne, "within", lambda s, v, error, b: within(s, v, error / 1e4, b))
    assert (model.predict(Z) != model.predict(Z.astype(float))).any()


@pytest.mark.parametrize("width", [64, 128])
def test_the_labels_bound_holds_for_one_term_of_rows_with_equal_features(put, backend, width):
    rng = np.random.default_rng(width)
    for reach in np.linspace(2.5, 4.1, 6):  # gamma times the squared radius
        vectors = np.outer([1.0, -1.0], np.ones(width)) * rng.uniform(1, 2)
        gamma, coef = reach / (vectors[0] @ vectors[0]), np.array([[1.0], [1e-9]])
        model = KernelModel(Kernel("rbf", gamma), vectors, coef, np.zeros(1))
        Z = (vectors[:1] * rng.uniform(0.95, 1, (500, 1))).astype(np.float32)
        values = to_host(model.values_in(backend.xp.float32, put(Z), backend))
        error = np.abs(values - kernel_oracle(Z, vectors, "rbf", gamma) @ coef)
        assert error.max() <= precision.float32_pass(model, put(Z), backend).worst


@pytest.mark.parametrize("seed", range(12))
def test_the_bounds_hold_where_roundings_line_up(put, backend, seed):
    """Two tight clusters of opposite sign, far from the centre, some with all features equal."""
    rng = np.random.default_rng(seed)
    width, kernel = rng.choice([2, 30, 200]), ["rbf", "rbf", "poly", "laplacian"][seed % 4]
    places = rng.normal(size=(3, width if seed % 3 else 1)) * np.ones(width)
    own = np.arange(300) * 3 // 300
    vectors = places[own] + rng.normal(size=(300, width)) * rng.choice([0, 1e-7, 1e-2])
    coef, gamma = np.array([1.0, -1.0, 1e-3])[own, None], rng.choice([0.1, 1, 3]) / width
    model = KernelModel(Kernel(kernel, gamma, 3, 0.5), vectors, coef, np.zeros(1))
    Z = (vectors[::7] + rng.normal(size=(43, width)) * rng.choice([0, 0.1])).astype(np.float32)
    rough = precision.float32_pass(model, put(Z), backend)
    values = to_host(model.values_in(backend.xp.float32, put(Z), backend))
    error = np.abs(values - kernel_oracle(Z, vectors, kernel, gamma, 3, 0.5) @ coef)
    sizes = rough.sizes(put(Z))
    assert (error <= rough.worst * (1.0 if sizes is None else to_host(sizes))).all()


@pytest.mark.parametrize("k", [2, 3, 8, 40])
def test_a_vote_is_sure_only_if_no_error_can_change_it(put, backend, k):
    rng, (first, second) = np.random.default_rng(k), np.triu_indices(k, 1)
    strength = rng.normal(size=(300, k))
    values = (strength[:, first] - strength[:, second] + rng.normal(size=(300, len(first)))) * k
    voting = OneVsOne(k, rng.permutation(k))
    winners, doubt = map(to_host, voting.within(put(values.astype(np.float32)), 0.5, backend))
    assert doubt.sum() > 0 and not doubt[np.abs(values).min(axis=1) > 0.51].any()
    for rival in range(k):  # every close pair goes against the leader, and to this rival
        against = 1.0 * (second == winners[:, None]) - (first == winners[:, None])
        moved = values + 0.49 * np.sign(against + (first == rival) - 1.0 * (second == rival))
        assert_array_equal(to_host(voting(put(moved), backend))[~doubt], winners[~doubt])


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("data", ["plain", "coordinates", "wide"])
@pytest.mark.parametrize("name", ["svc", "svc-5", "pairs", "poly", "lssvm", "linear-svc-10"])
def test_float64_rows_keep_their_labels_through_float32(put, backend, monkeypatch, name, data):
    make, classes = MODELS[name]
    X, y = dataset(data, classes)
    model = make().fit(X, y)
    Z = on_the_boundary(model, X).astype(float)
    Z = put(
        np.vstack([Z * (1 + 3e-8 * np.random.default_rng(0).normal(size=Z.shape)), 1e50 * Z[:3]])
    )
    expected = to_host(model.predict(Z))
    monkeypatch.setattr(precision, "FLOAT64_ROWS", 0)
    monkeypatch.setattr(backend, "float64_cost", 64.0)
    assert_array_equal(to_host(model.predict(Z)), expected)


def test_sparse_rows_keep_their_labels(put):
    X, y = dataset("coordinates", 2)
    for model in gpusvm.SVC().fit(X, y), gpusvm.SVC(gamma=1e4).fit(scipy.sparse.csr_matrix(X), y):
        Z = on_the_boundary(model, X)
        found = model.predict(put(scipy.sparse.csr_matrix(Z)))
        assert_array_equal(to_host(found), model.predict(Z.astype(float)))
