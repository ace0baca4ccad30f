"""Turns the named choices of gamma into numbers."""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import chain
from typing import TypeVar

import numpy as np

from ..backends import is_sparse
from ..backends.protocol import Array, Backend, Kernel, Matrix
from ..backends.values import largest_magnitude
from ..inputs.matrix import InputMatrix

T = TypeVar("T")

MEDIAN_ROWS = 1000
# Below this, values may differ although their variance rounds to zero.
_SQUARES_VANISH = 1e-130


def resolve_gamma(
    gamma: float | str, kernel: str, X: Matrix | InputMatrix, backend: Backend
) -> float:
    """A number for `gamma`; 1 where X has no variance, or the kernel no use for it.

    "auto" is ``1 / n_features`` and "scale" is ``1 / (n_features * X.var())``. "median" is one
    over the median distance between two rows, in the kernel's own measure of distance (squared
    Euclidean, unless laplacian or chi2), among at most `MEDIAN_ROWS` rows.
    """
    if not isinstance(gamma, str):
        return float(gamma)
    if gamma == "auto":
        return 1.0 / X.shape[1]
    if gamma not in ("scale", "median"):
        raise ValueError(f"gamma must be 'scale', 'auto', 'median' or a number. Got {gamma!r}.")
    if kernel in ("linear", "precomputed"):
        return 1.0
    return _scale(X, backend) if gamma == "scale" else _median(kernel, X, backend)


def with_gamma(
    kernel: Kernel, rule: str | None, X: Matrix | InputMatrix, backend: Backend
) -> Kernel:
    """The kernel with the gamma that a named rule gives, if there is one."""
    if rule is None:
        return kernel
    return Kernel(
        kernel.name, resolve_gamma(rule, kernel.name, X, backend), kernel.degree, kernel.coef0
    )


def _scale(X: Matrix | InputMatrix, backend: Backend) -> float:
    with np.errstate(over="ignore", invalid="ignore"):
        total_variance = X.shape[1] * variance(X, backend)
    if total_variance == 0 and not 0 < _largest(X, backend) < _SQUARES_VANISH:
        return 1.0
    if total_variance == 0 or not 0 < 1.0 / total_variance < math.inf:
        raise ValueError(
            "The dual coefficients or intercepts are not finite for X on this scale: its variance "
            "is beyond float64, so gamma cannot be derived from it. Rescale X, for example with "
            "MaxAbsScaler."
        )
    return 1.0 / total_variance


def _measured(
    X: Matrix | InputMatrix, backend: Backend, measure: Callable[[Array, Backend], T]
) -> list[T]:
    """`measure` of the stored values in each chunk of X, taken where they lie."""
    if isinstance(X, InputMatrix):
        return list(chain(*X.each(lambda chunk, backend: _measured(chunk, backend, measure))))
    return [measure(X.data if is_sparse(X) else X, backend)]


def _largest(X: Matrix | InputMatrix, backend: Backend) -> float:
    return max(_measured(X, backend, largest_magnitude))


def variance(X: Matrix | InputMatrix, backend: Backend) -> float:
    """The variance of all entries in float64, merged block by block (Chan, Golub and LeVeque)."""
    total = X.shape[0] * X.shape[1]
    parts = list(chain(*_measured(X, backend, lambda values, backend: backend.moments(values))))
    if absent := total - sum(part[0] for part in parts):
        parts.append((absent, 0.0, 0.0))
    count, mean, squares = parts[0]
    for size, part_mean, part_squares in parts[1:]:
        shift = part_mean - mean
        squares += part_squares + shift * shift * (count * size / (count + size))
        count += size
        mean += shift * (size / count)
    return squares / total


def median_rows(n_rows: int) -> np.ndarray:
    """The rows among which "median" measures distances."""
    return np.sort(np.random.default_rng(0).choice(n_rows, min(n_rows, MEDIAN_ROWS), replace=False))


def _median(kernel: str, X: Matrix | InputMatrix, backend: Backend) -> float:
    rows = X if isinstance(X, InputMatrix) else InputMatrix(X, backend=backend)
    sample, xp = rows.take(median_rows(rows.shape[0])), backend.xp
    size = sample.shape[0]
    name = kernel if kernel in ("laplacian", "chi2") else "rbf"
    scale = _scale(sample, backend)
    # A kernel value falls as the distance grows, so any backend's kernel_block can rank distances.
    # The middle one is read back where exp neither underflows nor rounds to 1.
    trial = scale if name == "rbf" else math.sqrt(scale / rows.shape[1])
    n_pairs = size * (size - 1) // 2
    for _ in range(12 if n_pairs else 0):
        entries = backend.kernel_block(Kernel(name, trial), sample, sample, xp.float64)
        # Each pair occurs twice, and the diagonal sorts last.
        middle = backend.to_host(xp.sort(xp.reshape(entries, (-1,)))[n_pairs - 1 : n_pairs + 1])
        exponent = -float(np.log(np.maximum(middle, 1e-300)).mean())
        if middle[0] < 1e-6:
            trial /= exponent * 4
        elif exponent < 1e-2:
            trial = min(trial / max(exponent, 1e-6), 1e300)
        else:
            return trial / exponent
    return _scale(X, backend)  # most pairs are duplicates
