"""For the tests of `gpusvm.accel`."""

import subprocess
import sys

from helpers import child_environment

from gpusvm import accel


def places(method=None):
    """Where the session's jobs have run."""
    return {row.where for row in accel.report() if method in (None, row.method)}


def with_and_without(job, device="cpu"):
    """What `job` returns under the accelerator, which must take all of it, and without."""
    accel.uninstall()
    expected = job()
    accel.install(device)
    found = job()
    accel.uninstall()
    assert places() == {device}
    return found, expected


def python(*arguments, folder=None, timeout=300, **variables):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=folder,
        env=child_environment() | variables,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
