"""The batch of dual problems that every kernel SVM reduces to, and its solutions."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ...backends.protocol import Array
from ...backends.smo_protocol import DualSource, SmoCosts
from .plan import SmoPlan, SmoShape, plan_smo


@dataclass(frozen=True)
class DualBatch:
    """Problems ``min c'Kc/2 + linear'c`` over one data matrix, laid out as `Duals` describes.

    With y = +-1 and a weight w for each row, the five formulations are:

    =========  =============================================  ===================  ============
    Form       Bounds                                         Linear term          Fixed
    =========  =============================================  ===================  ============
    C-SVC      between 0 and y C w                            -y                   the sum, 0
    nu-SVC     between 0 and y w                              0                    each sign's
    one-class  between 0 and w                                0                    the sum
    SVR        a pair: from 0 to C w, and from -C w to 0      eps - t, -eps - t    the sum, 0
    nu-SVR     the same pair                                  -t, -t               each sign's
    =========  =============================================  ===================  ============

    The sums are those of `start`. Rows of zero weight are left out.
    """

    rows: Array
    lower: Array
    upper: Array
    linear: Array
    start: Array | None  # feasible coefficients; None for zeros
    sizes: np.ndarray
    gamma: np.ndarray
    per_sign: np.ndarray


@dataclass(frozen=True)
class SmoSettings:
    """`progress` is called now and then with the worst gap and the count of non-zero variables."""

    tol: float | np.ndarray = 1e-3  # one for all problems, or one each
    max_iter: int = -1  # pair steps per problem; -1 leaves it to the solver to notice a stall
    # For nu-SVC: go on below `tol`, within a budget, until the gap is this share of the margin.
    margin_share: float | None = None
    shrinking: bool = True
    cache_bytes: int = 200 << 20
    progress: Callable[[float, int], None] | None = None
    source: DualSource | None = None  # X's rows, if the caller has packed them already
    explain: Callable[[str], None] | None = None  # receives each batch's plan as text
    planner: Callable[[SmoShape, SmoCosts], SmoPlan] = plan_smo


class Ending(enum.IntEnum):
    """Why the solver stopped. After `STEP_LIMIT` and `STALL` the gap is above `tol`."""

    CONVERGED = 0  # the gap and its error add up to at most twice `tol`
    STEP_LIMIT = 1  # `max_iter`, or the plan's own limit
    STALL = 2  # further steps lowered neither the objective nor the gap
    ROUNDING = 3  # float64's own rounding hides whether the gap is small enough


@dataclass(frozen=True)
class DualSolutions:
    """`coef` is on the backend, shaped as the batch; the rest are host arrays, one entry each.

    The decision function is ``K c + intercept``. For the nu forms, with ``g+`` and ``g-`` the
    gradients of the free variables of each sign, ``intercept = -(g+ + g-) / 2`` and
    ``margin = (g+ - g-) / 2``: nu-SVC divides by the margin, and nu-SVR's epsilon is its negative.
    """

    coef: Array
    intercept: np.ndarray
    margin: np.ndarray
    objective: np.ndarray
    gap: np.ndarray
    gap_error: np.ndarray  # how far float64's own rounding may put the exact gap from `gap`
    tol: np.ndarray
    n_iter: np.ndarray
    ending: np.ndarray  # values of `Ending`

    @property
    def converged(self) -> np.ndarray:
        return self.ending == Ending.CONVERGED


def overflow_error(hard_margin: bool = False) -> ValueError:
    if hard_margin:
        return ValueError(
            "The dual coefficients grow without limit. With C=inf there is no solution unless the "
            "kernel can fit every row: use a finite C."
        )
    return ValueError(
        "Kernel values overflow, so the dual coefficients are not finite. The input has very large "
        "values: scale the features (with StandardScaler, say), or lower gamma, degree or C."
    )
