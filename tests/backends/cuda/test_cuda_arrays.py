"""The array code around the CUDA kernels: its results, and the work that it gives the device."""

import numpy as np
import pytest
import scipy.sparse as sp
import scipy.special
from helpers import blobs
from numpy.testing import assert_allclose, assert_array_equal

from gpusvm import SVC, LinearSVC, LSSVMClassifier
from gpusvm.models.duplicates import first_copies
from gpusvm.solvers.smo import SmoPlan
from gpusvm.training.gamma import variance

pytest_plugins = ["cuda_fixtures"]
pytestmark = pytest.mark.gpu
cupy = pytest.importorskip("cupy")

LONG = 1 << 16
AXES = [((1, LONG + 5), 1), ((3, LONG), -1), ((LONG + 2049, 2), 0), ((1, 9), 0), ((4, 5), None)]


@pytest.mark.parametrize("keepdims", [False, True])
@pytest.mark.parametrize("shape, axis", AXES)
@pytest.mark.parametrize("name", ["sum", "min", "max", "any", "all", "count_nonzero"])
def test_reductions_match_numpy(cuda, name, shape, axis, keepdims):
    values = np.random.default_rng(0).integers(-9, 9, shape).astype(float)
    values.flat[0], values.flat[-1] = -99, 99
    for given in (values, values > 50):
        found = getattr(cuda.xp, name)(cupy.asarray(given), axis=axis, keepdims=keepdims)
        expected = getattr(np, name)(given, axis=axis, keepdims=keepdims)
        assert_array_equal(found.get(), expected, strict=True)


def test_no_block_reduces_a_long_axis_alone(cuda):
    from gpusvm.backends.cuda.namespace import _in_pieces

    lengths = []

    def total(x, axis, **options):
        lengths.append(x.shape[axis])
        return cupy.sum(x, axis=axis, **options)

    assert (_in_pieces(total)(cupy.ones((2, 10**6)), axis=1).get() == 10**6).all()
    assert max(lengths) <= 2048


def test_replaced_functions_match_numpy_without_waiting(cuda, counted):
    A = np.random.default_rng(0).normal(size=(2, LONG + 1))
    A[1, 0] = np.nan
    xp, on_gpu = cuda.xp, cupy.asarray(A)
    with counted() as cost:
        pairs = [
            (xp.vecdot(on_gpu, on_gpu[0]), A @ A[0]),
            (xp.mean(on_gpu, axis=1), A.mean(axis=1)),
            (xp.argmax(on_gpu[:, 1:].round(), axis=1), A[:, 1:].round().argmax(axis=1)),
            (xp.clip(on_gpu, -1, 0.5), A.clip(-1, 0.5)),
            (xp.clip(on_gpu, 0.1, None), A.clip(0.1)),
        ]
    assert cost.syncs == 0
    for found, expected in pairs:
        assert_allclose(found.get(), expected, rtol=1e-10, strict=True)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_variance_joins_its_spans(every_gpu, dtype):
    X = (np.random.default_rng(0).normal(size=(1301, 7)) + 1e4).astype(dtype)
    assert_allclose(variance(cupy.asarray(X), every_gpu), X.var(dtype=float), rtol=1e-11)
    assert variance(cupy.full(X.shape, 0.1, dtype), every_gpu) == 0


@pytest.mark.parametrize("n, d", [(1, 1), (9001, 3), (701, 53), (70, 256), (3, 601)])
def test_large_float32_rows_are_multiplied_where_they_lie(every_gpu, monkeypatch, n, d):
    monkeypatch.setattr("gpusvm.backends.cuda.linear._WIDENED_ENTRIES", 0)
    monkeypatch.setattr("gpusvm.backends.linear.Design._widened", None)
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, d)).astype("float32")
    A, W, U = np.c_[X, np.full(n, 2.0)], rng.normal(size=(2, d + 1)), rng.normal(size=(2, n))
    design = every_gpu.linear(cupy.asarray(X), 2.0)
    assert_allclose(design.forward(cupy.asarray(W)).get(), W @ A.T, atol=1e-10)
    assert_allclose(design.backward(cupy.asarray(U)).get(), U @ A, atol=1e-10)
    assert_allclose(design.squares(cupy.asarray(U)).get(), U @ A**2, atol=1e-10)


def test_sparse_products_take_either_index_dtype(cuda):
    X = sp.random(30, 20, density=0.3, random_state=0, format="csr")
    on_gpu = cuda.asarray(X)
    on_gpu.indices = on_gpu.indices.astype(np.int64)
    on_gpu.indptr = on_gpu.indptr.astype(np.int64)
    W = np.arange(20.0)[None]
    assert_allclose(cuda.linear(on_gpu, 0).forward(cupy.asarray(W)).get(), W @ X.T)


def test_sparse_copies_are_found_without_cusparse_products(cuda, monkeypatch):
    distinct = sp.random(500, 90, density=0.3, random_state=0, format="csr", dtype="float32")
    X = cuda.asarray(sp.vstack([distinct] * 3, format="csr"))
    monkeypatch.setattr(type(X), "__matmul__", None)
    assert_array_equal(first_copies(X, cuda), np.arange(1500) % 500)


@pytest.mark.parametrize("shape", [(90, 20), (40, 300)])
@pytest.mark.parametrize(
    "model", [LinearSVC(), SVC(kernel="linear"), LSSVMClassifier(kernel="linear")], ids=repr
)
def test_sparse_linear_models_use_no_cusparse_products(cuda, monkeypatch, model, shape):
    X, y = sp.random(*shape, density=0.3, random_state=0, format="csr"), np.arange(shape[0]) % 3
    expected, on_gpu = model.fit(X, y).decision_function(X), cuda.asarray(X)
    for kind in (type(on_gpu), type(on_gpu.T)):
        monkeypatch.setattr(kind, "__matmul__", None)
    assert_allclose(model.fit(on_gpu, y).decision_function(on_gpu).get(), expected, atol=2e-2)


def test_a_fit_leaves_nothing_queued(cuda, monkeypatch):
    # PyTorch's rows are fitted on its stream, and the model is saved or copied on CuPy's.
    finished = []
    monkeypatch.setattr(type(cuda), "synchronize", lambda self: finished.append(self))
    X, y = blobs()
    SVC().fit(cupy.asarray(X), y)
    assert {backend.name for backend in finished} == {"cuda"}


def test_a_first_fit_needs_no_reduction_that_is_slow_to_compile(cuda, monkeypatch):
    from gpusvm.backends.cuda.namespace import xp

    for name in ("count_nonzero", "any", "all", "matmul"):
        assert getattr(xp, name) is not getattr(cupy, name)
        monkeypatch.setattr(cupy, name, None)
    X, y = blobs(50, classes=3)
    X, y = cupy.asarray(np.tile(X, (20, 1))), np.tile(y, 20)  # copies are found and merged
    assert SVC().fit(X, y).score(X, y) > 0.7


@pytest.mark.parametrize("n_classes", [2, 8])
def test_a_fit_costs_the_host_no_more_for_more_pairs(cuda, counted, n_classes):
    rng = np.random.default_rng(0)
    y = rng.integers(n_classes, size=200)
    X = cupy.asarray(rng.normal(size=(200, 4)) + y[:, None])
    with counted() as cost:
        SVC().fit(X, y)
    assert cost.launches <= 20 and cost.array_ops <= 60
    assert cost.syncs <= 22 and cost.to_device <= 14


def test_shrinking_adds_little_to_the_rounds(cuda, counted, monkeypatch):
    monkeypatch.setattr(
        "gpusvm.solvers.smo.plan.SmoPlan",
        lambda **fields: SmoPlan(**fields)._replace(subsample_from=2000),
    )
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2500, 4)).astype("float32")
    y = X[:, 0] + 0.2 * rng.normal(size=2500) > 0
    X = cupy.asarray(X)
    with counted() as cost:
        SVC().fit(X, y)
    assert cost.kernels["collect_sums"] >= 2  # dropped variables caught up
    # The counts include the float64 recheck of the gap.
    assert cost.launches <= 5 * cost.kernels["solve"] + 30
    assert cost.array_ops <= 240 and cost.syncs <= 60 and cost.to_device <= 30


@pytest.mark.parametrize("n_classes", [2, 10])
def test_a_prediction_waits_only_for_the_check_of_its_input(cuda, counted, n_classes):
    X, y = blobs(20, classes=n_classes)
    X = cupy.asarray(X, "float32")
    model = SVC().fit(X, y)
    model.predict(X[:1])
    with counted() as cost:
        model.predict(X[:1])
    assert cost.launches + cost.array_ops <= 8  # one is the cast to float64, which saves a wait
    assert (cost.syncs, cost.to_device, cost.to_host_bytes) == (1, 0, 4)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("width", [1, 5])
def test_log_sigmoids_are_scipys_even_far_out(cuda, dtype, width):
    rng = np.random.default_rng(0)
    values = (rng.normal(size=(70, width)) * np.logspace(-2, 4, 70)[:, None]).astype(dtype)
    terms = rng.uniform(0.5, 2, (2, width)).astype(dtype)
    for given, odds in (None, values), (cuda.asarray(terms), values * terms[0] + terms[1]):
        expected = scipy.special.log_expit(np.hstack([-odds, odds]) if width == 1 else odds)
        found = cuda.log_sigmoids(cuda.asarray(values), given).get()
        tolerance = 8 * np.finfo(dtype).eps
        np.testing.assert_allclose(found, expected, tolerance, tolerance)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("lowest", [-np.inf, 0.0])
def test_the_screen_refuses_exactly_what_is_not_finite_or_too_low(cuda, dtype, lowest):
    from gpusvm.backends.cuda.packing import find_faults

    top, tiny = np.finfo(dtype).max, np.finfo(dtype).smallest_subnormal
    for value in 0.0, -0.0, tiny, -tiny, -1.0, top, -top, np.inf, -np.inf, np.nan, -np.nan:
        refused = find_faults(cuda, cuda.asarray(np.array([1, value, 2], dtype)), lowest).get()
        assert bool(refused) != (np.isfinite(value) and value >= lowest), value
