"""Quantizers that attach to any ``torch.nn.Module`` and train with it."""

from recipes.quantize.quantizers.base import BaseQuantizer
from recipes.quantize.quantizers.diffq import DiffQuantizer
from recipes.quantize.quantizers.lsq import LSQ
from recipes.quantize.quantizers.state import restore_quantized_state
from recipes.quantize.quantizers.training import distil_quantized
from recipes.quantize.quantizers.uniform import UniformQuantizer

__all__ = ["LSQ", "BaseQuantizer", "DiffQuantizer", "UniformQuantizer", "distil_quantized", "restore_quantized_state"]
