"""Whole programs: the command, notebooks and worker processes."""

import multiprocessing
import tempfile
import zipapp
from pathlib import Path

import pytest
from accel_helpers import python

WHO_AM_I = """
import atexit, sys
import __main__
print(__name__, sys.argv, sys.path, globals().get("__file__"), __spec__ and __spec__.name)
print(sorted({"numpy", "sklearn", "multiprocessing"} & set(sys.modules)))
print(vars(__main__) is globals())
atexit.register(lambda: print(sys.modules["__main__"] is __main__))
sys.exit(7)
"""


@pytest.mark.parametrize(
    "program", [["app/__main__.py"], ["app"], ["app.pyz"], ["-m", "app"], ["-c", WHO_AM_I]]
)
def test_a_program_sees_what_it_does_under_python_itself(program, tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/__main__.py").write_text(WHO_AM_I)
    zipapp.create_archive(tmp_path / "app")
    program = [*program, "--device", "x", "--", "-m", "--help"]
    expected = python(*program, folder=tmp_path)
    found = python("-m", "gpusvm.accel", "--device", "cpu", *program, folder=tmp_path)
    assert (found.returncode, found.stdout, found.stderr) == (7, expected.stdout, "")


@pytest.mark.parametrize("code", ["def f():\n    1 / 0\nf()", "def f(:", "raise SystemExit('no')"])
def test_a_failure_reads_as_under_python_itself(code, tmp_path):
    (script := tmp_path / "script.py").write_text(code)
    expected, found = python(script), python("-m", "gpusvm.accel", script)
    assert (found.returncode, found.stderr) == (1, expected.stderr)


@pytest.mark.parametrize(
    "arguments, cause",
    [
        ([], "name a script"),
        (["-m"], "name a script"),
        (["absent.py"], "can't open file 'absent.py'"),
        (["--device=gpu", "-c", ""], "device must be"),
    ],
)
def test_a_wrong_command_line_is_explained(arguments, cause):
    done = python("-m", "gpusvm.accel", *arguments)
    assert done.returncode == 2 and cause in done.stderr


@pytest.mark.slow
def test_small_jobs_import_no_solver_and_larger_ones_no_gpu_library():
    code = """
import sys
import numpy as np
from sklearn.svm import SVC, _base
X = np.random.default_rng(0).normal(size=(2000, 4))
SVC().fit(X[:50], X[:50, 0] > 0).predict(X[:50])
assert "gpusvm.backends" not in sys.modules
SVC().fit(X, X[:, 0] > 0)
assert not {"cupy", "gpusvm.estimators"} & set(sys.modules)
assert type(_base.__loader__) is type(_base.__spec__.loader) is type(np.__loader__)
"""
    done = python("-m", "gpusvm.accel", "--report", "-c", code)
    assert done.returncode == 0, done.stderr
    assert [line.split()[:3] for line in done.stderr.splitlines()[1:]] == [
        ["SVC", "fit", "cpu"],
        ["SVC", "fit", "scikit-learn"],
        ["SVC", "predict", "scikit-learn"],
    ]


FIT = """
import multiprocessing
from joblib import Parallel, delayed

def fit(_=None):
    from sklearn.svm import SVC
    SVC().fit([[0.0], [1.0]], [0, 1])

def in_child(method):
    child = multiprocessing.get_context(method).Process(target=fit)
    child.start()
    child.join()
"""


def counts(script, tmp_path):
    """The calls of `fit` and how many of those were in workers, as the command reports them."""
    (tmp_path / "script.py").write_text(FIT + script)
    command = "-m", "gpusvm.accel", "--device=cpu", "--report", "script.py"
    with tempfile.TemporaryDirectory() as temporary:  # tmp_path is too long for a socket's name
        done = python(*command, folder=tmp_path, TMPDIR=temporary)
        assert done.returncode == 0, done.stderr
        assert not list(Path(temporary).glob("gpusvm*"))
    *_, where, calls, _, _, in_workers = done.stderr.splitlines()[-1].split()
    assert where == "cpu"
    return int(calls), int(in_workers)


@pytest.mark.slow
@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_processes_and_their_children_are_reached_and_counted(method, tmp_path):
    script = f"""
def parent():
    fit()
    in_child({method!r})

if __name__ == "__main__":
    fit()
    context = multiprocessing.get_context({method!r})
    with context.Pool(1) as pool:  # which kills its workers
        pool.map(fit, range(3))
    context.Process(target=parent).start()  # which only the interpreter's exit waits for
"""
    assert counts(script, tmp_path) == (6, 5)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["loky", "multiprocessing", "threading"])
def test_joblibs_workers_are_reached_and_counted(backend, tmp_path):
    script = f"""
if __name__ == "__main__":
    Parallel(2, backend={backend!r})(delayed(fit)() for _ in range(4))
"""
    assert counts(script, tmp_path) == (4, 0 if backend == "threading" else 4)


@pytest.mark.slow
def test_joblibs_kept_workers_follow_install_and_uninstall():
    code = """
import numpy as np
from joblib import Parallel, delayed
from sklearn.svm import SVC
from gpusvm import accel

def by_gpusvm():
    # Only scikit-learn's own solver leaves rows of no weight out of the numbering.
    return SVC().fit([[9.0], [0.0], [1.0]], [0, 0, 1], [0, 1, 1]).support_[0] == 1

def answers():
    return set(Parallel(2)(delayed(by_gpusvm)() for _ in range(6)))

assert answers() == {False}
for _ in range(2):
    accel.install("cpu")
    assert answers() == {True}
    accel.install("auto")
    assert answers() == {False}
    accel.install("cpu")
    assert answers() == {True}
    accel.uninstall()
    assert answers() == {False}
    assert [(row.calls, row.in_workers) for row in accel.report()] == [(12, 12), (6, 6)]
"""
    done = python("-c", code)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_ipython_loads_reloads_and_unloads_it(tmp_path):
    pytest.importorskip("IPython")
    cells = """
from sklearn.svm import SVC
fit = lambda: SVC().fit([[0.0], [1.0]], [0, 1])
%load_ext gpusvm.accel
fit()
%reload_ext gpusvm.accel
fit(), fit()
%unload_ext gpusvm.accel
fit()
import gpusvm.accel
print([row.calls for row in gpusvm.accel.report()])
"""
    (script := tmp_path / "cells.ipy").write_text(cells)
    done = python("-m", "IPython", "--quick", script, IPYTHONDIR=str(tmp_path))
    assert (done.returncode, done.stdout.strip()) == (0, "[2]"), done.stderr
