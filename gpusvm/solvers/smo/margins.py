"""The tolerance to work to where the solution will be divided by its margin, as nu-SVC's is.

The division magnifies the error, so a narrow margin calls for a gap below `tol`. But where the
classes overlap more than nu allows, the margin is zero or nearly so: its estimate sinks with the
gap, no gap is small enough, and the model gets no better. The search therefore has a budget.
"""

from __future__ import annotations

import numpy as np

from .batch import KktGaps
from .plan import SmoPlan

_NEVER = np.iinfo(np.int64).max


class MarginSearch:
    """Arrays have an entry for each problem."""

    def __init__(self, tol: np.ndarray, share: float, sizes: np.ndarray, plan: SmoPlan) -> None:
        """The aim is a gap of at most `share` of the margin."""
        self._tol, self._share, self._sizes, self._plan = tol, share, sizes, plan
        self._ends_at = np.full(len(tol), _NEVER)  # the step count, once `tol` has been met
        self.tol = tol  # to work to
        self.steps_left = self._ends_at

    def update(self, gaps: KktGaps, n_iter: np.ndarray, failing: np.ndarray) -> np.ndarray:
        """Revise `tol` after some steps, and say where it changed. `failing` ends a search."""
        plan, asked, levels = self._plan, self._tol, gaps.multipliers()
        wanted = np.maximum(self._share / 2 * np.abs(levels[0] - levels[-1]) / 2, 1e-6 * asked)
        # The margin is only known to within the gap, so close in on it by stages.
        wanted = np.minimum(np.maximum(wanted, gaps.gap / 100), asked)
        begins = (self._ends_at == _NEVER) & (gaps.gap <= asked)
        budget = n_iter + plan.margin_steps(n_iter, self._sizes)
        self._ends_at = np.where(begins, np.minimum(budget, plan.step_limit), self._ends_at)
        self._ends_at[failing] = 0
        searching = (n_iter < self._ends_at) & (self._ends_at != _NEVER)
        self.steps_left = np.where(searching, self._ends_at - n_iter, _NEVER)
        before, self.tol = self.tol, np.where(searching, wanted, asked)
        return (self.tol < before / 1.5) | (~searching & (before < asked))
