"""The engines that stand in for a wider one: high halves, sparse float32, and pairs of floats."""

import dataclasses
import itertools

import numpy as np
import pytest
import scipy.sparse as sp
from helpers import blobs, kernel_oracle, to_dense, to_host
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

import gpusvm
from gpusvm.backends import select_backend
from gpusvm.backends.protocol import Kernel
from gpusvm.models import precision
from gpusvm.solvers.lssvm import plan as lssvm_plan
from gpusvm.solvers.smo.duals import DualBatch, Ending, SmoSettings
from gpusvm.solvers.smo.solve import solve_duals

pytest_plugins = ["cuda_fixtures"]
pytestmark = pytest.mark.gpu
cupy = pytest.importorskip("cupy")


def draw(n, d):
    return np.random.default_rng([n, d]).normal(size=(n, d))


def sparse_draw(n, d=700):
    rng = np.random.default_rng(n)
    kept = rng.random((n, d)) < np.where(np.arange(d) % 97 == 0, 0.5, 0.01)
    return sp.csr_matrix(rng.random((n, d)) * kept * (np.arange(n) != 1)[:, None])


def rbf(X, Y, gamma):
    return np.exp(-gamma * cdist(to_dense(X), to_dense(Y), "sqeuclidean"))


def by_segments(K, V, ends):
    return np.hstack([K[:, a:b] @ V[a:b] for a, b in itertools.pairwise(ends)])


def check_rounded(backend, X, Y, V, ends, gamma):
    """The last rows are Y's own, whose points are known. Returns the largest share of the bound."""
    vectors = backend.rounded(gamma, cupy.asarray(Y))
    points, centre = vectors.points(0, len(Y)).get(), vectors.centre.get()
    expansion = vectors.expansion(cupy.asarray(V), np.array(ends))
    found = expansion(cupy.asarray(np.vstack([X, Y])))
    sums, squares, norms, moved = (array.get()[len(X) :] for array in found)

    distances, sizes = (np.linalg.norm(A, axis=1) for A in (Y - centre - points, points))
    assert_allclose(norms, sizes, rtol=1e-5)
    assert (distances <= moved).all() and (moved <= 2.0**-11 * sizes + 1e-20).all()
    K = rbf(points, points, gamma)
    share = expansion.error[0] + expansion.error[1] * np.add.outer(sizes**2, sizes**2)
    bound = by_segments(share * K + 1e-11, np.abs(V), ends)
    assert (np.abs(sums - by_segments(K, V, ends)) <= bound).all()
    weights = np.abs(V).max(axis=1, keepdims=True)
    assert (squares >= by_segments(K * K - 1e-23, weights, ends)).all()
    assert (
        squares <= 1.08 * by_segments(K if V.shape[1] > 3 else K * K, weights, ends) + 1e-9
    ).all()
    return found


@pytest.mark.parametrize("d", [45, 150])
def test_high_halves_are_exact_points(every_gpu, d):
    check_rounded(every_gpu, draw(3, d), draw(141, d) + 50, draw(141, 1), [0, 141], 1 / d)


@pytest.mark.parametrize("d,columns", [(7, 1), (64, 1), (100, 1), (150, 1), (150, 9)])
def test_high_halves_in_warpgroups(hopper, both_orders, d, columns):
    hopper.tuning = dataclasses.replace(hopper.tuning, wide_entries=0, group_work=0, waves=0)
    X, Y = (draw(n, d).astype("float32") for n in (3, 277))
    check_rounded(hopper, X, Y, draw(277, columns), [0, 70, 70, 277], 1 / d)


@pytest.mark.parametrize("smallest", [1.0, 1e-13])
def test_high_halves_keep_their_bound_on_equal_features_and_unequal_weights(cuda, smallest):
    Y = np.outer(np.linspace(-1, 1, 130), np.ones(150))
    V = np.full((130, 9), smallest / 3)
    V[0] = 1
    check_rounded(cuda, Y[:1], Y, V, [0, 129, 130], 3.0)


def test_rows_out_of_the_halves_range_are_marked_in_any_part(cuda):
    cuda.tuning = dataclasses.replace(cuda.tuning, workspace=3000)
    X, Y = draw(40, 45), draw(30, 45)
    X[[3, 25, 39]] *= [[1e3], [1e30], [1e300]]
    moved = check_rounded(cuda, X, Y, draw(30, 1), [0, 30], 0.02).moved.get()
    assert np.flatnonzero(np.isinf(moved)).tolist() == [3, 25, 39]
    assert cuda.rounded(1e3, cupy.asarray(Y)) is None


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", ["linear", "poly", "rbf", "sigmoid", "laplacian", "chi2"])
def test_sparse_float32_keeps_its_bound_at_any_size_of_row(slow_float64, name, dtype):
    X, Y, V = sparse_draw(12), sparse_draw(53).astype(dtype), draw(53, 1)
    sizes = [1e-40, 1, 1e-20, 1e-3, 1e11, 1e30 if name != "poly" else 1e12, *[1] * 6]
    X, kernel = (sp.diags(sizes) @ X).astype(dtype).tocsr(), Kernel(name, 0.1)
    X.sort_indices()
    K = kernel_oracle(X, Y, name, 0.1, kernel.degree, kernel.coef0)
    expansion = slow_float64.expansion(kernel, slow_float64.asarray(Y), cupy.asarray(V))
    largest = np.abs(K).max(axis=1, keepdims=True) if name in ("linear", "poly") else 1
    for rows in X, to_dense(X):
        error = np.abs(expansion(slow_float64.asarray(rows), "float32").get() - K @ V)
        assert (error <= expansion.float32_error * np.abs(V).sum() * largest + 1e-37).all()


def test_a_long_sparse_row_of_equal_values_does_not_drift(slow_float64):
    Y = sp.csr_matrix((np.full(30_000, 0.1, "float32"), np.arange(30_000), [0, 30_000]), (1, 10**6))
    y = slow_float64.asarray(Y)
    got = slow_float64.kernel_block(Kernel("linear"), y, y, "float32").get()
    assert_allclose(got, 30_000 * float(Y[0, 0]) ** 2, rtol=2e-7)
    expansion = slow_float64.expansion(Kernel("rbf", 0.01), y, cupy.ones((1, 1)))
    got = expansion.paired()[0](slow_float64.asarray(Y / 2)).get()
    assert_allclose(got, np.exp(-75 * float(Y[0, 0]) ** 2), rtol=0, atol=3e-13)


def check_paired(backend, X, Y, V, ends, gamma):
    y, kernel = backend.asarray(Y), Kernel("rbf", gamma)
    sums, bound = backend.expansion(kernel, y, cupy.asarray(V), np.array(ends)).paired()
    assert bound <= 1e-9
    K = rbf(X, Y, gamma)
    error = np.abs(sums(backend.asarray(X)).get() - by_segments(K, V, ends))
    assert (error <= bound * by_segments(0 * K + 1, np.abs(V), ends)).all()
    return error


@pytest.mark.parametrize("form", ["dense", "sparse"])
def test_pairs_keep_float64s_promise(every_gpu, form):
    every_gpu.float64_cost = 64.0
    X, Y = (draw(n, 19) + 1e6 if form == "dense" else sparse_draw(n) for n in (131, 77))
    error = check_paired(every_gpu, X, Y, draw(77, 1), [0, 0, 9, 77], 0.05)
    assert error.max() < 1e-11


@pytest.mark.parametrize("scale", [1e-5, 1, 1e5])
def test_pairs_take_rows_of_any_size_and_leave_outliers_to_float64(slow_float64, scale):
    Y = np.vstack([draw(40, 19), draw(2, 19) + 1e3, draw(2, 19) - 1e3]) * scale
    X = np.vstack([Y + 0.3 * scale, Y[:40] * np.logspace(-140, 140, 40)[:, None]])
    for vectors in Y, Y[:40]:
        V = draw(len(vectors), 3) * [1e-9, 1, 1e9]
        check_paired(slow_float64, X, vectors, V, [0, len(V)], 0.05 / scale**2)


@pytest.mark.parametrize("d", [1, 16, 784])
@pytest.mark.parametrize("reach", [1e-3, 1, 60])
def test_paired_entries_keep_the_solvers_bound_on_equal_features(slow_float64, d, reach):
    X = np.outer(np.random.default_rng(d).uniform(0.9, 1, 24), np.ones(d))
    X = np.vstack([X, -X])
    kernel, rows = Kernel("rbf", reach / d), cupy.asarray(np.tile(np.arange(48), (48, 1)))
    source, counts = slow_float64.dual_source(kernel, cupy.asarray(X)), np.full(48, 48)
    arguments = rows, counts, rows, counts, cupy.eye(48), np.full(48, kernel.gamma), True
    twin, bound = source.paired(arguments[5])
    paired, exact = (each.product(*arguments).get() for each in (twin, source))
    error = np.abs(paired - rbf(X, X, kernel.gamma)).max()
    assert error <= bound / 2
    assert (paired != exact).any()


def used_pairs(modules):
    return any(dict(key[1:]).get("REAL") == "c8" for key in modules)


def svc_batch(y):
    """C-SVC with C = 5 and gamma = 0.05, for one row of labels."""
    arrays = np.arange(y.size, dtype=np.int32)[None], 5 * np.minimum(y, 0), 5 * np.maximum(y, 0), -y
    on_host = np.array([y.size]), np.array([0.05]), np.zeros(1, bool)
    return DualBatch(*map(cupy.asarray, arrays), None, *on_host)


def kkt_gap(coef, K, y):
    gradient = coef @ K - y
    can_fall, can_rise = coef > 5 * np.minimum(y, 0), coef < 5 * np.maximum(y, 0)
    return gradient[can_fall].max() - gradient[can_rise].min()


@pytest.mark.parametrize("form", ["dense", "sparse"])
@pytest.mark.parametrize("tol,in_pairs", [(1e-3, True), (1e-8, False)])
def test_a_gap_is_rechecked_in_pairs_only_where_their_error_is_negligible(
    slow_float64, form, tol, in_pairs
):
    X = draw(300, 19) if form == "dense" else sparse_draw(300)
    y, kernel = np.sign(draw(300, 1).T), Kernel("rbf", 0.05)
    batch = svc_batch(y)
    found = solve_duals(batch, kernel, slow_float64.asarray(X), slow_float64, SmoSettings(tol=tol))

    gap = kkt_gap(found.coef.get(), rbf(X, X, kernel.gamma), y)
    assert found.ending[0] == Ending.CONVERGED and gap <= 2 * tol
    assert abs(gap - found.gap[0]) <= found.gap_error[0] + 1e-12
    assert used_pairs(slow_float64._modules) == in_pairs


def test_a_precomputed_matrix_is_followed_in_float64_and_steered_in_float32(slow_float64):
    X, y = draw(300, 19), np.sign(draw(300, 1).T)
    K, settings = rbf(X, X, 0.05), SmoSettings(tol=1e-9)
    found = solve_duals(
        svc_batch(y), Kernel("precomputed"), cupy.asarray(K), slow_float64, settings
    )
    assert found.ending[0] == Ending.CONVERGED and kkt_gap(found.coef.get(), K, y) <= 2e-9
    assert [key for key in slow_float64._modules if key[0] == "solve.cu"] == [
        ("solve.cu", ("REAL", np.dtype("float32")))
    ]


@pytest.mark.parametrize("kernel", [Kernel("poly"), Kernel("rbf", 1e-20), Kernel("rbf", 1e20)])
def test_pairs_are_not_offered_out_of_their_range(slow_float64, kernel):
    X = cupy.asarray(draw(9, 5))
    assert slow_float64.expansion(kernel, X, X[:, :1].copy()).paired() is None


@pytest.fixture
def paired_rows(monkeypatch):
    """Sends any batch down the chain of a notebook's GPU, and lists the rows that pairs get."""
    backend, calls, scored = select_backend("cuda"), [], precision._PairedPass.scored
    for name, value in {"float64_cost": 64.0, "float32_from": 0.0}.items():
        monkeypatch.setattr(backend, name, value)
    monkeypatch.setattr(
        precision._PairedPass, "scored", lambda self, X: calls.append(len(X)) or scored(self, X)
    )
    return calls


def test_values_and_probabilities_of_float64_rows_come_from_pairs(paired_rows):
    X, y = blobs(90, classes=3, features=5)
    for model, methods in [
        (gpusvm.SVR(), ["predict"]),
        (gpusvm.SVC(), ["decision_function"]),
        (gpusvm.LSSVMClassifier(probability=True), ["predict_proba"]),
    ]:
        model.fit(X, y)
        for method in (getattr(model, name) for name in methods):
            paired_rows.clear()
            found = method(cupy.asarray(X))
            assert found.dtype == np.float64 and paired_rows[-1] == len(X)
            assert_allclose(found.get(), method(X), rtol=0, atol=1e-10)


@pytest.mark.parametrize("solver", ["cholesky", "cg"])
@pytest.mark.parametrize("C,in_pairs", [(1.0, True), (2e3, False)])
def test_an_lssvm_checks_in_pairs_only_within_its_tolerance(
    paired_rows, monkeypatch, solver, C, in_pairs
):
    monkeypatch.setattr(lssvm_plan, "FEW_SLOW_FLOPS", 0)
    monkeypatch.setattr(select_backend("cuda"), "_modules", modules := {})
    X, y = draw(150, 19), draw(150, 1)[:, 0]
    model = gpusvm.LSSVMRegressor(C=C, gamma=0.05, solver=solver).fit(cupy.asarray(X), y)
    coef, intercept = to_host(model.dual_coef_).ravel(), to_host(model.intercept_)
    residual = y - rbf(X, X, 0.05) @ coef - coef / C - intercept
    assert np.linalg.norm(residual) / np.linalg.norm(y - y.mean()) <= 2 * model.residual_ <= 2e-6
    assert used_pairs(modules) == in_pairs


def test_labels_that_pairs_leave_in_doubt_go_on_to_float64(paired_rows):
    X, y = blobs(90, classes=2, features=5)
    model, rows = gpusvm.SVC().fit(X, y), []
    low, high = (X[model.predict(X) == label][0] for label in (0, 1))
    for _ in range(46):  # ever nearer to the boundary, but not within float64's own rounding
        rows.append(middle := (low + high) / 2)
        low, high = (low, middle) if model.predict([middle]) else (middle, high)
    rows = np.array(rows)[np.abs(model.decision_function(rows)) > 2e-14]
    assert_array_equal(model.predict(cupy.asarray(rows)).get(), model.predict(rows))
    assert 0 < paired_rows[-1] < len(rows)
