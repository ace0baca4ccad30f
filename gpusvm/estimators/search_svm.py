"""The kernel SVMs' side of a search: all folds and candidates trained on one copy of the data."""

from __future__ import annotations

import copy
import functools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn.base import clone

from ..backends.protocol import Kernel
from ..models import Platt
from ..models.arrays import take_rows
from ..training.forms import SvmFit, SvmSettings
from ..training.points import TrainingSet
from ..training.svm import check_feasible, check_memory
from ..training.svm_paths import Subset, train_paths
from .subsets import subset

if TYPE_CHECKING:
    from .svm_base import BaseSVM


class SvmPaths:
    """Fitted copies of `estimator`, as `fit` would make them from each fold's rows alone.

    A fold that lacks a class, and a candidate that cannot be trained, are left to a plain fit.
    """

    def __init__(self, estimator: BaseSVM, X: Any, y: Any, sample_weight: Any) -> None:
        self.given = X, y, sample_weight
        self.base = base = copy.copy(estimator)
        with base._fitting(X) as fit:
            self.targets = y, _, classes = base._targets(fit, y, sample_weight)
            check_memory(fit.n_rows, len(classes), 1)
            name = "precomputed" if callable(base.kernel) else base.kernel
            self.data = TrainingSet(fit.X, y, fit.backend, Kernel(name), len(classes))
        self.waiting: dict[Hashable, BaseSVM] = {}

    def fits(
        self, trains: Sequence[np.ndarray], candidates: Sequence[dict[str, Any]]
    ) -> Iterator[tuple[int, int, BaseSVM]]:
        subsets = (self._subset(fold, train, candidates) for fold, train in enumerate(trains))
        results: Iterator[Any] = train_paths(self.data, subsets, self.base._smo_settings())
        while True:
            with self.base._origin.computing(self.data.backend):
                found = next(results, None)
            if found is None:
                return
            (index, fold), result = found
            yield index, fold, self._finish(self.waiting.pop((index, fold)), result, trains[fold])

    def _subset(self, fold: int, train: np.ndarray, candidates: Sequence[dict[str, Any]]) -> Subset:
        data, (y, weight, classes) = self.data, self.targets
        own = self.targets._replace(y=subset(y, train), weight=subset(weight, train))
        settings: dict[Hashable, SvmSettings] = {}
        if len(classes) and not np.bincount(own.y, minlength=len(classes)).all():  # type: ignore[arg-type]
            return Subset(np.empty(0), settings)
        base = copy.copy(self.base)
        own = base._reweigh(own)
        weight = np.bincount(train, own.weight, minlength=data.n_rows).astype(np.float64)
        if not weight.any():
            return Subset(weight, settings)
        if callable(base.kernel):
            base._keep_kernel(subset(self.given[0], train))

        kernels: dict[Hashable, Kernel] = {}
        for index, candidate in enumerate(candidates):
            fitted = copy.copy(base)
            fitted.__dict__.update(candidate)
            if fitted.gamma not in kernels:
                looks = isinstance(fitted.gamma, str) and fitted._named_kernel() in _USE_GAMMA
                X = take_rows(data.X, train, data.backend) if looks else data.X
                kernels[fitted.gamma] = fitted._resolve_kernel(X, data.backend)
            wanted = fitted._settings(kernels[fitted.gamma])
            try:
                check_feasible(own.y, own.weight, wanted, classes)
            except ValueError:
                continue
            settings[index, fold], self.waiting[index, fold] = wanted, fitted
        return Subset(weight, settings)

    def _finish(self, fitted: BaseSVM, result: SvmFit, train: np.ndarray) -> BaseSVM:
        position = np.empty(self.data.n_rows, np.intp)
        position[train] = np.arange(len(train))
        model = replace(result.model, indices=position[result.model.indices])
        if fitted.kernel == "precomputed":
            fitted.n_features_in_ = len(train)
        fitted.shape_fit_ = (len(train), getattr(fitted, "n_features_in_", len(train)))
        fitted._keep(replace(result, model=model, n_rows=len(train)))
        if fitted._calibrates():
            # Most scorers never ask for probabilities, which cost five more fits.
            del fitted.__dict__["_platt"]
            fitted.__dict__["_calibrate"] = functools.partial(
                self._calibrated, clone(fitted), train
            )
        fitted._warn_unless_solved(result)
        return fitted

    def _calibrated(self, unfitted: Any, train: np.ndarray) -> Platt:
        X, y, sample_weight = self.given
        X = subset(X, train, train if unfitted.kernel == "precomputed" else None)
        return unfitted.fit(X, subset(y, train), subset(sample_weight, train))._platt


_USE_GAMMA = ("poly", "rbf", "sigmoid", "laplacian", "chi2")
