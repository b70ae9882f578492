"""Round each tensor to ``2**bits`` evenly spaced points between its least and its greatest value."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from recipes.quantize.quantizers.base import BaseQuantizer
from recipes.tensor import QuantizedTensor, quantize_min_max
from recipes.tensor.packing import require_bits


class UniformQuantizer(BaseQuantizer):
    """Train mode computes with the floats, or with ``qat`` with the rounded values and a straight-through gradient."""

    def __init__(self, model: nn.Module, bits: int = 8, qat: bool = False, **options: Any) -> None:
        require_bits(bits=bits)
        self.bits, self.qat = int(bits), qat
        super().__init__(model, **options)

    def encode(self, weight: Tensor, name: str) -> QuantizedTensor:
        return quantize_min_max(weight, self.bits)

    def stand_in(self, weight: Tensor, name: str) -> Tensor:
        return super().stand_in(weight, name) if self.qat else weight
