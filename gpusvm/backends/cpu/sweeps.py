"""Compiled inner loops of the linear solvers: losses, and sweeps of coordinate descent."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ..linear import CRAMMER_SINGER, Form
from .native import load


class Swept(NamedTuple):
    """How coordinate descent ended, per problem."""

    passes: np.ndarray  # coordinate visits, in units of a whole sweep
    converged: np.ndarray


def _sweep(name: str, problems: int, *arguments: Any) -> Swept:
    outcomes = np.empty((problems, 2))
    getattr(load("linear"), name)(*arguments, outcomes)
    return Swept(outcomes[:, 0], outcomes[:, 1] > 0)


def stored_lasso(
    H: np.ndarray,
    gradient: np.ndarray,
    penalty: np.ndarray,
    V: np.ndarray,
    tol: np.ndarray,
    max_passes: float,
    seed: int,
) -> Swept:
    """Lower ``gradient'd + d'Hd / 2 + penalty'|V + d|`` for each problem, adding d to V.

    A problem stops when its violations add up to `tol`, and is skipped if that is infinite.
    """
    diagonal = np.diagonal(H, axis1=1, axis2=2).copy()
    return _sweep("stored_lasso", len(V), H, gradient, diagonal, penalty, V, tol, max_passes, seed)


class Loops:
    """Those over the rows of a `CpuDesign`."""

    def __init__(self, design: Any) -> None:
        self._design = design

    def try_lengths(
        self, form: Form, Z: np.ndarray, shift: np.ndarray, lengths: np.ndarray, *out: np.ndarray
    ) -> None:
        """A smooth loss at ``Z + length * shift``, for each problem whose length is not NaN.

        `out` takes those values, the pulls, the curvatures, and three sums for each problem: the
        loss, minus its slope along the shift, and its second derivative. The first two may be one
        array.
        """
        load("linear").try_lengths(*form, Z, shift, lengths, *out)

    def dual_sweeps(
        self,
        form: Form,
        duals: np.ndarray,
        W: np.ndarray,
        tol: np.ndarray,
        max_passes: np.ndarray,
        seed: int,
    ) -> Swept:
        """Dual coordinate descent, which updates `duals` and ``W = duals X`` in place.

        `tol` bounds the sum of the KKT violations in regression, and their range otherwise.
        """
        if form.kind == CRAMMER_SINGER:
            return self._joint_sweeps(form.target, form.cost, duals, W, tol, max_passes, seed)
        loss = form.kind, form.sigma < np.inf, form.epsilon, form.target, form.cost
        arguments = (*loss, duals, W, tol, max_passes, seed)
        return _sweep("dual_sweeps", len(W), self._design.view, *arguments)

    def _joint_sweeps(
        self,
        onehot: np.ndarray,
        cost: np.ndarray,
        duals: np.ndarray,
        W: np.ndarray,
        tol: np.ndarray,
        max_passes: np.ndarray,
        seed: int,
    ) -> Swept:
        """As `dual_sweeps`, for one problem whose classes are the rows of the batch."""
        shares = np.ascontiguousarray((cost * onehot - duals).T)
        arguments = (onehot.argmax(axis=0), cost, shares, W, tol[0], max_passes[0], seed)
        swept = _sweep("crammer_singer_sweeps", 1, self._design.view, *arguments)
        duals[:] = cost * onehot - shares.T
        return swept

    def pair_sweeps(
        self, cost: np.ndarray, duals: np.ndarray, W: np.ndarray, tol: float, max_passes: float
    ) -> Swept:
        """As `dual_sweeps`, for the one-class problem, whose duals keep their sum."""
        return _sweep("pair_sweeps", 1, self._design.view, cost, duals, W, tol, max_passes)

    def factored_lasso(
        self,
        D: np.ndarray,
        gradient: np.ndarray,
        diagonal: np.ndarray,
        penalty: np.ndarray,
        V: np.ndarray,
        tol: np.ndarray,
        max_passes: float,
        seed: int,
    ) -> Swept:
        """As `stored_lasso`, with ``H = X' diag(D) X``. The first call copies X by columns."""
        arguments = (self._design.bias, D, gradient, diagonal, penalty, V, tol, max_passes, seed)
        return _sweep("factored_lasso", len(V), self._design.transposed.view, *arguments)
