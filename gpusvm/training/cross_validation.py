"""Cross-validation, for searches, probabilities and the command alike."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from ..models.fitted import FittedModel
from .data import TrainingData

# A candidate's index, a fold's index and the model, in any order. Every family has a function
# ``(data, trains, candidates) -> FoldFits`` that fits each candidate on each list of rows.
FoldFits = Iterator[tuple[int, int, FittedModel]]
# The most parts into which a row's weight is cut, and the most that all rows gain by that.
_MAX_COPIES, _MAX_EXTRA_COPIES = 1000, 1 << 22


def draw_folds(
    n_rows: int, n_folds: int, seed: int, codes: np.ndarray | None, smallest_class: int = 0
) -> np.ndarray:
    """Each row's fold. Given class indices, every fold gets its share of each class.

    A class with fewer rows than `smallest_class` is never held out: its fold is -1.
    """
    if n_rows < 2:
        raise ValueError("Cross-validation needs at least two rows, but there is one.")
    rows = np.random.default_rng(seed).permutation(n_rows)
    if codes is not None:
        rows = rows[np.bincount(codes)[codes[rows]] >= smallest_class]
        rows = rows[codes[rows].argsort(kind="stable")]
    folds = np.full(n_rows, -1)
    folds[rows] = np.arange(len(rows)) % n_folds
    return folds


def copies_of(weight: np.ndarray) -> np.ndarray:
    """The number of rows that each weight stands for when rows are held out.

    Weights that are not all whole are no counts, so a row is then held out with all its weight.
    """
    copies = np.clip(weight, 1, _MAX_COPIES if (weight == np.rint(weight)).all() else 1)
    copies = np.ceil(copies / max((copies.sum() - len(copies)) / _MAX_EXTRA_COPIES, 1))
    return copies.astype(np.intp) * (weight > 0)


def held_out_weights(
    weight: np.ndarray, codes: np.ndarray, n_folds: int, seed: int, smallest_class: int = 0
) -> np.ndarray:
    """The weight that each fold holds out of each row, and last what none does.

    The folds are those of data in which each row is repeated as often as its weight says.
    """
    copies = copies_of(weight)
    rows = np.arange(len(weight)).repeat(copies)
    folds = draw_folds(len(rows), n_folds, seed, codes[rows], smallest_class) % (n_folds + 1)
    counts = np.bincount(folds * len(weight) + rows, minlength=(n_folds + 1) * len(weight))
    return counts.reshape(n_folds + 1, -1) / np.maximum(copies, 1) * weight


def fold_by_fold(
    parts: Iterable[TrainingData],
    fit_path: Callable[[int, TrainingData], Iterable[tuple[int, FittedModel]]],
) -> FoldFits:
    """For a family whose folds share no work. `fit_path` yields all candidates of one fold."""
    for fold, part in enumerate(parts):
        for candidate, fitted in fit_path(fold, part):
            yield candidate, fold, fitted


def held_out(
    fits: Iterable[tuple[int, int, FittedModel]],
    tests: Sequence[np.ndarray],
    evaluate: Callable[[FittedModel, int], np.ndarray],
) -> Iterator[tuple[int, np.ndarray]]:
    """Each candidate, as soon as it is complete, with its results for all `tests` end to end.

    `evaluate` gives a model's results for the test rows of its fold.
    """
    found: dict[int, dict[int, np.ndarray]] = {}
    for candidate, fold, fitted in fits:
        parts = found.setdefault(candidate, {})
        parts[fold] = evaluate(fitted, fold)
        if len(parts) == len(tests):
            del found[candidate]
            yield candidate, np.concatenate([parts[fold] for fold in range(len(tests))])
