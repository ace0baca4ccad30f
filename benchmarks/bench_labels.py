"""`predict` of large batches on the CPU, and 1,000 classes.

Work is the operations of the rows-by-vectors product.
"""

import pickle

import numpy as np

from .harness import OURS, Case, Job, compare, datasets
from .harness.baselines import gemm_job
from .harness.estimators import PREDICTION_PEERS, Fit, fitted, prepare

# A peer's time is in proportion to the rows, so it gets fewer.
ROWS = {OURS: 60_000, "intelex": 10_000, "sklearn": 200}
NARROW = ["letter", "cod-rna", "skin", "ijcnn1-12", "a9a", "10000x32", "10000x64"]
WIDE = ["6000x256", "fashion2:20000", "fashion10:10000", "embeddings-4000x768:20"]


def labels_job(contender, settings, fit, share=1.0, first=False):
    """With `first`, every call is that of a model just unpickled."""
    if contender == "gemm":
        return gemm_job(settings, "float32")
    model, Z = fitted(contender, settings, fit), datasets.load(fit.data, settings).Z
    Z = Z[np.arange(settings.size(int(share * ROWS[contender]))) % len(Z)]
    n_vectors, stored = len(model.support_), pickle.dumps(model) if first else b""
    return Job(
        lambda: (pickle.loads(stored) if first else model).predict(Z),
        lambda _: {"vectors": n_vectors},
        work=2 * Z.size * n_vectors,
    )


def many_classes_job(contender, settings, fit):
    """Checked on few rows and without a KKT gap, as there are half a million pairs of classes."""
    make, data = prepare(contender, settings, fit)

    def check(model):
        fit.path(contender, settings).write_bytes(pickle.dumps(model))
        return {"training accuracy": model.score(data.X[::200], data.y[::200])}

    return Job(lambda: make().fit(data.X, data.y), check)


def labels_case(group, data, dtype, first=False):
    args, wide = (Fit("SVC", data), 1.0, first), data in WIDE and not first
    targets = {} if first else {"peer": 6} | ({"gemm": 1.5} if wide else {})
    name, ceilings = f"{data} {dtype}", ("gemm",) * wide
    return Case(group, name, labels_job, args, PREDICTION_PEERS, ceilings, targets, dtype=dtype)


DTYPES = "float32", "float64"
MANY = Fit("SVC", "embeddings-10000x384:1000")
WITH_PROBABILITIES = Fit("SVC", MANY.data, {"probability": True})

test_predict = compare(
    [labels_case("predict", d, dtype) for d in NARROW + WIDE for dtype in DTYPES]
)
test_first_call = compare(
    [labels_case("first call", data, "float32", True) for data in (NARROW[1], NARROW[-1], WIDE[1])]
)
test_many_classes = compare(
    [
        Case("1000 classes", "fit", many_classes_job, (MANY,), ("sklearn",), targets={"peer": 2}),
        Case("1000 classes", "predict", labels_job, (MANY, 1 / 6), ("sklearn",), (), {"peer": 10}),
        Case("1000 classes", "probabilities", many_classes_job, (WITH_PROBABILITIES,)),
    ]
)
