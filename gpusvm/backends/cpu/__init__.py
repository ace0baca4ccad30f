"""The CPU backend: NumPy and SciPy arrays, and the compiled extension."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from ..arrays import is_scipy_sparse
from ..protocol import Array, DualSource, Expansion, Kernel, Matrix
from .kernels import Block, CpuDualSource, CpuExpansion, free_memory
from .tally import CpuTally


class CpuBackend:
    name = "cpu"
    chunk_entries = 1 << 22
    xp: Any = np
    device = "cpu"
    has_float64 = True

    def asarray(self, values: Any, dtype: Any = None) -> Array:
        if type(values) is not np.ndarray and is_scipy_sparse(values):
            return values if dtype is None else values.astype(dtype, copy=False)
        return np.asarray(values, dtype)

    def to_host(self, values: Array) -> Any:
        return values

    def scatter(self, values: Array, indices: Array, updates: Array) -> Array:
        values[indices] = updates
        return values

    def free_memory(self) -> int:
        return free_memory()

    def kernel_block(self, kernel: Kernel, X: Matrix, Y: Matrix, dtype: Any) -> Array:
        return Block(kernel, X)(Y, np.empty((X.shape[0], Y.shape[0]), dtype))

    def expansion(
        self, kernel: Kernel, Y: Matrix, V: Array, segments: np.ndarray | None = None
    ) -> Expansion:
        return CpuExpansion(kernel, Y, V, segments)

    def dual_source(self, kernel: Kernel, X: Matrix, cache_bytes: int = 0) -> DualSource:
        return CpuDualSource(kernel, X, cache_bytes)

    @functools.cached_property
    def linalg(self) -> Any:
        from .linalg import CpuLinalg

        return CpuLinalg()

    def tally(self, rank: np.ndarray, dtype: Any) -> Any:
        return CpuTally(rank)

    def couple(self, pairwise: Array) -> Array:
        from .native import load

        load("coupling").couple(np.ascontiguousarray(pairwise), out := np.empty(pairwise.shape[1:]))
        return out

    def cosine(self, angles: Array) -> Array:
        from .native import load

        load("cosine").cosines(angles := np.ascontiguousarray(angles))
        return angles

    def linear(self, X: Matrix, bias: float) -> Any:
        from .linear import CpuDesign

        return CpuDesign(self, X, bias)
