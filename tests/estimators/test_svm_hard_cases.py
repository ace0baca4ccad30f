"""Inputs on which SVM libraries are known to hang, crash or be silently wrong."""

import gc
import re
import signal
import threading
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse
import sklearn.svm
from helpers import blobs, kernel_oracle, to_host
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from svm_oracles import NAMES, kkt_gap, outputs

import gpusvm
from gpusvm import SVC, SVR, NuSVC, NuSVR, OneClassSVM
from gpusvm.backends import cpu_backend
from gpusvm.training.forms import pair_groups


def warned(model, *data):
    """Fit, and tell whether there was a ConvergenceWarning."""
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always", ConvergenceWarning)
        model.fit(*data)
    assert model.fit_status_ == bool(seen)
    return bool(seen)


def noisy_halves(n, scales):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, len(scales)))
    return X * scales, (X[:, 0] + rng.normal(size=n) > 0).astype(int)


@pytest.mark.parametrize(
    ("scales", "parameters"),
    [
        ([1, 1e2, 1e4], {"kernel": "linear"}),
        ([1, 1], {"kernel": "linear", "C": 1e10}),
        ([1, 30], {"kernel": "poly", "degree": 2, "coef0": 1.0}),
    ],
)
def test_ill_conditioned_problems_end_solved(put, scales, parameters):
    X, y = noisy_halves(70, scales)
    model = SVC(gamma=1.0, **parameters)
    assert not warned(model, put(X), y)
    assert kkt_gap(model, X, y) <= 2 * model.tol


def test_astronomical_kernel_values_end_with_a_word(put):
    X, y = noisy_halves(24, [1, 1, 1])
    model = SVC(kernel="poly", degree=7, gamma=2000.0)
    assert warned(model, put(X + 5), y) or model.score(put(X + 5), y) > 0.9
    with pytest.raises(ValueError, match="overflow"):
        model.set_params(degree=90).fit(put(X + 5), y)


def test_a_tolerance_below_rounding_ends_at_the_optimum(put):
    X, _ = blobs(70)
    model = SVR(C=10, gamma=0.3, tol=1e-20)
    with pytest.warns(ConvergenceWarning, match="raise tol"):
        model.fit(put(X), X[:, 0])
    assert kkt_gap(model, X, X[:, 0]) < 1e-9


def test_a_gap_that_rounding_hides_is_reported_with_its_uncertainty():
    X, y = noisy_halves(300, [1, 1])
    with pytest.warns(ConvergenceWarning, match="float64's rounding") as seen:
        SVC(kernel="linear", C=1e12).fit(X, y)
    gap, error = map(float, re.findall(r"(?:gap of|uncertain by) (\S+),", str(seen[0].message)))
    assert gap + error > 2e-3


@pytest.mark.parametrize("name", NAMES)
def test_a_capped_fit_warns_and_can_predict(put, name):
    X, y = blobs(300, separation=0.3)
    with pytest.warns(ConvergenceWarning, match="max_iter=3"):
        model = getattr(gpusvm, name)(max_iter=3).fit(put(X), y)
    assert model.fit_status_ == 1 and np.all(to_host(model.n_iter_) == 3)
    assert np.isfinite(outputs(model, put(X))).all()


def test_an_interrupt_ends_a_fit_and_keeps_the_earlier_model():
    X, y = noisy_halves(4000, [1e3] * 5)
    model = SVC().fit(X[:30], y[:30])
    before = model.decision_function(X[:30])
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(0.05, signal.raise_signal, [signal.SIGINT])
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            model.set_params(C=1e6, gamma=1e-7, tol=1e-9).fit(X, y)
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, handler)
    assert_array_equal(model.decision_function(X[:30]), before)


def test_verbose_shows_the_gap_and_the_support_vectors(put, capsys):
    X, y = blobs()
    model = SVC(verbose=True).fit(put(X), y)
    shown = capsys.readouterr().err
    assert shown.count("SMO plan") == 1
    assert "gap" in shown and f"support vectors {model.support_.shape[0]}" in shown


@pytest.mark.parametrize(("dtype", "shift"), [(np.float32, 2.0**13), (np.float64, 2.0**27)])
@pytest.mark.parametrize("name", ["SVC", "SVR"])
def test_rbf_models_do_not_feel_the_origin(put, name, dtype, shift):
    X, y = blobs(300)
    X = np.round(X * 32) / 32
    near, far = (put(rows, dtype=dtype) for rows in (X, X + shift))
    make = getattr(gpusvm, name)
    expected = outputs(make(gamma=0.3).fit(near, y), near)
    assert_allclose(outputs(make(gamma=0.3).fit(far, y), far), expected, atol=5e-3)


def test_a_shifted_target_moves_the_intercept_alone(put):
    X, _ = blobs()
    rows, target = put(X, dtype=np.float32), np.cos(X[:, 1])
    shifted = outputs(SVR().fit(rows, target + 1e9), rows)
    assert_allclose(shifted - 1e9, outputs(SVR().fit(rows, target), rows), atol=3e-3)


def test_huge_coefficients_are_scored_in_float64(put):
    X, y = blobs(60, separation=0.5)
    X = X.astype(np.float32)
    model = SVC(C=1e9, gamma=0.001).fit(put(X), y)
    coef, vectors = to_host(model.dual_coef_)[0], to_host(model.support_vectors_)
    assert np.abs(coef).sum() > 1e8
    exact = kernel_oracle(X, vectors, gamma=0.001) @ coef + to_host(model.intercept_)
    assert_allclose(outputs(model, put(X)), exact.astype(np.float32), atol=1e-3, strict=True)


@pytest.mark.parametrize("C", [1.0, 1e6])
def test_rows_that_carry_both_labels_cancel(put, C):
    X = np.tile(blobs(12)[0], (2, 1))
    model = SVC(C=C).fit(put(X), np.arange(24) // 12)
    assert_allclose(np.abs(to_host(model.dual_coef_)), C, rtol=1e-6)
    assert np.ptp(outputs(model, put(X))) < 1e-4


def test_a_model_without_support_vectors_predicts_its_intercept(put):
    X, _ = blobs()
    for kernel in "rbf", "linear":
        model = SVR(kernel=kernel).fit(put(X), np.full(60, 7.0))
        assert model.dual_coef_.shape == (1, 0)
        assert_allclose(outputs(model, put(X)), 7.0)


def test_an_infeasible_nu_is_refused_by_name_before_any_kernel_value():
    labels = np.where(np.arange(100) < 10, "spam", "ham")
    message = r"'ham' \(90 rows\) and 'spam' \(10 rows\).*nu <= 0.2,"
    with pytest.raises(ValueError, match=message):
        NuSVC(nu=0.6, kernel=lambda A, B: pytest.fail("called")).fit(blobs(100)[0], labels)
    assert NuSVC(nu=0.2).fit(blobs(100)[0], labels).n_support_[1] == 10


@pytest.mark.parametrize("name", ["NuSVC", "NuSVR", "OneClassSVM"])
def test_nu_may_be_one(put, name):
    X, y = blobs()
    model = getattr(gpusvm, name)(nu=1.0).fit(put(X), y)
    assert np.isfinite(outputs(model, put(X))).all()


def test_nu_svc_without_a_margin_says_so(put):
    X = np.tile(blobs(12)[0], (2, 1))
    with pytest.warns(ConvergenceWarning, match="Raise nu"):
        model = NuSVC().fit(put(X), np.arange(24) // 12)
    assert np.isfinite(outputs(model, put(X))).all()


def test_one_class_with_a_tiny_nu_keeps_its_rows(put):
    X = np.random.default_rng(1).uniform(size=(300, 3))
    assert np.mean(to_host(OneClassSVM(nu=1e-7).fit(put(X)).predict(put(X))) < 0) < 0.1


def test_one_class_calls_only_negative_values_outliers(put):
    X = put(np.ones((8, 2)))
    model = OneClassSVM(gamma=1.0).fit(X)
    assert_array_equal(to_host(model.predict(X)), np.where(outputs(model, X) < 0, -1, 1))


@pytest.mark.parametrize("name", NAMES)
def test_weights_count_as_copies(put, name):
    X, y = blobs(70, 3)
    copies = np.random.default_rng(2).integers(-1, 4, 70)
    make, counts = getattr(gpusvm, name), np.maximum(copies, 0)
    weighted = make(gamma=0.3, tol=1e-7).fit(put(X), y, put(copies))
    repeated = make(gamma=0.3, tol=1e-7).fit(put(X.repeat(counts, 0)), y.repeat(counts))
    assert_allclose(outputs(weighted, put(X)), outputs(repeated, put(X)), atol=1e-4)
    support = to_host(weighted.support_)
    assert (copies[support] > 0).all()
    assert_array_equal(to_host(weighted.support_vectors_), X[support])


@pytest.mark.parametrize("name", ["SVC", "NuSVC"])
@pytest.mark.parametrize("gone", [0, 1, 2])
def test_a_class_without_weight_keeps_its_column_and_never_wins(put, name, gone):
    X, y = blobs(75, 3)
    make, kept = getattr(gpusvm, name), y != gone
    model = make(gamma=0.3, probability=True).fit(put(X), y, 1.0 * kept)
    without = make(gamma=0.3).fit(put(X[kept]), y[kept])
    assert_array_equal(to_host(model.predict(put(X))), to_host(without.predict(put(X))))
    assert outputs(model, put(X)).shape == (75, 3)
    assert to_host(model.predict_proba(put(X)))[:, gone].max() < 1e-3


@pytest.mark.parametrize("name", ["SVC", "NuSVC"])
def test_class_weights_are_row_weights(put, name):
    X, y = blobs(90, 3)
    make, factors = getattr(gpusvm, name), np.array([0.7, 1.4, 1.0])
    by_class = make(class_weight=dict(enumerate(factors))).fit(put(X), y)
    assert_array_equal(
        outputs(by_class, put(X)), outputs(make().fit(put(X), y, factors[y]), put(X))
    )
    assert_array_equal(to_host(by_class.class_weight_), factors)


@pytest.mark.parametrize(
    ("model", "weight", "message"),
    [
        (SVC(), [0.0] * 6, "zero"),
        (SVR(), [np.nan, 1, 1, 1, 1, 1], "NaN"),
        (OneClassSVM(), [np.inf, 1, 1, 1, 1, 1], "infinity"),
        (SVC(), [1, 0, 1, 0, 1, 0], "same class"),
        (SVC(class_weight={0: 0, 1: 1}), None, "same class"),
        (NuSVR(C=np.inf), None, "finite C"),
        (SVC(C=0), None, "'C' parameter"),
        (NuSVC(nu=1.5), None, "'nu' parameter"),
        (SVR(kernel="cubic"), None, "'kernel' parameter"),
        (SVR(kernel=lambda A, B: A), None, r"shape \(6, 4\) for 6 and 6"),
        (SVC(kernel=lambda A, B: np.full((6, 6), np.nan)), None, "NaN"),
    ],
)
def test_what_cannot_be_trained_is_refused_by_cause(model, weight, message):
    X, y = blobs(6)
    with pytest.raises(ValueError, match=message):
        model.fit(X, y, weight)
    with pytest.raises(NotFittedError):
        model.predict(X)
    assert not hasattr(model, "dual_coef_")


def test_too_many_classes_for_memory_are_refused_with_the_size():
    y = np.arange(400_000) // 2
    with warnings.catch_warnings(), pytest.raises(MemoryError, match=r"200,000 classes.*use SVR"):
        warnings.simplefilter("ignore", UserWarning)
        SVC().fit(y[:, None], y)


@pytest.mark.parametrize("per_class", [1, 2, 5, 6])
def test_probabilities_on_tiny_data_are_not_reversed(put, per_class):
    X, y = np.eye(2 * per_class), np.arange(2 * per_class) // per_class
    found = to_host(SVC(probability=True).fit(put(X), y).predict_proba(put(X)))
    assert (found[np.arange(len(y)), y] >= 0.5 - 1e-9).all()


@pytest.mark.parametrize("name", ["SVC", "NuSVC"])
def test_asking_for_probabilities_leaves_the_classifier_alone(put, name):
    X, y = blobs(420, 3, separation=1.2)
    y[:40] = 0
    plain, calibrated = (
        getattr(gpusvm, name)(gamma=0.5, probability=p).fit(put(X), y) for p in (False, True)
    )
    assert_allclose(outputs(calibrated, put(X)), outputs(plain, put(X)), atol=1e-12)
    assert_array_equal(to_host(calibrated.predict(put(X))), to_host(plain.predict(put(X))))


def test_string_labels_are_sorted_beside_any_rows(put):
    X, y = blobs(90, 3, separation=7)
    labels = np.array(["pear", "apple", "fig"])[y]
    model = SVC(probability=True).fit(put(X), labels)
    assert model.classes_.tolist() == ["apple", "fig", "pear"]
    assert_array_equal(model.predict(put(X)), labels)
    assert_array_equal(model.classes_[to_host(model.predict_proba(put(X))).argmax(1)], labels)


def test_broken_ties_follow_the_decision_values(put):
    (X, y), Z = blobs(120, 5, separation=0.2), put(blobs(400, seed=1)[0])
    model = SVC(break_ties=True).fit(put(X), y)
    broken = to_host(model.predict(Z))
    assert_array_equal(broken, outputs(model, Z).argmax(1))
    assert (broken != to_host(model.set_params(break_ties=False).predict(Z))).any()


def test_untidy_sparse_rows_are_read_as_they_sum_and_left_as_they_are():
    X, y = blobs()
    halves = np.tile(X[:, ::-1] / 2, 2).ravel()
    untidy = scipy.sparse.csr_array((halves, np.tile([3, 2, 1, 0], 120), np.arange(61) * 8))
    untidy.indices, untidy.indptr = untidy.indices.astype(np.int64), untidy.indptr.astype(np.int64)
    assert_allclose(outputs(SVC().fit(untidy, y), untidy), outputs(SVC().fit(X, y), X), atol=1e-6)
    assert_array_equal(untidy.indices, np.tile([3, 2, 1, 0], 120))
    assert_array_equal(untidy.data, np.tile(X[:, ::-1] / 2, 2).ravel())


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_sparse_rows_need_no_memory_for_their_empty_columns(kernel):
    X, y = (np.concatenate([part] * 12) for part in blobs(100, 3))
    X, columns = X.astype(np.float32), [0, 7, 99, 2**31 - 2]
    wide = scipy.sparse.csr_matrix((X.ravel(), np.tile(columns, 1200), np.arange(1201) * 4))
    expected = SVC(kernel=kernel, gamma=0.3, tol=1e-6).fit(X, y)
    tracemalloc.start()
    try:
        model = SVC(kernel=kernel, gamma=0.3, tol=1e-6).fit(wide, y)
        values, weights = outputs(model, wide), getattr(model, "coef_", None)
        assert tracemalloc.get_traced_memory()[1] < 1e7
    finally:
        tracemalloc.stop()
    assert_allclose(values, outputs(expected, X), atol=2e-3)
    if kernel == "linear":
        assert_array_equal(weights.indices, np.tile(columns, 3))
        assert_allclose(weights.data, expected.coef_.ravel(), atol=1e-4)


@pytest.mark.parametrize("kernel", ["rbf", "linear", "precomputed"])
def test_devices_without_float64_train_on_the_host_and_predict_in_place(kernel):
    xp = pytest.importorskip("array_api_strict", minversion="2.6")
    X, y = blobs(90, 3)
    X = (X @ X.T if kernel == "precomputed" else X).astype(np.float32)
    rows = xp.asarray(X, device=xp.Device("no_float64"))
    model = SVC(kernel=kernel, probability=True).fit(rows, y)
    for method in model.predict, model.predict_proba, model.decision_function:
        assert method(rows).device == rows.device
        assert_allclose(to_host(method(rows)), method(X), atol=1e-3)


@pytest.mark.parametrize("weight", [1e-30, 1e6])
@pytest.mark.parametrize("name", ["SVC", "NuSVC"])
def test_the_unit_of_the_weights_is_free(name, weight):
    X, y = blobs(90, 3)
    make, cost = getattr(gpusvm, name), {"C": 1 / weight} if name == "SVC" else {}
    model = make(**cost).fit(X, y, np.full(90, weight))
    assert_allclose(outputs(model, X), outputs(make().fit(X, y), X), atol=0.01)


@pytest.mark.parametrize("name", NAMES)
def test_read_only_files_can_be_fitted(name, tmp_path):
    data = (*blobs(), np.linspace(1, 2, 60))
    for index, values in enumerate(data):
        np.save(tmp_path / f"{index}.npy", values)
    mapped = [np.load(tmp_path / f"{index}.npy", mmap_mode="r") for index in range(3)]
    make = getattr(gpusvm, name)
    assert_array_equal(outputs(make().fit(*mapped), mapped[0]), outputs(make().fit(*data), data[0]))


@pytest.mark.parametrize("kernel", ["poly", lambda A, B: A @ B.T], ids=["named", "callable"])
@pytest.mark.parametrize("name", ["SVC", "SVR"])
def test_a_model_is_independent_of_its_input_and_of_later_parameters(put, name, kernel):
    data = (*blobs(), np.linspace(1, 2, 60))
    given = [put(values.copy()) for values in data]
    model = getattr(gpusvm, name)(kernel=kernel).fit(*given)
    expected = outputs(getattr(gpusvm, name)(kernel=kernel).fit(*map(put, data)), put(data[0]))
    for values, original in zip(given, data, strict=True):
        assert_array_equal(to_host(values), original)
        values[...] = 0
    model.set_params(kernel="rbf", degree=5, gamma=9.0)
    assert_array_equal(outputs(model, put(data[0])), expected)


def test_threads_get_the_same_bits_and_leave_global_randomness_alone():
    X, y = blobs(400, 4, separation=0.8)
    state = np.random.get_state()[1:3]
    shared = SVC(probability=True).fit(X, y)

    def work(_):
        return shared.predict_proba(X), SVC(probability=True).fit(X, y).predict_proba(X)

    with ThreadPoolExecutor(4) as pool:
        results = np.array(list(pool.map(work, range(6))))
    assert (results == results[0, 0]).all()
    np.testing.assert_equal(np.random.get_state()[1:3], state)
    reseeded = SVC(probability=True, random_state=1).fit(X, y)
    assert (reseeded.probA_ != shared.probA_).all()


def test_memory_stays_flat_without_the_garbage_collector():
    X, y = blobs(600, 3)

    def held_after(n_fits):
        for _ in range(n_fits):
            SVC(probability=True).fit(X, y).predict_proba(X)
        return tracemalloc.get_traced_memory()[0]

    gc.disable()
    tracemalloc.start()
    try:
        settled = held_after(3)
        assert held_after(15) - settled < 2 * X.nbytes
    finally:
        tracemalloc.stop()
        gc.enable()


@pytest.mark.gpu
def test_a_gpus_memory_stays_flat():
    cupy = pytest.importorskip("cupy")
    if not cupy.cuda.is_available():
        pytest.skip("no CUDA device")
    X, y = blobs(300, 3)
    X, used = cupy.asarray(X), []
    for _ in range(4):
        SVC().fit(X, y).predict(X)
        used.append(cupy.get_default_memory_pool().used_bytes())
    assert used[-1] <= used[0]


@pytest.mark.filterwarnings("ignore:The number of unique classes")
@pytest.mark.parametrize("name", ["SVC", "NuSVC"])
@pytest.mark.parametrize("absent", [[], [0, 1, 2, 3, 4, 17, *range(32, 40)]])
def test_pairs_in_groups_give_the_same_model(monkeypatch, name, absent):
    rng = np.random.default_rng(0)
    y = np.arange(280) % 40
    X, weight = rng.normal(size=(40, 5))[y] + rng.normal(size=(280, 5)), ~np.isin(y, absent) * 1.0
    X[-40:] = X[:40]

    def fitted():
        model = getattr(gpusvm, name)(probability=True, random_state=0, warm_start=True)
        return model.fit(X, y, weight).set_params(tol=1e-5).fit(X, y, weight)

    expected = fitted()
    monkeypatch.setattr(cpu_backend(), "chunk_bytes", 64)
    assert len(pair_groups(np.bincount(y[weight > 0], minlength=40), 64)) > 3
    found = fitted()
    monkeypatch.undo()
    assert_allclose(found.dual_coef_, expected.dual_coef_, atol=1e-4)
    assert_allclose(found.intercept_, expected.intercept_, atol=1e-4)
    assert_allclose(found.predict_proba(X[:20]), expected.predict_proba(X[:20]), atol=1e-5)


def overlapping(n_rows, n_features, noise):
    rng = np.random.default_rng(1)
    X = rng.normal(size=(n_rows, n_features))
    return X, X[:, 0] + noise * rng.normal(size=n_rows) > 0


def test_nu_svc_gives_up_on_a_margin_that_sinks_with_the_gap():
    X, y = overlapping(2500, 3, 1.5)
    plain = NuSVC(max_iter=10**9)  # a cap switches the search off
    with pytest.warns(ConvergenceWarning, match="Raise nu"):
        model, _ = NuSVC().fit(X, y), plain.fit(X, y)
    assert model.fit_status_ == 0 and model.n_iter_ < 4 * plain.n_iter_


def test_nu_svc_finds_a_small_problems_margin_far_below_tol():
    X, y = overlapping(1000, 4, 1.0)
    model, exact = (NuSVC(nu=0.25, tol=tol, gamma=0.25).fit(X, y) for tol in (1e-3, 1e-10))
    assert kkt_gap(exact, X, y) < 2e-10 and np.abs(exact.dual_coef_).max() > 1e4
    assert_allclose(model.decision_function(X), exact.decision_function(X), 0.01, 0.02)


@pytest.mark.parametrize(("noise", "gamma"), [(1.5, 0.1), (0.3, 1e-4)])
def test_nu_svc_resolves_a_narrow_margin(put, noise, gamma):
    X, y = overlapping(150, 3, noise)
    reference = sklearn.svm.NuSVC(gamma=gamma, nu=0.45, tol=1e-9).fit(X, y)
    assert np.abs(reference.dual_coef_).max() > 30  # the inverse of the margin
    model = NuSVC(gamma=gamma, nu=0.45).fit(put(X), y)
    assert_allclose(outputs(model, put(X)), reference.decision_function(X), atol=0.05)
