"""An estimator's state in a pickle: versioned plain data, which names no class of ours.

The model is the native file's document, so it passes that format's checks and migrations.
"""

from __future__ import annotations

import importlib
import pickle
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.sparse import csr_array, sparray

from ..backends.arrays import is_scipy_sparse
from ..formats import native
from ..inputs.arrays import fetched
from ..models.fitted import FittedModel, model_on_host
from .old_pickles import from_unversioned

VERSION = 1
_REBUILT = ("_svm_model", "_array_kind", "_label_cache", "_built")


def plain_state(state: dict[str, Any]) -> dict[str, Any]:
    plain = {name: fetched(value) for name, value in state.items() if name not in _REBUILT}
    stored: dict[str, Any] = {"version": VERSION}
    if fitted := state.get("_svm_model"):
        stored |= {"format": native.VERSION, "model": _document(fitted)}
        stored |= {"classes": fitted.classes, "details": fitted.details, "history": fitted.history}
        stored["sparse_array"] = isinstance(getattr(fitted.model, "vectors", None), sparray)
    return plain | {"_gpusvm_state": stored}


def _document(fitted: FittedModel) -> dict[str, Any]:
    """Without what a file restricts and a pickle does not: labels, parameters and details."""
    classes = None if fitted.classes is None else np.arange(len(fitted.classes))
    bare = replace(fitted, model=model_on_host(fitted.model), classes=classes)
    return native.to_document(replace(bare, feature_names=None, parameters={}, details={}))


def live_state(state: dict[str, Any], estimator: str) -> dict[str, Any]:
    """The attributes of the estimator of that name. Parameters added since get their defaults."""
    try:
        if "_gpusvm_state" not in state:
            state = plain_state(from_unversioned(state, estimator))
        state = vars(getattr(importlib.import_module("gpusvm"), estimator)()) | state
        stored = state.pop("_gpusvm_state")
        if stored["version"] > VERSION or stored.get("format", 0) > native.VERSION:
            raise pickle.UnpicklingError("This pickle is from a later release. Upgrade gpusvm.")
        if "model" in stored:
            fitted = native.from_document(stored["model"], stored["format"])
            own = {name: stored[name] for name in ("classes", "details", "history")}
            if np.shape(own["classes"]) != getattr(fitted.classes, "shape", ()):
                raise ValueError("its classes do not fit its model")
            if stored["sparse_array"]:  # the document gives a csr_matrix
                model: Any = fitted.model
                own["model"] = replace(model, vectors=csr_array(model.vectors))
            state["_svm_model"] = replace(fitted, **own)
        for value in filter(is_scipy_sparse, state.values()):
            if hasattr(value, "check_format"):  # compiled code follows its indices unchecked
                value.check_format()
                if (np.diff(value.indptr) < 0).any():
                    raise ValueError("a sparse matrix's offsets do not ascend")
    except native.DAMAGE as error:
        raise ValueError(f"This pickle of a {estimator} is damaged: {error}") from error
    return state
