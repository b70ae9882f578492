"""Learned step size quantization (Esser et al., 2020): ``round(clip(w / s, -2**(b - 1), 2**(b - 1) - 1)) * s``.

Only the rounding is passed straight through. So a weight that is clipped gets no gradient, and pulls the step ``s``
up, while the rounding errors of the others pull it down.

Departures from the paper: ``log s`` is what is learned, so a step stays positive and one learning rate suits every
tensor, with no gradient scale. It starts where the squared error is least, which a short run needs; from 5 bits
up, at no less than half the paper's start, which leaves the weights room to grow. And at 1 bit, which the paper leaves
out, the two values are ``-s`` and ``s``.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from recipes.quantize.quantizers.attachment import straight_through
from recipes.quantize.quantizers.base import BaseQuantizer
from recipes.tensor import QuantizedTensor
from recipes.tensor.packing import require_bits
from recipes.tensor.rounding import value_range

_BINS = 2**14


def lsq_round(weight: Tensor, step: Tensor, bits: int) -> Tensor:
    """The rounded weight, with a gradient for both ``weight`` and ``step``."""
    if bits == 1:
        steps = (weight / step).clamp(-1, 1)
        return straight_through(steps, (steps > 0) * 2.0 - 1) * step
    steps = (weight / step).clamp(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
    return straight_through(steps, steps.round()) * step


def best_step(weight: Tensor, bits: int) -> Tensor:
    """Of steps from the one that clips nothing down to a 256th of it, that with the least squared error."""
    least, greatest = value_range(weight)
    reach = float(torch.maximum(-least, greatest).clamp(min=1e-12))
    steps = reach / max(1, 2 ** (bits - 1) - 1) * 2 ** -torch.linspace(0, 8, 65)
    if bits > 8:  # clipping gains nothing any more
        return steps[0]
    counts = weight.float().cpu().histc(_BINS, -reach, reach)
    centres = (torch.arange(_BINS) + 0.5) * (2 * reach / _BINS) - reach
    return steps[((lsq_round(centres, steps[:, None], bits) - centres).square() @ counts).argmin()]


def first_step(weight: Tensor, bits: int) -> Tensor:
    """The best step, or a wider one where bits can be spared: a weight beyond the grid's end has no gradient."""
    if bits > 1 and not weight.any():  # take the weights that a new layer of this shape would have
        inputs = weight[0].numel() if weight.ndim > 1 else weight.numel()
        weight = torch.linspace(-1, 1, _BINS) * inputs**-0.5
    step = best_step(weight, bits)
    if bits <= 4:
        return step
    return step.clamp(min=float(weight.float().abs().mean()) / round((2 ** (bits - 1) - 1) ** 0.5))


class LSQ(BaseQuantizer):
    """One learned step for each tensor."""

    def __init__(self, model: nn.Module, bits: int = 8, **options: Any) -> None:
        require_bits(bits=bits)
        self.bits = int(bits)
        super().__init__(model, **options)

    def start_learning(self, weight: Tensor) -> Tensor:
        return first_step(weight, self.bits).log().to(weight.device)

    def resume_learning(self, weight: Tensor, codes: QuantizedTensor) -> Tensor:
        if codes.bits == self.bits and len(codes.scale) == 1 and codes.codes.min() < 0 and not codes.zero_point.any():
            return codes.scale[0].log()
        return self.start_learning(weight)

    def stand_in(self, weight: Tensor, name: str) -> Tensor:
        return lsq_round(weight.float(), self.learned(name).float().exp(), self.bits).to(weight.dtype)

    def encode(self, weight: Tensor, name: str) -> QuantizedTensor:
        step = self.learned(name).detach().float().exp().view(1).to(weight.device)
        for tensor in (weight, step):
            value_range(tensor)  # refuses NaN
        zero, count = torch.zeros_like(step, dtype=torch.int32), weight.numel()
        if self.bits == 1:
            return QuantizedTensor((weight > 0).to(torch.uint8), 2 * step, zero, count, 1, offset=-step)
        codes = (weight.float() / step[0]).clamp_(-(2 ** (self.bits - 1)), 2 ** (self.bits - 1) - 1).round_()
        return QuantizedTensor(codes.to(torch.int8 if self.bits <= 8 else torch.int16), step, zero, count, self.bits)
