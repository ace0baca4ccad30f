"""Linear models and LS-SVM on the CPU, at shapes drawn from ``SWEEP_SEED`` and at tenfold sizes."""

import numpy as np

from . import bench_linear
from .harness import OURS, Case, Job, Unavailable, compare
from .harness.estimators import score
from .harness.optimality import default_gamma
from .harness.shapes import SEED, Shape, between, draw_cost, draw_shape, generate

N_FITS, N_PREDICTIONS, N_LSSVM = 48, 14, 16
OBJECTIVES = list(bench_linear.OBJECTIVES)
METHODS = ["LinearSVC.predict", "LogisticRegression.predict_proba", "LinearSVR.predict"]
OBJECTIVE_OF = {"LinearSVC": "hinge", "LogisticRegression": "logistic", "LinearSVR": "absolute"}
# With no limit, scikit-learn goes on to its `tol` too.
NO_LIMIT = 10**9
EQUAL = 1e-4  # the share by which a peer's objective may exceed ours


def linear_rows(features, classes):
    return 2e7 / (features + 4) / (classes / 2) ** 0.75


def linear_job(contender, settings, shape, name, C):
    """A peer counts only if it reaches our objective. scikit-learn gets tighter `tol`s to try."""
    library, _, tol = contender.partition("@")
    ours, short = (settings.scratch / f"{name} {shape} {shape.seed} {end}" for end in "ab")
    if tol and not short.exists():
        raise Unavailable("not needed")
    if tol:
        short.unlink()
    data = generate(shape, settings)
    params = {"max_iter": NO_LIMIT, "tol": float(tol or bench_linear.TOL)}
    job = bench_linear.fit_job(
        library, name, data.X, data.y, C, **params if library == "sklearn" else {}
    )

    def check(fitted):
        figures = job.check(fitted)
        if contender == OURS:
            ours.write_text(figures["objective"])
        elif (excess := float(figures["objective"]) / float(ours.read_text()) - 1) > EQUAL:
            if library == "sklearn":
                short.touch()
            raise Unavailable(f"objective {excess:.1e} higher")
        return figures

    return Job(job.run, check)


def linear_case(index):
    rng, name = np.random.default_rng([SEED, 3000 + index]), OBJECTIVES[index % len(OBJECTIVES)]
    shape = draw_shape(rng, name not in ("absolute", "squared"), linear_rows)
    if name == "crammer_singer":
        shape = shape._replace(classes=max(shape.classes, 3))
    C, peers = draw_cost(rng), ("sklearn", "sklearn@1e-6", "sklearn@1e-8", "liblinear")
    title = f"{name} {shape} C{C:g}"
    return Case("linear sweep fit", title, linear_job, (shape, name, C), peers, (), {"peer": 1.2})


def batch_of(data, settings, batch):
    return data.Z[np.arange(settings.size(batch)) % data.Z.shape[0]]


def batch_size(index, shape, width=0):
    return min(10 ** (index % 7), 5 * 10**7 // max(shape.features + shape.classes, width))


def predict_job(contender, settings, shape, method, batch):
    import gpusvm

    data, (estimator, name) = generate(shape, settings), method.split(".")
    model = getattr(gpusvm, estimator)(C=0.01).fit(data.X, data.y)
    if contender != OURS:
        # With several classes its probabilities are a softmax, which is as much work as ours.
        ours, model = model, bench_linear.estimator_maker(contender, OBJECTIVE_OF[estimator], [])()
        model.coef_, model.intercept_, model.n_features_in_ = (
            ours.coef_,
            ours.intercept_,
            shape.features,
        )
        model.classes_ = np.unique(data.y)
    Z, call = batch_of(data, settings, batch), getattr(model, name)
    return Job(lambda: call(Z))


def predict_case(index):
    rng, method = np.random.default_rng([SEED, 4000 + index]), METHODS[index % len(METHODS)]
    shape = draw_shape(rng, "SVR" not in method, lambda *_: 1000)
    batch = batch_size(index, shape)
    title, targets = f"{method} {shape} batch{batch}", {"peer": 2 if batch == 1 else 1.2}
    args = shape, method, batch
    return Case("linear sweep predict", title, predict_job, args, ("sklearn",), (), targets)


def smallest_c_job(contender, settings, shape):
    if contender == OURS:
        from gpusvm import l1_min_c
    else:
        from sklearn.svm import l1_min_c
    data = generate(shape, settings)
    return Job(lambda: l1_min_c(data.X, data.y), lambda C: {"C": f"{C:.5g}"})


def smallest_c_case(index):
    shape = draw_shape(np.random.default_rng([SEED, 5000 + index]), True, linear_rows)
    return Case("l1_min_c", str(shape), smallest_c_job, (shape,), ("sklearn",))


def lssvm_maker(contender, shape, params):
    """scikit-learn's ridge models. `KernelRidge` has no intercept, and so a little less to do."""
    if contender == OURS:
        import gpusvm

        estimator = gpusvm.LSSVMClassifier if shape.classes else gpusvm.LSSVMRegressor
        return lambda: estimator(**params)
    from sklearn.kernel_ridge import KernelRidge
    from sklearn.linear_model import Ridge, RidgeClassifier

    alpha = 1 / params["C"]
    if params["kernel"] == "linear":
        return lambda: (RidgeClassifier if shape.classes else Ridge)(alpha=alpha, tol=1e-6)

    class Classifier(KernelRidge):
        def fit(self, X, y):
            targets = np.where(y[:, None] == np.unique(y), 1, -1).astype(X.dtype)
            return super().fit(X, targets[:, 1:] if targets.shape[1] == 2 else targets)

        def predict(self, X):
            values = super().predict(X)
            return values.argmax(axis=1) if values.shape[1] > 1 else 1 * (values[:, 0] > 0)

    kernel = {"kernel": params["kernel"], "gamma": params["gamma"], "coef0": 0}
    return lambda: (Classifier if shape.classes else KernelRidge)(alpha=alpha, **kernel)


def lssvm_job(contender, settings, shape, params, batch):
    """A fit or, given a `batch`, a prediction."""
    data = generate(shape, settings)
    make = lssvm_maker(
        contender, shape, params | {"gamma": params["gamma"] * default_gamma(data.X)}
    )
    name = "Classifier" if shape.classes else "Regressor"
    if contender != OURS and not batch:  # it would solve in float32, and miss our residual
        data = data._replace(X=data.X.astype(np.float64))
    if not batch:
        return Job(lambda: make().fit(data.X, data.y), lambda fit: score(fit, data, settings, name))
    model, Z = make().fit(data.X, data.y), batch_of(data, settings, batch)
    return Job(lambda: model.predict(Z), lambda _: score(model, data, settings, name))


def lssvm_case(index, predicts):
    rng = np.random.default_rng([SEED, 6000 + 100 * predicts + index])
    kernel = ["rbf", "linear", "rbf", "poly", "linear", "rbf", "laplacian", "linear"][index % 8]
    most = 1000 if predicts else 6000
    shape = draw_shape(rng, index % 3 > 0, linear_rows if kernel == "linear" else lambda *_: most)
    params = {"kernel": kernel, "C": draw_cost(rng), "gamma": float(f"{between(rng, 0.1, 10):.0g}")}
    batch = predicts * batch_size(index, shape, 0 if kernel == "linear" else shape.rows)
    title = (
        f"{kernel} {shape} C{params['C']:g} gamma{params['gamma']:g}" + f" batch{batch}" * predicts
    )
    group, target = f"lssvm sweep {'predict' if predicts else 'fit'}", 2
    targets = {"peer": 1.2 if kernel == "linear" else target}
    return Case(group, title, lssvm_job, (shape, params, batch), ("sklearn",), (), targets)


def tenfold_job(contender, settings, shape, name):
    """The work is the entries of X, so equal rates mean that time grows as they do."""
    if name == "lssvm":
        job = lssvm_job(contender, settings, shape, {"kernel": "linear", "C": 1, "gamma": 1}, 0)
    else:
        job = linear_job(contender, settings, shape, name, 1.0)
    job.work = shape.rows * shape.features
    return job


def tenfold_cases():
    for name in [*OBJECTIVES, "lssvm"]:
        classes = {"absolute": 0, "squared": 0, "crammer_singer": 3}.get(name, 2)
        for rows in 100_000, 1_000_000:
            shape = Shape(rows, 20, classes, False, "float64", SEED)
            yield Case("linear tenfold", f"{name} {shape}", tenfold_job, (shape, name))


test_fit = compare([linear_case(index) for index in range(N_FITS)])
test_predict = compare([predict_case(index) for index in range(N_PREDICTIONS)])
test_smallest_c = compare([smallest_c_case(index) for index in range(4)])
test_lssvm_fit = compare([lssvm_case(index, False) for index in range(N_LSSVM)])
test_lssvm_predict = compare([lssvm_case(index, True) for index in range(N_LSSVM // 2)])
test_tenfold = compare(list(tenfold_cases()))
