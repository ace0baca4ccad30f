"""The public kernel functions, and the named choices of gamma."""

import numpy as np
import pytest
import scipy.sparse as sp
from helpers import kernel_oracle, to_host
from numpy.testing import assert_allclose
from sklearn.metrics.pairwise import pairwise_kernels

from gpusvm import kernel_matmul, kernel_matrix
from gpusvm.backends import cpu_backend
from gpusvm.inputs import matrix as rows
from gpusvm.training.gamma import resolve_gamma

NAMES = ["linear", "poly", "rbf", "sigmoid", "laplacian", "chi2"]
rng = np.random.default_rng(0)
X, Y = (rng.random((n, 5)) * (rng.random((n, 5)) < 0.7) for n in (23, 31))
V = rng.normal(size=(31, 3))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("form", [np.asarray, sp.csr_matrix])
def test_values_are_scikit_learns(put, name, form):
    parameters = {"gamma": 0.7, "degree": 2, "coef0": 0.3}
    want = pairwise_kernels(X, Y, name, filter_params=True, **parameters)
    K = kernel_matrix(put(form(X)), put(form(Y)), kernel=name, **parameters)
    product = kernel_matmul(put(form(X)), put(form(Y)), put(V), kernel=name, **parameters)
    assert type(K) is type(product) is type(put(X))
    assert K.device == product.device == put(X).device
    assert_allclose(to_host(K), want, atol=1e-9)
    assert_allclose(to_host(product), want @ V, atol=1e-8)


def test_x_decides_type_device_and_dtype(put, backend, monkeypatch):
    for each in {backend, cpu_backend()}:
        monkeypatch.setattr(each, "chunk_bytes", 300)
    want = kernel_oracle(X, Y, gamma=0.2)
    for device in ("auto", "cpu"):
        got = kernel_matmul(
            put(X, dtype="float32"), sp.coo_array(Y), V[:, 0].tolist(), device=device
        )
        assert type(got) is type(put(X)) and to_host(got).dtype == np.float32
        assert_allclose(to_host(got), want @ V[:, 0], atol=1e-4)
        assert_allclose(to_host(kernel_matrix(put(X), Y, device=device)), want, atol=1e-9)
    got = kernel_matmul(X.tolist(), put(Y), put(V[:, 0]))
    assert type(got) is np.ndarray
    assert_allclose(got, want @ V[:, 0], atol=1e-8)


def test_y_defaults_to_x(put):
    want = kernel_oracle(Y, Y, gamma=0.2)
    assert_allclose(to_host(kernel_matrix(put(Y))), want, atol=1e-9)
    assert_allclose(to_host(kernel_matmul(put(Y), None, sp.csr_array(V))), want @ V, atol=1e-8)


@pytest.mark.parametrize("library", ["torch", "jax.numpy"])
def test_torch_and_jax(library):
    x, y, v = (pytest.importorskip(library).asarray(A.astype("float32")) for A in (X, Y, V[:, 0]))
    K, product, want = kernel_matrix(x, y), kernel_matmul(x, y, v), kernel_oracle(X, Y, gamma=0.2)
    assert type(K) is type(product) is type(x)
    assert_allclose(to_host(K), want, atol=1e-5)
    assert_allclose(to_host(product), want @ V[:, 0], atol=1e-4)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("offset,scale", [(0, 1), (1e4, 1), (0, 1e-15), (0, 1e15)])
def test_a_device_without_float64_keeps_the_promise(name, offset, scale):
    xp = pytest.importorskip("array_api_strict")
    x, y = (((A + offset) * scale).astype("float32") for A in (X, Y))
    gamma = 1 / (scale if name in ("laplacian", "chi2") else scale**2)
    given = xp.asarray(x, device=xp.Device("no_float64"))
    got, want = kernel_matrix(given, y, kernel=name, gamma=gamma), kernel_oracle(x, y, name, gamma)
    assert got.device == given.device
    assert_allclose(to_host(got), want, atol=1e-5 * np.abs(want).max())


@pytest.mark.parametrize(
    "arguments,parameters,message",
    [
        ((X, Y[:, :4], V), {}, "X has 5 features and Y has 4"),
        ((X, Y, V[:30]), {}, "V has shape"),
        ((X, Y, V[:, :, None]), {}, "V has shape"),
        ((X, Y, V * np.nan), {}, "V contains NaN"),
        ((X, Y + np.inf, V), {}, "Y contains infinity"),
        ((X, -Y, V), {"kernel": "chi2"}, "Negative values in data passed as Y"),
        ((X, Y, V), {"kernel": "precomputed"}, "'kernel' parameter"),
        ((X, Y, V), {"gamma": -1}, "'gamma' parameter"),
    ],
)
def test_bad_operands(arguments, parameters, message):
    with pytest.raises(ValueError, match=message):
        kernel_matmul(*arguments, **parameters)


@pytest.mark.parametrize("form", [np.asarray, sp.csr_matrix])
@pytest.mark.parametrize("dtype,offset", [("float64", 0), ("float32", 1e5), ("float64", 1e10)])
def test_scale_is_one_over_features_times_variance(backend, put, form, dtype, offset):
    data = (np.tile(X, (700, 1)) + offset).astype(dtype)
    want = 1 / (5 * (data.astype(float) - offset).var())
    for given in (put(form(data)), rows.InputMatrix(put(form(data)))):
        assert resolve_gamma("scale", "rbf", given, backend) == pytest.approx(want, rel=1e-6)


@pytest.mark.parametrize("gamma", ["scale", "median"])
@pytest.mark.parametrize("n_rows", [1, 9001])
def test_constant_rows_give_gamma_one(backend, put, gamma, n_rows):
    assert resolve_gamma(gamma, "rbf", put(np.full((n_rows, 7), 0.1)), backend) == 1.0


@pytest.mark.parametrize("scale", [1e-170, 1e170])
def test_a_variance_beyond_float64_is_refused(backend, put, scale):
    with pytest.raises(ValueError, match="Rescale X"):
        resolve_gamma("scale", "rbf", put(X * scale), backend)


@pytest.mark.parametrize("name", ["rbf", "poly", "laplacian", "chi2"])
@pytest.mark.parametrize("form", [np.asarray, sp.csr_matrix])
@pytest.mark.parametrize("scale,outlier", [(1, 1), (1e-8, 1), (1e8, 1), (1, 1e12)])
def test_median_is_one_over_the_median_distance(backend, put, name, form, scale, outlier):
    data = Y * scale
    data[0] *= outlier
    a, b = (data[index] for index in np.triu_indices(len(data), 1))
    terms = {"laplacian": np.abs(a - b), "chi2": (a - b) ** 2 / np.where(a + b > 0, a + b, 1)}
    want = 1 / np.median(terms.get(name, (a - b) ** 2).sum(axis=1))
    assert resolve_gamma("median", name, put(form(data)), backend) == pytest.approx(want, rel=1e-6)


def test_median_of_mostly_equal_rows_is_scale(backend, put):
    data = np.vstack([X[:3], np.tile(X[3], (40, 1))])
    assert resolve_gamma("median", "rbf", put(data), backend) == pytest.approx(1 / 5 / data.var())


def test_median_of_many_rows_comes_from_a_fair_sample():
    data = rows.InputMatrix(np.sort(np.random.default_rng(1).normal(size=(50_000, 1)), axis=0))
    # The difference of two normal values has variance 2, and chi-squared's median is 0.4549.
    got = resolve_gamma("median", "rbf", data, data.backend)
    assert got == pytest.approx(1 / (2 * 0.4549), rel=0.15)


@pytest.mark.parametrize("d,reach", [(64, 6.7), (256, 4.0), (784, 2.5)])
def test_equal_features_keep_the_promise_without_float64(d, reach):
    xp = pytest.importorskip("array_api_strict")
    levels = np.random.default_rng(d).uniform(0.9, 1, 100).astype("float32")
    levels = np.r_[levels, -levels]
    X = xp.asarray(np.outer(levels, np.ones(d, "float32")), device=xp.Device("no_float64"))
    distances = np.subtract.outer(levels, levels, dtype=float) ** 2
    found = to_host(kernel_matrix(X, gamma=reach / d))
    assert_allclose(found, np.exp(-reach * distances), rtol=0, atol=1e-5)
