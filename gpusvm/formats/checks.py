"""Checks that a model from a file or a pickle is consistent.

Compiled code trusts the arrays that it is given, so every shape, index and offset is checked here.
"""

from __future__ import annotations

import math
from numbers import Integral, Real
from typing import Any

import numpy as np

from ..backends import is_sparse
from ..backends.csr import INT32_MAX
from ..backends.protocol import KERNEL_NAMES
from ..models.approximate import FourierModel, TableModel
from ..models.fitted import OTHER_RULES, RULES, FittedModel
from ..models.kernel import KernelModel
from ..models.linear import LinearModel
from ..models.probability import N_DENSITY_MARKS
from ..models.steps import SCALERS, SKIPPED, Step

FLOATS, INTEGERS = ("float64", "float32"), ("int64", "int32")


def check_model(fitted: FittedModel) -> None:
    """Raise ValueError unless the parts of a model, all on the host, fit together.

    The parameters, the details and the labels' values are not examined.
    """
    name, model = fitted.estimator, fitted.model
    is_known = isinstance(name, str) and name in RULES
    _require(is_known, f"unknown estimator {name!r}; a later release may know it")
    if (rule := fitted.other_rule) is not None:
        _require(name in OTHER_RULES.get(rule, ()), f"{name} has no rule {rule!r}")
    has_classes = RULES[name].startswith("one-vs")
    _require(has_classes == (fitted.classes is not None), f"the labels do not fit {name}")
    labels = fitted.classes if has_classes else fitted.labels
    n_classes = 0 if labels is None else len(labels)
    if fitted.n_features is not None:
        _check_count(fitted.n_features, "n_features", 1)
    _check_count(fitted.first_index, "first_index", 0, 1)

    is_linear = name.startswith(("Linear", "Logistic"))
    _require(isinstance(model, LinearModel) == is_linear, f"{name} has another kind of model")
    if isinstance(model, TableModel):
        _check_table(model)
    else:
        _check_array(model.intercept, "intercept", (None,), may_be_infinite=True)
    if isinstance(model, LinearModel):
        _check_array(model.weights, "weights", (None, len(model.intercept)))
    elif isinstance(model, KernelModel):
        _check_kernel(model, n_classes if fitted.rule == "one-vs-one" else None, fitted.n_features)
    elif isinstance(model, FourierModel):
        _check_array(model.coef, "coef", (None, len(model.intercept)))
        _check_array(model.frequencies, "frequencies", (None, len(model.coef)))
        _check_array(model.phases, "phases", (len(model.coef),))
        _require(len(model.coef), "there are no Fourier features")
    if isinstance(model, KernelModel | LinearModel):
        _check_number(model.scale, "scale", 0)
    else:
        _require(fitted.n_features, "n_features is missing")

    fits = fitted.n_features in (None, fitted.width) and 0 < fitted.width <= INT32_MAX
    _require(fits, "n_features does not fit the model")
    _check_names(fitted.feature_names, fitted.n_features)
    _check_decision_rule(fitted, n_classes)
    if fitted.pipeline is not None:
        check_pipeline(fitted)


def _check_names(names: Any, n_features: int | None) -> None:
    if names is not None:
        texts = isinstance(names, list) and all(isinstance(each, str) for each in names)
        _require(texts and len(names) == n_features, "the feature names do not fit")


def check_pipeline(fitted: FittedModel) -> None:
    """Raise ValueError unless the steps end in the model, and have its width."""
    assert fitted.pipeline is not None
    _require(fitted.pipeline.kind == "Pipeline", "the steps are not in a Pipeline")
    _check_step(fitted.pipeline, fitted.n_features, is_last=True)


def _check_step(step: Step, n_features: int | None, is_last: bool) -> None:
    _require(isinstance(step.name, str), f"the name of the step {step.name!r} is not a string")
    fault = "is a Pipeline without steps" if step.kind == "Pipeline" else "has steps of its own"
    _require(bool(step.steps) == (step.kind == "Pipeline"), f"the step {step.name!r} {fault}")
    for inner in step.steps:
        _check_step(inner, n_features, is_last and inner is step.steps[-1])
    try:
        is_known = step.kind in ("Pipeline", "model", *SCALERS, *SKIPPED)
        _require(is_known, f"unknown kind {step.kind!r}; a later release may know it")
        _require(step.steps or is_last == (step.kind == "model"), "the SVM must be the last step")
        _check_names(step.feature_names, n_features)
        if step.kind in SCALERS:
            _check_scaler(step, n_features)
    except (ValueError, KeyError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ValueError(f"in the step {step.name!r}, {cause}") from error


def _check_scaler(step: Step, n_features: int | None) -> None:
    _require(n_features, "n_features is missing")
    _require(step.output is None or isinstance(step.output, str), "bad output")
    for key, value in step.attributes.items():
        fits = value is None or (
            isinstance(value, np.ndarray) and value.shape in ((), (n_features,))
        )
        _require(key in SCALERS[step.kind], f"there is no attribute {key}_")
        _require(fits, f"{key}_ does not fit the model's {n_features} features")
    for name, operand in step.arithmetic():
        what, length = ("the range", 2) if name == "clip" else (f"what to {name}", n_features)
        _check_array(operand, what, (length,), FLOATS + INTEGERS)
        _require(name != "divide" or operand.all(), "a scale is zero")
        _require(name != "clip" or operand[0] <= operand[1], "the range does not ascend")


def _check_decision_rule(fitted: FittedModel, k: int) -> None:
    """The outputs, the order of ties and the terms of probabilities, for `k` labels."""
    name, rule, n_outputs = fitted.estimator, fitted.rule, fitted.model.n_outputs
    wanted = {"one-vs-one": k * (k - 1) // 2, "one-vs-rest": 1 if k == 2 else k}.get(rule, 1)
    if rule == "multilabel":
        wanted = k
        _require(k > 1 and fitted.order is None, "bad labels of a multilabel model")
    several_targets = rule == "regression" and n_outputs > 1
    _require(n_outputs == wanted or several_targets, f"there should be {wanted} outputs")
    if fitted.order is not None:
        _check_array(fitted.order, "order", (k,), INTEGERS)
        _require(k and (np.sort(fitted.order) == np.arange(k)).all(), "bad order")
    if fitted.platt is not None:
        _require(rule == "one-vs-one", f"{name} has no pairs of classes")
        _check_array(fitted.platt, "platt", (2, wanted))
    if fitted.temperature is not None:
        _check_number(fitted.temperature, "temperature", 1e-300)
        _require(fitted.platt is not None and k > 1, "only pairs of classes have a temperature")
    if fitted.sigmoids is not None:
        able = rule in ("one-vs-rest", "multilabel") and name != "LinearSVC"
        _require(able, f"{name} has no sigmoids")
        _check_array(fitted.sigmoids, "sigmoids", (2, wanted))
    if (marks := fitted.density_marks) is not None:
        _check_array(marks, "density_marks", (N_DENSITY_MARKS,))
        _require(rule == "one-class" and (marks[:-1] <= marks[1:]).all(), "bad density_marks")
    if fitted.noise_scale is not None:
        _check_number(fitted.noise_scale, "noise_scale")
    _require(not fitted.multinomial or name == "LogisticRegression", f"{name} is not multinomial")


def _check_kernel(model: KernelModel, n_classes: int | None, n_features: int | None) -> None:
    """`n_classes` is given for a one-vs-one model."""
    kernel, coef, rows = model.kernel, model.coef, model.indices
    _require(kernel.name in KERNEL_NAMES, f"unknown kernel {kernel.name!r}")
    _check_number(kernel.gamma, "gamma", 0)
    _check_count(kernel.degree, "degree", 0)
    _check_number(kernel.coef0, "coef0")
    n_columns = len(model.intercept) if n_classes is None else n_classes - 1
    _check_array(coef, "coef", (None, n_columns))
    _require(n_columns or not len(coef), "a model of one class has vectors")
    if n_classes is None:
        _require(model.segments is None, "only a one-vs-one model has segments")
    else:
        _check_offsets(model.segments, "segments", n_classes, len(coef))
    if rows is not None:
        _check_array(rows, "rows", (len(coef),), INTEGERS)
        _require(rows.min(initial=0) >= 0, "a training row is negative")

    vectors: Any = model.vectors
    if kernel.name == "precomputed":
        needed = len(coef) if rows is None else int(rows.max(initial=-1)) + 1
        _require(vectors is None, "a precomputed kernel has no vectors")
        _require(needed <= (n_features or INT32_MAX), "a training row is out of range")
        _require(rows is not None or n_features in (None, needed), "the training rows are missing")
        return
    if is_sparse(vectors):
        _check_sparse(vectors, len(coef))
        vectors = vectors.data
    else:
        _check_array(vectors, "vectors", (len(coef), None))
    _require(kernel.name != "chi2" or vectors.min(initial=0) >= 0, "a chi2 vector is negative")


def _check_sparse(vectors: Any, n_vectors: int) -> None:
    """SciPy's own checks and cached flags cannot be used, as they follow the indices."""
    _require(vectors.format == "csr" and vectors.shape[0] == n_vectors, "bad sparse vectors")
    _check_count(vectors.shape[1], "width", 1)
    indices, indptr = vectors.indices, vectors.indptr
    _check_array(vectors.data, "values", (None,))
    _check_array(indices, "indices", vectors.data.shape, INTEGERS)
    _check_offsets(indptr, "indptr", n_vectors, len(indices))
    in_range = indices.min(initial=0) >= 0 and indices.max(initial=0) < vectors.shape[1]
    _require(in_range, "a feature index is out of range")
    descents = np.flatnonzero(indices[1:] <= indices[:-1]) + 1
    at_row_starts = indptr[np.searchsorted(indptr, descents)] == descents
    _require(at_row_starts.all(), "a vector's indices do not ascend")


def _check_table(model: TableModel) -> None:
    _check_array(model.levels, "levels", (None,))
    _check_array(model.counts, "counts", (None,), INTEGERS)
    _check_array(model.table, "table", (None, None))
    sizes = model.counts.tolist()
    fits = min(sizes, default=0) > 0 and sum(sizes) == len(model.levels)
    fits = fits and np.log2(model.counts).sum() < 62 and math.prod(sizes) == len(model.table)
    _require(fits, "the table does not fit its levels")
    _require(np.abs(model.levels).max() <= np.finfo(np.float32).max, "a level is too large")
    axes = (axis.astype(np.float32) for axis in model.axes())
    _require(all((axis[:-1] < axis[1:]).all() for axis in axes), "the levels do not ascend")


def _require(condition: Any, complaint: str) -> None:
    if not condition:
        raise ValueError(complaint)


def _check_array(
    array: Any,
    name: str,
    shape: tuple[int | None, ...],
    types: tuple[str, ...] = FLOATS,
    may_be_infinite: bool = False,
) -> None:
    """In `shape`, None is any length."""
    is_typed = isinstance(array, np.ndarray) and array.dtype.name in types and array.dtype.isnative
    wanted = f"a {len(shape)}-d {types[0]} array"
    _require(is_typed and array.ndim == len(shape), f"{name} is not {wanted}")
    fits = all(length in (None, n) for length, n in zip(shape, array.shape, strict=True))
    _require(fits, f"{name} has the shape {array.shape}, which does not fit the rest of the model")
    is_sound = ~np.isnan(array) if may_be_infinite else np.isfinite(array)
    _require(is_sound.all(), f"{name} is not finite")


def _check_offsets(offsets: Any, name: str, count: int, total: int) -> None:
    _check_array(offsets, name, (count + 1,), INTEGERS)
    ascends = offsets[0] == 0 and offsets[-1] == total and (offsets[:-1] <= offsets[1:]).all()
    _require(ascends, f"{name} does not ascend from 0 to {total}")


def _check_number(value: Any, name: str, low: float = -math.inf) -> None:
    is_finite = isinstance(value, Real) and math.isfinite(value)
    _require(is_finite and value >= low, f"bad {name}")


def _check_count(value: Any, name: str, low: int, high: int = INT32_MAX) -> None:
    is_whole = isinstance(value, Integral) and not isinstance(value, bool)
    _require(is_whole and low <= value <= high, f"bad {name}")
