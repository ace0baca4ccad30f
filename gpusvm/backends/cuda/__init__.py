"""The CUDA backend: CuPy arrays, and raw kernels compiled at first use."""

from __future__ import annotations

import functools
from typing import Any

import cupy
import cupyx.scipy.sparse
import numpy as np
import scipy.sparse

from .. import csr
from ..linalg import Linalg
from ..linear import Design
from ..protocol import Array, Backend, DType, Expansion, Kernel, Matrix, Moments
from ..smo_protocol import DualSource, SmoCosts
from . import memory, namespace, streaming, summaries
from .context import Activation
from .expansion import CudaExpansion, kernel_block
from .linear import CudaDesign, cuda_design
from .modules import Module
from .operands import RawMatrix
from .packing import find_faults, has_canonical_columns
from .rounded import CudaRoundedVectors, rounded_cost
from .source import CudaDualSource, smo_costs
from .tuning import Tuning
from .vectors import Vectors
from .votes import CudaVoteCounter


class CudaBackend(Backend):
    """One CUDA device. Work goes to the caller's current stream and memory pool."""

    name = "cuda"
    xp = namespace.xp
    device: cupy.cuda.Device
    chunk_bytes = 256 << 20
    float32_from = 1e9  # an estimate: a wait for the GPU, and the launches of a second pass

    def __init__(self, device_id: int) -> None:
        self.device = cupy.cuda.Device(device_id)
        self.arch = int(self.device.compute_capability)
        attributes = self.device.attributes
        self.multiprocessors: int = attributes["MultiProcessorCount"]
        self.shared_limit: int = attributes["MaxSharedMemoryPerBlockOptin"]
        self.float64_cost = float(attributes["SingleToDoublePrecisionPerfRatio"])
        # Older compilers refuse sm_90a beside the sm_90 that CuPy asks for.
        self.has_warpgroups = self.arch == 90 and cupy.cuda.nvrtc.getVersion() >= (12, 9)
        self.tuning = Tuning()
        self.stream_rows = functools.partial(streaming.stream_rows, self)
        self.log_sigmoids = self._log_sigmoids
        self._modules: dict[tuple[Any, ...], Module] = {}

    def module(self, file: str, **macros: Any) -> Module:
        """A file of kernels/cuda, with macros given as integers, text or floating dtypes."""
        key = (file, *macros.items())
        if key not in self._modules:
            self._modules[key] = Module(file, macros)
        return self._modules[key]

    def activated(self) -> Activation:
        return Activation(self.device.id)

    def synchronize(self) -> None:
        with self.device:
            cupy.cuda.get_current_stream().synchronize()

    def free_memory(self) -> int:
        with self.device:
            return memory.free_memory()

    def asarray(self, values: Array, dtype: DType = None) -> Array:
        with self.device:
            if isinstance(values, cupy.ndarray):
                values = memory.to_current_device(values)
            elif cupyx.scipy.sparse.issparse(values) and values.data.device != self.device:
                parts = values.data, values.indices, values.indptr
                values = type(values)(tuple(map(memory.to_current_device, parts)), values.shape)
            elif scipy.sparse.issparse(values):
                csr.require_cupy_indices(values.shape, values.nnz)
                values = cupyx.scipy.sparse.csr_matrix(values)
            if cupyx.scipy.sparse.issparse(values):
                return values if dtype in (None, values.dtype) else values.astype(dtype)
            return cupy.asarray(values, dtype=dtype)

    def contiguous(self, values: Array, dtype: np.dtype) -> Array:
        with self.device:
            return cupy.ascontiguousarray(values, dtype)

    def to_host(self, values: Array) -> Array:
        with self.device:
            return values.get() if cupyx.scipy.sparse.issparse(values) else cupy.asnumpy(values)

    def all_finite(self, values: Array) -> bool:
        with self.device:
            return not find_faults(self, cupy.ascontiguousarray(values)).get()

    def is_canonical(self, indices: Array, indptr: Array, n_columns: int) -> bool:
        with self.device:
            if indices.dtype == indptr.dtype == np.int32:
                return has_canonical_columns(self, indptr, indices, n_columns)
            return csr.is_canonical(indices, indptr, n_columns, cupy)

    def moments(self, values: Array) -> list[Moments]:
        with self.device:
            return summaries.moments(values, self)

    def times(self, A: Matrix, B: Array) -> Array:
        dense, dtype = isinstance(A, cupy.ndarray), np.result_type(A.dtype, B.dtype)
        if dense and A.dtype == dtype:
            return A @ B
        if 0 in A.shape:
            return cupy.zeros((A.shape[0], B.shape[1]), dtype)
        # Our own kernels: CuPy would widen all of a dense A, and cuSPARSE's bits may vary.
        design = CudaDesign(self, A, 0.0) if dense else self.linear(A.tocsr(), 0.0)
        return design.forward(B.T).T.astype(dtype, order="C", copy=False)

    def kernel_block(self, kernel: Kernel, X: Matrix, Y: Matrix, dtype: DType) -> Array:
        with self.device:
            return kernel_block(self, kernel, X, Y, dtype)

    def paired_block(self, kernel: Kernel, X: Matrix, Y: Matrix, slack: float) -> Array:
        with self.device:
            return kernel_block(self, kernel, X, Y, np.float64, slack)

    def expansion(
        self, kernel: Kernel, Y: Matrix, V: Array, segments: np.ndarray | None = None
    ) -> Expansion:
        with self.device:
            vectors = Vectors(self, kernel, RawMatrix.of(Y)) if V.size else None
            return CudaExpansion(self, vectors, V, segments)

    def rounded_cost(self, Y: Matrix, n_columns: int) -> float:
        return rounded_cost(Y, n_columns)

    def rounded(self, gamma: float, Y: Matrix) -> CudaRoundedVectors | None:
        with self.device:
            vectors = CudaRoundedVectors(self, gamma, RawMatrix.of(Y))
            return vectors if vectors.in_range else None

    @property
    def smo_costs(self) -> SmoCosts:
        return smo_costs(self.tuning)

    def dual_source(self, kernel: Kernel, X: Matrix, cache_bytes: int = 0) -> DualSource:
        with self.device:
            return CudaDualSource(self, kernel, X, cache_bytes)

    @functools.cached_property
    def linalg(self) -> Linalg:
        from .linalg import CudaLinalg

        return CudaLinalg(self.device)

    def vote_counter(self, rank: np.ndarray, dtype: DType) -> CudaVoteCounter:
        return CudaVoteCounter(self, rank)

    def _log_sigmoids(self, values: Array, terms: Array | None) -> Array:
        n_rows, width = values.shape
        out = cupy.empty((n_rows, max(width, 2)), values.dtype)
        terms = None if terms is None else cupy.ascontiguousarray(terms)
        arguments = cupy.ascontiguousarray(values), n_rows, width, terms, out
        self.module("sigmoids.cu", REAL=out.dtype).launch_threads(
            "log_sigmoids", out.size, *arguments
        )
        return out

    def cosine(self, angles: Array) -> Array:
        return cupy.cos(angles, out=angles)

    def linear(self, X: Matrix, bias: float) -> Design:
        return cuda_design(self, X, bias)
