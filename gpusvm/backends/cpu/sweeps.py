"""Compiled coordinate descent for the linear models."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ..linear_protocol import CRAMMER_SINGER, FreeSetPlan, LassoModel, LossTerms, Swept
from ..native import load


def _sweep(name: str, problems: int, *arguments: Any) -> Swept:
    outcomes = np.empty((problems, 2))
    getattr(load("linear"), name)(*arguments, outcomes)
    return Swept(outcomes[:, 0], outcomes[:, 1] > 0)


class CpuSweeper:
    """A `Sweeper` over a native view of the rows. `columns` returns a view of their transpose."""

    def __init__(self, rows: Any, bias: float, columns: Callable[[], Any]) -> None:
        self._rows, self._bias, self._columns = rows, bias, columns

    def duals(
        self,
        terms: LossTerms,
        duals: np.ndarray,
        W: np.ndarray,
        tol: np.ndarray,
        max_passes: np.ndarray,
        seed: int,
        free_set: FreeSetPlan,
    ) -> Swept:
        target, cost = terms.target, terms.cost
        if terms.kind != CRAMMER_SINGER:
            loss = terms.kind, terms.sigma < np.inf, terms.epsilon, target, cost
            arguments = (*loss, duals, W, tol, max_passes, seed, free_set)
            return _sweep("dual_sweeps", len(W), self._rows, *arguments)
        shares = np.ascontiguousarray((cost * target - duals).T)
        joint = target.argmax(axis=0), cost, shares, W, tol[0], max_passes[0], seed
        swept = _sweep("crammer_singer_sweeps", 1, self._rows, *joint)
        duals[:] = cost * target - shares.T
        return swept

    def side_by_side(
        self, squared: bool, values: np.ndarray, tol: float, max_passes: float, seed: int
    ) -> np.ndarray:
        passes = np.empty(len(values))
        arguments = squared, values, tol, max_passes, seed, passes
        load("linear").side_by_side_sweeps(self._rows, *arguments)
        return passes

    def softmax(
        self,
        labels: np.ndarray,
        cost: np.ndarray,
        intercepts: np.ndarray,
        mobility: np.ndarray,
        width: int,
        tol: tuple[float, float],
        max_passes: float,
        seed: int,
    ) -> tuple[np.ndarray, np.ndarray, Swept]:
        W, duals = np.empty((len(mobility), width)), np.empty((len(mobility), len(labels)))
        arguments = labels, cost, intercepts, mobility, W, duals, *tol, max_passes, seed
        return W, duals, _sweep("softmax_sweeps", 1, self._rows, *arguments)

    def pairs(
        self, cost: np.ndarray, duals: np.ndarray, W: np.ndarray, tol: float, max_passes: float
    ) -> Swept:
        return _sweep("pair_sweeps", 1, self._rows, cost, duals, W, tol, max_passes)

    def lasso(
        self,
        H: np.ndarray,
        model: LassoModel,
        V: np.ndarray,
        tol: np.ndarray,
        max_passes: float,
        seed: int,
    ) -> Swept:
        columns = None if H.ndim == 3 else self._columns()
        return _sweep("lasso", len(V), columns, self._bias, H, *model, V, tol, max_passes, seed)
