"""The native file's content. Every name here is part of the format, so none follows a class.

A file may come from anywhere, and compiled code trusts the arrays that it is given: `read` checks
every shape, index and offset.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..backends.protocol import KERNEL_NAMES, Kernel
from ..models.approximate import FourierModel, TableModel
from ..models.arrays import is_sparse
from ..models.fitted import N_DENSITY_MARKS, RULES, FittedModel, Model
from ..models.kernel import KernelModel
from ..models.linear import LinearModel
from ..models.widths import AnyWidthKernelModel, AnyWidthLinearModel
from . import container
from .files import FormatError, Reader
from .rows import MAX_INDEX
from .values import decode, decode_labels, encode, encode_labels


def _floats(array: Any) -> np.ndarray | None:
    return None if array is None else np.asarray(array, np.float64)


def _integers(array: Any) -> np.ndarray | None:
    return None if array is None else np.asarray(array, np.int64)


def _describe(model: Model) -> dict[str, Any]:
    if isinstance(model, TableModel):
        arrays = {"levels": _floats(model.levels), "counts": _integers(model.counts)}
        return {"kind": "table", **arrays, "table": _floats(model.table)}
    intercept = _floats(model.intercept)
    if isinstance(model, FourierModel):
        arrays = {"frequencies": _floats(model.frequencies), "phases": _floats(model.phases)}
        return {"kind": "fourier", **arrays, "coef": _floats(model.coef), "intercept": intercept}
    shared = {"intercept": intercept, "scale": float(model.scale)}
    if isinstance(model, LinearModel):
        return {"kind": "linear", "weights": model.weights, **shared}
    vectors: Any = model.vectors
    if is_sparse(vectors):
        vectors = {
            "width": int(vectors.shape[1]),
            "indptr": _integers(vectors.indptr),
            "indices": vectors.indices.astype(np.int32, copy=False),
            "values": vectors.data,
        }
    return {
        "kind": "kernel",
        "kernel": model.kernel.name,
        "gamma": float(model.kernel.gamma),
        "degree": int(model.kernel.degree),
        "coef0": float(model.kernel.coef0),
        "vectors": vectors,
        "coef": _floats(model.coef),
        "segments": _integers(model.segments),
        "rows": _integers(model.indices),
        **shared,
    }


def write(predictor: FittedModel, stream: Any) -> None:
    document = {
        "estimator": predictor.estimator,
        "parameters": {key: encode(x, key) for key, x in sorted(predictor.parameters.items())},
        "n_features": predictor.n_features,
        "first_index": predictor.first_index,
        "feature_names": predictor.feature_names,
        "classes": None if predictor.classes is None else encode_labels(predictor.classes),
        "order": _integers(predictor.order),
        "platt": _floats(predictor.platt),
        "couples_two": predictor.couples_two,
        "sigmoids": _floats(predictor.sigmoids),
        "noise_scale": predictor.noise_scale,
        "density_marks": _floats(predictor.density_marks),
        "model": _describe(predictor.model),
        "details": {key: encode(x, key) for key, x in sorted(predictor.details.items())},
    }
    container.write(document, stream)


def require(condition: Any, complaint: str) -> None:
    if not condition:
        raise ValueError(complaint)


def _array(entries: Any, key: str, shape: tuple[int | None, ...], *types: str) -> np.ndarray:
    """The array under `key`, float64 unless `types` says otherwise; None is any length."""
    array, types = entries[key], types or ("float64",)
    is_typed = isinstance(array, np.ndarray) and array.dtype.name in types
    require(
        is_typed and array.ndim == len(shape), f"{key} is not a {len(shape)}-d {types[0]} array"
    )
    fits = all(wanted in (None, n) for wanted, n in zip(shape, array.shape, strict=True))
    require(fits, f"{key} has the shape {array.shape}, which does not fit the rest of the model")
    return array


def _optional(entries: Any, key: str, shape: tuple[int | None, ...], *types: str) -> Any:
    return None if entries[key] is None else _array(entries, key, shape, *types)


def _number(entries: Any, key: str, low: float = -math.inf) -> float:
    value = entries[key]
    require(type(value) in (int, float) and math.isfinite(value) and value >= low, f"bad {key}")
    return float(value)


def _count(entries: Any, key: str, low: int, high: int = MAX_INDEX + 1) -> int:
    require(type(entries[key]) is int and low <= entries[key] <= high, f"bad {key}")
    return entries[key]


def _offsets(entries: Any, key: str, count: int, total: int) -> np.ndarray:
    offsets = _array(entries, key, (count + 1,), "int64")
    ascends = offsets[0] == 0 and offsets[-1] == total and (offsets[:-1] <= offsets[1:]).all()
    require(ascends, f"{key} does not ascend from 0 to {total}")
    return offsets


def _sparse_vectors(entries: dict[str, Any], n_vectors: int) -> Any:
    from scipy.sparse import csr_matrix

    width, values = (
        _count(entries, "width", 1),
        _array(entries, "values", (None,), "float64", "float32"),
    )
    indices = _array(entries, "indices", values.shape, "int32")
    indptr = _offsets(entries, "indptr", n_vectors, len(values))
    require(indices.view(np.uint32).max(initial=0) < width, "a feature index is out of range")
    vectors = csr_matrix((values, indices, indptr), shape=(n_vectors, width))
    require(vectors.has_canonical_format, "a vector's indices do not ascend")
    return vectors


def _kernel_model(entries: Any, n_pairs_classes: int | None, n_features: int | None) -> KernelModel:
    require(entries["kernel"] in KERNEL_NAMES, f"unknown kernel {entries['kernel']!r}")
    gamma, degree = _number(entries, "gamma", 0), _count(entries, "degree", 0)
    kernel = Kernel(entries["kernel"], gamma, degree, _number(entries, "coef0"))
    intercept = _array(entries, "intercept", (None,))
    n_columns = len(intercept) if n_pairs_classes is None else n_pairs_classes - 1
    coef = _array(entries, "coef", (None, n_columns))
    require(n_columns or not len(coef), "a model of one class has vectors")
    segments = vectors = None
    if n_pairs_classes is not None:
        segments = _offsets(entries, "segments", n_pairs_classes, len(coef))
    rows = _optional(entries, "rows", (len(coef),), "int64")
    require(rows is None or rows.min(initial=0) >= 0, "a training row is negative")
    if kernel.name == "precomputed":
        needed = len(coef) if rows is None else int(rows.max(initial=-1)) + 1
        require(needed <= (n_features or MAX_INDEX), "a training row is out of range")
        require(rows is not None or n_features in (None, needed), "the training rows are missing")
    elif isinstance(entries["vectors"], dict):
        vectors = _sparse_vectors(entries["vectors"], len(coef))
    else:
        vectors = _array(entries, "vectors", (len(coef), None), "float64", "float32")
    if kernel.name == "chi2" and len(coef):
        require(vectors.min() >= 0, "a vector of the chi2 kernel is negative")  # type: ignore[union-attr]
    build = KernelModel if n_features else AnyWidthKernelModel
    return build(kernel, vectors, coef, intercept, segments, rows, _number(entries, "scale", 0))


def _model(entries: Any, n_pairs_classes: int | None, n_features: int | None) -> Model:
    kind = entries["kind"]
    if kind == "kernel":
        return _kernel_model(entries, n_pairs_classes, n_features)
    require(kind == "linear" or n_features, "n_features is missing")
    if kind == "table":
        levels, counts = (
            _array(entries, "levels", (None,)),
            _array(entries, "counts", (None,), "int64"),
        )
        table = _array(entries, "table", (None, None))
        sizes = counts.tolist()
        fits = min(sizes) > 0 and sum(sizes) == len(levels) and np.log2(counts).sum() < 62
        require(fits and math.prod(sizes) == len(table), "the table does not fit its levels")
        model = TableModel(levels, counts, table)
        with np.errstate(all="raise", under="ignore"):
            ascends = all((np.diff(axis.astype(np.float32)) > 0).all() for axis in model.axes())
        require(ascends, "a feature's levels do not ascend")
        return model
    intercept = _array(entries, "intercept", (None,))
    if kind == "fourier":
        coef = _array(entries, "coef", (None, len(intercept)))
        frequencies = _array(entries, "frequencies", (None, len(coef)))
        require(len(coef), "there are no Fourier features")
        return FourierModel(frequencies, _array(entries, "phases", (len(coef),)), coef, intercept)
    require(kind == "linear", f"unknown kind of model {kind!r}")
    weights = _array(entries, "weights", (None, len(intercept)), "float64", "float32")
    build = LinearModel if n_features else AnyWidthLinearModel
    return build(weights, intercept, _number(entries, "scale", 0))


def _predictor(document: Any) -> FittedModel:
    estimator = document["estimator"]
    require(estimator in RULES, f"unknown estimator {estimator!r}; a later release may know it")
    rule, classes = RULES[estimator], None
    k = 2 if rule == "one-class" else 0
    if rule.startswith("one-vs"):
        classes = decode_labels(document["classes"])
        k = len(classes)
    n_features = None if document["n_features"] is None else _count(document, "n_features", 1)
    model = _model(document["model"], k if rule == "one-vs-one" else None, n_features)
    is_linear = estimator.startswith(("Linear", "Logistic"))
    require(isinstance(model, LinearModel) == is_linear, f"{estimator} has another kind of model")
    outputs = {"one-vs-one": k * (k - 1) // 2, "one-vs-rest": 1 if k == 2 else k}.get(rule, 1)
    several_targets = estimator == "LSSVMRegressor" and model.n_outputs > 1
    require(model.n_outputs == outputs or several_targets, f"there should be {outputs} outputs")

    order = _optional(document, "order", (k,), "int64")
    require(order is None or (k and (np.sort(order) == np.arange(k)).all()), "bad order")
    platt = _optional(document, "platt", (2, outputs))
    require(platt is None or rule == "one-vs-one", f"{estimator} has no pairs of classes")
    sigmoids = _optional(document, "sigmoids", (2, outputs))
    require(sigmoids is None or estimator == "LSSVMClassifier", f"{estimator} has no sigmoids")
    marks = _optional(document, "density_marks", (N_DENSITY_MARKS,))
    ascends = marks is None or (rule == "one-class" and (marks[:-1] <= marks[1:]).all())
    require(ascends, "bad density_marks")
    names = document["feature_names"]
    if names is not None:
        texts = isinstance(names, list) and all(isinstance(name, str) for name in names)
        require(texts and len(names) == n_features, "the feature names do not fit the model")
    predictor = FittedModel(
        estimator,
        model,
        classes,
        order,
        platt,
        document["couples_two"] is True,
        sigmoids,
        None if document["noise_scale"] is None else _number(document, "noise_scale"),
        marks,
        n_features,
        _count(document, "first_index", 0, 1),
        names,
        {key: decode(value) for key, value in document["parameters"].items()},
        {key: decode(value) for key, value in document["details"].items()},
    )
    fits = n_features in (None, predictor.width) and 0 < predictor.width <= MAX_INDEX + 1
    require(fits, "n_features does not fit the model")
    return predictor


# What a value of the wrong type or a missing key in the document can raise.
DAMAGE = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)


def read(reader: Reader) -> FittedModel:
    document = container.read(reader)
    try:
        return _predictor(document)
    except DAMAGE as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise FormatError(f"not a valid model: {cause}", reader.name) from error
