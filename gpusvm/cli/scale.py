"""``gpusvm scale``: two passes over the data, or one with stored ranges."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ..formats.files import name_of, reading
from ..formats.ranges import Ranges, find_ranges, read_ranges, scale, write_ranges
from ..formats.rows import MAX_INDEX, ParsedRows, data_blocks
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
    ranges = read_ranges(options.restore_filename) if options.restore_filename else None
    data = source(options.data_filename)
    name = name_of(data)

    def blocks() -> Iterator[ParsedRows]:
        with reading(data) as reader:
            reader.name = name
            yield from data_blocks(reader, block_bytes=BLOCK_BYTES)

    if ranges and (ranges.label or not options.label_limits):
        _write_scaled(blocks(), ranges, options)
        return
    with contextlib.ExitStack() as stack:
        if is_pipe := not (isinstance(data, str) and os.path.isfile(data)):
            import tempfile

            reader = stack.enter_context(reading(data))
            data = stack.enter_context(tempfile.TemporaryFile())  # which can be read twice
            data.writelines(iter(lambda: reader.read(BLOCK_BYTES), b""))
            data.seek(0)
        found = find_ranges(blocks(), options.lower, options.upper, options.label_limits)
        if options.save_filename:
            write_ranges(found, options.save_filename)
        if is_pipe:
            data.seek(0)
        _write_scaled(blocks(), replace(ranges, label=found.label) if ranges else found, options)


def _write_scaled(blocks: Iterator[ParsedRows], ranges: Ranges, options: Options) -> None:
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
