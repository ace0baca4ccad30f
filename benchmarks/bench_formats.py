"""The command as a whole process, reading data and models, and compression."""

import importlib
import io
import pickle
import re
import shutil

from .harness import OURS, Case, Job, Unavailable, compare, datasets
from .harness.programs import program, python

PREFIXES = {"libsvm": "svm-", "liblinear": "liblinear-"}  # of Debian's programs
SKLEARN_PREDICT = """
import pathlib, pickle, sys
import numpy as np
from sklearn.datasets import load_svmlight_file
X, y = load_svmlight_file(sys.argv[1])
labels = pickle.loads(pathlib.Path(sys.argv[2]).read_bytes()).predict(X.toarray())
np.savetxt(sys.argv[3], labels, "%g")
print(f"Accuracy = {100 * np.mean(labels == y):g}%")
"""


def plain_file(name, settings):
    """A data set as uncompressed text, which is all that LIBSVM's commands read."""
    path, source = settings.scratch / f"{name}.txt", datasets.find(name, settings)
    if source is None:
        raise Unavailable(f"no {name} in the data folder")
    if not path.exists():
        module = {".bz2": "bz2", ".gz": "gzip"}.get(source.suffix)
        with (importlib.import_module(module) if module else io).open(source, "rb") as file:
            lines = file.readlines()
        path.write_bytes(b"".join(lines[:: len(lines) // settings.size(len(lines))]))
    return path


def command(contender, name, *arguments):
    """A function that runs gpusvm's command, or the peer's, and returns what it printed."""
    if contender == OURS:
        return python("-m", "gpusvm", name, *arguments)
    theirs = PREFIXES[contender] + {"train-linear": "train", "tune": "grid"}.get(name, name)
    if not shutil.which(theirs):
        raise Unavailable(f"no {theirs}")
    return program(theirs, *arguments)


def model_file(name, settings, format_name="libsvm"):
    path = settings.scratch / f"{name}.{format_name}"
    if not path.exists():
        command(OURS, "train", "--format", format_name, plain_file(name, settings), path)()
    return path


def train_job(contender, settings, name):
    run = command(contender, "train", plain_file(name, settings), settings.scratch / contender)
    return Job(run, lambda printed: {"objective": float(re.search(r"obj = (\S+),", printed)[1])})


def predict_job(contender, settings, name, test_name):
    files = (
        plain_file(test_name, settings),
        model_file(name, settings),
        settings.scratch / contender,
    )
    run = command(contender, "predict", *files)
    return Job(run, printed_accuracy)


def printed_accuracy(printed):
    return {"accuracy": float(re.search(r"= (\S+)%", printed)[1]) / 100}


def pipeline_job(contender, settings, name):
    """A saved scaler and `SVC` through the command, or the same pickled, through a script."""
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    import gpusvm

    model = make_pipeline(StandardScaler(), gpusvm.SVC()).fit(*datasets.load(name, settings)[:2])
    path = settings.scratch / "pipeline"
    files = plain_file(name, settings), path, settings.scratch / "labels.txt"
    if contender == OURS:
        gpusvm.save(model, path)
        return Job(command(OURS, "predict", *files), printed_accuracy)
    path.write_bytes(pickle.dumps(gpusvm.to_sklearn(model)))
    return Job(python("-c", SKLEARN_PREDICT, *files), printed_accuracy)


def scale_job(contender, settings, name):
    return Job(command(contender, "scale", plain_file(name, settings)))


def help_job(contender, settings):
    return Job(command(contender, "--help"))


def parse_job(contender, settings, name):
    path = plain_file(name, settings)
    if contender == OURS:
        from gpusvm import load_data as read
    else:
        from sklearn.datasets import load_svmlight_file as read
    return Job(lambda: read(path), lambda data: {"entries": data[0].nnz})


def load_job(contender, settings, name, format_name):
    if contender == OURS:
        from gpusvm import load

        path = model_file(name, settings, format_name)
    else:
        from libsvm.svmutil import svm_load_model as load

        path = model_file(name, settings)
    return Job(lambda: load(str(path)))


def compressed_job(contender, settings, name):
    """Prediction with a tenth of the vectors, beside prediction with all of them."""
    import gpusvm

    data, path = datasets.load(name, settings), model_file(name, settings, "native")
    model = original = gpusvm.load(path)
    if contender == OURS:
        model = gpusvm.compress(original, data.X, size=0.1)

    def check(labels):
        agreement = float((labels == original.predict(data.Z)).mean())
        return {"agreement": agreement, "vectors": len(model.support_)}

    return Job(lambda: model.predict(data.Z), check)


SETS = {"a9a": "a9a.t", "cod-rna": "cod-rna"}
SMALL = "heart_scale", "heart_scale"
LIBSVM = ("libsvm",)

test_formats = compare(
    [
        *(
            Case("command", f"train {n}", train_job, (n,), LIBSVM, targets={"peer": 5})
            for n in SETS
        ),
        *(
            Case("command", f"predict {n}", predict_job, (n, test), LIBSVM, targets={"peer": 5})
            for n, test in SETS.items()
        ),
        *(Case("command", f"scale {n}", scale_job, (n,), LIBSVM) for n in SETS),
        Case("command", "help", help_job, targets={"seconds": 0.4}),
        Case("command", "small predict", predict_job, SMALL, LIBSVM, targets={"seconds": 0.4}),
        Case("command", "pipeline letter", pipeline_job, ("letter",), ("sklearn",)),
        *(Case("parse", n, parse_job, (n,), ("sklearn",), targets={"peer": 3}) for n in SETS),
        *(
            Case("load", f"{kind} {n}", load_job, (n, kind), LIBSVM, targets=targets)
            for kind, targets in (("native", {"peer": 10}), ("libsvm", {}))
            for n in SETS
        ),
        Case("compress", "predict a9a", compressed_job, ("a9a",), ceilings=("original",)),
    ]
)
