"""Quantize to int8 a layer one of whose input channels is 100 times the size of the rest."""

import torch
from smoothquant import smoothing_scales
from torch import nn

torch.manual_seed(0)
model, x = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32, bias=False)).requires_grad_(False), torch.randn(256, 32)
model[0].weight[3] *= 100
model[1].weight[:, 3] /= 100


def int8(tensor, *dim):
    step = tensor.abs().amax(dim, keepdim=True) / 127
    return (tensor / step).round() * step


def error(s):
    """Of the second layer, with per-tensor activations and per-channel weights."""
    return (int8(model[0](x) / s, 0, 1) @ int8(model[1].weight * s, 1).T - model(x)).norm() / model(x).norm()


scales = smoothing_scales(model, [{"input": batch} for batch in x.split(64)])
assert list(scales) == ["1.weight"]  # the first layer has nothing to gain
assert error(scales["1.weight"]) < 0.05 and error(1) > 0.3
