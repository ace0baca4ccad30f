"""``gpusvm scale``: two passes over the data, or one with stored ranges."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ..formats.data_files import kind_of_name, opening_data
from ..formats.files import Reader, reading, seekable_copy, writing
from ..formats.ranges import Ranges, find_ranges, read_ranges, scale, write_ranges
from ..formats.rows import MAX_INDEX, ParsedRows, data_blocks
from .numbering import Numbering
from .options import (
    DATA_HELP,
    FINITE,
    Options,
    Parser,
    UsageError,
    check_output_kind,
    refuse_column_options,
    refuse_overwrite,
    sink,
    source,
    warn,
)

BLOCK_BYTES = 1 << 20  # so that the arrays of a block stay in cache


def add_options(parser: Parser) -> None:
    parser.option("-l", "lower", FINITE, -1.0, "lower limit of the features")
    parser.option("-u", "upper", FINITE, 1.0, "upper limit of the features")
    limits = ("y_lower", "y_upper")
    parser.option("-y", "label_limits", FINITE, None, "scale labels too", nargs=2, metavar=limits)
    parser.option("-s", "save_filename", str, None, "save the ranges")
    parser.option("-r", "restore_filename", str, None, "use saved ranges")
    parser.add_numbering("ranges of -r")
    parser.add_columns(can_keep=True)
    text = "the output: text, or for a table also .npy or .parquet\n'-' is standard output"
    parser.option("-o", "output_file", str, "-", text)
    parser.add_argument("data_filename", help=DATA_HELP)


def run(options: Options) -> None:
    for lower, upper in [(options.lower, options.upper), options.label_limits or (0, 1)]:
        if lower >= upper:
            raise UsageError(f"the lower limit {lower:g} is not below the upper limit {upper:g}")
    if options.save_filename and options.restore_filename:
        raise UsageError("cannot use -r and -s simultaneously")
    inputs = options.data_filename, options.restore_filename, options.label_file
    refuse_overwrite(options.save_filename, *inputs)
    refuse_overwrite(options.output_file, *inputs)
    check_output_kind(options)
    ranges = read_ranges(options.restore_filename) if options.restore_filename else None
    must_look = ranges is None or bool(options.label_limits and not ranges.label)
    with contextlib.ExitStack() as stack:
        data = stack.enter_context(opening_data(source(options.data_filename)))
        passes: Any
        if isinstance(data, Reader):
            passes = _TextPasses(data, options, stack if must_look else None)
        else:
            from .scale_table import TablePasses

            passes = TablePasses(data, options, ranges)
        stream = stack.enter_context(writing(sink(options.output_file)))
        if ranges is None or must_look:
            found = find_ranges(passes.blocks(), options.lower, options.upper, options.label_limits)
            ranges = (
                replace(ranges, label=found.label) if ranges else replace(found, table=passes.facts)
            )
        if options.save_filename:
            write_ranges(ranges, options.save_filename)
        passes.write(ranges, stream)


class _TextPasses:
    """Given a `stack` to hold a copy of a pipe, the rows can be read twice."""

    facts = None

    def __init__(
        self, reader: Reader, options: Options, stack: contextlib.ExitStack | None
    ) -> None:
        refuse_column_options(options)
        if kind_of_name(options.output_file):
            raise UsageError("scale writes LIBSVM text as text; only a table becomes a table")
        self._reader, self._options, self._file = reader, options, None
        if stack is not None:
            is_file = options.data_filename != "-" and os.path.isfile(options.data_filename)
            self._file = (
                options.data_filename if is_file else stack.enter_context(seekable_copy(reader))
            )

    def blocks(self) -> Iterator[ParsedRows]:
        if self._file is None:
            yield from data_blocks(self._reader, block_bytes=BLOCK_BYTES)
            return
        with reading(self._file) as reader:
            reader.name = self._reader.name
            yield from data_blocks(reader, block_bytes=BLOCK_BYTES)

    def write(self, ranges: Ranges, stream: Any) -> None:
        _write_scaled(self.blocks(), ranges, self._options, stream)


def _write_scaled(
    blocks: Iterator[ParsedRows], ranges: Ranges, options: Options, stream: Any
) -> None:
    n_before = n_after = 0
    unseen = np.empty(0, np.int32)
    own = int(ranges.indices.min(initial=1))
    numbering = Numbering(ranges.indices - own, own, options.first_index)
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
            stream.write(piece.text(17, 6))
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
