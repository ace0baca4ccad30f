"""The part of cuDF's public interface that gpusvm uses, over pandas and CuPy.

It follows cuDF's API reference and its `Frame` class: `to_cupy` gives a column-major copy, nothing
converts to NumPy implicitly, and `columns` is a pandas index. No test has run on cuDF itself.
"""

import numpy as np
import pandas as pd
from helpers import require_cuda


class _Positions:
    def __init__(self, select):
        self._select = select

    def __getitem__(self, key):
        return self._select(*key) if isinstance(key, tuple) else self._select(key)


class _Table:
    def __array__(self, *args, **options):
        raise TypeError("cuDF does not convert to NumPy implicitly")

    def __iter__(self):
        raise TypeError("cuDF does not iterate over values")

    def __len__(self):
        return self.shape[0]

    @property
    def iloc(self):
        return _Positions(self._select)

    def head(self, n=5):
        return self.iloc[:n]


class Series(_Table):
    """Made from pandas, whose missing values become nulls."""

    ndim = 1

    def __init__(self, values, name=None):
        self._host = pd.Series(values, name=name)
        self.name, self.dtype, self.shape = self._host.name, self._host.dtype, self._host.shape
        self.has_nulls = bool(self._host.isna().any())

    def _select(self, rows):
        return Series(self._host.iloc[rows])

    def to_pandas(self):
        return self._host.copy()

    def to_cupy(self, dtype=None, copy=False, na_value=None):
        assert not self.has_nulls
        return require_cuda().asarray(self._host.to_numpy(dtype))


class DataFrame(_Table):
    ndim = 2
    rows_downloaded = 0
    most_rows_converted = 0

    def __init__(self, data, columns=None):
        self._host = pd.DataFrame(data, columns=columns)
        self.columns, self.shape = self._host.columns, self._host.shape

    def _select(self, rows, columns=slice(None)):
        return DataFrame(self._host.iloc[rows, columns])

    def items(self):
        return ((name, Series(column)) for name, column in self._host.items())

    def to_pandas(self):
        DataFrame.rows_downloaded += len(self)
        return self._host.copy()

    def to_cupy(self, dtype=None, copy=False, na_value=None):
        assert not self._host.isna().any(axis=None)
        DataFrame.most_rows_converted = max(DataFrame.most_rows_converted, len(self))
        return require_cuda().asarray(np.asfortranarray(self._host.to_numpy(dtype)))
