"""What every backend provides, and the plain values that cross the boundary.

A *matrix* here is a finite, C-contiguous, two-dimensional float32 or float64 array of the
backend's own type or, on the CPU and CUDA backends, a canonical CSR matrix of those dtypes. It may
be read-only and is never changed. The two matrices of one call may differ in dtype and sparsity.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

import numpy as np

if TYPE_CHECKING:
    from .linalg import Linalg
    from .linear import Design

# The array API standard publishes no static types for arrays and dtypes.
Array = Any
Matrix = Any
DType = Any  # NumPy's, or one of the backend's `xp`
# The number of some values, their mean, and the sum of their squared distances from it.
Moments = tuple[int, float, float]

# Float64 is slow where it costs more than this many float32 operations, as on a T4 or an L4.
SLOW_FLOAT64 = 4.0

# In the order of KernelKind in kernels/common/formulas.h.
KERNEL_NAMES = ("linear", "poly", "rbf", "sigmoid", "laplacian", "chi2", "precomputed")


@dataclass(frozen=True)
class Kernel:
    """A kernel function with every parameter resolved to a number."""

    name: str
    gamma: float = 1.0
    degree: int = 3
    coef0: float = 0.0

    @property
    def code(self) -> int:
        return KERNEL_NAMES.index(self.name)

    def max_rank(self, n_features: int) -> float:
        """A bound on the rank of any kernel matrix: the number of monomials in its feature map."""
        if self.name == "poly" and self.degree < 100:
            return math.comb(n_features + self.degree - (self.coef0 == 0), self.degree)
        return n_features if self.name == "linear" else math.inf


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


class Expansion(Protocol):
    """``K(., Y) @ V`` with Y and V packed for one backend. Threads may share it."""

    # A bound on the error of float32 results, as a share of ``sum |V| * max K``: at most 1e-5.
    float32_error: float

    def __call__(self, X: Matrix, dtype: DType = None) -> Array:
        """Values for the rows of X, in `dtype` or else X's, without storing K.

        The shape is (rows, segments * V's columns): the sums over each segment of Y, side by side.
        The error is at most 1e-9 (float64) or 1e-5 (float32) of ``sum |V| * max K``, however
        far the rows lie from the origin, and no row's values depend on the other rows.
        """

    def paired(self) -> tuple[Callable[[Matrix], Array], float] | None:
        """Where float64 is slow, a cheaper way to float64 values, and its bound: at most 1e-9."""


class RoundedSums(NamedTuple):
    """What a `RoundedExpansion` gives for rows x, which it rounds to points x'. All are float32."""

    sums: Array  # of ``V[j, c] * k(x', y'_j)``, laid out as an `Expansion`'s
    # (rows, segments): each segment's sum of ``w_j * k(x', y'_j) ** 2``, or more, where w_j is the
    # largest magnitude in V's row j. As k is at most 1, the sum of ``w_j * k`` will do.
    squares: Array
    norms: Array  # (rows,): ``|x' - centre|``, to 0.1%
    moved: Array  # (rows,): ``|x - x'|``, to 0.1% or more; infinite for a row that is out of range


# Takes rows and a class for each, on the host. Its `sums` have a column for each other class, with
# both segments' terms in that pair. Its `squares` need cover only those terms.
Duels = Callable[[Matrix, Array], RoundedSums]


class RoundedExpansion(Protocol):
    """An RBF `Expansion` between rounded points. `models.rounded` bounds what that changes."""

    # Against exact arithmetic on those points, each term of `sums` errs by at most its weight times
    # ``(error[0] + error[1] * (|x' - centre|**2 + |y' - centre|**2)) * k + 1e-11``, sums included.
    error: tuple[float, float]

    def __call__(self, X: Matrix) -> RoundedSums: ...

    def duels(self) -> Duels | None:
        """For one-vs-one weights, the same for only one class's pairs, where that is offered."""


class RoundedVectors(Protocol):
    """The rows y of a matrix, each moved to a point y' whose products are cheap: 16 bits."""

    centre: Array  # float64, (features,)

    def points(self, start: int, stop: int) -> Array:
        """``y' - centre`` for those rows, dense and in float64."""

    def expansion(self, V: Array, segments: np.ndarray | None) -> RoundedExpansion:
        """As `Backend.expansion`. V is float64, and its largest magnitude from 1e-9 to 1e9."""


class VoteCounter(Protocol):
    """One-vs-one bookkeeping for a fixed set of classes, whose pairs `votes.py` puts in order."""

    def pair_values(self, sums: Array, intercept: Array) -> Array:
        """Each pair's value, in the intercept's dtype, from sums laid out as `pair_slots` says."""

    def winners(self, values: Array, error: float = 0.0) -> Array:
        """The index of each row's class, or -1 if that much error in each value might change it."""

    def scores(self, values: Array) -> Array:
        """scikit-learn's one-vs-rest scores: votes, plus summed values squashed to within 1/3.

        Here, as there, a pair value of exactly zero is a vote for the pair's first class.
        """

    def probabilities(self, values: Array, terms: Array, limit: float, iterate: bool) -> Array:
        """Class probabilities from pair values, coupled as `generic.coupling` says.

        A pair's log odds against its first class are ``terms[0] * value + terms[1]``, cut off at
        plus and minus `limit`. A single pair need not `iterate`.
        """


class RowStreamer(Protocol):
    """Passes dense host rows through a device, copying some chunks while it computes another."""

    def __call__(
        self,
        read: Callable[[int, int], np.ndarray],
        n_rows: int,
        step: int,
        function: Callable[[Matrix], Array],
        dtype: np.dtype,
        lowest: float,
    ) -> Generator[np.ndarray | None]:
        """`function` of each chunk of `step` rows, on the host; None for a chunk of bad values.

        ``read(start, stop)`` gives host rows, which travel in their own dtype and become `dtype` on
        the device. Values must be finite and at least `lowest`. A result is overwritten after the
        next is asked for. The backend must stay activated until the iterator is closed.
        """


class Backend(Protocol):
    """One device. Backends for the same device are the same object, so they can key a cache.

    Each backend subclasses this, so that mypy checks it and it inherits the defaults below.
    """

    name: str  # for messages and for the `device` parameter; code asks the members below instead
    xp: ModuleType  # the array-API namespace
    device: object  # what `xp` takes as ``device=``
    on_host: bool = False  # whether its arrays are NumPy's and SciPy's
    has_float64: bool = True
    float64_cost: float = 2.0  # the time of a float64 operation over that of a float32 one
    has_sparse: bool = True
    writable: bool = True  # whether its arrays can be changed in place
    # The working memory for one chunk of rows. Fixed, so that results do not depend on free memory.
    chunk_bytes: int
    # The multiply-adds from which a float32 prediction repays checking it and redoing some rows.
    float32_from: float
    narrow_features: int = 0  # up to this many, `rounded` keeps float32's precision
    # ``log(sigmoid(values * terms[0] + terms[1]))`` in one pass, where launches are what costs.
    # `terms` may be None. A single column gives two: for minus its log odds, and for them.
    log_sigmoids: Callable[[Array, Array | None], Array] | None = None
    stream_rows: RowStreamer | None = None

    @property
    def slow_float64(self) -> bool:
        """Whether float64 is worth several float32 operations to avoid."""
        return self.float64_cost > SLOW_FLOAT64

    @property
    def array_cost(self) -> float:
        """The multiply-adds of a float32 prediction in the time that `xp` takes for one element."""
        return 500.0

    def activated(self) -> AbstractContextManager[None]:
        """The context for all work here, in which arrays that `xp` makes lie on this device."""
        return nullcontext()

    def synchronize(self) -> None:
        """Wait for this thread's queued work, so that other threads and streams may read it."""
        return None

    def free_memory(self) -> int:
        """Bytes that can still be allocated."""

    def asarray(self, values: Array, dtype: DType = None) -> Array:
        """Host values, or an array of this backend's library on any device, on this backend."""

    def contiguous(self, values: Array, dtype: np.dtype) -> Array:
        """One of this backend's dense arrays, C-contiguous and in `dtype`; itself if it is so."""

    def to_host(self, values: Array) -> Array:
        """A NumPy array or SciPy CSR matrix, which may share memory with `values`."""

    def scatter(self, values: Array, indices: Array, updates: Array) -> Array:
        """``values[indices] = updates`` on a vector, for increasing indices. May work in place."""
        values[indices] = updates
        return values

    def all_finite(self, values: Array) -> bool:
        """Whether a contiguous float32 or float64 array is free of NaN and infinity."""

    def is_canonical(self, indices: Array, indptr: Array, n_columns: int) -> bool:
        """Whether CSR indices are integers in range that rise along each row. Trusts `indptr`."""
        raise TypeError(f"The {self.name} backend has no sparse matrices.")

    def moments(self, values: Array) -> list[Moments]:
        """Those of each block of an array, in float64. Equal values have a sum of exactly zero."""

    def times(self, A: Matrix, B: Array) -> Array:
        """``A @ B`` for a dense B. A may be CSR or its transpose. Equal input gives equal bits.

        Sums are taken in the wider of the two dtypes, with no large copy of A.
        """

    def affine(self, X: Matrix, weights: Array, intercept: Array) -> Array:
        """``times(X, weights) + intercept``, for weights and an intercept of one dtype."""
        return self.times(X, weights) + intercept

    def kernel_block(self, kernel: Kernel, X: Matrix, Y: Matrix, dtype: DType) -> Array:
        """``K(X, Y)`` as a new C-contiguous array of `dtype`, which is the only large allocation.

        Entries are as accurate as an `Expansion` promises for `dtype`. Not for "precomputed".
        """

    def paired_block(self, kernel: Kernel, X: Matrix, Y: Matrix, slack: float) -> Array:
        """The float64 `kernel_block`. Where that is slow, entries may err by a further `slack`."""
        return self.kernel_block(kernel, X, Y, self.xp.float64)

    def expansion(
        self, kernel: Kernel, Y: Matrix, V: Array, segments: np.ndarray | None = None
    ) -> Expansion:
        """Pack ``K(., Y) @ V`` for a two-dimensional V of either floating dtype.

        `segments` holds host int64 offsets into Y's rows, from 0 to their count; a segment may
        be empty, and the default is one segment. Not for "precomputed".
        """

    def rounded_cost(self, Y: Matrix, n_columns: int) -> float:
        """The time of a `RoundedExpansion` over that of a float32 one; infinite if there is none.

        It is an estimate from Y's shape and sparsity and V's columns, and takes little work.
        """
        return math.inf

    def rounded(self, gamma: float, Y: Matrix) -> RoundedVectors | None:
        """Y for a 16-bit pass of the RBF kernel, unless its values or gamma are out of range."""
        return None

    @property
    def smo_costs(self) -> SmoCosts:
        """What the SMO solver's methods cost here."""

    def dual_source(self, kernel: Kernel, X: Matrix, cache_bytes: int = 0) -> DualSource:
        """Pack training rows for the SMO solver, which may keep `cache_bytes` of kernel values."""

    @property
    def linalg(self) -> Linalg:
        """The steps of dense factorisations."""

    def vote_counter(self, rank: np.ndarray, dtype: DType) -> VoteCounter:
        """Counts votes from values of `dtype`, among classes that `rank` puts in order.

        A tied vote goes to the class of the lowest rank, and a pair value of exactly zero to the
        class of the higher one.
        """

    def election_pays(self, n_classes: int, n_vectors: int, work_per_row: int) -> bool:
        """Whether there is an `election`, and it beats counting all pairs of such a model."""
        return False

    def election(
        self,
        kernel: Kernel,
        Y: Matrix,
        V: Array,
        segments: np.ndarray,
        intercept: Array,
        rank: np.ndarray,
    ) -> Callable[[Matrix], Array]:
        """Gives rows' one-vs-one winners in float64, from only the pairs that decide them.

        It holds the rows' kernel values, and never a value for each pair.
        """
        raise TypeError(f"The {self.name} backend counts all pairs.")

    def cosine(self, angles: Array) -> Array:
        """The cosines of an array of the widest floating dtype, which may be overwritten."""

    def linear(self, X: Matrix, bias: float) -> Design:
        """Training rows for the linear models."""
