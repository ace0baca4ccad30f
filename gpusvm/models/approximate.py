"""Approximations of a kernel model that need no support vectors. Values are in float64."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..backends import is_sparse
from ..backends.protocol import Array, Backend, Matrix
from .arrays import Packable, cast


@dataclass(frozen=True, eq=False)
class FourierModel(Packable):
    """``cos(X @ frequencies + phases) @ coef + intercept`` (Rahimi and Recht, 2007)."""

    frequencies: np.ndarray  # (features, components); host arrays, all four
    phases: np.ndarray
    coef: np.ndarray  # (components, outputs)
    intercept: np.ndarray

    @property
    def n_outputs(self) -> int:
        return len(self.intercept)

    def features(self, X: Matrix, backend: Backend) -> Array:
        frequencies, phases, _, _ = self.cached(backend, self._pack, backend)
        angles = backend.times(cast(X, phases.dtype, backend), frequencies)
        angles += phases
        return backend.cosine(angles)

    def values(self, X: Matrix, backend: Backend) -> Array:
        _, _, coef, intercept = self.cached(backend, self._pack, backend)
        return backend.times(self.features(X, backend), coef) + intercept

    def _pack(self, backend: Backend) -> list[Array]:
        arrays = self.frequencies, self.phases, self.coef, self.intercept
        return [backend.asarray(array, backend.xp.float64) for array in arrays]


@dataclass(frozen=True, eq=False)
class TableModel(Packable):
    """The values at every point of a grid, the last feature varying fastest."""

    levels: np.ndarray  # each feature's ascending levels, end to end; host arrays, all three
    counts: np.ndarray  # the number of levels of each feature
    table: np.ndarray  # (product of counts, outputs)

    @property
    def n_outputs(self) -> int:
        return self.table.shape[1]

    def axes(self) -> list[np.ndarray]:
        return np.split(self.levels, np.cumsum(self.counts)[:-1])

    def values(self, X: Matrix, backend: Backend) -> Array:
        xp, (table, axes) = backend.xp, self.cached(backend, self._pack, backend)
        # Levels match in float32, so that 0.1 is the same level in either precision.
        with np.errstate(over="ignore"):
            X = cast(X.toarray() if is_sparse(X) else X, xp.float32, backend)
        cell = None
        for feature, axis in enumerate(axes):
            column = X[:, feature]
            place = xp.searchsorted(axis[:-1], column)
            if xp.any(outside := xp.take(axis, place) != column):
                raise ValueError(
                    f"Feature {feature} has the value {float(column[outside][0]):g}, which the "
                    "lookup table does not cover. Pass all its values in compress's `levels`."
                )
            cell = place if cell is None else cell * axis.shape[0] + place
        return xp.take(table, cell, axis=0)

    def _pack(self, backend: Backend) -> tuple[Array, list[Array]]:
        axes = [backend.asarray(axis.astype(np.float32)) for axis in self.axes()]
        return backend.asarray(self.table, backend.xp.float64), axes
