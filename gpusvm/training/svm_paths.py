"""Many fits on subsets of one training set, in large batches, with warm starts along C."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..backends import is_sparse
from ..backends.costs import solver_costs
from ..backends.protocol import Kernel
from ..solvers.duals import SmoSettings
from .forms import Form, SvmFit, SvmSettings, formulate
from .points import Points, TrainingSet
from .svm import BYTES_PER_VARIABLE, Trial, train_together

# For the problems and models of one batch, and again for a stored kernel matrix; less if a quarter
# of the free memory is less.
BUDGET_BYTES = 2 << 30


class Subset(NamedTuple):
    """Rows with their weights, zero for the rest, and the named settings to fit them with."""

    weight: np.ndarray
    settings: dict[Hashable, SvmSettings]


class _Path(NamedTuple):
    """Fits that differ in C alone, ascending."""

    form: Form
    steps: list[tuple[Hashable, SvmSettings]]


def train_paths(
    data: TrainingSet, subsets: Iterable[Subset], smo: SmoSettings
) -> Iterator[tuple[Hashable, SvmFit]]:
    """Every fit with its name, in no fixed order. Subsets are read only as memory allows.

    All paths advance together: one batch holds the next C of every subset, gamma and class pair.
    """
    paths = (path for subset in subsets for path in _paths(data, subset))
    budget = min(BUDGET_BYTES, data.backend.free_memory() // 4)
    while group := list(itertools.islice(paths, max(budget // _path_bytes(data), 1))):
        by_kernel: dict[Kernel, list[_Path]] = {}
        for path in group:
            by_kernel.setdefault(path.steps[0][1].kernel, []).append(path)
        computed = []
        for kernel, own in by_kernel.items():
            if _keeps_rows(data, kernel, budget):
                source = data.backend.dual_source(kernel, data.X, budget)
                yield from _advance(own, replace(smo, source=source))
                del source
            else:
                computed += own
        yield from _advance(computed, smo)


def _keeps_rows(data: TrainingSet, kernel: Kernel, budget: int) -> bool:
    """Whether to fit one kernel's paths apart, so that its matrix is computed only once."""
    X, n_rows = data.X, data.n_rows
    if kernel.name == "precomputed" or 4 * n_rows**2 > budget:
        return False
    cost = 2 * X.nnz / n_rows if is_sparse(X) else X.shape[1]
    return cost > solver_costs(data.backend).features_to_store


def _paths(data: TrainingSet, subset: Subset) -> list[_Path]:
    steps: dict[SvmSettings, list[tuple[Hashable, SvmSettings]]] = {}
    for name, settings in sorted(subset.settings.items(), key=lambda item: item[1].C):
        steps.setdefault(settings._replace(C=1.0), []).append((name, settings))
    if not steps:
        return []
    form = formulate(next(iter(steps)).form, Points(data, subset.weight))
    return [_Path(form, each) for each in steps.values()]


def _path_bytes(data: TrainingSet) -> int:
    """The memory for one path's variables and its model's vectors."""
    X = data.X
    values = 2 * X.nnz if is_sparse(X) else X.shape[0] * X.shape[1]
    return BYTES_PER_VARIABLE * data.n_rows * max(data.n_classes - 1, 2) + 8 * values


def _advance(paths: list[_Path], smo: SmoSettings) -> Iterator[tuple[Hashable, SvmFit]]:
    starts: list[SvmFit | None] = [None] * len(paths)
    for step in range(max(len(path.steps) for path in paths) if paths else 0):
        going = [i for i, path in enumerate(paths) if step < len(path.steps)]
        trials = [Trial(paths[i].form, paths[i].steps[step][1], starts[i]) for i in going]
        for i, fit in zip(going, train_together(trials, smo), strict=True):
            # A capped fit must stop where a fit on its own would, so it starts cold too.
            if smo.max_iter < 0:
                starts[i] = replace(fit, model=replace(fit.model, vectors=None))
            yield paths[i].steps[step][0], fit
