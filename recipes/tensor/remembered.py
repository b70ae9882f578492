"""The codes that a float weight was made from, kept beside it so that no later output has to round it again."""

from __future__ import annotations

import torch
from torch import nn

from recipes.tensor.quantized import QuantizedTensor

CODES = "_recipes_codes"


def remember(module: nn.Module, attribute: str, codes: QuantizedTensor) -> None:
    """Note that this parameter holds ``codes.dequantize()``. Copies keep the note; a state dict doesn't."""
    vars(module).setdefault(CODES, {})[attribute] = codes


def recall(module: nn.Module, attribute: str) -> QuantizedTensor | None:
    """The parameter's codes, unless it has none or its values have changed since."""
    codes: QuantizedTensor | None = vars(module).get(CODES, {}).get(attribute)
    if codes is None:
        return None
    tensor = getattr(module, attribute).detach().cpu()
    return codes if torch.equal(codes.dequantize().to(tensor.dtype), tensor) else None
