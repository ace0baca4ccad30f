"""Prediction, fits and searches on two worker processes, one of which may die."""

import os
import pickle
from unittest import mock

import joblib
import numpy as np
import psutil
import pytest
from dask_frames import FRAMES, REGRESSORS, assert_exact, random_rows, split
from helpers import blobs
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import FitFailedWarning
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from gpusvm import SVC, LogisticRegression, LSSVMClassifier, SVMSearchCV

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")
distributed = pytest.importorskip("distributed")
pytestmark = pytest.mark.slow

X, y = blobs(1600, classes=3)
SMALL = X[:150], y[:150]
GRID = {"C": [0.1, 1.0, 10.0], "gamma": [0.05, 0.5]}


@pytest.fixture(scope="module")
def cluster():
    with (
        mock.patch.dict(os.environ),  # a cluster sets thread limits there
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            silence_logs="CRITICAL",
        ) as started,
    ):
        yield started


@pytest.fixture
def client(cluster):
    with distributed.Client(cluster) as connected:
        connected.wait_for_workers(2, timeout=120)  # a killed one is replaced
        yield connected


def lines(path):
    return path.read_text().split()


def rows_on_both_workers(client):
    """X, with half of its blocks on each worker, from a graph that can make them again."""
    workers = list(client.scheduler_info()["workers"])
    halves = [da.from_array(half, (200, 4)) + 0 for half in np.split(X, 2)]
    halves = [
        client.persist(half, workers=[worker], allow_other_workers=True)
        for half, worker in zip(halves, workers, strict=True)
    ]
    distributed.wait(halves)
    return da.concatenate(halves)


def test_each_worker_gets_and_unpacks_the_model_once(client, tmp_path):
    log = tmp_path / "unpacked"

    def note():
        with log.open("a") as file:
            print(os.getpid(), file=file)

    class Witness:
        def __reduce__(self):
            return note, ()

    # Dask may drop the copy of a worker that has run out of blocks, and then find it another.
    client.amm.stop()
    model = SVC().fit(*SMALL)
    model.witness = Witness()
    lazy = model.decision_function(rows_on_both_workers(client))
    assert_array_equal(lazy.compute(), model.decision_function(X))
    assert sorted(lines(log)) == sorted(map(str, client.run(os.getpid).values()))
    fetched = [key for key, _ in transfers(client) if "gpusvm-model" in str(key)]
    assert len(fetched) == 1  # the other worker had it from the scheduler


def transfers(client):
    logs = client.run(
        lambda dask_worker: [each["keys"] for each in dask_worker.transfer_incoming_log]
    )
    return [item for log in logs.values() for keys in log for item in keys.items()]


def test_prediction_survives_the_death_of_a_worker(client, tmp_path):
    def fatal_once(block, block_id):
        if block_id[0] == 5 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            psutil.Process().kill()
        return block

    model = SVC().fit(*SMALL)
    lazy = model.predict(rows_on_both_workers(client).map_blocks(fatal_once, meta=X[:0]))
    assert_array_equal(lazy.compute(), model.predict(X))
    assert (tmp_path / "died").exists()


@pytest.mark.parametrize("estimator", [LogisticRegression(), LSSVMClassifier(n_centers=10)])
def test_a_fit_brings_back_far_less_than_the_rows(client, estimator):
    rows = da.random.default_rng(0).normal(size=(40_000, 30), chunks=(10_000, 30))
    labels, gather, sizes = (rows[:, 0] > 0).compute(), client.gather, []

    def measured(*arguments, **options):
        results = gather(*arguments, **options)
        sizes.append(len(pickle.dumps(results)))
        return results

    with mock.patch.object(client, "gather", measured):
        assert estimator.fit(rows, labels).n_features_in_ == 30
    assert 0 < sum(sizes) < rows.nbytes / 50


class Killer(distributed.SchedulerPlugin):
    """Kills the worker that finishes a given one of the passes' tasks, or both workers."""

    name = "killer"

    def __init__(self, workers, countdown, both=False):
        self.workers, self.countdown, self.both = workers, countdown, both

    def transition(self, key, start, finish, *args, worker=None, **kwargs):
        if "pass_over_block" in str(key) and (start, finish) == ("processing", "memory"):
            self.countdown -= 1
            if self.countdown == 0:
                for pid in self.workers.values() if self.both else [self.workers[worker]]:
                    psutil.Process(pid).kill()


@pytest.mark.parametrize(
    "estimator", [LogisticRegression(tol=1e-9), LSSVMClassifier(n_centers=40, tol=1e-9)]
)
def test_a_fit_equals_the_local_one_and_survives_a_death(cluster, client, estimator):
    rows, local = rows_on_both_workers(client), clone(estimator).fit(X, y)
    calm = clone(estimator).fit(rows, y)
    assert_allclose(calm.decision_function(X), local.decision_function(X), atol=1e-6)

    killer = Killer(client.run(os.getpid), countdown=11)
    cluster.scheduler.add_plugin(killer)
    try:
        shaken = clone(estimator).fit(rows, y)
    finally:
        cluster.scheduler.remove_plugin(killer.name)
    assert killer.countdown < 0
    assert_array_equal(shaken.decision_function(X), calm.decision_function(X))


def fit_while_the_workers_die(cluster, client, estimator, *data):
    killer = Killer(client.run(os.getpid), countdown=5, both=True)
    cluster.scheduler.add_plugin(killer)
    try:
        return clone(estimator).fit(*data)
    finally:
        cluster.scheduler.remove_plugin(killer.name)
        assert killer.countdown <= 0


@pytest.mark.parametrize("method", ["p2p", "tasks", "disk"])
def test_a_merged_frame_stays_aligned(client, method):
    with dask.config.set({"dataframe.shuffle.method": method}):
        data = split(FRAMES["merged and filtered"]())
    model = clone(REGRESSORS[0]).fit(*data)
    assert_exact(model)
    assert model.score(*data) > 0.9999


def test_a_merged_frame_stays_aligned_when_the_workers_die(cluster, client):
    assert_exact(
        fit_while_the_workers_die(cluster, client, REGRESSORS[0], *split(FRAMES["merged"]()))
    )


def test_random_blocks_stay_aligned_and_their_loss_stops_the_fit(cluster, client):
    rows = random_rows()
    assert_exact(clone(REGRESSORS[2]).fit(rows[:, :3], rows[:, 3]))
    with pytest.raises(ValueError, match="no longer match y"):
        fit_while_the_workers_die(cluster, client, REGRESSORS[0], rows[:, :3], rows[:, 3])


@pytest.mark.parametrize("persisted", [False, True])
@pytest.mark.parametrize("estimator", [LogisticRegression(), LSSVMClassifier(n_centers=10)])
def test_the_workers_count_each_block_once(cluster, client, estimator, persisted):
    class Scales(distributed.SchedulerPlugin):
        name, most = "scales", 0

        def transition(self, key, *args, **kwargs):
            if "pass_over_block" in str(key):
                held = sum(task.nbytes for task in cluster.scheduler.tasks.values() if task.who_has)
                self.most = max(self.most, held)

    rows = da.random.default_rng(0).normal(size=(20_000, 60), chunks=(2500, 60))
    rows = rows.persist() if persisted else rows
    cluster.scheduler.add_plugin(scales := Scales())
    try:
        clone(estimator).fit(rows, rows[:, 0] > 0)
    finally:
        cluster.scheduler.remove_plugin(scales.name)
    assert rows.nbytes <= scales.most < 1.1 * rows.nbytes


def test_blocks_may_be_made_from_futures(client):
    parts = [dask.delayed(np.copy)(client.scatter(part)) for part in np.split(X, 4)]
    rows = da.concatenate([da.from_delayed(part, (400, 4), float) for part in parts])
    estimator = LogisticRegression(tol=1e-9)
    assert_allclose(clone(estimator).fit(rows, y).coef_, estimator.fit(X, y).coef_, atol=1e-6)


def test_large_targets_do_not_make_dask_warn_of_a_large_graph(client):
    rows = da.random.default_rng(0).normal(size=(60_000, 3), chunks=(40_000, 3))
    targets = rows.compute() @ [1.0, 2.0, 3.0]
    with dask.config.set({"distributed.admin.large-graph-warning-threshold": "200 kB"}):
        assert_exact(clone(REGRESSORS[1]).fit(rows, targets))


def assert_same_search(found, expected):
    assert found.cv_results_.keys() == expected.cv_results_.keys()
    for key in found.cv_results_:
        if key.endswith(("_score", "_accuracy", "_f1_macro")):
            assert_allclose(found.cv_results_[key], expected.cv_results_[key], err_msg=key)
    assert found.best_params_ == expected.best_params_


def test_a_search_runs_on_the_cluster(client, tmp_path):
    def scoring(model, X, y):
        (tmp_path / str(os.getpid())).touch()
        return model.score(X, y)

    with joblib.parallel_config(backend="dask"):
        found = SVMSearchCV(SVC(), GRID, scoring=scoring, n_jobs=-1).fit(*SMALL)
    assert_same_search(found, SVMSearchCV(SVC(), GRID).fit(*SMALL))
    used = {int(path.name) for path in tmp_path.iterdir()}
    assert used and used <= set(client.run(os.getpid).values())


def test_a_search_survives_the_death_of_a_worker(client, tmp_path):
    def scoring(model, X, y):
        if model.C == 10 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            psutil.Process().kill()
        return model.score(X, y)

    with joblib.parallel_config(backend="dask"):
        found = SVMSearchCV(SVC(), GRID, scoring=scoring, n_jobs=-1).fit(*SMALL)
    assert_same_search(found, SVMSearchCV(SVC(), GRID).fit(*SMALL))
    assert (tmp_path / "died").exists()


@pytest.mark.parametrize(
    "search",
    [
        SVMSearchCV(SVC(), GRID, scoring=["accuracy", "f1_macro"], refit="f1_macro", cv=3),
        SVMSearchCV(LSSVMClassifier(), GRID, cv="loo"),
        SVMSearchCV(LogisticRegression(), {"C": GRID["C"]}, return_train_score=True),
        SVMSearchCV(make_pipeline(StandardScaler(), SVC()), {"svc__C": GRID["C"]}),
    ],
)
def test_jobs_give_the_results_of_one_batch(search):
    with joblib.parallel_config(backend="threading"):
        found = clone(search).set_params(n_jobs=2).fit(*SMALL)
    assert_same_search(found, clone(search).fit(*SMALL))


def test_processes_report_failed_fits_once_and_take_folds_from_a_generator(capsys):
    rows = np.arange(150)
    folds = ((rows[rows % 2 != k], rows[rows % 2 == k]) for k in range(2))
    search = SVMSearchCV(SVC(), {"C": [1.0], "gamma": [-1.0, 0.5]}, cv=folds, n_jobs=2, verbose=1)
    with pytest.warns(UserWarning, match="non-finite"):  # noqa: SIM117
        with pytest.warns(FitFailedWarning, match="2 fits failed out of a total of 4"):
            search.fit(*SMALL, sample_weight=np.ones(150))
    assert search.best_params_ == {"C": 1.0, "gamma": 0.5}
    assert "4/4" in capsys.readouterr().err
