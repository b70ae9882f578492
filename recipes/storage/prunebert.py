"""Read the files that Hugging Face's notebook "Saving PruneBERT" wrote. They have no config and no checksum."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import h5py
import numpy as np
import torch

from recipes.errors import InputError
from recipes.storage import csr, hdf5
from recipes.storage.manifest import DTYPES, StoredTensor
from recipes.tensor import QuantizedTensor

_PACKED = "._packed_params"
_SHAPE = f"{_PACKED}.weight.int_repr.shape"


def read(file: h5py.File, datasets: Mapping[str, h5py.Dataset]) -> dict[str, StoredTensor]:
    """The tensors, none of them read yet. The pooler is optional: today's question-answering classes have none."""
    # The only strings are each layer's "qint8". The type of its codes says the same, so they are never parsed.
    names = [name for name in file.attrs if not name.endswith(f"{_PACKED}.dtype")]
    layers = [name.removesuffix(_SHAPE) for name in names if name.endswith(_SHAPE)]
    if not layers:
        raise InputError("it is an HDF5 file of another kind. Pass one from recipes.save or from Saving PruneBERT.")
    for name in names:
        attribute = file.attrs.get_id(name)
        if not hdf5.is_number(attribute.get_type()) or attribute.get_storage_size() > 16:
            raise ValueError(f"the attribute {name!r} is not a number or a shape")
    arrays: dict[str, Any] = {name: np.asarray(file.attrs[name]) for name in names} | dict(datasets)
    tensors = {}
    for layer in layers:
        weight = f"{layer}{_PACKED}.weight"
        parts = {part: arrays.pop(f"{weight}.int_repr.{part}") for part in ("data", "indices", "indptr")}
        shape = tuple(arrays.pop(f"{layer}{_SHAPE}").tolist())
        scale, zero_point = (arrays.pop(f"{weight}.{part}").item() for part in ("scale", "zero_point"))
        size = sum(part.id.get_storage_size() for part in parts.values())
        codes = partial(_codes, parts, shape, scale, zero_point)
        tensors[f"{layer}.weight"] = StoredTensor(shape, torch.float32, "int8", "csr", size, codes, int8=True)
        for unused in ("scale", "zero_point"):  # of the output, which a dynamic layer leaves in float
            arrays.pop(f"{layer}.{unused}", None)
    tensors |= {name.replace(f"{_PACKED}.bias", ".bias"): _plain(array) for name, array in arrays.items()}
    return {name: replace(tensor, optional="pooler" in name) for name, tensor in tensors.items()}


def _plain(array: Any) -> StoredTensor:
    kind, is_attribute = array.dtype.name, isinstance(array, np.ndarray)
    size, values = (array.nbytes, np.array) if is_attribute else (array.id.get_storage_size(), hdf5.read)
    return StoredTensor(array.shape, DTYPES[kind], kind, "dense", size, lambda: torch.tensor(values(array)))


def _codes(parts: Mapping[str, h5py.Dataset], shape: tuple[int, ...], scale: float, zero_point: int) -> QuantizedTensor:
    codes = torch.zeros(shape, dtype=torch.int8)
    csr.decode({name: hdf5.read(part) for name, part in parts.items()}, codes.numpy())
    scales, zero_points = torch.tensor([scale], dtype=torch.float32), torch.tensor([zero_point], dtype=torch.int32)
    return QuantizedTensor(codes, scales, zero_points, codes.numel(), 8)
