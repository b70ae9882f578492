"""One linear layer, ready to be rounded at any level."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn

from recipes.quantize.gptq import round_both_ways
from recipes.tensor import QuantizedTensor
from recipes.training.calibration import Moments, damped

INPUT_DAMPING, OUTPUT_DAMPING = 0.03, 0.1
UNSEEN = 0.25  # more damping, for each dimension that there is to a token


class Layer:
    def __init__(self, layer: nn.Linear, moments: Moments) -> None:
        unseen = UNSEEN / moments.tokens
        self.weight, self.mean = layer.weight.detach(), moments.mean()
        # Both are scaled to a determinant of 1, and their sizes go into the importance.
        self.inputs, across = _unit(damped(moments.covariance(), INPUT_DAMPING + unseen * layer.in_features))
        self.outputs, down = _unit(damped(moments.curvature(), OUTPUT_DAMPING + unseen * layer.out_features))
        self.variance = max(float(self.weight.square().mean()), 1e-20)
        self.importance = self.variance * across * down  # the level at which a step is about as large as a weight

    def at(self, level: float) -> QuantizedTensor:
        """Errors that are passed on make the later codes larger, and large codes cost bits. A ridge prices that in."""
        relative = min(level / self.importance, 1e12)
        ridge = math.sqrt(1 + relative / 12) - 1
        inputs, outputs = (each + ridge * torch.eye(len(each)) for each in (self.inputs, self.outputs))
        return by_rows(*round_both_ways(self.weight, inputs, outputs, relative * self.variance))


def by_rows(codes: Tensor, steps: Tensor) -> QuantizedTensor:
    """With each different step listed once. There may be 256."""
    scale, grids = steps.unique(return_inverse=True)
    bits = int(codes.abs().max()).bit_length() + 1
    return QuantizedTensor(codes, scale, torch.zeros_like(scale).int(), codes.shape[1], bits, grids.to(torch.uint8))


def _unit(matrix: Tensor) -> tuple[Tensor, float]:
    """The matrix over the geometric mean of its eigenvalues, and that mean."""
    root, failed = torch.linalg.cholesky_ex(matrix)
    if failed:  # the inputs hardly vary, and what was measured is float32's noise
        matrix = torch.diag(matrix.diagonal().abs() + 1e-20)
        root = matrix.sqrt()
    size = math.exp(2 * float(root.diagonal().log().mean()))
    return matrix / size, size
