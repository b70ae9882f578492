"""LSQ: quantization-aware training in which the step size is learned along with the weights.

Esser, McKinstry, Bablani, Appuswamy and Modha, 2020, "Learned Step Size Quantization".

With b bits, the integer codes run from ``-Q_N = -2**(b - 1)`` to ``Q_P = 2**(b - 1) - 1``. For a step size s,

    code = round(clip(w / s, -Q_N, Q_P))        w_hat = code * s

The model trains with w_hat in place of w. The straight-through estimator skips only the rounding, so a clipped weight
gets no gradient itself and pulls s up, while the rounding errors of the others pull it down. To train a layer:

    log_step = nn.Parameter(initial_step(layer.weight, bits).log())  # give it to the optimizer too
    y = functional.linear(x, fake_quantize(layer.weight, log_step.exp(), bits), layer.bias)

Departures from the paper: only weights are quantized. We learn ``log s``, so that s stays positive and one learning
rate suits every tensor without the paper's gradient scale. s starts where the squared error is least, which a short
run needs. And at 1 bit, which the paper leaves out, the two values are ``-s`` and ``s``.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

BINS = 2**14  # step sizes are tried on a histogram of the weights, so that a large tensor is read only once


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, value: Tensor) -> Tensor:
        return value.view_as(value)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def straight_through(tensor: Tensor, value: Tensor) -> Tensor:
    """Exactly ``value``, whose gradient goes to ``tensor`` as if they were the same (Bengio et al., 2013)."""
    return _StraightThrough.apply(tensor, value.detach())


def quantize(weight: Tensor, step: Tensor, bits: int) -> Tensor:
    """The codes, as whole floats in the weight's shape. They have a gradient for both ``weight`` and ``step``."""
    if bits == 1:
        clipped = (weight / step).clamp(-1, 1)
        return straight_through(clipped, (clipped > 0) * 2.0 - 1)
    clipped = (weight / step).clamp(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
    return straight_through(clipped, clipped.round())


def fake_quantize(weight: Tensor, step: Tensor, bits: int) -> Tensor:
    """w_hat, which the model computes with."""
    return quantize(weight, step, bits) * step


def least_error_step(weight: Tensor, bits: int) -> Tensor:
    """Of 65 step sizes, from the one that clips nothing down to a 256th of it, that with the least squared error."""
    largest = float(weight.detach().abs().max().float().clamp(min=1e-12))
    steps = largest / max(1, 2 ** (bits - 1) - 1) * 2 ** -torch.linspace(0, 8, 65)
    if bits > 8:  # rounding errors are so small that clipping gains nothing
        return steps[0]
    counts = weight.detach().float().cpu().histc(BINS, -largest, largest)
    centres = (torch.arange(BINS) + 0.5) * (2 * largest / BINS) - largest
    return steps[((fake_quantize(centres, steps[:, None], bits) - centres).square() @ counts).argmin()]


def initial_step(weight: Tensor, bits: int) -> Tensor:
    """The step size with the least error. From 5 bits up it is at least half the paper's ``2 mean|w| / sqrt(Q_P)``.

    That leaves the weights room to grow where bits can be spared, since a clipped weight has no gradient.
    """
    if bits > 1 and not weight.any():  # take the weights that a new layer of this shape would have
        inputs = weight[0].numel() if weight.ndim > 1 else weight.numel()
        weight = torch.linspace(-1, 1, BINS) * inputs**-0.5
    step = least_error_step(weight, bits)
    if bits <= 4:
        return step
    return step.clamp(min=float(weight.detach().float().abs().mean()) / round((2 ** (bits - 1) - 1) ** 0.5))
