"""A training file as the solvers take it, and the scores that the commands print."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..backends import require_memory, select_backend
from ..backends.protocol import Matrix
from ..formats.files import FormatError
from ..formats.header import INT32
from ..formats.libsvm import serial_numbers
from ..formats.rows import SMALL, SMALL_IN_A_COMMAND, read_data
from .options import Options, source, warn


@dataclass
class Dataset:
    """On the host. With classes, `y` holds indices into them."""

    X: Matrix
    y: np.ndarray
    first_index: int
    largest_index: int
    classes: np.ndarray | None = None
    order: np.ndarray | None = None
    class_weight: np.ndarray | None = None
    serials: np.ndarray | None = None  # of a precomputed kernel's rows, from 0

    @property
    def n_classes(self) -> int:
        return 0 if self.classes is None else len(self.classes)

    @property
    def true(self) -> np.ndarray:
        return self.y if self.classes is None else self.classes[self.y]


def small_matrix(options: Options) -> int:
    """Up to how many entries a matrix is made dense, however few of them are stored."""
    return SMALL_IN_A_COMMAND if options.device == "cpu" else SMALL


def read_training_set(
    options: Options, classifies: bool, precomputed: bool = False, keeps_layout: bool = False
) -> Dataset:
    """With `keeps_layout`, sparse rows stay sparse even where a dense matrix would be small."""
    rows, name = read_data(source(options.training_set_file))
    labels, first, largest = rows.leading[:, 0], rows.first_index, rows.largest_index
    if precomputed:
        serials = serial_numbers(rows, largest, name)
        what = f"The kernel matrix of {len(rows):,} rows"
        require_memory(select_backend("cpu", None), 16 * len(rows) ** 2, what, "Use fewer rows.")
        K = rows.to_matrix(0, largest + 1)[:, serials + 1]
        K = np.ascontiguousarray(K if isinstance(K, np.ndarray) else K.toarray())
        data = Dataset(K, labels, 1, largest, serials=serials)
    else:
        # With many fits, working through the zeros costs more than importing SciPy.
        many = (options.folds or 0) > 5 or vars(options).get("search") or "log2c" in vars(options)
        small = SMALL if keeps_layout or many else small_matrix(options)
        X = rows.to_matrix(first, max(largest + 1 - first, 1), small)
        data = Dataset(X, labels, first, largest)
    if not classifies:
        return data

    bad = (labels != labels.round()) | (labels < INT32.min) | (labels > INT32.max)
    if bad.any():
        message = (
            f"the class label {labels[bad][0]:g} is not a 32-bit integer; for regression, see -s"
        )
        raise FormatError(message, name, rows.line_of(bad.argmax()))
    classes, firsts, data.y = np.unique(labels, return_index=True, return_inverse=True)
    data.classes = classes.astype(np.int64)
    # Both tools list classes as they first appear, but +1 always before -1.
    data.order = np.array([1, 0]) if classes.tolist() == [-1, 1] else np.argsort(firsts)
    if options.weights:
        data.class_weight = np.ones(len(classes))
        for label, weight in options.weights:
            if weight < 0:
                raise ValueError(f"the weight {weight:g} of class {label:g} is negative")
            if label not in classes:
                warn(f"class label {label:g} specified in weight is not found")
            data.class_weight[classes == label] *= weight
    return data


class RunningScores:
    """Accuracy and regression scores, summed over one batch of predictions at a time."""

    def __init__(self) -> None:
        self.count = self.correct = 0
        self._squared_error = 0.0
        self._origin: np.ndarray | None = None
        self._sums, self._products = np.zeros(2), np.zeros((2, 2))

    def add(self, predicted: np.ndarray, true: np.ndarray) -> RunningScores:
        both = np.stack([predicted, true]).astype(np.float64)
        if self._origin is None:
            # Sums are taken about the first point, so that a large offset costs no digits.
            self._origin = both[:, :1].copy()
        self.count += len(true)
        self.correct += int(np.count_nonzero(predicted == true))
        with np.errstate(all="ignore"):
            self._squared_error += np.square(both[0] - both[1]).sum()
            both -= self._origin
            self._sums += both.sum(axis=1)
            self._products += both @ both.T
        return self

    @property
    def accuracy(self) -> float:
        return 100 * self.correct / self.count

    @property
    def mean_squared_error(self) -> float:
        return self._squared_error / self.count

    @property
    def squared_correlation(self) -> float:
        with np.errstate(all="ignore"):
            moments = self._products - np.outer(self._sums, self._sums) / self.count
            return float(moments[0, 1] ** 2 / (moments[0, 0] * moments[1, 1]))

    def print_cross_validation(self, regression: bool) -> None:
        if regression:
            print(f"Cross Validation Mean squared error = {self.mean_squared_error:g}")
            print(
                f"Cross Validation Squared correlation coefficient = {self.squared_correlation:g}"
            )
        else:
            print(f"Cross Validation Accuracy = {self.accuracy:g}%")
