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
    predictor, format_name = read_model(source(options.model_file))
    model, shown = predictor.model, ("kernel", "gamma", "degree", "coef0")
    facts: dict[str, Any] = {"format": format_name, "estimator": predictor.estimator}
    if isinstance(model, KernelModel):
        facts["kernel"] = model.kernel.name
        facts |= {k: getattr(model.kernel, k) for k in KERNEL_PARAMETERS.get(model.kernel.name, ())}
        facts["support vectors"] = len(model.coef)
    elif isinstance(model, FourierModel):
        facts["Fourier features"] = len(model.phases)
    elif isinstance(model, TableModel):
        facts["table cells"] = len(model.table)
    facts["features"] = predictor.n_features or f"any number, of which it uses {predictor.width}"
    facts["first index"] = predictor.first_index
    if predictor.feature_names is not None:
        facts["feature names"] = _listed(predictor.feature_names)
    if predictor.classes is not None:
        facts["classes"] = _listed(predictor.classes.tolist())
    calibrated = predictor.has_probabilities or predictor.noise_scale is not None
    facts["probabilities"] = "yes" if calibrated else "no"
    if others := [f"{k}={v!r}" for k, v in predictor.parameters.items() if k not in shown]:
        facts["parameters"] = ", ".join(others)
    for name, value in facts.items():
        print(f"{name}: {value}")
