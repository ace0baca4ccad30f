"""LIBSVM and LIBLINEAR model files, against those libraries themselves."""

import copy
import gzip
import io
import pickle
import re
import shutil
import subprocess

import numpy as np
import pytest
import scipy.sparse
from helpers import SHARED_DATA, blobs, shared_path, to_dense
from model_zoo import (
    LABELS,
    SMALL,
    SMALL_LINEAR,
    ZOO,
    as_dicts,
    assert_same_outputs,
    dataset,
    fitted,
    outputs,
)
from mutations import mutants
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import dump_svmlight_file
from threadpoolctl import threadpool_limits

import gpusvm

svmutil = pytest.importorskip("libsvm.svmutil")
linearutil = pytest.importorskip("liblinear.liblinearutil")

LIBLINEAR = [name for name in ZOO if ZOO[name][0].startswith(("Linear", "Logistic"))]
LIBLINEAR = [name for name in LIBLINEAR if not name.endswith(("multinomial", "targets", "labels"))]
REFUSED = {
    "svr-targets": "2 targets",
    "nu-svc-ovr": "one-vs-rest probabilities",
    **dict.fromkeys(["svc-labels", "lssvm-labels"], "multilabel"),
    **dict.fromkeys(["linear-svr-targets", "linear-svc-labels", "logistic-labels"], "without supp"),
    "multinomial": "without support vectors",
    "svc-break-ties": "break_ties",
    "svc-laplacian": "laplacian kernel",
    "svr-chi2": "chi2 kernel",
    "lssvm-probability-3": "one-vs-rest probabilities",
    "lssvm-targets": "2 targets",
}
WRITTEN = [(name, "libsvm") for name in ZOO if name not in (*LIBLINEAR, *REFUSED, "svc-tempered")]
WRITTEN += [(name, "liblinear") for name in (*LIBLINEAR, "svc-linear", "one-class-linear")]
WRITTEN += [("lssvm-primal", "liblinear")]


def official(path, X, first_index=1):
    """The real library's labels, and its scores and probabilities in our order and signs."""
    text = path.read_text()
    is_linear = text.startswith("solver_type")
    model = (linearutil.load_model if is_linear else svmutil.svm_load_model)(str(path))
    predict = linearutil.predict if is_linear else svmutil.svm_predict
    rows = as_dicts(X, first_index)
    if "nu_svc" in text:
        # The same predictions; for nu-SVC, svm_predict overruns its buffer of decision values.
        model.param.svm_type = 0
    if not is_linear and "precomputed" in text:
        rows = [{0: 0} | row for row in rows]
    with threadpool_limits(1):  # LIBSVM's threads add in an order that varies from run to run
        labels, _, values = predict([], rows, model, "-q")
    result, values = {"predict": np.array(labels)}, np.array(values)
    listed = model.get_labels() if "\nlabel" in text else []
    order = np.argsort(listed)
    if len(listed) == 2:
        result["decision_function"] = values[:, 0] * (1 if order[0] else -1)
    elif listed and is_linear:
        result["decision_function"] = values[:, order]
    elif len(listed) > 2:
        table = np.zeros((len(listed), len(listed), len(rows)))
        table[np.triu_indices(len(listed), 1)] = values.T
        table = (table - table.transpose(1, 0, 2))[order][:, order]
        result["decision_function"] = table[np.triu_indices(len(listed), 1)].T
    elif "ONECLASS" in text or "one_class" in text:
        result["decision_function"], order = values[:, 0], [1, 0]
    if "decision_function" in result and model.is_probability_model():
        result["predict_proba"] = np.array(predict([], rows, model, "-q -b 1")[2])[:, order]
    return result


def assert_loads_as_official(path, X, put=lambda X: X):
    model = gpusvm.load(path)
    if "decision_function_shape" in model.get_params():
        model.set_params(decision_function_shape="ovo")
    expected = official(path, X, getattr(model, "first_index_", 1))
    if path.name == "crlf-probability.model":
        # Its coefficients add up to 3e6, and LIBSVM's own rounding exceeds 1e-9.
        exact = extended_rbf_values(path, X)
        assert_allclose(expected["decision_function"], exact, rtol=0, atol=5e-9)
        expected["decision_function"] = exact
    assert_same_outputs(outputs(model, put(X)), expected, 1e-9)
    return model


def extended_rbf_values(path, X):
    """A two-class model's values for its first label, in more digits than float64 has."""
    if np.finfo(np.longdouble).eps > 1e-18:
        pytest.skip("longdouble is float64 here")
    model = svmutil.svm_load_model(str(path))
    vectors = [[row.get(j + 1, 0) for j in range(X.shape[1])] for row in model.get_SV()]
    distances = np.square(X[:, None].astype(np.longdouble) - vectors).sum(axis=2)
    values = np.exp(-model.param.gamma * distances) @ np.ravel(model.get_sv_coef()) - model.rho[0]
    return values.astype(np.float64)


@pytest.mark.parametrize("name", [path.name for path in SHARED_DATA.glob("models/*.model")])
def test_public_models_predict_as_their_library_and_survive_rewriting(name, tmp_path):
    path = shared_path(f"models/{name}")
    model, rng = gpusvm.load(path), np.random.default_rng(0)
    if "precomputed" in name:
        X = rng.normal(size=(30, 270))
    elif hasattr(model, "support_vectors_"):
        vectors = to_dense(model.support_vectors_)
        X = vectors[rng.integers(len(vectors), size=30)]
        X = X * rng.normal(1, 0.1, X.shape)
    else:
        X = rng.normal(size=(30, model.coef_.shape[1]))
    assert_loads_as_official(path, X)
    linear = b"solver_type" in path.read_bytes()
    gpusvm.save(model, tmp_path / "copy", "liblinear" if linear else "libsvm")
    first = getattr(model, "first_index_", 1)
    assert_same_outputs(official(tmp_path / "copy", X, first), official(path, X, first))


@pytest.mark.parametrize("kernel", range(5))
@pytest.mark.parametrize("svm_type", range(5))
def test_every_libsvm_type_and_kernel_loads(svm_type, kernel, tmp_path):
    X, codes = blobs(90, classes=4 if svm_type == 0 else 2)
    y = LABELS[codes] if svm_type < 2 else X[:, 0]
    if kernel == 4:
        X = X @ X[:60].T
    rows = [{0: i + 1} | row if kernel == 4 else row for i, row in enumerate(as_dicts(X[:60]))]
    trained = svmutil.svm_train(y[:60].tolist(), rows, f"-q -b 1 -r 0.1 -s {svm_type} -t {kernel}")
    svmutil.svm_save_model(str(tmp_path / "model"), trained)
    model = assert_loads_as_official(tmp_path / "model", X[60:])
    if svm_type > 2:
        assert model.noise_scale_ == trained.get_svr_probability()


@pytest.mark.parametrize("options", ["-B -1", "-B 0", "-B 2.5"])
@pytest.mark.parametrize("solver", [0, 1, 2, 3, 4, 5, 6, 7, 11, 12, 13, 21])
def test_every_liblinear_solver_loads_and_breaks_ties_alike(solver, options, tmp_path):
    for labels in [0, 1], [1, -1], [7, -2, 30, 0], [4]:
        X, codes = blobs(classes=len(labels))
        arguments = f"-q -s {solver} {options if solver < 21 else ''}"
        trained = linearutil.train(np.take(labels, codes).tolist(), as_dicts(X), arguments)
        linearutil.save_model(str(tmp_path / "model"), trained)
        X[0] = 0
        if len(labels) > 1:
            assert_loads_as_official(tmp_path / "model", X[:9])
        elif solver < 11:
            assert gpusvm.load(tmp_path / "model").predict(X[:2]).tolist() == [4, 4]


def test_a_liblinear_file_refits_with_liblinears_objective():
    assert gpusvm.load(io.BytesIO(SMALL_LINEAR)).solver == "liblinear"


@pytest.mark.parametrize(
    ("name", "format_name"), [("svc-4", "libsvm"), ("logistic-3", "liblinear")]
)
def test_assigned_labels_keep_their_classes_in_any_order(name, format_name, tmp_path):
    model, Z = copy.deepcopy(fitted(name))
    model.classes_ = np.array([9, 1, 5, 3])[: len(model.classes_)]
    for each in format_name, "native":
        gpusvm.save(model, tmp_path / "model", each)
        assert_array_equal(gpusvm.load(tmp_path / "model").predict(Z), model.predict(Z))
    model.classes_ = model.classes_ % 4
    with pytest.raises(ValueError, match="same label"):
        gpusvm.save(model, io.BytesIO(), format_name)


def test_a_libsvm_model_of_one_class_predicts_it(tmp_path):
    X, _ = blobs()
    svmutil.svm_save_model(str(tmp_path / "m"), svmutil.svm_train([3] * 60, as_dicts(X), "-q -b 1"))
    model = gpusvm.load(tmp_path / "m")
    assert model.predict(X[:2]).tolist() == [3, 3]
    assert model.predict_proba(X[:2]).tolist() == [[1], [1]]


@pytest.mark.parametrize("text", [SMALL, SMALL_LINEAR], ids=["libsvm", "liblinear"])
def test_any_width_and_any_backend_will_do(text, tmp_path, put):
    (tmp_path / "model").write_bytes(text)
    for width in 1, 3, 4, 200:
        X = np.random.default_rng(width).normal(size=(20, width)) / np.sqrt(width)
        model = assert_loads_as_official(tmp_path / "model", X, put if width < 5 else np.asarray)
    expected = outputs(model, X)
    assert_same_outputs(outputs(model, scipy.sparse.csr_array(X)), expected, 1e-12)
    assert_same_outputs(outputs(pickle.loads(pickle.dumps(model)), X), expected)
    assert hasattr(model.fit(*blobs()), "n_features_in_")
    with pytest.raises(ValueError, match="expecting 7 features"):
        gpusvm.load(tmp_path / "model", n_features=7).predict(X)


PLAIN = "kernel_type rbf\ngamma 0.5\nnr_class 2\ntotal_sv 2\nrho 0.25\nSV\n1.5 1:1 \n-1.5 2:2 \n"


@pytest.mark.parametrize("svm_type", ["one_class", "epsilon_svr", "nu_svr"])
@pytest.mark.parametrize("probabilities", ["", "probA 0\nprobB 0\n"])
def test_e1071s_lines_of_zeros_mean_nothing(svm_type, probabilities, tmp_path):
    text, X = f"svm_type {svm_type}\n{PLAIN}", blobs(9, features=2)[0]
    (tmp_path / "plain").write_text(text)
    model = gpusvm.load(io.StringIO(text.replace("SV", f"label 0 0\n{probabilities}nr_sv 0 0\nSV")))
    assert_same_outputs(outputs(model, X), official(tmp_path / "plain", X), 1e-12)
    assert not hasattr(model, "noise_scale_")
    with pytest.raises(ValueError, match="lists classes"):
        gpusvm.load(io.StringIO(text.replace("SV", "label 1 -1\nnr_sv 1 1\nSV")))


@pytest.mark.parametrize(
    ("kernel", "changes"),
    [
        (b"rbf", {b"c_svc": b"C_SVC", b"rbf": b"RBF", b"0.5\n": b"0.500000\n"}),
        (b"polynomial\ndegree 2\ncoef0 1", {b"c_svc": b"NU_SVC", b"polynomial": b"POLY"}),
        (b"linear", {b"SV\n": b"coef \n0.5 -1e-05 2 \nSV \n"}),
        (b"linear", {b"SV\n": b"coef \n\nSV \n"}),
        (b"rbf", {b"nr_sv 1 1 1\n": b"", b"probA": b"nr_sv 1 1 1 \nprobA"}),
    ],
    ids=["svm.net", "svm.net-poly", "thundersvm-linear", "thundersvm-no-weights", "thundersvm"],
)
def test_models_of_svm_net_and_thundersvm_load(kernel, changes, tmp_path):
    text, X = SMALL.replace(b"rbf", kernel), blobs(9, features=3)[0]
    (tmp_path / "plain").write_bytes(text)
    for old, new in changes.items():
        text = text.replace(old, new)
    model = gpusvm.load(io.BytesIO(text)).set_params(decision_function_shape="ovo")
    assert_same_outputs(outputs(model, X), official(tmp_path / "plain", X), 1e-9)


@pytest.mark.parametrize("tool", ["light", "multiclass"])
def test_svmlight_is_named_when_its_model_is_refused(tool):
    with pytest.raises(ValueError, match="SVMlight"):
        gpusvm.load(io.StringIO(f"SVM-{tool} Version V6.02\n0 # kernel type\n"))


@pytest.mark.parametrize(
    ("options", "k"), [("-w0 0", 2), ("-w2 0", 3), ("-w0 0 -b 1", 3), ("-s 2 -n 1", 2)]
)
def test_an_infinite_rho_loads_and_is_written_back(options, k, tmp_path):
    X, y = blobs(classes=k)
    trained = svmutil.svm_train(y.tolist(), as_dicts(X), f"-q {options}")
    svmutil.svm_save_model(str(path := tmp_path / "model"), trained)
    gpusvm.save(gpusvm.load(path), tmp_path / "m.gpusvm")
    found = outputs(model := gpusvm.load(tmp_path / "m.gpusvm"), X)
    assert_array_equal(found["predict"], svmutil.svm_predict([], as_dicts(X), trained, "-q")[0])
    assert all(np.isfinite(values).all() for values in found.values())
    if "-b" in options:
        assert_allclose(found["predict_proba"], official(path, X)["predict_proba"], atol=1e-9)
    gpusvm.save(model, written := tmp_path / "copy.libsvm")
    ours, theirs = (re.search("rho (.*)", each.read_text())[1].split() for each in (written, path))
    assert "inf" in str(theirs) and list(map(float, ours)) == list(map(float, theirs))


def test_a_liblinear_model_remembers_index_zero_where_liblinear_does_not_look(tmp_path):
    model = gpusvm.load(
        io.StringIO("svm_type epsilon_svr\n" + PLAIN.replace("rbf", "linear").replace("1:1", "0:1"))
    )
    gpusvm.save(model, path := tmp_path / "m.liblinear")
    assert gpusvm.load(path).first_index_ == 0
    X = blobs(9, features=3)[0]
    assert_same_outputs(official(path, X), outputs(model, X), 1e-12)


def test_tied_votes_go_to_the_first_label_listed(tmp_path):
    for rho in b"rho -1 1 -1", b"rho 0 0 0":
        (tmp_path / "model").write_bytes(re.sub(rb"rho .*", rho, SMALL))
        model = assert_loads_as_official(tmp_path / "model", np.full((1, 3), 1e3))
        assert model.predict([[1e3] * 3]) == (5 if b"1" in rho else 3)


@pytest.mark.parametrize(("name", "format_name"), WRITTEN)
def test_the_libraries_and_their_commands_agree_with_what_we_write(name, format_name, tmp_path):
    (model, Z), path = fitted(name), tmp_path / "model"
    gpusvm.save(model, path, format_name)
    theirs, ours = official(path, Z), outputs(model, Z)
    if ours.get("decision_function", np.empty(0)).ndim == 2 and format_name == "libsvm":
        del theirs["decision_function"], ours["decision_function"]
    if "predict_proba" in theirs:
        # LIBSVM keeps probabilities 1e-7 from 0 and 1.
        assert_allclose(theirs.pop("predict_proba"), ours.pop("predict_proba"), atol=2e-7)
    assert_same_outputs(theirs, ours, 1e-9)
    assert_loads_as_official(path, Z)

    command = shutil.which("svm-predict" if format_name == "libsvm" else "liblinear-predict")
    # LIBLINEAR's commands before 2.40 know no one-class models.
    if command and (name, format_name) != ("one-class-linear", "liblinear"):
        precomputed = name.endswith("precomputed")
        rows = np.column_stack([np.ones(len(Z)), Z]) if precomputed else Z
        dump_svmlight_file(rows, np.zeros(Z.shape[0]), str(tmp_path / "x"), zero_based=precomputed)
        subprocess.run([command, "-q", tmp_path / "x", path, tmp_path / "out"], check=True)
        assert_allclose(np.loadtxt(tmp_path / "out"), ours["predict"], atol=1e-9)


@pytest.mark.parametrize(
    ("name", "format_name", "cause"),
    [
        *((name, "libsvm", cause) for name, cause in REFUSED.items()),
        ("logistic", "libsvm", "format='liblinear'"),
        ("multinomial", "liblinear", "multinomial.*solver='liblinear'"),
        ("svr", "liblinear", "rbf kernel"),
        ("svc", "liblinear", "probabilities"),
        ("svc-linear-3", "liblinear", "one-vs-one"),
    ],
)
def test_what_a_format_cannot_hold_is_refused_by_name(name, format_name, cause, tmp_path):
    (tmp_path / "model").write_text("old")
    with pytest.raises(ValueError, match=cause):
        gpusvm.save(fitted(name)[0], tmp_path / "model", format_name)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("labels", "cause"), [(["a", "b"], "string labels"), ([0, 2**31], "32-bit")]
)
def test_labels_that_are_not_c_ints_are_refused(labels, cause):
    X, y, _ = dataset("svc")
    for estimator, format_name in (gpusvm.SVC, "libsvm"), (gpusvm.LinearSVC, "liblinear"):
        with pytest.raises(ValueError, match=cause):
            gpusvm.save(estimator().fit(X, np.take(labels, y > 0)), io.BytesIO(), format_name)


@pytest.mark.parametrize("text", [SMALL, SMALL_LINEAR], ids=["libsvm", "liblinear"])
def test_spellings_of_a_model_load_alike(text, tmp_path):
    X, _ = blobs(9, features=3)
    expected = outputs(gpusvm.load(io.StringIO(text.decode())), X)
    (tmp_path / "model.gz").write_bytes(gzip.compress(text))
    spellings = [
        *(text.replace(b"\n", end) for end in (b"\r\n", b"\r", b" \n\n", b" # note\n")),
        b"\xef\xbb\xbf# by hand\n" + text.replace(b" ", b"\t"),
        text[:-1] if text is SMALL_LINEAR else text[:-1] + b" 3:0 ",
        text[:-1] + b" # the end",
        text.replace(b"0.5", b"5.0E-1").replace(b"label 5", b"label +5.0"),
    ]
    for file in [tmp_path / "model.gz", *map(io.BytesIO, spellings)]:
        assert_same_outputs(outputs(gpusvm.load(file), X), expected)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b"total_sv 3", b"total_sv 1000000000000", "line 5: total_sv is 1000000000000"),
        (b"total_sv 3", b"total_sv 2", "line 10: nr_sv adds up to 3"),
        (b"nr_class 3", b"nr_class 100000", "line 4: nr_class"),
        (b"nr_class 3", b"nr_class 4", "line 6: rho has 3 values"),
        (b"nr_sv 1 1 1", b"nr_sv 5 -1 -1", "nr_sv is -1"),
        (b"label 5 1 3", b"label 5 1 5", "twice"),
        (b"probB 0.1 0 -0.1\n", b"", "probB is missing"),
        (b"gamma 0.5\n", b"", "gamma is missing"),
        (b"gamma 0.5", b"gamma nan", "not finite"),
        (b"gamma 0.5", b"gamma 0,5", "must hold numbers"),
        (b"gamma 0.5", b"gamma 0.5\ngamma 1", "line 4: 'gamma' occurs twice"),
        (b"rbf", b"wavelet", "'wavelet', not one of"),
        (b"rbf", b"precomputed", "line 12: with a precomputed kernel"),
        (b"3:2", b"2147483648:2", "line 12: the index"),
        (b"-1 1 2:1", b"-1 2:1", "line 13: .* 2 coefficients"),
        (b"-1 1 2:1\n", b"", "ends after 2"),
        (b"-1 1 2:1\n", b"-1 1 2:1\n" * 2, "has more"),
        (b"0.25\n", b"0.2", "line 14: the file ends at '2:0.2' .* cut short"),
        (b"nr_feature 2", b"nr_feature 2000000000", "ends after 3"),
        (b"-1 0.5 0 \n", b"-1 0.5 0 1:2\n", "line 8: expected weights"),
    ],
)
def test_inconsistent_models_are_refused_with_their_line(old, new, cause):
    text = SMALL if old in SMALL else SMALL_LINEAR
    with pytest.raises(ValueError, match=cause):
        gpusvm.load(io.BytesIO(text.replace(old, new)))


@pytest.mark.parametrize("text", [SMALL, SMALL_LINEAR], ids=["libsvm", "liblinear"])
def test_every_truncation_is_refused(text):
    for size in range(len(text.rstrip()) + 1):
        with pytest.raises(ValueError, match="<stream>"):
            gpusvm.load(io.BytesIO(text[:size]))


def test_a_single_row_of_weights_needs_no_line_break():
    text = "solver_type L2R_L2LOSS_SVR\nnr_class 2\nnr_feature 1\nbias -1\nw\n2.5 "
    assert gpusvm.load(io.StringIO(text)).predict([[2.0]]) == 5


def test_the_largest_index_costs_no_memory():
    model = gpusvm.load(io.BytesIO(SMALL.replace(b"3:2", b"2147483646:2")))
    X, _ = blobs(9, features=2)
    assert_array_equal(model.predict(X), gpusvm.load(io.BytesIO(SMALL)).predict(X))


@pytest.mark.parametrize("text", [SMALL, SMALL_LINEAR], ids=["libsvm", "liblinear"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_mutated_models_are_refused_or_work(text):
    X, refused = blobs(5, features=3)[0], 0
    for mutant in mutants(text, 1000):
        try:
            model = gpusvm.load(io.BytesIO(mutant))
        except ValueError as error:
            assert str(error).startswith("<stream>"), mutant
            refused += 1
        else:
            assert all(len(each) == 5 for each in outputs(model, X).values())
    assert 500 < refused < 1000
