"""Learn each group's number of bits, with noise in place of rounding (Défossez, Adi and Synnaeve, 2021).

Rounding to b bits moves a weight by up to half of ``step = range / (2**b - 1)``. Training adds noise of that size
instead, ``w + step / 2 * noise``, which has a true gradient for w and for b, and b need not be whole. With
``model_size()``, the sum of the bits, in the loss, bits stay only where noise hurts. They are rounded at the end.

Departure from the paper: from 2 bits up the grid is shifted to have zero on it.
"""

from __future__ import annotations

import math
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor, nn

from recipes.errors import InputError, unknown
from recipes.quantize.quantizers.base import BaseQuantizer
from recipes.tensor import QuantizedTensor, quantize_min_max
from recipes.tensor.packing import MOST_BITS
from recipes.tensor.rounding import value_range


def add_noise(weight: Tensor, bits: Tensor, group_size: int, noise: str = "gaussian") -> Tensor:
    """``weight`` with noise like that of rounding each group to its ``bits``. The range gets no gradient."""
    least, greatest = weight.detach().aminmax()
    half_step = (greatest.clamp(min=0) - least.clamp(max=0)).float() / (2**bits - 1) / 2
    unit = half_step.new_empty(len(bits), group_size)
    unit = unit.normal_() if noise == "gaussian" else unit.uniform_(-1, 1)
    if unit.numel() == weight.numel():
        return torch.addcmul(weight.reshape(unit.shape), unit, half_step[:, None]).view(weight.shape).to(weight.dtype)
    return (weight + (unit * half_step[:, None]).flatten()[: weight.numel()].view(weight.shape)).to(weight.dtype)


class DiffQuantizer(BaseQuantizer):
    """One range for each tensor, and learned bits for each ``group_size`` weights; 0 is the whole tensor.

    The bits start at ``init_bits``, and a sigmoid keeps them from ``min_bits`` to ``max_bits``. With ``param="noise"``
    it sets the logarithm of the noise level instead. ``noise`` is "gaussian" or "uniform". ``extra_bits`` is added at
    the final rounding. ``options`` are those of ``BaseQuantizer``.
    """

    noisy = True

    def __init__(
        self,
        model: nn.Module,
        group_size: int = 1,
        min_bits: float = 2,
        max_bits: float = 15,
        init_bits: float = 8,
        param: str = "bits",
        noise: str = "gaussian",
        extra_bits: float = 0,
        **options: Any,
    ) -> None:
        if param not in ("bits", "noise"):
            raise unknown("param", param, ("bits", "noise"))
        if noise not in ("gaussian", "uniform"):
            raise unknown("noise", noise, ("gaussian", "uniform"))
        if not isinstance(group_size, Integral) or group_size < 0:
            raise InputError(f"group_size={group_size!r} is not a count; pass a whole number, or 0 for whole tensors.")
        widths = (min_bits, init_bits, max_bits)
        if not all(isinstance(n, Real) for n in widths) or not 1 <= min_bits <= init_bits <= max_bits <= MOST_BITS:
            raise InputError(
                f"min_bits={min_bits!r}, init_bits={init_bits!r} and max_bits={max_bits!r} don't fit together; "
                f"pass numbers with 1 <= min_bits <= init_bits <= max_bits <= {MOST_BITS}."
            )
        if not isinstance(extra_bits, Real) or not math.isfinite(extra_bits):
            raise InputError(f"extra_bits={extra_bits!r} is not a number; pass one such as 0 or 0.5.")
        self.group_size: int = int(group_size)
        self.min_bits: float = min_bits
        self.init_bits: float = init_bits
        self.max_bits: float = max_bits
        self.extra_bits: float = extra_bits
        self.param: str = param
        self.noise: str = noise
        super().__init__(model, **options)

    def start_learning(self, weight: Tensor) -> Tensor:
        low, start, high = map(self._scale, (self.min_bits, self.init_bits, self.max_bits))
        share = (start - low) / (high - low) if high > low else 0.5
        groups = -(-weight.numel() // self._group_size(weight))
        return torch.full((groups,), share, device=weight.device).logit(eps=1e-3)

    def resume_learning(self, weight: Tensor, codes: QuantizedTensor) -> Tensor:
        widths = torch.full_like(codes.scale, codes.bits)
        if codes.grids is not None:  # they span one range, so a grid's step tells its bits
            widths = (1 + (2**codes.bits - 1) * codes.scale.min() / codes.scale).log2().round()
            widths = widths if codes.offset is None else widths.where(codes.offset == 0, 1)
        bits = codes.spread(widths).flatten()[:: self._group_size(weight)] - self.extra_bits
        bits, low, high = bits.clamp(min=1), self._scale(self.min_bits), self._scale(self.max_bits)
        level = bits if self.param == "bits" else (2**bits - 1).log2()
        return ((level - low) / (high - low or 1)).logit(eps=1e-3)

    def bits(self) -> dict[str, Tensor]:
        """For each quantized parameter, the whole number of bits that each of its groups is stored in."""
        return {name: self._final_bits(name) for name in self._by_name}

    def stand_in(self, weight: Tensor, name: str) -> Tensor:
        return add_noise(weight, self._real_bits(name), self._group_size(weight), self.noise)

    def encode(self, weight: Tensor, name: str) -> QuantizedTensor:
        return quantize_min_max(weight, self._final_bits(name), self._group_size(weight))

    def model_size(self) -> Tensor:
        """The MB with the bits as they are, unrounded. It leaves out the cost of listing each group's bits."""
        self._require_in_place(self._by_name.values())
        bits = {name: self._total(w.parameter, self._real_bits(name)) for name, w in self._by_name.items()}
        return self._size(bits) if bits else super().model_size()

    def _real_bits(self, name: str) -> Tensor:
        """The bits of each group of this parameter, as real numbers with a gradient."""
        low, high = self._scale(self.min_bits), self._scale(self.max_bits)
        level = low + (high - low) * self.learned(name).float().sigmoid()
        return level if self.param == "bits" else torch.log2(1 + 2**level)

    def _final_bits(self, name: str) -> Tensor:
        bits = self._real_bits(name).detach()
        value_range(bits)
        return (bits + self.extra_bits).round().clamp(1, MOST_BITS).to(torch.uint8)

    def _total(self, weight: Tensor, bits: Tensor) -> Tensor:
        size = self._group_size(weight)
        return size * bits.sum() - (-weight.numel() % size) * bits[-1] + 64

    def _group_size(self, weight: Tensor) -> int:
        return min(self.group_size or weight.numel(), weight.numel())

    def _scale(self, bits: float) -> float:
        """Where these bits lie on the scale that the sigmoid spans: themselves, or log2 of range / step."""
        return bits if self.param == "bits" else math.log2(2**bits - 1)
