"""LSSVMClassifier and LSSVMRegressor as their users meet them."""

import pickle
import signal
import threading
import tracemalloc
import warnings
from fractions import Fraction

import numpy as np
import pytest
import scipy.sparse
from helpers import blobs, kernel_oracle, load_shared, to_host
from lssvm_oracle import KERNELS, RBF, predictions, problem, residual, signs, with_costs
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.linear_model import LinearRegression
from sklearn.metrics import log_loss
from sklearn.utils.estimator_checks import parametrize_with_checks

from gpusvm import LSSVMClassifier, LSSVMRegressor


def expected_failures(estimator):
    failures = {"check_array_api_same_namespace": "a model predicts on any backend, on purpose"}
    repeats = [f"check_sample_weight_equivalence_on_{each}_data" for each in ("dense", "sparse")]
    if getattr(estimator, "probability", False):
        failures["check_classifiers_train"] = "the likeliest class may differ from the prediction"
        failures |= dict.fromkeys(repeats, "a row is left out with all of its weight")
    if estimator.kernel == "rbf" and estimator.gamma == "scale":
        failures |= dict.fromkeys(repeats, "as in scikit-learn, gamma='scale' ignores weights")
    if estimator.kernel == "precomputed":
        failures["check_estimators_nan_inf"] = "its matrix is refused first for not being square"
    return failures


@parametrize_with_checks(
    [
        LSSVMClassifier(),
        LSSVMClassifier(kernel="linear", probability=True),
        LSSVMRegressor(gamma="auto"),
        LSSVMRegressor(kernel="precomputed"),
    ],
    expected_failed_checks=expected_failures,
)
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("classes", [2, 3])
def test_classes_are_regressed_on_signs(put, classes, dtype):
    X, y = blobs(67, classes)
    X, labels = X.astype(dtype), np.array(["z", "b", "m"])[y]
    expected = predictions(X, signs(labels), 1.0, X[:20] + 1, RBF)
    Z = put(X[:20] + 1)

    model = LSSVMClassifier(**RBF).fit(put(X), labels)
    values = model.decision_function(Z)

    assert type(values) is type(model.dual_coef_) is type(Z) and values.dtype == Z.dtype
    assert_allclose(
        to_host(values), expected.squeeze(), atol=2e-5 if dtype == np.float32 else 1e-10
    )
    winners = expected.argmax(axis=1) if classes > 2 else (expected[:, 0] > 0) * 1
    assert_array_equal(model.predict(Z), np.unique(labels)[winners])


def test_rbf_learns_the_rings_and_a_line_does_not(put):
    (X, y), (Z, t) = load_shared("testSetRBF"), load_shared("testSetRBF2")
    rbf, line = (LSSVMClassifier(kernel=name).fit(put(X), put(y)) for name in ("rbf", "linear"))
    assert rbf.score(put(Z), t) >= 0.9
    assert line.score(put(Z), t) <= 0.6


@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
def test_predictions_have_the_targets_shape(put, shape):
    X, Y, _ = problem(outputs=1)
    y = Y.reshape(shape)
    model = LSSVMRegressor(leave_one_out=True, **RBF).fit(put(X), put(y))
    assert model.predict(put(X)).shape == model.loo_residuals_.shape == y.shape


def test_weights_count_as_repeats_and_multiply_class_weights(put):
    X, y = blobs(45, 3)
    weight, factors = np.arange(45) // 3 % 3, np.array([1, 2, 1])
    repeats = np.repeat(np.arange(45), weight * factors[y])

    model = LSSVMClassifier(class_weight={1: 2}, **RBF).fit(put(X), y, put(weight))

    expected = predictions(X[repeats], signs(y[repeats]), 1.0, X, RBF)
    assert_allclose(to_host(model.decision_function(put(X))), expected, atol=1e-10)
    assert_array_equal(to_host(model.support_), np.flatnonzero(weight))
    assert_array_equal(to_host(model.support_vectors_), X[weight > 0])


@pytest.mark.parametrize("n_centers", [None, 12])
@pytest.mark.parametrize("given", ["precomputed", "callable"])
def test_a_given_kernel_matches_the_named_one(put, given, n_centers):
    X, y = blobs(50, 3)
    weight, Z = np.arange(50) % 4, X[:9] + 0.5
    shapes = []

    def function(A, B):
        shapes.append((A.shape[0], B.shape[0]))
        return put(kernel_oracle(A, B, **RBF))

    params = {"n_centers": n_centers, "probability": True}
    named = LSSVMClassifier(**params, **RBF).fit(X, y, weight)
    if given == "callable":
        model, rows = LSSVMClassifier(kernel=function, **params).fit(put(X), y, weight), put(Z)
    else:
        model = LSSVMClassifier(kernel=given, **params).fit(function(X, X), y, weight)
        rows = function(Z, X)

    assert_allclose(to_host(model.decision_function(rows)), named.decision_function(Z), atol=1e-8)
    assert_allclose(to_host(model.predict_proba(rows)), named.predict_proba(Z), atol=1e-6)
    assert ((50, 50) in shapes) == (given == "precomputed" or not n_centers)


@pytest.mark.parametrize("params", [{}, {"solver": "cg"}, {"n_centers": 40}, {"kernel": "linear"}])
@pytest.mark.parametrize("classes", [2, 3])
def test_probabilities_come_from_held_out_values(params, classes):
    """Most of these models fit their training rows perfectly, which would calibrate badly."""
    (X, y), (Z, t) = blobs(300, classes), blobs(2000, classes, seed=1)
    best = np.exp(1.5 * Z[:, :classes])

    model = LSSVMClassifier(C=20, gamma=1.0, probability=True, **params).fit(X, y)

    probabilities = model.predict_proba(Z)
    assert_allclose(probabilities.sum(axis=1), 1)
    least = log_loss(t, best / best.sum(axis=1, keepdims=True))
    assert log_loss(t, probabilities) < (least + np.log(classes)) / 2 + 0.03


def test_a_class_without_weight_is_never_likely(put):
    X, y = blobs(60, 3)
    model = LSSVMClassifier(probability=True, class_weight={2: 0}, **RBF).fit(put(X), y)
    assert to_host(model.predict_proba(put(X)))[:, 2].max() < 1e-9
    assert 2 not in to_host(model.predict(put(X)))


def test_probabilities_need_to_be_asked_for():
    model = LSSVMClassifier().fit(*blobs())
    assert not hasattr(model, "predict_proba")
    with pytest.raises(NotFittedError, match="probability=False"):
        model.set_params(probability=True).predict_proba(blobs()[0])


@pytest.mark.parametrize("params", [RBF, {"kernel": "linear"}, {"n_centers": 9, **RBF}])
def test_a_pickle_holds_host_arrays_and_predicts_anywhere(put, params):
    X, y = blobs()
    model = LSSVMClassifier(leave_one_out=True, probability=True, **params).fit(put(X), put(y))
    expected = to_host(model.predict_proba(put(X)))

    stored = pickle.dumps(model)

    assert b"cupy" not in stored and b"array_api_strict" not in stored
    assert type(pickle.loads(stored).dual_coef_) is np.ndarray
    assert_allclose(pickle.loads(stored).predict_proba(X), expected, atol=1e-9)


def test_the_model_does_not_share_the_callers_rows(put):
    X, y = blobs()
    rows = put(X.copy())
    model = LSSVMClassifier(**RBF).fit(rows, y)
    rows[...] = 0.0
    assert_allclose(model.decision_function(X), predictions(X, signs(y), 1.0, X, RBF)[:, 0])


@pytest.mark.parametrize("params", [{"n_centers": 50}, {"kernel": "linear"}])
def test_a_memory_map_is_read_in_chunks(tmp_path, monkeypatch, params):
    from gpusvm.backends import backend_of

    pixels = np.random.default_rng(0).integers(0, 256, (20_000, 100), np.uint8)
    y = pixels[:, 0] > pixels[:, 1]
    np.save(tmp_path / "pixels.npy", pixels)
    whole = LSSVMClassifier(**params).fit(pixels, y)
    frugal = with_costs(
        LSSVMClassifier, backend_of(pixels).linalg.costs._replace(workspace=1 << 24)
    )
    monkeypatch.setattr(backend_of(pixels), "chunk_bytes", 1 << 19)

    tracemalloc.start()
    model = frugal(**params).fit(np.load(tmp_path / "pixels.npy", mmap_mode="r"), y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert peak < 8 * pixels.size / 2
    assert_allclose(model.decision_function(pixels), whole.decision_function(pixels), atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("params", [{}, {"n_centers": 20}, {"kernel": "linear"}])
def test_host_rows_can_be_fitted_on_the_card(params):
    if not pytest.importorskip("cupy").cuda.is_available():
        pytest.skip("no CUDA device")
    X, y = blobs(150)
    card, host = (LSSVMClassifier(device=name, **params).fit(X, y) for name in ("cuda", "cpu"))
    assert type(card.dual_coef_) is np.ndarray
    assert_allclose(card.decision_function(X), host.decision_function(X), atol=1e-5)


@pytest.mark.parametrize(("solver", "share"), [("cholesky", 0.45), ("cg", 0.2)])
def test_large_fits_take_a_fraction_of_the_kernel_matrix(solver, share):
    X, y = blobs(3000, 2, 8)
    tracemalloc.start()
    model = LSSVMClassifier(solver=solver, **RBF).fit(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < share * 8 * 3000**2
    assert residual(model, kernel_oracle(X, X, **RBF), signs(y), 1.0) <= 2e-6


def test_auto_iterates_while_that_pays_and_otherwise_factors():
    X, y = blobs(4000, 2, 32)
    easy, hard = (LSSVMClassifier(C=C).fit(X, y) for C in (0.1, 300))
    assert (easy.solver_, hard.solver_) == ("stored_cg", "cholesky")
    for model in (easy, hard):
        again = LSSVMClassifier(C=model.C, solver=model.solver_).fit(X, y)
        assert_array_equal(again.dual_coef_, model.dual_coef_)


@pytest.mark.parametrize("params", [{"solver": "cholesky"}, {"solver": "cg"}, {"n_centers": 3000}])
def test_an_interrupt_ends_a_fit_and_keeps_the_earlier_model(params):
    X, y = blobs(12_000, 2, 8)
    model = LSSVMClassifier(C=1e5, **params).fit(X[:30], y[:30])
    before = model.decision_function(X[:30])
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(0.05, signal.raise_signal, [signal.SIGINT])
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            model.fit(X, y)
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, handler)
    assert_array_equal(model.decision_function(X[:30]), before)


@pytest.mark.parametrize("params", [{}, {"solver": "cg"}, {"n_centers": 5}, {"kernel": "linear"}])
def test_verbose_shows_the_plan_the_solver_and_its_residual(capsys, params):
    model = LSSVMClassifier(verbose=True, **params).fit(*blobs())
    shown = capsys.readouterr().err
    assert "LS-SVM, " in shown and " in float" in shown
    assert f"solver {model.solver_}, residual {model.residual_:.2e}" in shown


def test_dual_coefficients_that_cannot_give_the_weights_say_so():
    X, Y, _ = problem(300)
    model = LSSVMRegressor(kernel="linear").fit(X * 1e8, Y)

    for each in (model, pickle.loads(pickle.dumps(model))):
        with pytest.warns(ConvergenceWarning, match="need not give coef_"):
            recomputed = residual(each, 1e16 * X @ X.T, Y, 1.0)
        assert 1e-3 < recomputed < 10 * each.residual_
    assert_allclose(model.predict(X * 1e8), LinearRegression().fit(X, Y).predict(X), atol=1e-9)
    assert model.fit(X, Y).residual_ < 1e-10
    assert_allclose(model.dual_coef_ @ X, model.coef_, atol=1e-10)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"C": np.inf}, "'C'"),
        ({"C": 1e300}, "C times the positive weights"),
        ({"solver": "lu"}, "'solver'"),
        ({"n_centers": 0}, "'n_centers'"),
        ({"solver": "primal"}, "needs the linear kernel"),
        ({"solver": "cg", "n_centers": 5}, "has its own solver"),
        ({"solver": "cg", "leave_one_out": True}, "makes none"),
        ({"kernel": "poly", "degree": 900, "gamma": 10.0}, "overflow"),
        ({"class_weight": {0: 0, 1: 0}}, "positive weight"),
    ],
)
def test_impossible_requests_name_their_cause(params, message):
    model = LSSVMClassifier(**params)
    with pytest.raises(ValueError, match=message):
        model.fit(*blobs())
    with pytest.raises(NotFittedError):
        model.predict(blobs()[0])


def test_a_matrix_too_large_to_store_is_refused_at_once():
    X = np.random.default_rng(0).normal(size=(2_000_000, 1))
    with pytest.raises(MemoryError, match=r"2,000,000 rows needs .* TB.*n_centers"):
        LSSVMRegressor(solver="cholesky").fit(X, X[:, 0])


@pytest.mark.parametrize("seed", range(80))
def test_any_fit_is_converged_or_says_that_it_is_not(seed):
    rng = np.random.default_rng(seed)
    X, Y, weight = problem(rng.choice([1, 2, 7, 60, 300]), rng.choice([1, 3, 40]), seed=seed)
    X = X * 10.0 ** rng.integers(-2, 2) * (rng.random(X.shape) < rng.choice([0, 0.3, 1, 1]))
    X, weight = X.astype(rng.choice(["f4", "f8"])), weight ** rng.choice([0, 1, 8])
    kernel, C = KERNELS[rng.choice(list(KERNELS))], 10.0 ** rng.integers(-4, 6)
    solver = str(rng.choice(["cholesky", "cg", "stored_cg"]))
    if seed >= 60:
        kernel, solver = KERNELS["linear"], "primal"
    rows = scipy.sparse.csr_matrix(X) if seed % 3 == 0 else X

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = LSSVMRegressor(C=C, solver=solver, max_iter=500, **kernel).fit(rows, Y, weight)
        assert np.isfinite(model.dual_coef_).all()

    assert all(each.category is ConvergenceWarning for each in caught)
    assert np.isfinite(model.predict(rows)).all()
    if len(X) == 1:
        assert_allclose(model.predict(rows), Y, rtol=1e-6)
    elif not caught:
        assert residual(model, kernel_oracle(X, X, **kernel), Y, C * weight) <= 2e-6


@pytest.mark.parametrize("kernel", ["poly", "precomputed", "rbf"])
def test_a_fit_of_a_few_close_rows_warns_unless_exact_arithmetic_confirms_it(kernel):
    exact, confirmed = np.vectorize(Fraction, otypes=[object]), 0
    for seed in range(60):
        rng = np.random.default_rng(seed)
        n, degree, C = 2 + seed % 2, 2 + seed % 3, 10 ** rng.uniform(-1, 2)
        X = 10 ** rng.uniform(0, 3) + rng.normal(size=(n, 2)) * 10 ** rng.uniform(-5, 0)
        y, K = rng.normal(size=n), (exact(X) @ exact(X).T + 1) ** degree
        if kernel == "precomputed":
            K = exact(X := K.astype(float))
        elif kernel == "rbf":
            X, C = X - X[0], C * 1e10
            K = 1 + exact(np.expm1(-np.sum((X[:, None] - X) ** 2, axis=2)))
        model = LSSVMRegressor(kernel=kernel, degree=degree, gamma=1.0, coef0=1, C=C)
        with warnings.catch_warnings(record=True, action="always") as raised:
            a = exact(model.fit(X, y).dual_coef_.ravel())
        if not raised:
            left = exact(y) - K @ a - a / Fraction(C) - exact(model.intercept_)
            assert np.linalg.norm(left.astype(float)) <= 2e-6 * np.linalg.norm(y - y.mean())
            confirmed += 1
    assert 20 < confirmed < 60
