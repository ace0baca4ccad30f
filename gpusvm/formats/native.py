"""The native file's content. Its keys are part of the format: keep them when a field is renamed."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..backends.protocol import Kernel
from ..models.approximate import FourierModel, TableModel
from ..models.arrays import is_sparse
from ..models.fitted import FittedModel, Model
from ..models.kernel import KernelModel
from ..models.linear import LinearModel
from ..models.widths import AnyWidthKernelModel, AnyWidthLinearModel
from . import container
from .checks import check_model
from .container import VERSION as VERSION
from .files import FormatError, Reader
from .values import decode, decode_labels, encode, encode_labels

# Keys whose values become the fields of the same names as they are.
PLAIN_KEYS = (
    *("estimator", "n_features", "first_index", "feature_names", "order"),
    *("platt", "sigmoids", "noise_scale", "density_marks"),
)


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


def to_document(fitted: FittedModel) -> dict[str, Any]:
    """A model on the host as JSON values and NumPy arrays, laid out as `VERSION` says."""
    return {
        "estimator": fitted.estimator,
        "parameters": {key: encode(x, key) for key, x in sorted(fitted.parameters.items())},
        "n_features": fitted.n_features,
        "first_index": fitted.first_index,
        "feature_names": fitted.feature_names,
        "classes": None if fitted.classes is None else encode_labels(fitted.classes),
        "order": _integers(fitted.order),
        "platt": _floats(fitted.platt),
        "couples_two": fitted.couples_two,
        "sigmoids": _floats(fitted.sigmoids),
        "multinomial": bool(fitted.multinomial),
        "noise_scale": fitted.noise_scale,
        "density_marks": _floats(fitted.density_marks),
        "model": _describe(fitted.model),
        "details": {key: encode(x, key) for key, x in sorted(fitted.details.items())},
    }


def _sparse_vectors(entries: dict[str, Any]) -> Any:
    from scipy.sparse import csr_matrix

    # SciPy would round or wrap indices of another type.
    indices = entries["indices"].astype(np.int32, casting="safe", copy=False)
    indptr = entries["indptr"].astype(np.int64, casting="safe", copy=False)
    shape = len(indptr) - 1, entries["width"]
    return csr_matrix((entries["values"], indices, indptr), shape=shape)


def _model(entries: Any, any_width: bool) -> Model:
    def parts(*keys: str) -> list[Any]:
        return [entries[key] for key in keys]

    kind = entries["kind"]
    if kind == "table":
        return TableModel(*parts("levels", "counts", "table"))
    if kind == "fourier":
        return FourierModel(*parts("frequencies", "phases", "coef", "intercept"))
    if kind == "linear":
        linear = AnyWidthLinearModel if any_width else LinearModel
        return linear(*parts("weights", "intercept", "scale"))
    if kind != "kernel":
        raise ValueError(f"unknown kind of model {kind!r}")
    vectors = entries["vectors"]
    return (AnyWidthKernelModel if any_width else KernelModel)(
        Kernel(*parts("kernel", "gamma", "degree", "coef0")),
        _sparse_vectors(vectors) if isinstance(vectors, dict) else vectors,
        *parts("coef", "intercept", "segments", "rows", "scale"),
    )


def _upgraded_from_1(document: dict[str, Any]) -> dict[str, Any]:
    """In version 1, logistic regression always had LIBLINEAR's objective."""
    parameters = dict(document["parameters"])
    if document["estimator"] == "LogisticRegression":
        parameters["solver"] = "liblinear"
    return document | {"multinomial": False, "parameters": parameters}


def _fitted_model(document: dict[str, Any]) -> FittedModel:
    return FittedModel(
        model=_model(document["model"], any_width=document["n_features"] is None),
        classes=None if document["classes"] is None else decode_labels(document["classes"]),
        couples_two=document["couples_two"] is True,
        multinomial=document["multinomial"] is True,
        parameters={key: decode(value) for key, value in document["parameters"].items()},
        details={key: decode(value) for key, value in document["details"].items()},
        **{key: document[key] for key in PLAIN_KEYS},
    )


# What a value of the wrong type or a missing key in the document can raise.
DAMAGE = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)


def from_document(document: Any, version: int) -> FittedModel:
    """The model in a document of a version up to `VERSION`. Raises ValueError if it is damaged."""
    try:
        fitted = _fitted_model(_upgraded_from_1(document) if version == 1 else document)
        check_model(fitted)
    except DAMAGE as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ValueError(f"not a valid model: {cause}") from error
    return fitted


def write(fitted: FittedModel, stream: Any) -> None:
    container.write(to_document(fitted), stream)


def read(reader: Reader) -> FittedModel:
    version, document = container.read(reader)
    try:
        return from_document(document, version)
    except ValueError as error:
        raise FormatError(str(error), reader.name) from error
