"""A symmetric matrix stored as its lower triangle, and its factorisation in the same memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from ...backends.protocol import Array, Backend


def spans(stop: int, step: int, start: int = 0) -> Iterator[slice]:
    """Consecutive slices that never reach past `stop`, as the array API asks."""
    return (slice(first, min(first + step, stop)) for first in range(start, stop, step))


def panel_width(n: int, tile: int) -> int:
    """Small matrices take half a tile, which wastes less work on the diagonal."""
    return tile if n > 12 * tile else tile // 2


def panel_bytes(n: int, itemsize: int, tile: int) -> int:
    """A matrix's panels, and the two more that factoring or inverting them needs."""
    return (n + 5 * min(n, panel_width(n, tile))) * n // 2 * itemsize


def add_to_diagonal(tile: Array, values: Array | float, xp: Any) -> None:
    """Add to the leading diagonal of a C-contiguous array that is not wider than it is tall."""
    width = tile.shape[1]
    xp.reshape(tile, (-1,), copy=False)[: width * width : width + 1] += values


def inverse_root(tile: Array, backend: Backend, last: bool) -> tuple[Array, Array | None]:
    """W and signs s with ``inv(tile) = W' diag(s) W``; no signs stands for all positive.

    Eigenvalues too small to divide by are raised. The factor is then that of a nearby matrix,
    which is harmless: solutions are always refined and checked against the true one.
    """
    xp, linalg = backend.xp, backend.linalg
    root = linalg.inverse_cholesky(tile)
    if root is not None and last:
        return root, None
    eps, scale = float(xp.finfo(tile.dtype).eps), xp.ones_like(tile[0, :])
    if root is not None:
        # Products with a triangular inverse lose digits that later tiles need, unless its
        # condition is modest. Products with eigenvectors lose none.
        scale = xp.sqrt(xp.linalg.diagonal(tile))
        if float(xp.max(xp.abs(root * scale))) < (0.01 / eps) ** (1 / 3):
            return root, None
    values, vectors = linalg.eigh(tile / scale / scale[:, None])
    sizes = xp.abs(values)
    floor = (eps**0.75 if root is None else eps) * (float(xp.max(sizes)) or 1.0)
    signs = xp.where(values < -floor, -xp.ones_like(values), xp.ones_like(values))
    return (vectors / xp.sqrt(xp.clip(sizes, floor, None))).T / scale, signs


@dataclass
class LowerPanels:
    """Panel j holds the columns of tile j, from the diagonal down, as a C-contiguous array."""

    panels: list[Array]
    backend: Backend

    @classmethod
    def build(cls, n: int, block: Callable[[slice, slice], Array], backend: Backend) -> LowerPanels:
        """`block(rows, columns)` returns that part of the matrix, as an array to keep."""
        columns = spans(n, panel_width(n, backend.linalg.tile))
        return cls([block(slice(span.start, n), span) for span in columns], backend)

    def located(self) -> list[tuple[slice, Array]]:
        """Each panel, after the columns that it holds."""
        n, width = self.panels[0].shape
        return list(zip(spans(n, width), self.panels, strict=True))

    def __matmul__(self, V: Array) -> Array:
        return self.backend.linalg.symmetric_product(self.panels, V)


class TiledFactor:
    """``A = L diag(signs) L'`` by tiles: Cholesky's factor if A is positive definite.

    A tile that is not definite is split by its eigenvectors instead. The diagonal tiles of L are
    kept inverted, so that all other work is matrix products.
    """

    def __init__(self, matrix: LowerPanels) -> None:
        """Overwrite `matrix`. Call `steps` to the end before anything else."""
        self.backend = matrix.backend
        self._parts = matrix.located()
        self._signs: list[Array | None] = []
        self.dtype = matrix.panels[0].dtype

    @classmethod
    def of(cls, matrix: LowerPanels) -> TiledFactor:
        factor = cls(matrix)
        for _ in factor.steps():
            pass
        return factor

    @classmethod
    def truncated(cls, matrix: Array, least: float, backend: Backend) -> TiledFactor:
        """The factor of a pseudo-inverse, without the eigenvalues smaller than `least`."""
        xp = backend.xp
        values, vectors = backend.linalg.eigh(matrix)
        kept = xp.astype(xp.abs(values) > least, values.dtype)
        root = (vectors * (kept / xp.sqrt(xp.abs(values) + (1 - kept)))).T
        factor = cls(LowerPanels([backend.linalg.copy(root, root.dtype)], backend))
        factor._signs.append(xp.sign(values) * kept + (1 - kept))
        return factor

    @property
    def is_cholesky(self) -> bool:
        """Whether every tile was positive definite, so that no eigenvalue was raised."""
        return all(signs is None for signs in self._signs)

    def astype(self, dtype: Any) -> TiledFactor:
        """A rounded copy."""
        astype = self.backend.xp.astype
        other = TiledFactor(
            LowerPanels([astype(panel, dtype) for _, panel in self._parts], self.backend)
        )
        other._signs = [None if signs is None else astype(signs, dtype) for signs in self._signs]
        return other

    def steps(self) -> Iterator[float]:
        """Factor one panel at a time, yielding the share of the work done."""
        linalg, n = self.backend.linalg, self._parts[-1][0].stop
        for span, panel in self._parts:
            width = panel.shape[1]
            for (earlier, done), signs in zip(self._parts, self._signs, strict=False):
                rows = done[span.start - earlier.start :, :]
                top = rows[:width, :] if signs is None else rows[:width, :] * signs
                linalg.accumulate(panel, rows, top.T, -1.0)
            root, signs = inverse_root(panel[:width, :], self.backend, span.stop == n)
            panel[:width, :] = root
            if span.stop < n:
                right = root.T if signs is None else root.T * signs
                panel[width:, :] = linalg.multiply(panel[width:, :], right)
            self._signs.append(signs)
            share = span.stop / n
            yield share * share * (3 - 2 * share)

    def forward(self, B: Array, first: int = 0) -> Array:
        """Overwrite B with ``inv(L) @ B``. B omits the rows before tile `first`, which are 0."""
        linalg, offset = self.backend.linalg, self._parts[first][0].start
        for span, panel in self._parts[first:]:
            start, stop, width = span.start - offset, span.stop - offset, panel.shape[1]
            solved = linalg.multiply(panel[:width, :], B[start:stop, :])
            B[start:stop, :] = solved
            if stop < B.shape[0]:
                linalg.accumulate(B[stop:, :], panel[width:, :], solved, -1.0)
        return B

    def backward(self, B: Array) -> Array:
        """Overwrite B with ``inv(L).T @ B``."""
        linalg = self.backend.linalg
        for span, panel in reversed(self._parts):
            width = panel.shape[1]
            if span.stop < B.shape[0]:
                linalg.accumulate(B[span, :], panel[width:, :].T, B[span.stop :, :], -1.0)
            B[span, :] = linalg.multiply(panel[:width, :].T, B[span, :])
        return B

    def signed(self, B: Array, first: int = 0) -> Array:
        """Overwrite B, laid out as for `forward`, with ``diag(signs) @ B``."""
        offset = self._parts[first][0].start
        for (span, _), signs in zip(self._parts[first:], self._signs[first:], strict=True):
            if signs is not None:
                B[span.start - offset : span.stop - offset, :] *= signs[:, None]
        return B

    def solve(self, B: Array) -> Array:
        """``inv(A) @ B`` in float64, computed in the factor's dtype."""
        xp = self.backend.xp
        solved = self.backward(self.signed(self.forward(self.backend.linalg.copy(B, self.dtype))))
        return xp.astype(solved, xp.float64, copy=False)

    def inverse_forms(self, B: Array, first: int = 0) -> Array:
        """``diag(B' inv(A) B)`` for a B laid out as for `forward`, which is overwritten."""
        xp = self.backend.xp
        B = self.forward(B, first)
        B *= B
        return xp.sum(self.signed(B, first), axis=0, dtype=xp.float64)

    def inverse_diagonal(self) -> Array:
        xp, device = self.backend.xp, self.backend.device
        parts = []
        for index, (_, panel) in enumerate(self._parts):
            columns = xp.zeros(panel.shape, dtype=self.dtype, device=device)
            add_to_diagonal(columns, 1.0, xp)
            parts.append(self.inverse_forms(columns, index))
        return xp.concat(parts)
