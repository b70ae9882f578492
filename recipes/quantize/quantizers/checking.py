"""Whether what a method's ``encode`` returned can be stored."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from recipes.errors import InputError
from recipes.quantize.quantizers.entries import TYPES
from recipes.tensor import QuantizedTensor
from recipes.tensor.packing import MOST_BITS


def checked(codes: Any, weight: Tensor) -> QuantizedTensor:
    if not isinstance(codes, QuantizedTensor) or codes.codes.dtype not in TYPES.values():
        raise InputError("encode must return a recipes.tensor.QuantizedTensor whose codes are integers.")
    if codes.codes.shape != weight.shape or (codes.scale.dtype, codes.zero_point.dtype) != (torch.float32, torch.int32):
        raise InputError("The codes need the weight's shape, float32 scales and int32 zero points. Mend encode.")
    if not 1 <= codes.bits <= MOST_BITS or int(codes.codes.max()) - int(codes.codes.min()) >= 2**codes.bits:
        raise InputError(f"The codes don't fit in bits={codes.bits}, from 1 to {MOST_BITS}. Mend encode.")
    return codes
