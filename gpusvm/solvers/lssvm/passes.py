"""The passes over the rows that the normal equations need, in chunks or on a Dask cluster."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any, cast

import numpy as np

from ...backends import is_sparse, times
from ...backends.arrays import FLOAT64
from ...backends.protocol import Array, Matrix
from ...inputs.matrix import InputMatrix
from .bases import Basis, Centres, Columns
from .panels import LowerPanels, Progress, TiledFactor, panel_width, spans
from .plan import Attempt, LssvmPlan, stored_entries
from .system import float_type


class RowPasses:
    """Reads the rows of a problem from `first_row` on. `cost` is zero for rows left out."""

    progress: Progress | None = None
    keeps_rows = False  # prepared, if they make a single chunk

    def __init__(
        self,
        rows: InputMatrix,
        first_row: int,
        shared: tuple[Basis, LssvmPlan],
        targets: Array,
        cost: np.ndarray,
    ) -> None:
        self.rows, self.first_row, (self.basis, self.plan) = rows, first_row, shared
        self.backend, self.xp, self._host_cost = rows.backend, rows.backend.xp, cost
        self.targets, self.cost = self.backend.asarray(targets), self.backend.asarray(cost[:, None])
        self._only_chunk: dict[Any, Matrix] = {}
        entries = self.plan.workspace // 128
        self._step = max(1, entries // (64 + (0 if rows.sparse else rows.shape[1])))
        if isinstance(self.basis, Centres) and self.basis.evaluate:
            entries = stored_entries(self.plan.workspace) if self.plan.store_kernel else entries
            self._step = max(1, entries // max(rows.shape[1], self.basis.size))
        elif rows.sparse and isinstance(self.basis, Columns):
            self._step = rows.shape[0]

    def _chunks(self, dtype: Any) -> Iterator[tuple[slice, Matrix]]:
        if dtype in self._only_chunk:
            yield slice(None), self._only_chunk[dtype]
            return
        for start, X in self.rows.chunks(self._step):
            X = self.basis.prepare(X, dtype)
            if X.shape[0] == self.rows.shape[0] and self.keeps_rows:
                self._only_chunk[dtype] = X
            yield slice(start, start + X.shape[0]), X

    def _whitened(self, X: Matrix) -> Iterator[tuple[slice, Array]]:
        """The whitened features of a few rows at a time."""
        for span in spans(X.shape[0], max(1, self.plan.workspace // 256 // self.basis.size)):
            yield span, self.basis.whitened(X[span] if is_sparse(X) else X[span, :])

    def _sample(self, share: float, dtype: Any) -> Iterator[tuple[Matrix, np.ndarray]]:
        """Rows and their weights: one row for each `share` of the cost, or all if that is zero."""
        cost = self._host_cost
        if not share:
            yield from ((X, cost[span]) for span, X in self._chunks(dtype))
            return
        random = np.random.Generator(np.random.PCG64(0).advance(self.first_row))
        drawn = np.flatnonzero(random.random(len(cost)) < np.minimum(cost / share, 1.0))
        for span in spans(len(drawn), self._step):
            X = self.basis.prepare(self.rows.take(drawn[span]), dtype)
            yield X, np.maximum(cost[drawn[span]], share)

    def moments(self, share: float, attempt: Attempt) -> tuple[float, Array, list[Array]]:
        """A sample's weight, the sums of its whitened features, and panels of their products."""
        backend, xp, linalg, size = self.backend, self.xp, self.backend.linalg, self.basis.size
        dtype, total, done = float_type(attempt.bits, xp), 0.0, 0
        # A Dask worker may have another device than the one that the plan was made for.
        compiled = attempt.compiled_gram and backend.on_host

        def zeros(rows: slice, columns: slice) -> Array:
            shape = rows.stop - rows.start, columns.stop - columns.start
            return xp.zeros(shape, dtype=dtype, device=backend.device)

        gram = LowerPanels.build(size, panel_width(size, self.plan.tile), zeros, backend)
        sums = zeros(slice(0, size), slice(0, 1))
        for X, weight in self._sample(share, dtype):
            total += float(weight.sum())
            if compiled and (found := cast(Columns, self.basis).moments(X, weight)):
                sums += found[0][:, None]
                for span, panel in gram.located():
                    panel += found[1][span.start :, span]
                continue
            roots = backend.asarray(np.sqrt(weight), dtype)
            for part, F in self._whitened(X):
                F = xp.astype(F, dtype, copy=False)
                F *= roots[part]
                linalg.accumulate(sums, F, roots[part][:, None])
                for span, panel in gram.located():
                    linalg.accumulate(panel, F[span.start :, :], F[span, :].T)
                done += F.shape[1]
                if self.progress:
                    self.progress("rows", done)
        return total, sums, gram.panels

    def squares(self) -> Array:
        """The weighted sum of squares of each sparse column."""
        chunks = self._chunks(self.xp.float64)
        return sum(times(X.multiply(X).T, self.cost[span, :]) for span, X in chunks)

    def error_sums(self, unknowns: Array | None, with_targets: bool, dtype: Any) -> list[Array]:
        """The sums of the weighted errors, times each feature and alone."""
        xp, basis, top, last = self.xp, self.basis, 0.0, 0.0
        if unknowns is not None:
            evaluate = basis.evaluator(unknowns[:-1, :])
        for span, X in self._chunks(dtype):
            R: Any = self.targets[span, :] if with_targets else 0.0
            if unknowns is not None:
                R = R - xp.astype(evaluate(X), xp.float64, copy=False) - unknowns[-1:, :]
            R = R * self.cost[span, :]
            top = top + xp.astype(basis.transposed(X, R), xp.float64, copy=False)
            last = last + xp.sum(R, axis=0, keepdims=True)
        return [top, last]

    def fitted(self, coef: Array) -> Array:
        """``F @ coef`` for every row."""
        evaluate = self.basis.evaluator(coef)
        return self.xp.concat([evaluate(X) for _, X in self._chunks(self.xp.float64)])

    def forms(self, factor: TiledFactor, mean: Array, scale: Array) -> Array:
        """The inverse's quadratic form in each row's whitened, centred and scaled features."""
        forms = []
        for _, X in self._chunks(self.xp.float64):
            for _, F in self._whitened(X):
                F -= mean
                F *= scale
                forms.append(factor.inverse_forms(self.backend.contiguous(F, FLOAT64)))
        return self.xp.concat(forms)


def distributed_passes(rows: Any, shared: tuple[Basis, LssvmPlan], *per_row: Array) -> Any:
    """The methods of a `RowPasses`, which add up or join those of one beside each Dask block."""
    shards = rows.distribute(RowPasses, rows.portable(shared), per_row)
    return SimpleNamespace(
        **{name: partial(shards.total, name) for name in ("moments", "squares", "error_sums")},
        fitted=partial(shards.joined, "fitted"),
        forms=lambda factor, *rest: shards.joined("forms", rows.portable(factor), *rest),
    )
