"""A caller's table of any type, handed out as checked matrices on the backend that will compute."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Generator, Iterator
from typing import Any, TypeVar

import numpy as np
from array_api_compat import is_cupy_array

from ..backends import (
    backend_of,
    cpu_backend,
    is_sparse,
    numpy_dtype,
    require_memory,
    select_backend,
)
from ..backends.arrays import FLOAT32, FLOAT64
from ..backends.protocol import Array, Backend, Matrix
from .arrays import (
    floating_dtype,
    is_cudf,
    is_dask,
    is_exotic,
    is_foreign,
    is_frame,
    to_numpy,
    widened,
)
from .checks import check_finite, check_not_negative, check_real, check_shape, host_floats
from .kinds import HOST, ArrayKind, move, native_to, unwrap
from .sparse import as_csr, canonical_rows

T = TypeVar("T")
# Takes the results of the chunks and the number of rows in all, and yields the same results.
Progress = Callable[[Iterator[Array], int], Iterator[Array]]

# Streamed chunks are this many times smaller: several are under way, on the host and the device.
_STREAM_SHARE = 8
# Up to this many values, checking on the host is quicker than waiting for a device's answer.
_CHECKED_BEFORE_UPLOAD = 1 << 16


class InputMatrix:
    """Input whose shape and dtype are known, but whose values are converted only on request.

    Parameters
    ----------
    X : array, sparse matrix, data frame or nested list
    device : {"auto", "cpu", "cuda", "cuda:N"}
    training : bool
        Solvers need float64 and updates in place; the host stands in for a device without them.
    name : str
        What error messages call X.
    kernel : str, optional
        The kernel that the rows are for, which may narrow what is accepted.
    backend : Backend, optional
        Overrides `device`.
    """

    home: Backend  # where the values lie; `backend` is where they are computed with
    kind: ArrayKind = HOST
    sparse = False
    gathered = True  # whether this process can read the rows
    _needs_copy = False  # a data frame, or a dtype that the backends lack
    _whole: Matrix = None

    def __init__(
        self,
        X: Any,
        device: str = "auto",
        training: bool = False,
        name: str = "X",
        kernel: str | None = None,
        backend: Backend | None = None,
    ) -> None:
        self.name, self._kernel = name, kernel
        if type(X) is np.ndarray and X.dtype in (FLOAT64, FLOAT32):
            self.dtype: np.dtype = X.dtype
            self.home = cpu_backend()
        elif is_cupy_array(X) and X.dtype in (FLOAT32, FLOAT64):
            self.dtype, self.home = X.dtype, backend_of(X)
            self.kind = native_to(self.home)
        else:
            X = self._inspect(X)
        self._source = X
        self.shape: tuple[int, int] = tuple(X.shape)
        if len(self.shape) != 2 or 0 in self.shape:
            check_shape(self.shape, name)
        if backend is None:
            backend = self.home if device == "auto" else select_backend(device, self.home)
        if training and not (backend.has_float64 and backend.writable):
            backend = cpu_backend()
        elif not backend.has_float64:
            self.dtype = FLOAT32
        self.backend: Backend = backend
        if self.sparse:
            if kernel == "precomputed":
                raise TypeError(
                    "Sparse precomputed kernels are not supported: a kernel matrix has few zeros. "
                    "Call toarray() on it."
                )
            with self.home.activated():
                self._source = as_csr(X, name)

    def _inspect(self, X: Any) -> Any:
        """Note the kind, dtype and layout of anything but a plain NumPy or CuPy float array."""
        if is_dask(X):
            raise TypeError(
                f"{self.name} is a Dask {type(X).__name__}, but is needed here in one place. Call "
                "compute() on it, or on a sample of it. Estimators predict on Dask arrays and "
                "data frames: for one column, pass frame[[name]]."
            )
        framed = any(is_frame(X, library) for library in ("pandas", "polars", "cudf"))
        if framed:
            first, self.kind = unwrap(X.head(1))
            dtype = (first if is_foreign(first) else np.asarray(first)).dtype
        else:
            X, self.kind = unwrap(X)
            self.sparse = is_sparse(X)
            if isinstance(X, np.ma.MaskedArray) and np.ma.is_masked(X):
                raise ValueError(
                    f"{self.name} has masked values. Impute or drop the rows concerned."
                )
            if not (self.sparse or is_foreign(X)):
                X = np.asarray(X)
            dtype = numpy_dtype(X)
        self._needs_copy = framed or is_exotic(X)
        check_real(dtype, self.name)
        self.dtype = floating_dtype(dtype)
        self.home = self.kind.home
        return X

    def _is_ready(self) -> bool:
        """Whether slices of the source are matrices as they stand."""
        X = self._source
        if self.sparse or self._needs_copy or self.home is not self.backend:
            return False
        if type(X) is np.ndarray:
            flags = X.flags
            return X.dtype == self.dtype and flags.c_contiguous and flags.aligned
        return is_cupy_array(X) and X.dtype == self.dtype and X.flags.c_contiguous

    def _floats(self, part: Any) -> Matrix:
        """Dense rows of the source, in `dtype` and contiguous, on whichever side can hold them."""
        home = self.home
        if is_cudf(part):
            with self.kind.computing(home):  # the part has to outlast its copying
                return home.contiguous(unwrap(part)[0], self.dtype)
        if self._needs_copy and is_exotic(part):
            part = self.kind.borrow(part)
        if is_frame(part, "pandas") and np.asarray(part.head(1)).dtype.kind == "O":
            # Mixed and nullable columns: pandas converts whole numeric columns at once.
            numeric = all(dtype.kind in "biuf" for dtype in part.dtypes)
            part = part.to_numpy(self.dtype if numeric else object, na_value=np.nan)
        if home.on_host:
            return host_floats(np.asarray(part), self.dtype, self.name)
        if home.has_float64 or home is self.backend:
            return home.contiguous(part, self.dtype)
        return host_floats(home.to_host(widened(part)), self.dtype, self.name)

    def _check(self, matrix: Matrix, backend: Backend) -> None:
        values = matrix.data if self.sparse else matrix
        if not backend.all_finite(values):
            check_finite(values, self.name)
        if self._kernel == "chi2":
            check_not_negative(values, self.name)

    def _deliver(self, matrix: Matrix) -> Matrix:
        """Rows from `home`, checked and on `backend`."""
        home, backend = self.home, self.backend
        if home is backend or (home.on_host and matrix.size <= _CHECKED_BEFORE_UPLOAD):
            self._check(matrix, home)
            return matrix if home is backend else move(matrix, backend)
        self._check(matrix := move(matrix, backend), backend)
        return matrix

    def slice(self, start: int, stop: int) -> Matrix:
        """The rows from `start` up to `stop`, which may lie past the end."""
        X, n_rows = self._source, self.shape[0]
        stop = min(stop, n_rows)
        if self._whole is not None and stop - start == n_rows:
            return self._whole
        with self.home.activated():
            if self.sparse:
                X = canonical_rows(X, start, stop, self.dtype, self.name)
            else:
                if stop - start < n_rows:
                    X = getattr(X, "iloc", X)[start:stop, :]
                X = X if self._is_ready() else self._floats(X)
        return self._deliver(X)

    def take(self, indices: np.ndarray) -> Matrix:
        """The rows at the given host indices."""
        X, home = self._source, self.home
        with home.activated():
            if self.sparse:
                X = X[home.asarray(indices)]  # follows `indptr` only, which has been checked
                X = canonical_rows(X, 0, len(indices), self.dtype, self.name)
            elif home.on_host or self._needs_copy:
                X = self._floats(getattr(X, "iloc", X)[indices, :])
            else:
                X = self._floats(home.xp.take(X, home.asarray(indices), axis=0))
        return self._deliver(X)

    def whole(self) -> Matrix:
        """All rows as one matrix, which is converted once and may be the caller's own memory."""
        if self._whole is None:
            self._whole = self._deliver(self._source) if self._is_ready() else self._convert()
        return self._whole

    def _convert(self) -> Matrix:
        n_rows, n_bytes = self.shape[0], self.shape[0] * self._row_bytes()
        if self.sparse and self.home is self.backend:
            return self.slice(0, n_rows)  # usually no copy at all
        what = f"A {self.dtype} copy of {self.name}, with shape {self.shape},"
        way_out = "Pass fewer rows, or a C-contiguous float32 array on the device that computes."
        require_memory(self.backend, n_bytes, what, way_out)
        if self.sparse or n_rows <= self._chunk_rows(self._row_bytes()):
            return self.slice(0, n_rows)
        return self._join((chunk for _, chunk in self.chunks()), self.backend)

    def _row_bytes(self) -> int:
        if self.sparse:
            return 8 + (self.dtype.itemsize + 4) * self._source.data.size // self.shape[0]
        return self.dtype.itemsize * self.shape[1]

    def _chunk_rows(self, row_bytes: int) -> int:
        return max(1, self.backend.chunk_bytes // row_bytes)

    def chunks(self, n_rows: int | None = None) -> Iterator[tuple[int, Matrix]]:
        """Each chunk's first row and its matrix; by default as many rows as fit in a chunk."""
        step = n_rows or self._chunk_rows(self._row_bytes())
        for start in range(0, self.shape[0], step):
            yield start, self.slice(start, start + step)

    def each(self, function: Callable[[Matrix, Backend], T]) -> list[T]:
        """What `function` returns for each chunk, which must be small and on the host."""
        return [function(chunk, self.backend) for _, chunk in self.chunks()]

    def total(self, function: Callable[..., Any], *per_row: np.ndarray) -> Any:
        """``function(rows, *per_row)``, for sums over the rows, which may be taken in parts."""
        return function(self, *per_row)

    def map(
        self,
        function: Callable[[Matrix, Backend], Array],
        width: int = 0,
        table: np.ndarray | None = None,
        progress: Progress | None = None,
    ) -> Array:
        """Apply `function` chunk by chunk, and join the results in the caller's array type.

        `function` returns one row for each row; `width` is how many values it holds for each. With
        a `table`, it returns indices, and the result is NumPy's ``table[indices]``. `progress`
        passes on the results of the chunks.
        """
        n_rows, backend = self.shape[0], self.backend
        streamed = backend.stream_rows is not None and self.home.on_host and not self.sparse
        step = self._chunk_rows(
            (8 * width + self._row_bytes()) * (_STREAM_SHARE if streamed else 1)
        )
        at_once, step = n_rows <= step and progress is None, min(step, n_rows)
        if at_once and self.kind is HOST and self._is_ready():
            result = function(self._deliver(self._source), backend)
            return result if table is None else table[result]
        with self.kind.computing(backend):
            if at_once:
                X = self._deliver(self._source) if self._is_ready() else self.slice(0, n_rows)
                result = function(X, backend)
                if table is not None:
                    return table[to_numpy(result)]
                return result if self.kind.backend is backend else self.kind.restore(result)
            results = (self._streamed if streamed else self._in_turn)(function, step)
            with contextlib.closing(results):
                parts = progress(results, n_rows) if progress else results
                if table is not None:
                    return self._join((table[to_numpy(part)] for part in parts), cpu_backend())
                return self.kind.restore(self._join(parts, self.home))

    def _in_turn(self, function: Callable[..., Array], step: int) -> Generator[Array]:
        return (function(chunk, self.backend) for _, chunk in self.chunks(step))

    def _streamed(self, function: Callable[..., Array], step: int) -> Generator[Array]:
        """The results for host rows that a device computes, each valid until the next is taken."""
        lowest = 0.0 if self._kernel == "chi2" else -math.inf
        assert self.backend.stream_rows is not None
        results = self.backend.stream_rows(
            self._read, self.shape[0], step, lambda X: function(X, self.backend), self.dtype, lowest
        )
        with contextlib.closing(results):
            for index, result in enumerate(results):
                if result is None:
                    self.slice(index * step, (index + 1) * step)  # raises, and says what is wrong
                    raise ValueError(f"{self.name} changed while it was being read.")
                yield result

    def _read(self, start: int, stop: int) -> np.ndarray:
        """Unchecked host rows. Narrow numbers stay narrow, which spares the bus."""
        part = getattr(self._source, "iloc", self._source)[start:stop, :]
        plain = type(part) is np.ndarray and part.dtype.char in "?bBhHiIlLqQefd"
        return part if plain and part.dtype.isnative else self._floats(part)

    def _join(self, parts: Iterator[Array], backend: Backend) -> Array:
        """One array on `backend`, from parts that each hold the next rows."""
        if not backend.writable:
            return backend.xp.concat([move(part, backend) for part in parts], axis=0)
        joined, start = None, 0
        for part in parts:
            with backend.activated():
                part = move(part, backend)
                if joined is None:
                    shape, itemsize = (self.shape[0], *part.shape[1:]), numpy_dtype(part).itemsize
                    what, way_out = f"An array of shape {shape}", "Pass fewer rows at a time."
                    require_memory(backend, math.prod(shape) * itemsize, what, way_out)
                    joined = backend.xp.empty(shape, dtype=part.dtype, device=backend.device)
                joined[start : start + part.shape[0], ...] = part
            start += part.shape[0]
        return joined
