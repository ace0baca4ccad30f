"""A preconditioner from a randomly pivoted partial Cholesky factor of the kernel matrix.

Pivots are drawn a block at a time, in proportion to the diagonal that is still unexplained
(Chen, Epperly, Tropp and Webber, 2022).
"""

from __future__ import annotations

import itertools

import numpy as np

from ...backends.protocol import Array
from ..conjugate_gradients import Operator
from ..pivoted_cholesky import PartialCholesky
from .panels import LowerPanels, Progress, TiledFactor, panel_width
from .plan import Attempt
from .system import DualSystem, float_type


def preconditioner(system: DualSystem, attempt: Attempt, progress: Progress | None) -> Operator:
    """The inverse of ``F'F + diag(ridge)``, by Woodbury's identity, where ``F'F`` is close to K.

    For an indefinite K, ``F'F`` is close to its absolute value, as MINRES needs. An attempt without
    a rank gets the inverse of H's diagonal.
    """
    xp, multiply = system.backend.xp, system.backend.linalg.multiply
    partial = _random_cholesky(system, attempt, progress) if attempt.rank else None
    if not (partial and partial.rank):
        diagonal = (xp.abs(system.K.diagonal()) + system.ridge)[:, None]
        return lambda R: R / diagonal
    F, scale = partial.factor, 1 / xp.sqrt(system.ridge)[:, None]
    basis, shrink = _invert_core(partial, system.K.tile)

    def apply(R: Array) -> Array:
        R = R * scale
        inner = xp.astype(multiply(F, xp.astype(R, F.dtype, copy=False)), xp.float64)
        inner = multiply(basis.T, shrink * multiply(basis, inner))
        R -= xp.astype(multiply(F.T, xp.astype(inner, F.dtype)), xp.float64, copy=False)
        return R * scale

    return apply


def _invert_core(partial: PartialCholesky, tile: int) -> tuple[Array, Array | float]:
    """B and s for which the inverse is ``I - F' B' diag(s) B F``."""
    backend, F, rank = partial.backend, partial.factor, partial.rank
    xp, linalg = backend.xp, backend.linalg

    def block(rows: slice, columns: slice) -> Array:
        return xp.astype(linalg.multiply(F[rows, :], F[columns, :].T), xp.float64, copy=False)

    gram = LowerPanels.build(rank, panel_width(rank, tile), block, backend)
    identity = xp.eye(rank, dtype=xp.float64, device=backend.device)
    if (partial.signs >= 0).all():
        return TiledFactor.of(gram.shifted(1.0)).forward(identity), 1.0
    # In an orthonormal basis of F's rows, F' diag(signs) F can be diagonalised.
    values, vectors = linalg.eigh(gram @ identity)
    kept = xp.astype(values > 1e-4 + xp.finfo(F.dtype).eps * values[-1], xp.float64)
    lengths = xp.sqrt(xp.abs(values) + (1 - kept))
    root = vectors * (kept * lengths)
    values, rotation = linalg.eigh(linalg.multiply(root.T * backend.asarray(partial.signs), root))
    basis = linalg.multiply(vectors * (kept / lengths), rotation)
    return basis.T, 1 - 1 / xp.clip(xp.abs(1 + values), 0.01, None)[:, None]


def _random_cholesky(
    system: DualSystem, attempt: Attempt, progress: Progress | None
) -> PartialCholesky:
    """A factor of K, which is scaled here so that the ridge is the identity."""
    K, backend, random = system.K, system.backend, np.random.default_rng(0)
    dtype, weight = float_type(attempt.bits, backend.xp), backend.to_host(1 / system.ridge)
    entries = K.scaled_entries(np.sqrt(weight), dtype)
    partial = PartialCholesky(entries, backend.to_host(K.diagonal()) * weight, backend, dtype)
    partial.reserve(attempt.rank, "Set n_centers to fit an approximation.")
    noise = float(backend.xp.finfo(dtype).eps) * K.largest * weight + 1e-300
    width = min(K.tile // 4, attempt.rank, K.n)
    for drawn in itertools.count(width, width):
        keys = random.exponential(size=K.n) / (np.abs(partial.remaining) + noise)
        pivots = np.sort(np.argpartition(keys, width - 1)[:width])
        eigenvalue = _add_pivots(partial, pivots, float(noise[pivots].max()))
        if not attempt.wants_rank(drawn + width, eigenvalue):
            break
        if progress:
            progress("rank", partial.rank)
    return partial


def _add_pivots(partial: PartialCholesky, pivots: np.ndarray, noise: float) -> float:
    """Extend the factor, and estimate from the new part the largest eigenvalue that remains."""
    backend, xp, rows = partial.backend, partial.backend.xp, partial.schur(pivots)
    corner = xp.astype(xp.take(rows, backend.asarray(pivots), axis=1), xp.float64)
    values, vectors = backend.linalg.eigh((corner + corner.T) / 2)
    values = backend.to_host(values)
    sizes = np.abs(values)
    floor = 30 * noise + float(xp.finfo(rows.dtype).eps) * sizes.max()
    # Dividing by an eigenvalue near the rounding error would amplify that error. Where signs are
    # mixed, any small one may be an accident of cancellation.
    mixed = values[0] < -floor
    kept = np.flatnonzero(sizes > max(floor, 3 * np.sort(sizes)[len(sizes) // 2] * mixed))
    if not len(kept):
        return 0.0
    mix = xp.take(vectors / backend.asarray(np.sqrt(sizes + floor)), backend.asarray(kept), axis=1)
    partial.append(xp.astype(mix.T, rows.dtype), rows, np.sign(values[kept]))
    return float(xp.sum(rows[: len(kept), :])) / len(pivots)
