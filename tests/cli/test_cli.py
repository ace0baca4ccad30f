"""The command, against LIBSVM's and LIBLINEAR's own where they are installed."""

import gzip
import io
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
from helpers import blobs, child_environment, shared_path
from model_zoo import LABELS, SMALL, SMALL_LINEAR, as_dicts, fitted
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax
from sklearn.datasets import dump_svmlight_file
from sklearn.model_selection import LeaveOneOut, cross_val_predict

import gpusvm
from gpusvm.cli import COMMANDS, blocks, main, scale
from gpusvm.formats.files import STOP_SIGNALS
from gpusvm.formats.rows import data_blocks

NUMBER = r"-?\d+\.?\d*(?:e[-+]\d+)?"


def dump(name, X, y, zero_based=False):
    dump_svmlight_file(X, y, name, zero_based=zero_based)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command line in a folder that has three data files; returns what it printed."""
    monkeypatch.chdir(tmp_path)
    X, y = blobs(90, classes=3)
    X = X.round(3) * (np.abs(X) > 0.3)
    dump("three", X, LABELS[y])
    dump("two", X, 2 * (y > 0) - 1)
    dump("quantity", X, (X[:, 0] + np.sin(3 * X[:, 1])).round(3))

    def run(line, status=0):
        found = main(line.split())
        printed = capsys.readouterr()
        assert found == status, printed.err
        run.errors = printed.err
        return printed.out

    return run


@pytest.fixture
def small_blocks(monkeypatch):
    for module in blocks, scale:
        monkeypatch.setattr(
            module, "data_blocks", lambda reader, **_: data_blocks(reader, block_bytes=300)
        )


def tool(line):
    if not shutil.which(line.split()[0]):
        pytest.skip(f"no {line.split()[0]}")
    return subprocess.run(line.split(), capture_output=True, text=True, check=True).stdout


def assert_same_text(ours, theirs, atol):
    assert re.sub(NUMBER, "N", ours).splitlines() == re.sub(NUMBER, "N", theirs).splitlines()
    assert_allclose(*(np.array(re.findall(NUMBER, t), float) for t in (ours, theirs)), 1e-5, atol)


@pytest.mark.parametrize(
    "arguments",
    [
        "three",
        "-c 4 -g 0.7 -w7 2 -w-2 0.5 -h 0 -m 5 three",
        "-t 1 -d 2 -r 0.5 -g 0 two",
        "-t 0 two",
        "-c inf -g 3 -w7 2 three",
        "-t 3 -g 0.01 -r -1e-1 two",
        "-s 1 -n 0.4 three",
        "-s 2 -n 0.25 two",
        "-s 3 -p 0.2 quantity",
        "-s 4 -c 2 quantity",
    ],
)
def test_train_and_predict_print_and_write_what_libsvm_does(run, arguments):
    data = arguments.split()[-1]
    printed = run(f"train -e 1e-7 {arguments}"), tool(f"svm-train -e 1e-7 {arguments} theirs")
    assert_same_text(*(re.sub(r"[.*]+\n|#iter = \d+", "", text) for text in printed), atol=1e-3)
    headers = (Path(name).read_text().split("SV")[0] for name in (f"{data}.model", "theirs"))
    assert_same_text(*headers, atol=1e-3)
    Path("test").write_text(Path(data).read_text().replace("\n", " 9:0.3\n"))
    ours = run(f"predict test {data}.model out")
    assert ours == tool(f"svm-predict test {data}.model expected")
    assert_allclose(np.loadtxt("out"), np.loadtxt("expected"), atol=1e-9)


@pytest.mark.parametrize("arguments", ["two", "three", "-s 3 quantity", "-s 5 two"])
def test_probability_files_match_svm_predict(run, arguments, small_blocks):
    data = arguments.split()[-1]
    run(f"train -b 1 {arguments} model")
    for option in "-b 0", "-b 1":
        ours = run(f"predict {option} {data} model out")
        assert ours == tool(f"svm-predict {option} {data} model expected")
        assert_same_text(Path("out").read_text(), Path("expected").read_text(), atol=1e-6)


def test_one_class_marks_and_noise_scale_match_libsvm(run):
    svmutil = pytest.importorskip("libsvm.svmutil")
    X, y = gpusvm.load_data("quantity")
    run("train -s 2 -b 1 -e 1e-8 quantity model")
    theirs = svmutil.svm_train(y, as_dicts(X), "-q -s 2 -b 1 -e 1e-8")
    # Rows on the boundary fall to either side by rounding, which shifts the quantiles a little.
    assert_allclose(gpusvm.load("model").density_marks_, theirs.prob_density_marks[:10], atol=0.3)
    dump("test", X * 0.9, y)
    run("predict -b 1 test model out")
    labels, _, chances = svmutil.svm_predict(
        [], as_dicts(X * 0.9), svmutil.svm_load_model("model"), "-q -b 1"
    )
    assert Path("out").read_text().startswith("label normal outlier\n")
    assert_allclose(np.loadtxt("out", skiprows=1), np.column_stack([labels, chances]))
    run("train -s 3 -b 1 quantity model")
    theirs = svmutil.svm_train(y, as_dicts(X), "-q -s 3 -b 1")
    assert gpusvm.load("model").noise_scale_ == pytest.approx(theirs.get_svr_probability(), 0.2)


def test_precomputed_rows_may_come_in_any_order(run):
    X, y = blobs(30)
    serials = np.random.default_rng(0).permutation(30)
    dump("kernel", np.column_stack([serials + 1, (X @ X.T)[serials]]), y[serials], zero_based=True)
    run("train -t 4 -e 1e-7 kernel model")
    run("predict --decision-values kernel model out")
    tool("svm-predict kernel model expected")
    table = np.loadtxt("out", skiprows=1)
    assert_array_equal(table[:, 0], np.loadtxt("expected"))
    values = gpusvm.SVC(kernel="linear", tol=1e-7).fit(X, y).decision_function(X[serials])
    assert_allclose(table[:, 1], values * (1 if y[serials[0]] else -1), atol=1e-4)


def test_decision_values_have_libsvm_order_and_signs(run):
    svmutil = pytest.importorskip("libsvm.svmutil")
    Path("model").write_bytes(SMALL)
    run("predict --decision-values three model out")
    rows = as_dicts(gpusvm.load_data("three")[0])
    labels, _, values = svmutil.svm_predict([], rows, svmutil.svm_load_model("model"), "-q")
    assert Path("out").read_text().startswith("labels 5 1 3\n")
    assert_allclose(np.loadtxt("out", skiprows=1), np.column_stack([labels, values]), atol=1e-12)


@pytest.mark.parametrize(
    ("line", "estimator"),
    [
        ("train three", lambda: gpusvm.SVC(gamma=0.25)),
        ("train -s 5 -c 3 three", lambda: gpusvm.LSSVMClassifier(gamma=0.25, C=3)),
        ("train -s 6 quantity", lambda: gpusvm.LSSVMRegressor(gamma=0.25)),
        ("train -s 3 -e 1e-6 quantity", lambda: gpusvm.SVR(gamma=0.25, tol=1e-6)),
        (
            "train-linear -s 0 -e 1e-6 -B 1 three",
            lambda: gpusvm.LogisticRegression(solver="liblinear", tol=1e-6),
        ),
    ],
)
def test_training_and_cross_validation_match_the_estimators(run, line, estimator):
    data = line.split()[-1]
    Path(data).write_text("".join(Path(data).read_text().splitlines(keepends=True)[:24]))
    X, y = gpusvm.load_data(data)
    predicted = cross_val_predict(estimator(), X, y, cv=LeaveOneOut())
    figures = [100 * np.mean(predicted == y)]
    if data == "quantity":
        figures = [np.mean((predicted - y) ** 2), np.corrcoef(predicted, y)[0, 1] ** 2]
    printed = run(f"{line} -v 30")
    assert "leave-one-out" in run.errors and not Path(f"{data}.model").exists()
    assert_allclose(np.array(re.findall(f"= ({NUMBER})", printed), float), figures, rtol=1e-3)
    for option in "", "--format native":
        assert run(f"{line} model -q {option}") == ""
        assert_allclose(
            gpusvm.load("model").predict(X), estimator().fit(X, y).predict(X), atol=1e-4
        )


def test_tune_reports_the_best_of_its_cross_validations(run):
    last = run("tune -log2c -3,3,3 -log2g 1,-3,-2 -v 3 -e 1e-6 -out grid three").splitlines()[-1]
    rates = []
    for line in Path("grid").read_text().splitlines():
        log2c, log2g, rate = (float(word.split("=")[1]) for word in line.split())
        printed = run(f"train -v 3 -e 1e-6 -c {2**log2c} -g {2**log2g} three")
        assert printed == f"Cross Validation Accuracy = {rate:g}%\n"
        rates.append((-rate, 2**log2c, 2**log2g))
    assert len(rates) == 9 and last == "{1} {2} {0:g}".format(-min(rates)[0], *min(rates)[1:])
    assert len(run("tune -s 6 -t 0 -log2c 0,2,1 quantity").splitlines()) == 4


@pytest.mark.parametrize(
    "arguments",
    [f"-s {s} -B 1.5 -w7 2 three" for s in range(8)]
    + ["-c 0.3 two", "-s 4 two", "-s 0 -B 1 -R two", "-s 21 -n 0.3 two"]
    + [f"-s {s} -p 0.2 quantity" for s in (11, 12, 13)],
)
def test_train_linear_finds_liblinear_weights(run, arguments):
    linearutil = pytest.importorskip("liblinear.liblinearutil")
    *options, data = arguments.split()
    if "21" in options:
        dump(data, *(each + 2 for each in blobs()))
    X, y = gpusvm.load_data(data)
    linearutil.save_model(
        "theirs", linearutil.train(y, as_dicts(X), ["-q", "-e", "1e-5", *options])
    )
    run(f"train-linear -e 1e-5 {arguments}")
    assert_same_text(Path(f"{data}.model").read_text(), Path("theirs").read_text(), atol=0.03)
    if "21" not in options:
        option = "-b 1" if options[1] in ("0", "6", "7") else ""
        ours = run(f"predict {option} {data} {data}.model out")
        assert ours == tool(f"liblinear-predict {option} {data} {data}.model expected")
        assert_same_text(Path("out").read_text(), Path("expected").read_text(), atol=1e-6)


@pytest.mark.parametrize(
    "arguments",
    [f"-s {s} -B 1 three" for s in (1, 3, 5, 6, 7)]
    + ["-s 1 two", "-s 12 quantity", "-s 13 quantity"],
)
def test_train_linear_closes_with_liblinear_lines(run, arguments):
    def closing(text):
        return "\n".join(re.findall(r"^(?:Objective|nSV|#nonzeros).*", text, re.MULTILINE))

    ours, theirs = (
        closing(command(f"{name} -c 0.1 -e 1e-6 {arguments}"))
        for command, name in ((run, "train-linear"), (tool, "liblinear-train"))
    )
    assert_same_text(ours, theirs, atol=1e-3)


@pytest.mark.parametrize("arguments", ["-s 0 two", "three", "-s 11 -p 0.3 -c 0.01 quantity"])
def test_linear_search_tries_what_liblinear_does_and_keeps_the_best(run, arguments):
    ours, theirs = run(f"train-linear -C {arguments}"), tool(f"liblinear-train -C {arguments}")
    for line in 0, 1, -1:
        assert re.sub(NUMBER, "", ours.splitlines()[line]).split() == (
            re.sub(NUMBER, "", theirs.splitlines()[line]).split()
        )
    assert ours.splitlines()[1].split("\t")[:-1] == theirs.splitlines()[1].split("\t")[:-1]
    scores = [float(line.split("=")[-1]) for line in ours.splitlines() if line.startswith("log2c")]
    best = float(re.findall(NUMBER, ours)[-1])
    assert best == (min if "11" in arguments else max)(scores)


@pytest.mark.parametrize("options", ["", "-l 0", "-l -2.5 -u 1.5 -y -1 1"])
def test_scale_is_svm_scale_to_the_byte(run, options, small_blocks):
    Path("data").write_text(Path("quantity").read_text().replace("\n", " 7:2\n") + "1 7:2 9:-4\n")
    assert run(f"scale {options} -s ours data") == tool(f"svm-scale {options} -s theirs data")
    assert Path("ours").read_text() == Path("theirs").read_text()
    Path("test").write_text("3 2:90 8:1\n-1\n")
    assert run("scale -r theirs test") == tool("svm-scale -r ours test")
    assert "feature index 8" in run.errors


def test_scale_reads_a_pipe_index_zero_and_huge_indices(run, monkeypatch):
    text = b"1 0:2 2000000000:4\n2 0:6\n3 0:3 2000000000:1\n"
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text)))
    expected = "1 0:-1 2000000000:1 \n2 0:1 2000000000:-1 \n3 0:-0.5 2000000000:-0.5 \n"
    assert run("scale -s range -") == expected
    Path("data").write_bytes(text)
    assert run("scale -r range data") == expected


def test_native_models_take_either_base_and_keep_string_labels(run, small_blocks):
    X, y = blobs()
    model = gpusvm.SVC().fit(X, np.array(["ham", "not ham"])[y])
    gpusvm.save(model, "model")
    expected = [label.replace("not ham", '"not ham"') for label in model.predict(X)]
    for zero_based in True, False:
        dump("data", X, y, zero_based)
        assert run("predict data model -").splitlines() == expected
    Path("data").write_text(Path("data").read_text() + "1 0:1\n")
    run("predict data model out", status=1)
    assert "line 61" in run.errors and not Path("out").exists()


@pytest.mark.parametrize("command", ["predict {} model -", "scale -r range {}"])
def test_unknown_labels_are_read_as_libsvm_reads_them(run, command):
    run("train three model")
    run("scale -s range three")
    Path("test").write_text("nan 1:1 4:2\nNaN 2:-1 3:1\ninf 4:1\n7 1:2\n")
    ours = run(command.format("test"))
    theirs = tool("svm-" + command.format("test").replace(" -", " out", command.endswith("-")))
    assert ours == (Path("out").read_text() if "predict" in command else theirs)
    assert "scale" in command or run.errors == theirs
    run("train test", status=1)
    assert "line 1: nan is not finite" in run.errors


@pytest.mark.parametrize(
    ("idle", "rest"),
    [
        ("-n 0 -p -1 -d -1", "two"),
        ("-g -1 -r x", "-t 0 two"),
        ("-c 0 -w1 -1", "-s 1 two"),
        ("-c -1 -p -1", "-s 2 two"),
        ("-n 7 -w1 -1", "-s 3 quantity"),
        ("-p -1", "-s 4 quantity"),
    ],
)
def test_options_that_the_type_ignores_may_have_any_value(run, idle, rest):
    run(f"train {idle} {rest} with")
    run(f"train {rest} without")
    assert Path("with").read_text() == Path("without").read_text()


@pytest.mark.parametrize("command", ["train three", "train-linear three", "convert model"])
def test_the_suffix_of_the_output_decides_its_format(run, command):
    Path("model").write_bytes(SMALL)
    for name, start in [("m.gpusvm", b"\x89GPUSVM"), ("m.C", b"/* A "), ("m.c.gz", b"/* A ")]:
        run(f"{command} {name}")
        content = Path(name).read_bytes()
        assert (gzip.decompress(content) if name.endswith(".gz") else content).startswith(start)
    run(f"{command} --format native m.c")
    assert "format: native" in run("info m.c")


@pytest.mark.skipif(sys.platform == "win32", reason="Windows ends a process without a signal")
@pytest.mark.parametrize("stop", STOP_SIGNALS)
def test_a_stopped_command_leaves_the_old_output_and_no_scratch_file(run, stop):
    Path("model").write_bytes(SMALL)
    Path("out").write_text("old")
    before = set(Path().iterdir())
    script = f"""if True:
        import signal, sys, gpusvm.cli
        signal.signal({stop:d}, signal.SIG_DFL)  # undoes a nohup around pytest
        sys.exit(gpusvm.cli.main())
    """
    command = [sys.executable, "-c", script, "predict", "-", "model", "out"]
    options = {"env": child_environment(), "stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL}
    with subprocess.Popen(command, **options) as child:
        child.stdin.write(b"1 1:1 2:1 3:1 4:1\n" * 250_000)  # returns once a block has been scored
        child.send_signal(stop)
        assert child.wait(60) == -stop
    assert set(Path().iterdir()) == before and Path("out").read_text() == "old"


def test_a_reader_that_leaves_ends_the_command_quietly(run):
    Path("model").write_bytes(SMALL)
    Path("data").write_bytes(b"1 1:1 2:1 3:1 4:1\n" * 100_000)
    command = [sys.executable, "-m", "gpusvm", "predict", "-q", "data", "model", "-"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=child_environment(), **pipes) as child:
        child.stdout.close()
        assert (child.stderr.read(), child.wait(60)) == (b"", 141)


def test_a_name_that_the_output_cannot_encode_is_escaped(run):
    gpusvm.save(gpusvm.SVC().fit([[0], [1]], ["\u72ac", "\u732b"]), "model")
    environment = child_environment() | {"PYTHONIOENCODING": "cp1252"}  # as in Windows' pipes
    command = [sys.executable, "-m", "gpusvm", "info", "model"]
    assert rb"'\u72ac' '\u732b'" in subprocess.check_output(command, env=environment)


def test_a_multinomial_model_predicts_its_softmax(run):
    model, Z = fitted("multinomial")
    gpusvm.save(model, "model")
    dump("test", Z, np.zeros(len(Z)))
    run("predict -b 1 test model out")
    expected = np.column_stack([model.predict(Z), softmax(model.decision_function(Z), axis=1)])
    assert_allclose(np.loadtxt("out", skiprows=1), expected, atol=1e-6)


def test_a_file_with_one_class_trains_and_predicts(run):
    Path("one").write_text("4 1:1\n4 1:2\n")
    for command in "train -b 1", "train -s 1", "train -s 5", "train-linear":
        run(f"{command} one")
        assert run("predict -q one one.model -") == "4\n4\n"
    for command in "train -b 1", "train -s 5 -b 1", "train-linear -s 0 -n 0 -p -1":
        run(f"{command} one")
        assert run("predict -q -b 1 one one.model -") == "labels 4\n4 1\n4 1\n"
    run("train -b 1 one")
    assert "100%" in tool("svm-predict -b 1 one one.model out")
    run("train one")
    assert "100%" in tool("svm-predict one one.model out")


@pytest.mark.parametrize("svm_type", [0, 1])
def test_folds_that_keep_one_class_predict_it(run, svm_type):
    Path("pair").write_text("1 1:1\n-1 2:1\n")
    assert run(f"train -s {svm_type} -v 2 pair") == "Cross Validation Accuracy = 0%\n"


def test_convert_and_info(run):
    Path("model").write_bytes(SMALL)
    run("convert model model.gpusvm")
    run("convert --format libsvm model.gpusvm back")
    assert Path("back").read_bytes().replace(b" \n", b"\n") == SMALL
    assert "#define N_FEATURES 6" in run("convert --format c --features 6 model -")
    facts = dict(line.split(": ") for line in run("info model.gpusvm").splitlines())
    assert {"format": "native", "classes": "1 3 5", "support vectors": "3"}.items() <= facts.items()
    Path("linear").write_bytes(SMALL_LINEAR)
    assert "LogisticRegression" in run("info linear") and "one-vs-rest" in run("info linear")
    gpusvm.save(fitted("multinomial")[0], "softmax")
    run("convert softmax copy.gpusvm")
    assert "probabilities: multinomial" in run("info copy.gpusvm")
    assert "numpy" in run("versions")


@pytest.mark.parametrize("line", ["train -b 1 three", "train -s 5 three", "train-linear three"])
@pytest.mark.parametrize("xp", [pytest.param("cupy", marks=pytest.mark.gpu)], indirect=True)
def test_the_device_option_changes_no_label(run, line, xp):
    printed = []
    for device in "cpu", "cuda":
        run(f"{line} -e 1e-5 --device {device} model")
        printed.append(run(f"predict --device {device} --decision-values three model -"))
    assert_same_text(*printed, atol=1e-3)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "no command"),
        ("fit two", "unknown command 'fit'"),
        ("train", "required: training_set_file"),
        ("train -x 1 two", "unrecognized"),
        ("train -c -1 two", "'-1' is not a positive number"),
        ("train -s 9 two", "not one of 0, 1"),
        ("train missing", "missing: No such file"),
        ("train table", "table, line 1: '1,2,3' looks like a CSV"),
        ("train quantity", "line 1: the class label"),
        ("train -s 1 -n 0.9 two", "infeasible"),
        ("train -t 4 two", "line 1: with a precomputed kernel"),
        ("train -t 5 two", "--format native"),
        ("train two two", "would replace the input"),
        ("train two nowhere/model", "folder does not exist"),
        ("train two .", "it is a folder"),
        ("train --device tpu two", "device must be"),
        ("train-linear -R two", "-R needs -B 1"),
        ("train-linear -C -s 1 two", "only available"),
        ("tune -log2c 1,0,1 two", "begin,end,step"),
        ("predict model two out", "looks like a data file"),
        ("predict model model out", "this is a model file"),
        ("predict empty model out", "no rows"),
        ("predict -b 1 two model out", "no probability estimates"),
        ("predict two model model", "would replace the input"),
        ("scale -l 2 two", "not below"),
        ("scale -r two two", "not a file of scaling ranges"),
        ("convert model out", "add --format"),
        ("convert --format liblinear model out", "cannot hold"),
    ],
)
def test_errors_are_one_line_and_leave_nothing_behind(run, line, cause):
    Path("table").write_text("1,2,3\n")
    Path("empty").touch()
    gpusvm.save(fitted("nu-svc")[0], "model")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert run(line, status=1) == ""
    assert re.fullmatch(f"gpusvm: error: .*{re.escape(cause)}.*\n", run.errors)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_help_lists_every_command_and_its_options(run):
    for name in COMMANDS:
        assert name in run("--help") and f"usage: gpusvm {name}" in run(f"{name} --help")


def test_the_command_imports_only_what_it_needs(run):
    script = """if True:
        import sys
        from gpusvm.cli import main
        for line, unwanted in [
            ("--help", "numpy"),
            ("predict two model out", "scipy"),
            ("train-linear sparse linear", "scipy"),
            ("predict sparse linear out", "scipy"),
            ("train sparse kernel", "scipy"),
            ("predict sparse kernel out", "scipy"),
            ("train -v 2 two", "sklearn"),
            ("train -s 5 two", "sklearn"),
            ("train-linear two", "sklearn"),
        ]:
            assert main(line.split()) == 0 and unwanted not in sys.modules, line
    """
    Path("model").write_bytes(SMALL)
    dump("sparse", scipy.sparse.random(200, 900, 0.02, "csr", random_state=0), np.arange(200) % 2)
    done = subprocess.run(
        [sys.executable, "-c", script], env=child_environment(), capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()


@pytest.mark.parametrize(
    ("name", "tuned", "published"),
    [
        ("svmguide1", "-c 2 -g 2", ["66.925", "96.15", "96.875"]),
        ("svmguide3", "-c 128 -g 0.125", ["2.43902", "12.1951", "87.8049"]),
    ],
)
def test_the_practical_guide_gives_its_published_accuracies(run, name, tuned, published):
    shutil.copy(shared_path(f"{name}.bz2"), "train.bz2")
    shutil.copy(shared_path(f"{name}.t.bz2"), "test.bz2")
    Path("train.scale").write_text(run("scale -l -1 -u 1 -s range train.bz2"))
    Path("test.scale").write_text(run("scale -r range test.bz2"))
    recipes = [("", "bz2"), ("", "scale"), (tuned, "scale")]
    for (options, suffix), accuracy in zip(recipes, published, strict=True):
        run(f"train {options} train.{suffix}")
        printed = run(f"predict test.{suffix} train.{suffix}.model out")
        correct, count = map(int, re.search(r"(\d+)/(\d+)", printed).groups())
        # One row lies 2e-4 from this boundary, which is within the solvers' tolerance.
        in_doubt = accuracy == "96.15"
        assert abs(correct - round(float(accuracy) * count / 100)) <= in_doubt
