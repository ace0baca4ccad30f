"""LS-SVM on a device whose float64 is slow: the same answers, from work in float32."""

from collections import Counter

import numpy as np
import pytest
from helpers import blobs, kernel_oracle, to_host
from lssvm_oracle import KERNELS, RBF, centre_predictions, predictions, residual, signs, with_costs
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge

from gpusvm import LSSVMClassifier, LSSVMRegressor
from gpusvm.backends import cpu_backend
from gpusvm.backends.linalg import DenseCosts
from gpusvm.backends.protocol import Kernel
from gpusvm.solvers.lssvm.plan import LssvmSettings, LssvmShape, plan_lssvm

L4 = DenseCosts(tile=2048, workspace=6 << 30, kernel_cost=0.25, float64_cost=64)
Classifier, Regressor = (
    with_costs(each, L4._replace(tile=256)) for each in (LSSVMClassifier, LSSVMRegressor)
)


@pytest.fixture
def work(monkeypatch):
    """Counts the CPU's multiply-adds in matrix products, and its kernel entries, by their bits."""
    backend, counts = cpu_backend(), Counter()

    def spy(owner, name, note):
        original = getattr(owner, name)

        def noting(*arguments):
            counts.update(note(*arguments))
            return original(*arguments)

        monkeypatch.setattr(owner, name, noting)

    def product(A, B, *_):
        return {("products", 8 * A.itemsize): A.size * B.shape[1]}

    def block(kernel, X, Y, dtype):
        return {("entries", np.finfo(dtype).bits): len(X) * len(Y)}

    spy(backend.linalg, "multiply", product)
    spy(backend.linalg, "accumulate", lambda out, *rest: product(*rest))
    spy(
        backend.linalg,
        "symmetric_product",
        lambda _, V: {("products", 8 * V.itemsize): V.size * len(V)},
    )
    spy(backend, "kernel_block", block)
    spy(backend, "expansion", lambda kernel, Y, *_: {("entries", 8 * Y.itemsize): len(Y) ** 2})
    return counts


@pytest.mark.parametrize(
    ("kernel", "sizes", "centres", "on_h100", "on_l4"),
    [
        ("rbf", (420, 32), 0, "cholesky64", "cholesky64"),
        ("rbf", (5000, 32), 0, "cholesky64", "cholesky32 cholesky64"),
        ("rbf", (8000, 20_000), 0, "cholesky64", "stored_cg32 cholesky32 cholesky64"),
        (
            "rbf",
            (20_000, 1000),
            0,
            "stored_cg64 cholesky32 cholesky64",
            "stored_cg32 cholesky32 cholesky64",
        ),
        ("linear", (10**6, 20), 0, "normal_cholesky64", "normal_cholesky64"),
        ("linear", (60_000, 784), 0, "normal_cholesky64", "normal_cg32 normal_cholesky64"),
        ("rbf", (20_000, 32), 2000, "normal_cholesky64", "normal_cg32 normal_cholesky64"),
    ],
)
def test_the_plan_follows_the_cost_of_float64(kernel, sizes, centres, on_h100, on_l4):
    shape = LssvmShape(Kernel(kernel), *sizes, centres=centres)
    for cost, expected in (2, on_h100), (32, on_l4), (64, on_l4):
        plan = plan_lssvm(shape, L4._replace(float64_cost=cost), 24e9, LssvmSettings(shape.kernel))
        assert " ".join(f"{each.method}{each.bits}" for each in plan.attempts) == expected


@pytest.mark.parametrize("solver", ["auto", "cholesky", "stored_cg"])
def test_the_dual_computes_one_float64_triangle_and_solves_in_float32(work, solver):
    X, y = blobs(1500, 3, 8)

    model = Classifier(C=3, solver=solver, **RBF).fit(X, y)

    assert work["entries", 64] < 0.6 * 1500**2
    assert work["products", 64] < 0.2 * work["products", 32]
    assert residual(model, kernel_oracle(X, X, **RBF), signs(y), 3.0) <= 1e-6


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("C", [1, 1e3, 1e6])
def test_any_kernel_and_cost_converge_from_float32(kernel, C):
    X, y = blobs(1050, 2, 6)
    X, params = np.abs(X), KERNELS[kernel]
    model = Classifier(C=C / 100 if kernel == "poly" else C, solver="cholesky", **params).fit(X, y)
    assert residual(model, kernel_oracle(X, X, **params), signs(y), model.C) <= 2e-6


def test_the_primal_sums_and_factors_in_float32(work):
    X, y = blobs(3000, 2, 600)

    model = Regressor(kernel="linear").fit(X, y)

    assert work["products", 64] < 0.1 * work["products", 32]
    assert_allclose(model.predict(X), Ridge().fit(X, y).predict(X), atol=1e-5)


@pytest.mark.parametrize(("scale", "noise", "C"), [(1, 0, 1e3), (1, 1e-4, 1e6), (1e30, 1, 1e-60)])
def test_features_beyond_float32_give_float64s_weights(scale, noise, C):
    """Half of the columns repeat the others but for noise."""
    X, y = blobs(3000, 2, 300)
    X = scale * np.c_[X, X + noise * np.random.default_rng(1).normal(size=X.shape)]

    model = Regressor(kernel="linear", C=C).fit(X, y)

    expected = Ridge(1 / (C * scale**2), solver="svd").fit(X / scale, y).coef_
    assert_allclose(model.coef_[0] * scale, expected, atol=1e-4 * np.abs(expected).max())


def test_centres_are_summed_and_factored_in_float32(work):
    X, y = blobs(5000, 2, 20)
    params = {"kernel": "rbf", "gamma": 0.05}

    model = Regressor(n_centers=500, **params).fit(X, y)

    assert work["products", 64] < 0.1 * work["products", 32]
    expected = centre_predictions(X, y[:, None], 1.0, model.support_vectors_, X, params)
    assert_allclose(model.predict(X), expected[:, 0], atol=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("xp", ["cupy"], indirect=True)
def test_a_gpu_is_planned_for_by_its_own_float64_rate(backend, put, capsys):
    X, y = blobs(1010, 2, 4)

    model = LSSVMClassifier(verbose=True, **RBF).fit(put(X), y)

    bits = 32 if backend.slow_float64 else 64
    assert f"dual: cholesky in float{bits}" in capsys.readouterr().err
    values = to_host(model.decision_function(put(X[:9])))
    assert_allclose(values, predictions(X, signs(y), 1.0, X[:9], RBF)[:, 0], atol=1e-5)
