"""Kernel values for a batch of dual problems, always in float64."""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from ..protocol import Array, Backend, Kernel, Matrix
from ..smo_protocol import AdvanceLimits, Duals, KktExtremes, RoundPlan, SmoCosts
from . import rounds
from .expansion import TILE_VALUES, entries, spans, squared_norms, tile_shape

SMO_COSTS = SmoCosts(working_set=256, costly_working_set=256, whole_problem=256, newton_steps=500)


class GenericSource:
    """The training rows stay on the device; only indices go to it, and only kernel sums return."""

    sparse = has_float32 = False

    def __init__(self, backend: Backend, kernel: Kernel, X: Matrix) -> None:
        self.backend, self.kernel, self.X = backend, kernel, X
        self.depth = 1 if kernel.name == "precomputed" else X.shape[1]
        with np.errstate(all="ignore"):
            self.radius2 = self._radius2()

    def _radius2(self) -> float:
        xp, X = self.backend.xp, self.X
        if self.kernel.name == "precomputed":
            return float(xp.max(xp.abs(xp.reshape(X, (-1,))[:: X.shape[0] + 1])))
        blocks = list(spans(0, X.shape[0], TILE_VALUES // X.shape[1]))
        centre: Array = 0.0
        if self.kernel.name == "rbf":
            centre = sum(xp.sum(X[at, :], axis=0, dtype=xp.float64) for at in blocks) / X.shape[0]
        centred = (xp.astype(X[at, :], xp.float64) - centre for at in blocks)
        return max(float(xp.max(squared_norms(xp, rows))) for rows in centred)

    def row_norms(self) -> Array:
        return self.backend.asarray(np.full(self.X.shape[0], self.radius2))

    def entry_cost(self, precise: bool) -> float:
        return self.depth

    def paired(self, gamma: np.ndarray) -> None:
        return None

    def set_plan(self, plan: RoundPlan) -> None:
        self._plan = plan

    def kkt_extremes(self, duals: Duals) -> KktExtremes:
        backend, xp = self.backend, self.backend.xp
        rising = xp.where(duals.coef < duals.upper, duals.gradient, math.inf)
        falling = xp.where(duals.coef > duals.lower, duals.gradient, -math.inf)
        second = (duals.lower < 0) & backend.asarray(duals.per_sign[:, None])
        figures = []
        for group in (~second, second) if duals.per_sign.any() else (~second,):
            free = group & (rising == falling)
            figures += [
                xp.min(xp.where(group, rising, math.inf), axis=1),
                xp.max(xp.where(group, falling, -math.inf), axis=1),
                xp.sum(xp.where(free, rising, 0.0), axis=1),
                xp.sum(xp.astype(free, xp.float64), axis=1),
            ]
        table = backend.to_host(xp.stack(figures))
        return KktExtremes(rising, falling, table[0::4], table[1::4], table[2::4], table[3::4])

    def _gather(self, values: Array, indices: Array) -> Array:
        xp = self.backend.xp
        taken = xp.take(values, xp.reshape(indices, (-1,)), axis=0)
        return xp.astype(xp.reshape(taken, (*indices.shape, *values.shape[1:])), xp.float64)

    def _entries(self, rows: np.ndarray, columns: np.ndarray, gamma: np.ndarray) -> Array:
        """``out[p, i, j] = K(rows[p, i], columns[p, j])`` on the device, for host indices."""
        xp, put = self.backend.xp, self.backend.asarray
        left, right = put(rows, np.int64), put(columns, np.int64)
        if self.kernel.name == "precomputed":
            flat = left[:, :, None] * self.X.shape[0] + right[:, None, :]
            return self._gather(xp.reshape(self.X, (-1,)), flat)
        steepest = dataclasses.replace(self.kernel, gamma=float(gamma.max()))
        X, Y = self._gather(self.X, left), self._gather(self.X, right)
        return entries(xp, steepest, X, Y, put(gamma[:, None, None]))

    def blocks(self, rows: np.ndarray, gamma: np.ndarray) -> np.ndarray:
        """The kernel matrix of each problem's few `rows`, on the host."""
        n_problems, size = rows.shape
        groups = spans(0, n_problems, TILE_VALUES // (size * max(size, self.depth)))
        parts = (self._entries(rows[group], rows[group], gamma[group]) for group in groups)
        return np.concatenate([self.backend.to_host(part) for part in parts])

    def sums(
        self, rows: np.ndarray, columns: np.ndarray, weights: np.ndarray, gamma: np.ndarray
    ) -> np.ndarray:
        """`product` for host arrays in which every entry counts."""
        out = np.zeros(rows.shape)
        if out.size == 0 or columns.size == 0:
            return out
        height, width = tile_shape(columns.shape[1], self.depth)
        height = min(height, rows.shape[1])
        values = max(height * width, (height + width) * self.depth)
        for group in spans(0, len(rows), TILE_VALUES // values):
            for band in spans(0, rows.shape[1], height):
                for at in spans(0, columns.shape[1], width):
                    tile = self._entries(rows[group, band], columns[group, at], gamma[group])
                    with np.errstate(all="ignore"):
                        part = tile @ self.backend.asarray(weights[group, at, None])
                        out[group, band] += self.backend.to_host(part)[:, :, 0]
        return out

    def product(
        self,
        rows: Array,
        n_rows: np.ndarray,
        columns: Array,
        n_columns: np.ndarray,
        weights: Array,
        gamma: np.ndarray,
        precise: bool,
    ) -> Array:
        def used(values: Array, counts: np.ndarray) -> np.ndarray:
            width = counts.max(initial=0)
            inside = np.arange(width) < counts[:, None]
            return np.where(inside, self.backend.to_host(values)[:, :width], 0)

        out = np.zeros(rows.shape)
        sums = self.sums(
            used(rows, n_rows), used(columns, n_columns), used(weights, n_columns), gamma
        )
        np.copyto(out[:, : sums.shape[1]], sums, where=np.arange(sums.shape[1]) < n_rows[:, None])
        return self.backend.asarray(out)

    def advance(self, duals: Duals, limits: AdvanceLimits) -> np.ndarray:
        # A pair step is a few dozen dependent operations on short vectors, which the host runs
        # faster than any device can be told to.
        changed = "coef", "gradient", "travel"
        names = "rows", "lower", "upper", *changed
        arrays = {name: self.backend.to_host(getattr(duals, name)).copy() for name in names}
        steps = rounds.advance(self, dataclasses.replace(duals, **arrays), limits, self._plan)
        for name in changed:
            setattr(duals, name, self.backend.asarray(arrays[name]))
        return steps
