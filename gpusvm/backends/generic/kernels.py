from .expansion import TILE_VALUES, entries, spans, squared_norms, tile_shape  # noqa  # TRANSITIONAL
