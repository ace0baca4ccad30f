"""Orders a kernel model's vectors so that every prefix is a good basis for it."""

from __future__ import annotations

import numpy as np

from ..backends import require_memory
from ..backends.dispatch import cpu_backend
from ..backends.protocol import Backend, Kernel, Matrix
from ..models.arrays import on_backend
from ..models.kernel import KernelModel
from ..solvers.lssvm.system import is_definite

# A round looks closely at this many of the best candidates, and takes up to a quarter of them.
POOL = 256
MAX_CANDIDATES = 30_000
# A vector with less than this share of its squared length outside the basis adds only noise.
MIN_NOVELTY = 1e-9


def host_block(kernel: Kernel, X: Matrix, Y: Matrix, backend: Backend) -> np.ndarray:
    """``K(X, Y)`` in float64, for host matrices."""
    X, Y = on_backend(X, backend), on_backend(Y, backend)
    return backend.to_host(backend.kernel_block(kernel, X, Y, backend.xp.float64))


class GreedyBasis:
    """Matching pursuit in the kernel's own space, as a pivoted Cholesky factorisation.

    Adding a vector lowers the squared distance to the model by ``residual**2 / novelty``: the
    value at that vector which the basis leaves unexplained, and its squared length outside the
    basis. Each step takes the best (Müller and Schaback's f/P-greedy rule). An indefinite kernel
    has no such distance, so its vectors are drawn in proportion to their coefficients.
    """

    def __init__(self, model: KernelModel, backend: Backend, rng: np.random.Generator) -> None:
        assert model.vectors is not None
        self._kernel, self._backend = model.kernel, backend
        mass = np.abs(model.coef).sum(axis=1)
        self._drawn = np.argsort(-mass / rng.exponential(size=len(mass)), kind="stable")
        # A pair of classes can use only its own vectors, so spanning the whole is not enough.
        self._by_pairs = model.segments is not None and model.n_outputs > 1
        self._greedy = is_definite(model.kernel)
        if not self._greedy:
            return
        self._candidates = np.sort(self._drawn[:MAX_CANDIDATES])
        self._vectors = vectors = model.vectors[self._candidates]
        values = model.values(on_backend(vectors, backend, backend.xp.float64), backend)
        self._residual = backend.to_host(values) - model.intercept
        self._residual /= max(np.abs(self._residual).max(), 1e-300)
        parts = (vectors[i : i + 64] for i in range(0, vectors.shape[0], 64))
        self._novelty = np.concatenate(
            [host_block(model.kernel, x, x, backend).diagonal() for x in parts]
        )
        self._floor = MIN_NOVELTY * self._novelty
        self._negligible = 1e-24 / max(self._novelty.max(), 1e-280)  # a gain of rounding alone
        self._factor: list[np.ndarray] = []  # blocks of shape (chosen, candidates)
        self._chosen: list[int] = []

    def first(self, count: int) -> np.ndarray:
        """The indices of the first `count` vectors, or of fewer if they already span the rest."""
        if not self._greedy or count > MAX_CANDIDATES:
            return self._drawn[:count]
        n_bytes = 8 * len(self._candidates) * (count - len(self._chosen) + POOL)
        what = f"Choosing {count:,} support vectors"
        require_memory(cpu_backend(), n_bytes, what, "Ask for fewer.")
        while len(self._chosen) < count and self._extend():
            pass
        chosen = self._candidates[self._chosen[:count]]
        if self._by_pairs or not len(chosen):
            rest = self._drawn[~np.isin(self._drawn, chosen)]
            chosen = np.concatenate([chosen, rest[: count - len(chosen)]])
        return chosen

    def _outside(self, rows: np.ndarray, columns: np.ndarray | slice) -> np.ndarray:
        """Kernel values between the parts of candidates that lie outside the basis."""
        K = host_block(self._kernel, self._vectors[rows], self._vectors[columns], self._backend)
        for block in self._factor:
            K -= block[:, rows].T @ block[:, columns]
        return K

    def _extend(self) -> bool:
        gains = _gains(self._residual, self._novelty, self._floor)
        pool = np.argsort(-gains, kind="stable")[:POOL]
        K, residual, picks = self._outside(pool, pool), self._residual[pool], []
        # Once the pool's best has fallen far, candidates outside it deserve a new look.
        least, columns = max(gains[pool[-1]] / 16, self._negligible), []
        for _ in range(POOL // 4):
            local = _gains(residual, K.diagonal(), self._floor[pool])
            best = int(local.argmax())
            if local[best] <= least:
                break
            picks.append(best)
            columns.append(column := K[best] / np.sqrt(K[best, best]))
            residual -= column[:, None] * (residual[best] / column[best])
            K -= column[:, None] * column
        if not picks:
            return False
        chosen = pool[picks]
        inverse = np.linalg.inv(np.tril(np.array(columns).T[picks]))
        block = inverse @ self._outside(chosen, slice(None))
        self._residual -= block.T @ (inverse @ self._residual[chosen])
        self._novelty -= np.einsum("ij,ij->j", block, block)
        self._novelty[chosen] = 0
        self._factor.append(block)
        self._chosen += chosen.tolist()
        return True


def _gains(residual: np.ndarray, novelty: np.ndarray, floor: np.ndarray) -> np.ndarray:
    squares = np.einsum("ij,ij->i", residual, residual)
    return np.divide(squares, novelty, out=np.zeros(len(squares)), where=novelty > floor)
