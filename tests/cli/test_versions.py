"""`show_versions` describes a working set-up, and says what to do about a broken one."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import gpusvm
from gpusvm.backends import native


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


def test_gives_the_reason_when_no_card_answers(shown, monkeypatch):
    def fail():
        raise RuntimeError("cudaErrorInsufficientDriver: CUDA driver version is insufficient")

    cuda = SimpleNamespace(runtime=SimpleNamespace(getDeviceCount=fail))
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(__version__="14.0", cuda=cuda))

    text = shown()["CUDA"]

    assert "cudaErrorInsufficientDriver" in text and "nvidia-smi" in text


@pytest.mark.gpu
def test_names_the_card(shown):
    cupy = pytest.importorskip("cupy")
    if not cupy.cuda.is_available():
        pytest.skip("no CUDA device")

    facts = shown()

    assert facts["CuPy"] == cupy.__version__
    assert cupy.cuda.runtime.getDeviceProperties(0)["name"].decode() in facts["cuda:0"]
