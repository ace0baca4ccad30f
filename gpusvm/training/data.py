"""What a fit learns from."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..backends.protocol import Backend, Matrix
from ..inputs.matrix import InputMatrix
from ..models.fitted import FittedModel, Model
from .weights import resolve_class_weight


@dataclass(frozen=True)
class TrainingData:
    """Checked rows, with host arrays that have an entry for each."""

    X: InputMatrix
    y: np.ndarray | None = None  # indices into `classes`, or float64 targets
    weight: np.ndarray | None = None  # a weight of 2 counts as two rows
    classes: np.ndarray | None = None
    class_weight: Mapping[Any, float] | str | None = None
    is_kernel_matrix: bool = False  # X has a column for each row
    details: dict[str, Any] = field(default_factory=dict)  # passed on to the model's

    @property
    def backend(self) -> Backend:
        return self.X.backend

    @property
    def n_rows(self) -> int:
        return self.X.shape[0]

    @property
    def n_classes(self) -> int:
        return 0 if self.classes is None else len(self.classes)

    def class_factors(self, balance_weights: bool = True) -> np.ndarray:
        """`class_weight` as a number for each class. "balanced" evens out weights, or else rows."""
        assert self.classes is not None and self.y is not None
        weight = self.weight if balance_weights else None
        return resolve_class_weight(self.class_weight, self.classes, self.y, weight)

    def weight_with(self, factors: np.ndarray | None) -> np.ndarray | None:
        """Each row's weight times its class's factor."""
        if factors is None or self.class_weight is None:
            return self.weight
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
        more.setdefault("n_features", self.X.shape[1])
        return FittedModel(estimator, model, self.classes, details=self.details | details, **more)
