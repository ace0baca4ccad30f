"""Rounding-error estimates that decide between float32, float64 and direct differences."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from .protocol import Array, Kernel

EPS32, EPS64 = 2.0**-24, 2.0**-53
# Half of what users are promised for one kernel entry, relative to the largest.
ALLOWED32, ALLOWED64 = 5e-6, 5e-10
# Beyond these magnitudes a float32 product or sum of squares could overflow or vanish.
TINY32, HUGE32 = 1e-24, 1e24
# The terms in one run of a float32 dot product, outside CUDA.
RUN = 64


def dot_error(n_features: int) -> float:
    """The error of a dot product in units of ``eps * |x| * |y|``, the rounding of x and y included.

    The roundings of a long sum mostly cancel, so it grows as a square root.
    """
    return 2.0 + 0.5 * math.sqrt(n_features)


def depth_in_runs(n_features: int) -> int:
    """The length of a plain sum that errs as much as the CPU's, which is taken in short runs."""
    return min(n_features, 128) + max(n_features - 128, 0) // 16


def worst_depth_in_runs(n_features: int) -> int:
    """The same where all terms are equal, so that they round alike, and then the runs do too."""
    return max(4 * min(n_features, RUN) + max(n_features - RUN, 0) // 4, (n_features // 128) ** 2)


def bounding_depth(n_features: int) -> int:
    """The same for a bound with no other slack: a run of n equal terms can err by n / 4 units."""
    run = min(n_features, RUN)
    return worst_depth_in_runs(n_features) + max(run * run // 4 - 4 * run, 0)


def largest_entry(kernel: Kernel, radius2: float) -> float:
    """A bound on ``|K|`` for rows whose squared norms are at most `radius2`."""
    if kernel.name in ("linear", "precomputed"):
        return radius2
    if kernel.name == "poly":
        base = kernel.gamma * radius2 + abs(kernel.coef0)
        overflows = base > 1 and kernel.degree * math.log(base) > 709
        return math.inf if overflows else base**kernel.degree
    return 1.0


def entry_error(kernel: Kernel, radius2: float, n_features: int) -> float:
    """The worst error of a kernel entry, in units of ``eps * largest_entry``.

    RBF is taken in its expanded form, with `radius2` measured from the centre. The laplacian and
    chi2 kernels are taken by direct differences of unrounded rows.
    """
    dot = dot_error(n_features)
    if kernel.name == "rbf":
        return 2.0 + 2.0 * dot * kernel.gamma * radius2
    if kernel.name == "sigmoid":
        return 4.0 + dot * kernel.gamma * radius2 + abs(kernel.coef0)
    if kernel.name == "poly":
        return 1.0 + dot * kernel.degree
    return 1.0 if kernel.name == "precomputed" else dot


def safe_radius2(kernel: Kernel, n_features: int, single: bool) -> float:
    """The largest squared norm at which products in float32 (`single`) or float64 keep the promise.

    Rows beyond it need float64 or, for RBF, direct differences. Negative if no row is safe.
    """
    units = ALLOWED32 / EPS32 if single else ALLOWED64 / EPS64
    at_zero = entry_error(kernel, 0.0, n_features)
    # Taken at a gamma of 1: beside a tiny one, the difference would round to zero.
    slope = entry_error(replace(kernel, gamma=1.0), 1.0, n_features) - at_zero
    slope *= float(kernel.gamma)
    if single and (at_zero > units or not TINY32 < kernel.gamma < HUGE32):
        return -1.0
    limit = (units - at_zero) / slope if slope > 0 else math.inf
    if not single:
        return limit if kernel.name == "rbf" else math.inf
    if kernel.name == "poly" and kernel.degree > 0:
        limit = (HUGE32 ** (1 / kernel.degree) - abs(kernel.coef0)) / kernel.gamma
    return min(limit, HUGE32)


def float32_error(kernel: Kernel, radius2: float, n_features: int, sum_error: float) -> float:
    """A bound on the error of a float32 `Expansion`, as a share of ``sum |V| * max K``.

    `sum_error` is what adding up the entries costs, in units of eps. Backends give rows whose
    entries would err by more than `ALLOWED32` to a more accurate method.
    """
    error = ALLOWED32
    if kernel.name in ("rbf", "linear", "poly") and kernel.gamma > 0:
        # A row beyond the radius has a larger relative error, but smaller RBF values.
        reach = 1.25 * radius2 + 0.4 / kernel.gamma
        error = min(EPS32 * entry_error(kernel, reach, n_features), error)
    return error + EPS32 * sum_error


def squared_spectral_norm(A: Array, xp: Any, squarings: int = 3) -> float:
    """A bound on it, for a float32 matrix whose Frobenius norm is one.

    It is the Gram matrix's largest eigenvalue, which the Frobenius norms of its powers approach
    from above. A product errs by at most its depth times eps times its factors' Frobenius norms.
    """
    A = A if A.shape[0] > A.shape[1] else A.T
    norms, errors = [], []
    for _ in range(squarings):
        errors.append(A.shape[0] * EPS32)
        A = A.T @ A
        norms.append(float(xp.sum(xp.vecdot(A, A))) ** 0.5)
        A /= norms[-1]
    bound = 1.0
    for norm, error in zip(norms[::-1], errors[::-1], strict=True):
        bound = math.sqrt(bound * norm * (1 + A.shape[0] * EPS32) + error)
    return bound**2
