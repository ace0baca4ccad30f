"""The migration of unversioned pickles, which release 0.1.0 wrote. tests/data/pickles-0 pins them.

They hold internal classes by name. Those that still exist are filled with their old fields, and
those that have gone resolve to the stand-ins of `register_old_names`.
"""

from __future__ import annotations

import importlib
import sys
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from ..models.fitted import RULES, FittedModel
from ..models.linear import LinearModel
from ..models.widths import AnyWidthLinearModel

_OLD_MODULES = (
    *("backends.origin", "models.predictor"),
    *("estimators.search", "estimators.predictors", "estimators.validation"),
)
_OLD_PRIVATE = (
    *("_origin", "_classes", "_target_dtype", "_model", "_model_type", "_last_fit", "_order"),
    *("_voting", "_platt", "_sigmoids", "_flat", "_support", "_dual_coef", "_boundary_is_inside"),
)


class _Coupled(SimpleNamespace):
    """Platt's terms, for two classes that are coupled by iteration."""


def _moved(name: str) -> Any:
    public = {"SVMSearchCV": "SVMSearchCV", "CalibratedOneClassSVM": "OneClassSVM"}
    others = {"_host": SimpleNamespace, "CoupledPlatt": _Coupled, "Classes": np.asarray}
    if name not in public | others:
        raise AttributeError(name)
    return others.get(name) or getattr(importlib.import_module("gpusvm"), public[name])


def register_old_names() -> None:
    """Called with the first import of any estimator, which every such pickle starts with."""
    for name in _OLD_MODULES:
        module = sys.modules[f"gpusvm.{name}"] = ModuleType(f"gpusvm.{name}")
        vars(module)["__getattr__"] = _moved


def from_unversioned(old: dict[str, Any], estimator: str) -> dict[str, Any]:
    state = {name: value for name, value in old.items() if name not in _OLD_PRIVATE}
    if "_origin" not in old:
        return state
    rule, model, width = RULES[estimator], old.get("_model"), old.get("n_features_in_")
    names = "n_iter", "fit_status", "shape_fit", "class_weight", "solver", "residual"
    details = {name: old.get(f"{name}_") for name in (*names, "loo_residuals", "agreement")}
    found: dict[str, Any] = {"order": old.get("_order"), "sigmoids": old.get("_sigmoids")}
    if model is None:  # a linear model, which follows coef_ and intercept_
        n_outputs = old["coef_"].shape[0] if np.ndim(old["coef_"]) == 2 else 1
        kind = LinearModel if width else AnyWidthLinearModel
        model, width = kind(np.zeros((1, n_outputs)), np.zeros(n_outputs)), width and 1
    if old.get("_function") is not None:
        rows = old["_training_rows"]
        width = rows.shape[0] if hasattr(rows, "shape") else len(rows)
    if rule == "one-vs-one":
        found["order"], platt = old["_voting"].order, old.get("_platt")
        if platt is not None:
            found["platt"] = np.stack([platt.slope, platt.offset])
            found["couples_two"] = isinstance(platt, _Coupled)
    elif rule == "one-class":
        found["order"] = np.arange(2) if old.get("_boundary_is_inside", True) else None
    elif rule == "regression":
        details["target_dtype"] = old["_target_dtype"].name
        details["target_is_2d"] = None if old.get("_flat", True) else True
    if details["solver"] == "primal":
        details |= {"support": old["_support"], "dual_coef": old["_dual_coef"]}
    elif old.get("_function") is not None:
        details["support"] = old.get("_support")
    if (last := old.get("_last_fit")) is not None:
        history = {name: vars(last)[name] for name in ("objective", "margin", "gap")}
        found["history"] = history | {"C": last.settings.C, "epsilon": last.settings.epsilon}
        details["n_iter"] = last.n_iter if rule == "one-vs-one" else int(last.n_iter[0])
        state["n_iter_"] = details["n_iter"]
    state["_svm_model"] = FittedModel(
        estimator,
        model,
        old["_classes"] if rule.startswith("one-vs") else None,
        noise_scale=old.get("noise_scale_"),
        density_marks=old.get("density_marks_"),
        n_features=width,
        first_index=old.get("first_index_", 1),
        details={name: value for name, value in details.items() if value is not None},
        **found,
    )
    return state
