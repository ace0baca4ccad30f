"""The subproblem of a proximal Newton step: a quadratic model plus the L1 penalty."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ...backends import is_sparse
from ...backends.cpu.linear import factor_ridged
from ...backends.cpu.sweeps import stored_lasso
from ...backends.linear import Design
from ...backends.protocol import Array
from .hessian import Hessian
from .losses import Piecewise

PASSES, GRADIENT_STEPS, FACE_STEPS = 200, 80, 40  # in one round
STORED_SHARE = 0.004  # of the tolerance: sweeps over a stored matrix are cheap
FIRST_PASSES = 20
MAX_ROUNDS = 3
MAX_STORED_WIDTH = 2048
MAX_WORKING_COLUMNS = 1024


def shrink(xp: Any, values: Array, amount: Array) -> Array:
    return values - xp.minimum(xp.maximum(values, -amount), amount)


def violation(xp: Any, W: Array, gradient: Array, penalty: Array) -> Array:
    """The L1 norm of the smallest subgradient, for each problem."""
    smallest = xp.where(W == 0, shrink(xp, gradient, penalty), gradient + penalty * xp.sign(W))
    return xp.sum(xp.abs(smallest), axis=1)


def solve_model(
    hessian: Hessian,
    curvature: Array,
    gradient: Array,
    W: Array,
    tol: np.ndarray,
    seed: int,
    persist: bool,
) -> Array | None:
    """Minimise ``gradient'(V - W) + (V - W)'H(V - W) / 2 + |V|_1`` to a violation of `tol`.

    Problems whose `tol` is infinite keep their W. Unless told to `persist`, it returns None where
    it would have to factorise.
    """
    design, running = hessian.design, np.isfinite(tol)
    penalty, backend = hessian.problem.penalised(), design.backend
    narrow = design.width <= min(MAX_STORED_WIDTH, design.n_rows)
    # Sweeps over very sparse columns cost less than sweeps over their matrix.
    narrow &= not design.loops or design.width**2 < 8 * design.product_cost
    # A piecewise loss only amends its stored matrix from step to step; the others rebuild it.
    rebuilt = design.loops and is_sparse(design.X) and not isinstance(hessian.loss, Piecewise)
    affordable = hessian.expected_steps * (1 if rebuilt else 4)
    if narrow and hessian.steps_worth(curvature, running)[0] <= affordable:
        # Sweeps over a small matrix are serial work, which the host does best.
        V, slope, mask = _host_copies(design, W, gradient, penalty)
        for part, gram, rounding in hessian.stored(curvature, running):
            if gram is not None:
                H, ridge = _host_copies(design, gram, rounding)
                np.einsum("kii->ki", H)[:] += ridge
                arguments = slope[part], mask[0], V[part], STORED_SHARE * tol[part], seed
                if not _solve_stored(H, *arguments, persist):
                    return None
        return backend.asarray(V)

    times, diagonal = hessian.operator(curvature), _positive(design.xp, hessian.diagonal(curvature))
    V, slope, steps = W, gradient, 0.0
    for rounds in range(1, MAX_ROUNDS + 1):
        start = V
        if loops := design.loops:
            # Sweeps soon read only the columns in use, while a step among those reads them all.
            stretch = max(V.size // (4 * np.count_nonzero(V) + 1), 1)
            passes = min(FIRST_PASSES * stretch, PASSES) if hessian.face_steps_pay else PASSES
            V = V.copy()
            swept = loops.factored_lasso(
                curvature, slope, diagonal, penalty, V, tol, passes, seed + rounds
            )
            used, finished = swept.passes.max(), swept.converged
            # They do where a few directions hold the sweeps back, which then end at once.
            hessian.face_steps_pay &= rounds == 1 or used < FIRST_PASSES / 2
        else:
            V, used, finished = _accelerated_gradient(hessian, times, diagonal, slope, V, tol)
        steps, tol = steps + used, np.where(finished, np.inf, tol)
        hessian.expected_steps = max(hessian.expected_steps, steps)
        if finished.all():
            return V
        # Correlated columns slow both methods, but not a Newton step among the non-zero weights.
        slope = slope + times(V - start)
        if rounds < MAX_ROUNDS:
            V, slope = _face_step(hessian, curvature, times, diagonal, slope, V, ~finished)
    return _finish_stored(hessian, curvature, slope, V, tol, seed) if persist else None


def _face_step(
    hessian: Hessian,
    curvature: Array,
    times: Callable[[Array], Array],
    diagonal: Array,
    slope: Array,
    V: Array,
    running: np.ndarray,
) -> tuple[Array, Array]:
    """Conjugate gradients with the signs held, then a search that stops weights at zero."""
    problem, xp, column = hessian.problem, hessian.xp, hessian.design.column
    penalty = problem.penalised()
    face = xp.astype(V != 0, xp.float64) * column(running)
    pinned = diagonal * (1e-10 + 1e20 * (1.0 - face))
    downhill = -face * (slope + penalty * xp.sign(V))
    accuracy = np.full(problem.count, 0.03)
    step = face * hessian.conjugate_gradients(curvature, pinned, downhill, accuracy, FACE_STEPS)[0]
    for length in 1.0, 0.3, 0.1, 0.01:
        move = length * step
        move = xp.where((V + move) * V * penalty < 0, -V, move)
        image = times(move)
        lower = running & (problem.dots(move, image / 2 - downhill) < 0)
        V, slope = V + column(lower) * move, slope + column(lower) * image
        if not (running := running & ~lower).any():
            break
    return V, slope


def _finish_stored(
    hessian: Hessian, curvature: Array, slope: Array, V: Array, tol: np.ndarray, seed: int
) -> Array:
    """Go on with the matrix of the columns that matter, for the problems that have few."""
    design, backend = hessian.design, hessian.design.backend
    V, slope, mask = _host_copies(design, V, slope, hessian.problem.penalised())
    for k in map(int, np.flatnonzero(np.isfinite(tol))):
        urgency = np.where((V[k] != 0) | (mask[0] == 0), np.inf, np.abs(slope[k]))
        if np.isinf(urgency).sum() < MAX_WORKING_COLUMNS:
            count = min(np.count_nonzero(urgency > 0.9), MAX_WORKING_COLUMNS)
            chosen = np.argsort(-urgency, kind="stable")[:count]
            chosen = np.union1d(chosen, [0, design.width - 1])  # keeps the bias, and one feature
            columns = design.take_features(backend.asarray(chosen[chosen < design.n_features]))
            (H,) = _host_copies(design, columns.gram(curvature[k : k + 1, :]))
            v = V[k, chosen][None]
            _solve_stored(
                H, slope[k, chosen][None], mask[0, chosen], v, STORED_SHARE * tol[k, None], seed
            )
            V[k, chosen] = v[0]
    return backend.asarray(V)


def _host_copies(design: Design, *arrays: Array) -> list[np.ndarray]:
    return [np.array(design.backend.to_host(each), order="C") for each in arrays]


def _positive(xp: Any, diagonal: Array) -> Array:
    """A column with no curvature still needs a finite step."""
    return xp.where(diagonal > 0, diagonal, 1e-8)


def _solve_stored(
    H: np.ndarray,
    gradient: np.ndarray,
    penalty: np.ndarray,
    V: np.ndarray,
    tol: np.ndarray,
    seed: int,
    persist: bool = True,
) -> bool:
    """Coordinate descent finds the signs; where it crawls, an exact solve finds the values."""
    each = np.arange(len(penalty))
    H[:, each, each] = _positive(np, H[:, each, each])
    start, tol = V.copy(), tol.copy()

    def slope() -> np.ndarray:
        return gradient + np.einsum("kij,kj->ki", H, V - start)

    for _ in range(10):
        tol[stored_lasso(H, slope(), penalty, V, tol, PASSES, seed).converged] = np.inf
        if persist and not np.isinf(tol).all():  # those that crawl may have come far enough
            tol[stored_lasso(H, slope(), penalty, V, 25 * tol, 1, seed).converged] = np.inf
        if np.isinf(tol).all():
            break
        if not persist:
            return False
        slopes = slope()
        for k in np.flatnonzero(np.isfinite(tol)):
            _solve_face(H[k], slopes[k], penalty, V[k])
    return True


def _solve_face(H: np.ndarray, slope: np.ndarray, penalty: np.ndarray, v: np.ndarray) -> None:
    """Move v towards the minimum among points with its signs, dropping weights that reach zero."""
    for _ in range(10):
        face = np.flatnonzero(v)
        block = H[np.ix_(face, face)]
        downhill = -(slope + penalty * np.sign(v))[face]
        step = factor_ridged(block[None], 1e-12 * np.diag(block)[None])(downhill[None])[0]
        room = np.where((step * v[face] < 0) & (penalty[face] > 0), -v[face] / step, np.inf)
        length = room.min(initial=1.0)
        v[face] = np.where(room == length, 0, v[face] + length * step)
        if length == 1:
            return
        slope = slope + length * np.einsum("ij,j->i", H[:, face], step)


def _accelerated_gradient(
    hessian: Hessian,
    times: Callable[[Array], Array],
    diagonal: Array,
    gradient: Array,
    W: Array,
    tol: np.ndarray,
) -> tuple[Array, int, np.ndarray]:
    """FISTA (Beck and Teboulle, 2009), scaled by the diagonal, with backtracking and restarts."""
    problem, xp, column = hessian.problem, hessian.xp, hessian.design.column
    penalty = problem.penalised()
    V, slope = W, gradient
    ahead, ahead_slope = V, slope
    bound, age = np.ones(problem.count), np.zeros(problem.count)
    live = np.isfinite(tol)
    for step in range(GRADIENT_STEPS):
        rate = 1.0 / (column(bound) * diagonal)
        move = shrink(xp, ahead - rate * ahead_slope, rate * penalty) - ahead
        image = times(move)
        needed = problem.dots(move, image) / problem.dots(move, diagonal * move)
        taken = live & ~(needed > bound * (1 + 1e-9))
        bound = np.where(taken | ~live, 0.97 * bound, np.maximum(needed, 1.5 * bound))
        new = xp.where(column(taken) > 0, ahead + move, V)
        new_slope = xp.where(column(taken) > 0, ahead_slope + image, slope)
        uphill = problem.dots(diagonal * move, new - V) < 0
        age = np.where(uphill, 0, age + taken)
        momentum, waits = column(age / (age + 3)), column(taken) == 0
        ahead = xp.where(waits, ahead, new + momentum * (new - V))
        ahead_slope = xp.where(waits, ahead_slope, new_slope + momentum * (new_slope - slope))
        V, slope = new, new_slope
        if step % 4 == 3:
            live &= problem.host(violation(xp, V, slope, penalty)) > tol
            if not live.any():
                break
    return V, step + 1, ~live
