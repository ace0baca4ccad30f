"""Linear training: data and settings in, fitted models out."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from ..backends import require_memory
from ..backends.csr import is_mostly_empty, without_empty_columns
from ..backends.linear import Design
from ..backends.protocol import Array, Backend, Matrix
from ..inputs.arrays import to_numpy
from ..inputs.matrix import InputMatrix
from ..models.fitted import FittedModel
from ..models.linear import LinearModel
from ..models.multilabel import CERTAIN_ODDS
from ..solvers.linear import (
    LinearControl,
    LinearProblem,
    LinearSolution,
    one_class_problem,
    plan_linear,
    solve_linear,
)
from ..solvers.linear.distributed import BlockLoss, IdentityDesign, SummedLoss
from ..solvers.linear.head_start import HeadStart
from ..solvers.linear.plan import sends_hessian_early
from .cross_validation import FoldFits, fold_by_fold
from .data import TrainingData
from .linear_columns import ColumnChange, column_change
from .linear_problems import (
    REGRESSION_LOSSES,
    LinearSettings,
    batch_losses,
    named_loss,
    problem_of,
)

# Lower bounds: an estimator keeps a few copies of each weight, and a solver a few more.
BYTES_PER_WEIGHT, BYTES_PER_SOLVED_WEIGHT = 32, 16
BYTES_PER_PROBABILITY = 56  # the multinomial loss keeps seven values for each row and class

# LIBLINEAR's solver types, with its defaults. Where it names a dual method for a smooth loss, the
# optimum is the same, and the solver takes whichever way is shorter.
LIBLINEAR_SOLVERS = {
    0: LinearSettings("logistic", dual=False, tol=0.01),
    1: LinearSettings("squared_hinge", tol=0.1),
    2: LinearSettings("squared_hinge", dual=False, tol=0.01),
    3: LinearSettings("hinge", tol=0.1),
    4: LinearSettings("crammer_singer", tol=0.1),
    5: LinearSettings("squared_hinge", "l1", tol=0.01),
    6: LinearSettings("logistic", "l1", tol=0.01),
    7: LinearSettings("logistic", tol=0.1),
    11: LinearSettings("squared_epsilon_insensitive", dual=False, epsilon=0.1, tol=1e-4),
    12: LinearSettings("squared_epsilon_insensitive", epsilon=0.1, tol=0.1),
    13: LinearSettings("epsilon_insensitive", epsilon=0.1, tol=0.1),
    21: LinearSettings("one_class", tol=0.01),
}


def train_linear(
    data: TrainingData, settings: LinearSettings, earlier: FittedModel | None = None
) -> FittedModel:
    """Fit classes, labels, regression targets or, for the one-class loss, no y at all.

    `earlier` is a fit of the same rows with another C or, for a multinomial fit, any model of the
    same shape. The history has each problem's `n_iter`, `converged` and `objective`, and the
    `solutions` of the batches.
    """
    halved = settings.loss == "crammer_singer" and (data.n_classes == 2 or data.is_multilabel)
    if halved:  # the two weight vectors are opposite, and their difference solves a hinge problem
        settings = replace(settings, loss="hinge", penalty="l2", C=2 * settings.C)
    factors = data.class_factors() if data.n_classes else None
    weight = data.weight_with(factors)
    totals = np.array(data.n_rows) if weight is None else weight.sum(axis=0)
    if not totals.any():
        raise ValueError(
            "Every row has zero weight once class_weight and sample_weight are multiplied, "
            "so there is nothing to fit. Give some rows a positive weight."
        )
    settings = replace(settings, multilabel=data.is_multilabel)
    columns = _SolvedColumns(data, settings, weight)
    total_weight = float(totals[totals > 0].min())
    solutions: list[LinearSolution] = []
    hinges = columns.n_solved if settings.loss.endswith("hinge") and not earlier else 0
    head_start = None
    for problem in _problems(data, columns, settings, factors):
        W, duals, first = None, None, sum(each.W.shape[0] for each in solutions)
        outputs = slice(first, first + problem.shape.batch)
        if earlier and settings.multinomial:
            W = columns.weights_of(earlier.model, problem.design, outputs)
        elif earlier and "solutions" in earlier.history:
            start = earlier.history["solutions"][len(solutions)]
            shrunk = min(1.0, settings.C / earlier.history["C"])
            W = data.backend.contiguous(start.W, start.W.dtype)
            duals = None if start.duals is None else start.duals * shrunk
        warm = W is not None and duals is None
        control = _control(problem, settings, total_weight, warm, hinges)
        control = replace(control, column_noise=columns.change.noise)
        if settings.explain and not solutions:
            settings.explain(str(control.plan))
        if control.plan.side_by_side_sweeps and not solutions:
            head_start = HeadStart(_problems(data, columns, settings, factors), hinges, control)
        if head_start:
            solution = head_start.solve(problem, control, outputs)
        else:
            solution = solve_linear(problem, control, W, duals)
        solutions.append(replace(solution, W=columns.keep(solution.W, outputs)))
    model = columns.model_of()

    history: dict[str, Any] = {"solutions": solutions, "C": settings.C}
    for key, idle in ("n_iter", 0), ("converged", True), ("objective", 0.0):
        found = np.array([x for each in solutions for x in getattr(each, key)], type(idle))
        history[key] = found if columns.varied is None else np.full(columns.shape[0], idle)
        if columns.varied is not None:
            history[key][columns.varied] = found
    history["objective"] /= 1 + halved
    name = "LinearSVR" if settings.loss in REGRESSION_LOSSES else "LinearSVC"
    name = {"logistic": "LogisticRegression", "one_class": "OneClassSVM"}.get(settings.loss, name)
    steps = history["n_iter"]
    details = {
        "n_iter": steps.astype(np.int32) if settings.loss == "logistic" else int(steps.max())
    }
    return data.fitted(name, model, details, history=history, multinomial=settings.multinomial)


class _SolvedColumns:
    """X and y as the solver has them.

    X is without empty columns if those are most, and after a `change`. Of several labels, y has
    only the `varied` ones; the rest have no weights, and an intercept that gives their one answer.
    """

    def __init__(
        self, data: TrainingData, settings: LinearSettings, weight: np.ndarray | None
    ) -> None:
        self.rows, self.used, backend = data.X, None, data.backend
        self.y, self.varied = data.y, None
        self.bias = 1.0 if settings.loss == "one_class" else settings.bias
        n_outputs = data.n_heads or (data.n_classes if data.n_classes > 2 else 1)
        self.shape = n_outputs, data.X.shape[1]  # of the model
        if data.is_multilabel and data.y is not None:
            counted = True if weight is None else weight.reshape(data.n_rows, -1) > 0
            has, lacks = (data.y & counted).any(axis=0), (~data.y & counted).any(axis=0)
            if not (has & lacks).all():
                self.varied, self.y = np.flatnonzero(has & lacks), data.y[:, has & lacks]
                size = CERTAIN_ODDS if settings.loss == "logistic" else 1.0
                self.constants = np.where(has, size, -size) * (has != lacks)
        self.n_solved = n_outputs if self.varied is None else len(self.varied)
        if data.X.gathered:
            if is_mostly_empty(data.X.whole()):
                X, self.used = without_empty_columns(data.X.whole())  # their weights are zero
                self.rows = InputMatrix(X, backend=backend)
            n_bytes = (
                BYTES_PER_WEIGHT * self.shape[1] + BYTES_PER_SOLVED_WEIGHT * self.rows.shape[1]
            )
            what = f"A model of {math.prod(self.shape):,} weights"
            remedy = "Number the features without gaps, or hash to fewer."
            require_memory(backend, self.shape[0] * n_bytes, what, remedy)
        self.change = ColumnChange()
        if settings.multinomial:
            self.change = column_change(self.rows, settings.bias, settings.penalty)

    def weights_of(self, model: Any, design: Design, outputs: slice) -> Array:
        """The solver's weights for some of its outputs, with the values of a linear model."""
        coef, intercept = to_numpy(model.weights).T, to_numpy(model.intercept)
        if coef.shape != self.shape:
            raise ValueError(
                "warm_start needs the same classes and features as before: coef_ has the shape "
                f"{coef.shape}, and this fit needs {self.shape}. Set warm_start=False."
            )
        own = outputs if self.varied is None else self.varied[outputs]
        # A label that was constant has an intercept too large to start from.
        coef, intercept = coef[own], intercept[own] * (np.abs(intercept[own]) != CERTAIN_ODDS)
        coef = coef if self.used is None else coef[:, to_numpy(self.used)]
        W = np.zeros((len(coef), design.width))
        W[:, : coef.shape[1]] = coef
        if design.bias:
            W[:, -1] = intercept / design.bias
        return design.backend.asarray(self.change.to_changed(W, design.bias))

    @cached_property
    def _solved(self) -> Array:
        """A column for each output, as in the model. Constant labels all take a last one."""
        backend = self.rows.backend
        count = self.n_solved + (self.varied is not None)
        shape = self.rows.shape[1] + bool(self.bias), count
        return backend.xp.zeros(shape, dtype=backend.xp.float64, device=backend.device)

    def keep(self, W: Array, outputs: slice) -> Array:
        """Store a batch's weights for the model, and return a view of them there."""
        self._solved[:, outputs] = W.T
        return self._solved[:, outputs].T

    def model_of(self) -> LinearModel:
        backend, n_features = self.rows.backend, self.rows.shape[1]
        xp = backend.xp
        if self.varied is not None:
            source = np.full(self.shape[0], len(self.varied))
            source[self.varied] = np.arange(len(self.varied))
        W = self.change.from_changed(self._solved.T, self.bias, backend)
        W = W if self.varied is None else xp.take(W, backend.asarray(source), axis=0)
        coef, intercept = W[:, :n_features], self.bias * xp.sum(W[:, n_features:], axis=1)
        if self.varied is not None:
            intercept = intercept + backend.asarray(self.constants)
        if self.used is not None:
            solved, coef = coef, xp.zeros(self.shape, dtype=xp.float64, device=backend.device)
            coef[:, self.used] = solved[:, : self.used.size]
        return LinearModel(
            np.ascontiguousarray(coef.T) if type(coef) is np.ndarray else coef.T, intercept
        )


def _problems(
    data: TrainingData,
    columns: _SolvedColumns,
    settings: LinearSettings,
    factors: np.ndarray | None,
) -> Iterator[LinearProblem]:
    rows: Any = columns.rows
    if not columns.n_solved:
        return
    if columns.varied is not None and factors is not None:
        factors = factors[columns.varied]
    shared = (
        replace(settings, progress=None, explain=None),
        data.n_classes,
        factors,
        columns.change,
    )
    if not rows.gathered:
        blocks = rows.distribute(_block_loss, shared, [columns.y, data.weight])
        design = IdentityDesign(rows.backend, rows.shape[1], settings.bias)
        no_rows = np.empty((columns.n_solved, 0))
        local = named_loss(design, settings, no_rows, no_rows)
        early = sends_hessian_early(local.count, len(no_rows) * design.width)
        yield problem_of(SummedLoss(design, no_rows, no_rows, blocks.total, local, early), settings)
    elif settings.loss == "one_class":
        design = rows.backend.linear(rows.whole(), 1.0)
        yield one_class_problem(design, _row_weights(rows, data.weight), settings.nu)
    else:
        if settings.multinomial and not settings.multilabel:
            n_bytes = BYTES_PER_PROBABILITY * columns.shape[0] * data.n_rows
            what = f"A fit of {data.n_classes:,} classes to {data.n_rows:,} rows"
            require_memory(rows.backend, n_bytes, what, "Use a Dask array, or solver='liblinear'.")
        for loss in _losses(rows, shared, columns.y, data.weight):
            yield problem_of(loss, settings)


def _losses(rows: InputMatrix, shared: tuple[Any, ...], y: Any, weight: Any) -> Iterator[Any]:
    settings, n_classes, factors, change = shared
    design = change.applied(rows.backend.linear(rows.whole(), settings.bias))
    return batch_losses(design, y, settings, n_classes, _row_weights(rows, weight), factors)


def _block_loss(rows: InputMatrix, first_row: int, *rest: Any) -> BlockLoss:
    return BlockLoss(list(_losses(rows, *rest)))


def _row_weights(rows: Any, weight: np.ndarray | None) -> np.ndarray:
    return np.ones(rows.shape[0]) if weight is None else weight.astype(float, copy=False)


def _control(
    problem: LinearProblem, settings: LinearSettings, total_weight: float, warm: bool, hinges: int
) -> LinearControl:
    plan = plan_linear(problem.shape, problem.design.costs, settings.dual, warm, hinges)
    return LinearControl(
        replace(plan, **settings.plan_changes),
        settings.tol,
        settings.max_iter,
        settings.dual,
        settings.seed,
        settings.progress,
        # scikit-learn minimises the mean loss, and the penalty over C times the total weight.
        settings.tol * settings.C * total_weight if settings.multinomial else None,
    )


def smallest_c(
    X: Matrix, y: Array, backend: Backend, settings: LinearSettings, *, n_classes: int
) -> float:
    """The C up to which an L1-penalised model is all zeros; infinite if it always is."""
    steepest = 0.0
    X = without_empty_columns(X)[0] if is_mostly_empty(X) else X
    design = backend.linear(X, settings.bias)
    for loss in batch_losses(design, to_numpy(y), settings, n_classes, _row_weights(X, None), None):
        gradient = design.backward(loss.at(design.zeros(loss.count, design.n_rows)).duals)
        steepest = max(steepest, float(design.xp.max(design.xp.abs(gradient))))
    return settings.C / steepest if steepest else math.inf


def support_counts(data: TrainingData, settings: LinearSettings, fitted: FittedModel) -> np.ndarray:
    """How many dual variables of each problem are not zero."""
    if not settings.loss.startswith("squared"):
        duals = (to_numpy(batch.duals) for batch in fitted.history["solutions"])
        counts = np.concatenate([np.count_nonzero(each, axis=1) for each in duals])
        # Crammer and Singer have a variable for each class; two classes are solved as one.
        both = 2 if data.n_classes == 2 else 1
        return counts.sum(keepdims=True) * both if settings.loss == "crammer_singer" else counts
    # Newton's method keeps no duals. Under a squared loss, they belong to the rows with a loss.
    assert data.y is not None
    values = to_numpy(data.X.map(fitted.model.values, fitted.width_per_row))
    if not data.n_classes:
        return np.count_nonzero(np.abs(values - data.y[:, None]) > settings.epsilon, axis=0)
    own = data.y[:, None] == np.arange(data.n_classes)[-values.shape[1] :]
    return np.count_nonzero(np.where(own, values, -values) < 1, axis=0)


def linear_folds(
    data: TrainingData, trains: Sequence[np.ndarray], candidates: Sequence[LinearSettings]
) -> FoldFits:
    """Candidates differ in C alone. Each starts from the one with the next smaller C."""

    def fit_path(_: int, part: TrainingData) -> Iterator[tuple[int, FittedModel]]:
        fitted = None
        for index, settings in sorted(enumerate(candidates), key=lambda item: item[1].C):
            yield index, (fitted := train_linear(part, settings, fitted))

    return fold_by_fold(map(data.take, trains), fit_path)
