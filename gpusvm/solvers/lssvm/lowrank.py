"""A preconditioner from a randomly pivoted partial Cholesky factor of the kernel matrix.

Pivots are drawn a block at a time, in proportion to the diagonal that is still unexplained
(Chen, Epperly, Tropp and Webber, 2022).
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ...backends import require_memory
from ...backends.protocol import Array
from ..pivoted_cholesky import PartialCholesky
from .krylov import Progress
from .system import System
from .triangle import Factor, Triangle, add_to_diagonal

# The rank allowed even where it takes more than the device's workspace.
MIN_RANK_LIMIT = 1024
# The factor never costs more than this many products with the kernel matrix.
MAX_PRODUCTS = 20


class LowRank:
    """The inverse of ``F'F + diag(ridge)``, by Woodbury's identity, where ``F'F`` is close to K.

    For an indefinite K, ``F'F`` is close to its absolute value, as MINRES needs.
    """

    def __init__(
        self, system: System, dtype: Any, product_cost: float, progress: Progress | None
    ) -> None:
        self.backend, self.dtype = system.backend, dtype
        self._scale = 1 / self.backend.xp.sqrt(system.ridge)[:, None]
        partial = _PartialFactor(system, dtype, product_cost)
        while partial.extend() and partial.worth_extending():
            if progress:
                progress("rank", partial.rank)
        self._F = None
        if partial.rank:
            self._F, signs = partial.factor, self.backend.asarray(partial.signs)
            self._basis, self._shrink = self._invert_core(self._F, signs)

    def _invert_core(self, F: Array, signs: Array) -> tuple[Array, Array | float]:
        """B and s for which the inverse is ``I - F' B' diag(s) B F``."""
        backend, rank = self.backend, F.shape[0]
        xp, linalg = backend.xp, backend.linalg
        gram = Triangle.build(
            rank,
            lambda i, j: xp.astype(linalg.multiply(F[i, :], F[j, :].T), xp.float64, copy=False),
            backend,
        )
        identity = xp.eye(rank, dtype=xp.float64, device=backend.device)
        if xp.all(signs >= 0):
            for panel in gram.panels:
                add_to_diagonal(panel, 1.0, xp)
            return Factor.of(gram).forward(identity), 1.0
        # In an orthonormal basis of F's rows, F'SF can be diagonalised.
        values, vectors = linalg.eigh(gram @ identity)
        kept = xp.astype(values > 1e-4 + xp.finfo(self.dtype).eps * values[-1], xp.float64)
        lengths = xp.sqrt(xp.abs(values) + (1 - kept))
        root = vectors * (kept * lengths)
        values, rotation = linalg.eigh(linalg.multiply(root.T * signs, root))
        basis = linalg.multiply(vectors * (kept / lengths), rotation)
        return basis.T, 1 - 1 / xp.clip(xp.abs(1 + values), 0.01, None)[:, None]

    def __call__(self, R: Array) -> Array:
        xp, multiply = self.backend.xp, self.backend.linalg.multiply
        R = R * self._scale
        if self._F is not None:
            inner = xp.astype(multiply(self._F, xp.astype(R, self.dtype, copy=False)), xp.float64)
            inner = multiply(self._basis.T, self._shrink * multiply(self._basis, inner))
            R -= xp.astype(
                multiply(self._F.T, xp.astype(inner, self.dtype)), xp.float64, copy=False
            )
        return R * self._scale


class _PartialFactor(PartialCholesky):
    """``F' diag(signs) F`` approaches K, which is scaled here so that the ridge is the identity."""

    def __init__(self, system: System, dtype: Any, product_cost: float) -> None:
        K, backend = system.K, system.backend
        xp, n = backend.xp, K.n
        itemsize, self._eps = xp.finfo(dtype).bits // 8, float(xp.finfo(dtype).eps)
        self._width = min(backend.linalg.tile // 4, n)
        # What a rank of 1 costs, in products; the cost grows as the square.
        self._unit_cost = n * itemsize / product_cost
        affordable = int(math.sqrt(MAX_PRODUCTS / self._unit_cost))
        roomy = max(backend.linalg.workspace // (n * itemsize), MIN_RANK_LIMIT)
        limit = max(min(affordable, roomy, n // 6), self._width)
        require_memory(
            backend,
            (limit + 3 * self._width) * n * itemsize,
            f"The preconditioner for {n:,} rows",
            "Set n_centers to fit an approximation.",
        )
        weight = backend.to_host(1 / system.ridge)
        entries = K.scaled_entries(np.sqrt(weight), dtype)
        super().__init__(entries, backend.to_host(K.diagonal()) * weight, backend, dtype)
        self.reserve(limit)
        self._limit, self._drawn = limit, 0
        self._noise = self._eps * K.largest * weight + 1e-300
        self._random = np.random.default_rng(0)

    def extend(self) -> bool:
        """Add rows for a block of pivots, unless they hold nothing but rounding error."""
        backend, width = self.backend, self._width
        xp, linalg = backend.xp, backend.linalg
        chances = np.abs(self.remaining) + self._noise
        keys = self._random.exponential(size=len(chances)) / chances
        pivots = np.sort(np.argpartition(keys, width - 1)[:width])
        rows = self.schur(pivots)
        corner = xp.astype(xp.take(rows, backend.asarray(pivots), axis=1), xp.float64)
        values, vectors = linalg.eigh((corner + corner.T) / 2)
        sizes = xp.abs(values)
        floor = 30 * float(self._noise[pivots].max()) + self._eps * float(xp.max(sizes))
        # Dividing by an eigenvalue near the rounding error would amplify that error. Where signs
        # are mixed, any small one may be an accident of cancellation.
        mixed = float(values[0]) < -floor
        kept = xp.nonzero(sizes > max(floor, 3 * float(xp.sort(sizes)[width // 2]) * mixed))[0]
        if not kept.shape[0]:
            return False
        mix = xp.take(vectors / xp.sqrt(sizes + floor), kept, axis=1)
        signs = np.sign(backend.to_host(xp.take(values, kept)))
        self.append(xp.astype(mix.T, rows.dtype), rows, signs)
        # The newest rows show how large the eigenvalues that remain are.
        self._next_eigenvalue = float(xp.sum(rows[: len(signs), :])) / width
        self._drawn += width
        return True

    def worth_extending(self) -> bool:
        """Whether the factor has cost little so far, beside the iterations that it leaves."""
        if self._drawn + self._width > self._limit or not self._next_eigenvalue > 0.01:
            return False
        iterations = 8 / math.log1p(2 / math.sqrt(self._next_eigenvalue))
        return self._unit_cost * (self._drawn + self._width) ** 2 < 0.4 * iterations
