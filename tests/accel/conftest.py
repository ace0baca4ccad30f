import pytest

from gpusvm import accel


@pytest.fixture(autouse=True)
def _uninstalled():
    yield
    accel.uninstall()
