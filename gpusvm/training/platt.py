from .calibration import N_FOLDS as N_FOLDS  # BRIDGE
from .calibration import fit_sigmoids as fit_sigmoids
