"""Kernel SVMs with several outputs: a problem for each target, label or class against the rest.

All of them join one batch over one matrix, and their model holds each support vector once.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import fields, replace

import numpy as np

from ..solvers.smo import DualSolutions
from .forms import ClassPairs, Formulation, Guess, OneClass, Regression, Start, Support, SvmSettings
from .points import Points, SortedRows
from .problems import RaggedBatch, by_group, joined


def formulate(form: str, rows: SortedRows, weight: np.ndarray | None) -> Formulation:
    """`weight` has an entry for each row or, with several outputs, perhaps a column for each."""
    if rows.outputs:
        parts = zip(rows.outputs, columns_of(weight, len(rows.outputs)), strict=True)
        return Heads(rows, [formulate(form, *part) for part in parts])
    if form in ("c_svc", "nu_svc"):
        return ClassPairs(Points(rows, weight))
    return (OneClass if form == "one_class" else Regression)(Points(rows, weight))


def columns_of(weight: np.ndarray | None, n_outputs: int) -> Sequence[np.ndarray | None]:
    return list(weight.T) if weight is not None and weight.ndim == 2 else [weight] * n_outputs


class Heads(Formulation):
    """Forms of one output each, side by side. Each has its own points."""

    def __init__(self, data: SortedRows, parts: list[Formulation]) -> None:
        self.data, self.parts, self.n_points = data, parts, max(part.n_points for part in parts)
        # A pair's value favours its first class, which lacks the label.
        self.sign = -1.0 if isinstance(parts[0], ClassPairs) else 1.0
        self._layout: list[tuple[int, int]] = []

    @property
    def guessed_rows(self) -> np.ndarray:
        return np.arange(self.data.n_rows)

    def thinned(self, stride: int) -> Heads:
        return Heads(self.data, [part.thinned(stride) for part in self.parts])

    def problems(self, settings: SvmSettings, start: Start | None, guess: Guess) -> RaggedBatch:
        groups = []
        for j, part in enumerate(self.parts):
            own = slice(j, j + 1)
            begun = start and Start(
                start.rows, self.sign * start.coef[:, own], start.C, *(x[own] for x in start[3:])
            )
            rough = None if guess is None else self.sign * guess[part.guessed_rows, own]
            groups.append(part.problems(settings, begun, rough))
        self._layout = [group.counts for group in groups]
        return joined(groups)

    def _supports(self, settings: SvmSettings, solved: DualSolutions) -> Iterator[Support]:
        for part, own in zip(self.parts, by_group(solved, self._layout), strict=True):
            yield part.support(settings, own)

    def support(self, settings: SvmSettings, solved: DualSolutions) -> Support:
        supports = list(self._supports(settings, solved))
        used = np.zeros(self.data.n_rows, bool)
        for each in supports:
            used[each.rows] = True
        place = used.cumsum() - 1
        coef = np.zeros((len(supports), place[-1] + 1))
        for column, each in zip(coef, supports, strict=True):
            column[place[each.rows]] = self.sign * each.coef[:, 0]
        names = (each.name for each in fields(DualSolutions) if each.name != "coef")
        whole = {name: np.concatenate([vars(x.solved)[name] for x in supports]) for name in names}
        whole["intercept"] *= self.sign
        # An output without vectors is a constant, which no rounding changes.
        scale = min((each.scale for each in supports if len(each.rows)), default=1.0)
        return Support(replace(solved, **whole), used.nonzero()[0], coef.T.copy(), scale=scale)
