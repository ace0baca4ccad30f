"""What a picture needs to know about a model, which may lie inside a Pipeline or a search."""

from __future__ import annotations

import copy
import math
from typing import Any

import numpy as np
import scipy.sparse
from matplotlib.axes import Axes
from scipy.spatial import KDTree
from sklearn.base import BaseEstimator, is_classifier, is_outlier_detector, is_regressor
from sklearn.pipeline import Pipeline
from sklearn.utils import get_tags
from sklearn.utils.validation import check_is_fitted

from ..backends import is_sparse
from ..estimators.kernel_machine import count_samples
from ..estimators.lssvm_base import BaseLSSVM
from ..estimators.parameters import BOOLEAN, NONE, Constraints, Instance, Integer, Number
from ..estimators.subsets import subset
from ..estimators.svm_base import BaseSVM
from ..inputs.arrays import to_numpy
from ..models.arrays import CHUNK_ENTRIES
from .data import RowSample

CONSTRAINTS: Constraints = {
    "model": [Instance(BaseEstimator)],
    "support": [BOOLEAN],
    "largest": [Integer(1), Number(0.0, 1.0, closed="neither")],
    "max_rows": [Integer(1), NONE],
    "resolution": [Integer(2, 2000)],
    "legend": [BOOLEAN],
    "colorbar": [BOOLEAN],
    "ax": [Instance(Axes), NONE],
    "margins": [BOOLEAN],
    "bins": [Integer(1, 10_000)],
    "epsilon": [Number(0.0), NONE],
    "target": [Integer(0)],
}
# Two rows are the same if no more apart than this share of each feature's range.
SAME_ROW = 1e-5


class DrawnModel:
    """A fitted estimator and the transformers before it. Results come back on the host."""

    def __init__(self, model: Any) -> None:
        self.transformers: list[Any] = []
        while True:
            check_is_fitted(model)
            if isinstance(model, Pipeline):
                steps = (step for _, step in model.steps[:-1])
                self.transformers += [step for step in steps if hasattr(step, "transform")]
                model = model.steps[-1][1]
            elif hasattr(model, "best_estimator_"):
                model = model.best_estimator_
            elif hasattr(model, "cv_results_") and hasattr(model, "refit"):
                raise ValueError("This search kept no model to draw. Fit it with refit=True.")
            else:
                break
        self.estimator, self.name = model, type(model).__name__
        self.is_regressor, self.is_one_class = is_regressor(model), is_outlier_detector(model)
        if not (self.is_regressor or self.is_one_class or is_classifier(model)):
            raise TypeError(f"{self.name} is no classifier, regressor or outlier detector.")
        rule = getattr(getattr(model, "_svm_model", None), "other_rule", None)
        if rule == "multilabel":
            raise ValueError(
                f"This {self.name} is multilabel, and a picture gives each row one class. Fit a "
                "model on one column of y, and draw that."
            )
        # Negative features are refused by the chi2 kernel, so pictures stop at the rows' range.
        self.padding = 0.0 if get_tags(model).input_tags.positive_only else 0.06
        self.classes: list[Any] = []
        if not self.is_regressor:
            self.classes = [-1, 1] if self.is_one_class else to_numpy(model.classes_).tolist()
        # Whether the sign of one decision value tells the class.
        self.has_one_value = len(self.classes) == 2 and hasattr(model, "decision_function")
        by_pairs = hasattr(model, "decision_function_shape") and rule is None
        self.is_one_vs_one = len(self.classes) > 2 and by_pairs
        self.is_lssvm = isinstance(model, BaseLSSVM)
        self.support_name = "Largest |coefficient|" if self.is_lssvm else "Support vectors"

    def require_features(self) -> None:
        if get_tags(self.estimator).input_tags.pairwise and not self.transformers:
            raise ValueError(
                "With kernel='precomputed' the model has no features to draw along. Fit it with "
                "the kernel as a function, or use decision_values."
            )

    def transform(self, X: Any) -> Any:
        for step in self.transformers:
            X = step.transform(X)
        return X

    def predict(self, X: Any) -> np.ndarray:
        return to_numpy(self.estimator.predict(self.transform(X)))

    def values(self, X: Any) -> np.ndarray:
        return to_numpy(self.estimator.decision_function(self.transform(X)))

    def residuals(self, X: Any, y: np.ndarray) -> np.ndarray:
        """The targets less the predictions, with a column for each target."""
        predicted = self.predict(X).reshape(len(y), -1)
        y = y.astype(np.float64).reshape(len(y), -1)
        if y.shape != predicted.shape:
            raise ValueError(
                f"There are {y.shape[1]} target(s) a row, but the model has {predicted.shape[1]}."
            )
        if not np.isfinite(y).all():
            raise ValueError("The targets contain NaN or infinity. Leave such rows out.")
        return y - predicted

    def predict_codes(self, X: Any) -> np.ndarray:
        return self.codes(self.predict(X))

    def codes(self, labels: np.ndarray) -> np.ndarray:
        """The position of each label among the classes."""
        if labels.ndim != 1:
            raise ValueError(f"Each row needs one label. Got labels of shape {labels.shape}.")
        codes = np.full(len(labels), -1)
        for code, label in enumerate(self.classes):
            codes[labels == label] = code
        if (codes < 0).any():
            raise ValueError(
                f"The label {labels[codes < 0].tolist()[0]!r} is not among the model's classes, "
                f"{self.classes[:20]}. Leave such rows out."
            )
        return codes

    def style_index(self, code: int) -> int:
        """The index of a class's colour and marker. Inliers take the first."""
        return 1 - code if self.is_one_class else code

    def class_names(self, prefix: str = "Class ") -> list[str]:
        """The labels as text, with `prefix` before numbers."""
        if self.is_one_class:
            return ["Outlier", "Inlier"]
        whole = all(isinstance(label, float) and label.is_integer() for label in self.classes)
        return [
            label if isinstance(label, str) else f"{prefix}{int(label) if whole else label}"
            for label in self.classes
        ]

    @property
    def margin_name(self) -> str | None:
        """What a decision value of one means to this model, if anything."""
        if self.is_lssvm:
            return "Decision value ±1" if self.has_one_value else None
        is_svc = any(base.__name__.endswith("SVC") for base in type(self.estimator).__mro__)
        return "Margin" if is_svc and (self.has_one_value or self.is_one_vs_one) else None

    def leads(self, X: Any) -> np.ndarray:
        """For each row, by how much each of three or more classes beats the best other class."""
        if not self.is_one_vs_one:
            values = self.values(X)
            second, first = np.hsplit(np.partition(values, -2, axis=1)[:, -2:], 2)
            return values - np.where(values == first, second, first)
        by_pair = copy.copy(self.estimator)
        by_pair.decision_function_shape = "ovo"
        X, n_classes = self.transform(X), len(self.classes)
        first, second = np.triu_indices(n_classes, 1)
        rows, step = np.arange(count_samples(X)), max(CHUNK_ENTRIES // len(first), 1)
        leads = np.empty((len(rows), n_classes))
        for part in np.split(rows, rows[step::step]):
            values = to_numpy(by_pair.decision_function(subset(X, part)))
            for code in range(n_classes):
                pairs = np.hstack([values[:, first == code], -values[:, second == code]])
                leads[part, code] = pairs.min(axis=1)
        return leads

    def best_leads(self, X: Any) -> np.ndarray:
        return self.leads(X).max(axis=1)

    def epsilon(self, target: int | None = None) -> float:
        """The half-width of a regressor's tube; zero if it has none, or it is not known."""
        model = self.estimator
        if isinstance(model, BaseSVM) and (history := model._svm_model.history):
            if not hasattr(model, "nu"):
                return float(history["epsilon"])
            widths = -history["margin"]  # each target has its own
            return float(widths[target or 0]) if target is not None or len(widths) == 1 else 0.0
        # LIBSVM's files hold neither epsilon nor the training shape: their epsilon is a default.
        known = hasattr(model, "shape_fit_") or self.name == "LinearSVR"
        return float(getattr(model, "epsilon", 0.0)) if known else 0.0

    def support_mask(
        self, sample: RowSample, largest: float, output: int | None = None
    ) -> np.ndarray:
        """Which sampled rows are support vectors or, for LS-SVM, have large coefficients.

        In the training set they are known by position, which tells repeated rows apart. In any
        other X they are recognised by value.
        """
        vectors = self._vectors(sample)
        if vectors is None or not vectors.shape[0]:
            return np.zeros(len(sample.index), bool)
        rows, vectors = _projections(_matrix(self.transform(sample.rows)), vectors)
        support, chosen = to_numpy(self.estimator.support_), np.arange(len(vectors))
        if self.is_lssvm:
            sizes = np.abs(to_numpy(self.estimator.dual_coef_))
            sizes = sizes.max(axis=0) if output is None else sizes[output]
            count = math.ceil(round(largest * len(sizes), 6)) if largest < 1 else int(largest)
            chosen = np.argsort(-sizes, kind="stable")[:count]
        elif output is not None and isinstance(self.estimator, BaseSVM):
            chosen = self.estimator._kernel_model().coef[:, output].nonzero()[0]
            if not len(chosen):
                return np.zeros(len(sample.index), bool)
        _, in_rows, in_vectors = np.intersect1d(sample.index, support, return_indices=True)
        apart = np.linalg.norm(rows[in_rows] - vectors[in_vectors], axis=1)
        if support.max() < sample.n_rows and len(apart) and apart.max() < 1:
            return np.isin(sample.index, support[chosen])
        return KDTree(vectors[chosen]).query(rows, distance_upper_bound=1)[0] < 1

    def _vectors(self, sample: RowSample) -> Any:
        """The rows that have coefficients, after any transformers; None if they are unknown."""
        model = self.estimator
        if not hasattr(model, "dual_coef_") or not hasattr(model, "support_"):
            return None
        support, kept = to_numpy(model.support_), getattr(model, "_training_rows", None)
        if kept is not None:  # for a callable kernel: all rows, or the centres
            return _matrix(kept if getattr(model, "n_centers", None) else subset(kept, support))
        if hasattr(model, "support_vectors_"):
            return _matrix(model.support_vectors_)
        # The primal solver keeps positions only. They are X's if those rows add up to the weights.
        if support.max() >= sample.n_rows:
            return None
        rows, coef = _matrix(self.transform(subset(sample.X, support))), to_numpy(model.dual_coef_)
        error = np.abs(coef @ rows - to_numpy(model.coef_))
        return rows if (error <= 1e-4 * (np.abs(coef) @ abs(rows))).all() else None


def _matrix(rows: Any) -> Any:
    rows = to_numpy(rows)
    return scipy.sparse.csr_array(rows) if is_sparse(rows) else rows.astype(np.float64)


def _projections(rows: Any, vectors: Any) -> tuple[np.ndarray, np.ndarray]:
    """A few random projections of both, scaled so that equal rows are less than 1 apart."""
    # A model from a LIBSVM file may be narrower or wider than X; the missing features are zero.
    ranges = np.zeros(max(rows.shape[1], vectors.shape[1]))
    for matrix in rows, vectors:
        width = matrix.max(axis=0) - matrix.min(axis=0)
        width = (width.toarray() if is_sparse(width) else width).ravel()
        ranges[: len(width)] = np.fmax(ranges[: len(width)], width)
    directions = np.random.default_rng(0).normal(size=(len(ranges), 4))
    directions /= np.where(ranges > 0, ranges, 1.0)[:, None]
    directions /= 2 * SAME_ROW * math.sqrt(np.count_nonzero(ranges) or 1)
    return rows @ directions[: rows.shape[1]], vectors @ directions[: vectors.shape[1]]
