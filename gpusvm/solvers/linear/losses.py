"""Losses as functions of the decision values Z, of shape (problems, rows).

A row's *pull* is minus the loss's derivative, and also its dual variable: at the optimum of an
L2-penalised problem, ``W = pull @ X``. The non-smooth losses are maxima over bounded pulls.
`smoothed` subtracts ``(pull - anchor)^2 / (2 sigma cost)`` inside that maximum, which gives the
differentiable function that the augmented Lagrangian method minimises.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from ...backends.linear import CRAMMER_SINGER, LOGISTIC, MARGIN, REGRESSION, Design, Form
from ...backends.protocol import Array


class Point(NamedTuple):
    """A smooth loss at some Z."""

    value: Array  # (problems,)
    pull: Array
    curvature: Array


@dataclass(frozen=True, eq=False)
class Loss:
    design: Design
    target: Array  # +-1 in classification; one-hot for Crammer-Singer
    cost: Array  # C times the row's weight

    coupled: ClassVar[bool] = False  # the rows of the batch are the classes of a single problem

    @property
    def xp(self) -> Any:
        return self.design.xp

    @property
    def smooth(self) -> bool:
        return True

    @cached_property
    def inverse_cost(self) -> Array:
        """Zero for the rows that cost nothing."""
        return 1.0 / self.xp.where(self.cost > 0, self.cost, math.inf)

    @property
    def form(self) -> Form:
        raise NotImplementedError

    @property
    def count(self) -> int:
        return 1 if self.coupled else self.target.shape[0]

    def at(self, Z: Array) -> Point:
        if not (loops := self.design.loops):
            return self._at(Z)
        pull, curvature, sums = np.empty(Z.shape), np.empty(Z.shape), np.empty((3, self.count))
        loops.try_lengths(self.form, Z, Z, np.zeros(self.count), pull, pull, curvature, sums)
        return Point(sums[0], pull, curvature)

    def _at(self, Z: Array) -> Point:
        raise NotImplementedError

    def value(self, Z: Array) -> Array:
        return self.at(Z).value

    def effective(self, curvature: Array, shift: Array) -> Array:
        """The part of a change in Z that the curvature acts on."""
        return shift

    def dual_value(self, pull: Array) -> Array:
        """The minimum over Z of ``loss(Z) + pull . Z``."""
        raise NotImplementedError

    def mapped(self, design: Design, pick: Callable[[Array], Array]) -> Self:
        """The loss of a part of the batch."""
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        arrays = {name: pick(value) for name, value in fields.items() if hasattr(value, "shape")}
        return dataclasses.replace(self, design=design, **arrays)


class Logistic(Loss):
    @cached_property
    def form(self) -> Form:
        return Form(LOGISTIC, 1.0, 0.0, 0.0, self.target, self.target, self.cost)

    def _at(self, Z: Array) -> Point:
        xp = self.xp
        wrong = self._against * Z
        odds = xp.exp(xp.minimum(wrong, 40.0))  # beyond it, 1 + odds rounds to odds
        value = self.design.dots(self.cost, xp.maximum(xp.log1p(odds), wrong))
        right = 1.0 / (1.0 + odds)
        odds *= right
        odds *= self.cost
        right *= odds
        odds *= self.target
        return Point(value, odds, right)

    @cached_property
    def _against(self) -> Array:
        return -self.target

    def dual_value(self, pull: Array) -> Array:
        xp = self.xp
        share = xp.minimum(xp.maximum(xp.abs(pull) * self.inverse_cost, 1e-300), 1 - 1e-16)
        return -self.design.dots(self.cost, share * xp.log(share) + (1 - share) * xp.log1p(-share))


@dataclass(frozen=True, eq=False)
class Piecewise(Loss):
    """``cost * max over u of u (target - z) - epsilon |u| - u^2 / (2 sigma)``.

    ``|u| <= bound``, and except in regression u has the target's sign, or is positive. The squared
    losses have ``sigma = 2`` and no finite bound. The hinge, the epsilon-insensitive and the
    one-class loss have no last term. The pull is ``cost * u``.
    """

    bound: float = 1.0
    sigma: float = math.inf
    epsilon: float = 0.0
    regression: bool = False
    centre: Array | None = None  # stands for the target in the residual, once smoothed

    @property
    def smooth(self) -> bool:
        return self.sigma < math.inf

    @cached_property
    def form(self) -> Form:
        kind, numbers = REGRESSION if self.regression else MARGIN, (self.epsilon, self.bound)
        return Form(kind, self.sigma, *numbers, self.target, self._centre, self.cost)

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
    def _stiffness(self) -> Array:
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

    def _at(self, Z: Array) -> Point:
        xp, dots = self.xp, self.design.dots
        free, u = self._unclipped_and_clipped(Z)
        pull = self.cost * u
        inside = (u == free) & (u != 0) if self.epsilon else u == free
        curvature = xp.astype(inside, xp.float64)
        curvature *= self._stiffness
        return Point((dots(pull, free) - dots(pull, u) / 2) / self.sigma, pull, curvature)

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

    def dual_value(self, pull: Array) -> Array:
        value = self.design.dots(pull, self.target)
        if self.epsilon:
            value -= self.epsilon * self.xp.sum(self.xp.abs(pull), axis=1)
        if self.smooth:
            value -= self.design.dots(pull, pull * self.inverse_cost) / (2 * self.sigma)
        return value

    def slack(self, Z: Array) -> Array:
        """How far each row's decision values can move before its pull changes."""
        xp = self.xp
        free, u = self._unclipped_and_clipped(Z)
        slack = xp.abs(free - u) / self.sigma
        if self.epsilon:
            slack = xp.maximum(slack, self.epsilon - xp.abs(self._centre - Z))
        return xp.min(slack, axis=0)


@dataclass(frozen=True, eq=False)
class CrammerSinger(Loss):
    """``cost * max over u on the simplex of (u - target) . (z - target)``.

    That is the largest of ``z[m] + (m != y) - z[y]``. `cost` has one row, and the pull is
    ``cost * (target - u)``. A row's curvature is `Point.curvature`, a constant on the classes
    that share its u, times the projection that removes their mean.
    """

    sigma: float = math.inf
    anchor: Array | None = None  # for u

    coupled: ClassVar[bool] = True

    @property
    def smooth(self) -> bool:
        return self.sigma < math.inf

    @cached_property
    def form(self) -> Form:
        return Form(CRAMMER_SINGER, self.sigma, 0.0, 0.0, self.target, self.anchor, self.cost)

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

    def _at(self, Z: Array) -> Point:
        xp, dots = self.xp, self.design.dots
        u = xp.maximum(self._above_level(Z), 0.0)
        used = xp.astype(u > 0, xp.float64)
        u /= xp.sum(u, axis=0)  # exactly one where one class has it all
        pull, moved = self.cost * (self.target - u), u - self.anchor
        value = dots(pull, self.target - Z) - dots(self.cost * moved, moved) / (2 * self.sigma)
        shared = xp.astype(xp.sum(used, axis=0) > 1, xp.float64)
        return Point(value, pull, used * (self.sigma * self.cost * shared))

    def shares(self, curvature: Array) -> Array:
        """Weights that average over the classes that are coupled in each row."""
        return curvature / self.xp.maximum(self.xp.sum(curvature, axis=0), 1e-300)

    def effective(self, curvature: Array, shift: Array) -> Array:
        return shift - self.xp.sum(self.shares(curvature) * shift, axis=0)

    def value(self, Z: Array) -> Array:
        score = Z - self.target
        worst = self.xp.max(score, axis=0)
        return self.design.dots(self.cost * self.target, worst - score)

    def dual_value(self, pull: Array) -> Array:
        return self.design.dots(pull, self.target)

    def slack(self, Z: Array) -> Array:
        xp, above = self.xp, self._above_level(Z)
        nearest = xp.min(xp.where(above > 0, math.inf, -above), axis=0) / (2 * self.sigma)
        return xp.where(xp.count_nonzero(above > 0, axis=0) > 1, 0.0, nearest)
