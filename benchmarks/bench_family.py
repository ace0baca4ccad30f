"""The other kernel estimators, sparse data and probabilities on the CPU."""

from .harness import Case, compare
from .harness.estimators import PREDICTION_PEERS, Fit, fit_job, predict_job

REGRESSION = ["cadata:scaled", "abalone"]
CLASSIFICATION = ["cod-rna", "letter"]
SPARSE = ["a9a", "w8a", "news4", "sms-spam"]

# A group's name, the least speed-up of its fits, and the fits.
GROUPS = [
    (
        "family",
        4,
        [Fit(estimator, data) for estimator in ("SVR", "NuSVR") for data in REGRESSION]
        + [Fit(form, data) for form in ("NuSVC", "OneClassSVM") for data in CLASSIFICATION],
    ),
    ("sparse", 2, [Fit("SVC", f"{data}:sparse") for data in SPARSE]),
    ("probability", 6, [Fit("SVC", data, {"probability": True}) for data in CLASSIFICATION]),
]


def predict_case(group, fit):
    args = fit, "predict_proba" if group == "probability" else "predict"
    peers = tuple(peer for peer in PREDICTION_PEERS if peer in fit.cpu_peers)
    return Case(f"{group} predict", str(fit), predict_job, args, peers, targets={"peer": 3})


test_fit = compare(
    [
        Case(f"{group} fit", str(fit), fit_job, (fit,), fit.cpu_peers, targets={"peer": aim})
        for group, aim, fits in GROUPS
        for fit in fits
    ]
)
test_predict = compare([predict_case(group, fit) for group, _, fits in GROUPS for fit in fits])
