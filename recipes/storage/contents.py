"""Open a file and list what it holds. No tensor is read yet, so that shapes and sizes can be checked first."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from torch import Tensor

from recipes.errors import InputError, first_line
from recipes.storage import container, entries
from recipes.storage.entries import StoredTensor, dataset_name
from recipes.storage.entropy_coding import entropy_bits
from recipes.storage.tutorial import read_tutorial

MANIFEST = "manifest"
MANIFEST_LIMIT = 2**25  # bytes
_ENTRY_KEYS = {"shape", "dtype", "stored", "form", "crc32", "quantized", "compute", "derived", "rank"}


@dataclass(frozen=True)
class Contents:
    tensors: dict[str, StoredTensor]
    architecture: dict[str, Any] | None = None
    from_tutorial: bool = False


@dataclass(frozen=True)
class TensorInfo:
    name: str
    form: str  # the codec: "dense", "csr" or "entropy"; or "tied", for another name of a tensor that is listed already
    dtype: str  # as stored
    shape: tuple[int, ...]
    bytes: int  # with its scales and tables, and without HDF5's own records


def describe(path: str | os.PathLike[str]) -> list[TensorInfo]:
    """Where a file's bytes go. No tensor is decoded. ``pandas.DataFrame`` takes the result."""
    rows, seen = [], set()
    with open_file(Path(path).expanduser()) as contents:
        for name, tensor in contents.tensors.items():
            codec, size = ("tied", 0) if tensor in seen else (tensor.codec, tensor.size)
            rows.append(TensorInfo(name, codec, tensor.stored, tensor.shape, size))
            seen.add(tensor)
    return rows


def entropy_bytes(codes: Tensor | np.ndarray) -> float:
    """The order-0 entropy of integer codes, zeros included: the least bytes for a coder that knows their counts."""
    array = np.asarray(codes.detach().cpu() if isinstance(codes, Tensor) else codes)
    if array.dtype.kind not in "iub":
        raise InputError(f"The codes are {array.dtype}. Pass integers, such as a QuantizedTensor's .codes.")
    return entropy_bits(array) / 8


@contextmanager
def open_file(path: Path) -> Iterator[Contents]:
    """The contents of a file of either layout. Whatever goes wrong in the block becomes one error that names it."""
    try:
        if path.is_dir():
            raise InputError(f"it is a folder. Pass the file that recipes.save wrote, such as {path / 'model.h5'}.")
        if not path.is_file():
            raise InputError("there is no such file. Pass the .h5 file that recipes.save wrote.")
        ours = container.verify(path)
        if not ours and not h5py.is_hdf5(path):
            raise InputError("it is not an HDF5 file. Pass the .h5 file that recipes.save wrote.")
        with h5py.File(path, "r", locking=False) as file:
            datasets = container.datasets(file, path.stat().st_size)
            if not ours and MANIFEST in datasets:
                raise InputError(f"its header is damaged, or a tool that rewrote it left that out. {container.AGAIN}")
            yield _read_manifest(datasets) if ours else Contents(read_tutorial(file, datasets), from_tutorial=True)
    except InputError as error:
        raise InputError(f"Can't load {path}: {error}") from error
    except PermissionError as error:
        raise InputError(f"Can't load {path}: {error.strerror}. Ask for the right to read it.") from error
    except MemoryError:
        raise
    except Exception as error:  # h5py, json, numpy and torch each have several ways to refuse malformed data
        cause = f"{first_line(error)} is missing" if isinstance(error, KeyError) else first_line(error)
        raise InputError(f"Can't load {path}: it is damaged ({cause}). {container.AGAIN}") from error


def _read_manifest(datasets: Mapping[str, h5py.Dataset]) -> Contents:
    if datasets[MANIFEST].nbytes > MANIFEST_LIMIT:
        raise ValueError(f"its manifest is over {MANIFEST_LIMIT:,} bytes")
    manifest = json.loads(container.read(datasets[MANIFEST]).tobytes())
    _require_known(set(manifest) - {"model", "tensors", "tied"})
    unused = {name: dataset for name, dataset in datasets.items() if name != MANIFEST}
    tensors = {name: _read_entry(name, entry, unused) for name, entry in manifest["tensors"].items()}
    if unused:
        raise ValueError(f"its manifest does not list the dataset {min(unused)!r}")
    tied = {name: tensors[first] for name, first in manifest["tied"].items() if name not in tensors}
    return Contents(tensors | tied, manifest["model"])


def _read_entry(name: str, entry: dict[str, Any], unused: dict[str, h5py.Dataset]) -> StoredTensor:
    _require_known(set(entry) - _ENTRY_KEYS)
    _require_known({entry["form"]} - {"dense", *entries.CODECS})
    _require_known({entry["dtype"], entry["stored"]} - set(entries.DTYPES))
    _require_known({entry.get("compute", "int8")} - {"int8"})
    if "quantized" in entry:
        _require_known(set(entry["quantized"]) - {"bits", "group_size", *entries.OPTIONAL})
    elif entry["stored"] != entry["dtype"] and not (entry["stored"] == "float16" and "float" in entry["dtype"]):
        raise ValueError(f"{name} is {entry['dtype']}, stored as {entry['stored']} with no scales")
    parts = {part: unused.pop(key) for part in entries.PARTS if (key := dataset_name(name, part)) in unused}
    return StoredTensor(
        tuple(entry["shape"]),
        entries.DTYPES[entry["dtype"]],
        entry["stored"],
        entry["form"],
        sum(dataset.id.get_storage_size() for dataset in parts.values()),
        lambda: entries.decode(entry, {part: container.read(dataset) for part, dataset in parts.items()}),
        int8="compute" in entry,
        derived=entry.get("derived") is True,
    )


def _require_known(words: set[str]) -> None:
    """A reader that passed over what it doesn't know could give a wrong model."""
    if words:
        raise InputError(f"it uses {min(words)!r}, which needs a newer release. Upgrade compression-recipes.")
