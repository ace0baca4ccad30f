"""The five kernel SVMs against scikit-learn's LIBSVM and against their optimality conditions."""

import functools
import pickle

import numpy as np
import pytest
import scipy.sparse
import sklearn.svm
from helpers import blobs, kernel_oracle, load_shared, to_dense, to_host
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import ConvergenceWarning
from sklearn.preprocessing import MinMaxScaler
from svm_oracles import NAMES, kkt_gap, objective, outputs, row_coefficients

import gpusvm
from gpusvm import SVC, SVR, NuSVC, OneClassSVM
from gpusvm.training import problems, svm


def task(name, n=131, classes=3, seed=0):
    X, y = blobs(n, classes, features=5, seed=seed)
    return X, np.sin(X[:, 0]) + 0.3 * y if name.endswith("SVR") else y


def both(name, X, y, put, **parameters):
    ours = getattr(gpusvm, name)(**parameters).fit(put(X), put(y))
    return ours, getattr(sklearn.svm, name)(**parameters).fit(X, y)


@pytest.mark.parametrize(
    ("name", "classes"), [*((name, 3) for name in NAMES), ("SVC", 2), ("NuSVC", 2)]
)
def test_attributes_and_values_match_libsvm(put, name, classes):
    X, y = task(name, classes=classes)
    ours, theirs = both(name, X, y, put, gamma=0.2, tol=1e-7)
    Z = task(name, 37, seed=1)[0]

    assert objective(ours, X, y) == pytest.approx(objective(theirs, X, y), rel=1e-5)
    for attribute in ("support_", "support_vectors_", "n_support_", "dual_coef_", "intercept_"):
        value, expected = getattr(ours, attribute), getattr(theirs, attribute)
        assert type(value) is type(put(X))
        assert to_host(value).dtype == expected.dtype
        # LIBSVM rounds kernel values to float32, which limits agreement.
        assert_allclose(to_host(value), expected, atol=2e-3, strict=True)
    assert np.shape(to_host(ours.n_iter_)) == np.shape(theirs.n_iter_)
    assert (ours.fit_status_, ours.shape_fit_, ours.n_features_in_) == (0, X.shape, 5)
    assert_allclose(outputs(ours, put(Z)), outputs(theirs, Z), atol=1e-4, strict=True)
    assert type(ours.predict(put(Z))) is type(put(Z))
    assert_allclose(to_host(ours.predict(put(Z))), theirs.predict(Z), atol=1e-4)


@pytest.mark.parametrize("kernel", ["linear", "poly", "sigmoid"])
def test_dot_product_kernels_match_libsvm(put, kernel):
    X, y = task("SVC")
    settings = dict(gamma=0.03, coef0=0.2, degree=2, tol=1e-7, decision_function_shape="ovo")
    ours, theirs = both("SVC", X, y, put, kernel=kernel, **settings)
    assert_allclose(outputs(ours, put(X)), outputs(theirs, X), atol=1e-4)
    assert hasattr(ours, "coef_") == (kernel == "linear")
    if kernel == "linear":
        assert_allclose(to_host(ours.coef_), theirs.coef_, atol=1e-4)


@pytest.mark.parametrize("kernel", ["laplacian", "chi2"])
def test_kernels_that_libsvm_lacks_match_its_precomputed_fit(put, kernel):
    X, y = task("SVC")
    X = np.abs(X)
    K = kernel_oracle(X, X, kernel, 0.3)
    ours = SVC(kernel=kernel, gamma=0.3, tol=1e-7).fit(put(X), y)
    theirs = sklearn.svm.SVC(kernel="precomputed", tol=1e-7).fit(K, y)
    assert_allclose(outputs(ours, put(X)), outputs(theirs, K), atol=1e-4)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_fit_that_does_not_warn_is_within_twice_tol(put, name, dtype):
    X, y = task(name, 701)
    X, weight = X.astype(dtype), np.random.default_rng(0).uniform(0.2, 2, len(X))
    model = getattr(gpusvm, name)(gamma=0.2).fit(put(X), y, put(weight))
    assert kkt_gap(model, X, y, weight) <= 2 * model.tol
    wide = dtype is np.float64 or name.endswith("SVR")
    assert outputs(model, put(X[:3])).dtype == (np.float64 if wide else np.float32)


@pytest.mark.parametrize("seed", range(25))
def test_random_problems_are_solved(seed):
    rng = np.random.default_rng(seed)
    name = NAMES[seed % 5]
    X, y = task(name, int(rng.integers(20, 500)), int(rng.integers(2, 6)), seed)
    X = X * 10 ** rng.uniform(-1, 1) + rng.normal(size=5)
    weight = rng.uniform(0.5, 2, len(X)) * (rng.random(len(X)) < 0.9)
    model = getattr(gpusvm, name)(
        kernel=str(rng.choice(["rbf", "laplacian", "poly"])),
        gamma=10 ** rng.uniform(-1.5, 0) / X.var(),
        degree=2,
        coef0=1.0,
        shrinking=bool(seed % 2),
    )
    wanted = {"C": 10 ** rng.uniform(-2, 1), "nu": rng.uniform(0.55, 0.6)}
    model.set_params(**{key: wanted[key] for key in wanted if key in model.get_params()})
    assert kkt_gap(model.fit(X, y, weight), X, y, weight) <= 2 * model.tol


@pytest.mark.parametrize(
    ("name", "scaled", "parameters", "percent"),
    [
        ("svmguide1", False, {}, 66.925),
        ("svmguide1", True, {}, 96.15),
        ("svmguide1", True, {"C": 2, "gamma": 2}, 96.875),
        ("svmguide3", False, {}, 2.43902),
        ("svmguide3", True, {}, 12.1951),
        ("svmguide3", True, {"C": 128, "gamma": 0.125}, 87.8049),
    ],
)
def test_published_accuracies(put, name, scaled, parameters, percent):
    X, y = load_shared(name)
    Z, truth = load_shared(f"{name}.t", X.shape[1])
    if scaled:
        scaler = MinMaxScaler((-1, 1)).fit(X)
        X, Z = scaler.transform(X), scaler.transform(Z)
    model = SVC(**{"gamma": "auto", **parameters}).fit(put(X), put(y))
    # LIBSVM stopped at `tol` too, so a row that close to the boundary may fall either way.
    close = np.mean(np.abs(to_host(model.decision_function(put(Z)))) < model.tol)
    assert 100 * model.score(put(Z), put(truth)) == pytest.approx(percent, abs=1e-4 + 100 * close)


def test_a_ring_needs_the_rbf_kernel(put):
    (X, y), (Z, truth) = load_shared("testSetRBF"), load_shared("testSetRBF2")
    assert SVC(C=200).fit(put(X), y).score(put(Z), truth) >= 0.93
    assert SVC(kernel="linear").fit(put(X), y).score(put(Z), truth) < 0.65


@pytest.mark.parametrize("kernel", ["rbf", "linear"])
def test_a_model_predicts_on_any_backend_and_pickles_for_the_host(put, kernel):
    X, y = task("SVC")
    on_host, on_device = SVC(kernel=kernel).fit(X, y), SVC(kernel=kernel).fit(put(X), put(y))
    for model in on_host, on_device:
        assert type(model.predict(X)) is np.ndarray
        assert type(model.predict(put(X))) is type(put(X))
        assert_allclose(outputs(model, put(X)), outputs(model, X), atol=1e-9)

    vectors = to_host(on_device.support_vectors_)
    stored = pickle.dumps(on_device)
    assert b"cupy" not in stored and b"array_api_strict" not in stored
    loaded = pickle.loads(stored)
    assert_array_equal(loaded.support_vectors_, vectors, strict=True)
    assert_allclose(outputs(loaded, X), outputs(on_device, X), atol=1e-9)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["SVC", "SVR"])
def test_rows_on_a_card_never_reach_the_host(name):
    cudasim, cupy = pytest.importorskip("cudasim"), pytest.importorskip("cupy")
    X, y = blobs(1100, features=64)
    X[700:], y[700:] = X[:400], y[:400]
    on_card = cupy.asarray(X)
    with cudasim.count() as counted:
        getattr(gpusvm, name)().fit(on_card, cupy.asarray(y)).predict(on_card)
    # Labels and coefficients cross over, a few numbers for each row; a row has 64.
    assert 0 < counted.to_host_bytes < X.nbytes / 8


@pytest.mark.parametrize("name", NAMES)
def test_sparse_rows_give_the_dense_model(put, name):
    X, y = task(name)
    X[np.abs(X) < 0.6] = 0
    sparse = put(scipy.sparse.csr_matrix(X))
    make = getattr(gpusvm, name)
    from_sparse, from_dense = make(tol=1e-8).fit(sparse, y), make(tol=1e-8).fit(put(X), y)

    assert type(from_sparse.support_vectors_) is type(from_sparse.dual_coef_) is type(sparse)
    assert_allclose(to_dense(from_sparse.dual_coef_), to_host(from_dense.dual_coef_), atol=1e-5)
    expected = outputs(from_dense, put(X))
    for model, rows in [(from_sparse, sparse), (from_sparse, put(X)), (from_dense, sparse)]:
        assert_allclose(outputs(model, rows), expected, atol=1e-6)


@pytest.mark.parametrize("name", ["SVC", "NuSVR", "OneClassSVM"])
def test_precomputed_and_callable_kernels_give_the_named_one(put, name):
    (X, y), Z = task(name), task(name, 37, seed=1)[0]
    make = getattr(gpusvm, name)
    expected = outputs(make(kernel="poly", degree=2, gamma=0.1, coef0=1, tol=1e-8).fit(X, y), Z)

    def square(A, B):
        assert type(A) is type(B)
        return (0.1 * (A @ B.T) + 1) ** 2

    stored = make(kernel="precomputed", tol=1e-8).fit(put(square(X, X)), y)
    assert_allclose(outputs(stored, put(square(Z, X))), expected, atol=1e-5)
    called = make(kernel=square, tol=1e-8).fit(put(X), y)
    assert_allclose(outputs(called, put(Z)), expected, atol=1e-5)
    assert_allclose(outputs(called, Z), expected, atol=1e-5)
    assert called.support_vectors_.shape == (0, 0)


def test_a_callable_kernel_sees_a_large_batch_in_chunks():
    X, y = blobs(600)
    sizes = []

    def dot(A, B):
        sizes.append(len(A) * len(B))
        return A @ B.T

    Z = np.tile(X, (20, 1))
    model = SVC(kernel=dot).fit(X, y)
    assert_allclose(model.decision_function(Z), np.tile(model.decision_function(X), 20), atol=1e-9)
    assert max(sizes) < len(Z) * len(X) / 2


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("sparse", [False, True])
def test_merged_copies_give_an_optimum_of_the_whole_problem(put, name, sparse):
    rng = np.random.default_rng(0)
    X, y = task(name, 150)
    rows = rng.integers(150, size=1100)
    X, y, weight = X[rows], y[rows], rng.choice([0, 0.3, 1, 1.7], 1100)
    y[:40] = y[40:80]  # equal rows with unequal targets stay apart
    given = put(scipy.sparse.csr_matrix(X) if sparse else X)
    model = getattr(gpusvm, name)(gamma=0.2).fit(given, y, weight)

    assert kkt_gap(model, X, y, weight) <= 2 * model.tol
    assert_array_equal(to_dense(model.support_vectors_), X[to_host(model.support_)])
    if name in ("SVR", "OneClassSVM"):
        coef = np.abs(row_coefficients(model, len(X))[:, 0])
        free = (coef > 0) & (coef < weight)
        assert len(np.unique(np.c_[X, y][free], axis=0)) == free.sum()


def test_batches_of_any_make_up_give_the_same_model(monkeypatch):
    y = np.repeat(np.arange(6), [400, 300, 9, 8, 7, 30])
    X = np.random.default_rng(0).normal(size=(len(y), 6)) + np.eye(6)[y]
    whole = SVC().fit(X, y)
    small = functools.partial(problems.similar_batches, most=1000, free=1)
    monkeypatch.setattr(problems, "similar_batches", small)
    split = SVC().fit(X, y)
    assert_array_equal(split.dual_coef_, whole.dual_coef_)
    assert_allclose(split.intercept_, whole.intercept_, atol=1e-12)


@pytest.mark.parametrize("name", NAMES)
def test_a_warm_start_resumes_and_reaches_the_new_optimum(put, name):
    X, y = task(name, 300)
    model = getattr(gpusvm, name)(gamma=0.2, warm_start=True).fit(put(X), y)
    cold = np.sum(to_host(model.n_iter_))
    assert np.sum(to_host(model.fit(put(X), y).n_iter_)) <= cold / 10

    for factor in 1.3, 0.4:
        changed = {
            key: value * factor for key, value in model.get_params().items() if key in ("C", "nu")
        }
        assert kkt_gap(model.set_params(**changed).fit(put(X), y), X, y) <= 2 * model.tol
    shuffled, weight = np.roll(y, 1), 1.0 * (np.arange(300) % 7 > 0)
    model.set_params(gamma=2.0).fit(put(X), shuffled, weight)
    assert kkt_gap(model, X, shuffled, weight) <= 2 * model.tol
    assert kkt_gap(model.fit(put(X[:99]), y[:99]), X[:99], y[:99]) <= 2 * model.tol


@pytest.mark.parametrize("name", ["NuSVC", "NuSVR", "OneClassSVM"])
def test_a_pilot_fit_gives_the_nu_forms_a_better_start(put, monkeypatch, name):
    X, y = task(name, 600)
    y = y + np.random.default_rng(0).normal(0, 3, 600) if name == "NuSVR" else y
    model, steps = getattr(gpusvm, name)(gamma=0.03), []
    for size in 10**9, 300:
        monkeypatch.setattr(svm, "PILOT_FROM", size)
        steps.append(np.sum(to_host(model.fit(put(X), y).n_iter_)))
        assert kkt_gap(model, X, y) <= 2 * model.tol
    assert steps[1] < steps[0]


def test_infinite_cost_is_a_hard_margin(put):
    X, y = blobs(80, separation=8)
    model = SVC(C=np.inf, kernel="linear", tol=1e-6).fit(put(X), y)
    assert (outputs(model, put(X)) * (2 * y - 1)).min() == pytest.approx(1, abs=1e-5)
    tube = SVR(C=np.inf, gamma=1.0).fit(put(X), X[:, 0])
    assert np.abs(outputs(tube, put(X)) - X[:, 0]).max() <= 0.1 + 2e-3


def test_a_narrow_margin_is_solved_closely_enough_to_divide_by():
    X, y = blobs(80, separation=0.5)
    ours = NuSVC(nu=0.2, gamma=0.1).fit(X, y)
    exact = sklearn.svm.NuSVC(nu=0.2, gamma=0.1, tol=1e-8).fit(X, y)
    assert np.abs(exact.dual_coef_).max() > 300
    assert_allclose(ours.decision_function(X), exact.decision_function(X), atol=0.25)


@pytest.mark.parametrize("seed", range(8))
def test_a_vanishing_nu_is_a_hard_margin(seed):
    X, y = blobs(60, separation=1.5, seed=seed)
    exact = sklearn.svm.SVC(C=1e9, tol=1e-8).fit(X, y).decision_function(X)
    assert_allclose(NuSVC(nu=1e-9).fit(X, y).decision_function(X), exact, atol=0.02)


def test_a_negative_margin_turns_the_model_round_as_in_libsvm():
    X, y = np.array([[1.0], [2.0], [5.0], [6.0]]), np.array([0, 0, 1, 1])
    K = -X @ X.T
    ours, theirs = (
        kind(kernel="precomputed", nu=0.7).fit(K, y) for kind in (NuSVC, sklearn.svm.NuSVC)
    )
    assert_array_equal(ours.predict(K), y)
    assert_allclose(ours.decision_function(K), theirs.decision_function(K), atol=1e-5)


def test_a_lopsided_kernel_matrix_is_given_up_early():
    K = np.random.default_rng(0).normal(size=(50, 50))
    with pytest.warns(ConvergenceWarning, match="symmetric"):
        model = SVC(kernel="precomputed").fit(K, np.arange(50) % 2)
    assert model.n_iter_ <= 200_000


def test_one_class_scores_differ_from_decisions_by_the_offset(put):
    X, y = task("OneClassSVM")
    ours, theirs = both("OneClassSVM", X, y, put, nu=0.2, tol=1e-7)
    assert_allclose(to_host(ours.score_samples(put(X))), theirs.score_samples(X), atol=1e-4)
    assert_allclose(to_host(ours.offset_), theirs.offset_, atol=1e-4, strict=True)
    assert np.mean(to_host(OneClassSVM(nu=0.2).fit_predict(put(X))) < 0) == pytest.approx(
        0.2, abs=0.05
    )


def test_probabilities_are_as_good_as_libsvms(put):
    (X, y), (Z, truth) = blobs(400, 4), blobs(600, 4, seed=1)
    model = SVC(probability=True).fit(put(X), y)
    found = to_host(model.predict_proba(put(Z)))
    libsvm = pytest.importorskip("libsvm.svmutil")
    theirs = libsvm.svm_train(y, X, f"-q -b 1 -g {1 / (4 * X.var())}")
    expected = np.array(libsvm.svm_predict(truth, Z, theirs, "-q -b 1")[2])

    # The two draw different folds.
    assert np.abs(found - expected).mean() < 0.02
    loss, reference = (-np.log(p[np.arange(600), truth]).mean() for p in (found, expected))
    assert loss < reference + 0.02
    assert_allclose(to_host(model.predict_log_proba(put(Z))), np.log(found))
    assert model.probA_.shape == model.probB_.shape == (6,)
