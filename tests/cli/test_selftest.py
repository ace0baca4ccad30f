"""``gpusvm selftest`` passes a sound installation, and fails one that computes wrongly."""

import functools
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import require_cuda

import gpusvm
from gpusvm import selftest
from gpusvm.cli import main
from gpusvm.cli import selftest as command

ESTIMATORS = [name for name in gpusvm.__all__ if hasattr(getattr(gpusvm, name), "fit")]
KERNELS = ["rbf", "linear", "poly", "sigmoid", "laplacian", "chi2"]


@pytest.fixture
def run(capsys, monkeypatch):
    """The command's exit status and report, with small timed jobs and no time limit."""
    monkeypatch.setattr(selftest, "timed_jobs", functools.partial(selftest.timed_jobs, 200))
    monkeypatch.setattr(command, "LAST_START", np.inf)
    return lambda *options: (main(["selftest", *options]), capsys.readouterr().out)


@pytest.fixture
def no_cupy(monkeypatch):
    def find_spec(name, *_):
        if name == "cupy":
            raise ModuleNotFoundError("No module named 'cupy'", name=name)

    monkeypatch.delitem(sys.modules, "cupy", raising=False)
    monkeypatch.setattr(sys, "meta_path", [SimpleNamespace(find_spec=find_spec), *sys.meta_path])


@pytest.fixture
def only(monkeypatch, no_cupy):
    """Keeps the checks whose names start so."""

    def only(start):
        jobs = [job for job in all_checks() if job.name.startswith(start)]
        monkeypatch.setattr(selftest, "checks", lambda: jobs)

    return only


all_checks = functools.cache(lambda checks=selftest.checks: list(checks()))


def failed_rows(report):
    return [line for line in report.splitlines() if "FAILED" in line]


def test_without_a_gpu_it_checks_and_times_the_cpu_and_says_why(run, no_cupy):
    status, report = run()

    assert status == 0 and "Passed on cpu in" in report
    assert f"numpy: {np.__version__}" in report
    assert "CuPy" in report.partition("No GPU was used.")[2].splitlines()[0]
    assert all(f"\n{name}" in report for name in ESTIMATORS + KERNELS)
    assert report.count(" ms") >= 5 and len(report.splitlines()) < 60


@pytest.mark.parametrize("fault", [0.02, np.nan])
@pytest.mark.parametrize("kernel", KERNELS)
def test_a_planted_wrong_kernel_fails_it(run, only, monkeypatch, kernel, fault):
    only(tuple(KERNELS))
    right = gpusvm.kernel_matmul

    def wrong(X, Y, V, **options):
        values = right(X, Y, V, **options)
        values[-1] += fault if options["kernel"] == kernel else 0
        return values

    monkeypatch.setattr(gpusvm, "kernel_matmul", wrong)
    status, report = run("--no-timing")

    assert status == 1 and "Passed" not in report
    assert {row.split()[0] for row in failed_rows(report)} == {kernel}


@pytest.mark.parametrize("name", ESTIMATORS)
def test_a_planted_wrong_fit_fails_it(run, only, monkeypatch, name):
    only(name)
    estimator = getattr(gpusvm, name)
    right = estimator.fit
    monkeypatch.setattr(estimator, "fit", lambda self, X, y: right(self, X[40:], y[40:]))

    status, report = run("--no-timing")

    assert status == 1 and f"\n{name}" in report and "off by" in report


def test_a_device_that_raises_fails_it_and_hides_no_other_result(run, only, monkeypatch):
    only("SVR")
    monkeypatch.setattr(command, "describe_versions", lambda: "cuda:0: a GPU that CuPy lost")

    status, report = run("--no-timing")

    [row] = failed_rows(report)
    assert status == 1 and float(row.split()[-2]) < selftest.SOLVED
    assert "SVR on cuda:0" in report and "CuPy" in report


def test_a_timed_job_that_differs_from_the_cpu_fails_it(run, monkeypatch):
    job = selftest.Task("big", lambda device: np.array([0.0, device != "cpu"]), 0.5)
    monkeypatch.setattr(selftest, "checks", list)
    monkeypatch.setattr(selftest, "timed_jobs", lambda: [job])
    monkeypatch.setattr(command, "describe_versions", lambda: "cuda:0: a GPU")

    status, report = run()

    assert status == 1 and "big on cuda:0" in report and "big on cpu" not in report


def test_timed_jobs_are_left_out_when_the_minute_is_nearly_over(run, only, monkeypatch):
    only("SVR")
    monkeypatch.setattr(command, "LAST_START", 0.0)

    status, report = run()

    assert status == 0 and "left out for time" in report and " ms" not in report


@pytest.mark.gpu
def test_every_gpu_passes(run):
    count = require_cuda().cuda.runtime.getDeviceCount()

    status, report = run()

    assert status == 0, report
    assert f"Passed on cpu, {', '.join(f'cuda:{i}' for i in range(count))} in" in report


@pytest.mark.gpu
def test_the_checks_compile_little_enough_for_a_cold_run_of_a_minute():
    """NVRTC takes about 0.2 s for an average one."""
    if "realcupy" not in sys.modules:
        pytest.skip("needs realcupy, which counts compilations")
    code = (
        "import realcupy, gpusvm.cli\n"
        "with realcupy.count() as counted:\n"
        "    assert gpusvm.cli.main(['selftest', '--no-timing']) == 0\n"
        "print(counted.compilations)"
    )

    printed = subprocess.check_output([sys.executable, "-c", code], text=True)

    assert int(printed.split()[-1]) <= 160
