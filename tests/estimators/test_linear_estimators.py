"""LinearSVC, LinearSVR, LogisticRegression and l1_min_c, as users meet them."""

import inspect
import pickle
import signal
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sklearn.linear_model
import sklearn.svm
from helpers import blobs, to_host
from linear_oracle import liblinear, make_data, objective
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV
from sklearn.utils.estimator_checks import parametrize_with_checks

import gpusvm
from gpusvm import LinearSVC, LinearSVR, LogisticRegression, l1_min_c

# By LIBLINEAR's solver type.
MODELS = {
    0: LogisticRegression(solver="liblinear"),
    2: LinearSVC(),
    3: LinearSVC(loss="hinge"),
    4: LinearSVC(multi_class="crammer_singer"),
    5: LinearSVC(penalty="l1"),
    6: LogisticRegression(l1_ratio=1, solver="liblinear"),
    11: LinearSVR(loss="squared_epsilon_insensitive", epsilon=0.1),
    13: LinearSVR(epsilon=0.1),
}
each_model = pytest.mark.parametrize("solver", MODELS)


def make(solver, **parameters):
    return clone(MODELS[solver]).set_params(**parameters)


def counterpart(model):
    module = sklearn.linear_model if isinstance(model, LogisticRegression) else sklearn.svm
    return getattr(module, type(model).__name__)


def values(model, X):
    return getattr(model, "decision_function", model.predict)(X)


def objective_of(solver, model, X, y):
    coef, intercept = np.atleast_2d(to_host(model.coef_)), to_host(model.intercept_)
    return objective(solver, X, y, coef, intercept, C=model.C)


def expected_failures(estimator):
    return {"check_array_api_same_namespace": "a model predicts on any backend"}


# The checks compare weights with repeated rows to 1e-7, more than LinearSVR's default tol asks.
@parametrize_with_checks(
    [LinearSVC(), LinearSVR(tol=1e-10), LogisticRegression()],
    expected_failed_checks=expected_failures,
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("solver", [0, 2, 13])
def test_every_parameter_of_scikit_learn_is_accepted(solver):
    theirs = inspect.signature(counterpart(MODELS[solver])).parameters
    assert set(MODELS[solver].get_params()) >= set(theirs) - {"multi_class", "alpha"} | {"device"}


@pytest.mark.filterwarnings("ignore:(?s).*deprecated:FutureWarning")  # of the oracle's options
@each_model
def test_weighted_fits_match_scikit_learn(put, solver):
    X, y = make_data(solver, "two" if solver in (0, 6) else "three")
    weight = np.random.default_rng(0).uniform(0.2, 2, len(y))
    shared = {"C": 0.5, "intercept_scaling": 2, "tol": 1e-7, "max_iter": 100_000}
    if solver < 10:
        shared["class_weight"] = {0: 2.0, 1: 0.5}
    ours = make(solver, **shared)
    parameters = {k: v for k, v in ours.get_params().items() if k not in ("device", "n_jobs")}
    if solver in (0, 6):
        parameters["dual"] = False
        del parameters["penalty"]
        if counterpart(ours)().get_params().get("penalty") == "l2":  # before scikit-learn 1.8
            parameters["penalty"] = "l1" if parameters.pop("l1_ratio") else "l2"
    theirs = counterpart(ours)(**parameters | {"random_state": 0}).fit(X, y, sample_weight=weight)

    ours.fit(put(X), put(y), sample_weight=put(weight))

    assert type(ours.coef_) is type(put(X))
    assert ours.coef_.shape == theirs.coef_.shape
    assert ours.intercept_.shape == theirs.intercept_.shape
    assert np.shape(to_host(ours.n_iter_)) == np.shape(theirs.n_iter_)
    X = X + 0.01  # the optimum puts some training rows exactly between two classes
    for method in "decision_function", "predict_proba", "predict_log_proba", "predict":
        if hasattr(theirs, method):
            found = getattr(ours, method)(put(X))
            assert type(found) is type(put(X))
            assert_allclose(to_host(found), getattr(theirs, method)(X), atol=1e-3)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("solver", [0, 3, 5, 13])
def test_float32_rows_give_the_model_of_their_exact_values(put, solver, sparse):
    X, y = make_data(solver, "three")
    X = X.astype(np.float32)
    rows = put(scipy.sparse.csr_matrix(X) if sparse else X)
    model = make(solver, tol=1e-8)
    found = to_host(values(model.fit(rows, put(y.astype(np.float32).round())), rows))
    assert found.dtype == np.float32
    assert_allclose(found, values(model.fit(X.astype(float), y.round()), X), atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("sparse", [False, True])
@each_model
def test_a_cuda_fit_never_reads_x_on_the_host(solver, sparse, monkeypatch):
    cupy = pytest.importorskip("cupy")
    if not cupy.cuda.is_available():
        pytest.skip("no CUDA device")
    from gpusvm.backends import backend_of

    X, y = (np.concatenate([each, each]) for each in make_data(solver, "three"))
    backend = backend_of(cupy.zeros(1))
    rows, to_host_, sizes = (
        backend.asarray(scipy.sparse.csr_matrix(X) if sparse else X),
        backend.to_host,
        [],
    )
    monkeypatch.setattr(backend, "to_host", lambda A: sizes.append(np.prod(A.shape)) or to_host_(A))
    make(solver).fit(rows, y)
    assert 0 < max(sizes) < X.size / 4


@pytest.mark.gpu
@pytest.mark.parametrize("model", [LinearSVC(), LogisticRegression()], ids=repr)
def test_a_small_smooth_fit_takes_few_launches_and_waits(model):
    counted, cupy = pytest.importorskip("cudasim").count, pytest.importorskip("cupy")
    X, y = map(cupy.asarray, blobs(420, classes=7, features=12))
    with counted() as counts:
        model.fit(X, y)
    assert counts.launches + counts.array_ops <= 500
    assert counts.syncs <= 60


@each_model
def test_unscaled_columns_converge_under_default_settings(put, solver):
    X, y = make_data(solver, "three")
    X = (X + np.array([0, 0, 3, 50, 0])) * [1e-2, 1, 1e2, 1e3, 1e5]
    found = objective_of(solver, make(solver).fit(put(X), put(y)), X, y)
    tight = objective_of(solver, make(solver, tol=1e-10).fit(X, y), X, y)
    assert found <= tight * (1 + 1e-4)
    if solver != 4:
        assert found <= objective(solver, X, y, *liblinear(solver, X, y, "-e 1e-4")) * (1 + 1e-4)


@pytest.mark.parametrize("solver", [2, 3, 13])
def test_wide_rows_far_from_the_origin_reach_the_dual_optimum(solver):
    rng = np.random.default_rng(0)
    X, y = rng.normal(100, 1, (60, 400)), np.arange(60) % 2
    model = make(solver, C=1e3, fit_intercept=False, **({"epsilon": 0} if solver > 10 else {}))
    # So many columns fit every row exactly, and the shortest such weights bound the optimum.
    target = y if solver > 10 else 2 * y - 1
    shortest = np.linalg.lstsq(X, target)[0]
    coef = np.atleast_2d(model.fit(X, y).coef_)
    assert objective(solver, X, y, coef, 0, C=1e3, epsilon=0) <= shortest @ shortest / 2 * 1.0001


@pytest.mark.parametrize("solver", [5, 6])
def test_l1_on_wide_correlated_columns_meets_the_optimality_conditions(put, solver):
    rng = np.random.default_rng(0)
    X, y = rng.normal(30, 1, (30, 90)), np.arange(30) % 2
    model = make(solver, tol=1e-7, fit_intercept=False).fit(put(X), put(y))
    w, signs = to_host(model.coef_)[0], 2 * y - 1
    margins = signs * (X @ w)
    pull = 2 * np.maximum(1 - margins, 0) if solver == 5 else 1 / (1 + np.exp(margins))
    gradient = (signs * pull) @ X
    assert 0 < np.count_nonzero(w) <= 30
    assert_allclose(gradient[w != 0], np.sign(w[w != 0]), atol=1e-3)
    assert np.abs(gradient).max() < 1 + 1e-3


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("intercept", [{"fit_intercept": False}, {"intercept_scaling": 30}])
@pytest.mark.parametrize("solver, loss", [(5, "squared_hinge"), (6, "log")])
def test_the_model_is_zero_at_l1_min_c_and_not_above(put, solver, loss, intercept, classes):
    X, y = blobs(61, classes)
    C = l1_min_c(put(X), put(y), loss=loss, **intercept)
    assert_allclose(C, sklearn.svm.l1_min_c(X, y, loss=loss, **intercept), rtol=1e-12)
    for factor in 1, 1.0001:
        model = make(solver, C=C * factor, **intercept).fit(put(X), put(y))
        assert (to_host(model.coef_).any() or to_host(model.intercept_).any()) == (factor > 1)


@pytest.mark.parametrize(
    "model",
    [
        LinearSVC(penalty="l1", loss="hinge"),
        LinearSVC(penalty="l1", dual=True),
        LinearSVC(loss="hinge", dual=False),
        LinearSVR(dual=False),
        LogisticRegression(l1_ratio=1, dual=True, solver="liblinear"),
    ],
    ids=repr,
)
def test_an_unsupported_combination_lists_the_supported_ones(model):
    with pytest.raises(ValueError, match=r"Unsupported set of arguments.* Use .*penalty='l2'"):
        model.fit(*blobs())


@each_model
def test_max_iter_warns_and_leaves_a_usable_model(put, solver):
    X, y = make_data(solver, "three")
    with pytest.warns(ConvergenceWarning, match="max_iter=1") as seen:
        model = (
            make(solver, max_iter=1, tol=1e-9, epsilon=2.0)
            if solver > 10
            else make(solver, max_iter=1)
        )
        model.fit(put(X), put(y))
    assert seen[0].filename == __file__
    assert to_host(model.n_iter_).max() == 1
    assert np.isfinite(to_host(values(model, put(X)))).all()


@each_model
def test_degenerate_problems_are_solved_without_a_warning(solver):
    X, y = blobs(12, classes=3)
    for rows, parameters in [
        (np.zeros_like(X), {"fit_intercept": False}),
        (scipy.sparse.csr_array((12, 300)), {}),
        (np.ones_like(X), {}),
        (X * 1e-200, {}),
        (X, {"tol": 1e-20}),
        (X, {"C": 1e-30}),
        (X[:, :1], {"C": 1e10}),
    ]:
        model = make(solver, **parameters).fit(rows, y)
        at_zero = objective(solver, rows, y, 0 * np.atleast_2d(model.coef_), 0, C=model.C)
        assert objective_of(solver, model, rows, y) <= at_zero * (1 + 1e-4)


@each_model
def test_overflow_is_refused_by_name(put, solver):
    X, y = blobs(12, classes=3)
    with pytest.raises(ValueError, match="overflows float64"):
        make(solver).fit(put(X * 1e200), put(y))


@pytest.mark.parametrize("solver", [0, 2, 3, 4, 5])
def test_a_class_without_weight_keeps_its_column_and_is_not_predicted(solver):
    X, y = blobs(90, classes=3, separation=3)
    model = make(solver).fit(X, y, sample_weight=y != 1)
    assert model.decision_function(X).shape == (90, 3)
    assert 1 not in model.predict(X[y != 1])
    with pytest.raises(ValueError, match="zero weight"):
        make(solver, class_weight={0: 0, 1: 1, 2: 0}).fit(X, y, sample_weight=y != 1)


def test_predictions_follow_edited_weights():
    X, y = blobs(classes=3)
    model = LinearSVC().fit(X, y)
    for rows in X, X.astype(np.float32):
        model.decision_function(rows)
        model.coef_[:, 0] += 1
        assert_allclose(values(model, rows), X @ model.coef_.T + model.intercept_, atol=1e-5)
        model.intercept_ = np.arange(3.0)
        assert_allclose(values(model, rows), X @ model.coef_.T + np.arange(3), atol=1e-5)


def assert_edits_in_place_count(X, y):
    model = LinearSVC().fit(X, y)
    model.decision_function(X)
    model.coef_[...] = 0
    model.intercept_[1] = 9
    expected = np.broadcast_to(to_host(model.intercept_), (len(y), 3))
    assert_allclose(to_host(model.decision_function(X)), expected, rtol=1e-6)
    assert not pickle.loads(pickle.dumps(model)).coef_.any()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_edits_in_place_count_on_every_backend(put, dtype):
    X, y = blobs(classes=3)
    assert_edits_in_place_count(put(X.astype(dtype)), y)


def test_edits_in_place_count_for_tensors():
    X, y = blobs(classes=3)
    assert_edits_in_place_count(pytest.importorskip("torch").asarray(X), y)


def test_edits_in_place_count_for_sparsified_weights():
    X, y = blobs(classes=3)
    model = LinearSVC().fit(X, y).sparsify()
    model.predict(X)
    model.coef_.data[:] = 0
    assert_allclose(model.decision_function(X), np.broadcast_to(model.intercept_, (len(y), 3)))


def test_sparsify_shrinks_the_pickle_and_changes_no_value(put):
    X, y = make_data(5, "wide")
    model = make(5).fit(put(X), put(y))
    expected, size = to_host(values(model, put(X))), len(pickle.dumps(model))
    assert scipy.sparse.issparse(model.sparsify().coef_)
    assert_allclose(to_host(values(model, put(X))), expected)
    assert len(pickle.dumps(model)) < size / 2
    assert_allclose(values(pickle.loads(pickle.dumps(model)), X), expected)
    assert type(model.densify().coef_) is type(put(X))


def test_log_probabilities_stay_finite_far_from_the_boundary(put):
    X, y = blobs(classes=3)
    model = make(0).fit(X, y)
    logs = -np.logaddexp(0, -model.decision_function(X * 1e4))
    expected = logs - np.logaddexp.reduce(logs, axis=1, keepdims=True)
    assert_allclose(to_host(model.predict_log_proba(put(X * 1e4))), expected, atol=1e-9)


@pytest.mark.parametrize("solver", [2, 3, 4, 5])
def test_a_seed_repeats_from_any_thread_and_no_global_state_is_used(solver):
    X, y = make_data(solver, "wide")
    state = np.random.get_state()[1:3]
    with ThreadPoolExecutor(3) as pool:
        fits = list(
            pool.map(lambda seed: make(solver, random_state=seed).fit(X, y), [1, 1, 2, None])
        )
    assert_array_equal(fits[0].coef_, fits[1].coef_)
    assert (fits[0].coef_ != fits[2].coef_).any()
    assert np.random.get_state()[2] == state[1]
    assert_array_equal(np.random.get_state()[1], state[0])


def test_verbose_shows_the_objective(capsys):
    LinearSVC(verbose=1).fit(*blobs())
    assert "objective" in capsys.readouterr().err


@pytest.mark.parametrize("solver", [3, 4, 5])
def test_an_interrupt_leaves_the_earlier_model(solver):
    rng = np.random.default_rng(0)
    X, y = rng.normal(3, 1, (1500, 1200)), rng.integers(3, size=1500)
    model = make(solver).fit(X[:9, :4], np.arange(9) % 3)
    before = model.coef_.copy()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(0.1, signal.raise_signal, [signal.SIGINT])
    try:
        with pytest.raises(KeyboardInterrupt), warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)
            timer.start()
            model.set_params(C=1e6, tol=1e-12).fit(X, y)
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, previous)
    assert_array_equal(model.coef_, before)


@pytest.mark.parametrize("solver", [0, 3, 5, 13])
def test_the_search_scores_as_a_plain_grid_search_does(put, solver):
    X, y = make_data(solver, "three")
    model, grid = make(solver, tol=1e-8), {"C": [1.0, 0.01, 10.0]}
    expected = GridSearchCV(model, grid, cv=2).fit(X, y)
    found = gpusvm.SVMSearchCV(model, grid, cv=2).fit(put(X), put(y))
    scores = (search.cv_results_["mean_test_score"] for search in (found, expected))
    assert_allclose(*scores, atol=1e-5)


def test_the_path_along_c_takes_fewer_steps_than_cold_fits():
    X, y = blobs(200, features=8)
    frame, rows = pd.DataFrame(X, columns=list("abcdefgh")), np.arange(200)
    candidates = [{"C": C} for C in 2.0 ** np.arange(4, -4, -1)]
    path = list(LogisticRegression()._fit_path(frame, y, None, [(rows, rows)], candidates))
    cold = [LogisticRegression(**each).fit(X, y) for each in candidates]
    assert sum(fit.n_iter_[0] for *_, fit in path) < sum(fit.n_iter_[0] for fit in cold)
    for index, _, fit in path:
        assert_allclose(fit.decision_function(frame), cold[index].decision_function(X), atol=0.01)


@pytest.mark.parametrize(
    "options", [{}, {"penalty": "l1"}, {"loss": "hinge"}, {"multi_class": "crammer_singer"}]
)
def test_empty_columns_change_no_weight(put, options):
    X, y = blobs(40, classes=3)
    narrow = scipy.sparse.csr_matrix(X)
    columns = np.arange(X.shape[1]) * 30_000 + 7
    parts = narrow.data, columns[narrow.indices], narrow.indptr
    wide = scipy.sparse.csr_matrix(parts, shape=(40, 200_000))
    expected = np.zeros((3, 200_000))
    expected[:, columns] = LinearSVC(**options).fit(narrow, y).coef_
    assert_allclose(to_host(LinearSVC(**options).fit(put(wide), y).coef_), expected, atol=1e-3)


def test_weights_that_cannot_fit_in_memory_are_refused():
    X = scipy.sparse.eye(500, 2**31 - 1, format="csr")
    with pytest.raises(MemoryError, match="A model of 536,870,911,750 weights"):
        LinearSVC().fit(X, np.arange(500) % 250)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("n_rows", [1, 30])
@pytest.mark.parametrize("layout", [np.asarray, scipy.sparse.csr_matrix])
def test_predictions_follow_edits_among_many_weights(layout, n_rows, dtype):
    X = np.random.default_rng(0).normal(size=(30, 6000)).astype(dtype)
    model = LinearSVC().fit(X, np.arange(30) % 3)
    for _ in range(2):
        values = model.decision_function(layout(X[:n_rows]))
        assert values.dtype == dtype
        assert_allclose(values, X[:n_rows] @ model.coef_.T + model.intercept_, atol=1e-4)
        model.coef_[1, :3000] *= -2
        model.intercept_ += 1
