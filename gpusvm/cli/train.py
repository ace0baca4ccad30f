"""``gpusvm train``: svm-train, with LS-SVM as two more types."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ..backends import using
from ..backends.tally import class_pairs
from ..formats.libsvm import KERNEL_PARAMETERS, KERNELS
from ..formats.models import FORMATS, write_model
from ..models.fitted import N_DENSITY_MARKS, FittedModel, model_on_host
from ..models.kernel import KernelModel
from ..training.forms import SvmFit
from ..training.held_out import density_marks, host_values, laplace_scale
from ..training.svm import train_svm
from . import kernel_job
from .data import Tally
from .kernel_job import KernelJob
from .options import Options, Parser, UsageError, model_path, printer, warn
from .predict import NOISE_NOTE

NOISE_FOLDS = 5
# The estimator's parameters that each type takes from the options.
PARAMETERS = {
    "SVC": {"C": "cost"},
    "NuSVC": {"nu": "nu"},
    "OneClassSVM": {"nu": "nu"},
    "SVR": {"C": "cost", "epsilon": "epsilon"},
    "NuSVR": {"C": "cost", "nu": "nu"},
    "LSSVMClassifier": {"C": "cost", "solver": "solver", "n_centers": "centers"},
    "LSSVMRegressor": {"C": "cost", "solver": "solver", "n_centers": "centers"},
}


def add_options(parser: Parser) -> None:
    kernel_job.add_options(parser)
    parser.add_model_output(("libsvm", *(name for name in FORMATS if not name.startswith("lib"))))


def run(options: Options) -> None:
    path: Any = None if options.folds else model_path(options)
    name = kernel_job.KERNELS[options.kernel_type]
    if path and options.format == "libsvm" and name not in KERNELS.values():
        raise UsageError(f"LIBSVM's format cannot hold the {name} kernel; add --format native")
    job = KernelJob(options)
    calibrates_rest = options.probability and job.is_lssvm and job.data.n_classes > 2
    if path and options.format == "libsvm" and calibrates_rest:
        raise UsageError("LIBSVM's format cannot hold these probabilities; add --format native")
    with using(job.backend):
        if options.folds:
            tally = Tally().add(_held_out(job, options.folds), job.data.true)
            tally.print_cross_validation(job.regression)
            return
        predictor = _calibrated(job, _fit(job))
    model: Any = model_on_host(predictor.model)
    if job.data.serials is not None:
        model = replace(model, indices=job.data.serials[model.indices])
    parameters = {
        key: getattr(options, name) for key, name in PARAMETERS[predictor.estimator].items()
    }
    parameters |= {key: getattr(job.kernel, key) for key in KERNEL_PARAMETERS.get(name, ())}
    parameters |= {"kernel": name, "tol": job.tol}
    if options.probability and job.data.n_classes:
        parameters["probability"] = True
    write_model(replace(predictor, model=model, parameters=parameters), path, options.format)


def _held_out(job: KernelJob, n_folds: int) -> np.ndarray:
    ((_, _, predicted),) = job.held_out(job.folds(n_folds), [job.options.cost], [job.kernel.gamma])
    return predicted


def _fit(job: KernelJob) -> FittedModel:
    options, data, say = job.options, job.data, printer(job.options, job.options.model_file)
    if data.n_classes == 1:
        say("WARNING: training data in only one class.\nTotal nSV = 0")
        vectors = None if data.serials is not None else data.X[:0]
        segments, rows = np.zeros(2, np.int64), np.empty(0, np.int64)
        model = KernelModel(job.kernel, vectors, np.empty((0, 0)), np.empty(0), segments, rows)
        return replace(job.predictor(model), estimator="SVC")
    calibrates = bool(options.probability and data.n_classes)
    if job.is_lssvm:
        problem = job.lssvm(job.kernel.gamma, calibrates=calibrates)
        solved = problem.fit(options.cost)
        job.check_lssvm(solved)
        say(f"optimization finished, #iter = {solved.n_iter}")
        say(f"solver = {solved.solver}, residual = {solved.residual:g}")
        say(f"Total nSV = {solved.model.coef.shape[0]}")
        sigmoids = problem.calibrate(options.cost, solved) if calibrates else None
        return job.predictor(solved.model, sigmoids=sigmoids)
    fit = train_svm(
        job.rows.whole(),
        job.y,
        job.backend,
        job.settings(options.cost, job.kernel.gamma),
        job.smo,
        classes=() if data.classes is None else data.classes,
        weight=job.weight,
        probability=np.random.default_rng(options.seed) if calibrates else None,
    )
    job.check_svm(fit)
    if not options.quiet:
        say("\n".join(_report(job, fit)))
    platt = None if fit.platt is None else np.stack([fit.platt.slope, fit.platt.offset])
    return job.predictor(fit.model, platt=platt)


def _calibrated(job: KernelJob, predictor: FittedModel) -> FittedModel:
    options = job.options
    if options.probability and job.regression:
        scale = laplace_scale(job.data.y - _held_out(job, NOISE_FOLDS))
        printer(options, options.model_file)(f"{NOISE_NOTE} {scale:g}")
        return replace(predictor, noise_scale=scale)
    if options.probability and predictor.rule == "one-class":
        marks = density_marks(host_values(predictor.model, job.rows.whole(), job.backend)[:, 0])
        if marks is None:
            warn(
                f"number of positive or negative decision values <{N_DENSITY_MARKS // 2}; "
                "too few to do a probability estimation."
            )
        return replace(predictor, density_marks=marks)
    return predictor


def _report(job: KernelJob, fit: SvmFit) -> Iterator[str]:
    """svm-train's lines for each problem, in its order of classes and with its signs."""
    model, form, data = fit.model, fit.settings.form, job.data
    size, bound = np.abs(model.coef), np.full(len(model.coef), fit.settings.cost)
    if job.weight is not None:
        bound *= job.weight[model.indices]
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
        yield f"*\noptimization finished, #iter = {fit.n_iter[pair]}"
        if form == "nu_svc" and fit.margin[pair] > 0:
            limit = limit / fit.margin[pair]
            yield f"C = {1 / fit.margin[pair]:f}"
        elif form == "nu_svr":
            yield f"epsilon = {-fit.margin[pair]:f}"
        elif form in ("c_svc", "epsilon_svr") and shared_cost:
            yield f"nu = {alpha.sum() / (fit.settings.C * shared_cost * n_rows):f}"
        yield f"obj = {fit.objective[pair]:f}, rho = {-sign * model.intercept[pair]:f}"
        bounded = np.count_nonzero((alpha > 0) & (alpha >= limit * (1 - 1e-12)))
        yield f"nSV = {np.count_nonzero(alpha)}, nBSV = {bounded}"
    if data.n_classes:
        yield f"Total nSV = {len(model.coef)}"
