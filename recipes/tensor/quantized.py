"""A quantized tensor, and a matrix that is the product of two."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class QuantizedTensor:
    """``value = (code - zero_point) * scale``, with one scale and zero point for each group.

    A group is ``group_size`` consecutive elements in row-major order, and the last may be shorter. A matrix is
    quantized per-tensor when ``group_size`` is its number of elements, per-channel when it is its width, and
    otherwise per-group.

    Where many groups share a few scales and zero points, each pair is listed once, and ``grids`` has each group's
    index into that list. Levels that don't include zero, such as those of 1 bit, have an ``offset`` added to them.
    """

    codes: Tensor  # integers, in the shape of the original
    scale: Tensor  # float32, (scales,)
    zero_point: Tensor  # int32, (scales,)
    group_size: int
    bits: int  # the largest bit width of any group
    grids: Tensor | None = None  # uint8, (groups,)
    offset: Tensor | None = None  # float32, (scales,)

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
        """One value for each scale, repeated so that there is one for each code."""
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


@dataclass(frozen=True, eq=False)
class LowRank:
    """A low-rank factorization of an embedding table: ``value = (codes @ basis) * scale + centre``.

    The codes and the per-row scales are those of ``mix``. The product is of integers, and exact, so every machine
    gets the same values.
    """

    mix: QuantizedTensor  # int8, (rows, rank)
    basis: Tensor  # int8, (rank, columns)
    centre: Tensor  # float32, (columns,)

    def __post_init__(self) -> None:
        mix, types = self.mix, (self.mix.codes.dtype, self.basis.dtype, self.centre.dtype)
        if types != (torch.int8, torch.int8, torch.float32) or mix.zero_point.any() or mix.offset is not None:
            raise ValueError("a low-rank table needs int8 codes around zero, an int8 basis and a float32 centre")
        fits = mix.codes.ndim == 2 and self.centre.ndim == 1 and mix.group_size == mix.codes.shape[1]
        if not fits or self.basis.shape != (mix.group_size, len(self.centre)):
            raise ValueError("a low-rank table's codes, scales, basis and centre don't fit each other")

    def dequantize(self) -> Tensor:
        """The float32 table."""
        exact = torch.float32 if len(self.basis) <= 2**10 else torch.float64  # float32 holds integers up to 2**24
        with torch.autocast(self.basis.device.type, enabled=False):
            values = (self.mix.codes.to(exact) @ self.basis.to(exact)).float()
        return values.mul_(self.mix.spread(self.mix.scale)[:, :1]).add_(self.centre)

    def to(self, device: torch.device | str) -> LowRank:
        return LowRank(self.mix.to(device), self.basis.to(device), self.centre.to(device))
