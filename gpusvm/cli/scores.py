"""The scores that the commands print."""

from __future__ import annotations

import numpy as np


class RunningScores:
    """Accuracy and regression scores, summed over one batch of predictions at a time."""

    def __init__(self, regression: bool) -> None:
        self._regression = regression
        self.count = self.correct = 0
        self._squared_error = 0.0
        self._origin: np.ndarray | None = None
        self._sums, self._products = np.zeros(2), np.zeros((2, 2))

    def add(self, predicted: np.ndarray, true: np.ndarray) -> RunningScores:
        self.count += len(true)
        self.correct += int(np.count_nonzero(predicted == true))
        if not (self._regression and len(true)):
            return self
        both = np.stack([predicted, true]).astype(np.float64)
        if self._origin is None:
            # Sums are taken about the first point, so that a large offset costs no digits.
            self._origin = both[:, :1].copy()
        with np.errstate(all="ignore"):
            self._squared_error += np.square(both[0] - both[1]).sum()
            both -= self._origin
            self._sums += both.sum(axis=1)
            self._products += np.einsum("ik,jk->ij", both, both)  # BLAS would wake its threads
        return self

    @property
    def accuracy(self) -> float:
        return 100 * self.correct / self.count

    @property
    def mean_squared_error(self) -> float:
        return self._squared_error / self.count

    @property
    def squared_correlation(self) -> float:
        with np.errstate(all="ignore"):
            moments = self._products - np.outer(self._sums, self._sums) / self.count
            return float(moments[0, 1] ** 2 / (moments[0, 0] * moments[1, 1]))

    def print_cross_validation(self) -> None:
        lines = [f"Mean squared error = {self.mean_squared_error:g}"]
        lines.append(f"Squared correlation coefficient = {self.squared_correlation:g}")
        for line in lines if self._regression else [f"Accuracy = {self.accuracy:g}%"]:
            print("Cross Validation", line)
