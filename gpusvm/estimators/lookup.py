"""From a user's object to its `FittedModel`, and from one to the estimator of its kind."""

from __future__ import annotations

import importlib
import warnings
from inspect import getattr_static
from typing import Any

from ..models.fitted import RULES, FittedModel
from .base import Estimator


def public_class(name: str) -> Any:
    return getattr(importlib.import_module("gpusvm"), name)


def fitted_of(estimator: Any, allow_callable: bool = False) -> FittedModel:
    """A fitted estimator's model on the host, sharing arrays with it."""
    if not isinstance(estimator, Estimator):
        raise TypeError(
            f"Expected one of gpusvm's fitted estimators, got {type(estimator).__name__}. These "
            f"are {', '.join(RULES)}. scikit-learn's own of those names will do too, and so will "
            "a Pipeline or a search that ends in either."
        )
    if getattr(estimator, "_function", None) is not None and not allow_callable:
        raise ValueError(
            "A model with a callable kernel cannot be saved, exported or compressed, because the "
            "function is code. Use pickle, or fit with kernel='precomputed'."
        )
    kind, base = type(estimator), public_class(estimator._public_name)
    for name in "predict", "decision_function", "predict_proba":
        if getattr_static(kind, name, None) is not getattr_static(base, name, None):
            warnings.warn(
                f"{kind.__name__} has its own {name}, which is code and is left behind: the result "
                f"predicts as {base.__name__} does. Use pickle or skops to keep it.",
                stacklevel=3,
            )
    return estimator._described_model()


def estimator_of(fitted: FittedModel) -> Any:
    """The fitted estimator, with NumPy attributes, that predicts as `fitted` does."""
    return public_class(fitted.estimator)._from_description(fitted)
