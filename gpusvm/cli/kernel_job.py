"""What ``train`` and ``tune`` share: the fits that svm-train's options describe."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..backends.protocol import Kernel
from ..models.fitted import RULES, FittedModel
from ..solvers.smo import SmoSettings
from ..training.forms import FORMS, SvmSettings
from ..training.svm import svm_weights, train_svm, why_unconverged
from ..training.svm_checks import check_feasible
from ..training.svm_paths import svm_folds
from .job import Job
from .options import Options, warn
from .svm_options import KERNELS, TYPES


class KernelJob(Job):
    def __init__(self, options: Options) -> None:
        self.estimator, self.is_lssvm = TYPES[options.svm_type], options.svm_type >= len(FORMS)
        name, rule = KERNELS[options.kernel_type], RULES[self.estimator]
        keeps_layout = self.is_lssvm or vars(options).get("format") not in (None, "libsvm")
        if self.is_lssvm and np.isinf(options.cost):
            raise ValueError("LS-SVM needs a finite -c")
        if self.estimator == "NuSVC":
            options.weights = None  # LIBSVM ignores them
        super().__init__(options, rule, name, keeps_layout)
        gamma = options.gamma or 1 / max(self.largest_index, 1)
        self.kernel = Kernel(name, gamma, options.degree, options.coef0)
        self.tol = options.tolerance or (1e-6 if self.is_lssvm else 1e-3)

    def _settings(self, C: float, gamma: float, calibrates: bool = False) -> Any:
        options, kernel = self.options, replace(self.kernel, gamma=gamma)
        if not self.is_lssvm:
            cache_bytes = int(min(options.cachesize, 2**30) * 2**20)
            smo = SmoSettings(shrinking=bool(options.shrinking), cache_bytes=cache_bytes)
            form, seed = list(FORMS)[options.svm_type], options.seed if calibrates else None
            nu, epsilon = options.nu, options.epsilon
            return SvmSettings(form, kernel, C, nu, epsilon, self.tol, None, seed, smo)
        lssvm = _lssvm()
        if options.solver not in lssvm.SOLVERS:
            raise ValueError(f"--solver {options.solver} is not one of {', '.join(lssvm.SOLVERS)}")
        own = {"solver": options.solver, "n_centers": options.centers, "seed": options.seed}
        return lssvm.LssvmSettings(kernel, C=C, tol=self.tol, probability=calibrates, **own)

    def fit(self) -> FittedModel:
        calibrates = bool(self.options.probability and self.data.n_classes)
        settings = self._settings(self.options.cost, self.kernel.gamma, calibrates)
        fitted = (_lssvm().train_lssvm if self.is_lssvm else train_svm)(self.data, settings)
        self.check(fitted)
        return fitted

    def held_out(
        self, n_folds: int, Cs: Sequence[float], gammas: Sequence[float]
    ) -> Iterator[tuple[float, float, np.ndarray]]:
        """Each C and gamma, in no fixed order, with every row's held-out prediction."""
        grid, folds = [(C, gamma) for gamma in gammas for C in Cs], self.split(n_folds)
        if self.data.n_classes == 1:
            return ((*point, self.true) for point in grid)
        candidates = [self._settings(*point) for point in grid]
        if not self.is_lssvm:
            check_feasible(self.data, svm_weights(self.data)[1], candidates[0])
        fit_folds = _lssvm().lssvm_folds if self.is_lssvm else svm_folds
        fits = fit_folds(self.data, folds[0], candidates)
        return ((*grid[index], found) for index, found in self.predictions(fits, folds))

    def check(self, fitted: FittedModel) -> None:
        if (residual := fitted.details.get("residual", 0)) > 2 * self.tol:
            warn(f"stopped at a residual of {residual:.3g}, above -e {self.tol:g}; lower -c")
        if fitted.details.get("fit_status"):
            cause = why_unconverged(fitted.history)
            warn(f"the solver {cause}; scale the data, lower -c or raise -e")
        if fitted.history.get("lacks_margin"):
            warn("the classes have almost no margin at this nu; raise -n, or use -s 0")


def _lssvm() -> Any:
    """Imported only when needed, since SciPy's linear algebra is slow to load."""
    from ..training import lssvm

    return lssvm
