"""Losses as functions of the decision values Z, of shape (problems, rows).

A row's *dual* is minus the loss's derivative. At the optimum of an L2-penalised problem it is the
row's dual variable, and ``W = duals @ X``. The non-smooth losses are maxima over bounded duals.
`smoothed` subtracts ``(dual - anchor)^2 / (2 sigma cost)`` inside that maximum, which gives the
differentiable function that the augmented Lagrangian method minimises.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal, Self

import numpy as np

from ...backends import linear_protocol as kinds
from ...backends.linear import Design
from ...backends.linear_protocol import LossPoint, LossTerms
from ...backends.protocol import Array


@dataclass(frozen=True, eq=False)
class Loss:
    """A loss whose Hessian by the weights is ``X' diag(curvature) X`` for each problem."""

    design: Design
    target: Array  # +-1 in classification; one-hot for coupled classes
    cost: Array  # C times the row's weight

    coupled: ClassVar[bool] = False  # the rows of the batch are the classes of a single problem
    shift_invariant: ClassVar[bool] = False  # the solvers must fix what all classes share
    distributed: ClassVar[bool] = False

    @property
    def xp(self) -> Any:
        return self.design.xp

    @property
    def family(self) -> Literal["logistic", "quadratic", "non-smooth"]:
        return "logistic"

    @property
    def smooth(self) -> bool:
        return self.family != "non-smooth"

    @property
    def regression(self) -> bool:
        return self.terms.kind == kinds.REGRESSION

    @cached_property
    def inverse_cost(self) -> Array:
        """Zero for the rows that cost nothing."""
        return 1.0 / self.xp.where(self.cost > 0, self.cost, math.inf)

    @property
    def terms(self) -> LossTerms:
        raise NotImplementedError

    @property
    def count(self) -> int:
        return 1 if self.coupled else self.target.shape[0]

    def totals(self, values: Array) -> np.ndarray:
        """From a number for each row of the batch, one on the host for each problem."""
        on_host = self.design.backend.to_host(values)
        return on_host.sum(keepdims=True) if self.coupled else on_host

    def balance(self) -> tuple[np.ndarray, np.ndarray]:
        """How many rows have a cost, and by how many the positive ones outnumber the others."""
        signs = self.target * self.xp.astype(self.cost > 0, self.xp.float64)
        return self.totals(self.design.dots(signs, signs)), self.totals(self.xp.sum(signs, axis=1))

    def at(self, Z: Array) -> LossPoint:
        return self.design.evaluate(self, Z)

    def formula(self, Z: Array) -> LossPoint:
        """`at`, in array-API code."""
        raise NotImplementedError

    def value(self, Z: Array) -> Array:
        return self.at(Z).value

    def hessian(self, curvature: Array) -> Array:
        return self.design.gram(curvature)

    def rough(self) -> Self:
        """For Hessians only, which may be in float32."""
        return self.mapped(self.design.rough(), lambda values: values)

    def hessian_times(self, curvature: Array, V: Array) -> Array:
        return self.design.normal(curvature, V)

    def own_curvature(self, curvature: Array) -> Array:
        """The second derivative by each decision value alone."""
        return curvature

    def column_moments(self, curvature: Array, with_sums: bool) -> list[Array]:
        """The Hessian's diagonal and, if wanted, the columns' sums under the same weights."""
        own, design = self.own_curvature(curvature), self.design
        return [design.squares(own), design.backward(own)] if with_sums else [design.squares(own)]

    def curvature_along(self, curvature: Array, shift: Array) -> Array:
        """The second derivative along a change in Z."""
        return self.design.dots(curvature * shift, shift)

    def dual_value(self, duals: Array) -> Array:
        """The minimum over Z of ``loss(Z) + duals . Z``."""
        raise NotImplementedError

    def mapped(self, design: Design, pick: Callable[[Array], Array]) -> Self:
        """The loss of a part of the batch."""
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        arrays = {name: pick(value) for name, value in fields.items() if hasattr(value, "shape")}
        return dataclasses.replace(self, design=design, **arrays)


class CoupledLoss(Loss):
    """One problem over all classes, whose `cost` has one row.

    With a row's curvatures d, its Hessian by its decision values is ``diag(d) - d d' / sum(d)``.
    """

    coupled: ClassVar[bool] = True

    def _shares(self, curvature: Array) -> Array:
        return curvature / self.xp.maximum(self.xp.sum(curvature, axis=0), 1e-300)

    def hessian(self, curvature: Array) -> Array:
        """One matrix, over the weights of all classes end to end."""
        xp, design, classes = self.xp, self.design, curvature.shape[0]
        if self.family != "logistic" or design.costs.sweeps:  # few lie on a margin, or are sampled
            rows = xp.nonzero(xp.max(curvature, axis=0))[0]
            if 0 < rows.shape[0] < 0.7 * design.n_rows:
                design, curvature = design.take(rows), xp.take(curvature, rows, axis=1)
        shares, width, put = self._shares(curvature), design.width, design.backend.asarray
        first, second = np.triu_indices(classes, 1)
        blocks = [design.zeros(1, width, width), design.pair_grams(curvature, shares)]
        places = np.zeros((classes, classes), int)
        places[first, second] = places[second, first] = 1 + np.arange(len(first))
        pairs = xp.take(xp.concat(blocks), put(places.ravel()), axis=0)
        pairs = xp.reshape(pairs, (classes, classes, width, width))
        # A class's own block is the sum of its pairs', which keeps more digits than 1 - share.
        own = put(np.eye(classes)[..., None, None]) * xp.sum(pairs, axis=0)
        order = classes * width
        return xp.reshape(xp.permute_dims(own - pairs, (0, 2, 1, 3)), (1, order, order))

    def hessian_times(self, curvature: Array, V: Array) -> Array:
        return self.design.coupled_normal(curvature, V)

    def own_curvature(self, curvature: Array) -> Array:
        own = self._shares(curvature)
        own *= -1.0
        own += 1 + 1e-15  # positive despite rounding
        own *= curvature
        return own

    def curvature_along(self, curvature: Array, shift: Array) -> Array:
        centred = shift - self.xp.sum(self._shares(curvature) * shift, axis=0)
        return super().curvature_along(curvature, centred)


class Multinomial(CoupledLoss):
    """``cost * (log(sum(exp(z))) - z[y])``. The curvatures are the cost times the probabilities."""

    shift_invariant: ClassVar[bool] = True

    @cached_property
    def terms(self) -> LossTerms:
        return LossTerms(kinds.MULTINOMIAL, 1.0, 0.0, 0.0, self.target, self.target, self.cost)

    def formula(self, Z: Array) -> LossPoint:
        xp, target = self.xp, self.target
        below_top = Z - xp.max(Z, axis=0)
        odds = xp.exp(xp.maximum(below_top, -200.0))  # so that their products stay normal numbers
        # Apart from the row's own class, so that a small loss and its derivative keep their digits.
        rest, behind = odds * self._not_target, xp.sum(below_top * target, axis=0)
        others = xp.sum(rest, axis=0)
        excess = others + xp.expm1(behind)  # of the odds' sum over one
        scale, losses = self.cost / (1 + excess), xp.log1p(excess) - behind
        value = self.design.dots(self.cost, losses[None, :])
        return LossPoint(value, scale * (target * others - rest), scale * odds)

    @cached_property
    def _not_target(self) -> Array:
        return 1 - self.target

    def dual_value(self, duals: Array) -> Array:
        shares = self.xp.maximum(self.target - duals * self.inverse_cost, 1e-300)
        return -self.design.dots(self.cost * shares, self.xp.log(shares))


class Logistic(Loss):
    @cached_property
    def terms(self) -> LossTerms:
        return LossTerms(kinds.LOGISTIC, 1.0, 0.0, 0.0, self.target, self.target, self.cost)

    def formula(self, Z: Array) -> LossPoint:
        xp = self.xp
        wrong = self._against * Z
        odds = xp.exp(xp.minimum(wrong, 40.0))  # beyond it, 1 + odds rounds to odds
        value = self.design.dots(self.cost, xp.maximum(xp.log1p(odds), wrong))
        right = 1.0 / (1.0 + odds)
        odds *= right
        odds *= self.cost
        right *= odds
        odds *= self.target
        return LossPoint(value, odds, right)

    @cached_property
    def _against(self) -> Array:
        return -self.target

    def dual_value(self, duals: Array) -> Array:
        xp = self.xp
        share = xp.minimum(xp.maximum(xp.abs(duals) * self.inverse_cost, 1e-300), 1 - 1e-16)
        return -self.design.dots(self.cost, share * xp.log(share) + (1 - share) * xp.log1p(-share))


@dataclass(frozen=True, eq=False)
class Piecewise(Loss):
    """``cost * max over u of u (target - z) - epsilon |u| - u^2 / (2 sigma)``.

    ``|u| <= bound``, and except in regression u has the target's sign, or is positive. The squared
    losses have ``sigma = 2`` and no finite bound. The hinge, the epsilon-insensitive and the
    one-class loss have no last term. The dual is ``cost * u``.
    """

    bound: float = 1.0
    sigma: float = math.inf
    epsilon: float = 0.0
    two_sided: bool = False  # regression
    centre: Array | None = None  # stands for the target in the residual, once smoothed

    @property
    def family(self) -> Literal["logistic", "quadratic", "non-smooth"]:
        return "quadratic" if self.sigma < math.inf else "non-smooth"

    @cached_property
    def terms(self) -> LossTerms:
        kind, numbers = (
            kinds.REGRESSION if self.two_sided else kinds.MARGIN,
            (self.epsilon, self.bound),
        )
        return LossTerms(kind, self.sigma, *numbers, self.target, self._centre, self.cost)

    def smoothed(self, anchor: Array, sigma: float) -> Piecewise:
        centre = anchor * self.inverse_cost
        centre /= sigma
        centre += self.target
        return dataclasses.replace(self, centre=centre, sigma=sigma)

    @property
    def _centre(self) -> Array:
        return self.target if self.centre is None else self.centre

    @cached_property
    def _limits(self) -> tuple[Any, Any]:
        """The least and the greatest u."""
        if self.regression:
            return -self.bound, self.bound
        lower = self.xp.minimum(self.target, 0.0)
        lower *= self.bound
        return lower, lower + self.bound

    @cached_property
    def _curvature_inside(self) -> Array:
        return self.sigma * self.cost

    def _beyond_tube(self, residual: Array) -> Array:
        if self.epsilon:
            residual -= self.xp.minimum(self.xp.maximum(residual, -self.epsilon), self.epsilon)
        return residual

    def _unclipped_and_clipped(self, Z: Array) -> tuple[Array, Array]:
        free = self._beyond_tube(self._centre - Z)
        free *= self.sigma
        lower, upper = self._limits
        return free, self.xp.minimum(self.xp.maximum(free, lower), upper)

    def formula(self, Z: Array) -> LossPoint:
        xp, dots = self.xp, self.design.dots
        free, u = self._unclipped_and_clipped(Z)
        duals = self.cost * u
        inside = (u == free) & (u != 0) if self.epsilon else u == free
        curvature = xp.astype(inside, xp.float64)
        curvature *= self._curvature_inside
        return LossPoint((dots(duals, free) - dots(duals, u) / 2) / self.sigma, duals, curvature)

    def value(self, Z: Array) -> Array:
        if self.smooth:
            return self.at(Z).value
        excess = self._beyond_tube(self.target - Z)
        if self.regression:
            return self.design.dots(self.cost, self.xp.abs(excess))
        xp = self.xp
        return self.design.dots(
            self.cost, xp.maximum(excess, 0.0) + xp.minimum(self.target, 0.0) * excess
        )

    def dual_value(self, duals: Array) -> Array:
        value = self.design.dots(duals, self.target)
        if self.epsilon:
            value -= self.epsilon * self.xp.sum(self.xp.abs(duals), axis=1)
        if self.smooth:
            value -= self.design.dots(duals, duals * self.inverse_cost) / (2 * self.sigma)
        return value

    def slack(self, Z: Array) -> Array:
        """How far each row's decision values can move before its duals change."""
        xp = self.xp
        free, u = self._unclipped_and_clipped(Z)
        slack = xp.abs(free - u) / self.sigma
        if self.epsilon:
            slack = xp.maximum(slack, self.epsilon - xp.abs(self._centre - Z))
        return xp.min(slack, axis=0)


@dataclass(frozen=True, eq=False)
class CrammerSinger(CoupledLoss):
    """``cost * max over u on the simplex of (u - target) . (z - target)``.

    That is the largest of ``z[m] + (m != y) - z[y]``. The duals are
    ``cost * (target - u)``. A row's curvature is a constant on the classes that share its u.
    """

    sigma: float = math.inf
    anchor: Array | None = None  # for u

    @property
    def family(self) -> Literal["logistic", "quadratic", "non-smooth"]:
        return "quadratic" if self.sigma < math.inf else "non-smooth"

    @cached_property
    def terms(self) -> LossTerms:
        return LossTerms(
            kinds.CRAMMER_SINGER, self.sigma, 0.0, 0.0, self.target, self.anchor, self.cost
        )

    def smoothed(self, anchor: Array, sigma: float) -> CrammerSinger:
        shares = self.target - anchor * self.inverse_cost
        return dataclasses.replace(self, anchor=shares, sigma=sigma)

    def _above_level(self, Z: Array) -> Array:
        """Values whose positive parts are u: the projection onto the simplex (Michelot, 1986)."""
        xp = self.xp
        score = Z - self.target
        point = self.anchor + self.sigma * (score - xp.max(score, axis=0))
        level, before = xp.max(point, axis=0) - 1.0, math.inf
        while True:
            used = xp.astype(point > level, xp.float64)
            counts = xp.sum(used, axis=0)
            if not (count := float(xp.sum(counts))) < before:
                return point - level
            level, before = (xp.sum(used * point, axis=0) - 1.0) / counts, count

    def formula(self, Z: Array) -> LossPoint:
        xp, dots = self.xp, self.design.dots
        u = xp.maximum(self._above_level(Z), 0.0)
        used = xp.astype(u > 0, xp.float64)
        u /= xp.sum(u, axis=0)  # exactly one where one class has it all
        duals, moved = self.cost * (self.target - u), u - self.anchor
        value = dots(duals, self.target - Z) - dots(self.cost * moved, moved) / (2 * self.sigma)
        shared = xp.astype(xp.sum(used, axis=0) > 1, xp.float64)
        return LossPoint(value, duals, used * (self.sigma * self.cost * shared))

    def value(self, Z: Array) -> Array:
        score = Z - self.target
        worst = self.xp.max(score, axis=0)
        return self.design.dots(self.cost * self.target, worst - score)

    def dual_value(self, duals: Array) -> Array:
        return self.design.dots(duals, self.target)

    def slack(self, Z: Array) -> Array:
        xp, above = self.xp, self._above_level(Z)
        nearest = xp.min(xp.where(above > 0, math.inf, -above), axis=0) / (2 * self.sigma)
        return xp.where(xp.count_nonzero(above > 0, axis=0) > 1, 0.0, nearest)
