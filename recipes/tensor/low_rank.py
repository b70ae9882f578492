"""A table whose rows are mixes of a few shared rows."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from recipes.tensor.quantized import QuantizedTensor


@dataclass(frozen=True, eq=False)
class LowRank:
    """``value = (codes @ basis) * scale + centre``, with the codes of ``mix`` and one of its scales for each row.

    The product is of integers, and exact, so every machine gets the same values.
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
