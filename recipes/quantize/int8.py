"""Dynamic int8 in PyTorch: weights are rounded once, and each layer rounds its input as it arrives."""

from __future__ import annotations

from typing import Any

from torch import nn

from recipes.errors import InputError
from recipes.models import for_inference
from recipes.tensor import quantize_symmetric
from recipes.tensor.dynamic import copy_model, int8_linear


def dynamic_int8(model: Any, *, per_channel: bool = False) -> Any:
    """A copy of the model whose linear layers compute in int8, on an engine that suits this CPU.

    This is what ``torch.ao.quantization.quantize_dynamic`` does, with the integers in our hands. Embeddings stay in
    float. On x86, PyTorch rounds activations to 7 bits, so full-range weights can't saturate here.
    """
    model = for_inference(model)
    replacements = {
        id(layer): int8_linear(quantize_symmetric(layer.weight, per_channel=per_channel), layer.bias)
        for layer in model.modules()
        if type(layer) is nn.Linear
    }
    if not replacements:
        raise InputError(f"The {type(model).__name__} has no float nn.Linear layer. Pass the model before quantizing.")
    return copy_model(model, replacements)
