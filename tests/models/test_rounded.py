"""Labels from the pass over rounded points are float64's, because its bound holds."""

import numpy as np
import pytest
import scipy.sparse
from helpers import blobs, kernel_oracle, to_host
from numpy.testing import assert_allclose, assert_array_equal

import gpusvm
from gpusvm.backends import cpu_backend
from gpusvm.backends.cpu.rounded import EXP_ERROR
from gpusvm.backends.protocol import Kernel
from gpusvm.backends.votes import pair_slots, slot_pairs
from gpusvm.models import duels, precision, rounded
from gpusvm.models.kernel import KernelModel


@pytest.fixture
def eager(monkeypatch):
    """Takes the pass whatever it costs, and lists the rows that each call gives it."""
    calls, scored = [], rounded.RoundedPass.scored
    monkeypatch.setattr(precision, "_is_slight", lambda *_: False)
    monkeypatch.setattr(rounded, "LEAST_WORK", 0)
    monkeypatch.setattr(duels, "MOST_SHARE", 0)
    monkeypatch.setattr(rounded._Account, "is_repaid", lambda *_: True)
    monkeypatch.setattr(precision, "_rounded_for", lambda m, _, on: rounded.rounded_pass(m, on))
    monkeypatch.setattr(
        rounded.RoundedPass, "scored", lambda self, X: calls.append(X.shape[0]) or scored(self, X)
    )
    return calls


def rounding(backend, put, gamma, Y):
    vectors = backend.rounded(gamma, put(Y))
    if vectors is None:
        pytest.skip("this backend rounds no such vectors")
    return vectors


needs_int16 = pytest.mark.skipif(
    cpu_backend().rounded(1.0, np.ones((1, 40))) is None, reason="this processor has no int16 pass"
)
WIDTHS = [3, pytest.param(40, marks=needs_int16)]


def rbf(X, Y, gamma):
    return kernel_oracle(X, Y, "rbf", gamma, 0, 0.0)


def values_of(model, Z):
    """In float64 NumPy."""
    K = rbf(Z, model.vectors, model.kernel.gamma)
    if not model.sums_by_class:
        return K @ model.coef + model.intercept
    spans = zip(model.segments[:-1], model.segments[1:], strict=True)
    sums = np.hstack([K[:, a:b] @ model.coef[a:b] for a, b in spans])
    first, second = pair_slots(len(model.segments) - 1)
    return sums[:, first] + sums[:, second] + model.intercept


def bound_use(model, Z, backend, put):
    """Each row's largest error as a share of its bound."""
    rounding(backend, put, model.kernel.gamma, model.vectors)
    rough = rounded.rounded_pass(model, backend)
    with np.errstate(all="ignore"):
        values, bounds = map(to_host, rough.scored(put(Z)))
    served = np.isfinite(bounds[:, 0])
    return (np.abs(values - values_of(model, Z.astype(float))) / bounds)[served].max(axis=1)


@pytest.mark.parametrize("columns", [1, 3])
@pytest.mark.parametrize("width", [1, 5, 16, 17, 70, 403, 900])
def test_a_backend_sums_the_kernel_of_its_points(backend, put, width, columns):
    rng, gamma, segments = np.random.default_rng(width), 1 / width, np.array([0, 61, 61, 62, 130])
    Y, V = 5 + rng.normal(size=(130, width)), rng.normal(size=(130, columns))
    Y[3], Y[4, 0] = Y[3, 0], 5 + 3 * width**0.5  # all features alike, and one that dwarfs them
    vectors = rounding(backend, put, gamma, Y)
    points, expansion = to_host(vectors.points(0, 130)), vectors.expansion(put(V), segments)
    sums, squares, norms, moved = map(to_host, expansion(put(Y)))

    K, lengths = rbf(points, points, gamma), (points**2).sum(axis=1)
    allowed = (expansion.error[0] + expansion.error[1] * np.add.outer(lengths, lengths)) * K + 1e-11
    for s, part in enumerate(map(slice, segments[:-1], segments[1:])):
        error = sums[:, s * columns : (s + 1) * columns] - K[:, part] @ V[part]
        assert (np.abs(error) <= allowed[:, part] @ np.abs(V[part])).all()
        assert (squares[:, s] >= 0.99 * K[:, part] ** 2 @ np.abs(V[part]).max(axis=1) - 1e-22).all()
    assert_allclose(norms, lengths**0.5, rtol=1e-3)
    distances = np.linalg.norm(Y - to_host(vectors.centre) - points, axis=1)
    assert (0.999 * distances <= moved).all() and (moved <= 1e-3 * (norms + 1)).all()


def test_the_rough_exponential_keeps_its_error():
    vectors = cpu_backend().rounded(1.0, np.zeros((1, 1)))
    X = np.sqrt(np.linspace(0, 0.7, 1 << 19))[:, None]
    sums = vectors.expansion(np.ones((1, 1)), None)(X).sums
    assert 0.7 * EXP_ERROR < np.abs(sums / np.exp(-X * X) - 1).max() < EXP_ERROR


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(1, 1), (400, 7), (60, 300), (500, 200)])
def test_the_spectral_norm_is_bounded_closely(shape):
    rng = np.random.default_rng(0)
    for A in rng.normal(size=shape), np.ones(shape), np.eye(*shape):
        A = (A / np.linalg.norm(A)).astype(np.float32)
        found = rounded.squared_spectral_norm(A, np)
        assert 1 - 1e-6 <= found / np.linalg.norm(A.astype(float), 2) ** 2 < 2.5


@pytest.mark.parametrize("seed", range(40))
def test_the_bound_holds_for_drawn_models(backend, put, seed):
    rng = np.random.default_rng(seed)
    width, k = rng.choice([2, 12, 20, 64, 300]), rng.choice([1, 1, 4])
    # Tight clusters round alike, so that their errors add up.
    places = rng.normal(size=(rng.choice([2, 200]), rng.choice([1, width]))) * np.ones(width)
    own = rng.integers(len(places), size=200)
    vectors = places[own] + rng.choice([0, 1e-6, 0.3]) * rng.normal(size=(200, width))
    vectors += rng.choice([0, 1e4])
    coef = np.where(own % 2, 1.0, -1.0)[:, None] * rng.exponential(size=(200, rng.choice([1, 3])))
    coef = (coef if k == 1 else coef[:, :1] * rng.choice([0, 1], (200, 3))) * 10.0 ** (seed % 9 - 3)
    segments, gamma = None if k == 1 else np.array([0, 70, 70, 90, 200]), 10.0 ** (seed % 7 - 5)
    intercept = rng.normal(size=coef.shape[1] if k == 1 else 6) * rng.choice([0, 1e3])
    model = KernelModel(Kernel("rbf", gamma / width), vectors, coef, intercept, segments)
    steps = rng.normal(size=(100, width)) * 10.0 ** rng.integers(-6, 3, (100, 1))
    use = bound_use(model, (vectors[::2] + steps).astype(rng.choice(["f", "d"])), backend, put)
    assert len(use) > 50 and use.max() <= 1


def test_the_bound_is_nearly_reached_where_the_vectors_round_alike(backend, put):
    """Copies of one vector, and a row that lies along their rounding, far from the centre."""
    rng, gamma = np.random.default_rng(0), 1 / 600
    vectors = (
        np.repeat(rng.normal(size=(1, 600)), 200, axis=0) * np.repeat([0.3, -0.3], 100)[:, None]
    )
    points = rounding(backend, put, gamma, vectors)
    rest = vectors[0] - to_host(points.centre) - to_host(points.points(0, 1))[0]
    model = KernelModel(
        Kernel("rbf", gamma), vectors, np.repeat([[1.0], [-1]], 100, 0), np.zeros(1)
    )
    use = bound_use(model, 20 * rest[None] / np.linalg.norm(rest), backend, put)
    assert 0.2 < use[0] <= 1


def test_the_bound_is_nearly_reached_where_a_row_rounds_along_the_gradient(backend, put):
    rng, gamma = np.random.default_rng(0), 1 / 600
    rows = rng.normal(size=(1, 600)) * [[0.2], [-0.2]]
    rest = rows[0] - to_host(rounding(backend, put, gamma, rows).points(0, 1))[0]
    vectors = rest / np.linalg.norm(rest) * [[3], [-3]]
    model = KernelModel(Kernel("rbf", gamma), vectors, np.array([[1.0], [-1]]), np.zeros(1))
    assert 0.2 < bound_use(model, rows, backend, put).max() <= 1


def near_the_boundary(model, X):
    """Rows at many distances from a change of label, which bisection finds, and far ones."""
    labels = model.predict(X)
    differ = labels[:-1] != labels[1:]
    low, high, own = X[:-1][differ][:40], X[1:][differ][:40], labels[:-1][differ][:40]
    rows = [X, 30 * X[:5], 1e6 * X[:2], 1e30 * X[:2]]
    for _ in range(22 * bool(len(low))):
        same = (model.predict(middle := (low + high) / 2) == own)[:, None]
        low, high = np.where(same, middle, low), np.where(same, high, middle)
        rows.append(middle)
    return np.vstack(rows)


MODELS = {
    "svc": (lambda: gpusvm.SVC(), 2),
    "tied-votes": (lambda: gpusvm.SVC(C=10), 7),
    "break-ties": (lambda: gpusvm.SVC(break_ties=True), 5),
    "huge-c": (lambda: gpusvm.SVC(C=1e6), 2),
    "tiny-gamma": (lambda: gpusvm.SVC(gamma=1e-9, C=1e3), 3),
    "large-gamma": (lambda: gpusvm.SVC(gamma=1.0), 2),
    "nu": (lambda: gpusvm.NuSVC(), 3),
    "one-class": (lambda: gpusvm.OneClassSVM(nu=0.3), 2),
    "lssvm": (lambda: gpusvm.LSSVMClassifier(C=30), 4),
}


def fitted_case(name, width):
    make, classes = MODELS[name]
    X, y = blobs(200, classes, width, seed=2)
    y[::5] = np.roll(y, 1)[::5]
    model = make().fit(X, y)
    return model, near_the_boundary(model, X)


def float64_labels(model, Z):
    fitted = model._fitted_model()
    rule = fitted.tie_breaking_rule if getattr(model, "break_ties", False) else fitted.label_rule
    return fitted.labels[rule(values_of(fitted.model, Z.astype(float)), cpu_backend())]


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("width", [3, 40])
@pytest.mark.parametrize("name", MODELS)
def test_labels_are_those_of_float64(backend, put, request, name, width):
    model, Z = fitted_case(name, width)
    rounding(backend, put, 1.0, Z[:50])
    calls = request.getfixturevalue("eager")
    for rows in Z, Z.astype(np.float32):
        assert_array_equal(to_host(model.predict(put(rows))), float64_labels(model, rows))
    assert calls == [len(Z)] * 2


@pytest.mark.parametrize("width", WIDTHS)
def test_a_shrunken_bound_gets_labels_wrong(request, monkeypatch, width):
    model, Z = fitted_case("svc", width)
    request.getfixturevalue("eager")
    assert_array_equal(model.predict(Z), float64_labels(model, Z))
    monkeypatch.setattr(rounded.RoundedPass, "worst", 0.01)
    assert (model.predict(Z) != float64_labels(model, Z)).any()


@pytest.mark.parametrize("width", WIDTHS)
def test_sparse_rows_and_repeated_vectors_keep_their_labels(eager, width):
    X, y = blobs(400, 3, width, seed=3)
    X, y = np.tile(X * (X > -1), (4, 1)), np.tile(np.roll(y, 1), 4)
    model = gpusvm.SVC().fit(scipy.sparse.csr_matrix(X), y)
    dense = gpusvm.SVC().fit(X, y)
    assert_array_equal(model.predict(scipy.sparse.csr_matrix(X)), float64_labels(dense, X))
    assert eager == [len(X)]


@pytest.mark.parametrize("form", [np.asarray, np.float32, scipy.sparse.csr_matrix])
@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("name", ["tied-votes", "break-ties", "nu"])
def test_duels_settle_the_clear_rows_with_the_labels_of_float64(
    request, monkeypatch, name, width, form
):
    model, Z = fitted_case(name, width)
    calls = request.getfixturevalue("eager")
    monkeypatch.setattr(duels, "MOST_SHARE", 1)
    monkeypatch.setattr(duels, "CLASS_ROWS", 0.1)
    monkeypatch.setattr(rounded, "LEAST_ROWS", 1)
    expected = float64_labels(model, np.float32(Z) if form is np.float32 else Z)
    model.predict(form(Z[:200]))
    assert sum(calls) < 40
    assert_array_equal(model.predict(form(Z)), expected)

    errors = rounded.RoundedPass.errors
    monkeypatch.setattr(rounded.RoundedPass, "errors", lambda *a: errors(*a) / 1e4)
    monkeypatch.setattr(rounded.RoundedPass, "worst", 1e4)  # so only the duels' bound is shrunk
    assert (model.predict(form(Z)) != expected).any()


def test_duels_give_the_values_of_their_pairs():
    """One class has no vectors, and another is in none of the others' coefficients."""
    rng, segments = np.random.default_rng(0), np.array([0, 70, 70, 75, 200])
    Y, V = rng.normal(size=(200, 9)), rng.normal(size=(200, 3)) * rng.choice([0, 1], (200, 3))
    V[:75, 2] = 0
    model = KernelModel(Kernel("rbf", 0.1), Y, V, np.zeros(6), segments)
    play, classes = cpu_backend().rounded(0.1, Y).expansion(V, segments).duels(), np.arange(200) % 4
    expected = np.take_along_axis(values_of(model, Y), slot_pairs(4)[classes], axis=1)
    assert_allclose(play(Y, classes).sums, expected, atol=1e-4)


def wide_model():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1000, 60))
    return gpusvm.SVC().fit(X, X[:, 0] + rng.normal(size=1000) > 0), rng.normal(size=(2000, 60))


@needs_int16
def test_the_pass_waits_until_it_is_repaid_and_then_settles_most_rows(monkeypatch):
    (model, Z), redone, made = wide_model(), [], []
    redo, set_up = precision._from_float64, rounded._set_up
    monkeypatch.setattr(type(cpu_backend()), "array_cost", 40.0)
    monkeypatch.setattr(rounded, "_set_up", lambda *a: made.append(1) or set_up(*a))
    monkeypatch.setattr(precision, "_from_float64", lambda *a: redone.append(len(a[2])) or redo(*a))
    expected = model.predict(Z)
    assert not made
    for _ in range(20):
        redone.clear()
        assert_array_equal(model.predict(Z), expected)
    assert len(made) == 1 and sum(redone) < 0.02 * len(Z)

    monkeypatch.setattr(cpu_backend(), "chunk_bytes", 1 << 19)
    redone.clear()
    monkeypatch.setattr(precision, "float32_pass", lambda *_: None)
    assert_array_equal(wide_model()[0].predict(np.tile(Z, (20, 1)))[-len(Z) :], expected)
    assert len(made) == 2 and sum(redone) < 0.02 * 20 * len(Z)  # from the first chunk on


@needs_int16
def test_the_pass_is_not_set_up_where_it_would_settle_few_rows(monkeypatch):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1000, 60))
    model = gpusvm.SVC(gamma=1e-9).fit(X, np.arange(1000) % 2)  # all values are nearly zero
    monkeypatch.setattr(rounded._Account, "is_repaid", lambda *_: True)
    monkeypatch.setattr(rounded, "_set_up", lambda *_: pytest.fail("it was set up"))
    assert_array_equal(model.predict(X), float64_labels(model, X))


def test_a_multilabel_model_keeps_its_labels(eager):
    X, _ = blobs(300, 2, 6, seed=4)
    model = gpusvm.SVC().fit(X, np.column_stack([X[:, :3] > X[:, 3:], np.zeros(300, int)]))
    assert_array_equal(model.predict(X), model.decision_function(X) > 0)
    assert eager == [len(X)]
