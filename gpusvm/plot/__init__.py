"""Pictures of fitted models, on matplotlib.

Each function takes arrays of any backend, draws on the axes it is given or on new ones, and
returns them.
"""

from importlib.util import find_spec

if find_spec("matplotlib") is None:
    raise ModuleNotFoundError(
        "gpusvm.plot needs matplotlib. Install gpusvm with its 'plot' extra, or run "
        "'pip install matplotlib'.",
        name="matplotlib",
    )

from .curve import regression_fit
from .heatmap import search_heatmap
from .histogram import decision_values
from .regions import decision_regions

__all__ = ["decision_regions", "decision_values", "regression_fit", "search_heatmap"]
