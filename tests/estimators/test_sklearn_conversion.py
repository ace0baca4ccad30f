"""from_sklearn and to_sklearn change no prediction."""

import io
import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sklearn.linear_model
import sklearn.svm
from helpers import blobs, to_dense
from model_zoo import SMALL, ZOO, assert_same_outputs, dataset, fitted, outputs
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.pipeline import make_pipeline

import gpusvm

# scikit-learn deprecates its own probability=True, and SciPy an option that its 1.6 uses.
pytestmark = pytest.mark.filterwarnings(
    "ignore:.*probability.*:FutureWarning", "ignore:.*L-BFGS-B:DeprecationWarning"
)

REFUSED = {"svc-laplacian": "laplacian", "svr-chi2": "chi2"}
REFUSED |= {name: "cannot hold a" for name in ZOO if name.endswith(("targets", "labels", "ovr"))}
REFUSED |= {name: "has no LSSVM" for name in ZOO if name.startswith("lssvm")}
SHARED = [name for name in ZOO if name not in (*REFUSED, "logistic-3", "svc-tempered")]
HAS_MULTI_CLASS = "multi_class" in sklearn.linear_model.LogisticRegression().get_params()


@pytest.mark.parametrize("name", SHARED)
def test_a_round_trip_from_scikit_learn_changes_nothing(name):
    estimator, parameters, _ = ZOO[name]
    X, y, Z = dataset(name)
    if estimator == "LogisticRegression":
        theirs = sklearn.linear_model.LogisticRegression().fit(X, y)
    else:
        theirs = getattr(sklearn.svm, estimator)(**parameters).fit(X, y)
    ours, file = gpusvm.from_sklearn(theirs), io.BytesIO()
    assert type(ours) is getattr(gpusvm, estimator)
    assert_same_outputs(outputs(ours, Z), outputs(theirs, Z), 1e-9)
    gpusvm.save(ours, file)
    loaded = gpusvm.load(io.BytesIO(file.getvalue()))
    assert_same_outputs(outputs(loaded, Z), outputs(ours, Z))
    back = pickle.loads(pickle.dumps(gpusvm.to_sklearn(loaded)))
    assert_same_outputs(outputs(back, Z), outputs(theirs, Z))
    assert back.get_params() == theirs.get_params()


@pytest.mark.parametrize("name", SHARED)
def test_scikit_learn_predicts_with_our_models_and_can_refit_them(name):
    ours, Z = fitted(name)
    theirs = gpusvm.to_sklearn(ours, allow_rough_probabilities=name == "svc")
    found, expected = outputs(theirs, Z), outputs(ours, Z)
    if name == "svc":
        assert_allclose(found.pop("predict_proba"), expected.pop("predict_proba"), atol=0.005)
    assert_same_outputs(found, expected, 1e-9)
    for attribute in "support_", "n_support_", "dual_coef_", "intercept_", "coef_":
        if hasattr(ours, attribute):
            assert_allclose(*(to_dense(getattr(m, attribute)) for m in (theirs, ours)), atol=1e-9)
    assert clone(theirs).fit(*dataset(name)[:2]).predict(Z).shape == (Z.shape[0],)


@pytest.mark.parametrize("k", [2, 3])
@pytest.mark.parametrize(
    "parameters",
    [{"C": 4.0}, {"l1_ratio": 1.0}, {"penalty": "elasticnet", "l1_ratio": 0.5}, {"penalty": None}],
)
@pytest.mark.filterwarnings("ignore:Setting penalty=None")
def test_logistic_regression_keeps_its_objective_through_scikit_learn(parameters, k):
    X, y = blobs(classes=k, separation=0.7)
    ours = gpusvm.LogisticRegression(tol=1e-8, max_iter=5000, **parameters).fit(X, y)
    theirs = gpusvm.to_sklearn(ours)
    for model in theirs, gpusvm.from_sklearn(theirs):
        assert_same_outputs(outputs(model, X), outputs(ours, X), 1e-12)
        assert_allclose(clone(model).fit(X, y).predict_proba(X), ours.predict_proba(X), atol=1e-4)


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("solver", ["liblinear", "newton-cg", "newton-cholesky", "sag", "saga"])
@pytest.mark.filterwarnings("ignore:.*liblinear.*:FutureWarning")
def test_every_solver_of_logistic_regression_converts(solver, fit_intercept):
    X, y = blobs(classes=2 if solver == "liblinear" else 3)
    options = {"solver": solver, "fit_intercept": fit_intercept, "tol": 0.01}
    theirs = sklearn.linear_model.LogisticRegression(**options).fit(X, y)
    ours = gpusvm.from_sklearn(theirs)
    assert ours.solver == solver
    for model in ours, gpusvm.to_sklearn(ours):
        assert_same_outputs(outputs(model, X), outputs(theirs, X), 1e-12)
        assert_array_equal(model.intercept_, theirs.intercept_, strict=True)


def test_a_sparse_model_without_support_vectors_still_takes_sparse_rows():
    X, y = blobs()
    X = scipy.sparse.csr_matrix(X)
    ours, theirs = (source.SVR(epsilon=100).fit(X, y) for source in (gpusvm, sklearn.svm))
    for model in ours, gpusvm.from_sklearn(theirs):
        assert_allclose(gpusvm.to_sklearn(model).predict(X), theirs.predict(X))


def test_names_string_labels_float32_and_callable_kernels_carry_over():
    X, y = blobs(classes=3)
    labels = np.array(["b", "c", "a"])[y]
    frame = pd.DataFrame(X.astype(np.float32), columns=list("wxyz"))
    for rows, kernel in (frame, "rbf"), (X, lambda A, B: A @ B.T):
        for source, convert in (gpusvm, gpusvm.to_sklearn), (sklearn.svm, gpusvm.from_sklearn):
            model = source.SVC(kernel=kernel).fit(rows, labels)
            assert_array_equal(convert(model).predict(rows[:20]), model.predict(rows[:20]))


def test_values_of_exactly_zero_keep_their_label():
    text = "solver_type L2R_LR\nnr_class 2\nlabel 0 1\nnr_feature 1\nbias -1\nw\n2\n"
    for model, X in [
        (gpusvm.load(io.StringIO(text)), [[0.0]]),
        (gpusvm.OneClassSVM().fit([[1.0]] * 4), [[1.0]]),
    ]:
        assert model.decision_function(X) == 0
        assert gpusvm.to_sklearn(model).predict(X) == model.predict(X) == 1


def test_a_libsvm_model_converts_and_takes_sparse_rows():
    model = gpusvm.load(io.BytesIO(SMALL.replace(b"label 5 1 3", b"label 1 3 5")))
    X = scipy.sparse.csr_matrix(blobs(features=3)[0])
    assert_same_outputs(outputs(gpusvm.to_sklearn(model), X), outputs(model, X), 1e-9)


def test_conversions_that_would_change_predictions_are_refused():
    for name, cause in REFUSED.items():
        with pytest.raises(ValueError, match=cause):
            gpusvm.to_sklearn(fitted(name)[0])
    with pytest.raises(ValueError, match="allow_rough_probabilities"):
        gpusvm.to_sklearn(fitted("svc")[0])
    text = "solver_type L2R_L2LOSS_SVC\nnr_class 3\nlabel 2 0 1\nnr_feature 1\nbias -1\nw\n1 2 3\n"
    model = gpusvm.load(io.StringIO(text))
    with pytest.raises(ValueError, match=r"ties in the order \[2, 0, 1\]"):
        gpusvm.to_sklearn(model)
    assert gpusvm.to_sklearn(model, allow_other_ties=True).predict([[1.0]]) == 1
    X, y = blobs(classes=3)
    with pytest.raises(TypeError, match="RidgeClassifier"):
        gpusvm.from_sklearn(make_pipeline(sklearn.linear_model.RidgeClassifier()).fit(X, y))
    with pytest.raises(ValueError, match="not fitted"):
        gpusvm.from_sklearn(sklearn.svm.SVC())


@pytest.mark.parametrize(("multi_class", "k"), [("multinomial", 2), ("ovr", 3)])
def test_multi_class_of_older_releases_decides_the_probabilities(multi_class, k):
    X, y = blobs(classes=k)
    theirs = sklearn.linear_model.LogisticRegression().fit(X, y)
    values = theirs.decision_function(X)
    theirs.multi_class = multi_class  # a parameter until scikit-learn 1.8
    shares = np.exp(np.column_stack([-values, values])) if k == 2 else 1 / (1 + np.exp(-values))
    ours, file = gpusvm.from_sklearn(theirs), io.BytesIO()
    gpusvm.save(ours, file)
    for model in ours, gpusvm.load(io.BytesIO(file.getvalue())):
        assert_allclose(model.decision_function(X), values)
        assert_allclose(model.predict_proba(X), shares / shares.sum(axis=1, keepdims=True))
        assert_allclose(model.predict_log_proba(X), np.log(model.predict_proba(X)))
    if HAS_MULTI_CLASS:
        assert_same_outputs(outputs(gpusvm.to_sklearn(ours), X), outputs(theirs, X), 1e-12)
    else:
        with pytest.raises(ValueError, match="probabilities would change"):
            gpusvm.to_sklearn(ours)
