"""The generic backend beyond array-api-strict's small cases."""

import numpy as np
import pytest
import sklearn.svm
from helpers import blobs, to_device, to_host
from numpy.testing import assert_allclose

import gpusvm
from gpusvm.backends import dispatch
from gpusvm.backends.generic.source import SMO_COSTS
from gpusvm.inputs import kinds


@pytest.mark.parametrize("name", ["SVC", "NuSVC", "SVR", "NuSVR", "OneClassSVM"])
def test_problems_larger_than_a_working_set_match_libsvm(name):
    X, y = blobs(2 * SMO_COSTS.working_set + 45, separation=1.0)
    given = to_device(X, pytest.importorskip("array_api_strict"))
    ours = getattr(gpusvm, name)(tol=1e-6).fit(given, y)
    theirs = getattr(sklearn.svm, name)(tol=1e-6).fit(X, y)
    method = "predict" if name.endswith("SVR") else "decision_function"
    want = getattr(theirs, method)(X)
    # LIBSVM caches kernel values in float32, which limits agreement.
    assert_allclose(to_host(getattr(ours, method)(given)), want, atol=1e-3 * np.abs(want).max())


@pytest.fixture(params=["torch", "jax", "jax-x64"])
def library(request, monkeypatch):
    if request.param == "torch":
        yield pytest.importorskip("torch")
        return
    jax = pytest.importorskip("jax")
    # A backend learns its dtypes once, so each setting needs backends of its own.
    monkeypatch.setattr(dispatch, "_built", dict(dispatch._built))
    with jax.enable_x64(request.param == "jax-x64"):
        yield jax.numpy


@pytest.mark.slow
@pytest.mark.parametrize(
    "name,parameters",
    [
        ("SVC", {}),
        ("SVR", {"kernel": "laplacian"}),
        ("LSSVMClassifier", {}),
        ("LinearSVC", {"random_state": 0}),
    ],
)
def test_torch_and_jax_on_a_device_that_only_they_can_reach(library, name, parameters, monkeypatch):
    """Their CPU stands in for Apple's GPUs and for TPUs."""
    X, y = blobs(45, classes=3)
    given = library.asarray(X.astype("float32"))
    monkeypatch.setattr(kinds, "_bridged_kind", lambda values: None)
    assert kinds.unwrap(given)[1].home.name == "generic"

    ours = getattr(gpusvm, name)(tol=1e-6, **parameters).fit(given, y)
    on_host = getattr(gpusvm, name)(tol=1e-6, **parameters).fit(X, y)
    for method in ("predict", "decision_function"):
        if hasattr(on_host, method):
            got = getattr(ours, method)(given)
            assert type(got) is type(given)
            assert_allclose(to_host(got), getattr(on_host, method)(X), atol=1e-3)


def test_jax_is_asked_for_full_float32_products(monkeypatch):
    jax = pytest.importorskip("jax")
    monkeypatch.setattr(kinds, "_bridged_kind", lambda values: None)
    kind = kinds.unwrap(jax.numpy.ones((1, 1)))[1]
    with kind.computing(kind.home):
        assert jax.config.jax_default_matmul_precision == "highest"
    assert jax.config.jax_default_matmul_precision is None
