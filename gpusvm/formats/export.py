"""What the ONNX and C exports share: every model but a table is a weighted sum of terms."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..backends.protocol import Kernel, Matrix
from ..models.approximate import FourierModel
from ..models.fitted import FittedModel
from ..models.kernel import KernelModel
from ..models.linear import LinearModel
from .header import cannot_hold


@dataclass(frozen=True)
class Terms:
    """``term(X, vectors) @ coef + intercept``; without `coef`, each term is an output."""

    kernel: Kernel  # its name may also be "fourier"
    vectors: Matrix | None
    coef: np.ndarray | None
    intercept: np.ndarray
    segments: np.ndarray | None = None  # only for more than two classes
    phases: np.ndarray | None = None
    columns: np.ndarray | None = None  # of a precomputed kernel


def terms_of(model: KernelModel | LinearModel | FourierModel) -> Terms:
    if isinstance(model, FourierModel):
        vectors = model.frequencies.T
        return Terms(Kernel("fourier"), vectors, model.coef, model.intercept, phases=model.phases)
    if isinstance(model, KernelModel) and not len(model.coef):
        width = 1 if model.vectors is None else model.vectors.shape[1]
        model = LinearModel(np.zeros((width, model.n_outputs)), model.intercept)
    if isinstance(model, KernelModel) and model.kernel.name == "linear":
        stored: Any = model.vectors
        if stored.shape[1] * model.n_outputs <= 2 * stored.size + model.coef.size:
            model = model.as_linear()
    if isinstance(model, LinearModel):
        return Terms(Kernel("linear"), model.weights.T, None, model.intercept)
    segments = model.segments if model.n_outputs > 1 else None
    columns = np.arange(len(model.coef)) if model.indices is None else model.indices
    return Terms(model.kernel, model.vectors, model.coef, model.intercept, segments, None, columns)


def checked_dtype(dtype: Any) -> np.dtype:
    if np.dtype(dtype) not in (np.float32, np.float64):
        raise ValueError(f"dtype={np.dtype(dtype)} cannot be exported: use float32 or float64.")
    return np.dtype(dtype)


def export_labels(fitted: FittedModel, format_name: str) -> np.ndarray | None:
    """The labels as int64, float64 or strings."""
    if fitted.labels is None:
        return None
    listed = fitted.labels.tolist()
    if len(listed) == 1:
        raise cannot_hold(format_name, "a classifier with one class")
    labels = np.array(listed)
    # NumPy drops a string's final NULs, and rounds integers that share no integer type.
    for label, kept in zip(listed, labels.tolist(), strict=True):
        if label != kept:
            raise cannot_hold(format_name, f"the label {label!r}, which would become {kept!r}")
    if fitted.labels.dtype.kind in "Mm" or labels.dtype.kind not in "bifU":
        what = f"labels such as {fitted.labels[-1]!r}"
        raise cannot_hold(format_name, what, "64-bit signed numbers or strings")
    return labels.astype(np.int64) if labels.dtype.kind == "b" else labels
