"""Scripts under `gpusvm.accel`, against the same scripts on plain scikit-learn."""

import sys

from .harness import OURS, Case, Job, compare
from .harness.programs import program

# The whole process is timed. Its argument is a number of fits, or of rows.
SCRIPTS = {
    "start-up": (0, "import sklearn.svm"),
    "tiny fits": (
        1000,
        """
import sys
from sklearn.datasets import load_iris
from sklearn.svm import SVC
X, y = load_iris(return_X_y=True)
costs = [1 + i / 100 for i in range(int(sys.argv[1]))]
print(max(SVC(C=C).fit(X[::2], y[::2]).score(X[1::2], y[1::2]) for C in costs))
""",
    ),
    "large fit": (
        30_000,
        """
import sys
from sklearn.datasets import make_classification
from sklearn.svm import SVC
X, y = make_classification(int(sys.argv[1]), 20, n_informative=10, random_state=0)
print(SVC().fit(X[::2], y[::2]).score(X[1::2], y[1::2]))
""",
    ),
}


def script_job(contender, settings, name):
    path, (size, code) = settings.scratch / "script.py", SCRIPTS[name]
    path.write_text(code, encoding="utf-8")
    accelerator = ("-m", "gpusvm.accel") * (contender == OURS)
    line = "env", "CUDA_VISIBLE_DEVICES=", sys.executable, *accelerator, path
    run = program(*line, str(settings.size(size, 40)))
    return Job(run, lambda printed: {"accuracy": float(printed.split()[0])} if size else {})


test_accel = compare(
    [
        Case("accel", name, script_job, (name,), ("sklearn",), targets={"delay": 0.1})
        for name in SCRIPTS
    ]
)
