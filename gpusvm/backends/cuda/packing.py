"""Launches the passes of kernels/cuda/rows.cu that measure, convert and pack rows."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import cupy
import cupyx.scipy.sparse
import numpy as np

from ..csr import require_cupy_indices
from ..precision import HUGE32
from ..protocol import Array
from .operands import (
    FLOAT64,
    NUMBERS,
    PAIR,
    Engine,
    Method,
    PackedMatrix,
    RawMatrix,
    RowSelection,
    by_value,
    ceil_div,
    first_rows,
)

if TYPE_CHECKING:
    from . import CudaBackend

_ROW_LANES, _THREADS = 8, 128
# RBF rows are centred on the mean of this many. Any centre is valid; a near one rounds less.
_CENTRE_ROWS = 2048
_VALUES_PER_BLOCK = 1 << 12
_HUGE64 = 1e300


class NormCheck(NamedTuple):
    """Counts the rows whose squared norms lie outside [low, high], into zeroed `counters`.

    With `unsafe` it lists them there; without, ``counters[1]`` gets the bits of the largest norm.
    """

    low: float = 0.0
    high: float = math.inf
    counters: Array | None = None
    unsafe: Array | None = None


_NO_CHECK = by_value(*NormCheck())


def launch_pass(backend: CudaBackend, name: str, threads: int, *args: Any) -> None:
    backend.module("rows.cu").launch_threads(name, threads, *args)


def find_faults(
    backend: CudaBackend, values: Array, lowest: float = -math.inf, mended: Array | None = None
) -> Array:
    """A flag, set if any value is not finite or is below `lowest`: minus infinity or zero.

    With a `mended` flag, which is returned and never cleared, such values are replaced by zeros.
    """
    blocks = min(ceil_div(values.size, _VALUES_PER_BLOCK), 8 * backend.multiprocessors) or 1
    flag = mended
    if flag is None:
        flag = (cupy.empty if blocks == 1 else cupy.zeros)((), np.int32)
    arguments = values, int(values.dtype == FLOAT64), values.size, int(lowest < 0)
    launch = backend.module("rows.cu").launch
    launch("screen_values", blocks, 256, *arguments, int(flag is mended), flag)
    return flag


def has_canonical_columns(backend: CudaBackend, indptr: Array, indices: Array, width: int) -> bool:
    """`Backend.is_canonical` for int32 arrays, in one launch."""
    faulty, n_rows = cupy.zeros((), np.int32), indptr.size - 1
    arrays = map(cupy.ascontiguousarray, (indptr, indices))
    launch_pass(backend, "check_columns", n_rows * _ROW_LANES, *arrays, n_rows, int(width), faulty)
    return not faulty.get()


def centre_of(backend: CudaBackend, X: RawMatrix) -> Array:
    """The mean row in float64, and behind it the same as pairs."""
    centre = cupy.empty(2 * X.n_features, FLOAT64)
    step = max(ceil_div(X.n_rows, _CENTRE_ROWS), 1)
    launch_pass(backend, "find_centre", X.n_features * _ROW_LANES, X.struct(), step, centre)
    return centre


def as_dense(backend: CudaBackend, X: RawMatrix) -> RawMatrix:
    if not X.sparse:
        return X
    dense = cupy.zeros((X.n_rows, X.n_features), X.data.dtype)
    launch_pass(backend, "fill_dense", X.n_rows * _ROW_LANES, X.struct(), dense)
    return RawMatrix(dense, X.n_rows, X.n_features)


def converted(backend: CudaBackend, values: Array, real: np.dtype) -> Array:
    """Contiguous, in one of `NUMBERS`."""
    if real != PAIR:
        return cupy.ascontiguousarray(values, real)
    values, pairs = cupy.ascontiguousarray(values), cupy.empty(values.shape, PAIR)
    is_double = int(values.dtype == FLOAT64)
    launch_pass(backend, "make_pairs", pairs.size, values, is_double, pairs.size, pairs)
    return pairs


def as_sparse(X: RawMatrix) -> RawMatrix:
    if X.sparse:
        return X
    require_cupy_indices(X.data.shape, X.data.size)
    return RawMatrix.of(cupyx.scipy.sparse.csr_matrix(X.data))


def _check_norms(
    backend: CudaBackend, X: RawMatrix, centre: Array | None, check: NormCheck, real: np.dtype
) -> None:
    arguments = X.struct(), first_rows(X.n_rows).struct, centre, math.inf, by_value(*check)
    no_output = 0, NUMBERS.index(real), None, 0, None, None
    launch_pass(backend, "pack_rows", X.n_rows * _ROW_LANES, *arguments, *no_output)


def measure_rows(
    backend: CudaBackend, X: RawMatrix, centre: Array | None, limit: float
) -> tuple[float, int]:
    """The largest squared norm, and how many exceed `limit`. Waits for the device."""
    counters = cupy.zeros(2, np.int64)
    _check_norms(backend, X, centre, NormCheck(0.0, limit, counters), FLOAT64)
    found = counters.get()
    radius2 = float(found.view(FLOAT64)[1])
    return math.inf if math.isnan(radius2) else radius2, int(found[0])


def largest_magnitudes(
    backend: CudaBackend, A: Array, rows: RowSelection, step: int, shape: tuple[int, int] = (1, 1)
) -> Array:
    """Entry (p, c) is the largest ``|A.flat[i * step + c]|`` among problem p's `rows` i."""
    largest, source = cupy.zeros(shape, FLOAT64), RawMatrix.of(A)
    grid = (min(ceil_div(rows.size, 8 * _THREADS), 256), min(largest.size, 1024))
    arguments = source.struct(), rows.struct, step, *shape, largest
    backend.module("rows.cu").launch("find_largest", grid, _THREADS, *arguments)
    return largest


def pack(
    backend: CudaBackend,
    X: RawMatrix,
    engine: Engine,
    centre: Array | None,
    check: NormCheck | None = None,
    selection: RowSelection | None = None,
    far: float = HUGE32,
    roundings: Array | None = None,
) -> PackedMatrix:
    """X, or the dense rows of it in `selection`, as `engine` reads them.

    `far` and `roundings` are as in `pack_rows`; float64 has a `far` of its own.
    """
    if engine.method == Method.SPARSE:
        X = as_sparse(X)
        if check is not None:
            _check_norms(backend, X, None, check, engine.real)
        values = converted(backend, X.data, engine.real)
        return PackedMatrix(engine, X.n_features, values, 0, None, X.indptr, X.indices)
    X, stride = as_dense(backend, X), engine.row_bytes(X.n_features)
    if stride >= 2**32:
        raise ValueError(
            f"Dense rows of {X.n_features:,} features are too long for the CUDA backend, whose "
            "limit is 4 GiB a row. Use sparse input, or device='cpu'."
        )
    packed = cupy.empty(X.n_rows * (stride + 2 * engine.real.itemsize), np.uint8)
    terms = packed.data.ptr + X.n_rows * stride
    launch_pass(
        backend,
        "pack_rows",
        X.n_rows * _ROW_LANES,
        X.struct(),
        (selection or first_rows(X.n_rows)).struct,
        None if engine.method == Method.DIFFERENCES else centre,
        _HUGE64 if engine.real == FLOAT64 else far,
        _NO_CHECK if check is None else by_value(*check),
        int(engine.method),
        NUMBERS.index(engine.real),
        packed,
        stride,
        terms,
        roundings,
    )
    return PackedMatrix(engine, X.n_features, packed, stride, terms)
