"""The one record of a quantized tensor."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class QuantizedTensor:
    """``value = (code - zero_point) * scale``, with one scale and zero point for each group.

    A group is ``group_size`` consecutive elements in row-major order, and the last may be shorter. So a matrix has
    one scale a row when ``group_size`` is its width, and a single scale when it is its number of elements.
    """

    codes: Tensor  # integers, in the shape of the original
    scale: Tensor  # float32, (groups,)
    zero_point: Tensor  # int32, (groups,)
    group_size: int
    bits: int

    def __post_init__(self) -> None:
        groups = -(-self.codes.numel() // self.group_size)
        if self.scale.shape != (groups,) or self.zero_point.shape != (groups,):
            raise ValueError(
                f"{self.codes.numel()} codes in groups of {self.group_size} need {groups} scales and zero points, "
                f"not {tuple(self.scale.shape)} and {tuple(self.zero_point.shape)}."
            )

    def dequantize(self) -> Tensor:
        """The float32 values that the codes stand for."""
        values = self.codes.to(torch.float32, copy=True)
        if self.zero_point.any():
            values -= self.spread(self.zero_point)
        return values.mul_(self.spread(self.scale))

    def spread(self, per_group: Tensor) -> Tensor:
        """One value for each group, repeated so that there is one for each code."""
        count = self.codes.numel()
        repeated = per_group[:, None].expand(-1, min(self.group_size, count))  # no copy when the groups are rows
        if repeated.shape == self.codes.shape:
            return repeated
        return repeated.flatten()[:count].reshape(self.codes.shape)
