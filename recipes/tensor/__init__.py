"""The quantized tensor that every method ends in, and the layers that compute with it."""

from recipes.tensor.dynamic import quantized_weights
from recipes.tensor.packing import pack_bits, unpack_bits
from recipes.tensor.plan import Grid, Int8Plan, round_weights, weight_layers
from recipes.tensor.quantized import LowRank, QuantizedTensor
from recipes.tensor.rounding import (
    can_saturate,
    quantize_affine,
    quantize_for_kernel,
    quantize_min_max,
    quantize_symmetric,
)

__all__ = [
    "Grid",
    "Int8Plan",
    "LowRank",
    "QuantizedTensor",
    "can_saturate",
    "pack_bits",
    "quantize_affine",
    "quantize_for_kernel",
    "quantize_min_max",
    "quantize_symmetric",
    "quantized_weights",
    "round_weights",
    "unpack_bits",
    "weight_layers",
]
