"""A data file that counts features from 0 or from 1 is read rightly, or the command stops."""

from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from sklearn.datasets import dump_svmlight_file, load_digits

import gpusvm
from gpusvm.cli import main

DOUBT = "cannot tell whether the file counts features from 0 or from 1"
BASES = pytest.mark.parametrize("zero_based", [True, False])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rows(empty=(), n=60, seed=0):
    """Dense rows whose `empty` columns are zero, and a target that depends on the others."""
    X = np.random.default_rng(seed).normal(size=(n, 5)).round(3)
    X[:, list(empty)] = 0
    return X, X @ [0.1, 1, -2, 3, 0.2]


def dump(name, X, y=None, zero_based=True):
    dump_svmlight_file(X, np.zeros(X.shape[0]) if y is None else y, name, zero_based=zero_based)


def predicted(options=""):
    """The command's predictions, or None if it stopped."""
    Path("out").unlink(missing_ok=True)
    status = main(f"predict -q {options} test model out".split())
    assert Path("out").exists() == (status == 0)
    return None if status else np.loadtxt("out")


def linear():
    return gpusvm.LinearSVR(loss="squared_epsilon_insensitive")


@BASES
@pytest.mark.parametrize("empty", [(), (0,), (4,)])
@pytest.mark.parametrize("n_rows", [1, 60])
@pytest.mark.parametrize("estimator", [gpusvm.SVR, linear])
def test_a_model_from_arrays_shows_which_column_is_empty(estimator, n_rows, empty, zero_based):
    model, (X, _) = estimator().fit(*rows(empty)), rows(empty, n_rows, seed=1)
    gpusvm.save(model, "model")
    dump("test", X, zero_based=zero_based)
    assert_allclose(predicted(), model.predict(X))


@BASES
@pytest.mark.parametrize("trained_empty", [(), (0, 4)])
def test_without_evidence_the_command_asks(trained_empty, zero_based, capsys):
    model, (X, _) = gpusvm.SVR().fit(*rows(trained_empty)), rows((0, 4), seed=1)
    X[:, 1:4] *= [1, 0, 1] if not trained_empty else [0, 1, 0]
    gpusvm.save(model, "model")
    dump("test", X, zero_based=zero_based)
    assert predicted() is None and DOUBT in capsys.readouterr().err
    assert_allclose(predicted("--zero-based" if zero_based else "--one-based"), model.predict(X))


def test_weights_that_an_l1_penalty_made_zero_are_no_evidence():
    X, y = rows()
    model = gpusvm.LinearSVC(penalty="l1", C=0.1).fit(X, X[:, 1:].sum(axis=1) > 0)
    assert (model.coef_[0] != 0).tolist() == [False, True, True, True, True]
    gpusvm.save(model, "model")
    dump("test", rows((4,))[0], y, zero_based=False)
    assert predicted() is None


def sparse_words():
    """Frequent features among unused ones, as after hashing; none at either end."""
    rng = np.random.default_rng(0)
    X = np.zeros((300, 500))
    X[:, rng.choice(np.arange(5, 495), 80, replace=False)] = rng.random((300, 80)) < 0.1
    return scipy.sparse.csr_matrix(X), X @ rng.normal(size=500)


@BASES
@pytest.mark.parametrize(
    "data", [lambda: rows((0,), 300), sparse_words, lambda: load_digits(return_X_y=True)]
)
@pytest.mark.parametrize("format_name", ["native", "libsvm", "liblinear"])
def test_no_format_shifts_a_file_without_index_zero(format_name, data, zero_based, capsys):
    X, y = data()
    model = (linear() if format_name == "liblinear" else gpusvm.SVR()).fit(X[:200], y[:200])
    gpusvm.save(model, "model", format_name)
    dump("test", X[200:300], zero_based=zero_based)
    found = predicted()
    if zero_based and format_name == "libsvm":
        assert found is None and DOUBT in capsys.readouterr().err
        found = predicted("--zero-based")
    assert_allclose(found, model.predict(X[200:300]), atol=1e-9)


def words_of_every_frequency():
    rng = np.random.default_rng(0)
    shares = np.r_[0.02, rng.permutation(np.geomspace(0.02, 0.5, 38)), 0.02]
    X = 1.0 * (rng.random((400, 40)) < shares)
    return X, X @ rng.normal(size=40)


@pytest.mark.parametrize(
    ("data", "format_name"),
    [(words_of_every_frequency, "libsvm"), (rows, "libsvm"), (rows, "liblinear")],
)
def test_a_first_feature_that_only_the_test_file_lacks_shifts_nothing(data, format_name, capsys):
    X, y = data()
    model = (linear() if format_name == "liblinear" else gpusvm.SVR()).fit(X, y)
    gpusvm.save(model, "model", format_name)
    X[:, 0] = 0
    dump("test", X)
    assert predicted() is None and DOUBT in capsys.readouterr().err
    assert_allclose(predicted("--zero-based"), model.predict(X), atol=1e-9)


@pytest.mark.parametrize("data", [words_of_every_frequency, rows])
def test_a_one_based_file_may_lack_a_rare_last_feature(data):
    X, y = data()
    X[:, -1] = np.arange(len(X)) < 5
    gpusvm.save(model := gpusvm.SVR().fit(X, y), "model", "libsvm")
    dump("test", X[5:], zero_based=False)
    assert_allclose(predicted(), model.predict(X[5:]), atol=1e-9)


def unlike_columns(n=300):
    """Every feature has a scale of its own, and both ends are often zero."""
    rng = np.random.default_rng(0)
    X = rng.uniform(1, 2, (n, 8)) * [1, 30, 0.1, -5, 200, 1, -0.02, 9]
    X[:, [0, -1]] *= rng.random((n, 2)) < 0.5
    return X, (X / np.abs(X).max(axis=0)) @ rng.normal(size=8)


def read_rightly(X, y, expected, zero_based):
    """Whether the command answers. If so, it must be right."""
    dump("test", X, y, zero_based)
    if (found := predicted()) is not None:
        assert_allclose(found, expected, atol=1e-9)
    return found is not None


@pytest.mark.parametrize("n_rows", [1, 2, 5])
@pytest.mark.parametrize("format_name", ["native", "libsvm"])
def test_the_vectors_values_tell_the_numbering_of_a_few_rows(format_name, n_rows):
    X, y = unlike_columns()
    gpusvm.save(model := gpusvm.SVR(epsilon=0).fit(X, y), "model", format_name)
    for Z in np.split(X[~X[:, [0, -1]].any(axis=1)][:20], 20 // n_rows):
        assert read_rightly(Z, None, model.predict(Z), zero_based=False)
        assert read_rightly(Z, None, model.predict(Z), True) == (format_name == "native")


@pytest.mark.parametrize("n_rows", [1, 3])
@pytest.mark.parametrize("format_name", ["libsvm", "liblinear"])
def test_a_few_rows_that_could_be_either_stop_the_command(format_name, n_rows):
    model = (linear() if format_name == "liblinear" else gpusvm.SVR()).fit(*rows())
    gpusvm.save(model, "model", format_name)
    for seed in range(5):
        X, _ = rows((0,), n_rows, seed)
        assert not read_rightly(X, None, model.predict(X), zero_based=True)
        assert read_rightly(X, None, model.predict(X), zero_based=False)


@pytest.mark.parametrize("n_classes", [0, 2, 3])
def test_labels_tell_the_numbering_of_sparse_rows_for_a_linear_model(n_classes):
    X, y = words_of_every_frequency()
    y = np.digitize(y, np.quantile(y, np.arange(1, n_classes) / n_classes)) if n_classes else y
    dump("train", X, y, zero_based=False)
    assert main(f"train-linear -q -s {2 if n_classes else 11} train model".split()) == 0
    plain = ~X[:, [0, -1]].any(axis=1)
    Z, true, expected = X[plain], y[plain], gpusvm.load("model").predict(X[plain])
    assert not read_rightly(Z, true, expected, zero_based=True)
    for labels in true, None, np.sort(true):  # a file that is numbered alike is never refused
        for n_rows in 1, 4, 30, 300:
            part = None if labels is None else labels[:n_rows]
            assert read_rightly(Z[:n_rows], part, expected[:n_rows], zero_based=False)

    gpusvm.save(gpusvm.load("model", n_features=40), "model", "liblinear")  # as if from arrays
    gpusvm.save(gpusvm.load("model"), "model", "liblinear")
    for zero_based in True, False:
        assert read_rightly(Z, true, expected, zero_based)
        assert not read_rightly(Z, None, expected, zero_based)


TRAINERS = pytest.mark.parametrize(
    "command", ["train -s 3", "train-linear -s 11", "train-linear -s 11 --format native"]
)


@TRAINERS
@pytest.mark.parametrize(("in_training", "in_test"), [((), (0,)), ((0,), ()), ((0,), (0,))])
def test_a_model_from_the_command_keeps_its_files_numbering(command, in_training, in_test, capsys):
    X, _ = rows(in_test, seed=1)
    found = []
    for zero_based in False, True:
        dump("train", *rows(in_training), zero_based)
        dump("test", X, zero_based=zero_based)
        assert main(f"{command} -q -e 1e-9 train model".replace("-s 3", "-s 3 -g 0.2").split()) == 0
        found.append(predicted())
    assert_allclose(*found, atol=1e-6)
    if in_training:
        assert predicted("--zero-based") is None and "drop it" in capsys.readouterr().err


@TRAINERS
@BASES
def test_a_file_numbered_unlike_the_training_file_is_not_shifted(command, zero_based, capsys):
    dump("train", *rows(), zero_based)
    assert main(f"{command} -q train model".split()) == 0
    dump("test", rows(seed=1)[0], zero_based=zero_based)
    expected = predicted()
    dump("test", rows(seed=1)[0], zero_based=not zero_based)
    found = predicted()
    if zero_based:
        assert found is None and DOUBT in capsys.readouterr().err
        found = predicted("--one-based")
    assert_allclose(found, expected)


@BASES
def test_scale_applies_ranges_to_the_features_that_they_came_from(zero_based, capsys):
    dump("train", *rows(), zero_based)
    dump("test", *rows(), not zero_based)
    assert main(["scale", "-s", "range", "train"]) == 0
    expected = capsys.readouterr().out
    assert main(["scale", "-r", "range", "test"]) == 1 and DOUBT in capsys.readouterr().err
    assert (
        main(["scale", "-r", "range", "--one-based" if zero_based else "--zero-based", "test"]) == 0
    )
    assert capsys.readouterr().out == expected
