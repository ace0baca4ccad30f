"""The dense steps from which the LS-SVM solvers build their factorisations, in array-API code."""

from __future__ import annotations

import contextlib
from typing import Any, NamedTuple

import numpy as np

from .protocol import Array


def column_dots(A: Array, B: Array, xp: Any) -> Array:
    # NumPy's `sum` is several times slower down a few columns.
    return np.einsum("ij,ij->j", A, B) if type(A) is np.ndarray else xp.sum(A * B, axis=0)


def ratio(top: Array, bottom: Array, xp: Any) -> Array:
    """``top / bottom``, but zero where `bottom` is, as in a column that is already solved."""
    return top / xp.where(bottom == 0, xp.inf, bottom)


class DenseCosts(NamedTuple):
    """What `solvers.lssvm.plan` needs to know of a device."""

    tile: int = 512  # the edge of the diagonal tiles of a large factorisation
    # Bytes that a solver may spend to go faster. A constant of the device, so that results depend
    # on what happens to be free only where that is less.
    workspace: int = 1 << 30
    # What kernel entries cost beside matrix products, relative to the same ratio on a CPU.
    kernel_cost: float = 1.0
    # Up to this many dense, and sparse, columns, `Design.gram` beats products of blocks.
    summed_columns: tuple[int, int] = (0, 0)
    float64_cost: float = 2.0  # the backend's


class Linalg:
    """Each call is short, so that a factorisation made of them can be interrupted.

    The CPU and CUDA backends replace some methods with in-place library calls. Operands may be
    slices or transposes of C-contiguous arrays, and share one floating dtype.
    """

    costs = DenseCosts()
    # A context for short calls of the array library's own linear algebra, whose threads would
    # compete with ours. `multiply` and `accumulate` use all threads even inside it.
    one_thread: contextlib.AbstractContextManager[None] = contextlib.nullcontext()

    def __init__(self, xp: Any) -> None:
        self.xp = xp

    def copy(self, A: Array, dtype: Any) -> Array:
        """A new C-contiguous array."""
        return self.xp.reshape(self.xp.astype(self.xp.reshape(A, (-1,)), dtype), A.shape)

    def multiply(self, A: Array, B: Array) -> Array:
        """``A @ B`` as a new C-contiguous array."""
        return A @ B

    def accumulate(self, out: Array, A: Array, B: Array, scale: float = 1.0) -> None:
        """``out += scale * A @ B``, for an `out` whose rows are contiguous."""
        out += scale * (A @ B)

    def gram(self, A: Array) -> Array:
        """``A' A``."""
        return A.T @ A

    def symmetric_product(self, panels: list[Array], V: Array) -> Array:
        """``A @ V``; each panel holds A's next columns, from the diagonal down."""
        out, n = self.copy(self.xp.zeros_like(V), V.dtype), V.shape[0]
        for panel in panels:
            height, width = panel.shape
            start, stop = n - height, n - height + width
            self.accumulate(out[start:stop, :], panel.T, V[start:, :])
            if stop < n:
                self.accumulate(out[stop:, :], panel[width:, :], V[start:stop, :])
        return out

    def inverse_cholesky(self, A: Array) -> Array | None:
        """The inverse of A's lower Cholesky factor, or None unless A is positive definite."""
        xp = self.xp
        # The standard does not say how `cholesky` fails, so it only gets what it can factor.
        values = xp.linalg.eigvalsh(A)
        if not values[0] > A.shape[0] * xp.finfo(A.dtype).eps * values[-1]:
            return None
        return xp.tril(xp.linalg.inv(xp.linalg.cholesky(A)))

    def eigh(self, A: Array) -> tuple[Array, Array]:
        return self.xp.linalg.eigh(A)

    def svd(self, A: Array) -> tuple[Array, Array, Array]:
        return self.xp.linalg.svd(A)
