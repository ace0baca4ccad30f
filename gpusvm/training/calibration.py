"""Fitting what turns decision values into probabilities."""

from __future__ import annotations

import numpy as np

from ..backends import cpu_backend
from ..models.multilabel import CERTAIN_ODDS
from ..models.probability import N_DENSITY_MARKS
from .forms import pair_groups, pair_layout

N_FOLDS = 5


def pair_sigmoids(
    table: np.ndarray, codes: np.ndarray, weight: np.ndarray, intercept: np.ndarray
) -> np.ndarray:
    """`FittedModel.platt`, from held-out rows' values against each class but their own."""
    rows = codes.argsort(kind="stable")
    counts = np.bincount(codes, minlength=table.shape[1] + 1)
    # A pair that lacks a class has no values, and its intercept says which class wins.
    terms = np.stack([np.zeros(len(intercept)), -50.0 * intercept])
    for group in pair_groups(counts, cpu_backend().chunk_bytes):
        pairs = pair_layout(counts, group)
        own, live = rows[pairs.point], slice(None) if pairs.live is None else pairs.live
        values = table[own, pairs.slot - pairs.point * table.shape[1]]
        terms[:, group][:, live] = fit_sigmoids(values, pairs.lengths, weight[own])
    return terms


def class_sigmoids(values: np.ndarray, positive: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """`FittedModel.sigmoids`, from held-out rows' values, and which of them should be positive."""
    positive, values = positive.T, np.nan_to_num(values.T, posinf=0, neginf=0)
    counts = np.stack([positive.sum(axis=1), (~positive).sum(axis=1)], axis=1)
    # A class that has no weight, or all of it, is certain.
    terms = np.stack([np.zeros(len(counts)), np.where(counts[:, 0], 1, -1) * CERTAIN_ODDS])
    if (mixed := counts.all(axis=1)).any():
        order = np.argsort(~positive[mixed], axis=1, kind="stable")
        runs = np.take_along_axis(values[mixed], order, axis=1).ravel()
        terms[:, mixed] = np.negative(
            fit_sigmoids(runs, counts[mixed].ravel(), weight[order.ravel()])
        )
    return terms


def fit_sigmoids(
    values: np.ndarray, lengths: np.ndarray, weight: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Slopes and offsets with ``P(positive) = 1 / (1 + exp(slope * value + offset))``.

    `values` holds, for each sigmoid in turn, a run of positive examples and a run of negative
    ones; `lengths` has the runs' lengths, none of them zero. This is Newton's method with
    backtracking on Platt's smoothed targets (Lin, Lin and Weng, 2007), for all sigmoids at once.
    A slope is never positive: values that rank the classes backwards say nothing about them.
    """
    sizes = lengths[::2] + lengths[1::2]
    starts = sizes.cumsum() - sizes
    totals = np.add.reduceat(weight, lengths.cumsum() - lengths)
    # Smoothing adds a row to each side. Weights below one must not make that outweigh the data.
    in_rows = np.maximum(sizes / (totals[::2] + totals[1::2]), 1.0)
    n_positive, n_negative = totals[::2] * in_rows, totals[1::2] * in_rows
    targets = np.column_stack([(n_positive + 1) / (n_positive + 2), 1 / (n_negative + 2)])
    prior = np.log((n_negative + 1) / (n_positive + 1))
    weight = weight * (sizes / (totals[::2] + totals[1::2])).repeat(sizes)
    unit = np.add.reduceat(np.abs(values), starts) / sizes
    unit[unit == 0] = 1.0
    values = values / unit.repeat(sizes)
    powers = np.stack([weight * values * values, weight * values, weight])

    def sums(terms: np.ndarray) -> np.ndarray:
        return np.add.reduceat(terms, starts, axis=-1)

    # The loss is sum(log(1 + exp(z)) - (1 - target) z), for z = slope * value + offset.
    linear = sums(powers[1:] * (1 - targets).ravel().repeat(lengths))

    def evaluate(point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        z = point[0].repeat(sizes) * values + point[1].repeat(sizes)
        softplus = np.maximum(z, 0) + np.log1p(np.exp(-np.abs(z)))
        return sums(weight * softplus) - np.vecdot(point.T, linear.T), np.exp(z - softplus)

    # Start from the line that fits the targets best, stretched to about their log odds.
    squares, total, _ = sums(powers)
    variance = np.maximum(squares - total * total / sizes, 1e-3 * sizes)
    slope = np.clip(7 * (linear[0] - linear[1] * total / sizes) / variance, -7, 0)
    point = np.array([slope, prior - slope * total / sizes])
    loss, negative = evaluate(point)
    running = np.ones(len(sizes), bool)
    for _ in range(100):
        gradient = sums(powers[1:] * negative) - linear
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


def laplace_scale(residuals: np.ndarray) -> float:
    """The mean absolute error, without errors beyond five standard deviations."""
    errors = np.abs(residuals)
    return float(errors[errors <= 5 * np.sqrt(2) * errors.mean()].mean())


def density_marks(values: np.ndarray) -> np.ndarray | None:
    """Midpoints between quantiles of the negative and of the other training values.

    None if either side has too few (Que and Lin, 2022).
    """
    half, ordered = N_DENSITY_MARKS // 2, np.sort(values)
    below, above = ordered[ordered < 0], ordered[ordered >= 0]
    if min(len(below), len(above)) < half:
        return None
    steps = np.arange(half)
    low, high = below[steps * len(below) // half], above[(steps + 1) * len(above) // half - 1]
    quantiles = np.concatenate([low, [0.0], high])
    return (quantiles[:-1] + quantiles[1:]) / 2
