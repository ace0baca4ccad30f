"""A saved Pipeline answers as the original does: loaded, as ONNX and as C."""

import copy
import ctypes
import io
import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sklearn.svm
from exported import compiled, run_c, run_onnx
from helpers import blobs
from model_zoo import SMALL, assert_same_outputs, outputs
from numpy.testing import assert_allclose, assert_array_equal
from pipeline_zoo import PIPELINES, fitted_pipeline, raw_rows
from sklearn.base import clone
from sklearn.decomposition import PCA
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import MaxAbsScaler, MinMaxScaler, StandardScaler

import gpusvm
from gpusvm.formats import c, native
from gpusvm.formats.models import read_model
from gpusvm.models.steps import Scaling

DTYPES = [np.float64, np.float32]


def saved(model, *options):
    file = io.BytesIO()
    gpusvm.save(model, file, *options)
    return file.getvalue()


def reloaded(model):
    return gpusvm.load(io.BytesIO(saved(model)))


def assert_equal_steps(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, Pipeline):
        assert [name for name, _ in found.steps] == [name for name, _ in expected.steps]
        for (_, ours), (_, theirs) in zip(found.steps, expected.steps, strict=True):
            assert_equal_steps(ours, theirs)
    elif hasattr(expected, "transform"):
        assert vars(found).keys() == vars(expected).keys()
        for key, value in vars(expected).items():
            assert_array_equal(getattr(found, key), value, strict=True, err_msg=key)
    assert repr(found) == repr(expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", PIPELINES)
def test_load_gives_an_equal_pipeline(name, dtype):
    model, Z = fitted_pipeline(name, dtype)
    assert_equal_steps(loaded := reloaded(model), model)
    assert saved(loaded) == saved(model)
    scalers = read_model(io.BytesIO(saved(model)))[0].scalers
    for rows in Z.astype(np.float64), Z.astype(np.float32):
        assert_same_outputs(outputs(loaded, rows), outputs(model, rows))
        if name != "nested":
            scaled = Scaling(scalers, rows.dtype)(rows)
            assert_array_equal(scaled, model[:-1].transform(rows), strict=True)


def assert_reproduces(run, model, rows, tmp_path):
    found, expected = run(model, rows, tmp_path), outputs(model, rows)
    scores = expected.get("decision_function", expected["predict"])
    atol = 1e-9 if rows.dtype == np.float64 else 1e-5 * max(1, np.abs(scores).max())
    assert_allclose(found["scores"], scores, rtol=0, atol=atol)
    if "decision_function" in expected:
        assert_array_equal(found["label"], expected["predict"])
    if "predict_proba" in expected:
        assert_allclose(found["probabilities"], expected["predict_proba"], rtol=0, atol=atol)


@pytest.mark.parametrize("trained", DTYPES)
@pytest.mark.parametrize("name", PIPELINES)
def test_a_graph_takes_raw_rows(name, trained, tmp_path):
    model, Z = fitted_pipeline(name, trained)
    for dtype in DTYPES:
        assert_reproduces(run_onnx, model, Z.astype(dtype), tmp_path)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        pytest.param(name, dtype, marks=[pytest.mark.slow] * bool((i + j) % 4))
        for i, name in enumerate(PIPELINES)
        for j, dtype in enumerate(DTYPES[::-1])
    ],
)
def test_c_takes_raw_rows(name, dtype, tmp_path):
    model, Z = fitted_pipeline(name)
    assert_reproduces(run_c, model, Z.astype(dtype), tmp_path)


def test_one_feature_keeps_its_precision_in_a_graph(tmp_path):
    """ONNX Runtime may fold a single factor into the next product, as a float32."""
    X, y, Z = raw_rows()
    model = make_pipeline(MaxAbsScaler(), gpusvm.LSSVMRegressor(kernel="linear"))
    assert_reproduces(run_onnx, model.fit(X[:, 1:2], 1e3 * y), Z[:, 1:2].copy(), tmp_path)


def test_c_scales_a_wide_row_without_a_copy_on_the_stack(tmp_path):
    X = scipy.sparse.random(40, c.MAX_COPIED_FEATURES + 1, 0.01, "csr", random_state=0) * 9
    model = make_pipeline(MaxAbsScaler(), gpusvm.SVC()).fit(X, np.arange(40) % 2)
    assert_reproduces(run_c, model, X[:9].toarray() / 2, tmp_path)
    assert "#define SCALED WHEN_READ" in (tmp_path / "model.c").read_text()
    assert_same_outputs(outputs(reloaded(model), X), outputs(model, X))


def test_clipping_hides_no_infinity_from_c(tmp_path):
    model, Z = fitted_pipeline("clipped")
    predict = compiled(model, np.float64, tmp_path).exported_predict
    rows = [Z[0] + [value, 0, 0, 0] for value in (1e30, np.inf, np.nan)]
    assert [predict(row.ctypes, None, None) >= 0 for row in rows] == [True, False, False]


@pytest.mark.parametrize("output", [None, "pandas", "polars"])
def test_feature_names_and_set_output_survive(output, tmp_path):
    pytest.importorskip(output or "pandas")
    X, y, Z = raw_rows()
    X, Z = (pd.DataFrame(each, columns=["a", "b", "ü", '"']) for each in (X, Z))
    model = make_pipeline(StandardScaler(), MinMaxScaler(), gpusvm.SVC())
    loaded = reloaded(model.set_output(transform=output).fit(X, y))
    assert_equal_steps(loaded, model)
    assert hasattr(loaded[-1], "feature_names_in_") == bool(output)
    assert_same_outputs(outputs(loaded, Z), outputs(model, Z))
    with pytest.raises(ValueError, match="feature names should match"):
        loaded.predict(Z[Z.columns[::-1]])
    if output is None:
        library = compiled(model, np.float64, tmp_path)
        names = (ctypes.c_char_p * 4).in_dll(library, "exported_feature_names")
        assert [name.decode() for name in names] == list(X.columns)


def test_a_loaded_pipeline_can_be_refitted_and_pickled(tmp_path):
    X, y, Z = raw_rows()
    model = make_pipeline(MinMaxScaler((-1, 1)), StandardScaler(), gpusvm.SVC())
    loaded = reloaded(model.set_params(memory=str(tmp_path)).fit(X, y))
    assert loaded.memory is None
    for each in clone(loaded).fit(X, y), pickle.loads(pickle.dumps(loaded)):
        assert_same_outputs(outputs(each, Z), outputs(model, Z))
    assert loaded[1].partial_fit(X).n_samples_seen_ == 2 * len(X)


def test_a_search_is_saved_as_its_best_estimator():
    X, y, Z = raw_rows()
    plain = make_pipeline(StandardScaler(), gpusvm.SVC())
    for model in (
        gpusvm.SVMSearchCV(plain, {"svc__C": [0.1, 5]}, cv=2),
        GridSearchCV(make_pipeline(StandardScaler(), sklearn.svm.SVC()), {"svc__C": [5]}, cv=2),
        make_pipeline(StandardScaler(), gpusvm.SVMSearchCV(gpusvm.SVC(), {"C": [5]}, cv=2)),
    ):
        with pytest.raises(NotFittedError):
            saved(model)
        loaded = reloaded(model.fit(X, y))
        assert type(loaded[-1]) is gpusvm.SVC
        assert_same_outputs(outputs(loaded, Z), outputs(model, Z), 1e-9)
    with pytest.raises(ValueError, match="refit=True"):
        saved(gpusvm.SVMSearchCV(plain, {"svc__C": [1]}, cv=2, refit=False).fit(X, y))


def test_samplers_are_left_out_with_a_warning(tmp_path):
    imblearn = pytest.importorskip("imblearn")
    X, y, Z = raw_rows()
    sampler = imblearn.under_sampling.RandomUnderSampler(random_state=0)
    model = imblearn.pipeline.make_pipeline(StandardScaler(), sampler, gpusvm.SVC()).fit(X, y > 0)
    with pytest.warns(UserWarning, match="'randomundersampler'"):
        loaded = reloaded(model)
    assert_same_outputs(outputs(loaded, Z), outputs(model, Z))
    assert_reproduces(run_onnx, model, Z, tmp_path)


def test_a_model_of_any_width_takes_that_of_its_scaler():
    X, _ = blobs(features=5)
    model = make_pipeline("passthrough", StandardScaler().fit(X), gpusvm.load(io.BytesIO(SMALL)))
    assert_same_outputs(outputs(reloaded(model), X), outputs(model, X), 1e-12)


class Shifted(StandardScaler):
    def transform(self, X):
        return super().transform(X) + 1


class Rounding(Pipeline):
    def predict(self, X):
        return super().predict(X).round()


@pytest.mark.parametrize("format_name", ["native", "onnx", "c"])
def test_a_step_that_no_file_holds_is_named_and_the_old_file_stays(format_name, tmp_path):
    X, y, _ = raw_rows()
    (path := tmp_path / "model").write_text("old")
    svc = gpusvm.SVC().fit(X, y)
    altered = StandardScaler(with_std=False).fit(X).set_params(with_std=True)
    for step, error, cause in [
        (PCA().fit(X), ValueError, "step 'mine', a sklearn.*PCA"),
        (Shifted().fit(X), ValueError, "step 'mine', a .*Shifted"),
        (make_pipeline(MinMaxScaler(), PCA()).fit(X), ValueError, "step 'pca'"),
        (Rounding([("a", MinMaxScaler())]).fit(X), ValueError, "step 'mine', a .*Rounding"),
        (MinMaxScaler().fit(X[:, :2]), ValueError, "step 'mine', min_ does not fit"),
        (altered, ValueError, "step 'mine', what to divide"),
        (MinMaxScaler(), NotFittedError, "MinMaxScaler"),
    ]:
        with pytest.raises(error, match=cause):
            gpusvm.save(Pipeline([("mine", step), ("svc", svc)]), path, format_name)
    with pytest.raises(TypeError, match="got MinMaxScaler"):
        gpusvm.save(make_pipeline(MinMaxScaler()).fit(X), path, format_name)
    with pytest.raises(TypeError, match="got Pipeline"):
        gpusvm.save(Pipeline([]), path, format_name)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


@pytest.mark.parametrize("format_name", ["libsvm", "liblinear"])
def test_the_text_formats_say_that_they_hold_no_steps(format_name):
    X, y = blobs()
    model = make_pipeline(MinMaxScaler(), gpusvm.SVC(kernel="linear")).fit(X, y)
    with pytest.raises(ValueError, match=r"cannot hold a Pipeline's steps: 'minmaxscaler' \(Min"):
        saved(model, format_name)
    assert saved(model[1:], format_name) == saved(model[1], format_name)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda steps: steps.reverse(), "must be the last step"),
        (lambda steps: steps.pop(), "must be the last step"),
        (lambda steps: steps.clear(), "a Pipeline without steps"),
        (lambda steps: steps[0].update(kind="os.system"), "unknown kind"),
        (lambda steps: steps[0].update(feature_names=["a"]), "names do not fit"),
        (lambda steps: steps[0]["attributes"].pop("mean"), "'mean' is missing"),
        (lambda steps: steps[0]["attributes"].update(_class_=None), "no attribute"),
        (lambda steps: steps[0]["attributes"].update(scale=np.zeros(4)), "scale is zero"),
        (lambda steps: steps[0]["attributes"].update(mean=np.full(4, np.nan)), "not finite"),
    ],
)
def test_damaged_steps_are_refused(damage, cause):
    fitted, _ = read_model(io.BytesIO(saved(fitted_pipeline("standard")[0])))
    document = copy.deepcopy(native.to_document(fitted))
    damage(document["pipeline"]["steps"])
    with pytest.raises(ValueError, match=cause):
        native.from_document(document, native.VERSION)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["SVC", "SVR", "OneClassSVM", "LinearSVC", "LSSVMRegressor"])
def test_a_graph_takes_the_dtype_of_the_training_rows(name, dtype):
    onnx = pytest.importorskip("onnx")
    X, y = blobs()
    model = getattr(gpusvm, name)().fit(X.astype(dtype), y)
    models = [model, reloaded(model), pickle.loads(pickle.dumps(model))]
    models += [make_pipeline(StandardScaler(), clone(model)).fit(X.astype(dtype), y)]
    models += [gpusvm.compress(model, X, size=20)] if name == "SVC" else []
    for each in models:
        kind = onnx.load_from_string(saved(each, "onnx")).graph.input[0].type.tensor_type.elem_type
        assert onnx.helper.tensor_dtype_to_np_dtype(kind) == dtype
    assert b"#define REAL double" in saved(model, "c")
