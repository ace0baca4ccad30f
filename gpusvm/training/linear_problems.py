"""The linear models' objectives: from settings and labels to the solvers' problems."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..backends.linear import Design
from ..backends.protocol import Array
from ..solvers.linear import LinearProblem
from ..solvers.linear.losses import CrammerSinger, Logistic, Loss, Multinomial, Piecewise

REGRESSION_LOSSES = ("epsilon_insensitive", "squared_epsilon_insensitive")
L1_LOSSES = ("squared_hinge", "logistic")
SMOOTH_LOSSES = ("logistic", "squared_hinge", "squared_epsilon_insensitive")
LOSSES = ("hinge", *L1_LOSSES, "crammer_singer", *REGRESSION_LOSSES, "one_class")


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
    multilabel: bool = False  # each column of y is a problem of two classes; set by training
    l1_ratio: float = 0.5  # the elastic net is ``l1_ratio |w|_1 + (1 - l1_ratio) |w|^2 / 2``
    explain: Callable[[str], None] | None = None  # called with the plan, in words
    plan_changes: Mapping[str, Any] = field(default_factory=dict)  # fields of `LinearPlan`

    @property
    def smooth(self) -> bool:
        """Whether the whole objective is, as a fit on Dask needs."""
        return self.loss in SMOOTH_LOSSES and self.penalty in ("l2", "none")


def problem_of(loss: Loss, settings: LinearSettings) -> LinearProblem:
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


def batch_losses(
    design: Design,
    y: np.ndarray,
    settings: LinearSettings,
    n_classes: int,
    weights: np.ndarray,
    class_weight: np.ndarray | None,
) -> Iterator[Loss]:
    """The batches that make up one model.

    As in LIBLINEAR, a class's weight in a one-vs-rest problem applies only where it is the one.
    If y has columns, each is a problem; a label has two entries in `class_weight`.
    """

    def loss(target: np.ndarray, cost: np.ndarray) -> Loss:
        put = design.backend.asarray
        return named_loss(design, settings, put(target, np.float64), put(cost, np.float64))

    name, costs = settings.loss, settings.C * weights
    if name in REGRESSION_LOSSES or settings.multilabel:
        columns = y.reshape(len(y), -1).T
        for part in _batches(len(columns), design):
            target, cost = np.ascontiguousarray(columns[part]), np.tile(costs, (len(part), 1))
            if class_weight is not None:
                cost *= np.where(target, class_weight[part, 1:], class_weight[part, :1])
            yield loss(2.0 * target - 1 if settings.multilabel else target, cost)
        return
    weighted = costs if class_weight is None else costs * class_weight[y]
    if name == "crammer_singer" or (settings.multinomial and n_classes > 2):
        yield loss(y == np.arange(n_classes)[:, None], weighted[None])
    elif n_classes == 2:
        yield loss(2.0 * y[None] - 1, weighted[None])
    else:
        for classes in _batches(n_classes, design):
            own = y == classes[:, None]
            yield loss(2.0 * own - 1, np.where(own, weighted, costs))


def _batches(count: int, design: Design) -> list[np.ndarray]:
    batches = math.ceil(count * max(design.n_rows, design.width) / design.batch_entries)
    # Two problems at least, so that coordinate descent has work for a second thread.
    return np.array_split(np.arange(count), max(1, min(batches, count // 2))) if count else []


def named_loss(design: Design, settings: LinearSettings, target: Array, cost: Array) -> Loss:
    name = settings.loss
    if name == "logistic":
        joint = settings.multinomial and target.shape[0] > 1 and not settings.multilabel
        return (Multinomial if joint else Logistic)(design, target, cost)
    if name == "crammer_singer":
        return CrammerSinger(design, target, cost)
    sigma, bound = (2.0, 1e300) if name.startswith("squared") else (math.inf, 1.0)
    if name in REGRESSION_LOSSES:
        return Piecewise(design, target, cost, bound, sigma, settings.epsilon, True)
    return Piecewise(design, target, cost, bound, sigma)
