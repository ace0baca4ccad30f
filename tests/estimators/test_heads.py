"""Several targets, labels or classes against the rest, against scikit-learn's wrappers."""

import io
import pickle
import warnings

import numpy as np
import pytest
import scipy.sparse
import sklearn.linear_model
import sklearn.svm
from helpers import blobs, to_dense, to_host
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning, DataConversionWarning
from sklearn.model_selection import GridSearchCV, LeaveOneOut, cross_val_predict
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputRegressor

import gpusvm
from gpusvm import (
    SVC,
    SVR,
    LinearSVC,
    LinearSVR,
    LogisticRegression,
    LSSVMClassifier,
    NuSVC,
    NuSVR,
    SVMSearchCV,
)

TIGHT = {"tol": 1e-7}
SLOW = {"tol": 1e-8, "max_iter": 100_000}
REGRESSORS = [
    SVR(C=3, **TIGHT),
    SVR(kernel="linear", epsilon=0.3, **TIGHT),
    NuSVR(nu=0.3, **TIGHT),
    LinearSVR(epsilon=0.1, dual=True, **SLOW),
    LinearSVR(loss="squared_epsilon_insensitive", dual=False, **SLOW),
]
CLASSIFIERS = [
    SVC(C=3, **TIGHT),
    SVC(kernel="poly", coef0=1, class_weight={1: 3.0}, **TIGHT),
    SVC(class_weight="balanced", **TIGHT),
    NuSVC(nu=0.2, **TIGHT),
    LinearSVC(**SLOW),
    LinearSVC(loss="hinge", class_weight={0: 0.5, 1: 2.0}, **SLOW),
    LinearSVC(penalty="l1", class_weight="balanced", **SLOW),
    LinearSVC(multi_class="crammer_singer", **SLOW),
    LogisticRegression(**SLOW),
    LogisticRegression(class_weight="balanced", **SLOW),
]
EVERY_FAMILY = [
    SVC(probability=True),
    NuSVC(nu=0.2),
    LinearSVC(),
    LinearSVC(fit_intercept=False),
    LogisticRegression(),
    LSSVMClassifier(probability=True),
]


def problem(n=90, outputs=3, seed=0):
    """Rows, targets of different sizes, an indicator matrix, and rows to predict."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n + 40, 5))
    T = np.tanh(X[:n] @ rng.normal(size=(5, outputs))) + 0.4 * rng.normal(size=(n, outputs))
    Y = np.quantile(T, np.linspace(0.4, 0.8, outputs), axis=0).diagonal() < T
    return X[:n], T * np.arange(1, outputs + 1) + np.arange(outputs), Y.astype(int), X[n:]


def twin(model):
    """scikit-learn's estimator of the same name and parameters."""
    name, default = type(model).__name__, type(model)().get_params()
    changed = {key: value for key, value in model.get_params().items() if value != default[key]}
    return (getattr(sklearn.svm, name, None) or getattr(sklearn.linear_model, name))(**changed)


def by_column(model, X, Y, **params):
    return [clone(model).fit(X, column, **params) for column in Y.T]


def answers(models, method, Z):
    columns = (getattr(model, method)(Z) for model in models)
    return np.column_stack([each if each.ndim == 1 else each[:, 1] for each in columns])


@pytest.mark.parametrize("model", REGRESSORS, ids=repr)
def test_targets_match_the_wrapper_over_scikit_learn(model, put):
    X, T, _, Z = problem()
    weight = np.arange(len(X)) % 3 + 0.5
    expected = MultiOutputRegressor(twin(model)).fit(X, T, sample_weight=weight).predict(Z)
    found = clone(model).fit(put(X), put(T), sample_weight=put(weight)).predict(put(Z))
    assert type(found) is type(put(Z))
    assert_allclose(to_host(found), expected, atol=2e-3)


@pytest.mark.filterwarnings("ignore:Liblinear failed")
@pytest.mark.parametrize("model", CLASSIFIERS, ids=repr)
def test_labels_match_the_wrapper_over_scikit_learn(model, put):
    X, _, Y, Z = problem()
    theirs, ours = OneVsRestClassifier(twin(model)).fit(X, Y), clone(model).fit(put(X), put(Y))
    assert_allclose(to_host(ours.decision_function(put(Z))), theirs.decision_function(Z), atol=2e-3)
    found = ours.predict(put(Z))
    assert type(found) is type(put(Z))
    assert_array_equal(to_host(found), theirs.predict(Z), strict=True)
    assert_array_equal(to_host(ours.classes_), theirs.classes_)
    assert ours.score(put(X), put(Y)) == theirs.score(X, Y)
    if hasattr(theirs, "predict_proba"):
        expected = theirs.predict_proba(Z)
        assert_allclose(to_host(ours.predict_proba(put(Z))), expected, atol=1e-4)
        assert_allclose(to_host(ours.predict_log_proba(put(Z))), np.log(expected), atol=1e-3)


@pytest.mark.parametrize("model", [CLASSIFIERS[i] for i in (0, 2, 3)], ids=repr)
def test_classes_against_the_rest_match_the_wrapper(model, put):
    X, y = blobs(100, 4)
    y, Z = np.array(list("dbca"))[np.where(np.arange(100) < 20, 0, y)], blobs(40, 4, seed=1)[0]
    theirs = OneVsRestClassifier(twin(model)).fit(X, y)
    ours = clone(model).set_params(multi_class="ovr", break_ties=True).fit(put(X), y)
    assert_allclose(to_host(ours.decision_function(put(Z))), theirs.decision_function(Z), atol=1e-3)
    assert_array_equal(ours.predict(put(Z)), theirs.predict(Z))


def test_against_the_rest_a_class_weight_is_that_of_its_rows_and_two_classes_are_one_pair():
    X, y = blobs(90, 3)
    by_class = SVC(multi_class="ovr", class_weight={0: 3.0, 2: 0.5}).fit(X, y)
    by_row = SVC(multi_class="ovr").fit(X, y, sample_weight=np.array([3, 1, 0.5])[y])
    assert_array_equal(by_class.dual_coef_, by_row.dual_coef_)
    two = [SVC(multi_class=each).fit(X, y > 0).decision_function(X) for each in ("ovr", "ovo")]
    assert_array_equal(*two)


@pytest.mark.parametrize(
    "model",
    [
        SVC(probability=True, random_state=3, **TIGHT),
        SVC(probability=True, class_weight={0: 0.5, 1: 2}, **TIGHT),
        NuSVC(probability=True, nu=0.02, **TIGHT),
        LogisticRegression(l1_ratio=0.5, **SLOW),
        LogisticRegression(C=np.inf, class_weight={1: 2.0}, **SLOW),
        LogisticRegression(solver="liblinear", **SLOW),
        LSSVMClassifier(probability=True, leave_one_out=True),
        LSSVMClassifier(probability=True, leave_one_out=True, class_weight="balanced"),
        LSSVMClassifier(probability=True, kernel="linear", class_weight={1: 2}, solver="primal"),
        LSSVMClassifier(probability=True, n_centers=20, class_weight="balanced"),
    ],
    ids=repr,
)
def test_weighted_probabilities_are_those_of_a_fit_for_each_label(model, put):
    X, _, Y, Z = problem()
    Y[:, 2], weight = np.isin(np.arange(len(X)), [1, 4, 13]), np.arange(len(X)) % 3
    alone = by_column(model, X, Y, sample_weight=weight)
    ours = clone(model).fit(put(X), Y, sample_weight=weight)
    for method in "decision_function", "predict_proba":
        found = to_host(getattr(ours, method)(put(Z)))
        assert_allclose(found, answers(alone, method, Z), atol=1e-3)
    for name in "probA_", "probB_", "intercept_", "class_weight_", "loo_residuals_":
        if hasattr(ours, name):
            expected = np.array([getattr(each, name) for each in alone]).squeeze()
            found = to_host(getattr(ours, name))
            assert_allclose(found.T if "loo" in name else found, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("kernel", ["rbf", "linear"])
def test_against_the_rest_a_class_without_weight_never_wins(kernel):
    (X, y), Z = blobs(120, 12), 2 * blobs(2000, seed=1)[0]
    model = SVC(multi_class="ovr", probability=True, kernel=kernel, gamma=0.2, **TIGHT)
    expected = model.fit(X[y > 0], y[y > 0]).decision_function(Z)
    model.set_params(class_weight={0: 0}).fit(X, y)
    assert_allclose(model.decision_function(Z)[:, 1:], expected, atol=1e-4)
    assert model.predict(Z).all() and model.predict_proba(Z)[:, 0].max() < 1e-9


def test_probabilities_against_the_rest_are_the_wrappers():
    X, y = blobs(90, 3)
    model = SVC(probability=True, **TIGHT)
    expected = OneVsRestClassifier(model).fit(X, y).predict_proba(X)
    found = model.set_params(multi_class="ovr").fit(X, y).predict_proba(X)
    assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize("params", [{}, {"l1_ratio": 0.5}], ids=str)
def test_labels_that_converge_early_do_not_disturb_the_others(params, put):
    rng = np.random.default_rng(0)
    X, Y = rng.normal(size=(100, 500)) / 10, rng.random((100, 4)) < [0.5, 0.4, 0.1, 0.03]
    model = LogisticRegression(C=10, tol=1e-6, **params)
    expected = answers(by_column(model, X, Y), "predict_proba", X)
    assert np.ptp(to_host(model.fit(put(X), Y).n_iter_)) > 0
    assert_allclose(model.predict_proba(X), expected, atol=2e-3)


def test_shared_folds_calibrate_each_label():
    X, _, Y, _ = problem(400)
    model = LSSVMClassifier(probability=True, solver="cg")
    expected = answers(by_column(model, X, Y), "predict_proba", X)
    assert_allclose(model.fit(X, Y).predict_proba(X), expected, atol=0.05)


@pytest.mark.parametrize("model", [SVR(**TIGHT), SVC(**TIGHT)], ids=repr)
@pytest.mark.parametrize("form", ["dense", "sparse", "repeated", "precomputed", "callable"])
def test_attributes_hold_each_vector_once(model, form):
    X, T, Y, Z = problem()
    model, y = clone(model), T if isinstance(model, SVR) else Y
    if form == "repeated":  # enough for copies to be merged, some with other targets
        X, y = np.tile(X, (12, 1)), np.vstack([np.tile(y, (11, 1)), y[::-1]])
    elif form == "sparse":
        X, Z = map(scipy.sparse.csr_matrix, (X * (X > 0), Z))
    elif form == "precomputed":
        X, Z = X @ X.T, Z @ X.T
    kernel = {"precomputed": form, "callable": lambda A, B: A @ B.T}.get(form, "linear")
    alone, ours = by_column(model.set_params(kernel=kernel), X, y), model.fit(X, y)
    assert_array_equal(ours.support_, np.unique(np.concatenate([x.support_ for x in alone])))
    assert ours.n_support_.tolist() == [len(ours.support_)] and ours.n_iter_.shape == (3,)
    assert ours.dual_coef_.shape == (3, len(ours.support_))
    method = "predict" if isinstance(model, SVR) else "decision_function"
    assert_allclose(getattr(ours, method)(Z), answers(alone, method, Z), atol=1e-4)
    if kernel == "linear":
        weights = to_dense(ours.dual_coef_) @ to_dense(ours.support_vectors_)
        assert_allclose(to_dense(ours.coef_), weights, atol=1e-9)
        assert_allclose(Z @ weights.T + ours.intercept_, getattr(ours, method)(Z), atol=1e-9)


@pytest.mark.parametrize("model", [NuSVR(nu=0.1, C=0.1), NuSVC(nu=0.39)], ids=repr)
def test_large_nu_problems_start_from_a_pilot_and_end_alike(model):
    X, T, Y, Z = problem(3000, 2)
    y, method = (T, "predict") if isinstance(model, NuSVR) else (Y, "decision_function")
    expected = answers(by_column(model, X, y), method, Z)
    assert_allclose(getattr(clone(model).fit(X, y), method)(Z), expected, atol=2e-2)


@pytest.mark.parametrize("model", EVERY_FAMILY, ids=repr)
def test_a_constant_label_gets_its_one_answer(model, put):
    X, _, Y, Z = problem()
    weight = (np.arange(len(X)) > 0) * 1.0
    padded = np.column_stack([weight == 0, Y, weight > -1])  # only a row without weight differs
    ours, plain = (clone(model).fit(put(X), each, sample_weight=weight) for each in (padded, Y))
    values = to_host(ours.decision_function(put(Z)))
    assert_allclose(values[:, 1:-1], to_host(plain.decision_function(put(Z))), atol=1e-6)
    assert (values[:, 0] == values[0, 0]).all() and values[0, 0] <= -1 <= 1 <= values[0, -1]
    assert (to_host(ours.predict(put(Z)))[:, [0, -1]] == [0, 1]).all()
    if hasattr(ours, "predict_proba"):
        assert_allclose(to_host(ours.predict_proba(put(Z)))[:, [0, -1]] - [0, 1], 0, atol=1e-9)
    only = pickle.loads(pickle.dumps(clone(model).fit(put(X), padded[:, [0, -1]], weight)))
    assert (only.predict(Z) == [0, 1]).all()


@pytest.mark.parametrize("model", EVERY_FAMILY[1:], ids=repr)
@pytest.mark.parametrize("kind", [scipy.sparse.csc_array, scipy.sparse.lil_matrix])
def test_a_sparse_indicator_gives_sparse_predictions(model, kind):
    X, _, Y, Z = problem()
    ours, dense = clone(model).fit(X, kind(Y)), clone(model).fit(X, Y.astype(bool).tolist())
    found = pickle.loads(pickle.dumps(ours)).predict(Z)
    assert type(found) is type(kind(Y).tocsr())
    assert_array_equal(found.toarray(), dense.predict(Z), strict=True)
    assert ours.score(X, kind(Y)) == dense.score(X, Y)


@pytest.mark.parametrize("model", [SVR(), NuSVR(), LinearSVR(), SVC(), LinearSVC()], ids=repr)
def test_a_single_column_is_flattened_with_a_warning(model):
    X, _, Y, Z = problem()
    with pytest.warns(DataConversionWarning):
        found = clone(model).fit(X, Y[:, :1]).predict(Z)
    assert_array_equal(found, clone(model).fit(X, Y[:, 0]).predict(Z), strict=True)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda Y: 2 * Y, "indicator matrix of 0 and 1.*contains 2"),
        (lambda Y: 2 * Y - 1, "contains -1"),
        (lambda Y: np.where(Y, np.nan, 0), "contains nan"),
        (lambda Y: Y.astype(str), "contains '[01]'"),
        (lambda Y: scipy.sparse.csr_matrix(Y / 2), "contains 0.5"),
        (lambda Y: scipy.sparse.csr_matrix(Y[1:]), "inconsistent numbers of samples"),
        (lambda Y: Y[:, :, None], "1d array or a matrix"),
        (lambda Y: Y[:, :0], "1d array or a matrix"),
    ],
)
def test_other_matrices_are_refused(spoil, message):
    X, _, Y, _ = problem()
    with pytest.raises(ValueError, match=message):
        SVC().fit(X, spoil(Y))


@pytest.mark.parametrize("kind", [SVC, LogisticRegression, LSSVMClassifier])
def test_class_weights_by_label_number_are_refused(kind):
    X, _, Y, _ = problem()
    with pytest.raises(ValueError, match=r"keys \[2\].*only 0 and 1"):
        kind(class_weight={0: 1, 1: 2, 2: 5}).fit(X, Y)


def test_the_least_c_for_labels_is_the_least_of_any_that_varies():
    X, _, Y, _ = problem()
    expected = min(sklearn.svm.l1_min_c(X, column) for column in Y.T)
    assert gpusvm.l1_min_c(X, np.column_stack([Y, 0 * Y[:, 0]])) == pytest.approx(expected)
    with pytest.raises(ValueError, match="Ill-posed"):
        gpusvm.l1_min_c(X, 0 * Y)


def test_an_infeasible_nu_names_the_label_or_class():
    X, _, Y, _ = problem(100)
    with pytest.raises(ValueError, match=r"label 2 \(20 rows\) and the rest.*nu <= 0.4,"):
        NuSVC().fit(X, Y)
    with pytest.raises(ValueError, match=r"class 0 \(20 rows\) and the rest \(80 rows\)"):
        NuSVC(multi_class="ovr").fit(*blobs(100, 5))


@pytest.mark.parametrize(
    "model", [SVC(**TIGHT), NuSVC(nu=0.2, **TIGHT), SVR(**TIGHT), LogisticRegression(**SLOW)]
)
def test_a_warm_start_is_shorter_and_ends_alike(model):
    X, T, Y, Z = problem()
    y, method = (T, "predict") if isinstance(model, SVR) else (Y, "decision_function")
    y = np.column_stack([y, 0 * y[:, 0]]) if y is Y else y
    cold = clone(model).fit(X, y)
    warm = clone(model).set_params(warm_start=True).fit(X, y[:, ::-1]).fit(X, y)
    assert_allclose(getattr(warm, method)(Z), getattr(cold, method)(Z), atol=1e-4)
    assert warm.fit(X, y).n_iter_.sum() < cold.n_iter_.sum() / 4
    if not isinstance(model, LogisticRegression):  # which needs the same shape
        assert warm.fit(X, y[:, 0]).predict(Z).ndim == 1
        assert warm.fit(X, y[:, :2]).predict(Z).shape == (len(Z), 2)


@pytest.mark.parametrize("model", [SVC(probability=True), LogisticRegression()], ids=repr)
def test_float32_labels_and_probabilities_are_float64s(model, put):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(150, 64)).astype(np.float32)
    model = clone(model).fit(X, X @ rng.normal(size=(64, 20)) > 2)
    # Rows within float32's rounding of a boundary, among many others.
    low, high = (X[model.predict(X)[:, 7] == side][:20].astype(float) for side in (0, 1))
    for _ in range(30):
        above = model.decision_function(middle := (low + high) / 2)[:, [7]] > 0
        low, high = np.where(above, low, middle), np.where(above, middle, high)
    Z = np.vstack([low, high, rng.normal(size=(4000, 64))]).astype(np.float32)
    exact = model.decision_function(Z.astype(float))
    assert_array_equal(to_host(model.predict(put(Z))), exact > 0)
    expected = model.predict_proba(Z.astype(float))
    assert_allclose(to_host(model.predict_proba(put(Z))), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("model", "scoring"),
    [
        (SVR(**TIGHT), None),
        (LinearSVR(loss="squared_epsilon_insensitive", **SLOW), None),
        (SVC(class_weight="balanced", **TIGHT), "f1_micro"),
        (SVC(multi_class="ovr", probability=True, **TIGHT), "neg_log_loss"),
        (LinearSVC(**SLOW), None),
        (LogisticRegression(**SLOW), "f1_micro"),
        (LSSVMClassifier(class_weight={1: 2}), None),
    ],
    ids=repr,
)
def test_a_search_scores_as_grid_search_does(model, scoring, monkeypatch):
    X, T, Y, _ = problem()
    Y = np.column_stack([Y, np.arange(len(X)) < 3])  # constant in the first fold
    y = T if "SVR" in repr(model) else np.tanh(X[:, :3]).argmax(1) if "ovr" in repr(model) else Y
    options = {"param_grid": {"C": [3, 0.3]}, "scoring": scoring, "cv": 3, "refit": False}
    expected = GridSearchCV(model, **options).fit(X, y).cv_results_["mean_test_score"]
    monkeypatch.setattr("gpusvm.search.fits.fit_plainly", None)  # the folds are trained together
    found = SVMSearchCV(model, **options).fit(X, y).cv_results_["mean_test_score"]
    assert_allclose(found, expected, atol=1e-4)


def test_default_grids_and_leave_one_out_take_labels():
    X, _, Y, _ = problem(40)
    search = SVMSearchCV(NuSVC(), cv=2, error_score=0).fit(X, scipy.sparse.csr_array(Y))
    assert max(search.param_grid_["nu"]) == 0.3 and search.predict(X).shape == Y.shape
    model = LSSVMClassifier(gamma=0.2)
    expected = (cross_val_predict(model, X, Y, cv=LeaveOneOut()) == Y).all(axis=1).mean()
    assert SVMSearchCV(model, {"C": [1.0]}, cv="loo").fit(X, Y).best_score_ == expected


@pytest.mark.parametrize("method", ["prune", "fourier"])
def test_compression_keeps_each_label_and_target(method):
    X, T, Y, _ = problem(1000)
    X, Z = X[:, :3], np.random.default_rng(1).normal(size=(3000, 3))
    Y[:, 2] = X[:, 0] > 1.8
    model = SVC(gamma=0.2).fit(X, np.column_stack([Y, 0 * Y[:, 0]]))
    small = gpusvm.compress(model, X, method, agreement=0.95)
    theirs, ours = model.predict(Z), small.predict(Z)
    assert small.agreement_ >= 0.95 and not ours[:, 3].any()
    kept = [(ours[theirs[:, j] == side, j] == side).mean() for j in range(3) for side in (0, 1)]
    assert min(kept) > 0.88
    model = SVR(gamma=0.2).fit(X, T)
    assert gpusvm.compress(model, X, method).score(Z, model.predict(Z)) > 0.97


def test_what_cannot_hold_several_outputs_says_so():
    X, T, Y, _ = problem()
    for model, y, format, what in [
        (SVC(), Y, "libsvm", "multilabel"),
        (LinearSVC(), Y, "liblinear", "multilabel"),
        (SVR(), T, "libsvm", "3 targets"),
        (LinearSVR(loss="squared_epsilon_insensitive"), T, "liblinear", "3 targets"),
    ]:
        with pytest.raises(ValueError, match=f"{format} format cannot hold.*{what}"):
            gpusvm.save(model.fit(X, y), io.BytesIO(), format)
        with pytest.raises(ValueError, match="cannot hold a multi"):
            gpusvm.to_sklearn(model)
    with pytest.raises(ValueError, match="cannot hold a one-vs-rest"):
        gpusvm.to_sklearn(SVC(multi_class="ovr").fit(*blobs(60, 3)))


@pytest.mark.parametrize(
    "model",
    [LinearSVC(), LogisticRegression(class_weight="balanced"), LSSVMClassifier(n_centers=20)],
)
def test_dask_fits_and_predicts_labels(model):
    da = pytest.importorskip("dask.array")
    X, _, Y, Z = problem()
    Y = np.column_stack([0 * Y[:, 0], Y])
    model = clone(model).set_params(tol=1e-8)
    lazy = clone(model).fit(da.from_array(X, (40, 5)), da.from_array(Y, (30, 4)))
    found = lazy.predict(da.from_array(Z, (15, 5)))
    assert found.shape == (len(Z), 4)
    assert_array_equal(found.compute(), model.fit(X, Y).predict(Z), strict=True)


def test_a_pickle_from_before_a_parameter_gets_its_default():
    model = SVC().fit(*blobs(60, 3))
    del model.multi_class
    assert pickle.loads(pickle.dumps(model)).get_params()["multi_class"] == "ovo"


@pytest.mark.parametrize("model", [LinearSVC(), LogisticRegression(), SVC()], ids=repr)
def test_a_fit_whose_warning_is_an_error_changes_nothing(model):
    X, y = blobs(60, 3)
    expected = model.fit(X, y).decision_function(X)
    with warnings.catch_warnings(action="error"), pytest.raises(ConvergenceWarning):
        model.set_params(max_iter=1, tol=1e-12).fit(X[:, :2], y > 0)
    assert_array_equal(model.decision_function(X), expected)
