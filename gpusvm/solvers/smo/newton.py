"""Newton steps for dual problems on which SMO crawls.

SMO moves two coefficients at a time, so it needs about as many steps as the kernel matrix is badly
conditioned: on unscaled features or with a huge C, billions. Newton's method does not mind. The
kernel is factored as ``G G'``, and the problem solved by the proximal-point method, each step of
which is a piecewise quadratic in ``w = G'c`` (a semismooth Newton augmented Lagrangian method).
The dense algebra is small and runs on the host.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import numpy as np
import scipy.linalg
import scipy.optimize

from ...backends import is_sparse
from ...backends.dispatch import cpu_backend
from ...backends.precision import EPS64
from ...backends.protocol import Backend, Duals, DualSource, Kernel, Matrix
from ..pivoted_cholesky import GreedyCholesky

_MAX_RANK = 1200
_MAX_FACTOR_ENTRIES = 1 << 25
# Multiply-adds in one library call, which Ctrl-C cannot interrupt.
_CALL_WORK = 1 << 31


@dataclasses.dataclass
class _Problem:
    """One problem's variables, on the host."""

    rows: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    coef: np.ndarray
    gradient: np.ndarray
    group: np.ndarray

    def part(self, members: np.ndarray) -> _Problem:
        return _Problem(*(values[members] for values in vars(self).values()))

    def violations(self, coef: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """The gap of the worst pair that each variable is in; negative where it is settled."""
        rising = np.where(coef < self.upper, gradient, np.inf)
        falling = np.where(coef > self.lower, gradient, -np.inf)
        worst = np.empty(len(coef))
        for group in (self.group, ~self.group):
            up, down = rising[group], falling[group]
            worst[group] = np.maximum(down.max(initial=-np.inf) - up, down - up.min(initial=np.inf))
        return worst


def improve(
    duals: Duals,
    index: int,
    source: DualSource,
    backend: Backend,
    tol: float,
    effort: float,
    kernel: Kernel,
    X: Matrix,
) -> bool:
    """Lower one problem's objective if Newton's method can, and say whether it did.

    If the kernel has a low rank, all variables take part; otherwise the free ones and the worst
    violators. The rank afforded grows with `effort`, the work that SMO has had so far.
    """
    size, width = int(duals.sizes[index]), duals.coef.shape[1]
    arrays = duals.rows, duals.lower, duals.upper, duals.coef, duals.gradient
    rows, lower, upper, coef, gradient = (
        np.array(backend.to_host(a[index, :size])) for a in arrays
    )
    whole = _Problem(rows, lower, upper, coef, gradient, (lower < 0) & duals.per_sign[index])

    def times(rows: np.ndarray, columns: np.ndarray, weights: np.ndarray) -> np.ndarray:
        on_device = [backend.asarray(values[None]) for values in (rows, columns, weights)]
        sizes, gamma = np.array([[len(rows)], [len(columns)]]), duals.gamma[index : index + 1]
        values = source.product(
            on_device[0], sizes[0], on_device[1], sizes[1], on_device[2], gamma, True
        )
        return np.asarray(backend.to_host(values))[0]

    def entries(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """``K(rows[p], columns[p, :])`` for each p."""
        count, ones = len(rows), np.ones(len(rows), np.int64)
        values = source.product(
            backend.asarray(np.ascontiguousarray(columns)),
            ones * columns.shape[1],
            backend.asarray(rows[:, None]),
            ones,
            backend.asarray(np.ones((count, 1))),
            np.full(count, duals.gamma[index]),
            True,
        )
        return np.array(backend.to_host(values))

    def factor(rows: np.ndarray, rank: int) -> np.ndarray | None:
        """G with ``G G'`` equal to the kernel matrix up to rounding, if `rank` columns will do."""
        cholesky = GreedyCholesky(
            lambda i, j: entries(rows[i], np.tile(rows[j], (len(i), 1))),
            entries(rows, rows[:, None])[:, 0],
            cpu_backend(),
            pool=64,
        )
        cholesky.reserve(min(rank + 16, len(rows)))
        cholesky.grow(rank + 1)
        return None if cholesky.rank > rank else np.ascontiguousarray(cholesky.factor.T)

    rank = int(min(150 * effort ** (1 / 3) + 50, _MAX_RANK))
    members, problem = np.arange(size), whole
    # A factor that is sure to be complete is worth more, as it solves the whole problem.
    max_rank, room = kernel.max_rank(X.shape[1]), _MAX_FACTOR_ENTRIES // size
    tried = min(max(rank, int(max_rank) + 4) if max_rank <= 4 * rank else rank, room)
    G: np.ndarray | None
    if kernel.name == "linear" and max_rank <= min(tried, size // 2):
        index_array = backend.asarray(rows)
        own = X[index_array] if is_sparse(X) else backend.xp.take(X, index_array, axis=0)
        own = backend.to_host(own)
        G = np.asarray(own.toarray() if is_sparse(own) else own, np.float64)
    else:
        G = factor(rows, tried)
    if G is None:
        free = (coef > lower) & (coef < upper)
        if free.sum() > 2 * rank:
            return False
        members = np.sort(np.lexsort((-whole.violations(coef, gradient), ~free))[:rank])
        problem = whole.part(members)
        G = factor(problem.rows, rank)
    assert G is not None

    moved = coef.copy()
    moved[members] = _proximal_points(problem, G, tol)
    change = moved - coef
    if not (np.isfinite(change).all() and change.any()):
        return False
    response = times(rows, rows[change != 0], change[change != 0])
    # The factor leaves out what is negative in an indefinite kernel, so the step may be no good.
    if not change @ (gradient + response / 2) < 0:
        return False
    xp, places = backend.xp, backend.asarray(index * width + np.arange(size))
    duals.coef, duals.gradient = (
        xp.reshape(backend.scatter(xp.reshape(old, (-1,)), places, backend.asarray(new)), old.shape)
        for old, new in ((duals.coef, moved), (duals.gradient, gradient + response))
    )
    return True


def _proximal_points(problem: _Problem, G: np.ndarray, tol: float) -> np.ndarray:
    """Minimise ``gradient'd + |G'd|^2 / 2`` over feasible steps d, and return the new coefficients.

    Each equality constraint enters as one more column of G, heavily weighted, with a multiplier.
    """
    start, rank = problem.coef, G.shape[1]
    groups = np.array([group for group in (problem.group, ~problem.group) if group.any()])
    largest = max(float(np.einsum("ij,ij->i", G, G).max()), 1e-300)
    width = problem.upper - problem.lower
    reach = np.median(width) if np.isfinite(width).all() else np.abs(start).max() + 1 / largest
    gap = max(float(problem.violations(start, problem.gradient).max()), tol)
    sigma = reach / max(gap, float(problem.gradient.std()))
    A = np.hstack([G, np.sqrt(100 * max(largest, 1 / sigma)) * groups.T])

    gradient, coef, w = problem.gradient.copy(), start, np.zeros(A.shape[1])
    for group in groups:
        gradient[group] -= np.median(gradient[group])
    best, lowest, hessian = start, 0.0, _Hessian(A)
    for _ in range(25):
        coef, w = _proximal_step(problem, hessian, gradient, coef, sigma, w, tol)
        gradient += A[:, rank:] @ w[rank:]
        w[rank:] = 0
        feasible = _restore_sums(problem, groups, coef)
        if not EPS64 * largest * np.linalg.norm(feasible - start) < gap:
            break  # the step's rounding alone would undo it
        step = G.T @ (feasible - start)
        objective = gradient @ (feasible - start) + step @ step / 2
        solved = problem.violations(feasible, gradient + G @ step).max() <= tol / 2
        if solved:
            return feasible
        if objective < lowest:
            best, lowest = feasible, objective
        elif lowest < 0 and objective - lowest > -1e-13 * lowest:
            break
        sigma *= 3
    return best


def _proximal_step(
    problem: _Problem,
    hessian: _Hessian,
    gradient: np.ndarray,
    centre: np.ndarray,
    sigma: float,
    w: np.ndarray,
    tol: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Solve ``w = A'(c(w) - start)``, where ``c(w) = clip(centre - sigma (gradient + A w))``."""
    lower, upper, start, A = problem.lower, problem.upper, problem.coef, hessian.A
    unclipped = centre - sigma * (gradient + A @ w)
    for _ in range(60):
        free = (unclipped > lower) & (unclipped < upper)
        residual = w - A.T @ (np.clip(unclipped, lower, upper) - start)
        R = hessian.root(free, sigma)
        if R is None:
            break
        direction = -scipy.linalg.cho_solve((R, False), residual, check_finite=False)
        along = A @ direction
        length = _line_search(
            problem, unclipped, sigma, along, w @ direction, direction @ direction
        )
        w, unclipped = w + length * direction, unclipped - length * sigma * along
        same = np.array_equal(free, (unclipped > lower) & (unclipped < upper))
        if not length or (same and np.abs(along).max() < tol):
            break
    return np.clip(unclipped, lower, upper), w


class _Hessian:
    """``I + sigma B'B`` for some rows B of A. Few of them change from one step to the next."""

    def __init__(self, A: np.ndarray) -> None:
        self.A, self._norms = A, np.einsum("ij,ij->i", A, A)
        self._forget()

    def _forget(self) -> None:
        self._gram, self._rows = np.zeros((self.A.shape[1],) * 2), np.zeros(len(self.A), bool)
        self._traffic = 0.0  # the trace of all that was added or taken away, which bounds rounding

    def _parts(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        members, step = np.flatnonzero(rows), max(_CALL_WORK // self._gram.size, 64)
        return (self.A[members[first : first + step]] for first in range(0, len(members), step))

    def root(self, rows: np.ndarray, sigma: float) -> np.ndarray | None:
        """The upper triangular R with ``R'R`` equal to the matrix, or None if that overflows."""
        trace, total = self._norms[rows].sum(), np.eye(len(self._gram))
        if not np.isfinite(sigma * trace):
            return None
        if sigma * trace >= 1e13:  # B'B would lose the identity beside it
            for part in self._parts(rows):
                part *= np.sqrt(sigma)
                total = scipy.linalg.lapack.dtpqrt(0, min(len(total), 32), total, part)[0]
            return total
        changed = rows != self._rows
        self._traffic += self._norms[changed].sum()
        if changed.sum() > rows.sum() or sigma * self._traffic > 1e13:
            self._forget()
            self._traffic = trace
        for sign, among in ((1, rows & ~self._rows), (-1, self._rows & ~rows)):
            for part in self._parts(among):
                self._gram += sign * (part.T @ part)
        self._rows = rows
        return np.linalg.cholesky(total + sigma * self._gram, upper=True)


def _line_search(
    problem: _Problem,
    unclipped: np.ndarray,
    sigma: float,
    along: np.ndarray,
    at: float,
    rate: float,
) -> float:
    def slope(length: float) -> float:
        coef = np.clip(unclipped - length * sigma * along, problem.lower, problem.upper)
        return float(at + length * rate - np.einsum("i,i", along, coef - problem.coef))

    if not slope(0.0) < 0:
        return 0.0
    if not slope(1.0) > 0:
        return 1.0
    return float(scipy.optimize.brentq(slope, 0.0, 1.0, xtol=1e-300, rtol=1e-10, disp=False))


def _restore_sums(problem: _Problem, groups: np.ndarray, coef: np.ndarray) -> np.ndarray:
    """Spread what each sum is short of over the free variables or, failing those, over all."""
    coef = coef.copy()
    for group in groups:
        short = (problem.coef - coef)[group].sum()
        room = np.minimum(problem.upper - coef if short > 0 else coef - problem.lower, abs(short))
        spare = room * (group & (coef > problem.lower) & (coef < problem.upper))
        if spare.sum() < abs(short):
            spare = room * group
        if spare.any():
            coef += spare * (short / spare.sum())
    return np.clip(coef, problem.lower, problem.upper)
