"""Fixtures for the tests of the CUDA backend. Those that need the simulator skip on a card."""

import importlib.util

import pytest

SIMULATED = importlib.util.find_spec("cudasim") is not None
CARDS = [(90, "forward"), (90, "reverse"), (80, "reverse"), (75, "reverse")]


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


@pytest.fixture(
    params=CARDS if SIMULATED else [(0, "card")], ids=lambda card: "{}-{}".format(*card)
)
def every_card(request):
    """The same for each architecture and order of threads. A race shows in one of the orders."""
    if not SIMULATED:
        yield _new_backend()
        return
    arch, order = request.param
    with importlib.import_module("cudasim").override(arch=arch, order=order):
        yield _new_backend()


@pytest.fixture
def hopper(cuda):
    """A backend that can run warpgroup instructions."""
    if not cuda.has_warpgroups:
        pytest.skip("needs a Hopper card and NVRTC 12.9")
    if SIMULATED and "wgmma" not in importlib.import_module("cudasim.ptx.emitter").HANDLERS:
        pytest.skip("the simulator has no wgmma")
    return cuda


@pytest.fixture
def counted():
    """Counts launches, copies and waits inside a ``with`` block."""
    return pytest.importorskip("cudasim").count
