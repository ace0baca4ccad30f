"""The suite starts in parallel whichever release of pytest-benchmark is installed."""

import subprocess
import sys

import pytest
from helpers import ROOT

# What pytest-benchmark does under -n, before any test, in releases up to 5.2.
PLUGIN = """
import warnings, pytest

def pytest_configure(config):
    config.issue_config_time_warning(pytest.PytestWarning("Benchmarks are disabled"), 1)
"""


def test_a_warning_from_the_benchmark_plugin_cannot_abort_a_parallel_run(tmp_path):
    pytest.importorskip("xdist")
    record = tmp_path / "warning_plugin-1.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: warning_plugin\nVersion: 1\n")
    (record / "entry_points.txt").write_text("[pytest11]\nbenchmark = warning_plugin\n")
    (tmp_path / "warning_plugin.py").write_text(PLUGIN)
    (tmp_path / "test_one.py").write_text("def test_one():\n    assert True\n")
    command = [sys.executable, "-m", "pytest", "-n1", "-p", "no:cacheprovider", "test_one.py"]
    command += ["-c", ROOT / "pyproject.toml"]

    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert done.returncode == 0 and "1 passed" in done.stdout, done.stdout + done.stderr
