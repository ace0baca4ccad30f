from .cross_validation import draw_folds as draw_folds  # BRIDGE
