"""Pickles hold plain data and the public class, and those of every release open whole."""

import io
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
from helpers import to_dense
from model_zoo import ZOO, assert_same_outputs, dataset, fitted, outputs
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

import gpusvm

RELEASED = Path(__file__).parents[1] / "data" / "pickles-0"
EXPECTED = pickle.loads((RELEASED / "expected.pkl").read_bytes())


def released(name):
    return pickle.loads((RELEASED / f"{name}.pkl").read_bytes())


@pytest.mark.parametrize("again", [False, True])
@pytest.mark.parametrize("name", EXPECTED)
def test_a_released_pickle_keeps_its_answers_and_attributes(name, again):
    model, expected = released(name), EXPECTED[name]
    model, rows = pickle.loads(pickle.dumps(model)) if again else model, expected["rows"]
    if name == "frame":
        rows = pytest.importorskip("pandas").DataFrame(rows, columns=list("abcde"))
    found = {method: getattr(model, method)(rows) for method in expected["outputs"]}
    assert_same_outputs(found, expected["outputs"], atol=1e-5 if name == "float32" else 1e-12)
    assert [x.dtype for x in found.values()] == [x.dtype for x in expected["outputs"].values()]
    for key, value in expected["attributes"].items():
        same = assert_allclose if value.dtype.kind == "f" else assert_array_equal
        same(to_dense(getattr(model, key)), value, err_msg=key)
    assert type(clone(model)) is getattr(gpusvm, type(model).__name__)


def test_a_released_logistic_regression_keeps_its_objective():
    assert released("unfitted").solver == released("logistic-3").solver == "liblinear"


def test_a_released_pickle_opens_in_a_new_process():
    script = "import pickle, sys; [pickle.load(open(path, 'rb')) for path in sys.argv[1:]]"
    paths = [RELEASED / "search.pkl", RELEASED / "from-marks.pkl"]
    subprocess.run([sys.executable, "-c", script, *paths], check=True, cwd=RELEASED.parents[2])


def test_a_warm_start_survives_a_pickle():
    X, _, _ = dataset("svc-linear-3", 32)
    y = np.array(["a", "b"])[dataset("svc", 32)[1] % 2]
    cold = gpusvm.SVC().fit(X, y).n_iter_
    for model in released("strings"), pickle.loads(pickle.dumps(released("strings"))):
        assert model.fit(X, y).n_iter_ < cold / 2


class Recording(pickle.Unpickler):
    def find_class(self, module, name):
        self.names.add(f"{module}.{name}")
        return super().find_class(module, name)


@pytest.mark.parametrize("name", ZOO)
def test_a_pickle_names_only_the_public_class(name):
    model, Z = fitted(name)
    expected = outputs(model, Z)
    reader = Recording(io.BytesIO(pickle.dumps(model)))
    reader.names = set()
    assert_same_outputs(outputs(reader.load(), Z), expected)
    ours = {each for each in reader.names if not each.startswith(("numpy", "scipy"))}
    assert ours == {f"{type(model).__module__}.{ZOO[name][0]}"}


def test_a_pickle_of_a_later_release_asks_for_an_upgrade():
    state = fitted("svc")[0].__getstate__()
    state["_gpusvm_state"]["version"] += 1
    with pytest.raises(pickle.UnpicklingError, match="Upgrade gpusvm"):
        gpusvm.SVC().__setstate__(state)


@pytest.mark.parametrize("kind", [scipy.sparse.csr_array, scipy.sparse.csr_matrix])
def test_sparse_vectors_keep_their_type(kind):
    X, y, _ = dataset("svc-sparse")
    assert type(pickle.loads(pickle.dumps(gpusvm.SVC().fit(kind(X), y))).support_vectors_) is kind


def test_damaged_offsets_are_refused():
    model = released("sparsified")
    model.coef_.indptr[-1] = 0  # which SciPy's own check takes for an empty matrix
    with pytest.raises(ValueError, match="damaged"):
        pickle.loads(pickle.dumps(model))


@pytest.mark.parametrize("name", ["svc-sparse", "sparsified"])
@pytest.mark.parametrize("old", [False, True])
def test_a_damaged_index_is_refused(name, old):
    model = released(name)
    data = bytearray((RELEASED / f"{name}.pkl").read_bytes() if old else pickle.dumps(model))
    stored = model.coef_ if name == "sparsified" else model.support_vectors_
    assert scipy.sparse.issparse(stored)
    data[data.index(stored.indices.tobytes()) + 3] = 0x7F
    with pytest.raises(ValueError, match="damaged"):
        pickle.loads(data)
