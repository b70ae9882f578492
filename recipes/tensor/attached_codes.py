"""Integer codes attached to the float weight that was made from them, so that no file has to round it again."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from recipes.tensor.quantized import LowRank, QuantizedTensor

CODES = "_recipes_codes"  # an attribute of a module: its parameters' codes, by name
QUANTIZER = "_recipes_quantizer"  # an attribute of a model, and of each part that its attached quantizer acts on


def attach_codes(module: nn.Module, attribute: str, codes: QuantizedTensor | LowRank) -> None:
    """Record that this parameter holds ``codes.dequantize()``. A copy of the module keeps that, a state dict not."""
    vars(module).setdefault(CODES, {})[attribute] = codes.to("cpu")


def get_codes_or_factors(module: nn.Module, attribute: str) -> QuantizedTensor | LowRank | None:
    """What was attached to the parameter, unless its values have changed since."""
    if (codes := vars(module).get(CODES, {}).get(attribute)) is None:
        return None
    tensor = getattr(module, attribute).detach().cpu()
    return codes if torch.equal(codes.dequantize().to(tensor.dtype), tensor) else None


def get_codes(module: nn.Module, attribute: str) -> QuantizedTensor | None:
    """The same, for a caller that has no use for low-rank factors."""
    codes = get_codes_or_factors(module, attribute)
    return codes if isinstance(codes, QuantizedTensor) else None


def attached_quantizers(model: nn.Module) -> list[Any]:
    """The quantizers that act on this module: its own, its parts', or that of a model that it is part of."""
    return list(dict.fromkeys(vars(module)[QUANTIZER] for module in model.modules() if QUANTIZER in vars(module)))


@contextmanager
def as_evaluated(model: nn.Module) -> Iterator[bool]:
    """Inside, a model with a quantizer attached is a plain one that holds its quantized weights. True if it has one."""
    quantizers = attached_quantizers(model)
    with ExitStack() as stack:
        for quantizer in quantizers:
            stack.enter_context(quantizer.plain_model())
        yield bool(quantizers)
