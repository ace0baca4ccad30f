"""What the commands that train share: their data, and its cross-validation."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ..backends import cpu_backend, is_sparse, require_memory, select_backend
from ..backends.protocol import Matrix
from ..formats.data_files import opening_data
from ..formats.files import FormatError, Reader
from ..formats.header import INT32
from ..formats.libsvm import serial_numbers
from ..formats.models import write_model
from ..formats.rows import SMALL, SMALL_IN_A_COMMAND, data_blocks, join
from ..inputs.arrays import to_numpy
from ..inputs.matrix import InputMatrix
from ..models.fitted import FittedModel
from ..training.cross_validation import FoldFits, draw_folds, held_out
from ..training.data import TrainingData
from .options import Options, UsageError, refuse_column_options, source, warn

if TYPE_CHECKING:
    from ..formats.tables import Table

TEXT_FORMATS = "libsvm", "liblinear"
Folds = tuple[list[np.ndarray], list[np.ndarray]]  # each one's training rows, and its test rows


class Job:
    """With `keeps_layout`, sparse rows stay sparse even where a dense matrix would be small."""

    X: Matrix  # on the host
    true: np.ndarray  # the labels
    format: Any  # of the model file
    _error: Callable[[str, Any], FormatError]  # for a message about a row
    order: np.ndarray | None = None  # of the classes, as LIBSVM and LIBLINEAR list them
    serials: np.ndarray | None = None  # of a precomputed kernel's rows, from 0

    def __init__(
        self, options: Options, rule: str, kernel: str | None = None, keeps_layout: bool = False
    ) -> None:
        self.options, self.regression = options, rule == "regression"
        self.backend = select_backend(options.device)  # refuses a missing GPU before any reading
        self.format = vars(options).get("format")
        self._table_facts: dict[str, Any] = {}
        with opening_data(source(options.training_set_file)) as data:
            if isinstance(data, Reader):
                refuse_column_options(options)
                self.format = self.format or vars(options).get("text_format")
                self._read_text(data, kernel, keeps_layout)
            else:
                self.format = self.format or "native"  # which alone keeps the width and the names
                self._read_table(data, rule, kernel)
        X = InputMatrix(self.X, options.device, training=True, kernel=kernel)
        y = self.true if self.regression else None
        self.data = TrainingData(X, y, is_kernel_matrix=kernel == "precomputed")
        if rule.startswith("one-vs"):
            self._add_classes()

    def _read_text(self, reader: Reader, kernel: str | None, keeps_layout: bool) -> None:
        options, rows = self.options, join(data_blocks(reader, finite=True))
        self.true, self.first_index = rows.leading[:, 0], rows.first_index
        self.largest_index = largest = rows.largest_index
        lines: Any = rows.lines
        self._error = lambda message, row: FormatError(message, reader.name, lines[row])
        if kernel == "precomputed":
            self.serials, self.first_index = serial_numbers(rows, largest), 1
            what = f"The kernel matrix of {len(rows):,} rows"
            require_memory(cpu_backend(), 16 * len(rows) ** 2, what, "Use fewer rows.")
            K = rows.to_matrix(0, largest + 1)[:, self.serials + 1]
            self.X = np.ascontiguousarray(K.toarray() if is_sparse(K) else K)
        else:
            # With many fits, working through the zeros costs more than importing SciPy.
            many = (options.folds or 0) > 5 or vars(options).get("search") or "log2c" in options
            small = (
                SMALL if keeps_layout or many or not self.backend.on_host else SMALL_IN_A_COMMAND
            )
            self.X = rows.to_matrix(self.first_index, max(largest + 1 - self.first_index, 1), small)

    def _read_table(self, table: Table, rule: str, kernel: str | None) -> None:
        from .columns import TableRows

        rows = TableRows.for_training(table, self.options, needs_labels=rule != "one-class")
        n_rows, width = table.n_rows, len(rows.names)
        if kernel == "precomputed":
            if n_rows != width:
                cause = f"a precomputed kernel is square, but this has {n_rows} rows of {width}"
                raise FormatError(cause, table.name)
            self.serials = np.arange(n_rows)
        self.X, labels = rows.whole(takes_negative=kernel != "chi2")
        self.true = np.ones(n_rows) if labels is None else labels
        self.first_index, self.largest_index = 1, width
        self._error = lambda message, row: FormatError(message, f"{table.name}, row {row}")
        if self.regression and self.true.dtype.kind == "U":
            raise self._error(f"the label {str(self.true[0])!r} is not a number; see -s", 0)
        if self.regression or self.true.dtype.kind == "f":
            self.true = self.true.astype(np.float64)
        self._table_facts = {"n_features": width}
        if table.has_names and kernel != "precomputed":
            details = {} if rows.selection.label is None else {"label_column": rows.selection.label}
            self._table_facts |= {"feature_names": rows.names, "details": details}

    def _add_classes(self) -> None:
        labels, options = self.true, self.options
        writes_text = self.format in TEXT_FORMATS and not options.folds
        if labels.dtype.kind == "U" and writes_text:
            message = f"the {self.format} format cannot hold the label {str(labels[0])!r}"
            raise self._error(f"{message}; use --format native", 0)
        if labels.dtype.kind == "f" or (writes_text and labels.dtype.kind != "b"):
            bad = (labels != labels.round()) | (labels < INT32.min) | (labels > INT32.max)
            if bad.any():
                message = f"the class label {labels[bad][0]:g} is not a 32-bit integer"
                raise self._error(f"{message}; for regression, see -s", bad.argmax())
        classes, firsts, y = np.unique(labels, return_index=True, return_inverse=True)
        classes = classes.astype(np.int64) if classes.dtype.kind == "f" else classes
        # Both tools list classes as they first appear, but +1 always before -1.
        self.order = np.array([1, 0]) if classes.tolist() == [-1, 1] else np.argsort(firsts)
        factors = dict.fromkeys(classes.tolist(), 1.0) if options.weights else {}
        for word, weight in options.weights or ():
            if weight < 0:
                raise ValueError(f"the weight {weight:g} of class {word} is negative")
            if (label := _label_of(word, classes)) in factors:
                factors[label] *= weight
            else:
                warn(f"class label {word} specified in weight is not found")
        self.data = replace(self.data, y=y, classes=classes, class_weight=factors or None)

    def write(self, fitted: FittedModel, path: Any) -> None:
        if self.format in TEXT_FORMATS and "feature_names" in self._table_facts:
            warn(f"the {self.format} format keeps no column names, so predict will go by position")
        write_model(replace(fitted, **self._table_facts), path, self.format)

    def as_in_file(self, fitted: FittedModel) -> FittedModel:
        """The model as LIBSVM or LIBLINEAR keep it: of any width, in their order of classes."""
        order = None if fitted.estimator == "LSSVMClassifier" else self.order
        first = self.first_index
        return replace(fitted, order=order, first_index=first, n_features=None, details={})

    def split(self, n_folds: int) -> Folds:
        n_rows, codes = self.data.n_rows, self.data.y if self.data.n_classes else None
        folds = draw_folds(n_rows, n_folds, self.options.seed, codes)
        if n_folds > n_rows:
            warn(f"# folds ({n_folds}) > # data ({n_rows}); using leave-one-out instead.")
        each = range(min(n_folds, n_rows))
        trains = [np.flatnonzero(folds != fold) for fold in each]
        return trains, [np.flatnonzero(folds == fold) for fold in each]

    def predictions(self, fits: FoldFits, folds: Folds) -> Iterator[tuple[int, np.ndarray]]:
        """Each candidate, in no fixed order, with every row's held-out label or quantity."""
        trains, tests = folds

        def predict(fitted: FittedModel, fold: int) -> np.ndarray:
            self.check(fitted)
            fitted = self.as_in_file(fitted)
            rule = fitted.value_rule if self.regression else fitted.label_rule
            rows = InputMatrix(self.data.matrix(tests[fold], trains[fold]), backend=self.backend)
            return to_numpy(rows.map(*fitted.answering(rule, rows.backend, True), fitted.labels))

        places = np.argsort(np.concatenate(tests))
        return ((index, found[places]) for index, found in held_out(fits, tests, predict))

    def check(self, fitted: FittedModel) -> None:
        """Warn unless the fit has converged."""
        raise NotImplementedError


def _label_of(word: str, classes: np.ndarray) -> Any:
    """The label that an option's word stands for among classes of this type."""
    if classes.dtype.kind == "U":
        return word
    try:
        return float({"true": "1", "false": "0"}.get(word.lower(), word))
    except ValueError:
        raise UsageError(f"argument -w: the labels are numbers, but {word!r} is not") from None
