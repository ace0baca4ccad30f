"""What each backend finds on this machine, in words. A broken set-up is described, not raised."""

from __future__ import annotations

import importlib

_INSTALL = (
    "install the `cuda12` or `cuda13` extra to match the CUDA version that nvidia-smi shows: "
    'pip install ".[cuda13]" in the source folder'
)


def describe_cpu() -> dict[str, str]:
    import threadpoolctl

    try:
        from .cpu import native

        level = native.simd_level()
        native.load("kernels")
    except (ImportError, ValueError) as error:
        return {"SIMD": f"the compiled extension cannot be used ({error})"}
    importlib.import_module("scipy.linalg")  # so that its BLAS is among the loaded libraries
    pools = []
    for pool in threadpoolctl.threadpool_info():
        tuned_for = f" ({pool['architecture']})" if pool.get("architecture") else ""
        pools.append(f"{pool['num_threads']} for {pool['internal_api']}{tuned_for}")
    return {
        "SIMD": f"{level} (this processor runs {', '.join(native.processor.simd_levels())})",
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
        n_devices = runtime.getDeviceCount()
        facts["CUDA driver"] = _dotted(runtime.driverGetVersion())
        facts["CUDA runtime"] = _dotted(runtime.runtimeGetVersion())
        for index in range(n_devices):
            card = runtime.getDeviceProperties(index)
            facts[f"cuda:{index}"] = (
                f"{card['name'].decode()}, compute capability {card['major']}.{card['minor']}, "
                f"{card['totalGlobalMem'] / 2**30:.0f} GiB"
            )
    except RuntimeError as error:
        facts["CUDA"] = (
            f"no usable device ({_first_line(error)}); check that nvidia-smi lists a card and "
            f"that CUDA_VISIBLE_DEVICES does not hide it, then {_INSTALL}"
        )
    return facts


def _dotted(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


def _first_line(error: Exception) -> str:
    lines = [line.strip() for line in str(error).splitlines() if any(map(str.isalpha, line))]
    return lines[0] if lines else type(error).__name__
