"""Fitting Platt's sigmoids to held-out decision values."""

from __future__ import annotations

import numpy as np

from ..models import KernelModel, OneVsOne, Platt
from ..models.arrays import CHUNK_ENTRIES, take_rows
from .forms import pair_layout, pairs_by_class
from .points import TrainingSet

N_FOLDS = 5


def stratified_folds(
    data: TrainingSet, weight: np.ndarray | None, rng: np.random.Generator
) -> np.ndarray:
    """The fold that holds each row out. Each class is dealt evenly; -1 marks rows never held out.

    Those are rows without weight, and classes too small to spare a row for every fold.
    """
    assert data.y is not None
    rows = rng.permutation(data.n_rows if weight is None else weight.nonzero()[0])
    counts = np.bincount(data.y[rows], minlength=data.n_classes)
    rows = rows[counts[data.y[rows]] >= N_FOLDS]
    folds = np.full(data.n_rows, -1)
    folds[rows[data.y[rows].argsort(kind="stable")]] = np.arange(len(rows)) % N_FOLDS
    return folds


def calibrate(
    data: TrainingSet,
    weight: np.ndarray | None,
    model: KernelModel,
    folds: np.ndarray,
    fold_models: list[KernelModel],
) -> Platt:
    """Sigmoids for `model`, from each row's values under the model that did not train on it.

    Rows of classes too small to hold out use `model` itself; the sigmoids' smoothed targets keep
    the probabilities of such classes modest.
    """
    assert data.y is not None
    k, counted = data.n_classes, np.arange(data.n_rows) if weight is None else weight.nonzero()[0]
    table = np.empty((data.n_rows, k - 1))
    for fold, scorer in enumerate([model, *fold_models], start=-1):
        if len(rows := counted[folds[counted] == fold]):
            table[rows] = own_values(scorer, data, rows)

    rows = counted[data.y[counted].argsort(kind="stable")]
    pairs = pair_layout(np.bincount(data.y[rows], minlength=k))
    slope, offset = np.zeros(model.n_outputs), -50.0 * model.intercept
    live = slice(None) if pairs.live is None else pairs.live
    slope[live], offset[live] = fit_sigmoids(table[rows].ravel()[pairs.slot], pairs.lengths)
    return Platt(OneVsOne(k), slope, offset)


def own_values(model: KernelModel, data: TrainingSet, rows: np.ndarray) -> np.ndarray:
    """Decision values of training rows, on the host; for a classifier, of each row's own pairs."""
    backend, xp, k = data.backend, data.backend.xp, data.n_classes
    table = np.empty((len(rows), max(k - 1, 1)))
    step = max(CHUNK_ENTRIES // max(data.X.shape[1], model.n_outputs), 1024)
    for begin in range(0, len(rows), step):
        part = rows[begin : begin + step]
        values = model.values(take_rows(data.X, part, backend), backend)
        if k > 2:
            own = pairs_by_class(k)[data.y[part]]  # type: ignore[index]
            own += np.arange(len(part))[:, None] * model.n_outputs
            values = xp.take(xp.reshape(values, (-1,)), backend.asarray(own.ravel()))
        table[begin : begin + step] = backend.to_host(values).reshape(len(part), -1)
    return table


def fit_sigmoids(values: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Slopes and offsets with ``P(positive) = 1 / (1 + exp(slope * value + offset))``.

    `values` holds, for each sigmoid in turn, a run of positive examples and a run of negative
    ones; `lengths` has the runs' lengths, none of them zero. This is Newton's method with
    backtracking on Platt's smoothed targets (Lin, Lin and Weng, 2007), for all sigmoids at once.
    A slope is never positive: values that rank the classes backwards say nothing about them.
    """
    n_positive, n_negative = lengths[::2], lengths[1::2]
    sizes = n_positive + n_negative
    starts = sizes.cumsum() - sizes
    targets = np.column_stack([(n_positive + 1) / (n_positive + 2), 1 / (n_negative + 2)])
    prior = np.log((n_negative + 1) / (n_positive + 1))
    unit = np.add.reduceat(np.abs(values), starts) / sizes
    unit[unit == 0] = 1.0
    values = values / unit.repeat(sizes)
    powers = np.stack([values * values, values, np.ones(len(values))])

    def sums(terms: np.ndarray) -> np.ndarray:
        return np.add.reduceat(terms, starts, axis=-1)

    # The loss is sum(log(1 + exp(z)) - (1 - target) z), for z = slope * value + offset.
    pull = sums(powers[1:] * (1 - targets).ravel().repeat(lengths))

    def evaluate(point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        z = point[0].repeat(sizes) * values + point[1].repeat(sizes)
        softplus = np.maximum(z, 0) + np.log1p(np.exp(-np.abs(z)))
        return sums(softplus) - np.vecdot(point.T, pull.T), np.exp(z - softplus)

    # Start from the line that fits the targets best, stretched to about their log odds.
    squares, total, _ = sums(powers)
    spread = np.maximum(squares - total * total / sizes, 1e-3 * sizes)
    slope = np.clip(7 * (pull[0] - pull[1] * total / sizes) / spread, -7, 0)
    point = np.array([slope, prior - slope * total / sizes])
    loss, negative = evaluate(point)
    running = np.ones(len(sizes), bool)
    for _ in range(100):
        gradient = sums(powers[1:] * negative) - pull
        aa, ab, bb = sums(powers * (negative * (1 - negative)))
        aa, bb = aa + 1e-12, bb + 1e-12
        step = ab * gradient[::-1] - np.array([bb, aa]) * gradient
        step /= np.maximum(aa * bb - ab * ab, 1e-12 * aa * bb)
        descent = np.vecdot(gradient.T, step.T)
        running &= descent < -1e-9
        if not running.any():
            break
        step *= running
        for _ in range(40):
            trial, negative = evaluate(point + step)
            failed = running & (trial > loss + 1e-4 * descent)
            if not failed.any():
                break
            step[:, failed] /= 2
            descent[failed] /= 2
        running &= ~failed
        point, loss = point + step, trial
    backwards = point[0] > 0
    return np.where(backwards, 0.0, point[0] / unit), np.where(backwards, prior, point[1])
