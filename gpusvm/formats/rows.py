"""Rows of the form ``number... index:value...``: LIBSVM data, and the bodies of model files."""

from __future__ import annotations

import operator
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from ..backends import native
from .files import File, FormatError, Reader, reading, suffix_of

MAX_INDEX = 2**31 - 2  # kMaxIndex in kernels/text/parse.h
MAX_LINE_BYTES = 1 << 28
BLOCK_BYTES = 1 << 22
TAIL_BYTES = 100
# A matrix of up to this many entries is dense, however few are stored. The command allows more,
# because filling and reading that many takes less time than importing SciPy.
SMALL, SMALL_IN_A_COMMAND = 1 << 16, 1 << 23

CAUSES = {
    "leading": "{token} is not a number, but a row starts with {start}",
    "short": "the row ends before it has {start}",
    "pair": "expected index:value, with a whole index from 0, but found {token}",
    "value": "the value in {token} is not a number",
    "not finite": "{token} is not finite; remove or impute missing and infinite values",
    "index": f"the index in {{token}} is above the limit of {MAX_INDEX}",
    "repeat": "index {index} occurs twice in the row",
}
SIGNATURES = {
    b"\x1f\x8b": "this is gzip data; give it a name that ends in .gz, or decompress it",
    b"BZh": "this is bzip2 data; give it a name that ends in .bz2, or decompress it",
    b"\xfd7zXZ": "this is xz data; decompress it first",
    b"PK\x03\x04": "this is a zip archive, a .npz file or a spreadsheet; unpack or convert it",
    b"\x93NUMPY": "this is a .npy data file, not LIBSVM text",
    b"PAR1": "this is a Parquet data file, not LIBSVM text",
    b"ARROW1": "this is a Feather file; convert it with pandas.read_feather(...).to_parquet(...)",
    b"\x89HDF": "this is an HDF5 file; save its rows as .npy or Parquet",
    b"\xff\xfe": "this is UTF-16 text; save it as UTF-8 or ASCII",
    b"\xfe\xff": "this is UTF-16 text; save it as UTF-8 or ASCII",
    b"\x89GPUSVM\n": "this is a model file, but a data file belongs here",
    b"SVM-light Version": "this is an SVMlight model, which gpusvm does not read; train it again",
    b"SVM-multiclass Version": "this is a model of SVMlight's SVM-multiclass; train it again",
    b"\x80": "this looks like a pickle, which gpusvm never reads",
}


@dataclass(frozen=True)
class ParsedRows:
    """Compressed sparse rows, with sorted indices numbered as in the file."""

    leading: np.ndarray  # (rows, count): the label, or a support vector's coefficients
    indptr: np.ndarray
    indices: np.ndarray
    values: np.ndarray
    lines: np.ndarray | None = None  # where each row was read
    name: str | None = None  # of the file

    def __len__(self) -> int:
        return len(self.leading)

    @property
    def largest_index(self) -> int:
        return int(self.indices.max(initial=0))

    @property
    def first_index(self) -> int:
        """The index of the first feature: 0 if it occurs, and otherwise 1."""
        return int(self.indices.min(initial=1))

    def row_numbers(self) -> np.ndarray:
        """The row of each entry."""
        return np.repeat(np.arange(len(self)), np.diff(self.indptr))

    def error(self, message: str, row: Any) -> FormatError:
        return FormatError(message, self.name, None if self.lines is None else self.lines[row])

    def row_of(self, entry: Any) -> Any:
        return np.searchsorted(self.indptr, entry, side="right") - 1

    def refuse(self, bad: np.ndarray, cause: str) -> None:
        """Raise for the first entry that is marked as `bad`, if any."""
        if bad.any():
            entry = bad.argmax()
            raise self.error(f"index {self.indices[entry]} {cause}", self.row_of(entry))

    def where(self, keep: np.ndarray) -> ParsedRows:
        """The same rows with only the entries marked in `keep`."""
        if keep.all():
            return self
        indptr = np.concatenate([[0], np.cumsum(keep)])[self.indptr]
        return replace(self, indptr=indptr, indices=self.indices[keep], values=self.values[keep])

    def places_in(self, known: np.ndarray) -> np.ndarray:
        """Each entry's position among the sorted `known` indices, or -1."""
        size = max(self.largest_index, int(known.max(initial=0))) + 1
        if size <= 8 * len(self.indices):
            table = np.full(size, -1, np.int32)
            table[known] = np.arange(len(known))
            return table[self.indices]
        places = np.searchsorted(known, self.indices)
        is_known = np.append(known, np.int32(-1))[places] == self.indices
        return np.where(is_known, places, -1).astype(np.int32)

    def to_csr(self, first_index: int, n_features: int) -> Any:
        from scipy.sparse import csr_matrix

        arrays = self.values, self.indices - np.int32(first_index), self.indptr
        return csr_matrix(arrays, shape=(len(self), n_features))

    def to_matrix(self, first_index: int, n_features: int, small: int = SMALL) -> Any:
        """Dense where that takes little more memory, or at most `small` entries; otherwise CSR."""
        if len(self.values) == len(self) * n_features:
            return self.values.reshape(len(self), n_features)
        if len(self) * n_features > max(4 * len(self.values), small):
            return self.to_csr(first_index, n_features)
        X = np.zeros((len(self), n_features))
        starts = np.arange(len(self)) * n_features - first_index
        X.ravel()[np.repeat(starts, np.diff(self.indptr)) + self.indices] = self.values
        return X

    @classmethod
    def of_matrix(cls, leading: np.ndarray, X: Any = None, first_index: int = 1) -> ParsedRows:
        """The non-zero entries of a host matrix, dense or CSR, after the leading numbers."""
        if X is None:
            X = np.empty((len(leading), 0))
        if isinstance(X, np.ndarray):
            stored = X != 0
            indptr = np.concatenate([[0], np.cumsum(stored.sum(axis=1))])
            return cls(leading, indptr, np.nonzero(stored)[1] + first_index, X[stored])
        return cls(leading, X.indptr, X.indices + first_index, X.data).where(X.data != 0)

    def text(self, first_digits: int = 0, digits: int = 0, trailing_space: bool = True) -> bytes:
        """Lines with ``%.{digits}g`` numbers; with 0 digits, the fewest that read back exactly."""
        arrays = self.leading, self.indptr, self.indices, self.values
        dtypes = np.float64, np.int64, np.int32, np.float64
        leading, indptr, indices, values = map(np.ascontiguousarray, arrays, dtypes)
        text_of = native.load("text").format
        return text_of(leading, indptr, indices, values, first_digits, digits, trailing_space)


def distinct(indices: np.ndarray) -> np.ndarray:
    """The feature indices that occur, ascending."""
    if indices.max(initial=0) <= 8 * len(indices):
        return np.flatnonzero(np.bincount(indices)).astype(np.int32)
    # `np.unique` would import `numpy.ma`, which takes as long as a short command.
    ordered = np.sort(indices)
    return ordered[np.diff(ordered, prepend=-1) > 0]


def quoted(token: bytes) -> str:
    return repr(token[:40].decode(errors="replace")) + ("..." if len(token) > 40 else "")


def foreign_content(start: bytes) -> str | None:
    """What a file is, if its first bytes show that it is in another format."""
    for signature, message in SIGNATURES.items():
        if start.startswith(signature):
            return message
    return "this is binary data or UTF-16, not plain text" if b"\0" in start[:200] else None


def _csv_conversion(lines: list[bytes], name: str) -> str:
    """The line of pandas that makes Parquet of a file that starts with these lines."""
    first = next(line for line in lines if line[:1] != b"#").removeprefix(b"\xef\xbb\xbf")
    separator = next((each for each in (b"\t", b";", b",", b"|") if each in first), None)
    name = "data.csv" if name.startswith("<") else name
    arguments, renaming = [repr(name)], ""
    if separator != b",":
        arguments.append(f"sep={separator.decode()!r}" if separator else r"sep=r'\s+'")
        arguments += ["decimal=','"] * any(re.search(rb"\d,\d", line) for line in lines)
    arguments += ["comment='#'"] * lines[0].startswith(b"#")
    cells = [cell.strip() for cell in first.split(separator)]
    numbers = [cell for cell in cells if re.fullmatch(rb"[-+]?[\d.,]+([eE][-+]?\d+)?", cell)]
    # pandas calls the columns of a plain array 0, 1, 2 and so on.
    counts = len(numbers) > 2 and numbers == [b"%d" % i for i in range(len(numbers))]
    if 2 * len(numbers) >= len(cells) and not counts:
        arguments, renaming = [*arguments, "header=None"], ".rename(columns=str)"
    target = re.sub(r"(?i)(\.(csv|tsv|txt|data?))?(\.gz|\.bz2)?$", "", name) + ".parquet"
    return f"pandas.read_csv({', '.join(arguments)}){renaming}.to_parquet({target!r})"


def _explain(
    block: bytes, offset: int, fault: tuple[str, bytes, int], start: str, name: str
) -> str:
    cause, token, index = fault
    line = block.splitlines()[offset].split(b"#")[0][:10_000]
    if foreign := foreign_content(block if offset == 0 else b"") or foreign_content(line):
        return foreign
    if start == "a label":
        if line.lstrip().startswith((b"svm_type", b"solver_type")):
            return "this is a model file, but a data file belongs here"
        has_pairs = b":" in line and suffix_of(name) not in (".csv", ".tsv")
        if not has_pairs and re.search(rb"[,;|]|\S\t+\S|\S[ \t]+\S+[ \t]+\S", line):
            lines = [each for each in block.splitlines()[: offset + 100] if each.strip()]
            kind = "a CSV file" if re.search(rb"[,;]|\S\t", line) else "a table (CSV) or a title"
            return (
                f"{quoted(line)} looks like {kind}, not 'label index:value ...'; "
                f"convert it for the command with {_csv_conversion(lines, name)}"
            )
        if cause == "leading" and re.fullmatch(rb"\d+:.*", token):
            return f"the row has no label before {quoted(token)}; write 0 if it is unknown"
        if cause == "leading" and re.fullmatch(rb"[-+\d.]+(,[-+\d.]+)+", token):
            return f"{quoted(token)} is several labels or has a decimal comma; give one number"
    message = CAUSES[cause].format(token=quoted(token), index=index, start=start)
    return message + ("; use a decimal point and no commas" if b"," in token else "")


def _whole_lines(reader: Reader, block_bytes: int) -> Iterator[bytes | None]:
    """Blocks that end at a line break or the file's end; None for a line beyond the limit."""
    pending: list[bytes] = []
    pending_bytes = 0
    while block := reader.read(block_bytes):
        # A final CR may be half of a CRLF.
        end = block.rfind(b"\n") + 1 or block.rfind(b"\r", 0, -1) + 1
        if end:
            yield b"".join([*pending, block[:end]])
            pending, pending_bytes = [], 0
        pending.append(block[end:])
        pending_bytes += len(block) - end
        if pending_bytes > MAX_LINE_BYTES:
            yield None
    if pending_bytes:
        yield b"".join(pending)


def read_blocks(
    reader: Reader,
    n_leading: int = 1,
    *,
    start: str = "a label",
    block_bytes: int = BLOCK_BYTES,
    finite: bool = True,
) -> Iterator[ParsedRows]:
    """The rest of a file, some rows at a time.

    `start` names the leading numbers in errors. Unless `finite`, those may be NaN or infinite.
    """
    line = reader.line
    for block in _whole_lines(reader, block_bytes):
        if block is None:
            raise FormatError(f"longer than the limit of {MAX_LINE_BYTES} bytes", reader.name, line)
        n_lines, fault, arrays = native.load("text").parse(block, n_leading)
        if fault:
            cause = _explain(block, n_lines, fault, start, reader.name)
            raise FormatError(cause, reader.name, line + n_lines)
        leading, ends, indices, values, lines = arrays
        if finite and (bad := ~np.isfinite(leading)).any():
            message = f"{leading[bad][0]} is not finite, but a row starts with {start}"
            raise FormatError(message, reader.name, line + lines[bad.argmax() // n_leading])
        reader.tail = block[-TAIL_BYTES:]
        if len(lines) and lines[-1] == n_lines:
            reader.open_end = block.splitlines()[-1]
        if len(ends):
            leading, indptr = leading.reshape(len(ends), n_leading), np.concatenate([[0], ends])
            yield ParsedRows(leading, indptr, indices, values, lines + line, reader.name)
        line += n_lines


def join(blocks: Iterable[ParsedRows], n_leading: int = 1) -> ParsedRows:
    parts = list(blocks)
    if len(parts) == 1:
        return parts[0]
    counts = np.concatenate([[0], *(np.diff(part.indptr) for part in parts)])
    return ParsedRows(
        np.concatenate([np.empty((0, n_leading)), *(part.leading for part in parts)]),
        np.cumsum(counts),
        np.concatenate([np.empty(0, np.int32), *(part.indices for part in parts)]),
        np.concatenate([np.empty(0), *(part.values for part in parts)]),
        np.concatenate([np.empty(0, np.int64), *(part.lines for part in parts)]),
        parts[0].name if parts else None,
    )


def data_blocks(reader: Reader, finite: bool = False, **options: Any) -> Iterator[ParsedRows]:
    """`read_blocks` for a data file, which must have a row."""
    rows = None
    for rows in read_blocks(reader, finite=finite, **options):
        yield rows
    if rows is None:
        raise FormatError("the file has no rows", reader.name)


def load_data(
    file: File,
    n_features: int | None = None,
    *,
    zero_based: bool | Literal["auto"] = "auto",
    dtype: Any = np.float64,
) -> tuple[Any, np.ndarray]:
    """Read a data file in LIBSVM's format, ``label index:value ...``.

    Parameters
    ----------
    file : path or file object
        A path that ends in ``.gz`` or ``.bz2`` is decompressed.
    n_features : int, optional
        The number of columns. The default is as many as the file's largest index needs. For a
        test set, give the training set's count, and `zero_based`.
    zero_based : bool or "auto", default="auto"
        Whether the first column has index 0, not 1. "auto" means so if index 0 occurs. It
        refuses a dense file that is one column short of `n_features`, which could be either.
    dtype : {numpy.float64, numpy.float32}, default=numpy.float64
        The type of the entries of X.

    Returns
    -------
    X : scipy.sparse.csr_matrix of shape (n_samples, n_features)
    y : ndarray of shape (n_samples,)
        NaN where the file has ``nan`` for an unknown label.

    Raises
    ------
    ValueError
        If the file is malformed. The message names the file, the line and the cause.

    Examples
    --------
    >>> import io, gpusvm
    >>> X, y = gpusvm.load_data(io.StringIO("+1 1:0.5 3:2\\n-1 2:1\\n"))
    >>> X.toarray().tolist(), y.tolist()
    ([[0.5, 0.0, 2.0], [0.0, 1.0, 0.0]], [1.0, -1.0])
    """
    if zero_based not in ("auto", True, False):
        raise ValueError(f"zero_based={zero_based!r} is not one of True, False and 'auto'.")
    if np.dtype(dtype) not in (np.float32, np.float64):
        raise ValueError(f"dtype={np.dtype(dtype)} is not supported: use float32 or float64.")
    if n_features is not None and not 0 < operator.index(n_features) <= MAX_INDEX + 1:
        raise ValueError(f"n_features={n_features} is not between 1 and {MAX_INDEX + 1}.")
    with reading(file) as reader:
        rows = join(data_blocks(reader))

    first = rows.first_index if zero_based == "auto" else 1 - int(zero_based)
    # Sparse test sets often lack their last feature, so those keep the format's own numbering.
    is_dense = 4 * len(rows.values) >= len(rows) * rows.largest_index > 0
    if zero_based == "auto" and first and is_dense and n_features == rows.largest_index + 1:
        message = (
            f"neither index 0 nor index {n_features} occurs, so the empty one of the {n_features} "
            "columns could be the first or the last; pass zero_based=True or zero_based=False"
        )
        raise FormatError(message, reader.name)
    rows.refuse(rows.indices < first, "cannot occur with zero_based=False")
    if n_features is None:
        n_features = max(rows.largest_index + 1 - first, 1)
    else:
        rows.refuse(rows.indices > n_features - 1 + first, f"is beyond n_features={n_features}")
    if np.dtype(dtype) == np.float32:
        too_large = np.abs(rows.values) > np.finfo(np.float32).max
        rows.refuse(too_large, "has a value too large for float32")
    X = rows.to_csr(first, n_features).astype(dtype, copy=False)
    return X, rows.leading[:, 0]
