"""A preconditioner from a randomly pivoted partial Cholesky factor of the kernel matrix.

Pivots are drawn a block at a time, in proportion to the diagonal that is still unexplained
(Chen, Epperly, Tropp and Webber, 2022).
"""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from ...backends.protocol import Array
from ..pivoted_cholesky import PartialCholesky
from .krylov import Progress
from .panels import LowerPanels, TiledFactor, add_to_diagonal
from .plan import Attempt
from .system import DualSystem, float_type


class LowRankPreconditioner:
    """The inverse of ``F'F + diag(ridge)``, by Woodbury's identity, where ``F'F`` is close to K.

    For an indefinite K, ``F'F`` is close to its absolute value, as MINRES needs.
    """

    def __init__(self, system: DualSystem, attempt: Attempt, progress: Progress | None) -> None:
        self.backend, self.dtype = system.backend, float_type(attempt.bits, system.backend.xp)
        self._scale = 1 / self.backend.xp.sqrt(system.ridge)[:, None]
        width = min(self.backend.linalg.tile // 4, attempt.rank, system.K.n)
        partial = _RandomCholesky(system, self.dtype)
        partial.reserve(attempt.rank, "Set n_centers to fit an approximation.")
        for drawn in itertools.count(width, width):
            if not attempt.wants_rank(drawn + width, partial.extend(width)):
                break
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
        gram = LowerPanels.build(
            rank,
            lambda i, j: xp.astype(linalg.multiply(F[i, :], F[j, :].T), xp.float64, copy=False),
            backend,
        )
        identity = xp.eye(rank, dtype=xp.float64, device=backend.device)
        if xp.all(signs >= 0):
            for panel in gram.panels:
                add_to_diagonal(panel, 1.0, xp)
            return TiledFactor.of(gram).forward(identity), 1.0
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


class _RandomCholesky(PartialCholesky):
    """A factor of K, which is scaled here so that the ridge is the identity."""

    def __init__(self, system: DualSystem, dtype: Any) -> None:
        K, backend = system.K, system.backend
        self._eps = float(backend.xp.finfo(dtype).eps)
        weight = backend.to_host(1 / system.ridge)
        entries = K.scaled_entries(np.sqrt(weight), dtype)
        super().__init__(entries, backend.to_host(K.diagonal()) * weight, backend, dtype)
        self._noise = self._eps * K.largest * weight + 1e-300
        self._random = np.random.default_rng(0)

    def extend(self, width: int) -> float:
        """Add a block of pivots, and estimate from them the largest eigenvalue that remains."""
        backend = self.backend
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
            return 0.0
        mix = xp.take(vectors / xp.sqrt(sizes + floor), kept, axis=1)
        signs = np.sign(backend.to_host(xp.take(values, kept)))
        self.append(xp.astype(mix.T, rows.dtype), rows, signs)
        return float(xp.sum(rows[: len(signs), :])) / width
