"""``python -m gpusvm.accel``: runs a program as ``python`` would, with the accelerator on."""

from __future__ import annotations

import argparse
import atexit
import builtins
import os
import pkgutil
import runpy
import sys
from importlib.machinery import SourceFileLoader
from types import ModuleType

from . import install, report


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m gpusvm.accel",
        usage="%(prog)s [--device DEVICE] [--report] (SCRIPT | -m MODULE | -c CODE) [ARGS ...]",
        description="Run a Python program with gpusvm's solvers inside sklearn.svm.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--device",
        default="auto",
        help="auto (the default) chooses by each job's size; cpu, cuda or cuda:N takes every job",
    )
    parser.add_argument(
        "--report", action="store_true", help="at exit, print what ran where to standard error"
    )
    return parser


def _split(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Our options, and the program with its own, which may have the same names."""
    for at, argument in enumerate(arguments):
        if argument == "--":
            return arguments[:at], arguments[at + 1 :]
        is_value = arguments[at - 1 : at] == ["--device"]
        if argument in ("-m", "-c") or not (is_value or argument.startswith("-")):
            return arguments[:at], arguments[at:]
    return arguments, []


def _run(first: str, *rest: str) -> None:
    """`runpy`'s public functions would take ``__main__`` away before threads and pools are done."""
    main = sys.modules["__main__"] = ModuleType("__main__")
    names, run_as_main = vars(main), runpy._run_module_as_main  # type: ignore[attr-defined]
    names["__builtins__"] = builtins
    own_entry = slice(0, 0 if sys.flags.safe_path else 1)  # the folder that `python -m` put first
    sys.argv[:] = [first, *rest[first in ("-m", "-c") :]]
    if first == "-m":
        run_as_main(rest[0])
    elif first == "-c":
        sys.path[own_entry] = [""][own_entry]
        exec(compile(rest[0], "<string>", "exec", dont_inherit=True), names)
    elif pkgutil.get_importer(path := os.path.abspath(first)):  # a folder or an archive
        sys.path[own_entry] = [path]
        run_as_main("__main__", alter_argv=False)
    else:
        sys.path[own_entry] = [os.path.dirname(os.path.realpath(path))][own_entry]
        loader = SourceFileLoader("__main__", path)
        names.update(__file__=path, __cached__=None, __loader__=loader)
        exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), names)


def _print_report_at_exit() -> None:
    if os.getpid() == _PID:  # a forked child inherits this call
        print(report(), file=sys.stderr)


def main() -> None:
    parser = _parser()
    own, program = _split(sys.argv[1:])
    options = parser.parse_args(own)
    if program in ([], ["-m"], ["-c"]):
        parser.error("name a script, -m MODULE or -c CODE")
    if program[0] not in ("-m", "-c") and not os.path.exists(program[0]):
        parser.error(f"can't open file {program[0]!r}: no such file or directory")
    try:
        install(options.device)
    except (ValueError, RuntimeError) as error:
        parser.error(str(error))
    if options.report:
        atexit.register(_print_report_at_exit)
    try:
        _run(*program)
    except Exception as error:
        trace = error.__traceback__
        while trace and trace.tb_frame.f_globals is globals():  # begin at the program's own code
            trace = trace.tb_next
        sys.excepthook(type(error), error.with_traceback(trace), trace)
        sys.exit(1)


_PID = os.getpid()

if __name__ == "__main__":
    main()
