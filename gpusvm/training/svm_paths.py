"""Kernel SVMs on many folds of one training set, in large batches, with warm starts along C."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..backends import is_sparse
from ..backends.protocol import Kernel
from ..models.arrays import take_rows
from ..solvers.smo.plan import keeps_rows
from .cross_validation import FoldFits
from .data import TrainingData
from .forms import Formulation, Start, SvmSettings
from .gamma import with_gamma
from .points import SortedRows
from .problems import WideningBounds
from .svm import Trial, solve_trials, svm_model, svm_weights
from .svm_checks import check_memory, variable_bytes
from .svm_heads import formulate

# For the problems and models of one batch, and again for a stored kernel matrix; less if a quarter
# of the free memory is less.
BUDGET_BYTES = 2 << 30


class _Path(NamedTuple):
    """The candidates of one fold that differ in C alone, ascending."""

    fold: int
    train: np.ndarray
    factors: np.ndarray | None
    form: Formulation
    steps: list[tuple[int, SvmSettings]]


def svm_folds(
    data: TrainingData, trains: Sequence[np.ndarray], candidates: Sequence[SvmSettings]
) -> FoldFits:
    """Candidates share a form, `smo` and all of a kernel but gamma. None gets probabilities.

    All paths advance together: one batch holds the next C of every fold, gamma and class pair.
    """
    check_memory(data, 1)
    rows = SortedRows(data)
    paths = (
        path
        for fold, train in enumerate(trains)
        for path in _paths(data, rows, fold, train, candidates)
    )
    budget = min(BUDGET_BYTES, data.backend.free_memory() // 4)
    while group := list(itertools.islice(paths, max(budget // _path_bytes(data), 1))):
        by_kernel: dict[Kernel, list[_Path]] = {}
        for path in group:
            by_kernel.setdefault(path.steps[0][1].kernel, []).append(path)
        computed = []
        for kernel, own in by_kernel.items():
            if keeps_rows(kernel, rows.X, budget, data.backend.smo_costs):
                yield from _advance(data, own, data.backend.dual_source(kernel, rows.X, budget))
            else:
                computed += own
        if computed:
            yield from _advance(data, computed, None)


def _paths(
    data: TrainingData,
    rows: SortedRows,
    fold: int,
    train: np.ndarray,
    candidates: Sequence[SvmSettings],
) -> list[_Path]:
    factors, own = svm_weights(data.labels_of(train))
    weight = np.zeros(data.n_rows if own is None else (data.n_rows, *own.shape[1:]))
    np.add.at(weight, train, 1.0 if own is None else own)
    kernels: dict[tuple[Kernel, str | None], Kernel] = {}
    steps: dict[tuple[Any, ...], list[tuple[int, SvmSettings]]] = {}
    for index, settings in sorted(enumerate(candidates), key=lambda item: item[1].C):
        kernel, rule = choice = settings.kernel, settings.gamma_rule
        if choice not in kernels:
            looks = rule in ("scale", "median") and kernel.name not in ("linear", "precomputed")
            X = take_rows(rows.X, train, data.backend) if looks else rows.X
            kernels[choice] = with_gamma(kernel, rule, X, data.backend)
        settings = settings._replace(kernel=kernels[choice])
        key = settings.kernel, settings.nu, settings.epsilon, settings.tol
        steps.setdefault(key, []).append((index, settings))
    form = formulate(candidates[0].form, rows, weight)
    return [_Path(fold, train, factors, form, each) for each in steps.values()]


def _path_bytes(data: TrainingData) -> int:
    """The memory for one path's variables and its model's vectors."""
    X = data.X.whole()
    values = 2 * X.nnz if is_sparse(X) else X.shape[0] * X.shape[1]
    return variable_bytes(data) + 8 * values


def _advance(data: TrainingData, paths: list[_Path], source: Any) -> FoldFits:
    starts: list[Start | None] = [None] * len(paths)
    shared, going, bounds = paths[0].steps[0][1], list[int](), None
    # In the other forms C moves the sums too, or nothing.
    widens = shared.form in ("c_svc", "epsilon_svr") and shared.smo.max_iter < 0
    for step in range(max(len(path.steps) for path in paths)):
        before, going = going, [i for i, path in enumerate(paths) if step < len(path.steps)]
        if widens and going != before:
            bounds = WideningBounds()
        smo = replace(shared.smo, source=source)
        trials = [
            Trial(paths[i].form, paths[i].steps[step][1]._replace(smo=smo), starts[i])
            for i in going
        ]
        for i, fit in zip(going, solve_trials(trials, bounds), strict=True):
            # A capped fit must stop where a fit on its own would, so it starts cold too.
            starts[i] = fit.as_start() if smo.max_iter < 0 else None
            fold, train, factors, _, steps = paths[i]
            position = np.empty(data.n_rows, np.intp)
            position[train] = np.arange(len(train))
            fit.model = replace(fit.model, indices=position[fit.model.indices])
            yield steps[step][0], fold, svm_model(data, fit, factors, len(train))
