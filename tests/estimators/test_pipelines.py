"""Pipelines through `to_sklearn`, `from_sklearn` and `compress`."""

import io
import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sklearn.svm
from exported import run_c, run_onnx
from helpers import blobs
from model_zoo import assert_same_outputs, outputs
from numpy.testing import assert_array_equal
from pipeline_zoo import fitted_pipeline, raw_rows
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.model_selection import GridSearchCV, TunedThresholdClassifierCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, OneHotEncoder, StandardScaler

import gpusvm


def mixed_frame():
    X, y = blobs(200, features=2)
    frame = pd.DataFrame(X, columns=["a", "b"]).assign(colour=np.take(["red", "blue"], y))
    columns = (StandardScaler(), ["a", "b"]), (OneHotEncoder(sparse_output=False), ["colour"])
    return frame, y, make_column_transformer(*columns).set_output(transform="pandas")


def test_any_pipeline_converts_both_ways_and_shares_nothing():
    frame, y, columns = mixed_frame()
    tail = make_pipeline(PCA(3), None, sklearn.svm.SVC())
    theirs = make_pipeline(columns, "passthrough", tail).fit(frame, y)
    before, ours = pickle.dumps(theirs), gpusvm.from_sklearn(theirs)
    back = gpusvm.to_sklearn(ours)
    assert (type(ours[-1][-1]), type(back[-1][-1])) == (gpusvm.SVC, sklearn.svm.SVC)
    assert b"gpusvm" not in pickle.dumps(back)
    for each in ours, back, gpusvm.to_sklearn(theirs):
        assert each.get_params().keys() >= {"columntransformer", "pipeline__svc__C"}
        assert_same_outputs(outputs(each, frame), outputs(theirs, frame), 1e-9)
        each[-1][0].components_[:] = 0
    assert pickle.dumps(theirs) == before


def test_a_search_converts_as_its_best_estimator():
    X, y, Z = raw_rows()
    plain = make_pipeline(StandardScaler(), sklearn.svm.SVC())
    search = GridSearchCV(plain, {"svc__C": [0.01, 3]}, cv=2).fit(X, y)
    ours = gpusvm.from_sklearn(search)
    assert_same_outputs(outputs(ours, Z), outputs(search, Z), 1e-9)
    again = gpusvm.SVMSearchCV(ours, {"svc__C": [3]}, cv=2).fit(X, y)
    assert_same_outputs(outputs(gpusvm.to_sklearn(again), Z), outputs(again, Z), 1e-9)


def test_the_last_steps_refusals_still_hold():
    with pytest.raises(ValueError, match="multilabel"):
        gpusvm.to_sklearn(fitted_pipeline("labels")[0])


@pytest.mark.parametrize("svm", [gpusvm.SVC, sklearn.svm.SVC])
def test_compress_takes_raw_rows_and_changes_neither_them_nor_the_pipeline(svm):
    X, y = blobs(400, features=2)
    X = X * [1e3, 1e-3] + 50
    model = make_pipeline(StandardScaler(copy=False), PCA(), svm()).fit(X.copy(), y)
    before, rows = pickle.dumps(model), X.copy()
    small = gpusvm.compress(model, rows, size=12)
    assert_array_equal(rows, X)
    assert pickle.dumps(model) == before and small[0] is not model[0]
    assert len(small[-1].support_) == 12
    assert (small.predict(X.copy()) == model.predict(X.copy())).mean() > 0.97


def test_compress_takes_texts_and_frames():
    frame, y, columns = mixed_frame()
    texts = [f"{colour} word{i % 7} other{i % 5}" for i, colour in enumerate(frame["colour"])]
    for first, X in (columns, frame), (TfidfVectorizer(), texts):
        model = make_pipeline(first, gpusvm.SVC()).fit(X, y)
        assert_array_equal(gpusvm.compress(model, X, agreement=1.0).predict(X), model.predict(X))
    small = gpusvm.compress(model, (text for text in texts), agreement=1.0)
    assert_array_equal(small.predict(texts), model.predict(texts))


def test_a_wrapper_that_refits_is_not_taken_for_a_search():
    tuned = TunedThresholdClassifierCV(gpusvm.LinearSVC(), cv=2, thresholds=3).fit(*blobs())
    with pytest.raises(TypeError, match="got TunedThresholdClassifierCV"):
        gpusvm.to_sklearn(tuned)


def test_a_subclass_is_told_that_its_own_predictions_are_left_behind():
    class Flipped(gpusvm.SVC):
        def predict(self, X):
            return 1 - super().predict(X)

    X, y = blobs()
    model = make_pipeline(StandardScaler(), Flipped()).fit(X, y)
    for convert in (
        gpusvm.to_sklearn,
        lambda model: gpusvm.save(model, io.BytesIO()),
        lambda model: gpusvm.compress(model, X, size=9),
    ):
        with pytest.warns(UserWarning, match="Flipped has its own predict,.* as SVC does"):
            convert(model)


def test_imbalanced_learns_pipeline_keeps_its_class_and_its_sampler():
    imblearn = pytest.importorskip("imblearn")
    X, y = blobs(200, separation=3)
    steps = StandardScaler(), imblearn.over_sampling.RandomOverSampler(random_state=0), gpusvm.SVC()
    model = imblearn.pipeline.make_pipeline(*steps).fit(X, y)
    theirs = gpusvm.to_sklearn(model)
    for each in theirs, gpusvm.from_sklearn(theirs), gpusvm.compress(model, X, agreement=1.0):
        assert type(each) is type(model) and type(each[1]) is type(model[1])
        assert_array_equal(each.predict(X), model.predict(X))


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_tables_levels_are_raw_values(dtype, tmp_path):
    levels = [[0.1, 7.3, 1000], [-5, 1 / 3]]
    grid = np.array([[a, b] for a in levels[0] for b in levels[1]], dtype)
    model = make_pipeline(StandardScaler(), MinMaxScaler(), gpusvm.SVC(C=100))
    model.fit(grid.astype(np.float64), [0, 1, 1, 0, 0, 1])
    table = gpusvm.compress(model, grid[:3], "table", levels=levels)
    assert_array_equal(table.predict(grid), model.predict(grid))
    assert_array_equal(run_onnx(table, grid, tmp_path)["label"], model.predict(grid))
    assert_array_equal(run_c(table, grid, tmp_path)["label"], model.predict(grid))
    mixing = make_pipeline(PCA(), gpusvm.SVC()).fit(grid, np.arange(6) % 2)
    with pytest.raises(ValueError, match="levels needs a Pipeline whose other steps"):
        gpusvm.compress(mixing, grid, "table", levels=levels)


def test_a_tables_levels_are_scaled_as_sparse_rows_are():
    levels = np.arange(12, dtype=np.float32) * 1.37
    X = scipy.sparse.csr_array(np.array([[a, b] for a in levels for b in levels]))
    model = make_pipeline(StandardScaler(with_mean=False), gpusvm.SVC()).fit(X, X.sum(axis=1) > 15)
    table = gpusvm.compress(model, X[:20], "table", levels=[levels, levels])
    assert_array_equal(table.predict(X), model.predict(X))


@pytest.mark.parametrize("method", ["prune", "fourier"])
def test_a_compressed_pipeline_can_be_saved(method, tmp_path):
    model, Z = fitted_pipeline("standard")
    gpusvm.save(small := gpusvm.compress(model, Z, method, size=20), tmp_path / "small")
    assert_same_outputs(outputs(gpusvm.load(tmp_path / "small"), Z), outputs(small, Z))
    assert_array_equal(run_onnx(small, Z, tmp_path)["label"], small.predict(Z))
