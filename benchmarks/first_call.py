"""Prints the seconds from importing gpusvm to a first prediction, once CuPy itself has started."""

import importlib
import sys
import time

import cupy
import numpy as np

rows = np.random.default_rng(0).standard_normal((int(sys.argv[1]), 32), dtype="float32")
X, y = cupy.asarray(rows), cupy.asarray(rows[:, 0] * rows[:, 1] > 0)
(X + X).get()

start = time.perf_counter()
importlib.import_module("gpusvm").SVC().fit(X, y).predict(X).get()
print(time.perf_counter() - start)
