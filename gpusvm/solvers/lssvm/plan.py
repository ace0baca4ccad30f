"""Chooses how an LS-SVM is solved, from the problem's shape, the device's costs and free memory.

A plan lists attempts, which run in order until one reaches the tolerance. Their methods are:

``cholesky``          factor the kernel matrix, and refine the solution in float64
``stored_cg``         conjugate gradients on the stored kernel matrix
``cg``                the same, computing its entries in every iteration
``normal_cholesky``   factor the normal equations of the features, or of the centres
``normal_cg``         conjugate gradients on those

Every cost is in flops: the time of one floating-point operation within a large matrix product.
The device's costs are the constants of its `Linalg`.
Only counts decide, never a clock, so the same call makes the same plan while memory allows it.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, fields, replace

from ...backends.linalg import Linalg
from ...backends.memory import format_bytes
from ...backends.protocol import Backend, Kernel
from .krylov import Progress
from .panels import panel_bytes
from .system import is_definite

SOLVERS = ("auto", "cholesky", "cg", "stored_cg", "primal")

# The share of free memory that a plan may fill. The rest is for threads and the allocator.
MEMORY_SHARE = 0.8
# Bytes. A problem whose dense matrices are smaller is planned without asking what is free.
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
    keep_copy: bool = False  # of the matrix that is factored, for the final check
    compiled_gram: bool = False  # sums products of features in one compiled pass
    n_bytes: float = 0.0  # the most that it allocates at one time

    def __str__(self) -> str:
        limits = (each for each in fields(self)[2:-1] if getattr(self, each.name) != each.default)
        words = [f"{each.name}={round(getattr(self, each.name))}" for each in limits]
        return ", ".join([f"{self.method} in float{self.bits}", *words, format_bytes(self.n_bytes)])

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
    # For several values of C: keep the whole kernel matrix; solve them all from one reduction.
    store_kernel: bool = False
    band_reduction: bool = False

    def __str__(self) -> str:
        shared = [name for name in ("store_kernel", "band_reduction") if getattr(self, name)]
        steps = "; if that falls short, ".join(map(str, self.attempts))
        return f"LS-SVM, {' with '.join([self.form, *shared])}: {steps}"


@dataclass(frozen=True)
class LssvmOptions:
    """What the caller asks of the solvers."""

    tol: float = 1e-6
    solver: str = "auto"
    max_iter: int = -1
    # "exact": required, from a float64 factor. "cheap": from any factor, if there is one.
    leave_one_out: str | None = None
    progress: Progress | None = None
    explain: Callable[[str], None] | None = None  # is given each plan, in words
    plan: LssvmPlan | None = None  # replaces that of `plan_lssvm`


def plan_on(backend: Backend, shape: LssvmShape, options: LssvmOptions) -> LssvmPlan:
    """The caller's plan, or else the one for this device now."""
    plan, costs = options.plan, backend.linalg
    if plan is None:
        primal = is_primal(shape, costs, options)
        width = shape.centres or (shape.features if primal else shape.rows)
        small = 8 * max(shape.rows, width) * width < SMALL_BYTES
        plan = plan_lssvm(shape, costs, math.inf if small else backend.free_memory(), options)
    if options.explain:
        options.explain(str(plan))
    return plan


def plan_lssvm(
    shape: LssvmShape, costs: Linalg, free_bytes: float, options: LssvmOptions
) -> LssvmPlan:
    """The cheapest methods that fit in memory."""
    room = MEMORY_SHARE * free_bytes
    if shape.centres or is_primal(shape, costs, options):
        choose = _centre_attempts if shape.centres else _primal_attempts
        attempts = choose(shape, costs, room, options)
        spare = max(room - max(each.n_bytes for each in attempts), SMALL_BYTES)
        workspace = int(min(costs.workspace, spare))
        attempts = [replace(each, n_bytes=each.n_bytes + workspace / 4) for each in attempts]
        return LssvmPlan("centres" if shape.centres else "primal", tuple(attempts), workspace)

    n, attempts = shape.rows, _dual_attempts(shape, costs, room, options)
    spare = min(costs.workspace, room - max(each.n_bytes for each in attempts))
    costly = _entry_flops(shape, costs) > COSTLY_ENTRY
    store = shape.values_of_c > 2 and costly and 8 * n * n <= spare
    band = _band_pays(shape, costs, room - 8 * n * n * store, options)
    return LssvmPlan("dual", tuple(attempts), costs.workspace, store, band)


def is_primal(shape: LssvmShape, costs: Linalg, options: LssvmOptions) -> bool:
    """Whether the unknowns are the weights of the features. It does not depend on memory."""
    if options.plan:
        return options.plan.form == "primal"
    if shape.centres or shape.kernel.name != "linear" or options.solver != "auto":
        return options.solver == "primal"
    if shape.distributed or shape.features < shape.rows:
        return True
    if shape.sparse_entries is None or shape.rows <= SMALL_TILES * costs.tile:
        return False
    # Where the primal would be factored, the smaller of the two matrices is.
    return shape.features - shape.empty_features < shape.rows or not _factors_primal(shape, options)


def _entry_flops(shape: LssvmShape, costs: Linalg) -> float:
    if shape.kernel.name == "precomputed":
        return 50.0
    if shape.sparse_entries is not None:
        return 200 + 20 * shape.sparse_entries
    return costs.kernel_cost * (30 + 2.2 * shape.features)


def _product_flops(shape: LssvmShape, costs: Linalg, stored: bool) -> float:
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


def _cholesky(shape: LssvmShape, costs: Linalg, room: float, bits: int) -> Attempt:
    n, matrix = shape.rows, panel_bytes(shape.rows, bits // 8, costs.tile)
    needed = matrix + _working_bytes(shape, 8, 2)
    costly = _product_flops(replace(shape, outputs=1), costs, False) > COSTLY_ENTRY * n * n
    copy = costly and bits == 64 and 16 * n * n < costs.workspace and needed + matrix <= room
    return Attempt("cholesky", bits, keep_copy=copy, n_bytes=needed + copy * matrix)


def _iterations(shape: LssvmShape, costs: Linalg, room: float, bits: int, stored: bool) -> Attempt:
    """Conjugate gradients, with a preconditioner that is cut down to the memory left."""
    n, block = shape.rows, min(costs.tile // 4, shape.rows)
    line = n * bits // 8  # bytes for each unit of rank; `core` is for each unit of its square
    core = 16 if is_definite(shape.kernel) else 64
    fixed = _working_bytes(shape, 20, 2.5) + 2 * block * line
    fixed += stored * panel_bytes(n, bits // 8, costs.tile)
    unit_rank = math.sqrt(_product_flops(shape, costs, stored) / line)
    limits = (
        n // 6,
        unit_rank * math.sqrt(PRECONDITIONER_PRODUCTS),
        max(costs.workspace // line, LEAST_RANK_LIMIT),
        (math.sqrt(line * line + 4 * core * max(room - fixed, 0)) - line) / (2 * core),
    )
    rank = max(int(min(limits)), block)
    n_bytes = fixed + rank * (line + core * rank)
    method = "stored_cg" if stored else "cg"
    return Attempt(method, bits, rank=rank, unit_rank=unit_rank, n_bytes=n_bytes)


def _dual_attempts(
    shape: LssvmShape, costs: Linalg, room: float, options: LssvmOptions
) -> list[Attempt]:
    n, entry, solver = shape.rows, _entry_flops(shape, costs), options.solver
    precisions = (32, 64) if shape.float32 else (64,)
    factors = [_cholesky(shape, costs, room, bits) for bits in precisions]
    computed = [_iterations(shape, costs, room, bits, False) for bits in precisions]
    stored_precisions = (64,) if entry > COSTLY_ENTRY else precisions
    stored = [_iterations(shape, costs, room, bits, True) for bits in stored_precisions]
    if solver in ("cg", "stored_cg"):
        return computed if solver == "cg" else stored

    # With very wide rows, the factor takes no longer than the matrix itself.
    wide = entry > n and shape.sparse_entries is None and 16 * n * n < costs.workspace
    small = n <= SMALL_TILES * costs.tile or wide
    if options.leave_one_out == "exact" or (small and solver == "cholesky"):
        return factors[-1:]
    if solver == "cholesky":
        return factors
    fitting = [each for each in factors if each.n_bytes <= max(room, computed[0].n_bytes)]
    if not fitting:
        return computed
    if small and fitting == factors:
        return factors[-1:]

    # Iterate for as long as that promises to beat the factor. Storing the matrix takes as long as
    # about twenty products with it.
    stores = (
        _product_flops(shape, costs, False) > 3 * _product_flops(shape, costs, True)
        and (
            panel_bytes(n, precisions[0] // 8, costs.tile) <= costs.workspace
            or entry > COSTLY_ENTRY
        )
        and stored[0].n_bytes <= room
    )
    # A factor takes n^3 / 3 flops. A forecast can be wrong, so it has to promise a clear gain.
    affordable = 0.25 * n**3 / _product_flops(shape, costs, stores)
    first = [replace((stored if stores else computed)[0], max_iterations=affordable)]
    if affordable < LEAST_ITERATIONS or (options.leave_one_out and n <= LOO_TILES * costs.tile):
        first = []
    return first + fitting + (computed[-1:] if fitting != factors else [])


def _band_pays(shape: LssvmShape, costs: Linalg, room: float, options: LssvmOptions) -> bool:
    n, count = shape.rows, shape.values_of_c
    # Iterations overtake the reduction as the rows grow, but give no leave-one-out residuals.
    growth = max(1, n / (2 * SMALL_TILES * costs.tile))
    enough = count >= (BAND_LOO_FITS if options.leave_one_out else BAND_FITS * growth)
    # The reflectors, a block of Q's columns, and three narrow bands for each C.
    n_bytes = n * (4.5 * n + (40 + 3 * count) * costs.tile) + _working_bytes(shape, 8 + count, 2)
    return enough and options.solver in ("auto", "cholesky") and n_bytes <= room


def _factors_primal(shape: LssvmShape, options: LssvmOptions) -> bool:
    if shape.sparse_entries is None or options.leave_one_out == "exact":
        return True
    size = shape.features - shape.empty_features
    # A row adds size^2 flops to the normal equations.
    return size <= MAX_SPARSE_COLUMNS and size**2 <= SPARSE_ITERATION_FLOPS * shape.sparse_entries


def _primal_attempts(
    shape: LssvmShape, costs: Linalg, room: float, options: LssvmOptions
) -> list[Attempt]:
    size, sparse = shape.features - shape.empty_features, shape.sparse_entries is not None
    working = _working_bytes(shape, 8, 2 * sparse) + 160 * size * shape.outputs
    n_bytes = working + panel_bytes(size, 8, costs.tile)
    compiled = size <= costs.summed_columns[sparse] and n_bytes + 16 * size**2 <= room
    n_bytes += 16 * size**2 * compiled
    must = not sparse or options.leave_one_out == "exact"
    if must or (_factors_primal(shape, options) and n_bytes <= room):
        return [Attempt("normal_cholesky", compiled_gram=compiled, n_bytes=n_bytes)]
    attempts = [Attempt("normal_cg", n_bytes=working)]
    if size > shape.rows and not shape.distributed:
        n_bytes = _working_bytes(shape, 20, 2.5)
        attempts.insert(0, Attempt("cg", max_iterations=EASY_ITERATIONS, n_bytes=n_bytes))
    return attempts


def centre_bytes(centres: int, tile: int) -> float:
    """For factors of the centres' kernel matrix and normal equations, and float32 copies."""
    return 3 * panel_bytes(centres, 8, tile)


def _centre_attempts(
    shape: LssvmShape, costs: Linalg, room: float, options: LssvmOptions
) -> list[Attempt]:
    # The centres' own factor exists by now.
    n_bytes = 2 / 3 * centre_bytes(shape.centres, costs.tile) + _working_bytes(shape, 6, 0)
    direct = Attempt("normal_cholesky", n_bytes=n_bytes)
    # A row costs centres^2 flops to add to the normal equations, and centres * entry in a pass.
    passes = shape.centres / _entry_flops(shape, costs)
    speed = 2 if shape.float32 else 1
    sample = max(SAMPLE_PER_CENTRE * shape.centres, SAMPLE_PASSES * speed * shape.rows / passes)
    if options.leave_one_out == "exact" or 2 * sample > shape.rows:
        return [direct]
    limit = LEAST_PASSES + speed * passes
    sampled = Attempt("normal_cg", 64 // speed, limit, sample_rows=int(sample), n_bytes=n_bytes)
    return [sampled, direct]
