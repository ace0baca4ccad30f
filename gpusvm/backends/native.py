"""Loads the compiled module built for this processor."""

from __future__ import annotations

import functools
import importlib
import os
import pkgutil
from types import ModuleType

from gpusvm_native import processor

_REBUILD = (
    "Build it for every processor: pip install --force-reinstall --no-deps --no-cache-dir "
    "-C cmake.define.GPUSVM_LEVELS=all SOURCE, where SOURCE is gpusvm's folder or URL."
)


def built_levels() -> list[str]:
    """The instruction sets that are installed. A source install has only its own processor's."""
    names = (module.name for module in pkgutil.iter_modules([os.path.dirname(processor.__file__)]))
    return [name.removeprefix("cpu_") for name in names if name.startswith("cpu_")]


def usable_levels() -> list[str]:
    """The instruction sets that are installed and run here, narrowest first."""
    built = built_levels()
    return [level for level in processor.simd_levels() if level in built]


@functools.cache
def simd_level() -> str:
    """The widest usable instruction set, unless ``GPUSVM_SIMD`` names another."""
    running, usable = processor.simd_levels(), usable_levels()
    if not usable:
        raise ImportError(
            f"This gpusvm was built for {', '.join(built_levels())}, but this processor runs only "
            f"{', '.join(running)}. {_REBUILD}"
        )
    level = os.environ.get("GPUSVM_SIMD", usable[-1])
    if level not in running:
        raise ValueError(f"GPUSVM_SIMD={level!r} cannot run on this processor; use one of {usable}")
    if level not in usable:
        raise ValueError(
            f"GPUSVM_SIMD={level!r}, but this gpusvm was built only for {usable}. {_REBUILD}"
        )
    return level


@functools.cache
def load(part: str) -> ModuleType:
    """One of the submodules that kernels/cpu/module.cpp lists."""
    module = importlib.import_module(f"gpusvm_native.cpu_{simd_level()}")
    module.obey(processor.limit_function())
    return getattr(module, part)
