"""The one record of a quantized tensor."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class QuantizedTensor:
    """``value = (code - zero_point) * scale``, with one scale and zero point, a grid, for each group.

    A group is ``group_size`` consecutive elements in row-major order, and the last may be shorter. So a matrix has
    one scale a row when ``group_size`` is its width, and a single scale when it is its number of elements.

    Where many groups share a few grids, each grid is listed once, and ``grids`` says which one each group is on.
    A grid that doesn't pass through zero, as one of 1 bit can't, has an ``offset`` that is added to its values.
    """

    codes: Tensor  # integers, in the shape of the original
    scale: Tensor  # float32, (grids,)
    zero_point: Tensor  # int32, (grids,)
    group_size: int
    bits: int  # of the finest grid
    grids: Tensor | None = None  # uint8, (groups,)
    offset: Tensor | None = None  # float32, (grids,)

    def __post_init__(self) -> None:
        count = groups = -(-self.codes.numel() // self.group_size)
        if self.grids is not None:
            count = self.scale.numel()
            if self.grids.shape != (groups,) or self.grids.dtype != torch.uint8 or int(self.grids.max()) >= count:
                raise ValueError(f"grids must have a uint8 below {count} for each of the {groups} groups.")
        shapes = [tuple(part.shape) for part in (self.scale, self.zero_point, self.offset) if part is not None]
        if set(shapes) != {(count,)}:
            raise ValueError(
                f"{self.codes.numel()} codes in groups of {self.group_size} need {count} scales and zero points, "
                f"not {' and '.join(map(str, shapes))}."
            )

    def dequantize(self) -> Tensor:
        """The float32 values that the codes stand for."""
        values = self.codes.to(torch.float32, copy=True)
        if self.zero_point.any():
            values -= self.spread(self.zero_point)
        values.mul_(self.spread(self.scale))
        return values if self.offset is None else values.add_(self.spread(self.offset))

    def spread(self, per_group: Tensor) -> Tensor:
        """One value for each grid, repeated so that there is one for each code."""
        count = self.codes.numel()
        if len(per_group) == 1:
            return per_group[0].expand(self.codes.shape)
        per_group = per_group if self.grids is None else per_group[self.grids.int()]
        repeated = per_group[:, None].expand(-1, min(self.group_size, count))  # no copy when the groups are rows
        if repeated.shape == self.codes.shape:
            return repeated
        return repeated.flatten()[:count].reshape(self.codes.shape)

    def to(self, device: torch.device | str) -> QuantizedTensor:
        parts = {field.name: getattr(self, field.name) for field in fields(self)}
        moved: dict[str, Any] = {name: part.to(device) for name, part in parts.items() if torch.is_tensor(part)}
        return replace(self, **moved)
