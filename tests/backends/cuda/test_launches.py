"""What a small job costs on the real CuPy, whose array operations launch and wait too."""

import numpy as np
import pytest
import scipy.sparse
from helpers import blobs, require_cuda, to_device

import gpusvm
from gpusvm.backends import select_backend
from gpusvm.backends.diagnostics import compile_listeners

pytestmark = pytest.mark.gpu

X, Y = blobs(420, classes=7, features=10, separation=2.0)
DEFAULTS = [
    *("SVC", "NuSVC", "SVR", "NuSVR", "OneClassSVM", "LSSVMClassifier", "LSSVMRegressor"),
    *("LinearSVC", "LinearSVR", "LogisticRegression"),
]
RULES = [
    *((name, {}) for name in DEFAULTS),
    ("SVC", {"probability": True, "break_ties": True}),
    ("SVC", {"kernel": "linear", "decision_function_shape": "ovo"}),
    ("LSSVMClassifier", {"probability": True}),
    ("LogisticRegression", {"solver": "liblinear"}),
]
METHODS = ("predict", "decision_function", "predict_proba", "predict_log_proba", "score_samples")


def compile_cub(counted):
    """CuPy's kernels that include CUB's headers. Each compiles for as long as all of SVC's do."""
    return [name for name in counted.kernels if name.startswith("cupy_cub_")]


@pytest.fixture
def count():
    return pytest.importorskip("realcupy").count


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("name", DEFAULTS)
def test_a_default_fit_takes_at_most_500_launches_and_60_waits(count, name, dtype):
    rows = require_cuda().asarray(X, dtype)
    with count() as counted:
        getattr(gpusvm, name)().fit(rows, Y)
    assert 0 < counted.launches <= 500 and counted.waits <= 60
    assert not compile_cub(counted)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize(("name", "parameters"), RULES, ids=str)
def test_a_prediction_takes_at_most_12_launches(count, name, parameters, dtype):
    rows, over = require_cuda().asarray(X, dtype), {}
    for y in Y, Y % 2:
        model = getattr(gpusvm, name)(**parameters).fit(X, y)
        for method in filter(lambda method: hasattr(model, method), METHODS):
            getattr(model, method)(rows)  # the first call also uploads and packs the model
            with count() as counted:
                getattr(model, method)(rows)
            if not 0 < counted.launches <= 12 or compile_cub(counted):
                over[method, len(np.unique(y))] = counted.launches, counted.kernels
    assert not over


@pytest.mark.parametrize("name", DEFAULTS)
def test_sparse_rows_compile_no_cub_and_are_predicted_in_12_launches(count, name):
    rows = to_device(scipy.sparse.csr_matrix(X[:70] * (X[:70] > 0)), require_cuda())
    with count() as first:
        (model := getattr(gpusvm, name)().fit(rows, Y[:70])).predict(rows)
    with count() as counted:
        model.predict(rows)
    assert not compile_cub(first)
    assert 0 < counted.launches <= 12, dict(counted.kernels)


def test_the_bar_says_when_kernels_compile(capsys, monkeypatch):
    rows, modules = require_cuda().asarray(X[:60]), {}
    monkeypatch.setattr(select_backend("cuda"), "_modules", modules)
    model = gpusvm.SVC(verbose=True)
    for call in lambda: model.fit(rows, Y[:60] % 2), lambda: model.predict(rows):
        call()
        shown = capsys.readouterr().err
        assert "compiling CUDA kernels" in shown and "compiling" not in shown.split("\r")[-1]
        call()
        assert "compiling" not in capsys.readouterr().err
        modules.clear()
    assert not compile_listeners
