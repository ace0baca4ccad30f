"""Chooses how an LS-SVM is solved, from the problem's shape, the device's costs and free memory.

A plan lists attempts, which run in order until one reaches the tolerance. Their methods are:

``cholesky``          factor the kernel matrix, and refine the solution in float64
``stored_cg``         conjugate gradients on the stored kernel matrix
``cg``                the same, computing its entries in every iteration
``normal_cholesky``   factor the normal equations of the features, or of the centres
``normal_cg``         conjugate gradients on those, preconditioned by a sample or the diagonal

With ``solver="auto"``, the first line that applies decides:

centres, many rows                   normal_cg, then normal_cholesky
centres, few rows                    normal_cholesky
primal (`is_primal`), dense or few   normal_cholesky
primal, many sparse features         normal_cg; before that cg, if they outnumber the rows
leave-one-out, or a small matrix     cholesky in float64
no room for the matrix               cg
otherwise                            stored_cg or cg while that promises to be faster, then cholesky

Methods of the dual start in float32 where refinement from there is likely to converge. On a device
whose float64 is slow (`_slow`), so do all methods but those for tiny problems and leave-one-out.

Every cost is in flops: the time of one floating-point operation within a large matrix product.
Only counts decide, never a clock, so the same call makes the same plan while memory allows it.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, fields, replace

from ...backends.linalg import DenseCosts
from ...backends.memory import format_bytes
from ...backends.protocol import SLOW_FLOAT64, Array, Kernel, Matrix
from .panels import Progress, panel_bytes
from .system import is_definite

SOLVERS = ("auto", "cholesky", "cg", "stored_cg", "primal")

# The share of free memory that a plan may fill. The rest is for threads and the allocator.
MEMORY_SHARE = 0.8
# Bytes. A problem whose matrices are smaller is planned without asking what is free.
SMALL_BYTES = 16 << 20
# Tiles a side, up to which a float64 factor is about as fast as anything else.
SMALL_TILES = 3
# Tiles a side, up to which leave-one-out values from a factor cost less than five more fits.
LOO_TILES = 16
# Flops. An entry that costs more is kept in float64, to save computing it for the final check.
COSTLY_ENTRY = 500.0
# Iterations. If a factor costs fewer, the preconditioner alone would cost as much.
LEAST_ITERATIONS = 8
# Iterations that sparse rows of more columns than rows get in the dual, whose vectors are shorter.
EASY_ITERATIONS = 250
# Products with the kernel matrix that its preconditioner may cost.
PRECONDITIONER_PRODUCTS = 20
# The preconditioner's rank that is allowed even where it takes more than the device's workspace.
LEAST_RANK_LIMIT = 1024
# Its pivots, however little memory is left.
LEAST_PIVOTS = 16
# Sparse columns beyond this count are iterated on: their factor would take over 256 MB.
MAX_SPARSE_COLUMNS = 8192
# Flops that iterations take, in a typical fit, for each stored entry of a sparse matrix.
SPARSE_ITERATION_FLOPS = 1e5
# Rows for each centre, below which a sample is a poor preconditioner.
SAMPLE_PER_CENTRE = 8
# Float32 passes over all rows that the sample may cost, since it saves as many.
SAMPLE_PASSES = 0.7
# Passes after which a sample has probably missed rows of high leverage.
LEAST_PASSES = 20
# Separate fits that cost as much as one band reduction, without and with leave-one-out residuals.
BAND_FITS, BAND_LOO_FITS = 12, 6
# Flops of slow float64 that take a few milliseconds, like the launches of a refinement (estimated).
FEW_SLOW_FLOPS = 1e9
# Features, from which slow float64 sums of their products outweigh a few passes (estimated).
MANY_FEATURES = 256


@dataclass(frozen=True)
class LssvmSettings:
    """The parameters of `LSSVMClassifier`, with its meanings."""

    kernel: Kernel
    gamma_rule: str | None = None  # derives the kernel's gamma from the rows
    C: float = 1.0
    tol: float = 1e-6
    solver: str = "auto"
    max_iter: int = -1
    n_centers: int | None = None
    leave_one_out: bool = False  # needs a float64 factor
    probability: bool = False  # takes leave-one-out residuals from any factor, if there is one
    seed: int = 0
    # With centres, this stands for a precomputed kernel: the values between two matrices of rows.
    function: Callable[[Matrix, Matrix], Array] | None = None
    progress: Progress | None = None
    explain: Callable[[str], None] | None = None  # is given each plan, in words
    costs: DenseCosts | None = None  # replace the backend's
    plan: LssvmPlan | None = None  # replaces that of `plan_lssvm`

    @property
    def wants_loo(self) -> bool:
        return self.leave_one_out or self.probability


@dataclass(frozen=True)
class LssvmShape:
    """What a plan needs to know about a problem."""

    kernel: Kernel
    rows: int  # of positive weight
    features: int
    outputs: int = 1
    sparse_entries: float | None = None  # stored for each row; None for dense rows
    empty_features: int = 0  # that the primal leaves out
    centres: int = 0
    distributed: bool = False
    float32: bool = True  # whether refinement from float32 is likely to converge
    values_of_c: int = 1  # that may share work

    @property
    def used_features(self) -> int:
        return self.features - self.empty_features


@dataclass(frozen=True)
class Attempt:
    """One method and its limits."""

    method: str
    bits: int = 64  # of the matrix or the sample; residuals are always in float64
    max_iterations: float = math.inf  # it gives up as soon as it expects to need more
    # The preconditioner's largest rank, and the rank that costs as much as one product.
    # Without a rank, the preconditioner is the diagonal.
    rank: int = 0
    unit_rank: float = math.inf
    sample_rows: int = 0  # whose normal equations precondition; with none, the diagonal does
    factor_bits: int = 64  # of the factor of the normal equations
    keep_float64: bool = False  # compute the kernel matrix once, in float64, for all residuals
    compiled_gram: bool = False  # sums products of features in one compiled pass
    n_bytes: float = 0.0  # the most that it allocates at one time

    def __str__(self) -> str:
        limits = (each for each in fields(self)[2:-1] if getattr(self, each.name) != each.default)
        words = [f"{each.name}={round(getattr(self, each.name))}" for each in limits]
        return ", ".join([f"{self.method} in float{self.bits}", *words, format_bytes(self.n_bytes)])

    @property
    def stored_bits(self) -> set[int]:
        """The precisions in which a method of the dual stores the kernel matrix."""
        own = set() if self.method == "cg" else {self.bits}
        return own | {64} if self.keep_float64 else own

    def wants_rank(self, rank: int, eigenvalue: float) -> bool:
        """Whether this rank would cost little beside the iterations that are otherwise left.

        `eigenvalue` is the largest that the preconditioner does not yet cover, over the ridge.
        """
        if rank > self.rank or not eigenvalue > 0.01:
            return False
        iterations = 8 / math.log1p(2 / math.sqrt(eigenvalue))
        return (rank / self.unit_rank) ** 2 < 0.4 * iterations


@dataclass(frozen=True)
class LssvmPlan:
    form: str  # what the model keeps: "dual" for rows, "primal" for weights, or "centres"
    attempts: tuple[Attempt, ...]
    workspace: int = 1 << 30  # bytes; a pass over the rows holds up to a quarter as many
    tile: int = 512  # the edge of the diagonal tiles of the normal equations
    store_kernel: bool = False  # whole, for several values of C; or the rows' against the centres
    one_reduction: bool = False  # serves every C: to a band in the dual, to a diagonal on centres

    def __str__(self) -> str:
        shared = [name for name in ("store_kernel", "one_reduction") if getattr(self, name)]
        steps = "; if that falls short, ".join(map(str, self.attempts))
        return f"LS-SVM, {' with '.join([self.form, *shared])}: {steps}"


def plan_lssvm(
    shape: LssvmShape, costs: DenseCosts, free_bytes: float, settings: LssvmSettings
) -> LssvmPlan:
    """The cheapest methods that fit in memory."""
    room = MEMORY_SHARE * free_bytes
    if shape.centres or is_primal(shape, costs, settings):
        choose = _centre_attempts if shape.centres else _primal_attempts
        attempts = choose(shape, costs, room, settings)
        spare = max(room - max(each.n_bytes for each in attempts), SMALL_BYTES)
        workspace = int(min(costs.workspace, spare))
        attempts = [replace(each, n_bytes=each.n_bytes + workspace / 4) for each in attempts]
        form = "centres" if shape.centres else "primal"
        # Every C is then further outputs. A capped fit must stop where a fit on its own would.
        every = replace(shape, outputs=shape.outputs * shape.values_of_c)
        shared = shape.values_of_c > 1 and settings.max_iter < 0
        # An eigendecomposition holds four whole matrices.
        shared &= _working_bytes(every, 6, 0) + 32 * shape.centres**2 <= spare - workspace / 4
        store = bool(shape.centres) and _stores_features(shape, costs, attempts[0], workspace)
        return LssvmPlan(form, tuple(attempts), workspace, costs.tile, store, shared)

    n, attempts = shape.rows, _dual_attempts(shape, costs, room, settings)
    if settings.solver != "cg":
        attempts = [_keeping_float64(each, shape, costs, room) for each in attempts]
    spare = min(costs.workspace, room - max(each.n_bytes for each in attempts))
    costly = _entry_flops(shape, costs) > COSTLY_ENTRY or _slow_entries(shape, costs)
    store = shape.values_of_c > 2 and costly and 8 * n * n <= spare
    band = _band_pays(shape, costs, room - 8 * n * n * store, settings)
    return LssvmPlan("dual", tuple(attempts), store_kernel=store, one_reduction=band)


def is_primal(shape: LssvmShape, costs: DenseCosts, settings: LssvmSettings) -> bool:
    """Whether the unknowns are the weights of the features. It does not depend on memory."""
    if settings.plan:
        return settings.plan.form == "primal"
    if shape.centres or shape.kernel.name != "linear" or settings.solver != "auto":
        return settings.solver == "primal"
    if shape.distributed or shape.features < shape.rows:
        return True
    if shape.sparse_entries is None or shape.rows <= SMALL_TILES * costs.tile:
        return False
    # Where the primal would be factored, the smaller of the two matrices is.
    return shape.used_features < shape.rows or not _factors_primal(shape, settings)


def _slow(costs: DenseCosts, flops: float = math.inf) -> bool:
    """Whether so much work in float64 is worth avoiding, because float64 is slow."""
    return costs.float64_cost > SLOW_FLOAT64 and flops > FEW_SLOW_FLOPS


def _slow_entries(shape: LssvmShape, costs: DenseCosts) -> bool:
    """Whether each residual would compute the kernel matrix anew in slow float64."""
    return _slow(costs) and shape.kernel.name not in ("linear", "precomputed")


def checks_in_pairs(first: Attempt, kernel: Kernel, slow_float64: bool, loo: bool) -> bool:
    """Whether the residuals of a float32 method may come from entries in pairs of floats."""
    return first.bits == 32 and kernel.name == "rbf" and slow_float64 and not loo


def _entry_flops(shape: LssvmShape, costs: DenseCosts) -> float:
    if shape.kernel.name == "precomputed":
        return 50.0
    if shape.sparse_entries is not None:
        return 200 + 20 * shape.sparse_entries
    return costs.kernel_cost * (30 + 2.2 * shape.features)


def _product_flops(shape: LssvmShape, costs: DenseCosts, stored: bool) -> float:
    """One product of the kernel matrix with a vector for each output."""
    n, outputs = shape.rows, shape.outputs
    if stored:
        return n * n * min(20.0 + 5.5 * outputs, 120.0 + 2 * outputs)
    if shape.kernel.name != "linear":
        return n * n * (_entry_flops(shape, costs) + 3 * outputs)
    if shape.sparse_entries is None:
        return 100.0 * n * shape.features * outputs
    return 1000.0 * max(n * shape.sparse_entries, 1) * outputs


def _working_bytes(shape: LssvmShape, vectors: int, row_copies: float) -> float:
    """For so many float64 vectors for each output, and copies of the rows that products make."""
    entries = shape.features if shape.sparse_entries is None else 2 * shape.sparse_entries
    copied = 0 if shape.kernel.name == "precomputed" else row_copies * entries
    return 8.0 * shape.rows * (vectors * shape.outputs + copied)


def _keeping_float64(
    attempt: Attempt, shape: LssvmShape, costs: DenseCosts, room: float
) -> Attempt:
    """The attempt with a float64 triangle beside it, if that fits and spares costly entries."""
    n, matrix = shape.rows, panel_bytes(shape.rows, 8, costs.tile)
    if _slow_entries(shape, costs):
        pays = matrix <= costs.workspace and (attempt.method, attempt.bits) != ("stored_cg", 64)
    else:
        costly = _product_flops(replace(shape, outputs=1), costs, False) > COSTLY_ENTRY * n * n
        pays = costly and attempt.method == "cholesky" and 16 * n * n < costs.workspace
    kept = replace(attempt, keep_float64=True, n_bytes=attempt.n_bytes + matrix)
    return kept if pays and kept.n_bytes <= room else attempt


def _cholesky(shape: LssvmShape, costs: DenseCosts, bits: int) -> Attempt:
    n_bytes = panel_bytes(shape.rows, bits // 8, costs.tile) + _working_bytes(shape, 8, 2)
    return Attempt("cholesky", bits, n_bytes=n_bytes)


def _iterations(
    shape: LssvmShape, costs: DenseCosts, room: float, bits: int, stored: bool
) -> Attempt:
    """Conjugate gradients, with a preconditioner that is cut down to the memory left."""
    n, block = shape.rows, min(costs.tile // 4, shape.rows)
    line = n * bits // 8  # bytes for each unit of rank; `core` is for each unit of its square
    core = 16 if is_definite(shape.kernel) else 64
    fixed = _working_bytes(shape, 20, 2.5) + stored * panel_bytes(n, bits // 8, costs.tile)
    spare = max(room - fixed - 2 * block * line, 0)  # beside two copies of a block of pivots
    unit_rank = math.sqrt(_product_flops(shape, costs, stored) / line)
    limits = (
        n // 6,
        unit_rank * math.sqrt(PRECONDITIONER_PRODUCTS),
        max(costs.workspace // line, LEAST_RANK_LIMIT),
        (math.sqrt(line * line + 4 * core * spare) - line) / (2 * core),
    )
    one_block = min(block, max((room - fixed) / (3 * line + core * block), LEAST_PIVOTS))
    rank = int(max(min(limits), one_block))
    n_bytes = fixed + 2 * min(block, rank) * line + rank * (line + core * rank)
    method = "stored_cg" if stored else "cg"
    return Attempt(method, bits, rank=rank, unit_rank=unit_rank, n_bytes=n_bytes)


def _dual_attempts(
    shape: LssvmShape, costs: DenseCosts, room: float, settings: LssvmSettings
) -> list[Attempt]:
    """Small problems are factored. Larger ones iterate while that promises to be faster."""
    n, entry, solver = shape.rows, _entry_flops(shape, costs), settings.solver
    precisions, costly = (32, 64) if shape.float32 else (64,), entry > COSTLY_ENTRY
    factors = [_cholesky(shape, costs, bits) for bits in precisions]
    computed = [_iterations(shape, costs, room, bits, False) for bits in precisions]
    stored = [_iterations(shape, costs, room, bits, True) for bits in precisions]
    if costly and not _slow(costs):
        stored = stored[-1:]
    if solver in ("cg", "stored_cg"):
        return computed if solver == "cg" else stored

    # With very wide rows, the factor takes no longer than the matrix itself.
    wide = entry > n and shape.sparse_entries is None and 16 * n * n < costs.workspace
    small = (n <= SMALL_TILES * costs.tile or wide) and not _slow(costs, n**3)
    if settings.leave_one_out or (small and solver == "cholesky"):
        return factors[-1:]
    if solver == "cholesky":
        return factors
    fitting = [each for each in factors if each.n_bytes <= max(room, computed[0].n_bytes)]
    if not fitting:
        return computed
    if fitting == factors and (small or n <= SMALL_TILES * costs.tile):
        return factors[-1:] if small else factors

    # Storing the matrix takes as long as about twenty products with it.
    faster = _product_flops(shape, costs, False) > 3 * _product_flops(shape, costs, True)
    faster |= _slow(costs) and shape.kernel.name == "precomputed"  # which may be in float64
    modest = panel_bytes(n, precisions[0] // 8, costs.tile) <= costs.workspace
    stores = faster and (modest or costly) and stored[0].n_bytes <= room
    # A factor takes n^3 / 3 flops. A forecast can be wrong, so it has to promise a clear gain.
    affordable = 0.25 * n**3 / _product_flops(shape, costs, stores)
    first = [replace((stored if stores else computed)[0], max_iterations=affordable)]
    if affordable < LEAST_ITERATIONS or (settings.wants_loo and n <= LOO_TILES * costs.tile):
        first = []
    return first + fitting + (computed[-1:] if fitting != factors else [])


def _band_pays(shape: LssvmShape, costs: DenseCosts, room: float, settings: LssvmSettings) -> bool:
    n, count = shape.rows, shape.values_of_c
    # Iterations overtake the reduction as the rows grow, but give no leave-one-out residuals.
    growth = max(1, n / (2 * SMALL_TILES * costs.tile))
    enough = count >= (BAND_LOO_FITS if settings.wants_loo else BAND_FITS * growth)
    # The reflectors, blocks of Q's columns, and a band and a solution for each C.
    n_bytes = n * (4.5 * n + (40 + 2 * count) * costs.tile)
    fits = n_bytes + _working_bytes(shape, 8 + 2 * count, 2) <= room
    # It works in float64, where separate fits need not.
    slower = _slow(costs) and not settings.leave_one_out
    return enough and fits and not slower and settings.solver in ("auto", "cholesky")


def _factors_primal(shape: LssvmShape, settings: LssvmSettings) -> bool:
    if shape.sparse_entries is None or settings.leave_one_out:
        return True
    size = shape.used_features
    # A row adds size^2 flops to the normal equations.
    return size <= MAX_SPARSE_COLUMNS and size**2 <= SPARSE_ITERATION_FLOPS * shape.sparse_entries


def _primal_attempts(
    shape: LssvmShape, costs: DenseCosts, room: float, settings: LssvmSettings
) -> list[Attempt]:
    """Dense columns are factored, and so are sparse ones if they are few."""
    size, sparse = shape.used_features, shape.sparse_entries is not None
    working = _working_bytes(shape, 8, 2 * sparse) + 160 * size * shape.outputs
    n_bytes = working + panel_bytes(size, 8, costs.tile)
    compiled = size <= costs.summed_columns[sparse] and n_bytes + 16 * size**2 <= room
    n_bytes += 16 * size**2 * compiled
    must = not sparse or settings.leave_one_out
    if must or (_factors_primal(shape, settings) and n_bytes <= room):
        direct = Attempt("normal_cholesky", compiled_gram=compiled, n_bytes=n_bytes)
        many = size >= MANY_FEATURES
        return _float32_first(direct, shape, costs, settings) if many else [direct]
    attempts = [Attempt("normal_cg", n_bytes=working)]
    if size > shape.rows and not shape.distributed:
        n_bytes = _working_bytes(shape, 20, 2.5)
        attempts.insert(0, Attempt("cg", max_iterations=EASY_ITERATIONS, n_bytes=n_bytes))
    return attempts


def _float32_first(
    direct: Attempt, shape: LssvmShape, costs: DenseCosts, settings: LssvmSettings
) -> list[Attempt]:
    """Where `direct` is slow, first iterate with a factor of its equations made in float32."""
    plain = shape.float32 and settings.max_iter < 0 and not settings.wants_loo
    if not (plain and _slow(costs, shape.rows * (shape.centres or shape.used_features) ** 2)):
        return [direct]
    first = Attempt("normal_cg", 32, LEAST_PASSES, sample_rows=shape.rows, factor_bits=32)
    return [replace(first, n_bytes=direct.n_bytes), direct]


def centre_bytes(centres: int, tile: int) -> float:
    """For factors of the centres' kernel matrix and normal equations, and float32 copies."""
    return 3 * panel_bytes(centres, 8, tile)


def stored_entries(workspace: int) -> int:
    """The kernel values against centres that may be kept: half of what a pass may hold."""
    return workspace // 64


def _stores_features(shape: LssvmShape, costs: DenseCosts, first: Attempt, workspace: int) -> bool:
    """A direct fit on centres needs each kernel value four times, and leave-one-out six."""
    fits = shape.rows * max(shape.centres, shape.features) <= stored_entries(workspace)
    local = shape.sparse_entries is None and not shape.distributed
    costly = _entry_flops(shape, costs) > COSTLY_ENTRY
    return fits and local and costly and first.method == "normal_cholesky"


def _centre_attempts(
    shape: LssvmShape, costs: DenseCosts, room: float, settings: LssvmSettings
) -> list[Attempt]:
    """Many rows are iterated on, with the factor of a sample. Few are all summed and factored."""
    # The centres' own factor exists by now.
    n_bytes = 2 / 3 * centre_bytes(shape.centres, costs.tile) + _working_bytes(shape, 6, 0)
    direct = Attempt("normal_cholesky", n_bytes=n_bytes)
    # A row costs centres^2 flops to add to the normal equations, and centres * entry in a pass.
    passes = shape.centres / _entry_flops(shape, costs)
    bits, slowdown = (32, 1.0) if shape.float32 else (64, costs.float64_cost)
    affordable = 2 * SAMPLE_PASSES * shape.rows / (passes * slowdown)
    sample = max(SAMPLE_PER_CENTRE * shape.centres, affordable)
    if settings.leave_one_out or 2 * sample > shape.rows:
        return _float32_first(direct, shape, costs, settings)
    limit = LEAST_PASSES + passes * costs.float64_cost / slowdown
    sampled = Attempt("normal_cg", bits, limit, sample_rows=int(sample), n_bytes=n_bytes)
    return [replace(sampled, factor_bits=bits if _slow(costs) else 64), direct]
