"""The contract of `kernel_block`, `expansion` and `DualSource.product`, on every backend."""

import itertools
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse as sp
from helpers import kernel_oracle, to_dense, to_host
from numpy.testing import assert_allclose, assert_array_equal

from gpusvm.backends.protocol import Kernel

# The promised error, relative to sum |V| * max K.
PROMISE = {np.dtype("float32"): 1e-5, np.dtype("float64"): 1e-9}
NAMES = ["linear", "poly", "rbf", "sigmoid", "laplacian", "chi2"]
DISTANCE_NAMES = ["rbf", "laplacian", "chi2"]
every_kernel = pytest.mark.parametrize("name", NAMES)
both_dtypes = pytest.mark.parametrize("dtype", ["float32", "float64"])


def draw(n, d, seed, dtype="float64", density=1.0, name="rbf"):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(n, d)) * (rng.random((n, d)) < density)
    return (np.abs(values) if name == "chi2" else values).astype(dtype)


def usual(name, d):
    return Kernel(name, gamma=1.0 / d, degree=3, coef0=0.5)


def oracle(kernel, X, Y):
    with np.errstate(over="ignore"):
        return kernel_oracle(X, Y, kernel.name, kernel.gamma, kernel.degree, kernel.coef0)


def largest(kernel, X, Y):
    """max K for each row of X, so that a huge row cannot excuse an error in another."""
    norms, others = (np.linalg.norm(to_dense(A).astype(float), axis=1) for A in (X, Y))
    dots = norms[:, None] * others.max(initial=0)
    if kernel.name == "poly":
        return (kernel.gamma * dots + abs(kernel.coef0)) ** kernel.degree
    return dots if kernel.name == "linear" else np.ones_like(dots)


def assert_within(got, want, allowed):
    assert got.shape == want.shape
    excess = np.abs(got - want) - allowed
    worst = np.unravel_index(np.argmax(excess), excess.shape) if excess.size else None
    assert (excess <= 0).all(), f"at {worst}: {got[worst]!r} should be {want[worst]!r}"


@pytest.fixture
def put(put, xp):
    """The array API has no sparse matrices, so there the same cases run dense."""
    if xp.__name__ != "array_api_strict":
        return put
    return lambda values, dtype=None: put(to_dense(values), dtype=dtype)


@pytest.fixture
def check(backend, put):
    """Holds both primitives to the promise for host matrices; returns the expansion's values."""

    def check(kernel, X, Y, V=None, segments=None):
        V = draw(Y.shape[0], 2, 7) if V is None else V
        K, allowed = oracle(kernel, X, Y), PROMISE[X.dtype] * largest(kernel, X, Y)
        x, y = put(X), put(Y)

        block = to_host(backend.kernel_block(kernel, x, y, getattr(backend.xp, X.dtype.name)))
        assert block.dtype == X.dtype and block.flags.c_contiguous
        assert_within(block, K, allowed)

        values = to_host(backend.expansion(kernel, y, put(V), segments)(x))
        ends = [0, Y.shape[0]] if segments is None else segments
        parts = [slice(a, b) for a, b in itertools.pairwise(ends)]
        want = np.hstack([K[:, part] @ V[part] for part in parts])
        mass = np.hstack([np.abs(V[part]).sum(axis=0) for part in parts])
        assert values.dtype == X.dtype
        assert_within(values, want, allowed * mass)

        for given, kept in ((x, X), (y, Y)):
            assert_array_equal(to_dense(given), to_dense(kept))
        return values

    return check


@every_kernel
@both_dtypes
@pytest.mark.parametrize("n,m,d", [(1, 1, 1), (1, 131, 5), (67, 1, 17), (133, 71, 35)])
def test_sizes_off_every_tile(check, name, dtype, n, m, d):
    check(usual(name, d), draw(n, d, 0, dtype, name=name), draw(m, d, 1, dtype, name=name))


@pytest.mark.parametrize("name", ["linear", "rbf", "laplacian"])
@both_dtypes
@pytest.mark.parametrize("n,m,d", [(19, 23, 787), (3, 2051, 3), (1031, 5, 2)])
def test_one_long_dimension(check, name, dtype, n, m, d):
    check(usual(name, d), draw(n, d, 0, dtype), draw(m, d, 1, dtype))


@both_dtypes
@pytest.mark.parametrize("name", ["linear", "rbf"])
@pytest.mark.parametrize("columns", [1, 3, 9, 25, 70])
def test_any_number_of_columns(check, name, dtype, columns):
    check(usual(name, 6), draw(37, 6, 0, dtype), draw(53, 6, 1, dtype), draw(53, columns, 2, dtype))


@pytest.mark.parametrize("name", ["linear", "poly", "rbf", "chi2"])
@both_dtypes
@pytest.mark.parametrize("density", [1.0, 0.3])
def test_segments_are_summed_apart(check, name, dtype, density):
    X, Y = draw(21, 9, 0, dtype, density, name), draw(150, 9, 1, dtype, density, name)
    if density < 1:
        X, Y = sp.csr_matrix(X), sp.csr_matrix(Y)
    check(usual(name, 9), X, Y, draw(150, 3, 2), np.array([0, 0, 1, 8, 8, 73, 150, 150]))


@pytest.mark.parametrize("name", ["linear", "rbf"])
@pytest.mark.parametrize("form", [np.asarray, sp.csr_matrix])
def test_an_expansion_of_no_rows_is_zero(backend, put, name, form):
    expansion = backend.expansion(
        usual(name, 3), put(form(np.zeros((0, 3)))), put(np.zeros((0, 2)))
    )
    assert_array_equal(to_host(expansion(put(form(draw(5, 3, 0))))), np.zeros((5, 2)))


@every_kernel
@pytest.mark.parametrize("x_dtype,y_dtype", [("float32", "float64"), ("float64", "float32")])
def test_mixed_dtypes(check, name, x_dtype, y_dtype):
    X, Y = draw(29, 7, 0, x_dtype, name=name), draw(41, 7, 1, y_dtype, name=name)
    check(usual(name, 7), X, Y, draw(41, 2, 2, y_dtype))


@every_kernel
@both_dtypes
@pytest.mark.parametrize("sparse", ["X", "Y", "XY"])
def test_mixed_sparsity(check, name, dtype, sparse):
    X, Y = draw(45, 61, 0, dtype, 0.1, name), draw(70, 61, 1, dtype, 0.1, name)
    X[[0, 44]], Y[[3, 69]], Y[:, 5] = 0, 0, 0
    X[7] = Y[9]
    X, Y = (sp.csr_matrix(A) if side in sparse else A for side, A in (("X", X), ("Y", Y)))
    check(usual(name, 6), X, Y)


@pytest.mark.parametrize("name", ["linear", "rbf", "chi2"])
@pytest.mark.parametrize("empty", ["X", "Y", "XY"])
def test_sparse_without_entries(check, name, empty):
    X, Y = (
        sp.csr_matrix(draw(6, 4, seed, density=0 if side in empty else 0.5, name=name))
        for seed, side in enumerate("XY")
    )
    check(usual(name, 4), X, Y)


@pytest.mark.parametrize("name", DISTANCE_NAMES)
def test_stored_zeros(check, name):
    X = sp.csr_matrix(draw(12, 9, 0, density=0.5, name=name))
    X.data[::3] = 0
    check(usual(name, 4), X, X.copy())


@pytest.mark.parametrize("name", ["linear", "rbf", "laplacian"])
def test_very_wide_sparse_rows(backend, put, name):
    if backend.name == "generic":
        pytest.skip("the array API has no sparse matrices")
    narrow, kernel = sp.csr_matrix(draw(40, 30, 0, density=0.2)), usual(name, 5)
    parts = (narrow.data, narrow.indices * 70_000_001, narrow.indptr)
    X, V = put(sp.csr_matrix(parts, shape=(40, 2**31 - 1))), draw(40, 1, 1)
    K = oracle(kernel, narrow, narrow)
    assert_allclose(to_host(backend.kernel_block(kernel, X, X, np.float64)), K, atol=1e-9)
    assert_allclose(to_host(backend.expansion(kernel, X, put(V))(X)), K @ V, atol=1e-8)


@pytest.mark.parametrize("degree", [0, 1, 2, 7, 30])
@both_dtypes
def test_polynomial_degrees(check, degree, dtype):
    check(Kernel("poly", 0.1, degree, -0.7), draw(20, 5, 0, dtype), draw(30, 5, 1, dtype))


@every_kernel
@both_dtypes
def test_gamma_zero(check, name, dtype):
    check(Kernel(name, 0.0, 2, 0.5), draw(9, 4, 0, dtype, name=name), draw(11, 4, 1, name=name))


@pytest.mark.parametrize("name", DISTANCE_NAMES)
@pytest.mark.parametrize("dtype,offset", [("float32", 1e4), ("float64", 1e9)])
@pytest.mark.parametrize("form", [np.asarray, sp.csr_matrix])
def test_rows_far_from_the_origin(check, name, dtype, offset, form):
    X, Y = (form((draw(n, 6, n) + offset).astype(dtype)) for n in (33, 50))
    check(Kernel(name, offset / 3 if name == "chi2" else 0.2), X, Y)


@pytest.mark.parametrize("name", ["rbf", "laplacian"])
def test_float64_vectors_are_not_rounded_for_float32_rows(check, name):
    check(Kernel(name, 0.5), (draw(30, 3, 0) + 1e5).astype("float32"), draw(40, 3, 1) + 1e5)


@pytest.mark.parametrize("dtype,distance", [("float32", 300.0), ("float64", 1e7)])
def test_clusters_far_from_their_common_centre(check, dtype, distance):
    def clusters(n):
        return (draw(n, 5, n) + distance * (np.arange(n) % 3 - 1)[:, None]).astype(dtype)

    check(Kernel("rbf", 0.2), clusters(40), clusters(55))


@both_dtypes
@pytest.mark.parametrize("gamma", [30.0, 512.0, 1e9])
@pytest.mark.parametrize("form", [np.asarray, sp.csr_matrix])
def test_large_gamma_with_near_duplicates(check, dtype, gamma, form):
    Y = draw(60, 8, 0, dtype)
    X = np.vstack([Y[:5], Y[5:40] + draw(35, 8, 1) / np.sqrt(8 * gamma)]).astype(dtype)
    check(Kernel("rbf", gamma), form(X), form(Y))


@both_dtypes
@pytest.mark.parametrize("name", ["rbf", "sigmoid"])
def test_far_rows_are_noticed_under_a_tiny_gamma(check, name, dtype):
    X = draw(60, 3, 0)
    X[:12] += 40 if dtype == "float32" else 4e4
    X[:6, 0] *= -1
    X = (X * 2.0**32).astype(dtype)
    check(Kernel(name, 0.3 / 2.0**64), X, X)


@both_dtypes
def test_sigmoid_of_large_products_that_cancel(check, dtype):
    X, Y = draw(30, 4, 0), draw(40, 4, 1)
    X[:, :2] += 300
    Y[:, :2] = [300, -300] + 1e-3 * Y[:, :2]
    X[:, 1] = X[:, 0]
    check(Kernel("sigmoid", 0.5, coef0=0.1), X.astype(dtype), Y.astype(dtype))


@every_kernel
@both_dtypes
@pytest.mark.parametrize("side", ["X", "Y"])
def test_an_outlier_row_spoils_no_other(check, name, dtype, side):
    X, Y = draw(35, 6, 0, dtype, name=name), draw(45, 6, 1, dtype, name=name)
    (X if side == "X" else Y)[17] *= 1e9
    check(usual(name, 6), X, Y)


@pytest.mark.parametrize("name", ["linear", "rbf", "laplacian"])
@both_dtypes
def test_features_on_unequal_scales(check, name, dtype):
    scales = np.logspace(-6, 5, 12)
    X, Y = ((draw(n, 12, n) * scales).astype(dtype) for n in (31, 43))
    check(Kernel(name, 1e-10 if name == "rbf" else 1e-5), X, Y)


@pytest.mark.parametrize("name", ["poly", "rbf", "sigmoid", "laplacian", "chi2"])
@pytest.mark.parametrize(
    "dtype,scale", [("float32", 1e-25), ("float32", 1e25), ("float64", 1e-140), ("float64", 1e140)]
)
@pytest.mark.parametrize("form", [np.asarray, sp.csr_matrix])
def test_extreme_magnitudes(check, name, dtype, scale, form):
    X, Y = (form((draw(n, 5, n, name=name) * scale).astype(dtype)) for n in (18, 27))
    gamma = 0.2 / (scale if name in ("laplacian", "chi2") else scale**2)
    check(Kernel(name, gamma, 3, 0.5), X, Y)


@pytest.mark.parametrize("x_scale,y_scale", [(1e-15, 1e-15), (1e15, 1e15), (1e-30, 1e30)])
def test_linear_kernel_over_the_range_of_float32(check, x_scale, y_scale):
    X, Y = draw(18, 5, 0) * x_scale, draw(27, 5, 1) * y_scale
    check(Kernel("linear"), X.astype("float32"), Y.astype("float32"))


@pytest.mark.parametrize("name", DISTANCE_NAMES)
@pytest.mark.parametrize("dtype,huge", [("float32", 3e38), ("float64", 1e200)])
def test_a_distance_that_overflows_gives_zero(backend, put, name, dtype, huge):
    X, Y, V = draw(9, 3, 0, dtype, name=name), draw(12, 3, 1, dtype, name=name), draw(12, 1, 2)
    X[4], Y[5] = huge, [huge, 0, 0]
    kernel = usual(name, 3)
    K = oracle(kernel, X, Y)
    block = backend.kernel_block(kernel, put(X), put(Y), getattr(backend.xp, dtype))
    assert_within(to_host(block), K, PROMISE[X.dtype])
    values = backend.expansion(kernel, put(Y), put(V))(put(X))
    assert_within(to_host(values), K @ V, PROMISE[X.dtype] * np.abs(V).sum())


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_weights_of_any_magnitude(check, scale):
    X, Y = draw(20, 4, 0, "float32"), draw(30, 4, 1, "float32")
    check(usual("rbf", 4), X, Y, draw(30, 2, 2) * [scale, 1.0])


def test_weights_beyond_float32_with_a_result_within_it(check):
    X, Y = ((draw(n, 4, n) * 1e-8).astype("float32") for n in (20, 30))
    check(Kernel("poly", 1.0, 1, 0.0), X, Y, draw(30, 1, 2) * 1e45)


@pytest.mark.parametrize("name", ["linear", "rbf"])
def test_a_long_sum_of_like_terms_does_not_drift(check, name):
    X, Y = np.full((2, 2), 0.7, "float32"), np.full((20_011, 2), 0.6, "float32")
    check(usual(name, 2), X, Y, np.full((20_011, 1), 0.1, "float32"))


@pytest.mark.parametrize("d,reach", [(64, 6.7), (256, 5.0), (20_000, 1.9)])
def test_equal_features_keep_the_promise_far_from_the_centre(backend, put, d, reach):
    levels = np.random.default_rng(d).uniform(0.9, 1, 20 if d > 256 else 150).astype("float32")
    levels = np.r_[levels, -levels]
    X = put(np.outer(levels, np.ones(d, "float32")))
    block = backend.kernel_block(Kernel("rbf", reach / d), X, X, backend.xp.float32)
    distances = np.subtract.outer(levels, levels, dtype=float) ** 2
    assert_allclose(to_host(block), np.exp(-reach * distances), rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", ["linear", "poly", "laplacian"])
def test_many_like_features_do_not_drift(check, name):
    X, Y = np.full((3, 20_011), 0.7, "float32"), np.full((5, 20_011), 0.6, "float32")
    check(Kernel(name, 1 / 2000), X, Y)


@every_kernel
@both_dtypes
def test_rows_do_not_depend_on_each_other(check, name, dtype):
    X, Y = draw(70, 6, 0, dtype, name=name), draw(45, 6, 1, dtype, name=name)
    X[::9] *= 1e6
    kernel, rounding = usual(name, 6), 30 * np.finfo(dtype).eps
    together = check(kernel, X, Y)
    for row in (1, 69):
        alone = check(kernel, X[row : row + 1], Y)
        allowed = rounding * largest(kernel, X[row : row + 1], Y) * len(Y)
        assert_within(alone, together[row : row + 1], allowed)


@both_dtypes
@pytest.mark.parametrize("form", [np.asarray, sp.csr_matrix])
def test_bits_repeat_from_any_thread(backend, put, dtype, form):
    X, Y = put(form(draw(75, 9, 0, dtype, 0.5))), put(form(draw(610, 9, 1, dtype, 0.5)))
    V, kernel = put(draw(610, 2, 2)), usual("rbf", 9)
    want = to_host(backend.expansion(kernel, Y, V)(X))
    shared = backend.expansion(kernel, Y, V)
    with ThreadPoolExecutor(3) as pool:
        for got in pool.map(lambda _: to_host(shared(X)), range(4)):
            assert_array_equal(got, want)


def test_read_only_operands(check):
    X, Y, V = draw(9, 3, 0), draw(11, 3, 1), draw(11, 1, 2)
    for array in (X, Y, V):
        array.flags.writeable = False
    check(usual("rbf", 3), X, Y, V)


def test_an_expansion_never_stores_the_kernel_matrix(backend, put):
    if backend.name == "cuda":
        pytest.skip("tracemalloc does not see device memory")
    X, Y, V = put(draw(4000, 2, 0)), put(draw(3000, 2, 1)), put(draw(3000, 1, 2))
    tracemalloc.start()
    backend.expansion(usual("rbf", 2), Y, V)(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4000 * 3000 * 8 / 4


@pytest.mark.parametrize("seed", range(12))
def test_random_shapes_scales_and_kernels(check, seed):
    rng = np.random.default_rng(seed)
    name, (n, m, d) = NAMES[seed % 6], rng.integers(1, [90, 160, 40])
    scale, offset = 10.0 ** rng.uniform(-3, 3), rng.choice([0, 10, 1000])
    X, Y = (
        ((draw(rows, d, rows, name=name) + offset) * scale).astype(rng.choice(["f4", "f8"]))
        for rows in (n, m)
    )
    gamma = 10.0 ** rng.uniform(-1, 1) / d / (scale if name in ("laplacian", "chi2") else scale**2)
    segments = np.r_[0, np.sort(rng.integers(0, m + 1, size=rng.integers(4))), m]
    check(Kernel(name, gamma, 2, 1.0), X, Y, draw(m, rng.integers(1, 12), 2), segments)


def check_product(backend, put, kernel, X, precise, gamma=None):
    """A ragged batch with repeated rows, empty problems and a gamma for each."""
    rng = np.random.default_rng(0)
    n_rows, n_columns = np.array([133, 0, 1, 17, 70]), np.array([71, 5, 150, 0, 1])
    gamma = kernel.gamma * np.array([1.0, 1.0, 0.5, 1.0, 2.0] if gamma is None else gamma)
    rows, columns = (
        (rng.integers(X.shape[0], size=(5, width)) * (np.arange(width) < counts[:, None]))
        for width, counts in ((140, n_rows), (150, n_columns))
    )
    weights = rng.normal(size=columns.shape) * (np.arange(150) < n_columns[:, None])

    source = backend.dual_source(kernel, put(X))
    arguments = (put(rows, dtype="int32"), n_rows, put(columns, dtype="int32"), n_columns)
    got = to_host(source.product(*arguments, put(weights), gamma, precise))

    assert got.dtype == np.float64
    assert_array_equal(to_host(source.product(*arguments, put(weights), gamma, precise)), got)
    for p in range(5):
        own = Kernel(kernel.name, gamma[p], kernel.degree, kernel.coef0)
        K = X.astype(float) if kernel.name == "precomputed" else oracle(own, X, X)
        top = np.abs(K).max() if kernel.name == "precomputed" else largest(own, X, X).max()
        allowed = (1e-9 if precise else 1e-5) * top * np.abs(weights[p]).sum()
        want = K[np.ix_(rows[p, : n_rows[p]], columns[p])] @ weights[p]
        assert_within(got[p, : n_rows[p]], want, allowed)
        assert not got[p, n_rows[p] :].any()
    return source


@every_kernel
@both_dtypes
@pytest.mark.parametrize("precise", [False, True])
@pytest.mark.parametrize("density", [1.0, 0.2])
def test_product_of_a_ragged_batch(backend, put, name, dtype, precise, density):
    X = draw(90, 19, 0, dtype, density, name)
    check_product(backend, put, usual(name, 19), X if density == 1 else sp.csr_matrix(X), precise)


@both_dtypes
@pytest.mark.parametrize("precise", [False, True])
def test_product_of_a_precomputed_kernel(backend, put, dtype, precise):
    X = draw(90, 4, 0)
    K = (X @ X.T).astype(dtype)
    source = check_product(backend, put, Kernel("precomputed"), K, precise)
    assert source.radius2 == pytest.approx(K.diagonal().max())


@pytest.mark.parametrize("name", ["rbf", "laplacian"])
@pytest.mark.parametrize("dtype,offset", [("float32", 1e4), ("float64", 1e9)])
@pytest.mark.parametrize("form", [np.asarray, sp.csr_matrix])
def test_precise_product_far_from_the_origin(backend, put, name, dtype, offset, form):
    check_product(
        backend, put, Kernel(name, 0.2), form((draw(90, 5, 0) + offset).astype(dtype)), True
    )


def test_precise_product_of_distant_clusters(backend, put):
    X = draw(90, 5, 0) + 1e7 * (np.arange(90) % 2)[:, None]
    check_product(backend, put, Kernel("rbf", 0.2), X, True)


def test_quick_rbf_product_is_centred(backend, put):
    X = draw(90, 5, 0) + 1e6
    source = check_product(backend, put, Kernel("rbf", 0.2), X, False)
    assert source.radius2 < 100


@pytest.mark.parametrize("form", [np.asarray, sp.csr_matrix])
def test_radius_is_the_largest_squared_norm(backend, put, form):
    X = draw(50, 7, 0) + 3
    source = backend.dual_source(usual("poly", 7), put(form(X)))
    assert source.radius2 == pytest.approx((X**2).sum(axis=1).max())


@pytest.mark.parametrize("dtypes", ["dd", "fd", "ff"])
@pytest.mark.parametrize("shape", [(64, 1, 5), (1100, 7, 13), (70, 300, 26), (67, 2100, 49)])
def test_affine_values_match_numpy(backend, put, shape, dtypes):
    (n, d, k), rng = shape, np.random.default_rng(0)
    X = rng.normal(size=(n, d)).astype(dtypes[0])
    weights, intercept = (rng.normal(size=size).astype(dtypes[1]) for size in ((d, k), k))
    found = to_host(backend.affine(put(X), put(weights), put(intercept)))
    assert found.dtype == weights.dtype
    atol = 4 * (d + 4) * np.finfo(found.dtype).eps
    assert_allclose(found, X.astype(float) @ weights + intercept, rtol=0, atol=atol)
