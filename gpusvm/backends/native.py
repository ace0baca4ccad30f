"""Loads the compiled module built for this processor."""

from __future__ import annotations

import functools
import importlib
import os
from types import ModuleType

from gpusvm_native import processor


@functools.cache
def simd_level() -> str:
    """The widest instruction set that runs here, unless ``GPUSVM_SIMD`` names another."""
    levels = processor.simd_levels()
    level = os.environ.get("GPUSVM_SIMD", levels[-1])
    if level not in levels:
        raise ValueError(f"GPUSVM_SIMD={level!r} cannot run on this processor; use one of {levels}")
    return str(level)


@functools.cache
def load(part: str) -> ModuleType:
    """One of the submodules that kernels/cpu/module.cpp lists."""
    return getattr(importlib.import_module(f"gpusvm_native.cpu_{simd_level()}"), part)
