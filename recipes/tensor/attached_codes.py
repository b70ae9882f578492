"""The codes that a float weight was made from, kept beside it so that no later output has to round it again."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from recipes.tensor.low_rank import LowRank
from recipes.tensor.quantized import QuantizedTensor

CODES = "_recipes_codes"
QUANTIZER = "_recipes_quantizer"  # where a model, and each part that it acts on, keeps the attached quantizer


def remember(module: nn.Module, attribute: str, codes: QuantizedTensor | LowRank) -> None:
    """Note that this parameter holds ``codes.dequantize()``. Copies keep the note; a state dict doesn't."""
    vars(module).setdefault(CODES, {})[attribute] = codes.to("cpu")


def recall(module: nn.Module, attribute: str) -> QuantizedTensor | None:
    """The parameter's codes, unless it has none or its values have changed since."""
    return _recall(module, attribute, QuantizedTensor)


def recall_any(module: nn.Module, attribute: str) -> QuantizedTensor | LowRank | None:
    """The same, for an output that can also keep a table's factors."""
    return _recall(module, attribute, QuantizedTensor | LowRank)


def _recall(module: nn.Module, attribute: str, kind: Any) -> Any:
    codes: Any = vars(module).get(CODES, {}).get(attribute)
    if not isinstance(codes, kind):
        return None
    tensor = getattr(module, attribute).detach().cpu()
    return codes if torch.equal(codes.dequantize().to(tensor.dtype), tensor) else None


def attached(model: nn.Module) -> list[Any]:
    """The quantizers that act on this module: its own, its parts', or that of a model that it is part of."""
    return list(dict.fromkeys(vars(module)[QUANTIZER] for module in model.modules() if QUANTIZER in vars(module)))


@contextmanager
def as_evaluated(model: nn.Module) -> Iterator[bool]:
    """Inside, a model with a quantizer attached is a plain one that holds its quantized weights. True if it has one."""
    quantizers = attached(model)
    with ExitStack() as stack:
        for quantizer in quantizers:
            stack.enter_context(quantizer.plain_model())
        yield bool(quantizers)
