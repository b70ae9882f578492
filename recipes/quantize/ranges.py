"""Calibration for static quantization: choose an activation's range by what its errors do to the model's outputs.

Quantizing to the range from ``low`` to ``high`` rounds the values inside it and clips the rest. An error ``e`` in a
value whose gradient is ``g`` moves the output by about ``g * e``, so with ``step = (high - low) / 255`` the cost is

    sum over the values inside of g^2 step^2 / 12  +  CLIPPING * sum over the others of g^2 (distance to the range)^2

Both sums can be read from a histogram of the values, weighted by ``g^2``. Padding has no gradient and counts for
nothing, and so, nearly, do the huge values at punctuation that LayerNorm is about to divide away.
"""

from __future__ import annotations

import torch
from torch import Tensor

from recipes.errors import InputError

# Clipping errors all point inwards and add up, where rounding errors cancel. And unseen text reaches further.
CLIPPING = 8.0
_PER_OCTAVE, _OCTAVES = 8, 20  # bins reach from 2^-20 to 2^20, so no range need be known beforehand
_BINS = 2 * _OCTAVES * _PER_OCTAVE + 1


class Histogram:
    """Weighted counts of a tensor's values, in bins of fixed relative width for each sign. Its size never changes."""

    sizes = 2 ** (torch.arange(_BINS, dtype=torch.float64) / _PER_OCTAVE - _OCTAVES)  # each bin's outer edge

    def __init__(self) -> None:
        self.weights = torch.zeros(2, _BINS, dtype=torch.float64)  # for the negative values, and for the rest

    def add(self, values: Tensor, weights: Tensor) -> None:
        values, weights = values.detach().flatten().cpu(), weights.detach().flatten().cpu()
        if not (values.sum() + weights.sum()).isfinite():
            raise InputError("The model's activations or gradients are not finite. Check its logits on this data.")
        bins = ((values.abs().log2() + _OCTAVES) * _PER_OCTAVE).ceil().clamp(0, _BINS - 1).long()
        self.weights += torch.bincount(bins + _BINS * (values >= 0), weights.double(), 2 * _BINS).view(2, _BINS)

    def costs(self, levels: int = 256) -> Tensor:
        """At [i, j], the cost of the range from ``-sizes[i]`` to ``sizes[j]``."""
        beyond = (self.sizes - self.sizes[:, None]).clamp(min=0)  # [edge, bin]
        below, above = CLIPPING * self.weights @ beyond.square().T
        step = (self.sizes[:, None] + self.sizes) / (levels - 1)
        return below[:, None] + above + self.weights.sum() * step.square() / 12

    def best_range(self, levels: int = 256) -> tuple[float, float]:
        low, high = divmod(int(self.costs(levels).argmin()), _BINS)
        return -float(self.sizes[low]), float(self.sizes[high])
