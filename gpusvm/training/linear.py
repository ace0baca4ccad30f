"""Training for everything that LIBLINEAR solves."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..backends import require_memory, to_numpy
from ..backends.csr import is_mostly_empty, without_empty_columns
from ..backends.linear import Design
from ..backends.protocol import Array, Backend, Matrix
from ..inputs.matrix import InputMatrix
from ..solvers.linear import Control, Problem, Solution, solve_linear, solve_one_class
from ..solvers.linear.losses import CrammerSinger, Logistic, Loss, Piecewise
from ..solvers.linear.spread import Part, solve_spread

REGRESSION_LOSSES = ("epsilon_insensitive", "squared_epsilon_insensitive")
L1_LOSSES = ("squared_hinge", "logistic")
SMOOTH_LOSSES = ("logistic", "squared_hinge", "squared_epsilon_insensitive")
LOSSES = ("hinge", *L1_LOSSES, "crammer_singer", *REGRESSION_LOSSES, "one_class")
# Lower bounds: an estimator keeps a few copies of each weight, and a solver a few more.
BYTES_PER_WEIGHT, BYTES_PER_SOLVED_WEIGHT = 32, 16


@dataclass(frozen=True)
class LinearSettings:
    """An objective, ``penalty(w) + C * sum(weight * loss)``, and how far to minimise it."""

    loss: str
    penalty: str = "l2"
    dual: bool | None = None  # begin with dual coordinate descent; None leaves it to the solver
    C: float = 1.0
    epsilon: float = 0.0  # regression only
    nu: float = 0.5  # one-class only, which ignores C and the bias
    tol: float = 1e-4
    max_iter: int = 1000
    bias: float = 0.0  # the value of a constant extra feature; zero for none
    penalize_bias: bool = True
    seed: int = 0
    progress: Callable[[float], None] | None = None  # called with the objective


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


@dataclass(frozen=True)
class LinearFit:
    """Decision values are ``X @ coef.T + intercept``, in float64 on the backend.

    Two classes have one column, positive for the second, except under Crammer and Singer's loss.
    The host arrays have one entry for each problem solved.
    """

    coef: Array
    intercept: Array
    objective: np.ndarray
    n_iter: np.ndarray
    converged: np.ndarray
    C: float
    batches: tuple[Solution, ...]  # for a warm start


def train_linear(
    X: Matrix,
    y: Array | None,
    backend: Backend,
    settings: LinearSettings,
    *,
    n_classes: int = 0,
    weight: Array | None = None,
    class_weight: np.ndarray | None = None,
    start: LinearFit | None = None,
) -> LinearFit:
    """Fit class indices, regression targets or, for the one-class loss, no y at all.

    As in LIBLINEAR, a class's weight in a one-vs-rest problem applies only where it is the one.
    `start` is a fit of the same rows with another C.
    """
    xp, solutions = backend.xp, []
    if settings.loss == "crammer_singer" and n_classes == 2:
        # The two weight vectors are opposite, and their difference solves a hinge problem.
        hinge = replace(settings, loss="hinge", penalty="l2", C=2 * settings.C)
        rows: dict[str, Any] = {"n_classes": 2, "weight": weight, "class_weight": class_weight}
        fit = train_linear(X, y, backend, hinge, start=start, **rows)
        coef, intercept = (xp.concat([-each, each]) / 2 for each in (fit.coef, fit.intercept))
        return replace(fit, coef=coef, intercept=intercept, objective=fit.objective / 2)
    n_features, used = X.shape[1], None
    if is_mostly_empty(X):
        X, used = without_empty_columns(X)  # their weights are zero
    n_columns = n_classes if n_classes > 2 else 1
    n_bytes = n_columns * (BYTES_PER_WEIGHT * n_features + BYTES_PER_SOLVED_WEIGHT * X.shape[1])
    what = f"A model of {n_columns * n_features:,} weights"
    require_memory(backend, n_bytes, what, "Number the features without gaps, or hash to fewer.")
    control = _control(settings)
    if settings.loss == "one_class":
        design = backend.linear(X, 1.0)
        solutions.append(solve_one_class(design, _row_weights(X, weight), settings.nu, control))
    else:
        for problem in _problems(X, y, backend, settings, n_classes, weight, class_weight):
            design, W, duals = problem.design, None, None
            if start is not None:
                W, duals = start.batches[len(solutions)].W, start.batches[len(solutions)].duals
                duals = None if duals is None else duals * min(1.0, settings.C / start.C)
            solutions.append(solve_linear(problem, control, W, duals))
    fit = _joined(solutions, X.shape[1], design.bias, settings, xp)
    if used is None:
        return fit
    coef = design.zeros(n_columns, n_features)
    coef[:, used] = fit.coef[:, : used.size]
    return replace(fit, coef=coef)


def train_spread(
    rows: Any,
    y: np.ndarray,
    settings: LinearSettings,
    *,
    n_classes: int = 0,
    weight: np.ndarray | None = None,
    class_weight: np.ndarray | None = None,
) -> LinearFit:
    """As `train_linear`, on a `DaskMatrix`, for `SMOOTH_LOSSES` with every weight penalised."""
    shared = replace(settings, progress=None), n_classes, class_weight
    parts, n_features = rows.spread(_part, shared, [y, weight]), rows.shape[1]
    shape, regression = (n_classes if n_classes > 2 else 1, n_features), not n_classes
    solution = solve_spread(
        parts, shape, settings.bias, regression, rows.backend, _control(settings)
    )
    return _joined([solution], n_features, settings.bias, settings, np)


def _part(
    rows: InputMatrix, first_row: int, shared: tuple[Any, ...], y: Array, weight: Array
) -> Part:
    settings, n_classes, class_weight = shared
    arguments = rows.whole(), y, rows.backend, settings, n_classes, weight, class_weight
    return Part(list(_problems(*arguments)))


def _control(settings: LinearSettings) -> Control:
    return Control(settings.tol, settings.max_iter, settings.dual, settings.seed, settings.progress)


def _joined(
    solutions: list[Solution], n_features: int, bias: float, settings: LinearSettings, xp: Any
) -> LinearFit:
    W = xp.concat([each.W for each in solutions])
    return LinearFit(
        W[:, :n_features],
        bias * xp.sum(W[:, n_features:], axis=1),
        np.concatenate([each.objective for each in solutions]),
        np.concatenate([each.n_iter for each in solutions]),
        np.concatenate([each.converged for each in solutions]),
        settings.C,
        tuple(solutions),
    )


def smallest_c(
    X: Matrix, y: Array, backend: Backend, settings: LinearSettings, *, n_classes: int
) -> float:
    """The C up to which an L1-penalised model is all zeros; infinite if it always is."""
    steepest = 0.0
    X = without_empty_columns(X)[0] if is_mostly_empty(X) else X
    for problem in _problems(X, y, backend, settings, n_classes, None, None):
        design = problem.design
        gradient = design.backward(problem.loss.at(design.zeros(problem.count, design.n_rows)).pull)
        steepest = max(steepest, float(design.xp.max(design.xp.abs(gradient))))
    return settings.C / steepest if steepest else math.inf


def _row_weights(X: Matrix, weight: Array | None) -> np.ndarray:
    return np.ones(X.shape[0]) if weight is None else to_numpy(weight).astype(float, copy=False)


def _problems(
    X: Matrix,
    y: Array | None,
    backend: Backend,
    settings: LinearSettings,
    n_classes: int,
    weight: Array | None,
    class_weight: np.ndarray | None,
) -> Iterator[Problem]:
    """The batches that make up one model."""
    name, l1 = settings.loss, settings.penalty == "l1"
    if name not in (L1_LOSSES if l1 else LOSSES) or settings.penalty not in ("l1", "l2"):
        raise ValueError(
            f"There is no solver for penalty={settings.penalty!r} with loss={name!r}. "
            f"The L2 penalty takes {LOSSES}, and the L1 penalty {L1_LOSSES}."
        )
    design = backend.linear(X, settings.bias)
    free_bias = bool(settings.bias) and not settings.penalize_bias
    costs, labels = settings.C * _row_weights(X, weight), to_numpy(y)
    for target, cost in _targets_and_costs(design, name, labels, n_classes, costs, class_weight):
        target, cost = (backend.asarray(each, np.float64) for each in (target, cost))
        yield Problem(_loss(design, settings, target, cost), l1, free_bias)


def _targets_and_costs(
    design: Design,
    name: str,
    y: np.ndarray,
    n_classes: int,
    costs: np.ndarray,
    class_weight: np.ndarray | None,
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    if name in REGRESSION_LOSSES:
        yield np.ascontiguousarray(y)[None], costs[None]
        return
    weighted = costs if class_weight is None else costs * class_weight[y]
    if name == "crammer_singer":
        yield y == np.arange(n_classes)[:, None], weighted[None]
    elif n_classes == 2:
        yield 2.0 * y[None] - 1, weighted[None]
    else:
        batches = math.ceil(n_classes * max(design.n_rows, design.width) / design.batch_entries)
        # Two problems at least, so that coordinate descent has work for a second thread.
        for classes in np.array_split(np.arange(n_classes), max(1, min(batches, n_classes // 2))):
            own = y == classes[:, None]
            yield 2.0 * own - 1, np.where(own, weighted, costs)


def _loss(design: Design, settings: LinearSettings, target: Array, cost: Array) -> Loss:
    name = settings.loss
    if name == "logistic":
        return Logistic(design, target, cost)
    if name == "crammer_singer":
        return CrammerSinger(design, target, cost)
    sigma, bound = (2.0, 1e300) if name.startswith("squared") else (math.inf, 1.0)
    if name in REGRESSION_LOSSES:
        return Piecewise(design, target, cost, bound, sigma, settings.epsilon, True)
    return Piecewise(design, target, cost, bound, sigma)
