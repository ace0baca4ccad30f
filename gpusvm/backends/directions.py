"""Which way each variable of a batch of dual problems can move, and its gradient there."""

from __future__ import annotations

import math

import numpy as np

from .protocol import Array, Backend, Duals


def fetch(vectors: list[Array], backend: Backend) -> np.ndarray:
    """Vectors of one length as the rows of a host array, in one copy."""
    return np.asarray(backend.to_host(backend.xp.concat(vectors))).reshape(len(vectors), -1)


class Directions:
    """Host arrays have the shape (constraints, problems)."""

    rising: Array  # the gradients, with an infinity for each variable that cannot move that way
    falling: Array
    least: np.ndarray  # of `rising`
    most: np.ndarray  # of `falling`

    def __init__(self, duals: Duals, backend: Backend) -> None:
        self.backend = backend
        self.second = None  # which variables fall under a second constraint
        if duals.per_sign.any():
            self.second = (duals.lower < 0) & backend.asarray(duals.per_sign[:, None])
        self._survey(duals)

    def _survey(self, duals: Duals) -> None:
        xp = self.backend.xp
        rising = self.rising = xp.where(duals.coef < duals.upper, duals.gradient, math.inf)
        falling = self.falling = xp.where(duals.coef > duals.lower, duals.gradient, -math.inf)
        groups = [(rising, falling)]
        if self.second is not None:
            groups = [
                (xp.where(other, math.inf, rising), xp.where(other, -math.inf, falling))
                for other in (self.second, ~self.second)
            ]
        ends = [xp.min(up, axis=1) for up, _ in groups]
        ends += [xp.max(down, axis=1) for _, down in groups]
        self.least, self.most = fetch(ends, self.backend).reshape(2, len(groups), -1)

    def free_totals(self) -> np.ndarray:
        """The sums of the free variables' gradients, and their numbers."""
        xp, free = self.backend.xp, self.rising == self.falling
        groups = [free] if self.second is None else [free & ~self.second, free & self.second]
        sums = [xp.sum(xp.where(group, self.rising, 0.0), axis=1) for group in groups]
        counts = [xp.astype(xp.count_nonzero(group, axis=1), xp.float64) for group in groups]
        return fetch(sums + counts, self.backend).reshape(2, len(groups), -1)


class CpuDirections(Directions):
    """The same from one compiled pass."""

    def _survey(self, duals: Duals) -> None:
        from . import native

        self.rising, self.falling = np.empty(duals.coef.shape), np.empty(duals.coef.shape)
        table = np.empty((4, 1 if self.second is None else 2, len(duals.sizes)))
        native.load("kernels").survey(
            duals.lower, duals.upper, duals.coef, duals.gradient, duals.per_sign,
            self.rising, self.falling, table,
        )  # fmt: skip
        self.least, self.most, self._totals = table[0], table[1], table[2:]

    def free_totals(self) -> np.ndarray:
        return self._totals


def directions(duals: Duals, backend: Backend) -> Directions:
    if backend.name == "cuda":
        from .cuda.summaries import CudaDirections

        return CudaDirections(duals, backend)
    return (CpuDirections if backend.name == "cpu" else Directions)(duals, backend)
