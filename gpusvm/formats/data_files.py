"""Opens a data file of any kind, which its first bytes tell: LIBSVM's text, .npy or Parquet."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from .files import FormatError, Reader, name_of, reading, seekable_copy, suffix_of

if TYPE_CHECKING:
    from .tables import Append, Part, Table

MAGICS = {b"\x93NUMPY": "npy", b"PAR1": "parquet", b"PARE": "parquet"}
SUFFIXES = {".npy": "npy", ".parquet": "parquet", ".parq": "parquet", ".pq": "parquet"}
HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


def kind_of_name(path: str) -> str | None:
    """The kind of table that a file's name asks for, if any."""
    return SUFFIXES.get(suffix_of(path))


def _kind_of_start(start: bytes) -> str | None:
    return next((kind for magic, kind in MAGICS.items() if start.startswith(magic)), None)


def _kind_of_file(path: str) -> str | None:
    with open(path, "rb") as stream:
        return _kind_of_start(stream.read(8))


def _part(kind: str, path: str, name: str, constants: dict[str, Any] | None = None) -> Part:
    if kind == "npy":
        from .npy import NpyPart

        return NpyPart(path, name)
    from .parquet import ParquetPart

    return ParquetPart(path, name, constants or {})


def _files_under(folder: str) -> Iterator[str]:
    """In the order in which they were numbered: part.2 before part.10."""

    def order(name: str) -> list[Any]:
        return [int(piece) if i % 2 else piece for i, piece in enumerate(re.split(r"(\d+)", name))]

    for name in sorted(sorted(os.listdir(folder)), key=order):
        path = os.path.join(folder, name)
        if name in ("_delta_log", ".hoodie") or name.endswith(".metadata.json"):
            cause = "it belongs to a Delta Lake, Hudi or Iceberg table, which keeps deleted rows"
            raise FormatError(f"{cause}; export the table as plain Parquet", folder)
        if name.startswith(".") or (name.startswith("_") and "=" not in name):
            continue
        yield from _files_under(path) if os.path.isdir(path) else [path]


def _folder_columns(folder: str, paths: list[str]) -> list[dict[str, np.ndarray | None]]:
    """For each file, the columns that Hive's layout puts in folder names such as ``year=2020``."""
    from urllib.parse import unquote

    steps = (os.path.relpath(path, folder).split(os.sep)[:-1] for path in paths)
    pairs = ([step.split("=", 1) for step in each if "=" in step] for each in steps)
    found = [{unquote(key): unquote(word) for key, word in each} for each in pairs]
    readers: dict[str, Any] = {}
    for key in {key for each in found for key in each}:
        words = {each.get(key, HIVE_NULL) for each in found} - {HIVE_NULL}
        readers[key] = str
        for pattern, read in [
            (r"-?\d+(\.\d+)?(e[-+]?\d+)?", float),
            (r"-?(0|[1-9]\d{,17})", int),
            ("true|false", lambda word: word.lower() == "true"),
        ]:
            if all(re.fullmatch(pattern, word, re.IGNORECASE) for word in words):
                readers[key] = read
    return [
        {k: None if word == HIVE_NULL else np.array([readers[k](word)]) for k, word in each.items()}
        for each in found
    ]


def _parts_under(folder: str) -> Iterator[Part]:
    kinds = {path: _kind_of_file(path) for path in _files_under(folder) if os.path.isfile(path)}
    for path, kind in kinds.items():
        if not kind and kind_of_name(path):
            cause = "compressed, or of another kind" if os.path.getsize(path) else "empty"
            raise FormatError(f"this part is {cause}", path)
    tables = {path: kind for path, kind in kinds.items() if kind}
    if not tables:
        raise FormatError("it is a folder, and has no Parquet or .npy files", folder)
    for path, constants in zip(tables, _folder_columns(folder, list(tables)), strict=True):
        yield _part(tables[path], path, path, constants)


@contextlib.contextmanager
def opening_data(file: Any) -> Iterator[Table | Reader]:
    """A table, or a reader of text. A table in a pipe or a compressed file is copied to disk."""
    name = name_of(file)
    with contextlib.ExitStack() as stack:
        parts: Any
        if isinstance(file, str) and os.path.isdir(file):
            parts = _parts_under(file)
        elif isinstance(file, str) and os.path.isfile(file) and (kind := _kind_of_file(file)):
            parts = [_part(kind, file, name)]
        else:
            reader = stack.enter_context(reading(file))
            if not (kind := _kind_of_start(reader.peek(8))):
                yield reader
                return
            parts = [_part(kind, stack.enter_context(seekable_copy(reader)), name)]
        from .tables import Table

        yield Table(name, parts)


def table_writer(
    kind: str, stream: Any, n_rows: int | None, coded: Mapping[str, np.ndarray]
) -> contextlib.AbstractContextManager[Append]:
    """A column that is named in `coded` is given as indices into the values there."""
    if kind == "npy":
        from . import npy

        return npy.writer(stream, n_rows, coded)
    from . import parquet

    return parquet.writer(stream, coded)
