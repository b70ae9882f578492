"""One quantized tensor as an entry of the state, and back; and the bits that the entry needs."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from recipes.errors import InputError
from recipes.tensor import QuantizedTensor, pack_bits, unpack_bits
from recipes.tensor.packing import MOST_BITS, code_type

TYPES = {name: getattr(torch, name) for name in ("uint8", "int8", "int16", "int32", "int64")}
_GRID = {"scale": torch.float32, "zero_point": torch.int32, "offset": torch.float32}
_SHORT = 32  # numbers; up to here a list is smaller in a file than a tensor


def entry(quantized: QuantizedTensor, values: Tensor, packed: bool) -> dict[str, Any]:
    quantized, values = quantized.to("cpu"), values.cpu()
    codes, least = quantized.codes, int(quantized.codes.min())
    found: dict[str, Any] = {"shape": list(codes.shape), "group_size": quantized.group_size, "bits": quantized.bits}
    for name in _GRID:
        if (part := getattr(quantized, name)) is not None:
            found[name] = part.tolist() if len(part) <= _SHORT else part.clone()
    if not torch.equal(quantized.dequantize().to(values.dtype), values):
        found |= {"least": least, "table": _table(quantized, values, least)}
    if not packed:
        return found | {"codes": codes.clone(), "grids": copy.deepcopy(quantized.grids)}
    found["type"] = str(codes.dtype).removeprefix("torch.")
    if quantized.grids is None:
        least = least if least < 0 or int(codes.max()) >> quantized.bits else 0
        unsigned = codes.long() - least if least else codes
        return found | {"packed": pack_bits(unsigned, quantized.bits), "shift": least}
    least, (runs, widths) = min(least, 0), _by_grid(quantized)
    parts = [pack_bits(quantized.grids, _index_bits(len(runs))), *map(pack_bits, runs, widths)]
    return found | {"packed": torch.cat(parts), "shift": least, "widths": widths, "lengths": list(map(len, parts))}


def read_entry(
    name: str, item: Any, decode: Callable[[QuantizedTensor], Tensor] | None
) -> tuple[Tensor, QuantizedTensor | None]:
    if torch.is_tensor(item):
        return item, None
    grid = {part: torch.as_tensor(item[part], dtype=kind).cpu() for part, kind in _GRID.items() if part in item}
    codes, grids = _unpacked(item) if "packed" in item else (item["codes"].clone(), item["grids"])
    if list(codes.shape) != item["shape"] or not grid["scale"].isfinite().all():
        raise ValueError(f"the codes or scales of {name} are not what it declares")
    quantized = QuantizedTensor(codes, group_size=item["group_size"], bits=item["bits"], grids=grids, **grid).to("cpu")
    if "table" not in item:
        return quantized.dequantize(), quantized
    if item["table"] is not None:
        return item["table"].cpu().take(_cells(quantized, item["least"])), quantized
    if decode is None:
        raise InputError(f"{name} needs its method's own decode. Attach that quantizer to the model first.")
    return decode(quantized), quantized


def needed_bits(quantized: QuantizedTensor) -> int:
    """The bits of a tensor's codes, of its grids, and of the list of which grid each group is on."""
    grids = len(quantized.scale)
    if quantized.grids is None:
        return quantized.bits * quantized.codes.numel() + 64 * grids
    runs, widths = _by_grid(quantized)
    codes = sum(run.numel() * width for run, width in zip(runs, widths, strict=True))
    return codes + 64 * grids + _index_bits(grids) * len(quantized.grids)


def _unpacked(item: Mapping[str, Any]) -> tuple[Tensor, Tensor | None]:
    count, size, packed, grids = math.prod(item["shape"]), item["group_size"], item["packed"].cpu(), None
    if "widths" not in item:
        codes = unpack_bits(packed, item["bits"], count)
    else:
        index, *runs = packed.split(item["lengths"])
        grids = unpack_bits(index, _index_bits(len(runs)), -(-count // size))
        codes = torch.zeros(len(grids), min(size, count), dtype=code_type(max(item["widths"])))
        for grid, (run, width) in enumerate(zip(runs, item["widths"], strict=True)):
            chosen = grids == grid
            length = int(chosen.sum()) * codes.shape[1]
            codes[chosen] = unpack_bits(run, width, length).to(codes.dtype).view(-1, codes.shape[1])
    codes = codes.flatten()[:count].view(item["shape"])
    return (codes.long() + item["shift"] if item["shift"] else codes).to(TYPES[item["type"]]), grids


def _by_grid(quantized: QuantizedTensor) -> tuple[list[Tensor], list[int]]:
    """The groups on each grid, the last one padded, as codes from 0 up; and the bits that those need."""
    codes, size = quantized.codes.flatten(), min(quantized.group_size, quantized.codes.numel())
    codes = codes.int() - least if (least := int(codes.min())) < 0 else codes
    groups = functional.pad(codes, (0, -len(codes) % size)).view(-1, size)
    runs = [groups[quantized.grids == grid] for grid in range(len(quantized.scale))]
    return runs, [max(1, int(run.max()).bit_length()) if run.numel() else 1 for run in runs]


def _index_bits(grids: int) -> int:
    return max(1, (grids - 1).bit_length())


def _table(quantized: QuantizedTensor, values: Tensor, least: int) -> Tensor | None:
    """The value of each code on each grid, so that an uneven grid is restored without its method's code.

    None if a value depends on more than that, or if the table would be larger than the tensor.
    """
    size = len(quantized.scale) << quantized.bits
    if size > max(values.numel(), 2**MOST_BITS):
        return None
    cells = _cells(quantized, least)
    table = values.new_zeros(size).put_(cells, values)
    return table if torch.equal(table.take(cells), values) else None


def _cells(quantized: QuantizedTensor, least: int) -> Tensor:
    return quantized.spread(torch.arange(len(quantized.scale)) << quantized.bits) + quantized.codes - least
