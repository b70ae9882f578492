"""One tensor to and from its entry in the manifest and its parts, each of which is an HDF5 dataset."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

import numpy as np
import torch
from torch import Tensor

from recipes.storage import csr, entropy_coding
from recipes.storage.container import SMALL, Packed, pack
from recipes.tensor import LowRank, QuantizedTensor

CODECS = {"entropy": entropy_coding, "csr": csr}
OPTIONAL = ("grids", "offset")  # parts of a quantized tensor that its entry announces, so that older readers refuse it
FACTORS = ("basis", "centre")  # of a tensor whose entry has a rank
_OF_CODECS = ("values", "data", "indices", "indptr", "levels", "blocks", "counts", "words")
PARTS = (*_OF_CODECS, "scale", "zero_point", *OPTIONAL, *FACTORS)
DTYPES = {
    name: getattr(torch, name)
    for name in ("float64", "float32", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool")
}
_CARRIERS = {torch.bfloat16: torch.uint16, torch.bool: torch.uint8}  # for the types that HDF5 lacks


@dataclass(frozen=True, eq=False)
class StoredTensor:
    """A tensor in a file, not read yet. Tied names share one of these."""

    shape: tuple[int, ...]
    dtype: torch.dtype  # in the model
    stored: str  # the type in the file
    codec: str
    size: int  # the bytes of its datasets
    read: Callable[[], Tensor | QuantizedTensor | LowRank]
    int8: bool = False  # the weight of a linear layer that computes in int8
    derived: bool = False  # a buffer that the model can also compute from its config

    def __post_init__(self) -> None:
        if not all(type(n) is int and n >= 0 for n in self.shape):
            raise ValueError(f"{self.shape} is not a shape")

    @property
    def decoded_size(self) -> int:
        return math.prod(max(n, 1) for n in self.shape) * max(self.dtype.itemsize, DTYPES[self.stored].itemsize)


def dataset_name(tensor: str, part: str) -> str:
    return f"{quote(tensor, safe='')}:{part}"


def dtype_name(dtype: torch.dtype | str) -> str:
    return str(dtype).removeprefix("torch.")


def encode(value: Tensor | QuantizedTensor | LowRank, codec: str) -> tuple[dict[str, Any], dict[str, Packed]]:
    """The entry and the parts. The entry's "form" names the codec that was used, or is "dense" if none helped."""
    entry: dict[str, Any] = {}
    parts: dict[str, Packed] = {}
    if isinstance(value, LowRank):
        entry, parts = encode(value.mix, codec)
        entry |= {"shape": [len(value.mix.codes), len(value.centre)], "rank": len(value.basis)}
        return entry, parts | {name: pack(_array(getattr(value, name))) for name in FACTORS}
    if isinstance(value, QuantizedTensor):
        entry["quantized"] = {"bits": value.bits, "group_size": value.group_size}
        parts["scale"] = pack(_array(value.scale))
        for name in OPTIONAL:
            if (part := getattr(value, name)) is not None:
                entry["quantized"][name], parts[name] = True, pack(_array(part), find_repeats=True)
        tensor = value.codes
        if value.zero_point.any():
            parts["zero_point"] = pack(_array(value.zero_point))
            tensor = tensor - _zero_points(value)  # so that the weights that are zero are stored as zeros
    else:
        tensor = _float16_if_lossless(value.detach().cpu())
    array = _array(tensor)
    chosen, coded = _smallest(array, codec)
    entry |= {
        "shape": list(array.shape),
        "stored": dtype_name(tensor.dtype),
        "form": chosen,
        "crc32": zlib.crc32(array.data),
    }
    return entry, parts | coded


def decode(entry: Mapping[str, Any], parts: Mapping[str, np.ndarray]) -> Tensor | QuantizedTensor | LowRank:
    if "rank" not in entry:
        return _decode(entry, parts)
    (rows, columns), rank = entry["shape"], entry["rank"]
    if "quantized" not in entry or parts["basis"].shape != (rank, columns) or not 0 < rank <= columns:
        raise ValueError(f"it declares a rank of {rank}, which its codes or basis don't have")
    mix = _decode({**entry, "shape": [rows, rank]}, parts)
    assert isinstance(mix, QuantizedTensor)
    return LowRank(mix, *(torch.from_numpy(parts[name]) for name in FACTORS))


def _decode(entry: Mapping[str, Any], parts: Mapping[str, np.ndarray]) -> Tensor | QuantizedTensor:
    tensor = torch.zeros(entry["shape"], dtype=DTYPES[entry["stored"]])
    array = _array(tensor)
    if entry["form"] != "dense":
        CODECS[entry["form"]].decode(parts, array)
    elif (parts["values"].shape, parts["values"].dtype) == (array.shape, array.dtype):
        array[...] = parts["values"]
    else:
        raise ValueError("its values have another shape or type than it declares")
    if zlib.crc32(array.data) != entry["crc32"]:
        raise ValueError("its checksum is wrong")
    if "quantized" not in entry:
        return tensor
    bits, group_size = entry["quantized"]["bits"], entry["quantized"]["group_size"]
    scale = torch.from_numpy(parts["scale"])
    zero_point = torch.from_numpy(parts.get("zero_point", np.zeros(scale.shape, np.int32)))
    optional = {name: torch.from_numpy(parts[name]) for name in OPTIONAL if name in entry["quantized"]}
    types = scale.dtype, optional.get("offset", scale).dtype, zero_point.dtype
    if types != (torch.float32, torch.float32, torch.int32) or tensor.is_floating_point():
        raise ValueError("its codes, scales or zero points have the wrong type")
    if type(group_size) is not int or not 0 < group_size < 2**63 or bits not in range(1, 33):
        raise ValueError(f"it declares {bits} bits in groups of {group_size}")
    value = QuantizedTensor(tensor, scale, zero_point, group_size, bits, **optional)
    if zero_point.any():
        tensor += _zero_points(value)
    return value


def _smallest(array: np.ndarray, codec: str) -> tuple[str, dict[str, Packed]]:
    """The array with the codec or as it is, whichever takes fewer bytes."""
    tried = {}
    # With fewer zeros, Huffman codes are within a few percent of the entropy and several times quicker to read.
    if 8 * array.itemsize * (array.size - np.count_nonzero(csr.as_matrix(array))) > array.size:
        parts = CODECS[codec].encode(array)
        tried[codec] = {name: pack(part, find_repeats=codec == "csr") for name, part in parts.items()}
    # Huffman codes take a bit a byte at the least, so there is no need to try them against less.
    if not tried or array.nbytes <= SMALL or _size(tried[codec]) > array.nbytes / 8:
        tried["dense"] = {"values": pack(array)}
    return min(tried.items(), key=lambda each: _size(each[1]))


def _size(parts: dict[str, Packed]) -> int:
    return sum(part.size for part in parts.values())


def _float16_if_lossless(tensor: Tensor) -> Tensor:
    """The tensor in float16, if that keeps every bit."""

    def fits(values: Tensor) -> bool:
        return (
            torch.equal(values.half().float().view(torch.int32), values.view(torch.int32)) and not values.isnan().any()
        )

    narrow = tensor.dtype == torch.float32 and fits(tensor.flatten()[::1009]) and fits(tensor)
    return tensor.half() if narrow else tensor


def _zero_points(value: QuantizedTensor) -> Tensor:
    """Each code's zero point in the codes' own type, in which sums wrap around and so lose nothing."""
    return value.spread(value.zero_point.to(value.codes.dtype))


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().contiguous().view(_CARRIERS.get(tensor.dtype, tensor.dtype)).numpy()
