"""The command on a cached Parquet file of 10,000,000 rows, beside reading and computing alone.

The command and the reading are whole processes. The computing is `predict` on rows in memory.
"""

import numpy as np

from .harness import OURS, Case, Job, compare
from .harness.programs import python

N_ROWS, N_FEATURES = 10_000_000, 16
NAMES = [f"x{i}" for i in range(N_FEATURES)]

# A child's `ru_maxrss` starts from its parent's, so the child reports its own peak.
COMMAND = """
import pathlib, sys
from gpusvm.cli import main
assert main() == 0
print(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
"""
READING = """
import sys
import pyarrow.parquet
file = pyarrow.parquet.ParquetFile(sys.argv[1], buffer_size=1 << 16, pre_buffer=False)
for batch in file.iter_batches():
    batch.drop_columns("label").to_tensor().to_numpy()
"""


def rows(n_rows):
    X = np.random.default_rng(0).random((n_rows, N_FEATURES), np.float32)
    return X, (X[:, 0] + X[:, 1] * X[:, 2] > 0.75).astype(np.int8)


def data_file(settings):
    """In one row group, which a reader must not take whole."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    if not (path := settings.scratch / "rows.parquet").exists():
        X, y = rows(settings.size(N_ROWS))
        pq.write_table(pa.table([*X.T, y], [*NAMES, "label"]), path, row_group_size=len(y))
    return path


def model_file(settings, n_training_rows):
    import gpusvm

    if not (path := settings.scratch / f"rows-{n_training_rows}.gpusvm").exists():
        model = gpusvm.SVC() if n_training_rows else gpusvm.LinearSVC()
        gpusvm.save(model.fit(*rows(settings.size(n_training_rows or 1000))), path)
    return path


def stream_job(contender, settings, n_training_rows):
    data, model = data_file(settings), model_file(settings, n_training_rows)
    if contender == "reading":
        return Job(python("-c", READING, data))
    if contender == OURS:
        files = data, model, settings.scratch / "predictions.parquet"

        def check(printed):
            words = printed.split()
            return {
                "accuracy": float(words[2][:-1]) / 100,
                "peak MB": int(words[-1]) * 1024 // 10**6,
            }

        return Job(python("-c", COMMAND, "predict", *files), check)
    import gpusvm

    estimator = gpusvm.load(model)
    X, y = rows(settings.size(N_ROWS))
    figures = {"vectors": len(estimator.support_)} if n_training_rows else {}
    return Job(lambda: estimator.predict(X), lambda z: {"accuracy": (z == y).mean(), **figures})


# To reach 80% of either rate is to reach 80% of the slower.
TARGETS = {"reading": 0.8, "computing": 0.8, "peak MB": 500}
MODELS = {"linear": 0, "small RBF": 1000, "RBF": 10_000}

test_tables = compare(
    [
        Case(
            "parquet",
            name,
            stream_job,
            (n_training_rows,),
            ceilings=("reading", "computing"),
            targets=TARGETS,
            any_target=True,
            dtype="float32",
        )
        for name, n_training_rows in MODELS.items()
    ]
)
