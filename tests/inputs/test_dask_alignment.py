"""Each row of a Dask array meets its own target and weight, or the call says how to get there."""

import gc
import itertools
import threading
import tracemalloc

import numpy as np
import pytest
from dask_frames import COLUMNS, FRAMES, REGRESSORS, assert_exact, frame, merged, random_rows, split
from numpy.testing import assert_allclose
from sklearn.base import clone

from gpusvm import SVR, LogisticRegression, SVMSearchCV

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")
dd = pytest.importorskip("dask.dataframe")

LINEAR = REGRESSORS[0]


@pytest.fixture(autouse=True)
def on_threads(tmp_path):
    with dask.config.set(scheduler="threads", num_workers=4, temporary_directory=str(tmp_path)):
        yield


@pytest.mark.slow
@pytest.mark.parametrize("name", FRAMES)
@pytest.mark.parametrize("estimator", REGRESSORS)
def test_fit_and_score_keep_the_rows_of_a_shuffled_frame_aligned(name, estimator):
    X, y, weight = split(FRAMES[name]())
    model = clone(estimator).fit(X, y, weight)
    assert_exact(model)
    assert model.score(X, y, weight) > 0.9999


def test_targets_may_be_columns_of_the_frame_and_labels_may_be_strings():
    rows = FRAMES["merged"]()
    rows = rows.assign(label=(rows.a > 0).map({True: "yes", False: "no"}, meta=("a", str)))
    X = rows[COLUMNS].to_dask_array(lengths=True)
    model = LogisticRegression(C=1e3).fit(X, rows.label, rows.weight + 1)
    assert model.classes_.tolist() == ["no", "yes"]
    assert model.score(X, rows.label) > 0.99


@pytest.mark.slow
@pytest.mark.parametrize("estimator", REGRESSORS)
def test_unseeded_random_blocks_are_drawn_once_for_all_passes(estimator, tmp_path):
    rows = random_rows()
    for X, y in (rows[:, :3], rows[:, 3]), (rows[:, :3], rows[:, :3] @ np.array([1.0, 2.0, 3.0])):
        model = clone(estimator).fit(X, y)
        assert_exact(model)
        assert model.score(X, y) > 0.9999
    gc.collect()
    assert not list(tmp_path.glob("gpusvm-*"))


def test_targets_in_memory_go_with_a_frame_that_is_sorted():
    ordered = frame().sort_values("a")
    X, y, weight = split(ordered)
    assert_exact(clone(LINEAR).fit(X, y.compute(), weight))


def separately_resampled():
    return split(frame().map_partitions(lambda part: part.sample(frac=1)))


def one_computed_earlier(index, method):
    columns = list(split(FRAMES["merged"]()))
    columns[index] = getattr(columns[index], method)()
    return columns


@pytest.mark.parametrize(
    "make",
    [
        separately_resampled,
        lambda: one_computed_earlier(0, "persist"),
        lambda: one_computed_earlier(1, "persist"),
        lambda: one_computed_earlier(1, "compute"),
        lambda: one_computed_earlier(2, "compute"),
        lambda: (lambda rows: (rows[:, :3], rows[:, 3].compute(), None))(random_rows()),
    ],
)
def test_rows_that_cannot_be_matched_are_refused_with_the_cure(make):
    fitted = clone(LINEAR).fit(np.eye(3), [1.0, 2.0, 3.0])
    for call in clone(LINEAR).fit, fitted.score:
        with pytest.raises(ValueError, match=r"would not match.*persist\(\)"):
            call(*make())


def test_rows_in_memory_are_not_paired_with_shuffled_targets():
    X, y, _ = one_computed_earlier(0, "compute")
    for call in SVR().fit, SVR().fit(X[:9], X[:9, 0]).score:
        with pytest.raises(ValueError, match="would not match"):
            call(X, y)


def test_the_cures_work():
    resampled = frame().map_partitions(lambda part: part.sample(frac=1))
    assert_exact(clone(LINEAR).fit(*split(resampled.persist())))
    rows = resampled[[*COLUMNS, "y", "weight"]].to_dask_array()
    assert_exact(clone(LINEAR).fit(rows[:, :3], rows[:, 3], rows[:, 4]))


def test_shuffles_that_dask_plans_differently_for_x_and_y_are_refused(tmp_path):
    """Reading fewer columns, Dask joins more files into each partition."""
    pytest.importorskip("pyarrow")
    frame(24).to_parquet(tmp_path / "rows")
    X, y, _ = split(merged(dd.read_parquet(tmp_path / "rows")))
    assert X.numblocks[0] != y.numblocks[0]
    with pytest.raises(ValueError, match=r"different numbers of partitions.*persist\(\)"):
        clone(LINEAR).fit(X, y)


def test_a_block_that_changes_in_a_later_pass_stops_the_fit():
    rows, calls = np.random.default_rng(0).normal(size=(300, 3)), itertools.count()

    def drifting(block, block_id):
        return block[::-1] if block_id[0] == 1 and next(calls) > 1 else block

    X = da.from_array(rows, (100, 3)).map_blocks(drifting, meta=rows[:0])
    with pytest.raises(ValueError, match="no longer match y"):
        LogisticRegression().fit(X, rows[:, 0] > 0)


@pytest.mark.slow
@pytest.mark.parametrize("seeded", [True, False])
def test_a_fit_without_a_cluster_holds_few_blocks_at_a_time(seeded):
    def draw(block_id):
        return np.random.default_rng(block_id[0] if seeded else None).normal(size=(1000, 40))

    X = da.map_blocks(draw, chunks=((1000,) * 40, (40,)), meta=np.empty((0, 0)))
    model = LogisticRegression(tol=0.1).fit(da.eye(2), [0, 1])  # imports are not counted
    tracemalloc.start()
    try:
        with dask.config.set(scheduler="sync"):
            model.fit(X, X[:, 0] > 0)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < X.nbytes / 2
    assert_allclose(model.coef_[0, 1:] / model.coef_[0, 0], 0, atol=0.05)


def test_dasks_configuration_is_unchanged_while_a_fit_runs():
    pytest.importorskip("distributed")  # its import adds its defaults
    rows, seen, lock = np.random.default_rng(0).normal(size=(50, 3)), set(), threading.Lock()

    def look(block):
        with lock:
            seen.add(repr(dask.config.config))
        return block

    before = repr(dask.config.config)
    LogisticRegression().fit(da.from_array(rows).map_blocks(look, meta=rows[:0]), rows[:, 0] > 0)
    assert seen == {before}


@pytest.mark.parametrize("scoring", [None, "r2"])
def test_a_search_scores_a_shuffled_frame_in_one_computation(scoring):
    rows = FRAMES["merged"]()
    X, y, _ = split(rows[rows.weight > 0])
    search = SVMSearchCV(LINEAR, {"C": [1e3]}, scoring=scoring).fit(*split_in_memory(frame()))
    assert search.score(X, y) > 0.9999


def split_in_memory(rows):
    rows = rows[rows.weight > 0].compute()
    return rows[COLUMNS].to_numpy(), rows.y.to_numpy()
