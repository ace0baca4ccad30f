"""``gpusvm predict``: svm-predict and LIBLINEAR's predict, a block of the file at a time."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Generator, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from ..backends import select_backend
from ..backends.protocol import Backend, Matrix
from ..formats.data_files import SUFFIXES, opening_data
from ..formats.files import FormatError, Reader, suffix_of
from ..formats.models import read_model
from ..formats.rows import SMALL, SMALL_IN_A_COMMAND, ParsedRows, data_blocks
from ..models.fitted import FittedModel, with_n_features
from ..models.kernel import KernelModel
from ..models.linear import LinearModel
from ..models.widths import DISTANCE_POWERS
from .answers import Answers, Piece
from .numbering import Numbering, seen_columns
from .options import (
    DATA_HELP,
    SWITCH,
    Options,
    Parser,
    UsageError,
    printer,
    refuse_column_options,
    refuse_overwrite,
    source,
    warn,
    whole,
)
from .outputs import output, plain_labels
from .scores import RunningScores

if TYPE_CHECKING:
    from ..formats.tables import Table

T = TypeVar("T")

NOISE_NOTE = (
    "Prob. model for test data: target value = predicted value + z,\n"
    "z: Laplace distribution e^(-|z|/sigma)/(2sigma),sigma="
)
BLOCKS_AHEAD = 2


def add_options(parser: Parser) -> None:
    parser.option("-b", "probability", SWITCH, 0, "whether to write probabilities, 0 or 1")
    parser.switch("--decision-values", "decision_values", "write decision values after each label")
    parser.add_numbering("model")
    parser.add_columns()
    parser.add_column_list("--keep", "keep", "columns to copy to a Parquet output, such as an id")
    text = "the width of rows, which LIBSVM and LIBLINEAR models do not state"
    parser.option("--features", "features", whole(1), None, text)
    parser.add_common()
    parser.add_argument("test_file", help=DATA_HELP)
    parser.add_argument("model_file", help="native, LIBSVM or LIBLINEAR")
    text = "text, unless it ends in .npy or .parquet; '-' writes standard output"
    parser.add_argument("output_file", help=text)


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
    if not isinstance(model, KernelModel | LinearModel):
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


def _text_blocks(
    reader: Reader, fitted: FittedModel, options: Options, small: int
) -> Generator[Block]:
    own, given, width = fitted.first_index, options.first_index, fitted.width
    if fitted.kernel_name == "precomputed" and given is None:
        given = own  # index 0 holds a row's serial number
    numbering = Numbering(seen_columns(fitted), own, given, fitted)
    for rows in data_blocks(reader):
        known, factors = _known_features(fitted, rows, first := numbering.first_index(rows))
        yield Block(known.to_matrix(first, width, small), rows.leading[:, 0], None, factors)
        small -= len(rows) * width  # the limit counts over all blocks


def _table_blocks(table: Table, fitted: FittedModel, options: Options) -> Generator[Block]:
    from .columns import TableRows

    if options.first_index is not None:
        raise UsageError("--zero-based and --one-based are for LIBSVM text, but this is a table")
    rows = TableRows.for_model(
        table, options, fitted.feature_names, fitted.details.get("label_column")
    )
    rows.require_width(fitted.width, is_certain=fitted.n_features is not None)
    for batch in rows.batches():
        kept = dict(zip(rows.selection.kept, batch.kept, strict=True))
        check = partial(batch.check, rows.names, takes_negative=fitted.kernel_name != "chi2")
        yield Block(batch.X, batch.labels, batch.labelled, None, kept, check)


def _read_ahead(blocks: Generator[T]) -> Generator[T]:
    """The same blocks, which another thread reads while the caller works on an earlier one."""
    from concurrent.futures import ThreadPoolExecutor

    thread = ThreadPoolExecutor(1, "gpusvm-reader")
    try:
        coming = [thread.submit(next, blocks, None) for _ in range(BLOCKS_AHEAD)]
        while (block := coming.pop(0).result()) is not None:
            coming.append(thread.submit(next, blocks, None))
            yield block
    finally:
        thread.shutdown(cancel_futures=True)
        blocks.close()


def _pieces(answers: Answers, block: Block) -> Iterator[Piece]:
    try:
        yield from answers.pieces(block.X, block.factors)
    except ValueError:
        block.check()
        raise


def _score(scores: RunningScores, labels: np.ndarray | None, piece: Piece, block: Block) -> bool:
    """Add the rows that have a label. False if theirs and the model's cannot be compared."""
    predicted: Any = piece.numbers if labels is None else piece.winners
    if block.true is None or predicted.size > len(predicted):  # a file has one label a row
        return True
    predicted = predicted.ravel() if labels is None else labels[predicted.ravel()]
    true = block.true[piece.rows]
    if block.labelled is not None:
        predicted, true = predicted[block.labelled[piece.rows]], true[block.labelled[piece.rows]]
    if (true.dtype.kind == "U") != (predicted.dtype.kind == "U"):
        return not len(true)
    scores.add(predicted, true)
    return True


def _predict(fitted: FittedModel, options: Options, backend: Backend, small: int) -> RunningScores:
    kind, scores = (
        SUFFIXES.get(suffix_of(options.output_file)),
        RunningScores(fitted.labels is None),
    )
    if options.keep and kind != "parquet":
        raise UsageError("--keep needs an output file whose name ends in .parquet")
    labels, compared = None if fitted.labels is None else plain_labels(fitted.labels), True
    with contextlib.ExitStack() as stack:
        data = stack.enter_context(opening_data(source(options.test_file)))
        if isinstance(data, Reader):
            refuse_column_options(options)
            blocks, n_rows = _text_blocks(data, fitted, options, small), None
            # The parser takes all cores itself, and a thread that waits on a pipe cannot be ended.
            overlaps = not backend.on_host and os.path.isfile(options.test_file)
        else:
            blocks, n_rows, overlaps = _table_blocks(data, fitted, options), data.n_rows, True
        answers = Answers(fitted, options, backend, n_rows)
        write = stack.enter_context(output(answers, options.output_file, kind))
        for block in stack.enter_context(
            contextlib.closing(_read_ahead(blocks) if overlaps else blocks)
        ):
            for piece in _pieces(answers, block):
                write(piece, {name: values[piece.rows] for name, values in block.kept.items()})
                compared &= _score(scores, labels, piece, block)
    if not (compared or isinstance(data, Reader)):
        warn("no score: of the model's labels and the file's, only one kind are strings")
    return scores


def run(options: Options) -> None:
    refuse_overwrite(options.output_file, options.test_file, options.model_file, options.label_file)
    backend = select_backend(options.device)
    small = SMALL_IN_A_COMMAND if backend.on_host else SMALL
    fitted, format_name = read_model(options.model_file, small)
    if options.features:
        fitted = with_n_features(fitted, options.features, may_cut=True)
    say, from_liblinear = printer(options, options.output_file), format_name == "liblinear"
    calibrated = fitted.has_probabilities or fitted.noise_scale is not None
    if options.probability and not calibrated:
        advice = "train-linear -s 0, 6 or 7" if from_liblinear else "train -b 1"
        raise UsageError(f"{options.model_file} has no probability estimates; {advice} gives them")
    if calibrated and not options.probability and not from_liblinear:
        say("Model supports probability estimates, but disabled in prediction.")
    if options.probability and fitted.noise_scale is not None:
        say(f"{NOISE_NOTE}{fitted.noise_scale:g}")

    scores = _predict(fitted, options, backend, small)
    if scores.count and fitted.labels is None:
        say(f"Mean squared error = {scores.mean_squared_error:g} (regression)")
        say(f"Squared correlation coefficient = {scores.squared_correlation:g} (regression)")
    elif scores.count:
        note = "" if from_liblinear else " (classification)"
        say(f"Accuracy = {scores.accuracy:g}% ({scores.correct}/{scores.count}){note}")
