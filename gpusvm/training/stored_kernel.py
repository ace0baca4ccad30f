"""One stored kernel matrix for the many fits of a search, where reading beats recomputing."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..backends import is_sparse
from ..backends.protocol import Array, Backend, Duals, Effort, Kernel, Matrix

# From this many dense features on, an entry is quicker read than computed. Where that has not
# been measured, entries are computed.
_FEATURES_TO_STORE = {"cpu": 200}
_MIN_FITS = 5


def worth_storing(kernel: Kernel, X: Matrix, backend: Backend, n_fits: int, n_bytes: int) -> bool:
    """Whether a float32 kernel matrix fits in `n_bytes` and would pay over `n_fits` fits."""
    n_rows = X.shape[0]
    if kernel.name == "precomputed" or n_fits < _MIN_FITS or 4 * n_rows**2 > n_bytes:
        return False
    cost = 4 * X.nnz / n_rows if is_sparse(X) else X.shape[1]
    cost *= 3 if kernel.name in ("laplacian", "chi2") else 1
    return cost >= _FEATURES_TO_STORE.get(backend.name, math.inf)


class StoredKernel:
    """A `DualSource` for one gamma that reads float32 entries and computes float64 ones.

    The solver's checks in float64 thus see the true kernel, as they do in a fit on its own.
    """

    def __init__(self, kernel: Kernel, X: Matrix, backend: Backend) -> None:
        self._matrix = backend.kernel_block(kernel, X, X, backend.xp.float32)
        self._stored = backend.dual_source(Kernel("precomputed"), self._matrix)
        self._computed = backend.dual_source(kernel, X)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._computed, name)

    def product(self, *arguments: Any) -> Array:
        precise = arguments[-1]
        return (self._computed if precise else self._stored).product(*arguments)

    def advance(self, duals: Duals, effort: Effort) -> np.ndarray:
        return (self._computed if effort.precise else self._stored).advance(duals, effort)
