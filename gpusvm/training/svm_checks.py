"""What a kernel SVM refuses before any kernel value is computed."""

from __future__ import annotations

import math

import numpy as np

from ..backends import cpu_backend, require_memory
from .data import TrainingData
from .forms import GROUPED_CLASSES, SvmSettings
from .svm_heads import columns_of

# Host memory for one variable: its layout, its problem, its solution and its coefficient.
BYTES_PER_VARIABLE = 96


def variable_bytes(data: TrainingData) -> int:
    """The host memory for the variables of one fit. A target has two a row; a head, its points."""
    each = 2 * data.n_heads or max(data.n_classes - 1, 2)
    count = (data.n_rows + data.n_classes) * each
    if data.n_heads or data.n_classes < GROUPED_CLASSES:
        return BYTES_PER_VARIABLE * count
    # Pairs go in groups, which leaves the coefficients and each pair's account.
    in_groups = 24 * count + 48 * data.n_classes**2 + 8 * data.backend.chunk_bytes
    return min(BYTES_PER_VARIABLE * count, in_groups)


def check_memory(data: TrainingData, n_fits: int) -> None:
    """Refuse many outputs or pairs of classes whose variables alone would not fit."""
    n_rows, n_classes, n_bytes = data.n_rows, data.n_classes, n_fits * variable_bytes(data)
    if n_bytes > 1 << 26 and data.n_heads:
        what = f"Training {data.n_heads:,} outputs on {n_rows:,} rows"
        remedy = "Fit fewer outputs at a time, or use a linear model or an LS-SVM."
        require_memory(cpu_backend(), n_bytes, what, remedy)
    elif n_bytes > 1 << 26 and n_classes:
        require_memory(
            cpu_backend(),
            n_bytes,
            f"One-vs-one training of {n_classes:,} classes on {n_rows:,} rows",
            "Use fewer classes or rows, or a one-vs-rest model such as LinearSVC. If the target "
            "is a quantity, use SVR.",
        )


def check_feasible(data: TrainingData, weight: np.ndarray | None, settings: SvmSettings) -> None:
    """Refuse a problem that has no solution, before any kernel value is computed."""
    if settings.form == "nu_svr" and math.isinf(settings.C):
        raise ValueError("C=inf leaves nu-SVR without a solution. Use a finite C, or SVR.")
    y, classes = data.y, data.classes
    if classes is None or (weight is None and settings.form == "c_svc"):
        return
    assert y is not None
    if data.is_multilabel and weight is not None and not weight.any():
        raise ValueError("Every row has zero weight once class_weight is applied.")
    any_weight = None if weight is None else weight.reshape(len(y), -1).max(axis=1)
    if not data.is_multilabel and np.count_nonzero(np.bincount(y, any_weight)) < 2:
        consequence = ", so the specified nu is infeasible" if settings.form == "nu_svc" else ""
        raise ValueError(
            "Invalid input - all samples with positive weights belong to the same class"
            f"{consequence}. At least two classes need a positive sample_weight and class_weight."
        )
    if settings.form != "nu_svc":
        return
    names, unit = classes.tolist(), "rows" if weight is None else "in weight"
    if data.n_heads:
        heads = zip(data.heads(), columns_of(weight, data.n_heads), strict=True)
        sides = np.array([np.bincount(head.y, own, minlength=2) for head, own in heads])  # type: ignore[arg-type]
        limits = np.where(sides.all(axis=1), sides.min(axis=1) / sides.sum(axis=1).clip(1e-300), 1)
        (rest, own), limit = sides[worst := limits.argmin()], 2 * limits[worst]
        kind = "label" if data.is_multilabel else "class"
        whom = f"{kind} {names[worst]!r} ({own:g} {unit}) and the rest ({rest:g} {unit})"
    else:
        totals = np.bincount(y, weight, minlength=len(classes))
        small, large = np.where(totals > 0, totals, np.inf).argmin(), totals.argmax()
        limit = 2 * totals[small] / (totals[small] + totals[large])
        whom = f"classes {names[large]!r} ({totals[large]:g} {unit}) and "
        whom += f"{names[small]!r} ({totals[small]:g} {unit})"
    if settings.nu > limit * (1 + 1e-12):
        digits = 2 - math.floor(math.log10(limit))
        raise ValueError(
            f"The specified nu is infeasible: nu={settings.nu:g} for {whom} exceeds "
            f"twice the smaller class's share. "
            f"Use nu <= {math.floor(limit * 10**digits) / 10**digits:g}, or SVC."
        )
