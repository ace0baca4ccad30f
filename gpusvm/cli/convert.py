"""``gpusvm convert``."""

from __future__ import annotations

from ..formats.models import FORMATS, SUFFIXES, format_of, read_model, write_model
from ..models.fitted import with_n_features
from .options import (
    Options,
    Parser,
    UsageError,
    refuse_data_name,
    refuse_overwrite,
    sink,
    source,
    whole,
)


def add_options(parser: Parser) -> None:
    text = f"one of {', '.join(FORMATS)}\n(default: by the suffix, {', '.join(SUFFIXES)})"
    parser.option("--format", "format", str, None, text, choices=FORMATS)
    text = "onnx and c: float32 or float64, for rows and scores\n"
    text += "(default: for onnx that of the training rows, for c float64)"
    parser.option("--dtype", "dtype", str, None, text, choices=("float32", "float64"))
    parser.option("--name", "name", str, None, "c: prefix of the public names (default model)")
    text = "the width of rows, which LIBSVM and LIBLINEAR models do not state"
    parser.option("--features", "features", whole(1), None, text)
    parser.add_argument("model_file", help="native, LIBSVM or LIBLINEAR")
    parser.add_argument("output_file", help="'-' writes standard output")


def run(options: Options) -> None:
    format_name = options.format or format_of(options.output_file)
    if not format_name:
        raise UsageError(f"add --format and one of {', '.join(FORMATS)}")
    refuse_overwrite(options.output_file, options.model_file)
    refuse_data_name(options.output_file)
    fitted, _ = read_model(source(options.model_file))
    if options.features:
        fitted = with_n_features(fitted, options.features)
    extras = {"dtype": options.dtype, "name": options.name}
    write_model(fitted, sink(options.output_file), format_name, **extras)
