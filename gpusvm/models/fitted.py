"""The fitted model: decision values, with the labels, calibration and facts that go with them."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from ..backends.protocol import Array, Backend, Matrix
from .approximate import FourierModel, TableModel
from .kernel import KernelModel
from .linear import LinearModel
from .multilabel import EachLabel, LabelProbabilities
from .one_vs_rest import BestClass, OnlyClass
from .precision import LabelRule, ProbabilityRule, Rule, Values, answer
from .probability import Certainty, Density, Platt, Sigmoids, Softmax, Tempered
from .steps import SCALERS, Step
from .voting import BestScore, OneVsOne, VoteScores, plain_voting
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
# The rules that replace an estimator's own, and the estimators that can have each.
OTHER_RULES = {
    "one-vs-rest": ("SVC", "NuSVC"),
    "multilabel": tuple(name for name, rule in RULES.items() if rule.startswith("one-vs")),
}
_FIXED_LABELS = {"one-class": np.array([-1, 1]), "multilabel": np.array([0, 1])}


@dataclass(frozen=True, eq=False)
class FittedModel:
    """What training returns, an estimator holds and a file stores.

    The arrays of `model` may lie on any backend, and all others are on the host. Its rules turn
    the model's values into answers, through `precision.answer`.
    """

    estimator: str  # a key of RULES
    model: Model
    classes: np.ndarray | None = None  # ascending, unless the user has assigned others
    order: np.ndarray | None = None  # of the labels, for breaking ties; see `listed_order`
    platt: np.ndarray | None = None  # (2, pairs): LIBSVM's probA and probB
    couples_two: bool = False  # see `Platt`
    sigmoids: np.ndarray | None = None  # (2, outputs): one-vs-rest log odds' slopes and offsets
    noise_scale: float | None = None  # of a regressor's Laplace-distributed error
    density_marks: np.ndarray | None = None  # one-class decision values at steps of probability
    n_features: int | None = None  # None if the source did not say, so that any width will do
    first_index: int = 1  # the number of the first feature in text files
    feature_names: list[str] | None = None
    parameters: dict[str, Any] = field(default_factory=dict)  # the estimator's
    details: dict[str, Any] = field(default_factory=dict)  # facts of the fit; see docs/formats.md
    multinomial: bool = False  # probabilities are the softmax of several values, not their sigmoids
    other_rule: str | None = None  # a key of OTHER_RULES; a multilabel model's classes are outputs
    temperature: float | None = None  # replaces the coupling of `platt`; see `Tempered`
    # The steps of a file's Pipeline, which rows pass first. An estimator's own model has none.
    pipeline: Step | None = None
    # What the solver reported, for warnings and warm starts. Files do not keep it.
    history: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def rule(self) -> str:
        return self.other_rule or RULES[self.estimator]

    @cached_property
    def labels(self) -> np.ndarray | None:
        """What `winners` indexes."""
        return _FIXED_LABELS.get(self.rule, self.classes)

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

    @cached_property
    def scalers(self) -> list[Step]:
        steps = self.pipeline.leaves() if self.pipeline else ()
        return [step for step in steps if step.kind in SCALERS]

    @property
    def input_dtype(self) -> np.dtype:
        """That of the training rows, as far as it is known."""
        return np.dtype("float32" if self.details.get("input_dtype") == "float32" else "float64")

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

    @cached_property
    def kernel_name(self) -> str | None:
        return self.model.kernel.name if isinstance(self.model, KernelModel) else None

    @cached_property
    def has_float64_targets(self) -> bool:
        """Whether this is a regressor that answers in float64 whatever the rows' dtype."""
        return self.rule == "regression" and self.details.get("target_dtype") != "float32"

    @cached_property
    def width_per_row(self) -> int:
        """The entries of working space that one row of a prediction takes."""
        model = self.model
        if isinstance(model, FourierModel):
            return 4 * len(model.phases) + model.n_outputs
        if isinstance(model, KernelModel) and model.vectors is None:
            return model.coef.shape[0] + model.n_outputs
        return model.n_outputs

    @cached_property
    def voting(self) -> OneVsOne:
        assert self.classes is not None
        k = len(self.classes)
        return plain_voting(k) if self.order is None else OneVsOne(k, self.order)

    @cached_property
    def label_rule(self) -> LabelRule:
        """Gives indices into `labels`."""
        assert self.labels is not None
        if len(self.labels) == 1:
            return OnlyClass()
        if self.rule == "multilabel":
            return EachLabel()
        return self.voting if self.rule == "one-vs-one" else BestClass(self.order)

    @cached_property
    def tie_breaking_rule(self) -> LabelRule:
        """As `label_rule`, but a tied vote goes to the highest of `score_rule`'s scores."""
        votes = self.rule == "one-vs-one" and self.voting.n_classes > 2
        return BestScore(self.voting) if votes else self.label_rule

    @cached_property
    def value_rule(self) -> Values:
        """A regressor's targets, or decision values with scikit-learn's shapes and signs."""
        flat = self.model.n_outputs == 1 and not self.details.get("target_is_2d")
        # LIBSVM's values favour the first class; between two, scikit-learn's favour the second.
        return Values(flat, -1.0 if flat and self.rule == "one-vs-one" else 1.0)

    @cached_property
    def score_rule(self) -> Rule:
        """As `value_rule`, but with a column for each class in place of each pair."""
        votes = self.rule == "one-vs-one" and self.voting.n_classes != 2
        return VoteScores(self.voting) if votes else self.value_rule

    @cached_property
    def coupling(self) -> Platt | Tempered | None:
        if self.platt is None:
            return None
        if self.temperature is not None:
            return Tempered.of(self.temperature, self.voting.n_classes, self.platt)
        return Platt(self.voting, self.platt, self.couples_two)

    @cached_property
    def probability_rule(self) -> ProbabilityRule:
        """Gives a column for each of `labels` or, in a multilabel model, each output."""
        assert self.labels is not None
        if len(self.labels) == 1:
            return Certainty()
        if self.rule == "multilabel":
            return LabelProbabilities(self.sigmoids)
        if self.density_marks is not None:
            return Density(self.density_marks)
        if self.multinomial and self.model.n_outputs > 1:
            return Softmax()
        return self.coupling or Sigmoids(self.sigmoids)

    def answering(
        self, rule: Rule, backend: Backend, wide: bool, n_rows: int = 0
    ) -> tuple[Callable[[Matrix, Backend], Array], int]:
        """What `InputMatrix.map` takes: `precision.answer` or a shortcut, and its width."""
        if isinstance(rule, OneVsOne) and (elect := rule.election(self.model, backend)):
            return lambda X, _: elect(X), self.model.coef.shape[0]  # type: ignore[union-attr]
        return partial(answer, self.model, rule, wide, n_rows=n_rows), self.width_per_row

    def winners(self, values: Array, backend: Backend) -> Array:
        """The index in `labels` of each row's prediction, from float64 values."""
        return (self.tie_breaking_rule if self.breaks_ties else self.label_rule)(values, backend)

    def probabilities(self, values: Array, backend: Backend) -> Array:
        return self.probability_rule(values, backend)


def model_on_host(model: Model) -> Model:
    return type(model)(**model.__getstate__())


def with_n_features(fitted: FittedModel, n_features: int, may_cut: bool = False) -> FittedModel:
    """A model of any width, fixed to one."""
    if fitted.n_features == operator.index(n_features):
        return fitted
    if fitted.n_features is not None:
        raise ValueError(f"The model has {fitted.n_features} features, not {n_features}.")
    if not (1 if may_cut else fitted.width) <= n_features < 2**31:
        raise ValueError(
            f"The model uses {fitted.width} features, so their number must be from that to "
            f"2**31 - 1, not {n_features}."
        )
    assert isinstance(fitted.model, KernelModel | LinearModel)
    return replace(fitted, model=resized(fitted.model, n_features), n_features=int(n_features))


def with_default_ties(fitted: FittedModel) -> FittedModel:
    """The same predictions without an `order`, where that is possible."""
    model: Any = fitted.model
    if fitted.order is None or isinstance(model, TableModel):
        return fitted
    plain = replace(fitted, order=None)
    if (plain.listed_order == fitted.order).all():
        return plain
    if len(fitted.order) == 2:
        # Only a value of exactly zero is at stake, and the least step makes it positive.
        return replace(plain, model=replace(model, intercept=np.nextafter(model.intercept, np.inf)))
    # One-vs-rest values tie where they come from the intercepts alone, as for a row of zeros.
    distinct = len(np.unique(model.intercept)) == len(model.intercept)
    return plain if fitted.rule == "one-vs-rest" and distinct else fitted
