"""The CUDA backend: CuPy arrays, and raw kernels compiled at first use."""

from __future__ import annotations

from typing import Any

import array_api_compat.cupy
import cupy
import cupyx.scipy.sparse
import scipy.sparse

from ..protocol import Array
from .modules import Module


class CudaBackend:
    """One CUDA device. Work goes to the caller's current stream and memory pool."""

    name = "cuda"
    xp = array_api_compat.cupy
    has_float64 = True

    def __init__(self, device_id: int) -> None:
        self.device = cupy.cuda.Device(device_id)
        self.arch = int(self.device.compute_capability)
        self.multiprocessors: int = self.device.attributes["MultiProcessorCount"]
        self._modules: dict[tuple[Any, ...], Module] = {}

    def module(self, file: str, **macros: Any) -> Module:
        """A file of kernels/cuda, with macros given as integers, text or floating dtypes."""
        key = (file, *macros.items())
        if key not in self._modules:
            self._modules[key] = Module(file, macros)
        return self._modules[key]

    def asarray(self, values: Any, dtype: Any = None) -> Array:
        with self.device:
            if scipy.sparse.issparse(values):
                values = cupyx.scipy.sparse.csr_matrix(values)
            if cupyx.scipy.sparse.issparse(values):
                return values if dtype in (None, values.dtype) else values.astype(dtype)
            return cupy.asarray(values, dtype=dtype)

    def to_host(self, values: Array) -> Any:
        with self.device:
            return values.get() if cupyx.scipy.sparse.issparse(values) else cupy.asnumpy(values)

    def free_memory(self) -> int:
        with self.device:
            pool = cupy.get_default_memory_pool()
            free = cupy.cuda.runtime.memGetInfo()[0] + pool.free_bytes()
            limit = pool.get_limit()
            return int(min(free, limit - pool.used_bytes()) if limit else free)
