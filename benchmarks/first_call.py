"""Prints the seconds that importing an estimator takes, then those of a first fit and prediction.

CuPy itself has started by then.
"""

import importlib
import sys
import time

import cupy
import numpy as np

rows = np.random.default_rng(0).standard_normal((int(sys.argv[1]), 32), dtype="float32")
X, y = cupy.asarray(rows), cupy.asarray(rows[:, 0] * rows[:, 1] > 0)
(X + X).get()

start = time.perf_counter()
model = importlib.import_module("gpusvm").SVC()
imported = time.perf_counter()
model.fit(X, y).predict(X).get()
print(imported - start, time.perf_counter() - imported)
