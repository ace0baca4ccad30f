"""SVMSearchCV on a 5 x 5 grid with 5 folds, against GridSearchCV over each library's SVC."""

import importlib

import numpy as np

from .harness import Case, compare, datasets
from .harness.cases import OURS, Job
from .harness.estimators import LIBRARIES

OVER_OURS = "GridSearchCV"
ROWS = 10_000
# For features in [-1, 1]. a9a's grid is the one that the GPU benchmark uses.
USUAL = {"C": np.logspace(-1, 3, 5), "gamma": np.logspace(-1.5, 0.5, 5)}
GRIDS = {
    "svmguide1": USUAL,
    "segment": USUAL,
    "a9a": {"C": np.logspace(-2, 2, 5), "gamma": np.logspace(-3, -1, 5)},
}


def search_job(contender, settings, name):
    from sklearn.model_selection import GridSearchCV
    from sklearn.preprocessing import minmax_scale

    data = datasets.load(name, settings)
    X, y = data.X[:ROWS], data.y[:ROWS]
    X = minmax_scale(X, (-1, 1)) if name == "svmguide1" else X
    library = importlib.import_module(LIBRARIES[OURS if contender == OVER_OURS else contender][0])
    if contender == OURS:
        search = library.SVMSearchCV(library.SVC(), GRIDS[name])
    else:
        n_jobs = None if contender == OVER_OURS else -1
        search = GridSearchCV(library.SVC(), GRIDS[name], n_jobs=n_jobs)
        # Starts its workers, and has them import the library, before the clock does.
        search.fit(X[:: len(X) // 100], y[:: len(X) // 100])
    return Job(lambda: search.fit(X, y), lambda search: {"best accuracy": search.best_score_})


def centres_job(contender, settings):
    """Leave-one-out scores for ten values of C on the same number of centres."""
    data, costs = datasets.load("embeddings-8000x384", settings), np.logspace(-2, 3, 10)
    centres = settings.size(800, 40)
    if contender == OURS:
        from gpusvm import LSSVMRegressor, SVMSearchCV

        model = LSSVMRegressor(gamma=1.0, n_centers=centres)
        search = SVMSearchCV(model, {"C": costs}, cv="loo")
    else:
        from sklearn.kernel_approximation import Nystroem
        from sklearn.linear_model import RidgeCV
        from sklearn.pipeline import make_pipeline

        features = Nystroem(gamma=1.0, n_components=centres, random_state=0)
        search = make_pipeline(features, RidgeCV(1 / costs))
    return Job(lambda: search.fit(data.X, data.y), lambda x: {"R2": x.score(data.X, data.y)})


test_centres = compare(
    [Case("search", "loo 800 centres", centres_job, peers=("sklearn",), targets={"peer": 2})]
)
test_search = compare(
    [
        Case(
            "search",
            name,
            search_job,
            (name,),
            peers=("intelex", "sklearn") if name == "a9a" else ("sklearn", "intelex"),
            ceilings=(OVER_OURS,),
            targets={"peer": 15, OVER_OURS: 2},
        )
        for name in GRIDS
    ]
)
