"""A batch of linear problems, how far to solve them, and their solutions."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ...backends.linear import Design
from ...backends.protocol import Array
from .losses import Loss, Piecewise
from .plan import LinearPlan, LinearShape

# A bound on the gradient says little about the objective when `tol` is loose or the columns differ
# in scale. So a fit also goes on until the objective is within about this share of the optimum.
OBJECTIVE_SHARE = 5e-5


@dataclass(frozen=True, eq=False)
class LinearProblem:
    """``min loss(W X') + l1 |w|_1 + l2 |w|^2 / 2 - linear_term . W``.

    Without an L1 term, `l2` is one or zero.
    """

    loss: Loss
    l1: float = 0.0
    l2: float = 1.0
    free_bias: bool = False  # the last weight is not penalised
    linear_term: Array | None = None

    @property
    def design(self) -> Design:
        return self.loss.design

    @property
    def count(self) -> int:
        return self.loss.count

    @cached_property
    def shape(self) -> LinearShape:
        design, loss = self.design, self.loss
        return LinearShape(
            design.n_rows,
            design.width,
            loss.target.shape[0],
            loss.family,
            loss.coupled,
            l1=self.l1 > 0,
            unit_ridge=self.l2 == 1 and not (self.l1 or self.free_bias),
            one_class=self.free_bias and self.linear_term is not None,
            distributed=loss.distributed,
            l2=self.l2 > 0,
        )

    @cached_property
    def penalised(self) -> Array:
        """One for each weight with a penalty, else zero; of shape (1, width)."""
        mask = np.ones((1, self.design.width))
        mask[0, -1] = not self.free_bias
        return self.design.backend.asarray(mask)

    def totals(self, values: Array) -> np.ndarray:
        return self.loss.totals(values)

    def dots(self, A: Array, B: Array) -> np.ndarray:
        return self.loss.totals(self.design.dots(A, B))

    def largest(self, values: Array) -> np.ndarray:
        """Each problem's largest magnitude, on the host."""
        xp = self.design.xp
        on_host = self.design.backend.to_host(xp.max(xp.abs(values), axis=1))
        return on_host.max(keepdims=True) if self.loss.coupled else on_host

    def penalty(self, W: Array) -> np.ndarray:
        """All of the objective but the loss."""
        kept, xp = W[:, :-1] if self.free_bias else W, self.design.xp
        value = self.l2 / 2 * self.dots(kept, kept) if self.l2 else np.zeros(self.count)
        if self.l1:
            value += self.l1 * self.totals(xp.sum(xp.abs(kept), axis=1))
        return value if self.linear_term is None else value - self.dots(self.linear_term, W)

    def objective(self, W: Array, Z: Array) -> np.ndarray:
        return self.penalty(W) + self.totals(self.loss.value(Z))

    def without_shift(self, W: Array) -> Array:
        """W less its mean over the classes, where that keeps the loss and lowers the penalty."""
        if not self.loss.shift_invariant or self.l1:
            return W
        return W - self.design.xp.sum(W, axis=0) / W.shape[0]

    def negligible(self, at_zero: np.ndarray) -> np.ndarray:
        """A size to hold errors against where the objective, `at_zero` at first, tends to zero.

        It does without a penalty on separable rows, and with a free bias if one class has all the
        weight. There is then no optimum.
        """
        return at_zero * (1e-14 * self.free_bias if self.l1 or self.l2 else 1e-4)

    def primal_tol(self, tol: float) -> np.ndarray:
        """LIBLINEAR's bound on the gradient, relative to that at zero."""
        if self.loss.regression:
            return np.full(self.count, tol)
        rows, surplus = self.loss.balance()
        return tol * np.maximum((rows - np.abs(surplus)) / 2, 1) / np.maximum(rows, 1)

    def dual_tol(self, tol: float) -> np.ndarray:
        """LIBLINEAR's bound on KKT violations: on their sum in regression, else on their range."""
        loss, xp = self.loss, self.design.xp
        if not (isinstance(loss, Piecewise) and loss.regression):
            return np.full(self.count, tol)
        at_zero = xp.maximum(xp.abs(loss.target) - loss.epsilon, 0.0)
        return tol * self.dots(at_zero, xp.astype(loss.cost > 0, xp.float64))

    def some(self, indices: np.ndarray) -> LinearProblem:
        """The problems at these host indices, which have no linear term."""
        index, xp = self.design.backend.asarray(indices), self.design.xp
        loss = self.loss.mapped(self.design, lambda values: xp.take(values, index, axis=0))
        return dataclasses.replace(self, loss=loss)

    def restricted(self, keep: Array, duals: Array) -> tuple[LinearProblem, Array]:
        """The problem in which the rows outside a mask keep their `duals`, and the other rows."""
        xp = self.design.xp
        rows = xp.nonzero(keep)[0]
        loss = self.loss.mapped(self.design.take(rows), lambda each: xp.take(each, rows, axis=1))
        fixed = self.design.backward(duals * xp.astype(~keep, xp.float64))
        fixed = fixed if self.linear_term is None else fixed + self.linear_term
        return dataclasses.replace(self, loss=loss, linear_term=fixed), rows


@dataclass(frozen=True)
class LinearControl:
    """How to solve a batch, and how far."""

    plan: LinearPlan
    tol: float  # of LIBLINEAR's criteria
    max_iter: int  # Newton steps, plus coordinate visits in units of a whole sweep
    dual: bool | None = None  # use the dual criterion for a smooth loss; None for wide data only
    seed: int = 0
    progress: Callable[[float], None] | None = None  # gets the objectives' sum at each iteration
    max_gradient: float | None = None  # scikit-learn's bound on each entry, which replaces `tol`
    column_noise: np.ndarray | None = None  # the typical rounding error in each column of X

    def report(self, objective: np.ndarray) -> None:
        if self.progress is not None:
            self.progress(float(objective.sum()))


@dataclass
class LinearSolution:
    """`W` and `duals` are on the backend; the rest are host arrays, one entry a problem."""

    W: Array
    duals: Array | None  # from the methods that keep them
    objective: np.ndarray
    n_iter: np.ndarray
    converged: np.ndarray


def require_finite(*values: np.ndarray) -> None:
    if not all(math.isfinite(value) for each in values for value in each.tolist()):
        raise ValueError(
            "The objective or its gradient overflows float64: X, y, C or the weights are too "
            "large. Scale the data, or use a smaller C."
        )
