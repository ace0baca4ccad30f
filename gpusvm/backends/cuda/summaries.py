"""Launches the kernels of kernels/cuda/summaries.cu, and joins their spans on the host."""

from __future__ import annotations

from typing import TYPE_CHECKING

import cupy
import numpy as np

from ..directions import Directions
from ..protocol import Array, Duals, Moments
from .operands import FLOAT64, by_value, ceil_div

if TYPE_CHECKING:
    from . import CudaBackend

_THREADS = 256  # kThreads in summaries.cu
_LEAST_SPAN, _MOST_SPANS = 1 << 12, 1 << 9


def _span(count: int) -> int:
    return max(ceil_div(count, _MOST_SPANS), _LEAST_SPAN)


def moments(values: Array, backend: CudaBackend) -> list[Moments]:
    count, span = values.size, _span(values.size)
    table = cupy.empty((ceil_div(count, span), 2))
    arguments = cupy.ascontiguousarray(values), int(values.dtype == FLOAT64), count, span, table
    backend.module("summaries.cu").launch("find_moments", len(table), _THREADS, *arguments)
    found = enumerate(table.get().tolist())
    return [(min(span, count - i * span), mean, squares) for i, (mean, squares) in found]


class CudaDirections(Directions):
    """The same from one launch and one wait."""

    backend: CudaBackend

    def _survey(self, duals: Duals) -> None:
        problems, width = duals.coef.shape
        groups, span = 1 if self.second is None else 2, _span(width)
        self.rising, self.falling = cupy.empty((2, problems, width))
        table = cupy.empty((groups, problems, ceil_div(width, span), 4))
        arrays = duals.lower, duals.upper, duals.coef, duals.gradient
        contiguous = [cupy.ascontiguousarray(array, FLOAT64) for array in arrays]
        self.backend.module("summaries.cu").launch(
            *("find_directions", (problems * table.shape[2], groups), _THREADS),
            *(by_value(None, *contiguous), self.second, width, span),
            *(self.rising, self.falling, table),
        )
        found = np.moveaxis(table.get(), -1, 0)
        self.least, self.most = found[0].min(axis=-1), -found[1].min(axis=-1)
        self._totals = found[2:].sum(axis=-1)

    def free_totals(self) -> np.ndarray:
        return self._totals
