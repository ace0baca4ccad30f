"""A model as an ONNX graph of standard operators.

Graphs compute in float64. For float32 rows, a well-scaled RBF model is first evaluated in float32,
and only the rows whose labels that leaves in doubt are redone.
"""

from __future__ import annotations

import json
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from ..backends import cpu_backend
from ..backends.precision import EPS32, safe_radius2
from ..backends.votes import class_pairs, pair_slots
from ..models.approximate import TableModel
from ..models.arrays import is_sparse
from ..models.fitted import FittedModel
from ..models.precision import VALUE_ERROR, float32_pass
from ..models.probability import MIN_PROBABILITY, MOST_ODDS, Tempered, density_levels
from ..models.steps import Scaling
from .export import Terms, checked_dtype, export_labels, terms_of
from .header import cannot_hold
from .onnx_graph import Graph, Value, declare

# A protocol buffer cannot exceed 2 GiB.
MAX_BYTES = 2_000_000_000
OPERATORS = {"subtract": "Sub", "divide": "Div", "multiply": "Mul", "add": "Add"}


def _may_expand(terms: Terms, vectors: np.ndarray, single: bool = False) -> bool:
    """Whether RBF distances keep enough digits as ``|x|^2 - 2 x.y + |y|^2`` about the mean."""
    radius2 = np.square(vectors - vectors.mean(axis=0)).sum(axis=1).max()
    return bool(radius2 <= safe_radius2(terms.kernel, vectors.shape[1], single))


def _distances(g: Graph, X: Value, vectors: np.ndarray, kernel: str) -> Value:
    """By direct differences, a feature at a time."""
    columns, transposed = g.Unsqueeze(X, [2]), g.constant(vectors.T)

    def add_feature(feature: Value, total: Value) -> tuple[None, list[Value]]:
        x, y = columns.take(feature, 1), transposed.take(feature, 0)
        apart = x - y
        if kernel == "chi2":
            return None, [total + apart * (apart / g.Max(x + y, np.finfo(float).tiny))]
        return None, [total + (g.Abs(apart) if kernel == "laplacian" else apart * apart)]

    zeros = X.take([0], 1) * np.zeros(len(vectors))
    return g.loop(vectors.shape[1], [zeros], add_feature)[0]


def _terms(g: Graph, X: Value, terms: Terms, vectors: np.ndarray | None) -> Value:
    name, gamma = terms.kernel.name, float(terms.kernel.gamma)
    if vectors is None:
        return X.take(terms.columns, 1)
    if name == "rbf" and _may_expand(terms, vectors):
        centre = vectors.mean(axis=0).astype(g.real)
        X, vectors = X - centre, vectors - centre
        # With |x|^2 and 1 as two more features, one product gives the whole exponent.
        norms = (X * X).sum(1, keep=True)
        X = g.Concat(X, norms, g.Expand(1.0, g.Shape(norms)), axis=1)
        factors = [-2 * vectors.T, np.ones(len(vectors)), np.square(vectors).sum(axis=1)]
        return g.Exp(X @ (-gamma * np.vstack(factors)))
    if name in ("rbf", "laplacian", "chi2"):
        return g.Exp(_distances(g, X, vectors, name) * -gamma)
    dots = X @ vectors.T
    if name == "fourier":
        return g.Sin(dots + (terms.phases + np.pi / 2))  # type: ignore[operator]
    if name == "linear":
        return dots
    inner = dots * gamma + float(terms.kernel.coef0)
    return g.Tanh(inner) if name == "sigmoid" else g.Pow(inner, float(terms.kernel.degree))


def _sums(g: Graph, K: Value, terms: Terms) -> Value:
    if terms.coef is None:
        return K
    if terms.segments is None:
        return K @ terms.coef
    parts = [
        g.Slice(K, [start], [stop], [1]) @ terms.coef[start:stop]
        if stop > start
        else K.take([0], 1) * np.zeros(terms.coef.shape[1])
        for start, stop in pairwise(terms.segments)
    ]
    sums, (first, second) = g.Concat(*parts, axis=1), pair_slots(len(parts))
    return sums.take(first, 1) + sums.take(second, 1)


def _looked_up(g: Graph, X: Value, model: TableModel) -> tuple[Value, Value]:
    """The values, and whether each row is on the table's grid."""
    _require_room(model.table.size)
    X, cell, found = X.cast(np.float32), None, None
    for feature, axis in enumerate(model.axes()):
        matches = g.Equal(X.take([feature], 1), g.constant(axis, np.float32)).cast(np.int32)
        place, hit = g.ArgMax(matches, axis=1, keepdims=0), matches.sum(1)
        cell = place if cell is None else cell * len(axis) + place
        found = hit if found is None else found * hit
    assert found is not None
    return g.constant(model.table).take(cell, 0), found.cast(bool)


def _by_class(g: Graph, first: Value, second: Value, k: int) -> Value:
    """Shape (rows, k, k): at [i, j], class i's entry for its pair with j; zero where i is j."""
    i, j = class_pairs(k)
    source = np.full((k, k), 2 * len(i))
    source[i, j], source[j, i] = np.arange(len(i)), np.arange(len(i)) + len(i)
    return g.Concat(first, second, first.take([0], 1) * 0.0, axis=1).take(source, 1)


def _first_largest(g: Graph, merit: Value, order: np.ndarray) -> Value:
    return g.Gather(order, g.ArgMax(merit.take(order, 1), axis=1, keepdims=0))


def _vote(g: Graph, values: Value, fitted: FittedModel) -> tuple[Value, Value]:
    """The winners, and the scores."""
    k, rank = fitted.voting.n_classes, fitted.voting.rank
    first, second = class_pairs(k)
    takes_zero = (rank[first] > rank[second]) * 1.0
    won = (values > 0.0).cast() * (1 - takes_zero) + (values >= 0.0).cast() * takes_zero
    merit = _by_class(g, won, 1.0 - won, k).sum(2)
    scores = values if k > 2 else g.Neg(values)
    if fitted.scores_by_votes:
        balance = _by_class(g, values, g.Neg(values), k).sum(2)
        # As in scikit-learn, the scores count a value of zero for the first class.
        won = (values >= 0.0).cast()
        scores = _by_class(g, won, 1.0 - won, k).sum(2) + balance / (3.0 * (g.Abs(balance) + 1.0))
    merit = scores if fitted.breaks_ties else merit
    return _first_largest(g, merit, fitted.listed_order), scores


def _coupled(g: Graph, values: Value, fitted: FittedModel) -> Value:
    """The iteration of backends/generic/coupling.py."""
    assert fitted.platt is not None
    k, order, (slope, offset) = fitted.voting.n_classes, fitted.listed_order, fitted.platt
    limit = np.log(1 / MIN_PROBABILITY - 1)
    odds = g.Exp(g.Max(g.Min(values * slope + offset, limit), -limit))
    first = 1.0 / (1.0 + odds)
    if k == 2 and not fitted.couples_two:
        return g.Concat(first, odds * first, axis=1)
    r, identity = _by_class(g, first, odds * first, k), g.constant(np.eye(k))
    diagonal = (r * r).sum(1)
    Q = g.Unsqueeze(diagonal, [1]) * identity - r * g.Transpose(r, perm=[0, 2, 1])

    def sweep(_: Value, p: Value) -> tuple[Value, list[Value]]:
        Qp = (Q * g.Unsqueeze(p, [1])).sum(2)
        pQp = (p * Qp).sum(1, keep=True)
        running = (g.Abs(Qp - pQp).max(1, keep=True) >= 0.005 / k).cast()
        rate = running / diagonal

        def update(turn: Value, p: Value, Qp: Value, pQp: Value) -> tuple[None, list[Value]]:
            t, column = g.Gather(order, turn), g.Gather(order[:, None], turn)
            before = Qp.take(column, 1)
            step = (pQp / p.sum(1, keep=True) - before) * rate.take(column, 1)
            Qp = Qp + step * Q.take(t, 1)
            pQp = pQp + step * (before + Qp.take(column, 1))
            return None, [p + step * identity.take(t, 0), Qp, pQp]

        p = g.loop(k, [p, Qp, pQp], update)[0]
        return g.ReduceSum(running, keepdims=0) > 0.0, [p / p.sum(1, keep=True)]

    # The start depends on Q, as skl2onnx orders nodes without looking into a loop's body.
    return g.loop(max(100, k), [Q.take(0, 1) * 0.0 + 1 / k], sweep)[0]


def _probabilities(g: Graph, values: Value, fitted: FittedModel) -> Value:
    if isinstance(rule := fitted.coupling, Tempered):
        odds = g.Exp(g.Max(g.Min(values * rule.terms[0] + rule.terms[1], MOST_ODDS), -MOST_ODDS))
        shares = 1.0 / (1.0 + _by_class(g, odds, 1.0 / odds, rule.n_classes).sum(2))
        return shares / shares.sum(1, keep=True)
    if fitted.platt is not None:
        return _coupled(g, values, fitted)
    if fitted.density_marks is not None:
        reached = (values >= fitted.density_marks).cast(np.int64).sum(1, keep=True)
        inlier = g.Gather(density_levels(), reached)
        return g.Concat(1.0 - inlier, inlier, axis=1)
    if fitted.sigmoids is not None:
        values = values * fitted.sigmoids[0] + fitted.sigmoids[1]
    if fitted.rule == "multilabel":
        return g.Exp(g.Min(values, 0.0)) / (1.0 + g.Exp(g.Neg(g.Abs(values))))
    if fitted.model.n_outputs == 1:
        values = g.Concat(g.Neg(values), values, axis=1)
    elif fitted.multinomial:
        return g.Softmax(values, axis=1)
    # Each sigmoid, times a factor common to the row that keeps the largest from vanishing.
    below = g.Min(values, 0.0)
    shares = g.Exp(below - below.max(1, keep=True)) / (1.0 + g.Exp(g.Neg(g.Abs(values))))
    return shares / shares.sum(1, keep=True)


def _float32_error(fitted: FittedModel, terms: Terms, vectors: np.ndarray) -> float | None:
    """How near zero a float32 value leaves a label in doubt; None if float32 will not do."""
    by_largest = fitted.breaks_ties or (fitted.rule == "one-vs-rest" and len(terms.intercept) > 1)
    if terms.kernel.name != "rbf" or fitted.has_probabilities or by_largest:
        return None
    rough = float32_pass(fitted.model, vectors, cpu_backend())
    if not (rough and _may_expand(terms, vectors, True)):
        return None
    # The pass's bounds are for sums in short runs, and a runtime may take one long run.
    model, typical_entry = rough.model, np.exp(-2 * terms.kernel.gamma * vectors.var(axis=0).sum())
    drift = EPS32 * np.sqrt(len(vectors)) / 4 * model.output_sums(np.abs(model.coef))
    if rough.relative * (1 + np.max(typical_entry * drift / rough.likely)) > VALUE_ERROR:
        return None
    if fitted.labels is None:
        return 0.0
    return rough.worst + drift.max() if fitted.label_rule.pays(rough) else None


def _weighted_sums(g: Graph, X: Value, fitted: FittedModel, dtype: np.dtype) -> Value:
    terms, vectors, error = terms_of(fitted.model), None, None  # type: ignore[arg-type]
    stored: Any = terms.vectors
    if stored is not None:
        size = stored.shape[0] * (stored.shape[1] + 2) + (
            0 if terms.coef is None else terms.coef.size
        )
        _require_room(size)
        vectors = np.asarray(stored.toarray() if is_sparse(stored) else stored, np.float64)
        if dtype == np.float32 and 12 * size < MAX_BYTES:
            error = _float32_error(fitted, terms, vectors)

    def values_of(X: Value, real: Any) -> Value:
        g.real = real
        sums = _sums(g, _terms(g, X.cast(real), terms, vectors), terms).cast()
        g.real = np.float64
        return sums + terms.intercept

    if error is None:
        return values_of(X, np.float64)
    rough = values_of(X, np.float32)
    in_doubt = g.Not(g.Abs(rough) > error).cast(np.float32).sum(1)  # NaN is in doubt too
    rows = g.Transpose(g.NonZero(in_doubt))
    return g.ScatterND(rough, rows, values_of(g.GatherND(X, rows), np.float64))


def _no_label(labels: np.ndarray) -> Any:
    """What a row off a table's grid gets for a label."""
    missing = {"i": np.iinfo(np.int64).min, "f": np.nan, "U": ""}[labels.dtype.kind]
    if missing in labels.tolist():
        raise cannot_hold("onnx", f"a table with the label {missing!r}, which marks unknown rows")
    return missing


def _require_room(n_numbers: int) -> None:
    if 8 * n_numbers > MAX_BYTES:
        what = f"{n_numbers:,} dense numbers, which exceed its 2 GB"
        raise cannot_hold("onnx", what, "compress, or format='c', which keeps vectors sparse")


def _scaled(g: Graph, X: Value, fitted: FittedModel, dtype: np.dtype) -> Value:
    for name, operand in Scaling(fitted.scalers, dtype).operations:
        if name == "clip":
            X = g.Clip(X, *(g.constant(limit, dtype) for limit in operand))
        elif operand.dtype == dtype:
            X = g.node(OPERATORS[name], X, g.constant(operand, dtype))
        else:
            X = g.node(OPERATORS[name], X.cast(), g.constant(operand, np.float64)).cast(dtype)
    return X


class Output(NamedTuple):
    value: Value
    dtype: Any
    columns: int | None = None  # None for a vector


def graph_outputs(
    g: Graph, X: Value, fitted: FittedModel, dtype: np.dtype, probabilities: bool = True
) -> dict[str, Output]:
    """Add the model to a graph: its label, scores and probabilities, as far as it has them."""
    X, model, on_grid = _scaled(g, X, fitted, dtype), fitted.model, None
    if isinstance(model, TableModel):
        values, on_grid = _looked_up(g, X, model)
    else:
        values = _weighted_sums(g, X, fitted, dtype)

    def numbers(value: Value, columns: int | None = None) -> Output:
        if on_grid is not None:
            value = g.Where(g.Unsqueeze(on_grid, [1]) if columns else on_grid, value, np.nan)
        return Output(value.cast(dtype), dtype, columns)

    outputs, labels = {}, export_labels(fitted, "onnx")
    scores, n_scores = values, model.n_outputs
    each_label = n_scores if fitted.rule == "multilabel" else None
    if labels is not None:
        order = fitted.listed_order
        if each_label:
            winners = (values > 0.0).cast(np.int64)
        elif fitted.rule == "one-vs-one":
            winners, scores = _vote(g, values, fitted)
            n_scores = len(labels) if fitted.scores_by_votes else n_scores
        elif n_scores == 1:
            winners = (values > 0.0 if order[0] == 1 else values >= 0.0).cast(np.int64).take(0, 1)
        else:
            winners = _first_largest(g, values, order)
        listed = labels
        if on_grid is not None:
            known = g.Unsqueeze(on_grid, [1]) if each_label else on_grid
            winners = g.Where(known, winners, len(labels))
            listed = np.append(labels, _no_label(labels))
        kind = object if labels.dtype.kind == "U" else labels.dtype
        outputs["label"] = Output(g.Gather(g.constant(listed, kind), winners), kind, each_label)
    outputs["scores"] = numbers(scores.take(0, 1)) if n_scores == 1 else numbers(scores, n_scores)
    if probabilities and labels is not None and fitted.has_probabilities:
        chances = _probabilities(g, values, fitted)
        outputs["probabilities"] = numbers(chances, each_label or len(labels))
    return outputs


def write(fitted: FittedModel, stream: Any, dtype: Any = None) -> None:
    dtype = fitted.input_dtype if dtype is None else checked_dtype(dtype)
    g, declared, notes = Graph(), [], {}
    for name, (value, kind, columns) in graph_outputs(g, g.value("X"), fitted, dtype).items():
        (named,) = g.Identity(value, outputs=[g.value(name)])
        declared.append(declare(named, kind, ["rows", columns] if columns else ["rows"]))
    if (labels := export_labels(fitted, "onnx")) is not None:
        classes = np.arange(fitted.model.n_outputs) if fitted.rule == "multilabel" else labels
        notes["classes"] = json.dumps(classes.tolist())
    if fitted.feature_names is not None:
        notes["feature_names"] = json.dumps(fitted.feature_names)
    rows = declare(g.value("X"), dtype, ["rows", fitted.width])
    stream.write(g.serialized(fitted.estimator, [rows], declared, notes))
