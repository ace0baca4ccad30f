"""The native file: whole, stable across releases, and safe to read when damaged."""

import io
import json
import pickle
import struct
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import blobs, to_dense
from model_zoo import ZOO, assert_same_outputs, dataset, fitted, outputs
from mutations import mutants
from numpy.testing import assert_array_equal
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import RidgeClassifier

import gpusvm
from gpusvm.formats.container import VERSION

DATA = Path(__file__).parents[1] / "data"
SAVED_FILES = pytest.mark.parametrize(
    "path",
    sorted(DATA.glob("format-*/*.gpusvm")),
    ids=lambda path: f"{path.parent.name}-{path.stem}",
)


def saved_bytes(model):
    file = io.BytesIO()
    gpusvm.save(model, file)
    return file.getvalue()


def reloaded(model):
    return gpusvm.load(io.BytesIO(saved_bytes(model)))


def public_attributes(model):
    names = (name for name in dir(model) if name.endswith("_") and not name.startswith("_"))
    return {name: getattr(model, name) for name in names if hasattr(model, name)}


@pytest.mark.parametrize("name", ZOO)
def test_round_trip_keeps_parameters_attributes_and_every_bit_of_output(name):
    model, Z = fitted(name)
    loaded = reloaded(model)
    assert type(loaded) is type(model) and loaded.get_params() == model.get_params()
    for rows in Z, Z.astype(np.float32):
        assert_same_outputs(outputs(loaded, rows), outputs(model, rows))
        assert loaded.predict(rows).dtype == model.predict(rows).dtype
    ours, theirs = public_attributes(loaded), public_attributes(model)
    assert ours.keys() == theirs.keys()
    for key, value in theirs.items():
        assert_array_equal(to_dense(ours[key]), to_dense(value), strict=True, err_msg=key)
    assert saved_bytes(loaded) == saved_bytes(model)
    assert_same_outputs(outputs(pickle.loads(pickle.dumps(loaded)), Z), outputs(model, Z), 1e-12)


@pytest.mark.parametrize("name", ["svc-4", "logistic-3", "lssvm-regressor"])
def test_models_move_between_backends_through_the_file(name, put):
    estimator, parameters, _ = ZOO[name]
    X, y, Z = dataset(name, 40)
    model = getattr(gpusvm, estimator)(**parameters).fit(put(X), put(y))
    loaded = reloaded(model)
    assert type(loaded.intercept_) is np.ndarray
    for rows in Z, put(Z):
        assert_same_outputs(outputs(loaded, rows), outputs(model, put(Z)), 1e-9)


@pytest.mark.parametrize(
    "labels",
    [
        np.array(["naïve", '"a" \\ b\n', "名"]),
        np.array(["a", "b", "c"], dtype=object),
        np.array([True, False]),
        np.array([3, 2**63 + 1], np.uint64),
        np.array([-1, 2], np.float32),
    ],
)
def test_labels_and_feature_names_keep_their_values_and_types(labels):
    X, y = blobs(classes=len(labels))
    frame = pd.DataFrame(X, columns=["a", "ü", "$array", '"'])
    model = gpusvm.SVC(class_weight={labels[0]: 2}).fit(frame, labels[y])
    loaded = reloaded(model)
    assert_array_equal(loaded.predict(frame), model.predict(frame), strict=True)
    assert loaded.class_weight == model.class_weight
    with pytest.raises(ValueError, match="feature names should match"):
        loaded.predict(frame[frame.columns[::-1]])


@pytest.mark.parametrize("suffix", [".gpusvm", ".gz", ".bz2"])
def test_paths_may_be_compressed(suffix, tmp_path):
    model, Z = fitted("svr")
    gpusvm.save(model, path := tmp_path / f"model{suffix}")
    assert (path.read_bytes() == saved_bytes(model)) == (suffix == ".gpusvm")
    assert_array_equal(gpusvm.load(path).predict(Z), model.predict(Z))


@pytest.mark.parametrize("format_name", ["libsvm", "liblinear", "onnx", "c"])
def test_the_suffix_decides_the_format_unless_one_is_named(format_name, tmp_path):
    if format_name == "onnx":
        pytest.importorskip("onnx")
    model, path, named = fitted("svc-linear")[0], tmp_path / f"m.{format_name}", io.BytesIO()
    gpusvm.save(model, named, format_name)
    gpusvm.save(model, path)
    assert path.read_bytes() == named.getvalue()
    with open(path, "wb") as file:
        gpusvm.save(model, file)
    assert path.read_bytes() == named.getvalue()
    gpusvm.save(model, path, "native")
    assert path.read_bytes() == saved_bytes(model)


def test_unusual_parameters_survive_but_the_device_is_left_behind():
    X, y = blobs(separation=9)
    model = gpusvm.SVC(C=np.inf, gamma=np.float32(0.5), random_state=np.random.RandomState(3))
    loaded = reloaded(model.fit(X, y).set_params(device="cuda"))
    assert (loaded.C, loaded.gamma, loaded.device) == (np.inf, 0.5, "auto")
    assert loaded.random_state.rand() == model.random_state.rand()


def test_what_cannot_be_saved_is_named_and_nothing_is_written(tmp_path):
    X, y = blobs()
    path = tmp_path / "model"
    for model, error, cause in [
        (gpusvm.SVC(kernel=lambda A, B: A @ B.T).fit(X, y), ValueError, "callable kernel"),
        (gpusvm.SVC(), NotFittedError, "not fitted"),
        (RidgeClassifier().fit(X, y), TypeError, "got RidgeClassifier"),
    ]:
        with pytest.raises(error, match=cause):
            gpusvm.save(model, path)
    model, _ = fitted("svc")
    with pytest.raises(ValueError, match="'pickle' is not one of"):
        gpusvm.save(model, path, format="pickle")
    with pytest.raises(ValueError, match="takes no dtype"):
        gpusvm.save(model, path, dtype=np.float32)
    with pytest.raises(TypeError, match="binary"):
        gpusvm.save(model, io.StringIO())
    assert not list(tmp_path.iterdir())


def records(folder):
    return json.loads((folder / "expected.json").read_text())


@SAVED_FILES
def test_saved_files_still_predict_what_they_did(path):
    """Never rewrite these files: they stand for the ones that users have."""
    record, model = records(path.parent)[path.stem], gpusvm.load(path)
    assert type(model).__name__.endswith(record["estimator"])
    expected = {method: np.array(values) for method, values in record["outputs"].items()}
    for each in model, reloaded(model):
        assert_same_outputs(outputs(each, np.array(record["X"])), expected, 1e-9)


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_every_estimator_has_a_saved_file_of_every_version(version):
    folder = DATA / f"format-{version}"
    versions = {path.stem: path.read_bytes()[8] for path in folder.glob("*.gpusvm")}
    assert versions == dict.fromkeys(records(folder), version)
    estimators = {record["estimator"] for record in records(folder).values()}
    assert estimators - {"Pipeline"} == {each[0] for each in ZOO.values()}


def test_logistic_regression_of_version_1_keeps_liblinears_objective():
    text, arrays = parts((DATA / "format-1" / "logistic-3.gpusvm").read_bytes())
    # The command's files did not name a solver.
    unnamed = text.replace(b'"solver": "liblinear", ', b"")
    assert unnamed != text
    for each in text, unnamed:
        assert gpusvm.load(io.BytesIO(sealed(each, arrays, 1))).solver == "liblinear"


def parts(data):
    size = struct.unpack_from("<Q", data, 16)[0]
    return data[32 : 32 + size], data[32 + size :]


def sealed(text, arrays, version=VERSION):
    """A file laid out as docs/formats.md says, with a correct checksum."""
    sizes = struct.pack("<IIQQ", version, zlib.crc32(text + arrays), len(text), len(arrays))
    return b"\x89GPUSVM\n" + sizes + text + arrays


def test_the_documented_layout_is_enough_to_read_the_weights():
    model, _ = fitted("logistic-3")
    text, arrays = parts(saved_bytes(model))
    assert sealed(text, arrays) == saved_bytes(model) and (32 + len(text)) % 64 == 0
    entry = json.loads(text)["model"]["weights"]["$array"]
    weights = np.frombuffer(arrays, entry["stored"], np.prod(entry["shape"]), entry["offset"])
    assert_array_equal(weights.reshape(entry["shape"]).T, model.coef_)


def test_newer_truncated_flipped_and_foreign_files_are_explained():
    data = saved_bytes(fitted("svc")[0])
    for damaged, cause in [
        (sealed(*parts(data), version=VERSION + 1), f"version {VERSION + 1}.*upgrade gpusvm"),
        (data[:-1], "1 bytes are missing"),
        (data[:24] + struct.pack("<Q", 10**15) + data[32:], "cut short"),
        (data[:-70] + bytes([data[-70] ^ 1]) + data[-69:], "checksum"),
        (data.replace(b"\n", b"\r\n"), "copied as text"),
        (pickle.dumps([1]), "pickle"),
        (b"", "empty"),
    ]:
        with pytest.raises(ValueError, match=cause):
            gpusvm.load(io.BytesIO(damaged))


@SAVED_FILES
@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::UserWarning")
def test_tampered_files_with_good_checksums_are_refused_or_work(path):
    (text, arrays), version = parts(path.read_bytes()), path.read_bytes()[8]
    X = np.array(records(path.parent)[path.stem]["X"])
    files = [sealed(mutant, arrays, version) for mutant in mutants(text, 120)]
    files += [sealed(text, mutant.ljust(len(arrays)), version) for mutant in mutants(arrays, 40)]
    refused = 0
    for data in files:
        try:
            assert len(gpusvm.load(io.BytesIO(data)).predict(X)) == len(X)
        except ValueError:
            refused += 1
    assert refused > len(files) // 3
