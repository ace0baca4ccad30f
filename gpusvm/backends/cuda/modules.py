"""Compiles the .cu files at first use, one specialisation at a time, and launches their kernels."""

from __future__ import annotations

import functools
import re
from pathlib import Path
from typing import Any

import numpy as np
from gpusvm_native import processor

from ..diagnostics import compile_listeners

SOURCES = Path(processor.__file__).parent
_INCLUDE = re.compile(r'^#include "(?:[^"]*/)?([^"/]+)"$', re.MULTILINE)
_DEFAULT_SHARED_LIMIT = 48 << 10
_DEFAULT_BLOCK = 128


@functools.cache
def source_text(file: str) -> str:
    """A file of kernels/cuda with its headers written in.

    CuPy keys its disk cache on the text alone, so a header left outside could go stale.
    """
    seen: set[str] = set()

    def expand(name: str) -> str:
        if name in seen:
            return ""
        seen.add(name)
        path = SOURCES / "cuda" / name
        text = (path if path.exists() else SOURCES / "common" / name).read_text(encoding="utf-8")
        return _INCLUDE.sub(lambda match: expand(match[1]), text.replace("#pragma once\n", ""))

    return expand(file)


def compiler_options(macros: dict[str, Any]) -> tuple[str, ...]:
    options = ("--std=c++17", *(f"-D{name}={_literal(macros[name])}" for name in sorted(macros)))
    needs_hopper = macros.get("BATCHES") or macros.get("COPY_WARPS")
    return (*options, "-arch=sm_90a") if needs_hopper else options


def _literal(value: Any) -> str:
    if isinstance(value, np.dtype | type):
        return {"float32": "float", "float64": "double", "complex64": "Pair"}[np.dtype(value).name]
    return value if isinstance(value, str) else str(int(value))


class Module:
    """One .cu file compiled with one set of macros, for one device.

    Kernels are ``extern "C"`` and specialised by macros, so only what is used gets compiled.
    """

    def __init__(self, file: str, macros: dict[str, Any]) -> None:
        import cupy

        self._module = cupy.RawModule(code=source_text(file), options=compiler_options(macros))
        self._kernels: dict[str, Any] = {}

    def launch(
        self, name: str, grid: int | tuple[int, ...], block: int, *args: Any, shared: int = 0
    ) -> None:
        """Queue a kernel on the current stream of the current device; an empty grid does nothing.

        A Python ``int`` arrives as ``long long``, a ``float`` as ``double``, ``None`` as a null
        pointer. Above 48 KB, `shared` must be the same in every launch of one kernel.
        """
        grid = grid if isinstance(grid, tuple) else (grid,)
        if 0 in grid:
            return
        kernel = self._kernels.get(name)
        if kernel is None:
            if not self._kernels:
                for listener in compile_listeners.copy():
                    listener()
            kernel = self._module.get_function(name)
            if shared > _DEFAULT_SHARED_LIMIT:
                kernel.max_dynamic_shared_size_bytes = shared
            self._kernels[name] = kernel
        kernel(grid, (block,), args, shared_mem=shared)

    def launch_threads(self, name: str, threads: int, *args: Any) -> None:
        """Queue a kernel with at least so many threads, for which any block size would do."""
        self.launch(name, -(-threads // _DEFAULT_BLOCK), _DEFAULT_BLOCK, *args)
