"""Fixtures for the tests of the CUDA backend. Those that need the simulator skip on a GPU."""

import importlib.util

import pytest

SIMULATED = importlib.util.find_spec("cudasim") is not None
GPUS = [(90, "forward"), (90, "reverse"), (86, "reverse"), (75, "forward"), (75, "reverse")]


def _new_backend():
    cupy = pytest.importorskip("cupy")
    if not cupy.cuda.is_available():
        pytest.skip("no CUDA device")
    from gpusvm.backends.cuda import CudaBackend

    return CudaBackend(0)


@pytest.fixture
def cuda():
    """A backend of the test's own, so that it may change the tuning."""
    return _new_backend()


@pytest.fixture(params=GPUS if SIMULATED else [(0, "gpu")], ids=lambda gpu: "{}-{}".format(*gpu))
def every_gpu(request):
    """The same for each architecture and order of threads. A race shows in one of the orders."""
    if not SIMULATED:
        yield _new_backend()
        return
    arch, order = request.param
    with importlib.import_module("cudasim").override(arch=arch, order=order):
        yield _new_backend()


@pytest.fixture(params=["forward", "reverse"] if SIMULATED else ["gpu"])
def both_orders(request):
    """Runs the test in each order of threads, on the simulator."""
    if not SIMULATED:
        yield
        return
    with importlib.import_module("cudasim").override(order=request.param):
        yield


@pytest.fixture
def hopper(cuda):
    """A backend that can run warpgroup instructions."""
    if not cuda.has_warpgroups:
        pytest.skip("needs a Hopper GPU and NVRTC 12.9")
    return cuda


@pytest.fixture
def slow_float64(cuda):
    """A backend that takes its float64 to be as slow as a notebook's."""
    cuda.float64_cost = 64.0
    return cuda


@pytest.fixture
def swept():
    """The tilings that the benchmarks try, for each field of `Tuning`."""
    sweep = pytest.importorskip("benchmarks.bench_gpu_sweep", reason="run python -m pytest")
    from gpusvm.backends.cuda.tuning import Tiling

    return {
        field: [Tiling(*map(int, tile.split(","))) for tile in tiles]
        for field, tiles in sweep.TILES.items()
    }


@pytest.fixture
def counted():
    """Counts launches, copies and waits inside a ``with`` block."""
    return pytest.importorskip("cudasim").count
