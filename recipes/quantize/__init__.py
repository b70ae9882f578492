"""Quantization methods."""

from recipes.quantize.int8 import dynamic_int8
from recipes.quantize.sensitivity import layer_sensitivity
from recipes.quantize.smoothing import channel_peaks, smoothing_scales

__all__ = ["channel_peaks", "dynamic_int8", "layer_sensitivity", "smoothing_scales"]
