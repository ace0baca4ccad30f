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
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

if TYPE_CHECKING:
    from .linalg import Linalg
    from .linear import Design
    from .smo_protocol import DualSource, SmoCosts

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
