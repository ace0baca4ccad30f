"""The command applies a saved Pipeline's scalers as scikit-learn does."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from helpers import child_environment, require_cuda
from numpy.testing import assert_allclose, assert_array_equal
from pipeline_zoo import HOSTILE_NAME, PIPELINES, fitted_pipeline, raw_rows
from sklearn.datasets import dump_svmlight_file
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler, StandardScaler

import gpusvm
from gpusvm.cli import blocks, main


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command line on a saved model, and returns what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(model, line, status=0):
        gpusvm.save(model, "model")
        found, printed = main(line.split()), capsys.readouterr()
        assert found == status, printed.err
        return printed.err if status else printed.out

    return run


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", PIPELINES)
def test_predict_takes_raw_rows(name, device, run):
    if device == "cuda":
        require_cuda()
    model, Z = fitted_pipeline(name)
    np.save("wide.npy", Z)
    np.save("narrow.npy", Z.astype(np.float32))
    lines = (" ".join(f"{j}:{x!r}" for j, x in enumerate(row, 1)) for row in Z.tolist())
    with open("text", "w", encoding="utf-8") as file:
        file.writelines(f"0 {line}\n" for line in lines)
    for data, rows in ("wide.npy", Z), ("narrow.npy", Z.astype(np.float32)), ("text", Z):
        run(model, f"predict --device {device} {data} model out.npy")
        assert_allclose(np.load("out.npy"), model.predict(rows), rtol=0, atol=1e-5)


def test_columns_are_matched_by_the_first_steps_names(run):
    pytest.importorskip("pyarrow")
    X, y, Z = raw_rows()
    X, Z = (pd.DataFrame(each, columns=list("abcd")) for each in (X, Z))
    model = make_pipeline(StandardScaler(), gpusvm.LogisticRegression()).fit(X, y)
    Z[list("dcba")].to_parquet("rows.parquet")
    run(model, "predict -b 1 rows.parquet model out.parquet")
    assert_allclose(pd.read_parquet("out.parquet").iloc[:, 1:], model.predict_proba(Z), atol=1e-9)


@pytest.mark.parametrize("zero_based", [False, True])
@pytest.mark.parametrize("scaler", [MaxAbsScaler, StandardScaler])
def test_sparse_text_is_scaled_in_bounded_pieces(scaler, zero_based, run, monkeypatch):
    monkeypatch.setattr("gpusvm.cli.predict.SMALL_IN_A_COMMAND", 0)
    monkeypatch.setattr(blocks, "DENSE_ENTRIES", 700)
    X = (100 * scipy.sparse.random(200, 30, 0.15, "csr", random_state=0)).rint()
    y = np.ravel(X[:, 2::2].sum(axis=1) > X[:, 1::2].sum(axis=1)) * 1
    model = make_pipeline(scaler(), gpusvm.SVC()).fit(X.toarray(), y)
    # Without the first and the last feature, only the labels tell how the file counts.
    for rows in X, X.multiply((np.arange(30) % 29 > 0) * 1.0).tocsr():
        rows.eliminate_zeros()
        dump_svmlight_file(rows, y, "text", zero_based=zero_based)
        run(model, "predict text model out")
        assert_array_equal(np.loadtxt("out"), model.predict(rows.toarray()))


def test_rows_that_the_pipeline_refuses_are_refused(run, tmp_path):
    model, Z = fitted_pipeline("clipped")
    np.save("rows.npy", np.vstack([Z, [0, np.inf, 0, 0]]))
    assert f"row {len(Z)}: column '1' is inf" in run(model, "predict rows.npy model out", 1)
    (tmp_path / "text").write_text("1 1:1 5:2\n")
    assert "index 5 is beyond the model's 4" in run(model, "predict text model out", 1)
    assert not (tmp_path / "out").exists()


def test_info_lists_the_steps_and_convert_keeps_them(run, tmp_path):
    model, _ = fitted_pipeline("nested", np.float32)
    printed = run(model, "info model")
    assert "steps: 'skipped' (passthrough), 'robust' (RobustScaler), 'nothing' (None)," in printed
    assert "'nusvc' (NuSVC)\n" in printed and "input dtype: float32" in printed
    pytest.importorskip("onnx")
    for suffix in "gpusvm", "onnx", "c":
        run(model, f"convert model found.{suffix}")
        gpusvm.save(model, expected := tmp_path / f"expected.{suffix}")
        assert (tmp_path / f"found.{suffix}").read_bytes() == expected.read_bytes()
    assert HOSTILE_NAME not in expected.read_text("utf-8")
    assert "'robust' (RobustScaler)" in run(model, "convert model out.libsvm", 1)


def test_the_command_runs_a_pipeline_without_scikit_learn(tmp_path):
    model, Z = fitted_pipeline("nested")
    gpusvm.save(model, tmp_path / "model")
    np.save(tmp_path / "rows.npy", Z)
    code = """if True:
        import sys
        from gpusvm.cli import main
        for line in "predict rows.npy model out", "info model", "convert model out.c":
            assert main(line.split()) == 0
        assert "sklearn" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=child_environment(), check=True)
    assert_array_equal(np.loadtxt(tmp_path / "out"), model.predict(Z))
