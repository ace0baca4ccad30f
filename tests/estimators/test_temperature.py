"""Temperature scaling of one-vs-one values, and when it replaces pairwise coupling."""

import io
import pickle

import numpy as np
import pytest
import scipy.sparse
from helpers import blobs, to_host
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.metrics import log_loss

import gpusvm
from gpusvm import SVC, NuSVC, SVMSearchCV
from gpusvm.training.temperature import fit_temperature


def clusters(n_classes, noise, n_rows=8):
    """Training rows and labels, and as many others."""
    rng, y = np.random.default_rng(0), np.arange(2 * n_classes * n_rows) % n_classes
    X = rng.normal(size=(n_classes, 16))[y] + noise * rng.normal(size=(len(y), 16))
    half = len(y) // 2
    return X[:half], y[:half], X[half:], y[half:]


@pytest.mark.parametrize("n_classes", [2, 5])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_probabilities_follow_the_documented_formula(n_classes, dtype, put):
    X, y = blobs(100, n_classes)
    model = SVC(probability=True, calibration="temperature", decision_function_shape="ovo")
    model.fit(put(X, dtype=dtype), y)
    values = model.decision_function(X.astype(dtype).astype(float)).reshape(100, -1)
    against = np.zeros((100, n_classes, n_classes))
    first, second = np.triu_indices(n_classes, 1)
    against[:, first, second] = values if n_classes == 2 else -values
    against -= against.swapaxes(1, 2).copy()
    shares = 1 / np.exp(against / model.temperature_).sum(axis=2)
    expected = shares / shares.sum(axis=1, keepdims=True)
    assert_allclose(to_host(model.predict_proba(put(X, dtype=dtype))), expected, atol=1e-5)
    assert_allclose(model.predict_log_proba(X), np.log(expected), atol=1e-4)


def test_the_temperature_of_a_softmax_is_recovered():
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(4000, 6))
    codes = (scores / 0.4 + rng.gumbel(size=scores.shape)).argmax(axis=1)
    others = np.arange(5) + (np.arange(5) >= codes[:, None])
    leads = np.take_along_axis(scores, codes[:, None], 1) - np.take_along_axis(scores, others, 1)
    table = np.where(others > codes[:, None], leads, -leads)
    assert fit_temperature(table, codes, np.ones(4000), 4000) == pytest.approx(0.4, rel=0.05)


@pytest.mark.parametrize("kind", [SVC, NuSVC])
def test_many_classes_stay_sharp_by_default(kind):
    X, y, Z, t = clusters(40, 0.3)
    model, coupled = (kind(probability=True, calibration=x).fit(X, y) for x in ("auto", "coupling"))
    assert coupled.temperature_ is None and coupled.predict_proba(Z).max(axis=1).mean() < 0.5
    assert model.score(Z, t) == 1 and model.predict_proba(Z).max(axis=1).mean() > 0.95
    assert_array_equal(model.decision_function(Z), coupled.decision_function(Z))
    assert pickle.loads(pickle.dumps(model)).temperature_ == model.temperature_ > 0


def test_overlapping_classes_are_not_overconfident():
    X, y, Z, t = clusters(30, 1.2, 15)
    found = SVC(probability=True, calibration="temperature").fit(X, y).predict_proba(Z)
    accuracy = (found.argmax(axis=1) == t).mean()
    assert accuracy < 0.8 and found.max(axis=1).mean() == pytest.approx(accuracy, abs=0.07)


def test_coupling_stays_for_few_classes_and_where_it_is_better():
    assert SVC(probability=True).fit(*clusters(9, 0.3)[:2]).temperature_ is None
    # Ordered classes: far pairs are far surer than near ones, which one temperature cannot say.
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1600, 2))
    y = np.digitize(X[:, 0] + 0.7 * rng.normal(size=1600), np.linspace(-1.5, 1.5, 10))
    auto, tempered = (
        SVC(probability=True, calibration=x).fit(X[:800], y[:800]) for x in ("auto", "temperature")
    )
    assert auto.temperature_ is None
    assert log_loss(y[800:], auto.predict_proba(X[800:])) < log_loss(
        y[800:], tempered.predict_proba(X[800:])
    )


def test_weights_count_as_rows_and_a_class_without_any_is_ruled_out():
    X, y, Z, _ = clusters(6, 1.0)
    weight = (1 + np.arange(len(y)) // 6 % 3) * (y != 2)
    model = SVC(probability=True, calibration="temperature", gamma=0.05, tol=1e-8)
    found = model.fit(X, y, sample_weight=weight).predict_proba(Z)
    expected = model.fit(X.repeat(weight, axis=0), y.repeat(weight)).predict_proba(Z)
    assert found[:, 2].max() < 1e-15
    assert_allclose(np.delete(found, 2, axis=1), expected, atol=1e-4)


@pytest.mark.parametrize("n_rows", [2, 4])
def test_classes_too_small_to_hold_out_stay_sharp_too(n_rows):
    X, y, Z, t = clusters(30, 0.3, n_rows)
    assert log_loss(t, SVC(probability=True).fit(X, y).predict_proba(Z)) < 0.2


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_matrix])
def test_held_out_values_class_by_class_are_those_of_all_pairs(form, monkeypatch):
    X, y, _, _ = clusters(12, 1.0)
    weight = (y != 3) * ((y != 11) | (np.arange(len(y)) < 30))  # an absent class, and a small one
    model = SVC(probability=True, calibration="temperature")
    expected = clone(model).fit(form(X), y, sample_weight=weight)
    monkeypatch.setattr("gpusvm.training.own_values._CLASS_BY_CLASS_FROM", 3)
    model.fit(form(X), y, sample_weight=weight)
    assert_allclose([model.probA_, model.probB_], [expected.probA_, expected.probB_], atol=1e-8)
    assert model.temperature_ == pytest.approx(expected.temperature_)


def test_a_search_scores_the_tempered_probabilities():
    X, y, _, _ = clusters(12, 0.3, 12)
    search = SVMSearchCV(SVC(probability=True), {"C": [1]}, cv=2, scoring="neg_log_loss")
    assert search.fit(X, y).best_score_ > -0.2


def test_libsvm_and_scikit_learn_get_the_coupled_probabilities_with_a_warning():
    X, y, Z, _ = clusters(12, 0.3)
    model, file = SVC(probability=True).fit(X, y), io.BytesIO()
    expected = SVC(probability=True, calibration="coupling").fit(X, y).predict_proba(Z)
    with pytest.warns(UserWarning, match="no temperature scaling"):
        gpusvm.save(model, file, "libsvm")
    assert_allclose(gpusvm.load(io.BytesIO(file.getvalue())).predict_proba(Z), expected, atol=1e-9)
    with pytest.warns(UserWarning, match="no temperature scaling"):
        gpusvm.to_sklearn(model)
    converted = gpusvm.to_sklearn(model, allow_rough_probabilities=True)
    assert_allclose(converted.predict_proba(Z), expected, atol=1e-9)


def test_outputs_without_pairs_refuse_a_temperature():
    with pytest.raises(ValueError, match="for pairs of classes"):
        SVC(probability=True, calibration="temperature", multi_class="ovr").fit(*blobs(60, 3))
