"""Checks that the installed gpusvm is whole and works, given the checkout it was built from."""

import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import numpy as np
import sklearn.svm
from gpusvm_native import processor
from sklearn.datasets import dump_svmlight_file, load_digits

import gpusvm
from gpusvm.backends import native

# Prints how many more threads a product starts under each limit.
COUNT_THREADS = """
import numpy, psutil, threadpoolctl
from gpusvm import kernel_matmul
X = numpy.random.default_rng(0).normal(size=(3000, 50))
for limit in (1, 2, None):
    with threadpoolctl.threadpool_limits(limit, user_api="openmp"):
        before = psutil.Process().num_threads()
        kernel_matmul(X, X, X[:, 0])
        print(psutil.Process().num_threads() - before)
"""


def run(*command: object, **variables: str) -> str:
    environment = os.environ | variables
    return subprocess.check_output([*map(str, command)], env=environment, text=True)


def check_files(checkout: Path) -> None:
    package, compiled = Path(gpusvm.__file__).parent, Path(processor.__file__).parent
    assert checkout not in package.parents, f"{package} is the checkout, not an installed copy"
    for path in (checkout / "gpusvm").rglob("*"):
        if "__pycache__" not in path.parts:
            assert (package.parent / path.relative_to(checkout)).exists(), f"the wheel lacks {path}"
    for name in gpusvm.__all__:
        getattr(gpusvm, name)

    # The CUDA backend compiles these at first use, and looks for them beside the compiled modules.
    kernels = checkout / "kernels"
    sources = [*kernels.glob("cuda/*"), *kernels.glob("common/*")]
    assert sources
    for path in sources:
        assert (compiled / path.relative_to(kernels)).read_bytes() == path.read_bytes(), path

    for stub in ("processor.pyi", f"cpu_{native.simd_level()}/kernels.pyi"):
        assert (compiled / stub).exists(), f"the wheel lacks {stub}"
    wanted = processor.simd_levels()
    assert native.usable_levels() == (wanted if "GPUSVM_PORTABLE" in os.environ else wanted[-1:])


def check_command(folder: Path) -> None:
    """Under each instruction set, the command trains and predicts as LIBSVM does."""
    X, y = load_digits(return_X_y=True)
    train, test, model, labels = (folder / name for name in ("train", "test", "model", "labels"))
    dump_svmlight_file(X[:1200], y[:1200], str(train), zero_based=False)
    dump_svmlight_file(X[1200:], y[1200:], str(test), zero_based=False)
    expected = sklearn.svm.SVC(C=10, gamma=0.001).fit(X[:1200], y[:1200]).predict(X[1200:])
    command = Path(sysconfig.get_path("scripts"), "gpusvm")
    for level in native.usable_levels():
        run(command, "train", "-c", 10, "-g", 0.001, train, model, GPUSVM_SIMD=level)
        run(command, "predict", test, model, labels, GPUSVM_SIMD=level)
        assert np.mean(np.loadtxt(labels) == expected) > 0.995, level  # ties may fall either way


def check_threads() -> None:
    started = run(sys.executable, "-c", COUNT_THREADS, OMP_NUM_THREADS="4").split()
    assert started == ["0", "1", "2"], f"limits of 1, 2 and 4 threads started {started} more"


if __name__ == "__main__":
    checkout = Path(sys.argv[1]).resolve()
    check_files(checkout)
    print(run(sys.executable, checkout / "examples" / "quickstart.py"), end="")
    with tempfile.TemporaryDirectory() as folder:
        check_command(Path(folder))
    check_threads()
    print(f"gpusvm is whole, and works under {', '.join(native.usable_levels())}.")
