"""Reads a model in whichever format it has, and writes one in the format named."""

from __future__ import annotations

import importlib
import re
from typing import Any

from ..models.fitted import FittedModel
from . import container, liblinear, libsvm, native
from .files import File, FormatError, reading, suffix_of, writing
from .header import cannot_hold
from .rows import SMALL, foreign_content

FORMATS = ("native", "libsvm", "liblinear", "onnx", "c")
SUFFIXES = {".gpusvm": "native"} | {f".{name}": name for name in FORMATS[1:]}
OPTIONS = {"onnx": ("dtype",), "c": ("dtype", "name")}


def read_model(file: File, small: int = SMALL) -> tuple[FittedModel, str]:
    """The model, and the name of its format. `small` is that of `ParsedRows.to_matrix`."""
    with reading(file) as reader:
        start = reader.peek(1 << 12)
        if start.startswith(container.MAGIC):
            return native.read(reader), "native"
        text = re.sub(rb"#[^\r\n]*", b"", start).decode("utf-8-sig", errors="replace")
        if "solver_type" in text.split():
            return liblinear.read(reader), "liblinear"
        if {"svm_type", "kernel_type"} & {*text.split()}:
            return libsvm.read(reader, small), "libsvm"
    cause = foreign_content(start) or "it has neither svm_type nor solver_type"
    if not start:
        cause = "it is empty"
    elif container.MAGIC[1:-1] in start[:12]:
        cause = "it was cut short, or copied as text"
    elif re.match(r"\s*[-+\d.]+\s+(qid|\d+):", text):
        cause = "it looks like a data file"
    raise FormatError(f"not a gpusvm, LIBSVM or LIBLINEAR model: {cause}", reader.name)


def format_of(file: File) -> str | None:
    """The format that a file's name asks for, if any."""
    return SUFFIXES.get(suffix_of(file))


def write_model(fitted: FittedModel, file: File, format: str, **options: Any) -> None:
    """Options that are None take their defaults."""
    if format not in FORMATS:
        raise ValueError(f"format={format!r} is not one of {', '.join(map(repr, FORMATS))}.")
    options = {key: value for key, value in options.items() if value is not None}
    for key in options.keys() - OPTIONS.get(format, ()):
        raise ValueError(f"The {format} format takes no {key}.")
    if fitted.scalers and format in ("libsvm", "liblinear"):
        steps = ", ".join(f"{step.name!r} ({step.kind})" for step in fitted.scalers)
        way_out = "format='native', 'onnx' or 'c', or save the last step alone"
        raise cannot_hold(format, f"a Pipeline's steps: {steps}", way_out)
    writer = importlib.import_module(f".{format}", __package__)
    with writing(file, text=format not in ("native", "onnx")) as stream:
        writer.write(fitted, stream, **options)
