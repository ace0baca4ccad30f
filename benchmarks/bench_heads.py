"""50 outputs on embeddings, against scikit-learn's wrappers over our estimator and over the peers.

A wrapper fits its outputs one by one, so it is timed on a few of them, and ratios are of rates.
"""

import importlib
import pickle

import numpy as np

from .harness import Case, compare, sentences, synthetic
from .harness.cases import OURS, Job
from .harness.estimators import LIBRARIES

WRAPPED = "wrapper"  # over our own estimator
OUTPUTS, TIMED_OUTPUTS = 50, {OURS: 50, WRAPPED: 3}
ROWS, TEST_ROWS = 6000, 2000
# The kind of y, the estimator, and the parameters that it needs to take that y in one fit.
HEADS = [
    ("targets", "SVR", {}),
    ("labels", "SVC", {}),
    ("classes", "SVC", {"multi_class": "ovr"}),
]


def generated(kind, width, n_rows, settings):
    """Noisy non-linear functions of the rows. A label applies to 3 to 30% of them."""
    n_classes = settings.size(OUTPUTS, 4) if kind == "classes" else 0
    X, classes = synthetic.embeddings(n_rows, settings.size(width), n_classes, settings)
    random = np.random.default_rng(1)
    views = X @ random.normal(size=(3, X.shape[1], OUTPUTS))
    T = np.sin(views[0]) + views[1] * views[2] / 4 + 0.3 * random.normal(size=views[0].shape)
    cuts = np.quantile(T, 1 - np.geomspace(0.3, 0.03, OUTPUTS), axis=0).diagonal()
    return X, {"targets": T, "labels": (cuts < T).astype(int), "classes": classes}[kind]


def real(kind, n_rows, settings):
    """The sentences' topics by latent semantic analysis, their commonest words, or their source."""
    from sklearn.decomposition import TruncatedSVD
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.preprocessing import scale

    X, texts, sources = sentences.embedded(n_rows, settings)
    if kind == "classes":
        return X, sources
    most = OUTPUTS if kind == "labels" else None
    words = TfidfVectorizer(stop_words="english", max_features=most).fit_transform(texts)
    if kind == "labels":
        return X, (words.toarray() > 0).astype(int)
    return X, scale(TruncatedSVD(OUTPUTS, random_state=0).fit_transform(words))


def prepare(contender, settings, kind, name, params, width):
    """The estimator, its training data, rows to score, and the number of outputs."""
    from sklearn.multiclass import OneVsRestClassifier
    from sklearn.multioutput import MultiOutputRegressor

    n, n_rows = settings.size(ROWS), settings.size(ROWS) + settings.size(TEST_ROWS)
    X, y = generated(kind, width, n_rows, settings) if width else real(kind, n_rows, settings)
    X, n = X.astype(settings.dtype), min(n, len(X) * 3 // 4)
    Y = y[:n] if y.ndim == 2 else (y[:n, None] == np.unique(y[:n])).astype(int)
    module, extra = LIBRARIES[OURS if contender == WRAPPED else contender]
    estimator = getattr(importlib.import_module(module), name)
    if contender == OURS:
        return estimator(**params), X[:n], y[:n], X[n:], Y.shape[1]
    count = TIMED_OUTPUTS.get(contender, 2)
    chosen = (2 * np.arange(count) + 1) * Y.shape[1] // (2 * count)
    wrapper = MultiOutputRegressor if kind == "targets" else OneVsRestClassifier
    return wrapper(estimator(**extra)), X[:n], Y[:, chosen], X[n:], count


def stored(contender, settings, head):
    return settings.scratch / f"head {head[0]} {head[-1]} {contender}.pickle"


def fit_job(contender, settings, *head):
    model, X, y, _, count = prepare(contender, settings, *head)

    def check(model):
        size = stored(contender, settings, head).write_bytes(pickle.dumps(model))
        size *= 1 if contender == OURS else OUTPUTS / count
        return {"model over X": size / X.nbytes}

    return Job(lambda: model.fit(X, y), check, work=count)


def predict_job(contender, settings, *head):
    model, X, y, Z, count = prepare(contender, settings, *head)
    path = stored(contender, settings, head)
    model = pickle.loads(path.read_bytes()) if path.exists() else model.fit(X, y)
    figures = {}
    if contender == OURS:  # a wrapper's kernel values over ours, which bounds the speed-up
        figures["vectors shared by"] = np.count_nonzero(model.dual_coef_) / len(model.support_)
    return Job(lambda: model.predict(Z), lambda _: figures, work=count)


def cases(group, job, **options):
    for width in 768, 384, 2048, None:
        data = f"embeddings-{ROWS}x{width}" if width else "sentences"
        for head in HEADS:
            name = f"{head[1]} {head[0]} {data}"
            yield Case(
                group, name, job, (*head, width), ceilings=(WRAPPED,), dtype="float32", **options
            )


test_fit = compare(
    list(
        cases("heads fit", fit_job, peers=("intelex", "sklearn"), targets={"peer": 15, WRAPPED: 3})
    )
)
test_predict = compare(list(cases("heads predict", predict_job, targets={WRAPPED: 15})))
