"""``gpusvm tune``: a grid search with the options and the output of LIBSVM's grid.py."""

from __future__ import annotations

import argparse
import contextlib
import math

from ..formats.files import writing
from ..formats.libsvm import KERNEL_PARAMETERS
from . import svm_options
from .kernel_job import KernelJob
from .options import Options, Parser, printer, refuse_overwrite
from .scores import RunningScores

MAX_STEPS = 1000


def _exponents(text: str) -> list[float]:
    """The ascending values of ``begin,end,step``; none for "null"."""
    if text == "null":
        return []
    with contextlib.suppress(ValueError, ArithmeticError):
        begin, end, step = map(float, text.split(","))
        count = math.floor((end - begin) / step + 1e-9) + 1
        if 0 < count <= MAX_STEPS and max(abs(begin), abs(end), abs(step)) <= 500:
            return sorted({round(begin + i * step, 9) for i in range(count)})
    raise argparse.ArgumentTypeError(
        f"{text.strip()!r} is neither null nor begin,end,step, such as -5,15,2, with at most "
        f"{MAX_STEPS} steps and exponents within 500"
    )


def add_options(parser: Parser) -> None:
    grid = {"metavar": "begin,end,step"}
    parser.option("-log2c", "log2c", _exponents, "-5,15,2", "exponents of C; null keeps -c", **grid)
    parser.option("-log2g", "log2g", _exponents, "3,-15,-2", "of gamma; null keeps -g", **grid)
    parser.option("-out", "out", str, None, "also write every result to this file")
    svm_options.add_options(parser)
    parser.set_defaults(folds=5)


def run(options: Options) -> None:
    out = None if options.out == "null" else options.out
    refuse_overwrite(out, options.training_set_file, options.label_file)
    job, say = KernelJob(options), printer(options)
    has_c = job.estimator not in ("NuSVC", "OneClassSVM")
    has_gamma = "gamma" in KERNEL_PARAMETERS.get(job.kernel.name, ())
    Cs = [2**exponent for exponent in options.log2c if has_c] or [options.cost]
    gammas = [2**exponent for exponent in options.log2g if has_gamma] or [job.kernel.gamma]
    measure = "mse" if job.regression else "rate"
    # The least loss wins, then the smallest C, then the smallest gamma.
    best = (math.inf, math.inf, math.inf)
    with job.backend.activated(), writing(out) if out else contextlib.nullcontext() as results:
        for C, gamma, predicted in job.held_out(options.folds, Cs, gammas):
            scores = RunningScores(job.regression).add(predicted, job.true)
            loss = scores.mean_squared_error if job.regression else -scores.accuracy
            best = min(best, (loss, C, gamma))
            log2c, log2g, score = f"{math.log2(C):g}", f"{math.log2(gamma):g}", f"{abs(loss):g}"
            leader = f"best c={best[1]}, g={best[2]}, {measure}={abs(best[0]):g}"
            say(f"[local] {log2c} {log2g} {score} ({leader})")
            if results:
                results.write(f"log2c={log2c} log2g={log2g} {measure}={score}\n".encode())
    print(f"{best[1]} {best[2]} {abs(best[0]):g}")
