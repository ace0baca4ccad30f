"""Which methods solve a batch of dual problems. The thresholds that choose them are here.

`SmoSettings.planner` replaces `plan_smo`, for example by a function that changes one field of its
result. A plan decides the time, and the path to the optimum; every plan meets the same tolerance.
No choice looks at the cache's size or the thread count, so neither changes a bit of the result.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...backends import is_sparse
from ...backends.protocol import Kernel, Matrix
from ...backends.smo_protocol import RoundPlan, SmoCosts

# A nu form cannot start from zero. From so many rows for each problem, it pays to start from a
# pilot fit, to this tolerance, of one row in so many.
PILOT_FROM, PILOT_TOL, PILOT_STRIDE = 3000, 1e-2, 17


class SmoShape(NamedTuple):
    """What the plan depends on. Arrays have an entry for each problem."""

    kernel: Kernel
    n_rows: int
    n_features: int
    row_values: int  # stored in an average row
    sparse: bool  # the backend loops over the non-zeros
    entry_costs: tuple[float, float]  # in float32 and float64, in the unit of `SmoCosts`
    radius2: float  # as in `DualSource`
    gamma: np.ndarray
    # One coefficient's worst error in float32, as a share of the linear term; inf if out of range.
    float32_error: np.ndarray
    sizes: np.ndarray  # variables
    tol: np.ndarray
    from_zero: bool  # no start is given
    max_iter: int
    shrinking: bool


class Stage(NamedTuple):
    """Which variables a smaller problem keeps, and how far it is solved, as shares of the gap."""

    slack: float  # a variable is dropped if it is this far from violating the conditions
    goal: float  # the dropped ones are looked at again at this gap


class SmoPlan(NamedTuple):
    """Arrays have an entry for each problem."""

    float64: np.ndarray  # bool: kernel entries in float64 from the start
    # Unless 0, the pair steps within which float32 must converge, at its first try, to be kept.
    float32_trial: np.ndarray
    rounds: RoundPlan
    newton_after: np.ndarray  # pair steps before Newton's method is first tried
    step_limit: np.ndarray  # pair steps in all
    # Variables above which a problem first solves a quarter of its rows; inf for never.
    subsample_from: float
    # Drop settled variables if at most this share is left, which repays the copy; 0 for never.
    shrink_share: float
    # Variables up to which a recheck takes all gradients near the margin, with no bound for each.
    plain_recheck_up_to: int
    # An RBF recheck of over `tighten_from` gradients times variables is first narrowed by a
    # tighter bound, unless that is too large for most of `tighten_trial` of them; 0 for no trial.
    tighten_from: float
    tighten_trial: int
    refine: bool  # if it is, `RefiningSource.refined_product` gets the same trial
    # Unless 0, the rounds use rows rounded to 16 bits, until so many rechecks have failed.
    rounded: int = 0
    shrink: Stage = Stage(0.3, 0.003)
    after_subsample: Stage = Stage(0.15, 0.02)
    subsample_goal: float = 0.05  # share of the gap; the subsample only has to sort out easy rows
    float64_after: int = 3  # rechecks that find the gap too large before float32 is given up
    most_rechecks: int = 8
    most_idle_tries: int = 3  # in a row that lower neither objective nor gap: then it is a stall
    newton_rank: int = 1200  # the most columns in the kernel's factor: a few seconds on the host
    newton_entries: int = 1 << 25  # the most entries in it: 256 MB

    def newton_ranks(self, newton_solves: float, size: int, kernel_rank: float) -> tuple[int, int]:
        """The most columns for a factor of some of a problem's variables, and of all `size`.

        SMO has so far taken as long as `newton_solves` small solves. A solve's time grows as the
        cube of the rank, so this keeps the two methods' times alike. A factor that is sure to be
        complete may be four times as wide, as it solves the whole problem.
        """
        rank = int(min(150 * newton_solves ** (1 / 3) + 50, self.newton_rank))
        whole = max(rank, int(kernel_rank) + 4) if kernel_rank <= 4 * rank else rank
        return rank, min(whole, self.newton_entries // size)

    def margin_steps(self, n_iter: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """The further steps that nu-SVC may take for a narrow margin, having met `tol` in `n_iter`.

        Twice as many go from 1e-3 to 1e-6 or less, unless the margin is that small too. Then the
        active set still finishes a whole problem, in three to six times as many; a larger one may
        take a hundred times. Problems that met `tol` at once get a few milliseconds.
        """
        factor = np.where(sizes <= self.rounds.whole_variables, 8, 2)
        return factor * n_iter + 2 * sizes + 5_000_000 // np.maximum(sizes, 50)

    def __str__(self) -> str:
        rounds, count = self.rounds, len(self.float64)
        whole = f"whole problems up to {rounds.whole_variables} variables"
        if rounds.whole_rows < rounds.whole_variables:
            whole += f" on {rounds.whole_rows} rows"
        methods = {
            "single kernel rows": rounds.single_rows,
            "collapsed linear updates": rounds.collapse,
            "16-bit rows where the processor has them": self.rounded,
            "active set": rounds.active_set,
            "shrinking": self.shrink_share,
            f"a subsample first above {self.subsample_from} variables": (
                self.subsample_from < math.inf
            ),
        }
        return (
            f"SMO plan for {count} problem{'s' * (count != 1)}, {self.float64.sum()} in float64\n"
            f"  working sets: {whole}, otherwise {rounds.working_set}\n"
            f"  kernel cache: {rounds.cache}\n"
            f"  methods: {', '.join(name for name, used in methods.items() if used) or 'plain'}\n"
            f"  Newton's method after {_span(self.newton_after)} steps, "
            f"limit {_span(self.step_limit)} steps"
        )


def _span(values: np.ndarray) -> str:
    low, high = values.min(), values.max()
    return f"{low:,}" if low == high else f"{low:,} to {high:,}"


def plan_smo(shape: SmoShape, costs: SmoCosts) -> SmoPlan:
    """The methods that are expected to be quickest."""
    float64, on_trial = _needs_float64(shape, costs)
    rounds = _plan_rounds(shape, costs, shape.entry_costs[bool(float64.any())])
    # Ten million steps on the CPU, as in LIBSVM, and enough for a large problem that goes well.
    step_limit = np.maximum(200 * shape.sizes, 50 * costs.newton_steps)
    if shape.max_iter >= 0:
        step_limit[:] = min(shape.max_iter, 2**61)
    # The tighter bound takes two float32 products. The CPU must read those from its cache, which
    # at the default size holds the rows in use of up to about 20,000.
    in_cache = rounds.cache == "any rows" and shape.n_rows <= 20_000
    rounded = not float64.any() and _rounds_rows(shape, costs)
    tightens = (in_cache or costs.quick_float32) and not rounded
    # Below 6,000 variables the rounds that a subsample saves cost less than its calls. While most
    # rows fit in the cache, those rounds cost little, and it would compute entries twice.
    subsample_from: float = 6000
    if rounds.cache == "any rows" and costs.keeps_rows:
        subsample_from = 9000 if shape.n_rows > 9000 else math.inf
    return SmoPlan(
        float64=float64,
        float32_trial=20 * shape.sizes * on_trial,
        rounds=rounds,
        newton_after=_newton_after(shape, costs),
        step_limit=step_limit,
        subsample_from=subsample_from if shape.from_zero and shape.shrinking else math.inf,
        shrink_share=0.7 if shape.shrinking else 0.0,
        # Few cheap entries take less time than the bounds that would spare some of them.
        plain_recheck_up_to=costs.whole_problem if rounds.cache == "none" else 0,
        tighten_from=costs.costly_recheck / shape.row_values if tightens else math.inf,
        tighten_trial=0 if costs.quick_float32 else 24,
        # At 300 to 800 features: 4 to 17 times quicker than float64 if cached, else no slower.
        refine="refine" in costs.methods and not shape.sparse,
        rounded=3 * rounded,
    )


def keeps_rows(kernel: Kernel, X: Matrix, cache_bytes: int, costs: SmoCosts) -> bool:
    """Whether a search solves this kernel's problems apart, to compute its matrix only once."""
    if not costs.keeps_rows or kernel.name == "precomputed" or 4 * X.shape[0] ** 2 > cache_bytes:
        return False
    return (2 * X.nnz / X.shape[0] if is_sparse(X) else X.shape[1]) > costs.store_any_from


def shares_entries(
    kernel: Kernel, entries: np.ndarray, n_rows: int, row_values: float, refined: bool = False
) -> bool:
    """Whether float64 products of so many entries each are quicker from one matrix of `n_rows`.

    Costs are in multiply-adds, and both ways may halve theirs by symmetry. A shared entry is also
    stored, and read twice for every product. Under 1e9, about 30 ms, there is nothing to gain.
    With `refined`, the other way is a refined product of cached entries.
    """
    apart = entries.sum() * min(row_values + 12, 150 if refined else math.inf)
    shared = n_rows**2 * (1.3 * row_values + 60 + 2 * len(entries))
    return kernel.name not in ("linear", "precomputed") and apart > max(shared, 1e9)


def similar_batches(
    sizes: np.ndarray, most: int = 1 << 23, free: int = 1 << 16
) -> Iterator[np.ndarray | slice]:
    """The problems to solve together. Each is padded to the size of its batch's largest.

    A batch has at `most` so many padded variables, of about 100 bytes each. Up to `free` of them
    cost less than another call does.
    """
    if len(sizes) == 1 or len(sizes) * int(sizes.max()) <= min(2 * int(sizes.sum()) + free, most):
        yield slice(None)
        return
    order = np.argsort(-sizes, kind="stable")
    while len(order):
        width = sizes[order[0]]
        # Padding a problem to over three times its size costs more than another batch.
        similar = np.count_nonzero(3 * sizes[order] >= width)
        count = max(min(max(similar, free // width), most // width), 1)
        yield order[:count]
        order = order[count:]


def _needs_float64(shape: SmoShape, costs: SmoCosts) -> tuple[np.ndarray, np.ndarray]:
    """The problems that start in float64, and those that may well need it."""
    # Float32 saves nothing on up to 256 rows and 16,384 values. A problem that small whose entries
    # do cost something uses it only where no recheck is likely: at a `tol` of 1e-4 or more.
    values = 0 if shape.kernel.name == "precomputed" else shape.n_rows * shape.row_values
    tiny_data = shape.n_rows <= 256 and values <= 1 << 14
    small = (shape.sizes <= 256) & (tiny_data or shape.tol < 1e-4)
    risky = ~(shape.float32_error <= costs.float32_error)
    # That error is of a coefficient at its bound. Wide rows are mostly separable, and then none
    # comes near a large C. Their entries are also where float32 saves most.
    full_rank = shape.sizes <= shape.kernel.max_rank(shape.n_features)
    wide = full_rank & (shape.row_values > costs.separable_from)
    on_trial = risky & wide & ~small & (shape.float32_error < math.inf)
    return small | (risky & ~on_trial), on_trial


def _rounds_rows(shape: SmoShape, costs: SmoCosts) -> bool:
    """Whether 16-bit rows pay. They halve the products' time, and widen the float64 recheck."""
    if "round" not in costs.methods or shape.kernel.name != "rbf" or shape.sparse:
        return False
    # Where the default cache holds most of the matrix, it is computed only once, however many
    # problems use it, and a recheck reads it. Pairs of classes come to twice its entries.
    rows = np.minimum(shape.sizes, shape.n_rows)
    uses = np.square(rows / shape.n_rows).sum()
    large = shape.n_rows > (9000 if uses < 2.5 else 20_000) and rows.mean() >= 1500
    # Otherwise the rounding leaves gaps that take many further rounds and rechecks to close.
    mild = shape.float32_error.max() <= shape.tol.min() and shape.gamma.max() * shape.radius2 <= 30
    return bool(large and mild and shape.n_features >= 64)


def _plan_rounds(shape: SmoShape, costs: SmoCosts, entry_cost: float) -> RoundPlan:
    precomputed = shape.kernel.name == "precomputed"
    # A large problem's working sets come and go, and each would compute its single rows anew.
    large = shape.sizes.max() > costs.whole_problem and shape.kernel.name != "linear"
    renews = large and "single rows" in costs.methods
    costly = entry_cost > costs.store_reused_from * (0.625 if renews else 1)
    # A single kernel row is cheap only while the working set's rows, packed densely, stay in the
    # processor's cache. Sparse rows that are mostly empty do not.
    packs = precomputed or shape.n_features <= 16 * entry_cost
    single_rows = "single rows" in costs.methods and packs and not costly
    # Otherwise the set's whole kernel matrix is computed, which a smaller set keeps cheap.
    working_set = costs.working_set if single_rows else costs.costly_working_set
    # Keeping variables keeps rows that are costly to compute and, up to 4,096 long, cheap to read.
    keeps_variables = entry_cost > 2 * costs.store_any_from
    return RoundPlan(
        whole_variables=costs.whole_problem,
        whole_rows=costs.whole_problem if single_rows or shape.sparse else 2 * working_set,
        working_set=working_set,
        # Rounds pass over the free variables many times, and fewer the more of them a set holds.
        largest_set=2 * working_set,
        set_free_share=0.75,
        whole_free_share=0.35,
        whole_bytes=16 * costs.whole_problem**2 if single_rows else 0,
        round_share=costs.round_share,
        single_rows=single_rows,
        collapse="collapse" in costs.methods and shape.kernel.name == "linear",
        # Measured: a fifth to two fifths fewer steps. From 1.8 on there are more.
        relaxation=1.5,
        # It usually ends the round, so it may cost twice as much as the steps that made no end.
        active_set=2.0 if "active set" in costs.methods else 0.0,
        rank=min(shape.kernel.max_rank(shape.n_features), shape.n_rows),
        cache="any rows"
        if entry_cost > costs.store_any_from
        else "reused rows"
        if costly
        else "none",
        read_cost=costs.read_cost,
        store_cost=costs.store_any_from,
        # With less room, whole rows displace each other before they are read again.
        shared_if_fits=1 / 8,
        # For a smaller problem, most of a whole row would be computed for nothing.
        shared_if_uses=1 / 5,
        # Fetching a scattered entry takes as long as about 400 features do.
        mirror=entry_cost > 400,
        shrink_rows=math.inf if not shape.shrinking else 4096 if keeps_variables else 0,
        # Lower than the plan's `shrink_share`, since the caller also keeps variables in its slack.
        shrink_share=0.5,
        shrink_work=costs.shrink_work,
        shrink_variable_work=3e4,  # multiply-adds that take as long as Python's copies
        idle_work=2e8,  # 0.1 ms
        least_rounds=16,  # a call starts without the last working set, which slows its first rounds
    )


def _newton_after(shape: SmoShape, costs: SmoCosts) -> np.ndarray:
    # A problem that goes well takes under 30 steps a variable.
    usual = np.maximum(30 * shape.sizes, costs.newton_steps)
    rank = shape.kernel.max_rank(shape.n_features)
    if rank > costs.cheap_rank:
        return usual
    # A factor of low rank solves a problem in the time of a few steps a variable. Whole problems
    # do not need it, as the active set finishes them.
    brief = np.minimum(usual, int(rank + 20) * shape.sizes // 16 + costs.newton_steps // 16)
    return np.where(shape.sizes > costs.whole_problem, brief, usual)
