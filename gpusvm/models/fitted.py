"""A fitted model with all that surrounds it: what a file holds, and an estimator is made from."""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..backends.protocol import Array, Backend
from .approximate import FourierModel, TableModel
from .arrays import cast, widest_float
from .kernel import KernelModel
from .linear import LinearModel
from .one_vs_rest import best_class, logistic_probabilities, softmax
from .probability import Platt
from .voting import OneVsOne
from .widths import resized

Model = KernelModel | LinearModel | FourierModel | TableModel

# How each estimator turns decision values into a prediction.
RULES = {
    "SVC": "one-vs-one",
    "NuSVC": "one-vs-one",
    "LinearSVC": "one-vs-rest",
    "LogisticRegression": "one-vs-rest",
    "LSSVMClassifier": "one-vs-rest",
    "SVR": "regression",
    "NuSVR": "regression",
    "LinearSVR": "regression",
    "LSSVMRegressor": "regression",
    "OneClassSVM": "one-class",
}
ONE_CLASS_LABELS = np.array([-1, 1])
N_DENSITY_MARKS = 10


@dataclass(frozen=True, eq=False)
class CoupledPlatt(Platt):
    """Coupling for one class, and for two as scikit-learn does it: iterating to within 0.005."""

    def probabilities(self, values: Array, backend: Backend) -> Array:
        xp = backend.xp
        if self.voting.n_classes == 1:
            return xp.ones((values.shape[0], 1), dtype=values.dtype, device=backend.device)
        plain = super().probabilities(cast(values, widest_float(backend), backend), backend)
        zeros = xp.zeros_like(plain[:, 0])
        pairwise = xp.reshape(xp.stack([zeros, plain[:, 0], plain[:, 1], zeros]), (2, 2, -1))
        coupled = backend.couple(pairwise)
        return cast(xp.stack([coupled[0, :], coupled[1, :]], axis=1), values.dtype, backend)


@dataclass(frozen=True, eq=False)
class FittedModel:
    """Every array is on the host."""

    estimator: str  # a key of RULES
    model: Model
    classes: np.ndarray | None = None  # ascending
    order: np.ndarray | None = None  # of the labels, for breaking ties; see `listed_order`
    platt: np.ndarray | None = None  # (2, pairs): LIBSVM's probA and probB
    couples_two: bool = False  # see CoupledPlatt
    sigmoids: np.ndarray | None = None  # (2, outputs): one-vs-rest log odds' slopes and offsets
    noise_scale: float | None = None  # of a regressor's Laplace-distributed error
    density_marks: np.ndarray | None = None  # one-class decision values at steps of probability
    n_features: int | None = None  # None if the source did not say, so that any width will do
    first_index: int = 1  # the number of the first feature in text files
    feature_names: list[str] | None = None
    parameters: dict[str, Any] = field(default_factory=dict)  # the estimator's
    details: dict[str, Any] = field(default_factory=dict)  # facts of the fit; see docs/formats.md
    multinomial: bool = False  # probabilities are the softmax of several values, not their sigmoids

    @property
    def rule(self) -> str:
        return RULES[self.estimator]

    @property
    def labels(self) -> np.ndarray | None:
        """What `winners` indexes."""
        return ONE_CLASS_LABELS if self.rule == "one-class" else self.classes

    @property
    def listed_order(self) -> np.ndarray:
        """The order of `labels` in which LIBSVM or LIBLINEAR break ties as this model does."""
        assert self.labels is not None
        if self.order is not None:
            return self.order
        ascending = np.arange(len(self.labels))
        return ascending[::-1] if len(ascending) == 2 and self.rule != "one-vs-one" else ascending

    @property
    def width(self) -> int:
        """The features that the model reads; for a precomputed kernel, the training rows."""
        model = self.model
        if isinstance(model, LinearModel):
            return len(model.weights)
        if isinstance(model, FourierModel):
            return len(model.frequencies)
        if isinstance(model, TableModel):
            return len(model.counts)
        if model.vectors is not None:
            return model.vectors.shape[1]
        used = len(model.coef) if model.indices is None else model.indices.max(initial=0) + 1
        return self.n_features or int(used)

    @property
    def has_probabilities(self) -> bool:
        calibrations = self.platt, self.sigmoids, self.density_marks
        return any(x is not None for x in calibrations) or self.estimator == "LogisticRegression"

    @property
    def scores_by_votes(self) -> bool:
        """Whether the estimator's decision function has a column for each class, not each pair."""
        by_class = self.parameters.get("decision_function_shape", "ovr") == "ovr"
        return self.rule == "one-vs-one" and self.model.n_outputs > 1 and by_class

    @property
    def breaks_ties(self) -> bool:
        return self.scores_by_votes and bool(self.parameters.get("break_ties"))

    @functools.cached_property
    def voting(self) -> OneVsOne:
        assert self.classes is not None
        return OneVsOne(len(self.classes), self.order)

    @functools.cached_property
    def coupling(self) -> Platt | None:
        if self.platt is None:
            return None
        iterates = self.voting.n_classes < (3 if self.couples_two else 2)
        return (CoupledPlatt if iterates else Platt)(self.voting, *self.platt)

    def winners(self, values: Array, backend: Backend) -> Array:
        """The index in `labels` of each row's prediction."""
        assert self.labels is not None
        if len(self.labels) == 1:
            return backend.asarray(np.zeros(values.shape[0], np.int32))
        if self.breaks_ties:
            return self.voting.best_scores(values, backend)
        if self.rule == "one-vs-one":
            return self.voting.winners(values, backend)
        return best_class(values, backend, self.order)

    def probabilities(self, values: Array, backend: Backend) -> Array:
        """A column for each of `labels`."""
        assert self.labels is not None
        if len(self.labels) == 1:
            return backend.asarray(np.ones((values.shape[0], 1)), values.dtype)
        if self.coupling is not None:
            return self.coupling.probabilities(values, backend)
        if self.density_marks is not None:
            return density_probabilities(values, self.density_marks, backend)
        if self.multinomial and values.shape[1] > 1:
            return softmax(values, backend)
        if self.sigmoids is not None:
            terms = backend.asarray(self.sigmoids, values.dtype)
            values = values * terms[0, :] + terms[1, :]
        return logistic_probabilities(values, backend)


def model_on_host(model: Model) -> Model:
    return type(model)(**model.__getstate__())


def with_n_features(predictor: FittedModel, n_features: int, may_cut: bool = False) -> FittedModel:
    """A model of any width, fixed to one."""
    if predictor.n_features == operator.index(n_features):
        return predictor
    if predictor.n_features is not None:
        raise ValueError(f"The model has {predictor.n_features} features, not {n_features}.")
    if not (1 if may_cut else predictor.width) <= n_features < 2**31:
        raise ValueError(
            f"The model uses {predictor.width} features, so their number must be from that to "
            f"2**31 - 1, not {n_features}."
        )
    assert isinstance(predictor.model, KernelModel | LinearModel)
    return replace(
        predictor, model=resized(predictor.model, n_features), n_features=int(n_features)
    )


def with_default_ties(predictor: FittedModel) -> FittedModel:
    """The same predictions without an `order`, where that is possible."""
    model: Any = predictor.model
    if predictor.order is None or isinstance(model, TableModel):
        return predictor
    plain = replace(predictor, order=None)
    if (plain.listed_order == predictor.order).all():
        return plain
    if len(predictor.order) == 2:
        # Only a value of exactly zero is at stake, and the least step makes it positive.
        return replace(plain, model=replace(model, intercept=np.nextafter(model.intercept, np.inf)))
    # One-vs-rest values tie where they come from the intercepts alone, as for a row of zeros.
    distinct = len(np.unique(model.intercept)) == len(model.intercept)
    return plain if predictor.rule == "one-vs-rest" and distinct else predictor


def density_levels() -> np.ndarray:
    """An inlier's probability, by the number of marks that its decision value has reached."""
    return np.clip(np.arange(N_DENSITY_MARKS + 1) / N_DENSITY_MARKS, 0.001, 0.999)


def density_probabilities(values: Array, marks: np.ndarray, backend: Backend) -> Array:
    """The probabilities of outlier and inlier (Que and Lin, 2022)."""
    xp = backend.xp
    reached = xp.searchsorted(backend.asarray(marks, values.dtype), values[:, 0], side="right")
    inlier = xp.take(backend.asarray(density_levels(), values.dtype), reached)
    return xp.stack([1 - inlier, inlier], axis=1)
