"""The three quantizers. The mathematics of the two that learn is in ../lsq.py and ../diffq.py."""

from __future__ import annotations

import math
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor, nn

from recipes.errors import InputError, unknown
from recipes.quantize import diffq, lsq
from recipes.quantize.quantizers.base import BaseQuantizer
from recipes.tensor import QuantizedTensor, quantize_min_max
from recipes.tensor.packing import MOST_BITS, require_bits
from recipes.tensor.rounding import value_range


class UniformQuantizer(BaseQuantizer):
    """Round each tensor to ``2**bits`` evenly spaced levels between its least and its greatest value.

    Train mode computes with the floats, or with ``qat`` with the rounded values and a straight-through gradient.
    """

    def __init__(self, model: nn.Module, bits: int = 8, qat: bool = False, **options: Any) -> None:
        require_bits(bits=bits)
        self.bits, self.qat = int(bits), qat
        super().__init__(model, **options)

    def encode(self, weight: Tensor, name: str) -> QuantizedTensor:
        return quantize_min_max(weight, self.bits)

    def stand_in(self, weight: Tensor, name: str) -> Tensor:
        return super().stand_in(weight, name) if self.qat else weight


class LSQ(BaseQuantizer):
    """Learned step size quantization, with one step size for each tensor."""

    def __init__(self, model: nn.Module, bits: int = 8, **options: Any) -> None:
        require_bits(bits=bits)
        self.bits = int(bits)
        super().__init__(model, **options)

    def start_learning(self, weight: Tensor) -> Tensor:
        value_range(weight)  # refuses NaN
        return lsq.initial_step(weight, self.bits).log().to(weight.device)

    def resume_learning(self, weight: Tensor, codes: QuantizedTensor) -> Tensor:
        if codes.bits == self.bits and len(codes.scale) == 1 and codes.codes.min() < 0 and not codes.zero_point.any():
            return codes.scale[0].log()
        return self.start_learning(weight)

    def stand_in(self, weight: Tensor, name: str) -> Tensor:
        return lsq.fake_quantize(weight.float(), self.learned(name).float().exp(), self.bits).to(weight.dtype)

    def encode(self, weight: Tensor, name: str) -> QuantizedTensor:
        step = self.learned(name).detach().float().exp().view(1).to(weight.device)
        for tensor in (weight, step):
            value_range(tensor)  # refuses NaN
        zero, count = torch.zeros_like(step, dtype=torch.int32), weight.numel()
        if self.bits == 1:
            return QuantizedTensor((weight > 0).to(torch.uint8), 2 * step, zero, count, 1, offset=-step)
        codes = lsq.quantize(weight.float(), step[0], self.bits)
        return QuantizedTensor(codes.to(torch.int8 if self.bits <= 8 else torch.int16), step, zero, count, self.bits)


class DiffQuantizer(BaseQuantizer):
    """DiffQ, with one range for each tensor, and learned bits for each ``group_size`` weights; 0 is the whole tensor.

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
        logit = self._logits(torch.tensor(float(self.init_bits), dtype=torch.float64))
        groups = -(-weight.numel() // self._group_size(weight))
        return torch.full((groups,), float(logit) if self.max_bits > self.min_bits else 0.0, device=weight.device)

    def resume_learning(self, weight: Tensor, codes: QuantizedTensor) -> Tensor:
        widths = torch.full_like(codes.scale, codes.bits)
        if codes.grids is not None:  # all groups span one range, so a group's scale tells its bits
            widths = (1 + (2**codes.bits - 1) * codes.scale.min() / codes.scale).log2().round()
            widths = widths if codes.offset is None else widths.where(codes.offset == 0, 1)
        bits = codes.spread(widths).flatten()[:: self._group_size(weight)] - self.extra_bits
        return self._logits(bits.clamp(min=1))

    def bits(self) -> dict[str, Tensor]:
        """For each quantized parameter, the whole number of bits that each of its groups is stored in."""
        return {name: self._final_bits(name) for name in self._by_name}

    def stand_in(self, weight: Tensor, name: str) -> Tensor:
        return diffq.add_noise(weight, self._real_bits(name), self._group_size(weight), self.noise)

    def encode(self, weight: Tensor, name: str) -> QuantizedTensor:
        return quantize_min_max(weight, self._final_bits(name), self._group_size(weight))

    def model_size(self) -> Tensor:
        """The MB with the bits as they are, unrounded. It leaves out the cost of listing each group's bits."""
        self._require_in_place(self._by_name.values())
        bits = {
            name: diffq.size_in_bits(weight.parameter, self._real_bits(name), self._group_size(weight.parameter))
            for name, weight in self._by_name.items()
        }
        return self._size(bits) if bits else super().model_size()

    def _logits(self, bits: Tensor) -> Tensor:
        return diffq.logits_from_bits(bits, self.min_bits, self.max_bits, self.param)

    def _real_bits(self, name: str) -> Tensor:
        return diffq.bits_from_logits(self.learned(name), self.min_bits, self.max_bits, self.param)

    def _final_bits(self, name: str) -> Tensor:
        value_range(bits := self._real_bits(name))  # refuses NaN
        return diffq.round_bits(bits + self.extra_bits)

    def _group_size(self, weight: Tensor) -> int:
        return min(self.group_size or weight.numel(), weight.numel())
