"""The five SVM formulations: from weighted points to dual problems, and back to a model."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from ..backends.protocol import Kernel
from ..backends.votes import class_pairs
from ..models.arrays import take_rows
from ..models.kernel import KernelModel
from ..solvers.smo import DualSolutions, SmoSettings
from .points import Points, SortedRows, weight_before
from .problems import RaggedBatch, ragged_range

# LIBSVM's names, in the order of its numbering, and their estimators.
FORMS = {
    "c_svc": "SVC",
    "nu_svc": "NuSVC",
    "one_class": "OneClassSVM",
    "epsilon_svr": "SVR",
    "nu_svr": "NuSVR",
}
# Measured: scaling an earlier solution pays if the objective falls for this share of the way.
_MIN_REACH = 0.4
# From so many classes, pairs may go in groups: of at least so many, to keep all threads busy.
GROUPED_CLASSES, _LEAST_PAIRS = 32, 128

# Rough decision values, shaped as the points' coefficients.
Guess = np.ndarray | None


class SvmSettings(NamedTuple):
    """What one fit minimises, and how. A form ignores the parameters that it does not have."""

    form: str
    kernel: Kernel
    C: float = 1.0
    nu: float = 0.5
    epsilon: float = 0.1
    tol: float = 1e-3  # replaces that of `smo`
    gamma_rule: str | None = None  # derives the kernel's gamma from the rows
    calibration_seed: int | None = None  # draws the folds for a classifier's probabilities, if any
    smo: SmoSettings = SmoSettings()
    calibration: str = "coupling"  # of pairs; or "temperature", or "auto" for the better one
    weights_count_rows: bool = True  # in probabilities; if not, they only scale C, as in LIBSVM

    @property
    def cost(self) -> float:
        """The bound on the coefficient of a row of weight one, before nu-SVC's rescaling."""
        return 1.0 if self.form in ("nu_svc", "one_class") else self.C


@dataclass
class SvmFit:
    """A model, on its training backend, and the solver's account of each of its outputs.

    `solved.margin` is what nu-SVC's coefficients were divided by (LIBSVM reports its inverse as
    C), and minus nu-SVR's epsilon.
    """

    model: KernelModel
    settings: SvmSettings
    solved: DualSolutions

    def history(self) -> dict[str, Any]:
        """`FittedModel.history`: plain values, with all that `Start` needs."""
        facts: dict[str, Any] = {"C": self.settings.C, "epsilon": self.settings.epsilon}
        facts |= {name: each for name, each in vars(self.solved).items() if name != "coef"}
        # The margin is lost in the solver's error.
        return facts | {"lacks_margin": self.rescaled_gap >= 0.1}

    def as_start(self) -> Start:
        return Start.of(self.model, self.history())

    @property
    def rescaled_gap(self) -> float:
        """A nu-SVC's error in units of its decision values, which are divided by the margin."""
        if self.settings.form != "nu_svc":
            return 0.0
        margin, gap = self.solved.margin, self.solved.gap
        divisors = _divisors(margin, gap)
        if (divisors != margin).any():
            return math.inf
        unscaled = np.abs(self.model.coef).max(initial=0) * np.abs(divisors).min()
        return float((np.maximum(gap, 1e-13 * unscaled) / np.abs(divisors)).max())


class Start(NamedTuple):
    """An earlier solution of the same form, on as many rows and classes."""

    rows: np.ndarray
    coef: np.ndarray
    C: float
    objective: np.ndarray
    margin: np.ndarray
    gap: np.ndarray

    @classmethod
    def of(cls, model: Any, history: dict[str, Any]) -> Start:
        return cls(model.indices, model.coef, *(history[name] for name in cls._fields[2:]))


class Support(NamedTuple):
    """Solutions as coefficients of training rows, with the fields of `KernelModel`."""

    solved: DualSolutions
    rows: np.ndarray
    coef: np.ndarray
    segments: np.ndarray | None = None
    scale: float = 1.0


class Formulation:
    """The dual problems over one set of points, for any values of the parameters."""

    data: SortedRows

    def __init__(self, points: Points) -> None:
        self.points, self.data, self.n_points = points, points.data, len(points.rows)

    @property
    def guessed_rows(self) -> np.ndarray:
        """The training rows for which a `Guess` has values."""
        return self.points.rows

    def thinned(self, stride: int) -> Self:
        return type(self)(self.points.thinned(stride))

    def problems(self, settings: SvmSettings, start: Start | None, guess: Guess) -> RaggedBatch:
        """The problems to solve, begun near an earlier fit on the same rows if there is one.

        Without one, a nu form starts with the points that `guess` puts furthest on the wrong side.
        """
        raise NotImplementedError

    def support(self, settings: SvmSettings, solved: DualSolutions) -> Support:
        raise NotImplementedError

    def _earlier(self, start: Start) -> np.ndarray:
        return self.points.gather(start.rows, start.coef)

    def fit(self, settings: SvmSettings, solved: DualSolutions) -> SvmFit:
        """The model that the solutions stand for."""
        return self._model(settings, self.support(settings, solved))

    def _model(self, settings: SvmSettings, support: Support) -> SvmFit:
        solved, rows, coef, segments, scale = support
        data, kernel = self.data, settings.kernel
        if not math.isfinite(coef.sum() + solved.intercept.sum()):
            raise ValueError(
                "The dual coefficients or intercepts are not finite: the data or C is too large "
                "for float64. Scale the features and the target, or lower C."
            )
        vectors = None if kernel.name == "precomputed" else take_rows(data.X, rows, data.backend)
        model = KernelModel(kernel, vectors, coef, solved.intercept, segments, rows, scale)
        return SvmFit(model, settings, solved)


class ClassPairs(Formulation):
    """C-SVC and nu-SVC: a problem for each pair of classes that both have weight."""

    def __init__(self, points: Points) -> None:
        assert points.y is not None
        super().__init__(points)
        self.counts = np.bincount(points.y, minlength=points.data.n_classes)
        self.groups = pair_groups(self.counts, self.data.backend.chunk_bytes)

    @functools.cached_property
    def _layout(self) -> PairLayout:
        return pair_layout(self.counts)

    def problems(self, settings: SvmSettings, start: Start | None, guess: Guess) -> RaggedBatch:
        earlier = None if start is None else self._earlier(start)
        return self._problems(self._layout, settings, start, earlier, guess)

    def support(self, settings: SvmSettings, solved: DualSolutions) -> Support:
        table = np.zeros(self.n_points * (len(self.counts) - 1))
        table[self._layout.slot] = solved.coef
        return self._support(settings, table, self._with_idle_pairs(self._layout, solved))

    @np.errstate(over="ignore")  # a bound that overflows is infinite, which the solver allows
    def fit_in_groups(
        self,
        settings: SvmSettings,
        start: Start | None,
        guess: Guess,
        solve: Callable[[RaggedBatch], DualSolutions],
    ) -> SvmFit:
        """`fit` of the solutions of `problems`, with one group's variables in memory at a time."""
        earlier = None if start is None else self._earlier(start)
        table, whole = np.zeros(self.n_points * (len(self.counts) - 1)), {"coef": np.empty(0)}
        for group in self.groups:
            layout = pair_layout(self.counts, group)
            solved = solve(self._problems(layout, settings, start, earlier, guess))
            table[layout.slot] = solved.coef
            for name, values in vars(self._with_idle_pairs(layout, solved)).items():
                if name not in whole:
                    whole[name] = np.empty(self.groups[-1].stop, values.dtype)
                if name != "coef":
                    whole[name][group] = values
        return self._model(settings, self._support(settings, table, DualSolutions(**whole)))

    def _problems(
        self,
        layout: PairLayout,
        settings: SvmSettings,
        start: Start | None,
        earlier: np.ndarray | None,
        guess: Guess,
    ) -> RaggedBatch:
        lengths, sign, weight = layout.lengths, layout.sign, self.points.weight[layout.point]
        sizes, cap = lengths[::2] + lengths[1::2], settings.cost * weight
        tol = np.full(len(sizes), settings.tol)
        alpha = None if earlier is None else np.abs(earlier.ravel()[layout.slot])
        if settings.form == "nu_svc":
            if start is not None and alpha is not None:
                margin, gap = layout.of_live(start.margin), layout.of_live(start.gap)
                alpha *= np.abs(_divisors(margin, gap)).repeat(sizes)
            sides = _run_sums(cap, lengths).reshape(-1, 2)
            # Callers check nu; a fold that falls just short of it gets the most that it can.
            each = np.minimum(settings.nu / 2 * sides.sum(axis=1), sides.min(axis=1))
            rank = None if guess is None else guess.ravel()[layout.slot] * sign
            alpha = _with_sums(alpha, cap, lengths, each.repeat(2), rank)
            tol *= np.minimum(each, 1.0)
            linear = np.zeros(len(cap))
        else:
            if start is not None and alpha is not None:
                # The objective is w'w/2 - sum(alpha), and its least multiple sum(alpha) / w'w.
                total = _run_sums(alpha, sizes)
                squared_norm = 2 * (layout.of_live(start.objective) + total)
                reach = total / np.maximum(squared_norm, 1e-12 * total + 1e-300)
                alpha = _carried_over(alpha, weight, lengths, start.C, settings.C, reach)
            linear = -sign
        gamma = np.full(len(sizes), settings.kernel.gamma)
        coef = None if alpha is None else alpha * sign
        rows = self.points.rows[layout.point]
        return RaggedBatch(rows, cap * sign, linear, coef, sizes, gamma, tol)

    def _support(self, settings: SvmSettings, table: np.ndarray, solved: DualSolutions) -> Support:
        points, k = self.points, len(self.counts)
        rows, coef = points.to_rows(table.reshape(-1, k - 1), settings.cost)
        assert points.data.y is not None
        labels = points.data.y[rows]
        if settings.form == "nu_svc":
            divisors = _divisors(solved.margin, solved.gap)
            coef /= divisors[pairs_by_class(k)][labels]
            intercept, objective = solved.intercept / divisors, solved.objective / divisors**2
            solved = replace(solved, intercept=intercept, objective=objective)
        return Support(solved, rows, coef, labels.searchsorted(np.arange(k + 1)))

    def _with_idle_pairs(self, layout: PairLayout, solved: DualSolutions) -> DualSolutions:
        """Add the pairs that had nothing to solve: a class without weight loses to any other."""
        if layout.live is None:
            return solved
        first, second = (each[layout.pairs] for each in class_pairs(len(self.counts)))
        present = np.sign(self.counts).astype(np.float64)
        idle = {"intercept": present[first] - present[second], "margin": 1}
        fields = dict(vars(solved))
        for name in fields.keys() - {"coef"}:
            fields[name] = np.full(len(first), idle.get(name, 0), fields[name].dtype)
            fields[name][layout.live] = getattr(solved, name)
        return DualSolutions(**fields)


class OneClass(Formulation):
    """One problem, whose coefficients sum to nu times the total weight."""

    def problems(self, settings: SvmSettings, start: Start | None, guess: Guess) -> RaggedBatch:
        points = self.points
        sizes, total = np.array([len(points.rows)]), settings.nu * points.weight.sum(keepdims=True)
        alpha = None if start is None else self._earlier(start)[:, 0]
        coef = _with_sums(
            alpha, points.weight, sizes, total, None if guess is None else guess[:, 0]
        )
        # Gradients scale with the sum; under a small one, any start would pass for converged.
        tol = settings.tol * np.minimum(total, 1.0)
        gamma = np.array([settings.kernel.gamma])
        return RaggedBatch(points.rows, points.weight, np.zeros(len(coef)), coef, sizes, gamma, tol)

    def support(self, settings: SvmSettings, solved: DualSolutions) -> Support:
        rows, coef = self.points.to_rows(solved.coef[:, None], 1.0)
        scale = max(abs(float(solved.intercept[0])), min(float(coef.sum()), 1.0))
        return Support(solved, rows, coef, scale=scale)


class Regression(Formulation):
    """SVR and nu-SVR: one problem, with a positive and a negative variable for each point."""

    def __init__(self, points: Points) -> None:
        super().__init__(points)
        assert points.y is not None
        # The coefficients sum to zero, so a shift of the targets moves the intercept alone.
        self.centre = float(np.median(points.y))
        self.targets = points.y - self.centre

    def problems(self, settings: SvmSettings, start: Start | None, guess: Guess) -> RaggedBatch:
        points, n = self.points, len(self.targets)
        # Until the last line: the positive variables, then the negative ones.
        lengths, weight = np.array([n, n]), np.tile(points.weight, 2)
        cap, alpha = settings.C * weight, None
        if start is not None:
            earlier = self._earlier(start)[:, 0]
            alpha = np.maximum(np.concatenate([earlier, -earlier]), 0.0)
            alpha = _carried_over(alpha, weight, lengths, start.C, settings.C)
        epsilon = settings.epsilon
        if settings.form == "nu_svr":
            epsilon, each = 0.0, settings.nu * cap.sum() / 4
            rank = None if guess is None else np.outer([1, -1], guess[:, 0] - points.y).ravel()
            alpha = _with_sums(alpha, cap, lengths, np.array([each, each]), rank)
        signs = np.array([1.0, -1.0])
        return RaggedBatch(
            points.rows.repeat(2),
            (cap[:n, None] * signs).ravel(),
            (epsilon * signs - self.targets[:, None]).ravel(),
            None if alpha is None else (alpha.reshape(2, n).T * signs).ravel(),
            np.array([2 * n]),
            np.array([settings.kernel.gamma]),
            np.array([settings.tol]),
        )

    def support(self, settings: SvmSettings, solved: DualSolutions) -> Support:
        rows, coef = self.points.to_rows(
            (solved.coef[::2] + solved.coef[1::2])[:, None], settings.C
        )
        solved = replace(solved, intercept=solved.intercept + self.centre)
        scale = float(np.abs(self.targets).mean()) or 1.0
        return Support(solved, rows, coef, scale=scale)


@functools.lru_cache(maxsize=16)
def _runs(
    n_classes: int, start: int | None = None, stop: int | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For both sides of each pair in turn: the class, its coefficient column and its sign."""
    first, second = (each[start:stop] for each in class_pairs(n_classes))
    classes = np.column_stack([first, second]).ravel()
    columns = np.column_stack([second - 1, first]).ravel()
    return classes, columns, np.tile([1.0, -1.0], len(first))


class PairLayout(NamedTuple):
    """One-vs-one variables end to end. A pair is two runs: its first class, then its second."""

    pairs: slice  # those laid out
    live: np.ndarray | None  # which of them have both classes; None if all do
    lengths: np.ndarray  # of the live pairs' runs
    point: np.ndarray  # this and the rest have an entry for each variable
    sign: np.ndarray
    slot: np.ndarray  # the place in a flattened (point, other class) table

    def of_live(self, values: np.ndarray) -> np.ndarray:
        """The live pairs' entries, of values for all pairs."""
        return values[self.pairs] if self.live is None else values[self.pairs][self.live]


def pair_groups(counts: np.ndarray, chunk_bytes: int) -> list[slice]:
    """Runs of pairs whose variables take a few chunks of memory, unless all of them take little."""
    k, most = len(counts), chunk_bytes // 64
    if int(counts.sum()) * (k - 1) <= 4 * most or k < GROUPED_CLASSES:
        return [slice(0, k * (k - 1) // 2)]
    first, second = class_pairs(k)
    ends = ((counts[first] + counts[second]) * (counts[first] * counts[second] > 0)).cumsum()
    most = max(most, _LEAST_PAIRS * int(ends[-1]) // len(ends))
    # Every group has a live pair.
    cuts = np.unique(ends.searchsorted(np.arange(most, ends[-1] - most // 2, most))) + 1
    cuts = cuts[ends[cuts - 1] < ends[-1]]
    return [slice(*each) for each in itertools.pairwise([0, *cuts.tolist(), len(ends)])]


def pair_layout(counts: np.ndarray, pairs: slice = slice(None)) -> PairLayout:
    """The layout for points sorted by class, with these counts."""
    k, live = len(counts), None
    runs = classes, columns, signs = _runs(k, pairs.start, pairs.stop)
    if not counts.all():
        live = counts[classes].reshape(-1, 2).all(axis=1)
        classes, columns, signs = (run[live.repeat(2)] for run in runs)
    lengths = counts[classes]
    point = ragged_range((counts.cumsum() - counts)[classes], lengths)
    slot = point if k == 2 else point * (k - 1) + columns.repeat(lengths)
    return PairLayout(pairs, live, lengths, point, signs.repeat(lengths), slot)


@functools.lru_cache(maxsize=16)
def pairs_by_class(n_classes: int) -> np.ndarray:
    """The pair behind each coefficient column of each class, in a table that callers share."""
    classes, columns, _ = _runs(n_classes)
    table = np.empty((n_classes, n_classes - 1), np.intp)
    table[classes, columns] = np.arange(len(classes)) // 2
    return table


def _divisors(margin: np.ndarray, gap: np.ndarray) -> np.ndarray:
    """nu-SVC's margins; where there is none, the coefficients stay as they are.

    Under an indefinite kernel one can be truly negative, and dividing by it turns the model round.
    """
    return np.where((margin > 1e-150) | (margin < -10 * gap - 1e-9), margin, 1.0)


def _run_sums(values: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    return np.add.reduceat(values, lengths.cumsum() - lengths)


def _with_sums(
    alpha: np.ndarray | None,
    cap: np.ndarray,
    lengths: np.ndarray,
    sums: np.ndarray,
    rank: np.ndarray | None = None,
) -> np.ndarray:
    """Magnitudes between zero and `cap` whose runs have these sums, begun from `alpha` or zero.

    Variables fill up or drain in order, which leaves most of them at a bound. From zero, the order
    may be that of a `rank`, ascending.
    """
    if rank is not None:
        order = np.lexsort((rank, np.arange(len(lengths)).repeat(lengths)))
        alpha = np.empty(len(cap))
        alpha[order] = _with_sums(None, cap[order], lengths, sums)
        return alpha
    alpha = np.zeros(len(cap)) if alpha is None else np.where(alpha < cap * (1 - 1e-12), alpha, cap)
    missing = sums - _run_sums(alpha, lengths)
    # A sum that is off by its own rounding is not worth freeing a variable for.
    slack = (1e-12 * sums).repeat(lengths)
    limit = np.where((missing > 0).repeat(lengths), cap, 0.0)
    needed = np.abs(missing).repeat(lengths)
    room = np.abs(limit - alpha)
    move = needed - weight_before(np.minimum(room, needed), lengths)
    moved = np.where(move + slack >= room, limit, alpha + np.copysign(move, limit - alpha))
    return np.where(move > slack, moved, alpha)


def _carried_over(
    alpha: np.ndarray,
    weight: np.ndarray,
    lengths: np.ndarray,
    old_C: float,
    C: float,
    reach: np.ndarray | float = math.inf,
) -> np.ndarray:
    """A start under the bound C from magnitudes found under `old_C`; runs come in pairs.

    A problem with no variable at its bound is still solved under a larger C. Otherwise those
    variables tend to stay there, so it is scaled with C. But if the objective is lowest at a much
    smaller multiple of `alpha`, its `reach`, most will leave, and zeros are the cheaper start.
    """
    cap = C * weight
    if math.isfinite(old_C) and math.isfinite(C):
        at_bound = alpha >= old_C * (1 - 1e-12) * weight
        sizes = lengths[::2] + lengths[1::2]
        factor = np.where(reach < _MIN_REACH * C / old_C, 0.0, C / old_C)
        factor = np.where(np.logical_or.reduceat(at_bound, sizes.cumsum() - sizes), factor, 1.0)
        # A hair more than the factor, so that what was at its bound lands on the new one.
        alpha = alpha * factor.repeat(sizes) * (1 + 2e-12 * at_bound)
    alpha = np.minimum(alpha, cap)
    sides = _run_sums(alpha, lengths).reshape(-1, 2)
    lighter = sides.min(axis=1)
    if (sides.max(axis=1) <= lighter * (1 + 1e-12)).all():
        return alpha
    return _with_sums(alpha, cap, lengths, lighter.repeat(2))
