"""Stand-ins for a kernel model that have no support vectors."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..backends import times
from ..backends.protocol import Array, Backend, Matrix
from .arrays import Packable, cast, in_chunks, is_sparse, widest_float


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
        frequencies, phases, _, _ = self._kept(backend, self._pack, backend)
        angles = times(cast(X, phases.dtype, backend), frequencies)
        angles += phases
        return backend.cosine(angles)

    def values(
        self,
        X: Matrix,
        backend: Backend,
        dtype: Any = None,
        then: Callable[[Array], Array] | None = None,
    ) -> Array:
        _, _, coef, intercept = self._kept(backend, self._pack, backend)

        def evaluate(rows: Matrix) -> Array:
            values = self.features(rows, backend) @ coef + intercept
            return _finish(values, X.dtype if dtype is None else dtype, then, backend)

        return in_chunks(evaluate, X, 8 * len(self.phases) + self.n_outputs, backend)

    def _pack(self, backend: Backend) -> list[Array]:
        arrays = self.frequencies, self.phases, self.coef, self.intercept
        return [backend.asarray(array, widest_float(backend)) for array in arrays]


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

    def values(
        self,
        X: Matrix,
        backend: Backend,
        dtype: Any = None,
        then: Callable[[Array], Array] | None = None,
    ) -> Array:
        xp = backend.xp
        table, axes = self._kept(backend, self._pack, backend)

        def evaluate(rows: Matrix) -> Array:
            # Levels match in float32, so that 0.1 is the same level in either precision.
            with np.errstate(over="ignore"):
                rows = cast(rows.toarray() if is_sparse(rows) else rows, xp.float32, backend)
            cell = None
            for feature, axis in enumerate(axes):
                column = rows[:, feature]
                place = xp.searchsorted(axis[:-1], column)
                if xp.any(outside := xp.take(axis, place) != column):
                    raise ValueError(
                        f"Feature {feature} has the value {float(column[outside][0]):g}, which the "
                        "lookup table does not cover. Pass all its values in compress's `levels`."
                    )
                cell = place if cell is None else cell * axis.shape[0] + place
            values = xp.take(table, cell, axis=0)
            return _finish(values, X.dtype if dtype is None else dtype, then, backend)

        return in_chunks(evaluate, X, len(axes) + self.n_outputs, backend)

    def _pack(self, backend: Backend) -> tuple[Array, list[Array]]:
        axes = [backend.asarray(axis.astype(np.float32)) for axis in self.axes()]
        return backend.asarray(self.table, widest_float(backend)), axes


def _finish(values: Array, dtype: Any, then: Any, backend: Backend) -> Array:
    values = cast(values, dtype, backend)
    return values if then is None else then(values)
