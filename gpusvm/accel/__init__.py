"""Run code that uses ``sklearn.svm`` on gpusvm's solvers, without changing it.

The classes stay scikit-learn's own. Only their calls of LIBSVM and LIBLINEAR are replaced, so
parameters, checks, attributes and pickles are the same with and without it.
"""

from __future__ import annotations

from . import session
from .ledger import Report, Row

__all__ = ["Report", "Row", "install", "report", "uninstall"]


def install(device: str = "auto") -> None:
    """Send the fits and predictions of ``sklearn.svm``'s estimators to gpusvm.

    It reaches estimators and names that exist already, joblib's workers, and the processes that
    `multiprocessing` starts afterwards. A second call changes the device and keeps the report.

    Parameters
    ----------
    device : {"auto", "cpu", "cuda", "cuda:N"}, default="auto"
        "auto" goes by each job's size: one too small to gain stays with scikit-learn, and a large
        one goes to a GPU if there is one. Any other value takes every job, however small.

    Examples
    --------
    >>> import gpusvm.accel
    >>> from sklearn.svm import SVC
    >>> gpusvm.accel.install(device="cpu")
    >>> SVC().fit([[0.0], [1.0]], ["no", "yes"]).predict([[0.9]]).tolist()
    ['yes']
    >>> [(row.method, row.where) for row in gpusvm.accel.report()]
    [('fit', 'cpu'), ('predict', 'cpu')]
    >>> gpusvm.accel.uninstall()
    """
    session.start(device)


def uninstall() -> None:
    """Give all work back to scikit-learn, in workers too. Fitted estimators keep working."""
    session.stop()


def report() -> Report:
    """Say what has run where since `install`, in this process and its workers.

    Returns
    -------
    Report
        After `uninstall`, it covers the time up to then.
    """
    return session.report()


def load_ipython_extension(shell: object) -> None:
    install()


def unload_ipython_extension(shell: object) -> None:
    uninstall()
