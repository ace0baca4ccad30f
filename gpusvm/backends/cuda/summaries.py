"""Launches the kernels of kernels/cuda/summaries.cu, and joins their spans on the host."""

from __future__ import annotations

from typing import TYPE_CHECKING

import cupy

from ..protocol import Array, Moments
from .operands import FLOAT64, ceil_div

if TYPE_CHECKING:
    from . import CudaBackend

THREADS = 256  # kThreads in summaries.cu
_LEAST_SPAN, _MOST_SPANS = 1 << 12, 1 << 9


def span_for(count: int) -> int:
    return max(ceil_div(count, _MOST_SPANS), _LEAST_SPAN)


def moments(values: Array, backend: CudaBackend) -> list[Moments]:
    count, span = values.size, span_for(values.size)
    table = cupy.empty((ceil_div(count, span), 2))
    arguments = cupy.ascontiguousarray(values), int(values.dtype == FLOAT64), count, span, table
    backend.module("summaries.cu").launch("find_moments", len(table), THREADS, *arguments)
    found = enumerate(table.get().tolist())
    return [(min(span, count - i * span), mean, squares) for i, (mean, squares) in found]
