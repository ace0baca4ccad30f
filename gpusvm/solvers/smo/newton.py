"""Newton steps for dual problems on which SMO is slow.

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

from ...backends import cpu_backend, is_sparse
from ...backends.precision import EPS64
from ...backends.protocol import Backend, Kernel, Matrix
from ...backends.smo_protocol import Duals, DualSource
from ..pivoted_cholesky import GreedyCholesky

# Multiply-adds in one library call, which Ctrl-C cannot interrupt.
_CALL_WORK = 1 << 31


@dataclasses.dataclass
class _HostProblem:
    """One problem's variables, on the host."""

    rows: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    coef: np.ndarray
    gradient: np.ndarray
    group: np.ndarray

    def part(self, members: np.ndarray) -> _HostProblem:
        return _HostProblem(*(values[members] for values in vars(self).values()))

    def violations(self, coef: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """The gap of the worst pair that each variable is in; negative where it is settled."""
        rising = np.where(coef < self.upper, gradient, np.inf)
        falling = np.where(coef > self.lower, gradient, -np.inf)
        worst = np.empty(len(coef))
        for group in (self.group, ~self.group):
            up, down = rising[group], falling[group]
            worst[group] = np.maximum(down.max(initial=-np.inf) - up, down - up.min(initial=np.inf))
        return worst


class _KernelOnHost:
    """One problem's kernel values in float64, from host indices to host arrays."""

    def __init__(self, source: DualSource, backend: Backend, gamma: float) -> None:
        self._source, self._backend, self._gamma = source, backend, gamma

    def _products(self, rows: np.ndarray, columns: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """`DualSource.product` for arrays without padding."""
        put, each = self._backend.asarray, np.ones(len(rows), np.int64)
        values = self._source.product(
            put(rows), each * rows.shape[1], put(columns), each * columns.shape[1],
            put(weights), each * self._gamma, True,
        )  # fmt: skip
        return np.array(self._backend.to_host(values))

    def times(self, rows: np.ndarray, columns: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return self._products(rows[None], columns[None], weights[None])[0]

    def factor(self, rows: np.ndarray, rank: int) -> np.ndarray | None:
        """G with ``G G'`` equal to the kernel matrix up to rounding, if `rank` columns will do."""
        column, ones = rows[:, None], np.ones((len(rows), 1))
        cholesky = GreedyCholesky(
            lambda i, j: self._products(np.tile(rows[j], (len(i), 1)), column[i], ones[i]),
            self._products(column, column, ones)[:, 0],
            cpu_backend(),
            pool=64,
        )
        cholesky.reserve(min(rank + 16, len(rows)))
        cholesky.grow(rank + 1)
        return None if cholesky.rank > rank else np.ascontiguousarray(cholesky.factor.T)


def newton_step(
    duals: Duals,
    index: int,
    kernel: Kernel,
    X: Matrix,
    source: DualSource,
    backend: Backend,
    tol: float,
    ranks: tuple[int, int],
) -> bool:
    """Lower one problem's objective if Newton's method can, and say whether it did.

    If the kernel has a low rank, all variables take part; otherwise the free ones and the worst
    violators. `ranks` are the most columns for a factor of some variables, and of all.
    """
    size, width, (rank, whole_rank) = int(duals.sizes[index]), duals.coef.shape[1], ranks
    arrays = duals.rows, duals.lower, duals.upper, duals.coef, duals.gradient
    rows, lower, upper, coef, gradient = (
        np.array(backend.to_host(a[index, :size])) for a in arrays
    )
    whole = _HostProblem(rows, lower, upper, coef, gradient, (lower < 0) & duals.per_sign[index])
    K = _KernelOnHost(source, backend, float(duals.gamma[index]))

    members, problem = np.arange(size), whole
    G: np.ndarray | None
    if kernel.name == "linear" and X.shape[1] <= min(whole_rank, size // 2):
        index_array = backend.asarray(rows)
        own = X[index_array] if is_sparse(X) else backend.xp.take(X, index_array, axis=0)
        own = backend.to_host(own)
        G = np.asarray(own.toarray() if is_sparse(own) else own, np.float64)
    else:
        G = K.factor(rows, whole_rank)
    if G is None:
        free = (coef > lower) & (coef < upper)
        if free.sum() > 2 * rank:
            return False
        members = np.sort(np.lexsort((-whole.violations(coef, gradient), ~free))[:rank])
        problem = whole.part(members)
        G = K.factor(problem.rows, rank)
    assert G is not None

    moved = coef.copy()
    with cpu_backend().linalg.one_thread:
        moved[members] = _proximal_points(problem, G, tol)
    change = moved - coef
    if not (np.isfinite(change).all() and change.any()):
        return False
    response = K.times(rows, rows[change != 0], change[change != 0])
    # The factor leaves out what is negative in an indefinite kernel, so the step may be no good.
    if not np.einsum("i,i", change, gradient + response / 2) < 0:
        return False
    xp, places = backend.xp, backend.asarray(index * width + np.arange(size))
    travel = backend.to_host(duals.travel[index, :size]) + np.abs(change)
    updates = (duals.coef, moved), (duals.gradient, gradient + response), (duals.travel, travel)
    duals.coef, duals.gradient, duals.travel = (
        xp.reshape(backend.scatter(xp.reshape(old, (-1,)), places, backend.asarray(new)), old.shape)
        for old, new in updates
    )
    return True


def _proximal_points(problem: _HostProblem, G: np.ndarray, tol: float) -> np.ndarray:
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
    best, lowest, hessian = start, 0.0, _ProximalHessian(A)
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
    problem: _HostProblem,
    hessian: _ProximalHessian,
    gradient: np.ndarray,
    centre: np.ndarray,
    sigma: float,
    w: np.ndarray,
    tol: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Solve ``w = A'(c(w) - start)``, where ``c(w) = clip(centre - sigma (gradient + A w))``."""
    lower, upper, start, A = problem.lower, problem.upper, problem.coef, hessian.A
    unclipped, multiply = centre - sigma * (gradient + A @ w), cpu_backend().linalg.multiply
    for _ in range(60):
        free = (unclipped > lower) & (unclipped < upper)
        residual = w - multiply(A.T, (np.clip(unclipped, lower, upper) - start)[:, None])[:, 0]
        R = hessian.root(free, sigma)
        if R is None:
            break
        direction = -scipy.linalg.cho_solve((R, False), residual, check_finite=False)
        along = multiply(A, direction[:, None])[:, 0]
        length = _line_search(
            problem, unclipped, sigma, along, w @ direction, direction @ direction
        )
        w, unclipped = w + length * direction, unclipped - length * sigma * along
        same = np.array_equal(free, (unclipped > lower) & (unclipped < upper))
        if not length or (same and np.abs(along).max() < tol):
            break
    return np.clip(unclipped, lower, upper), w


class _ProximalHessian:
    """``I + sigma B'B`` for some rows B of A. Few of them change from one step to the next."""

    def __init__(self, A: np.ndarray, call_work: int = _CALL_WORK) -> None:
        self.A, self._call_work = A, call_work
        self._norms = np.einsum("ij,ij->i", A, A)
        self._forget()

    def _forget(self) -> None:
        self._gram, self._rows = np.zeros((self.A.shape[1],) * 2), np.zeros(len(self.A), bool)
        self._turnover = 0.0  # the trace of all that was added or taken away, which bounds rounding

    def _parts(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        members, step = np.flatnonzero(rows), max(self._call_work // self._gram.size, 64)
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
        self._turnover += self._norms[changed].sum()
        if changed.sum() > rows.sum() or sigma * self._turnover > 1e13:
            self._forget()
            self._turnover = trace
        for sign, among in ((1, rows & ~self._rows), (-1, self._rows & ~rows)):
            for part in self._parts(among):
                self._gram += sign * cpu_backend().linalg.gram(part)
        self._rows = rows
        return np.linalg.cholesky(total + sigma * self._gram, upper=True)


def _line_search(
    problem: _HostProblem,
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


def _restore_sums(problem: _HostProblem, groups: np.ndarray, coef: np.ndarray) -> np.ndarray:
    """Share what each sum is short of among the free variables or, failing those, among all."""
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
