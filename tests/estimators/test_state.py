"""An estimator's attributes: a subclass's own, those that users assign, and those threads share."""

import io
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import sklearn.linear_model
from helpers import blobs, to_host
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import NotFittedError
from sklearn.gaussian_process.kernels import RBF

import gpusvm

X, y = blobs(60, 3)
CLASSIFIERS = ["SVC", "NuSVC", "LinearSVC", "LogisticRegression", "LSSVMClassifier"]
OTHERS = ["SVR", "NuSVR", "LinearSVR", "LSSVMRegressor", "OneClassSVM"]


@pytest.mark.parametrize("name", CLASSIFIERS + OTHERS)
def test_a_refit_replaces_its_own_attributes_and_no_others(name):
    class Shifted(getattr(gpusvm, name)):
        def fit(self, X, y):
            self.shift_ = X.mean(axis=0)
            super().fit(X - self.shift_, y)
            self._fitted, self._labels, self._name, self._kind = True, [], "shifted", 1
            return self

    model = Shifted().fit(X[:30, :3], y[:30] % 2)
    earlier = model.intercept_
    assert_array_equal(model.fit(X, y).shift_, X.mean(axis=0))
    assert_array_equal(model.intercept_, Shifted().fit(X, y).intercept_)
    assert model.predict(X).shape == y.shape and model.__getstate__()["_labels"] == []
    assert model.intercept_ is not earlier and model.n_features_in_ == 4


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_assigned_classes_are_predicted_saved_and_pickled(put, name):
    model = getattr(gpusvm, name)().fit(put(X), y)
    codes = to_host(model.predict(put(X)))
    for labels in np.array([30, 10, 20]), ["z", "y", "x"]:
        model.classes_, file = labels, io.BytesIO()
        gpusvm.save(model, file)
        for each in (
            model,
            pickle.loads(pickle.dumps(model)),
            gpusvm.load(io.BytesIO(file.getvalue())),
        ):
            assert_array_equal(to_host(each.predict(put(X))), np.array(labels)[codes])
    model.classes_ = np.arange(3)
    model.predict(put(X))
    model.classes_[:] = 5
    assert set(to_host(model.predict(put(X)))) == {5}
    model.classes_ = np.arange(2)
    with pytest.raises(ValueError, match="the model has 3 classes"):
        model.predict(X)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_weights_may_be_assigned_to_an_unfitted_model(put, n_classes):
    theirs, ours = (
        sklearn.linear_model.LogisticRegression().fit(X, y % n_classes),
        gpusvm.LogisticRegression(),
    )
    ours.coef_, ours.intercept_ = theirs.coef_, theirs.intercept_
    assert_allclose(to_host(ours.predict_proba(put(X))), theirs.predict_proba(X))
    with pytest.raises(NotFittedError, match="classes_"):
        ours.predict(X)
    ours.classes_ = theirs.classes_
    assert_array_equal(pickle.loads(pickle.dumps(ours)).predict(X), theirs.predict(X))
    with pytest.raises(ValueError, match="expecting 4 features"):
        ours.predict(X[:, :3])


def test_edits_of_the_weights_reach_every_backend(put):
    model = gpusvm.LinearSVR()
    model.coef_, model.intercept_ = np.ones(4), 0.5
    for _ in range(2):
        assert_allclose(to_host(model.predict(put(X))), X @ model.coef_ + 0.5)
        model.coef_[0] += 1


@pytest.mark.parametrize(
    "model", [gpusvm.SVC(), gpusvm.OneClassSVM(), gpusvm.LSSVMRegressor(n_centers=9)]
)
def test_a_kernel_objects_parameters_wait_for_the_next_fit(model):
    method = getattr(model, "decision_function", model.predict)
    model.set_params(kernel=RBF()).fit(X, y)
    before = method(X)
    model.set_params(kernel__length_scale=5.0)
    assert_array_equal(method(X), before)
    model.fit(X, y)
    assert np.abs(method(X) - before).max() > 0.01


@pytest.mark.parametrize("name", ["LinearSVC", "SVC"])
def test_threads_share_a_model_from_its_first_prediction(name):
    model = getattr(gpusvm, name)().fit(X, y)
    saved, interval = pickle.dumps(model), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            found = [list(pool.map(pickle.loads(saved).predict, [X] * 4)) for _ in range(100)]
    finally:
        sys.setswitchinterval(interval)
    assert (np.array(found) == model.predict(X)).all()
