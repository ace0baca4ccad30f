"""Two-level SMO for a batch of problems in lockstep, as plainly as NumPy can say it.

A round frees each problem's worst violators and freezes the rest (Joachims, 1999). The free ones
are solved for by pair steps with second-order selection (Fan, Chen and Lin, 2005).
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from ..smo_protocol import AdvanceLimits, Duals, RoundPlan

if TYPE_CHECKING:
    from .source import GenericSource

ROUNDS_PER_CALL = 8
STEPS_PER_VARIABLE = 4  # of the working set, in one round
PROBLEMS_AT_ONCE = 64
MIN_CURVATURE = 1e-12  # as in kernels/common/pair_step.h


def _subset(duals: Duals, problems: np.ndarray, variables: np.ndarray | None = None) -> Duals:
    """A copy of some problems and, if given, of only some variables of each."""
    at = problems if variables is None else (problems[:, None], variables)
    arrays = (duals.rows, duals.lower, duals.upper, duals.coef, duals.gradient, duals.travel)
    rows, lower, upper, coef, gradient, travel = (array[at] for array in arrays)
    sizes = np.minimum(duals.sizes[problems], rows.shape[1])
    gamma, per_sign = duals.gamma[problems], duals.per_sign[problems]
    return Duals(rows, lower, upper, coef, gradient, travel, sizes, gamma, per_sign)


def _groups(duals: Duals) -> np.ndarray:
    """Masks of shape (1 or 2, problems, width): the variables whose sum is held fixed together."""
    second = duals.per_sign[:, None] & (duals.lower < 0)
    return np.stack([~second, second] if duals.per_sign.any() else [~second])


def _movable(duals: Duals, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Gradients of the variables that can rise (else inf), and of those that can fall (-inf)."""
    rising = np.where(groups & (duals.coef < duals.upper), duals.gradient, np.inf)
    falling = np.where(groups & (duals.coef > duals.lower), duals.gradient, -np.inf)
    return rising, falling


def _gaps(duals: Duals) -> np.ndarray:
    rising, falling = _movable(duals, _groups(duals))
    return (falling.max(axis=2) - rising.min(axis=2)).max(axis=0)


def _select(duals: Duals, kept: np.ndarray, size: int) -> np.ndarray:
    """Each problem's worst violators from both ends of the gradient, and those marked `kept`."""
    rising, falling = _movable(duals, _groups(duals))
    queues = np.concatenate([rising, -falling])
    place = queues.argsort(axis=2, kind="stable").argsort(axis=2)
    priority = np.where(queues < np.inf, place, np.inf).min(axis=0)
    priority[kept] = np.minimum(priority[kept], 0.5)
    return priority.argsort(axis=1, kind="stable")[:, :size]


def _solve(sub: Duals, K: np.ndarray, tol: np.ndarray, max_steps: np.ndarray) -> np.ndarray:
    """Take pair steps in place until each problem reaches `tol`, and return how many each took."""
    each, groups = np.arange(len(K)), _groups(sub)
    diagonal = np.einsum("pii->pi", K)
    steps, running = np.zeros(len(K), dtype=np.int64), np.ones(len(K), dtype=bool)
    while True:
        rising, falling = _movable(sub, groups)
        gaps = falling.max(axis=2) - rising.min(axis=2)
        group = gaps.argmax(axis=0)
        running &= (gaps[group, each] > tol) & (steps < max_steps)
        if not running.any():
            return steps

        # Raise the variable with the least gradient, and lower the one that then gains most.
        i = rising[group, each].argmin(axis=1)
        row = K[each, i]
        slope = falling[group, each] - sub.gradient[each, i, None]
        curvature = diagonal + diagonal[each, i, None] - 2 * row
        newton = slope / np.where(curvature > 0, curvature, MIN_CURVATURE)
        j = np.where(slope > 0, slope * newton, -1.0).argmax(axis=1)

        old_i, upper = sub.coef[each, i], sub.upper[each, i]
        old_j, lower = sub.coef[each, j], sub.lower[each, j]
        headroom, legroom = upper - old_i, old_j - lower
        length = np.minimum(newton[each, j], np.minimum(headroom, legroom))
        new_i = np.where(length >= headroom, upper, old_i + length)
        new_j = np.where(length >= legroom, lower, old_j - length)
        running &= np.isfinite(length) & ((new_i != old_i) | (new_j != old_j))

        moved = np.flatnonzero(running)
        sub.coef[moved, i[moved]], sub.coef[moved, j[moved]] = new_i[moved], new_j[moved]
        change = (new_i - old_i)[:, None] * row + (new_j - old_j)[:, None] * K[each, j]
        sub.gradient[moved] += change[moved]
        steps += running


def _round(
    source: GenericSource,
    duals: Duals,
    problems: np.ndarray,
    variables: np.ndarray,
    tol: np.ndarray,
    max_steps: np.ndarray,
) -> np.ndarray:
    """Solve for some variables of some problems, and bring those problems' gradients up to date."""
    sub = _subset(duals, problems, variables)
    before = sub.coef.copy()
    steps = _solve(sub, source.blocks(sub.rows, sub.gamma), tol, max_steps)
    duals.coef[problems[:, None], variables] = sub.coef

    change = sub.coef - before
    duals.travel[problems[:, None], variables] += np.abs(change)
    moved_first = np.argsort(change == 0, axis=1, kind="stable")
    moved = moved_first[:, : np.count_nonzero(change, axis=1).max()]
    columns, weights = (np.take_along_axis(array, moved, axis=1) for array in (sub.rows, change))
    duals.gradient[problems] += source.sums(duals.rows[problems], columns, weights, sub.gamma)
    return steps


def advance(
    source: GenericSource, duals: Duals, limits: AdvanceLimits, plan: RoundPlan
) -> np.ndarray:
    """`DualSource.advance` for duals on the host, which are updated in place."""
    steps = np.zeros(len(duals.sizes), dtype=np.int64)
    stalled, size = duals.sizes == 0, plan.working_set
    # Freeing a round's newcomers once more stops the rounds from undoing each other's work.
    kept = np.zeros(duals.coef.shape, dtype=bool)
    with np.errstate(all="ignore"):
        for _ in range(0 if stalled.all() else ROUNDS_PER_CALL):
            gaps = _gaps(duals)
            waiting = np.flatnonzero((gaps > limits.tol) & (steps < limits.max_steps) & ~stalled)
            if not len(waiting):
                break
            # Solving a part more exactly than this is wasted, as its next round will move it again.
            tol = np.maximum(limits.tol, np.where(duals.sizes > size, plan.round_share * gaps, 0.0))
            allowed = np.minimum(limits.max_steps - steps, STEPS_PER_VARIABLE * size)
            for start in range(0, len(waiting), PROBLEMS_AT_ONCE):
                problems = waiting[start : start + PROBLEMS_AT_ONCE]
                variables = _select(_subset(duals, problems), kept[problems], size)
                taken = _round(source, duals, problems, variables, tol[problems], allowed[problems])
                steps[problems] += taken
                stalled[problems] = taken == 0
                new = ~kept[problems[:, None], variables]
                kept[problems] = False
                kept[problems[:, None], variables] = new & (new.cumsum(axis=1) <= size // 2)
    return steps
