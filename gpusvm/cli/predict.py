"""``gpusvm predict``: svm-predict and LIBLINEAR's predict, a block of the file at a time."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from ..backends import select_backend
from ..backends.protocol import Backend
from ..formats.data_files import opening_data
from ..formats.files import Reader
from ..formats.models import read_model
from ..formats.rows import SMALL, SMALL_IN_A_COMMAND
from ..models.fitted import FittedModel, with_n_features
from .answers import Answers, Piece
from .blocks import Block, table_blocks, text_blocks
from .options import (
    DATA_HELP,
    SWITCH,
    Options,
    Parser,
    UsageError,
    check_output_kind,
    is_stream,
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

NOISE_NOTE = (
    "Prob. model for test data: target value = predicted value + z,\n"
    "z: Laplace distribution e^(-|z|/sigma)/(2sigma),sigma="
)


def add_options(parser: Parser) -> None:
    parser.option("-b", "probability", SWITCH, 0, "whether to write probabilities, 0 or 1")
    parser.switch("--decision-values", "decision_values", "write decision values after each label")
    parser.add_numbering("model")
    parser.add_columns(can_keep=True)
    text = "the width of rows, which LIBSVM and LIBLINEAR models do not state"
    parser.option("--features", "features", whole(1), None, text)
    parser.add_common()
    parser.add_argument("test_file", help=DATA_HELP)
    parser.add_argument("model_file", help="native, LIBSVM or LIBLINEAR")
    text = "text, unless it ends in .npy or .parquet; '-' writes standard output"
    parser.add_argument("output_file", help=text)


def _pieces(answers: Answers, block: Block) -> Iterator[Piece]:
    try:
        yield from answers.pieces(block.X, block.factors)
    except ValueError:
        block.check()
        raise


def _score(scores: RunningScores, labels: np.ndarray | None, piece: Piece, block: Block) -> str:
    """Add the rows that have a label. Returns why theirs cannot be compared, if so."""
    predicted: Any = piece.numbers if labels is None else piece.winners
    if block.true is None:
        return ""
    if predicted.size > len(predicted):
        return f"the model has {predicted.shape[1]} outputs, and the command reads one label a row"
    predicted = predicted.ravel() if labels is None else labels[predicted.ravel()]
    true = block.true[piece.rows]
    if block.labelled is not None:
        predicted, true = predicted[block.labelled[piece.rows]], true[block.labelled[piece.rows]]
    if (true.dtype.kind == "U") != (predicted.dtype.kind == "U"):
        return "only one of the model and the file has strings for labels" if len(true) else ""
    scores.add(predicted, true)
    return ""


def _predict(
    data: Table | Reader, fitted: FittedModel, options: Options, backend: Backend, small: int
) -> RunningScores:
    if isinstance(data, Reader):
        refuse_column_options(options)
        blocks, n_rows = text_blocks(data, fitted, options, small), None
        # Parsing takes all cores.
        overlaps = not backend.on_host and os.path.isfile(options.test_file)
    else:
        blocks, n_rows, overlaps = table_blocks(data, fitted, options), data.n_rows, True
    answers = Answers(fitted, options, backend, n_rows)
    scores = RunningScores(fitted.labels is None)
    labels, obstacle = None if fitted.labels is None else plain_labels(fitted.labels), ""

    def finish(piece: Piece, block: Block) -> None:
        nonlocal obstacle
        write(piece, {name: values[piece.rows] for name, values in block.kept.items()})
        obstacle = _score(scores, labels, piece, block) or obstacle

    with output(answers, options.output_file) as write, contextlib.ExitStack() as stack:
        deliver: Callable[..., None] = finish
        if overlaps:
            from .overlap import read_ahead, write_behind

            blocks = stack.enter_context(contextlib.closing(read_ahead(blocks)))
            if not is_stream(options.output_file):
                deliver = stack.enter_context(write_behind(finish))
        for block in blocks:
            for piece in _pieces(answers, block):
                deliver(piece, block)
    if obstacle and not isinstance(data, Reader):  # where labels may be mere placeholders
        warn(f"no score, since {obstacle}")
    return scores


def run(options: Options) -> None:
    refuse_overwrite(options.output_file, options.test_file, options.model_file, options.label_file)
    check_output_kind(options)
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

    with opening_data(source(options.test_file)) as data:
        scores = _predict(data, fitted, options, backend, small)
    if scores.count and fitted.labels is None:
        say(f"Mean squared error = {scores.mean_squared_error:g} (regression)")
        say(f"Squared correlation coefficient = {scores.squared_correlation:g} (regression)")
    elif scores.count:
        note = "" if from_liblinear else " (classification)"
        say(f"Accuracy = {scores.accuracy:g}% ({scores.correct}/{scores.count}){note}")
