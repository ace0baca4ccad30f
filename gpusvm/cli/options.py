"""Reads options spelled as LIBSVM's tools spell them, and holds those that commands share."""

from __future__ import annotations

import argparse
import contextlib
import math
import os
import re
import sys
from collections.abc import Callable, Collection
from typing import Any, NoReturn

Options = argparse.Namespace


class UsageError(ValueError):
    """Options that cannot work."""


def warn(message: str) -> None:
    print(f"WARNING: {message}", file=sys.stderr)


def printer(options: Options, output: str | None = None) -> Callable[[str], None]:
    """Prints progress: nowhere with ``-q``, and to standard error if `output` is "-"."""
    stream = sys.stderr if output == "-" else sys.stdout
    return lambda text: None if options.quiet else print(text, file=stream, flush=True)


def number(wanted: str, allowed: Callable[[float], bool]) -> Callable[[str], float]:
    def read(text: str) -> float:
        with contextlib.suppress(ValueError):
            if allowed(value := float(text)):
                return value
        raise argparse.ArgumentTypeError(f"{text.strip()!r} is not {wanted}")

    return read


def whole(low: int) -> Callable[[str], int]:
    read = number(f"a whole number from {low}", lambda x: x.is_integer() and low <= x < 2**31)
    return lambda text: int(read(text))


def code(codes: Collection[int]) -> Callable[[str], int]:
    read = number(f"one of {', '.join(map(str, codes))}", codes.__contains__)
    return lambda text: int(read(text))


FINITE = number("a finite number", math.isfinite)
POSITIVE = number("a positive number", lambda x: 0 < x < math.inf)
POSITIVE_OR_INF = number("a positive number", lambda x: x > 0)
NON_NEGATIVE = number("a number from 0", lambda x: 0 <= x < math.inf)
FRACTION = number("above 0 and at most 1", lambda x: 0 < x <= 1)
SWITCH = code((0, 1))
OTHER_TABLES = ".npz", ".feather", ".arrow", ".orc", ".h5", ".hdf5", ".xlsx", ".pkl", ".pickle"
DATA_HELP = "LIBSVM text, .npy, Parquet, or a folder of parts; '-' reads standard input"
LABEL_HELP = """the labels in a .npy or Parquet file: a name, or a position such as 0 or -1
(default: a column named label or target)"""


def source(name: str) -> Any:
    return sys.stdin.buffer if name == "-" else name


def sink(name: str) -> Any:
    return sys.stdout.buffer if name == "-" else name


def is_stream(output: str) -> bool:
    """Whether writing may have to wait for a reader."""
    return output == "-" or (os.path.exists(output) and not os.path.isfile(output))


def refuse_overwrite(output: str | None, *inputs: str | None) -> None:
    for name in inputs:
        both_files = output and name and os.path.isfile(output) and os.path.isfile(name)
        if both_files and os.path.samefile(output, name):  # type: ignore[arg-type]
            raise UsageError(f"the output {output} would replace the input {name}; name another")
        if output and name and os.path.isdir(name) and output.endswith((".npy", ".parquet")):
            folder = os.path.join(os.path.realpath(name), "")
            if os.path.realpath(output).startswith(folder):
                raise UsageError(f"the output {output} would become a part of the input {name}")


def refuse_column_options(options: Options) -> None:
    for name in "label", "label_file", "columns", "drop", "keep":
        if vars(options).get(name) is not None:
            flag = name.replace("_", "-")
            raise UsageError(f"--{flag} is for .npy and Parquet data, but this is LIBSVM text")


def check_output_kind(options: Options) -> None:
    from ..formats.data_files import kind_of_name

    if options.output_file.lower().endswith(OTHER_TABLES):
        raise UsageError(
            f"cannot write {options.output_file}: name it .npy or .parquet, or as text"
        )
    if options.keep and kind_of_name(options.output_file) != "parquet":
        raise UsageError("--keep needs an output file whose name ends in .parquet")


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, description: str) -> None:
        # -h is LIBSVM's switch for shrinking.
        super().__init__(
            prog,
            description=description,
            add_help=False,
            allow_abbrev=False,
            formatter_class=argparse.RawTextHelpFormatter,
        )
        self.add_argument("--help", action="store_true", help="show this message")
        self._conditional: list[tuple[str, str, Any, Any, Callable[[Options], bool]]] = []

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see '{self.prog} --help'")

    def option(
        self,
        flag: str,
        name: str,
        read: Any,
        default: Any,
        text: str,
        used: Callable[[Options], bool] | None = None,
        /,
        **more: Any,
    ) -> None:
        """If ``used(options)`` is false, any value is accepted and replaced by the default."""
        if used:
            self._conditional.append((flag, name, read, default, used))
            read = None
        if default is not None:
            first, newline, rest = text.partition("\n")
            text = f"{first} (default {default}){newline}{rest}"
        more.setdefault("metavar", name)
        self.add_argument(flag, dest=name, type=read, default=default, help=text, **more)

    def switch(self, flag: str, name: str, text: str) -> None:
        self.add_argument(flag, dest=name, action="store_true", help=text)

    def add_common(self) -> None:
        self.switch("-q", "quiet", "quiet mode")
        self.option("--device", "device", str, "cpu", "cpu, cuda or cuda:N")

    def add_numbering(self, owner: str) -> None:
        group = self.add_mutually_exclusive_group()
        for flag, first in ("--zero-based", 0), ("--one-based", 1):
            text = f"the data's index {first} is the first feature of the {owner}"
            const: dict[str, Any] = {"action": "store_const", "const": first}
            group.add_argument(flag, dest="first_index", help=text, **const)

    def add_columns(self, can_keep: bool = False) -> None:
        """The options for .npy and Parquet files."""
        self.option("--label", "label", str.strip, None, LABEL_HELP, metavar="column")
        text = "a .npy or Parquet file with a label for each row"
        self.option("--label-file", "label_file", str, None, text, metavar="file")
        self._add_list("--columns", "columns", "the features, in order: a,b,c or 1:9")
        self._add_list("--drop", "drop", "columns that are not features")
        if can_keep:
            self._add_list("--keep", "keep", "columns to copy to a Parquet output, such as an id")

    def _add_list(self, flag: str, name: str, text: str) -> None:
        self.option(flag, name, str.strip, None, text, metavar="columns", action="append")

    def add_training(self) -> None:
        text = "written as -wi, such as -w1 2 -w-1 0.5: multiply C for the class labelled i"
        pair = {"nargs": 2, "action": "append", "metavar": ("i", "weight")}
        self.option("-w", "weights", str, None, f"{text}\n(a string label: -w spam 2)", **pair)
        self.option("-v", "folds", whole(2), None, "cross-validate, and write no model")
        self.option("--seed", "seed", whole(0), 0, "seed of the folds and of any shuffling")
        self.add_columns()
        self.add_common()
        self.add_argument("training_set_file", help=DATA_HELP)

    def add_model_output(self, formats: tuple[str, ...]) -> None:
        """The first of `formats` is for text data, if the model file's suffix names none."""
        self.set_defaults(text_format=formats[0])
        text = f"one of {', '.join(formats)}\n(default: by the suffix; or else {formats[0]}, "
        text += "but native for .npy and Parquet data)"
        self.option("--format", "format", str, None, text, choices=formats)
        self.add_argument("model_file", nargs="?", help="default: the data's name and .model, here")

    def read(self, arguments: list[str]) -> Options | None:
        """The options, or None once help has been shown."""
        if "--help" in arguments or arguments == ["-h"]:
            self.print_help()
            return None
        spelled = []
        for argument in arguments:
            if weight := re.fullmatch(r"-w([-+]?[\d.]+)", argument):
                spelled += ["-w", f" {weight[1]}"]
            else:
                # A leading space keeps argparse from taking -1e-3 or -5,15,2 for a flag.
                spelled.append(f" {argument}" if re.match(r"-[\d.]", argument) else argument)
        options = self.parse_intermixed_args(spelled)
        for flag, name, read, default, used in self._conditional:
            given = getattr(options, name)
            try:
                value = read(given) if used(options) and given != default else default
                setattr(options, name, value)
            except argparse.ArgumentTypeError as error:
                self.error(f"argument {flag}: {error}")
        try:
            for pair in vars(options).get("weights") or ():
                pair[:] = pair[0].strip(), FINITE(pair[1])
        except argparse.ArgumentTypeError as error:
            self.error(f"argument -w: {error}")
        if "text_format" in options and not options.format:
            from ..formats.models import format_of  # here, so that the overview needs no NumPy

            options.format = format_of(options.model_file or "")
        return options


def refuse_data_name(model_file: str) -> None:
    """In ``train X.npy y.npy``, the model would replace the labels."""
    from ..formats.data_files import kind_of_name

    if kind_of_name(model_file):
        cure = "name the model otherwise, and give a file of labels with --label-file"
        raise UsageError(f"the model would be written to {model_file}, a data file's name; {cure}")


def model_path(options: Options) -> Any:
    """Where a training command writes its model."""
    data = options.training_set_file
    if data == "-" and not options.model_file:
        raise UsageError("name a model file when the data comes from standard input")
    path = options.model_file or f"{os.path.basename(os.path.abspath(data))}.model"
    refuse_overwrite(path, data, options.label_file)
    refuse_data_name(path)
    if not os.path.isdir(os.path.dirname(path) or "."):
        raise UsageError(f"cannot write {path}: its folder does not exist")
    if path != "-" and os.path.isdir(path):
        raise UsageError(f"cannot write {path}: it is a folder")
    return sink(path)
