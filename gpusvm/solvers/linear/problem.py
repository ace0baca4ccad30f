"""A batch of linear problems, how far to solve them, and their solutions."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ...backends.linear import Design
from ...backends.protocol import Array
from .losses import Loss, Piecewise

# LIBLINEAR's criteria say little about the objective when `tol` is loose or the columns differ in
# scale. So a fit also goes on until the objective is within about this share of the optimum.
OBJECTIVE_SHARE = 5e-5


@dataclass(frozen=True, eq=False)
class Problem:
    """``min loss(W X') + penalty(W) - tilt . W``, where the penalty is |w|^2 / 2 or |w|_1."""

    loss: Loss
    l1: bool = False
    free_bias: bool = False  # the last weight is not penalised
    tilt: Array | None = None

    @property
    def design(self) -> Design:
        return self.loss.design

    @property
    def count(self) -> int:
        return self.loss.count

    @property
    def regression(self) -> bool:
        return isinstance(self.loss, Piecewise) and self.loss.regression

    def penalised(self) -> Array:
        """One for each weight with a penalty, else zero; of shape (1, width)."""
        mask = np.ones((1, self.design.width))
        mask[0, -1] = not self.free_bias
        return self.design.backend.asarray(mask)

    def host(self, values: Array) -> np.ndarray:
        """Sums over the rows of the batch, as one host number per problem."""
        on_host = self.design.backend.to_host(values)
        return on_host.sum(keepdims=True) if self.loss.coupled else on_host

    def dots(self, A: Array, B: Array) -> np.ndarray:
        return self.host(self.design.dots(A, B))

    def penalty(self, W: Array) -> np.ndarray:
        """All of the objective but the loss."""
        kept = W[:, :-1] if self.free_bias else W
        xp = self.design.xp
        value = self.host(xp.sum(xp.abs(kept), axis=1)) if self.l1 else self.dots(kept, kept) / 2
        return value if self.tilt is None else value - self.dots(self.tilt, W)

    def objective(self, W: Array, Z: Array) -> np.ndarray:
        return self.penalty(W) + self.host(self.loss.value(Z))

    def bend(self, curvature: Array, shift: Array) -> np.ndarray:
        """The loss's second derivative along a change in Z."""
        shift = self.loss.effective(curvature, shift)
        return self.dots(curvature * shift, shift)

    def balance(self) -> tuple[np.ndarray, np.ndarray]:
        """How many rows have a cost, and by how many the positive ones outnumber the others."""
        xp = self.design.xp
        signs = self.loss.target * xp.astype(self.loss.cost > 0, xp.float64)
        return self.dots(signs, signs), self.host(xp.sum(signs, axis=1))

    def primal_tol(self, tol: float) -> np.ndarray:
        """LIBLINEAR's bound on the gradient, relative to that at zero."""
        if self.regression:
            return np.full(self.count, tol)
        rows, surplus = self.balance()
        return tol * np.maximum((rows - np.abs(surplus)) / 2, 1) / np.maximum(rows, 1)

    def dual_tol(self, tol: float) -> np.ndarray:
        """LIBLINEAR's bound on KKT violations: on their sum in regression, else on their range."""
        loss, xp = self.loss, self.design.xp
        if not (isinstance(loss, Piecewise) and loss.regression):
            return np.full(self.count, tol)
        at_zero = xp.maximum(xp.abs(loss.target) - loss.epsilon, 0.0)
        return tol * self.dots(at_zero, xp.astype(loss.cost > 0, xp.float64))

    def one(self, k: int) -> Problem:
        tilt = None if self.tilt is None else self.tilt[k : k + 1, :]
        loss = self.loss.mapped(self.design, lambda values: values[k : k + 1, :])
        return dataclasses.replace(self, loss=loss, tilt=tilt)

    def some(self, indices: np.ndarray) -> Problem:
        """The problems at these host indices, which have no tilt."""
        index, xp = self.design.backend.asarray(indices), self.design.xp
        loss = self.loss.mapped(self.design, lambda values: xp.take(values, index, axis=0))
        return dataclasses.replace(self, loss=loss)

    def restricted(self, keep: Array, pull: Array) -> tuple[Problem, Array]:
        """The problem in which the rows outside a mask keep their pull, and the other rows."""
        xp = self.design.xp
        rows = xp.nonzero(keep)[0]
        loss = self.loss.mapped(self.design.take(rows), lambda each: xp.take(each, rows, axis=1))
        tilt = self.design.backward(pull * xp.astype(~keep, xp.float64))
        tilt = tilt if self.tilt is None else tilt + self.tilt
        return dataclasses.replace(self, loss=loss, tilt=tilt), rows


@dataclass(frozen=True)
class Control:
    """`progress` is called after each iteration with the sum of the objectives."""

    tol: float
    max_iter: int  # Newton steps, plus coordinate visits in units of a whole sweep
    dual: bool | None = None  # begin with dual coordinate descent; None leaves it to the solver
    seed: int = 0
    progress: Callable[[float], None] | None = None

    def report(self, objective: np.ndarray) -> None:
        if self.progress is not None:
            self.progress(float(objective.sum()))


@dataclass
class Solution:
    """`W` and `duals` are on the backend; the rest are host arrays, one entry a problem."""

    W: Array
    duals: Array | None  # the pulls, from the methods that keep them
    objective: np.ndarray
    n_iter: np.ndarray
    converged: np.ndarray


def require_finite(*values: np.ndarray) -> None:
    if not all(math.isfinite(value) for each in values for value in each.tolist()):
        raise ValueError(
            "The objective or its gradient overflows float64: X, y, C or the weights are too "
            "large. Scale the data, or use a smaller C."
        )
