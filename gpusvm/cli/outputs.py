"""Writes the answers of ``predict``: as lines of text, or as the columns of .npy or Parquet."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from ..formats.data_files import kind_of_name, table_writer
from ..formats.files import writing
from ..formats.rows import ParsedRows
from .answers import Answers, Piece
from .options import UsageError, sink

# Takes a piece, and the columns that are copied from the data.
Write = Callable[[Piece, Mapping[str, Any]], None]


def plain_labels(labels: np.ndarray) -> np.ndarray:
    """Labels as numbers or fixed-width strings, which need no pickling."""
    return np.array(labels.tolist()) if labels.dtype.kind in "OT" else labels


def _word(label: Any) -> bytes:
    """A string that is not one word is quoted."""
    label = int(label) if isinstance(label, bool) else label  # as in the rows
    is_odd = isinstance(label, str) and (label.split() != [label] or label[0] == '"')
    return (json.dumps(label) if is_odd else str(label)).encode(errors="backslashreplace")


def _lines(answers: Answers, stream: Any) -> Write:
    labels, rule = answers.fitted.labels, answers.fitted.rule
    words = np.array([] if labels is None else list(map(_word, labels.tolist())), object)
    if rule == "one-class" and answers.probability:
        stream.write(b"label normal outlier\n")
    elif rule.startswith("one-vs") and (answers.probability or answers.decision_values):
        stream.write(b" ".join([b"labels", *words[answers.order]]) + b"\n")
    is_numeric = labels is None or (
        labels.dtype.kind in "biuf" and np.abs(labels.astype(float)).max() < 2**53
    )
    digits = 6 if answers.probability and not answers.decision_values else 17

    def write(piece: Piece, _: Mapping[str, Any]) -> None:
        table = piece.numbers
        if labels is not None and is_numeric:
            table = np.column_stack([labels[piece.winners], table])
        if is_numeric:
            text = ParsedRows.of_matrix(table).text(17, digits, trailing_space=False)
        elif table.size:
            lines = ParsedRows.of_matrix(table).text(digits, digits, trailing_space=False)
            pairs = zip(words[piece.winners], lines.splitlines(keepends=True), strict=True)
            text = b"".join(map(b" ".join, pairs))
        else:
            text = b"\n".join(words[piece.winners].tolist()) + b"\n"
        stream.write(text)

    return write


@contextlib.contextmanager
def output(answers: Answers, path: str) -> Iterator[Write]:
    """The name chooses the kind. The file appears only if the block ends without an error."""
    labels, kind = answers.fitted.labels, kind_of_name(path)
    with writing(sink(path)) as stream:
        if kind is None:
            yield _lines(answers, stream)
            return
        names = [] if labels is None else answers.number_names()
        coded = {} if labels is None else {"prediction": plain_labels(labels)}

        def write(piece: Piece, kept: Mapping[str, Any]) -> None:
            own: dict[str, Any]
            if labels is None:
                own = {
                    "prediction": piece.numbers[:, 0]
                    if piece.numbers.shape[1] == 1
                    else piece.numbers
                }
            else:
                own = {
                    "prediction": piece.winners,
                    **dict(zip(names, piece.numbers.T, strict=True)),
                }
            if len(own) <= len(names):
                raise UsageError("the classes' names give two columns one name; write text instead")
            if clash := own.keys() & kept.keys():
                raise UsageError(
                    f"--keep names {min(clash)!r}, which is a column of the output too"
                )
            append({**kept, **own})

        with table_writer(kind, stream, answers.n_rows, coded) as append:
            yield write
