"""Where a job gains under ``device="auto"``, from its shape and settings alone.

Work is in multiply-adds. `width` is the number of values that a row stores, and is zero for a
precomputed kernel.
"""

from __future__ import annotations

import enum


class Size(enum.Enum):
    SMALL = enum.auto()  # scikit-learn's solver may finish before ours has been set up
    MEDIUM = enum.auto()  # for the CPU
    LARGE_IF_STARTED = enum.auto()  # for a GPU that an earlier job has started
    LARGE = enum.auto()  # repays starting a GPU


# Turning a dot product into a kernel value takes as long as this many multiply-adds.
ENTRY_WORK = 12
# Importing CuPy and creating a context take a second or two, as this much work does on two cores.
GPU_START_WORK = 1e11
# This much takes the CPU some 10 ms, well above a started GPU's launches and transfers.
GPU_CALL_WORK = 1e9

# Setting up one of our fits takes about 0.4 ms, and a few passes over the rows. These are the
# measured sizes from which LIBSVM and LIBLINEAR take longer than that on all but the easiest data.
KERNEL_FIT_ROWS, KERNEL_FIT_WORK = 40, 3e7
# Entries count once for each class, if there are over two. LIBLINEAR is quicker on squared losses.
LINEAR_FIT_ENTRIES, SQUARED_FIT_ENTRIES = 2e5, 5e5
SQUARED_SOLVERS, PRIMAL_L2_SOLVER, L1_SOLVER = (1, 2, 5, 11, 12), 2, 5  # in LIBLINEAR's numbering
# On classes that can be separated, its primal solvers stop short of the optimum, where ours go on
# and can take 30 times as long, at any size. That begins above these values of C, and under the L1
# penalty also with fewer than so many rows for each feature.
MAX_PRIMAL_L2_C, MAX_L1_C, L1_ROWS_PER_FEATURE = 10, 1, 60
# LIBSVM gets this many steps for a small problem, some 10 ms. One that needs more, as unscaled
# features or a large C make it, can need seconds there.
SMALL_FIT_STEPS = 10_000
# The vectors are packed for each call, so that predictions follow the estimator's attributes. That
# takes as long as LIBSVM does for up to eight rows.
PREDICTION_ROWS, PREDICTION_WORK = 16, 2e6
# A linear fit reads each entry about a hundred times, at a tenth of a kernel tile's rate.
LINEAR_ENTRY_WORK = 1000


def kernel_fit(n_rows: int, width: float) -> Size:
    """Devices agree only to `tol`, so the same fit has the same place whatever ran before it."""
    work = n_rows * n_rows * (width + ENTRY_WORK)
    if n_rows < KERNEL_FIT_ROWS or work < KERNEL_FIT_WORK:
        return Size.SMALL
    return Size.LARGE if work >= GPU_START_WORK else Size.MEDIUM


def linear_fit(solver: int, C: float, shape: tuple[int, int], stored: int, n_outputs: int) -> Size:
    """`stored` counts the entries of a matrix of this `shape`."""
    entries = stored * n_outputs
    if entries < (SQUARED_FIT_ENTRIES if solver in SQUARED_SOLVERS else LINEAR_FIT_ENTRIES):
        return Size.SMALL
    if solver == PRIMAL_L2_SOLVER and C > MAX_PRIMAL_L2_C:
        return Size.SMALL
    if solver == L1_SOLVER and (C > MAX_L1_C or shape[0] < L1_ROWS_PER_FEATURE * shape[1]):
        return Size.SMALL
    work = entries * LINEAR_ENTRY_WORK
    return Size.LARGE if work >= GPU_START_WORK else Size.MEDIUM


def prediction(n_rows: int, n_vectors: int, width: float, is_product: bool) -> Size:
    """With a linear or precomputed kernel it `is_product`, which is quicker than an upload."""
    work = n_rows * n_vectors * (width + ENTRY_WORK)
    if n_rows < PREDICTION_ROWS or work < PREDICTION_WORK:
        return Size.SMALL
    if is_product or work < GPU_CALL_WORK:
        return Size.MEDIUM
    return Size.LARGE if work >= GPU_START_WORK else Size.LARGE_IF_STARTED
