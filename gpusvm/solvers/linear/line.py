"""The line search of Newton's method. A trial costs no product with X."""

from __future__ import annotations

import math
from collections.abc import Generator, Sequence

import numpy as np

from ...backends.protocol import Array
from .losses import Point
from .problem import Problem

MAX_TRIALS = 50

# Yields a length to try, and is sent the rise and slope there. Yielding None asks for the bend.
Search = Generator[float | None, tuple[float, float], None]


def _search(decrement: float, noise: float) -> Search:
    """Stop where the slope has all but vanished.

    The slope rises with the length, so Newton steps on it are kept within a bracket.
    """
    length = float(decrement > 0)
    low, low_rise, low_slope = 0.0, 0.0, -decrement
    high, high_rise, high_slope = math.inf, 0.0, 1.0
    for trial in range(MAX_TRIALS):
        rise, slope = yield length
        if decrement <= noise or (abs(slope) <= 0.1 * decrement and (slope <= 0 or rise <= noise)):
            return
        if slope < 0:
            low, low_rise, low_slope = length, rise, slope
        else:
            high, high_rise, high_slope = length, rise, slope
        bend, _ = yield None
        guess, halve = length - slope / bend if bend > 0 else math.inf, trial % 4 == 3
        if low < guess < min(high, 10 * length) and not halve:
            length = guess
        elif high == math.inf:
            length *= 4
        elif low < high:
            # Where the tangents at both ends cross, which finds a sharp bend at once.
            share = (high_slope - (high_rise - low_rise) / (high - low)) / (high_slope - low_slope)
            length = low + (0.5 if halve else min(max(1e-3, share), 0.999)) * (high - low)
    yield low


class Line:
    """The objective along a step, which moves Z by `shift`."""

    def __init__(self, problem: Problem, Z: Array, shift: Array) -> None:
        self.problem, self.start, self.shift = problem, Z, shift
        self._loops = problem.design.loops
        if self._loops:
            self._sums, self.Z = np.empty((3, problem.count)), np.empty(Z.shape)
            self.point = Point(self._sums[0], np.empty(Z.shape), np.empty(Z.shape))

    def _move(self, lengths: np.ndarray, changed: Sequence[int]) -> list[list[float]]:
        """The loss at these lengths, and minus its slope."""
        problem, shift = self.problem, self.shift
        if self._loops:
            if len(changed) < len(lengths):
                lengths, new = np.full(len(lengths), np.nan), lengths[changed]
                lengths[changed] = new
            out = self.Z, self.point.pull, self.point.curvature, self._sums
            self._loops.try_lengths(problem.loss.form, self.start, shift, lengths, *out)
            return self._sums[:2].tolist()
        step = shift if (lengths == 1).all() else problem.design.column(lengths) * shift
        self.Z = self.start + step
        self.point = point = problem.loss.at(self.Z)
        return [problem.host(point.value).tolist(), problem.dots(point.pull, shift).tolist()]

    def _bends(self) -> list[float]:
        if self._loops:
            return self._sums[2].tolist()
        return self.problem.bend(self.point.curvature, self.shift).tolist()

    def search(self, *terms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Move `Z` and `point` to the best lengths, and return those and the loss there.

        The `terms` are the loss now, the penalty's slope and second derivative, the whole
        objective's downward slope, and the size of its rounding errors.
        """
        before, linear, quadratic, decrement, noise = (each.tolist() for each in terms)
        searches = dict(enumerate(map(_search, decrement, noise)))
        lengths = np.array([next(search) for search in searches.values()])
        while True:
            values, pulled = self._move(lengths, list(searches))
            for k, length in zip(list(searches), lengths[list(searches)].tolist(), strict=True):
                rise = values[k] - before[k] + length * (linear[k] + length * quadratic[k] / 2)
                try:
                    searches[k].send((rise, linear[k] + length * quadratic[k] - pulled[k]))
                except StopIteration:
                    del searches[k]
            if not searches:
                return lengths, np.array(values)
            bends = self._bends()
            for k, search in searches.items():
                lengths[k] = search.send((quadratic[k] + bends[k], 0.0))
