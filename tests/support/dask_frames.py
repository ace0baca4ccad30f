"""Dask inputs whose row order is hard to keep. The target is exactly ``a + 2b + 3c``."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from gpusvm import LinearSVR, LSSVMRegressor

pd = pytest.importorskip("pandas")
da = pytest.importorskip("dask.array")
dd = pytest.importorskip("dask.dataframe")

COLUMNS, SLOPES = ["a", "b", "c"], np.array([1.0, 2.0, 3.0])
REGRESSORS = [
    LinearSVR(loss="squared_epsilon_insensitive", C=1e3, tol=1e-8),
    LSSVMRegressor(kernel="linear", C=1e3),
    LSSVMRegressor(kernel="poly", degree=1, n_centers=10, C=1e3),
]


def frame(partitions=6):
    """A third of the rows have no weight and a wrong target, so misplaced weights show too."""
    rows, index = np.random.default_rng(0).normal(size=(1200, 3)), np.arange(1200)
    weight = (index % 3 > 0).astype(float)
    more = {"y": rows @ SLOPES + 50 * (1 - weight), "weight": weight, "key": index % 50}
    return dd.from_pandas(pd.DataFrame(rows, columns=COLUMNS).assign(**more), partitions)


def merged(rows):
    return rows.merge(dd.from_pandas(pd.DataFrame({"key": range(50), "z": 1.0}), 4), on="key")


FRAMES = {
    "merged": lambda: merged(frame()),
    "shuffled": lambda: frame().shuffle("key"),
    "indexed with ties": lambda: frame().set_index("key"),
    "merged and filtered": lambda: (lambda rows: rows[rows.a > -1])(merged(frame())),
}


def split(rows):
    return tuple(rows[columns].to_dask_array() for columns in (COLUMNS, "y", "weight"))


def random_rows():
    """The features and the target side by side, different in every computation."""

    def draw():
        rows = np.random.default_rng().normal(size=(200, 3))
        return np.c_[rows, rows @ SLOPES]

    return da.map_blocks(draw, chunks=((200,) * 4, (4,)), meta=np.empty((0, 0)))


def assert_exact(model):
    assert_allclose(model.predict(np.eye(3)), SLOPES, atol=1e-3)
