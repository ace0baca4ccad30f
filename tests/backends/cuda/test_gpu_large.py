"""Sizes that only a large card holds. Each test also runs small, so that it works when one does."""

import numpy as np
import pytest
from helpers import kernel_oracle
from numpy.testing import assert_allclose

import gpusvm

pytestmark = pytest.mark.gpu

PAST_INT32 = 46_400  # its square is above 2**31
NEEDED_BYTES = 30 << 30


@pytest.fixture
def cupy():
    module = pytest.importorskip("cupy")
    if not module.cuda.is_available():
        pytest.skip("no CUDA device")
    yield module
    module.get_default_memory_pool().free_all_blocks()


@pytest.fixture(params=[130, PAST_INT32])
def n(request, cupy):
    cupy.get_default_memory_pool().free_all_blocks()
    if request.param == PAST_INT32 and cupy.cuda.Device().mem_info[0] < NEEDED_BYTES:
        pytest.skip("needs 30 GiB of device memory")
    return request.param


def both_ends(n_rows):
    return np.r_[:20, n_rows - 20 : n_rows]


def test_kernel_matrix_is_right_at_both_ends(cupy, n):
    X = np.random.default_rng(0).standard_normal((n, 8), dtype=np.float32)

    K = gpusvm.kernel_matrix(cupy.asarray(X), gamma=0.1)

    rows = both_ends(n)
    assert_allclose(K[cupy.asarray(rows)].get(), kernel_oracle(X[rows], X, gamma=0.1), atol=1e-5)


def test_product_reads_both_ends_of_its_input(cupy, n):
    random = np.random.default_rng(0)
    ends, Y, V = (random.standard_normal((40, width), dtype=np.float32) for width in (64, 64, 1))
    X = cupy.zeros((n * n // 64, 64), dtype=np.float32)
    X[:20], X[-20:] = cupy.asarray(ends[:20]), cupy.asarray(ends[20:])

    values = gpusvm.kernel_matmul(X, cupy.asarray(Y), cupy.asarray(V), gamma=0.01).get()

    expected = kernel_oracle(ends, Y, gamma=0.01) @ V
    assert_allclose(values[both_ends(len(X))], expected, atol=1e-5 * np.abs(V).sum())


def test_cholesky_solves_the_system_at_both_ends(cupy, n):
    X = np.random.default_rng(0).standard_normal((n, 8))
    y = np.sin(X[:, 0])

    model = gpusvm.LSSVMRegressor(C=1, gamma=0.5, solver="cholesky", tol=1e-8)
    model.fit(cupy.asarray(X), cupy.asarray(y))

    rows, alpha = both_ends(n), model.dual_coef_.get().ravel()
    fitted = kernel_oracle(X[rows], X, gamma=0.5) @ alpha + model.intercept_.get()
    # No single row's residual can exceed the norm of them all.
    assert_allclose(fitted + alpha[rows], y[rows], atol=2e-8 * np.linalg.norm(y))


def test_a_result_larger_than_the_card_is_refused(cupy):
    side = int((cupy.cuda.Device().mem_info[1] / 2) ** 0.5)
    X = cupy.ones((side, 2), dtype=np.float32)

    with pytest.raises(MemoryError, match="GB"):
        gpusvm.kernel_matrix(X, gamma=1.0)

    assert_allclose(gpusvm.kernel_matrix(X[:3], gamma=1.0).get(), np.ones((3, 3)), atol=1e-5)


def test_a_fit_that_fills_the_pool_fails_cleanly_and_can_be_repeated(cupy):
    rows = np.random.default_rng(0).standard_normal((400, 8), dtype=np.float32)
    X, y = cupy.asarray(rows), cupy.asarray(rows[:, 0] > 0)
    pool = cupy.get_default_memory_pool()
    pool.free_all_blocks()
    limit = pool.get_limit()

    pool.set_limit(size=pool.total_bytes() + 4096)
    try:
        with pytest.raises(MemoryError, match="device"):
            gpusvm.SVC().fit(X, y)
    finally:
        pool.set_limit(size=limit)

    assert gpusvm.SVC().fit(X, y).score(X, y) > 0.95
