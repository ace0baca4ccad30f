"""The ``gpusvm`` command. Each subcommand is a module, imported only when it runs."""

from __future__ import annotations

import atexit
import errno
import gc
import importlib
import io
import os
import sys
import warnings
from collections.abc import Sequence

from .options import Parser, UsageError, warn

COMMANDS = {
    "train": "train a kernel SVM or LS-SVM, as svm-train does",
    "predict": "predict with any model, as svm-predict and LIBLINEAR's predict do",
    "scale": "scale each feature to a range, as svm-scale does",
    "train-linear": "train a linear model, as LIBLINEAR's train does",
    "tune": "search a grid of C and gamma by cross-validation",
    "convert": "write a model in another format",
    "info": "describe a model file",
    "versions": "show versions, the instruction set and any GPU",
    "selftest": "check and time the CPU and every GPU, and print a report",
}


def _run(arguments: list[str]) -> None:
    name = arguments[0] if arguments else ""
    if name in ("-h", "--help", "help"):
        print("usage: gpusvm COMMAND [options] FILE...\n\ncommands:")
        print(*(f"  {name:<14}{summary}" for name, summary in COMMANDS.items()), sep="\n")
        print("\n'gpusvm COMMAND --help' lists a command's options.")
    elif name == "--version":
        from .. import __version__

        print("gpusvm", __version__)
    elif name == "versions":
        if Parser("gpusvm versions", COMMANDS[name]).read(arguments[1:]):
            importlib.import_module("..versions", __name__).show_versions()
    elif name in COMMANDS:
        command = importlib.import_module(f".{name.replace('-', '_')}", __name__)
        parser = Parser(f"gpusvm {name}", COMMANDS[name])
        command.add_options(parser)
        if options := parser.read(arguments[1:]):
            command.run(options)
    else:
        problem = f"unknown command {name!r}" if name else "no command given"
        raise UsageError(f"{problem}; choose from {', '.join(COMMANDS)}")
    sys.stdout.flush()


def _one_line(error: BaseException) -> str:
    if isinstance(error, OSError) and error.filename is not None:
        return f"{error.filename}: {error.strerror}"
    return " ".join(str(error).split()) or type(error).__name__


def _is_closed_pipe(error: BaseException) -> bool:
    """Whether the output's reader has left, as `head` does. Windows reports an invalid argument."""
    is_invalid = isinstance(error, OSError) and error.errno == errno.EINVAL and not error.filename
    return isinstance(error, BrokenPipeError) or (is_invalid and sys.platform == "win32")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status."""
    if arguments is None:
        # Run as a program, collect garbage rarely: it would take a fifth of a short run.
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
        if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
            sys.stdout.reconfigure(errors="backslashreplace")  # Windows' pipes lack most letters
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default", UserWarning)
            warnings.showwarning = lambda message, *_, **__: warn(_one_line(message))
            _run(list(sys.argv[1:] if arguments is None else arguments))
    except KeyboardInterrupt:
        return 130
    except (ValueError, OSError, MemoryError, ImportError, RuntimeError) as error:
        if _is_closed_pipe(error):
            # Keep Python's last flush from failing too.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        print(f"gpusvm: error: {_one_line(error)}", file=sys.stderr)
        return 1
    return 0
