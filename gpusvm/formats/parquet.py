"""Parquet files, read and written some rows at a time through pyarrow.

`pyarrow.array` and `to_numpy` import pandas where it is installed, which takes longer than scoring
a million rows. So arrays cross between NumPy and Arrow as buffers.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
from collections import Counter
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from .files import FormatError
from .tables import Append, Batch, Column, Selection

try:
    import pyarrow as pa
    import pyarrow.parquet as pq
except ModuleNotFoundError as error:
    raise ImportError("Parquet files need pyarrow: pip install 'gpusvm[parquet]'") from error

# Each column is read through a buffer of this size. Without one, a row group is read whole.
BUFFER_BYTES = 1 << 16
LISTS = pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType
STRINGS = pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary()


def _plain_type(kind: Any) -> Any:
    kind = getattr(kind, "storage_type", kind)
    return kind.value_type if pa.types.is_dictionary(kind) else kind


def _column(kind: Any, is_index: bool) -> Column:
    plain, dtype = _plain_type(kind), None
    if is_list := isinstance(plain, LISTS):
        plain = _plain_type(plain.value_type)
    if pa.types.is_integer(plain) or pa.types.is_floating(plain):
        letter = "f" if pa.types.is_floating(plain) else "u" if str(plain)[0] == "u" else "i"
        dtype = np.dtype(f"{letter}{plain.byte_width}")
    elif pa.types.is_boolean(plain) or pa.types.is_null(plain):
        dtype = np.dtype(bool)
    elif pa.types.is_decimal(plain):
        dtype = np.dtype(np.float64)
    elif plain in STRINGS:
        return Column("strings", np.dtype(np.str_), is_list, is_index)
    return Column(str(kind)[:80], dtype, is_list, is_index)


def _cast(array: Any, kind: Any) -> Any:
    array = getattr(array, "storage", array)
    if pa.types.is_decimal(array.type):
        array = array.cast(pa.string())  # the direct cast can miss the nearest float
    return array if array.type == kind else array.cast(kind, safe=False)


def _matrix(arrays: Sequence[Any], dtype: np.dtype) -> np.ndarray:
    """Columns of numbers side by side, with NaN for a null."""
    kind = pa.from_numpy_dtype(dtype)
    arrays = [_cast(array, kind) for array in arrays]
    if len(arrays) == 1 and not arrays[0].null_count:
        return np.from_dlpack(arrays[0])[:, None]
    batch = pa.RecordBatch.from_arrays(arrays, [""] * len(arrays))
    return batch.to_tensor(null_to_nan=True, row_major=True).to_numpy()


def _labels(array: Any, column: Column) -> tuple[np.ndarray, np.ndarray | None]:
    """The labels, and a mask of those that are not null. Numbers have NaN for a null instead."""
    assert column.dtype is not None
    if column.dtype.kind != "U":
        if array.null_count or column.dtype.kind == "f":
            return _matrix([array], np.dtype(np.float64))[:, 0], None
        stored = np.dtype(np.uint8) if column.dtype == bool else column.dtype
        return _matrix([array], stored)[:, 0].view(column.dtype), None
    array = getattr(array, "storage", array)
    array = array if pa.types.is_dictionary(array.type) else array.dictionary_encode()
    words = array.dictionary.cast(pa.large_binary()).to_pylist()
    words = np.array([*(word.decode(errors="backslashreplace") for word in words), ""])
    if not array.null_count:
        return words[np.asarray(np.from_dlpack(array.indices), np.intp)], None
    codes = _matrix([array.indices], np.dtype(np.float64))[:, 0]
    return words[np.nan_to_num(codes, nan=-1).astype(np.intp)], ~np.isnan(codes)


class ParquetPart:
    """`constants` are the columns in the names of the file's folders, as in ``year=2020``."""

    has_names = True

    def __init__(self, path: str, name: str, constants: Mapping[str, np.ndarray | None]) -> None:
        self._path, self.name = path, name
        with self._opened() as file:
            schema, self.n_rows = file.schema_arrow, file.metadata.num_rows
            index = (schema.pandas_metadata or {}).get("index_columns", ())
        for key, count in Counter(schema.names).most_common(1):
            if count > 1:
                raise FormatError(f"{count} columns are named {key!r}; rename them", name)
        self._constants = {
            key: pa.nulls(1) if value is None else _to_arrow(value)
            for key, value in constants.items()
            if key not in schema.names
        }
        self.columns = {field.name: _column(field.type, field.name in index) for field in schema}
        self.columns |= {key: _column(value.type, False) for key, value in self._constants.items()}

    @contextlib.contextmanager
    def _opened(self, **options: Any) -> Iterator[Any]:
        # Given a name, pyarrow would take some for addresses on other file systems.
        with pa.OSFile(os.path.abspath(self._path)) as source:
            try:
                options |= {"buffer_size": BUFFER_BYTES, "page_checksum_verification": True}
                yield pq.ParquetFile(source, pre_buffer=False, **options)
            except (pa.ArrowException, OSError, UnicodeError, json.JSONDecodeError) as error:
                if isinstance(error, MemoryError):
                    raise
                cause = "it is cut short, or was never closed" if "footer" in str(error) else ""
                cause = cause or "it is damaged, or is Parquet of a kind that pyarrow cannot read"
                raise FormatError(f"{cause}: {error}", self.name) from error

    def list_length(self, column: str) -> int:
        with self._opened() as file:
            array = next(file.iter_batches(1, columns=[column])).column(column)
        if not (length := len(getattr(array, "storage", array).flatten())):
            raise FormatError(f"column {column!r} is null or empty", f"{self.name}, row 0")
        return length

    def _lists(self, array: Any, name: str, width: int, batch: Batch) -> np.ndarray:
        import pyarrow.compute

        array = getattr(array, "storage", array)
        lengths = _matrix([pyarrow.compute.list_value_length(array)], np.dtype(np.float64))[:, 0]
        if (bad := lengths != width).any():
            length = lengths[row := bad.argmax()]
            cause = "is null" if np.isnan(length) else f"has {length:.0f} values"
            raise batch.error(f"column {name!r} {cause}, but the first row has {width} values", row)
        return _matrix([array.flatten()], batch.X.dtype).reshape(-1, width)

    def _features(
        self, arrays: Mapping[str, Any], widths: Sequence[tuple[str, int]], batch: Batch
    ) -> np.ndarray:
        blocks = []
        for is_list, run in itertools.groupby(widths, lambda each: self.columns[each[0]].is_list):
            if is_list:
                blocks += [self._lists(arrays[name], name, width, batch) for name, width in run]
            else:
                blocks.append(_matrix([arrays[name] for name, _ in run], batch.X.dtype))
        return blocks[0] if len(blocks) == 1 else np.concatenate([batch.X, *blocks], axis=1)

    def batches(
        self, selection: Selection, widths: Sequence[int], dtype: np.dtype, step: int
    ) -> Generator[Batch]:
        label = selection.label
        wanted = dict.fromkeys(
            [*selection.features, *selection.kept, *(() if label is None else [label])]
        )
        stored = [name for name in wanted if name not in self._constants]
        # Strings come quickest as the codes that the file holds.
        coded = [label] if label in stored and label not in selection.kept else None
        features, start = list(zip(selection.features, widths, strict=True)), 0
        with self._opened(read_dictionary=coded) as file:
            for records in file.iter_batches(step, columns=stored):
                count = records.num_rows
                arrays = dict(zip(records.schema.names, records.columns, strict=True))
                for name in wanted.keys() & self._constants.keys():
                    arrays[name] = pa.repeat(self._constants[name][0], count)
                kept = [arrays[name] for name in selection.kept]
                batch = Batch(self.name, start, np.empty((count, 0), dtype), kept=kept)
                if label is not None:
                    labels, labelled = _labels(arrays[label], self.columns[label])
                    batch = replace(batch, labels=labels, labelled=labelled)
                yield replace(batch, X=self._features(arrays, features, batch))
                start += count
        if start != self.n_rows:
            raise FormatError(f"it is damaged: it has {start} of its {self.n_rows} rows", self.name)


def _to_arrow(values: Any, meanings: np.ndarray | None = None) -> Any:
    """With `meanings`, the values are indices into those."""
    if not isinstance(values, np.ndarray):
        return values
    if values.ndim == 2:
        flat = _to_arrow(values.ravel(), meanings)
        return pa.FixedSizeListArray.from_arrays(flat, values.shape[1])
    if meanings is not None and meanings.dtype.kind == "U":
        return _to_arrow(meanings).take(_to_arrow(values))
    values = values if meanings is None else meanings[values]
    if values.dtype.kind == "U":
        words = [word.encode(errors="backslashreplace") for word in values.tolist()]
        kind, buffers = (
            pa.string(),
            [np.cumsum([0, *map(len, words)], dtype=np.int32), b"".join(words)],
        )
    elif values.dtype.kind == "b":
        kind, buffers = pa.bool_(), [np.packbits(values, bitorder="little")]
    else:
        kind, buffers = pa.from_numpy_dtype(values.dtype), [np.ascontiguousarray(values).view("u1")]
    return pa.Array.from_buffers(kind, len(values), [None, *map(pa.py_buffer, buffers)])


@contextlib.contextmanager
def writer(stream: Any, coded: Mapping[str, np.ndarray]) -> Iterator[Append]:
    """Each call makes a row group."""
    file: Any = None

    def write(columns: Mapping[str, Any]) -> None:
        nonlocal file
        arrays = {name: _to_arrow(values, coded.get(name)) for name, values in columns.items()}
        records = pa.RecordBatch.from_arrays(list(arrays.values()), list(arrays))
        if file is None:
            # Looking for repeats among scores would take longer than writing them.
            exact = [each.name for each in records.schema if not pa.types.is_floating(each.type)]
            file = pq.ParquetWriter(stream, records.schema, use_dictionary=[*exact, *coded])
        try:
            file.write_batch(
                records if records.schema == file.schema else records.cast(file.schema)
            )
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
            raise ValueError(f"a kept column has another type in a later part: {error}") from error

    try:
        yield write
    finally:
        if file is not None:
            file.close()
