"""One fused RBF product at each benchmarked width: something short to run under a profiler."""

import sys

import cupy

import gpusvm

n_rows, n_vectors = (150, 100) if "--small" in sys.argv else (65_536, 16_384)
random = cupy.random.default_rng(0)
for n_features in (32, 128, 784):
    shapes = (n_rows, n_features), (n_vectors, n_features), (n_vectors, 1)
    X, Y, V = (random.standard_normal(shape, dtype="float32") for shape in shapes)
    gpusvm.kernel_matmul(X, Y, V, gamma=1 / n_features).get()
