"""Changes of X's columns that keep a logistic model's decision values, and spare its arithmetic."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ..backends import cpu_backend, is_sparse
from ..backends.linear import Design
from ..backends.precision import EPS64
from ..backends.protocol import Array, Backend
from ..inputs.matrix import InputMatrix
from ..solvers.linear.plan import DEPENDENT_SHARES, centring_ratio, dependence_sample

SAMPLED_ROWS = 64  # enough to tell a column that lies far from zero


class ColumnChange(NamedTuple):
    """Each row loses `offsets`. Then each of `columns` loses the decision values of a row of `mix`.

    A free intercept absorbs the first change, and unpenalised weights absorb the second. `mix` is
    zero in those columns. All are on the host.
    """

    offsets: np.ndarray = np.zeros(1)
    columns: np.ndarray = np.zeros(0, int)
    mix: np.ndarray = np.zeros((0, 0))
    noise: np.ndarray | None = None  # the typical rounding error that is left in each column

    def applied(self, design: Design) -> Design:
        design = design.shifted(self.offsets) if self.offsets.any() else design
        if len(self.columns):
            design = design.less(self.columns, design.forward(design.backend.asarray(self.mix)).T)
        return design

    def to_changed(self, W: np.ndarray, bias: float) -> np.ndarray:
        """The weights that give the same decision values on the changed columns."""
        if self.offsets.any():
            W = np.c_[W[:, :-1], W[:, -1] + W[:, :-1] @ self.offsets / bias]
        return W + W[:, self.columns] @ self.mix if len(self.columns) else W

    def from_changed(self, W: Array, bias: float, backend: Backend) -> Array:
        xp, put = backend.xp, backend.asarray
        if len(self.columns):
            W = W - xp.take(W, put(self.columns), axis=1) @ put(self.mix)
        if self.offsets.any():
            moved = xp.sum(W[:, :-1] * put(self.offsets), axis=1, keepdims=True) / bias
            W = xp.concat([W[:, :-1], W[:, -1:] - moved], axis=1)
        return W


@np.errstate(all="ignore")  # the solvers look for overflow
def column_change(rows: InputMatrix, bias: float, penalty: str) -> ColumnChange:
    """For a fit whose intercept, if it has one, is free."""
    offsets = _far_means(rows, penalty not in ("l2", "none")) if bias else np.zeros(1)
    if penalty != "none" or not (count := dependence_sample(*rows.shape)):
        return ColumnChange(offsets)
    sample = rows.take(np.linspace(0, rows.shape[0] - 1, count).astype(int))
    sample = rows.backend.to_host(sample.toarray() if is_sparse(sample) else sample) - offsets
    sample = np.c_[sample, np.full((count, int(bias != 0)), bias)]
    return ColumnChange(offsets, *_nearly_dependent(sample, bias != 0))


def _far_means(rows: InputMatrix, l1: bool) -> np.ndarray:
    """Each column's mean if that is far from zero, as a float32 value; else zero."""
    count, sums, squares = rows.total(_sample_moments)
    means = sums / count
    far = means**2 > centring_ratio(l1) ** 2 * (squares / count - means**2)
    rounded = means.astype(np.float32).astype(float)
    return np.where(far & np.isfinite(rounded), rounded, 0.0)


def _sample_moments(rows: InputMatrix) -> list[Any]:
    """A number of rows from all over X, and their columns' sums and sums of squares."""
    backend, step = rows.backend, max(rows.shape[0] // SAMPLED_ROWS, 1)
    sample = backend.linear(rows.take(np.arange(0, rows.shape[0], step)), 0.0)
    ones = sample.zeros(1, sample.n_rows) + 1
    sums = sample.backward(ones), sample.squares(ones)
    return [sample.n_rows, *(backend.to_host(each)[0] for each in sums)]


def _nearly_dependent(
    A: np.ndarray, has_bias: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """The columns that the others almost give, but not to within rounding; `mix`; and `noise`."""
    from scipy.linalg import lapack, solve_triangular

    norms = np.linalg.norm(A, axis=0)
    scales = np.where((norms > 0) & np.isfinite(norms), 1 / norms, 0.0)
    scales[-1] *= 1 + has_bias  # so that the constant is the first pivot, and is never changed
    A, (least, most), linalg = A * scales, DEPENDENT_SHARES, cpu_backend().linalg
    with linalg.one_thread:
        U, order, rank, _ = lapack.dpstrf(linalg.gram(A), tol=most**2)
        basis, rest, U = order[:rank] - 1, order[rank:] - 1, U[:rank, :rank]
        rest = rest[scales[rest] > 0]
        mix, left = np.zeros((A.shape[1], len(rest))), A[:, rest]
        for _ in range(3 if left.size else 0):  # refinement wins back what the squares lost
            half = solve_triangular(U, linalg.multiply(A.T, left)[basis], trans="T")
            mix[basis] += solve_triangular(U, half)
            left = A[:, rest] - linalg.multiply(A, mix)
    sizes = np.linalg.norm(mix, axis=0)
    kept = np.flatnonzero(np.linalg.norm(left, axis=0) > least * sizes)
    kept = kept[np.argsort(rest[kept])]
    columns, noise = rest[kept].astype(int), np.zeros(len(scales))
    noise[columns] = EPS64 * sizes[kept] * norms[columns] / len(A) ** 0.5
    mix = mix[:, kept] * scales[:, None] / scales[columns]
    return columns, mix.T.copy(), noise if len(kept) else None
