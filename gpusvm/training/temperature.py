"""Temperature scaling of one-vs-one values, and the choice between it and pairwise coupling."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..backends import cpu_backend
from ..models.fitted import FittedModel
from .calibration import N_FOLDS

# With fewer classes, "auto" keeps LIBSVM's probabilities, which temperature seldom beats by much.
AUTO_CLASSES = 10
# So many held-out values settle a temperature; so many rows, or pair values, settle the choice.
_FITTED_VALUES, _JUDGED_ROWS, _JUDGED_VALUES = 1 << 20, 2000, 1 << 22


def judged_rows(test: np.ndarray, n_classes: int) -> np.ndarray:
    """Those of a fold's held-out rows whose pair values decide the choice."""
    count = min(_JUDGED_ROWS, max(2 * _JUDGED_VALUES // n_classes**2, 25)) // N_FOLDS
    return np.sort(np.random.default_rng(0).permutation(test)[:count])


def fit_temperature(table: np.ndarray, codes: np.ndarray, weight: np.ndarray, held: int) -> float:
    """From held-out rows' values against each class but their own, as for `pair_sigmoids`.

    Only the first `held` rows count, if there are any: the rest were not left out of their model.
    It minimises the log loss of the softmax of those values. One row's worth of the targets is
    shared among all classes, as in Platt's, so that it stays positive where no row is wrong.
    """
    from scipy.optimize import minimize_scalar
    from scipy.special import logsumexp

    k, held = table.shape[1] + 1, held or len(codes)
    smoothing = 1 / (max(weight[:held].sum(), held) + 2)
    rows = np.random.default_rng(0).permutation(held)[: max(_FITTED_VALUES // k, 1000)]
    own, weight = codes[rows, None], weight[rows]
    # Each class's score less that of the row's own class. A pair's value favours its first.
    scores = np.zeros((len(rows), k))
    scores[np.arange(k) != own] = (table[rows] * np.where(np.arange(k - 1) < own, 1, -1)).ravel()
    scores = scores[:, np.bincount(codes, minlength=k) > 0]
    unit, means = float(np.abs(scores).mean()) or 1.0, scores.mean(axis=1)

    def loss(log_temperature: float) -> float:
        slope = np.exp(-log_temperature) / unit
        losses = logsumexp(slope * scores, axis=1) - smoothing * slope * means
        return float(np.average(losses, weights=weight))

    return unit * float(np.exp(minimize_scalar(loss, bounds=(-8, 8), method="bounded").x))


def is_better(tempered: FittedModel, judged: Sequence[tuple[np.ndarray, ...]]) -> bool:
    """Whether its log loss is two standard errors below coupling's.

    `judged` has each fold's pair values, class codes and weights. Too few rows to tell mean that
    most classes are tiny, which is where coupling is flattest.
    """
    values, codes, weights = zip(*judged, strict=True)
    if len(weight := np.concatenate(weights)) < 20:
        return True

    def of_own_class(model: FittedModel) -> np.ndarray:
        # A fold at a time: a row of 1,000 classes takes 4 MB, and as much again for each copy.
        parts = [model.probabilities(each, cpu_backend()) for each in values]
        return np.concatenate(parts)[np.arange(len(weight)), np.concatenate(codes)].clip(1e-15)

    gains = np.log(of_own_class(tempered) / of_own_class(replace(tempered, temperature=None)))
    shares = weight / weight.sum()
    mean = shares @ gains
    return bool(mean > 2 * np.linalg.norm(shares * (gains - mean)))
