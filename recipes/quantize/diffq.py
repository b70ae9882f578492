"""DiffQ: learn the number of bits of each group of weights, by training with noise in place of rounding.

Défossez, Adi and Synnaeve, 2021, "Differentiable Model Compression via Pseudo Quantization Noise".

Rounding to b bits moves a weight by up to half of the step size ``delta = range / (2**b - 1)``. Training adds noise of
that size instead, which has a true gradient for w and for b, and b need not be whole. b is learned through a logit l:

    b = b_min + sigmoid(l) * (b_max - b_min)
    loss = task_loss(w + delta / 2 * noise) + penalty * (the sum of every weight's b, in MB)

So bits stay only where noise hurts. At the end each b is rounded, and plain min-max quantization does the rest: a
weight becomes the nearest multiple of its group's delta. A group is ``group_size`` consecutive weights, and the last
may be shorter. To train a layer:

    logits = nn.Parameter(logits_from_bits(torch.full((groups,), 8.0), 2, 15))  # give it to the optimizer too
    bits = bits_from_logits(logits, 2, 15)
    y = functional.linear(x, add_noise(layer.weight, bits, group_size), layer.bias)
    loss = criterion(y, labels) + penalty * size_in_bits(layer.weight, bits, group_size) / 2**23

Departure from the paper: the range includes zero, and the levels are shifted so that it is one, which keeps pruning.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

LOGIT_MARGIN = 1e-3  # keeps a sigmoid this far from 0 and 1, where its logit would be infinite


def bits_from_logits(logits: Tensor, min_bits: float, max_bits: float, param: str = "bits") -> Tensor:
    """Each group's b. With ``param="noise"`` the sigmoid sets the noise level, ``log2(range / delta)``, instead."""
    low, high = (b if param == "bits" else math.log2(2**b - 1) for b in (min_bits, max_bits))
    level = low + (high - low) * logits.float().sigmoid()
    return level if param == "bits" else torch.log2(1 + 2**level)


def logits_from_bits(bits: Tensor, min_bits: float, max_bits: float, param: str = "bits") -> Tensor:
    """The inverse of ``bits_from_logits``, to start from. It is float32."""
    low, high = (b if param == "bits" else math.log2(2**b - 1) for b in (min_bits, max_bits))
    level = bits if param == "bits" else (2**bits - 1).log2()
    return ((level - low) / (high - low or 1)).float().logit(eps=LOGIT_MARGIN)


def add_noise(weight: Tensor, bits: Tensor, group_size: int, noise: str = "gaussian") -> Tensor:
    """``weight`` plus pseudo quantization noise, "gaussian" or "uniform". The range gets no gradient."""
    least, greatest = weight.detach().aminmax()
    half_step = (greatest.clamp(min=0) - least.clamp(max=0)).float() / (2**bits - 1) / 2
    unit = half_step.new_empty(len(bits), group_size)
    unit = unit.normal_() if noise == "gaussian" else unit.uniform_(-1, 1)
    if unit.numel() == weight.numel():  # no group is short, so one fused operation will do
        return torch.addcmul(weight.reshape(unit.shape), unit, half_step[:, None]).view(weight.shape).to(weight.dtype)
    return (weight + (unit * half_step[:, None]).flatten()[: weight.numel()].view(weight.shape)).to(weight.dtype)


def size_in_bits(weight: Tensor, bits: Tensor, group_size: int) -> Tensor:
    """The tensor's part of the size penalty: every weight's b, and two float32 numbers for the range."""
    return group_size * bits.sum() - (-weight.numel() % group_size) * bits[-1] + 64


def round_bits(bits: Tensor) -> Tensor:
    """The whole number of bits, from 1 to 16, that each group is stored in."""
    return bits.detach().round().clamp(1, 16).to(torch.uint8)
