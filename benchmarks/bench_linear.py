"""Linear fits on the CPU against scikit-learn and liblinear-official, with their objectives.

Every contender gets the same C and scikit-learn's default `tol`. The figures show the objective
that each reached.
"""

import warnings

import numpy as np
import scipy.sparse

from .harness import Case, compare, datasets
from .harness.cases import OURS, Job

TOL = 1e-4
GENERATED = "500000x100000:text"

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


def fit_estimator(make, X, y):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the peers often stop at their iteration limit
        model = make().fit(X, y)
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
    if data == GENERATED:
        X, y = generate_text(settings.size(500_000), settings.size(100_000))
        X = X.astype(settings.dtype, copy=False)
    else:
        X, y = datasets.load(data, settings)[:2]
    return fit_job(contender, name, X, y)


def fit_job(contender, name, X, y, C=1.0, **params):
    """`params` go to the estimators."""
    if contender == "liblinear":
        rows = scipy.sparse.csr_matrix(X)  # its own format is built from this one
        fit, arguments = fit_liblinear, (name, rows, y, C)
    else:
        fit, arguments = fit_estimator, (estimator_maker(contender, name, y, C=C, **params), X, y)

    def check(W):
        return {"objective": f"{objective(name, X, y, W, C):.8g}"}

    return Job(lambda: fit(*arguments), check)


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
