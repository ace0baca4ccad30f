"""The values and interfaces that pass between the SMO solver and a backend's `DualSource`."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import numpy as np

from .protocol import Array


@dataclass
class Duals:
    """A batch of problems ``min c'Kc/2 + p'c`` over ``lower <= c <= upper``, with ``sum(c)`` fixed.

    Coefficients carry their label's sign, so each has ``lower == 0`` or ``upper == 0``; the other
    bound may be infinite. A problem marked in `per_sign` keeps two sums fixed instead: that of
    the variables with ``lower < 0``, and that of the others.

    The first six arrays are C-contiguous, on the backend, of shape (problems, width). A problem
    uses its first `sizes` columns; beyond them, rows, bounds and coefficients are zero. Variables
    that share a data row, as in regression, are neighbours.

    A problem's KKT gap is the largest gradient among variables above their lower bound, less the
    smallest among those below their upper bound; with `per_sign`, the larger of the two gaps.
    """

    rows: Array  # int32: the data row behind each variable
    lower: Array  # float64, as are the next four
    upper: Array
    coef: Array
    gradient: Array  # Kc + p
    # The sum of the absolute changes in `coef` that `gradient` has followed. It bounds rounding.
    travel: Array
    sizes: np.ndarray  # int64, on the host, one entry a problem, as are the next two
    gamma: np.ndarray  # float64; replaces the kernel's own
    per_sign: np.ndarray  # bool


class KktExtremes(NamedTuple):
    """What the KKT conditions compare. Host arrays have the shape (constraints, problems).

    There are two constraints if any problem is marked in `per_sign`, and otherwise one.
    """

    rising: Array  # the gradients, with inf for each variable that cannot rise
    falling: Array  # and with -inf for each that cannot fall
    least: np.ndarray  # of `rising`
    most: np.ndarray  # of `falling`; it or `least` is NaN if a gradient is
    free_sum: np.ndarray  # of the gradients of the variables that can do both
    free_count: np.ndarray


class AdvanceLimits(NamedTuple):
    """How far one call of `DualSource.advance` goes."""

    tol: np.ndarray  # float64, per problem: stop at this KKT gap
    max_steps: np.ndarray  # int64, per problem: never take more pair steps
    precise: bool  # kernel entries in float64, not float32


class SmoCosts(NamedTuple):
    """What `solvers.smo.plan` needs to know of a backend. The defaults take no shortcut."""

    working_set: int  # variables that one round solves for
    costly_working_set: int  # the same where kernel entries are costly
    whole_problem: int  # variables up to which a problem is best made one working set
    newton_steps: int  # pair steps that take as long as a small Newton solve on the host
    round_share: float = 0.1  # of its starting gap, at which a round's further steps are wasted
    # Which of "single rows", "active set" and "collapse" the rounds offer; see `RoundPlan`.
    # With "refine", the source is a `RefiningSource`, and with "round" a `RoundingSource`.
    methods: frozenset[str] = frozenset()
    # In the unit of `DualSource.entry_cost`: reading a stored entry, and the costs above which
    # storing pays for an entry that is read often, and for any entry.
    read_cost: float = math.inf
    store_reused_from: float = math.inf
    store_any_from: float = math.inf
    keeps_rows: bool = False  # one kernel's cached rows are worth more than a batch of kernels
    shrink_work: float = 0.0  # in the same unit: the least that a call must do to repay shrinking
    # The error of the sums within a product, in units of eps times the terms' absolute sum.
    sum_error: float = 64.0
    # Float32 pays, with its rechecks and further rounds, while one coefficient's error is at most
    # this share of the linear term.
    float32_error: float = 0.0
    separable_from: float = math.inf  # values in a row from which it is tried beyond that too
    # Multiply-adds in float64 from which two float32 products are a cheap way to avoid them.
    costly_recheck: float = math.inf
    quick_float32: bool = False  # float32 products beat float64's fourfold, as on any tensor cores
    cheap_rank: int = 0  # up to which a Newton solve costs only a few pair steps a variable


class RoundPlan(NamedTuple):
    """The methods of `DualSource.advance`. `solvers.smo.plan` chooses them, and says why."""

    whole_variables: int  # a problem is one working set up to this many variables,
    whole_rows: int  # if it also has at most this many data rows
    working_set: int  # variables, for the other problems
    # On the CPU it grows up to `largest_set`, to hold `set_free_share` of the free variables. Once
    # `whole_free_share` of all are free it is the problem, if their matrix fits in `whole_bytes`.
    largest_set: int
    set_free_share: float
    whole_free_share: float
    whole_bytes: int
    round_share: float  # a round ends at this share of its starting gap
    single_rows: bool  # compute a working set's kernel rows when first used, not all at the start
    collapse: bool  # linear kernel: update gradients through one weight vector
    relaxation: float  # the multiple of the best pair step that the CPU takes where SMO is slow
    active_set: float  # tried where it may cost up to this many times SMO's last steps; 0 for never
    rank: float  # a bound on the kernel matrix's
    cache: Literal["none", "reused rows", "any rows"]
    read_cost: float  # as in `SmoCosts`
    store_cost: float
    # Cached rows have a column for each data row, and so serve every problem, if this share of the
    # matrix fits, and a problem that starts them has this share of the data rows.
    shared_if_fits: float
    shared_if_uses: float
    mirror: bool  # copy K(y, x) from a cached K(x, y), however scattered
    # A call returns for shrinking if the problem has over `shrink_rows` data rows, at most
    # `shrink_share` of its variables are unsettled, and it has done `shrink_work` and
    # `shrink_variable_work` for each variable.
    shrink_rows: float
    shrink_share: float
    shrink_work: float
    shrink_variable_work: float
    # On a GPU it also returns if stopped problems cost `idle_work` a round, but for neither reason
    # before `least_rounds`.
    idle_work: float
    least_rounds: int


class DualSource(Protocol):
    """Training rows, packed once, that serve kernel values to any batch of dual problems.

    With the precomputed kernel, the rows are those of the square kernel matrix.
    """

    # The largest squared row norm that enters a product, after any centring; for a precomputed
    # kernel the largest magnitude on the diagonal. The bound on rounding starts from it.
    radius2: float
    depth: int  # an entry's dot product errs by at most ``precision.dot_error(depth)``
    sparse: bool  # entries come from loops over the non-zeros
    has_float32: bool  # if not, every call is precise

    def row_norms(self) -> Array:
        """A float64 bound on each row's squared norm, at most `radius2`. Call after a product."""

    def entry_cost(self, precise: bool) -> float:
        """The time for one kernel entry, in the backend's own unit: on the CPU, dense features."""

    def paired(self, gamma: np.ndarray) -> tuple[DualSource, float] | None:
        """Where float64 is slow, a source whose `product` is cheaper and nearly as precise.

        With it comes a bound on that product's error, as a share of the weights' absolute sum.
        """

    def set_plan(self, plan: RoundPlan) -> None:
        """Choose the methods of later calls. Until then only `product` works, with no cache."""

    def kkt_extremes(self, duals: Duals) -> KktExtremes: ...

    def product(
        self,
        rows: Array,
        n_rows: np.ndarray,
        columns: Array,
        n_columns: np.ndarray,
        weights: Array,
        gamma: np.ndarray,
        precise: bool,
    ) -> Array:
        """``out[p, i] = sum_j K(rows[p, i], columns[p, j]) * weights[p, j]``, in float64.

        Problem p has ``n_rows[p]`` rows and ``n_columns[p]`` columns (host int64 arrays; either
        may be zero). The result has the shape of `rows`, and is zero beyond each problem's count.
        """

    def advance(self, duals: Duals, limits: AdvanceLimits) -> np.ndarray:
        """Run rounds of two-level SMO; return each problem's number of pair steps, on the host.

        A round selects the worst violators, solves for them with second-order SMO, and updates
        every gradient from the coefficients that moved. `coef`, `gradient` and `travel` are
        updated or replaced. The call may return with problems unfinished: it does after a bounded
        amount of work, and should when shrinking would pay. When it does depends on the problems
        alone, never on the clock or on free memory. A problem above its `tol` takes at least one
        step unless none is allowed or none can change a coefficient. Ctrl-C ends it promptly.
        """


class RefiningSource(DualSource, Protocol):
    def refined_product(
        self,
        rows: Array,
        n_rows: np.ndarray,
        columns: Array,
        n_columns: np.ndarray,
        weights: Array,
        gamma: np.ndarray,
    ) -> tuple[Array, Array]:
        """`product` from float32 entries less most of their error, and a bound on what is left.

        Only for RBF, and if not `sparse`. The bound needs entries that err by at most 1%.
        """


class RoundingSource(DualSource, Protocol):
    def rounded(self) -> RoundedSource | None:
        """The same rows rounded to 16 bits, if those are quicker. The two share one cache."""


class RoundedSource(DualSource, Protocol):
    """Unless a call is precise, its RBF entries K' are the float32 ones of the rounded rows."""

    def rounding_error(
        self, rows: Array, weights: Array, gamma: np.ndarray, norms: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """For each problem, a and b such that ``|(K - K') @ weights| <= a |x| + b`` at every row x.

        `rows` and `weights` are laid out as in `Duals`. `norms` bounds ``sqrt(w @ K' @ w)``.
        """
