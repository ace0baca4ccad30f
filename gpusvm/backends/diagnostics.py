"""What each backend finds on this machine and, where it cannot run, why not and what to do."""

from __future__ import annotations

import importlib
import re
import sys
from collections.abc import Callable
from types import ModuleType

_INSTALL = (
    "install the `cuda12` or `cuda13` extra to match the CUDA version that nvidia-smi shows: "
    'pip install ".[cuda13]" in the source folder'
)
_INSUFFICIENT_DRIVER = 35  # a cudaError_t
# Each is called before a backend compiles kernels, or reads them from its cache on disk.
compile_listeners: list[Callable[[], None]] = []


def describe_cpu() -> dict[str, str]:
    import threadpoolctl

    try:
        from . import native

        level = native.simd_level()
        native.load("kernels")
    except (ImportError, ValueError) as error:
        return {"SIMD": f"the compiled extension cannot be used ({error})"}
    importlib.import_module("scipy.linalg")  # so that its BLAS is among the loaded libraries
    pools = []
    for pool in threadpoolctl.threadpool_info():
        tuned_for = f" ({pool['architecture']})" if pool.get("architecture") else ""
        pools.append(f"{pool['num_threads']} for {pool['internal_api']}{tuned_for}")
    built, running = ", ".join(native.built_levels()), ", ".join(native.processor.simd_levels())
    return {
        "SIMD": f"{level} (built: {built}; this processor runs {running})",
        "threads": ", ".join(sorted(set(pools))),
    }


def describe_cuda() -> dict[str, str]:
    try:
        import cupy
    except ImportError as error:
        missing = error.name == "cupy"
        state = "not installed" if missing else f"cannot be imported ({_first_line(error)})"
        return {"CuPy": f"{state}; to use an NVIDIA GPU, {_INSTALL}"}
    facts, runtime = {"CuPy": cupy.__version__}, cupy.cuda.runtime
    try:
        require_cuda()
        facts["CUDA driver"] = _dotted(runtime.driverGetVersion())
        facts["CUDA runtime"] = _dotted(runtime.runtimeGetVersion())
        for index in range(runtime.getDeviceCount()):
            gpu = runtime.getDeviceProperties(index)
            facts[f"cuda:{index}"] = (
                f"{gpu['name'].decode()}, compute capability {gpu['major']}.{gpu['minor']}, "
                f"{gpu['totalGlobalMem'] / 2**30:.0f} GiB"
            )
    except RuntimeError as error:
        facts["CUDA"] = _first_line(error)
    return facts


def require_cuda() -> ModuleType:
    """CuPy, if it is recent enough and can use a GPU. Otherwise a RuntimeError names the remedy."""
    try:
        import cupy
    except ImportError as error:
        raise RuntimeError(
            "Computing on a CUDA device needs CuPy, which cannot be imported. Install "
            "gpusvm[cuda12] or gpusvm[cuda13], or use host arrays with device='cpu'."
        ) from error
    # CuPy 13 passes a kernel garbage for None, where ours expect a null pointer.
    require_cupy_version((14, 0), "Computing on a CUDA device")
    try:
        cupy.cuda.runtime.getDeviceCount()  # fails if there are none
    except RuntimeError as error:
        raise RuntimeError(f"{_no_device(cupy, error)}, or use device='cpu'.") from error
    return cupy


def require_cupy_version(least: tuple[int, int], purpose: str) -> None:
    found, wanted = sys.modules["cupy"].__version__, "{}.{}".format(*least)
    if tuple(map(int, re.findall(r"\d+", found)[:2])) < least:
        raise RuntimeError(
            f"{purpose} needs CuPy {wanted} or later, but {found} is installed. Upgrade with: "
            f'pip install --upgrade "cupy-cuda12x>={wanted}" (cupy-cuda13x for CUDA 13).'
        )


def _no_device(cupy: ModuleType, error: RuntimeError) -> str:
    # CUDA gives the same error where there is no driver at all, whose version is then 0.
    insufficient = getattr(error, "status", None) == _INSUFFICIENT_DRIVER
    if insufficient and (driver := cupy.cuda.runtime.driverGetVersion()):
        other = ", or replace this CuPy with cupy-cuda12x" if driver // 1000 == 12 else ""
        return (
            f"The NVIDIA driver is too old for the installed CuPy {cupy.__version__}: it supports "
            f"CUDA only up to {_dotted(driver)}. Update the driver{other}"
        )
    return (
        f"Computing on CUDA needs a GPU, but no CUDA device is visible ({_first_line(error)}). "
        "Check that nvidia-smi lists one and that CUDA_VISIBLE_DEVICES does not hide it"
    )


def _dotted(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


def _first_line(error: Exception) -> str:
    lines = [line.strip() for line in str(error).splitlines() if any(map(str.isalpha, line))]
    return lines[0] if lines else type(error).__name__
