"""Blocks of K, and K @ V, between any rows and a fixed set."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import cupy
import numpy as np

from ..precision import ALLOWED64, HUGE32, float32_error
from ..protocol import Array, Kernel, Matrix
from .operands import FLOAT32, FLOAT64, PAIR, Engine, RawMatrix, RowSelection, ceil_div
from .packing import converted, largest_magnitudes, launch_pass
from .tiles import PackedWeights, Target, Tiles
from .variants import weight_passes
from .vectors import BuiltOnce, Route, Vectors

if TYPE_CHECKING:
    from . import CudaBackend

# Columns of V within these magnitudes cannot take a float32 sum out of range.
_LEAST_WEIGHT, _GREATEST_WEIGHT = 1e-10, 1e10
# From this many columns on, splitting an entry costs less than a multiply-add for each.
_SPLIT_WEIGHTS_FROM = 5
# The rounding of a float32 sum of kTermsPerSum (sums.h) weighted entries, in units of eps.
_SUM_ERROR = 128 / 2 + 4


def _part_rows(n_rows: int, row_bytes: int, workspace: int) -> int:
    """Rows in each of the fewest equal parts that fit in `workspace`."""
    return ceil_div(n_rows, ceil_div(n_rows, max(workspace // row_bytes, 1)))


def kernel_block(
    backend: CudaBackend, kernel: Kernel, X: Matrix, Y: Matrix, dtype: Any, slack: float = 0.0
) -> Array:
    out = cupy.empty((X.shape[0], Y.shape[0]), dtype)
    if out.size == 0:
        return out
    x, y, workspace = RawMatrix.of(X), RawMatrix.of(Y), backend.tuning.workspace
    width = y.n_rows if y.sparse else _part_rows(y.n_rows, 12 * y.n_features + 256, workspace)
    for left in range(0, y.n_rows, width):
        vectors = Vectors(backend, kernel, y.part(left, width))
        route = vectors.route(out.dtype == FLOAT32, x.data.dtype)
        if vectors.paired_error(kernel.gamma) <= slack:
            route = Route(vectors.paired_engine)
        columns = RowSelection(vectors.matrix.n_rows)
        height = _part_rows(x.n_rows, vectors.row_bytes(x, route), workspace)
        for top in range(0, x.n_rows, height):
            for packed, rows, scatter in vectors.passes(x.part(top, height), route):
                shape = (1, height, columns.size)
                tiles = Tiles(backend, kernel, vectors.packed(packed.engine), shape, 0, out.dtype)
                target = Target(out[top:, left:], 0, y.n_rows, scatter)
                tiles.bind(packed, rows, columns, 1, target=target)()
    return out


class _ExpansionPlan(NamedTuple):
    """The launches for one shape of X, kept because planning takes longer than a few rows do."""

    key: tuple[Any, ...]
    route: Route
    height: int  # rows in each part of X
    tiles: dict[Engine, tuple[Tiles, PackedWeights]]


class CudaExpansion:
    """``K(., Y) @ V``. Once it is packed, a call queues its work and does not wait for it."""

    def __init__(
        self,
        backend: CudaBackend,
        vectors: Vectors | None,
        V: Array,
        segments: np.ndarray | None,
        may_split: bool = True,
    ) -> None:
        """There are no `vectors` if V is empty."""
        n_vectors, self._n_weights = V.shape
        offsets = np.array([0, n_vectors]) if segments is None else segments
        lengths = np.diff(offsets)
        self._backend, self._V, self._n_segments = backend, V, len(lengths)
        self._columns = RowSelection(n_vectors)
        if self._n_segments > 1:
            counts, begins = cupy.asarray(np.array([lengths, offsets[:-1]], np.int64))
            self._columns = RowSelection(int(lengths.max()), counts, begins=begins)
        self._built = BuiltOnce()
        self._last_plan: _ExpansionPlan | None = None
        self._vectors = vectors
        # Split entries vanish below 1e-12. Only classifiers have several segments, and their
        # margins dwarf that; other callers may take ratios of tiny sums.
        many = self._n_segments > 1 and self._n_weights >= _SPLIT_WEIGHTS_FROM
        self.splits_weights = may_split and many
        shape = (self._n_segments, self._n_weights)
        self._largest = largest_magnitudes(backend, V, self._columns, self._n_weights, shape)
        largest = self._largest.get()
        largest = largest[largest > 0]
        self._single_safe = bool(np.all((largest > _LEAST_WEIGHT) & (largest < _GREATEST_WEIGHT)))
        self.float32_error = 0.0
        if vectors is not None:
            measures = vectors.kernel, vectors.radius2, vectors.float32_depth
            self.float32_error = float32_error(*measures, _SUM_ERROR)

    def __call__(self, X: Matrix, dtype: Any = None) -> Array:
        return self.sums(X, X.dtype if dtype is None else dtype)

    def paired(self) -> tuple[Callable[[Matrix], Array], float] | None:
        vectors = self._vectors
        if vectors is None or not self._single_safe or not vectors.paired_route():
            return None
        error = min(vectors.paired_error(vectors.kernel.gamma), ALLOWED64)
        return functools.partial(self.sums, dtype=FLOAT64, paired=True), error

    def sums(
        self,
        X: Matrix,
        dtype: Any,
        paired: bool = False,
        far: float = HUGE32,
        roundings: Array | None = None,
    ) -> Array:
        """`far` and `roundings` are for `pack`."""
        backend, vectors = self._backend, self._vectors
        shape = (X.shape[0], self._n_segments * self._n_weights)
        with backend.device:
            if vectors is None or 0 in shape:
                return cupy.zeros(shape, dtype)
            x, out = RawMatrix.of(X), cupy.empty(shape, dtype)
            key = (PAIR if paired else out.dtype, x.n_rows, X.dtype, x.sparse, backend.tuning)
            plan = self._last_plan
            if plan is None or plan.key != key:
                plan = self._last_plan = self._plan(vectors, x, key)
            for top in range(0, x.n_rows, plan.height):
                part, own = x.part(top, plan.height), None if roundings is None else roundings[top:]
                for packed, rows, scatter in vectors.passes(part, plan.route, far, own):
                    tiles, weights = plan.tiles[packed.engine]
                    target = Target(out[top:] if top else out, self._n_weights, shape[1], scatter)
                    tiles.multiply(packed, rows, self._columns, self._n_segments, weights, target)
            return out

    def _plan(self, vectors: Vectors, x: RawMatrix, key: tuple[Any, ...]) -> _ExpansionPlan:
        single = key[0] == FLOAT32 and self._single_safe
        route = (key[0] == PAIR and vectors.paired_route()) or vectors.route(single, x.data.dtype)

        def tiles(engine: Engine, n_rows: int) -> tuple[Tiles, PackedWeights]:
            weights = self._built.get(engine, lambda: self._pack_weights(vectors.kernel, engine))
            y, shape = vectors.packed(engine), (self._n_segments, n_rows, self._columns.size)
            options = self._n_weights, None, weights.largest is not None
            return Tiles(self._backend, vectors.kernel, y, shape, *options), weights

        sums = self._n_segments * tiles(route.engine, x.n_rows)[0].sums_per_row
        row_bytes = vectors.row_bytes(x, route) + 8 * sums
        height = _part_rows(x.n_rows, row_bytes, self._backend.tuning.workspace)
        return _ExpansionPlan(
            key, route, height, {engine: tiles(engine, height) for engine in route.engines}
        )

    def _pack_weights(self, kernel: Kernel, engine: Engine) -> PackedWeights:
        split = self.splits_weights and kernel.name == "rbf" and engine.method.on_halves
        passes, width = weight_passes(self._n_weights, split)
        V, largest = RawMatrix.of(self._V), self._largest if split else None
        packed = cupy.empty(
            (passes, V.n_rows, width), FLOAT32 if engine.real == FLOAT32 else FLOAT64
        )
        launch_pass(
            self._backend,
            "pack_weights",
            self._n_segments * self._columns.size * passes * width,
            *(V.struct(), self._columns.struct, self._n_segments, passes, width, largest),
            *(packed, int(engine.real != FLOAT32)),
        )
        return PackedWeights(converted(self._backend, packed, engine.real), V.n_rows, largest)
