"""Quantizers that attach to any ``torch.nn.Module`` and train with it. Read methods.py first, and then base.py."""

from recipes.quantize.quantizers.base import BaseQuantizer
from recipes.quantize.quantizers.methods import LSQ, DiffQuantizer, UniformQuantizer
from recipes.quantize.quantizers.state import restore_quantized_state
from recipes.quantize.quantizers.training import distil_quantized

__all__ = ["LSQ", "BaseQuantizer", "DiffQuantizer", "UniformQuantizer", "distil_quantized", "restore_quantized_state"]
