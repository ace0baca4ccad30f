from .votes import class_pairs, pair_slots  # noqa  # TRANSITIONAL
