"""Small fitted models of every kind, on generated data, for the tests of files and exports."""

import functools

import numpy as np
import scipy.sparse
from helpers import to_dense, to_host
from numpy.testing import assert_allclose, assert_array_equal

import gpusvm

METHODS = ("predict", "decision_function", "predict_proba")
# Each entry: the estimator, its parameters, and the number of classes (0 for a quantity).
ZOO = {
    "svc": ("SVC", {"probability": True}, 2),
    "svc-4": ("SVC", {"probability": True, "class_weight": {7: 2.0}}, 4),
    "svc-ovo-poly": ("SVC", {"kernel": "poly", "coef0": 1, "decision_function_shape": "ovo"}, 3),
    "svc-break-ties": ("SVC", {"break_ties": True, "gamma": 3.0}, 4),
    "svc-sigmoid": ("SVC", {"kernel": "sigmoid", "gamma": 0.05, "coef0": -0.3}, 2),
    "svc-linear": ("SVC", {"kernel": "linear"}, 2),
    "svc-linear-3": ("SVC", {"kernel": "linear"}, 3),
    "svc-laplacian": ("SVC", {"kernel": "laplacian"}, 3),
    "svc-precomputed": ("SVC", {"kernel": "precomputed"}, 3),
    "svc-sparse": ("SVC", {}, 3),
    "nu-svc": ("NuSVC", {"nu": 0.6}, 3),
    "svr": ("SVR", {"epsilon": 0.2}, 0),
    "svr-chi2": ("SVR", {"kernel": "chi2"}, 0),
    "svr-empty": ("SVR", {"epsilon": 100}, 0),
    "nu-svr-sparse": ("NuSVR", {"kernel": "poly", "degree": 2}, 0),
    "one-class": ("OneClassSVM", {"nu": 0.3}, 0),
    "one-class-linear": ("OneClassSVM", {"kernel": "linear"}, 0),
    "linear-svc": ("LinearSVC", {"intercept_scaling": 3}, 2),
    "linear-svc-3": ("LinearSVC", {"fit_intercept": False}, 3),
    "crammer-singer": ("LinearSVC", {"multi_class": "crammer_singer", "tol": 0.01}, 2),
    "linear-svr": ("LinearSVR", {"loss": "squared_epsilon_insensitive"}, 0),
    "logistic": ("LogisticRegression", {"l1_ratio": 1.0}, 2),
    "logistic-3": ("LogisticRegression", {"solver": "liblinear"}, 3),
    "multinomial": ("LogisticRegression", {}, 4),
    "lssvm": ("LSSVMClassifier", {"probability": True}, 2),
    "lssvm-4": ("LSSVMClassifier", {"leave_one_out": True}, 4),
    "lssvm-probability-3": ("LSSVMClassifier", {"probability": True, "n_centers": 20}, 3),
    "lssvm-primal": ("LSSVMClassifier", {"kernel": "linear"}, 3),
    "lssvm-regressor": ("LSSVMRegressor", {}, 0),
    "lssvm-targets": ("LSSVMRegressor", {}, 0),
    "svr-targets": ("SVR", {}, 0),
    "linear-svr-targets": ("LinearSVR", {"loss": "squared_epsilon_insensitive"}, 0),
    "svc-tempered": ("SVC", {"probability": True, "calibration": "temperature"}, 4),
    "svc-ovr": ("SVC", {"multi_class": "ovr"}, 4),
    "nu-svc-ovr": ("NuSVC", {"multi_class": "ovr", "nu": 0.4, "probability": True}, 3),
    "svc-labels": ("SVC", {"probability": True}, 3),
    "linear-svc-labels": ("LinearSVC", {}, 3),
    "logistic-labels": ("LogisticRegression", {}, 3),
    "lssvm-labels": ("LSSVMClassifier", {"probability": True}, 3),
}
LABELS = np.array([7, -2, 30, 0])
SMALL = b"""svm_type c_svc
kernel_type rbf
gamma 0.5
nr_class 3
total_sv 3
rho 0.1 -0.2 0.3
label 5 1 3
probA -2 -1 -3
probB 0.1 0 -0.1
nr_sv 1 1 1
SV
1 0.5 1:1 3:2
-1 1 2:1
-0.5 -1 1:-1 2:0.25
"""
SMALL_LINEAR = b"solver_type L2R_LR\nnr_class 3\nlabel 5 1 3\nnr_feature 2\nbias 2\nw\n"
SMALL_LINEAR += b"1 2 3 \n-1 0.5 0 \n0.1 0.2 -0.3 \n"


def dataset(name, n_rows=80):
    """Training rows and targets, and other rows to predict."""
    _, parameters, k = ZOO[name]
    rng = np.random.default_rng(0)
    codes = np.arange(n_rows + 60) % max(k, 1)
    X = np.abs(rng.normal(size=(len(codes), 5)) + 1.2 * np.eye(5)[codes])
    y = LABELS[codes] if k else np.sin(X[:, 0]) + X[:, 1]
    if name.endswith("targets"):
        y = np.column_stack([y, X[:, 2]])
    if name.endswith("labels"):  # the last one never applies
        y = np.column_stack([codes == 0, codes > 0, X[:, 3] > 1, codes < 0]).astype(int)
    if name.endswith("sparse"):
        X = scipy.sparse.csr_matrix(X * (X > 1.2))
    if parameters.get("kernel") == "precomputed":
        X = X @ X[:n_rows].T
    return X[:n_rows], y[:n_rows], X[n_rows:]


@functools.cache
def fitted(name):
    """The fitted estimator, which must not be changed, and rows to predict."""
    estimator, parameters, _ = ZOO[name]
    X, y, Z = dataset(name)
    return getattr(gpusvm, estimator)(**parameters).fit(X, y), Z


def outputs(model, X):
    return {name: to_host(getattr(model, name)(X)) for name in METHODS if hasattr(model, name)}


def assert_same_outputs(found, expected, atol=0.0):
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        if values.dtype.kind == "f":
            assert_allclose(found[name], values, rtol=0, atol=atol, err_msg=name)
        else:
            assert_array_equal(found[name], values)


def as_dicts(X, first_index=1):
    """Rows as the Python interfaces of LIBSVM and LIBLINEAR take them."""
    return [dict(enumerate(row, first_index)) for row in to_dense(X).tolist()]
