"""A memory map against the same rows in memory, and Dask's workers against local threads."""

import contextlib
import importlib
import os
from unittest import mock

import numpy as np
import threadpoolctl

from .harness import OURS, Case, Job, compare, datasets
from .harness.datasets import to_host

FEATURES, BLOCK_ROWS = 32, 100_000


def stored_rows(settings, n_rows):
    """A memory map of generated rows, written a block at a time."""
    path = settings.scratch / f"rows-{n_rows}-{settings.dtype}.npy"
    if not path.exists():
        block = np.random.default_rng(1).normal(size=(BLOCK_ROWS, FEATURES))
        rows = np.lib.format.open_memmap(path, "w+", settings.dtype, (n_rows, FEATURES))
        for start in range(0, n_rows, BLOCK_ROWS):
            rows[start : start + BLOCK_ROWS] = block[: n_rows - start]
        rows.flush()
    return np.load(path, mmap_mode="r")


def fitted(settings, n_training_rows):
    import gpusvm

    data = datasets.load(f"{n_training_rows}x{FEATURES}", settings)
    return gpusvm.SVC(device=settings.device).fit(to_host(data.X), to_host(data.y))


def map_job(contender, settings, n_rows, n_training_rows):
    model, rows = fitted(settings, n_training_rows), stored_rows(settings, settings.size(n_rows))
    if contender == OURS:
        rows.max()  # the file's pages count as input, not as the job's memory
    else:
        rows = settings.xp.array(np.asarray(rows))
    return Job(lambda: model.predict(rows), lambda _: {"vectors": len(model.support_)})


class Cores:
    """Two cores: as workers of one thread each for us, and as this process's threads otherwise."""

    def __init__(self, contender):
        self.client, self.open = None, contextlib.ExitStack()
        if contender == OURS:
            import distributed

            self.open.enter_context(mock.patch.dict(os.environ))  # a cluster sets limits there
            self.client = self.open.enter_context(
                distributed.Client(
                    n_workers=2,
                    threads_per_worker=1,
                    host="127.0.0.1",
                    dashboard_address=None,
                    scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
                )
            )
            self.client.run(importlib.import_module, "gpusvm.search.cv")
        else:
            self.open.enter_context(threadpoolctl.threadpool_limits(2))

    def load(self, rows):
        """A memory map's rows in memory; with workers, in eight blocks."""
        if self.client is None:
            return np.array(rows)
        import dask.array
        import distributed

        path = rows.filename

        def read(block_info):
            start, stop = block_info[None]["array-location"][0]
            return np.array(np.load(path, mmap_mode="r")[start:stop])

        chunks = dask.array.core.normalize_chunks((-(-len(rows) // 8), -1), rows.shape)
        blocks = dask.array.map_blocks(read, chunks=chunks, meta=np.array(rows[:0])).persist()
        distributed.wait(blocks)
        return blocks

    def job(self, run, check):
        def check_and_close(result):
            with self.open:
                return check(result)

        return Job(run, check_and_close)


def predict_job(contender, settings, n_rows, n_training_rows):
    model = fitted(settings, n_training_rows)
    cores = Cores(contender)
    rows = cores.load(stored_rows(settings, settings.size(n_rows)))
    return cores.job(
        lambda: np.asarray(model.predict(rows)), lambda labels: {"positive": float(labels.mean())}
    )


def fit_job(contender, settings, n_rows, name, params):
    import gpusvm

    stored = stored_rows(settings, settings.size(n_rows))
    y = stored[:, 0] + np.sin(3 * stored[:, 1]) + stored[:, 2] * stored[:, 3] > 0
    model, cores = getattr(gpusvm, name)(**params), Cores(contender)
    rows = cores.load(stored)
    return cores.job(
        lambda: model.fit(rows, y), lambda _: {"accuracy": model.score(stored[:20_000], y[:20_000])}
    )


def search_job(contender, settings, name):
    import joblib

    import gpusvm

    data = datasets.load(name, settings)
    grid = {"C": [0.1, 1, 10], "gamma": [0.003, 0.01, 0.03, 0.1]}
    search = gpusvm.SVMSearchCV(gpusvm.SVC(), grid, refit=False)

    def run():
        with joblib.parallel_config(backend="dask" if contender == OURS else "sequential"):
            return search.fit(data.X, data.y)

    return Cores(contender).job(run, lambda _: {"best": float(search.best_score_)})


def on_dask(name, setup, *args, **options):
    return Case("two workers", name, setup, args, ceilings=("two threads",), **options)


IN_MEMORY = {"ceilings": ("in memory",), "dtype": "float32"}

test_scale = compare(
    [
        Case(
            "memory map",
            "10000000x32",
            map_job,
            (10**7, 600),
            targets={"in memory": 0.95},
            **IN_MEMORY,
        ),
        Case("memory map", "streamed", map_job, (10**7, 20_000), device="cuda", **IN_MEMORY),
        on_dask("predict", predict_job, 10**6, 5000, targets={"two threads": 0.8}, dtype="float32"),
        on_dask("logistic fit", fit_job, 6 * 10**6, "LogisticRegression", {}),
        on_dask("lssvm fit", fit_job, 500_000, "LSSVMClassifier", {"n_centers": 1000}),
        on_dask("search", search_job, "3000x32"),
    ]
)
