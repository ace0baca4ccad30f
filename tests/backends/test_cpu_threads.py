"""The compiled loops among other threads, processes and signals."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import joblib
import numpy as np
import pytest
from helpers import blobs
from numpy.testing import assert_allclose, assert_array_equal
from threadpoolctl import ThreadpoolController, threadpool_info, threadpool_limits

from gpusvm import SVC, LSSVMClassifier, kernel_matmul
from gpusvm.backends import native
from gpusvm.backends.cpu import CpuBackend
from gpusvm.backends.cpu import linalg as cpu_linalg

X, y = blobs(5000, features=8)
needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely")


def fitted_coefficients(_=None):
    return SVC().fit(X, y).dual_coef_


def max_threads():
    return native.load("kernels").max_threads()


@pytest.mark.parametrize("user_api", [None, "openmp"])
def test_threadpoolctl_sets_the_thread_count_of_the_calling_thread(user_api):
    before = max_threads()
    for limit in (1, before + 1):
        with threadpool_limits(limit, user_api), ThreadPoolExecutor(1) as other:
            assert max_threads() == limit
            assert other.submit(max_threads).result() == before
    assert max_threads() == before


def test_joblib_sets_the_thread_count_of_its_workers():
    with joblib.parallel_config("loky", inner_max_num_threads=5):
        code = "__import__('gpusvm.backends.native').backends.native.load('kernels').max_threads()"
        assert joblib.Parallel(2)([joblib.delayed(eval)(code)]) == [5]


@pytest.mark.skipif(sys.platform != "linux", reason="needs an affinity mask")
def test_the_default_thread_count_is_that_of_the_allowed_cores():
    code = """if True:
        import os
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        from gpusvm.backends import native
        print(native.load("kernels").max_threads())
    """
    environment = os.environ | {"OMP_NUM_THREADS": "many"}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True)
    assert done.stdout.strip() == b"1", done.stderr


def test_a_process_allowed_four_threads_starts_three_for_all_features():
    code = """if True:
        import numpy as np, psutil, scipy.linalg, scipy.sparse
        from gpusvm import SVC, LinearSVC, LSSVMClassifier
        from gpusvm.backends import native
        X = np.random.default_rng(0).normal(size=(4000, 40))
        y = X[:, :3].argmax(axis=1)
        before = psutil.Process().num_threads()
        SVC(probability=True).fit(X[:600], y[:600]).predict_proba(np.tile(X, (2, 1)))
        LinearSVC().fit(scipy.sparse.csr_array(X), y).predict(X)
        LSSVMClassifier(solver="stored_cg").fit(X[:1000], y[:1000])
        native.load("cosine").cosines(X.copy())
        native.load("text").parse(b"1 1:0.5\\n" * 100_000, 1)
        print(psutil.Process().num_threads() - before)
    """
    environment = os.environ | {"OMP_NUM_THREADS": "4"}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True)
    assert done.stdout.strip() == b"3", done.stderr


def blas_threads():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


@pytest.fixture
def held_blas():
    linalg = CpuBackend().linalg
    with threadpool_limits(3):
        with linalg.one_thread:
            if blas_threads() != {1}:
                pytest.skip("this BLAS keeps its own threads")
        yield linalg


@pytest.mark.parametrize("threads", [2, 6, 7])
@pytest.mark.parametrize(
    "shape", [(1001, 170, 75), (35, 170, 2003), (45, 9001, 35), (220, 1900, 230)]
)
def test_a_product_is_right_however_it_is_shared_out(shape, threads):
    rows, depth, columns = shape
    rng, linalg = np.random.default_rng(0), CpuBackend().linalg
    A, B = rng.normal(size=(rows, depth + 1)), rng.normal(size=(depth, columns + 2))
    for order in "CF":
        out = np.ones((rows, columns + 3))
        left, right = np.array(A, order=order)[:, 1:], np.array(B, order=order)[:, 2:]
        with threadpool_limits(threads):
            linalg.accumulate(out[:, 3:], left, right, -2.0)
        assert_allclose(out[:, 3:], 1 - 2 * left @ right, atol=1e-10)
        assert_array_equal(out[:, :3], 1)


def test_a_product_is_right_with_a_blas_that_keeps_its_own_threads(monkeypatch):
    """As Apple's Accelerate does, which threadpoolctl does not list."""
    monkeypatch.setattr(ThreadpoolController, "select", lambda *_, **__: Mock(lib_controllers=[]))
    monkeypatch.setattr(cpu_linalg, "_ONE_THREAD", cpu_linalg._hold_openblas())
    A = np.random.default_rng(0).normal(size=(300, 200))
    assert_allclose(CpuBackend().linalg.multiply(A, A.T), A @ A.T, atol=1e-10)


def test_blas_gets_its_threads_back_after_concurrent_fits_and_errors(held_blas):
    def fit(_):
        return LSSVMClassifier(leave_one_out=True).fit(X[:600], y[:600]).loo_residuals_

    with ThreadPoolExecutor(4) as pool:
        for residuals in pool.map(fit, range(8)):
            assert_array_equal(residuals, fit(None))
    with pytest.raises(ValueError, match="square"):
        held_blas.eigh(np.ones((2, 3)))
    assert blas_threads() == {3}


def test_a_thread_count_that_is_set_meanwhile_stays(held_blas):
    with held_blas.one_thread:
        for library in ThreadpoolController().select(user_api="blas").lib_controllers:
            library.set_num_threads(2)
    assert blas_threads() == {2}


@needs_fork
def test_a_child_forked_during_a_product_has_its_blas_threads(held_blas):
    with held_blas.one_thread, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with multiprocessing.get_context("fork").Pool(1) as pool:
            assert pool.apply_async(blas_threads).get(timeout=120) == {3}


@pytest.mark.parametrize("limit", [1, 7])
def test_bits_do_not_depend_on_the_thread_count(limit):
    model = SVC().fit(X, y)
    with threadpool_limits(limit):
        other = SVC().fit(X, y)
        values = other.decision_function(X)
    assert_array_equal(other.dual_coef_, model.dual_coef_)
    assert_array_equal(values, model.decision_function(X))


def test_concurrent_fits_give_the_same_bits():
    with ThreadPoolExecutor(4) as pool:
        for coefficients in pool.map(fitted_coefficients, range(6)):
            assert_array_equal(coefficients, fitted_coefficients())


@needs_fork
def test_a_forked_child_can_fit_after_its_parent():
    expected = fitted_coefficients()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python and JAX warn of any fork beside threads
        with multiprocessing.get_context("fork").Pool(1) as pool:
            assert_array_equal(pool.apply_async(fitted_coefficients).get(timeout=120), expected)


def test_joblib_workers_give_the_same_bits():
    models = joblib.Parallel(2)(joblib.delayed(SVC().fit)(X, y) for _ in range(2))
    for model in models:
        assert_array_equal(model.dual_coef_, fitted_coefficients())


def test_a_long_native_call_lets_other_threads_run_and_ends_on_a_signal():
    """The call would take hours, and the thread that interrupts it needs the GIL."""
    rows = np.random.default_rng(0).normal(size=(3_000_000, 2))
    timer = threading.Timer(0.7, signal.raise_signal, [signal.SIGINT])
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            kernel_matmul(rows, rows, rows[:, 0], gamma=1.0)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert kernel_matmul(rows[:1], rows[:1], np.ones(1), gamma=1.0) == pytest.approx(1.0)


def test_a_signal_ends_the_wait_for_a_large_eigendecomposition(monkeypatch):
    monkeypatch.setattr("gpusvm.backends.cpu.linalg._BRIEF_EIGH", 1)
    linalg, released = CpuBackend().linalg, threading.Event()
    assert linalg.eigh(np.array([[2.0, 1], [1, 2]]))[0] == pytest.approx([1, 3])
    monkeypatch.setattr(np.linalg, "eigh", lambda _: released.wait())
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
            linalg.eigh(np.eye(2))
    finally:
        released.set()
        signal.signal(signal.SIGINT, previous)


def test_python_exits_cleanly_while_daemon_threads_compute():
    code = """
import threading, time, numpy as np
from gpusvm import kernel_matmul
def serve(rows):
    while True:
        kernel_matmul(rows, rows, rows[:, 0], gamma=1.0)
kernel_matmul(np.ones((1, 1)), np.ones((1, 1)), np.ones(1))
for count in (2000, 1_000_000):
    threading.Thread(target=serve, args=[np.ones((count, 2))], daemon=True).start()
time.sleep(0.3)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.mark.parametrize("imports", ["gpusvm, threadpoolctl", "threadpoolctl, gpusvm"])
def test_a_limit_holds_for_a_name_that_is_first_used_under_it(imports):
    code = f"""import {imports}
with threadpoolctl.threadpool_limits(3):
    gpusvm.kernel_matrix([[1.0]])
    from gpusvm_native import processor
    print(processor.thread_limit())
"""
    environment = os.environ | {"OMP_NUM_THREADS": "5"}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True)
    assert done.stdout.split() == [b"3"], done.stderr


def test_an_instruction_set_that_cannot_run_is_refused():
    code = "import gpusvm; gpusvm.kernel_matrix([[1.0]], [[1.0]])"
    environment = os.environ | {"GPUSVM_SIMD": "avx1024"}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True)
    assert b"GPUSVM_SIMD='avx1024' cannot run" in done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on the address space")
def test_a_buffer_that_does_not_fit_is_named_with_its_size():
    code = """if True:
        import resource, numpy, psutil, gpusvm
        rows = numpy.ones((100_000, 250))
        gpusvm.kernel_matmul(rows[:5], rows[:5], rows[:5, 0])
        limit = psutil.Process().memory_info().vms + 100_000_000
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        gpusvm.kernel_matmul(rows[:5], rows, rows[:, 0])
    """
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True)
    assert b"MemoryError: A buffer of 200.0 MB does not fit" in done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on the address space")
def test_products_do_not_overlap_where_blas_could_not_map_its_buffers():
    code = """if True:
        import resource, numpy, psutil, threadpoolctl, gpusvm
        from gpusvm.backends import cpu_backend
        multiply, A = cpu_backend().linalg.multiply, numpy.ones((1000, 1000))
        with threadpoolctl.threadpool_limits(1):
            multiply(A, A)
        threadpoolctl.threadpool_limits(12)
        gpusvm.kernel_matrix(A, A)  # starts our threads
        limit = psutil.Process().memory_info().vms + 30_000_000
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        print([multiply(A, A).min() for _ in range(3)] == [1000] * 3)
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=120)
    assert done.stdout.strip() == b"True", done.stderr
