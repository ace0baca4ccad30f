import importlib
import os
from unittest import mock

import scipy.stats  # noqa: F401  (SciPy reads the variable below on import, and must not see it)

# scikit-learn 1.6 cannot import its checks beside array-api-compat unless this is set.
with mock.patch.dict(os.environ, SCIPY_ARRAY_API="1"):
    importlib.import_module("sklearn.utils._testing")
