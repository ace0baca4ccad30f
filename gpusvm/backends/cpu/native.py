from ..native import load, processor, simd_level

__all__ = ["load", "processor", "simd_level"]
