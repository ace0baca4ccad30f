"""Compiles CUDA source without a driver, through NVRTC or else nvcc, and reads the report."""

import ctypes
import functools
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest

# The fields of `Tuning` for which benchmarks/bench_gpu_sweep.py has other tilings.
TILING_FIELDS = [
    *("halves_short", "halves_narrow", "halves_wide"),
    *("group_short", "group_narrow", "group_wide"),
    *("double_narrow", "double_wide"),
]


class Compiled(NamedTuple):
    ptx: str
    report: str
    cubin: bytes

    def numbers(self, pattern):
        return [int(number) for number in re.findall(pattern, self.report)]


@functools.cache
def _nvrtc():
    for folder in sys.path:
        for path in Path(folder).glob("nvidia/*/lib/libnvrtc.so.*"):
            for builtins in path.parent.glob("libnvrtc-builtins.so.*"):
                ctypes.CDLL(str(builtins))
            return ctypes.CDLL(str(path))
    return None


def _is_recent(library):
    major, minor = ctypes.c_int(), ctypes.c_int()
    library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return (major.value, minor.value) >= (12, 9)


def _with_nvrtc(library, source, options):
    program = ctypes.c_void_p()

    def output(what):
        size = ctypes.c_size_t()
        getattr(library, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(library, f"nvrtcGet{what}")(program, buffer)
        return buffer.raw

    if _is_recent(library):
        options = [*options, "--no-cache"]  # a cached result comes without its report
    library.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"source.cu", 0, None, None)
    flags = (ctypes.c_char_p * len(options))(*(option.encode() for option in options))
    failed = library.nvrtcCompileProgram(program, len(options), flags)
    report = output("ProgramLog").decode().rstrip("\0")
    assert not failed, report
    compiled = Compiled(output("PTX").decode(), report, output("CUBIN"))
    library.nvrtcDestroyProgram(ctypes.byref(program))
    return compiled


def _with_nvcc(source, options):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "source.cu").write_text(source)
        command = ["nvcc", "--cubin", "--keep", "source.cu", *options]
        run = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert run.returncode == 0, run.stderr
        ptx, cubin = (folder / "source.ptx").read_text(), (folder / "source.cubin").read_bytes()
        return Compiled(ptx, run.stderr, cubin)


def compile_cuda(source, options, arch):
    """With the options that CuPy adds. Skips the test if there is no compiler."""
    if "-arch=sm_90a" in options and not (_nvrtc() and _is_recent(_nvrtc())):
        pytest.skip("warpgroups need NVRTC 12.9")
    options = [*options, "-ftz=true", f"-arch=sm_{arch}", "--ptxas-options=-v"]
    if _nvrtc() is not None:
        return _with_nvrtc(_nvrtc(), source, options)
    if shutil.which("nvcc") is None:
        pytest.skip("neither NVRTC nor nvcc is installed")
    return _with_nvcc(source, options)
