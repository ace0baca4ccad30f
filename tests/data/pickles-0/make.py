"""How commit ad770d0 wrote this folder. Never run it on later code: the files are the record.

`expected.pkl` holds only built-in and NumPy types: for each model, rows to predict, the results of
its methods, and its fitted attributes.
"""

import io
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import sklearn.svm
from helpers import to_dense
from model_zoo import SMALL, SMALL_LINEAR, ZOO, dataset
from sklearn.metrics.pairwise import laplacian_kernel

import gpusvm as g

METHODS = ("predict", "decision_function", "predict_proba", "score_samples")
ONE_CLASS = b"""svm_type one_class\nkernel_type rbf\ngamma 0.5\nnr_class 2\ntotal_sv 2\nrho 0.25
prob_density_marks -0.2 -0.15 -0.1 -0.05 -0.01 0.01 0.05 0.1 0.2 0.3\nSV\n1 1:1 3:2\n0.5 2:1\n"""
NOISY = b"""svm_type epsilon_svr\nkernel_type rbf\ngamma 0.5\nnr_class 2\ntotal_sv 2\nrho 0.25
probA 0.7\nSV\n1 0:1 3:2\n-1 2:1\n"""


def models():
    for name, (estimator, parameters, _) in ZOO.items():
        X, y, Z = dataset(name, 32)
        yield name, getattr(g, estimator)(**parameters).fit(X, y), Z
    (X, y, Z), (_, two, _), (_, t, _) = (dataset(n, 32) for n in ("svc-linear-3", "svc", "svr"))
    yield "strings", g.SVC(warm_start=True).fit(X, np.array(["a", "b"])[two % 2]), Z
    yield "frame", g.LinearSVC().fit(pd.DataFrame(X, columns=list("abcde")), y), Z
    yield "float32", g.SVR().fit(X.astype("f4"), t.astype("f4")), Z.astype("f4")
    yield "column-target", g.LSSVMRegressor().fit(X, t[:, None]), Z
    yield "callable", g.SVC(kernel=laplacian_kernel).fit(X, y), Z
    yield "callable-centres", g.LSSVMRegressor(kernel=laplacian_kernel, n_centers=9).fit(X, t), Z
    yield "sparsified", g.LogisticRegression(penalty="l1").fit(X, y).sparsify(), Z
    edited = g.LinearSVR(max_iter=10**5).fit(X, t)
    edited.coef_[0] = 3.0
    yield "edited", edited, Z
    yield "pruned", g.compress(g.SVC(probability=True).fit(X, y), X, size=9), Z
    yield "fourier", g.compress(g.LSSVMClassifier().fit(X, y), X, "fourier", size=8), Z
    grid = (X[:, :3] > 1) * 1.0
    yield "table", g.compress(g.SVC().fit(grid, y), grid, "table"), grid
    texts = {"libsvm": SMALL, "liblinear": SMALL_LINEAR, "marks": ONE_CLASS, "noise": NOISY}
    for name, text in texts.items():
        yield f"from-{name}", g.load(io.BytesIO(text)), Z
    theirs = sklearn.svm.SVC(probability=True, random_state=0).fit(X, two)
    yield "from-sklearn", g.from_sklearn(theirs), Z
    yield "search", g.SVMSearchCV(g.SVC(probability=True), {"C": [1, 9]}, cv=2).fit(X, y), Z
    yield "search-loo", g.SVMSearchCV(g.LSSVMRegressor(), {"C": [1, 9]}, cv="loo").fit(X, t), Z
    yield "unfitted", g.LogisticRegression(C=3.0), Z


def record(model, Z):
    names = [name for name in dir(model) if name[-1] == "_" and name[0] != "_"]
    found = {name: getattr(model, name) for name in names if hasattr(model, name)}
    found = {k: to_dense(v) for k, v in found.items() if np.isscalar(v) or hasattr(v, "shape")}
    rows = Z[:8] if "feature_names_in_" not in found else pd.DataFrame(Z[:8], columns=list("abcde"))
    methods = [name for name in METHODS if found and hasattr(model, name)]
    outputs = {name: getattr(model, name)(rows) for name in methods}
    return {"rows": to_dense(Z[:8]), "outputs": outputs, "attributes": found}


if __name__ == "__main__":
    here, expected = Path(__file__).parent, {}
    for name, model, Z in models():
        if name == "svc":
            record(model, Z)  # this one is pickled with its attributes already read
        (here / f"{name}.pkl").write_bytes(pickle.dumps(model))
        expected[name] = record(model, Z)
    (here / "expected.pkl").write_bytes(pickle.dumps(expected))
