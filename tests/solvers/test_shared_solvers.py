"""The conjugate gradients and pivoted Cholesky that the solver families share."""

import numpy as np
import pytest
from helpers import kernel_oracle, to_host
from numpy.testing import assert_allclose

from gpusvm.solvers.conjugate_gradients import conjugate_gradients
from gpusvm.solvers.pivoted_cholesky import GreedyCholesky


def solve_rows(A, B, accuracy, max_steps):
    return conjugate_gradients(
        lambda V: np.einsum("kij,kj->ki", A, V),
        lambda R: R / np.abs(np.einsum("kii->ki", A)),
        B,
        lambda U, V: (U * V).sum(axis=1),
        lambda values: values[:, None],
        accuracy=accuracy,
        max_steps=max_steps,
    )


def test_each_system_of_a_batch_stops_at_its_own_accuracy():
    rng = np.random.default_rng(0)
    roots, B = rng.normal(size=(4, 20, 40)), rng.normal(size=(4, 20))
    A = roots @ roots.mT
    B[2], A[3] = 0, -A[3]

    X, steps = solve_rows(A, B, np.array([1e-12, 0.1, 1e-12, 1e-12]), 100)

    errors = np.linalg.norm(np.einsum("kij,kj->ki", A, X) - B, axis=1)
    assert errors[0] < 1e-10 and 1e-3 < errors[1] < 0.2 * np.linalg.norm(B[1])
    assert not X[2:].any() and steps < 30
    assert solve_rows(A, B, 1e-12, 3)[1] == 3
    assert solve_rows(A, 0 * B, 1e-12, 3)[1] == 0


def greedy(K, backend, **options):
    def entries(rows, columns):
        return backend.asarray(np.array(K[rows][:, columns], order="C"))

    return GreedyCholesky(entries, K.diagonal(), backend, pool=32, **options)


@pytest.mark.parametrize(
    ("kernel", "features", "rank"), [("linear", 7, 7), ("rbf", 1, None), ("rbf", 9, 100)]
)
def test_a_complete_factor_gives_the_matrix_back(backend, kernel, features, rank):
    X = np.tile(np.random.default_rng(0).normal(size=(100, features)), (2, 1))
    K = kernel_oracle(X, X, kernel, gamma=0.5)

    cholesky = greedy(K, backend)
    cholesky.grow(len(K))

    F = to_host(cholesky.factor)
    assert_allclose(F.T @ F, K, atol=1e-12 * K.max(), rtol=0)
    assert cholesky.rank == len(set(np.array(cholesky.pivots) % 100))
    assert cholesky.rank == rank if rank else cholesky.rank < 40


def test_targets_draw_the_pivots_to_the_rows_that_explain_them(backend):
    X = np.random.default_rng(0).normal(size=(150, 20))
    K = kernel_oracle(X, X, "rbf", gamma=0.2)

    cholesky = greedy(K, backend, targets=K[:, [5, 77, 140]] @ [[1.0], [-2], [3]])
    cholesky.grow(len(K))

    assert cholesky.pivots == [140, 77, 5]
