"""The order of the pairs of classes in a one-vs-one model.

Pairs (i, j) with i < j come in lexicographic order, and a positive value favours class i.
"""

from __future__ import annotations

import functools

import numpy as np


@functools.lru_cache(maxsize=16)
def class_pairs(n_classes: int) -> tuple[np.ndarray, np.ndarray]:
    """The first and the second class of every pair. The arrays are shared: do not change them."""
    first, second = np.triu_indices(n_classes, 1)
    return first, second


def pair_slots(n_classes: int) -> tuple[np.ndarray, np.ndarray]:
    """Where each pair's two halves lie in a flattened (class, other class) table without diagonal.

    That is the layout of an expansion over class segments with LIBSVM's coefficient columns.
    """
    first, second = class_pairs(n_classes)
    return first * (n_classes - 1) + second - 1, second * (n_classes - 1) + first


def slot_pairs(n_classes: int) -> np.ndarray:
    """The pair in each place of that table."""
    pairs = np.empty((n_classes, n_classes - 1), np.intp)
    for slots in pair_slots(n_classes):
        pairs.flat[slots] = np.arange(len(slots))
    return pairs
