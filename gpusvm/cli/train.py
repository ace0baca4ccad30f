"""``gpusvm train``: svm-train, with LS-SVM as two more types."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ..backends.votes import class_pairs, pair_slots
from ..formats.libsvm import KERNEL_PARAMETERS, KERNELS
from ..formats.models import FORMATS
from ..models.fitted import FittedModel, model_on_host
from ..models.kernel import KernelModel, reordered_pairs
from ..models.probability import N_DENSITY_MARKS
from ..training.calibration import density_marks, laplace_scale
from . import svm_options
from .kernel_job import KernelJob
from .options import Options, Parser, UsageError, model_path, printer, warn
from .predict import NOISE_NOTE
from .scores import RunningScores

NOISE_FOLDS = 5


def add_options(parser: Parser) -> None:
    svm_options.add_options(parser)
    parser.add_model_output(("libsvm", *(name for name in FORMATS if not name.startswith("lib"))))


def run(options: Options) -> None:
    path: Any = None if options.folds else model_path(options)
    job, name = KernelJob(options), svm_options.KERNELS[options.kernel_type]
    if path and job.format == "libsvm" and name not in KERNELS.values():
        raise UsageError(f"LIBSVM's format cannot hold the {name} kernel; add --format native")
    calibrates_rest = options.probability and job.is_lssvm and job.data.n_classes > 2
    if path and job.format == "libsvm" and calibrates_rest:
        raise UsageError("LIBSVM's format cannot hold these probabilities; add --format native")
    with job.backend.activated():
        if options.folds:
            scores = RunningScores(job.regression).add(_held_out(job, options.folds), job.true)
            scores.print_cross_validation()
            return
        fitted = _calibrated(job, job.as_in_file(_fit(job)))
    model: Any = model_on_host(fitted.model)
    if job.serials is not None:
        model = replace(model, indices=job.serials[model.indices])
    own = svm_options.PARAMETERS[fitted.estimator]
    parameters = {key: getattr(options, option) for key, option in own.items()}
    parameters |= {key: getattr(job.kernel, key) for key in KERNEL_PARAMETERS.get(name, ())}
    parameters |= {"kernel": name, "tol": job.tol}
    if options.probability and job.data.n_classes:
        parameters["probability"] = True
    job.write(replace(fitted, model=model, parameters=parameters), path)


def _held_out(job: KernelJob, n_folds: int) -> np.ndarray:
    ((_, _, predicted),) = job.held_out(n_folds, [job.options.cost], [job.kernel.gamma])
    return predicted


def _fit(job: KernelJob) -> FittedModel:
    options, say = job.options, printer(job.options, job.options.model_file)
    if job.data.n_classes == 1:
        say("WARNING: training data in only one class.\nTotal nSV = 0")
        vectors = None if job.serials is not None else job.X[:0]
        segments, rows = np.zeros(2, np.int64), np.empty(0, np.int64)
        model = KernelModel(job.kernel, vectors, np.empty((0, 0)), np.empty(0), segments, rows)
        platt = np.empty((2, 0)) if options.probability else None
        return FittedModel("SVC", model, job.data.classes, platt=platt)
    fitted: Any = job.fit()
    if job.is_lssvm:
        say(f"optimization finished, #iter = {fitted.details['n_iter']}")
        say(f"solver = {fitted.details['solver']}, residual = {fitted.details['residual']:g}")
        say(f"Total nSV = {fitted.model.coef.shape[0]}")
    elif not options.quiet:
        with np.errstate(over="ignore"):  # a huge -c
            say("\n".join(_report(job, fitted.model, fitted.history)))
    return fitted


def _calibrated(job: KernelJob, fitted: FittedModel) -> FittedModel:
    options = job.options
    if options.probability and job.regression:
        scale = laplace_scale(job.true - _held_out(job, NOISE_FOLDS))
        printer(options, options.model_file)(f"{NOISE_NOTE} {scale:g}")
        return replace(fitted, noise_scale=scale)
    if options.probability and fitted.rule == "one-class":
        marks = density_marks(job.data.X.map(fitted.model.values, fitted.width_per_row)[:, 0])
        if marks is None:
            warn(
                f"number of positive or negative decision values <{N_DENSITY_MARKS // 2}; "
                "too few to do a probability estimation."
            )
        return replace(fitted, density_marks=marks)
    return fitted


def _report(job: KernelJob, model: KernelModel, history: dict[str, Any]) -> Iterator[str]:
    """svm-train's lines for each problem, in its order of classes and with its signs."""
    name, data, C, margin = job.estimator, job.data, job.options.cost, history["margin"]
    size, bound = np.abs(model.coef), 1.0 if name in ("NuSVC", "OneClassSVM") else C
    pairs, signs, totals = np.zeros(1, int), np.ones(1), np.array([C * data.n_rows])
    if job.order is not None and data.y is not None:
        k, counts = data.n_classes, np.bincount(data.y)
        costs = np.array([bound * factor if factor else 0.0 for factor in data.class_factors()])
        (i, j), (pairs, signs) = class_pairs(k), reordered_pairs(job.order)
        # The sum of a pair's bounds, if its classes have the same one.
        totals = np.where(costs[i] == costs[j], costs[i] * (counts[i] + counts[j]), np.nan)
        bounds = np.repeat(costs, k - 1)  # for each class and each of its other classes
        for slots in pair_slots(k) if name == "NuSVC" else ():
            bounds[slots] /= np.where(margin > 0, margin, 1.0)
        bound = bounds.reshape(k, -1)[data.y[model.indices]]
    at_bound = (size > 0) & (size >= bound * (1 - 1e-12))
    sums, n_vectors, n_bounded = map(model.output_sums, (size, size > 0, at_bound))
    for pair, sign in zip(pairs, signs, strict=True):
        yield f"*\noptimization finished, #iter = {history['n_iter'][pair]}"
        if name == "NuSVC" and margin[pair] > 0:
            yield f"C = {1 / margin[pair]:f}"
        elif name == "NuSVR":
            yield f"epsilon = {-margin[pair]:f}"
        elif name in ("SVC", "SVR") and totals[pair] > 0:
            yield f"nu = {sums[pair] / totals[pair]:f}"
        yield f"obj = {history['objective'][pair]:f}, rho = {-sign * model.intercept[pair]:f}"
        yield f"nSV = {n_vectors[pair]}, nBSV = {n_bounded[pair]}"
    if data.n_classes:
        yield f"Total nSV = {len(model.coef)}"
