"""A symmetric matrix stored as its lower triangle, and its factorisation in the same memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from ...backends.linalg import column_dots
from ...backends.protocol import Array, Backend

# From slices of rows and of columns to that part of a matrix, as an array to keep.
Block = Callable[[slice, slice], Array]
# Called now and then with the stage of the work and a figure for it.
Progress = Callable[[str, float], None]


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


def _inverse_root(tile: Array, backend: Backend, last: bool) -> tuple[Array, Array | None]:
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
    return (vectors / xp.sqrt(xp.clip(sizes, floor, None))).T / scale, signs[:, None]


@dataclass
class LowerPanels:
    """Panel j holds the columns of tile j, from the diagonal down, as a C-contiguous array.

    The panels of a band matrix end with the band. Such a matrix can only be factored.
    """

    panels: list[Array]
    backend: Backend

    @classmethod
    def build(cls, n: int, width: int, block: Block, backend: Backend) -> LowerPanels:
        return cls([block(slice(span.start, n), span) for span in spans(n, width)], backend)

    def located(self) -> list[tuple[slice, Array]]:
        """Each panel, after the columns that it holds."""
        widths = [panel.shape[1] for panel in self.panels]
        return list(zip(spans(sum(widths), widths[0]), self.panels, strict=True))

    def copy(self, dtype: Any) -> LowerPanels:
        panels = [self.backend.linalg.copy(panel, dtype) for panel in self.panels]
        return LowerPanels(panels, self.backend)

    def unpacked(self) -> Array:
        """The whole matrix. It empties this one."""
        backend, n = self.backend, self.panels[0].shape[0]
        whole = backend.xp.empty((n, n), dtype=self.panels[0].dtype, device=backend.device)
        while self.panels:
            panel = self.panels.pop()
            start = n - panel.shape[0]
            span = slice(start, start + panel.shape[1])
            whole[span, start:], whole[start:, span] = panel.T, panel
        return whole

    def shifted(self, diagonal: Array | float) -> LowerPanels:
        """Add a number or a vector to the diagonal, in place."""
        for span, panel in self.located():
            values = diagonal if isinstance(diagonal, float) else diagonal[span]
            add_to_diagonal(panel, values, self.backend.xp)
        return self

    def __matmul__(self, V: Array) -> Array:
        return self.backend.linalg.symmetric_product(self.panels, V)


class TiledFactor:
    """``A = L diag(signs) L'`` by tiles: Cholesky's factor if A is positive definite.

    A tile that is not definite is split by its eigenvectors instead. The diagonal tiles of L are
    kept inverted, so that all other work is matrix products. `signs` has a column for each tile,
    or None where that is Cholesky's.
    """

    def __init__(self, lower: LowerPanels, signs: list[Array | None]) -> None:
        self.lower, self.signs, self.backend = lower, signs, lower.backend
        self.dtype, self._parts = lower.panels[0].dtype, lower.located()

    @classmethod
    def of(cls, matrix: LowerPanels, progress: Progress | None = None) -> TiledFactor:
        """Overwrites `matrix`."""
        linalg, parts = matrix.backend.linalg, matrix.located()
        n, found = parts[-1][0].stop, list[Array | None]()
        for span, panel in parts:
            width = panel.shape[1]
            for (earlier, done), signs in zip(parts, found, strict=False):
                if span.start - earlier.start < done.shape[0]:
                    rows = done[span.start - earlier.start :, :]
                    top = _signed(rows[:width, :].T, signs)
                    linalg.accumulate(panel[: rows.shape[0], :], rows, top, -1.0)
            root, signs = _inverse_root(panel[:width, :], matrix.backend, span.stop == n)
            panel[:width, :] = root
            if span.stop < n:
                panel[width:, :] = linalg.multiply(panel[width:, :], _signed(root, signs).T)
            found.append(signs)
            if progress:
                progress("factored", (span.stop / n) ** 2 * (3 - 2 * span.stop / n))
        return cls(matrix, found)

    def _forward(self, B: Array, first: int = 0) -> Iterator[tuple[slice, Array]]:
        """Each tile's rows of ``inv(L) @ B``. Overwrites B, which starts at tile `first`."""
        linalg, start = self.backend.linalg, 0
        for span, panel in self._parts[first:]:
            height, width = panel.shape
            solved = linalg.multiply(panel[:width, :], B[start : start + width, :])
            if width < height:
                below = B[start + width : start + height, :]
                linalg.accumulate(below, panel[width:, :], solved, -1.0)
            start += width
            yield span, solved

    def forward(self, B: Array, signed: bool = False) -> Array:
        """Overwrite B with ``inv(L) @ B``, times `signs` if `signed`."""
        for (span, solved), signs in zip(self._forward(B), self.signs, strict=True):
            B[span, :] = _signed(solved, signs if signed else None)
        return B

    def backward(self, B: Array) -> Array:
        """Overwrite B with ``inv(L).T @ B``."""
        linalg = self.backend.linalg
        for span, panel in reversed(self._parts):
            height, width = panel.shape
            if width < height:
                below = B[span.stop : span.start + height, :]
                linalg.accumulate(B[span, :], panel[width:, :].T, below, -1.0)
            B[span, :] = linalg.multiply(panel[:width, :].T, B[span, :])
        return B

    def solve(self, B: Array, signed: bool = True) -> Array:
        """``inv(A) @ B`` in float64, computed in the factor's dtype. Definite if not `signed`."""
        xp, B = self.backend.xp, self.backend.linalg.copy(B, self.dtype)
        return xp.astype(self.backward(self.forward(B, signed)), xp.float64, copy=False)

    def inverse_forms(self, B: Array, first: int = 0) -> Array:
        """``diag(B' inv(A) B)``. Overwrites B, which omits its zero rows before tile `first`."""
        xp = self.backend.xp
        tiles = zip(self._forward(B, first), self.signs[first:], strict=True)
        forms = (column_dots(rows, _signed(rows, signs), xp) for (_, rows), signs in tiles)
        return sum(xp.astype(each, xp.float64) for each in forms)

    def inverse_diagonal(self) -> Array:
        xp, device = self.backend.xp, self.backend.device
        units = (xp.eye(*each.shape, dtype=self.dtype, device=device) for _, each in self._parts)
        return xp.concat([self.inverse_forms(B, first) for first, B in enumerate(units)])


def _signed(rows: Array, signs: Array | None) -> Array:
    return rows if signs is None else rows * signs
