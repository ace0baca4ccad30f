"""Smaller models that imitate a fitted one on given rows. Rows and models are on the host."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..backends import cpu_backend, require_memory
from ..backends.protocol import Array, Backend, Matrix
from ..backends.tally import class_pairs
from ..models.approximate import FourierModel, TableModel
from ..models.arrays import CHUNK_ENTRIES, is_sparse, on_backend
from ..models.fitted import FittedModel, Model
from ..models.kernel import KernelModel
from ..solvers.lssvm.system import is_definite
from .pruning import GreedyBasis, host_block

MAX_TABLE_ENTRIES = 1 << 25
# More rows than these add little to a fit.
MIN_ROWS, ROWS_PER_UNKNOWN = 20_000, 20
# The weight, in rows, of staying near the original in the kernel's own norm.
PRIOR_ROWS = 0.01


class Imitation:
    """The original's decision values on rows to fit, and on rows held out to judge by."""

    def __init__(
        self, original: FittedModel, fitted: Matrix, held_out: Matrix, backend: Backend, seed: int
    ) -> None:
        self.original, self.backend, self.X, self._held_out = original, backend, fitted, held_out
        self.rng, self._host = np.random.default_rng(seed), cpu_backend()
        self._expected = self.values(original.model, held_out)
        self._targets = np.empty((0, original.model.n_outputs))

    def values(self, model: Model, X: Matrix) -> np.ndarray:
        backend = self.backend
        return backend.to_host(model.values(on_backend(X, backend, backend.xp.float64), backend))

    def agreement(self, model: Model) -> float:
        """The share of equal labels or, for a regressor, R² against the original's predictions."""
        values, expected = self.values(model, self._held_out), self._expected
        if self.original.labels is not None:
            ours, theirs = (self.original.winners(each, self._host) for each in (values, expected))
            return float(np.mean(ours == theirs))
        spread = np.maximum(expected.var(axis=0), 1e-18 * np.mean(expected**2, axis=0) + 1e-300)
        return float(1 - np.max(np.mean((values - expected) ** 2, axis=0) / spread))

    def targets(self, unknowns: int) -> np.ndarray:
        """The original's values on as many of the first rows as a fit of this size can use."""
        known, count = len(self._targets), max(MIN_ROWS, ROWS_PER_UNKNOWN * unknowns)
        if known < min(count, self.X.shape[0]):
            more = self.values(self.original.model, self.X[known:count])
            self._targets = np.concatenate([self._targets, more])
        return self._targets[:count]

    def weights(self, targets: np.ndarray) -> np.ndarray:
        """Labels depend most on the rows near the boundary."""
        if self.original.labels is None or targets.shape[1] > 1:
            return np.ones(len(targets))
        typical = np.median(np.abs(targets)) or 1.0
        return 0.03 + 1 / (1 + np.square(np.minimum(4 * np.abs(targets[:, 0]) / typical, 1e9)))

    def least_squares(
        self,
        features: Callable[[Matrix], Array],
        size: int,
        rows: np.ndarray,
        targets: np.ndarray,
        weights: np.ndarray,
        ridge: float,
        prior: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """The coefficients and intercepts that fit `targets` best at these rows.

        `prior` adds ``c'Ac - 2 c'B`` to the loss, and one row that asks for the intercept `b`.
        """
        what = f"Refitting {size:,} coefficients"
        require_memory(self._host, 32 * size**2, what, "Ask for a smaller size.")
        backend, xp = self.backend, self.backend.xp
        offset = np.average(targets, axis=0, weights=weights) if prior is None else prior[2]
        roots, step = np.sqrt(weights)[:, None], max(CHUNK_ENTRIES // (size + 1), 256)
        right = np.hstack([np.ones_like(roots), targets - offset]) * roots
        gram: Any = 0.0
        cross: Any = 0.0
        for start in range(0, len(rows), step):
            part = slice(start, start + step)
            X = on_backend(self.X[rows[part]], backend, xp.float64)
            F = features(X) * backend.asarray(roots[part])
            gram, cross = gram + F.T @ F, cross + F.T @ backend.asarray(right[part])
        A, B = np.array(backend.to_host(gram)), np.array(backend.to_host(cross))
        sums, B = B[:, 0], B[:, 1:]
        total, pull = weights.sum(), right[:, 0] @ right[:, 1:]
        unit = float(np.trace(A)) / size or 1.0
        if prior is not None:
            strength = PRIOR_ROWS * float(np.trace(prior[0])) / size
            A, B, total = A + strength * prior[0], B + strength * prior[1], total + PRIOR_ROWS
        # Eliminate the intercept.
        A -= np.outer(sums, sums / total)
        A[np.diag_indices(size)] += ridge * unit
        coef = np.linalg.solve(A, B - np.outer(sums, pull / total))
        return coef, offset + (pull - sums @ coef) / total


def pruner(task: Imitation) -> Callable[[int], Model]:
    """From a count to the model of at most so many of the original's vectors, refitted."""
    model: Any = task.original.model
    kernel, backend = model.kernel, task.backend
    basis = GreedyBasis(model, backend, task.rng)

    def refit(vectors: Matrix, at_vectors: Any, outputs: Any, rows: np.ndarray, *data: Any) -> Any:
        size = vectors.shape[0]
        if not size:
            return np.empty((0, data[0].shape[1])), np.average(data[0], axis=0, weights=data[1])
        on_device, prior = on_backend(vectors, backend), None
        if is_definite(kernel):
            K = host_block(kernel, vectors, vectors, backend)
            prior = K, at_vectors[:, outputs], model.intercept[outputs]

        def features(X: Matrix) -> Array:
            return backend.kernel_block(kernel, X, on_device, backend.xp.float64)

        return task.least_squares(features, size, rows, *data, 1e-12, prior)  # type: ignore[call-arg]

    def prune(count: int) -> Model:
        if count >= len(model.coef):
            return model
        kept = np.sort(basis.first(count))
        vectors, targets = model.vectors[kept], task.targets(len(kept))
        at_vectors, rows = task.values(model, vectors) - model.intercept, np.arange(len(targets))
        segments = None if model.segments is None else np.searchsorted(kept, model.segments)
        if segments is None or len(segments) == 3:
            weights = task.weights(targets)
            coef, intercept = refit(vectors, at_vectors, slice(None), rows, targets, weights)
        else:
            # A pair has its own two classes' vectors, and matters most on their rows.
            k, winners = len(segments) - 1, task.original.winners(targets, cpu_backend())
            coef, intercept = np.zeros((len(kept), k - 1)), np.empty(model.n_outputs)
            for pair, (i, j) in enumerate(zip(*class_pairs(k), strict=True)):
                own = np.r_[segments[i] : segments[i + 1], segments[j] : segments[j + 1]]
                inside = (winners == i) | (winners == j)
                used = rows[inside | (rows < max(2 * len(rows) // k, 100))]
                wanted = targets[used, pair : pair + 1]
                weights = task.weights(wanted) * np.where(inside[used], 1.0, 0.03)
                found, offset = refit(vectors[own], at_vectors[own], [pair], used, wanted, weights)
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
        blank = FourierModel(
            frequencies, rng.uniform(0, 2 * np.pi, count), np.empty(0), np.empty(0)
        )
        targets = task.targets(count)
        # The fewer rows there are for each unknown, the more the fit needs holding back.
        ridge = 1e-2 * min(count / len(targets), 1.0) ** 4 + 1e-10
        coef, intercept = task.least_squares(
            lambda X: blank.features(X, task.backend),
            count,
            np.arange(len(targets)),
            targets,
            task.weights(targets),
            ridge,
        )
        return replace(blank, coef=coef, intercept=intercept)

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
        table[start : start + step] = task.values(model, np.column_stack(columns[::-1]))
    return TableModel(np.concatenate(levels).astype(np.float64), np.array(counts), table)
