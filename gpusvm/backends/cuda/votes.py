"""The `VoteCounter` in one launch for each step, by votes.cu and coupling.cu."""

from __future__ import annotations

from typing import TYPE_CHECKING

import cupy
import numpy as np

from ..protocol import Array
from .operands import FLOAT64

if TYPE_CHECKING:
    from . import CudaBackend


class CudaVoteCounter:
    def __init__(self, backend: CudaBackend, rank: np.ndarray) -> None:
        self._module, self._n_classes = backend.module("votes.cu"), len(rank)
        self._backend, self._rank = backend, backend.asarray(rank, np.int32)
        self._lanes = min(1 << (len(rank) - 1).bit_length(), 32)

    def pair_values(self, sums: Array, intercept: Array) -> Array:
        sums = cupy.ascontiguousarray(sums)
        values = cupy.empty((len(sums), len(intercept)), intercept.dtype)
        self._module.launch_threads(
            *("join_pairs", sums.size, sums, int(sums.dtype == FLOAT64), len(sums)),
            *(self._n_classes, cupy.ascontiguousarray(intercept)),
            *(values, int(values.dtype == FLOAT64)),
        )
        return values

    def winners(self, values: Array, error: float = 0.0) -> Array:
        self._count(values, None, winners := cupy.empty(len(values), np.int32), error)
        return winners

    def scores(self, values: Array) -> Array:
        self._count(
            values, scores := cupy.empty((len(values), self._n_classes), values.dtype), None
        )
        return scores

    def probabilities(self, values: Array, terms: Array, limit: float, iterate: bool) -> Array:
        n_rows, k = len(values), self._n_classes
        scratch, out = cupy.empty((k * (k + 2), n_rows)), cupy.empty((n_rows, k))
        self._backend.module("coupling.cu").launch_threads(
            *(
                "couple_rows",
                n_rows,
                cupy.ascontiguousarray(values, FLOAT64),
                n_rows,
                k,
                self._rank,
            ),
            *(cupy.ascontiguousarray(terms), limit, int(iterate), scratch, out),
        )
        return out

    def _count(
        self, values: Array, scores: Array | None, winners: Array | None, error: float = 0.0
    ) -> None:
        self._module.launch_threads(
            *("count_votes", len(values) * self._lanes, cupy.ascontiguousarray(values)),
            *(int(values.dtype == FLOAT64), len(values), self._n_classes, self._rank, self._lanes),
            *(float(error), scores, winners),
        )
