"""SVC on the CPU: fit and `decision_function` on dense data, and the cost of a tiny call."""

from .harness import Case, compare, datasets
from .harness.baselines import gemm_job
from .harness.estimators import (
    PREDICTED_ROWS,
    PREDICTION_PEERS,
    Fit,
    fit_job,
    predict_job,
)

NARROW = ["letter", "cod-rna", "skin", "ijcnn1-12"]
WIDE = ["a9a", "fashion10:10000", "fashion2:20000"]  # more than 64 features
GENERATED = ["10000x32", "10000x64"]


def decision_job(contender, settings, fit):
    """Work is counted in the floating-point operations of the rows-by-vectors product."""
    if contender == "gemm":
        return gemm_job(settings)
    job = predict_job(contender, settings, fit, "decision_function")
    n_features = datasets.load(fit.data, settings).X.shape[1]
    job.work = 2 * settings.size(PREDICTED_ROWS) * job.check(None)["vectors"] * n_features
    return job


def fit_case(group, data, C, **targets):
    fit = Fit("SVC", data, {} if C == 1 else {"C": C})
    return Case(group, f"{data} C{C}", fit_job, (fit,), fit.cpu_peers, targets=targets)


def decision_case(data, **targets):
    args, wide = (Fit("SVC", data),), "gemm" in targets
    group = "decision_function " + ("wide" if wide else "narrow")
    return Case(group, data, decision_job, args, PREDICTION_PEERS, ("gemm",) * wide, targets, True)


def tiny_case(name, setup, *args):
    return Case("tiny", name, setup, args, ("sklearn",), targets={"peer": 1})


IRIS, LETTER = Fit("SVC", "iris"), Fit("SVC", "letter")

# Classes that overlap more than nu allows, many free variables, and very many pairs of classes.
HARD = [
    Fit("NuSVC", "overlap-5000x2:2"),
    Fit("NuSVC", "overlap-3000x8:2"),
    Fit("NuSVR", "overlap-3000x5", {"C": 100}),
    Fit("SVC", "3000x300", {"C": 10}),
    Fit("SVC", "embeddings-3000x64:300"),
]

test_fit = compare([fit_case("fit", data, C, peer=5) for data in NARROW + WIDE for C in (1, 10)])
test_generated = compare([fit_case("generated", data, 1) for data in GENERATED])
test_hard = compare(
    [Case("hard", str(fit), fit_job, (fit,), PREDICTION_PEERS, targets={"peer": 5}) for fit in HARD]
)
test_decision_function = compare(
    [decision_case(data, peer=4) for data in NARROW + GENERATED]
    + [decision_case(data, peer=2, gemm=0.8) for data in WIDE]
)
test_tiny = compare(
    [
        tiny_case("iris fit", fit_job, IRIS),
        tiny_case("iris predict", predict_job, IRIS, "predict", 150),
        tiny_case("iris one row", predict_job, IRIS, "predict", 1),
        tiny_case("letter one row", predict_job, LETTER, "predict", 1),
        tiny_case("a9a one row", predict_job, Fit("SVC", "a9a"), "predict", 1),
    ]
)
