"""The CUDA backend: CuPy arrays, and raw kernels compiled at first use."""

from __future__ import annotations

import functools
from typing import Any

import cupy
import cupyx.scipy.sparse
import numpy as np
import scipy.sparse

from ..coupling import couple
from ..protocol import Array, DualSource, Expansion, Kernel, Matrix
from . import namespace
from .expansion import CudaExpansion, kernel_block
from .modules import Module
from .packing import find_faults
from .source import CudaDualSource
from .tally import CudaTally
from .tuning import Tuning


class CudaBackend:
    """One CUDA device. Work goes to the caller's current stream and memory pool."""

    name = "cuda"
    xp: Any = namespace.xp
    has_float64 = True
    chunk_entries = 1 << 25

    def __init__(self, device_id: int) -> None:
        self.device = cupy.cuda.Device(device_id)
        self.arch = int(self.device.compute_capability)
        attributes = self.device.attributes
        self.multiprocessors: int = attributes["MultiProcessorCount"]
        self.shared_limit: int = attributes["MaxSharedMemoryPerBlockOptin"]
        # Older compilers refuse sm_90a beside the sm_90 that CuPy asks for.
        self.has_warpgroups = self.arch == 90 and cupy.cuda.nvrtc.getVersion() >= (12, 9)
        self.tuning = Tuning()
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

    def scatter(self, values: Array, indices: Array, updates: Array) -> Array:
        with self.device:
            values[indices] = updates
        return values

    def all_finite(self, values: Array) -> bool:
        """Whether a floating array is free of NaN and infinity. Waits for the device."""
        with self.device:
            return not find_faults(self, cupy.ascontiguousarray(values)).get()

    def kernel_block(self, kernel: Kernel, X: Matrix, Y: Matrix, dtype: Any) -> Array:
        with self.device:
            return kernel_block(self, kernel, X, Y, dtype)

    def expansion(
        self, kernel: Kernel, Y: Matrix, V: Array, segments: np.ndarray | None = None
    ) -> Expansion:
        with self.device:
            return CudaExpansion(self, kernel, Y, V, segments)

    def dual_source(self, kernel: Kernel, X: Matrix, cache_bytes: int = 0) -> DualSource:
        with self.device:
            return CudaDualSource(self, kernel, X, cache_bytes)

    def free_memory(self) -> int:
        with self.device:
            pool = cupy.get_default_memory_pool()
            free = cupy.cuda.runtime.memGetInfo()[0] + pool.free_bytes()
            limit = pool.get_limit()
            return int(min(free, limit - pool.used_bytes()) if limit else free)

    @functools.cached_property
    def linalg(self) -> Any:
        from .linalg import CudaLinalg

        return CudaLinalg(self.device)

    def tally(self, rank: np.ndarray, dtype: Any) -> CudaTally:
        return CudaTally(self, rank)

    def couple(self, pairwise: Array) -> Array:
        return couple(pairwise, self)

    def cosine(self, angles: Array) -> Array:
        return cupy.cos(angles, out=angles)

    def linear(self, X: Any, bias: float) -> Any:
        from .linear import cuda_design

        return cuda_design(self, X, bias)
