"""svm-train's options, which ``train`` and ``tune`` share."""

from __future__ import annotations

from collections.abc import Callable

from ..formats.libsvm import ESTIMATORS, KERNEL_PARAMETERS
from . import options as read
from .options import Options, Parser

# In the order of -s and -t.
TYPES = (*ESTIMATORS.values(), "LSSVMClassifier", "LSSVMRegressor")
KERNELS = ("linear", "poly", "rbf", "sigmoid", "precomputed", "laplacian", "chi2")
# The estimator's parameters that each type takes, and the options that hold them.
PARAMETERS = {
    "SVC": {"C": "cost"},
    "NuSVC": {"nu": "nu"},
    "OneClassSVM": {"nu": "nu"},
    "SVR": {"C": "cost", "epsilon": "epsilon"},
    "NuSVR": {"C": "cost", "nu": "nu"},
    "LSSVMClassifier": {"C": "cost", "solver": "solver", "n_centers": "centers"},
    "LSSVMRegressor": {"C": "cost", "solver": "solver", "n_centers": "centers"},
}
TYPE_HELP = """type of model
  0 C-SVC   1 nu-SVC   2 one-class   3 epsilon-SVR   4 nu-SVR
  5 LS-SVM classifier   6 LS-SVM regressor"""
KERNEL_HELP = """kernel
  0 linear   1 polynomial   2 RBF   3 sigmoid   4 precomputed
  5 laplacian   6 chi-squared (LIBSVM's format holds neither)"""


def _takes(parameter: str) -> Callable[[Options], bool]:
    """Whether the chosen type or kernel has this parameter."""
    return lambda options: (
        parameter in PARAMETERS[TYPES[options.svm_type]]
        or parameter in KERNEL_PARAMETERS.get(KERNELS[options.kernel_type], ())
    )


def add_options(parser: Parser) -> None:
    option = parser.option
    option("-s", "svm_type", read.code(range(len(TYPES))), 0, TYPE_HELP)
    option("-t", "kernel_type", read.code(range(len(KERNELS))), 2, KERNEL_HELP)
    option("-d", "degree", read.whole(0), 3, "degree of the polynomial", _takes("degree"))
    text = "kernel scale (default 1 / largest index)"
    option("-g", "gamma", read.NON_NEGATIVE, None, text, _takes("gamma"))
    text = "constant of the polynomial and sigmoid kernels"
    option("-r", "coef0", read.FINITE, 0.0, text, _takes("coef0"))
    option("-c", "cost", read.POSITIVE_OR_INF, 1.0, "C, or inf for a hard margin", _takes("C"))
    option("-n", "nu", read.FRACTION, 0.5, "nu of types 1, 2 and 4", _takes("nu"))
    text = "half-width of epsilon-SVR's tube"
    option("-p", "epsilon", read.NON_NEGATIVE, 0.1, text, _takes("epsilon"))
    option("-m", "cachesize", read.POSITIVE_OR_INF, 100.0, "kernel cache in MB")
    option("-e", "tolerance", read.POSITIVE, None, "when to stop (default 0.001; LS-SVM 1e-6)")
    option("-h", "shrinking", read.SWITCH, 1, "whether to shrink, 0 or 1")
    option("-b", "probability", read.SWITCH, 0, "whether to fit probabilities, 0 or 1")
    option("--solver", "solver", str, "auto", "LS-SVM: auto, cholesky, cg, stored_cg, primal")
    option("--centers", "centers", read.whole(1), None, "LS-SVM: approximate with so many rows")
    parser.add_training()
