"""Class weights."""

from __future__ import annotations

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np


def resolve_class_weight(
    class_weight: Mapping[Any, float] | str | None,
    classes: np.ndarray,
    codes: np.ndarray,
    sample_weight: np.ndarray | None = None,
) -> np.ndarray:
    """One float64 weight a class, given each row's index into `classes`.

    "balanced" gives every class the same total weight. A class that has no weight to share out
    gets zero, and leaves the others as they would be without it.
    """
    weights = np.ones(len(classes))
    if class_weight is None:
        return weights
    if isinstance(class_weight, str):
        totals = np.bincount(codes, sample_weight, minlength=len(classes))
        share = totals.sum() / np.count_nonzero(totals)
        return np.divide(share, totals, out=np.zeros(len(classes)), where=totals > 0)
    labels = classes.tolist()
    for index, label in enumerate(labels):
        weight = class_weight.get(label, 1.0)
        if not (isinstance(weight, Real) and 0 <= float(weight) < math.inf):
            raise ValueError(
                f"class_weight gives class {label!r} the weight {weight!r}. Weights must be finite "
                "numbers, and not negative."
            )
        weights[index] = weight
    # A fold may lack a listed class, and a class may go unlisted; both at once suggest a typo.
    unlisted = [label for label in labels if label not in class_weight]
    if unlisted and len(labels) - len(unlisted) != len(class_weight):
        unknown = [key for key in class_weight if key not in labels]
        raise ValueError(
            f"The classes, {unlisted}, are not in class_weight, and its keys {unknown} are not "
            "among the classes."
        )
    return weights
