"""Orders a kernel model's vectors so that every prefix is a good basis for it."""

from __future__ import annotations

import numpy as np

from ..backends import cpu_backend, require_memory
from ..backends.protocol import Backend, Kernel, Matrix
from ..models.arrays import on_backend
from ..models.kernel import KernelModel
from ..solvers.lssvm.system import is_definite
from ..solvers.pivoted_cholesky import GreedyCholesky
from .imitation import decision_values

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
        mass = np.abs(model.coef).sum(axis=1)
        self._drawn = np.argsort(-mass / rng.exponential(size=len(mass)), kind="stable")
        # A pair of classes can use only its own vectors, so spanning the whole is not enough.
        self._by_pairs = model.segments is not None and model.n_outputs > 1
        self._greedy = is_definite(model.kernel)
        if not self._greedy:
            return
        self._candidates = np.sort(self._drawn[:MAX_CANDIDATES])
        vectors = model.vectors[self._candidates]
        parts = (vectors[i : i + 64] for i in range(0, vectors.shape[0], 64))
        self._cholesky = GreedyCholesky(
            lambda i, j: host_block(model.kernel, vectors[i], vectors[j], backend),
            np.concatenate([host_block(model.kernel, x, x, backend).diagonal() for x in parts]),
            cpu_backend(),
            tol=MIN_NOVELTY,
            pool=POOL,
            targets=decision_values(model, vectors, backend) - model.intercept,
        )

    def first(self, count: int) -> np.ndarray:
        """The indices of the first `count` vectors, or of fewer if they already span the rest."""
        if not self._greedy or count > MAX_CANDIDATES:
            return self._drawn[:count]
        n_bytes = 8 * len(self._candidates) * (count + POOL)
        what = f"Choosing {count:,} support vectors"
        require_memory(cpu_backend(), n_bytes, what, "Ask for fewer.")
        self._cholesky.reserve(min(count + POOL // 4, len(self._candidates)))
        self._cholesky.grow(count)
        chosen = self._candidates[self._cholesky.pivots[:count]]
        if self._by_pairs or not len(chosen):
            rest = self._drawn[~np.isin(self._drawn, chosen)]
            chosen = np.concatenate([chosen, rest[: count - len(chosen)]])
        return chosen
