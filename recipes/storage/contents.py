"""What a file holds. Shapes are known before any tensor is read, so that they can be checked first."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

import h5py
import torch
from torch import Tensor

from recipes.errors import InputError
from recipes.storage import container, entries
from recipes.tensor import LowRank, QuantizedTensor

MANIFEST = "manifest"
MANIFEST_LIMIT = 2**25  # bytes
_ENTRY_KEYS = {"shape", "dtype", "stored", "form", "crc32", "quantized", "compute", "derived", "rank"}


@dataclass(frozen=True, eq=False)
class Stored:
    """A tensor in a file. Tied names share one of these."""

    shape: tuple[int, ...]
    dtype: torch.dtype  # in the model
    stored: str  # the type in the file
    form: str
    size: int  # the bytes of its datasets
    read: Callable[[], Tensor | QuantizedTensor | LowRank]
    int8: bool = False  # the weight of a linear layer that computes in int8
    derived: bool = False  # a buffer that the model can also compute from its config

    def __post_init__(self) -> None:
        if not all(type(n) is int and n >= 0 for n in self.shape):
            raise ValueError(f"{self.shape} is not a shape")

    @property
    def decoded_size(self) -> int:
        return math.prod(max(n, 1) for n in self.shape) * max(self.dtype.itemsize, entries.DTYPES[self.stored].itemsize)


@dataclass(frozen=True)
class Contents:
    tensors: dict[str, Stored]
    architecture: dict[str, Any] | None = None
    from_tutorial: bool = False


def dataset_name(tensor: str, part: str) -> str:
    return f"{quote(tensor, safe='')}:{part}"


def read_manifest(datasets: Mapping[str, h5py.Dataset]) -> Contents:
    if datasets[MANIFEST].nbytes > MANIFEST_LIMIT:
        raise ValueError(f"its manifest is over {MANIFEST_LIMIT:,} bytes")
    manifest = json.loads(container.read(datasets[MANIFEST]).tobytes())
    _require_known(set(manifest) - {"model", "tensors", "tied"})
    unused = {name: dataset for name, dataset in datasets.items() if name != MANIFEST}
    tensors = {name: _stored(name, entry, unused) for name, entry in manifest["tensors"].items()}
    if unused:
        raise ValueError(f"its manifest does not list the dataset {min(unused)!r}")
    tied = {name: tensors[first] for name, first in manifest["tied"].items() if name not in tensors}
    return Contents(tensors | tied, manifest["model"])


def _stored(name: str, entry: dict[str, Any], unused: dict[str, h5py.Dataset]) -> Stored:
    _require_known(set(entry) - _ENTRY_KEYS)
    _require_known({entry["form"]} - {"dense", *entries.CODECS})
    _require_known({entry["dtype"], entry["stored"]} - set(entries.DTYPES))
    _require_known({entry.get("compute", "int8")} - {"int8"})
    if "quantized" in entry:
        _require_known(set(entry["quantized"]) - {"bits", "group_size", *entries.OPTIONAL})
    elif entry["stored"] != entry["dtype"] and not (entry["stored"] == "float16" and "float" in entry["dtype"]):
        raise ValueError(f"{name} is {entry['dtype']}, stored as {entry['stored']} with no scales")
    parts = {part: unused.pop(key) for part in entries.PARTS if (key := dataset_name(name, part)) in unused}
    return Stored(
        tuple(entry["shape"]),
        entries.DTYPES[entry["dtype"]],
        entry["stored"],
        entry["form"],
        sum(dataset.id.get_storage_size() for dataset in parts.values()),
        lambda: entries.decode(entry, {part: container.read(dataset) for part, dataset in parts.items()}),
        int8="compute" in entry,
        derived=entry.get("derived") is True,
    )


def _require_known(strange: set[str]) -> None:
    """A reader that passed over what it doesn't know could give a wrong model."""
    if strange:
        raise InputError(f"it uses {min(strange)!r}, which needs a newer release. Upgrade compression-recipes.")
