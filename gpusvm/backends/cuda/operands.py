"""The structs of kernels/cuda/operands.h, and the device arrays behind them."""

from __future__ import annotations

import enum
import functools
import struct
from dataclasses import dataclass
from typing import Any, NamedTuple

import cupy
import numpy as np

from ..protocol import Array, Matrix

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
# Storage for a `Pair` of kernels/cuda/pairs.h: a value as the sum of two floats.
PAIR = np.dtype(np.complex64)
NUMBERS = (FLOAT32, FLOAT64, PAIR)
CHUNK_BYTES = 128
Struct = np.ndarray


def by_value(*fields: Any) -> Struct:
    """A kernel argument of 8-byte fields: floats, integers, and arrays or None as pointers.

    It does not keep its arrays alive. CuPy's pool reuses memory in stream order, so they need to
    last only until the launch is queued.
    """
    packer, dtype, pointers = _layout(tuple(map(type, fields)))
    words = list(fields)
    for i in pointers:
        words[i] = 0 if words[i] is None else words[i].data.ptr
    return np.frombuffer(packer.pack(*words), dtype)


@functools.cache
def _layout(types: tuple[type, ...]) -> tuple[struct.Struct, np.dtype, list[int]]:
    codes = "".join("d" if issubclass(kind, float) else "q" for kind in types)
    pointers = [i for i, kind in enumerate(types) if issubclass(kind, (cupy.ndarray, type(None)))]
    return struct.Struct(codes), np.dtype(f"V{8 * len(types)}"), pointers


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


class Method(enum.IntEnum):
    SPLIT_HALVES = 0  # float32 dot products on half-precision tensor cores
    HIGH_HALVES = 1  # the same for rows rounded to their high halves, in a third of the products
    DOUBLE_MMA = 2  # float64 dot products on tensor cores
    PRODUCTS = 3  # dot products by multiply-adds: of pairs, or of float64 on sm_75
    DIFFERENCES = 4  # distances, feature by feature
    SPARSE = 5  # by merging two CSR rows
    LOOKUP = 6  # from a stored kernel matrix

    @property
    def on_halves(self) -> bool:
        return self <= Method.HIGH_HALVES


class Engine(NamedTuple):
    """A way to find kernel entries, and the dtype it computes in."""

    method: Method
    real: np.dtype

    @property
    def feature_bytes(self) -> int:
        return 2 if self.method == Method.HIGH_HALVES else self.real.itemsize

    def row_bytes(self, n_features: int) -> int:
        return (ceil_div(n_features * self.feature_bytes, CHUNK_BYTES) or 1) * CHUNK_BYTES


@dataclass(frozen=True, eq=False)
class RowSelection:
    """The rows that each problem takes, as in operands.h. Pointers are arrays or addresses."""

    size: int
    counts: Any = None
    count_stride: int = 1
    begins: Any = None
    stride: int = 0
    rows: Any = None

    @functools.cached_property
    def struct(self) -> Struct:
        return by_value(
            self.size, self.counts, self.count_stride, self.begins, self.stride, self.rows
        )


@functools.lru_cache(maxsize=64)
def first_rows(count: int) -> RowSelection:
    return RowSelection(count)


class RawMatrix(NamedTuple):
    """A matrix as the caller has it. Unlike CuPy's CSR, slicing it never waits for the device."""

    data: Array
    n_rows: int
    n_features: int
    indptr: Array | None = None  # int64
    indices: Array | None = None  # int32

    @classmethod
    def of(cls, X: Matrix) -> RawMatrix:
        if max(X.shape) >= 2**31:
            raise ValueError(
                f"A matrix of shape {X.shape} is too large for the CUDA backend, which numbers "
                "rows and features in 31 bits. Pass it in parts, or use device='cpu'."
            )
        if isinstance(X, cupy.ndarray):
            return cls(cupy.ascontiguousarray(X), *X.shape)
        n_rows, n_features = X.shape
        indptr = cupy.ascontiguousarray(X.indptr, np.int64)
        indices = cupy.ascontiguousarray(X.indices, np.int32)
        return cls(cupy.ascontiguousarray(X.data), n_rows, n_features, indptr, indices)

    @property
    def sparse(self) -> bool:
        return self.indptr is not None

    def part(self, start: int, count: int) -> RawMatrix:
        count = min(count, self.n_rows - start)
        if count == self.n_rows:
            return self
        if self.indptr is None:
            return RawMatrix(self.data[start : start + count], count, self.n_features)
        indptr = self.indptr[start : start + count + 1]
        return RawMatrix(self.data, count, self.n_features, indptr, self.indices)

    def struct(self) -> Struct:
        is_double = self.data.dtype == FLOAT64
        return by_value(
            self.data, is_double, self.n_rows, self.n_features, self.indptr, self.indices
        )


class PackedMatrix:
    """Rows in the form that an engine reads."""

    def __init__(
        self,
        engine: Engine,
        n_features: int,
        data: Array,
        stride: int,
        terms: int | None = None,  # their address, within `data`
        indptr: Array | None = None,
        indices: Array | None = None,
    ) -> None:
        self.engine, self.n_features, self.data, self.stride = engine, n_features, data, stride
        self._arrays = (indptr, indices)
        self.struct = by_value(data, stride, data.dtype == FLOAT64, terms, indptr, indices)

    def terms(self, n_rows: int) -> Array:
        """Each packed row's squared norm, and the factor that undoes its scaling."""
        return self.data[n_rows * self.stride :].view(self.engine.real).reshape(n_rows, 2)

    @classmethod
    def stored(cls, K: Array, real: np.dtype) -> PackedMatrix:
        """A kernel matrix, whose entries are looked up and used in `real`, which is no narrower."""
        return cls(Engine(Method.LOOKUP, real), 0, K, K.shape[1] * K.itemsize)
