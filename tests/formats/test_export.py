"""ONNX Runtime and compiled C reproduce the estimators."""

import ctypes
import functools
import io
import json

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sklearn.linear_model
import sklearn.svm
from exported import compiled, run_c, run_onnx
from helpers import blobs, to_dense
from model_zoo import SMALL, SMALL_LINEAR, ZOO, fitted, outputs
from numpy.testing import assert_allclose, assert_array_equal

import gpusvm

DTYPES = [np.float64, np.float32]


RUNNERS = pytest.mark.parametrize("run", [run_onnx, run_c])


def assert_reproduces(run, model, X, dtype, tmp_path):
    X = to_dense(X).astype(dtype)
    found, expected = run(model, X, tmp_path), outputs(model, X.astype(np.float64))
    scores = expected.get("decision_function", expected["predict"])
    # Tighter than the promise, which is relative to the sum of the coefficients.
    atol = 1e-9 if dtype == np.float64 else 1e-5 * max(1, np.abs(scores).max())
    assert found["scores"].dtype == dtype and found["scores"].shape == scores.shape
    assert_allclose(found["scores"], scores, rtol=0, atol=atol)
    if "decision_function" in expected:
        assert_array_equal(found["label"], expected["predict"])
    assert ("probabilities" in found) == ("predict_proba" in expected)
    if "probabilities" in found:
        assert_allclose(found["probabilities"], expected["predict_proba"], rtol=0, atol=atol)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ZOO)
def test_onnx_reproduces_every_kind_of_model(name, dtype, tmp_path):
    assert_reproduces(run_onnx, *fitted(name), dtype, tmp_path)


@pytest.mark.parametrize("name", ZOO)
def test_c_reproduces_every_kind_of_model(name, tmp_path):
    assert_reproduces(run_c, *fitted(name), DTYPES[len(name) % 2], tmp_path)


@functools.cache
def special(name):
    X, y = blobs(80, features=3)
    if name in ("far", "farther", "far-sparse"):
        # Two clusters so far apart that an expanded distance has no digits left.
        X = X + (1e3 if name == "far" else 1e6) * (np.arange(80)[:, None] % 4 < 2)
        if name == "far-sparse":
            X = scipy.sparse.csr_matrix(np.hstack([X, np.eye(80)]))
        return gpusvm.SVC(gamma=0.5).fit(X[:60], y[:60]), X[60:]
    if name == "fourier":
        return gpusvm.compress(fitted("svc-4")[0], fitted("svc-4")[1], "fourier", size=9), fitted(
            "svc-4"
        )[1]
    if name == "table":
        return gpusvm.compress(gpusvm.SVC().fit(X, y), X.round() / 10, "table"), X.round() / 10
    if name == "two-class-softmax":
        theirs = sklearn.linear_model.LogisticRegression().fit(X, y)
        theirs.multi_class = "multinomial"
        return gpusvm.from_sklearn(theirs), X
    if name == "from-sklearn":
        return gpusvm.from_sklearn(sklearn.svm.SVC(probability=True).fit(X, y)), X
    marks = b"rho 0.6\nprob_density_marks -.5 -.4 -.3 -.2 -.1 .1 .2 .3 .4 .5\nSV\n2 3:1\n"
    text = {
        "listed": SMALL,
        "tied": SMALL.replace(b"0.1 -0.2 0.3", b"0 0 0"),
        "infinite": SMALL.replace(b"0.1 -0.2 0.3", b"inf -inf 0.3"),
        "listed-linear": SMALL_LINEAR.replace(b"nr_feature 2\nbias 2", b"nr_feature 3\nbias -1"),
        "marks": b"svm_type one_class\nkernel_type rbf\ngamma .5\nnr_class 2\ntotal_sv 1\n" + marks,
    }[name]
    return gpusvm.load(io.BytesIO(text)), np.vstack([X, np.zeros(3), np.full(3, 1e3)])


@RUNNERS
@pytest.mark.parametrize(
    "name",
    [
        "far",
        "farther",
        "far-sparse",
        "fourier",
        "table",
        "from-sklearn",
        "two-class-softmax",
        "listed",
        "tied",
        "infinite",
        "listed-linear",
        "marks",
    ],
)
@pytest.mark.filterwarnings("ignore:.*probability.*:FutureWarning")
def test_unscaled_compressed_and_loaded_models_export_too(run, name, tmp_path):
    for dtype in DTYPES if run is run_onnx else DTYPES[:1]:
        assert_reproduces(run, *special(name), dtype, tmp_path)


@functools.cache
def ill_conditioned(name):
    """Models on float32 rows whose sums, taken in float32, would have few digits left."""
    rng = np.random.default_rng(0)
    Z = rng.normal(size=(300, 2))
    y = (Z[:, 0] + 0.3 * Z[:, 1] ** 2 > 0.3) * 1
    places = ([40.75, -73.98] + 0.01 * Z).astype(np.float32)
    if name == "small-targets":
        X, y = Z.astype(np.float32), 1e-3 * (np.sin(Z[:, 0]) + 0.1 * rng.normal(size=300))
        return gpusvm.LSSVMRegressor(C=1e6).fit(X, y), X
    if name == "year":
        X = np.column_stack([Z, np.full(300, 2024)]).astype(np.float32)
        return gpusvm.SVC(kernel="poly", degree=2, probability=True).fit(X[:80], y[:80]), X
    if name == "meters":
        first, step = rng.integers(5_000_000, 10_000_000, 300), rng.integers(-5, 6, 300)
        X = np.column_stack([first, first + step]).astype(np.float32)
        return gpusvm.LogisticRegression(solver="liblinear").fit(X, step + Z[:, 0] > 0), X
    if name == "places-one-class":
        return gpusvm.OneClassSVM().fit(places[:150], y[:150]), places[150:]
    if name == "places-fourier":
        model = gpusvm.SVC(gamma=3e3).fit(places, y)
        return gpusvm.compress(model, places, "fourier", size=200), places
    return gpusvm.SVC(probability=True).fit(places, y), places


@RUNNERS
@pytest.mark.parametrize(
    "name", ["places", "places-one-class", "places-fourier", "year", "meters", "small-targets"]
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_float32_exports_give_float64s_answers_on_unscaled_data(run, name, tmp_path):
    model, X = ill_conditioned(name)
    found, expected = run(model, X, tmp_path), outputs(model, X.astype(np.float64))
    scores = expected.get("decision_function", expected["predict"])
    # The relative part is the rounding of the result to float32.
    assert_allclose(found["scores"], scores, rtol=1.2e-7, atol=1e-3 * scores.std())
    if "label" in found:
        assert_array_equal(found["label"], expected["predict"])
    if "probabilities" in found:
        assert_allclose(found["probabilities"], expected["predict_proba"], rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("labels", "missing"), [([3, 4, 5], -(2**63)), ([0.0, 1.0], np.nan), (["a", "b"], "")]
)
def test_rows_outside_a_table_get_no_label_score_or_probability(labels, missing, tmp_path):
    X, y = blobs(80, classes=len(labels), features=3)
    X = X.round()
    model = gpusvm.SVC(probability=True).fit(X, np.take(labels, y))
    table, rows = gpusvm.compress(model, X, "table"), np.vstack([X[0], X[0] + [0, 0.01, 0]])
    found = run_onnx(table, rows, tmp_path)
    assert_array_equal(found["label"], [table.predict(X[:1])[0], missing])
    for name in "scores", "probabilities":
        assert np.isfinite(found[name][0]).all() and np.isnan(found[name][1]).all()
    predict = compiled(table, np.float64, tmp_path).exported_predict
    assert [predict(row.ctypes, None, None) >= 0 for row in rows] == [True, False]


@RUNNERS
def test_labels_and_names_stay_text(run, tmp_path):
    texts = ['"}; int x; /*', "*/ ??/\\\n#error é", "%s\t7"]
    X, y = blobs(classes=3, features=3)
    model = gpusvm.SVC().fit(pd.DataFrame(X, columns=texts), np.array(texts)[y])
    assert_array_equal(
        run(model, X, tmp_path)["label"], model.predict(pd.DataFrame(X, columns=texts))
    )
    if run is run_c:
        names = (ctypes.c_char_p * 3).in_dll(
            compiled(model, X.dtype, tmp_path), "exported_feature_names"
        )
        assert [name.decode() for name in names] == texts
    else:
        gpusvm.save(model, tmp_path / "model.onnx", "onnx")
        notes = pytest.importorskip("onnx").load(tmp_path / "model.onnx").metadata_props
        assert {note.key: json.loads(note.value) for note in notes}["feature_names"] == texts


def test_bad_export_options_are_refused():
    model, _ = fitted("svc")
    with pytest.raises(ValueError, match="C identifier"):
        gpusvm.save(model, io.BytesIO(), "c", name="a(); int b")
    with pytest.raises(ValueError, match="float32 or float64"):
        gpusvm.save(model, io.BytesIO(), "c", dtype=np.float16)
    alike = gpusvm.SVC().fit([[0.0], [1.0]], np.array(["a", "a\0"], object))
    with pytest.raises(ValueError, match="which would become 'a'"):
        gpusvm.save(alike, io.BytesIO(), "c")
    pytest.importorskip("onnx")
    huge = gpusvm.load(io.BytesIO(SMALL.replace(b"3:2", b"2000000000:2")))
    with pytest.raises(ValueError, match="2 GB"):
        gpusvm.save(huge, io.BytesIO(), "onnx")


def near_the_boundary(model, X):
    """Float32 rows on both sides of a change of label, as close to it as bisection gets."""
    labels = model.predict(X)
    a, b = X[labels == labels[0]][:150], X[labels != labels[0]][:150]
    a, b = a[: len(b)], b[: len(a)]
    for _ in range(26):
        same = (model.predict(middle := (a + b) / 2) == labels[0])[:, None]
        a, b = np.where(same, middle, a), np.where(same, b, middle)
    return np.vstack([a, b]).astype(np.float32)


@pytest.mark.parametrize("offset", [0, 1e4])
@pytest.mark.parametrize(
    ("name", "classes"),
    [("SVC", 2), ("SVC", 4), ("LSSVMClassifier", 2), ("OneClassSVM", 2), ("SVR", 2)],
)
def test_a_float32_graph_redoes_the_rows_in_doubt(name, classes, offset, tmp_path):
    X, y = blobs(1500, classes, features=10, separation=0.3)
    X = X + offset
    model, file = getattr(gpusvm, name)().fit(X, y), io.BytesIO()
    pytest.importorskip("onnx")
    gpusvm.save(model, file, "onnx", dtype=np.float32)
    assert b"ScatterND" in file.getvalue()
    extreme = np.outer([1e3, -1e20, 3e38], np.ones(10))
    rows = np.vstack([X[:200], extreme, X[:1] if name == "SVR" else near_the_boundary(model, X)])
    for part in rows.astype(np.float32), rows[:1].astype(np.float32):
        found, exact = run_onnx(model, part, tmp_path), part.astype(np.float64)
        scores = getattr(model, "decision_function", model.predict)
        assert_allclose(found["scores"], scores(exact), rtol=0, atol=1e-3 * scores(X).std())
        if name != "SVR":
            assert_array_equal(found["label"], model.predict(exact))


def test_a_float32_graph_keeps_float64_where_large_sums_cancel(tmp_path):
    X, y = blobs(3000, separation=0.1)
    model, X = gpusvm.SVC(gamma=1e-4).fit(X, y), X[:300].astype(np.float32)
    exact = model.decision_function(X.astype(np.float64))
    assert_allclose(run_onnx(model, X, tmp_path)["scores"], exact, rtol=0, atol=1e-3 * exact.std())
