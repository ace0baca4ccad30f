"""Runs a model's exports: its graph in ONNX Runtime, and its C file through a compiler."""

import ctypes
import io
import shutil
import subprocess

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpusvm
from gpusvm.estimators.pipelines import last_step


def run_onnx(model, X, tmp_path):
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    file = io.BytesIO()
    gpusvm.save(model, file, "onnx", dtype=X.dtype)
    graph = onnx.load_from_string(file.getvalue())
    onnx.checker.check_model(graph, full_check=True)
    assert [each.domain for each in graph.opset_import] == [""]
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1
    session = runtime.InferenceSession(file.getvalue(), options, ["CPUExecutionProvider"])
    names = [each.name for each in session.get_outputs()]
    return dict(zip(names, session.run(None, {"X": X}), strict=True))


def compiled(model, dtype, tmp_path):
    if not (compiler := shutil.which("cc")):
        pytest.skip("no C compiler")
    source, library = tmp_path / "model.c", tmp_path / f"{np.dtype(dtype)}.so"
    gpusvm.save(model, source, "c", dtype=dtype, name="exported")
    flags = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC"]
    subprocess.run([compiler, *flags, source, "-o", library, "-lm"], check=True)
    assert "alloc" not in source.read_text()
    return ctypes.CDLL(str(library))


def run_c(model, X, tmp_path):
    library = compiled(model, X.dtype, tmp_path)
    n_features, n_scores, n_probabilities = (
        ctypes.c_long.in_dll(library, f"exported_n_{name}").value
        for name in ("features", "scores", "probabilities")
    )
    assert n_features == X.shape[1]
    scores, chances = (np.full((len(X), n), np.nan, X.dtype) for n in (n_scores, n_probabilities))
    rows = zip(np.ascontiguousarray(X), scores, chances, strict=True)
    winners = [library.exported_predict(*(each.ctypes for each in row)) for row in rows]
    assert library.exported_predict(X[0].copy().ctypes, None, None) == winners[0]
    result = {"scores": scores[:, 0] if n_scores == 1 else scores}
    if hasattr(model := last_step(model), "decision_function"):
        classes = getattr(model, "classes_", np.array([-1, 1]))
        kind = {"b": ctypes.c_longlong, "i": ctypes.c_longlong, "f": ctypes.c_double}.get(
            classes.dtype.kind, ctypes.c_char_p
        )
        labels = (kind * len(classes)).in_dll(library, "exported_labels")
        labels = [x.decode() if isinstance(x, bytes) else x for x in labels]
        if model._svm_model.rule == "multilabel":
            result["label"] = (scores > 0).astype(int)
            assert_array_equal(winners, result["label"].sum(axis=1))
        else:
            result["label"] = np.array(labels)[winners]
    return result | ({"probabilities": chances} if n_probabilities else {})
