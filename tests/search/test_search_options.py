"""Drawn candidates, out-of-fold predictions, and leave-one-out with pipelines and centres."""

import pickle

import lssvm_oracle as oracle
import numpy as np
import pytest
from helpers import blobs, to_host
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import loguniform
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.decomposition import PCA
from sklearn.feature_selection import SelectKBest
from sklearn.model_selection import (
    KFold,
    LeaveOneOut,
    RandomizedSearchCV,
    ShuffleSplit,
    cross_val_predict,
)
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import StandardScaler

from gpusvm import SVC, SVR, LogisticRegression, LSSVMClassifier, LSSVMRegressor, SVMSearchCV
from gpusvm.backends import cpu_backend
from gpusvm.solvers.lssvm.passes import RowPasses

X, LABELS = blobs(90, 3)
SHUFFLED = KFold(3, shuffle=True, random_state=0)


def test_drawn_candidates_and_their_scores_are_randomized_searchs(put):
    space = {"C": loguniform(0.1, 100), "gamma": loguniform(0.01, 1), "kernel": ["rbf", "poly"]}
    options = {"n_iter": 6, "cv": 3, "random_state": 4}
    theirs = RandomizedSearchCV(SVC(tol=1e-6), space, **options).fit(X, LABELS).cv_results_
    ours = SVMSearchCV(SVC(tol=1e-6), space, **options).fit(put(X), LABELS).cv_results_
    assert ours["params"] == theirs["params"]
    assert_allclose(ours["mean_test_score"], theirs["mean_test_score"])


def test_draws_repeat_without_a_seed_and_need_a_count():
    space = {"C": loguniform(0.1, 100)}
    first, second = (SVMSearchCV(SVC(), space, n_iter=3).fit(X, LABELS) for _ in range(2))
    assert first.cv_results_["params"] == second.cv_results_["params"]
    assert len(SVMSearchCV(SVC(), n_iter=4, cv=2).fit(X, LABELS).cv_results_["params"]) == 4
    with pytest.raises(ValueError, match=r"distribution for 'C'.*n_iter"):
        SVMSearchCV(SVC(), [space]).fit(X, LABELS)


@pytest.mark.parametrize(
    ("model", "y", "method"),
    [
        (SVC(tol=1e-7), np.array(list("abc"))[LABELS], "predict"),
        (SVC(tol=1e-7, probability=True), LABELS, "predict_proba"),
        (SVC(tol=1e-7), (X[:, :3] > 0.5).astype(int), "predict"),
        (SVR(tol=1e-7), np.sin(X[:, :2]), "predict"),
        (LogisticRegression(tol=1e-8), LABELS, "decision_function"),
    ],
)
def test_kept_predictions_are_cross_val_predicts(model, y, method, put):
    weight, kept = 1.0 + np.arange(90) % 2, method == "predict" or method
    search = SVMSearchCV(model, {"C": [0.01, 3]}, cv=SHUFFLED, keep_predictions=kept)
    found = search.fit(put(X), y, sample_weight=weight).best_predictions_
    options = {"cv": SHUFFLED, "method": method, "params": {"sample_weight": weight}}
    expected = cross_val_predict(search.best_estimator_, X, y, **options)
    if method == "predict" and y.dtype.kind != "f":
        assert_array_equal(found, expected)
    else:
        assert_allclose(found, expected, atol=1e-4)
    assert not hasattr(search.set_params(keep_predictions=False).fit(X, y), "best_predictions_")


@pytest.mark.filterwarnings("ignore:Number of classes in training fold")
def test_kept_probabilities_of_a_pipeline_have_columns_for_classes_that_a_fold_lacks():
    y, model = np.where(np.arange(90) == 0, -1, LABELS), LogisticRegression(tol=1e-8)
    model, grid = make_pipeline(StandardScaler(), model), {"logisticregression__C": [1.0]}
    search = SVMSearchCV(model, grid, cv=SHUFFLED, keep_predictions="predict_proba", refit=False)
    expected = cross_val_predict(model, X, y, cv=SHUFFLED, method="predict_proba")
    assert_allclose(search.fit(X, y).best_predictions_, expected, atol=1e-6)
    with pytest.raises(ValueError, match="only 3 of the 4 classes"):
        search.set_params(keep_predictions="decision_function").fit(X, y)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cv": ShuffleSplit(2, random_state=0)}, "test every row once"),
        ({"scoring": ["accuracy", "f1_macro"], "refit": False}, "needs a best candidate"),
        ({"keep_predictions": "predict_proba"}, "no such method"),
        ({"keep_predictions": "predict_proba", "cv": "loo"}, "no probabilities"),
        ({"keep_predictions": "transform"}, "keep_predictions"),
    ],
)
def test_predictions_that_cannot_be_kept_are_refused_before_any_fit(options, message, monkeypatch):
    monkeypatch.setattr("gpusvm.search.cv.Evaluation", None)
    with pytest.raises(ValueError, match=message):
        SVMSearchCV(SVC(), {"C": [1]}, **{"keep_predictions": True} | options).fit(X, LABELS)


def test_a_pickle_from_before_these_options_gets_their_defaults():
    search = SVMSearchCV(SVC(), {"C": [1]})
    del search.n_iter, search.keep_predictions, search.random_state
    assert pickle.loads(pickle.dumps(search)).fit(X, LABELS).n_iter is None


class Blind(TransformerMixin, BaseEstimator):
    def fit(self, X, y=None):
        assert y is None
        return self

    def transform(self, X):
        return X

    def __sklearn_is_fitted__(self):
        return True


def test_leave_one_out_fits_a_pipelines_transformers_once_and_without_y():
    model = make_pipeline(StandardScaler(), PCA(), LSSVMClassifier(gamma=0.3))
    grid = {"pca__n_components": [1, 3], "lssvmclassifier__C": [0.1, 10]}
    search = SVMSearchCV(model, grid, cv="loo", keep_predictions=True).fit(X[:40], LABELS[:40])
    results = search.cv_results_
    for index, params in enumerate(results["params"]):
        rows = model.set_params(**params)[:-1].fit_transform(X[:40])
        expected = cross_val_predict(model[-1], rows, LABELS[:40], cv=LeaveOneOut())
        assert results["mean_test_score"][index] == (expected == LABELS[:40]).mean()
        if index == search.best_index_:
            assert_array_equal(search.best_predictions_, expected)
    blind = make_pipeline(Blind(), LSSVMClassifier())
    assert SVMSearchCV(blind, {}, cv="loo", refit=False).fit(X, LABELS).best_score_ > 0.6


@pytest.mark.parametrize("step", [SelectKBest(k=2), make_union(PCA(), SelectKBest(k=2))])
def test_leave_one_out_refuses_a_step_that_uses_y(step):
    with pytest.raises(ValueError, match="without y, which would leak"):
        SVMSearchCV(make_pipeline(step, LSSVMClassifier()), {}, cv="loo").fit(X, LABELS)


@pytest.fixture
def summed(monkeypatch):
    """The attempts for which normal equations were summed."""
    calls, moments = [], RowPasses.moments
    monkeypatch.setattr(RowPasses, "moments", lambda *a: calls.append(a[2]) or moments(*a))
    return calls


@pytest.mark.parametrize(
    ("n_rows", "centres", "method"), [(200, 150, "normal_cholesky"), (1500, 30, "normal_cg")]
)
def test_all_values_of_c_share_the_work_on_centres(n_rows, centres, method, put, summed):
    X, Y, weight = oracle.problem(n_rows, 8)
    weight[::7], Cs, rows = 0, [100.0, 0.01, 1.0], np.arange(n_rows)
    cheap_kernels = cpu_backend().linalg.costs._replace(kernel_cost=0.01)  # so passes are cheap
    model = oracle.with_costs(LSSVMRegressor, cheap_kernels)
    model = model(n_centers=centres, tol=1e-9, **oracle.RBF)
    fits = list(model._fit_path(put(X), Y, weight, [(rows, rows)], [{"C": C} for C in Cs]))
    assert len(fits) == 3 and [each.method for each in summed] == [method]
    for index, _, fitted in fits:
        vectors, cost = to_host(fitted.support_vectors_), Cs[index] * weight
        expected = oracle.centre_predictions(X, Y, cost, vectors, X[:30], oracle.RBF)
        assert_allclose(fitted.predict(X[:30]), expected, atol=1e-6)


@pytest.mark.parametrize("kernel", ["rbf", "linear", "sigmoid"])
def test_leave_one_out_on_centres_is_that_of_each_c_alone(kernel, put, summed):
    X, Y, weight = oracle.problem(200, 8)
    weight[::7], Cs = 0, [1e3, 0.01, 1.0]
    model = LSSVMRegressor(n_centers=80, **oracle.KERNELS[kernel])
    found = dict(model._loo_path(put(X), Y, weight, [{"C": C} for C in Cs]))
    assert len(summed) == (3 if kernel == "sigmoid" else 1)  # an indefinite kernel shares none
    for index, C in enumerate(Cs):
        alone = model.set_params(C=C, leave_one_out=True).fit(X, Y, weight)
        assert_allclose(found[index], Y - alone.loo_residuals_, atol=1e-6)


@pytest.mark.parametrize(("dtype", "offset"), [("float64", 0), ("float64", 1e6), ("float32", 10)])
def test_wide_rows_meet_their_centres_once(dtype, offset, put, backend, monkeypatch):
    X, Y, weight = oracle.problem(60, 8)
    X, Cs, params = (np.tile(X, 4) + offset).astype(dtype), [1e3, 1.0], {"gamma": 0.05}
    costly_kernels = cpu_backend().linalg.costs._replace(kernel_cost=10)
    model = oracle.with_costs(LSSVMRegressor, costly_kernels)(n_centers=20, tol=1e-9, **params)
    shapes, block = [], backend.kernel_block
    with monkeypatch.context() as patch:
        patch.setattr(backend, "kernel_block", lambda *x: shapes.append(x[1].shape) or block(*x))
        found = dict(model._loo_path(put(X), Y, weight, [{"C": C} for C in Cs]))
    assert shapes.count(X.shape) == 1
    for index, C in enumerate(Cs):
        centres = to_host(model.set_params(C=C).fit(put(X), Y, weight).support_vectors_)
        expected = oracle.centre_predictions(X, Y, C * weight, centres, X, params)
        assert_allclose(model.predict(X.astype(float)), expected, atol=1e-6)
        cost = C * weight * (np.arange(len(X)) != 5)
        expected = oracle.centre_predictions(X, Y, cost, centres, X[5:6], params)
        assert_allclose(found[index][5:6], expected, atol=1e-6)
