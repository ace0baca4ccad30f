"""The generic backend: array-API code for any device, and the reference for the other two."""

from __future__ import annotations

import functools
from typing import Any

import array_api_compat as compat
import numpy as np

from ..arrays import is_foreign, is_sparse, to_numpy
from ..coupling import couple
from ..dispatch import cpu_backend
from ..memory import require_memory
from ..protocol import Array, DualSource, Expansion, Kernel, Matrix
from ..tally import Tally
from .kernels import GenericExpansion, kernel_block
from .source import GenericSource


class GenericBackend:
    """One device of one array library. It computes in float64 wherever the device can."""

    name = "generic"
    chunk_entries = 1 << 22

    def __init__(self, xp: Any, device: Any) -> None:
        self.xp, self.device = xp, device
        self._dtypes = xp.__array_namespace_info__().dtypes(device=device)
        self.has_float64 = "float64" in self._dtypes

    @functools.cached_property
    def linalg(self) -> Any:
        from ..linalg import Linalg

        return Linalg(self.xp)

    def _supported(self, dtype: Any) -> str:
        """The name of a NumPy or `xp` dtype, or of the 32-bit one that stands in for it here."""
        if not isinstance(dtype, np.dtype | str | type):
            names = ("float64", "int64", "uint64", *self._dtypes)
            dtype = next((name for name in names if getattr(self.xp, name) == dtype), dtype)
        dtype = np.dtype(dtype)
        return dtype.name if dtype.name in self._dtypes else np.dtype(f"{dtype.kind}4").name

    def asarray(self, values: Any, dtype: Any = None) -> Array:
        if is_sparse(values):
            n_bytes = values.shape[0] * values.shape[1] * values.dtype.itemsize
            what = f"This device has no sparse matrices, and a dense one of shape {values.shape}"
            require_memory(self, n_bytes, what, "Use device='cpu'.")
            values = values.toarray()
        if is_foreign(values):
            wanted = values.dtype if dtype is None else self._dtypes[self._supported(dtype)]
            return self.xp.astype(compat.to_device(values, self.device), wanted, copy=False)
        values = np.asarray(values)
        name = self._supported(values.dtype if dtype is None else dtype)
        return self.xp.asarray(np.require(values, name, ["C", "W"]), device=self.device)

    def to_host(self, values: Array) -> Any:
        return to_numpy(values)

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
        return cpu_backend().free_memory()

    def kernel_block(self, kernel: Kernel, X: Matrix, Y: Matrix, dtype: Any) -> Array:
        return kernel_block(self, kernel, X, Y, self._dtypes[self._supported(dtype)])

    def expansion(
        self, kernel: Kernel, Y: Matrix, V: Array, segments: np.ndarray | None = None
    ) -> Expansion:
        return GenericExpansion(self, kernel, Y, V, segments)

    def dual_source(self, kernel: Kernel, X: Matrix, cache_bytes: int = 0) -> DualSource:
        return GenericSource(self, kernel, X)

    def tally(self, rank: np.ndarray, dtype: Any) -> Tally:
        return Tally(self, rank, dtype)

    def couple(self, pairwise: Array) -> Array:
        return couple(pairwise, self)

    def cosine(self, angles: Array) -> Array:
        return self.xp.cos(angles)

    def linear(self, X: Matrix, bias: float) -> Any:
        from ..linear import Design

        return Design(self, X, bias)
