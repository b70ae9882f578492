"""Convert any ``QuantizedTensor`` to the 8-bit codes and per-channel scales that ONNX Runtime's kernels take."""

from __future__ import annotations

import torch
from torch import Tensor

from recipes.tensor import QuantizedTensor, can_saturate, quantize_for_kernel


def kernel_operands(weights: list[QuantizedTensor], multiplied: bool) -> tuple[Tensor, Tensor, Tensor | None]:
    """The stacked codes, with per-channel scales and, if needed, zero points. An embedding is not ``multiplied``.

    Codes that have a zero point or could saturate are shifted to uint8, whose kernel is slower but exact everywhere.
    Only codes that no int8 kernel can take (more than 8 bits, an offset, or groups within a row) are rounded again.
    """
    centred, scales = [], []
    for weight in weights:
        weight = weight if fits_kernel(weight) else quantize_for_kernel(weight.dequantize())
        centred.append(_centred(weight))
        scales.append(weight.spread(weight.scale)[:, 0])
    codes, scale = torch.cat(centred), torch.cat(scales)
    if codes.min() >= -128 and codes.max() <= 127:
        if not (multiplied and can_saturate(codes)):
            return codes.to(torch.int8), scale, None
        zero_point = torch.full_like(codes[:, 0], 128)
    else:
        zero_point = -codes.amin(1).clamp(max=0)
    return (codes + zero_point[:, None]).to(torch.uint8), scale, zero_point.to(torch.uint8)


def fits_kernel(weight: QuantizedTensor) -> bool:
    """Whether a matrix's codes can be kept as they are."""
    if weight.offset is not None or weight.group_size % weight.codes.shape[1]:
        return False
    codes = _centred(weight)
    return bool((codes.amax(1).clamp(min=0) - codes.amin(1).clamp(max=0)).max() <= 255)  # a row's range includes zero


def _centred(weight: QuantizedTensor) -> Tensor:
    return weight.codes - weight.spread(weight.zero_point)
