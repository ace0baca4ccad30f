"""Scaling ranges as svm-scale finds, stores and applies them."""

from __future__ import annotations

import contextlib
import io
import json
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .files import File, FormatError, reading, writing
from .rows import MAX_INDEX, ParsedRows, distinct, read_blocks

PIECE_ENTRIES = 1 << 17
# svm-scale stops reading at the first line that is no range, so this may follow the last.
TABLE_NOTE = b"# table: "


class TableFacts(NamedTuple):
    """Of the .npy or Parquet file in which ranges were found."""

    width: int
    names: list[str] | None
    label: str | None


@dataclass(frozen=True)
class Ranges:
    """Maps each feature from [low, high] to [lower, upper], and perhaps the label likewise."""

    lower: float
    upper: float
    indices: np.ndarray  # sorted; constant features are left out
    low: np.ndarray
    high: np.ndarray
    label: tuple[float, float, float, float] | None = None  # lower, upper, low, high
    table: TableFacts | None = None


def _stretch(x: np.ndarray, lower: float, upper: float, low: Any, high: Any) -> np.ndarray:
    with np.errstate(all="ignore"):
        scaled = lower + (upper - lower) * (x - low) / np.subtract(high, low)
    scaled[x == high], scaled[x == low] = upper, lower
    if (overflows := np.isfinite(x) & ~np.isfinite(scaled)).any():
        raise ValueError(f"Scaling the value {x[overflows][0]:g} overflows.")
    return scaled


def find_ranges(
    blocks: Iterable[ParsedRows], lower: float, upper: float, label_limits: list[float] | None
) -> Ranges:
    """Absent entries count as 0. Memory grows with the features in use, not their indices."""
    indices, (counts, low, high) = np.empty(0, np.int32), np.empty((3, 0))
    n_rows, label_low, label_high = 0, np.inf, -np.inf
    for rows in blocks:
        merged = distinct(np.concatenate([indices, distinct(rows.indices)]))
        table = np.tile([[0], [np.inf], [-np.inf]], len(merged))
        table[:, merged.searchsorted(indices)] = counts, low, high
        (counts, low, high), places = table, rows.places_in(merged)
        counts += np.bincount(places, minlength=len(merged))
        np.minimum.at(low, places, rows.values)
        np.maximum.at(high, places, rows.values)
        indices, n_rows = merged, n_rows + len(rows)
        labels = rows.leading[np.isfinite(rows.leading)]
        label_low, label_high = labels.min(initial=label_low), labels.max(initial=label_high)
    if label_limits and label_low > label_high:
        raise ValueError("No row has a finite label, so the labels cannot be scaled.")
    gaps = counts < n_rows
    low[gaps], high[gaps] = np.minimum(low[gaps], 0), np.maximum(high[gaps], 0)
    varies = low != high
    label = (label_limits[0], label_limits[1], label_low, label_high) if label_limits else None
    return Ranges(lower, upper, indices[varies], low[varies], high[varies], label)


def scale(rows: ParsedRows, ranges: Ranges) -> Iterator[ParsedRows]:
    """The scaled rows, in pieces of bounded size, as absent entries may become non-zero."""
    width = len(ranges.indices)
    labels = _stretch(rows.leading, *ranges.label) if ranges.label else rows.leading
    places = rows.places_in(ranges.indices)
    rows, places = rows.where(places >= 0), places[places >= 0]
    limits = ranges.lower, ranges.upper
    values = _stretch(rows.values, *limits, ranges.low[places], ranges.high[places])
    absent = _stretch(np.zeros(width), *limits, ranges.low, ranges.high)
    fills = absent != 0
    count, before = int(fills.sum()), np.cumsum(fills) - fills
    if not count or len(values) == len(rows) * width:
        yield ParsedRows(labels, rows.indptr, rows.indices, values).where(values != 0)
        return
    spots, step = rows.row_numbers() * count + before[places], max(1, PIECE_ENTRIES // count)
    for start in range(0, len(rows), step):
        stop = min(start + step, len(rows))
        own = slice(rows.indptr[start], rows.indptr[stop])
        # Fill in the features whose zero scales to non-zero, then insert the other entries.
        spot, other = spots[own] - start * count, ~fills[places[own]]
        entries = np.tile(absent[fills], stop - start)
        entries[spot[~other]] = values[own][~other]
        entries = np.insert(entries, spot[other], values[own][other])
        indices = np.tile(ranges.indices[fills], stop - start)
        indices = np.insert(indices, spot[other], rows.indices[own][other])
        others = np.append(0, np.cumsum(other))[rows.indptr[start : stop + 1] - own.start]
        indptr = np.arange(stop + 1 - start) * count + others
        yield ParsedRows(labels[start:stop], indptr, indices, entries).where(entries != 0)


def write_ranges(ranges: Ranges, file: File) -> None:
    table = np.column_stack([ranges.indices, ranges.low, ranges.high])
    with writing(file) as stream:
        if ranges.label:
            stream.write(b"y\n%.17g %.17g\n%.17g %.17g\n" % ranges.label)
        stream.write(b"x\n%.17g %.17g\n" % (ranges.lower, ranges.upper))
        stream.write(ParsedRows.of_matrix(table).text(17, 17, trailing_space=False))
        if ranges.table:
            stream.write(TABLE_NOTE + json.dumps(ranges.table._asdict()).encode() + b"\n")


def _table_facts(note: bytes, name: str) -> TableFacts:
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        facts = TableFacts(**json.loads(note))
        names = [""] * min(facts.width, 1) if facts.names is None else facts.names
        fits = facts.names is None or len(names) == facts.width
        if type(facts.width) is int and fits and {*map(type, names)} == {str}:
            return facts
    raise FormatError("its last line, which describes a table, is damaged", name)


def read_ranges(file: File) -> Ranges:
    with reading(file) as whole:
        text, _, note = whole.read_exactly(sys.maxsize).partition(TABLE_NOTE)
    facts = _table_facts(note, whole.name) if note else None
    with reading(io.BytesIO(text)) as reader:
        reader.name = whole.name
        lines = reader.words()

        def pair(what: str) -> tuple[float, float]:
            line, words = next(lines, (None, []))
            try:
                first, second = map(float, words)
            except ValueError:
                first = second = np.nan
            if not -np.inf < first <= second < np.inf:
                raise FormatError(f"expected {what}: two numbers in order", reader.name, line)
            return first, second

        line, words = next(lines, (1, []))
        label = None
        if words == ["y"]:
            label = (*pair("the limits of y"), *pair("the range of y"))
            line, words = next(lines, (line, []))
        if words != ["x"]:
            message = "not a file of scaling ranges, which has a line 'x'; write one with -s"
            raise FormatError(message, reader.name, line)
        lower, upper = pair("the lower and upper limits")
        parts = [np.empty((0, 3))]
        for rows in read_blocks(reader, 3, start="an index, a minimum and a maximum"):
            index, low, high = rows.leading.T
            bad = (index != index.round()) | (index < 0) | (index > MAX_INDEX) | (low > high)
            bad |= np.diff(rows.indptr) > 0
            if bad.any():
                wanted = "a feature's index, its minimum and its maximum"
                raise rows.error(f"expected {wanted}", bad.argmax())
            parts.append(rows.leading[low != high])
    table = np.concatenate(parts)
    indices, first, counts = np.unique(table[:, 0], return_index=True, return_counts=True)
    if (counts > 1).any():
        raise FormatError(f"index {indices[counts.argmax()]:.0f} has two ranges", reader.name)
    low, high = table[first, 1], table[first, 2]
    return Ranges(lower, upper, indices.astype(np.int32), low, high, label, facts)
