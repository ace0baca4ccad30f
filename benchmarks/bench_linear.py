"""Linear fits on the CPU against scikit-learn and liblinear-official, with their objectives.

Every contender gets the same C and scikit-learn's default `tol`. The figures show the objective
that each reached. In the multinomial cases, scikit-learn instead gets the quickest solver and the
loosest `tol` that reach our objective.
"""

import functools
import math
import time
import warnings

import numpy as np
import scipy.sparse
import scipy.special
from sklearn.preprocessing import normalize

from .harness import Case, compare, datasets
from .harness.cases import OURS, Job

TOL = 1e-4
GENERATED, TOPICS = "500000x100000:text", "10000x50000:100 topics"

# The estimator, its parameters, and LIBLINEAR's solver types for tall and for wide data, which
# are those that scikit-learn would choose.
OBJECTIVES = {
    "squared_hinge": ("LinearSVC", {}, 2, 1),
    "hinge": ("LinearSVC", {"loss": "hinge"}, 3, 3),
    "logistic": ("LogisticRegression", {"solver": "liblinear"}, 0, 0),
    "l1_squared_hinge": ("LinearSVC", {"penalty": "l1"}, 5, 5),
    "l1_logistic": ("LogisticRegression", {"solver": "liblinear", "l1_ratio": 1}, 6, 6),
    "absolute": ("LinearSVR", {}, 13, 13),
    "squared": ("LinearSVR", {"loss": "squared_epsilon_insensitive"}, 11, 12),
    "crammer_singer": ("LinearSVC", {"multi_class": "crammer_singer"}, 4, 4),
}
CLASSIFIERS = list(OBJECTIVES)[:5]
SETS = {
    "a9a:sparse": CLASSIFIERS,
    "w8a:sparse": CLASSIFIERS,
    "news4:sparse": CLASSIFIERS,
    "cod-rna": CLASSIFIERS,
    "cadata": ["absolute", "squared"],
    "fashion10:60000": CLASSIFIERS[:3],
    "fashion10:10000": ["crammer_singer"],
    GENERATED: CLASSIFIERS,
}

PENALTIES = {"l2": {}, "l1": {"l1_ratio": 1}, "elastic": {"l1_ratio": 0.5}, "none": {"C": math.inf}}
MULTINOMIAL_SETS = {
    "letter": list(PENALTIES),
    "a9a:sparse": list(PENALTIES),
    "news4:sparse": ["l2", "l1", "elastic"],
    "sms-spam:sparse": ["l2", "l1"],
    "cod-rna": ["l2", "l1"],
    "segment": ["l2", "l1", "none"],
    "embeddings-6000x384:20": ["l2"],
    "fashion10:10000": ["l2"],
}


def generate_text(n_rows, n_features, words=50):
    """Unit rows of Zipf-distributed words, weighted by rarity, with noisy linear labels."""
    rng = np.random.default_rng(0)
    columns = (n_features ** rng.random(n_rows * words)).astype(np.int32) - 1
    offsets = np.arange(n_rows + 1, dtype=np.int32) * words
    X = scipy.sparse.csr_matrix((np.log(columns + 2.0), columns, offsets), (n_rows, n_features))
    X.sum_duplicates()
    X.data /= np.repeat(np.sqrt(np.add.reduceat(X.data**2, X.indptr[:-1])), np.diff(X.indptr))
    margins = X @ rng.standard_normal(n_features)
    return X, (margins + 0.3 * rng.standard_normal(n_rows) > np.median(margins)).astype(float)


def generate_topics(n_rows, n_features, n_classes):
    """Such rows, with ten more words from the 200 of their class."""
    rng, y = np.random.default_rng(1), np.arange(n_rows) % n_classes
    ranks = (200 ** rng.random((n_rows, 10))).astype(int) - 1
    words = rng.integers(n_features, size=(n_classes, 200), dtype=np.int32)[y[:, None], ranks]
    parts = np.full(words.size, 0.2), words.ravel(), np.arange(n_rows + 1, dtype=np.int32) * 10
    own = scipy.sparse.csr_matrix(parts, (n_rows, n_features))
    own.sum_duplicates()
    return normalize(generate_text(n_rows, n_features)[0] + own), y


def objective(name, X, y, W, C):
    """W has a row per problem, with the intercept last."""
    Z = X @ W[:, :-1].T + W[:, -1]
    penalty = np.abs(W).sum() if name.startswith("l1") else (W**2).sum() / 2
    if name in ("absolute", "squared"):
        errors = np.abs(y - Z[:, 0])
    elif name == "crammer_singer":
        own = y[:, None] == np.unique(y)
        errors = (Z + ~own).max(axis=1) - Z[own]
    else:
        margins = np.where(y[:, None] == np.unique(y)[-len(W) :], Z, -Z)
        errors = np.logaddexp(0, -margins) if "logistic" in name else np.maximum(1 - margins, 0)
    return float(penalty + C * (errors**2 if "squared" in name else errors).sum())


def fit_liblinear(name, X, y, C):
    from liblinear.liblinearutil import train

    solver = OBJECTIVES[name][2 + (X.shape[0] < X.shape[1])]
    model = train(y, X, f"-q -s {solver} -c {C} -B 1 -p 0 -e {TOL}")
    problems = model.nr_class if model.nr_class > 2 else 1
    W = np.ctypeslib.as_array(model.w, (X.shape[1] + 1, problems)).T.copy()
    if solver > 10:
        return W
    labels = model.get_labels()
    return W[np.argsort(labels)] if problems > 1 else W * np.sign(labels[0] - labels[1])


def quiet_fit(model, X, y):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the peers often stop at their iteration limit
        return model.fit(X, y)


def weights_of(model):
    parts = getattr(model, "estimators_", [model])
    return np.vstack([np.c_[np.atleast_2d(each.coef_), each.intercept_] for each in parts])


def estimator_maker(contender, name, y, **params):
    kind, own = OBJECTIVES[name][:2]
    params = own | {"tol": TOL, "random_state": 0} | params
    if contender == OURS:
        import gpusvm

        estimator = getattr(gpusvm, kind)
    elif kind == "LogisticRegression":
        from sklearn.linear_model import LogisticRegression as estimator
        from sklearn.multiclass import OneVsRestClassifier

        if len(np.unique(y)) > 2:
            return lambda: OneVsRestClassifier(estimator(**params))
    else:
        import sklearn.svm

        estimator = getattr(sklearn.svm, kind)
    return lambda: estimator(**params)


def setup(contender, settings, data, name):
    if data == TOPICS:
        X, y = generate_topics(*map(settings.size, (10_000, 50_000)), settings.size(100, 4))
        X = X.astype(settings.dtype, copy=False)
    elif data == GENERATED:
        X, y = generate_text(settings.size(500_000), settings.size(100_000))
        X = X.astype(settings.dtype, copy=False)
    else:
        X, y = datasets.load(data, settings)[:2]
    return fit_job(contender, name, X, y)


def fit_job(contender, name, X, y, C=1.0, **params):
    """`params` go to the estimators."""

    def check(W):
        return {"objective": f"{objective(name, X, y, W, C):.8g}"}

    if contender == "liblinear":
        rows = scipy.sparse.csr_matrix(X)  # its own format is built from this one
        return Job(lambda: fit_liblinear(name, rows, y, C), check)
    make = estimator_maker(contender, name, y, C=C, **params)
    return Job(lambda: quiet_fit(make(), X, y), lambda model: check(weights_of(model)))


def multinomial_objective(model, X, y):
    Z = X @ model.coef_.T + model.intercept_
    logs = scipy.special.log_softmax(np.c_[0 * Z, Z] if Z.shape[1] == 1 else Z, axis=1)
    loss, ratio, W = -logs[y[:, None] == model.classes_].sum(), model.l1_ratio, model.coef_
    penalty = ratio * np.abs(W).sum() + (1 - ratio) * (W**2).sum() / 2
    return float(loss if math.isinf(model.C) else model.C * loss + penalty)


def best_peer(X, y, parameters, goal, patience=5.0):
    """scikit-learn's quickest fit that comes within 1e-4 of `goal`; failing that, its closest.

    A solver drops out once a fit has taken `patience` seconds, or longer than the best so far.
    """
    from sklearn.linear_model import LogisticRegression

    solvers = ["newton-cg", "lbfgs", "newton-cholesky", "sag", "saga"]
    if X.shape[1] * len(np.unique(y)) > 2000:  # its Hessian alone would take seconds
        solvers.remove("newton-cholesky")
    best = math.inf, math.inf, None  # the excess beyond 1e-4, seconds, and the estimator
    for solver in ["saga"] if parameters.get("l1_ratio") else solvers:
        # The stochastic solvers take long to meet any `tol`, so they get a number of passes.
        ladder = [{"tol": 10.0**-digits, "max_iter": 2000} for digits in range(3, 9)]
        if solver.startswith("sag"):
            ladder = [{"tol": 0, "max_iter": round(3 * 1.5**step)} for step in range(25)]
        for limits in ladder:
            model = LogisticRegression(solver=solver, random_state=0, **parameters, **limits)
            start = time.perf_counter()
            quiet_fit(model, X, y)
            seconds = time.perf_counter() - start
            excess = max(multinomial_objective(model, X, y) / goal - 1 - 1e-4, 0)
            best = min(best, (excess, seconds, model), key=lambda each: each[:2])
            if not excess or seconds > (patience if best[0] else best[1]):
                break
    return best[2]


def setup_multinomial(contender, settings, data, penalty):
    import gpusvm

    X, y = datasets.load(data, settings)[:2]
    model = gpusvm.LogisticRegression(**PENALTIES[penalty])
    if contender != OURS:
        model = best_peer(X, y, PENALTIES[penalty], multinomial_objective(model.fit(X, y), X, y))

    def check(fitted):
        return {"objective": f"{multinomial_objective(fitted, X, y):.8g}", "solver": fitted.solver}

    return Job(functools.partial(quiet_fit, model, X, y), check)


test_multinomial = compare(
    [
        Case(
            "multinomial fit",
            f"{data} {penalty}",
            setup_multinomial,
            (data, penalty),
            ("sklearn",),
            targets={"peer": 3},
        )
        for data, penalties in MULTINOMIAL_SETS.items()
        for penalty in penalties
    ]
)
test_fit = compare(
    [
        Case(
            "linear fit",
            f"{data} {name}",
            setup,
            (data, name),
            ("sklearn", "liblinear"),
            targets={"peer": 1.2},
        )
        for data, names in SETS.items()
        for name in names
    ]
)
test_many_classes = compare(
    [
        Case(
            "many classes", f"{data} {name}", setup, (data, name), ("sklearn",), targets={"peer": 2}
        )
        for data, name in [(TOPICS, "squared_hinge"), ("embeddings-4000x384:200", "crammer_singer")]
    ]
)
