"""``gpusvm selftest``."""

from __future__ import annotations

import re
import time

import numpy as np

from .. import selftest
from ..versions import describe_versions
from .options import Options, Parser

LAST_START = 45.0  # seconds into the run after which no timed job starts, to end within a minute


def add_options(parser: Parser) -> None:
    parser.switch("--no-timing", "no_timing", "only check, and leave out the large, timed jobs")


def run(options: Options) -> None:
    start, versions = time.monotonic(), describe_versions()
    gpus = re.findall(r"(?m)^ *(cuda:\d+):", versions)
    devices, failures = ["cpu", *gpus], list[str]()
    print(versions)
    if not gpus:
        print(f"\nNo GPU was used. {selftest.why_no_gpu()}")

    _print_row("\nLargest error against float64", "allowed", devices)
    for job in selftest.checks():
        _print_row(job.name, f"{job.tolerance:.0e}", _results(job, devices, failures))
    if not options.no_timing:
        _print_row("\nTime from NumPy arrays, and speed-up", "", devices)
        for job in selftest.timed_jobs():
            if time.monotonic() - start > LAST_START:
                print("The remaining jobs were left out for time. A second run compiles less.")
                break
            _print_row(job.name, "", _results(job, devices, failures))

    print("", *failures, sep="\n")
    summary = f"on {', '.join(devices)} in {time.monotonic() - start:.0f} s"
    if failures:
        raise RuntimeError(f"the self-test had {len(failures)} failures {summary}")
    print(f"Passed {summary}.")


def _results(job: selftest.Task, devices: list[str], failures: list[str]) -> list[str]:
    """A cell for each device: the error of a check, or the time of a job with no given answer."""
    expected, cells, times = job.expected, [], []
    for device in devices:
        try:
            if job.expected is None and device != "cpu":
                job.compute(device)  # compiles its kernels
            began = time.perf_counter()
            values = job.compute(device)
            times.append(time.perf_counter() - began)
            expected = values if expected is None else expected
            error = np.abs(values - expected).max() if values.shape == expected.shape else np.inf
            if not error <= job.tolerance:
                raise ArithmeticError(f"off by {error:.2e}, where {job.tolerance:.2e} is allowed")
        except Exception as problem:  # one fault must not hide the other results
            failures.append(f"{job.name} on {device}: {' '.join(repr(problem).split())[:300]}")
            cells.append("FAILED")
        else:
            timing = f"{times[-1] * 1e3:.0f} ms" + f", {times[0] / times[-1]:.1f}x" * bool(cells)
            cells.append(timing if job.expected is None else f"{error:.0e}")
    return cells


def _print_row(name: str, tolerance: str, cells: list[str]) -> None:
    width = 44 + name.count("\n")
    print(f"{name:{width}}{tolerance:>7}", *(f"{cell:>14}" for cell in cells), flush=True)
