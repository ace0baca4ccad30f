"""A weight of 2 counts as two rows in probabilities too."""

import numpy as np
import pytest
from helpers import blobs, to_host
from numpy.testing import assert_allclose

import gpusvm

MODELS = {
    "SVC": lambda **more: gpusvm.SVC(tol=1e-8, **more),
    "NuSVC": lambda **more: gpusvm.NuSVC(nu=0.7, tol=1e-8, **more),
    "leave-one-out": lambda **more: gpusvm.LSSVMClassifier(solver="cholesky", **more),
    "folds": lambda **more: gpusvm.LSSVMClassifier(solver="cg", **more),
}


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("name", MODELS)
def test_whole_weights_equal_repeated_rows(put, name, n_classes):
    X, y = blobs(60, n_classes)
    counts = np.random.default_rng(0).integers(0, 4, len(y))
    model = MODELS[name](probability=True, gamma=0.3)
    expected = model.fit(X.repeat(counts, axis=0), y.repeat(counts)).predict_proba(X)
    found = model.fit(put(X), y, sample_weight=counts).predict_proba(put(X))
    assert_allclose(to_host(found), expected, atol=2e-3)


@pytest.mark.parametrize("total", [200, 10**9])
@pytest.mark.parametrize("name", ["SVC", "leave-one-out", "folds"])
def test_counts_of_each_outcome_give_their_frequencies(name, total):
    X, y = np.linspace(-1, 1, 15).repeat(2)[:, None], np.tile([0, 1], 15)
    share = (1 + 0.9 * X[:, 0]) / 2
    model = MODELS[name](probability=True, gamma=0.5, C=20 / total)
    model.fit(X, y, sample_weight=np.rint(total * np.where(y, share, 1 - share)))
    assert_allclose(model.predict_proba(X)[:, 1], share, atol=0.15)  # as near as one sigmoid gets


@pytest.mark.parametrize("name", ["SVC", "leave-one-out", "folds"])
def test_importance_weights_do_not_make_noise_look_certain(name):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(300, 20)), rng.integers(2, size=300)
    model = MODELS[name](probability=True).fit(X[:200], y[:200], rng.uniform(100, 500, 200))
    assert np.abs(model.predict_proba(X[200:]) - 0.5).max() < 0.3


@pytest.mark.parametrize("name", ["SVC", "leave-one-out"])
def test_weights_that_sum_to_one_do_not_flatten_probabilities(name):
    X, y = blobs(100)
    expected = MODELS[name](probability=True).fit(X, y).predict_proba(X)
    model = MODELS[name](probability=True, C=100).fit(X, y, sample_weight=np.full(100, 0.01))
    assert_allclose(model.predict_proba(X), expected, atol=1e-5)
