"""One suite for all backends: tests take `xp` (a namespace) or `backend` (our object for it)."""

import pytest


@pytest.fixture(params=["numpy", "array_api_strict", pytest.param("cupy", marks=pytest.mark.gpu)])
def xp(request):
    module = pytest.importorskip(request.param)
    if request.param == "cupy" and not module.cuda.is_available():
        pytest.skip("no CUDA device")
    return module


@pytest.fixture
def backend(xp):
    from gpusvm.backends import backend_of

    return backend_of(xp.zeros((1, 1)))
