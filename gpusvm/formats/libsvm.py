"""LIBSVM's model files."""

from __future__ import annotations

import warnings
from dataclasses import replace
from typing import Any

import numpy as np

from ..backends.protocol import Kernel
from ..backends.votes import class_pairs
from ..models.fitted import FittedModel, with_default_ties
from ..models.kernel import KernelModel, reordered_pairs
from ..models.probability import N_DENSITY_MARKS
from ..models.widths import AnyWidthKernelModel
from .files import Reader
from .header import MAX_CLASSES, Header, cannot_hold, header_text, whole_labels
from .rows import MAX_INDEX, SMALL, ParsedRows

# Both in the order of svm-train's -s and -t.
ESTIMATORS = {
    "c_svc": "SVC",
    "nu_svc": "NuSVC",
    "one_class": "OneClassSVM",
    "epsilon_svr": "SVR",
    "nu_svr": "NuSVR",
}
KERNELS = {
    "linear": "linear",
    "polynomial": "poly",
    "rbf": "rbf",
    "sigmoid": "sigmoid",
    "precomputed": "precomputed",
}
KERNEL_PARAMETERS = {
    "poly": ("degree", "gamma", "coef0"),
    "rbf": ("gamma",),
    "sigmoid": ("gamma", "coef0"),
    "laplacian": ("gamma",),
    "chi2": ("gamma",),
}
KEYS = (
    *("svm_type", "kernel_type", "degree", "gamma", "coef0", "nr_class", "total_sv", "rho"),
    *("label", "probA", "probB", "prob_density_marks", "nr_sv", "coef"),
)
# LIBSVM's rho is infinite where a class had no weight, or with nu = 1. This stands for it in the
# model: it outweighs every sum of kernel values, yet keeps scores and probabilities finite.
HUGE_RHO = 1e30
WRITTEN_ENTRIES = 1 << 21


def read(reader: Reader, small: int = SMALL) -> FittedModel:
    header = Header(reader, KEYS, "SV")
    estimator = ESTIMATORS[header.choice("svm_type", ESTIMATORS)]
    name = KERNELS.get(word := header.choice("kernel_type", [*KERNELS, "poly"]), word)
    settings: dict[str, Any] = {
        key: header.integer(key) if key == "degree" else header.number(key)
        for key in KERNEL_PARAMETERS.get(name, ())
    }
    if settings.get("gamma", 0) < 0:
        header.refuse("gamma", "is negative")
    classifies = estimator.endswith("SVC")
    k = header.integer("nr_class", *((1, MAX_CLASSES) if classifies else (2, 2)))
    n_vectors, n_pairs = header.integer("total_sv", 0, MAX_INDEX * (k > 1)), k * (k - 1) // 2
    rho = header.numbers("rho", n_pairs, may_be_infinite=True)
    intercept = -np.nan_to_num(rho, posinf=HUGE_RHO, neginf=-HUGE_RHO)

    found: dict[str, Any] = {}
    segments = None
    if classifies:
        found["classes"], found["order"] = header.classes(k)
        segments = np.concatenate([[0], np.cumsum(header.integers("nr_sv", k))])
        if segments[-1] != n_vectors:
            header.refuse("nr_sv", f"adds up to {segments[-1]}, but total_sv is {n_vectors}")
        if "probA" in header or "probB" in header:
            found["platt"] = np.stack([header.numbers(key, n_pairs) for key in ("probA", "probB")])
            # LIBSVM fails to fit a sigmoid to infinite values, and leaves it flat.
            found["platt"][0, np.isinf(rho)] = -1.0
    # R's e1071 gives the other types lines of zeros for label, nr_sv, probA and probB.
    elif any(key in header and header.numbers(key, 2).any() for key in ("label", "nr_sv")):
        header.refuse("svm_type", "is not a classifier's, but the header lists classes")
    elif estimator == "OneClassSVM" and "prob_density_marks" in header:
        found["density_marks"] = header.numbers("prob_density_marks", N_DENSITY_MARKS)
        if (np.diff(found["density_marks"]) < 0).any():
            header.refuse("prob_density_marks", "is not ascending")
    elif estimator != "OneClassSVM" and "probA" in header:
        found["noise_scale"] = header.number("probA") or None

    rows = header.body("total_sv", n_vectors, k - 1)
    vectors = indices = None
    if name == "precomputed":
        indices = serial_numbers(rows, MAX_INDEX)
    else:
        first = found["first_index"] = rows.first_index
        vectors = rows.to_matrix(first, max(rows.largest_index + 1 - first, 1), small)
    model = AnyWidthKernelModel(
        Kernel(name, **settings), vectors, rows.leading, intercept, segments, indices
    )
    parameters = {"kernel": name, **settings}
    if "platt" in found:
        parameters["probability"] = True
    fitted = FittedModel(estimator, model, parameters=parameters, **found)
    return _renumbered(fitted, np.argsort(found["order"])) if classifies else fitted


def serial_numbers(rows: ParsedRows, n_rows: int) -> np.ndarray:
    """Which training row, from 0, each row of a precomputed kernel says that it is."""
    starts = rows.indptr[:-1]
    serials = np.append(rows.values, np.float64(0))[starts]
    bad = (np.diff(rows.indptr) == 0) | (np.append(rows.indices, np.int32(1))[starts] != 0)
    bad |= (serials != serials.round()) | (serials < 1) | (serials > n_rows)
    if bad.any():
        message = f"with a precomputed kernel a row needs 0:N, its number from 1 to {n_rows}"
        raise rows.error(message, bad.argmax())
    return serials.astype(np.int64) - 1


def _renumbered(fitted: FittedModel, order: np.ndarray) -> FittedModel:
    """Move the old class ``order[i]`` to place i, in the model and its sigmoids only."""
    assert isinstance(fitted.model, KernelModel)
    if (np.diff(order) > 0).all():
        return fitted
    platt = fitted.platt
    if platt is not None:
        pairs, flips = reordered_pairs(order)
        platt = np.stack([platt[0, pairs], platt[1, pairs] * flips])
    return replace(fitted, model=fitted.model.with_classes(order), platt=platt)


def _as_pairs(fitted: FittedModel) -> FittedModel:
    """A one-vs-rest kernel model in one-vs-one form.

    With ``f_i - f_j`` as the value of each pair, the largest f wins all of its votes. A pair's sum
    runs over its own two classes, so every class but the last gets a copy of all the vectors.
    """
    model: Any = fitted.model
    assert fitted.classes is not None
    k, n_vectors = len(fitted.classes), len(model.coef)
    indices = np.arange(n_vectors) if model.indices is None else model.indices
    if k == 2:
        rows = np.argsort(model.coef[:, 0] > 0, kind="stable")
        coef, intercept = -model.coef[rows], -model.intercept
        segments = np.array([0, np.sum(model.coef <= 0), n_vectors])
        order = fitted.listed_order
        if fitted.sigmoids is not None:
            fitted = replace(fitted, platt=fitted.sigmoids * [[-1], [1]])
    elif fitted.sigmoids is not None:
        raise cannot_hold("libsvm", "one-vs-rest probabilities of more than two classes")
    else:
        rows = np.tile(np.arange(n_vectors), k - 1)
        blocks = [model.coef[:, [i]] - model.coef[:, 1:] for i in range(k - 1)]
        coef = np.concatenate([block * (np.arange(1, k) > i) for i, block in enumerate(blocks)])
        first, second = class_pairs(k)
        intercept = model.intercept[first] - model.intercept[second]
        segments = np.minimum(np.arange(k + 1), k - 1) * n_vectors
        # A pair value of zero goes to the class listed later.
        order = fitted.listed_order[::-1]
    vectors = None if model.vectors is None else model.vectors[rows]
    paired = KernelModel(model.kernel, vectors, coef, intercept, segments, indices[rows])
    return replace(fitted, estimator="SVC", model=paired, order=order, other_rule=None)


def write(fitted: FittedModel, stream: Any) -> None:
    if not isinstance(fitted.model, KernelModel):
        several = fitted.rule in ("multilabel", "regression") and fitted.model.n_outputs > 1
        linear = hasattr(fitted.model, "weights") and not several
        way_out = f"format={'liblinear' if linear else 'native'!r}"
        raise cannot_hold("libsvm", "a model without support vectors", way_out)
    kernel = fitted.model.kernel
    if kernel.name not in KERNELS.values():
        raise cannot_hold("libsvm", f"the {kernel.name} kernel")
    if fitted.rule == "multilabel":
        raise cannot_hold("libsvm", "a multilabel classifier")
    if fitted.breaks_ties:
        raise cannot_hold("libsvm", "break_ties=True", "set_params(break_ties=False) first")
    if fitted.temperature is not None:
        warnings.warn(
            "LIBSVM has no temperature scaling, so the file holds the pairs' sigmoids, and gives "
            "the probabilities of calibration='coupling'. Labels and decision values are the same.",
            stacklevel=4,
        )
    labels = None
    if fitted.classes is not None:
        labels = whole_labels(fitted, "libsvm")
        if fitted.rule == "one-vs-rest" and len(labels) > 1:
            fitted = _as_pairs(fitted)
        labels = labels[fitted.listed_order]
        fitted = _renumbered(fitted, fitted.listed_order)
    elif fitted.model.n_outputs > 1:
        raise cannot_hold("libsvm", f"a regressor with {fitted.model.n_outputs} targets")
    else:
        fitted = with_default_ties(fitted)

    model: Any = fitted.model
    types = {estimator: name for name, estimator in ESTIMATORS.items()}
    platt, rho = fitted.platt, 0.0 - model.intercept
    entries = {
        "svm_type": types.get(fitted.estimator, "epsilon_svr"),
        "kernel_type": next(key for key, name in KERNELS.items() if name == kernel.name),
        **{key: getattr(kernel, key) for key in KERNEL_PARAMETERS.get(kernel.name, ())},
        "nr_class": 2 if labels is None else len(labels),
        "total_sv": len(model.coef),
        "rho": np.where(abs(rho) == HUGE_RHO, np.copysign(np.inf, rho), rho),
        "label": labels,
        "probA": fitted.noise_scale if platt is None else platt[0],
        "probB": None if platt is None else platt[1],
        "prob_density_marks": fitted.density_marks,
        "nr_sv": None if labels is None else np.diff(model.segments),
    }
    stream.write(header_text(entries, "SV"))
    vectors, first_index = model.vectors, fitted.first_index
    if vectors is None:
        indices = np.arange(len(model.coef)) if model.indices is None else model.indices
        vectors, first_index = indices[:, None] + 1.0, 0
    # A sparse matrix's size is its number of stored entries.
    step = max(1, WRITTEN_ENTRIES * len(model.coef) // (vectors.size + model.coef.size + 1))
    for start in range(0, len(model.coef), step):
        coef = model.coef[start : start + step] + 0.0
        stream.write(ParsedRows.of_matrix(coef, vectors[start : start + step], first_index).text())
