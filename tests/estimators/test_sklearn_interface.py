"""The kernel SVMs under scikit-learn's checks, its own SVM tests and its meta-estimators."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import sklearn.svm
from helpers import blobs
from numpy.testing import assert_allclose
from sklearn.calibration import CalibratedClassifierCV
from sklearn.model_selection import GridSearchCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks
from svm_oracles import NAMES

import gpusvm
from gpusvm import SVC, SVMSearchCV


def expected_failures(estimator):
    failures = {"check_array_api_same_namespace": "a model predicts on any backend, on purpose"}
    if getattr(estimator, "gamma", None) == "scale":
        reason = "as in scikit-learn: gamma='scale' ignores weights, and tol is above 1e-7"
        for form in "dense", "sparse":
            failures[f"check_sample_weight_equivalence_on_{form}_data"] = reason
    if isinstance(estimator, gpusvm.NuSVC):
        failures["check_class_weight_classifiers"] = "its weights make nu infeasible"
    return failures


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@parametrize_with_checks(
    [
        *(getattr(gpusvm, name)() for name in NAMES),
        SVC(gamma=0.3, tol=1e-10),
        SVC(multi_class="ovr"),
        gpusvm.SVR(kernel="linear", gamma="auto", tol=1e-10),
        SVMSearchCV(SVC(), {"C": [0.1, 1.0]}, cv=2, error_score="raise"),
    ],
    expected_failed_checks=expected_failures,
)
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.slow
def test_scikit_learns_own_svm_tests_pass(tmp_path):
    pytest.importorskip("sklearn.svm.tests")
    root = Path(__file__).parents[2]
    paths = [
        root / "tests" / "support",
        Path(gpusvm.__file__).parents[1],
        os.getenv("PYTHONPATH", ""),
    ]
    options = "-q --tb=short -p no:cacheprovider -p sklearn_suite --pyargs sklearn.svm.tests"
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *options.split()],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-4000:]
    assert "xfailed" in done.stdout, "the estimators were not swapped in"


@pytest.mark.parametrize("name", NAMES)
def test_parameters_are_scikit_learns_and_a_few_more(name):
    theirs = getattr(sklearn.svm, name)().get_params()
    expected = theirs | {"device": "auto", "warm_start": False}
    if "probability" in theirs:
        expected |= {"probability": False, "multi_class": "ovo", "calibration": "auto"}
    assert getattr(gpusvm, name)().get_params() == expected
    assert not hasattr(getattr(gpusvm, name)(**theirs).fit(*blobs()), "predict_proba")


@pytest.mark.parametrize(
    ("wrap", "method"),
    [
        (lambda model: make_pipeline(StandardScaler(), model), "decision_function"),
        (lambda model: GridSearchCV(model, {"C": [0.1, 1, 10]}), "decision_function"),
        (lambda model: CalibratedClassifierCV(model, ensemble=False), "predict_proba"),
        (OneVsRestClassifier, "decision_function"),
    ],
    ids=["Pipeline", "GridSearchCV", "CalibratedClassifierCV", "OneVsRestClassifier"],
)
def test_meta_estimators_give_what_they_give_over_libsvm(wrap, method):
    X, y = blobs(120, 3)
    ours, theirs = (wrap(make(tol=1e-7)).fit(X, y) for make in (SVC, sklearn.svm.SVC))
    assert_allclose(getattr(ours, method)(X), getattr(theirs, method)(X), atol=1e-3)


def test_feature_names_are_kept_and_checked():
    X, y = blobs()
    frame = pytest.importorskip("pandas").DataFrame(X, columns=list("abcd"))
    model = SVC().fit(frame, y)
    assert model.feature_names_in_.tolist() == list("abcd")
    assert_allclose(model.decision_function(frame), SVC().fit(X, y).decision_function(X))
    with pytest.raises(ValueError, match="same order"):
        model.predict(frame[list("dcba")])


@pytest.mark.parametrize("library", ["torch", "jax.numpy"])
def test_other_libraries_get_their_own_arrays_back(library):
    xp = pytest.importorskip(library)
    X, y = blobs(90, 3)
    X = X.astype(np.float32)
    rows, expected = xp.asarray(X), SVC(probability=True).fit(X, y)
    model = SVC(probability=True).fit(rows, xp.asarray(y))
    results = [model.predict(rows), model.predict_proba(rows), model.dual_coef_, model.support_]
    assert {type(result) for result in results} == {type(rows)}
    assert_allclose(np.asarray(results[1]), expected.predict_proba(X), atol=1e-6)
    called = SVC(kernel=lambda A, B: xp.exp(0.1 * A @ B.T)).fit(rows, y)
    assert type(called.predict(rows)) is type(rows) and called.score(rows, y) > 0.7
