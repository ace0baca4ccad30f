"""``gpusvm train``: svm-train, with LS-SVM as two more types."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ..backends.votes import class_pairs
from ..formats.libsvm import KERNEL_PARAMETERS, KERNELS
from ..formats.models import FORMATS, write_model
from ..models.fitted import FittedModel, model_on_host
from ..models.kernel import KernelModel
from ..models.probability import N_DENSITY_MARKS
from ..training.calibration import density_marks, laplace_scale
from . import svm_options
from .data import RunningScores
from .kernel_job import KernelJob
from .options import Options, Parser, UsageError, model_path, printer, warn
from .predict import NOISE_NOTE

NOISE_FOLDS = 5


def add_options(parser: Parser) -> None:
    svm_options.add_options(parser)
    parser.add_model_output(("libsvm", *(name for name in FORMATS if not name.startswith("lib"))))


def run(options: Options) -> None:
    path: Any = None if options.folds else model_path(options)
    name = svm_options.KERNELS[options.kernel_type]
    if path and options.format == "libsvm" and name not in KERNELS.values():
        raise UsageError(f"LIBSVM's format cannot hold the {name} kernel; add --format native")
    job = KernelJob(options)
    calibrates_rest = options.probability and job.is_lssvm and job.file.n_classes > 2
    if path and options.format == "libsvm" and calibrates_rest:
        raise UsageError("LIBSVM's format cannot hold these probabilities; add --format native")
    with job.backend.activated():
        if options.folds:
            scores = RunningScores().add(_held_out(job, options.folds), job.file.true)
            scores.print_cross_validation(job.regression)
            return
        fitted = _calibrated(job, job.as_in_file(_fit(job)))
    model: Any = model_on_host(fitted.model)
    if job.file.serials is not None:
        model = replace(model, indices=job.file.serials[model.indices])
    parameters = {
        key: getattr(options, name)
        for key, name in svm_options.PARAMETERS[fitted.estimator].items()
    }
    parameters |= {key: getattr(job.kernel, key) for key in KERNEL_PARAMETERS.get(name, ())}
    parameters |= {"kernel": name, "tol": job.tol}
    if options.probability and job.file.n_classes:
        parameters["probability"] = True
    write_model(replace(fitted, model=model, parameters=parameters), path, options.format)


def _held_out(job: KernelJob, n_folds: int) -> np.ndarray:
    ((_, _, predicted),) = job.held_out(n_folds, [job.options.cost], [job.kernel.gamma])
    return predicted


def _fit(job: KernelJob) -> FittedModel:
    options, file, say = job.options, job.file, printer(job.options, job.options.model_file)
    if file.n_classes == 1:
        say("WARNING: training data in only one class.\nTotal nSV = 0")
        vectors = None if file.serials is not None else file.X[:0]
        segments, rows = np.zeros(2, np.int64), np.empty(0, np.int64)
        model = KernelModel(job.kernel, vectors, np.empty((0, 0)), np.empty(0), segments, rows)
        platt = np.empty((2, 0)) if options.probability else None
        return FittedModel("SVC", model, file.classes, platt=platt)
    fitted: Any = job.fit()
    if job.is_lssvm:
        say(f"optimization finished, #iter = {fitted.details['n_iter']}")
        say(f"solver = {fitted.details['solver']}, residual = {fitted.details['residual']:g}")
        say(f"Total nSV = {fitted.model.coef.shape[0]}")
    elif not options.quiet:
        say("\n".join(_report(job, fitted.model, fitted.history)))
    return fitted


def _calibrated(job: KernelJob, fitted: FittedModel) -> FittedModel:
    options = job.options
    if options.probability and job.regression:
        scale = laplace_scale(job.file.y - _held_out(job, NOISE_FOLDS))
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
    name, data, C, margin = job.estimator, job.file, job.options.cost, history["margin"]
    size = np.abs(model.coef)
    bound = np.full(len(size), 1.0 if name in ("NuSVC", "OneClassSVM") else C)
    if data.class_weight is not None:
        bound *= data.class_weight[data.y[model.indices]]
    problems: list[tuple[Any, ...]] = [(0, 1.0, size[:, 0], bound, len(data.y), True)]
    if data.order is not None and model.segments is not None:
        k, counts = data.n_classes, np.bincount(data.y)
        costs = np.ones(k) if data.class_weight is None else data.class_weight
        problems = []
        for a, b in zip(*(data.order[each] for each in class_pairs(k)), strict=True):
            i, j = min(a, b), max(a, b)
            first, second = slice(*model.segments[i : i + 2]), slice(*model.segments[j : j + 2])
            alpha = np.concatenate([size[first, j - 1], size[second, i]])
            limit = np.concatenate([bound[first], bound[second]])
            pair = i * (2 * k - i - 1) // 2 + j - i - 1
            equal = costs[i] if costs[i] == costs[j] else 0
            problems.append((pair, np.sign(b - a), alpha, limit, counts[i] + counts[j], equal))
    for pair, sign, alpha, limit, n_rows, shared_cost in problems:
        yield f"*\noptimization finished, #iter = {history['n_iter'][pair]}"
        if name == "NuSVC" and margin[pair] > 0:
            limit = limit / margin[pair]
            yield f"C = {1 / margin[pair]:f}"
        elif name == "NuSVR":
            yield f"epsilon = {-margin[pair]:f}"
        elif name in ("SVC", "SVR") and shared_cost:
            yield f"nu = {alpha.sum() / (C * shared_cost * n_rows):f}"
        yield f"obj = {history['objective'][pair]:f}, rho = {-sign * model.intercept[pair]:f}"
        bounded = np.count_nonzero((alpha > 0) & (alpha >= limit * (1 - 1e-12)))
        yield f"nSV = {np.count_nonzero(alpha)}, nBSV = {bounded}"
    if data.n_classes:
        yield f"Total nSV = {len(model.coef)}"
