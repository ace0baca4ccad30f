"""What every backend provides, and the plain values that cross the boundary.

A *matrix* here is a finite, C-contiguous, two-dimensional float32 or float64 array of the
backend's own type or, on the CPU and CUDA backends, a canonical CSR matrix of those dtypes. It may
be read-only and is never changed. The two matrices of one call may differ in dtype and sparsity.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

Array = Any
Matrix = Any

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

    The first five arrays are C-contiguous, on the backend, of shape (problems, width). A problem
    uses its first `sizes` columns; beyond them, rows, bounds and coefficients are zero. Variables
    that share a data row, as in regression, are neighbours.

    A problem's KKT gap is the largest gradient among variables above their lower bound, less the
    smallest among those below their upper bound; with `per_sign`, the larger of the two gaps.
    """

    rows: Array  # int32: the data row behind each variable
    lower: Array  # float64, as are the next three
    upper: Array
    coef: Array
    gradient: Array  # Kc + p
    sizes: np.ndarray  # int64, on the host, one entry a problem, as are the next two
    gamma: np.ndarray  # float64; replaces the kernel's own
    per_sign: np.ndarray  # bool


@dataclass(frozen=True)
class Effort:
    """How far one call of `DualSource.advance` goes."""

    tol: np.ndarray  # float64, per problem: stop at this KKT gap
    max_steps: np.ndarray  # int64, per problem: never take more pair steps
    precise: bool  # kernel entries in float64, not float32
    shrinking: bool  # the caller would drop settled variables if given the chance


class DualSource(Protocol):
    """Training rows, packed once, that serve kernel values to any batch of dual problems.

    With the precomputed kernel, the rows are those of the square kernel matrix.
    """

    # The largest squared row norm that enters a product, after any centring; for a precomputed
    # kernel the largest magnitude on the diagonal. The solver's error estimate starts from it.
    radius2: float
    # Pair steps that take about as long here as a small Newton solve on the host.
    patience: int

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

    def advance(self, duals: Duals, effort: Effort) -> np.ndarray:
        """Run rounds of two-level SMO; return each problem's number of pair steps, on the host.

        A round selects the worst violators, solves for them with second-order SMO, and updates
        every gradient from the coefficients that moved. `duals.coef` and `duals.gradient` are
        updated or replaced. The call may return with problems unfinished: it does after a bounded
        amount of work, and should when shrinking would pay. When it does depends on the problems
        alone, never on the clock or on free memory. A problem above its `tol` takes at least one
        step unless none is allowed or none can change a coefficient. Ctrl-C ends it promptly.
        """


class Expansion(Protocol):
    """``K(., Y) @ V`` with Y and V packed for one backend. Threads may share it."""

    def __call__(self, X: Matrix) -> Array:
        """Values for the rows of X, in X's dtype, without storing K.

        The shape is (rows, segments * V's columns): the sums over each segment of Y, side by side.
        The error is at most 1e-9 (float64 X) or 1e-5 (float32 X) of ``sum |V| * max K``, however
        far the rows lie from the origin, and no row's values depend on the other rows.
        """


class Backend(Protocol):
    """One device. Backends for the same device are the same object, so they can key a cache."""

    name: str  # "cpu", "cuda" or "generic"
    xp: Any  # the array-API namespace
    device: Any  # what `xp` takes as ``device=``
    has_float64: bool
    # Entries in the widest intermediate array of a prediction. Fixed, so that results do not depend
    # on free memory.
    chunk_entries: int

    def asarray(self, values: Any, dtype: Any = None) -> Array:
        """A host array or SciPy CSR matrix, or one of this backend's own, on this backend."""

    def to_host(self, values: Array) -> Any:
        """A NumPy array or SciPy CSR matrix, which may share memory with `values`."""

    def scatter(self, values: Array, indices: Array, updates: Array) -> Array:
        """``values[indices] = updates`` on a vector, for increasing indices. May work in place."""

    def free_memory(self) -> int:
        """Bytes that can still be allocated."""

    def kernel_block(self, kernel: Kernel, X: Matrix, Y: Matrix, dtype: Any) -> Array:
        """``K(X, Y)`` as a new C-contiguous array of `dtype`, which is the only large allocation.

        Entries are as accurate as an `Expansion` promises for `dtype`. Not for "precomputed".
        """

    def expansion(
        self, kernel: Kernel, Y: Matrix, V: Array, segments: np.ndarray | None = None
    ) -> Expansion:
        """Pack ``K(., Y) @ V`` for a two-dimensional V of either floating dtype.

        `segments` holds host int64 offsets into Y's rows, from 0 to their count; a segment may
        be empty, and the default is one segment. Not for "precomputed".
        """

    def dual_source(self, kernel: Kernel, X: Matrix, cache_bytes: int = 0) -> DualSource:
        """Pack training rows for the SMO solver, which may keep `cache_bytes` of kernel values."""

    @property
    def linalg(self) -> Any:
        """The steps of dense factorisations, as a `backends.linalg.Linalg`."""

    def tally(self, rank: np.ndarray, dtype: Any) -> Any:
        """One-vs-one bookkeeping for classes of these ranks, as a `backends.tally.Tally`."""

    def couple(self, pairwise: Array) -> Array:
        """Class probabilities from pairwise ones, as `coupling.couple` defines them."""

    def cosine(self, angles: Array) -> Array:
        """The cosines of an array of the widest floating dtype, which may be overwritten."""

    def linear(self, X: Matrix, bias: float) -> Any:
        """Training rows for the linear models, as a `backends.linear.Design`."""
