"""Several GPUs, streams of the caller's own, and the libraries that share a GPU with CuPy."""

import contextlib
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse as sp
from cuda_fixtures import SIMULATED
from helpers import blobs, kernel_oracle, require_cuda, to_dense, to_device
from numpy.testing import assert_allclose, assert_array_equal

import gpusvm
from gpusvm.backends import dispatch, select_backend
from gpusvm.inputs import kinds
from gpusvm.inputs.arrays import to_numpy
from gpusvm.inputs.matrix import InputMatrix

pytestmark = pytest.mark.gpu
X, y = blobs(40, classes=3)


@pytest.fixture
def cupy():
    return require_cuda()


@pytest.fixture
def gpus(cupy, monkeypatch):
    """Two backends, each with a current stream that nothing but an event orders with others."""
    with contextlib.ExitStack() as stack:
        if SIMULATED:
            stack.enter_context(pytest.importorskip("cudasim").override(devices=2, streams="lazy"))
        if cupy.cuda.runtime.getDeviceCount() < 2:
            pytest.skip("needs two GPUs")
        monkeypatch.setattr(dispatch, "_built", dict(dispatch._built))
        backends = [select_backend(f"cuda:{number}") for number in range(2)]
        for backend in reversed(backends):
            stack.enter_context(backend.device)
            stack.callback(backend.device.synchronize)
            stack.enter_context(cupy.cuda.Stream(non_blocking=True))
        yield backends


def still_being_written(values, backend):
    """`values` on a GPU, from work that has only been queued."""
    with backend.activated():
        there = backend.asarray(values / 2)
        entries = there.data if sp.issparse(values) else there
        entries *= 2
        return there


@pytest.mark.parametrize("form", [np.asarray, np.asfortranarray, sp.csr_matrix])
def test_a_copy_between_gpus_waits_for_its_source(gpus, form):
    moved = kinds.move(still_being_written(form(X), gpus[1]), gpus[0])
    assert dispatch.backend_of(moved) is gpus[0]
    assert_array_equal(to_dense(moved), X)


def test_later_work_on_the_source_waits_for_the_copy(gpus):
    source = still_being_written(X, gpus[1])
    moved = gpus[0].asarray(source)
    with gpus[1].activated():
        source.fill(0)
    gpus[1].synchronize()
    assert_array_equal(moved.get(), X)


@pytest.mark.parametrize("name", ["SVC", "LinearSVC", "LSSVMClassifier"])
def test_rows_on_one_gpu_are_computed_on_another(gpus, name, monkeypatch):
    expected = getattr(gpusvm, name)(tol=1e-6).fit(X, y).decision_function(X)
    model = getattr(gpusvm, name)(tol=1e-6, device="cuda:0")
    model.fit(still_being_written(X, gpus[1]), still_being_written(1.0 * y, gpus[1]))
    for device, chunk_bytes in [("cuda:0", 1 << 20), ("cuda:0", 2000), ("auto", 1 << 20)]:
        monkeypatch.setattr(gpus[0], "chunk_bytes", chunk_bytes)
        found = model.set_params(device=device).decision_function(still_being_written(X, gpus[1]))
        assert found.device.id == model.intercept_.device.id == 1
        assert_allclose(to_numpy(found), expected, atol=1e-3)


def test_kernel_functions_take_operands_from_two_gpus(gpus):
    left, right, V = map(still_being_written, (X, X[:9], X[:9, 0]), (gpus[1], gpus[0], gpus[0]))
    found = gpusvm.kernel_matmul(left, right, V, gamma=0.5)
    assert_allclose(to_numpy(found), kernel_oracle(X, X[:9], gamma=0.5) @ X[:9, 0], atol=1e-8)


def test_bad_values_are_found_on_a_gpu_that_is_not_current(gpus):
    with pytest.raises(ValueError, match="Negative"):
        InputMatrix(still_being_written(X, gpus[1]), kernel="chi2").whole()
    with pytest.raises(ValueError, match="NaN"):
        InputMatrix(still_being_written(X * np.nan, gpus[1])).whole()


def test_a_tensor_is_borrowed_on_its_own_device_and_stream(cupy, gpus, monkeypatch):
    """PyTorch keeps a current device of its own, and exports tensors only from that one."""
    current, exports = [0], []
    with gpus[1].activated():
        stream = cupy.cuda.Stream(non_blocking=True)

    @contextlib.contextmanager
    def device(number):
        current.append(number)
        yield
        current.pop()

    def from_dlpack(values):
        exports.append((current[-1], cupy.cuda.get_current_stream().ptr))

    own = SimpleNamespace(cuda_stream=stream.ptr)
    cuda = SimpleNamespace(device=device, current_stream=lambda device: own)
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda))
    monkeypatch.setattr(cupy, "from_dlpack", from_dlpack)
    monkeypatch.setattr(kinds, "widened", lambda values: values)
    kind = kinds._Torch(1, gpus[1])
    kind.borrow(None)
    assert exports == [(1, stream.ptr)] and current == [0]
    with kind.computing(gpus[0]):
        assert cupy.cuda.runtime.getDevice() == 0
        assert cupy.cuda.get_current_stream(1).ptr == stream.ptr


def test_free_memory_counts_what_an_rmm_pool_can_still_serve(cupy, monkeypatch):
    total, outside, in_pool, sizes = 16 << 30, 1 << 30, 9 << 30, []

    def allocate(size):
        sizes.append(size)
        if size > max(outside, in_pool):
            raise MemoryError("std::bad_alloc: out_of_memory")

    allocate.__module__, backend = "rmm.allocators.cupy", select_backend("cuda")
    monkeypatch.setattr(cupy.cuda.runtime, "memGetInfo", lambda: (outside, total))
    monkeypatch.setattr(cupy.cuda, "get_allocator", lambda: allocate)
    monkeypatch.setattr(cupy.cuda, "alloc", allocate)
    assert 0.98 * in_pool < backend.free_memory() <= in_pool
    in_pool = 0
    assert backend.free_memory() == outside
    assert min(sizes) > outside  # so that asking never makes the pool grow


def test_free_memory_follows_the_limit_of_the_pool_in_use(cupy):
    pool, before = cupy.cuda.MemoryPool(), cupy.cuda.get_allocator()
    pool.set_limit(size=pool.used_bytes() + (1 << 20))
    cupy.cuda.set_allocator(pool.malloc)
    try:
        assert select_backend("cuda").free_memory() == 1 << 20
    finally:
        cupy.cuda.set_allocator(before)
        pool.set_limit(size=0)


@pytest.mark.parametrize("name", ["SVC", "LinearSVC", "LSSVMClassifier"])
def test_an_old_cupy_is_never_given_indices_that_it_would_cut(cupy, monkeypatch, name):
    wide = sp.csr_matrix(([1.0, 1.0], [5, 2**32 + 5], [0, 1, 2]), shape=(2, 2**33))
    monkeypatch.setattr(cupy, "__version__", "14.1.1")
    with pytest.raises(RuntimeError, match=r"needs CuPy 14\.2.*14\.1\.1.*pip install --upgrade"):
        getattr(gpusvm, name)(device="cuda").fit(wide, [0, 1])
    assert_array_equal(to_dense(select_backend("cuda").asarray(sp.csr_matrix(X))), X)


@pytest.fixture
def tf32(cupy, monkeypatch):
    """CuPy as under CUPY_TF32=1. Calling the result tells whether products would use TF32 now."""
    products = pytest.importorskip("cupy._core._routines_linalg")
    before = products.get_compute_type("f")
    monkeypatch.setenv("CUPY_TF32", "1")
    products.set_compute_type("f", products.COMPUTE_TYPE_TF32)
    yield lambda: products.get_compute_type("f") == products.COMPUTE_TYPE_TF32
    products.set_compute_type("f", before)


def test_tf32_is_off_until_the_last_piece_of_work_ends(tf32):
    first, second = (select_backend("cuda").activated() for _ in range(2))
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)  # as threads may, in no order
    assert not tf32()
    second.__exit__(None, None, None)
    assert tf32()


@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_fits_and_predictions_run_without_tf32(cupy, tf32, device):
    rows, seen = X.astype("float32"), []
    rows = to_device(rows, cupy) if device == "auto" else rows

    def kernel(A, B):
        seen.append(tf32())
        return A @ B.T

    gpusvm.LSSVMClassifier(kernel=kernel, n_centers=5, device=device).fit(rows, y)
    assert seen and not seen[-1]
    InputMatrix(rows, device).map(lambda chunk, backend: kernel(chunk, chunk))
    assert not seen[-1] and tf32()
