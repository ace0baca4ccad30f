"""``gpusvm predict``: svm-predict and LIBLINEAR's predict, a block of the file at a time."""

from __future__ import annotations

import json
from functools import partial
from typing import Any

import numpy as np

from ..backends import select_backend
from ..backends.protocol import Array, Backend, Matrix
from ..formats.files import FormatError, reading, writing
from ..formats.models import read_model
from ..formats.rows import ParsedRows, distinct, read_blocks
from ..inputs.matrix import InputMatrix
from ..models.fitted import FittedModel
from ..models.kernel import KernelModel, reordered_pairs
from ..models.linear import LinearModel
from ..models.one_vs_rest import BestClass
from ..models.widths import DISTANCE_POWERS, resized
from .data import RunningScores, small_matrix
from .numbering import Numbering
from .options import (
    SWITCH,
    Options,
    Parser,
    UsageError,
    printer,
    refuse_overwrite,
    sink,
    source,
)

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


def _seen_columns(fitted: FittedModel) -> np.ndarray:
    """The ascending columns that the model shows were not always zero. Empty if it cannot tell."""
    model, parameters = fitted.model, fitted.parameters
    if isinstance(model, KernelModel) and (vectors := model.vectors) is not None:
        if isinstance(vectors, np.ndarray):
            return np.flatnonzero(vectors.any(axis=0))
        return distinct(vectors.indices[vectors.data != 0])
    # Under an L1 penalty, a weight of zero says nothing about the data.
    has_l1 = parameters.get("penalty") == "l1" or parameters.get("l1_ratio")
    if isinstance(model, LinearModel) and not has_l1:
        return np.flatnonzero(model.weights.any(axis=1))
    return np.empty(0, np.int64)


class Aligner:
    """Turns blocks of a file into matrices with the model's columns."""

    def __init__(self, fitted: FittedModel, name: str, options: Options) -> None:
        self.model: Any = fitted.model
        self.name, self.width, self.kernel = name, fitted.width, fitted.kernel_name
        own, given = fitted.first_index, options.first_index
        if self.kernel == "precomputed" and given is None:
            given = own  # index 0 holds a row's serial number
        width = fitted.n_features if own == 1 else None
        self._numbering = Numbering(name, _seen_columns(fitted), own, given, width, may_shift=True)
        self._small = small_matrix(options)
        self._wider: Any = None

    def __call__(self, rows: ParsedRows) -> tuple[Any, Matrix]:
        """A model, and a matrix that fits it."""
        model, first = self.model, self._numbering.first_index(rows)
        if self.kernel == "precomputed" and rows.largest_index < self.width - 1 + first:
            message = f"the model needs kernel values up to index {self.width - 1 + first}"
            raise FormatError(message, self.name, rows.line_of(0))
        columns = rows.indices - first
        known = (columns >= 0) & (columns < self.width)
        unknown = ~known & (rows.values != 0)
        if unknown.any() and not isinstance(model, KernelModel | LinearModel):
            entry = unknown.argmax()
            message = f"index {rows.indices[entry]} is beyond the model's {self.width} features"
            raise FormatError(message, self.name, rows.line_of_entry(entry))
        if not (unknown.any() and self.kernel in DISTANCE_POWERS):
            return model, self._matrix(rows.where(known), first, self.width)

        # Features that no vector has still add to distances: one more column stands for them all.
        power, rest = DISTANCE_POWERS[self.kernel], rows.where(unknown)
        if self.kernel == "chi2" and rest.values.min() < 0:
            raise FormatError("the chi2 kernel takes no negative values", self.name)
        lengths = np.bincount(
            rest.row_numbers(), np.abs(rest.values).clip(max=1e150) ** power, len(rows)
        )
        rows = rows.where(known)
        ends = rows.indptr[1:]
        folded = ParsedRows(
            rows.leading,
            rows.indptr + np.arange(len(rows) + 1),
            np.insert(rows.indices - first, ends, self.width),
            np.insert(rows.values, ends, lengths ** (1 / power)),
        )
        self._wider = self._wider or resized(model, self.width + 1)
        return self._wider, self._matrix(folded, 0, self.width + 1)

    def _matrix(self, rows: ParsedRows, first: int, width: int) -> Matrix:
        """The limit on entries of a small dense matrix counts over all blocks."""
        small, self._small = self._small, self._small - len(rows) * width
        return rows.to_matrix(first, width, small)


class OutputColumns:
    """The numbers of each output line: the prediction, or its index, and what the options add."""

    def __init__(self, fitted: FittedModel, options: Options) -> None:
        self.fitted = fitted
        self.classifies = fitted.labels is not None
        self.probability = bool(options.probability) and self.classifies
        self.decision_values = options.decision_values and self.classifies
        if self.classifies:
            order = np.array([1, 0]) if fitted.rule == "one-class" else fitted.listed_order
            self.order = order
            if fitted.rule == "one-vs-one":
                self.outputs, self.signs = reordered_pairs(order)
            elif len(order) == 2:
                self.outputs, self.signs = np.zeros(1, int), np.array([2.0 * order[0] - 1])
            else:
                self.outputs, self.signs = order, np.ones(len(order))

    def heading(self) -> bytes:
        if self.fitted.rule == "one-class":
            return b"label normal outlier\n" if self.probability else b""
        if not (self.probability or self.decision_values):
            return b""
        return b" ".join([b"labels", *(self.names()[i] for i in self.order)]) + b"\n"

    def names(self) -> list[bytes]:
        """The labels as words; a string that is not one word is quoted."""
        words = (
            json.dumps(x) if isinstance(x, str) and (x.split() != [x] or x[0] == '"') else str(x)
            for x in self.fitted.labels.tolist()  # type: ignore[union-attr]
        )
        return [word.encode(errors="backslashreplace") for word in words]

    def __call__(self, model: Any, X: Matrix, backend: Backend) -> Array:
        values = model.values(X, backend)
        if not self.classifies:
            return values
        xp, fitted = backend.xp, self.fitted
        winners, parts = fitted.winners(values, backend), []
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

    def write(
        self, table: np.ndarray, true: np.ndarray, stream: Any, scores: RunningScores
    ) -> None:
        labels = self.fitted.labels
        digits = 6 if self.probability and not self.decision_values else 17
        if labels is None:
            text = ParsedRows.of_matrix(table).text(17, 17, trailing_space=False)
            if table.shape[1] == 1:
                scores.add(table[:, 0], true)
        else:
            winners = table[:, 0].astype(np.intp)
            exact = labels.dtype.kind in "biuf" and np.abs(labels.astype(float)).max() < 2**53
            table[:, 0] = labels[winners] if exact else 0
            text = ParsedRows.of_matrix(table).text(17, digits, trailing_space=False)
            if exact:
                scores.add(table[:, 0], true)
            else:
                names, lines = self.names(), text.splitlines(keepends=True)
                text = b"".join(names[i] + line[1:] for i, line in zip(winners, lines, strict=True))
        stream.write(text)


def run(options: Options) -> None:
    refuse_overwrite(options.output_file, options.test_file, options.model_file)
    select_backend(options.device, None)
    fitted, format_name = read_model(options.model_file, small_matrix(options))
    say, from_liblinear = printer(options, options.output_file), format_name == "liblinear"
    calibrated = fitted.has_probabilities or fitted.noise_scale is not None
    if options.probability and not calibrated:
        advice = "train-linear -s 0, 6 or 7" if from_liblinear else "train -b 1"
        raise UsageError(f"{options.model_file} has no probability estimates; {advice} gives them")
    if calibrated and not options.probability and not from_liblinear:
        say("Model supports probability estimates, but disabled in prediction.")
    if options.probability and fitted.noise_scale is not None:
        say(f"{NOISE_NOTE}{fitted.noise_scale:g}")

    columns, scores, n_rows = OutputColumns(fitted, options), RunningScores(), 0
    wide = options.probability or options.decision_values or fitted.labels is None
    step = max(1, PIECE_NUMBERS // (fitted.model.n_outputs + 3 if wide else 1))
    with reading(source(options.test_file)) as reader, writing(sink(options.output_file)) as stream:
        align = Aligner(fitted, reader.name, options)
        checked_kernel = "chi2" if align.kernel == "chi2" else None  # it takes no negative values
        stream.write(columns.heading())
        for rows in read_blocks(reader, finite=False):
            model, X = align(rows)
            n_rows += len(rows)
            for start in range(0, len(rows), step):
                part = X if step >= len(rows) else X[start : start + step]
                inputs = InputMatrix(part, options.device, kernel=checked_kernel)
                table = inputs.map(partial(columns, model), fitted.width_per_row)
                columns.write(table, rows.leading[start : start + step, 0], stream, scores)
        if not n_rows:
            raise FormatError("the file has no rows", reader.name)
    if scores.count and fitted.labels is None:
        say(f"Mean squared error = {scores.mean_squared_error:g} (regression)")
        say(f"Squared correlation coefficient = {scores.squared_correlation:g} (regression)")
    elif scores.count:
        note = "" if from_liblinear else " (classification)"
        say(f"Accuracy = {scores.accuracy:g}% ({scores.correct}/{scores.count}){note}")
