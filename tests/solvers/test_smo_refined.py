"""The CPU's refined RBF products, and rechecks that rest on them, against float64 NumPy."""

import numpy as np
import pytest
from helpers import kernel_oracle
from svm_oracles import kkt_gap

from gpusvm import SVC, SVR, NuSVR
from gpusvm.backends.cpu.source import SMO_COSTS, CpuDualSource
from gpusvm.backends.precision import EPS32, entry_error
from gpusvm.backends.protocol import Kernel

FORMS = ["normal", "float32", "shifted", "copies", "flat", "norms", "outlier", "clusters"]


def rows_of(form, rng, n=170, d=300):
    X = rng.normal(size=(n, d))
    if form == "copies":  # their errors are all alike
        X = X[np.arange(n) % 3] + 1e-7 * X
    elif form == "flat":  # and so are the roundings within each of these products
        X = np.repeat(X[:, :1].clip(-1.5, 1.5), d, axis=1)
    elif form == "norms":
        X *= rng.uniform(0, 1.5, (n, 1))
    elif form == "clusters":
        X = 0.2 * X + X[np.arange(n) % 4]
    X[0] *= 30 if form == "outlier" else 1
    X += 1e4 * (form == "shifted")
    return X.astype(np.float32 if form == "float32" else np.float64)


def refined(X, gamma, rows, columns, weights):
    source = CpuDualSource(Kernel("rbf", gamma), X, 0)
    lists = [x for ids in (rows, columns) for x in (np.int32(ids)[None], np.array([len(ids)]))]
    out, bounds = source.refined_product(*lists, weights[None], np.array([gamma]))
    return out[0], bounds[0], source.depth


@pytest.mark.parametrize("width", [1e-4, 0.1, 1, 6, 100])
@pytest.mark.parametrize("form", FORMS)
def test_errors_are_within_their_bounds(form, width):
    rng = np.random.default_rng(FORMS.index(form))
    X = rows_of(form, rng)
    gamma, rows = width / X.shape[1], np.sort(rng.integers(len(X), size=150))
    for count, low, scale in [(0, 0, 1), (1, 0, 1), (201, 0, 1e30), (201, -1, 1)]:
        columns, weights = rng.integers(len(X), size=count), scale * rng.uniform(low, 1, count)
        out, bounds, _ = refined(X, gamma, rows, columns, weights)
        exact = kernel_oracle(X[rows], X[columns], "rbf", gamma) @ weights
        assert (np.abs(out - exact) <= bounds + 1e-15 * np.abs(weights).sum()).all()


@pytest.mark.parametrize("d", [8, 24, 48, 64, 128, 784])
def test_the_plain_bound_holds_for_each_entry_of_rows_whose_features_are_equal(d):
    rng, n = np.random.default_rng(d), 200
    for width in [0.3, 1, 3, 8] * 3:
        values = rng.uniform(-1, 1, n) * rng.uniform(1, 2)
        kernel = Kernel("rbf", width / d / values.var() / 3)
        source = CpuDualSource(kernel, np.repeat(values[:, None], d, axis=1), 0)
        ids, ones = np.arange(n, dtype=np.int32), np.ones(n, np.int64)
        lists = np.tile(ids, (n, 1)), n * ones, ids[:, None], ones
        found = source.product(*lists, np.ones((n, 1)), kernel.gamma * ones, False)
        exact = np.exp(-kernel.gamma * d * (values[:, None] - values) ** 2)
        r = np.sqrt(entry_error(kernel, source.row_norms(), source.depth) + SMO_COSTS.sum_error)
        assert (np.abs(found - exact) <= EPS32 * r * r[:, None]).all()


@pytest.mark.parametrize("width", [1, 100])
def test_wide_rows_have_bounds_far_below_the_plain_one(width):
    rng = np.random.default_rng(0)
    X = rows_of("normal", rng)
    gamma, every, weights = width / X.shape[1], np.arange(len(X)), rng.normal(size=len(X))
    _, bounds, depth = refined(X, gamma, every, every, weights)
    units = entry_error(Kernel("rbf", gamma), X.shape[1], depth) + SMO_COSTS.sum_error
    assert (3 * bounds < EPS32 * units * (kernel_oracle(X, X, "rbf", gamma) @ abs(weights))).all()


@pytest.mark.parametrize(("estimator", "width"), [(SVC, 1), (SVR, 1), (NuSVR, 7)])
def test_fits_that_skip_float64_meet_the_gap_whatever_the_cache(estimator, width, monkeypatch):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(900, 250)), rng.integers(2, size=900)
    y = y if estimator is SVC else y + rng.normal(size=900)
    calls, original = [], CpuDualSource.refined_product
    monkeypatch.setattr(
        CpuDualSource, "refined_product", lambda *a: calls.append(a[2].max()) or original(*a)
    )
    settings = {"C": 100, "gamma": width / 250, "tol": 3e-4, "device": "cpu"}
    first, second = (estimator(cache_size=size, **settings).fit(X, y) for size in (200, 1))
    assert max(calls) > 500
    assert kkt_gap(first, X, y) <= 2 * first.tol
    np.testing.assert_array_equal(first.dual_coef_, second.dual_coef_)
    np.testing.assert_array_equal(first.intercept_, second.intercept_)
