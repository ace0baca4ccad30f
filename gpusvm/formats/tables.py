"""Rows in binary files with columns: one .npy or Parquet file, or a folder of such parts."""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..inputs.arrays import floating_dtype
from .files import FormatError

# A few batches are held at once. Narrow rows count for more, as each has a label and a result.
BATCH_BYTES, ROW_OVERHEAD = 1 << 23, 32
MAX_LISTED = 8

# Writes further rows, given as named columns.
Append = Callable[[Mapping[str, Any]], None]


class Column(NamedTuple):
    type: str  # as the file's format calls it
    dtype: np.dtype | None  # of its numbers or strings, or those in its lists; otherwise None
    is_list: bool = False
    is_index: bool = False  # of the data frame that was saved

    @property
    def is_scalar(self) -> bool:
        """Whether each row has one number or string."""
        return self.dtype is not None and not self.is_list


@dataclass(frozen=True)
class Selection:
    """The columns to read."""

    features: Sequence[str] = ()
    label: str | None = None
    kept: Sequence[str] = ()  # passed on as they are


@dataclass(frozen=True)
class Batch:
    """Consecutive rows of one part."""

    file: str
    start: int
    X: np.ndarray  # float32 or float64, with NaN for a null
    labels: np.ndarray | None = None  # numbers or strings
    labelled: np.ndarray | None = None  # False where a label is null or NaN; None if none is
    kept: Sequence[Any] = ()  # NumPy's or Arrow's arrays

    def __len__(self) -> int:
        return len(self.X)

    def error(self, message: str, row: Any) -> FormatError:
        return FormatError(message, f"{self.file}, row {self.start + row}")

    def check(self, names: Sequence[str], takes_negative: bool = True) -> None:
        """Raise for the first value that no model can take, if any."""
        bad = ~np.isfinite(self.X)
        if not takes_negative:
            bad |= self.X < 0
        if bad.any():
            row, column = np.unravel_index(bad.argmax(), bad.shape)
            value = self.X[row, column]
            cause = "null or NaN" if np.isnan(value) else f"{value:g}"
            cure = "the chi2 kernel takes no negative values" if np.isfinite(value) else ""
            cure = cure or "impute it, or drop the row"
            raise self.error(f"column {names[column]!r} is {cause}; {cure}", row)


class Part(Protocol):
    """One file."""

    name: str
    n_rows: int
    columns: dict[str, Column]
    has_names: bool  # if not, a column is called by its position

    def list_length(self, column: str) -> int:
        """That of the first row."""

    def batches(
        self, selection: Selection, widths: Sequence[int], dtype: np.dtype, step: int
    ) -> Generator[Batch]:
        """At most `step` rows at a time. Each column of features must have its width."""


def listed(names: Iterable[str]) -> str:
    names = list(names)
    more = f" and {len(names) - MAX_LISTED} more" if len(names) > MAX_LISTED else ""
    return ", ".join(map(repr, names[:MAX_LISTED])) + more


class Table:
    """The rows of all parts, in their order. Columns are matched between the parts by name."""

    def __init__(self, name: str, parts: Iterable[Part]) -> None:
        self.name = name
        self.parts: list[Part] = []
        for part in parts:
            if self.parts and part.columns == self.parts[-1].columns:
                part.columns = self.parts[-1].columns  # thousands of copies would add up
            if part.n_rows:
                self.parts.append(part)
        if not self.parts:
            raise FormatError("the file has no rows", name)
        first = self.parts[0]
        self.columns, self.has_names = dict(first.columns), first.has_names
        self.n_rows = sum(part.n_rows for part in self.parts)
        self._layouts = list({id(part.columns): part for part in self.parts}.values())
        for part in self._layouts:
            if not (self.has_names and part.has_names) and part.columns.keys() != {*first.columns}:
                sizes = f"{len(part.columns)} columns, but {first.name} has {len(first.columns)}"
                raise FormatError(f"it has {sizes}, so they are not parts of one table", part.name)
            self.columns |= {k: v for k, v in part.columns.items() if k not in self.columns}
        self._widths: dict[str, int] = {}

    def _in_each_part(self, name: str) -> list[Column]:
        for part in self._layouts:
            if name not in part.columns:
                raise FormatError(
                    f"it lacks the column {name!r}, which other parts have", part.name
                )
        return [part.columns[name] for part in self._layouts]

    def _width(self, name: str) -> int:
        if name not in self._widths:
            is_list = self._in_each_part(name)[0].is_list
            self._widths[name] = self.parts[0].list_length(name) if is_list else 1
        return self._widths[name]

    def feature_names(self, columns: Iterable[str]) -> list[str]:
        """A column of lists gives ``name[0]``, ``name[1]`` and so on."""
        names = []
        for name in columns:
            is_list = self.columns[name].is_list
            names += [f"{name}[{i}]" for i in range(self._width(name))] if is_list else [name]
        return names

    def feature_dtype(self, columns: Iterable[str]) -> np.dtype:
        """The floating dtype that holds all these columns. Raises unless they are numbers."""
        dtypes = set()
        for name in columns:
            for part, column in zip(self._layouts, self._in_each_part(name), strict=True):
                if column.dtype is None or column.dtype.kind not in "biuf":
                    cause = f"column {name!r} holds {column.type}, not numbers"
                    raise FormatError(f"{cause}; encode it, or leave it out with --drop", part.name)
                if column.is_list != self.columns[name].is_list:
                    cause = f"column {name!r} holds {column.type} here"
                    raise FormatError(f"{cause}, and {self.columns[name].type} before", part.name)
                dtypes.add(column.dtype)
        return floating_dtype(np.result_type(bool, *dtypes))

    def _check_label(self, name: str) -> None:
        columns = self._in_each_part(name)
        for column in columns:
            if not column.is_scalar:
                cause = f"column {name!r} holds {column.type}"
                raise FormatError(f"{cause}, but a label is one number or string", self.name)
        if len({each.dtype == np.str_ for each in columns if each.type != "null"}) > 1:
            cause = f"column {name!r} holds strings in some parts, and numbers in others"
            raise FormatError(cause, self.name)

    def batches(self, selection: Selection, step: int | None = None) -> Generator[Batch]:
        """The columns are checked at the call, and the rows are read on demand."""
        dtype = self.feature_dtype(selection.features)
        widths = list(map(self._width, selection.features))
        if selection.label is not None:
            self._check_label(selection.label)
        for name in selection.kept:
            self._in_each_part(name)
        row_bytes = sum(widths) * dtype.itemsize + ROW_OVERHEAD * (1 + len(selection.kept))
        step = step or math.ceil(BATCH_BYTES / row_bytes)
        return (
            _with_nan_unlabelled(batch)
            for part in self.parts
            for batch in part.batches(selection, widths, dtype, step)
        )


def _with_nan_unlabelled(batch: Batch) -> Batch:
    if batch.labels is None or batch.labels.dtype.kind != "f":
        return batch
    missing = np.isnan(batch.labels)  # which a null has become too
    return replace(batch, labelled=~missing if missing.any() else None)


def with_labels(batches: Iterable[Batch], sources: Iterable[Batch]) -> Generator[Batch]:
    """The batches, with the labels of as many other rows that are cut elsewhere."""
    sources, source, used = iter(sources), None, 0
    for batch in batches:
        labels, marks, wanted = [], [], len(batch)
        while wanted:
            if source is None or used == len(source):
                source, used = next(sources), 0
            part = slice(used, used := min(used + wanted, len(source)))
            assert source.labels is not None
            labels.append(source.labels[part])
            wanted -= (count := len(labels[-1]))
            marks.append(np.ones(count, bool) if source.labelled is None else source.labelled[part])
        labelled = None if all(map(np.all, marks)) else np.concatenate(marks)
        yield replace(batch, labels=np.concatenate(labels), labelled=labelled)
