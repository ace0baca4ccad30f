"""The tile kernel's own paths: every engine, tiling and thread order, and what a call costs.

tests/backends/test_kernels.py holds the contract that all backends share.
"""

import dataclasses
import itertools

import numpy as np
import pytest
import scipy.sparse as sp
from cuda_compiler import TILING_FIELDS
from helpers import kernel_oracle, to_dense
from numpy.testing import assert_allclose, assert_array_equal

from gpusvm.backends.protocol import Kernel

pytest_plugins = ["cuda_fixtures"]
pytestmark = pytest.mark.gpu
cupy = pytest.importorskip("cupy")

PROMISE = {"float32": 1e-5, "float64": 1e-9}
both_dtypes = pytest.mark.parametrize("dtype", ["float32", "float64"])


def draw(n, d, dtype="float64"):
    return np.random.default_rng([n, d]).normal(size=(n, d)).astype(dtype)


def sparse_rows(n, d, dtype):
    """Too sparse to be packed densely, with a few features that many rows share."""
    rng = np.random.default_rng(n)
    density = np.where(np.arange(d) % 97 == 0, 0.5, 0.01)
    values = rng.random((n, d)) * (rng.random((n, d)) < density)
    values[n // 2] = 0
    return sp.csr_matrix(values.astype(dtype))


def tune(backend, **settings):
    backend.tuning = dataclasses.replace(backend.tuning, **settings)


def check(backend, kernel, X, Y, columns=1, segments=None, block=True):
    K = kernel_oracle(X, Y, kernel.name, kernel.gamma, kernel.degree, kernel.coef0)
    allowed = PROMISE[X.dtype.name] * max(np.abs(K).max(), 1)
    x, y, V = backend.asarray(X), backend.asarray(Y), draw(Y.shape[0], columns)
    if block:
        assert_allclose(backend.kernel_block(kernel, x, y, X.dtype).get(), K, rtol=0, atol=allowed)
    parts = [slice(*ends) for ends in itertools.pairwise(segments or [0, Y.shape[0]])]
    want = np.hstack([K[:, part] @ V[part] for part in parts])
    mass = np.hstack([np.abs(V[part]).sum(axis=0) for part in parts])
    got = backend.expansion(kernel, y, cupy.asarray(V), segments and np.array(segments))(x).get()
    assert (np.abs(got - want) <= allowed * mass).all()
    return got


@both_dtypes
@pytest.mark.parametrize("d", [19, 77])
def test_every_gpu_and_thread_order(every_gpu, dtype, d):
    check(every_gpu, Kernel("rbf", 1 / d), draw(131, d, dtype), draw(299, d, dtype))


def test_segments_and_many_columns_on_every_gpu(every_gpu):
    X, Y = draw(45, 19, "float32"), draw(301, 19, "float32")
    check(every_gpu, Kernel("rbf", 0.05), X, Y, 19, [0, 0, 3, 270, 301], block=False)


@both_dtypes
@pytest.mark.parametrize("d", [101, 133])  # in float32, the rows stay in four stages or cannot
def test_wide_tilings(every_gpu, dtype, d):
    tune(every_gpu, wide_entries=0, waves=0, wide_splits=1)
    X, Y = draw(259, d, dtype), draw(277, d, dtype)
    check(every_gpu, Kernel("rbf", 1 / d), X, Y, block=False)


@pytest.mark.parametrize("columns,segments", [(1, None), (9, [0, 70, 70, 277])])
@pytest.mark.parametrize("d", [7, 19, 50, 101, 133])
def test_warpgroups(hopper, both_orders, d, columns, segments):
    tune(hopper, wide_entries=0, group_work=0, waves=0, wide_splits=1)
    X, Y = draw(259, d, "float32"), draw(277, d, "float32")
    check(hopper, Kernel("rbf", 1 / d), X, Y, columns, segments, block=not segments)


@pytest.mark.parametrize("d,columns", [(5, 5), (19, 37), (50, 9)])
def test_split_weights_keep_the_promise_for_each_segment(cuda, d, columns):
    X, Y, ends = draw(45, d, "float32"), draw(9301, d, "float32"), [0, 100, 9301]
    V = np.abs(draw(9301, columns)) * np.logspace(-4, 4, columns)  # no errors cancel
    V[:100] *= 1e-4
    tune(cuda, waves=0)
    expansion = cuda.expansion(
        Kernel("rbf", 1 / d), cupy.asarray(Y), cupy.asarray(V), np.array(ends)
    )
    K = kernel_oracle(X, Y, "rbf", 1 / d)
    want = np.hstack([K[:, a:b] @ V[a:b] for a, b in itertools.pairwise(ends)])
    assert_allclose(expansion(cupy.asarray(X)).get(), want, rtol=3e-6)


def test_split_weights_do_not_drop_tiny_terms_after_a_large_one(every_gpu):
    tune(every_gpu, wide_entries=0)
    X, V = np.full((256, 128), 0.5, "float32"), np.full((256, 8), 0.99 * 2.0**-24)
    V[::128] = 1.02
    X, ends = cupy.asarray(X), np.array([0, 128, 256])
    got = every_gpu.expansion(Kernel("rbf", 1.0), X, cupy.asarray(V), ends)(X)
    assert_allclose(got.get(), V[:128, 0].sum(), rtol=3e-6)


def test_a_swept_tiling_gives_the_same_values(cuda):
    from gpusvm.backends.cuda.tuning import Tiling

    tune(cuda, halves_narrow=Tiling(warps=6, columns=40, stages=3, blocks=1))
    check(cuda, Kernel("rbf", 0.02), draw(201, 50, "float32"), draw(203, 50, "float32"), 5)


@pytest.mark.parametrize("field", TILING_FIELDS)
def test_swept_tilings_keep_the_promise(cuda, both_orders, swept, field):
    family, shape = field.split("_")
    if family == "group" and not cuda.has_warpgroups:
        pytest.skip("needs a Hopper GPU and NVRTC 12.9")
    dtype = "float64" if family == "double" else "float32"
    features = {"short": [19], "narrow": [50 if dtype == "float32" else 19], "wide": [101, 133]}
    tune(cuda, wide_entries=0, waves=0, wide_splits=1)
    tune(cuda, group_work=1 << 62 if family == "halves" else 0)
    for d, tiling in itertools.product(features[shape], swept[field]):
        tune(cuda, **{field: tiling})
        # Enough columns to use every stage again, and a last block with rows for one warp only.
        X, Y = draw(389, d, dtype), draw(1301 if shape == "short" else 397, d, dtype)
        check(cuda, Kernel("rbf", 1 / d), X, Y, block=False)


@pytest.mark.parametrize("field,d", [("group_short", 19), ("group_wide", 101)])
def test_copy_warps_serve_many_classes_and_stored_blocks(hopper, both_orders, swept, field, d):
    tune(hopper, wide_entries=0, group_work=0, waves=0, wide_splits=1, **{field: swept[field][0]})
    X, Y = draw(259, d, "float32"), draw(1111, d, "float32")
    check(hopper, Kernel("rbf", 1 / d), X, Y, 9, [0, 70, 70, 1111])


def fuse_exponents(backend):
    fields = [field for field in TILING_FIELDS if "double" not in field]
    old = {field: getattr(backend.tuning, field) for field in fields}
    tune(backend, **{k: dataclasses.replace(v, fused_exponent=True) for k, v in old.items()})


@pytest.mark.parametrize("scale", [1e-9, 1, 1e9])
def test_the_fused_exponent_takes_rows_of_any_size(cuda, scale):
    fuse_exponents(cuda)
    Y = draw(40, 19, "float32")
    Y = np.vstack([Y, -Y, 0 * Y[:1]]) * np.float32(scale)
    X = (Y * np.logspace(-30, 25, len(Y))[:, None]).astype("float32")
    X, kernel = np.vstack([X, Y]), Kernel("rbf", 0.05 / scale**2)
    got = cuda.kernel_block(kernel, cupy.asarray(X), cupy.asarray(Y), X.dtype).get()
    assert_allclose(got, kernel_oracle(X, Y, "rbf", kernel.gamma), rtol=0, atol=2e-6)
    assert got.max() <= 1


@pytest.mark.parametrize("d", [3, 40])
def test_one_block_flushes_a_long_sum_in_pieces(cuda, d):
    tune(cuda, waves=0)
    X, Y = np.full((3, d), 0.7, "float32"), np.full((20_011, d), 0.6, "float32")
    V = np.full((20_011, 1), 0.1)
    got = cuda.expansion(Kernel("rbf", 0.1), cupy.asarray(Y), cupy.asarray(V))(cupy.asarray(X))
    assert_allclose(got.get(), kernel_oracle(X, Y, "rbf", 0.1) @ V, rtol=2e-6)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("d", [1, 32, 784])
def test_split_halves_keep_the_promise_at_the_edge_of_their_bound(every_gpu, d, fused):
    from gpusvm.backends.precision import safe_radius2

    if fused:
        fuse_exponents(every_gpu)
    # Equal features round alike, and rows a little outside the vectors have the largest error.
    Y = np.outer(np.random.default_rng(d).uniform(0.5, 1, 50), np.ones(d))
    Y = np.vstack([Y, -Y]).astype("float32")
    X = (Y * np.linspace(1, 1.2, 100)[:, None]).astype("float32")
    limit = safe_radius2(Kernel("rbf", 1.0), max(d, 128), single=True)
    kernel = Kernel("rbf", 0.99 * limit / np.square(Y, dtype=float).sum(axis=1).max())
    K = kernel_oracle(X, Y, "rbf", kernel.gamma)
    x, y = cupy.asarray(X), cupy.asarray(Y)
    error = np.abs(every_gpu.kernel_block(kernel, x, y, X.dtype).get() - K).max()
    assert error <= min(1e-5, every_gpu.expansion(kernel, y, cupy.ones((100, 1))).float32_error)


def test_subnormal_features_are_not_flushed(cuda):
    X, Y = draw(5, 19, "float32") * np.float32(1e-40), draw(7, 19, "float32") * np.float32(1e30)
    got = cuda.kernel_block(Kernel("linear"), cupy.asarray(X), cupy.asarray(Y), X.dtype).get()
    assert_allclose(got, kernel_oracle(X, Y, "linear"), rtol=1e-6)


def test_only_rows_past_the_bound_fall_back(every_gpu):
    X, Y = draw(150, 19, "float32"), draw(90, 19, "float32")
    near = check(every_gpu, Kernel("rbf", 0.05), X, Y, block=False)
    Y = np.vstack([Y, Y[:4] + 100, Y[:4] - 100])
    plain = check(every_gpu, Kernel("rbf", 0.05), X, Y, block=False)
    X[::7] = Y[90] + X[::7] / 4
    mixed = check(every_gpu, Kernel("rbf", 0.05), X, Y, block=False)
    others = np.arange(150) % 7 != 0
    assert_array_equal(mixed[others], plain[others])
    assert np.abs(mixed[~others]).max() > 0.1 * np.abs(near).max()


@pytest.mark.parametrize("name", ["linear", "rbf", "laplacian", "chi2"])
@pytest.mark.parametrize("sparse", ["Y", "XY"])
def test_rows_too_sparse_to_pack(cuda, name, sparse):
    X, Y = sparse_rows(37, 700, "float64"), sparse_rows(53, 700, "float64")
    check(cuda, Kernel(name, 0.1), X if "X" in sparse else to_dense(X), Y)


@pytest.mark.parametrize("form", ["dense", "packed", "sparse"])
def test_a_small_workspace_takes_both_sides_in_parts(cuda, form):
    tune(cuda, workspace=6000)
    X, Y = (sparse_rows(n, 700 if form == "sparse" else 19, "float64") for n in (171, 67))
    X, Y = (to_dense(A) if form == "dense" else A for A in (X, Y))
    check(cuda, Kernel("rbf", 0.1), X, Y)


def test_another_stream_waits_for_the_packed_vectors(cuda):
    X, Y, V = (cupy.asarray(A) for A in (draw(33, 19), draw(500, 19), draw(500, 1)))
    cupy.cuda.get_current_stream().synchronize()
    expansion, results = cuda.expansion(Kernel("rbf", 0.05), Y, V), []
    streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(2)]
    for stream in streams:
        with stream:
            results.append(expansion(X))
    want = kernel_oracle(X.get(), Y.get(), "rbf", 0.05) @ V.get()
    for stream, result in zip(streams, results, strict=True):
        stream.synchronize()
        assert_allclose(result.get(), want, atol=1e-9)


def test_offsets_beyond_32_bits(cuda):
    """Addresses are moved back so that only the far end of a huge array needs to exist."""
    from gpusvm.backends.cuda.operands import (
        FLOAT64,
        Engine,
        Method,
        RawMatrix,
        RowSelection,
        by_value,
    )
    from gpusvm.backends.cuda.packing import pack
    from gpusvm.backends.cuda.tiles import Target, Tiles

    far, kernel, X = 2**30, Kernel("rbf", 0.1), draw(5, 19)
    x, ids = cupy.asarray(X), cupy.arange(far, far + 5, dtype=np.int32)

    class Moved(RawMatrix):
        def struct(self):
            return by_value(x.data.ptr - far * 19 * 8, True, far + 5, 19, None, None)

    rows = RowSelection(5, rows=ids)
    packed = pack(cuda, Moved(x, 5, 19), Engine(Method.DIFFERENCES, FLOAT64), None, selection=rows)
    packed.struct = by_value(packed.data.data.ptr - far * packed.stride, packed.stride, 0, 0, 0, 0)
    out = cupy.empty((5, 5))
    target = Target(out.data.ptr - far * 5 * 8, 0, 5, ids)
    Tiles(cuda, kernel, packed, (1, 5, 5)).bind(packed, rows, rows, 1, target=target)()
    assert_allclose(out.get(), kernel_oracle(X, X, "rbf", 0.1), atol=1e-14)


@pytest.mark.parametrize("outlier,launches", [(0, 3), (300, 6)])
@pytest.mark.parametrize("n", [1, 300])
def test_a_prediction_neither_waits_nor_copies(cuda, counted, outlier, launches, n):
    Y = draw(200, 19, "float32")
    Y[0] += outlier
    Y[1] -= outlier
    X, Y, V = (cupy.asarray(A) for A in (draw(n, 19, "float32"), Y, draw(200, 1)))
    expansion = cuda.expansion(Kernel("rbf", 0.05), Y, V, np.array([0, 50, 200]))
    expansion(X)
    with counted() as cost:
        expansion(X)
    assert (cost.launches, cost.syncs, cost.to_device, cost.to_host) == (launches, 0, 0, 0)
    assert cost.array_ops <= 1


def test_working_memory_does_not_grow_with_the_batch(cuda, counted):
    tune(cuda, workspace=1 << 17)
    X, Y, V = (cupy.asarray(draw(*shape, "float32")) for shape in [(9000, 19), (30, 19), (30, 1)])
    expansion = cuda.expansion(Kernel("rbf", 0.05), Y, V)
    with counted() as cost:
        before = cost.peak_bytes
        out = expansion(X)
    assert cost.peak_bytes - before - out.nbytes < 3 << 17
