"""The benchmarks' own judges, the order and time limits of a GPU run, and the offline command."""

import math
import os
import subprocess
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse
import sklearn.svm
from helpers import ROOT, blobs, require_cuda

if sys.platform != "linux":
    pytest.skip("the benchmarks need Linux", allow_module_level=True)
harness = pytest.importorskip("benchmarks.harness", reason="run python -m pytest from the root")
cases = pytest.importorskip("benchmarks.harness.cases")
optimality = pytest.importorskip("benchmarks.harness.optimality")
report = pytest.importorskip("benchmarks.harness.report")
session = pytest.importorskip("benchmarks.harness.session")
worker = pytest.importorskip("benchmarks.harness.worker")
offline = pytest.importorskip("benchmarks.offline.__main__")


@pytest.mark.parametrize("form", ["SVC", "NuSVC", "SVR", "NuSVR", "OneClassSVM"])
@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("tol", [1e-1, 1e-4])
def test_recomputed_gap_is_where_libsvm_stopped(form, classes, tol):
    X, y = blobs(600, classes)
    model = getattr(sklearn.svm, form)(tol=tol).fit(X, y)

    assert tol / 3 < optimality.kkt_gap(form, model, X, y) < 1.1 * tol


def test_recomputed_gap_of_wide_sparse_rows_equals_that_of_dense_ones():
    X = scipy.sparse.random(80, 1200, density=0.02, format="csr", random_state=0)
    y = np.arange(80) % 3
    model = sklearn.svm.SVC().fit(X, y)

    gaps = [optimality.kkt_gap("SVC", model, rows, y) for rows in (X, X.toarray())]

    assert gaps[0] == pytest.approx(gaps[1], rel=1e-6)


def outcomes(seconds, stopped=(), **options):
    case = harness.Case("fit", "a", print, peers=("fast", "slow"), ceilings=("gemm",), **options)
    return [cases.Outcome(case, name, time, name in stopped) for name, time in seconds.items()]


@pytest.mark.parametrize(
    ("options", "stopped", "verdict"),
    [
        ({"targets": {"peer": 2.5}}, (), "met: 3.00x fast"),
        ({"targets": {"peer": 4}}, (), "MISSED: 3.00x fast"),
        ({"targets": {"peer": 4}}, ("fast",), "undecided: >3.00x fast"),
        ({"targets": {"peer": 2.5}}, ("gpusvm",), "MISSED: stopped"),
        ({"targets": {"peer": 4, "gemm": 0.8}}, (), "MISSED"),
        ({"targets": {"peer": 4, "gemm": 0.8}, "any_target": True}, (), "met"),
    ],
)
def test_targets_are_judged_against_the_fastest_peer(options, stopped, verdict):
    seconds = {"gpusvm": 1.0, "slow": 9.0, "fast": 3.0, "gemm": 0.9}

    assert verdict in "\n".join(report.report([outcomes(seconds, stopped, **options)]))


def test_a_stopped_peer_makes_the_mean_a_lower_bound():
    first = outcomes({"gpusvm": 1.0, "fast": 2.0, "gemm": 0.5})
    second = outcomes({"gpusvm": 1.0, "fast": 8.0}, stopped=("fast",))

    assert list(report.report([first, second]))[-1].endswith("mean >4.00x, least 2.00x")


@pytest.mark.parametrize(
    ("gpu", "cpu", "stopped", "verdicts"),
    [
        (0.3, 2.0, (), ["met", "met"]),
        (0.5, 2.0, (), ["MISSED", "met"]),
        (0.5, 2.0, ("fast",), ["undecided", "met"]),
        (0.1, 1.0, ("fast",), ["met", "met"]),
        (0.55, 0.5, (), ["met"]),
        (0.65, 0.5, (), ["MISSED"]),
    ],
)
def test_a_gpu_must_lead_a_slow_cpu_job_and_never_trail_by_much(gpu, cpu, stopped, verdicts):
    measured = outcomes(
        {"gpusvm": gpu, "fast": cpu}, stopped, targets={"slow peer": 5, "delay": 0.1}
    )

    lines = [line.split() for line in report.report([measured])]

    assert [words[1].rstrip(":") for words in lines if words[0] == "target"] == verdicts


def run_benchmarks(*options, path=None):
    pytest.importorskip("pytest_benchmark")
    command = [sys.executable, "-m", "pytest", "benchmarks", "--device=cuda", *options]
    first = {"PYTHONPATH": os.pathsep.join([str(path), *sys.path])} if path else {}
    return subprocess.run(command, cwd=ROOT, env=os.environ | first, capture_output=True, text=True)


@pytest.mark.slow
def test_a_gpu_run_measures_our_targets_first_and_the_peers_last():
    listed = run_benchmarks("--small", "--collect-only").stdout.splitlines()
    entries = [line for line in listed if "::" in line]
    peers = ("cublas", "torch.compile", "keops", "cuml", "thundersvm", "torch", "gpusvm-cpu")
    is_peer = [entry.endswith(tuple(f"-{peer}]" for peer in peers)) for entry in entries]
    ours = entries[: is_peer.index(True)]
    has_target = [not any(word in e for word in ("_jobs", "_sweep", "_scale")) for e in ours]

    assert is_peer == sorted(is_peer)
    assert has_target == sorted(has_target, reverse=True) and sum(has_target) > 23
    assert sum("users'-fits" in entry for entry in ours) == 32


def test_the_allowances_leave_time_to_start_and_compile_within_150_seconds():
    names = ("gpu_ceilings", "gpu_fit", "gpu_predict", "lssvm")
    modules = [pytest.importorskip(f"benchmarks.bench_{name}") for name in names]
    tests = [test for m in modules for name, test in vars(m).items() if name.startswith("test_")]
    chosen = [case for test in tests for case in test.cases(None) if case.device == "cuda"]

    assert all(case.allowance for case in chosen)
    assert sum(case.allowance for case in chosen) <= 125


@pytest.mark.parametrize("budget", [12.0, 150.0])
def test_cases_that_never_end_leave_the_later_ones_their_share(budget):
    allowances = [2.0, 1.0, 35.0, 10.0]
    chosen = [harness.Case("fit", str(a), print, allowance=a) for a in allowances]
    shares, now = session.Shares(chosen, budget), 1000.0

    for case in chosen:
        end = shares.deadline(case, now)
        assert end - now >= case.allowance * min(budget / sum(allowances), 1) - 1e-9
        assert shares.deadline(case, now + 0.1) == end  # the same for the case's ceilings
        now = end

    assert now == pytest.approx(1000 + budget)


def endless_job(contender, settings):
    return harness.Job(lambda: time.sleep(1e6), lambda _: {"process": os.getpid()})


@pytest.mark.slow
def test_our_process_outlives_a_stopped_job():
    case = harness.Case("fit", "endless", endless_job)
    settings = harness.Settings("cpu", "float64", None, (), ROOT, small=True)
    ours = worker.Worker(interruptible=True)
    try:
        ours.call(300, "setup", case, harness.OURS, settings)
        with pytest.raises(TimeoutError):
            ours.call(0.05, "run", 1)
        # A new process would have no job to check.
        assert ours.call(300, "check")["process"] != os.getpid()
    finally:
        ours.stop()


def test_timed_benchmarks_refuse_a_device_that_is_named_simulated(tmp_path):
    (tmp_path / "cupy.py").write_text(
        "from types import SimpleNamespace as S\n"
        "cuda = S(runtime=S(getDeviceProperties=lambda _: {'name': b'simulated sm_90'}))\n"
    )

    done = run_benchmarks("--collect-only", path=tmp_path)

    assert done.returncode == pytest.ExitCode.USAGE_ERROR and "--small" in done.stderr


@pytest.mark.gpu
def test_timed_benchmarks_start_only_on_a_real_gpu():
    require_cuda()
    simulated = bool({"cudasim", "realcupy"} & set(sys.modules))

    done = run_benchmarks("--collect-only")

    assert done.returncode == (pytest.ExitCode.USAGE_ERROR if simulated else 0), done.stderr


@pytest.mark.parametrize("budget", [570, 1270, 3000])
def test_a_short_offline_run_gives_its_time_to_the_first_stages(budget, tmp_path, monkeypatch):
    stages, given = offline.plan(tmp_path, small=False), {}

    def run(stage, seconds):
        given[stage.name] = min(seconds, 60) if stage.name in offline.ESSENTIAL else seconds
        return [offline.Result(stage.name, "passed", given[stage.name], "")]

    clock = SimpleNamespace(monotonic=lambda: math.fsum(given.values()))
    monkeypatch.setattr(offline, "time", clock)

    results = list(offline.run_stages(stages, SimpleNamespace(run=run), budget))

    assert sum(given.values()) <= budget + 1e-6
    assert list(given)[2:7] == ["selftest", "tests", "sanitizers", "large", "gpu"]
    assert all(given[stage.name] >= stage.seconds for stage in stages[2:6])
    assert [result.name for result in results] == [stage.name for stage in stages]
    assert ("NOT REACHED" in {result.state for result in results}) == (budget == 570)
