"""``gpusvm info``."""

from __future__ import annotations

from typing import Any

from ..formats.libsvm import KERNEL_PARAMETERS
from ..formats.models import read_model
from ..models.approximate import FourierModel, TableModel
from ..models.kernel import KernelModel
from .options import Options, Parser, source

MAX_LISTED = 30


def add_options(parser: Parser) -> None:
    parser.add_argument("model_file", help="native, LIBSVM or LIBLINEAR")


def _listed(items: list[Any]) -> str:
    more = f" and {len(items) - MAX_LISTED} more" if len(items) > MAX_LISTED else ""
    return " ".join(map(repr, items[:MAX_LISTED])) + more


def run(options: Options) -> None:
    fitted, format_name = read_model(source(options.model_file))
    model, shown = fitted.model, ("kernel", "gamma", "degree", "coef0")
    facts: dict[str, Any] = {"format": format_name, "estimator": fitted.estimator}
    if fitted.pipeline:
        steps = [(step.name, step.kind) for step in fitted.pipeline.leaves()]
        steps[-1] = steps[-1][0], fitted.estimator
        facts["steps"] = ", ".join(f"{name!r} ({kind})" for name, kind in steps)
    if isinstance(model, KernelModel):
        facts["kernel"] = model.kernel.name
        facts |= {k: getattr(model.kernel, k) for k in KERNEL_PARAMETERS.get(model.kernel.name, ())}
        facts["support vectors"] = len(model.coef)
    elif isinstance(model, FourierModel):
        facts["Fourier features"] = len(model.phases)
    elif isinstance(model, TableModel):
        facts["table cells"] = len(model.table)
    facts["features"] = fitted.n_features or f"any number, of which it uses {fitted.width}"
    facts["first index"] = fitted.first_index
    if "input_dtype" in fitted.details:
        facts["input dtype"] = fitted.input_dtype
    if fitted.feature_names is not None:
        facts["feature names"] = _listed(fitted.feature_names)
    if fitted.classes is not None:
        facts["classes"] = _listed(fitted.classes.tolist())
    if fitted.other_rule:
        facts["rule"] = fitted.other_rule
    calibrated = fitted.has_probabilities or fitted.noise_scale is not None
    facts["probabilities"] = "yes" if calibrated else "no"
    if fitted.estimator == "LogisticRegression" and model.n_outputs > 1 and not fitted.other_rule:
        facts["probabilities"] = "multinomial" if fitted.multinomial else "one-vs-rest"
    if others := [f"{k}={v!r}" for k, v in fitted.parameters.items() if k not in shown]:
        facts["parameters"] = ", ".join(others)
    for name, value in facts.items():
        print(f"{name}: {value}")
