"""Dask data frames are scored lazily, and fitted as arrays are."""

import numpy as np
import pytest
from dask_frames import COLUMNS, FRAMES, REGRESSORS, SLOPES, dd, frame, pd
from helpers import blobs
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

from gpusvm import SVC, SVR, LogisticRegression, OneClassSVM, SVMSearchCV

X, CODES = blobs(120, classes=3)
WORDS = np.array(["ham", "spam", "eggs"])[CODES]
ROWS = pd.DataFrame(X, columns=list("abcd"), index=np.arange(120) // 2 * 7)


@pytest.mark.parametrize(
    ("estimator", "y", "methods"),
    [
        (SVC(probability=True), WORDS, "predict decision_function predict_proba"),
        (LogisticRegression(), CODES > 0, "predict decision_function predict_log_proba"),
        (LogisticRegression(), 1 * (X[:, :2] > 0), "predict"),
        (SVR(), X[:, 0], "predict"),
        (OneClassSVM(), None, "predict score_samples"),
    ],
)
def test_results_are_the_local_ones_under_the_frames_index(estimator, y, methods):
    model, lazy = clone(estimator).fit(ROWS, y), dd.from_pandas(ROWS, 5)
    kept = (ROWS.index > 200) & (ROWS.a > -1)  # which empties the first partition
    for name in methods.split():
        result = getattr(model, name)(lazy[(lazy.index.to_series() > 200) & (lazy.a > -1)])
        found, expected = result.compute(), getattr(model, name)(ROWS[kept])
        assert isinstance(result, dd.Series if expected.ndim == 1 else dd.DataFrame)
        assert found.index.equals(ROWS.index[kept]) and np.all(found.dtypes == result.dtypes)
        assert expected.ndim == 1 or [*found] == [*result.columns] == [*"012"[: expected.shape[1]]]
        (assert_allclose if expected.dtype == float else assert_array_equal)(found, expected)


@pytest.mark.parametrize(
    ("dtypes", "result"),
    [
        ("float32", "float32"),
        ("Float32", "float32"),
        ("float[pyarrow]", "float32"),
        ("Int64", "float64"),
        ({"a": bool, "b": "int8", "c": "category"}, "float64"),
    ],
)
def test_columns_of_any_numeric_type_fit_and_predict(dtypes, result):
    rows = (4 * ROWS).round().astype(dtypes)
    lazy, local = dd.from_pandas(rows, 3), LogisticRegression(tol=1e-8).fit(rows, CODES)
    values = clone(local).fit(lazy, CODES).decision_function(lazy)
    assert set(values.dtypes) == set(values.compute().dtypes) == {np.dtype(result)}
    assert_allclose(values.compute(), local.decision_function(rows), atol=1e-2)


def test_nothing_is_read_until_computed_and_the_model_is_kept_as_it_was():
    reads, model = [], SVC().fit(ROWS, CODES)

    def read(start):
        reads.append(start)
        return ROWS.iloc[start : start + 60]

    lazy = model.predict(dd.from_map(read, [0, 60], meta=ROWS.iloc[:0]))
    expected = model.predict(ROWS)
    model.fit(ROWS, CODES[::-1])
    assert not reads
    assert_array_equal(lazy.compute(), expected)
    assert sorted(reads) == [0, 60]


def test_faults_of_columns_show_at_once_and_faults_of_value_when_computed():
    model, lazy = SVC().fit(ROWS, CODES), dd.from_pandas(ROWS, 2)
    with pytest.raises(ValueError, match="same order"):
        model.predict(lazy[list("bacd")])
    with pytest.raises(ValueError, match="yet now missing"):
        model.predict(lazy[list("abc")])
    with pytest.raises(TypeError, match=r"columns \{'b': 'str.*hold no plain numbers"):
        model.predict(dd.from_pandas(ROWS.assign(b="text"), 2))
    with pytest.raises(TypeError, match=r"n_centers.*compute"):
        SVC().fit(lazy, CODES)
    labels = model.predict(lazy.astype("Float64").mask(lazy > 1))
    with pytest.raises(ValueError, match="contains NaN"):
        labels.compute()


@pytest.mark.parametrize("name", FRAMES)
def test_rows_stay_with_their_targets_and_their_predictions(name):
    rows = FRAMES[name]()
    model = clone(REGRESSORS[0]).fit(rows[COLUMNS], rows.y, rows.weight)
    assert model.feature_names_in_.tolist() == COLUMNS
    assert model.score(rows[COLUMNS], rows.y, rows.weight) > 0.9999
    found = rows.assign(predicted=model.predict(rows[COLUMNS])).compute()
    assert_allclose(found.predicted, found[COLUMNS] @ SLOPES, atol=1e-2)


def test_parquet_is_scored_into_parquet(tmp_path):
    frame().to_parquet(tmp_path / "rows")
    rows, local = dd.read_parquet(tmp_path / "rows"), frame().compute()
    search = SVMSearchCV(REGRESSORS[1], {"C": [1e3]}, scoring="r2", cv=2)
    search.fit(local[COLUMNS], local[COLUMNS] @ SLOPES)
    rows.assign(predicted=search.predict(rows[COLUMNS])).to_parquet(tmp_path / "scored")
    found = pd.read_parquet(tmp_path / "scored")
    assert len(found) == len(local)
    assert_allclose(found.predicted, found[COLUMNS] @ SLOPES, atol=1e-2)
    assert search.score(rows[COLUMNS], rows.a + 2 * rows.b + 3 * rows.c) > 0.9999
