"""Between estimators and the plain `FittedModel` that files and converters work with."""

from __future__ import annotations

import importlib
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.utils.metaestimators import available_if

from ..backends import to_numpy
from ..backends.protocol import Array
from ..models.fitted import (
    ONE_CLASS_LABELS,
    RULES,
    CoupledPlatt,
    FittedModel,
    density_probabilities,
    model_on_host,
)
from ..models.kernel import KernelModel
from ..models.linear import LinearModel
from .base import Estimator
from .one_class import OneClassSVM

# Facts of a fit that are kept as they are. A fact's attribute is its name and an underscore.
DETAILS = (
    *("n_iter", "fit_status", "shape_fit", "class_weight"),
    *("solver", "residual", "loo_residuals", "agreement"),
)


class CalibratedOneClassSVM(OneClassSVM):
    """A `OneClassSVM` read from a LIBSVM model that has probability marks."""

    density_marks_: np.ndarray

    @available_if(lambda self: hasattr(self, "density_marks_"))
    def predict_proba(self, X: Any) -> Array:
        """Return each row's probabilities of the labels in ``classes_``: outlier, then inlier."""
        model, marks = self._model, self.density_marks_
        return self._predict_values(
            X, lambda X, backend: density_probabilities(model.values(X, backend), marks, backend)
        )


def public_class(name: str) -> Any:
    return getattr(importlib.import_module(__name__.partition(".")[0]), name)


def estimator_name(estimator: Any) -> str:
    """Which of gpusvm's estimators this is, or derives from."""
    if isinstance(estimator, Estimator):
        for base in type(estimator).__mro__:
            if base.__name__ in RULES and base is public_class(base.__name__):
                return base.__name__
    kind = type(estimator)
    if hasattr(estimator, "best_estimator_"):
        advice = "Pass its best_estimator_."
    elif hasattr(estimator, "steps"):
        advice = "Pass its last step, and keep the others some other way."
    elif kind.__module__.startswith("sklearn.svm"):
        advice = "Convert it with gpusvm.from_sklearn first."
    else:
        advice = f"These are {', '.join(RULES)}."
    raise TypeError(f"Expected one of gpusvm's fitted estimators, got {kind.__name__}. {advice}")


def _plain(value: Any) -> Any:
    return to_numpy(value) if getattr(value, "ndim", 0) else value


def predictor_of(estimator: Any, allow_callable: bool = False) -> FittedModel:
    """A fitted estimator's model on the host, sharing arrays with it."""
    name = estimator_name(estimator)
    estimator._check_fitted()
    if getattr(estimator, "_function", None) is not None and not allow_callable:
        raise ValueError(
            "A model with a callable kernel cannot be saved, exported or compressed, because the "
            "function is code. Use pickle, or fit with kernel='precomputed'."
        )
    model, state = model_on_host(estimator._model), vars(estimator)
    details = {key: _plain(getattr(estimator, f"{key}_", None)) for key in DETAILS}
    found: dict[str, Any] = {}
    if RULES[name] == "one-vs-one":
        platt, found["order"] = estimator._platt, estimator._voting.order
        if platt is not None:
            found["platt"] = np.stack([platt.slope, platt.offset])
            found["couples_two"] = isinstance(platt, CoupledPlatt)
    elif RULES[name] == "one-vs-rest":
        found["order"], found["sigmoids"] = state.get("_order"), state.get("_sigmoids")
    elif RULES[name] == "one-class":
        found["order"] = np.arange(2) if estimator._boundary_is_inside else None
        found["density_marks"] = state.get("density_marks_")
    else:
        found["noise_scale"] = state.get("noise_scale_")
        details["target_dtype"] = estimator._target_dtype.name
        details["target_is_2d"] = True if not state.get("_flat", True) else None
    if details["solver"] == "primal":
        details |= {"support": estimator._support, "dual_coef": to_numpy(estimator._dual_coef)}
    parameters = {
        key: state[key] for key in public_class(name)._get_param_names() if key != "device"
    }
    if getattr(parameters.get("class_weight"), "items", None):
        parameters["class_weight"] = dict(parameters["class_weight"])
    names = state.get("feature_names_in_")
    return FittedModel(
        name,
        model,
        estimator._classes.values if RULES[name].startswith("one-vs") else None,
        n_features=state.get("n_features_in_"),
        first_index=state.get("first_index_", 1),
        feature_names=None if names is None else [str(each) for each in names],
        parameters=parameters,
        details={key: value for key, value in details.items() if value is not None},
        **found,
    )


def estimator_of(predictor: FittedModel) -> Any:
    """The fitted estimator, with NumPy attributes, that predicts as `predictor` does."""
    model: Any = predictor.model
    details, calibrated = predictor.details, predictor.density_marks is not None
    if predictor.estimator == "LogisticRegression" and len(predictor.classes) == 1:  # type: ignore[arg-type]
        predictor = replace(predictor, estimator="LinearSVC")  # no second class to give odds on
    estimator: Any = (CalibratedOneClassSVM if calibrated else public_class(predictor.estimator))()
    # The fresh estimator has its parameters and nothing else.
    for key in predictor.parameters.keys() - (vars(estimator).keys() - {"device"}):
        raise ValueError(f"{predictor.estimator} has no parameter {key!r} in this release.")
    vars(estimator).update(predictor.parameters)
    wide = details.get("target_dtype", "float64") == "float64"
    target_dtype = np.float64 if wide else np.float32
    estimator._adopt(predictor.n_features, predictor.classes, predictor.feature_names, target_dtype)
    estimator._model = model
    attributes = {f"{key}_": details[key] for key in DETAILS if key in details}
    if isinstance(attributes.get("shape_fit_"), list):
        attributes["shape_fit_"] = tuple(attributes["shape_fit_"])
    if predictor.first_index == 0:
        attributes["first_index_"] = 0
    if predictor.noise_scale is not None:
        attributes["noise_scale_"] = predictor.noise_scale
    if calibrated:
        attributes |= {
            "density_marks_": predictor.density_marks,
            "classes_": ONE_CLASS_LABELS.copy(),
        }

    if isinstance(model, LinearModel):
        attributes["_order"] = predictor.order
        if model.intercept.any():
            attributes["intercept_"] = model.intercept.copy()
    elif predictor.estimator.startswith("LSSVM"):
        attributes["_sigmoids"] = predictor.sigmoids
        attributes["_flat"] = model.n_outputs == 1 and not details.get("target_is_2d")
        attributes.setdefault("solver_", None)
        if isinstance(model, KernelModel):
            rows = np.arange(len(model.coef)) if model.indices is None else model.indices
            attributes["_support"] = details.get("support", rows)
            attributes["_dual_coef"] = details.get("dual_coef", model.coef)
    elif predictor.rule == "one-vs-one":
        attributes |= {"_voting": predictor.voting, "_platt": predictor.coupling}
    elif predictor.rule == "one-class":
        attributes["_boundary_is_inside"] = bool(predictor.listed_order[1])
    vars(estimator).update(attributes)
    return estimator
