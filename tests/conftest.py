"""One suite for all backends: tests take `xp` (a namespace), `backend` (our object) or `put`."""

import functools
import importlib.util

import pytest
from helpers import require_cuda, to_device


@pytest.fixture(params=["numpy", "array_api_strict", pytest.param("cupy", marks=pytest.mark.gpu)])
def xp(request):
    return require_cuda() if request.param == "cupy" else pytest.importorskip(request.param)


@pytest.fixture
def put(xp):
    """Moves a host array or sparse matrix to the device of `backend`."""
    return functools.partial(to_device, xp=xp)


@pytest.fixture
def backend(put):
    from gpusvm.backends import backend_of

    return backend_of(put([[0.0]]))


@pytest.fixture
def figures(monkeypatch):
    """Pictures need no display, `show` returns at once, and the figures are closed afterwards."""
    if importlib.util.find_spec("matplotlib") is None:
        yield
        return
    from matplotlib import pyplot

    pyplot.switch_backend("agg")
    monkeypatch.setattr(pyplot, "show", lambda: None)
    yield
    pyplot.close("all")
