"""The scikit-learn surface. Each estimator holds one fitted model."""

from .old_pickles import register_old_names

register_old_names()
