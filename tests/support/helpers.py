"""Oracles and data for the tests. Nothing here calls gpusvm."""

import functools
import os
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse

ROOT = Path(__file__).resolve().parents[2]
SHARED_DATA = ROOT.parent / "shared" / "data"


def require_cuda():
    """CuPy, if it has a device; skips the test otherwise."""
    cupy = pytest.importorskip("cupy")
    if not cupy.cuda.is_available():
        pytest.skip("no CUDA device")
    return cupy


def to_device(values, xp, dtype=None):
    """`values` in `xp`; for array-api-strict, on a device that NumPy cannot read."""
    if scipy.sparse.issparse(values):
        values = values if dtype is None else values.astype(dtype)
        if xp.__name__ == "array_api_strict":
            pytest.skip("the array API has no sparse matrices")
        if xp.__name__ == "cupy":
            import cupyx.scipy.sparse

            return cupyx.scipy.sparse.csr_matrix(values)
        return values
    values = np.asarray(values, dtype=dtype)
    if xp.__name__ == "array_api_strict":
        return xp.asarray(values, device=xp.Device("device1"))
    return xp.asarray(values)


def to_host(values):
    """An array of any library as a NumPy array; a sparse matrix as SciPy's."""
    library = type(values).__module__.partition(".")[0]
    if library in ("cupy", "cupyx"):
        return values.get()
    if library == "torch":
        return values.detach().cpu().numpy()
    if library == "array_api_strict":
        return np.asarray(values.to_device(type(values.device)("CPU_DEVICE")))
    return values if scipy.sparse.issparse(values) else np.asarray(values)


def to_dense(values):
    values = to_host(values)
    return values.toarray() if scipy.sparse.issparse(values) else values


def kernel_oracle(X, Y, kernel="rbf", gamma=1.0, degree=3, coef0=0.0):
    """K(X, Y) in float64, with distances taken by direct differences."""
    X, Y = to_dense(X).astype(np.float64), to_dense(Y).astype(np.float64)
    if kernel == "linear":
        return X @ Y.T
    if kernel == "poly":
        return (gamma * (X @ Y.T) + coef0) ** degree
    if kernel == "sigmoid":
        return np.tanh(gamma * (X @ Y.T) + coef0)
    distances = np.empty((len(X), len(Y)))
    for row, x in enumerate(X):
        terms = np.abs(x - Y)
        if kernel == "rbf":
            terms *= terms
        elif kernel == "chi2":
            terms *= terms / np.where(x + Y > 0, x + Y, 1.0)
        else:
            assert kernel == "laplacian"
        distances[row] = terms.sum(axis=1)
    return np.exp(-gamma * distances)


def blobs(n=60, classes=2, features=4, separation=1.5, seed=0):
    """Overlapping Gaussian classes, with labels 0, 1, ... in turn."""
    y = np.arange(n) % classes
    centres = separation * np.eye(max(classes, features))[:, :features]
    return np.random.default_rng(seed).normal(size=(n, features)) + centres[y], y


def shared_path(name):
    """A file among the public data sets beside the checkout; skips the test without it."""
    path = SHARED_DATA / name
    if not path.exists():
        pytest.skip(f"{name} is not in {SHARED_DATA}")
    return path


@functools.cache
def _read_shared(name, n_features):
    from sklearn.datasets import load_svmlight_file

    return load_svmlight_file(shared_path(f"{name}.bz2"), n_features=n_features, zero_based=False)


def load_shared(name, n_features=None, sparse=False):
    """A public data set, such as "svmguide1" or "svmguide1.t", as (X, y)."""
    X, y = _read_shared(name, n_features)
    return X.copy() if sparse else X.toarray(), y.copy()


def child_environment():
    """For a Python process that must import this gpusvm from another folder."""
    roots = [str(ROOT), os.environ.get("PYTHONPATH")]
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, roots))}
