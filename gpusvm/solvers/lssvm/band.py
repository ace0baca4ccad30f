"""Solutions and leave-one-out residuals for many values of C from one decomposition.

With S the root of the weights, ``S K S = Q T Q'`` for an orthogonal Q and a block-tridiagonal T,
so that ``inv(H) = S Q inv(T + I / C) Q' S``. This band reduction is no faster than an
eigendecomposition. It is here because it takes a fifth of the memory, and can be interrupted.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from ...backends.protocol import Array
from .dual import solve_by_factor
from .panels import LowerPanels, TiledFactor, spans
from .system import DualSystem, LssvmSolution


class Band:
    """``A = Q T Q'`` for a symmetric float64 matrix, which it overwrites. T is a panel wide."""

    def __init__(self, rest: LowerPanels) -> None:
        self.backend = rest.backend
        xp, linalg = self.backend.xp, self.backend.linalg
        band, self._reflectors = [], []
        while len(rest.panels) > 1:
            panel = rest.panels.pop(0)
            U, top = self._reflector(panel[panel.shape[1] :, :])
            band.append(xp.concat([panel[: panel.shape[1], :], top]))
            self._reflectors.append(U)
            # Reflecting both sides of A subtracts U W' + W U'.
            W = 2 * (rest @ U)
            linalg.accumulate(W, U, linalg.multiply(U.T, W), -1.0)
            left, right = xp.concat([U, W], axis=1), xp.concat([W, U], axis=1)
            for span, later in rest.located():
                linalg.accumulate(later, left[span.start :, :], right[span, :].T, -1.0)
        self._band = LowerPanels(band + rest.panels, self.backend)

    def _reflector(self, B: Array) -> tuple[Array, Array]:
        """U with orthonormal columns, and the top of ``(I - 2 U U') B``, below which all is zero.

        This is the block reflector of Schreiber and Parlett (1988).
        """
        xp, linalg = self.backend.xp, self.backend.linalg
        with linalg.one_thread:
            span = xp.linalg.qr(B)[0]
        width = span.shape[1]
        left, cosines, right = linalg.svd(span[:width, :])
        U = linalg.multiply(span, right.T)
        top = linalg.multiply(-left, linalg.multiply(U.T, B))
        U[:width, :] += left
        U /= xp.sqrt(2 + 2 * cosines)
        return U, top

    def reflect(self, B: Array, transposed: bool) -> Array:
        """Overwrite B with ``Q @ B`` or ``Q' @ B``."""
        linalg = self.backend.linalg
        for U in self._reflectors if transposed else reversed(self._reflectors):
            tail = B[B.shape[0] - U.shape[0] :, :]
            linalg.accumulate(tail, U, linalg.multiply(U.T, tail), -2.0)
        return B

    def factor(self, shift: float) -> TiledFactor:
        """That of ``T + shift I``."""
        return TiledFactor.of(self._band.copy(self.backend.xp.float64).shifted(shift))


class BandReduction:
    """The decomposition of a system's kernel matrix, with ``1 / system.ridge`` as the weights."""

    def __init__(self, system: DualSystem) -> None:
        self.system, self.backend, K = system, system.backend, system.K
        xp = self.backend.xp
        self._scale = 1 / xp.sqrt(system.ridge)[:, None]

        def block(rows: slice, columns: slice) -> Array:
            values = K.block(rows, columns, xp.float64)
            values *= self._scale[rows, :]
            values *= self._scale[columns, :].T
            return values

        self._band = Band(LowerPanels.build(K.n, K.tile // 8, block, self.backend))

    def solutions(self, Cs: Sequence[float], tol: float, loo: bool) -> dict[float, LssvmSolution]:
        """One solution for each C, refined against its float64 residual."""
        factors = [self._band.factor(1 / C) for C in Cs]
        diagonals = self._inverse_diagonals(factors) if loo else [None] * len(Cs)
        solutions = {}
        for C, factor, diagonal in zip(Cs, factors, diagonals, strict=True):
            system = replace(self.system, ridge=self.system.ridge / C)
            solutions[C] = solve_by_factor(system, partial(self._solve, factor), diagonal, tol)
        return solutions

    def _solve(self, factor: TiledFactor, R: Array) -> Array:
        rotated = self._band.reflect(self.backend.linalg.copy(R * self._scale, R.dtype), True)
        return self._band.reflect(factor.solve(rotated), False) * self._scale

    def _inverse_diagonals(self, factors: list[TiledFactor]) -> list[Array]:
        """The diagonal of ``inv(H)`` for each factor, from a few columns of Q' at a time."""
        backend, xp, K, parts = self.backend, self.backend.xp, self.system.K, []
        for span in spans(K.n, 2 * K.tile):
            width = span.stop - span.start
            B = xp.eye(K.n, width, k=-span.start, dtype=xp.float64, device=backend.device)
            self._band.reflect(B, True)
            parts.append([each.inverse_forms(backend.linalg.copy(B, B.dtype)) for each in factors])
        return [xp.concat(each) / self.system.ridge for each in zip(*parts, strict=True)]
