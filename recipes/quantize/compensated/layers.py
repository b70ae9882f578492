"""One linear layer, ready to be rounded at any level."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from recipes.quantize.compensated.gptq import round_both_ways
from recipes.tensor import QuantizedTensor
from recipes.training.gradients import Moments, damped

INPUT_DAMPING, OUTPUT_DAMPING = 0.03, 0.1
UNSEEN = 0.25
KAPPA, RIDGE = 0.0, 1.0


class Layer:
    def __init__(self, layer: nn.Linear, moments: Moments) -> None:
        unseen = UNSEEN / moments.tokens
        self.mean = moments.mean()
        self.inputs = damped(moments.covariance(), INPUT_DAMPING + unseen * layer.in_features)
        self.outputs = damped(moments.curvature(), OUTPUT_DAMPING + unseen * layer.out_features)
        self.weight = layer.weight.detach()
        self.typical = [torch.linalg.cholesky(m).diagonal().log().mean().mul(2).exp() for m in (self.inputs, self.outputs)]

    def at(self, level: float) -> QuantizedTensor:
        price = level / (12 * self.weight.var().clamp(min=1e-20))
        ridge = RIDGE * ((1 + price / self.typical[0] / self.typical[1]).sqrt() - 1)
        inputs, outputs = (m + ridge * t * torch.eye(len(m)) for m, t in zip((self.inputs, self.outputs), self.typical))
        return by_rows(*round_both_ways(self.weight, inputs, outputs, level * (1 + ridge) ** KAPPA))


def by_rows(codes: Tensor, steps: Tensor) -> QuantizedTensor:
    """With each different step listed once. There may be 256."""
    scale, grids = steps.unique(return_inverse=True)
    bits = int(codes.abs().max()).bit_length() + 1
    return QuantizedTensor(codes, scale, torch.zeros_like(scale).int(), codes.shape[1], bits, grids.to(torch.uint8))
