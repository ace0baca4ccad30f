"""``gpusvm train-linear``: LIBLINEAR's train."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ..backends import select_backend, using
from ..formats.liblinear import SOLVERS, linear_predictor
from ..formats.models import FORMATS, write_model
from ..inputs.matrix import InputMatrix
from ..models.arrays import is_sparse, take_rows
from ..models.fitted import RULES, FittedModel
from ..training.held_out import draw_folds, host_values
from ..training.linear import LIBLINEAR_SOLVERS, LinearFit, LinearSettings, train_linear
from .data import Tally, predictions, read_training_set
from .options import (
    FINITE,
    FRACTION,
    NON_NEGATIVE,
    POSITIVE,
    Options,
    Parser,
    UsageError,
    code,
    model_path,
    printer,
    warn,
)

BY_CODE = {solver.code: solver for solver in SOLVERS.values()}
SOLVER_HELP = """solver (default 1)
  classification, L2 penalty:
    0, 7 logistic   1, 2 squared hinge   3 hinge   4 Crammer-Singer
  classification, L1 penalty:  5 squared hinge   6 logistic
  regression:  11, 12 squared epsilon-insensitive   13 epsilon-insensitive
  outliers:  21 one-class"""
TOLERANCE_HELP = """when to stop, by LIBLINEAR's criterion
  (default 0.01 for -s 0, 2, 5, 6 and 21; 0.0001 for 11; otherwise 0.1)"""
# LIBLINEAR's search: the largest C, and the values of p between 0 and the largest target.
MAX_C = {0: 2.0**10, 2: 2.0**10, 11: 2.0**20}
P_STEPS = 20
DUALS = (1, 3, 4, 7, 12, 13, 21)


def add_options(parser: Parser) -> None:
    parser.option("-s", "type", code(BY_CODE), None, SOLVER_HELP)
    parser.option("-c", "cost", POSITIVE, None, "C (default 1); with -C, the smallest tried")
    parser.option("-p", "epsilon", NON_NEGATIVE, None, "half-width of the tube (default 0.1)")
    parser.option("-n", "nu", FRACTION, 0.5, "nu of the one-class solver")
    parser.option("-e", "tolerance", POSITIVE, None, TOLERANCE_HELP)
    parser.option("-B", "bias", FINITE, -1.0, "value of an added constant feature, unless negative")
    parser.switch("-R", "free_bias", "do not penalise the bias; needs -B 1 and -s 0, 2, 5, 6 or 11")
    parser.switch("-C", "search", "search C for -s 0 and 2, or C and p for -s 11")
    parser.add_training()
    parser.add_model_output(("liblinear", *(name for name in FORMATS if name[:3] != "lib")))


def _solver_code(options: Options) -> int:
    if options.type is None and options.search:
        print("Solver not specified. Using -s 2", file=sys.stderr)
    solver = (2 if options.search else 1) if options.type is None else options.type
    if options.search and solver not in MAX_C:
        raise UsageError("the parameter search -C is only available for -s 0, 2 and 11")
    if options.free_bias and (options.bias != 1 or solver not in (0, 2, 5, 6, 11)):
        raise UsageError("-R needs -B 1 and one of -s 0, 2, 5, 6 and 11")
    if solver == 21 and options.bias >= 0:
        raise UsageError("the one-class solver -s 21 takes no -B")
    return solver


class LinearJob:
    def __init__(self, options: Options, solver: int) -> None:
        self.options, self.solver = options, BY_CODE[solver]
        rule, defaults = RULES[self.solver.estimator], LIBLINEAR_SOLVERS[solver]
        self.regression, self.backend = rule == "regression", select_backend(options.device, None)
        self.data = data = read_training_set(options, rule == "one-vs-rest")
        self.X = InputMatrix(data.X, options.device, training=True).whole()
        self.settings = replace(
            defaults,
            C=options.cost or 1.0,
            epsilon=defaults.epsilon if options.epsilon is None else options.epsilon,
            nu=options.nu,
            tol=options.tolerance or defaults.tol,
            bias=max(options.bias, 0.0),
            penalize_bias=not options.free_bias,
            seed=options.seed,
        )

    def fit(
        self, settings: LinearSettings, rows: np.ndarray | None, start: LinearFit | None = None
    ) -> LinearFit:
        data, backend = self.data, self.backend
        X, y = (
            (self.X, data.y) if rows is None else (take_rows(self.X, rows, backend), data.y[rows])
        )
        fit = train_linear(
            X,
            None if settings.loss == "one_class" else backend.asarray(y),
            backend,
            settings,
            n_classes=data.n_classes,
            class_weight=data.class_weight,
            start=start,
        )
        if not fit.converged.all():
            warn("reaching max number of iterations; scale the data, lower -c or raise -e")
        return fit

    def predictor(self, fit: LinearFit) -> FittedModel:
        data = self.data
        coef, intercept = (self.backend.to_host(each) for each in (fit.coef, fit.intercept))
        if data.n_classes == 2:
            coef, intercept = coef[-1:], intercept[-1:]
        weights, bias = np.ascontiguousarray(coef.T), self.options.bias
        return linear_predictor(self.solver, weights, intercept, bias, data.classes, data.order)

    def cross_validate(
        self, folds: np.ndarray, settings: LinearSettings, starts: dict[int, LinearFit]
    ) -> Tally:
        """Each fold begins from its entry in `starts`, and leaves its fit there."""
        predicted = np.empty(len(folds))
        for fold in range(folds.max() + 1):
            starts[fold] = self.fit(settings, np.flatnonzero(folds != fold), starts.get(fold))
            predictor, rows = self.predictor(starts[fold]), np.flatnonzero(folds == fold)
            values = host_values(predictor.model, self.X, self.backend, rows)
            predicted[rows] = predictions(predictor, values)
        return Tally().add(predicted, self.data.true)


def run(options: Options) -> None:
    solver = _solver_code(options)
    path = None if options.folds or options.search else model_path(options)
    job = LinearJob(options, solver)
    with using(job.backend):
        if path is None:
            folds = draw_folds(len(job.data.y), options.folds or 5, options.seed, job.data.codes)
            if options.search:
                _search(job, folds)
            else:
                job.cross_validate(folds, job.settings, {}).print_cross_validation(job.regression)
            return
        fit = job.fit(job.settings, None)
        predictor = job.predictor(fit)
        if not options.quiet:
            printer(options, options.model_file)("\n".join(_report(job, fit, predictor)))
    first_index = job.data.first_index
    if first_index == 0 and options.format == "liblinear":
        first_index = 1
        warn("the data has index 0 and the model's indices start at 1: predict with --zero-based")
    parameters = predictor.parameters | {"tol": job.settings.tol}
    parameters |= {"nu": options.nu} if solver == 21 else {"C": job.settings.C}
    parameters |= {"epsilon": job.settings.epsilon} if job.regression else {}
    predictor = replace(predictor, parameters=parameters, first_index=first_index)
    write_model(predictor, path, options.format)


def _report(job: LinearJob, fit: LinearFit, predictor: FittedModel) -> Iterator[str]:
    """LIBLINEAR's closing lines for each problem, in its order of classes and with its signs."""
    model: Any = predictor.model
    solver, has_bias = job.solver.code, job.options.bias >= 0
    counts = _support_counts(job, fit, predictor) if solver in DUALS and solver != 7 else None
    for problem in job.data.order if len(fit.n_iter) > 1 else [0]:  # type: ignore[union-attr]
        yield f"optimization finished, #iter = {fit.n_iter[problem]}"
        # A dual problem's minimum is the negative of the primal one's.
        yield f"Objective value = {fit.objective[problem] * (-1 if solver in DUALS else 1):f}"
        if job.settings.penalty == "l1":
            weights = np.append(model.weights[:, problem], [model.intercept[problem]] * has_bias)
            yield f"#nonzeros/#features = {np.count_nonzero(weights)}/{len(weights)}"
        if counts is not None:
            yield f"nSV = {counts[problem]}"
    if solver == 21:
        yield f"rho = {-model.intercept[0]:f}"


def _support_counts(job: LinearJob, fit: LinearFit, predictor: FittedModel) -> np.ndarray:
    """How many dual variables of each problem are not zero."""
    data, loss = job.data, job.settings.loss
    if not loss.startswith("squared"):
        duals = (job.backend.to_host(batch.duals) for batch in fit.batches)
        counts = np.concatenate([np.count_nonzero(each, axis=1) for each in duals])
        # Crammer and Singer have a variable for each class; two classes are solved as one.
        both = 2 if data.n_classes == 2 else 1
        return counts.sum(keepdims=True) * both if loss == "crammer_singer" else counts
    # Newton's method keeps no duals. Under a squared loss, they belong to the rows with a loss.
    values = host_values(predictor.model, job.X, job.backend)
    if job.regression:
        return np.count_nonzero(np.abs(values - data.y[:, None]) > job.settings.epsilon, axis=0)
    own = data.y[:, None] == np.arange(data.n_classes)[-values.shape[1] :]
    return np.count_nonzero(np.where(own, values, -values) < 1, axis=0)


def _smallest_useful_c(job: LinearJob, epsilon: float) -> float:
    """Below this the model is too near zero to predict (Chu et al., 2015; Hsia and Lin, 2020)."""
    X, y = job.data.X, job.data.y
    squares = X.multiply(X) if is_sparse(X) else X * X
    radius2 = float(squares.sum(axis=1).max()) + job.settings.bias**2
    if job.regression:
        loss = float(np.square(np.maximum(np.abs(y) - epsilon, 0)).sum())
        inverse = 800 * float(np.abs(y).sum()) ** 2 * radius2 / loss if loss else 0.0
    else:
        inverse = len(y) * radius2 * (1 if job.settings.loss == "logistic" else 2)
    if not math.isfinite(inverse):
        raise ValueError("the data is too large to search; scale it")
    return 2.0 ** math.floor(-math.log2(inverse)) if inverse else math.inf


def _doubling_c(job: LinearJob, folds: np.ndarray, epsilon: float) -> Iterator[tuple[float, Tally]]:
    """Doubles C until the folds' weights have stood still five times in a row."""
    largest, still = MAX_C[job.solver.code], 0
    C = min(job.options.cost or _smallest_useful_c(job, epsilon), largest)
    starts: dict[int, LinearFit] = {}
    before = None
    while largest >= C:
        yield C, job.cross_validate(folds, replace(job.settings, C=C, epsilon=epsilon), starts)
        weights = np.stack([job.backend.to_host(fit.coef) for fit in starts.values()])
        still = still + 1 if before is None or np.abs(weights - before).max() <= 1e-15 else 0
        if still == 5:
            return
        before, C = weights, 2 * C
    printer(job.options)("WARNING: maximum C reached.")


def _search(job: LinearJob, folds: np.ndarray) -> None:
    print(f"Doing parameter search with {folds.max() + 1}-fold cross validation.")
    say, results = printer(job.options), []
    if not job.regression:
        for C, tally in _doubling_c(job, folds, 0.0):
            say(f"log2c={math.log2(C):7.2f}\trate={tally.accuracy:g}")
            results.append((tally.accuracy, C))
        accuracy, C = max(results, key=lambda result: result[0])
        print(f"Best C = {C:g}  CV accuracy = {accuracy:g}%")
        return
    errors = []
    for p in np.unique(np.arange(P_STEPS) * np.abs(job.data.y).max() / P_STEPS)[::-1].tolist():
        if p <= (job.options.epsilon or math.inf):
            for C, tally in _doubling_c(job, folds, p):
                error = tally.mean_squared_error
                say(f"log2c={math.log2(C):7.2f}\tp={p:7.2f}\tMean squared error={error:g}")
                errors.append((error, C, p))
    error, C, p = min(errors, key=lambda result: result[0])
    print(f"Best C = {C:g} Best p = {p:g}  CV MSE = {error:g}")
