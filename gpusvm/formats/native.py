"""The native file's content. Its keys are part of the format: keep them when a field is renamed."""

from __future__ import annotations

from dataclasses import astuple, fields
from typing import Any

import numpy as np

from ..backends.protocol import Kernel
from ..models.approximate import FourierModel, TableModel
from ..models.arrays import is_sparse
from ..models.fitted import FittedModel, Model
from ..models.kernel import KernelModel
from ..models.linear import LinearModel
from ..models.steps import Step
from ..models.widths import AnyWidthKernelModel, AnyWidthLinearModel
from . import container
from .checks import check_model
from .container import VERSION as VERSION
from .files import FormatError, Reader
from .values import decode, decode_labels, encode, encode_labels

# The keys of the fields that are stored as they are, and those of each kind of model in the order
# of its fields.
PLAIN_KEYS = (
    *("estimator", "n_features", "first_index", "feature_names", "order"),
    *("platt", "sigmoids", "noise_scale", "density_marks"),
)
KINDS = {"table": TableModel, "fourier": FourierModel, "linear": LinearModel, "kernel": KernelModel}
ANY_WIDTH = KINDS | {"linear": AnyWidthLinearModel, "kernel": AnyWidthKernelModel}
MODEL_KEYS = {
    "table": ("levels", "counts", "table"),
    "fourier": ("frequencies", "phases", "coef", "intercept"),
    "linear": ("weights", "intercept", "scale"),
    "kernel": ("kernel", "vectors", "coef", "intercept", "segments", "rows", "scale"),
}
KERNEL_KEYS = {"kernel": str, "gamma": float, "degree": int, "coef0": float}


def _stored(key: str, value: Any) -> Any:
    """Arrays take 64 bits, except the vectors and weights, which keep their dtype."""
    if is_sparse(value):
        indptr, indices = value.indptr.astype(np.int64), value.indices.astype(np.int32, copy=False)
        width = int(value.shape[1])
        return {"width": width, "indptr": indptr, "indices": indices, "values": value.data}
    if isinstance(value, np.ndarray) and key not in ("vectors", "weights"):
        return np.asarray(value, np.float64 if value.dtype.kind == "f" else np.int64)
    return float(value) if key == "scale" else value


def _describe(model: Any) -> dict[str, Any]:
    kind = next(name for name, base in KINDS.items() if isinstance(model, base))
    pairs = zip(MODEL_KEYS[kind], fields(model), strict=True)
    entries = {key: _stored(key, getattr(model, field.name)) for key, field in pairs}
    if kind == "kernel":
        parts = zip(KERNEL_KEYS.items(), astuple(model.kernel), strict=True)
        entries |= {key: plain(value) for (key, plain), value in parts}
    return {"kind": kind, **entries}


def _step_entries(step: Step) -> dict[str, Any]:
    """Without the keys that have nothing to say."""
    entries = {
        "parameters": {key: encode(x, key) for key, x in sorted(step.parameters.items())},
        "attributes": {key: encode(x, key) for key, x in step.attributes.items()},
        "feature_names": step.feature_names,
        "output": step.output,
        "rounds_operands": step.rounds_operands,
        "steps": list(map(_step_entries, step.steps)),
    }
    return {"kind": step.kind, "name": step.name} | {k: x for k, x in entries.items() if x}


def _step(entries: dict[str, Any]) -> Step:
    return Step(
        entries["kind"],
        entries["name"],
        {key: decode(value) for key, value in entries.get("parameters", {}).items()},
        {key: decode(value) for key, value in entries.get("attributes", {}).items()},
        entries.get("feature_names"),
        entries.get("output"),
        entries.get("rounds_operands") is True,
        tuple(map(_step, entries.get("steps", ()))),
    )


def to_document(fitted: FittedModel) -> dict[str, Any]:
    """A model on the host as JSON values and NumPy arrays, laid out as `VERSION` says."""
    plain = {key: _stored(key, getattr(fitted, key)) for key in PLAIN_KEYS}
    optional: dict[str, Any] = {"rule": fitted.other_rule, "temperature": fitted.temperature}
    optional["pipeline"] = fitted.pipeline and _step_entries(fitted.pipeline)
    plain |= {key: value for key, value in optional.items() if value is not None}
    return plain | {
        "model": _describe(fitted.model),
        "classes": None if fitted.classes is None else encode_labels(fitted.classes),
        "couples_two": fitted.couples_two,
        "multinomial": bool(fitted.multinomial),
        "parameters": {key: encode(x, key) for key, x in sorted(fitted.parameters.items())},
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
    if (kind := entries["kind"]) not in KINDS:
        raise ValueError(f"unknown kind of model {kind!r}")
    parts = {key: entries[key] for key in MODEL_KEYS[kind]}
    if kind == "kernel":
        parts["kernel"] = Kernel(*(entries[key] for key in KERNEL_KEYS))
        if isinstance(parts["vectors"], dict):
            parts["vectors"] = _sparse_vectors(parts["vectors"])
    return (ANY_WIDTH if any_width else KINDS)[kind](*parts.values())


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
        other_rule=document.get("rule"),
        temperature=document.get("temperature"),
        pipeline=_step(document["pipeline"]) if "pipeline" in document else None,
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
