"""The CPU backend: NumPy and SciPy arrays, and the compiled extension."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import numpy as np

from ..arrays import is_scipy_sparse
from ..native import load
from ..protocol import Array, Backend, DType, Expansion, Kernel, Matrix, Moments, VoteCounter
from ..smo_protocol import DualSource
from ..values import block_moments
from . import memory, products, rounded, summaries
from .expansion import Block, CpuExpansion
from .linear import CpuDesign
from .source import SMO_COSTS, CpuDualSource
from .votes import CpuElection, CpuVoteCounter, election_pays

if TYPE_CHECKING:
    from ..linalg import Linalg


class CpuBackend(Backend):
    name = "cpu"
    xp = np
    device = "cpu"
    on_host = True
    chunk_bytes = 16 << 20
    smo_costs = SMO_COSTS
    float32_from = 3e4
    narrow_features = rounded.NARROW_FEATURES

    free_memory = staticmethod(memory.free_memory)
    all_finite = staticmethod(summaries.all_finite)
    is_canonical = staticmethod(summaries.is_canonical)
    times = staticmethod(products.times)
    affine = staticmethod(products.affine)
    election_pays = staticmethod(election_pays)
    election = staticmethod(CpuElection)
    rounded_cost = staticmethod(rounded.rounded_cost)
    rounded = staticmethod(rounded.rounded)

    @property
    def array_cost(self) -> float:
        return 40.0 * load("kernels").max_threads()  # NumPy has one thread

    def asarray(self, values: Array, dtype: DType = None) -> Array:
        if type(values) is not np.ndarray and is_scipy_sparse(values):
            return values if dtype is None else values.astype(dtype, copy=False)
        return np.asarray(values, dtype)

    def contiguous(self, values: Array, dtype: np.dtype) -> Array:
        return np.require(values, dtype, ["C", "A", "E"])

    def to_host(self, values: Array) -> Array:
        return values

    def moments(self, values: Array) -> list[Moments]:
        return block_moments(values, np, 1 << 15)  # which stays in the cache

    def kernel_block(self, kernel: Kernel, X: Matrix, Y: Matrix, dtype: DType) -> Array:
        return Block(kernel, X)(Y, np.empty((X.shape[0], Y.shape[0]), dtype))

    def expansion(
        self, kernel: Kernel, Y: Matrix, V: Array, segments: np.ndarray | None = None
    ) -> Expansion:
        return CpuExpansion(kernel, Y, V, segments)

    def dual_source(self, kernel: Kernel, X: Matrix, cache_bytes: int = 0) -> DualSource:
        return CpuDualSource(kernel, X, cache_bytes)

    @functools.cached_property
    def linalg(self) -> Linalg:
        from .linalg import CpuLinalg  # it imports scipy.linalg, which is slow

        return CpuLinalg()

    def vote_counter(self, rank: np.ndarray, dtype: DType) -> VoteCounter:
        return CpuVoteCounter(rank)

    def cosine(self, angles: Array) -> Array:
        load("cosine").cosines(angles := np.ascontiguousarray(angles))
        return angles

    def linear(self, X: Matrix, bias: float) -> CpuDesign:
        return CpuDesign(self, X, bias)
