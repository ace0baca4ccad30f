"""The native file's outer layer: a JSON document and its arrays. docs/formats.md has the layout."""

from __future__ import annotations

import json
import math
import struct
import zlib
from typing import Any

import numpy as np

from .files import FormatError, Reader

MAGIC = b"\x89GPUSVM\n"
VERSION = 2
PREAMBLE = struct.Struct("<8sIIQQ")  # magic, version, checksum, bytes of JSON, bytes of arrays
ALIGNMENT = 64
MAX_JSON_BYTES = 1 << 28
# From the narrowest. An array is stored in the first that holds every entry exactly.
STORED_TYPES = ("uint8", "int8", "uint16", "int32", "float32")
TYPES = {
    name: np.dtype(name).newbyteorder("<") for name in ("bool", *STORED_TYPES, "int64", "float64")
}


def _narrowest(array: np.ndarray) -> np.ndarray:
    sample = array.ravel()[:64]
    for name in STORED_TYPES:
        if TYPES[name].itemsize >= array.itemsize:
            break
        with np.errstate(all="ignore"):
            fits = (sample.astype(name) == sample).all()
            if fits and ((narrow := array.astype(name)) == array).all():
                return narrow
    return array


def write(document: dict[str, Any], stream: Any) -> None:
    """Write a document of JSON values and NumPy arrays."""
    blocks: list[Any] = []
    size = 0

    def describe(array: np.ndarray) -> dict[str, Any]:
        nonlocal size
        stored = _narrowest(array)
        entry = {"type": array.dtype.name, "stored": stored.dtype.name, "shape": array.shape}
        data = np.ascontiguousarray(stored, TYPES[stored.dtype.name]).ravel().view(np.uint8).data
        blocks.extend([data, bytes(-len(data) % ALIGNMENT)])
        offset, size = size, size + len(data) + len(blocks[-1])
        return {"$array": entry | {"offset": offset}}

    text = json.dumps(document, default=describe, allow_nan=False).encode()
    text += b" " * (-(PREAMBLE.size + len(text)) % ALIGNMENT)
    if len(text) > MAX_JSON_BYTES:
        raise ValueError(f"Labels and names take {len(text)} bytes; the limit is {MAX_JSON_BYTES}.")
    checksum = 0
    for block in (text, *blocks):
        checksum = zlib.crc32(block, checksum)
    for block in (PREAMBLE.pack(MAGIC, VERSION, checksum, len(text), size), text, *blocks):
        stream.write(block)


def read(reader: Reader) -> tuple[int, Any]:
    """The format's version, and the document with its arrays in place."""

    def take(size: int) -> bytes:
        data = reader.read_exactly(size)
        if len(data) < size:
            raise FormatError(f"cut short: {size - len(data)} bytes are missing", reader.name)
        return data

    _, version, checksum, text_size, data_size = PREAMBLE.unpack(take(PREAMBLE.size))
    if not 1 <= version <= VERSION:
        message = f"format version {version}, but this release reads 1 to {VERSION}"
        raise FormatError(message + ("; upgrade gpusvm" if version else ""), reader.name)
    if text_size > MAX_JSON_BYTES:
        raise FormatError(f"damaged: it claims a description of {text_size} bytes", reader.name)
    text, data = take(text_size), take(data_size)
    if zlib.crc32(data, zlib.crc32(text)) != checksum:
        raise FormatError("damaged: the checksum does not match", reader.name)
    used = 0

    def resolve(entry: dict[str, Any]) -> Any:
        nonlocal used
        if "$array" not in entry:
            return entry
        wanted, stored = (TYPES[entry["$array"][key]] for key in ("type", "stored"))
        shape, offset = entry["$array"]["shape"], entry["$array"]["offset"]
        if len(shape) > 2 or not all(type(n) is int and 0 <= n < 2**40 for n in (*shape, offset)):
            raise ValueError("an array has an impossible shape or offset")
        count = math.prod(shape)
        # Arrays may not overlap, or a small file could claim any amount of memory.
        if offset < used or (used := offset + count * stored.itemsize) > len(data):
            raise ValueError("an array lies outside its part of the file")
        array = np.frombuffer(data, stored, count, offset)
        with np.errstate(all="raise"):
            return array.astype(wanted.name).reshape(shape)

    try:
        return version, json.loads(text, object_hook=resolve)
    except (ValueError, TypeError, KeyError, RecursionError, FloatingPointError) as error:
        raise FormatError(f"damaged: {error}", reader.name) from error
