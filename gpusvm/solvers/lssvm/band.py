"""Solutions and leave-one-out residuals for many values of C from one decomposition.

With S the root of the weights, ``S K S = Q T Q'`` for an orthogonal Q and a block-tridiagonal T,
so that ``inv(H) = S Q inv(T + I / C) Q' S``. This band reduction is no faster than an
eigendecomposition. It is here because it takes a fifth of the memory, and can be interrupted.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ...backends.protocol import Array
from .dual import Bordered
from .krylov import Budget, refine
from .panels import LowerPanels, add_to_diagonal, inverse_root, spans
from .system import DualSystem, LssvmSolution


class BandReduction:
    """The decomposition of a system's kernel matrix, with ``1 / system.ridge`` as the weights."""

    def __init__(self, system: DualSystem) -> None:
        self.system, self.backend = system, system.backend
        xp, linalg, n = self.backend.xp, self.backend.linalg, system.K.n
        self._scale = 1 / xp.sqrt(system.ridge)[:, None]
        self._spans = list(spans(n, linalg.tile // 8))

        def block(rows: slice, columns: slice) -> Array:
            values = system.K.block(rows, columns, xp.float64)
            values *= self._scale[rows, :]
            values *= self._scale[columns, :].T
            return values

        self._reduce([block(slice(span.start, n), span) for span in self._spans])

    def _reflector(self, B: Array) -> tuple[Array, Array]:
        """U with orthonormal columns, and the top of ``(I - 2 U U') B``, below which all is zero.

        This is the block reflector of Schreiber and Parlett (1988).
        """
        xp, linalg = self.backend.xp, self.backend.linalg
        span = linalg.orthonormal(B)
        width = span.shape[1]
        left, cosines, right = linalg.svd(span[:width, :])
        U = linalg.multiply(span, right.T)
        top = linalg.multiply(-left, linalg.multiply(U.T, B))
        U[:width, :] += left
        U /= xp.sqrt(2 + 2 * cosines)
        return U, top

    def _reduce(self, panels: list[Array]) -> None:
        xp, linalg = self.backend.xp, self.backend.linalg
        self._diagonal, self._below, self._reflectors = [], [], []
        while len(panels) > 1:
            panel = panels.pop(0)
            width, rest = panel.shape[1], LowerPanels(panels, self.backend)
            U, top = self._reflector(panel[width:, :])
            self._diagonal.append(linalg.copy(panel[:width, :], xp.float64))
            self._below.append(top)
            self._reflectors.append(U)
            # Reflecting both sides of A subtracts U W' + W U'.
            W = 2 * (rest @ U)
            linalg.accumulate(W, U, linalg.multiply(U.T, W), -1.0)
            left, right = xp.concat([U, W], axis=1), xp.concat([W, U], axis=1)
            for span, later in rest.located():
                linalg.accumulate(later, left[span.start :, :], right[span, :].T, -1.0)
        self._diagonal.append(panels.pop())

    def _reflect(self, B: Array, transposed: bool) -> Array:
        """Overwrite B with ``Q @ B`` or ``Q' @ B``."""
        linalg = self.backend.linalg
        for U in self._reflectors if transposed else reversed(self._reflectors):
            tail = B[B.shape[0] - U.shape[0] :, :]
            linalg.accumulate(tail, U, linalg.multiply(U.T, tail), -2.0)
        return B

    def solutions(
        self, Cs: list[float], tol: float, leave_one_out: bool
    ) -> Iterator[LssvmSolution]:
        """One solution for each C, refined against its float64 residual."""
        factors = [_BandFactor(self, 1 / C) for C in Cs]
        diagonals = self._inverse_diagonals(factors) if leave_one_out else None
        for index, (C, factor) in enumerate(zip(Cs, factors, strict=True)):
            system = replace(self.system, ridge=self.system.ridge / C)

            def solve(R: Array, factor: _BandFactor = factor) -> Array:
                rotated = self._reflect(self.backend.linalg.copy(R * self._scale, R.dtype), True)
                return self._reflect(factor.solve(rotated), False) * self._scale

            bordered = Bordered(solve, system)
            best = refine(
                system.start(),
                lambda estimate, bordered=bordered: bordered(estimate.residual),  # type: ignore[misc]
                system.assess,
                tol,
                Budget(0),
            )
            loo = None if diagonals is None else best.coef / bordered.diagonal(diagonals[index, :])
            yield LssvmSolution.of(best, 1, "cholesky", loo)

    def _inverse_diagonals(self, factors: list[_BandFactor]) -> Array:
        """The diagonal of ``inv(H)`` for each factor, from a few columns of Q' at a time."""
        xp, n, parts = self.backend.xp, self.system.K.n, []
        for span in spans(n, 4 * self.backend.linalg.tile):
            shape = (n, span.stop - span.start)
            columns = xp.zeros(shape, dtype=xp.float64, device=self.backend.device)
            add_to_diagonal(columns[span.start :, :], 1.0, xp)
            self._reflect(columns, True)
            parts.append(xp.stack([factor.inverse_forms(columns) for factor in factors]))
        return xp.concat(parts, axis=1) * self._scale.T**2


class _BandFactor:
    """``T + shift I = L diag(signs) L'``, with L's diagonal blocks inverted as in `TiledFactor`."""

    def __init__(self, reduction: BandReduction, shift: float) -> None:
        self.backend, self._spans = reduction.backend, reduction._spans
        xp, linalg = self.backend.xp, self.backend.linalg
        self._roots: list[Array] = []
        self._signs: list[Array] = []
        self._below: list[Array] = []
        for index, diagonal in enumerate(reduction._diagonal):
            tile = linalg.copy(diagonal, xp.float64)
            add_to_diagonal(tile, shift, xp)
            if index:
                unsigned = linalg.multiply(reduction._below[index - 1], self._roots[-1].T)
                self._below.append(unsigned * self._signs[-1].T)
                linalg.accumulate(tile, self._below[-1], unsigned.T, -1.0)
            root, signs = inverse_root(tile, self.backend, index == len(self._spans) - 1)
            self._roots.append(root)
            self._signs.append(xp.ones_like(root[:, :1]) if signs is None else signs[:, None])
        self._carry = [
            linalg.multiply(*pair) for pair in zip(self._roots[1:], self._below, strict=True)
        ]

    def _forward(self, B: Array) -> Iterator[Array]:
        """The blocks of ``inv(L) @ B``."""
        linalg, previous = self.backend.linalg, None
        for index, span in enumerate(self._spans):
            block = linalg.multiply(self._roots[index], B[span, :])
            if index:
                linalg.accumulate(block, self._carry[index - 1], previous, -1.0)
            previous = block
            yield block

    def solve(self, B: Array) -> Array:
        linalg, blocks = self.backend.linalg, list(self._forward(B))
        for index in reversed(range(len(blocks))):
            block = blocks[index] * self._signs[index]
            if index < len(self._below):
                linalg.accumulate(block, self._below[index].T, blocks[index + 1], -1.0)
            blocks[index] = linalg.multiply(self._roots[index].T, block)
        return self.backend.xp.concat(blocks)

    def inverse_forms(self, B: Array) -> Array:
        multiply, blocks = (
            self.backend.linalg.multiply,
            zip(self._signs, self._forward(B), strict=True),
        )
        return sum(multiply(signs.T, block * block)[0, :] for signs, block in blocks)
