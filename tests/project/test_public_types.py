"""The public names load lazily, and editors and type checkers still see them."""

import re
import subprocess
import sys

import pytest
from helpers import ROOT

import gpusvm


@pytest.mark.slow
def test_a_type_checker_sees_every_name_and_parameter(tmp_path):
    pytest.importorskip("mypy")
    lines = [
        "import gpusvm",
        "gpusvm.SVC(Cee=1)",
        "gpusvm.Svc",
        "gpusvm.SVC(C=1).fit(0, 0).predict",
    ]
    lines += [f"reveal_type(gpusvm.{name})" for name in [*gpusvm.__all__, "plot"]]
    (tmp_path / "use.py").write_text("\n".join(lines))
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", tmp_path / "use.py"]
    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    assert re.findall(r"use.py:(\d+): error", report) == ["2", "3"]
    revealed = re.findall(r'Revealed type is "(.*)"', report)
    assert len(revealed) == len(gpusvm.__all__) + 1 and "Any" not in revealed


def test_plot_is_an_attribute():
    pytest.importorskip("matplotlib")
    subprocess.run(
        [sys.executable, "-c", "import gpusvm; gpusvm.plot.__all__"], check=True, cwd=ROOT
    )
