"""Quantization methods. Each of smoothquant.py, gptq.py, lsq.py and diffq.py can be copied out and used alone."""

from recipes.quantize.int8 import dynamic_int8
from recipes.quantize.quantizers import (
    LSQ,
    BaseQuantizer,
    DiffQuantizer,
    UniformQuantizer,
    distil_quantized,
    restore_quantized_state,
)
from recipes.quantize.sensitivity import layer_sensitivity
from recipes.quantize.smoothquant import channel_peaks, smoothing_scales

__all__ = [
    "LSQ",
    "BaseQuantizer",
    "DiffQuantizer",
    "UniformQuantizer",
    "channel_peaks",
    "distil_quantized",
    "dynamic_int8",
    "layer_sensitivity",
    "restore_quantized_state",
    "smoothing_scales",
]
