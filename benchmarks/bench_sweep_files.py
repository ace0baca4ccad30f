"""The command, files, conversions and compression, at shapes drawn from ``SWEEP_SEED``."""

import pickle
import re
import shutil

import numpy as np
from sklearn.datasets import dump_svmlight_file, load_svmlight_file

from .bench_formats import command
from .harness import OURS, Case, Job, compare
from .harness.optimality import default_gamma
from .harness.shapes import SEED, draw_cost, draw_shape, generate

LINEAR_SOLVERS = (0, 1, 2, 3, 4, 5, 6, 7, 11, 12, 13)


def file_rows(features, classes):
    return 3e6 / (features + 4) / (classes / 2) ** 0.5


def kernel_rows(features, classes):
    return min((1e10 / (features + 8)) ** 0.5, file_rows(features, classes))


def drawn(start, count, most_rows, classifies=lambda index: True):
    """Shapes in the upper tenfold range of rows, where a command does more than start, and a C."""
    for index in range(count):
        rng = np.random.default_rng([SEED, start + index])
        shape = draw_shape(rng, classifies(index), most_rows)
        most = min(most_rows(shape.features, max(shape.classes, 2)), 200_000)
        rows = max(shape.rows, round(most * 10 ** -rng.random()))
        yield index, shape._replace(rows=rows, dtype="float64"), draw_cost(rng)


def data_file(shape, settings):
    path = settings.scratch / f"{shape.seed}.txt"
    if not path.exists():
        X, y = generate(shape, settings)[:2]
        X = X.copy()
        values = X.data if shape.sparse else X
        values[:] = values.round(5)
        dump_svmlight_file(X, y, str(path), zero_based=False)
    return path


def kernel_options(shape, settings, C):
    return "-c", str(C), "-g", str(default_gamma(generate(shape, settings).X))


def model_file(shape, settings, trainer):
    path = settings.scratch / f"{shape.seed}.model"
    if not path.exists():
        options = kernel_options(shape, settings, 1) if trainer == "train" else ()
        command(OURS, trainer, *options, data_file(shape, settings), path)()
    return path


def training_score(shape, settings, model):
    files = data_file(shape, settings), model, settings.scratch / "predicted"
    return {"training score": re.search(r"= (\S+)", command(OURS, "predict", *files)())[1]}


def train_job(contender, settings, shape, name, C, solver):
    options = ("-c", str(C)) if name == "train-linear" else kernel_options(shape, settings, C)
    model = settings.scratch / contender
    run = command(
        contender, name, "-q", "-s", str(solver), *options, data_file(shape, settings), model
    )
    return Job(run, lambda _: {} if settings.small else training_score(shape, settings, model))


def predict_job(contender, settings, shape, trainer):
    files = data_file(shape, settings), model_file(shape, settings, trainer)
    run = command(contender, "predict", *files, settings.scratch / contender)
    return Job(run, lambda printed: {"accuracy": re.search(r"= (\S+)", printed)[1]})


def scale_job(contender, settings, shape):
    limit = ("-l", "0") * shape.sparse
    run = command(contender, "scale", *limit, data_file(shape, settings))
    return Job(run, lambda printed: {"characters": len(printed)})


def tune_job(contender, settings, shape):
    grid = "-log2c", "-1,7,4", "-log2g", "-1,-9,-4", "-out", "null"
    helpers = ("-gnuplot", "null", "-svmtrain", shutil.which("svm-train") or "") * (
        contender != OURS
    )
    run = command(contender, "tune", *grid, *helpers, data_file(shape, settings))
    return Job(run, lambda printed: {"best accuracy": printed.split()[-1]})


def convert_job(contender, settings, shape, format_name):
    files = model_file(shape, settings, "train"), settings.scratch / "converted"
    return Job(command(contender, "convert", "--format", format_name, *files))


def parse_job(contender, settings, shape):
    import gpusvm

    read, path = (
        gpusvm.load_data if contender == OURS else load_svmlight_file,
        data_file(shape, settings),
    )
    return Job(lambda: read(path), lambda data: {"entries": data[0].nnz})


def model_job(contender, settings, shape, action):
    """The yardstick is a round trip through pickle, which copies the arrays and checks nothing."""
    import gpusvm

    data, path = generate(shape, settings), settings.scratch / "saved"
    model = gpusvm.SVC().fit(data.X, data.y)
    theirs = gpusvm.to_sklearn(model)
    if contender == "pickle":
        return Job(
            lambda: (path.write_bytes(pickle.dumps(theirs)), pickle.loads(path.read_bytes()))
        )
    if action == "compress":
        return Job(
            lambda: gpusvm.compress(model, data.X, size=0.1),
            lambda small: {"agreement": small.agreement_, "vectors": len(small.support_)},
        )
    if action == "save and load":
        return Job(lambda: (gpusvm.save(model, path), gpusvm.load(path)))
    return Job(lambda: gpusvm.to_sklearn(gpusvm.from_sklearn(theirs)))


def command_cases():
    def case(title, setup, *args, peer="libsvm"):
        targets = {"peer": 2 if peer == "libsvm" else 1.2} if peer else {}
        return Case("sweep command", title, setup, args, (peer,) * bool(peer), (), targets)

    for index, shape, C in drawn(7000, 3, kernel_rows, lambda index: index < 2):
        args = shape, "train", C, 0 if shape.classes else 3
        yield case(f"train {shape} C{C:g}", train_job, *args)
        if index < 2:
            yield case(f"predict {shape}", predict_job, shape, "train")
            kind = ("native", "c")[index]
            yield case(f"convert to {kind} {shape}", convert_job, shape, kind, peer=None)
    for index, shape, C in drawn(7100, 11, file_rows, lambda index: LINEAR_SOLVERS[index] < 10):
        args = shape, "train-linear", C, LINEAR_SOLVERS[index]
        yield case(f"train-linear -s {args[3]} {shape} C{C:g}", train_job, *args, peer="liblinear")
        if index < 2:
            yield case(f"predict linear {shape}", predict_job, *args[:2], peer="liblinear")
        elif index < 5:
            yield case(f"scale {shape}", scale_job, shape)
    for _, shape, _ in drawn(7200, 2, lambda *sizes: kernel_rows(*sizes) / 10):
        yield case(f"tune {shape}", tune_job, shape)


def python_cases():
    for _, shape, _ in drawn(7300, 4, file_rows):
        yield Case(
            "sweep load_data", str(shape), parse_job, (shape,), ("sklearn",), (), {"peer": 2}
        )
    for _, shape, _ in drawn(7400, 3, kernel_rows):
        for action in "save and load", "from_sklearn and to_sklearn", "compress":
            yardstick = ("pickle",) * (action != "compress")
            yield Case(
                "sweep models", f"{action} {shape}", model_job, (shape, action), (), yardstick
            )


test_command = compare(list(command_cases()))
test_python = compare(list(python_cases()))
