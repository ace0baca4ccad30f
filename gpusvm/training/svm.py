"""Training kernel SVMs: one fit with its probability folds, or many fits in one batch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..models.arrays import take_rows
from ..models.fitted import FittedModel
from ..models.kernel import KernelModel
from ..solvers.smo import DualSolutions, Ending
from ..solvers.smo.plan import PILOT_FROM, PILOT_STRIDE, PILOT_TOL
from .calibration import N_FOLDS, class_sigmoids, pair_sigmoids
from .cross_validation import held_out_weights
from .data import TrainingData
from .forms import (
    FORMS,
    ClassPairs,
    Formulation,
    Start,
    SvmFit,
    SvmSettings,
)
from .gamma import with_gamma
from .own_values import own_values
from .points import SortedRows
from .problems import RaggedBatch, WideningBounds, by_group, joined, solve_in_batches
from .svm_checks import check_feasible, check_memory
from .svm_heads import Heads, columns_of, formulate
from .temperature import AUTO_CLASSES, fit_temperature, is_better, judged_rows


class Trial(NamedTuple):
    """One fit among many."""

    form: Formulation
    settings: SvmSettings
    start: Start | None = None


def train_svm(
    data: TrainingData, settings: SvmSettings, earlier: FittedModel | None = None
) -> FittedModel:
    """Fit any of the five forms, starting from an `earlier` model if it has the same shape."""
    factors, weight = svm_weights(data)
    check_feasible(data, weight, settings)
    seed = settings.calibration_seed
    check_memory(data, 1 if seed is None else 1 + N_FOLDS)
    rows = SortedRows(data)
    kernel = with_gamma(settings.kernel, settings.gamma_rule, rows.X, data.backend)
    settings = settings._replace(kernel=kernel)
    whole = Trial(formulate(settings.form, rows, weight), settings, _start(earlier, data))
    if seed is None:
        return svm_model(data, solve_trials([whole])[0], factors)
    assert factors is not None
    return (_calibrated_heads if data.n_heads else _calibrated_pairs)(data, whole, factors)


def _folds(
    data: TrainingData, rows: SortedRows, settings: SvmSettings, factor: np.ndarray
) -> tuple[list[Formulation], list[np.ndarray]]:
    """The forms of the probability folds, and the weight that each holds out of each row.

    Last comes the weight of the classes too small to hold out, which the whole model scores. The
    sigmoids' smoothed targets keep their probabilities modest.
    """
    seed = settings.calibration_seed
    assert rows.y is not None and seed is not None
    # Only sample weights count as rows. Class weights shape the classifiers alone, as in LIBSVM.
    weight = 1.0 if data.weight is None else data.weight
    if not settings.weights_count_rows:
        factor, weight = factor * weight, 1.0
    counts = (factor > 0) * weight
    *shares, rest = held_out_weights(counts, rows.y, N_FOLDS, seed, smallest_class=N_FOLDS)
    shares = [share for share in shares if share.any()]
    forms = [formulate(settings.form, rows, (counts - share) * factor) for share in shares]
    return forms, [*shares, rest]


def _calibrated_heads(data: TrainingData, whole: Trial, factors: np.ndarray) -> FittedModel:
    """Each head has folds of its own two classes. All are outputs of one further model."""
    rows, settings = whole.form.data, whole.settings
    unweighted = replace(data, weight=np.ones(data.n_rows))
    by_head: Any = columns_of(unweighted.weight_with(factors), data.n_heads)
    folds = [_folds(data, own, settings, x) for own, x in zip(rows.outputs, by_head, strict=True)]
    parts = [form for forms, _ in folds for form in forms]
    fit, *others = solve_trials([whole, Trial(Heads(rows, parts), settings)] if parts else [whole])
    held = iter(own_values(others[0].model, rows, np.arange(data.n_rows)).T if parts else ())
    few = np.flatnonzero(sum(shares[-1] for _, shares in folds))
    of_few, terms = own_values(fit.model, rows, few), []
    for j, (head, (_, shares)) in enumerate(zip(rows.outputs, folds, strict=True)):
        tests = [share.nonzero()[0] for share in shares]
        values = [next(held)[test] for test in tests[:-1]] + [of_few[shares[-1][few] > 0, j]]
        positive = head.y[np.concatenate(tests), None] > 0  # type: ignore[index]
        weight = np.concatenate([share[share > 0] for share in shares])
        terms.append(class_sigmoids(np.concatenate(values)[:, None], positive, weight))
    return replace(svm_model(data, fit, factors), sigmoids=np.hstack(terms))


def _calibrated_pairs(data: TrainingData, whole: Trial, factors: np.ndarray) -> FittedModel:
    assert data.y is not None
    rows, settings = whole.form.data, whole.settings
    forms, shares = _folds(data, rows, settings, factors[data.y])
    trials = [*(Trial(form, settings) for form in forms), whole]
    tests = [share.nonzero()[0] for share in shares]
    edges = np.cumsum([0, *map(len, tests)])
    table, fits = np.empty((edges[-1], data.n_classes - 1)), _fits(trials)
    chooses, judged = settings.calibration == "auto" and data.n_classes >= AUTO_CLASSES, []
    for fold, test in enumerate(tests):
        fitted = None  # a fold's model is as large as the whole one
        fitted = svm_model(data, next(fits), factors)
        table[edges[fold] : edges[fold + 1]] = own_values(fitted.model, rows, test)
        if chooses and fold < len(forms):
            some = judged_rows(test, data.n_classes)
            values = fitted.model.values(take_rows(rows.X, some, rows.backend), rows.backend)
            judged.append((rows.backend.to_host(values), data.y[some], shares[fold][some]))
    assert fitted is not None
    weight = np.concatenate([share[share > 0] for share in shares])
    codes = data.y[np.concatenate(tests)]
    fitted = replace(fitted, platt=pair_sigmoids(table, codes, weight, fitted.model.intercept))  # type: ignore[union-attr]
    if not (chooses or settings.calibration == "temperature"):
        return fitted
    tempered = replace(fitted, temperature=fit_temperature(table, codes, weight, edges[-2]))
    del table
    if judged and not is_better(tempered, judged):
        return fitted
    return tempered


def svm_weights(data: TrainingData) -> tuple[np.ndarray | None, np.ndarray | None]:
    """Each class's factor and each row's weight. As in scikit-learn, "balanced" counts rows."""
    factors = None if data.classes is None else data.class_factors(balance_weights=False)
    if data.one_vs_rest and isinstance(data.class_weight, str):  # each class against its rest
        factors = np.stack([head.class_factors(balance_weights=False) for head in data.heads()])
    return factors, data.weight_with(factors)


def svm_model(
    data: TrainingData, fit: SvmFit, factors: np.ndarray | None, n_rows: int | None = None
) -> FittedModel:
    """The fitted model. `n_rows` is the size of the fold, if it was fitted on one."""
    form, n_iter, n_rows = fit.settings.form, fit.solved.n_iter, n_rows or data.n_rows
    width = n_rows if data.is_kernel_matrix else data.X.shape[1]
    details: dict[str, Any] = {"fit_status": int(not fit.solved.converged.all())}
    details |= {
        "shape_fit": (n_rows, width),
        "n_iter": int(n_iter[0]) if factors is None and not data.n_heads else n_iter,
    }
    if factors is not None:
        details["class_weight"] = factors
    order = np.arange(2) if form == "one_class" else None  # a row on the boundary is inside
    model = _with_losers(fit.model) if data.one_vs_rest else fit.model
    return data.fitted(
        FORMS[form], model, details, order=order, n_features=width, history=fit.history()
    )


def _with_losers(model: KernelModel) -> KernelModel:
    """A class without weight takes the others' mean value less one, which is never the largest."""
    if (live := model.coef.any(axis=0)).all() or not live.any():
        return model
    coef = np.where(live, model.coef, model.coef[:, live].mean(axis=1, keepdims=True))
    intercept = np.where(live, model.intercept, model.intercept[live].mean() - 1)
    return replace(model, coef=coef, intercept=intercept)


def why_unconverged(history: dict[str, Any]) -> str:
    """A clause about the problem that ended furthest from its tolerance, if any did not meet it."""
    gaps, errors, endings = history["gap"], history["gap_error"], history["ending"]
    worst = np.where(endings == Ending.CONVERGED, -1, gaps + errors).argmax()
    gap, tol = f"a KKT gap of {gaps[worst]:.3g}", f"the tolerance of {history['tol'][worst]:.3g}"
    if endings[worst] == Ending.ROUNDING:
        cause = f"float64's rounding makes that uncertain by {errors[worst]:.3g}"
        return f"reached {gap}, but {cause}, too much to confirm {tol}"
    if endings[worst] == Ending.STEP_LIMIT:
        return f"reached its limit of {history['n_iter'][worst]:,} steps at {gap}, above {tol}"
    return f"stopped making progress at {gap}, above {tol}"


def _start(earlier: FittedModel | None, data: TrainingData) -> Start | None:
    if earlier is None or not earlier.history or earlier.details["shape_fit"][0] != data.n_rows:
        return None
    n_classes = 0 if earlier.classes is None else len(earlier.classes)
    n_heads = earlier.model.n_outputs if getattr(earlier.model, "segments", None) is None else 0
    alike = (n_classes, max(n_heads, 1)) == (data.n_classes, max(data.n_heads, 1))
    return Start.of(earlier.model, earlier.history) if alike else None


def solve_trials(trials: Sequence[Trial], path: WideningBounds | None = None) -> list[SvmFit]:
    """Fit trials in one batch. They share their rows, form, `smo` and all of a kernel but gamma.

    `path` has seen only these trials, at values of C that were no larger.
    """
    return list(_fits(trials, path))


def _fits(trials: Sequence[Trial], path: WideningBounds | None = None) -> Iterator[SvmFit]:
    """The same in turn. Trials of very many pairs are solved only when asked for, in groups."""
    rows, shared = trials[0].form.data, trials[0].settings
    guesses = _guesses(trials) if shared.form in ("nu_svc", "one_class", "nu_svr") else {}
    per_sign, smo = shared.form in ("nu_svc", "nu_svr"), shared.smo
    if shared.form == "nu_svc" and smo.max_iter < 0:
        smo = replace(smo, margin_share=min(10 * min(each.settings.tol for each in trials), 0.1))

    def solve(problems: RaggedBatch) -> DualSolutions:
        nonlocal smo
        solved = solve_in_batches(problems, per_sign, shared.kernel, rows.X, rows.backend, smo)
        smo = replace(smo, explain=None)
        return solved

    if any(isinstance(each.form, ClassPairs) and len(each.form.groups) > 1 for each in trials):
        source = smo.source or rows.backend.dual_source(shared.kernel, rows.X, smo.cache_bytes)
        smo = replace(smo, source=source)
        for i, (form, settings, start) in enumerate(trials):
            assert isinstance(form, ClassPairs)
            yield form.fit_in_groups(settings, start, guesses.pop(i, None), solve)
        return
    with np.errstate(over="ignore"):  # a bound that overflows is infinite, which the solver allows
        groups = [
            form.problems(settings, start, guesses.get(i))
            for i, (form, settings, start) in enumerate(trials)
        ]
        problems, counts = joined(groups), [group.counts for group in groups]
        del groups
        solved = by_group(path.solve(problems, solve) if path else solve(problems), counts)
        fits = [each.form.fit(each.settings, own) for each, own in zip(trials, solved, strict=True)]
    del problems, solved
    yield from fits


def _guesses(trials: Sequence[Trial]) -> dict[int, np.ndarray]:
    """Decision values for large nu problems, from the same problems on a few of their points.

    A nu form cannot start from zero. Each misplaced coefficient of its start costs two kernel
    rows to move, so a start that is nearly right halves the work.
    """
    rows, pilots = trials[0].form.data, {}
    for i, (form, settings, start) in enumerate(trials):
        if start is None and form.n_points >= PILOT_FROM * max(rows.n_classes / 2, 1):
            thinned = form.thinned(PILOT_STRIDE)
            brief = replace(settings.smo, max_iter=rows.n_rows, progress=None, explain=None)
            pilots[i] = Trial(
                thinned, settings._replace(tol=max(settings.tol, PILOT_TOL), smo=brief)
            )
    fits = zip(pilots, solve_trials(list(pilots.values())) if pilots else (), strict=True)
    return {i: own_values(fit.model, rows, trials[i].form.guessed_rows, True) for i, fit in fits}
