"""Smaller models that imitate a fitted one on given rows. Rows and models are on the host."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ..backends import cpu_backend, require_memory
from ..backends.protocol import Array, Matrix
from ..backends.votes import class_pairs
from ..models.approximate import FourierModel, TableModel
from ..models.arrays import CHUNK_ENTRIES, is_sparse, on_backend
from ..models.fitted import Model
from ..models.kernel import KernelModel
from ..solvers.lssvm.system import is_definite
from .imitation import Imitation, decision_values
from .pruning import GreedyBasis, host_block

MAX_TABLE_ENTRIES = 1 << 25
# The weight, in rows, of staying near the original in the kernel's own norm.
PRIOR_ROWS = 0.01
# In standard deviations, how far below zero a one-class model of cosines stays far from all rows.
FAR_MARGIN = 3.5


def _least_squares(
    task: Imitation,
    features: Callable[[Matrix], Array],
    size: int,
    rows: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
    ridge: float,
    prior: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """The coefficients of `size` features, and the intercepts, that fit `targets` at these rows.

    A `prior` of (A, B, b) adds ``c'Ac - 2 c'B`` to the loss, and one row that asks for intercept b.
    """
    what = f"Refitting {size:,} coefficients"
    require_memory(cpu_backend(), 32 * size**2, what, "Ask for a smaller size.")
    backend = task.backend
    offset = np.average(targets, axis=0, weights=weights) if prior is None else prior[2]
    total = weights.sum()
    if task.original.rule == "one-class":
        # The intercept is the value far from all rows. Keeping it keeps gross outliers flagged.
        offset, total = task.original.model.intercept, np.inf  # type: ignore[union-attr]
    roots, step = np.sqrt(weights)[:, None], max(CHUNK_ENTRIES // (size + 1), 256)
    right = np.hstack([np.ones_like(roots), targets - offset]) * roots
    gram: Any = 0.0
    cross: Any = 0.0
    for start in range(0, len(rows), step):
        part = slice(start, start + step)
        X = on_backend(task.X[rows[part]], backend, backend.xp.float64)
        F = features(X) * backend.asarray(roots[part])
        gram = gram + backend.linalg.gram(F)
        cross = cross + backend.linalg.multiply(F.T, backend.asarray(right[part]))
    A, B = np.array(backend.to_host(gram)), np.array(backend.to_host(cross))
    sums, B = B[:, 0], B[:, 1:]
    target_sums = np.einsum("i,ij->j", right[:, 0], right[:, 1:])
    unit = float(np.trace(A)) / size or 1.0
    if prior is not None:
        strength = PRIOR_ROWS * float(np.trace(prior[0])) / size
        A, B, total = A + strength * prior[0], B + strength * prior[1], total + PRIOR_ROWS
    # Eliminate the intercept.
    A -= np.outer(sums, sums / total)
    A[np.diag_indices(size)] += ridge * unit
    with cpu_backend().linalg.one_thread:
        coef = np.linalg.solve(A, B - np.outer(sums, target_sums / total))
    return coef, offset + (target_sums - sums @ coef) / total


def pruner(task: Imitation) -> Callable[[int], Model]:
    """From a count to the model of at most so many of the original's vectors, refitted."""
    model: Any = task.original.model
    kernel, backend = model.kernel, task.backend
    basis = GreedyBasis(model, backend, task.rng)

    def refit(
        vectors: Matrix, at_vectors: np.ndarray, outputs: slice, rows: np.ndarray, share: Any = 1.0
    ) -> tuple[np.ndarray, np.ndarray]:
        """Fit some outputs. `at_vectors` has the original's values there, less the intercepts."""
        size, targets = vectors.shape[0], task.values_at(rows)[:, outputs]
        weights = task.weights(targets) * share
        if not size:
            return np.empty((0, targets.shape[1])), np.average(targets, axis=0, weights=weights)
        on_device, prior = on_backend(vectors, backend), None
        if is_definite(kernel):
            K = host_block(kernel, vectors, vectors, backend)
            prior = K, at_vectors[:, outputs], model.intercept[outputs]

        def features(X: Matrix) -> Array:
            return backend.kernel_block(kernel, X, on_device, backend.xp.float64)

        return _least_squares(task, features, size, rows, targets, weights, 1e-12, prior)

    def prune(count: int) -> Model:
        if count >= len(model.coef):
            return model
        kept = np.sort(basis.first(count))
        vectors, rows = model.vectors[kept], task.rows_to_fit(len(kept))
        at_vectors = decision_values(model, vectors, backend) - model.intercept
        segments = None if model.segments is None else np.searchsorted(kept, model.segments)
        if segments is None or len(segments) == 3:
            coef, intercept = refit(vectors, at_vectors, slice(None), rows)
        else:
            # A pair has its own two classes' vectors, and matters most on their rows.
            k = len(segments) - 1
            labels = task.groups[rows] % k
            sampled = np.arange(len(rows)) < max(2 * len(rows) // k, 100)
            coef, intercept = np.zeros((len(kept), k - 1)), np.empty(model.n_outputs)
            for pair, (i, j) in enumerate(zip(*class_pairs(k), strict=True)):
                own = np.r_[segments[i] : segments[i + 1], segments[j] : segments[j + 1]]
                inside = (labels == i) | (labels == j)
                used, outputs = inside | sampled, slice(pair, pair + 1)
                share = np.where(inside[used], 1.0, 0.03)
                found, offset = refit(vectors[own], at_vectors[own], outputs, rows[used], share)
                coef[own, np.where(own < segments[i + 1], j - 1, i)] = found[:, 0]
                intercept[pair] = offset[0]
        indices = None if model.indices is None else model.indices[kept]
        changes = {"coef": coef, "intercept": intercept, "segments": segments, "indices": indices}
        return replace(model, vectors=vectors, **changes)

    return prune


def fourier_fitter(task: Imitation) -> Callable[[int], Model]:
    """From a count to the model of so many random cosines, with fitted coefficients."""
    model = task.original.model
    assert isinstance(model, KernelModel)
    gamma, width, seed = model.kernel.gamma, task.X.shape[1], int(task.rng.integers(2**63))

    def fit(count: int) -> Model:
        what = f"{count:,} Fourier features of {width:,} inputs"
        require_memory(task.backend, 16 * count * width, what, "Use method='prune'.")
        rng = np.random.default_rng(seed)
        # Frequencies follow the kernel's Fourier transform.
        if model.kernel.name == "rbf":
            frequencies = math.sqrt(2 * gamma) * rng.standard_normal((width, count))
        else:
            frequencies = gamma * rng.standard_cauchy((width, count))
        phases = rng.uniform(0, 2 * np.pi, count)
        blank = FourierModel(frequencies, phases, np.empty(0), np.empty(0))
        targets = task.values_at(rows := task.rows_to_fit(count))
        # The fewer rows there are for each unknown, the more the fit must be regularised.
        ridge = 1e-2 * min(count / len(targets), 1.0) ** 4 + 1e-10
        features, weights = partial(blank.features, backend=task.backend), task.weights(targets)
        while True:
            coef, intercept = _least_squares(task, features, count, rows, targets, weights, ridge)
            # Cosines do not decay. Far from all rows they add noise of this standard deviation.
            noise = np.linalg.norm(coef) / math.sqrt(2)
            if task.original.rule != "one-class" or not 0 < -intercept[0] < FAR_MARGIN * noise:
                return replace(blank, coef=coef, intercept=intercept)
            ridge = max(3 * ridge, 1e-4)

    return fit


def smallest_agreeing(
    task: Imitation, build: Callable[[int], Model], limit: int, wanted: float
) -> tuple[Model, float]:
    """The smallest model, to about a tenth, that reaches `wanted`; failing that, the largest."""
    low, high = 0, min(4, limit)
    while (reached := task.agreement(model := build(high))) < wanted and high < limit:
        low, high = high, min(2 * high, limit)
    while reached >= wanted and high - low > max(1, high // 10):
        middle = (low + high) // 2
        if (score := task.agreement(smaller := build(middle))) >= wanted:
            model, reached, high = smaller, score, middle
        else:
            low = middle
    return model, reached


def observed_levels(X: Matrix) -> list[np.ndarray]:
    levels, cells = [], 1
    for feature in range(X.shape[1]):
        column = X[:, [feature]]
        levels.append(np.unique(column.toarray() if is_sparse(column) else column))
        if (cells := cells * len(levels[-1])) > MAX_TABLE_ENTRIES:
            raise _too_many_entries(f"The values of the first {feature + 1} features", cells)
    return levels


def _too_many_entries(what: str, count: int) -> ValueError:
    return ValueError(
        f"{what} make a table of {count:,} entries, and the limit is {MAX_TABLE_ENTRIES:,}. "
        "A table suits a few features with few values each; use method='prune'."
    )


def tabulate(task: Imitation, levels: Sequence[np.ndarray]) -> TableModel:
    """The original's values at every combination of the ascending `levels`."""
    model, counts = task.original.model, [len(axis) for axis in levels]
    n_cells = math.prod(counts)
    if n_cells * model.n_outputs > MAX_TABLE_ENTRIES:
        raise _too_many_entries("The levels and the outputs", n_cells * model.n_outputs)
    for feature, axis in enumerate(levels):
        if np.abs(axis).max() > 1e38 or (np.diff(axis.astype(np.float32)) == 0).any():
            raise ValueError(
                f"A table matches levels in float32, which cannot hold those of feature {feature} "
                "apart. Subtract an offset from the feature, or use method='prune'."
            )
    table, step = np.empty((n_cells, model.n_outputs)), max(CHUNK_ENTRIES // 4 // len(levels), 1)
    for start in range(0, n_cells, step):
        cells, columns = np.arange(start, min(start + step, n_cells)), []
        for axis in levels[::-1]:
            cells, places = np.divmod(cells, len(axis))
            columns.append(axis[places])
        points = np.column_stack(columns[::-1])
        table[start : start + step] = decision_values(model, points, task.backend)
    return TableModel(np.concatenate(levels).astype(np.float64), np.array(counts), table)
