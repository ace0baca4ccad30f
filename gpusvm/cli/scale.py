"""``gpusvm scale``: two passes over the data, or one with stored ranges."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ..formats.files import FormatError, name_of, reading
from ..formats.ranges import Ranges, find_ranges, read_ranges, scale, write_ranges
from ..formats.rows import MAX_INDEX, ParsedRows, read_blocks
from .numbering import Numbering
from .options import FINITE, Options, Parser, UsageError, refuse_overwrite, source, warn

BLOCK_BYTES = 1 << 20  # so that the arrays of a block stay in cache


def add_options(parser: Parser) -> None:
    parser.option("-l", "lower", FINITE, -1.0, "lower limit of the features")
    parser.option("-u", "upper", FINITE, 1.0, "upper limit of the features")
    limits = ("y_lower", "y_upper")
    parser.option("-y", "label_limits", FINITE, None, "scale labels too", nargs=2, metavar=limits)
    parser.option("-s", "save_filename", str, None, "save the ranges")
    parser.option("-r", "restore_filename", str, None, "use saved ranges")
    parser.add_numbering("ranges of -r")
    parser.add_argument("data_filename", help="'-' reads standard input")


def run(options: Options) -> None:
    for lower, upper in [(options.lower, options.upper), options.label_limits or (0, 1)]:
        if lower >= upper:
            raise UsageError(f"the lower limit {lower:g} is not below the upper limit {upper:g}")
    if options.save_filename and options.restore_filename:
        raise UsageError("cannot use -r and -s simultaneously")
    refuse_overwrite(options.save_filename, options.data_filename)
    data = source(options.data_filename)
    name = name_of(data)
    ranges = read_ranges(options.restore_filename) if options.restore_filename else None
    if ranges and (ranges.label or not options.label_limits):
        _write_scaled(_blocks(data, name), ranges, options)
        return
    with _rereadable(data) as data:
        found = find_ranges(_blocks(data, name), options.lower, options.upper, options.label_limits)
        if ranges:
            found = replace(ranges, label=found.label)
        if options.save_filename:
            write_ranges(found, options.save_filename)
        if not isinstance(data, str):
            data.seek(0)
        _write_scaled(_blocks(data, name), found, options)


@contextlib.contextmanager
def _rereadable(data: Any) -> Iterator[Any]:
    """The path itself, or for a pipe a temporary copy."""
    if isinstance(data, str) and os.path.isfile(data):
        yield data
        return
    import tempfile

    with tempfile.TemporaryFile() as copy, reading(data) as reader:
        while block := reader.read(BLOCK_BYTES):
            copy.write(block)
        copy.seek(0)
        yield copy


def _blocks(data: Any, name: str) -> Iterator[ParsedRows]:
    rows = None
    with reading(data) as reader:
        reader.name = name
        for rows in read_blocks(reader, block_bytes=BLOCK_BYTES, finite=False):
            yield rows
    if rows is None:
        raise FormatError("the file has no rows", name)


def _write_scaled(blocks: Iterator[ParsedRows], ranges: Ranges, options: Options) -> None:
    n_before = n_after = 0
    unseen = np.empty(0, np.int32)
    own = int(ranges.indices.min(initial=1))
    numbering = Numbering(options.data_filename, ranges.indices - own, own, options.first_index)
    for rows in blocks:
        n_before += len(rows.values)
        if options.restore_filename:
            if shift := own - numbering.first_index(rows):
                rows = rows.where((rows.indices >= -shift) & (rows.indices <= MAX_INDEX - shift))
                rows = replace(rows, indices=rows.indices + shift)
            new = (rows.places_in(ranges.indices) < 0) & (rows.values != 0)
            unseen = np.union1d(unseen, rows.indices[new]) if new.any() else unseen
        for piece in scale(rows, ranges):
            n_after += len(piece.values)
            sys.stdout.buffer.write(piece.text(17, 6))
    for index in unseen:
        warn(
            f"feature index {index} appeared in file {options.data_filename} was not seen in "
            f"the scaling factor file {options.restore_filename}. The feature is scaled to 0."
        )
    if n_after > n_before:
        warn(
            f"original #nonzeros {n_before}\n       > new      #nonzeros {n_after}\n"
            "If feature values are non-negative and sparse, use -l 0 rather than the default -l -1"
        )
