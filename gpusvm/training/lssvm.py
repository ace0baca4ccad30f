"""LS-SVM training: data and settings in, fitted models out."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..backends import cpu_backend, require_memory
from ..backends.protocol import Kernel
from ..inputs.arrays import to_numpy
from ..models.fitted import FittedModel
from ..models.multilabel import rarest_labels
from ..solvers.lssvm.plan import SOLVERS as SOLVERS
from ..solvers.lssvm.plan import LssvmSettings as LssvmSettings
from .calibration import N_FOLDS, class_sigmoids
from .cross_validation import FoldFits, copies_of, fold_by_fold, held_out, held_out_weights
from .data import TrainingData
from .gamma import with_gamma
from .lssvm_problem import LssvmFit, LssvmProblem, side_by_side

# Held-out values beyond this many add little to a calibration.
ENOUGH_HELD_OUT = 20_000
# The least that any solver holds for each row and output: the targets, and copies while it works.
BYTES_PER_TARGET = 32

# For each C of a path, the fit and its sigmoids.
_Calibrated = Iterator[tuple[LssvmFit, np.ndarray | None]]


def train_lssvm(data: TrainingData, settings: LssvmSettings) -> FittedModel:
    """Classes or labels give a classifier, and targets of one or two dimensions a regressor."""
    return next(lssvm_path(data, [settings]))[1]


def lssvm_path(
    data: TrainingData, candidates: Sequence[LssvmSettings]
) -> Iterator[tuple[int, FittedModel]]:
    """Each candidate's index and model. Those of one kernel must differ in C alone."""
    groups: dict[tuple[Kernel, str | None], list[int]] = {}
    for index, settings in enumerate(candidates):
        groups.setdefault((settings.kernel, settings.gamma_rule), []).append(index)
    for indices in groups.values():
        factors, first = data.class_factors() if data.n_classes else None, candidates[indices[0]]
        kernel = with_gamma(first.kernel, first.gamma_rule, data.X, data.backend)
        path = [replace(candidates[index], kernel=kernel) for index in indices]
        apart = data.is_multilabel and data.class_weight is not None
        fits = (_label_by_label if apart else _together)(data, path, factors)
        for index, (fit, sigmoids) in zip(indices, fits, strict=True):
            yield index, _fitted(data, candidates[index], factors, fit, sigmoids)


def _together(data: TrainingData, path: list[LssvmSettings], factors: Any) -> _Calibrated:
    """All outputs from one matrix."""
    weight = data.weight_with(factors)
    weight = np.ones(data.n_rows) if weight is None else weight
    problem = LssvmProblem(data.X, lssvm_targets(data), weight, path[0])
    for settings, fit in zip(path, problem.path([each.C for each in path]), strict=True):
        yield fit, _sigmoids(data, settings, problem, fit) if settings.probability else None


def _label_by_label(data: TrainingData, path: list[LssvmSettings], factors: Any) -> _Calibrated:
    """Class weights give each label a matrix of its own. The labels still share their vectors."""
    found: list[list[Any]] = [[] for _ in path]
    for head, own in zip(data.heads(), factors, strict=True):
        for kept, (fit, sigmoids) in zip(found, _together(head, path, own), strict=True):
            if fit.solution.solver != "primal":
                fit = replace(fit, model=replace(fit.model, vectors=None))
            kept.append((fit, sigmoids))
        if path[0].kernel.name == "linear" and not path[0].n_centers:  # primal for all, or none
            path = [replace(each, solver=fit.solution.solver) for each in path]
    for settings, kept in zip(path, found, strict=True):
        fits, terms = zip(*kept, strict=True)
        yield side_by_side(fits, data.X), np.hstack(terms) if settings.probability else None


def lssvm_folds(
    data: TrainingData, trains: Sequence[np.ndarray], candidates: Sequence[LssvmSettings]
) -> FoldFits:
    return fold_by_fold(map(data.take, trains), lambda _, part: lssvm_path(part, candidates))


def lssvm_targets(data: TrainingData) -> np.ndarray:
    """A column for each output: a target, or -1 and +1 for a label, class or second of two."""
    assert data.y is not None
    if not (k := data.n_classes):
        return data.y.reshape(data.n_rows, -1)
    if data.is_multilabel:
        return np.where(data.y, 1.0, -1.0)
    classes = np.arange(k) if k > 2 else np.ones(1, int)
    require_memory(
        cpu_backend(),
        BYTES_PER_TARGET * data.n_rows * len(classes),
        f"One-vs-rest training of {k:,} classes on {data.n_rows:,} rows",
        "Use fewer classes or rows. If the target is a quantity, use LSSVMRegressor.",
    )
    return np.where(data.y[:, None] == classes, 1.0, -1.0)


def _fitted(
    data: TrainingData,
    settings: LssvmSettings,
    factors: np.ndarray | None,
    fit: LssvmFit,
    sigmoids: np.ndarray | None,
) -> FittedModel:
    model, width, solution = fit.model, data.X.shape[1], fit.solution
    details: dict[str, Any] = {"solver": solution.solver, "n_iter": solution.n_iter}
    details["residual"] = max(solution.error, solution.dual_error)
    if solution.error <= 2 * settings.tol < solution.dual_error:
        details |= {"residual": solution.error, "dual_residual": solution.dual_error}
    if factors is not None:
        details["class_weight"] = factors
    if settings.leave_one_out:
        assert fit.loo_residuals is not None
        flat = model.n_outputs == 1 and not data.details.get("target_is_2d")
        details["loo_residuals"] = fit.loo_residuals[:, 0] if flat else fit.loo_residuals
    if solution.solver == "primal":
        details |= {"support": fit.support, "dual_coef": to_numpy(fit.dual_coef)}
    if settings.function:  # it will be called with the centres alone
        model, width = replace(model, indices=None), len(fit.support)
        details["support"] = fit.support
    name = "LSSVMClassifier" if data.n_classes else "LSSVMRegressor"
    return data.fitted(name, model, details, sigmoids=sigmoids, n_features=width)


def _sigmoids(
    data: TrainingData, settings: LssvmSettings, problem: LssvmProblem, fit: LssvmFit
) -> np.ndarray:
    """Platt scaling of each row's value when it is left out: alone if `fit` says, or with a fold.

    Only sample weights count as rows. Class weights shape the classifiers alone.
    """
    assert data.y is not None
    counts = (problem.weight > 0) * (1.0 if data.weight is None else data.weight)
    if fit.loo_residuals is not None:
        rows = counts.nonzero()[0]
        weight, targets, residuals = counts[rows], problem.targets[rows], fit.loo_residuals[rows]
        if (copies := copies_of(weight)[:, None]).max() > 1:
            # With a leverage h, leaving out one of m copies divides a residual by 1 - h / m.
            own = targets - problem.values(fit.model, rows)
            with np.errstate(all="ignore"):
                leverage = np.clip(np.nan_to_num(1 - own / residuals), 0, 1)
                residuals = np.where(copies > 1, own / (1 - leverage / copies), residuals)
        return class_sigmoids(targets - residuals, targets > 0, weight)

    codes = rarest_labels(data.y) if data.is_multilabel else data.y
    shares = [x for x in held_out_weights(counts, codes, N_FOLDS, settings.seed) if x.any()]
    tests = [share.nonzero()[0] for share in shares]
    n_folds = 1 + np.cumsum([len(test) for test in tests]).searchsorted(ENOUGH_HELD_OUT)
    shares, tests = shares[:n_folds], tests[:n_folds]
    rough = replace(problem.settings, probability=False, explain=None, tol=max(settings.tol, 1e-4))
    factor = problem.weight / np.where(counts > 0, counts, 1.0)

    def fit_fold(_: int, part: TrainingData) -> Iterator[tuple[int, FittedModel]]:
        assert part.weight is not None
        model = replace(problem, weight=part.weight, settings=rough).path([settings.C])[0].model
        yield 0, part.fitted("LSSVMClassifier", model, {})

    fits = fold_by_fold(
        (replace(data, weight=(counts - each) * factor) for each in shares), fit_fold
    )

    def score(fitted: Any, fold: int) -> np.ndarray:
        return problem.values(fitted.model, tests[fold])

    ((_, values),) = held_out(fits, tests, score)
    weight = np.concatenate([share[share > 0] for share in shares])
    return class_sigmoids(values, problem.targets[np.concatenate(tests)] > 0, weight)
