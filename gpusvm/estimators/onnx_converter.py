"""skl2onnx's converter for our estimators: our own graph, with its outputs and its options."""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import Any

import numpy as np
import skl2onnx
from onnx import helper
from skl2onnx import _parse
from skl2onnx.common import data_types

from ..formats.export import export_labels
from ..formats.onnx import graph_outputs
from ..formats.onnx_graph import Graph, Value
from ..models.fitted import FittedModel, with_n_features
from .base import Estimator
from .lookup import fitted_of
from .onnx_registry import register_waiting
from .pipelines import best_of

OPTIONS = {
    "zipmap": [True, False, "columns"],
    "nocl": [True, False],
    "output_class_labels": [False, True],
    "raw_scores": [True, False],
}
_LABEL_TYPES = {
    "i": data_types.Int64TensorType,
    "f": data_types.DoubleTensorType,
    "U": data_types.StringTensorType,
}


def register(kind: type) -> None:
    parser = _parse_estimator if issubclass(kind, Estimator) else _parse_search
    skl2onnx.update_registered_converter(
        kind, f"Gpusvm{kind.__name__}", _set_shapes, _convert, parser=parser, options=OPTIONS
    )


def _fitted(scope: Any, model: Any) -> FittedModel:
    """With the labels that skl2onnx gives: whole numbers as integers, or with `nocl` indices."""
    fitted = fitted_of(model)
    if fitted.classes is None or fitted.rule == "multilabel":
        return fitted
    classes: Any = export_labels(fitted, "onnx")
    if scope.get_options(model).get("nocl"):
        classes = np.arange(len(classes))
    elif classes.dtype.kind == "f" and all(x % 1 == 0 and abs(x) < 2**63 for x in classes):
        classes = classes.astype(np.int64)
    return replace(fitted, classes=classes)


def _parse_search(scope: Any, model: Any, inputs: Any, custom_parsers: Any = None) -> Any:
    own = scope.get_options(best := best_of(model), fail=False) or {}
    scope.add_options(id(best), scope.get_options(model) | own or None)
    return _parse._parse_sklearn(scope, best, inputs, custom_parsers)


def _parse_estimator(scope: Any, model: Any, inputs: Any, custom_parsers: Any = None) -> Any:
    fitted, options = _fitted(scope, model), scope.get_options(model)
    # The outputs are a label and scores, or a regressor's targets.
    outputs = _parse._parse_sklearn_simple_model(scope, model, inputs, custom_parsers)
    if fitted.classes is None:
        return outputs
    if fitted.estimator == "LinearSVC" and fitted.model.n_outputs == 1:
        # As for scikit-learn's. Meta-estimators skip this parser, and expect the usual two.
        outputs[1].type.shape = [None, 1]
    zipmap = (
        fitted.has_probabilities and fitted.rule != "multilabel" and options.get("zipmap", True)
    )
    if options.get("output_class_labels"):
        if zipmap:
            raise ValueError("The option output_class_labels needs zipmap=False.")
        kind = _LABEL_TYPES[fitted.classes.dtype.kind]
        outputs.append(scope.declare_local_variable("class_labels", kind([len(fitted.classes)])))
    if not zipmap:
        return outputs
    if zipmap != "columns":
        outputs[1].type = data_types.FloatTensorType()  # all that the ZipMap operator takes
    # skl2onnx reads classes_, which may lie on a device.
    twin = copy.copy(model)
    twin.classes_ = fitted.classes
    scope.add_options(id(twin), {"zipmap": zipmap})
    zipped = _parse._apply_zipmap(zipmap, scope, twin, outputs[1].type, outputs)
    del scope.options[id(twin)]
    return zipped


def _n_columns(fitted: FittedModel, by_class: bool) -> int:
    """Of the scores or probabilities. Two classes have a column each."""
    if fitted.classes is not None and (by_class or fitted.scores_by_votes):
        return len(fitted.classes)
    has_two = fitted.rule.startswith("one-vs") and fitted.model.n_outputs == 1
    return 2 if has_two else fitted.model.n_outputs


def _gives_probabilities(fitted: FittedModel, scope: Any, model: Any) -> bool:
    is_raw = scope.get_options(model).get("raw_scores")
    return fitted.classes is not None and fitted.has_probabilities and not is_raw


def _set_shapes(operator: Any) -> None:
    scope, model, outputs = operator.scope_inst, operator.raw_operator, operator.outputs
    fitted, n_rows = _fitted(scope, model), operator.inputs[0].get_first_dimension()
    n_columns = _n_columns(fitted, _gives_probabilities(fitted, scope, model))
    if fitted.labels is not None:
        columns = [n_columns] * (fitted.rule in ("multilabel", "one-class"))
        outputs[0].type = _LABEL_TYPES[fitted.labels.dtype.kind]([n_rows, *columns])
    scores = outputs[fitted.labels is not None]
    if fitted.estimator == "LinearSVC" and scores.type.shape == [None, 1]:
        n_columns = 1
    scores.type = type(data_types.guess_tensor_type(scores.type))([n_rows, n_columns])


def _rows(g: Graph, inputs: Any, fitted: FittedModel) -> tuple[Value, np.dtype, FittedModel]:
    """One matrix of all inputs, such as a data frame's columns, and the model of its width."""
    for each in inputs:
        if isinstance(each.type, data_types.StringTensorType):
            raise TypeError(
                f"The input {each.raw_name!r} holds strings. Encode it in an earlier step."
            )
    is_narrow = all(isinstance(each.type, data_types.FloatTensorType) for each in inputs)
    dtype = np.dtype(np.float32 if is_narrow else np.float64)
    widths = [each.get_second_dimension() for each in inputs]
    if all(isinstance(width, int) for width in widths):
        fitted = with_n_features(fitted, sum(widths), may_cut=True)
    parts = [g.value(each.full_name).cast(dtype) for each in inputs]
    return parts[0] if len(parts) == 1 else g.Concat(*parts, axis=1), dtype, fitted


def _convert(scope: Any, operator: Any, container: Any) -> None:
    model = operator.raw_operator
    opset = container.target_opset or skl2onnx.get_latest_tested_opset_version()
    g = Graph(opset, f"{operator.onnx_name}_t")
    X, dtype, fitted = _rows(g, operator.inputs, _fitted(scope, model))
    by_class = _gives_probabilities(fitted, scope, model)
    found = graph_outputs(g, X, fitted, dtype, by_class)
    scores, _, columns = found["probabilities" if by_class else "scores"]
    declared = operator.outputs[fitted.labels is not None].type
    if columns is None:
        scores = g.Unsqueeze(scores, [1])
        if declared.shape[1] == 2:
            scores = g.Concat(g.Neg(scores), scores, axis=1)
    results = [scores.cast(data_types.guess_numpy_type(declared))]
    if fitted.labels is not None:
        label = found["label"].value
        results.insert(0, g.Unsqueeze(label, [1]) if fitted.rule == "one-class" else label)
    if len(operator.outputs) > len(results):
        results.append(g.constant(fitted.classes))
    for result, output in zip(results, operator.outputs, strict=False):
        g.Identity(result, outputs=[g.value(output.full_name)])

    container.initializers.extend(g.constants)
    for node in g.nodes:
        container.add_node(
            node.op_type,
            list(node.input),
            list(node.output),
            op_version=g.opset,
            name=scope.get_unique_operator_name(node.output[0]),
            **{each.name: helper.get_attribute_value(each) for each in node.attribute},
        )


register_waiting()
