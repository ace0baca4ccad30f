"""The one place that chooses the precision of a prediction.

An answer is what a `Rule` makes of a model's float64 values. Where it pays, rows go through a
chain of cheaper passes first: rounded points for the labels of an RBF model, float32 for
float32 rows and for labels, and pairs of floats where float64 is slow. The rule holds a bound on
each pass's error against what its answer needs, and only the rows left in doubt go on, in the end
to float64.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ..backends import cpu_backend
from ..backends.precision import EPS32, EPS64, HUGE32, dot_error
from ..backends.protocol import Array, Backend, Kernel, Matrix
from ..inputs.arrays import to_numpy
from . import rounded
from .arrays import Packable, cast, is_sparse, on_backend, sparse_row_dots, take_rows
from .duels import DuelPass, duel_pass
from .kernel import KernelModel
from .linear import LinearModel
from .rounded import RoundedPass

# The promises: for a probability, and for a value as a share of the values' standard deviation.
PROBABILITY_ERROR, VALUE_ERROR = 1e-4, 1e-3
# Beyond this share of the margin, times the cost of float64, an error leaves so many labels in
# doubt that the float32 pass costs more than it saves.
LABEL_ERROR_LIMIT = 0.3
# The bound for labels has this factor for rows whose features are all equal, and so round alike.
EQUAL_FEATURES = 1.7
# Checking labels takes this many times as long as checking values.
LABEL_CHECK = 3
# Float64 rows need a float32 copy of the model too. So many, over the cost of float64, repay it.
FLOAT64_ROWS = 1024
# Rounded points must save this share of the time, after the rows in doubt are redone. Before they
# are set up, their bound is taken to be this share of the coefficients' absolute sum.
LEAST_GAIN, ROUNDED_ERROR = 0.1, 3e-6
# Pairs of floats repay packing the model again from this much float64 work, in `float32_from`s.
PAIRED_WORK = 16
# Rows scored in both precisions, and the factor on the largest difference between the two.
PROBE_ROWS, PROBE_SAFETY = 32, 4.0
PROBE_OUTPUTS = 1 << 16  # with more, as from 363 classes, those rows would take too much memory
# A linear model with fewer outputs or features is bound by memory, so float64 sums cost no more.
LINEAR_OUTPUTS, LINEAR_FEATURES = 17, 48
SLOW_LINEAR_OUTPUTS = 4  # the same for float32 rows where float64 is slow
# Its bounds are made anew for each chunk, which takes this many times the work to repay.
LINEAR_WORK = 200


class Float32Pass:
    """A model's values in float32, with two bounds on the error of a row of typical size.

    `worst` adds up the bounds of all terms, and decides labels. `likely` takes the roundings of
    different terms to be independent, so that they grow as a square root (Higham and Mary,
    2019). Terms that are nearly equal round alike, so it is raised to cover the error that the
    model's own rows show. A row's error grows with its entry in `sizes`.
    """

    eps = EPS32  # of its values

    def __init__(
        self, model: Any, backend: Backend, worst: np.ndarray, independent: np.ndarray, size: float
    ) -> None:
        self.model, self.backend, self._typical_size = model, backend, size
        rounding = 2 * self.eps * np.abs(to_numpy(model.intercept))
        self._worst, self._independent = worst + rounding, independent + rounding
        self.worst, self._varies = float(self._worst.max()), worst > 0

    def scored(self, X: Matrix) -> tuple[Array, Array | None]:
        """The rows' values and `sizes`."""
        return self.model.values_in(self.backend.xp.float32, X, self.backend), self.sizes(X)

    def sizes(self, X: Matrix) -> Array | None:
        """A column of factors on the bounds, none below one; None if they hold for any row."""
        sizes = _feature_norms(X, self.model.kernel, self.backend)
        if sizes is None:
            return None
        return self._relative(sizes)

    def _relative(self, sizes: Array) -> Array:
        xp = self.backend.xp
        return cast(xp.maximum(sizes / self._typical_size, 1.0)[:, None], xp.float32, self.backend)

    def own_rows(self) -> Matrix:
        """Some of the model's vectors, at even steps along the sum of their coefficients."""
        mass = np.abs(to_numpy(self.model.coef)).sum(axis=1).cumsum()
        rows = np.unique(mass.searchsorted(mass[-1] * (np.arange(PROBE_ROWS) + 0.5) / PROBE_ROWS))
        return self.model.some_vectors(rows, self.backend)

    @cached_property
    def _probe(self) -> tuple[np.ndarray, np.ndarray]:
        backend = self.backend
        if len(self._worst) > PROBE_OUTPUTS:
            return self._worst, np.zeros_like(self._worst)
        X = cast(self.own_rows(), backend.xp.float32, backend)
        exact = to_numpy(self.model.values(*_with_float64(X, backend)))
        values, sizes = self.scored(X)
        error = np.abs(to_numpy(values) - exact) / (1.0 if sizes is None else to_numpy(sizes))
        likely = np.maximum(self._independent, PROBE_SAFETY * error.max(axis=0))
        return np.minimum(likely, self._worst), self._deviation(exact)

    def _deviation(self, values: np.ndarray) -> np.ndarray:
        return values.std(axis=0)

    @property
    def likely(self) -> np.ndarray:
        """For each output."""
        return self._probe[0]

    @cached_property
    def largest_likely(self) -> float:
        return float(self.likely.max())

    @cached_property
    def relative(self) -> float:
        """The largest share that `likely` is of an output's standard deviation."""
        shares = self.likely / np.maximum(self._probe[1], 1e-300)
        return float(np.max(shares, where=self._varies, initial=0.0))


class _PairedPass(Float32Pass):
    """Float64 values from float32 instructions, with about 40 bits."""

    eps = EPS64

    def __init__(
        self, model: KernelModel, backend: Backend, sums: Callable[[Matrix], Array], unit: float
    ) -> None:
        error, self._sums = unit * model.output_sums(np.abs(to_numpy(model.coef))), sums
        super().__init__(model, backend, error, error, 1.0)

    def scored(self, X: Matrix) -> tuple[Array, None]:
        return self.model.joined(self._sums(X), self.backend), None


class _LinearPass(Float32Pass):
    """A linear model keeps no rows, so those of the batch stand in for them."""

    def __init__(self, model: LinearModel, X: Matrix, backend: Backend) -> None:
        self._X, self._norms = X, backend.xp.vecdot(X, X) ** 0.5
        size = max(float(backend.xp.mean(self._norms)), HUGE32**-0.5)
        unit = EPS32 * size * model.weight_norms()
        super().__init__(
            model, backend, (X.shape[1] + 3) * unit, dot_error(X.shape[1]) * unit, size
        )

    def sizes(self, X: Matrix) -> Array:
        return self._relative(self._norms[: X.shape[0]])

    def own_rows(self) -> Matrix:
        return self._X[: min(PROBE_ROWS, self._X.shape[0]), :]

    def _deviation(self, values: np.ndarray) -> np.ndarray:
        # Odd rows in the batch, such as zeros for a missing record, must not loosen the promise.
        typical = np.median(np.abs(values - np.median(values, axis=0)), axis=0)
        return np.minimum(typical, self.model.scale)


def _feature_norms(X: Matrix, kernel: Kernel, backend: Backend) -> Array | None:
    """``s(x)`` such that ``|K(x, y)| <= s(x) s(y)``; None for a kernel that never exceeds one."""
    if kernel.name not in ("linear", "poly"):
        return None
    squares = sparse_row_dots(X, X.data, backend) if is_sparse(X) else backend.xp.vecdot(X, X)
    if kernel.name == "linear":
        return squares**0.5
    return (float(kernel.gamma) * squares + abs(float(kernel.coef0))) ** (kernel.degree / 2)


def _kernel_pass(model: KernelModel, backend: Backend) -> Float32Pass:
    terms, size = to_numpy(model.coef), 1.0
    if model.kernel.name in ("linear", "poly"):
        vectors = to_numpy(model.vectors).astype(np.float64, copy=False)
        norms: Any = _feature_norms(vectors, model.kernel, cpu_backend())
        size = max(float(norms.mean()), HUGE32**-0.5)
        terms = terms * (size * norms[:, None])
    mass, net = model.output_sums(np.abs(terms)), np.abs(model.output_sums(terms))
    unit = model.expansion(backend).float32_error
    # An error that all of a row's entries share acts on the net sum. With several classes, each
    # class's sum is rounded before the pair's two cancel.
    independent = unit * (np.sqrt(model.output_sums(terms * terms)) / 4 + net)
    independent += EPS32 * mass / 2 if model.sums_by_class else 0.0
    return Float32Pass(
        model, backend, (EQUAL_FEATURES * unit + 2 * EPS32) * mass, independent, size
    )


def float32_pass(model: Any, X: Matrix, backend: Backend) -> Float32Pass | None:
    """The pass for these rows, unless float64 would be about as quick."""
    (n_rows, n_features), narrow = X.shape, X.dtype == backend.xp.float32
    if _is_slight(model, n_rows, backend):
        return None
    if isinstance(model, KernelModel) and model.vectors is not None:
        return model.cached(("float32", backend), _kernel_pass, model, backend)
    if isinstance(model, LinearModel) and not is_sparse(X):
        if backend.slow_float64:
            pays = model.n_outputs >= (SLOW_LINEAR_OUTPUTS if narrow else LINEAR_OUTPUTS)
        else:
            pays = narrow and model.n_outputs >= LINEAR_OUTPUTS and n_features >= LINEAR_FEATURES
        pays = pays and not _is_slight(model, n_rows / LINEAR_WORK, backend)
        if (pays or not backend.has_float64) and model.fits_float32():
            return _LinearPass(model, cast(X, backend.xp.float32, backend), backend)
    return None


class Rule(Packable):
    """Turns a model's values into an answer. Unless a subclass says how, only float64 will do."""

    def __call__(self, values: Array, backend: Backend) -> Array:
        """The answer for values of shape (rows, outputs)."""
        raise NotImplementedError

    def pays(self, rough: Float32Pass) -> bool:
        """Whether the pass would settle most rows."""
        return False

    def checked(
        self, values: Array, rough: Float32Pass, sizes: Array | None, backend: Backend
    ) -> tuple[Array, Array | None]:
        """The answer for the pass's values, and a mask of the rows in doubt or None."""
        raise NotImplementedError


class LabelRule(Rule):
    """Gives the index of each row's label."""

    def pays(self, rough: Float32Pass) -> bool:
        return rough.worst < LABEL_ERROR_LIMIT * rough.model.scale * rough.backend.float64_cost

    def checked(
        self, values: Array, rough: Float32Pass | RoundedPass, sizes: Array | None, backend: Backend
    ) -> tuple[Array, Array]:
        # Dividing a row by its size changes no label, and gives all rows one bound.
        return self.within(values if sizes is None else values / sizes, rough.worst, backend)

    def within(self, values: Array, error: float, backend: Backend) -> tuple[Array, Array]:
        """The labels, and a mask of those that this error in each value could change."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Values(Rule):
    """The values themselves, times `sign` and plus `shift`; if `flat`, the one column."""

    flat: bool = False
    sign: float = 1.0
    shift: float = 0.0

    def __call__(self, values: Array, backend: Backend) -> Array:
        values = values[:, 0] if self.flat else values
        values = -values if self.sign < 0 else values
        return values + self.shift if self.shift else values

    def pays(self, rough: Float32Pass) -> bool:
        return rough.relative <= VALUE_ERROR

    def checked(
        self, values: Array, rough: Float32Pass, sizes: Array | None, backend: Backend
    ) -> tuple[Array, Array | None]:
        doubt = None if sizes is None else ~(rough.relative * sizes[:, 0] <= VALUE_ERROR)
        return self(values, backend), doubt


class ProbabilityRule(Rule):
    """Gives a column for each label."""

    def narrowed(self, values: Array, backend: Backend) -> Array:
        """The answer for float64 values, where it is wanted only in float32."""
        return self(values, backend)

    def logarithms(self, values: Array, backend: Backend) -> Array:
        return backend.xp.log(self(values, backend))

    def odds_error(self, rough: Float32Pass) -> float:
        """A bound on the error of any class's log odds."""
        return math.inf

    def pays(self, rough: Float32Pass) -> bool:
        return self.odds_error(rough) <= 8 * PROBABILITY_ERROR

    def checked(
        self, values: Array, rough: Float32Pass, sizes: Array | None, backend: Backend
    ) -> tuple[Array, Array | None]:
        # A probability p moves by p (1 - p) times its log odds, and the largest moves most.
        result, error = self(values, backend), self.odds_error(rough)
        if sizes is None and error / 4 <= PROBABILITY_ERROR:
            return result, None
        error, top = error * (1.0 if sizes is None else sizes[:, 0]), backend.xp.max(result, axis=1)
        return result, ~(error * (top * (1 - top) + error) <= PROBABILITY_ERROR)


@dataclass(frozen=True, eq=False)
class Logarithms(Rule):
    """Of probabilities."""

    of: ProbabilityRule

    def __call__(self, values: Array, backend: Backend) -> Array:
        return self.of.logarithms(values, backend)

    def pays(self, rough: Float32Pass) -> bool:
        return self.of.odds_error(rough) <= 4 * PROBABILITY_ERROR

    def checked(
        self, values: Array, rough: Float32Pass, sizes: Array | None, backend: Backend
    ) -> tuple[Array, Array | None]:
        error = self.of.odds_error(rough)
        doubt = None if sizes is None else ~(error * sizes[:, 0] <= 4 * PROBABILITY_ERROR)
        return self(values, backend), doubt


def answer(
    model: Any, rule: Rule, wide: bool, X: Matrix, backend: Backend, n_rows: int = 0
) -> Array:
    """The rule's answer for each row. Numbers have X's dtype or, if `wide`, float64.

    X may be one chunk of a job of `n_rows`, all of which can repay setting up a pass.
    """
    xp, model, labels = backend.xp, model.for_width(X.shape[1]), isinstance(rule, LabelRule)
    if X.dtype == xp.float32:
        direct = labels and _is_slight(model, X.shape[0] / LABEL_CHECK, backend)
    else:
        direct = not backend.slow_float64 and not (labels and X.shape[0] >= rounded.LEAST_ROWS)
    if direct:
        return rule(model.values(X, backend), backend)
    with np.errstate(all="ignore"):  # what overflows float32 is in doubt
        if labels and rounded.is_repaid(model, X.shape[0], n_rows, backend):
            first = model.cached((rule, "first", backend), _rounded_for, model, rule, backend)
            if first is not None:
                return _through(
                    duel_pass(first, X.shape[0], backend) or first, model, rule, X, backend
                )
        result = _through(_float32_for(model, rule, X, backend), model, rule, X, backend)
        if labels:
            return result
        return cast(result, xp.float64 if wide and backend.has_float64 else X.dtype, backend)


def _is_slight(model: Any, n_rows: float, backend: Backend) -> bool:
    """Whether float64 takes less time than checking a pass would."""
    return n_rows * model.work_per_row * backend.float64_cost < 2 * backend.float32_from


def _float32_for(model: Any, rule: Rule, X: Matrix, backend: Backend) -> Float32Pass | None:
    """The first pass from float32 on that pays for these rows."""
    many = X.shape[0] * backend.float64_cost >= FLOAT64_ROWS and isinstance(rule, LabelRule)
    rough = float32_pass(model, X, backend) if many or X.dtype == backend.xp.float32 else None
    return rough if rough is not None and rule.pays(rough) else _paired_for(model, rule, X, backend)


def _paired_for(model: Any, rule: Rule, X: Matrix, backend: Backend) -> Float32Pass | None:
    if not backend.slow_float64 or not isinstance(model, KernelModel) or model.vectors is None:
        return None
    if X.shape[0] * model.work_per_row * backend.float64_cost <= PAIRED_WORK * backend.float32_from:
        return None
    if (offer := model.expansion(backend).paired()) is None:
        return None
    rough = model.cached(("paired", backend), _PairedPass, model, backend, *offer)
    return rough if rule.pays(rough) else None


def _float32_is_finer(model: KernelModel, errors: Array, backend: Backend) -> bool:
    """Whether float32 would settle enough of the rows that these bounds leave in doubt."""
    worst = model.cached(("float32", backend), _kernel_pass, model, backend).worst
    finer = backend.xp.count_nonzero(errors * (1 - 1 / backend.float64_cost) > worst)
    return 2 * int(finer) > errors.shape[0]


def _rounded_for(model: KernelModel, rule: LabelRule, backend: Backend) -> RoundedPass | None:
    """The pass, if it settles enough of the model's vectors, which are harder than most rows."""
    cost, coef = rounded.cost_of(model, backend), np.abs(to_numpy(model.coef))
    X = model.some_vectors(np.linspace(0, len(coef) - 1, rounded.PROBE_ROWS).astype(int), backend)

    def pays(doubt: Array, following: float) -> bool:
        return bool(backend.to_host(doubt).mean() < 1 - cost / following - LEAST_GAIN)

    error = ROUNDED_ERROR * float(model.output_sums(coef).max())
    if not pays(rule.within(model.values(X, backend), error, backend)[1], backend.float64_cost):
        return None
    if (rough := rounded.rounded_pass(model, backend)) is None:
        return None
    values, errors = rough.scored(X)
    following = 1.0 if _float32_is_finer(model, errors, backend) else backend.float64_cost
    return rough if pays(rule.checked(values, rough, errors, backend)[1], following) else None


def _through(rough: Any, model: Any, rule: Rule, X: Matrix, backend: Backend) -> Array:
    """The answer from the chain that starts with this pass or, if it is None, with float64."""
    if rough is None:
        return _from_float64(model, rule, X, backend)
    doubt: Array | None
    if isinstance(rough, DuelPass):
        doubt = (result := rough.winners(X)) < 0
    else:
        values, sizes = rough.scored(X)
        result, doubt = rule.checked(values, rough, sizes, backend)
    if doubt is None or not len(rows := backend.to_host(doubt).nonzero()[0]):
        return result
    xp, X = backend.xp, take_rows(X, rows, backend)
    following: RoundedPass | Float32Pass | None
    if isinstance(rough, DuelPass):
        following = rough.full
    elif isinstance(rough, RoundedPass) and _float32_is_finer(model, sizes, backend):
        following = _float32_for(model, rule, X, backend)
    else:
        following = None if isinstance(rough, _PairedPass) else _paired_for(model, rule, X, backend)
    redone = _through(following, model, rule, X, backend)
    width = math.prod(result.shape[1:])
    places = backend.asarray((rows[:, None] * width + np.arange(width)).ravel())
    updates = xp.reshape(cast(redone, result.dtype, backend), (-1,))
    return xp.reshape(backend.scatter(xp.reshape(result, (-1,)), places, updates), result.shape)


def _from_float64(model: Any, rule: Rule, X: Matrix, backend: Backend) -> Array:
    X, able = _with_float64(X, backend)
    narrows = isinstance(rule, ProbabilityRule) and X.dtype == able.xp.float32
    result = (rule.narrowed if narrows else rule)(model.values(X, able), able)  # type: ignore[attr-defined]
    return result if able is backend else on_backend(result, backend)


def _with_float64(X: Matrix, backend: Backend) -> tuple[Matrix, Backend]:
    """The host stands in for a device that has no float64."""
    return (X, backend) if backend.has_float64 else (backend.to_host(X), cpu_backend())
