"""Class probabilities from pair values: Platt's sigmoids, then pairwise coupling."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..backends.protocol import Array, Backend
from ..backends.tally import class_pairs
from .arrays import Packable, cast, widest_float
from .voting import OneVsOne

# LIBSVM keeps pairwise probabilities this far from 0 and 1, so that coupling stays well posed.
MIN_PROBABILITY = 1e-7


@dataclass(frozen=True, eq=False)
class Platt(Packable):
    """A pair's first class has probability ``1 / (1 + exp(slope * value + offset))``.

    `slope` and `offset` are LIBSVM's probA and probB: host arrays with an entry for each pair.
    """

    voting: OneVsOne
    slope: np.ndarray
    offset: np.ndarray

    def probabilities(self, values: Array, backend: Backend) -> Array:
        """Probabilities of shape (rows, classes) for pair values of shape (rows, pairs)."""
        xp, k = backend.xp, self.voting.n_classes
        slope, offset, source, rank = self._kept(backend, self._pack, backend)
        exponent = cast(values, slope.dtype, backend).T * slope + offset
        limit = float(np.log(1 / MIN_PROBABILITY - 1))
        odds = xp.exp(xp.clip(exponent, -limit, limit))
        first = 1 / (1 + odds)
        both = [first, odds * first]
        if k == 2:
            result = xp.concat(both)
        else:
            zeros = xp.zeros_like(first[:1, :])
            pairwise = xp.reshape(xp.take(xp.concat([*both, zeros]), source, axis=0), (k, k, -1))
            result = xp.take(backend.couple(pairwise), rank, axis=0)
        return cast(xp.reshape(xp.reshape(result.T, (-1,)), (-1, k)), values.dtype, backend)

    def _pack(self, backend: Backend) -> tuple[Array, ...]:
        n_pairs, rank = len(self.slope), self.voting.rank
        first, second = (rank[classes] for classes in class_pairs(len(rank)))
        source = np.full((len(rank), len(rank)), 2 * n_pairs)
        source[first, second] = np.arange(n_pairs)
        source[second, first] = np.arange(n_pairs) + n_pairs
        dtype = widest_float(backend)
        return (
            backend.asarray(self.slope[:, None], dtype),
            backend.asarray(self.offset[:, None], dtype),
            backend.asarray(source.ravel().astype(np.int32)),
            backend.asarray(rank.astype(np.int32)),
        )
