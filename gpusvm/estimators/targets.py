"""Labels, targets and weights. They are few numbers a row, so they are checked on the host."""

from __future__ import annotations

import math
import warnings
from numbers import Real
from typing import Any

import numpy as np
from sklearn.exceptions import DataConversionWarning
from sklearn.utils.multiclass import check_classification_targets

from ..backends import is_sparse
from ..backends.arrays import FLOAT64
from ..backends.protocol import Array, Backend
from ..inputs.arrays import floating_dtype, to_numpy
from ..inputs.checks import check_finite, check_real, host_floats


def _per_row(values: Any, n_rows: int, name: str) -> np.ndarray:
    if type(values) is not np.ndarray:
        if is_sparse(values):
            raise TypeError(
                f"Sparse data was passed for {name}, which must be dense. Call toarray()."
            )
        if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
            raise ValueError(f"{name} has masked values. Drop the rows concerned.")
        values = to_numpy(values)
    check_real(values.dtype, name)
    if values.ndim == 0:
        raise ValueError(f"{name} should be a 1d array with an entry for each row. Got {values!r}.")
    if values.shape[0] != n_rows:
        raise ValueError(
            "Found input variables with inconsistent numbers of samples: "
            f"[{n_rows}, {values.shape[0]}]. {name} needs an entry for each row of X."
        )
    return values


def _check_y(y: Any, n_rows: int, owner: str, columns: int | None) -> np.ndarray:
    """y may be a matrix of at least so many `columns`. A single column is otherwise flattened."""
    if y is None:
        raise ValueError(
            f"This {owner} estimator requires y to be passed, but the target y is None."
        )
    y = _per_row(y, n_rows, "y")
    if y.ndim == 1 or (columns and y.ndim == 2 and y.shape[1] >= columns):
        return y
    if y.shape[1:] != (1,):
        wanted = "a 1d array or a matrix" if columns else "a 1d array"
        raise ValueError(f"y should be {wanted}, got an array of shape {y.shape} instead.")
    warnings.warn(
        "A column-vector y was passed when a 1d array was expected. Change the shape of y to "
        "(n_samples,), for example with ravel().",
        DataConversionWarning,
        stacklevel=5,
    )
    return y[:, 0]


def check_targets(
    y: Any, n_rows: int, owner: str, keeps_column: bool = False
) -> tuple[np.ndarray, np.dtype]:
    """Regression targets in float64, and the floating dtype that they came in."""
    y = _check_y(y, n_rows, owner, 1 if keeps_column else 2)
    targets = host_floats(y, FLOAT64, "y")
    check_finite(targets, "y")
    return targets, floating_dtype(y.dtype)


def _unique_strings(labels: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """`np.unique` by hashing, which is far quicker than sorting Python objects."""
    code_of = {label: code for code, label in enumerate(sorted(set(labels)))}
    codes = np.fromiter(map(code_of.__getitem__, labels), np.int64, len(labels))
    return np.array(list(code_of), dtype=object), codes


def _unique(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`np.unique` with the inverse, in a third of its time."""
    ordered = np.sort(y)
    is_first = np.empty(len(y), dtype=bool)
    is_first[0] = True
    is_first[1:] = ordered[1:] != ordered[:-1]
    classes = ordered[is_first]
    return classes, classes.searchsorted(y).astype(np.int64, copy=False)


def _unboxed(labels: list[Any]) -> np.ndarray:
    """Labels that came as Python objects, and are not all strings, as a numeric array."""
    others = [label for label in labels if not isinstance(label, str)]
    strays = [label for label in others if not isinstance(label, Real | np.bool_)]
    if strays or len(others) < len(labels):
        stray = (strays or others)[0]
        found = "NaN" if isinstance(stray, float) and math.isnan(stray) else repr(stray)
        raise ValueError(
            f"Unknown label type: y contains {found}, but labels must be all numbers or all "
            "strings. Drop the rows that have no label, and give the rest one type."
        )
    return np.array(labels)


def _indicator(y: Any) -> np.ndarray:
    """A matrix of zeros and ones as booleans."""
    if sparse := is_sparse(y):
        y = to_numpy(y).tocsr(copy=True)
        y.check_format()
        y.sum_duplicates()
    values = y.data if sparse else y
    try:
        ones = values == 1
        strays = values[~(ones | (values == 0))]
    except TypeError:  # pandas.NA is neither equal nor unequal
        strays = np.array([None])
    if len(strays):
        raise ValueError(
            "y should be a 1d array of labels, or a multilabel indicator matrix of 0 and 1. It has "
            f"the shape {y.shape} and contains {strays.tolist()[0]!r}. For several columns of "
            "classes, use MultiOutputClassifier."
        )
    return y.astype(bool).toarray() if sparse else ones


def encode_labels(
    y: Any, n_rows: int, owner: str, multilabel: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """The sorted classes, and each row's index into them.

    An indicator matrix, if `multilabel` allows one, gives its columns' numbers and its booleans.
    """
    if multilabel and is_sparse(y) and y.ndim == 2 and y.shape[1] > 1:
        y = _indicator(y)
    y = _check_y(y, n_rows, owner, 2 if multilabel else None)
    if y.ndim == 2:
        return np.arange(y.shape[1]), _indicator(y)
    if y.dtype.kind != "O":
        classes, codes = _unique(y)
    elif all(issubclass(kind, str) for kind in set(map(type, y))):
        classes, codes = _unique_strings(y.tolist())
    else:
        classes, codes = _unique(y := _unboxed(y.tolist()))
    suspect = len(classes) > max(2, n_rows // 2)
    if classes.dtype.kind == "f":
        check_finite(classes, "y")
        suspect = suspect or (classes != np.rint(classes)).any()
    if suspect:
        check_classification_targets(y)
    return classes, codes


def check_weights(sample_weight: Any, n_rows: int) -> np.ndarray | None:
    """Finite float64 weights, not all zero. A negative one acts as zero, as in `sklearn.svm`."""
    if sample_weight is None:
        return None
    if isinstance(sample_weight, int | float | np.number):
        sample_weight = np.full(n_rows, sample_weight)
    weights = _per_row(sample_weight, n_rows, "sample_weight")
    if weights.ndim != 1:
        raise ValueError(
            f"Sample weights must be 1D array or scalar. sample_weight has shape {weights.shape}."
        )
    weights = host_floats(weights, FLOAT64, "sample_weight")
    check_finite(weights, "sample_weight")
    if weights.max() <= 0:
        raise ValueError(
            "Invalid input - all samples have zero or negative weights. At least one entry of "
            "sample_weight must be positive."
        )
    return np.maximum(weights, 0.0) if weights.min() < 0 else weights


class Labels:
    """An estimator's ``classes_``, on the host and on each device that has predicted them."""

    def __init__(self, values: np.ndarray, source: Any) -> None:
        self.values, self.source = values, source
        self._copies: dict[Backend, tuple[bytes, Array]] = {}

    def take(self, indices: Array, backend: Backend) -> Array:
        """The labels at `indices`, which stay on their device."""
        content, kept = self.values.tobytes(), self._copies.get(backend)  # users may edit in place
        if kept is None or kept[0] != content:
            kept = content, backend.asarray(self.values)
            backend.synchronize()
            self._copies[backend] = kept
        xp = backend.xp
        if indices.ndim == 1:
            return xp.take(kept[1], indices)
        return xp.reshape(xp.take(kept[1], xp.reshape(indices, (-1,))), indices.shape)
