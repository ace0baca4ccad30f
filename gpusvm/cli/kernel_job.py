"""What ``train`` and ``tune`` share: svm-train's options, and the fits that they describe."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..backends import select_backend
from ..backends.protocol import Kernel
from ..formats.libsvm import ESTIMATORS
from ..inputs.matrix import InputMatrix
from ..models.fitted import RULES, FittedModel
from ..models.kernel import KernelModel
from ..solvers.duals import SmoSettings
from ..training.forms import FORMS, SvmFit, SvmSettings
from ..training.held_out import draw_folds, host_values
from ..training.points import TrainingSet
from ..training.svm import check_feasible, check_memory
from ..training.svm_paths import Subset, train_paths
from .data import predictions, read_training_set
from .options import (
    FINITE,
    FRACTION,
    NON_NEGATIVE,
    POSITIVE,
    SWITCH,
    Options,
    Parser,
    code,
    warn,
    whole,
)

TYPES = (*ESTIMATORS.values(), "LSSVMClassifier", "LSSVMRegressor")
KERNELS = ("linear", "poly", "rbf", "sigmoid", "precomputed", "laplacian", "chi2")
TYPE_HELP = """type of model
  0 C-SVC   1 nu-SVC   2 one-class   3 epsilon-SVR   4 nu-SVR
  5 LS-SVM classifier   6 LS-SVM regressor"""
KERNEL_HELP = """kernel
  0 linear   1 polynomial   2 RBF   3 sigmoid   4 precomputed
  5 laplacian   6 chi-squared (LIBSVM's format holds neither)"""


def add_options(parser: Parser) -> None:
    parser.option("-s", "svm_type", code(range(len(TYPES))), 0, TYPE_HELP)
    parser.option("-t", "kernel_type", code(range(len(KERNELS))), 2, KERNEL_HELP)
    parser.option("-d", "degree", whole(0), 3, "degree of the polynomial")
    parser.option("-g", "gamma", NON_NEGATIVE, None, "kernel scale (default 1 / largest index)")
    parser.option("-r", "coef0", FINITE, 0.0, "constant of the polynomial and sigmoid kernels")
    parser.option("-c", "cost", POSITIVE, 1.0, "C")
    parser.option("-n", "nu", FRACTION, 0.5, "nu of types 1, 2 and 4")
    parser.option("-p", "epsilon", NON_NEGATIVE, 0.1, "half-width of epsilon-SVR's tube")
    parser.option("-m", "cachesize", POSITIVE, 100.0, "kernel cache in MB")
    parser.option("-e", "tolerance", POSITIVE, None, "when to stop (default 0.001; LS-SVM 1e-6)")
    parser.option("-h", "shrinking", SWITCH, 1, "whether to shrink, 0 or 1")
    parser.option("-b", "probability", SWITCH, 0, "whether to fit probabilities, 0 or 1")
    parser.option(
        "--solver", "solver", str, "auto", "LS-SVM: auto, cholesky, cg, stored_cg, primal"
    )
    parser.option("--centers", "centers", whole(1), None, "LS-SVM: approximate with so many rows")
    parser.add_training()


class KernelJob:
    def __init__(self, options: Options) -> None:
        self.options, self.estimator = options, TYPES[options.svm_type]
        self.is_lssvm = options.svm_type >= len(FORMS)
        self.regression = RULES[self.estimator] == "regression"
        self.backend = select_backend(options.device, None)
        name, classifies = KERNELS[options.kernel_type], RULES[self.estimator].startswith("one-vs")
        keeps_layout = self.is_lssvm or vars(options).get("format", "libsvm") != "libsvm"
        data = read_training_set(options, classifies, name == "precomputed", keeps_layout)
        self.data = data
        gamma = options.gamma or 1 / max(data.largest_index, 1)
        self.kernel = Kernel(name, gamma, options.degree, options.coef0)
        self.tol = options.tolerance or (1e-6 if self.is_lssvm else 1e-3)
        self.rows = InputMatrix(data.X, options.device, training=True, kernel=name)
        self.y = None if self.estimator == "OneClassSVM" else data.y
        self.weight = None if self.estimator == "NuSVC" else data.weight
        cache_bytes = int(min(options.cachesize, 2**30) * 2**20)
        self.smo = SmoSettings(shrinking=bool(options.shrinking), cache_bytes=cache_bytes)

    def settings(self, C: float, gamma: float) -> SvmSettings:
        options, kernel = self.options, replace(self.kernel, gamma=gamma)
        form = FORMS[options.svm_type]
        return SvmSettings(form, kernel, C, options.nu, options.epsilon, self.tol)

    def lssvm(self, gamma: float, kept: np.ndarray | None = None, calibrates: bool = False) -> Any:
        """The LS-SVM problem over the rows marked in `kept`."""
        from ..training.lssvm import SOLVERS, Problem, Settings, one_vs_rest

        data, options = self.data, self.options
        if options.solver not in SOLVERS:
            raise ValueError(f"--solver {options.solver} is not one of {', '.join(SOLVERS)}")
        targets = data.y[:, None] if self.regression else one_vs_rest(data.y, data.n_classes)
        weight = np.ones(len(targets)) if self.weight is None else self.weight
        weight = weight if kept is None else weight * kept
        kernel = replace(self.kernel, gamma=gamma)
        settings = Settings(self.tol, options.solver, leave_one_out="cheap" if calibrates else None)
        return Problem(self.rows, targets, weight, kernel, settings, options.centers, options.seed)

    def predictor(self, model: KernelModel, **more: Any) -> FittedModel:
        data = self.data
        order = None if self.is_lssvm and data.n_classes > 1 else data.order
        return FittedModel(
            self.estimator, model, data.classes, order, first_index=data.first_index, **more
        )

    def folds(self, n_folds: int) -> np.ndarray:
        return draw_folds(len(self.data.y), n_folds, self.options.seed, self.data.codes)

    def held_out(
        self, folds: np.ndarray, Cs: Sequence[float], gammas: Sequence[float]
    ) -> Iterator[tuple[float, float, np.ndarray]]:
        """Each C and gamma, in no fixed order, with every row's held-out prediction."""
        if self.data.n_classes == 1:
            yield from ((C, gamma, self.data.true) for gamma in gammas for C in Cs)
            return
        tests = [np.flatnonzero(folds == fold) for fold in range(folds.max() + 1)]
        fits = (self._lssvm_fits if self.is_lssvm else self._svm_fits)(folds, Cs, gammas)
        found: dict[tuple[float, float], dict[int, np.ndarray]] = {}
        for (C, gamma, fold), model in fits:
            values = host_values(model, self.rows.whole(), self.backend, tests[fold])
            parts = found.setdefault((C, gamma), {})
            parts[fold] = predictions(self.predictor(model), values)
            if len(parts) == len(tests):
                predicted = np.empty(len(folds))
                for fold, part in found.pop((C, gamma)).items():
                    predicted[tests[fold]] = part
                yield C, gamma, predicted

    def _lssvm_fits(
        self, folds: np.ndarray, Cs: Sequence[float], gammas: Sequence[float]
    ) -> Iterator[tuple[Any, KernelModel]]:
        for gamma, fold in itertools.product(gammas, range(folds.max() + 1)):
            for C, fit in zip(Cs, self.lssvm(gamma, folds != fold).path(Cs), strict=True):
                self.check_lssvm(fit)
                yield (C, gamma, fold), fit.model

    def _svm_fits(
        self, folds: np.ndarray, Cs: Sequence[float], gammas: Sequence[float]
    ) -> Iterator[tuple[Any, KernelModel]]:
        data, weight = self.data, 1.0 if self.weight is None else self.weight
        classes = () if data.classes is None else data.classes
        check_feasible(self.y, self.weight, self.settings(Cs[0], gammas[0]), classes)
        check_memory(len(folds), data.n_classes, 1)
        subsets = (
            Subset(
                (folds != fold) * weight,
                {(C, gamma, fold): self.settings(C, gamma) for gamma in gammas for C in Cs},
            )
            for fold in range(folds.max() + 1)
        )
        whole = TrainingSet(self.rows.whole(), self.y, self.backend, self.kernel, data.n_classes)
        for name, fit in train_paths(whole, subsets, self.smo):
            self.check_svm(fit)
            yield name, fit.model

    def check_svm(self, fit: SvmFit) -> None:
        if not fit.converged.all():
            gap = f"a gap of {fit.gap.max():.3g}, above -e {self.tol:g}"
            warn(f"stopped at {gap}; scale the data, lower -c or raise -e")
        if fit.lacks_margin:
            warn("the classes have almost no margin at this nu; raise -n, or use -s 0")

    def check_lssvm(self, fit: Any) -> None:
        if fit.residual > 2 * self.tol:
            warn(f"stopped at a residual of {fit.residual:.3g}, above -e {self.tol:g}; lower -c")
