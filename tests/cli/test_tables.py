"""The command on .npy and Parquet files, saved in the ways that people save them."""

import decimal
import gzip
import io
import re
import subprocess
import sys
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import blobs, child_environment
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import dump_svmlight_file

import gpusvm
from gpusvm.backends import cpu_backend
from gpusvm.cli import main, overlap
from gpusvm.formats import npy, tables
from gpusvm.models.rounded import RoundedPass

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")

NAMES = ["a", "b.c", "größe", "d e"]
X, y = blobs(150, classes=3)
X = np.round(X * 8)  # whole numbers, which every dtype holds
FRAME = pd.DataFrame(X, columns=NAMES)
LABELLED = FRAME.assign(label=y)
WORDS = np.array(["ham", "spam and eggs", "żurek"])
NAMED = gpusvm.SVC(gamma=0.01, probability=True).fit(FRAME, y)
PLAIN = gpusvm.SVC(gamma=0.01).fit(X, y)
EXPECTED = PLAIN.predict(X)
ACCURACY = f"Accuracy = {100 * (y == EXPECTED).mean():g}% ({(y == EXPECTED).sum()}/150)"


@pytest.fixture(autouse=True)
def run(tmp_path, monkeypatch, capsys):
    """Runs a command line beside two models, in batches of a few rows; returns what it printed."""
    monkeypatch.chdir(tmp_path)
    for module in tables, npy:
        monkeypatch.setattr(module, "BATCH_BYTES", 2500)
    gpusvm.save(NAMED, "named")
    gpusvm.save(PLAIN, "plain")

    def run(line, status=0):
        found, printed = main(line.split()), capsys.readouterr()
        assert found == status, printed.err
        run.errors = printed.err
        return printed.out

    return run


def save(array, name="data"):
    with open(name, "wb") as file:
        np.save(file, array)


def arrow(name="data", options=(), **columns):
    pq.write_table(pa.table(columns), name, **dict(options))


def parts(*frames):
    Path("data").mkdir()
    Path("data/_SUCCESS").touch()
    Path("data/.part.0.parquet.crc").write_bytes(b"crc")
    for number, frame in enumerate(frames):
        frame.to_parquet(f"data/part.{number}.parquet")


def with_value(value, row=77, frame=LABELLED, column="a", dtype=float):
    frame = frame.astype({column: dtype})
    frame.loc[row, column] = value
    return frame


def by_polars():
    polars = pytest.importorskip("polars")
    polars.DataFrame(dict(zip(NAMES, X.T, strict=True)) | {"label": y}).write_parquet("data")


def with_decimals():
    column = [decimal.Decimal(int(value)) for value in X[:, 0]]
    LABELLED.assign(a=column).to_parquet("data")


SHUFFLED = np.random.default_rng(0).permutation(150)
IN_ORDER = {
    "plain": lambda: LABELLED.to_parquet("data"),
    "label first": lambda: LABELLED[["label", *NAMES]].to_parquet("data"),
    "index": lambda: LABELLED.set_axis(SHUFFLED).to_parquet("data"),
    "named indexes": lambda: LABELLED.assign(k=y, t="x").set_index(["k", "t"]).to_parquet("data"),
    "csv's index": lambda: pd.read_csv(io.StringIO(LABELLED.to_csv())).to_parquet("data"),
    "ids": lambda: LABELLED.assign(id=SHUFFLED, userId=SHUFFLED.astype(str)).to_parquet("data"),
    "integers": lambda: LABELLED.astype("int8").to_parquet("data"),
    "nullable": lambda: LABELLED.convert_dtypes().to_parquet("data"),
    "float16": lambda: LABELLED.astype("float16").to_parquet("data"),
    "mixed": lambda: LABELLED.astype({"a": "int32", "b.c": "float32"}).to_parquet("data"),
    "categories": lambda: LABELLED.astype("category").to_parquet("data"),
    "decimals": with_decimals,
    "polars": by_polars,
    "row groups": lambda: LABELLED.to_parquet("data", row_group_size=7, compression="zstd"),
    "parts": lambda: parts(*(LABELLED[i : i + 13] for i in range(0, 150, 13))),
    "unlike parts": lambda: parts(
        LABELLED[:0].astype(object),
        LABELLED[:50].astype("float32"),
        LABELLED[50:].astype(int).iloc[:, ::-1],
    ),
    "records": lambda: save(LABELLED.to_records(index=False)),
}


@pytest.mark.parametrize("way", IN_ORDER)
def test_a_labelled_table_trains_and_scores_as_the_clean_rows_do(run, way):
    IN_ORDER[way]()
    run("train -g 0.01 -e 1e-6 data")
    model = gpusvm.load("data.model")
    assert model.feature_names_in_.tolist() == NAMES
    assert_allclose(model.decision_function(FRAME), PLAIN.decision_function(X), atol=1e-2)
    for name in "named", "plain", "data.model":
        assert ACCURACY in run(f"predict data {name} out")
        assert_array_equal(np.loadtxt("out"), EXPECTED)


def test_columns_match_by_name_whatever_else_the_file_holds(run):
    extras = {"note": "text", "when": pd.Timestamp(0), "gap": np.nan, "key": SHUFFLED}
    FRAME.assign(**extras).iloc[:, ::-1].to_parquet("data")
    assert "Accuracy" not in run("predict --keep key,when --keep a data named out.parquet")
    expected = FRAME.assign(**extras, prediction=EXPECTED)[["key", "when", "a", "prediction"]]
    pd.testing.assert_frame_equal(pd.read_parquet("out.parquet"), expected)
    FRAME.set_axis(list("wxyz"), axis=1).iloc[:, ::-1].to_parquet("renamed")
    run("predict --columns w,x,y,z renamed named out")
    assert_array_equal(np.loadtxt("out"), EXPECTED)


@pytest.mark.parametrize(
    "convert",
    [
        np.ascontiguousarray,
        np.asfortranarray,
        lambda A: A.astype(">f4"),
        lambda A: np.asfortranarray(A.astype(">i2")),
        lambda A: A.astype(np.float16),
        lambda A: A.astype(np.longdouble),
    ],
)
def test_any_npy_layout_gives_the_same_labels(run, convert):
    save(convert(X))
    save(convert(y), "y")
    save(convert(np.column_stack([y, X])), "first")
    save(convert(np.column_stack([X[:, :2], SHUFFLED, X[:, 2:], y])), "last")
    for data in "--label-file y data", "--label 0 first", "--label -1 --drop 2 last":
        run(f"train -g 0.01 {data} model")
        for model in "named", "model":
            assert ACCURACY in run(f"predict {data} {model} out.npy")
            assert_array_equal(np.load("out.npy"), EXPECTED)
    assert run("predict -q --columns 1: first plain -") == run("predict -q data plain -")


@pytest.mark.parametrize(
    "command",
    [
        "train -v 3",
        "train -s 3 -v 3",
        "train -s 5 -v 3",
        "train -s 1 -n 0.3 -w1 2",
        "train-linear -s 0 -w2 3",
        "train-linear -C",
        "tune -log2c 0,2,2 -log2g -7,-7,1",
    ],
)
def test_every_trainer_prints_what_it_does_for_the_same_rows_as_text(run, command):
    dump_svmlight_file(X, y, "text", zero_based=False)
    LABELLED.to_parquet("data")
    assert run(f"{command} data") == run(f"{command} text")


@pytest.mark.parametrize(
    "labels",
    [WORDS[y], pd.Categorical(WORDS[y], [*WORDS[::-1], "unused"]), y > 0, y * 2**40, 1.0 * y],
)
@pytest.mark.parametrize("command", ["train -g 0.01", "train-linear"])
def test_labels_keep_their_type(run, command, labels):
    FRAME.assign(kind=labels).to_parquet("data")
    run(f"{command} --label kind data model")
    expected, labels = gpusvm.load("model").predict(FRAME), np.asarray(labels)
    assert (correct := (expected == labels).sum()) > 100
    for name, read in ("o.npy", np.load), ("o.parquet", lambda x: pd.read_parquet(x).prediction):
        assert f"({correct}/150)" in run(f"predict data model {name}")  # it remembers the column
        assert read(name).tolist() == expected.tolist()
        assert type(read(name).tolist()[0]) is type(expected.tolist()[0])


def test_a_string_label_can_be_weighted_and_is_quoted_in_text(run):
    FRAME.assign(target=WORDS[y]).to_parquet("data")
    run("train -g 0.01 -w ham 1e-3 data model")
    assert set(run("predict -q data model -").splitlines()) == {'"spam and eggs"', "żurek"}


@pytest.mark.parametrize(("labels", "dtype"), [(y, "Int64"), (y, float), (WORDS[y], object)])
def test_rows_without_a_label_are_predicted_but_not_counted(run, labels, dtype):
    gpusvm.save(gpusvm.SVC(gamma=0.01).fit(FRAME, labels), "model")
    frame = with_value(None, slice(0, 99), FRAME.assign(label=labels), "label", dtype)
    frame.to_parquet("data")
    frame[["label"]].to_parquet("y", row_group_size=11)
    for option in "", "--label-file y":
        assert f"({(y == EXPECTED)[100:].sum()}/50)" in run(f"predict {option} data model out.npy")
        assert len(np.load("out.npy")) == 150
    assert "row 0: the label is null" in (run("train data", status=1), run.errors)[1]


def test_labels_of_another_kind_than_the_models_give_no_score(run):
    FRAME.assign(label=WORDS[y]).to_parquet("data")
    assert run("predict data plain out") == "" and "no score" in run.errors


@pytest.mark.parametrize(
    "embed",
    [
        lambda A: pa.array(A.tolist()),
        lambda A: pa.array(A.tolist(), pa.large_list(pa.float32())),
        lambda A: pa.FixedSizeListArray.from_arrays(A.astype(np.float16).ravel(), 3),
        lambda A: pa.FixedShapeTensorArray.from_numpy_ndarray(A.astype(np.int8)),
    ],
)
def test_a_column_of_lists_is_that_many_features(run, embed):
    arrow(vector=embed(X[:, :3]), last=X[:, 3], label=y)
    arrow("other", label=y, last=X[:, 3], vector=X[:, :3].tolist())
    run("train -g 0.01 data model")
    assert "'vector[0]' 'vector[1]' 'vector[2]' 'last'" in run("info model")
    for files in "data plain", "other model":
        assert ACCURACY in run(f"predict {files} out")
    arrow("longer", vector=X.tolist(), last=X[:, 3])
    run("predict longer model out", status=1)
    assert "column 'vector' give it 5 features, but the model has 4" in run.errors


@pytest.mark.parametrize("labels", [y, WORDS[y], y > 0])
def test_folder_names_are_columns(run, labels):
    FRAME.assign(label=labels, key=range(150)).to_parquet("data", partition_cols=["label", "a"])
    gpusvm.save(model := gpusvm.SVC(gamma=0.01).fit(FRAME, labels), "model")
    correct = (model.predict(FRAME) == labels).sum()
    assert f"({correct}/150)" in run("predict --keep key,label data/ model out.parquet")
    found = pd.read_parquet("out.parquet").sort_values("key")
    assert found.prediction.tolist() == model.predict(FRAME).tolist()
    assert found.label.tolist() == labels.tolist()


@pytest.mark.parametrize("options", ["", "-l 0 -y 0 10"])
def test_scale_prints_for_a_table_what_it_does_for_text(run, options):
    dump_svmlight_file(X, y, "text", zero_based=False)
    LABELLED.to_parquet("data")
    expected = run(f"scale {options} -s range text")
    assert run(f"scale {options} data") == run("scale -r range data") == expected


def test_scaled_tables_keep_their_names_and_labels(run):
    FRAME.assign(kind=WORDS[y], constant=7).to_parquet("train")
    FRAME.assign(kind=WORDS[y], constant=8, key=SHUFFLED).iloc[:9, ::-1].to_parquet("test")
    run("scale --label kind -s range -o train.npy train")
    run("scale -r range --keep key -o test.parquet test")
    expected = 2 * (FRAME - FRAME.min()) / (FRAME.max() - FRAME.min()) - 1
    expected = expected.assign(constant=0.0, kind=WORDS[y])
    pd.testing.assert_frame_equal(pd.DataFrame(np.load("train.npy")), expected)
    expected = expected.assign(key=SHUFFLED)[:9]
    pd.testing.assert_frame_equal(pd.read_parquet("test.parquet"), expected)
    save(X[:9])
    run("scale -r range -o out.npy data", status=1)
    assert "4 features, but the ranges have 5" in run.errors and not Path("out.npy").exists()
    save(np.column_stack([X, y]))
    run("scale -r range -o out.npy data")
    assert_allclose(np.load("out.npy")[:9], expected.iloc[:, :5])


def test_tables_may_be_compressed_piped_or_misnamed(run, monkeypatch):
    FRAME.to_parquet("inner.parquet.gz", compression="gzip")
    Path("outer.parquet.gz").write_bytes(gzip.compress(Path("inner.parquet.gz").read_bytes()))
    save(np.asfortranarray(X))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(Path("data").read_bytes())))
    for name in "inner.parquet.gz", "outer.parquet.gz", "-":
        run(f"predict {name} plain out.npy.gz")
        assert_array_equal(np.load(gzip.GzipFile("out.npy.gz")), EXPECTED)


@pytest.mark.parametrize("source", ["data", "text"])
@pytest.mark.parametrize("name", ["out.npy", "out.parquet"])
def test_further_numbers_become_named_columns(run, source, name):
    FRAME.to_parquet("data")
    dump_svmlight_file(X, y, "text", zero_based=False)
    model = gpusvm.SVC(gamma=0.01, probability=True, decision_function_shape="ovo")
    gpusvm.save(model.fit(X, WORDS[y]), "model")
    run(f"predict -b 1 --decision-values {source} model {name}")
    found = pd.DataFrame(np.load(name)) if name == "out.npy" else pd.read_parquet(name)
    probabilities = model.predict_proba(X)
    assert found.prediction.tolist() == WORDS[probabilities.argmax(axis=1)].tolist()
    assert_allclose(found[[f"probability_{word}" for word in WORDS]], probabilities, atol=1e-9)
    assert_allclose(found["decision_ham_vs_żurek"], model.decision_function(X)[:, 1], atol=1e-9)


@pytest.mark.parametrize("targets", [X[:, 0] ** 2, X[:, :2] ** 2])
def test_a_regressor_writes_its_targets(run, targets):
    gpusvm.save(model := gpusvm.LSSVMRegressor().fit(FRAME, targets), "model")
    FRAME.assign(target=X[:, 0] ** 2).to_parquet("data")
    printed = run("predict data model out.npy") + run("predict -q data model out.parquet")
    assert_allclose(np.load("out.npy"), model.predict(FRAME))
    assert_allclose(pd.read_parquet("out.parquet").prediction.tolist(), model.predict(FRAME))
    if targets.ndim == 1:
        assert f"error = {np.mean((model.predict(FRAME) - targets) ** 2):g}" in printed


def test_a_multilabel_model_writes_a_mark_for_each_label(run):
    gpusvm.save(model := gpusvm.LogisticRegression().fit(FRAME, 1 * (X[:, :2] > 0)), "model")
    LABELLED.to_parquet("data")
    run("predict data model out.npy")
    assert "Accuracy" not in run("predict -b 1 data model out.parquet")
    assert "no score, since the model has 2 outputs" in run.errors
    run("predict --decision-values data model out")
    found, marks = pd.read_parquet("out.parquet"), model.predict(FRAME)
    assert np.load("out.npy").tolist() == np.stack(found.prediction).tolist() == marks.tolist()
    assert_allclose(found[["probability_0", "probability_1"]], model.predict_proba(FRAME))
    assert_allclose(np.loadtxt("out"), np.hstack([marks, model.decision_function(FRAME)]))


def test_one_class_and_precomputed_models_train_from_npy(run):
    save(X)
    run("train -s 2 -g 0.01 -n 0.2 data model")
    run("predict data model out.npy")
    assert (np.load("out.npy") != gpusvm.OneClassSVM(gamma=0.01, nu=0.2).fit_predict(X)).sum() < 9
    save(K := np.exp(-0.01 * np.square(X[:, None] - X).sum(axis=2)))
    save(K[:9], "few")
    save(y, "y")
    run("train -t 4 --label-file y data model")
    run("predict few model out.npy")
    assert_array_equal(np.load("out.npy"), EXPECTED[:9])


def test_a_text_model_takes_another_width_only_when_told(run):
    LABELLED.to_parquet("data")
    run("train -g 0.01 --format libsvm data model")
    assert "keeps no column names" in run.errors and ACCURACY in run("predict data model out")
    for rows in np.column_stack([X, X[:, 0]]), X[:, :3]:
        save(rows)
        run("predict data model out", status=1)
        assert run.errors.endswith(f"add --features {rows.shape[1]}\n")
        run(f"predict --features {rows.shape[1]} data model out")
        assert_array_equal(np.loadtxt("out"), gpusvm.load("model").predict(rows))


def test_a_files_first_batch_is_scored_as_part_of_all_its_rows(run, monkeypatch):
    """So a long file takes the 16-bit pass from its start, though no batch repays setting it up."""
    if cpu_backend().rounded(1.0, np.ones((1, 128))) is None:
        pytest.skip("this processor has no int16 pass")
    rng = np.random.default_rng(0)
    rows = (rng.normal(size=(30_000, 4)) @ rng.normal(size=(4, 128))).astype(np.float32)
    gpusvm.save(model := gpusvm.SVC().fit(rows[:500], rows[:500, 0] ** 2 > 2), "model")
    save(rows)
    counts, scored = [], RoundedPass.scored
    monkeypatch.setattr(
        RoundedPass, "scored", lambda own, X: counts.append(len(X)) or scored(own, X)
    )
    monkeypatch.setattr(type(cpu_backend()), "array_cost", 40.0)  # as with few threads
    for module in tables, npy:
        monkeypatch.setattr(module, "BATCH_BYTES", 1 << 19)
    run("predict data model out.npy")
    assert sum(counts) >= len(rows) - 200  # the last batch is too short for it
    assert_array_equal(np.load("out.npy"), model.decision_function(rows.astype(float)) > 0)


@pytest.mark.parametrize("option", ["", "--label kind"])
def test_a_copy_of_the_label_files_column_is_no_feature(run, option):
    FRAME.assign(kind=y).to_parquet("data")
    pd.DataFrame({"kind": y}).to_parquet("y")
    run(f"train {option} --label-file y data model")
    assert gpusvm.load("model").feature_names_in_.tolist() == NAMES


@pytest.mark.parametrize(
    "line",
    [
        "train -s 2 X.npy y.npy",
        "train-linear --label 0 X.npy y.npy",
        "convert --format native plain y.npy",
        "predict X.npy plain out.npz",
        "scale -o out.feather X.npy",
    ],
)
def test_no_file_gets_a_content_that_its_name_belies(run, line):
    save(X, "X.npy")
    save(y, "y.npy")
    run(line, status=1)
    assert "name" in run.errors and not list(Path().glob("out*"))
    assert_array_equal(np.load("y.npy"), y)


def test_text_spells_boolean_labels_alike_in_its_header_and_rows(run):
    FRAME.assign(label=y > 0).to_parquet("data")
    run("train -b 1 -g 0.01 data model")
    header, *lines = map(str.split, run("predict -q -b 1 data model -").splitlines())
    assert set(header[1:]) == {line[0] for line in lines} == {"0", "1"}


def test_float32_rows_get_the_labels_of_float64(run):
    rows = (np.random.default_rng(0).normal(size=(3000, 2)) * 1e-3 + [48.85, 2.35]).astype("f4")
    model = gpusvm.SVC(C=1e3).fit(rows[:300].astype(float), rows[:300, 0] > 48.85)
    gpusvm.save(model, "model")
    save(rows)
    run("predict data model out.npy")
    assert_array_equal(np.load("out.npy"), model.decision_function(rows.astype(float)) > 0)


@pytest.mark.parametrize("xp", [pytest.param("cupy", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_gpu_trains_on_a_table_and_scores_it(run, xp, dtype):
    LABELLED.astype(dtype).to_parquet("data")
    assert ACCURACY in run("predict --device cuda data named out.npy")
    assert_array_equal(np.load("out.npy"), EXPECTED)
    run("predict --device cuda -b 1 data named out.npy")
    assert_allclose(
        np.load("out.npy")["probability_2"], NAMED.predict_proba(FRAME)[:, 2], atol=1e-6
    )
    run("train --device cuda -g 0.01 data model")
    assert ACCURACY in run("predict data model out")


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def cut(write, keep):
    write()
    Path("data").write_bytes(Path("data").read_bytes()[keep])


def twice():
    with open("data", "wb") as file:
        np.save(file, X)
        np.save(file, X)


def flipped():
    LABELLED.to_parquet("data", write_page_checksum=True, compression=None)
    content = bytearray(Path("data").read_bytes())
    content[100] ^= 1
    Path("data").write_bytes(content)


def folder(**files):
    Path("data").mkdir()
    for name, content in files.items():
        Path("data", name.replace("_dot_", ".")).write_bytes(content)


def lists(row):
    arrow(vector=[*X[:99].tolist(), row], label=y[:100])


clean = IN_ORDER["plain"]
PREDICT, BY_NAME, TRAIN = "predict data plain", "predict data named", "train data"
FAULTS = [
    (lambda: with_value(np.nan).to_parquet("data"), BY_NAME, "row 77: column 'a' is null or NaN"),
    (
        lambda: with_value(None, dtype="Int8").to_parquet("data"),
        TRAIN,
        "row 77: column 'a' is null",
    ),
    (lambda: with_value(-np.inf).to_parquet("data"), PREDICT, "row 77: column 'a' is -inf"),
    (lambda: LABELLED.assign(a=None).to_parquet("data"), PREDICT, "row 0: column 'a' is null"),
    (lambda: save(with_value(np.nan, frame=FRAME).to_numpy()), PREDICT, "row 77: column '0' is"),
    (lambda: LABELLED.drop(columns="a").to_parquet("data"), BY_NAME, "lacks the model's 'a'"),
    (lambda: LABELLED.assign(e=1).to_parquet("data"), PREDICT, "5 features ('a', "),
    (lambda: LABELLED.assign(a="x").to_parquet("data"), BY_NAME, "'a' holds strings, not numbers"),
    (lambda: LABELLED.assign(t=pd.Timestamp(0)).to_parquet("data"), TRAIN, "'t' holds timestamp"),
    (lambda: FRAME.assign(label=pd.Timestamp(0)).to_parquet("data"), TRAIN, "one number or string"),
    (lambda: FRAME.assign(label=y / 2).to_parquet("data"), TRAIN, "for regression, see -s"),
    (lambda: FRAME.assign(label="x").to_parquet("data"), "train -s 3 data", "'x' is not a number"),
    (lambda: FRAME.assign(label="x").to_parquet("data"), "train --format libsvm data", "native"),
    (lambda: FRAME.to_parquet("data"), TRAIN, "Add --label with one of 'a', "),
    (lambda: LABELLED.assign(target=y).to_parquet("data"), TRAIN, "one of 'label', 'target'"),
    (lambda: LABELLED[:0].to_parquet("data"), PREDICT, "no rows"),
    (lambda: LABELLED[["label"]].to_parquet("data"), TRAIN, "no column is left"),
    (lambda: pq.write_table(pa.table([y] * 4, list("aabc")), "data"), PREDICT, "named 'a'"),
    (lambda: lists([1.0]), PREDICT, "row 99: column 'vector' has 1 values"),
    (lambda: lists(None), TRAIN, "row 99: column 'vector' is null"),
    (lambda: lists([1, None, 3, 4]), TRAIN, "row 99: column 'vector[1]' is null"),
    (lambda: arrow(v=[{"size": 1}], label=[1]), TRAIN, "'v' holds struct"),
    (lambda: cut(clean, slice(-9)), PREDICT, "cut short"),
    (lambda: cut(clean, slice(4)), PREDICT, "cut short"),
    (lambda: cut(clean, slice(0)), PREDICT, "no rows"),
    (flipped, PREDICT, "damaged"),
    (clean, "train --label kind data", "no column 'kind' for --label; its columns are 'a'"),
    (clean, "train -t 6 data", "the chi2 kernel takes no negative values"),
    (clean, "train -t 4 data", "is square"),
    (clean, "predict --keep a data named", "ends in .parquet"),
    (clean, "predict --drop a data named", "which the model needs"),
    (clean, "predict --columns 3,2,1,0 data named", "in another order"),
    (clean, "predict --zero-based data named", "for LIBSVM text"),
    (lambda: Path("data").write_text("1 1:1\n"), "train --label 0 data", "this is LIBSVM text"),
    (lambda: parts(LABELLED, FRAME.iloc[:, 1:]), BY_NAME, "part.1.parquet: it lacks the column"),
    (lambda: parts(LABELLED, with_value(np.nan)), PREDICT, "part.1.parquet, row 77"),
    (lambda: parts(LABELLED, FRAME.assign(label="x")), TRAIN, "strings in some parts"),
    (lambda: folder(a_dot_parquet=b""), PREDICT, "a.parquet: this part is empty"),
    (lambda: folder(a_dot_csv=b"1,2"), PREDICT, "no Parquet or .npy files"),
    (lambda: folder(_delta_log=b""), PREDICT, "Delta Lake"),
    (lambda: save(np.array([Trap()])), PREDICT, "pickled Python objects"),
    (lambda: cut(lambda: save(X), slice(-8)), PREDICT, "cut short: its shape (150, 4) takes 4,800"),
    (lambda: cut(lambda: save(X), slice(40)), PREDICT, "header is damaged or cut short"),
    (twice, PREDICT, "more was appended"),
    (lambda: save(X[:0]), PREDICT, "no rows"),
    (lambda: save(X[:, :0]), PREDICT, "holds nothing"),
    (lambda: save(X.reshape(-1, 2, 2)), PREDICT, "X.reshape(len(X), -1)"),
    (lambda: save(X.T), PREDICT, "150 features, but the model has 4"),
    (lambda: save(X[0]), PREDICT, "1 feature, but the model has 4; a 1-D array"),
    (lambda: save(X + 1j), PREDICT, "holds complex128"),
    (lambda: save(X), TRAIN, "--label 0 or --label -1, or --label-file"),
    (lambda: (save(X), save(y[1:], "y")), "train --label-file y data", "149 labels, but data has"),
    (lambda: (save(X), save(X, "y")), "train --label-file y data", "add --label with one of"),
    (lambda: FRAME.to_pickle("data"), PREDICT, "pickle"),
    (lambda: FRAME.to_feather("data"), PREDICT, "read_feather"),
    (lambda: (np.savez("data", X), Path("data.npz").rename("data")), PREDICT, ".npz"),
]


@pytest.mark.parametrize(("write", "line", "cause"), FAULTS, ids=[each[2] for each in FAULTS])
def test_a_fault_is_named_and_leaves_the_old_output(run, write, line, cause):
    write()
    for name in ["out"] if "--keep" in line or "train" in line else ["out.npy", "out.parquet"]:
        Path(name).write_text("old")
        before = set(Path().iterdir())
        run(f"{line} {name}", status=1)
        assert re.fullmatch(f"gpusvm: error: .*{re.escape(cause)}.*\n", run.errors)
        assert set(Path().iterdir()) == before and Path(name).read_text() == "old"
    assert not [each for each in threading.enumerate() if each.name.startswith("gpusvm-file")]


def test_an_output_cannot_join_the_folder_that_is_read(run):
    parts(FRAME)
    run("predict data named data/out.parquet", status=1)
    assert "would become a part of the input" in run.errors


@pytest.mark.parametrize(
    "write",
    [
        lambda: save(X[:9]),
        lambda: save(FRAME[:9].to_records(False)),
        lambda: FRAME[:9].to_parquet("data"),
    ],
)
def test_damage_anywhere_gives_an_answer_or_a_message(write, capsys):
    write()
    content, rng = np.fromfile("data", np.uint8), np.random.default_rng(0)
    for _ in range(60):
        damaged = content.copy()
        damaged[rng.integers(len(content), size=2)] = rng.integers(256, size=2)
        damaged.tofile("data")
        if main(["predict", "data", "plain", "out"]):
            assert "gpusvm: error: data" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("data.csv", {"index": False}),
        ("it's.csv.gz", {"index": False, "header": False}),
        ("data.tsv", {"sep": "\t"}),
        ("data.csv", {"index": False, "sep": ";", "decimal": ","}),
        ("data.txt", {"index": False, "header": False, "sep": " "}),
    ],
)
def test_the_refusal_of_a_csv_file_has_the_line_that_converts_it(run, name, options):
    FRAME.to_csv(name, **options)
    run(f"predict {name} plain out", status=1)
    exec(line := run.errors[run.errors.index("pandas.read_csv") :], {"pandas": pd})
    run(f"predict {line.split('to_parquet(')[1][1:-3]} plain out")
    assert_array_equal(np.loadtxt("out"), EXPECTED)


@pytest.mark.parametrize("kind", ["npy", "fortran", "parquet"])
def test_memory_does_not_grow_with_the_rows(run, monkeypatch, kind):
    monkeypatch.setattr(tables, "BATCH_BYTES", 1 << 17)
    monkeypatch.setattr(npy, "BATCH_BYTES", 1 << 17)
    rows = np.random.default_rng(0).normal(size=(400_000, 4))
    if kind == "parquet":  # one row group
        arrow(
            options={"data_page_size": 1 << 15, "use_dictionary": False},
            **dict(zip("abcd", rows.T, strict=True)),
        )
    else:
        save(np.asfortranarray(rows) if kind == "fortran" else rows)
    gpusvm.save(model := gpusvm.LinearSVC().fit(X, y), "model")
    usual, pool = pa.default_memory_pool(), pa.proxy_memory_pool(pa.default_memory_pool())
    POOLS.append(pool)  # a pool must outlive whatever was taken from it
    pa.set_memory_pool(pool)
    tracemalloc.start()
    try:
        run("predict data model out.npy")
        peak = tracemalloc.get_traced_memory()[1] + pool.max_memory()
    finally:
        tracemalloc.stop()
        pa.set_memory_pool(usual)
    assert peak < rows.nbytes / 4
    assert_array_equal(np.load("out.npy"), model.predict(rows))


POOLS = []


def test_the_next_block_is_read_while_one_is_worked_on():
    was_read = threading.Event()

    def blocks():
        yield "first"
        was_read.set()
        yield "second"

    ahead = overlap.read_ahead(blocks())
    assert next(ahead) == "first" and was_read.wait(60)
    assert list(ahead) == ["second"]


@pytest.mark.parametrize("n_calls", [1, 3])
def test_a_failure_of_the_writing_thread_reaches_the_caller(n_calls):
    with pytest.raises(ZeroDivisionError), overlap.write_behind(lambda x: 1 / x) as write:
        for number in range(n_calls):
            write(number)


def test_only_parquet_needs_pyarrow_and_nothing_needs_pandas():
    script = """if True:
        import sys
        from gpusvm.cli import main
        sys.modules["pyarrow"] = None
        assert main("predict rows plain out.npy".split()) == 0
        assert main("predict data plain out".split()) == 1
        del sys.modules["pyarrow"]
        assert main("train data model".split()) == 0
        assert main("predict --keep a data model out.parquet".split()) == 0
        assert not {"pandas", "sklearn", "scipy"} & set(sys.modules)
    """
    save(X, "rows")
    FRAME.astype({"a": int}).assign(label=WORDS[y], id=SHUFFLED).to_parquet("data")
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, env=child_environment(), capture_output=True, text=True)
    assert done.returncode == 0 and "pip install 'gpusvm[parquet]'" in done.stderr, done.stderr
