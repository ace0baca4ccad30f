"""A model as one C99 file: its constants, followed by predict.c."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from importlib import resources
from typing import Any

import numpy as np

from ..models.approximate import TableModel
from ..models.fitted import FittedModel
from ..models.probability import MOST_ODDS, N_DENSITY_MARKS, density_levels
from ..models.steps import Scaling
from .export import checked_dtype, export_labels, terms_of
from .rows import ParsedRows

OPENING = """\
/* A {estimator} written by gpusvm. C99; it needs the maths library and no heap.
 *
 *   int {name}_predict(const {real} *x, {real} *scores, {real} *probabilities);
 *
 * x holds {name}_n_features values. scores receives {name}_n_scores values and probabilities
 * {name}_n_probabilities; either may be NULL. The result is an index into {name}_labels, or 0 for a
 * regressor, whose prediction is in scores. A multilabel model returns how many labels apply: those
 * with a positive score. The result is -1, and nothing is written, if the model does not cover x,
 * as when a value is not finite. Threads may call it at once.
 */
#include <math.h>

"""
PER_LINE = 6
# Up to this many features, a scaled copy of the row goes on the stack: 32 KB of doubles. A wider
# row has each feature scaled whenever it is read.
MAX_COPIED_FEATURES = 4096
# Dense vectors are stored in blocks of up to this many. See `sum_of_shares` in predict.c.
MAX_BLOCK = 32
SYMBOLS = {"subtract": "-", "divide": "/", "multiply": "*", "add": "+"}


def _string(text: str) -> str:
    """A literal in which anything but letters and digits is an octal escape of its UTF-8."""
    if "\0" in text:
        raise ValueError(f"The c format cannot hold {text!r}: a C string ends at its first NUL.")
    escaped = re.sub(rb"[^\w .-]", lambda byte: b"\\%03o" % byte[0][0], text.encode())
    return f'"{escaped.decode()}"'


def _listing(declaration: str, items: Iterable[str]) -> bytes:
    return (f"{declaration}[] = {{\n" + "".join(f"{item},\n" for item in items) + "};\n").encode()


def _array(name: str, array: np.ndarray) -> Iterator[bytes]:
    """A constant in the smallest type that holds it exactly. C has no empty arrays."""
    flat = np.ravel(array) if array.size else np.zeros(1, array.dtype)
    if flat.dtype.kind == "i":
        kind = "short" if flat.max() < 2**15 else "long"
    else:
        with np.errstate(over="ignore"):
            kind = "float" if (flat.astype(np.float32) == flat).all() else "double"
    yield f"static const {kind} {name}[] = {{\n".encode()
    whole = len(flat) - len(flat) % PER_LINE
    for part in (flat[:whole].reshape(-1, PER_LINE), flat[whole:].reshape(-1, 1)):
        # The shortest text of a large double can look like an integer too large for C.
        digits = 0 if np.abs(flat).max() < 1e17 else 17
        yield ParsedRows.of_matrix(part).text(digits, digits).replace(b" ", b",")
    yield b"};\n"


def _model_constants(fitted: FittedModel) -> tuple[dict[str, Any], dict[str, Any]]:
    """The macros and arrays that predict.c needs to find decision values."""
    model = fitted.model
    if isinstance(model, TableModel):
        starts, levels = np.cumsum([0, *model.counts]), model.levels.astype(np.float32)
        return {"TERM": "TABLE"}, {"starts": starts, "levels": levels, "table": model.table}
    terms = terms_of(model)
    vectors: Any = terms.vectors
    arrays = {key: getattr(terms, key) for key in ("coef", "intercept", "segments", "phases")}
    block = 1
    if isinstance(vectors, np.ndarray) and np.count_nonzero(vectors) * 3 > vectors.size:
        block = min(len(vectors), MAX_BLOCK)
        padded = np.pad(vectors, [(0, -len(vectors) % block), (0, 0)])
        arrays["vectors"] = padded.reshape(-1, block, vectors.shape[1]).transpose(0, 2, 1)
    elif vectors is not None:
        rows = ParsedRows.of_matrix(np.empty((vectors.shape[0], 0)), vectors, first_index=0)
        arrays |= {"starts": rows.indptr, "columns": rows.indices, "vectors": rows.values}
    else:
        arrays["columns"] = terms.columns
    macros = {
        "TERM": terms.kernel.name.upper(),
        "GAMMA": f"({float(terms.kernel.gamma)!r})",
        "COEF0": f"({float(terms.kernel.coef0)!r})",
        "DEGREE": int(terms.kernel.degree),
        "N_TERMS": len(terms.intercept if terms.coef is None else terms.coef),
        "BLOCK": block,
        "SPARSE": "starts" in arrays,
        "LAYOUT_BY_CLASS": terms.segments is not None,
        "LAYOUT_DIRECT": terms.coef is None,
    }
    return macros, arrays


def _scaling_function(scaling: Scaling) -> Iterator[bytes]:
    """The `scaled` of predict.c, after its constants."""
    lines = []
    for i, (name, operand) in enumerate(scaling.operations):
        yield from _array(array := f"operands_{i}", operand.astype(np.float64))
        if name == "clip":
            lines.append(f"if (isfinite(x)) x = (REAL)fmin(fmax(x, {array}[0]), {array}[1]);")
        else:
            lines.append(f"x = (REAL)(x {SYMBOLS[name]} (double){array}[j]);")
    yield b"\n/* Volatile, so that each result is rounded as it is in Python. */\n"
    yield b"static REAL scaled(volatile REAL x, long j) {\n  (void)j;\n"
    yield "".join(f"  {line}\n" for line in [*lines, "return x;"]).encode() + b"}\n"


def write(fitted: FittedModel, stream: Any, dtype: Any = np.float64, name: str = "model") -> None:
    real = "float" if checked_dtype(dtype) == np.float32 else "double"
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z]\w{0,39}", name, re.ASCII)):
        raise ValueError(f"name={name!r} must be a C identifier: a letter, then at most 39 more.")
    multilabel = fitted.rule == "multilabel"
    labels = np.arange(fitted.model.n_outputs) if multilabel else export_labels(fitted, "c")
    macros, arrays = _model_constants(fitted)
    scaling = Scaling(fitted.scalers, dtype)
    scaled = "INTO_A_COPY" if fitted.width <= MAX_COPIED_FEATURES else "WHEN_READ"
    n_classes = 0 if labels is None else len(labels)
    macros |= {
        "REAL": real,
        "PREDICT": f"{name}_predict",
        "RULE": fitted.rule.upper().replace("-", "_"),
        "N_FEATURES": fitted.width,
        "SCALED": scaled if scaling.operations else "NEVER",
        "N_CLASSES": n_classes,
        "N_VALUES": fitted.model.n_outputs,
        "N_SCORES": n_classes if fitted.scores_by_votes else fitted.model.n_outputs,
        "N_MARKS": N_DENSITY_MARKS,
        "PAIR_SCORES": not fitted.scores_by_votes,
        "BREAK_TIES": fitted.breaks_ties,
        "COUPLES": n_classes > 2 or fitted.couples_two,
        "TEMPERED": fitted.temperature is not None,
        "MOST_ODDS": MOST_ODDS,
        "SIGMOIDS": fitted.sigmoids is not None,
        "SOFTMAX": fitted.multinomial and fitted.model.n_outputs > 1,
        "PROBABILITIES": fitted.has_probabilities,
    }
    public = [
        f"const long {name}_n_features = N_FEATURES, {name}_n_scores = N_SCORES;\n".encode(),
        f"const long {name}_n_probabilities = PROBABILITIES ? N_CLASSES : 0;\n".encode(),
    ]
    if labels is not None:
        arrays["order"] = None if multilabel else fitted.listed_order
        kind, spell = {
            "i": ("long long", lambda n: f"{n}LL" if n >= 0 else f"{n + 1}LL - 1"),
            "f": ("double", repr),
            "U": ("char *const", _string),
        }[labels.dtype.kind]
        public.append(_listing(f"const {kind} {name}_labels", map(spell, labels.tolist())))
    if fitted.feature_names is not None:
        declaration = f"const char *const {name}_feature_names"
        public.append(_listing(declaration, map(_string, fitted.feature_names)))
    for terms in (fitted.coupling.terms if fitted.coupling else None, fitted.sigmoids):
        if terms is not None:
            arrays["slope"], arrays["offset"] = terms
    if fitted.density_marks is not None:
        arrays |= {"marks": fitted.density_marks, "mark_levels": density_levels()}

    stream.write(OPENING.format(estimator=fitted.estimator, name=name, real=real).encode())
    for key, value in macros.items():
        stream.write(f"#define {key} {value if isinstance(value, str) else int(value)}\n".encode())
    stream.write(b"\n" + b"".join(public) + b"\n")
    for key, array in arrays.items():
        if array is not None:
            stream.write(b"".join(_array(key, array)))
    if scaling.operations:
        stream.write(b"".join(_scaling_function(scaling)))
    stream.write(resources.files(__package__).joinpath("predict.c").read_bytes())
