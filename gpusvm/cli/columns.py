"""Decides which columns of a .npy or Parquet file are its features and its labels."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Generator, Iterator, Sequence
from typing import Self

import numpy as np

from ..backends import cpu_backend, require_memory
from ..formats.data_files import opening_data
from ..formats.files import FormatError, Reader
from ..formats.tables import Batch, Selection, Table, listed, with_labels
from .options import Options, UsageError, source, warn

LABEL_NAMES = "label", "labels", "target"
# What pandas, Dask and a detour through CSV call an index, and what people call a key.
INDEX_NAME = re.compile(r"__index_level_\d+__|__null_dask_index__|Unnamed: 0(\.\d+)?")
KEY_NAME = re.compile(r"(?i:(.*[_ .-])?(id|uuid)|index|idx|level_0)|.*[a-z]I[dD]")
KEY_SAMPLE_ROWS = 10_000


def _named(table: Table, word: str, flag: str) -> list[str]:
    """The columns that a name, a position or a slice of positions stands for."""
    names = list(table.columns)
    if word in table.columns:
        return [word]
    if re.fullmatch(r"-?\d+", word) and -len(names) <= int(word) < len(names):
        return [names[int(word)]]
    if ends := re.fullmatch(r"(-?\d+)?:(-?\d+)?", word):
        return names[int(ends[1] or 0) : int(ends[2] or len(names))]
    present = f"its columns are {listed(names)}" if table.has_names else f"it has {len(names)}"
    raise FormatError(f"it has no column {word!r} for {flag}; {present}", table.name)


def _all_named(table: Table, texts: Sequence[str] | None, flag: str) -> list[str]:
    words = (
        w for text in texts or () for w in ([text] if text in table.columns else text.split(","))
    )
    return [name for word in words for name in _named(table, word.strip(), flag)]


def _label(table: Table, word: str | None, likely: Sequence[str]) -> str | None:
    """The column that --label names, or else the only one among `likely`."""
    if word is None:
        return likely[0] if len(likely) == 1 else None
    if len(found := _named(table, word, "--label")) != 1:
        raise UsageError(f"--label takes one column, but {word} has {len(found)}")
    return found[0]


@contextlib.contextmanager
def _label_file(options: Options) -> Iterator[tuple[Table, str]]:
    """The table of --label-file, and its column of labels."""
    with opening_data(source(options.label_file)) as table:
        if isinstance(table, Reader):
            raise FormatError("a label file must be .npy or Parquet", table.name)
        plain = [name for name, column in table.columns.items() if not column.is_index]
        likely = [name for name in plain if name.lower() in LABEL_NAMES] or plain
        if (label := _label(table, options.label, likely)) is None:
            cause = "the command takes one label a row, so add --label with one of its columns"
            raise FormatError(f"{cause}, {listed(likely)}", table.name)
        yield table, label


def _name_in_label_file(options: Options) -> str | None:
    """Data that has a column of this name has a copy of its labels."""
    path = options.label_file
    if path is None or not (os.path.isfile(path) or os.path.isdir(path)):  # a pipe reads only once
        return options.label
    with _label_file(options) as (table, label):
        return label if table.has_names else None


def _is_key(table: Table, name: str) -> bool:
    """Whether a column is named as a key is, and its first values are all different."""
    column = table.columns[name]
    if not KEY_NAME.fullmatch(name) or not column.is_scalar:
        return False
    with contextlib.closing(table.batches(Selection(label=name), KEY_SAMPLE_ROWS)) as batches:
        values = next(batches).labels
    assert values is not None
    is_whole = values.dtype.kind in "iuU" or (values.dtype.kind == "f" and not (values % 1).any())
    return is_whole and len(set(values.tolist())) == len(values)


class TableRows:
    """The chosen columns of a table. `names` has one for each feature."""

    def __init__(self, table: Table, options: Options, selection: Selection) -> None:
        self.table, self.selection, self._options = table, selection, options
        if vars(options).get("first_index") is not None:
            raise UsageError("--zero-based and --one-based are for LIBSVM text, not for tables")
        if not selection.features:
            raise FormatError("no column is left to be a feature", table.name)
        self.dtype = table.feature_dtype(selection.features)
        self.names = table.feature_names(selection.features)

    @classmethod
    def by_position(
        cls, table: Table, options: Options, label: str | None, kept: Sequence[str] = ()
    ) -> Self:
        """The features are those of --columns, or else all that have no other role."""
        others = {label, *_all_named(table, options.drop, "--drop")}
        if table.has_names and options.label_file:
            others.add(_name_in_label_file(options))
        if options.columns:
            chosen = dict.fromkeys(_all_named(table, options.columns, "--columns"))
            features = [name for name in chosen if name not in others]
        else:
            features = [
                name
                for name, column in table.columns.items()
                if not (name in others or column.is_index or INDEX_NAME.fullmatch(name))
            ]
            if keys := [name for name in features if table.has_names and _is_key(table, name)]:
                if not set(keys) <= set(kept):
                    warn(f"left out {listed(keys)} as identifying rows; --columns overrules that")
                features = [name for name in features if name not in keys]
        return cls(table, options, Selection(features, label, kept))

    @classmethod
    def for_training(cls, table: Table, options: Options, needs_labels: bool) -> Self:
        dropped = _all_named(table, options.drop, "--drop")
        likely = [
            name for name in table.columns if name.lower() in LABEL_NAMES and name not in dropped
        ]
        in_file = options.label_file is None
        label = _label(table, options.label if in_file else None, likely)
        if label is None and in_file and (needs_labels or likely):
            cure = "a position, such as --label 0 or --label -1"
            if table.has_names:
                cure = f"one of {listed(likely or table.columns)}"
            cause = f"which column holds the labels? Add --label with {cure}, or --label-file"
            raise FormatError(cause, table.name)
        return cls.by_position(table, options, label)

    @classmethod
    def for_model(
        cls, table: Table, options: Options, names: Sequence[str] | None, trained_label: object
    ) -> Self:
        """`names` are the model's features, and `trained_label` the column of its labels."""
        likely = [name for name in table.columns if name == trained_label] or [
            name for name in table.columns if name.lower() in LABEL_NAMES
        ]
        dropped = _all_named(table, options.drop, "--drop")
        likely = [
            x for x in likely if table.columns[x].is_scalar and x not in (*dropped, *(names or ()))
        ]
        label = _label(table, None if options.label_file else options.label, likely)
        kept = list(dict.fromkeys(_all_named(table, vars(options).get("keep"), "--keep")))
        if names is None or not table.has_names:
            return cls.by_position(table, options, label, kept)
        if options.columns:
            rows = cls.by_position(table, options, label, kept)
            if rows.names != list(names) and set(rows.names) == set(names):
                cause = "--columns would pass the model's own features in another order"
                raise UsageError(f"{cause}; drop it, and they are matched by name")
            return rows
        owners = (
            name if name in table.columns else re.sub(r"\[\d+\]$", "", name) for name in names
        )
        features = list(dict.fromkeys(owners))
        if missing := [name for name in features if name not in table.columns]:
            cause = f"it lacks the model's {listed(missing)}"
            if others := [name for name in table.columns if name not in (*features, label)]:
                cause += f". Its other columns are {listed(others)}; if the features have new "
                cause += "names, list them all in the model's order with --columns"
            raise FormatError(cause, table.name)
        if clash := [name for name in dropped if name in features]:
            raise UsageError(f"--drop names {listed(clash)}, which the model needs")
        rows = cls(table, options, Selection(features, label, kept))
        if rows.names != list(names):
            odd = min(set(rows.names) ^ set(names) or names).rpartition("[")[0] or features[0]
            sizes = f"{len(rows.names)} features, but the model has {len(names)}"
            raise FormatError(f"the lists in column {odd!r} give it {sizes}", table.name)
        return rows

    def require_width(self, width: int, is_certain: bool, owner: str = "model has") -> None:
        """Unless `is_certain`, the model's file states only the last feature that it uses."""
        if (found := len(self.names)) == width:
            return
        columns = f" ({listed(self.selection.features)})" if self.table.has_names else ""
        cause = f"it has {found} feature{'s' * (found != 1)}{columns}, but the {owner} {width}"
        if found == 1 and not self.table.has_names:
            cause += "; a 1-D array is read as one column, so save a single row as x[None]"
        elif found > width:
            cause += "; name the labels with --label, and other columns with --drop"
        elif self.table.has_names:
            cause += "; list the features with --columns"
        if not is_certain:
            cause += f". If the rows only {'end in more' if found > width else 'lack the last'} "
            cause += f"features, add --features {found}"
        raise FormatError(cause, self.table.name)

    def batches(self) -> Generator[Batch]:
        table, path = self.table, self._options.label_file
        if path is None:
            yield from table.batches(self.selection)
            return
        own = Selection(self.selection.features, None, self.selection.kept)
        with _label_file(self._options) as (other, label):
            if other.n_rows != table.n_rows:
                sizes = f"{other.n_rows:,} labels, but {table.name} has {table.n_rows:,} rows"
                raise FormatError(f"it has {sizes}", other.name)
            yield from with_labels(table.batches(own), other.batches(Selection(label=label)))

    def whole(self, takes_negative: bool) -> tuple[np.ndarray, np.ndarray | None]:
        """All rows and their labels, checked for training."""
        shape = self.table.n_rows, len(self.names)
        what, way_out = f"The {self.dtype} matrix of shape {shape}", "Train on fewer rows."
        require_memory(cpu_backend(), shape[0] * shape[1] * self.dtype.itemsize, what, way_out)
        X, labels, start = np.empty(shape, self.dtype), [], 0
        for batch in self.batches():
            batch.check(self.names, takes_negative)
            X[start : (start := start + len(batch))] = batch.X
            if batch.labelled is not None:
                raise batch.error("the label is null or NaN; drop the row", batch.labelled.argmin())
            if batch.labels is not None:
                if batch.labels.dtype.kind == "f" and (bad := np.isinf(batch.labels)).any():
                    raise batch.error("the label is infinite; drop the row", bad.argmax())
                labels.append(batch.labels)
        return X, np.concatenate(labels) if labels else None
