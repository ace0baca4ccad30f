"""skl2onnx, skops and MLflow, each the real package and on local files only."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import sklearn.linear_model
import sklearn.svm
from helpers import blobs, child_environment, to_dense
from model_zoo import LABELS, ZOO, assert_same_outputs, fitted, outputs
from numpy.testing import assert_allclose, assert_array_equal
from pipeline_zoo import fitted_pipeline
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import gpusvm

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
]
NO_ZIPMAP = {"zipmap": False}


def run_converted(model, X, **options):
    """The outputs of skl2onnx's graph by name, checked against their declared shapes."""
    skl2onnx, onnx, runtime = map(pytest.importorskip, ("skl2onnx", "onnx", "onnxruntime"))
    graph = skl2onnx.to_onnx(model, X[:1], **options)
    onnx.checker.check_model(graph, full_check=True)
    settings = runtime.SessionOptions()
    settings.intra_op_num_threads = 1
    session = runtime.InferenceSession(graph.SerializeToString(), settings)
    feed = {"X": X} if type(X) is np.ndarray else {name: X[[name]].to_numpy() for name in X}
    found = dict(zip(session.get_outputs(), session.run(None, feed), strict=True))
    for declared, values in found.items():
        assert type(values) is list or list(values.shape[1:]) == declared.shape[1:]
    return {declared.name: values for declared, values in found.items()}


def assert_converts(model, X, **options):
    found = list(run_converted(model, X, options=NO_ZIPMAP, **options).values())
    expected, scores = outputs(model, X), found[-1]
    wanted = list(expected.values())[-1].reshape(len(X), -1)
    if len(found) == 2:
        assert_array_equal(found[0].reshape(expected["predict"].shape), expected["predict"])
    if (wanted.shape[1], scores.shape[1]) == (1, 2):
        wanted = np.hstack([-wanted, wanted])
    assert_allclose(scores, wanted, rtol=0, atol=1e-9 if scores.dtype == np.float64 else 1e-4)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("name", ZOO)
def test_skl2onnx_converts_every_kind_of_model(name, dtype):
    model, Z = fitted(name)
    assert_converts(make_pipeline(model), to_dense(Z).astype(dtype))


@pytest.mark.parametrize("opset", [13, 17, 18, 21, {"ai.onnx.ml": 2}])
def test_skl2onnx_gets_the_opset_that_it_asks_for(opset):
    for name in "svc-4", "logistic-3", "svc-laplacian", "svc":
        assert_converts(*fitted(name), target_opset=opset)
    with pytest.raises(ValueError, match="opset 13 or later, not 12"):
        assert_converts(*fitted("svc"), target_opset=12)


def test_skl2onnx_converts_any_steps_and_takes_a_frames_columns():
    X, y = blobs(classes=3, features=3)
    frame = pd.DataFrame(X.astype(np.float32), columns=list("abc"))
    assert_converts(gpusvm.SVC().fit(mixed := frame.assign(n=y, wide=X[:, 0]), y), mixed)
    frame["colour"] = np.take(["red", "blue"], y % 2).astype(object)
    columns = make_column_transformer(
        (StandardScaler(), list("abc")), (OneHotEncoder(), ["colour"])
    )
    model = make_pipeline(columns, make_pipeline(PCA(3), gpusvm.SVC(probability=True)))
    assert_converts(model.fit(frame, np.take(["x", "ü", "z"], y)), frame)
    with pytest.raises(ValueError, match="has 5 features, not 3"):
        run_converted(fitted("svc")[0], X)


def test_skl2onnx_converts_searches_compressed_models_and_subclasses():
    class Mine(gpusvm.SVC):
        pass

    X, y = blobs(200, classes=3)
    plain, grid = make_pipeline(StandardScaler(), gpusvm.SVC(probability=True)), {"svc__C": [1, 3]}
    for model in (
        gpusvm.SVMSearchCV(plain, grid, cv=2),
        GridSearchCV(plain, grid, cv=2),
        GridSearchCV(gpusvm.LinearSVC(), {"C": [1]}, cv=2),
        make_pipeline(PCA(2), gpusvm.SVMSearchCV(plain[-1], {"C": [1, 3]}, cv=2)),
        gpusvm.SVMSearchCV(gpusvm.SVR(), {"C": [1, 3]}, cv=2),
        Mine(),
    ):
        assert_converts(model.fit(X, y), X)
    for method in "prune", "fourier":
        assert_converts(gpusvm.compress(plain.fit(X, y), X, method, size=30), X)
    assert_converts(gpusvm.compress(gpusvm.SVC().fit(X, y), X.round(), "table"), X.round())


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("name", ["SVC", "LinearSVC", "LogisticRegression"])
def test_skl2onnx_converts_a_calibrated_model(name, classes):
    X, y = blobs(classes=classes)
    model = CalibratedClassifierCV(getattr(gpusvm, name)(), cv=2).fit(X, y)
    assert_converts(model, X.astype(np.float32))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("LinearSVC", None),
        ("SVC", {"zipmap": False, "raw_scores": True}),
        ("SVR", None),
        ("OneClassSVM", None),
        ("LogisticRegression", None),
        ("LogisticRegression", {"zipmap": "columns"}),
        ("LogisticRegression", {"nocl": True}),
        ("LogisticRegression", {"raw_scores": True}),
        ("LogisticRegression", {"zipmap": False, "output_class_labels": True}),
    ],
)
@pytest.mark.parametrize("classes", [2, 3])
def test_outputs_and_options_are_those_of_scikit_learns_models(name, options, classes):
    X, y = blobs(classes=classes)
    X, library = X.astype(np.float32), sklearn.svm if "SV" in name else sklearn.linear_model
    theirs = getattr(library, name)().fit(X, LABELS[y])
    found, expected = (
        run_converted(each, X, options=options) for each in (gpusvm.from_sklearn(theirs), theirs)
    )
    assert list(found) == list(expected)
    for key, values in expected.items():
        if type(values) is list:
            pd.testing.assert_frame_equal(pd.DataFrame(found[key]), pd.DataFrame(values), atol=1e-4)
        else:
            assert_allclose(found[key], values, rtol=0, atol=1e-4, strict=True)


def test_zipmap_takes_float64_rows_string_labels_and_a_search():
    X, y = blobs()
    search = gpusvm.SVMSearchCV(gpusvm.SVC(probability=True), {"C": [1]}, cv=2)
    model = make_pipeline(StandardScaler(), search).fit(X, np.take(["no", "sí"], y))
    found = run_converted(model, X)
    assert_array_equal(found["output_label"], model.predict(X))
    chances = pd.DataFrame(found["output_probability"])[["no", "sí"]]
    assert_allclose(chances, model.predict_proba(X), atol=1e-6)
    assert "probabilities" in run_converted(model, X, options={gpusvm.SVC: NO_ZIPMAP})


def test_skl2onnx_converts_a_model_of_any_backend(put):
    X, y = blobs()
    model = gpusvm.LogisticRegression().fit(put(X), put(y))
    assert_array_equal(run_converted(model, X)["output_label"], model.predict(X))


@pytest.mark.parametrize(
    "imports",
    [
        "import skl2onnx; from gpusvm import SVMSearchCV, SVR",
        "from gpusvm import SVMSearchCV, SVR; assert 'onnx' not in sys.modules; "
        "importlib.util.find_spec('skl2onnx'); import skl2onnx.common",
        "from gpusvm import SVMSearchCV, SVR; import gpusvm.estimators.onnx_converter, skl2onnx",
    ],
)
def test_the_order_of_imports_does_not_matter(imports):
    pytest.importorskip("skl2onnx")
    code = f"""if True:
        import importlib.util, sys, numpy
        {imports}
        X = numpy.eye(10)
        skl2onnx.to_onnx(SVMSearchCV(SVR(), {{"C": [1]}}).fit(X, range(10)), X)
    """
    subprocess.run([sys.executable, "-c", code], env=child_environment(), check=True)


@pytest.mark.parametrize("name", ZOO)
def test_skops_has_to_trust_only_the_estimators_class(name):
    skops = pytest.importorskip("skops.io")
    model, Z = fitted(name)
    data, kind = skops.dumps(model), f"{type(model).__module__}.{type(model).__name__}"
    untrusted = skops.get_untrusted_types(data=data)
    assert [each for each in untrusted if not each.startswith("scipy.sparse")] == [kind]
    loaded = skops.loads(data, untrusted)
    assert loaded.get_params() == model.get_params()
    assert_same_outputs(outputs(loaded, Z), outputs(model, Z))


def test_skops_keeps_a_search_over_a_pipeline():
    skops = pytest.importorskip("skops.io")
    X, y = blobs()
    model = make_pipeline(StandardScaler(), gpusvm.SVC())
    search = gpusvm.SVMSearchCV(model, {"svc__C": [1, 3]}, cv=2).fit(X, y)
    loaded = skops.loads(data := skops.dumps(search), skops.get_untrusted_types(data=data))
    assert_same_outputs(outputs(loaded, X), outputs(search, X))
    assert loaded.score(X, y) == search.score(X, y)


@pytest.mark.parametrize("format_name", ["skops", "cloudpickle"])
def test_mlflow_keeps_a_pipeline(format_name, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_PICKLE_DESERIALIZATION", "true")
    monkeypatch.chdir(tmp_path)
    flavour, served, _ = map(pytest.importorskip, ("mlflow.sklearn", "mlflow.pyfunc", "skops"))
    model, Z = fitted_pipeline("min-max")
    flavour.save_model(
        model,
        "model",
        serialization_format=format_name,
        skops_trusted_types=["gpusvm.estimators.svc.SVC"],
        pip_requirements=["gpusvm"],
        input_example=Z[:2],
    )
    assert_same_outputs(outputs(flavour.load_model("model"), Z), outputs(model, Z))
    assert_array_equal(served.load_model("model").predict(Z), model.predict(Z))
