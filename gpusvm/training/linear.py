"""Training for everything that LIBLINEAR solves."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..backends import require_memory
from ..backends.csr import is_mostly_empty, without_empty_columns
from ..backends.linear import Design
from ..backends.protocol import Array, Backend, Matrix
from ..inputs.arrays import to_numpy
from ..inputs.matrix import InputMatrix
from ..solvers.linear import (
    LinearControl,
    LinearProblem,
    LinearSolution,
    one_class_problem,
    plan_linear,
    solve_linear,
)
from ..solvers.linear.distributed import BlockLoss, IdentityDesign, SummedLoss
from ..solvers.linear.losses import CrammerSinger, Logistic, Loss, Multinomial, Piecewise
from ..solvers.linear.plan import MAX_MEAN_TO_DEVIATION

REGRESSION_LOSSES = ("epsilon_insensitive", "squared_epsilon_insensitive")
L1_LOSSES = ("squared_hinge", "logistic")
SMOOTH_LOSSES = ("logistic", "squared_hinge", "squared_epsilon_insensitive")
LOSSES = ("hinge", *L1_LOSSES, "crammer_singer", *REGRESSION_LOSSES, "one_class")
# Lower bounds: an estimator keeps a few copies of each weight, and a solver a few more.
BYTES_PER_WEIGHT, BYTES_PER_SOLVED_WEIGHT = 32, 16
BYTES_PER_PROBABILITY = 56  # the multinomial loss keeps seven values for each row and class
SAMPLED_ROWS = 64  # enough to tell a column that lies far from zero


@dataclass(frozen=True)
class LinearSettings:
    """An objective, ``penalty(w) + C * sum(weight * loss)``, and how far to minimise it."""

    loss: str
    penalty: str = "l2"  # or "l1"; with `multinomial` also "elasticnet" or "none"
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
    # scikit-learn's logistic regression: one loss over all classes, and its meaning of `tol`.
    multinomial: bool = False
    l1_ratio: float = 0.5  # the elastic net is ``l1_ratio |w|_1 + (1 - l1_ratio) |w|^2 / 2``
    explain: Callable[[str], None] | None = None  # called with the plan, in words
    plan_changes: Mapping[str, Any] = field(default_factory=dict)  # fields of `LinearPlan`

    @property
    def smooth(self) -> bool:
        """Whether the whole objective is, as `train_distributed` needs."""
        return self.loss in SMOOTH_LOSSES and self.penalty in ("l2", "none")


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
    batches: tuple[LinearSolution, ...]  # for a warm start


# A fit of the same rows with another C or, for a multinomial fit, any `coef` and `intercept`.
LinearStart = LinearFit | tuple[Array, Array] | None


def train_linear(
    X: Matrix,
    y: Array | None,
    backend: Backend,
    settings: LinearSettings,
    *,
    n_classes: int = 0,
    weight: Array | None = None,
    class_weight: np.ndarray | None = None,
    start: LinearStart = None,
) -> LinearFit:
    """Fit class indices, regression targets or, for the one-class loss, no y at all.

    As in LIBLINEAR, a class's weight in a one-vs-rest problem applies only where it is the one.
    """
    xp = backend.xp
    if settings.loss == "crammer_singer" and n_classes == 2:
        # The two weight vectors are opposite, and their difference solves a hinge problem.
        hinge = replace(settings, loss="hinge", penalty="l2", C=2 * settings.C)
        rows: dict[str, Any] = {"n_classes": 2, "weight": weight, "class_weight": class_weight}
        fit = train_linear(X, y, backend, hinge, start=start, **rows)
        coef, intercept = (xp.concat([-each, each]) / 2 for each in (fit.coef, fit.intercept))
        return replace(fit, coef=coef, intercept=intercept, objective=fit.objective / 2)
    n_features, used, n_columns = X.shape[1], None, n_classes if n_classes > 2 else 1
    _check_start(start, n_columns, n_features)
    if is_mostly_empty(X):
        X, used = without_empty_columns(X)  # their weights are zero
    n_bytes = n_columns * (BYTES_PER_WEIGHT * n_features + BYTES_PER_SOLVED_WEIGHT * X.shape[1])
    what = f"A model of {n_columns * n_features:,} weights"
    require_memory(backend, n_bytes, what, "Number the features without gaps, or hash to fewer.")
    if settings.multinomial:
        n_bytes, what = (
            BYTES_PER_PROBABILITY * n_columns * X.shape[0],
            f"A fit of {n_classes:,} classes",
        )
        require_memory(backend, n_bytes, what, "Use fewer rows, Dask, or solver='liblinear'.")
    offsets, costs = np.zeros(X.shape[1]), _row_weights(X, weight)
    design = backend.linear(X, 1.0 if settings.loss == "one_class" else settings.bias)
    if settings.loss == "one_class":
        problems: Iterator[LinearProblem] = iter([one_class_problem(design, costs, settings.nu)])
    else:
        y = to_numpy(y)
        if settings.multinomial and settings.bias:
            offsets = _offsets(*_sample_moments(X, backend))
            design = design.shifted(offsets) if offsets.any() else design
        losses = _losses(design, y, settings, n_classes, costs, class_weight)
        problems = (_problem(loss, settings) for loss in losses)

    solutions: list[LinearSolution] = []
    for problem in problems:
        W, duals = None, None
        if settings.multinomial:
            W = _start_weights(start, used, offsets, design)
        elif isinstance(start, LinearFit):
            W, duals = start.batches[len(solutions)].W, start.batches[len(solutions)].duals
            duals = None if duals is None else duals * min(1.0, settings.C / start.C)
        total = _total_weight(y, costs, class_weight)
        control = _control(problem, settings, total, warm=W is not None and duals is None)
        if settings.explain and not solutions:
            settings.explain(str(control.plan))
        solutions.append(solve_linear(problem, control, W, duals))
    fit = _joined(solutions, design, offsets, settings.C)
    if used is None:
        return fit
    coef = design.zeros(n_columns, n_features)
    coef[:, used] = fit.coef[:, : used.size]
    return replace(fit, coef=coef)


def train_distributed(
    rows: Any,
    y: np.ndarray,
    settings: LinearSettings,
    *,
    n_classes: int = 0,
    weight: np.ndarray | None = None,
    class_weight: np.ndarray | None = None,
    start: LinearStart = None,
) -> LinearFit:
    """As `train_linear`, on a `DaskMatrix`, for `smooth` settings."""
    no_rows = np.empty((n_classes if n_classes > 2 else 1, 0))
    _check_start(start, len(no_rows), rows.shape[1])
    design = IdentityDesign(rows.backend, rows.shape[1], settings.bias)
    offsets, W = np.zeros(rows.shape[1]), None
    if settings.multinomial:
        offsets = _offsets(*rows.total(_block_moments)) if settings.bias else offsets
        W = _start_weights(start, None, offsets, design)
    shared = replace(settings, progress=None, explain=None), n_classes, class_weight, offsets
    blocks = rows.distribute(_block_loss, shared, [y, weight])
    local = _loss(design, settings, no_rows, no_rows)
    problem = _problem(SummedLoss(design, no_rows, no_rows, blocks.total, local), settings)
    control = _control(problem, settings, _total_weight(y, _row_weights(y, weight), class_weight))
    if settings.explain:
        settings.explain(str(control.plan))
    return _joined([solve_linear(problem, control, W)], design, offsets, settings.C)


train_spread = train_distributed


def _block_moments(rows: InputMatrix) -> list[Any]:
    return _sample_moments(rows.whole(), rows.backend)


def _block_loss(
    rows: InputMatrix, first_row: int, shared: tuple[Any, ...], y: Array, weight: Array
) -> BlockLoss:
    settings, n_classes, class_weight, offsets = shared
    design = rows.backend.linear(rows.whole(), settings.bias)
    design = design.shifted(offsets) if offsets.any() else design
    costs = _row_weights(y, weight)
    return BlockLoss(list(_losses(design, to_numpy(y), settings, n_classes, costs, class_weight)))


def _sample_moments(X: Matrix, backend: Backend) -> list[Any]:
    """A number of rows from all over X, and their columns' sums and sums of squares."""
    sample = backend.linear(X[:: max(X.shape[0] // SAMPLED_ROWS, 1), :], 0.0)
    ones = sample.zeros(1, sample.n_rows) + 1
    with np.errstate(all="ignore"):
        sums = [to_numpy(each)[0] for each in (sample.backward(ones), sample.squares(ones))]
    return [sample.n_rows, *sums]


@np.errstate(all="ignore")  # the solvers look for overflow
def _offsets(count: int, sums: np.ndarray, squares: np.ndarray) -> np.ndarray:
    """What to take from each column: its mean if that is far from zero, as a float32 value.

    A free intercept absorbs any offset, so they change the arithmetic and not the model.
    """
    means = sums / count
    far = means**2 > MAX_MEAN_TO_DEVIATION**2 * (squares / count - means**2)
    rounded = means.astype(np.float32).astype(float)
    return np.where(far & np.isfinite(rounded), rounded, 0.0)


def _check_start(start: LinearStart, *shape: int) -> None:
    if isinstance(start, tuple) and np.shape(start[0]) != shape:
        raise ValueError(
            f"warm_start needs the same classes and features as before: coef_ has the shape "
            f"{np.shape(start[0])}, and this fit needs {shape}. Set warm_start=False."
        )


def _start_weights(
    start: LinearStart, used: Array | None, offsets: np.ndarray, design: Design
) -> Array | None:
    """The weights that give the decision values of `start` on the solver's columns."""
    if start is None:
        return None
    parts = (start.coef, start.intercept) if isinstance(start, LinearFit) else start
    coef, intercept = (to_numpy(each).astype(float) for each in parts)
    W = np.zeros((len(coef), design.width))
    coef = coef if used is None else coef[:, to_numpy(used)]
    W[:, : coef.shape[1]] = coef
    if design.bias:
        W[:, -1] = (intercept + W[:, :-1] @ offsets) / design.bias
    return design.backend.asarray(W)


def _total_weight(y: Any, weights: np.ndarray, class_weight: np.ndarray | None) -> float:
    return float(np.sum(weights if class_weight is None else weights * class_weight[y]))


def _control(
    problem: LinearProblem, settings: LinearSettings, total_weight: float, warm: bool = False
) -> LinearControl:
    plan = plan_linear(problem.shape, problem.design.costs, settings.dual, warm)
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


def _joined(
    solutions: list[LinearSolution], design: Design, offsets: np.ndarray, C: float
) -> LinearFit:
    xp, n_features = design.xp, design.n_features
    W = xp.concat([each.W for each in solutions])
    coef, intercept = W[:, :n_features], design.bias * xp.sum(W[:, n_features:], axis=1)
    if offsets.any():
        intercept = intercept - xp.sum(coef * design.backend.asarray(offsets), axis=1)
    return LinearFit(
        coef,
        intercept,
        np.concatenate([each.objective for each in solutions]),
        np.concatenate([each.n_iter for each in solutions]),
        np.concatenate([each.converged for each in solutions]),
        C,
        tuple(solutions),
    )


def smallest_c(
    X: Matrix, y: Array, backend: Backend, settings: LinearSettings, *, n_classes: int
) -> float:
    """The C up to which an L1-penalised model is all zeros; infinite if it always is."""
    steepest = 0.0
    X = without_empty_columns(X)[0] if is_mostly_empty(X) else X
    design = backend.linear(X, settings.bias)
    for loss in _losses(design, to_numpy(y), settings, n_classes, _row_weights(X, None), None):
        gradient = design.backward(loss.at(design.zeros(loss.count, design.n_rows)).duals)
        steepest = max(steepest, float(design.xp.max(design.xp.abs(gradient))))
    return settings.C / steepest if steepest else math.inf


def _row_weights(X: Matrix, weight: Array | None) -> np.ndarray:
    return np.ones(X.shape[0]) if weight is None else to_numpy(weight).astype(float, copy=False)


def _problem(loss: Loss, settings: LinearSettings) -> LinearProblem:
    shares = {"l2": (0.0, 1.0)}  # of the L1 and the L2 term
    if settings.loss in L1_LOSSES:
        shares["l1"] = 1.0, 0.0
    if settings.multinomial:
        shares |= {"elasticnet": (settings.l1_ratio, 1 - settings.l1_ratio), "none": (0.0, 0.0)}
    if settings.loss not in LOSSES or settings.penalty not in shares:
        raise ValueError(
            f"There is no solver for penalty={settings.penalty!r} with loss={settings.loss!r}. "
            f"The L2 penalty takes {LOSSES}, and the L1 penalty {L1_LOSSES}."
        )
    free_bias = bool(settings.bias) and not settings.penalize_bias
    return LinearProblem(loss, *shares[settings.penalty], free_bias)


def _losses(
    design: Design,
    y: np.ndarray,
    settings: LinearSettings,
    n_classes: int,
    weights: np.ndarray,
    class_weight: np.ndarray | None,
) -> Iterator[Loss]:
    """The batches that make up one model."""

    def loss(target: np.ndarray, cost: np.ndarray) -> Loss:
        put = design.backend.asarray
        return _loss(design, settings, put(target, np.float64), put(cost, np.float64))

    name, costs = settings.loss, settings.C * weights
    if name in REGRESSION_LOSSES:
        yield loss(np.ascontiguousarray(y)[None], costs[None])
        return
    weighted = costs if class_weight is None else costs * class_weight[y]
    if name == "crammer_singer" or (settings.multinomial and n_classes > 2):
        yield loss(y == np.arange(n_classes)[:, None], weighted[None])
    elif n_classes == 2:
        yield loss(2.0 * y[None] - 1, weighted[None])
    else:
        batches = math.ceil(n_classes * max(design.n_rows, design.width) / design.batch_entries)
        # Two problems at least, so that coordinate descent has work for a second thread.
        for classes in np.array_split(np.arange(n_classes), max(1, min(batches, n_classes // 2))):
            own = y == classes[:, None]
            yield loss(2.0 * own - 1, np.where(own, weighted, costs))


def _loss(design: Design, settings: LinearSettings, target: Array, cost: Array) -> Loss:
    name = settings.loss
    if name == "logistic":
        joint = settings.multinomial and target.shape[0] > 1
        return (Multinomial if joint else Logistic)(design, target, cost)
    if name == "crammer_singer":
        return CrammerSinger(design, target, cost)
    sigma, bound = (2.0, 1e300) if name.startswith("squared") else (math.inf, 1.0)
    if name in REGRESSION_LOSSES:
        return Piecewise(design, target, cost, bound, sigma, settings.epsilon, True)
    return Piecewise(design, target, cost, bound, sigma)
