"""Training kernel SVMs: one fit with its probability folds, or many fits in one batch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..backends import backend_of, require_memory
from ..backends.protocol import Backend, Matrix
from ..solvers.duals import SmoSettings
from .forms import Form, SvmFit, SvmSettings, formulate
from .platt import N_FOLDS, calibrate, own_values, stratified_folds
from .points import Points, TrainingSet
from .problems import solve_together

# Host memory for one variable: its layout, its problem, its solution and its coefficient.
BYTES_PER_VARIABLE = 96
_PILOTED = ("nu_svc", "one_class", "nu_svr")
_PILOT_FROM, _PILOT_STRIDE, _PILOT_TOL = 3000, 17, 1e-2


class Trial(NamedTuple):
    """One fit among many. `start` is an earlier fit on the same training set."""

    form: Form
    settings: SvmSettings
    start: SvmFit | None = None


def train_svm(
    X: Matrix,
    y: np.ndarray | None,
    backend: Backend,
    settings: SvmSettings,
    smo: SmoSettings,
    *,
    classes: Sequence[object] | np.ndarray = (),
    weight: np.ndarray | None = None,
    probability: np.random.Generator | None = None,
    start: SvmFit | None = None,
) -> SvmFit:
    """Fit any of the five forms.

    `y` and `weight` are on the host: indices into `classes` or float64 targets, and float64
    weights that include any class weights. `settings.tol` replaces `smo.tol`. Given a generator
    to draw folds with, a classifier also gets Platt's sigmoids. `start` is ignored unless it has
    the same form and the same numbers of rows and classes.
    """
    check_feasible(y, weight, settings, classes)
    n_fits = 1 if probability is None else 1 + N_FOLDS
    check_memory(X.shape[0], len(classes), n_fits)
    data = TrainingSet(X, y, backend, settings.kernel, len(classes))
    n_outputs = max(len(classes) * (len(classes) - 1) // 2, 1)
    if start is not None:
        earlier = start.settings.form, start.n_rows, start.model.n_outputs
        start = start if earlier == (settings.form, data.n_rows, n_outputs) else None
    trials = [Trial(formulate(settings.form, Points(data, weight)), settings, start)]
    if probability is None:
        return train_together(trials, smo)[0]

    folds = stratified_folds(data, weight, probability)
    for fold in range(folds.max() + 1):
        kept = (folds != fold) * (1.0 if weight is None else weight)
        trials.append(Trial(formulate(settings.form, Points(data, kept)), settings))
    fit, *others = train_together(trials, smo)
    fit.platt = calibrate(data, weight, fit.model, folds, [other.model for other in others])
    return fit


def train_together(trials: Sequence[Trial], smo: SmoSettings) -> list[SvmFit]:
    """Fit trials in one batch. They share a training set, a form and all of a kernel but gamma."""
    fits = _solve(trials, smo)
    if smo.max_iter < 0:
        # nu-SVC's error is divided by its margin, so a narrow one calls for a closer look.
        for i, (form, settings, _) in enumerate(trials):
            closer = 1.0
            for _ in range(2):
                if (error := fits[i].rescaled_gap) >= min(10 * settings.tol, 0.1):
                    closer *= 1e-3 if fits[i].lacks_margin else 0.5 * settings.tol / error
                    fits[i] = _refined(form, fits[i], closer, smo)
    return fits


def _refined(form: Form, fit: SvmFit, closer: float, smo: SmoSettings) -> SvmFit:
    """The fit at a tolerance smaller by that factor, as far as a bounded effort gets."""
    settings, steps = fit.settings, 10_000 + 10 * int(fit.n_iter.max())
    trial = Trial(form, settings._replace(tol=settings.tol * closer), fit)
    (better,) = _solve([trial], replace(smo, max_iter=steps))
    if better.gap.max() > fit.gap.max():
        return fit
    n_iter = fit.n_iter + better.n_iter
    return replace(better, settings=settings, n_iter=n_iter, converged=fit.converged)


# A bound that overflows is infinite, which the solver allows.
@np.errstate(over="ignore")
def _solve(trials: Sequence[Trial], smo: SmoSettings) -> list[SvmFit]:
    data, shared = trials[0].form.points.data, trials[0].settings
    guesses = _guesses(trials, smo) if shared.form in _PILOTED else {}
    groups = [
        each.form.problems(each.settings, each.start, guesses.get(i))
        for i, each in enumerate(trials)
    ]
    per_sign = shared.form in ("nu_svc", "nu_svr")
    solutions = solve_together(groups, per_sign, shared.kernel, data.X, data.backend, smo)
    return [
        trial.form.fit(trial.settings, solved)
        for trial, solved in zip(trials, solutions, strict=True)
    ]


def _guesses(trials: Sequence[Trial], smo: SmoSettings) -> dict[int, np.ndarray]:
    """Decision values for large nu problems, from the same problems on a few of their points.

    A nu form cannot start from zero. Each misplaced coefficient of its start costs two kernel
    rows to move, so a start that is nearly right halves the work.
    """
    pilots = {}
    for i, (form, settings, start) in enumerate(trials):
        size = len(form.points.rows) / max(form.points.data.n_classes / 2, 1)
        if start is None and size >= _PILOT_FROM:
            thinned = formulate(settings.form, form.points.thinned(_PILOT_STRIDE))
            pilots[i] = Trial(thinned, settings._replace(tol=max(settings.tol, _PILOT_TOL)))
    if not pilots:
        return {}
    brief = replace(smo, max_iter=trials[0].form.points.data.n_rows, progress=None)
    fits = zip(pilots, _solve(list(pilots.values()), brief), strict=True)
    points = [trial.form.points for trial in trials]
    return {i: own_values(fit.model, points[i].data, points[i].rows) for i, fit in fits}


def check_memory(n_rows: int, n_classes: int, n_fits: int) -> None:
    """Refuse one-vs-one problems whose variables alone would not fit."""
    n_bytes = BYTES_PER_VARIABLE * n_fits * (n_rows + n_classes) * max(n_classes - 1, 0)
    if n_bytes > 1 << 26:
        require_memory(
            backend_of(np.empty(0)),
            n_bytes,
            f"One-vs-one training of {n_classes:,} classes on {n_rows:,} rows",
            "Use fewer classes or rows, or a one-vs-rest model such as LinearSVC. If the target "
            "is a quantity, use SVR.",
        )


def check_feasible(
    y: np.ndarray | None,
    weight: np.ndarray | None,
    settings: SvmSettings,
    classes: Sequence[object] | np.ndarray = (),
) -> None:
    """Refuse a problem that has no solution, before any kernel value is computed."""
    if settings.form == "nu_svr" and math.isinf(settings.C):
        raise ValueError("C=inf leaves nu-SVR without a solution. Use a finite C, or SVR.")
    if not len(classes) or (weight is None and settings.form == "c_svc"):
        return
    assert y is not None
    totals = np.bincount(y, weight, minlength=len(classes))
    present = totals.nonzero()[0]
    if len(present) < 2:
        consequence = ", so the specified nu is infeasible" if settings.form == "nu_svc" else ""
        raise ValueError(
            "Invalid input - all samples with positive weights belong to the same class"
            f"{consequence}. At least two classes need a positive sample_weight and class_weight."
        )
    if settings.form != "nu_svc":
        return
    small, large = present[totals[present].argmin()], totals.argmax()
    limit = 2 * totals[small] / (totals[small] + totals[large])
    if settings.nu > limit * (1 + 1e-12):
        names, unit = np.asarray(classes).tolist(), "rows" if weight is None else "in weight"
        digits = 2 - math.floor(math.log10(limit))
        raise ValueError(
            f"The specified nu is infeasible: nu={settings.nu:g} for classes {names[large]!r} "
            f"({totals[large]:g} {unit}) and {names[small]!r} ({totals[small]:g} {unit}) exceeds "
            f"twice the smaller class's share. "
            f"Use nu <= {math.floor(limit * 10**digits) / 10**digits:g}, or SVC."
        )
