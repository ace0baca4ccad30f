"""``gpusvm scale`` on a .npy or Parquet file, whose features are numbered from 1."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ..formats.data_files import kind_of_name, table_writer
from ..formats.files import FormatError
from ..formats.ranges import Ranges, TableFacts, scale
from ..formats.rows import ParsedRows, join
from ..formats.tables import Batch, Table
from .columns import TableRows
from .options import Options, UsageError


class TablePasses:
    """Reads the table as often as needed. Saved `ranges` choose its features, as a model would."""

    def __init__(self, table: Table, options: Options, ranges: Ranges | None) -> None:
        self._options, self._kind = options, kind_of_name(options.output_file)
        saved = ranges.table if ranges else None
        names, label = (saved.names, saved.label) if saved else (None, None)
        self._rows = rows = TableRows.for_model(table, options, names, label)
        width, label = len(rows.names), None if options.label_file else rows.selection.label
        self._first = int(ranges.indices.min(initial=1)) if ranges else 1
        if ranges:
            used = int(ranges.indices.max(initial=0)) + 1 - self._first
            rows.require_width(saved.width if saved else used, True, "ranges have")
        named = table.has_names
        self.facts = TableFacts(width, rows.names if named else None, label if named else None)
        self._names, self._label = names or rows.names, self.facts.label or "label"

    def _parsed(self, batch: Batch, needs_numbers: bool) -> ParsedRows:
        batch.check(self._rows.names)
        labels = np.full(len(batch), np.nan)
        if batch.labels is not None and batch.labels.dtype.kind != "U":
            labels = batch.labels.astype(np.float64)
        elif batch.labels is not None and needs_numbers:
            cause = "its labels are strings, which neither -y nor LIBSVM text can take"
            raise FormatError(f"{cause}; write a table, with -o NAME.parquet", batch.file)
        return ParsedRows.of_matrix(labels[:, None], batch.X.astype(np.float64), self._first)

    def blocks(self) -> Iterator[ParsedRows]:
        needs_numbers = self._kind is None or bool(self._options.label_limits)
        return (self._parsed(batch, needs_numbers) for batch in self._rows.batches())

    def write(self, ranges: Ranges, stream: Any) -> None:
        if self._kind is None:
            for rows in self.blocks():
                for piece in scale(rows, ranges):
                    stream.write(piece.text(17, 6))
            return
        with table_writer(self._kind, stream, self._rows.table.n_rows, {}) as append:
            for batch in self._rows.batches():
                pieces = scale(self._parsed(batch, ranges.label is not None), ranges)
                rows = join(replace(each, lines=np.empty(0, np.int64)) for each in pieces)
                append(self._columns(batch, rows, ranges))

    def _columns(self, batch: Batch, scaled: ParsedRows, ranges: Ranges) -> dict[str, Any]:
        X = scaled.to_matrix(self._first, len(self._names), small=batch.X.size)
        X, kept = (
            X.astype(batch.X.dtype),
            dict(zip(self._rows.selection.kept, batch.kept, strict=True)),
        )
        if self._kind == "npy" and batch.labels is None and not self._rows.table.has_names:
            return {"features": X}
        columns = dict(zip(self._names, X.T, strict=True))
        if batch.labels is not None:
            if batch.labelled is not None and batch.labels.dtype.kind == "U":
                raise batch.error(
                    "the label is null; leave the labels out with --drop", batch.labelled.argmin()
                )
            columns[self._label] = scaled.leading[:, 0] if ranges.label else batch.labels
        if clash := columns.keys() & kept.keys():
            raise UsageError(f"--keep names {min(clash)!r}, which is a column of the output too")
        return columns | kept
