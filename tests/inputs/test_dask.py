"""Dask arrays give what the same rows give in one place. test_cluster.py adds processes."""

import itertools
import pickle
import tracemalloc

import numpy as np
import pytest
import scipy.sparse
from helpers import blobs, require_cuda, to_device, to_host
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning, NotFittedError

import gpusvm
from gpusvm import (
    SVC,
    SVR,
    LinearSVC,
    LinearSVR,
    LogisticRegression,
    LSSVMClassifier,
    LSSVMRegressor,
    OneClassSVM,
    SVMSearchCV,
)

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")

X, CODES = blobs(240, classes=3)
NAMES = np.array(["ant", "bee", "cicada"])[CODES]
TARGETS = np.sin(X[:, 0]) + X[:, 1]
WEIGHTS = np.random.default_rng(1).integers(0, 4, len(X)).astype(float)
HEIGHTS = (100, 0, 1, 139)


@pytest.fixture(autouse=True)
def in_this_thread():
    with dask.config.set(scheduler="synchronous"):
        yield


@pytest.fixture(params=["numpy", pytest.param("cupy", marks=pytest.mark.gpu)])
def xp(request):
    return require_cuda() if request.param == "cupy" else np


def in_blocks(values, xp=np, heights=HEIGHTS):
    """A Dask array with blocks of the given heights, in `xp`, dense or sparse as `values` is."""
    ends = np.cumsum([0, *heights])
    blocks = [to_device(values[a:b], xp) for a, b in itertools.pairwise(ends)]
    keys = [
        ("rows-" + dask.base.tokenize(values, xp.__name__, heights), i) for i in range(len(blocks))
    ]
    graph = {
        (*key, *[0] * (values.ndim - 1)): block for key, block in zip(keys, blocks, strict=True)
    }
    chunks = (heights, *((size,) for size in values.shape[1:]))
    return da.Array(graph, keys[0][0], chunks, meta=blocks[0])


def computed(lazy):
    """The blocks, each checked against what the graph promised, joined on the host."""
    blocks = dask.compute(*lazy.to_delayed().ravel())
    assert {(type(block), block.dtype) for block in blocks} == {(type(lazy._meta), lazy.dtype)}
    return np.concatenate([to_host(block) for block in blocks])


PREDICTIONS = [
    (SVC(probability=True, random_state=0), NAMES, "predict decision_function predict_proba"),
    (SVC(), CODES > 0, "predict decision_function"),
    (SVR(), TARGETS, "predict"),
    (OneClassSVM(), None, "predict decision_function score_samples"),
    (LSSVMClassifier(probability=True), CODES, "predict decision_function predict_proba"),
    (LSSVMRegressor(), np.c_[TARGETS, X[:, 0]], "predict"),
    (LogisticRegression(), NAMES, "predict predict_proba predict_log_proba"),
    (LinearSVR(loss="squared_epsilon_insensitive"), TARGETS, "predict"),
]


@pytest.mark.parametrize("estimator,y,methods", PREDICTIONS)
def test_predictions_equal_the_local_ones(xp, estimator, y, methods):
    model = clone(estimator).fit(X, y)
    for method in methods.split():
        lazy, local = getattr(model, method)(in_blocks(X, xp)), getattr(model, method)(X)
        assert (lazy.shape, lazy.dtype) == (local.shape, local.dtype)
        assert isinstance(lazy._meta, np.ndarray if local.dtype.kind == "U" else xp.ndarray)
        if local.dtype.kind == "f":
            assert_allclose(computed(lazy), local, atol=1e-9)
        else:
            assert_array_equal(computed(lazy), local)


LAYOUTS = {
    "columns split": lambda: da.from_array(X, chunks=(70, 3)),
    "one block": lambda: da.from_array(X),
    "unknown heights": lambda: (lambda D: D[D[:, 0] < 100])(da.from_array(X, chunks=(70, 4))),
    "sparse": lambda: in_blocks(scipy.sparse.csr_matrix(X)),
    "sparse, declared dense": lambda: da.from_array(X, (70, 4)).map_blocks(
        scipy.sparse.csr_matrix, meta=X[:0]
    ),
    "sparse and dense": lambda: da.from_array(X, (70, 4)).map_blocks(
        lambda block: scipy.sparse.csr_array(block) if len(block) < 70 else block, meta=X[:0]
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "estimator", [LogisticRegression(tol=1e-10), LSSVMClassifier(n_centers=20, tol=1e-9)]
)
def test_any_layout_of_blocks_fits_and_predicts(layout, estimator):
    D, local = LAYOUTS[layout](), clone(estimator).fit(X, NAMES)
    model = clone(estimator).fit(D, NAMES)
    assert_allclose(model.decision_function(D).compute(), local.decision_function(X), atol=1e-6)
    assert model.score(D, da.from_array(NAMES, 50)) == local.score(X, NAMES)


def test_prediction_reads_nothing_until_computed_and_keeps_the_model_as_it_was():
    reads = []

    def read(block):
        reads.append(len(block))
        return block

    model = SVC().fit(X, CODES)
    expected = model.decision_function(X)
    lazy = model.decision_function(da.from_array(X, (80, 4)).map_blocks(read, meta=X[:0]))
    model.set_params(gamma=9.0).fit(X[:50], CODES[:50] > 0)
    assert not reads
    assert_array_equal(lazy.compute(), expected)
    assert reads == [80, 80, 80]


def test_a_kernel_function_predicts_lazily():
    model = SVC(kernel=lambda A, B: (A @ B.T + 1) ** 2).fit(X, CODES)
    assert_array_equal(model.predict(in_blocks(X)).compute(), model.predict(X))


def test_a_kernel_function_sees_only_real_rows():
    def on_the_simplex(A, B):
        assert_allclose(A.sum(axis=1), 1)
        return np.sqrt(A) @ np.sqrt(B).T

    shares = np.abs(X) / np.abs(X).sum(axis=1, keepdims=True)
    model = SVC(kernel=on_the_simplex, probability=True, random_state=0).fit(shares, NAMES)
    for method in model.decision_function, model.predict_proba:
        assert_allclose(computed(method(in_blocks(shares))), method(shares), atol=1e-9)


@pytest.mark.parametrize("kernel", ["chi2", "precomputed"])
def test_kernels_that_restrict_their_input_predict_lazily(kernel):
    rows = np.abs(X) if kernel == "chi2" else X @ X.T
    model = SVR(kernel=kernel).fit(rows, TARGETS)
    assert_allclose(computed(model.predict(in_blocks(rows))), model.predict(rows), atol=1e-9)


@pytest.mark.parametrize("estimator,y,methods", PREDICTIONS[:5])
def test_a_table_whose_levels_lack_zero_and_one_predicts_lazily(estimator, y, methods):
    rows = np.where(X > 0, 2.0, -3.0)
    table = gpusvm.compress(clone(estimator).fit(rows, y), rows, method="table")
    for method in methods.split():
        assert_array_equal(
            computed(getattr(table, method)(in_blocks(rows))), getattr(table, method)(rows)
        )


@pytest.mark.parametrize("estimator", [SVC(), SVR(), LSSVMClassifier(), OneClassSVM()])
def test_lazy_prediction_of_wide_sparse_rows_makes_nothing_of_their_width(estimator):
    width = 2_000_000
    rows = scipy.sparse.csr_matrix(X)
    rows = scipy.sparse.csr_matrix((rows.data, rows.indices * 500_000, rows.indptr), (240, width))
    model, blocks = clone(estimator).fit(rows, CODES), in_blocks(rows)
    tracemalloc.start()
    try:
        lazy = model.predict(blocks)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < width
    assert_allclose(computed(lazy), model.predict(rows), atol=1e-9)


def test_float32_blocks_give_float32_scores():
    lazy = SVC().fit(X, CODES).decision_function(in_blocks(X.astype(np.float32)))
    assert computed(lazy).dtype == np.float32


def test_faults_of_shape_show_at_once_and_faults_of_value_when_computed():
    model = SVC().fit(X, CODES)
    with pytest.raises(NotFittedError):
        SVC().predict(in_blocks(X))
    with pytest.raises(ValueError, match="X has 3 features"):
        model.predict(in_blocks(X[:, :3]))
    with pytest.raises(ValueError, match="Expected a 2D Dask array"):
        model.predict(in_blocks(X[:, 0]))
    spoiled = in_blocks(np.where(np.arange(len(X))[:, None] == 200, np.nan, X))
    lazy = model.predict(spoiled)
    with pytest.raises(ValueError, match="contains NaN"):
        lazy.compute()
    for estimator in LogisticRegression(), LSSVMClassifier(n_centers=5, gamma=1.0):
        with pytest.raises(ValueError, match="contains NaN"):
            estimator.fit(spoiled, CODES)
        assert not hasattr(estimator, "classes_")
    with pytest.raises(ValueError, match="inconsistent numbers of samples"):
        LogisticRegression().fit(in_blocks(X), CODES[:-1])
    with pytest.raises(ValueError, match="0 sample"):
        LogisticRegression().fit(in_blocks(X[:0], heights=(0,)), CODES[:0])


FITS = [
    (LogisticRegression(tol=1e-10, class_weight="balanced"), NAMES),
    (LogisticRegression(tol=1e-10, C=1e3, fit_intercept=False), CODES > 0),
    (LinearSVC(tol=1e-10, dual=False, intercept_scaling=3, class_weight={0: 4}), CODES),
    (LinearSVR(tol=1e-10, loss="squared_epsilon_insensitive", epsilon=0.2), TARGETS),
    (LSSVMClassifier(n_centers=30, tol=1e-9, probability=True), NAMES),
    (LSSVMRegressor(n_centers=30, tol=1e-9, gamma="median", leave_one_out=True), TARGETS),
    (LSSVMRegressor(kernel="linear", tol=1e-9, leave_one_out=True), np.c_[TARGETS, X[:, 0]]),
]


@pytest.mark.parametrize("estimator,y", FITS)
def test_fits_equal_the_local_ones(xp, estimator, y):
    local = clone(estimator).fit(X, y, WEIGHTS)
    targets = in_blocks(y, np if y.dtype.kind == "U" else xp, (200, 40))
    model = clone(estimator).fit(in_blocks(X, xp), targets, in_blocks(WEIGHTS, xp))
    model = pickle.loads(pickle.dumps(model))
    for method in "decision_function" if hasattr(local, "classes_") else "predict", "predict_proba":
        if hasattr(local, method):
            assert_allclose(getattr(model, method)(X), getattr(local, method)(X), atol=1e-6)
    if hasattr(local, "loo_residuals_"):
        assert_allclose(model.loo_residuals_, local.loo_residuals_, atol=1e-6)


def test_many_rows_for_few_centres_are_fitted_from_a_sample_in_the_same_steps():
    A, y = blobs(6000, features=3)
    estimator = LSSVMClassifier(n_centers=300, gamma=3.0, probability=True, tol=1e-8)
    local, model = clone(estimator).fit(A, y), clone(estimator).fit(da.from_array(A, 1700), y)
    assert local.n_iter_ > 3
    assert abs(model.n_iter_ - local.n_iter_) <= 2
    assert_allclose(model.decision_function(A), local.decision_function(A), atol=1e-6)
    assert_allclose(model.predict_proba(A), local.predict_proba(A), atol=1e-3)


@pytest.mark.parametrize(
    "estimator", [LogisticRegression(tol=1e-9), LSSVMClassifier(kernel="linear", solver="primal")]
)
def test_wide_sparse_rows_are_fitted_without_a_stored_hessian(estimator):
    A = scipy.sparse.random(240, 9000, 0.004, "csr", random_state=0)
    local, model = clone(estimator).fit(A, CODES > 0), clone(estimator).fit(in_blocks(A), CODES > 0)
    assert_allclose(model.coef_, local.coef_, atol=1e-5)


def test_a_fit_that_stops_early_warns():
    with pytest.warns(ConvergenceWarning, match="max_iter=1"):
        LogisticRegression(max_iter=1).fit(in_blocks(X), CODES)


@pytest.mark.parametrize(
    "estimator,reason",
    [
        (SVC(), "exact kernel fit"),
        (SVR(kernel=lambda A, B: pytest.fail("called")), "exact kernel fit"),
        (OneClassSVM(), "exact kernel fit"),
        (LSSVMClassifier(), "exact kernel fit"),
        (LSSVMClassifier(n_centers=5, kernel=lambda A, B: pytest.fail("called")), "built-in"),
        (LinearSVC(loss="hinge"), "not smooth"),
        (LinearSVC(multi_class="crammer_singer"), "not smooth"),
        (LogisticRegression(penalty="l1"), "not smooth"),
    ],
)
def test_a_fit_that_needs_all_rows_says_what_to_use_instead(estimator, reason):
    unreadable = da.from_array(X).map_blocks(lambda _: pytest.fail("read"), meta=X[:0])
    with pytest.raises(TypeError, match=f"{reason}.*n_centers.*LogisticRegression.*compute"):
        estimator.fit(unreadable, CODES)


def test_nothing_else_gathers_a_dask_array_unasked():
    with pytest.raises(TypeError, match=r"compute\(\)"):
        gpusvm.kernel_matrix(in_blocks(X), X)
    with pytest.raises(TypeError, match="backend='dask'"):
        SVMSearchCV(SVC()).fit(in_blocks(X), CODES)
