"""A model's arrays on any backend."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from ..backends import backend_of, is_sparse, times
from ..backends.protocol import Array, Backend, Matrix
from ..inputs.arrays import is_foreign, to_numpy

T = TypeVar("T")

# Entries in an intermediate array on the host.
CHUNK_ENTRIES = 1 << 22

_packing = threading.RLock()


def on_backend(values: Array, backend: Backend, dtype: Any = None) -> Array:
    """Any backend's array or CSR matrix on `backend`."""
    if backend_of(values) is not backend:
        values = to_numpy(values)
    return backend.asarray(values, dtype)


def widest_float(backend: Backend) -> Any:
    return backend.xp.float64 if backend.has_float64 else backend.xp.float32


def cast(X: Matrix, dtype: Any, backend: Backend) -> Matrix:
    """A dense or sparse matrix in `dtype`, copied only if it has another."""
    if X.dtype == dtype:
        return X
    return X.astype(dtype) if is_sparse(X) else backend.xp.astype(X, dtype)


def take_rows(X: Matrix, rows: np.ndarray, backend: Backend) -> Matrix:
    """A copy of the rows of a dense or sparse matrix at these host indices."""
    if type(X) is np.ndarray:
        return X.take(rows, axis=0)
    index = backend.asarray(rows)
    return X[index] if is_sparse(X) else backend.xp.take(X, index, axis=0)


def sparse_row_dots(X: Matrix, factors: Array, backend: Backend) -> Array:
    """Each CSR row's sum of its entries times their `factors`, with no memory for the columns."""
    if not X.nnz:
        return backend.xp.zeros(X.shape[0], dtype=factors.dtype)
    columns = backend.xp.arange(X.nnz, dtype=X.indptr.dtype)
    apart = type(X)((X.data, columns, X.indptr), shape=(X.shape[0], X.nnz))
    return times(apart, factors[:, None])[:, 0]


class Packable:
    """A model that keeps what it builds for each backend, and pickles as host arrays alone."""

    def cached(self, key: object, build: Callable[..., T], *arguments: Any) -> T:
        """``build(*arguments)``, called once for each key whatever the number of threads."""
        try:
            return self.__dict__["_packed"][key]
        except KeyError:
            pass
        with _packing:
            packed = self.__dict__.setdefault("_packed", {})
            if key not in packed:
                built = build(*arguments)
                for part in key if isinstance(key, tuple) else (key,):
                    if hasattr(part, "xp"):  # a backend
                        part.synchronize()
                packed[key] = built
            return packed[key]

    @property
    def has_cache(self) -> bool:
        return "_packed" in self.__dict__

    @property
    def work_per_row(self) -> int:
        """Roughly, the multiply-adds that one row takes, where a cheaper pass could save some."""
        return 0

    def for_width(self, n_features: int) -> Any:
        """The model that computes this one's values for rows of that width."""
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: to_numpy(value) if is_foreign(value) else value
            for name, value in self.__dict__.copy().items()
            if name != "_packed"
        }
