"""One suite for all backends: tests take `xp` (a namespace), `backend` (our object) or `put`."""

import functools

import pytest
from helpers import to_device


@pytest.fixture(params=["numpy", "array_api_strict", pytest.param("cupy", marks=pytest.mark.gpu)])
def xp(request):
    module = pytest.importorskip(request.param)
    if request.param == "cupy" and not module.cuda.is_available():
        pytest.skip("no CUDA device")
    return module


@pytest.fixture
def put(xp):
    """Moves a host array or sparse matrix to the device of `backend`."""
    return functools.partial(to_device, xp=xp)


@pytest.fixture
def backend(put):
    from gpusvm.backends import backend_of

    return backend_of(put([[0.0]]))
