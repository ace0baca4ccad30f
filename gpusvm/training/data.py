"""What a fit learns from."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..backends.protocol import Backend, Matrix
from ..inputs.matrix import InputMatrix
from ..models.fitted import FittedModel, Model
from .weights import resolve_class_weight


@dataclass(frozen=True)
class TrainingData:
    """Checked rows, with host arrays that have an entry for each.

    Several targets are the columns of `y`. So are several labels, as booleans, and `classes` then
    numbers those columns.
    """

    X: InputMatrix
    y: np.ndarray | None = None  # indices into `classes`, or float64 targets
    weight: np.ndarray | None = None  # a weight of 2 counts as two rows
    classes: np.ndarray | None = None
    class_weight: Mapping[Any, float] | str | None = None
    is_kernel_matrix: bool = False  # X has a column for each row
    details: dict[str, Any] = field(default_factory=dict)  # passed on to the model's
    one_vs_rest: bool = False  # a kernel SVM of over two classes trains each against the rest

    @property
    def backend(self) -> Backend:
        return self.X.backend

    @property
    def n_rows(self) -> int:
        return self.X.shape[0]

    @property
    def n_classes(self) -> int:
        return 0 if self.classes is None else len(self.classes)

    @property
    def is_multilabel(self) -> bool:
        return self.classes is not None and self.y is not None and self.y.ndim == 2

    @property
    def other_rule(self) -> str | None:
        """That of the fitted model."""
        return "multilabel" if self.is_multilabel else "one-vs-rest" if self.one_vs_rest else None

    @property
    def n_heads(self) -> int:
        """How many `heads` there are; zero if this is the data of a single problem."""
        if self.one_vs_rest:
            return self.n_classes
        return self.y.shape[1] if self.y is not None and self.y.ndim == 2 else 0

    def heads(self) -> Iterator[TrainingData]:
        """The data of each target alone, or of each label or class against the rest.

        Against the rest, a dict of class weights is left for the caller to apply.
        """
        assert self.y is not None
        for j in range(self.n_heads):
            if self.classes is None:
                yield replace(self, y=np.ascontiguousarray(self.y[:, j]))
                continue
            y = (self.y == j if self.one_vs_rest else self.y[:, j]).astype(np.int32)
            kept = self.is_multilabel or isinstance(self.class_weight, str)
            weights = self.class_weight if kept else None
            yield replace(self, y=y, classes=np.arange(2), class_weight=weights, one_vs_rest=False)

    def class_factors(self, balance_weights: bool = True) -> np.ndarray:
        """`class_weight` as a number for each class. "balanced" evens out weights, or else rows.

        A label has two classes: the rows that lack it, and those that have it.
        """
        assert self.classes is not None and self.y is not None
        if self.is_multilabel:
            keys = () if isinstance(self.class_weight, str) else self.class_weight or ()
            if strays := [key for key in keys if key not in (0, 1)]:
                raise ValueError(
                    f"class_weight has the keys {strays}, but with a multilabel y it takes only 0 "
                    "and 1: the weights of the rows without and with a label, for every label. To "
                    "weigh each label by its frequency, use class_weight='balanced'."
                )
            return np.stack([head.class_factors(balance_weights) for head in self.heads()])
        weight = self.weight if balance_weights else None
        return resolve_class_weight(self.class_weight, self.classes, self.y, weight)

    def weight_with(self, factors: np.ndarray | None) -> np.ndarray | None:
        """Each row's weight times its class's factor; a column a head, if each has factors."""
        if factors is None or self.class_weight is None:
            return self.weight
        if factors.ndim == 2:
            pairs = zip(self.heads(), factors, strict=True)
            return np.stack([head.weight_with(own) for head, own in pairs]).T  # type: ignore[misc]
        return factors[self.y] * (1.0 if self.weight is None else self.weight)

    def matrix(self, rows: np.ndarray, training_rows: np.ndarray) -> Matrix:
        """Some rows of X, as a model that was fitted on `training_rows` alone takes them."""
        X = self.X.take(rows)
        if not self.is_kernel_matrix:
            return X
        return self.backend.xp.take(X, self.backend.asarray(training_rows), axis=1)

    def labels_of(self, rows: np.ndarray) -> TrainingData:
        """The targets and weights of some rows. X stays as it is."""
        y, weight = (None if each is None else each[rows] for each in (self.y, self.weight))
        return replace(self, y=y, weight=weight)

    def take(self, rows: np.ndarray) -> TrainingData:
        X = InputMatrix(self.matrix(rows, rows), backend=self.backend)
        return replace(self.labels_of(rows), X=X)

    def fitted(
        self, estimator: str, model: Model, details: dict[str, Any], **more: Any
    ) -> FittedModel:
        """The fitted model of that estimator, with this data's classes and width."""
        more = {"n_features": self.X.shape[1], "other_rule": self.other_rule} | more
        details = self.details | details | {"input_dtype": self.X.dtype.name}
        return FittedModel(estimator, model, self.classes, details=details, **more)
