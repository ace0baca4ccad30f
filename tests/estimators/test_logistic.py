"""LogisticRegression with scikit-learn's objective."""

import math
import tracemalloc
from contextlib import nullcontext

import numpy as np
import pytest
import scipy.sparse
import sklearn.linear_model
from helpers import blobs, load_shared, to_host
from linear_oracle import least_log_loss, multinomial_objective, multinomial_violation
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import ConvergenceWarning

from gpusvm import LogisticRegression
from gpusvm.solvers.linear.losses import Multinomial

PENALTIES = {"l2": {}, "l1": {"l1_ratio": 1}, "mixed": {"l1_ratio": 0.4}, "none": {"C": math.inf}}
each_penalty = pytest.mark.parametrize("penalty", PENALTIES)


def objective_of(model, X, y, weight=1.0):
    weights = to_host(model.coef_), to_host(model.intercept_)
    return multinomial_objective(X, y, *weights, model.C, model.l1_ratio, weight)


def noisy(classes, n=120):
    X, y = blobs(n, classes, features=4)
    y[::5] = np.arange(len(y[::5])) % classes  # so that no penalty has an optimum too
    return X, y


@pytest.mark.filterwarnings("ignore:(?s).*(deprecated|ignore the C)")  # of the oracle's options
@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("classes", [2, 3])
@each_penalty
def test_weighted_fits_match_scikit_learn(put, penalty, classes, fit_intercept):
    X, y = noisy(classes)
    weight = np.random.default_rng(0).uniform(0.2, 2, len(y))
    shared = {"C": 0.2, "class_weight": {0: 2.0, 1: 0.5}, "fit_intercept": fit_intercept}
    shared |= PENALTIES[penalty] | {"solver": "saga", "tol": 1e-8, "intercept_scaling": 7}
    theirs = sklearn.linear_model.LogisticRegression(**shared, max_iter=50_000, random_state=0)
    if theirs.get_params().get("penalty") == "l2" and "l1_ratio" in shared:  # before version 1.8
        theirs.penalty = "elasticnet"
    theirs.fit(X, y, weight)

    ours = LogisticRegression(**shared).fit(put(X), put(y), put(weight))

    assert type(ours.coef_) is type(put(X))
    assert ours.n_iter_.shape == theirs.n_iter_.shape
    for name in "coef_", "intercept_":
        assert_allclose(to_host(getattr(ours, name)), getattr(theirs, name), atol=1e-4, strict=True)
    assert_array_equal(to_host(ours.coef_) == 0, theirs.coef_ == 0)
    for method in "decision_function", "predict_proba", "predict_log_proba", "predict":
        found = to_host(getattr(ours, method)(put(X)))
        assert_allclose(found, getattr(theirs, method)(X), atol=1e-3)


@pytest.mark.parametrize("seed", range(32))
def test_random_problems_meet_the_optimality_conditions(seed):
    rng = np.random.default_rng(seed)
    n, d, classes = rng.integers(12, 150), rng.integers(1, 60), rng.integers(2, 7)
    X = rng.normal(rng.choice([0, 3]), size=(n, d)) * 10 ** rng.uniform(-2, 2, d)
    X *= rng.random((n, d)) < rng.choice([0.2, 1])
    y, C, ratio = np.arange(n) % classes, 10 ** rng.uniform(-2, 2), (0, 0, 0.5, 1)[seed % 4]
    rows = scipy.sparse.csr_array(X) if seed % 3 == 0 else X
    tight = LogisticRegression(C=C, l1_ratio=ratio, tol=1e-9).fit(rows, y)
    assert multinomial_violation(X, y, tight.coef_, tight.intercept_, C, ratio) < 1e-7 * C * n
    default = LogisticRegression(C=C, l1_ratio=ratio).fit(rows, y)
    if not ratio:  # with an L1 term, `tol` applies to columns that have been centred
        assert multinomial_violation(X, y, default.coef_, default.intercept_, C, 0) < 1e-4 * C * n
    assert objective_of(default, X, y) <= objective_of(tight, X, y) * (1 + 1e-4)


@pytest.mark.parametrize("layout", [np.asarray, scipy.sparse.csr_matrix])
@pytest.mark.parametrize("offset", [2000, 1.7e9])
@pytest.mark.parametrize("classes", [2, 3])
@each_penalty
def test_a_column_far_from_zero_changes_only_the_intercept(put, penalty, classes, offset, layout):
    X, y = noisy(classes)
    X[:, 0] = np.round(4 * X[:, 0])
    moved = X + np.array([offset, 0, 0, 0])
    near = LogisticRegression(**PENALTIES[penalty], tol=1e-9).fit(X, y)
    far = LogisticRegression(**PENALTIES[penalty]).fit(put(layout(moved)), put(y))
    assert objective_of(far, moved, y) <= objective_of(near, X, y) * (1 + 1e-4)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("classes", [2, 3])
@each_penalty
def test_the_small_difference_of_two_large_columns_is_found(put, penalty, classes, dtype):
    rng = np.random.default_rng(1)
    before, used = rng.integers(4_000_000, 9_000_000, 600), rng.integers(-6, 7, 600)
    y = np.digitize(used + rng.normal(size=600), [0] if classes == 2 else [-2, 2])
    X = np.c_[before, before + used]
    model = LogisticRegression(**PENALTIES[penalty]).fit(put(X.astype(dtype)), put(y))
    # A model of the difference alone gives weights for both columns, and so bounds the optimum.
    alone = sklearn.linear_model.LogisticRegression(C=min(model.C, 1e9) / 2, tol=1e-8)
    alone.fit(used[:, None], y)
    weights = alone.coef_ * [-1, 1], alone.intercept_
    bound = multinomial_objective(X, y, *weights, model.C, model.l1_ratio)
    assert objective_of(model, X, y) <= bound * (1 + 1e-4)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("penalty", ["l2", "l1"])
def test_that_difference_is_found_among_many_sparse_columns(put, penalty, classes):
    rng = np.random.default_rng(0)
    y, before = np.arange(150) % classes, rng.integers(4_000_000, 9_000_000, 150)
    used = np.round(3 * y + 2 * rng.normal(size=150))
    words = rng.random((150, 2500)) < 0.003
    X = scipy.sparse.csr_matrix(np.c_[before, before + used, words])
    model = LogisticRegression(**PENALTIES[penalty]).fit(put(X), put(y))
    alone = LogisticRegression(**PENALTIES[penalty]).fit(np.c_[used, words], y)
    weights = np.c_[-alone.coef_[:, 0], alone.coef_], alone.intercept_
    assert objective_of(model, X, y) <= multinomial_objective(X, y, *weights, 1, model.l1_ratio)


@pytest.mark.parametrize("shape", [(60, 3), (20, 90)])
@pytest.mark.parametrize("classes", [2, 4])
def test_separable_rows_without_a_penalty_end_with_finite_weights(put, classes, shape):
    X, y = blobs(shape[0], classes, features=shape[1], separation=30)
    X = np.c_[X, X[:, 0], np.zeros(len(y))]  # the Hessian is singular
    model = LogisticRegression(penalty=None).fit(put(X), put(y))
    assert to_host(model.n_iter_)[0] < 30
    assert objective_of(model.set_params(C=math.inf), X, y) < 1e-4


@pytest.mark.parametrize("C", [math.inf, 1e10])
def test_separable_images_take_few_hessian_products(C, monkeypatch):
    rng = np.random.default_rng(0)
    y, bumps = np.arange(260) % 10, np.subtract.outer(np.arange(200), np.arange(0, 200, 10))
    strokes = (rng.normal(size=(10, 20))[y] + 2 * rng.normal(size=(260, 20))) @ np.exp(
        -((bumps.T / 12) ** 2)
    )
    # Neighbouring pixels are alike, and the last ones are seldom lit.
    X = np.maximum(strokes + 0.3 * rng.normal(size=(260, 200)) - np.linspace(-2, 7, 200), 0)
    product, calls = Multinomial.hessian_times, []
    monkeypatch.setattr(Multinomial, "hessian_times", lambda *a: calls.append(0) or product(*a))
    model = LogisticRegression(C=C).fit(X, y)
    assert len(calls) < (500 if math.isinf(C) else 1600)
    assert objective_of(model.set_params(C=math.inf), X, y) < 1e-4


@pytest.mark.parametrize("layout", [np.asarray, scipy.sparse.csr_matrix])
@pytest.mark.parametrize("seed", range(4))
def test_meter_readings_among_other_columns_need_no_penalty(put, seed, layout):
    rng = np.random.default_rng(seed)
    before, used = rng.integers(1e8, 3e8, 400), rng.integers(-6, 7, 400)
    others = rng.normal(size=(400, 30)) * 10 ** rng.uniform(-3, 3, 30)
    y = np.digitize(used + rng.normal(size=400) / (1 + seed % 2), [-3, 0, 3][: 1 + seed])
    X = np.c_[before, others, before + used]
    model = LogisticRegression(C=math.inf, warm_start=True).fit(put(layout(X)), put(y))
    assert objective_of(model, X, y) < least_log_loss(X, y) * (1 + 1e-4) + 1e-4
    model.set_params(max_iter=10).fit(put(layout(X)), put(y))
    assert objective_of(model, X, y) < least_log_loss(X, y) * (1 + 1e-4) + 1e-4


@pytest.mark.parametrize("seed", range(12))
def test_running_totals_of_rare_amounts_fit_as_well_as_the_amounts(seed):
    rng = np.random.default_rng(seed)
    amounts = rng.normal(size=(90, 12)) * (rng.random((90, 12)) < np.geomspace(0.02, 1, 12))
    y = np.argmax(amounts @ rng.normal(size=(12, 3)) / 2 + rng.gumbel(size=(90, 3)), axis=1)
    amounts = np.c_[rng.uniform(1e7, 2e7, 90), amounts]
    totals = np.cumsum(amounts, axis=1)  # whose rounding errors a fit could chase for ever
    model = LogisticRegression(C=math.inf).fit(totals, y)
    assert objective_of(model, totals, y) < least_log_loss(amounts, y) * (1 + 1e-4) + 1e-4


@pytest.mark.parametrize("source", ["generated", "segment"])
def test_the_order_of_nearly_separable_rows_does_not_change_an_unpenalised_fit(source):
    if source == "segment":
        X, y = load_shared("segment")
        y = y.astype(int) - 1
    else:
        X, y = blobs(1500, classes=7, features=14, separation=2.5)
        X = np.c_[X, X[:, :12].reshape(-1, 4, 3).mean(axis=2)].round(6)  # all but dependent
    least = least_log_loss(X, y)
    for seed in range(6):
        order = np.random.default_rng(seed).permutation(len(y))
        model = LogisticRegression(C=math.inf).fit(X[order], y[order])
        assert objective_of(model, X, y) < least * (1 + 5e-5) + 1e-4


@each_penalty
def test_integer_weights_equal_repeated_rows_and_may_leave_a_class_out(penalty):
    X, y = noisy(4)
    counts = np.random.default_rng(0).integers(0, 4, len(y)) * (y != 2)
    model = LogisticRegression(**PENALTIES[penalty], tol=1e-9, class_weight="balanced")
    weighted = model.fit(X, y, counts).predict_proba(X)
    repeated = model.fit(X.repeat(counts, axis=0), y.repeat(counts)).predict_proba(X)
    assert_allclose(weighted, np.insert(repeated, 2, 0, axis=1), atol=1e-4)


@each_penalty
def test_one_class_with_all_the_weight_is_always_predicted(penalty):
    X, y = noisy(2)
    model = LogisticRegression(**PENALTIES[penalty]).fit(X, y, sample_weight=y)
    assert model.predict(X[y == 1]).all()


@pytest.mark.parametrize(
    "spelling, same",
    [
        ({"penalty": "l1"}, "l1"),
        ({"penalty": "l1", "l1_ratio": None, "solver": "saga"}, "l1"),
        ({"penalty": "l2", "solver": "newton-cholesky", "dual": False}, "l2"),
        ({"penalty": "l2", "l1_ratio": 0.4}, "l2"),
        ({"penalty": "elasticnet", "l1_ratio": 0.4, "solver": "sag"}, "mixed"),
        ({"penalty": "deprecated", "l1_ratio": 0.4, "solver": "newton-cg"}, "mixed"),
        ({"penalty": None, "C": 0.01}, "none"),
        ({"l1_ratio": 1, "C": math.inf}, "none"),
    ],
    ids=str,
)
def test_every_spelling_of_a_penalty_gives_one_model(spelling, same):
    X, y = noisy(3)
    ignored = spelling == {"penalty": "l2", "l1_ratio": 0.4}
    with pytest.warns(UserWarning, match="overrides l1_ratio") if ignored else nullcontext():
        model = LogisticRegression(**spelling).fit(X, y)
    assert_array_equal(model.coef_, LogisticRegression(**PENALTIES[same]).fit(X, y).coef_)


@pytest.mark.parametrize(
    "parameters, message",
    [
        ({"dual": True}, "pass solver='liblinear'"),
        ({"solver": "liblinear", "C": math.inf}, "the default solver"),
        ({"solver": "liblinear", "l1_ratio": 0.5}, "the default solver"),
        ({"penalty": "elasticnet", "l1_ratio": None}, "l1_ratio must be specified"),
    ],
)
def test_an_impossible_combination_names_the_remedy(parameters, message):
    with pytest.raises(ValueError, match=message):
        LogisticRegression(**parameters).fit(*blobs())


@pytest.mark.parametrize("classes", [2, 3])
@each_penalty
def test_a_warm_start_goes_on_from_the_last_fit(put, penalty, classes):
    X, y = noisy(classes)
    X[:, 0] += 5000
    cold = LogisticRegression(**PENALTIES[penalty]).fit(X, y)
    model = LogisticRegression(**PENALTIES[penalty], warm_start=True, max_iter=1)
    with pytest.warns(ConvergenceWarning):
        first = objective_of(model.fit(put(X), put(y)), X, y)
        assert objective_of(model.fit(put(X), put(y)), X, y) < first
    model.set_params(max_iter=100).fit(put(X), put(y)).sparsify().fit(put(X), put(y))
    assert to_host(model.n_iter_)[0] <= 1
    assert_allclose(objective_of(model, X, y), objective_of(cold, X, y), rtol=1e-4)
    with pytest.raises(ValueError, match="warm_start needs the same classes and features"):
        model.fit(put(X[:, :2]), put(y))


@each_penalty
def test_a_warm_start_that_is_worse_than_zero_is_dropped(penalty):
    X, y = noisy(3)
    model = LogisticRegression(**PENALTIES[penalty], warm_start=True).fit(X, y).fit(X * 1000, y)
    assert_array_equal(model.coef_, LogisticRegression(**PENALTIES[penalty]).fit(X * 1000, y).coef_)


@pytest.mark.parametrize("penalty", ["l2", "l1"])
def test_a_hundred_classes_of_wide_text_take_memory_in_proportion_to_the_model(penalty):
    rng = np.random.default_rng(0)
    y = np.arange(400) % 100
    words = np.c_[y, 100 + rng.integers(1900, size=(400, 9))]
    X = scipy.sparse.csr_array((np.full(4000, 2.0), words.ravel(), np.arange(401) * 10))
    tracemalloc.start()
    model = LogisticRegression(**PENALTIES[penalty]).fit(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 25 * model.coef_.nbytes
    assert model.score(X, y) > 0.99


@pytest.mark.parametrize("width", [4, 60, 600])  # Hessians sent early, on demand and never
@pytest.mark.parametrize("penalty", ["l2", "none"])
def test_dask_blocks_give_the_model_of_the_whole(penalty, width):
    da = pytest.importorskip("dask.array")
    X, y = noisy(3)
    X = np.tile(np.round(8 * X), width // 4) + np.eye(1, width) * 1.7e9
    model = LogisticRegression(**PENALTIES[penalty], class_weight={0: 3.0})
    weight = np.where(y == 0, 3.0, 1.0)
    whole = objective_of(model.fit(X, y), X, y, weight)
    blocks = objective_of(model.fit(da.from_array(X, chunks=(70, -1)), y), X, y, weight)
    assert_allclose(blocks, whole, rtol=1e-4)
