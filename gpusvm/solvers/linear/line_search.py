"""The line search of Newton's method. A trial costs no product with X."""

from __future__ import annotations

import math
from collections.abc import Generator

import numpy as np

from ...backends.linear_protocol import LossLine

MAX_TRIALS = 50

# Yields a length to try, and is sent the rise and slope there. Yielding None asks for the
# second derivative.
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
        curvature, _ = yield None
        guess, halve = length - slope / curvature if curvature > 0 else math.inf, trial % 4 == 3
        if low < guess < min(high, 10 * length) and not halve:
            length = guess
        elif high == math.inf:
            length *= 4
        elif low < high:
            # Where the tangents at both ends cross, which finds a kink at once.
            share = (high_slope - (high_rise - low_rise) / (high - low)) / (high_slope - low_slope)
            length = low + (0.5 if halve else min(max(1e-3, share), 0.999)) * (high - low)
    yield low


def search_line(line: LossLine, *terms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Move the `line` to each problem's best length, and return those and the loss there.

    The `terms` are the loss now, the penalty's slope and second derivative, the whole objective's
    downward slope, and the size of its rounding errors.
    """
    before, linear, quadratic, decrement, noise = (each.tolist() for each in terms)
    searches = dict(enumerate(map(_search, decrement, noise)))
    lengths = np.array([next(search) for search in searches.values()])
    while True:
        values, descents = line.move(lengths, list(searches))
        for k, length in zip(list(searches), lengths[list(searches)].tolist(), strict=True):
            rise = values[k] - before[k] + length * (linear[k] + length * quadratic[k] / 2)
            try:
                searches[k].send((rise, linear[k] + length * quadratic[k] - descents[k]))
            except StopIteration:
                del searches[k]
        if not searches:
            return lengths, np.array(values)
        curvatures = line.second_derivatives()
        for k, search in searches.items():
            lengths[k] = search.send((quadratic[k] + curvatures[k], 0.0))
