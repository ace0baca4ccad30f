"""What the commands that train share: their data, and its cross-validation."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from ..inputs.arrays import to_numpy
from ..inputs.matrix import InputMatrix
from ..models.fitted import FittedModel
from ..models.precision import answer
from ..training.cross_validation import FoldFits, draw_folds, held_out
from ..training.data import TrainingData
from .data import Dataset
from .options import Options, warn


class Job:
    def __init__(
        self, options: Options, file: Dataset, rule: str, kernel: str | None = None
    ) -> None:
        self.options, self.file, self.regression = options, file, rule == "regression"
        rows = InputMatrix(file.X, options.device, training=True, kernel=kernel)
        factors = None
        if file.classes is not None and file.class_weight is not None:
            factors = dict(zip(file.classes.tolist(), file.class_weight.tolist(), strict=True))
        y = None if rule == "one-class" else file.y
        self.data = TrainingData(rows, y, None, file.classes, factors, kernel == "precomputed")
        self.backend = rows.backend

    def as_in_file(self, fitted: FittedModel) -> FittedModel:
        """The model as LIBSVM or LIBLINEAR keep it: of any width, in their order of classes."""
        order = None if fitted.estimator == "LSSVMClassifier" else self.file.order
        first_index = self.file.first_index
        return replace(fitted, order=order, first_index=first_index, n_features=None, details={})

    def split(self, n_folds: int) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Each fold's training rows, and its test rows."""
        n_rows, codes = self.data.n_rows, self.file.y if self.file.n_classes else None
        folds = draw_folds(n_rows, n_folds, self.options.seed, codes)
        if n_folds > n_rows:
            warn(f"# folds ({n_folds}) > # data ({n_rows}); using leave-one-out instead.")
        each = range(min(n_folds, n_rows))
        trains = [np.flatnonzero(folds != fold) for fold in each]
        return trains, [np.flatnonzero(folds == fold) for fold in each]

    def predictions(
        self, fits: FoldFits, trains: list[np.ndarray], tests: list[np.ndarray]
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Each candidate, in no fixed order, with every row's held-out label or quantity."""

        def predict(fitted: FittedModel, fold: int) -> np.ndarray:
            self.check(fitted)
            fitted = self.as_in_file(fitted)
            rule = fitted.value_rule if self.regression else fitted.label_rule
            rows = InputMatrix(self.data.matrix(tests[fold], trains[fold]), backend=self.backend)
            function = partial(answer, fitted.model, rule, True)
            return to_numpy(rows.map(function, fitted.width_per_row, fitted.labels))

        places = np.argsort(np.concatenate(tests))
        return ((index, found[places]) for index, found in held_out(fits, tests, predict))

    def check(self, fitted: FittedModel) -> None:
        """Warn unless the fit has converged."""
        raise NotImplementedError
