"""The one record of a quantized tensor."""

from __future__ import annotations

from dataclasses import dataclass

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

        def spread(per_group: Tensor) -> Tensor:
            return per_group.repeat_interleave(self.group_size)[: self.codes.numel()].view(self.codes.shape)

        return (self.codes.float() - spread(self.zero_point)) * spread(self.scale)
