"""LIBLINEAR's model files."""

from __future__ import annotations

from dataclasses import replace
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from ..backends.protocol import Kernel
from ..models.fitted import RULES, FittedModel, with_default_ties
from ..models.kernel import KernelModel
from ..models.linear import LinearModel
from ..models.widths import AnyWidthKernelModel, AnyWidthLinearModel
from .files import Reader
from .header import Header, cannot_hold, header_text, whole_labels
from .rows import ParsedRows


class Solver(NamedTuple):
    code: int  # train's -s
    estimator: str
    parameters: dict[str, Any]


def _solver(code: int, estimator: str, **parameters: Any) -> Solver:
    return Solver(code, estimator, parameters)


SOLVERS = {
    "L2R_LR": _solver(0, "LogisticRegression", penalty="l2", dual=False),
    "L2R_L2LOSS_SVC_DUAL": _solver(1, "LinearSVC", penalty="l2", loss="squared_hinge", dual=True),
    "L2R_L2LOSS_SVC": _solver(2, "LinearSVC", penalty="l2", loss="squared_hinge", dual=False),
    "L2R_L1LOSS_SVC_DUAL": _solver(3, "LinearSVC", penalty="l2", loss="hinge", dual=True),
    "MCSVM_CS": _solver(4, "LinearSVC", multi_class="crammer_singer"),
    "L1R_L2LOSS_SVC": _solver(5, "LinearSVC", penalty="l1", loss="squared_hinge", dual=False),
    "L1R_LR": _solver(6, "LogisticRegression", penalty="l1", dual=False),
    "L2R_LR_DUAL": _solver(7, "LogisticRegression", penalty="l2", dual=True),
    "L2R_L2LOSS_SVR": _solver(11, "LinearSVR", loss="squared_epsilon_insensitive", dual=False),
    "L2R_L2LOSS_SVR_DUAL": _solver(12, "LinearSVR", loss="squared_epsilon_insensitive", dual=True),
    "L2R_L1LOSS_SVR_DUAL": _solver(13, "LinearSVR", loss="epsilon_insensitive", dual=True),
    "ONECLASS_SVM": _solver(21, "OneClassSVM", kernel="linear"),
}
KEYS = ("solver_type", "nr_class", "label", "nr_feature", "bias", "rho")
MAX_CLASSES = 1 << 20
# The format has no index 0. LIBLINEAR stops reading at the last weight, so a note may follow that.
ZERO_BASED_NOTE = b"# the first weight is for feature index 0"
# Without a training file, a test file is as likely to count features from 0 as from 1.
ARRAYS_NOTE = b"# fitted on arrays, whose first column has the first weight"


def is_from_arrays(fitted: FittedModel) -> bool:
    return fitted.n_features is not None or bool(fitted.details.get("from_arrays"))


def read(reader: Reader) -> FittedModel:
    header = Header(reader, KEYS, "w")
    name = header.choice("solver_type", SOLVERS)
    estimator = SOLVERS[name].estimator
    classifies = RULES[estimator] == "one-vs-rest"
    k = header.integer("nr_class", *((1, MAX_CLASSES) if classifies else (2, 2)))
    classes, order = header.classes(k) if classifies else (None, None)
    n_features, bias = header.integer("nr_feature"), header.number("bias")
    rho = header.number("rho") if estimator == "OneClassSVM" else 0.0
    n_columns = 1 if k == 2 and name != "MCSVM_CS" else k
    rows = header.body("nr_feature", n_features + (bias >= 0), n_columns, only_leading=True)
    if len(rows.indices):
        raise rows.error("expected weights, not index:value", rows.row_of(0))
    if not len(rows) and k > 2:
        header.refuse("nr_feature", "is 0 and there is no bias, so the model is empty")

    table = rows.leading
    if order is not None and k == 2:
        # With two classes LIBLINEAR reads the first column alone, for Crammer-Singer too.
        table = table[:, :1] * (1 if order[0] == 1 else -1)
    elif order is not None:
        table = table[:, np.argsort(order)]
    with np.errstate(over="ignore"):
        intercept = (bias * table[-1] if bias >= 0 else np.zeros(table.shape[1])) - rho
    if not np.isfinite(intercept).all():
        header.refuse("bias", "times its weight overflows")
    weights = table[:n_features].copy() if n_features else np.zeros((1, len(intercept)))
    fitted = liblinear_model(SOLVERS[name], weights, intercept, bias, classes, order)
    if ARRAYS_NOTE in reader.tail:
        return replace(fitted, details={"from_arrays": True})
    return replace(fitted, first_index=0) if ZERO_BASED_NOTE in reader.tail else fitted


def liblinear_model(
    solver: Solver,
    weights: np.ndarray,
    intercept: np.ndarray,
    bias: float,
    classes: np.ndarray | None,
    order: np.ndarray | None,
) -> FittedModel:
    """The model of a LIBLINEAR solver that ran with ``-B bias``."""
    parameters = dict(solver.parameters)
    if solver.estimator == "OneClassSVM":
        vector = weights.reshape(1, -1)
        single = AnyWidthKernelModel(Kernel("linear"), vector, np.ones((1, 1)), intercept)
        return FittedModel(solver.estimator, single, parameters=parameters)
    parameters["fit_intercept"] = bias > 0
    if bias > 0:
        parameters["intercept_scaling"] = bias
    if solver.estimator == "LogisticRegression":
        parameters["solver"] = "liblinear"
    model = AnyWidthLinearModel(weights, intercept)
    return FittedModel(solver.estimator, model, classes, order, parameters=parameters)


def _solver_name(fitted: FittedModel) -> str:
    """The solver of the same kind that shares the most parameters, the first among equals."""
    logistic = fitted.estimator == "LogisticRegression"
    rule = fitted.rule.replace("one-vs-one", "one-vs-rest")
    if fitted.parameters.get("multi_class") == "crammer_singer":
        return "MCSVM_CS"
    own = fitted.parameters | ({"penalty": "l1"} if fitted.parameters.get("l1_ratio") == 1 else {})

    def likeness(name: str) -> tuple[bool, ...]:
        _, estimator, parameters = SOLVERS[name]
        kind = RULES[estimator] == rule and (estimator == "LogisticRegression") == logistic
        keys = "penalty", "loss", "dual"
        same = (own.get(key) == parameters.get(key) for key in keys)
        return kind and name != "MCSVM_CS", *same

    return max(SOLVERS, key=likeness)


def _linear_form(fitted: FittedModel) -> LinearModel:
    model = fitted.model
    if fitted.rule == "multilabel":
        raise cannot_hold("liblinear", "a multilabel classifier")
    if fitted.rule == "regression" and model.n_outputs != 1:
        raise cannot_hold("liblinear", f"a regressor with {model.n_outputs} targets")
    if fitted.multinomial and model.n_outputs > 1:
        what = "a multinomial model, as it would turn the softmax into one-vs-rest sigmoids"
        raise cannot_hold("liblinear", what, "format='native', or fit with solver='liblinear'")
    if fitted.sigmoids is not None and fitted.estimator == "LogisticRegression":
        raise cannot_hold("liblinear", "a multinomial model of two classes")
    if fitted.has_probabilities and fitted.estimator != "LogisticRegression":
        holder = "native" if fitted.sigmoids is not None and model.n_outputs > 1 else "libsvm"
        raise cannot_hold("liblinear", "calibrated probabilities", f"format={holder!r}")
    if fitted.rule == "one-vs-one" and model.n_outputs != 1:
        raise cannot_hold("liblinear", "a one-vs-one classifier", "format='libsvm'")
    if isinstance(model, KernelModel):
        if model.kernel.name != "linear":
            raise cannot_hold("liblinear", f"the {model.kernel.name} kernel", "format='libsvm'")
        return model.as_linear()
    if not isinstance(model, LinearModel):
        raise cannot_hold("liblinear", "Fourier features or a lookup table")
    return model


def write(fitted: FittedModel, stream: Any) -> None:
    if fitted.rule == "one-class":
        fitted = with_default_ties(fitted)
    model, name = _linear_form(fitted), _solver_name(fitted)
    table, labels, rho, bias = np.asarray(model.weights, np.float64), None, None, -1.0
    if name == "ONECLASS_SVM":
        rho = -model.intercept
    elif fitted.parameters.get("fit_intercept") or model.intercept.any():
        scaling = fitted.parameters.get("intercept_scaling")
        bias = float(scaling) if isinstance(scaling, Real) and 0 < float(scaling) < np.inf else 1.0
        table = np.vstack([table, model.intercept / bias])
    if fitted.classes is not None:
        order = fitted.listed_order
        labels = whole_labels(fitted, "liblinear")[order]
        if len(order) == 2:
            favoured = 0 if fitted.rule == "one-vs-one" else 1
            table = table * (1 if order[0] == favoured else -1)
            table = np.hstack([table, -table]) if name == "MCSVM_CS" else table
        else:
            table = table[:, order]
    entries = {
        "solver_type": name,
        "nr_class": 2 if labels is None else len(labels),
        "label": labels,
        "nr_feature": len(model.weights),
        "bias": bias,
        "rho": rho,
    }
    stream.write(header_text(entries, "w"))
    stream.write(ParsedRows.of_matrix(table + 0.0).text())
    if fitted.first_index == 0:
        stream.write(ZERO_BASED_NOTE + b"\n")
    elif is_from_arrays(fitted):
        stream.write(ARRAYS_NOTE + b"\n")
