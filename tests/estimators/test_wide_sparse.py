"""Sparse rows with far more columns than entries take memory for the entries alone."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse
from helpers import kernel_oracle, to_host
from numpy.testing import assert_allclose

import gpusvm
from gpusvm import LSSVMRegressor, kernel_matmul, kernel_matrix


def spread_out(X, width):
    """The same rows, with their columns far apart."""
    X = scipy.sparse.csr_matrix(X)
    indices = X.indices.astype(np.int64) * (width // X.shape[1])
    return scipy.sparse.csr_matrix((X.data, indices, X.indptr), shape=(X.shape[0], width))


def thin_rows(n_rows, n_features, seed=0):
    random = np.random.default_rng(seed)
    X = random.random((n_rows, n_features)) * (random.random((n_rows, n_features)) < 0.1)
    X[0] = 0
    return X


@pytest.mark.parametrize("n_rows", [1, 2, 40])
@pytest.mark.parametrize("kernel", ["linear", "poly", "rbf", "sigmoid", "laplacian", "chi2"])
def test_columns_that_only_one_side_uses_still_count(kernel, n_rows):
    X, Y = thin_rows(n_rows, 60), thin_rows(9, 60, seed=1)
    X[:, ::3] = 0
    params = {"kernel": kernel, "gamma": 0.3, "degree": 3, "coef0": 0.5}
    expected = kernel_oracle(X, Y, **params)
    X, Y = spread_out(X, 2**31 - 1), spread_out(Y, 2**31 - 1)
    assert_allclose(kernel_matrix(X, Y, **params), expected, atol=1e-12)
    assert_allclose(kernel_matmul(Y, X, np.eye(n_rows), **params), expected.T, atol=1e-12)


@pytest.mark.parametrize("width", [100_000, 2**27])
@pytest.mark.parametrize("n_features", [20, 400])
@pytest.mark.parametrize("solver", ["primal", "cg"])
def test_a_linear_lssvm_ignores_empty_columns(put, solver, n_features, width, tmp_path):
    X, Z = thin_rows(50, n_features), thin_rows(7, n_features, seed=1)
    Y, weight = np.random.default_rng(2).normal(size=(50, 2)), np.arange(50) % 3
    params = {"kernel": "linear", "tol": 1e-10}
    expected = LSSVMRegressor(solver="cholesky", **params).fit(X, Y, weight)
    model = LSSVMRegressor(solver=solver, **params).fit(put(spread_out(X, width)), Y, weight)
    gpusvm.save(model, tmp_path / "model")
    for each in model, pickle.loads(pickle.dumps(model)), gpusvm.load(tmp_path / "model"):
        assert_allclose(each.predict(spread_out(Z, width)), expected.predict(Z), atol=1e-8)
    difference = to_host(model.coef_) - spread_out(expected.coef_, width)
    assert abs(difference).max() < 1e-8


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
def test_the_widest_rows_fit_under_a_memory_limit():
    script = """
import resource, numpy as np, psutil, scipy.sparse, gpusvm
X = scipy.sparse.csr_matrix((np.ones(300), np.arange(300) * 7_000_000, np.arange(301)))
y = np.arange(300) % 2
models = [
    kind(kernel=kernel, gamma=1.0, C=10)
    for kind in (gpusvm.SVC, gpusvm.LSSVMClassifier) for kernel in ("linear", "poly", "rbf")
] + [gpusvm.LSSVMClassifier(kernel="linear", solver="primal")]
models[-1].fit(X[:, :9], y)
resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + (4 << 30), -1))
assert all(model.fit(X, y).score(X, y) == 1 for model in models)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
