"""How much an LS-SVM's first fit and prediction compile on the real CuPy, beside SVC's."""

import subprocess
import sys

import pytest

FIRST_CALL = """
import sys, realcupy, cupy, numpy as np, gpusvm
y = np.arange(420) % 7
X = cupy.asarray(np.random.default_rng(0).normal(size=(420, 12)) + 1.5 * np.eye(7, 12)[y])
with realcupy.count() as counted:
    getattr(gpusvm, sys.argv[1])().fit(X, y).predict(X)
print(counted.compilations)
"""


def compilations(name):
    """In a new process, since each kernel is compiled only once in one."""
    return int(subprocess.check_output([sys.executable, "-c", FIRST_CALL, name]))


@pytest.mark.gpu
def test_the_first_call_compiles_at_most_two_and_a_half_times_as_many_kernels_as_svcs():
    if "realcupy" not in sys.modules:
        pytest.skip("needs realcupy, which counts compilations")
    limit = 2.5 * compilations("SVC")
    assert compilations("LSSVMClassifier") <= limit and compilations("LSSVMRegressor") <= limit
