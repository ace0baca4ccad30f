"""One worker process for each GPU, or two on the only one. Blocks travel between them."""

import os
import threading
from unittest import mock

import numpy as np
import pytest
from helpers import blobs, require_cuda
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

from gpusvm import SVC, LogisticRegression, LSSVMClassifier

da = pytest.importorskip("dask.array")
distributed = pytest.importorskip("distributed")

pytestmark = pytest.mark.gpu

X, y = blobs(240, classes=3)
PATIENCE = 900  # seconds


@pytest.fixture(scope="module")
def client():
    cupy = require_cuda()

    def use(number):
        cupy.cuda.Device(number % cupy.cuda.runtime.getDeviceCount()).use()

    with (
        mock.patch.dict(os.environ),  # a cluster sets thread limits there
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            silence_logs="CRITICAL",
        ) as cluster,
        distributed.Client(cluster) as connected,
    ):
        for number, worker in enumerate(workers(connected)):
            connected.run(use, number, workers=[worker])  # the thread that receives blocks
            connected.submit(use, number, workers=[worker]).result()  # the one that runs tasks
        yield connected


@pytest.fixture(autouse=True)
def no_hang(client):
    """A block that cannot be sent is asked for without end. Closing the client fails the test."""
    timer = threading.Timer(PATIENCE, client.close)
    timer.start()
    yield
    timer.cancel()


def workers(client):
    return sorted(client.scheduler_info()["workers"])


def on_both_gpus(client, convert=None):
    """X, with half of its blocks on each worker's GPU."""
    convert, halves = convert or require_cuda().asarray, []
    for half, worker in zip(np.split(X, 2), workers(client), strict=True):
        for block in np.split(half, 2):
            future = client.submit(convert, block, workers=[worker], pure=False)
            halves.append(da.from_delayed(future, block.shape, meta=require_cuda().empty((0, 0))))
            distributed.wait(future)
    return da.concatenate(halves)


@pytest.mark.parametrize("number", [0, 1])
def test_a_worker_scores_all_blocks_on_its_own_gpu_and_the_results_come_back(client, number):
    cupy, model = require_cuda(), SVC().fit(X, y)
    values = model.decision_function(on_both_gpus(client))
    devices = values.map_blocks(lambda block: np.array([[block.device.id]]), meta=X[:0])
    futures = client.compute([values, devices], workers=[workers(client)[number]])
    found, devices = client.gather(futures)
    assert devices.ravel().tolist() == [number % cupy.cuda.runtime.getDeviceCount()] * 4
    assert isinstance(found, cupy.ndarray)
    assert_allclose(found.get(), model.decision_function(X), atol=1e-9)


def test_host_blocks_pass_through_each_workers_gpu(client):
    model = SVC().fit(X, y)
    expected = model.predict(X)
    assert_array_equal(model.set_params(device="cuda").predict(da.from_array(X, (60, 4))), expected)


@pytest.mark.parametrize(
    "estimator", [LogisticRegression(tol=1e-9), LSSVMClassifier(n_centers=10, tol=1e-9)]
)
def test_a_fit_on_blocks_that_must_travel_equals_the_local_one(client, estimator):
    rows = on_both_gpus(client).rechunk((80, 4))  # the middle block has rows of both workers
    found, local = clone(estimator).fit(rows, y), clone(estimator).fit(X, y)
    assert_allclose(found.decision_function(X), local.decision_function(X), atol=1e-6)


def test_sparse_blocks_travel_too(client):
    if not hasattr(pytest.importorskip("cupyx.scipy.sparse"), "hstack"):
        pytest.skip("Dask needs more of cupyx.scipy.sparse than this CuPy has")

    def sparse(block):
        import cupy
        import cupyx.scipy.sparse

        return cupyx.scipy.sparse.csr_matrix(cupy.asarray(block))

    model = SVC().fit(X, y)
    labels = model.predict(on_both_gpus(client, sparse))
    only_one = client.compute(labels, workers=workers(client)[:1])
    assert_array_equal(only_one.result().get(), model.predict(X))
