"""The generic backend: array-API code for any device, and the reference for the other two."""

from __future__ import annotations

import functools
import math
from types import ModuleType

import array_api_compat as compat
import numpy as np

from ..arrays import is_sparse
from ..linalg import Linalg
from ..linear import Design
from ..memory import require_memory
from ..protocol import Array, Backend, DType, Expansion, Kernel, Matrix, Moments
from ..smo_protocol import DualSource
from ..values import block_moments, blocks
from .expansion import GenericExpansion, kernel_block
from .source import SMO_COSTS, GenericSource
from .votes import GenericVoteCounter


class GenericBackend(Backend):
    """One device of one array library. It computes in float64 wherever the device can.

    Where it cannot, `host` computes the kernel values for which float32 will not do.
    """

    name = "generic"
    has_sparse = False
    smo_costs = SMO_COSTS
    chunk_bytes = 64 << 20

    def __init__(self, xp: ModuleType, device: object, host: Backend) -> None:
        self.xp, self.device, self.host = xp, device, host
        self._dtypes = xp.__array_namespace_info__().dtypes(device=device)
        self.has_float64 = "float64" in self._dtypes
        self.float32_from = math.inf if self.has_float64 else 0.0
        self.writable = compat.is_writeable_array(xp.empty(1, dtype=xp.float32, device=device))

    @functools.cached_property
    def linalg(self) -> Linalg:
        return Linalg(self.xp)

    def _supported(self, dtype: DType) -> str:
        """The name of a NumPy or `xp` dtype, or of the 32-bit one that stands in for it here."""
        if not isinstance(dtype, np.dtype | str | type):
            names = ("float64", "int64", "uint64", *self._dtypes)
            dtype = next((name for name in names if getattr(self.xp, name) == dtype), dtype)
        dtype = np.dtype(dtype)
        return dtype.name if dtype.name in self._dtypes else np.dtype(f"{dtype.kind}4").name

    def asarray(self, values: Array, dtype: DType = None) -> Array:
        if is_sparse(values):
            n_bytes = values.shape[0] * values.shape[1] * values.dtype.itemsize
            what = f"This device has no sparse matrices, and a dense one of shape {values.shape}"
            require_memory(self, n_bytes, what, "Use device='cpu'.")
            values = values.toarray()
        if compat.is_array_api_obj(values) and not compat.is_numpy_array(values):
            wanted = values.dtype if dtype is None else self._dtypes[self._supported(dtype)]
            return self.xp.astype(compat.to_device(values, self.device), wanted, copy=False)
        values = np.asarray(values)
        name = self._supported(values.dtype if dtype is None else dtype)
        return self.xp.asarray(np.require(values, name, ["C", "W"]), device=self.device)

    def contiguous(self, values: Array, dtype: np.dtype) -> Array:
        return self.asarray(values, dtype)  # the array API has no notion of layout

    def to_host(self, values: Array) -> Array:
        try:
            return np.from_dlpack(values, device="cpu")
        except (BufferError, RuntimeError, TypeError, ValueError):
            # Many libraries cannot yet leave their device through DLPack, as the standard asks.
            return np.asarray(values.cpu() if hasattr(values, "cpu") else values)

    def scatter(self, values: Array, indices: Array, updates: Array) -> Array:
        xp, count = self.xp, indices.shape[0]
        if count == 0:
            return values
        # The array API cannot assign by index, so each place looks itself up instead.
        places = xp.arange(values.shape[0], dtype=indices.dtype, device=self.device)
        found = xp.clip(xp.searchsorted(indices, places), max=count - 1)
        return xp.where(xp.take(indices, found) == places, xp.take(updates, found), values)

    def free_memory(self) -> int:
        """The host's: the array API has no way to ask a device."""
        return self.host.free_memory()

    def all_finite(self, values: Array) -> bool:
        return all(self.xp.all(self.xp.isfinite(block)) for block in blocks(values, self.xp))

    def moments(self, values: Array) -> list[Moments]:
        return block_moments(values, self.xp, 1 << 22)

    def times(self, A: Matrix, B: Array) -> Array:
        dtype = self.xp.result_type(A.dtype, B.dtype)
        return self.xp.astype(A, dtype, copy=False) @ self.xp.astype(B, dtype, copy=False)

    def kernel_block(self, kernel: Kernel, X: Matrix, Y: Matrix, dtype: DType) -> Array:
        return kernel_block(self, kernel, X, Y, self._dtypes[self._supported(dtype)])

    def expansion(
        self, kernel: Kernel, Y: Matrix, V: Array, segments: np.ndarray | None = None
    ) -> Expansion:
        return GenericExpansion(self, kernel, Y, V, segments)

    def dual_source(self, kernel: Kernel, X: Matrix, cache_bytes: int = 0) -> DualSource:
        return GenericSource(self, kernel, X)

    def vote_counter(self, rank: np.ndarray, dtype: DType) -> GenericVoteCounter:
        return GenericVoteCounter(self, rank, dtype)

    def cosine(self, angles: Array) -> Array:
        return self.xp.cos(angles)

    def linear(self, X: Matrix, bias: float) -> Design:
        return Design(self, X, bias)
