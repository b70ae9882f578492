"""The manifest, which lists a file's tensors; and one tensor to and from its entry there and its HDF5 datasets."""

from __future__ import annotations

import json
import math
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

import h5py
import numpy as np
import torch
from torch import Tensor

from recipes.errors import InputError
from recipes.storage import context_coding, csr, entropy_coding, hdf5
from recipes.storage.hdf5 import SMALL, Compressed, compress
from recipes.tensor import LowRank, QuantizedTensor

DATASET = "manifest"
SIZE_LIMIT = 2**25  # bytes
CODECS = {"entropy": entropy_coding, "csr": csr}
CONTEXT = "context"  # the form that "entropy" tries too for a low-bit matrix; it came with format 2
_FORMS = CODECS | {CONTEXT: context_coding}
OPTIONAL = ("grids", "offset")  # parts of a quantized tensor that its entry announces, so that older readers refuse it
FACTORS = ("basis", "centre")  # of a tensor whose entry has a rank
_OF_CODECS = ("values", "data", "indices", "indptr", "levels", "blocks", "counts", "words")
PARTS = (*_OF_CODECS, "scale", "zero_point", *OPTIONAL, *FACTORS)
ENTRY_KEYS = {"shape", "dtype", "stored", "form", "crc32", "quantized", "compute", "derived", "rank"}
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
    optional: bool = False  # to be ignored if the model has no such tensor

    def __post_init__(self) -> None:
        if not all(type(n) is int and n >= 0 for n in self.shape):
            raise ValueError(f"{self.shape} is not a shape")

    @property
    def decoded_size(self) -> int:
        return math.prod(max(n, 1) for n in self.shape) * max(self.dtype.itemsize, DTYPES[self.stored].itemsize)


def dtype_name(dtype: torch.dtype | str) -> str:
    return str(dtype).removeprefix("torch.")


def dataset_name(tensor: str, part: str) -> str:
    return f"{quote(tensor, safe='')}:{part}"


# Writing


def encode(value: Tensor | QuantizedTensor | LowRank, codec: str) -> tuple[dict[str, Any], dict[str, Compressed]]:
    """The entry and the parts. The entry's "form" names the codec that was used, or is "dense" if none helped."""
    entry: dict[str, Any] = {}
    parts: dict[str, Compressed] = {}
    if isinstance(value, LowRank):
        entry, parts = encode(value.mix, codec)
        entry |= {"shape": [len(value.mix.codes), len(value.centre)], "rank": len(value.basis)}
        return entry, parts | {name: compress(_array(getattr(value, name))) for name in FACTORS}
    if isinstance(value, QuantizedTensor):
        entry["quantized"] = {"bits": value.bits, "group_size": value.group_size}
        parts["scale"] = compress(_array(value.scale))
        for name in OPTIONAL:
            if (part := getattr(value, name)) is not None:
                entry["quantized"][name], parts[name] = True, compress(_array(part), find_repeats=True)
        tensor = value.codes
        if value.zero_point.any():
            parts["zero_point"] = compress(_array(value.zero_point))
            tensor = tensor - _zero_points(value)  # so that the weights that are zero are stored as zeros
    else:
        tensor = _float16_if_lossless(value.detach().cpu())
    array = _array(tensor)
    chosen, coded = _smallest(array, codec, per_row=isinstance(value, QuantizedTensor) and value.grids is not None)
    entry.update(shape=list(array.shape), stored=dtype_name(tensor.dtype), form=chosen, crc32=zlib.crc32(array.data))
    return entry, parts | coded


def _smallest(array: np.ndarray, codec: str, per_row: bool) -> tuple[str, dict[str, Compressed]]:
    """The array with the codec or as it is, whichever takes fewer bytes. ``per_row`` codes differ from row to row."""
    tried = {}
    # With fewer zeros, Huffman codes are within a few percent of the entropy and several times quicker to read.
    if 8 * array.itemsize * (array.size - np.count_nonzero(csr.as_matrix(array))) > array.size:
        parts = CODECS[codec].encode(array)
        tried[codec] = {name: compress(part, find_repeats=codec == "csr") for name, part in parts.items()}
    # Huffman codes take a bit a byte at the least, so there is no need to try them against less.
    if not tried or array.nbytes <= SMALL or _size(tried[codec]) > array.nbytes / 8:
        tried["dense"] = {"values": compress(array)}
    if per_row and codec == "entropy" and array.ndim == 2 and array.dtype == np.int8:
        parts = context_coding.encode(array)
        tried[CONTEXT] = {name: compress(part, find_repeats=True) for name, part in parts.items()}
    return min(tried.items(), key=lambda each: _size(each[1]))


def _size(parts: dict[str, Compressed]) -> int:
    return sum(part.size for part in parts.values())


def _float16_if_lossless(tensor: Tensor) -> Tensor:
    """The tensor in float16, if that keeps every bit."""

    def fits(values: Tensor) -> bool:
        return (
            torch.equal(values.half().float().view(torch.int32), values.view(torch.int32)) and not values.isnan().any()
        )

    narrow = tensor.dtype == torch.float32 and fits(tensor.flatten()[::1009]) and fits(tensor)
    return tensor.half() if narrow else tensor


# Reading


def read(datasets: Mapping[str, h5py.Dataset]) -> tuple[dict[str, StoredTensor], dict[str, Any] | None]:
    """The tensors, none of them read yet, and the architecture if the file has one."""
    if datasets[DATASET].nbytes > SIZE_LIMIT:
        raise ValueError(f"its manifest is over {SIZE_LIMIT:,} bytes")
    manifest = json.loads(hdf5.read(datasets[DATASET]).tobytes())
    _require_known(set(manifest) - {"model", "tensors", "tied"})
    unused = {name: dataset for name, dataset in datasets.items() if name != DATASET}
    tensors = {name: _read_entry(name, entry, unused) for name, entry in manifest["tensors"].items()}
    if unused:
        raise ValueError(f"its manifest does not list the dataset {min(unused)!r}")
    tied = {name: tensors[first] for name, first in manifest["tied"].items() if name not in tensors}
    return tensors | tied, manifest["model"]


def _read_entry(name: str, entry: dict[str, Any], unused: dict[str, h5py.Dataset]) -> StoredTensor:
    _require_known(set(entry) - ENTRY_KEYS)
    _require_known({entry["form"]} - {"dense", *_FORMS})
    _require_known({entry["dtype"], entry["stored"]} - set(DTYPES))
    _require_known({entry.get("compute", "int8")} - {"int8"})
    if "quantized" in entry:
        _require_known(set(entry["quantized"]) - {"bits", "group_size", *OPTIONAL})
    elif entry["stored"] != entry["dtype"] and not (entry["stored"] == "float16" and "float" in entry["dtype"]):
        raise ValueError(f"{name} is {entry['dtype']}, stored as {entry['stored']} with no scales")
    parts = {part: unused.pop(key) for part in PARTS if (key := dataset_name(name, part)) in unused}
    return StoredTensor(
        tuple(entry["shape"]),
        DTYPES[entry["dtype"]],
        entry["stored"],
        entry["form"],
        sum(dataset.id.get_storage_size() for dataset in parts.values()),
        lambda: _decode(entry, {part: hdf5.read(dataset) for part, dataset in parts.items()}),
        int8="compute" in entry,
        optional=entry.get("derived") is True,
    )


def _require_known(words: set[str]) -> None:
    """A reader that passed over what it doesn't know could give a wrong model."""
    if words:
        raise InputError(f"it uses {min(words)!r}, which needs a newer release. Upgrade compression-recipes.")


def _decode(entry: Mapping[str, Any], parts: Mapping[str, np.ndarray]) -> Tensor | QuantizedTensor | LowRank:
    if "rank" in entry:
        (rows, columns), rank = entry["shape"], entry["rank"]
        if "quantized" not in entry or parts["basis"].shape != (rank, columns) or not 0 < rank <= columns:
            raise ValueError(f"it declares a rank of {rank}, which its codes or basis don't have")
        mix = _with_scales(_decode_array([rows, rank], entry, parts), entry["quantized"], parts)
        return LowRank(mix, *(torch.from_numpy(parts[name]) for name in FACTORS))
    tensor = _decode_array(entry["shape"], entry, parts)
    return _with_scales(tensor, entry["quantized"], parts) if "quantized" in entry else tensor


def _decode_array(shape: list[int], entry: Mapping[str, Any], parts: Mapping[str, np.ndarray]) -> Tensor:
    tensor = torch.zeros(shape, dtype=DTYPES[entry["stored"]])
    array = _array(tensor)
    if entry["form"] != "dense":
        _FORMS[entry["form"]].decode(parts, array)
    elif (parts["values"].shape, parts["values"].dtype) == (array.shape, array.dtype):
        array[...] = parts["values"]
    else:
        raise ValueError("its values have another shape or type than it declares")
    if zlib.crc32(array.data) != entry["crc32"]:
        raise ValueError("its checksum is wrong")
    return tensor


def _with_scales(codes: Tensor, settings: Mapping[str, Any], parts: Mapping[str, np.ndarray]) -> QuantizedTensor:
    bits, group_size = settings["bits"], settings["group_size"]
    scale = torch.from_numpy(parts["scale"])
    zero_point = torch.from_numpy(parts.get("zero_point", np.zeros(scale.shape, np.int32)))
    optional = {name: torch.from_numpy(parts[name]) for name in OPTIONAL if name in settings}
    types = scale.dtype, optional.get("offset", scale).dtype, zero_point.dtype
    if types != (torch.float32, torch.float32, torch.int32) or codes.is_floating_point():
        raise ValueError("its codes, scales or zero points have the wrong type")
    if type(group_size) is not int or not 0 < group_size < 2**63 or bits not in range(1, 33):
        raise ValueError(f"it declares {bits} bits in groups of {group_size}")
    value = QuantizedTensor(codes, scale, zero_point, group_size, bits, **optional)
    if zero_point.any():
        codes += _zero_points(value)
    return value


def _zero_points(value: QuantizedTensor) -> Tensor:
    """Each code's zero point in the codes' own type, in which sums wrap around and so lose nothing."""
    return value.spread(value.zero_point.to(value.codes.dtype))


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().contiguous().view(_CARRIERS.get(tensor.dtype, tensor.dtype)).numpy()
