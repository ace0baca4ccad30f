"""scikit-learn's own tests and examples, under the accelerator."""

import os
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from accel_helpers import places, python
from helpers import child_environment

from gpusvm import accel

pytestmark = pytest.mark.slow

SUITES = (
    "sklearn.svm.tests",
    "sklearn.tests.test_calibration",
    "sklearn.tests.test_multiclass",
    "sklearn.ensemble.tests.test_bagging",
    "sklearn.feature_selection.tests",
    "sklearn.model_selection.tests",
)
# The folder examples/svm of scikit-learn's source distribution, which its wheels lack.
FOLDER = os.environ.get("SKLEARN_SVM_EXAMPLES")
EXAMPLES = sorted(Path(FOLDER).glob("plot_*.py")) if FOLDER else []
# The figures, by their place, that show a fit whose result `tol` does not settle.
OTHER_PICTURES = {
    # The sigmoid kernel's problem is not convex, and each solver finds its own local optimum.
    "plot_svm_kernels": (4, 5),
    # LIBSVM's float32 kernel values keep it from the optimum: of a cubic kernel on unscaled rows,
    # and in the corners of a grid that reaches C=1e10 and gamma=1e-9.
    "plot_svm_regression": (0,),
    "plot_rbf_parameters": (1,),
}
NUMBER = re.compile(r"(-?\d+\.?\d*(?:e[-+]?\d+)?)")


@pytest.mark.parametrize("suite", SUITES)
def test_scikit_learns_tests_pass(suite, tmp_path):
    support = str(Path(__file__).parents[1] / "support")
    path = os.pathsep.join([support, child_environment()["PYTHONPATH"]])
    options = "-q", "-p", "accel_suite", "-p", "no:cacheprovider", "--pyargs", suite
    done = python("-m", "pytest", *options, folder=tmp_path, timeout=850, PYTHONPATH=path)
    assert done.returncode == 0, done.stdout[-5000:]
    assert re.search(r"^\w*SV\w* +fit +cpu ", done.stdout, re.MULTILINE)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_prints_and_draws_the_same(example, figures, capsys):
    from matplotlib import pyplot

    def run():
        np.random.seed(0)  # some examples draw unseeded data
        runpy.run_path(str(example), run_name="__main__")
        pictures = []
        for number in pyplot.get_fignums():
            (canvas := pyplot.figure(number).canvas).draw()
            pictures.append(np.array(canvas.buffer_rgba(), np.int16))
        pyplot.close("all")
        return NUMBER.split(capsys.readouterr().out), pictures

    expected_text, expected_pictures = run()
    assert expected_pictures
    for device in "auto", "cpu":
        accel.install(device)
        text, pictures = run()
        accel.uninstall()
        assert places() == {"cpu"} or (device == "auto" and places())
        assert text[::2] == expected_text[::2]
        numbers = [np.array(each[1::2], float) for each in (text, expected_text)]
        np.testing.assert_allclose(*numbers, atol=1e-3)
        for place, (found, expected) in enumerate(zip(pictures, expected_pictures, strict=True)):
            if place in OTHER_PICTURES.get(example.stem, ()):
                continue
            # A boundary that moves by `tol` shades its own pixels a little differently.
            assert (abs(found - expected).max(axis=2) > 32).mean() < 0.01
