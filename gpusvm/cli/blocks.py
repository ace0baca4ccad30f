"""The rows of a data file of any kind, as the model of ``predict`` takes them."""

from __future__ import annotations

from collections.abc import Callable, Generator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..backends import is_sparse
from ..backends.protocol import Matrix
from ..formats.files import FormatError, Reader
from ..formats.rows import ParsedRows, data_blocks
from ..models.fitted import FittedModel
from ..models.kernel import KernelModel
from ..models.linear import LinearModel
from ..models.steps import Scaling
from ..models.widths import DISTANCE_POWERS
from .numbering import Numbering, seen_columns
from .options import Options

if TYPE_CHECKING:
    from ..formats.tables import Table

# Sparse rows that a scaler fills in are made dense this many entries at a time.
DENSE_ENTRIES = 1 << 20


class Block(NamedTuple):
    X: Matrix
    true: np.ndarray | None
    labelled: np.ndarray | None = None  # None if all rows are
    factors: np.ndarray | None = None  # on each row's kernel values
    kept: Mapping[str, Any] = {}
    check: Callable[[], None] = lambda: None  # raises for a refused value, and gives its place


def _known_features(
    fitted: FittedModel, rows: ParsedRows, first: int
) -> tuple[ParsedRows, np.ndarray | None]:
    """The entries on the model's features, and the factor of the rest on each row's kernel."""
    model, width, kernel = fitted.model, fitted.width, fitted.kernel_name
    if kernel == "precomputed" and rows.largest_index < width - 1 + first:
        raise rows.error(f"the model needs kernel values up to index {width - 1 + first}", 0)
    known = (rows.indices >= first) & (rows.indices - first < width)
    unknown = ~known & (rows.values != 0)
    if fitted.scalers or not isinstance(model, KernelModel | LinearModel):
        rows.refuse(unknown, f"is beyond the model's {width} features")
    if not (isinstance(model, KernelModel) and kernel in DISTANCE_POWERS and unknown.any()):
        return rows.where(known), None
    # A feature that no vector has adds the same amount to the distance from each of them.
    rest = rows.where(unknown)
    if kernel == "chi2" and rest.values.min() < 0:
        raise FormatError("the chi2 kernel takes no negative values", rows.name)
    terms = np.abs(rest.values).clip(max=1e100) ** DISTANCE_POWERS[model.kernel.name]
    distances = np.bincount(rest.row_numbers(), terms, len(rows))
    return rows.where(known), np.exp(-model.kernel.gamma * distances)


def text_blocks(
    reader: Reader, fitted: FittedModel, options: Options, small: int
) -> Generator[Block]:
    own, given, width = fitted.first_index, options.first_index, fitted.width
    if fitted.kernel_name == "precomputed" and given is None:
        given = own  # index 0 holds a row's serial number
    numbering = Numbering(seen_columns(fitted), own, given, fitted)
    scaling = Scaling(fitted.scalers, np.float64)
    for rows in data_blocks(reader):
        known, factors = _known_features(fitted, rows, first := numbering.first_index(rows))
        X, true = known.to_matrix(first, width, small), rows.leading[:, 0]
        if is_sparse(X) and not scaling.keeps_zeros:
            for start in range(0, len(rows), step := max(1, DENSE_ENTRIES // width)):
                yield Block(scaling(X[start : start + step]), true[start : start + step])
        else:
            yield Block(scaling(X), true, None, factors)
        small -= len(rows) * width  # the limit counts over all blocks


def table_blocks(table: Table, fitted: FittedModel, options: Options) -> Generator[Block]:
    from .columns import TableRows

    rows = TableRows.for_model(
        table, options, fitted.feature_names, fitted.details.get("label_column")
    )
    rows.require_width(fitted.width, is_certain=fitted.n_features is not None)
    scaling = Scaling(fitted.scalers, rows.dtype)
    takes_negative = fitted.kernel_name != "chi2" or bool(scaling.operations)
    for batch in rows.batches():
        kept = dict(zip(rows.selection.kept, batch.kept, strict=True))
        check = partial(batch.check, rows.names, takes_negative)
        yield Block(scaling(batch.X), batch.labels, batch.labelled, None, kept, check)
