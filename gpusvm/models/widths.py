"""Models that take rows of any width, as LIBSVM and LIBLINEAR do: absent features are zero."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from ..backends.protocol import Array, Backend, Matrix
from ..inputs.arrays import to_numpy
from .arrays import is_sparse
from .kernel import KernelModel
from .linear import LinearModel

# Under these kernels, a feature that the other row lacks adds |value| ** power to the distance.
DISTANCE_POWERS = {"rbf": 2, "laplacian": 1, "chi2": 1}
MAX_KEPT_WIDTHS = 4


def with_columns(X: Matrix, width: int) -> Matrix:
    """A host matrix, cut or padded with zeros on the right."""
    if width <= X.shape[1]:
        return X[:, :width] if is_sparse(X) else np.ascontiguousarray(X[:, :width])
    if is_sparse(X):
        return type(X)((X.data, X.indices, X.indptr), shape=(X.shape[0], width))
    if X.size and width > 4 * X.shape[1] + 64:
        from scipy.sparse import csr_matrix

        return with_columns(csr_matrix(X), width)
    return np.pad(X, ((0, 0), (0, width - X.shape[1])))


def resized(model: KernelModel | LinearModel, width: int) -> KernelModel | LinearModel:
    """The model with the same values for rows that have `width` features."""
    if isinstance(model, LinearModel):
        weights = np.zeros((width, model.n_outputs))
        weights[: len(model.weights)] = to_numpy(model.weights)[:width]
        return LinearModel(weights, model.intercept, model.scale)
    plain = KernelModel(*(getattr(model, field.name) for field in fields(KernelModel)))
    if model.vectors is None:
        needed = len(model.coef) if model.indices is None else model.indices.max(initial=-1) + 1
        if width < needed:
            raise ValueError(
                f"X has kernel values for {width} training rows, but the model uses row {needed}."
            )
        return plain
    vectors, coef = to_numpy(model.vectors), model.coef
    if width < vectors.shape[1] and (power := DISTANCE_POWERS.get(model.kernel.name)):
        tail = abs(vectors[:, width:])
        with np.errstate(over="ignore"):
            tail = tail.power(power) if is_sparse(tail) else tail**power
            factors = np.exp(-model.kernel.gamma * np.asarray(tail.sum(axis=1)).reshape(-1, 1))
        coef = to_numpy(coef) * factors
    return replace(plain, vectors=with_columns(vectors, width), coef=coef)


@dataclass(frozen=True, eq=False)
class AnyWidthKernelModel(KernelModel):
    """Keeps a resized model for each of the last few widths that it has met."""

    def for_width(self, n_features: int) -> KernelModel | LinearModel:
        kept: dict[int, Any] = self.cached("widths", dict)
        if (model := kept.get(n_features)) is None:
            if len(kept) >= MAX_KEPT_WIDTHS:
                kept.clear()
            model = kept[n_features] = resized(self, n_features)
        return model.for_width(n_features)


@dataclass(frozen=True, eq=False)
class AnyWidthLinearModel(LinearModel):
    """Cuts the rows or the weights, whichever are wider."""

    def for_width(self, n_features: int) -> LinearModel:
        if n_features >= len(self.weights):
            return self
        return LinearModel(self.weights[:n_features], self.intercept, self.scale)

    def values_in(self, dtype: Any, X: Matrix, backend: Backend) -> Array:
        X = X if X.shape[1] <= len(self.weights) else X[:, : len(self.weights)]
        return LinearModel.values_in(self.for_width(X.shape[1]), dtype, X, backend)
