"""Optimality conditions of a batch of dual problems, and parts of such a batch."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ...backends.directions import Directions, directions
from ...backends.protocol import Array, Backend, Duals


class Violation(NamedTuple):
    """The extreme gradients of each problem, as host arrays of shape (constraints, problems).

    At the optimum no variable that can rise has a smaller gradient than one that can fall.
    """

    least: np.ndarray  # among variables that can rise
    most: np.ndarray  # among variables that can fall
    gap: np.ndarray
    directions: Directions

    @classmethod
    def of(cls, duals: Duals, backend: Backend) -> Violation:
        found = directions(duals, backend)
        return cls(found.least, found.most, (found.most - found.least).max(axis=0), found)

    def unsettled(self, backend: Backend, margin: np.ndarray, among: np.ndarray) -> Array:
        """Variables that are free, or violate the conditions, or would if `margin` were added.

        The others sit at a bound that their gradient pushes them against. Only the problems marked
        in `among` count.
        """
        above = np.where(among, self.most + margin, -np.inf)
        below = np.where(among, self.least - margin, np.inf)
        limits = backend.asarray(np.stack([above, below])[..., None])
        above, below = limits[0, 0, ...], limits[1, 0, ...]
        found = self.directions
        if found.second is not None:
            above = backend.xp.where(found.second, limits[0, 1, ...], above)
            below = backend.xp.where(found.second, limits[1, 1, ...], below)
        return (found.rising <= above) | (found.falling >= below)

    def multipliers(self) -> np.ndarray:
        """The gradient that free variables share under each constraint, as LIBSVM estimates it."""
        total, count = self.directions.free_totals()
        if count.all():
            return total / count
        # With none free, take the middle of the interval allowed, or its one finite end.
        ends = np.stack([self.least, self.most])
        finite = np.isfinite(ends)
        middle = np.where(finite, ends, 0).sum(axis=0) / np.maximum(finite.sum(axis=0), 1)
        return np.where(count > 0, total / np.maximum(count, 1), middle)


def used(duals: Duals, backend: Backend) -> Array:
    """Which columns hold variables, not padding."""
    columns = backend.xp.arange(duals.rows.shape[1], device=backend.device)
    return columns < backend.asarray(duals.sizes[:, None])


def only(problems: np.ndarray, mask: Array, backend: Backend) -> Array:
    """`mask`, cleared for the problems that are not marked."""
    return mask if problems.all() else mask & backend.asarray(problems[:, None])


class Subset:
    """Some variables of each problem, in order, moved to the front of narrower arrays.

    The arrays have a row for each of `problems`: by default those with any variable chosen.
    """

    def __init__(self, chosen: Array, backend: Backend, problems: np.ndarray | None = None) -> None:
        xp = self._xp = backend.xp
        self._backend, self._shape = backend, chosen.shape
        self.counts = np.asarray(backend.to_host(xp.count_nonzero(chosen, axis=1)), np.int64)
        self.problems = np.flatnonzero(self.counts) if problems is None else problems
        self.sizes = self.counts[self.problems]
        self._members = self._places = xp.nonzero(xp.reshape(chosen, (-1,)))[0]
        self._used = None
        width = int(self.sizes.max(initial=1))
        if (self.sizes < width).any():
            columns = xp.arange(width, device=backend.device)
            self._used = columns < backend.asarray(self.sizes[:, None])
            slots = xp.nonzero(xp.reshape(self._used, (-1,)))[0]
            padding = xp.zeros(len(self.sizes) * width, dtype=slots.dtype, device=backend.device)
            self._places = backend.scatter(padding, slots, self._members)

    def take(self, values: Array) -> Array:
        """The chosen entries, zero-padded."""
        xp = self._xp
        part = xp.reshape(xp.take(xp.reshape(values, (-1,)), self._places), (len(self.sizes), -1))
        return part if self._used is None else xp.where(self._used, part, 0)

    def put(self, values: Array, part: Array) -> Array:
        """`values` with the chosen entries replaced by `part`; it may be changed in place."""
        xp = self._xp
        compact = xp.reshape(part, (-1,)) if self._used is None else part[self._used]
        flat = self._backend.scatter(xp.reshape(values, (-1,)), self._members, compact)
        return xp.reshape(flat, self._shape)

    def of(self, duals: Duals) -> Duals:
        """The problems in the chosen variables, with the others held where they are."""
        arrays = duals.rows, duals.lower, duals.upper, duals.coef, duals.gradient
        rows, lower, upper, coef, gradient = map(self.take, arrays)
        gamma, per_sign = duals.gamma[self.problems], duals.per_sign[self.problems]
        return Duals(rows, lower, upper, coef, gradient, self.sizes, gamma, per_sign)
