"""NumPy's .npy files, read and written some rows at a time. Nothing is ever unpickled.

A memory map would count toward the process's memory, and crash it if the file were cut meanwhile.
"""

from __future__ import annotations

import contextlib
import io
import math
import os
import tokenize
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy_format

from .files import FormatError
from .tables import BATCH_BYTES, Append, Batch, Column, Selection

MAX_HEADER_BYTES = 1 << 22  # NumPy's own limit allows only a few hundred named columns


def _header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """The shape, whether the order is Fortran's, and the dtype."""
    version = npy_format.read_magic(stream)
    if version == (1, 0):
        return npy_format.read_array_header_1_0(stream, MAX_HEADER_BYTES)
    if version not in ((2, 0), (3, 0)):
        raise ValueError(f"version {version[0]}.{version[1]} is unknown")
    text = stream.read(min(int.from_bytes(stream.read(4), "little"), MAX_HEADER_BYTES))
    if version == (3, 0):  # which has no public reader, and differs only in its encoding
        text = text.decode().encode("ascii", "backslashreplace")
    header = io.BytesIO(len(text).to_bytes(4, "little") + text)
    return npy_format.read_array_header_2_0(header, MAX_HEADER_BYTES)


def _column(dtype: np.dtype) -> Column:
    if dtype.base.kind in "SU":
        return Column("strings", np.dtype(np.str_), dtype.ndim > 0)
    is_plain = dtype.base.kind in "biuf" and dtype.ndim <= 1
    return Column(str(dtype), dtype.base if is_plain else None, dtype.ndim > 0)


class NpyPart:
    """A matrix, a single column, or records, whose fields are named columns."""

    def __init__(self, path: str, name: str) -> None:
        self._path, self.name = path, name
        with open(path, "rb") as stream:
            try:
                shape, self._is_fortran, self._dtype = _header(stream)
            except (ValueError, TypeError, SyntaxError, tokenize.TokenError) as error:
                cause = f"its .npy header is damaged or cut short: {str(error)[:100]}"
                raise FormatError(cause, name) from error
            self._offset = stream.tell()
            n_bytes = os.fstat(stream.fileno()).st_size - self._offset
        dtype = self._dtype
        self.has_names = dtype.names is not None
        if dtype.hasobject:
            raise FormatError(
                "it holds pickled Python objects, which gpusvm never reads; save numbers with "
                "astype(float), strings with astype(str), or a data frame with to_parquet",
                name,
            )
        if not 1 <= len(shape) <= (1 if self.has_names else 2) or min(shape) < 0:
            cure = "save a row for each sample, as X.reshape(len(X), -1) gives"
            raise FormatError(f"its array has the shape {shape}; {cure}", name)
        if n_bytes != (wanted := math.prod(shape) * dtype.itemsize):
            cause = "it is cut short" if n_bytes < wanted else "more was appended to it"
            sizes = f"its shape {shape} takes {wanted:,} bytes, but {n_bytes:,} follow the header"
            raise FormatError(f"{cause}: {sizes}", name)
        self.n_rows, self._width = shape[0], math.prod(shape[1:])
        if self.n_rows and not wanted:
            raise FormatError(f"its array of shape {shape} holds nothing", name)
        if dtype.names is not None:
            self.columns = {field: _column(dtype[field]) for field in dtype.names}
        else:
            positions = range(self._width if self.n_rows else 0)
            self.columns = dict.fromkeys(map(str, positions), _column(dtype))

    def list_length(self, column: str) -> int:
        return self._dtype[column].shape[0]

    def _read(self, stream: Any, start: int, count: int) -> np.ndarray:
        def fill(target: np.ndarray, first: int) -> None:
            stream.seek(self._offset + first * target.itemsize)
            if stream.readinto(target.view(np.uint8)) < target.nbytes:
                raise FormatError("it was cut short while being read", self.name)

        if not self._is_fortran:
            rows = np.empty((count, self._width), self._dtype)
            fill(rows, start * self._width)
            return rows
        columns = np.empty((self._width, count), self._dtype)
        for index, column in enumerate(columns):
            fill(column, index * self.n_rows + start)
        return columns.T

    def batches(
        self, selection: Selection, widths: Sequence[int], dtype: np.dtype, step: int
    ) -> Generator[Batch]:
        def column(name: str) -> np.ndarray:
            values = rows[name][:, 0] if self.has_names else rows[:, int(name)]
            if values.dtype.kind == "S":
                return np.strings.decode(values, errors="backslashreplace")
            return np.ascontiguousarray(values, values.dtype.newbyteorder("="))

        places: Any = [] if self.has_names else list(map(int, selection.features))
        if places and places == list(range(places[0], places[-1] + 1)):
            places = slice(places[0], places[-1] + 1)
        for name, width in zip(selection.features, widths, strict=True):
            if self.columns[name].is_list and self.list_length(name) != width:
                raise FormatError(f"column {name!r} has another length in other parts", self.name)
        step = min(step, math.ceil(BATCH_BYTES / (self._width * self._dtype.itemsize)))
        with open(self._path, "rb") as stream:
            for start in range(0, self.n_rows, step):
                rows = self._read(stream, start, min(step, self.n_rows - start))
                with np.errstate(over="ignore"):  # from long doubles
                    if not selection.features:
                        X = np.empty((len(rows), 0), dtype)
                    elif self.has_names:
                        fields = [rows[name].reshape(len(rows), -1) for name in selection.features]
                        X = np.concatenate(fields, axis=1, dtype=dtype)
                    else:
                        X = np.ascontiguousarray(rows[:, places], dtype)
                labels = None if selection.label is None else column(selection.label)
                yield Batch(self.name, start, X, labels, None, list(map(column, selection.kept)))


def _header_bytes(rows: np.ndarray, n_rows: int) -> bytes:
    """Of one length for any number of rows. NumPy's public writers refuse names beyond Latin-1."""
    shape = f"({n_rows:20}, {', '.join(map(str, rows.shape[1:]))})"
    descr = npy_format.dtype_to_descr(rows.dtype)
    text = f"{{'descr': {descr!a}, 'fortran_order': False, 'shape': {shape}}}"
    version, size_bytes = (1, 2) if len(text) < 65_000 else (2, 4)
    start = npy_format.magic(version, 0)
    text += " " * (-(len(start) + size_bytes + len(text) + 1) % 64) + "\n"
    return start + len(text).to_bytes(size_bytes, "little") + text.encode()


@contextlib.contextmanager
def writer(stream: Any, n_rows: int | None, coded: Mapping[str, np.ndarray]) -> Iterator[Append]:
    """Several columns become the fields of records. An unknown `n_rows` is filled in at the end."""
    if n_rows is None and not (isinstance(stream, io.BufferedWriter) and stream.seekable()):
        raise ValueError("from text rows, a .npy output can be neither compressed nor a pipe")
    count, example = 0, np.empty(0)

    def write(columns: Mapping[str, Any]) -> None:
        nonlocal count, example
        columns = {k: coded[k][values] if k in coded else values for k, values in columns.items()}
        first, *others = columns.values()
        rows = np.ascontiguousarray(first)
        if others:
            fields = [(name, each.dtype, each.shape[1:]) for name, each in columns.items()]
            rows = np.empty(len(first), fields)
            for name, values in columns.items():
                rows[name] = values
        if not count:
            stream.write(_header_bytes(example := rows[:0].copy(), n_rows or 0))
        stream.write(rows.reshape(-1).view(np.uint8))
        count += len(rows)

    yield write
    if n_rows is None:
        stream.seek(0)
        stream.write(_header_bytes(example, count))
