"""Jobs that fit, or predict with, an estimator that gpusvm and its peers have under one name."""

from __future__ import annotations

import importlib
import pickle
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from . import datasets
from .cases import OURS, Job, Settings
from .datasets import Data, to_host
from .optimality import kkt_gap

# A contender's module, and the parameters that it adds to a case's. The estimators of
# scikit-learn-intelex are imported by name, so nothing is ever patched.
LIBRARIES: dict[str, tuple[str, dict[str, Any]]] = {
    OURS: ("gpusvm", {}),
    "intelex": ("sklearnex.svm", {}),
    "sklearn": ("sklearn.svm", {}),
    "sklearn-4GB": ("sklearn.svm", {"cache_size": 4000}),
    "cuml": ("cuml.svm", {}),
    "thundersvm": ("thundersvm", {}),
}
CPU_PEERS = ("intelex", "sklearn-4GB", "sklearn")
PREDICTION_PEERS = ("intelex", "sklearn")  # the cache plays no part in prediction
GPU_PEERS = ("cuml", "thundersvm")
SCORED_ROWS = {"cpu": 2000, "cuda": 20_000}
PREDICTED_ROWS = 10_000


@dataclass(frozen=True)
class Fit:
    """An estimator's name, a name for `datasets.load`, and parameters."""

    estimator: str
    data: str
    params: dict[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        params = (f"{name}{value}".removesuffix("True") for name, value in self.params.items())
        return " ".join([self.estimator, self.data, *params])

    @property
    def cpu_peers(self) -> tuple[str, ...]:
        if self.estimator == "OneClassSVM":  # which scikit-learn-intelex lacks
            return CPU_PEERS[1:]
        # With many classes or few support vectors, LIBSVM is usually the one to beat.
        return CPU_PEERS[::-1] if self.data.startswith(("letter", "skin")) else CPU_PEERS

    def path(self, contender: str, settings: Settings) -> Path:
        return settings.scratch / f"{self} {contender} {settings.dtype}.pickle"


def fit_job(contender: str, settings: Settings, fit: Fit) -> Job:
    make, data = prepare(contender, settings, fit)

    def check(model: Any) -> dict[str, Any]:
        figures = score(model, data, settings, fit.estimator)
        if settings.device == "cpu":
            fit.path(contender, settings).write_bytes(pickle.dumps(model))
        # The GPU peers do not lay out their coefficients as scikit-learn does.
        if contender not in GPU_PEERS and not fit.estimator.startswith(("Linear", "Logistic")):
            figures["vectors"] = len(model.support_)
            if contender == OURS or settings.peer_gaps:
                figures["gap"] = kkt_gap(fit.estimator, model, data.X, data.y)
        return figures

    return Job(lambda: make().fit(data.X, data.y), check)


def predict_job(
    contender: str, settings: Settings, fit: Fit, method: str, n_rows: int = PREDICTED_ROWS
) -> Job:
    """Call `method` on `n_rows` rows, with the model that the run has already fitted, if any."""
    data = datasets.load(fit.data, settings)
    Z = data.Z[np.arange(settings.size(n_rows)) % data.Z.shape[0]]
    model = fitted(contender, settings, fit)
    call = getattr(model, method)
    return Job(lambda: call(Z), lambda values: {"vectors": len(model.support_)})


def score(model: Any, data: Data, settings: Settings, estimator: str) -> dict[str, float]:
    """Accuracy, R2 or the share of inliers, named for the rows that it was measured on."""
    n_rows = SCORED_ROWS[settings.device]
    predicted, truth = to_host(model.predict(data.Z[:n_rows])), to_host(data.t[:n_rows])
    part = "test" if data.held_out else "training"
    if estimator == "OneClassSVM":
        return {f"{part} inliers": float(np.mean(predicted > 0))}
    if estimator.endswith(("SVR", "Regressor")):
        return {f"{part} R2": float(1 - np.mean((predicted - truth) ** 2) / truth.var())}
    return {f"{part} accuracy": float(np.mean(predicted == truth))}


def prepare(contender: str, settings: Settings, fit: Fit) -> tuple[Any, Data]:
    module, extra = LIBRARIES[contender]
    estimator = getattr(importlib.import_module(module), fit.estimator)
    data, params = datasets.load(fit.data, settings), fit.params | extra
    if contender == "thundersvm":  # takes host arrays only, and has no gamma="scale"
        data = Data(*map(to_host, data))
        params = {"gamma": 1 / (data.X.shape[1] * float(data.X.var()))} | params
    return lambda: estimator(**params), data


def fitted(contender: str, settings: Settings, fit: Fit) -> Any:
    sources = ["sklearn-4GB", "sklearn"] if contender == "sklearn" else [contender]
    for path in (fit.path(source, settings) for source in sources):
        if path.exists():
            return pickle.loads(path.read_bytes())
    if contender == "sklearn":
        # Its fit was stopped, or not asked for, and can take minutes: lend it our vectors.
        import gpusvm

        return gpusvm.to_sklearn(fitted(OURS, settings, fit), allow_rough_probabilities=True)
    make, data = prepare(contender, settings, fit)
    model = make().fit(data.X, data.y)
    fit.path(contender, settings).write_bytes(pickle.dumps(model))
    return model
