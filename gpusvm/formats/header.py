"""The ``key value...`` lines that open LIBSVM and LIBLINEAR models, and the rows that follow."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NoReturn

import numpy as np

from ..models.fitted import FittedModel
from .files import FormatError, Reader
from .rows import MAX_INDEX, ParsedRows, join, quoted, read_blocks

MAX_CLASSES = 4096
INT32 = np.iinfo(np.int32)


class Header:
    def __init__(self, reader: Reader, keys: Collection[str], last: str) -> None:
        self._reader = reader
        self._entries: dict[str, tuple[int, list[str]]] = {}
        key = None
        for line, (first, *words) in reader.words():
            previous, key = key, first
            if key == last and not words:
                return
            if previous == "coef":
                continue  # ThunderSVM's line of linear weights, which follow from the vectors
            if key not in keys or key in self._entries:
                cause = "occurs twice" if key in keys else f"is not a key, and precedes {last!r}"
                raise FormatError(f"{quoted(key.encode())} {cause}", reader.name, line)
            self._entries[key] = line, words
        raise FormatError(f"the file ends before the line {last!r}: it is cut short", reader.name)

    def __contains__(self, key: str) -> bool:
        return key in self._entries

    def refuse(self, key: str, cause: str) -> NoReturn:
        line = self._entries[key][0] if key in self else None
        raise FormatError(f"{key} {cause}", self._reader.name, line)

    def _words(self, key: str, count: int) -> list[str]:
        if key not in self:
            self.refuse(key, "is missing from the header")
        words = self._entries[key][1]
        if len(words) != count:
            self.refuse(key, f"has {len(words)} values, but this model needs {count}")
        return words

    def choice(self, key: str, names: Collection[str]) -> str:
        (word,) = self._words(key, 1)
        for name in names:
            if name.lower() == word.lower():  # SVM.NET writes capitals
                return name
        self.refuse(key, f"is {quoted(word.encode())}, not one of {', '.join(names)}")

    def numbers(self, key: str, count: int, may_be_infinite: bool = False) -> np.ndarray:
        words = self._words(key, count)
        try:
            numbers = np.array(words, dtype=np.float64)
        except ValueError:
            self.refuse(key, f"must hold numbers, not {quoted(' '.join(words).encode())}")
        if (np.isnan(numbers) if may_be_infinite else ~np.isfinite(numbers)).any():
            self.refuse(key, "is not finite")
        return numbers

    def number(self, key: str) -> float:
        return float(self.numbers(key, 1)[0])

    def integers(self, key: str, count: int, low: int = 0, high: int = MAX_INDEX) -> np.ndarray:
        numbers = self.numbers(key, count)
        bad = numbers[(numbers != numbers.round()) | (numbers < low) | (numbers > high)]
        if len(bad):
            self.refuse(key, f"is {bad[0]:.15g}, not a whole number from {low} to {high}")
        return numbers.astype(np.int64)

    def integer(self, key: str, low: int = 0, high: int = MAX_INDEX) -> int:
        return int(self.integers(key, 1, low, high)[0])

    def classes(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The labels ascending, and the place among them of each label as listed."""
        labels = self.integers("label", count, INT32.min, INT32.max)
        classes, order = np.unique(labels, return_inverse=True)
        if len(classes) != count:
            self.refuse("label", "lists a class twice")
        return classes, order

    def body(self, key: str, n_rows: int, n_leading: int, only_leading: bool = False) -> ParsedRows:
        """The rest of the file, which the value of `key` says has `n_rows` rows."""
        noun = "weight" if only_leading else "coefficient"
        start, blocks, found = f"{n_leading} {noun}{'' if n_leading == 1 else 's'}", [], 0
        for rows in read_blocks(self._reader, n_leading, start=start):
            blocks.append(rows)
            if (found := found + len(rows)) > n_rows:
                self.refuse(key, f"calls for {n_rows} rows, but the file has more")
        if found < n_rows:
            self.refuse(key, f"calls for {n_rows} rows, but the file ends after {found}")
        rows = join(blocks, n_leading)
        if (end := self._reader.open_end) and not _is_whole(end, rows, only_leading):
            message = (
                f"the file ends at {quoted(end.split()[-1])} with no line break, so it may be cut "
                "short; if it is whole, add a line break"
            )
            raise rows.error(message, -1)
        return rows


def _is_whole(line: bytes, rows: ParsedRows, only_leading: bool) -> bool:
    """Whether a last line with no line break is plainly complete, rather than cut short."""
    if b"#" in line:
        return True
    others, last = np.split(rows.indices, rows.indptr[-2:-1])
    reaches_highest = len(rows) > 1 and last.max(initial=-1) >= others.max(initial=-1)
    return line[-1:].isspace() and (only_leading or reaches_highest)


def header_text(entries: dict[str, Any], last: str) -> bytes:
    """Entries that are None are left out. Numbers read back exactly."""
    lines = []
    for key, value in entries.items():
        if value is not None:
            words = (str(item).removesuffix(".0") for item in np.ravel(value).tolist())
            lines.append(" ".join([key, *words]))
    return "\n".join([*lines, last, ""]).encode()


def cannot_hold(format_name: str, what: str, way_out: str = "format='native'") -> ValueError:
    return ValueError(f"The {format_name} format cannot hold {what}. Use {way_out}.")


def whole_labels(fitted: FittedModel, format_name: str) -> np.ndarray:
    """The classes as the C ints that both tools read."""
    assert fitted.classes is not None
    for label in fitted.classes.tolist():
        if isinstance(label, str | bytes):
            raise cannot_hold(format_name, f"string labels, such as {label!r}")
        in_range = isinstance(label, int | float) and INT32.min <= label <= INT32.max
        if not in_range or label != int(label):
            raise cannot_hold(format_name, f"the label {label!r}, which is not a 32-bit integer")
    if len(set(fitted.classes.tolist())) < len(fitted.classes):
        raise cannot_hold(format_name, "two classes with the same label")
    return fitted.classes.astype(np.int64)
