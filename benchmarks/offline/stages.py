"""Runs the commands of a stage side by side, each with a log, and stops them at a time limit."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

GRACE = 3.0  # seconds for an interrupted command to print what it has


@dataclass(frozen=True)
class Command:
    name: str  # also of its log, in the output folder
    arguments: list[str]
    optional: bool = False  # failing only means that the machine lacks something


@dataclass(frozen=True)
class Stage:
    """Commands that run side by side. They are made from the seconds that the stage may take."""

    name: str
    seconds: float  # what it may take, besides what earlier stages have left
    commands: Callable[[float], list[Command]]


@dataclass(frozen=True)
class Result:
    name: str
    state: str  # "passed", "FAILED", "OUT OF TIME", "NOT REACHED" or "skipped"
    seconds: float
    last_words: str


@dataclass(frozen=True)
class Runner:
    folder: Path
    out: Path
    environment: dict[str, str]

    def run(self, stage: Stage, seconds: float) -> list[Result]:
        commands = stage.commands(seconds - GRACE)
        with ThreadPoolExecutor(len(commands)) as pool:
            return list(pool.map(lambda command: self._run(command, seconds - GRACE), commands))

    def _run(self, command: Command, seconds: float) -> Result:
        program, start = command.arguments[0], time.monotonic()
        path, failed = self.out / f"{command.name}.log", "skipped" if command.optional else "FAILED"
        if not shutil.which(program, path=self.environment["PATH"]):
            return Result(command.name, "skipped", 0.0, f"{program} is not installed")
        with path.open("w", encoding="utf-8") as log:
            print(f"$ {' '.join(command.arguments)}", file=log, flush=True)
            process = subprocess.Popen(
                command.arguments,
                cwd=self.folder,
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                process_group=0,
            )
        try:
            state = failed if process.wait(max(seconds, 0)) else "passed"
        except subprocess.TimeoutExpired:
            state = "OUT OF TIME"
            os.killpg(process.pid, signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(GRACE)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        last_line = path.read_text(encoding="utf-8", errors="replace").strip().splitlines()[-1]
        return Result(command.name, state, time.monotonic() - start, last_line[:100])
