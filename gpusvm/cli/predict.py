"""``gpusvm predict``: svm-predict and LIBLINEAR's predict, a block of the file at a time."""

from __future__ import annotations

import json
from typing import Any

import numpy as np

from ..backends import select_backend
from ..backends.protocol import Array, Backend
from ..formats.files import FormatError, reading, writing
from ..formats.models import read_model
from ..formats.rows import SMALL, SMALL_IN_A_COMMAND, ParsedRows, data_blocks
from ..inputs.matrix import InputMatrix
from ..models.fitted import FittedModel
from ..models.kernel import KernelModel, reordered_pairs
from ..models.linear import LinearModel
from ..models.one_vs_rest import BestClass
from ..models.widths import DISTANCE_POWERS
from .numbering import Numbering, seen_columns
from .options import SWITCH, Options, Parser, UsageError, printer, refuse_overwrite, sink, source
from .scores import RunningScores

NOISE_NOTE = (
    "Prob. model for test data: target value = predicted value + z,\n"
    "z: Laplace distribution e^(-|z|/sigma)/(2sigma),sigma="
)
# A block's output is made in pieces of this many numbers, to bound memory with many classes.
PIECE_NUMBERS = 1 << 21


def add_options(parser: Parser) -> None:
    parser.option("-b", "probability", SWITCH, 0, "whether to write probabilities, 0 or 1")
    parser.switch("--decision-values", "decision_values", "write decision values after each label")
    parser.add_numbering("model")
    parser.add_common()
    parser.add_argument("test_file", help="'-' reads standard input")
    parser.add_argument("model_file", help="native, LIBSVM or LIBLINEAR")
    parser.add_argument("output_file", help="'-' writes standard output")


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


class Output:
    """Writes a line for each row: the prediction, and the numbers that the options add."""

    def __init__(self, fitted: FittedModel, options: Options, stream: Any) -> None:
        self.fitted, self.stream, self.scores = fitted, stream, RunningScores()
        labels, is_one_class = fitted.labels, fitted.rule == "one-class"
        self.probability = bool(options.probability) and labels is not None
        self.decision_values = options.decision_values and labels is not None
        if labels is None or fitted.rule == "multilabel":
            return
        self.order = order = np.array([1, 0]) if is_one_class else fitted.listed_order
        if fitted.rule == "one-vs-one":
            self.outputs, self.signs = reordered_pairs(order)
        elif len(order) == 2:
            self.outputs, self.signs = np.zeros(1, int), np.array([2.0 * order[0] - 1])
        else:
            self.outputs, self.signs = order, np.ones(len(order))
        self.names = list(map(_word, labels.tolist()))
        if is_one_class and self.probability:
            stream.write(b"label normal outlier\n")
        elif not is_one_class and (self.probability or self.decision_values):
            stream.write(b" ".join([b"labels", *(self.names[i] for i in order)]) + b"\n")

    def _table(self, values: Array, backend: Backend) -> Array:
        """Each label's index, and then the further numbers."""
        xp, fitted = backend.xp, self.fitted
        winners, parts = fitted.winners(values, backend), []
        if fitted.rule == "multilabel":  # a 0 or 1 for each label
            parts = [fitted.probabilities(values, backend)] if self.probability else []
            parts += [values] if self.decision_values else []
            return xp.concat([xp.astype(winners, values.dtype), *parts], axis=1)
        if self.probability:
            probabilities = fitted.probabilities(values, backend)
            parts.append(xp.take(probabilities, backend.asarray(self.order), axis=1))
            if len(self.order) > 1 and (fitted.platt is not None or fitted.sigmoids is not None):
                # With -b 1, svm-predict gives the likeliest class rather than the vote's winner.
                winners = BestClass(self.order)(probabilities, backend)
        if self.decision_values:
            picked = xp.take(values, backend.asarray(self.outputs), axis=1)
            parts.append(picked * backend.asarray(self.signs))
        return xp.concat([xp.astype(winners, values.dtype)[:, None], *parts], axis=1)

    def write(self, X: InputMatrix, factors: np.ndarray | None, true: np.ndarray) -> None:
        model: Any = self.fitted.model
        labels, backend = self.fitted.labels, X.backend
        step = max(1, PIECE_NUMBERS // (self.fitted.width_per_row + 3))
        for start, chunk in X.chunks(step):
            values, part = model.values(chunk, backend), slice(start, start + step)
            if factors is not None:
                share = backend.asarray(factors[part, None])
                values = share * values + (1 - share) * backend.asarray(model.intercept)
            table = backend.to_host(values if labels is None else self._table(values, backend))
            self._write_table(table, true[part])

    def _write_table(self, table: np.ndarray, true: np.ndarray) -> None:
        labels, is_numeric = None if self.fitted.rule == "multilabel" else self.fitted.labels, True
        if labels is not None:
            winners = table[:, 0].astype(np.intp)
            is_numeric = labels.dtype.kind in "biuf" and np.abs(labels.astype(float)).max() < 2**53
            table[:, 0] = labels[winners] if is_numeric else 0
        digits = 6 if self.probability and not self.decision_values else 17
        text = ParsedRows.of_matrix(table).text(17, digits, trailing_space=False)
        if not is_numeric:
            lines = zip(winners, text.splitlines(keepends=True), strict=True)
            text = b"".join(self.names[winner] + line[1:] for winner, line in lines)
        elif labels is not None or table.shape[1] == 1:
            self.scores.add(table[:, 0], true)
        self.stream.write(text)


def _word(label: Any) -> bytes:
    """A string that is not one word is quoted."""
    is_odd = isinstance(label, str) and (label.split() != [label] or label[0] == '"')
    return (json.dumps(label) if is_odd else str(label)).encode(errors="backslashreplace")


def run(options: Options) -> None:
    refuse_overwrite(options.output_file, options.test_file, options.model_file)
    backend = select_backend(options.device)
    small = SMALL_IN_A_COMMAND if backend.on_host else SMALL
    fitted, format_name = read_model(options.model_file, small)
    say, from_liblinear = printer(options, options.output_file), format_name == "liblinear"
    calibrated = fitted.has_probabilities or fitted.noise_scale is not None
    if options.probability and not calibrated:
        advice = "train-linear -s 0, 6 or 7" if from_liblinear else "train -b 1"
        raise UsageError(f"{options.model_file} has no probability estimates; {advice} gives them")
    if calibrated and not options.probability and not from_liblinear:
        say("Model supports probability estimates, but disabled in prediction.")
    if options.probability and fitted.noise_scale is not None:
        say(f"{NOISE_NOTE}{fitted.noise_scale:g}")

    own, given, width = fitted.first_index, options.first_index, fitted.width
    if fitted.kernel_name == "precomputed" and given is None:
        given = own  # index 0 holds a row's serial number
    numbering = Numbering(seen_columns(fitted), own, given, fitted)
    checked_kernel = "chi2" if fitted.kernel_name == "chi2" else None  # it takes no negative values
    with reading(source(options.test_file)) as reader, writing(sink(options.output_file)) as stream:
        output = Output(fitted, options, stream)
        for rows in data_blocks(reader):
            known, factors = _known_features(fitted, rows, first := numbering.first_index(rows))
            X = known.to_matrix(first, width, small)
            small -= len(rows) * width  # the limit counts over all blocks
            with backend.activated():
                inputs = InputMatrix(X, kernel=checked_kernel, backend=backend)
                output.write(inputs, factors, rows.leading[:, 0])
    scores = output.scores
    if scores.count and fitted.labels is None:
        say(f"Mean squared error = {scores.mean_squared_error:g} (regression)")
        say(f"Squared correlation coefficient = {scores.squared_correlation:g} (regression)")
    elif scores.count:
        note = "" if from_liblinear else " (classification)"
        say(f"Accuracy = {scores.accuracy:g}% ({scores.correct}/{scores.count}){note}")
