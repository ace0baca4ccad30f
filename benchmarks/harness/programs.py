"""Jobs that are whole processes, from start to exit."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Callable

from .. import ROOT


def program(*line: str | os.PathLike) -> Callable[[], str]:
    """A function that runs the program and returns what it printed."""

    def run() -> str:
        done = subprocess.run(line, cwd=ROOT, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"{line[0]} ended with status {done.returncode}: {done.stderr}")
        return done.stdout

    return run


def python(*arguments: str | os.PathLike) -> Callable[[], str]:
    return program(sys.executable, *arguments)
