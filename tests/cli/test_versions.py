"""`show_versions` describes a working set-up, and says what to do about a broken one."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import gpusvm
from gpusvm.backends import dispatch, native


@pytest.fixture
def shown(capsys):
    def shown():
        gpusvm.show_versions()
        lines = capsys.readouterr().out.splitlines()
        return dict(line.strip().split(": ", 1) for line in lines)

    return shown


def test_names_versions_instruction_set_and_threads(shown):
    shown()  # loads the libraries whose threads are then limited
    with threadpool_limits(1):
        facts = shown()

    assert facts["numpy"] == np.__version__
    assert facts["SIMD"].split()[0] == native.simd_level()
    assert facts["threads"].startswith("1 for ")


def test_says_what_to_install_without_cupy(shown, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)

    text = shown()["CuPy"]

    assert "not installed" in text and "cuda13" in text


def broken_cupy(version, status=0, driver=13000):
    def count():
        error = RuntimeError(f"cudaError{status}: no")
        error.status = status
        raise error

    runtime = SimpleNamespace(getDeviceCount=count, driverGetVersion=lambda: driver)
    return SimpleNamespace(__version__=version, cuda=SimpleNamespace(runtime=runtime))


@pytest.mark.parametrize(
    "cupy,message",
    [
        (broken_cupy("13.6.0"), r'needs CuPy 14.*13\.6\.0.*--upgrade "cupy-cuda12x>=14'),
        (broken_cupy("14.0.1", 35, 12080), r"driver is too old.*up to 12\.8.*cupy-cuda12x"),
        (broken_cupy("14.0.1", 35, 11040), r"up to 11\.4\. Update the driver, or use device='cpu'"),
        (broken_cupy("14.0.1", 35, 0), r"no CUDA device is visible \(cudaError35.*nvidia-smi"),
        (broken_cupy("15.0.0a1", 100), r"no CUDA device is visible.*CUDA_VISIBLE_DEVICES"),
    ],
)
@pytest.mark.parametrize("device", ["cuda", "cuda:0"])
def test_a_broken_set_up_is_named_with_its_remedy(shown, monkeypatch, cupy, message, device):
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setattr(dispatch, "_built", {})

    with pytest.raises(RuntimeError, match=message) as raised:
        gpusvm.kernel_matrix(np.ones((1, 1)), device=device)

    assert shown()["CUDA"] == str(raised.value)


@pytest.mark.gpu
def test_names_the_gpu(shown):
    cupy = pytest.importorskip("cupy")
    if not cupy.cuda.is_available():
        pytest.skip("no CUDA device")

    facts = shown()

    assert facts["CuPy"] == cupy.__version__
    assert cupy.cuda.runtime.getDeviceProperties(0)["name"].decode() in facts["cuda:0"]
