"""Kernel values for a batch of dual problems, always in float64."""

from __future__ import annotations

import dataclasses

import numpy as np

from ..protocol import Array, Backend, Duals, Effort, Kernel, Matrix
from . import smo
from .kernels import TILE_VALUES, entries, spans, squared_norms, tile_shape


class GenericSource:
    """The training rows stay on the device; only indices go to it, and only kernel sums return."""

    patience = 500

    def __init__(self, backend: Backend, kernel: Kernel, X: Matrix) -> None:
        self.backend, self.kernel, self.X = backend, kernel, X
        self._depth = 1 if kernel.name == "precomputed" else X.shape[1]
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
        groups = spans(0, n_problems, TILE_VALUES // (size * max(size, self._depth)))
        parts = (self._entries(rows[group], rows[group], gamma[group]) for group in groups)
        return np.concatenate([self.backend.to_host(part) for part in parts])

    def sums(
        self, rows: np.ndarray, columns: np.ndarray, weights: np.ndarray, gamma: np.ndarray
    ) -> np.ndarray:
        """`product` for host arrays in which every entry counts."""
        out = np.zeros(rows.shape)
        if out.size == 0 or columns.size == 0:
            return out
        height, width = tile_shape(columns.shape[1], self._depth)
        height = min(height, rows.shape[1])
        values = max(height * width, (height + width) * self._depth)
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

    def advance(self, duals: Duals, effort: Effort) -> np.ndarray:
        # A pair step is a few dozen dependent operations on short vectors, which the host runs
        # faster than any device can be told to.
        to_host = self.backend.to_host
        on_host = dataclasses.replace(
            duals,
            rows=to_host(duals.rows),
            lower=to_host(duals.lower),
            upper=to_host(duals.upper),
            coef=to_host(duals.coef).copy(),
            gradient=to_host(duals.gradient).copy(),
        )
        steps = smo.advance(self, on_host, effort)
        duals.coef = self.backend.asarray(on_host.coef)
        duals.gradient = self.backend.asarray(on_host.gradient)
        return steps
