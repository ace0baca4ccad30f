import os

import sklearn

# Beside array-api-compat, this release cannot import or run its estimator checks without it.
if sklearn.__version__.startswith("1.6."):
    os.environ.setdefault("SCIPY_ARRAY_API", "1")
