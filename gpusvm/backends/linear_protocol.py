"""The values and interfaces that pass between the linear solvers and a backend's `Design`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from .protocol import Array

# In the order of Kind in kernels/cpu/linear/linear.cpp.
MARGIN, REGRESSION, LOGISTIC, CRAMMER_SINGER, MULTINOMIAL = range(5)


@dataclass(frozen=True)
class LinearCosts:
    """Rough times of a design's operations on one problem, all in *reads*.

    A read is the time that a matrix-vector product takes for one entry of X.
    """

    product: float  # X times a vector
    gram: float  # X' diag(d) X
    row_product: float  # one entry of X X'
    multiply_add: float  # inside a matrix product or factorisation
    call: float  # the fixed part of one conjugate-gradient step
    gram_call: float  # and of one problem's `gram`
    sweeps: bool = False  # whether the design has a `Sweeper`
    sparse: bool = False
    # How much quicker the arithmetic of `Design.rough` is, in products and in matrices.
    float32_gain: float = 1.0
    float32_gram_gain: float = 1.0
    interior: bool = False  # whether X is small enough for `Design.interior_point`

    def factor(self, order: float | np.ndarray) -> float:
        """A Cholesky factorisation, or several."""
        cubes = (order + 200.0) * order**2
        return (
            self.multiply_add * float(cubes.sum() if isinstance(cubes, np.ndarray) else cubes) / 6
        )


class LossTerms(NamedTuple):
    """A loss as compiled loops take it. `solvers/linear/losses.py` defines the terms."""

    kind: int
    sigma: float
    epsilon: float
    bound: float
    target: Array
    centre: Array
    cost: Array


class LossPoint(NamedTuple):
    """A smooth loss at some decision values."""

    value: Array  # its entries add up to each problem's loss
    duals: Array  # the negative derivative by each decision value
    curvature: Array


class SmoothLoss(Protocol):
    """A loss both as terms for compiled loops and as array-API formulas. A design picks one."""

    @property
    def terms(self) -> LossTerms: ...

    @property
    def count(self) -> int: ...

    def formula(self, Z: Array) -> LossPoint: ...

    def curvature_along(self, curvature: Array, shift: Array) -> Array: ...

    def totals(self, values: Array) -> np.ndarray: ...


class LossLine(Protocol):
    """A smooth loss at ``start + length * shift``, with one length for each problem."""

    Z: Array  # after the last move, as is `point`
    point: LossPoint

    def move(self, lengths: np.ndarray, changed: Sequence[int]) -> list[list[float]]:
        """The losses and their negative slopes. Only the `changed` problems have a new length."""

    def second_derivatives(self) -> list[float]: ...


class RowSystems(NamedTuple):
    """Systems with the matrices ``(K[rows][:, rows] + S) * (E E') + diag(ridge)``, end to end.

    S has a row's `inverse_curvature` wherever that row meets itself. ``E E'`` is all ones unless
    there is one system with `pairs`: then each line of E is +1 and -1 at its pair. All are on the
    host.
    """

    starts: np.ndarray
    rows: np.ndarray
    pairs: np.ndarray  # (unknowns, 2), or empty
    inverse_curvature: np.ndarray
    ridge: np.ndarray


class FreeSetPlan(NamedTuple):
    """When dual sweeps pause to solve for the variables that lie strictly within their bounds.

    They do whenever they have cost as much as that solve will. Costs are in reads.
    """

    max_size: float  # with more free variables than this, never
    at_once: float  # the most that one solve takes
    visit: float  # the cost of one coordinate update
    row_product: float
    factor_call: float  # a factorisation of order m costs call + square * m^2 + cube * m^3
    factor_square: float
    factor_cube: float


class Swept(NamedTuple):
    """How coordinate descent ended, per problem."""

    passes: np.ndarray  # coordinate visits, in units of a whole sweep
    converged: np.ndarray


class LassoModel(NamedTuple):
    """``gradient'd + d'Hd / 2 + penalty'|v + d| + l2 |v + d|^2 / 2``, as a function of d.

    The last term covers only the weights with a penalty. Each array has a row for each problem,
    except that all share the `penalty`.
    """

    gradient: np.ndarray
    diagonal: np.ndarray  # of H, positive
    penalty: np.ndarray
    l2: float


class Sweeper(Protocol):
    """Coordinate descent, on host arrays, which it updates in place."""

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
        """Sweep over the rows' dual variables, keeping ``W = duals X``.

        `tol` bounds the sum of the KKT violations in regression, and their range otherwise.
        """

    def side_by_side(
        self, squared: bool, values: np.ndarray, tol: float, max_passes: float, seed: int
    ) -> np.ndarray:
        """Rough sweeps from zero for hinge problems on sparse rows. Returns each one's passes.

        `values` is float32, (problems, rows). It holds each cost times its target, and receives
        the dual variables divided by that.
        """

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
        """Weights and dual variables for the multinomial loss, with the accuracy of float32.

        The sweeps start at zero weights and these `intercepts`. An intercept moves by its
        `mobility` times each change of a dual variable. `tol` is for estimates of the relative
        duality gap, and of the intercepts' gradients.
        """

    def pairs(
        self, cost: np.ndarray, duals: np.ndarray, W: np.ndarray, tol: float, max_passes: float
    ) -> Swept:
        """As `duals`, for the one-class problem, whose dual variables keep their sum."""

    def lasso(
        self,
        H: np.ndarray,
        model: LassoModel,
        V: np.ndarray,
        tol: np.ndarray,
        max_passes: float,
        seed: int,
    ) -> Swept:
        """Sweep over the weights V until a problem's violations add up to its `tol`.

        H holds a matrix for each problem, or else the rows' curvatures, as for `Design.normal`.
        Several rows of curvature for one problem are those of its coupled classes. A problem with
        an infinite `tol` is skipped.
        """
