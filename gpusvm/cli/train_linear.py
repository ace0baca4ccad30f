"""``gpusvm train-linear``: LIBLINEAR's train."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ..formats.liblinear import SOLVERS, liblinear_model
from ..formats.models import FORMATS
from ..inputs.arrays import to_numpy
from ..models.arrays import is_sparse
from ..models.fitted import RULES, FittedModel
from ..training.cross_validation import fold_by_fold
from ..training.data import TrainingData
from ..training.linear import LIBLINEAR_SOLVERS, LinearSettings, support_counts, train_linear
from . import options as read
from .job import Folds, Job
from .options import Options, Parser, UsageError, model_path, printer, warn
from .scores import RunningScores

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
    option = parser.option
    option("-s", "type", read.code(BY_CODE), None, SOLVER_HELP)
    option("-c", "cost", read.POSITIVE, None, "C (default 1); with -C, the smallest tried")
    text = "half-width of the tube (default 0.1)"
    option("-p", "epsilon", read.NON_NEGATIVE, None, text, lambda o: o.type in (11, 12, 13))
    option("-n", "nu", read.FRACTION, 0.5, "nu of the one-class solver", lambda o: o.type == 21)
    option("-e", "tolerance", read.POSITIVE, None, TOLERANCE_HELP)
    option("-B", "bias", read.FINITE, -1.0, "value of an added constant feature, unless negative")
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


class LinearJob(Job):
    def __init__(self, options: Options, solver: int) -> None:
        self.solver = BY_CODE[solver]
        super().__init__(options, RULES[self.solver.estimator])
        defaults = LIBLINEAR_SOLVERS[solver]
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

    def check(self, fitted: FittedModel) -> None:
        if not fitted.history["converged"].all():
            warn("reaching max number of iterations; scale the data, lower -c or raise -e")

    def as_in_file(self, fitted: FittedModel) -> FittedModel:
        model: Any = fitted.model
        weights, intercept = to_numpy(model.weights), to_numpy(model.intercept)
        if self.settings.loss == "crammer_singer" and self.data.n_classes == 2:
            weights, intercept = weights / 2, intercept / 2  # one of two opposite vectors
        weights, bias = np.ascontiguousarray(weights), self.options.bias
        return liblinear_model(self.solver, weights, intercept, bias, self.data.classes, self.order)

    def cross_validate(
        self, folds: Folds, settings: LinearSettings, earlier: dict[int, FittedModel]
    ) -> RunningScores:
        """Each fold begins from its entry in `earlier`, and leaves its model there."""

        def fit(fold: int, part: TrainingData) -> Iterator[tuple[int, FittedModel]]:
            earlier[fold] = train_linear(part, settings, earlier.get(fold))
            yield 0, earlier[fold]

        fits = fold_by_fold(map(self.data.take, folds[0]), fit)
        ((_, predicted),) = self.predictions(fits, folds)
        return RunningScores(self.regression).add(predicted, self.true)


def run(options: Options) -> None:
    solver = _solver_code(options)
    path = None if options.folds or options.search else model_path(options)
    job = LinearJob(options, solver)
    with job.backend.activated():
        if path is None:
            folds = job.split(options.folds or 5)
            if options.search:
                _search(job, folds)
            else:
                job.cross_validate(folds, job.settings, {}).print_cross_validation()
            return
        job.check(trained := train_linear(job.data, job.settings))
        fitted = job.as_in_file(trained)
        if not options.quiet:
            printer(options, options.model_file)("\n".join(_report(job, trained, fitted)))
    parameters = fitted.parameters | {"tol": job.settings.tol}
    parameters |= {"nu": options.nu} if solver == 21 else {"C": job.settings.C}
    parameters |= {"epsilon": job.settings.epsilon} if job.regression else {}
    fitted = replace(fitted, parameters=parameters, first_index=job.first_index)
    job.write(fitted, path)


def _report(job: LinearJob, trained: FittedModel, fitted: FittedModel) -> Iterator[str]:
    """LIBLINEAR's closing lines for each problem, in its order of classes and with its signs."""
    model: Any = fitted.model
    history = trained.history
    solver, has_bias = job.solver.code, job.options.bias >= 0
    has_counts = solver in DUALS and solver != 7
    counts = support_counts(job.data, job.settings, trained) if has_counts else None
    for problem in job.order if len(history["n_iter"]) > 1 else [0]:  # type: ignore[union-attr]
        yield f"optimization finished, #iter = {history['n_iter'][problem]}"
        # A dual problem's minimum is the negative of the primal one's.
        objective = history["objective"][problem]
        yield f"Objective value = {-objective if solver in DUALS else objective:f}"
        if job.settings.penalty == "l1":
            weights = np.append(model.weights[:, problem], [model.intercept[problem]] * has_bias)
            yield f"#nonzeros/#features = {np.count_nonzero(weights)}/{len(weights)}"
        if counts is not None:
            yield f"nSV = {counts[problem]}"
    if solver == 21:
        yield f"rho = {-model.intercept[0]:f}"


def _smallest_useful_c(job: LinearJob, epsilon: float) -> float:
    """Below this the model is too near zero to predict (Chu et al., 2015; Hsia and Lin, 2020)."""
    X, y = job.X, job.true
    squares = X.multiply(X) if is_sparse(X) else np.square(X, dtype=np.float64)
    radius2 = float(squares.sum(axis=1).max()) + job.settings.bias**2
    if job.regression:
        loss = float(np.square(np.maximum(np.abs(y) - epsilon, 0)).sum())
        inverse = 800 * float(np.abs(y).sum()) ** 2 * radius2 / loss if loss else 0.0
    else:
        inverse = len(y) * radius2 * (1 if job.settings.loss == "logistic" else 2)
    if not math.isfinite(inverse):
        raise ValueError("the data is too large to search; scale it")
    return 2.0 ** math.floor(-math.log2(inverse)) if inverse else math.inf


def _doubling_c(
    job: LinearJob, folds: Folds, epsilon: float
) -> Iterator[tuple[float, RunningScores]]:
    """Doubles C until the folds' weights have stood still five times in a row."""
    largest, still = MAX_C[job.solver.code], 0
    C = min(job.options.cost or _smallest_useful_c(job, epsilon), largest)
    starts: dict[int, FittedModel] = {}
    before = None
    while largest >= C:
        yield C, job.cross_validate(folds, replace(job.settings, C=C, epsilon=epsilon), starts)
        weights = np.stack([to_numpy(each.model.weights) for each in starts.values()])  # type: ignore[union-attr]
        still = still + 1 if before is None or np.abs(weights - before).max() <= 1e-15 else 0
        if still == 5:
            return
        before, C = weights, 2 * C
    printer(job.options)("WARNING: maximum C reached.")


def _search(job: LinearJob, folds: Folds) -> None:
    print(f"Doing parameter search with {len(folds[0])}-fold cross validation.")
    say, results = printer(job.options), []
    if not job.regression:
        for C, scores in _doubling_c(job, folds, 0.0):
            say(f"log2c={math.log2(C):7.2f}\trate={scores.accuracy:g}")
            results.append((scores.accuracy, C))
        accuracy, C = max(results, key=lambda result: result[0])
        print(f"Best C = {C:g}  CV accuracy = {accuracy:g}%")
        return
    errors = []
    for p in np.unique(np.arange(P_STEPS) * np.abs(job.true).max() / P_STEPS)[::-1].tolist():
        if p <= (job.options.epsilon or math.inf):
            for C, scores in _doubling_c(job, folds, p):
                error = scores.mean_squared_error
                say(f"log2c={math.log2(C):7.2f}\tp={p:7.2f}\tMean squared error={error:g}")
                errors.append((error, C, p))
    error, C, p = min(errors, key=lambda result: result[0])
    print(f"Best C = {C:g} Best p = {p:g}  CV MSE = {error:g}")
