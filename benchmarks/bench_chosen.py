"""SVC on the data sets named by --sets, which may be the user's own files."""

from .harness import Case, compare
from .harness.estimators import (
    CPU_PEERS,
    GPU_PEERS,
    PREDICTION_PEERS,
    Fit,
    fit_job,
    predict_job,
)


def cases(settings):
    fits, device = [Fit("SVC", name) for name in settings.sets], settings.device
    peers = CPU_PEERS if device == "cpu" else GPU_PEERS
    for fit in fits:
        yield Case("chosen fit", fit.data, fit_job, (fit,), peers, device=device)
    for fit in fits * (device == "cpu"):
        yield Case("chosen predict", fit.data, predict_job, (fit, "predict"), PREDICTION_PEERS)


test_chosen = compare(cases)
