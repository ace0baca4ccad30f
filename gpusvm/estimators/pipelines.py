"""Finds the estimator that ends a Pipeline, and turns the other steps into plain data and back.

A fitted search, around a Pipeline or within one, stands for its best estimator.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn import preprocessing
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from ..formats.checks import FLOATS, check_pipeline
from ..inputs.arrays import fetched
from ..models.fitted import FittedModel, with_n_features
from ..models.steps import SCALERS, SKIPPED, Step
from .lookup import estimator_of

# A Pipeline's `memory` is left behind: it names a folder of pickles on one machine.
_PIPELINE_PARAMETERS = ("transform_input", "verbose")


def best_of(model: Any) -> Any:
    """A search's best estimator; any other model as it is."""
    while hasattr(model, "refit") and hasattr(model, "estimator"):
        if not hasattr(model, "best_estimator_"):
            check_is_fitted(model)
            if model.refit:  # no search, but a wrapper such as TunedThresholdClassifierCV
                break
            raise ValueError(f"This {type(model).__name__} kept no model. Fit it with refit=True.")
        model = model.best_estimator_
    return model


def last_step(model: Any) -> Any:
    """The estimator that ends a Pipeline; any other model is its own last step."""
    while isinstance(model := best_of(model), Pipeline) and model.steps:
        model = model.steps[-1][1]
    return model


def with_last_step(model: Any, last: Any) -> Any:
    """A copy that ends in another estimator, and shares nothing with the original."""
    if not isinstance(model := best_of(model), Pipeline):
        return last
    *leading, (name, old) = model.steps
    twin = copy.copy(model)
    twin.steps = leading
    twin = copy.deepcopy(twin)
    twin.steps.append((name, with_last_step(old, last)))
    return twin


def _is_skipped(step: Any) -> bool:
    return step is None or (isinstance(step, str) and step == "passthrough")


def _is_sampler(step: Any) -> bool:
    """Whether it is one of imbalanced-learn's steps, which act only during a fit."""
    return hasattr(step, "fit_resample") and not hasattr(step, "transform")


def leading_steps(model: Any) -> Iterator[tuple[str, Any]]:
    """The steps that rows pass before the last one, with their names."""
    while isinstance(model := best_of(model), Pipeline):
        *leading, (_, model) = model.steps
        yield from (each for each in leading if not _is_skipped(each[1]))


def transformed(model: Any, X: Any) -> Any:
    """The rows as the last step receives them."""
    steps = [step for _, step in leading_steps(model) if not _is_sampler(step)]
    if steps and not isinstance(X, Iterator):
        X = copy.deepcopy(X)  # a step may work in place
    for step in steps:
        X = step.transform(X)
    return X


def samplers(model: Any) -> list[str]:
    return [name for name, step in leading_steps(model) if _is_sampler(step)]


def _names(step: Any) -> list[str] | None:
    names = getattr(step, "feature_names_in_", None)
    return None if names is None else [str(each) for each in names]


@functools.cache
def _standard_scaler_rounds_operands() -> bool:
    scaler = preprocessing.StandardScaler(with_std=False).fit([[1 + 2.0**-30]])
    return not np.asarray(scaler.transform(np.ones((1, 1), np.float32))).any()


def _plain(value: Any) -> np.ndarray | None:
    if value is None:
        return None
    array = np.asarray(fetched(value))
    return array if array.dtype.name in (*FLOATS, "int64") else array.astype(np.float64)


def _refusal(name: str, step: Any) -> ValueError:
    where = f"the step {name!r}" if name else "the model"
    return ValueError(
        f"A file cannot hold {where}, a {type(step).__module__}.{type(step).__name__}. Before the "
        f"SVM, it holds scikit-learn's own {', '.join(SCALERS)} and Pipeline, but no subclass, "
        "which may compute something else. Use skl2onnx.to_onnx, skops or pickle."
    )


def _scaler_step(name: str, scaler: Any) -> Step:
    kind, state = type(scaler).__name__, vars(scaler)
    if kind not in SCALERS or type(scaler) is not getattr(preprocessing, kind):
        raise _refusal(name, scaler)
    check_is_fitted(scaler)
    return Step(
        kind,
        name,
        scaler.get_params(),
        {key: _plain(state[f"{key}_"]) for key in SCALERS[kind] if f"{key}_" in state},
        _names(scaler),
        state.get("_sklearn_output_config", {}).get("transform"),
        kind == "StandardScaler" and _standard_scaler_rounds_operands(),
    )


def _step(name: str, step: Any, is_last: bool) -> Step:
    if _is_skipped(step) or _is_sampler(step):
        return Step("None" if step is None else "passthrough", name)
    if not isinstance(step := best_of(step) if is_last else step, Pipeline):
        if is_last:
            return Step("model", name, feature_names=_names(step))
        return _scaler_step(name, step)
    if type(step) is not Pipeline and type(step).__module__ != "imblearn.pipeline":
        raise _refusal(name, step)
    last = len(step.steps) - 1 if is_last else None
    steps = tuple(_step(key, inner, i == last) for i, (key, inner) in enumerate(step.steps))
    parameters = {key: getattr(step, key) for key in _PIPELINE_PARAMETERS}
    return Step("Pipeline", name, parameters, steps=steps)


def _first_width(model: Any) -> int | None:
    """Pipeline's own n_features_in_ is that of its first step, even if that is skipped."""
    steps = (
        [step for _, step in model.steps] if isinstance(model := best_of(model), Pipeline) else []
    )
    return next(filter(None, map(_first_width, steps)), getattr(model, "n_features_in_", None))


def with_steps(fitted: FittedModel, model: Any) -> FittedModel:
    """The fitted model of a Pipeline, from that of its last step. It takes the Pipeline's rows."""
    if (pipeline := _step("", model, is_last=True)).kind == "model":
        return fitted
    fitted = replace(fitted, pipeline=pipeline)
    if fitted.scalers:
        fitted = replace(fitted, feature_names=fitted.scalers[0].feature_names)
        # A model from a LIBSVM or LIBLINEAR file has no width of its own.
        if fitted.n_features is None:
            width = _first_width(model) or fitted.width
            fitted = with_n_features(fitted, width, may_cut=True)
    check_pipeline(fitted)
    return fitted


def _rebuilt_scaler(step: Step, n_features: int | None) -> Any:
    scaler = getattr(preprocessing, step.kind)()
    for key, value in step.parameters.items():
        if key in scaler.get_params():
            setattr(scaler, key, tuple(value) if isinstance(value, list) else value)
        elif value:  # such as clip, which MaxAbsScaler has not always had
            raise ValueError(
                f"The step {step.name!r} has {key}={value!r}, which this release of "
                f"scikit-learn's {step.kind} lacks. Upgrade scikit-learn."
            )
    for key, value in step.attributes.items():
        setattr(scaler, f"{key}_", None if value is None else value[()])
    scaler.n_features_in_ = n_features
    if step.feature_names is not None:
        scaler.feature_names_in_ = np.asarray(step.feature_names, dtype=object)
    return scaler.set_output(transform=step.output)


def rebuilt(fitted: FittedModel, step: Step | None = None) -> Any:
    """The estimator or Pipeline that predicts as `fitted` does, or one of its steps."""
    if (step := step or fitted.pipeline) is None:
        return estimator_of(fitted)
    if step.kind == "model":
        return estimator_of(replace(fitted, pipeline=None, feature_names=step.feature_names))
    if step.kind == "Pipeline":
        parameters = {key: step.parameters.get(key) for key in _PIPELINE_PARAMETERS}
        return Pipeline([(each.name, rebuilt(fitted, each)) for each in step.steps], **parameters)
    return SKIPPED[step.kind] if step.kind in SKIPPED else _rebuilt_scaler(step, fitted.n_features)
