"""Array operations on a batch of dual problems: its KKT gaps, its parts and its products."""

from __future__ import annotations

import numpy as np

from ...backends.protocol import Array, Backend
from ...backends.smo_protocol import Duals, DualSource
from .shared import SharedProducts


def fetch(vectors: list[Array], backend: Backend) -> np.ndarray:
    """Vectors of one length as the rows of a host array, in one copy."""
    return np.asarray(backend.to_host(backend.xp.concat(vectors))).reshape(len(vectors), -1)


def variables_of(problems: np.ndarray, duals: Duals, backend: Backend) -> Array:
    """Which columns hold variables, not padding, of the marked problems."""
    columns = backend.xp.arange(duals.rows.shape[1], device=backend.device)
    return columns < backend.asarray((duals.sizes * problems)[:, None])


def only(problems: np.ndarray, mask: Array, backend: Backend) -> Array:
    """`mask`, cleared for the problems that are not marked."""
    return mask if problems.all() else mask & backend.asarray(problems[:, None])


class KktGaps:
    """How far each problem is from its optimum.

    There, no variable that can rise has a smaller gradient than one that can fall.
    """

    def __init__(self, duals: Duals, source: DualSource, backend: Backend) -> None:
        self._duals, self._backend = duals, backend
        self.extremes = source.kkt_extremes(duals)
        self.gap: np.ndarray = (self.extremes.most - self.extremes.least).max(axis=0)

    def crossing(
        self,
        rising_to: np.ndarray,
        falling_from: np.ndarray,
        among: np.ndarray,
        error: Array = None,
    ) -> Array:
        """Variables that can rise with a gradient up to one limit, or fall with one from the other.

        The limits have the shape (constraints, problems). Each gradient may be off by its `error`.
        Only the problems marked in `among` count.
        """
        backend, duals, extremes = self._backend, self._duals, self.extremes
        both = [np.where(among, rising_to, np.nan), np.where(among, falling_from, np.nan)]
        limits = backend.asarray(np.stack(both)[..., None])
        up, down = limits[0, 0, ...], limits[1, 0, ...]
        if limits.shape[1] == 2:
            second = (duals.lower < 0) & backend.asarray(duals.per_sign[:, None])
            up = backend.xp.where(second, limits[0, 1, ...], up)
            down = backend.xp.where(second, limits[1, 1, ...], down)
        if error is not None:
            up, down = up + error, down - error
        return (extremes.rising <= up) | (extremes.falling >= down)

    def unsettled(self, margin: np.ndarray, among: np.ndarray) -> Array:
        """Variables that are free, or violate the conditions, or come within `margin` of that.

        The others sit at a bound that their gradient pushes them against.
        """
        return self.crossing(self.extremes.most + margin, self.extremes.least - margin, among)

    def multipliers(self) -> np.ndarray:
        """The gradient that free variables share under each constraint, as LIBSVM estimates it."""
        _, _, least, most, total, count = self.extremes
        if count.all():
            return total / count
        # With none free, take the middle of the interval allowed, or its one finite end.
        ends = np.stack([least, most])
        finite = np.isfinite(ends)
        middle = np.where(finite, ends, 0).sum(axis=0) / np.maximum(finite.sum(axis=0), 1)
        return np.where(count > 0, total / np.maximum(count, 1), middle)


class VariableSubset:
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
        arrays = duals.rows, duals.lower, duals.upper, duals.coef, duals.gradient, duals.travel
        rows, lower, upper, coef, gradient, travel = map(self.take, arrays)
        gamma, per_sign = duals.gamma[self.problems], duals.per_sign[self.problems]
        return Duals(rows, lower, upper, coef, gradient, travel, self.sizes, gamma, per_sign)

    def times(
        self, weights: Array, duals: Duals, source: DualSource | SharedProducts, precise: bool
    ) -> Array:
        """``K @ weights`` at the chosen variables, laid out as by `take`. Zero weights are free."""
        return source.product(*self.operands(weights, duals), precise)

    def operands(
        self, weights: Array, duals: Duals
    ) -> tuple[Array, np.ndarray, Array, np.ndarray, Array, np.ndarray]:
        """That product's arguments, up to its gamma."""
        nonzero = only(self.counts > 0, weights != 0, self._backend)
        columns = VariableSubset(nonzero, self._backend, self.problems)
        return (
            self.take(duals.rows), self.sizes, columns.take(duals.rows), columns.sizes,
            columns.take(weights), duals.gamma[self.problems],
        )  # fmt: skip
