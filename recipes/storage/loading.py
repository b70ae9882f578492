"""From a file to a model: build it empty, check that the file fits it, and read in one tensor at a time."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
import transformers
from torch import Tensor, nn

from recipes import progress
from recipes.errors import InputError, first_line
from recipes.models import Checkpoint, Embedder
from recipes.storage import architecture, entropy_coding, hdf5, manifest, prunebert, state_dict
from recipes.storage.manifest import StoredTensor
from recipes.storage.state_dict import ModelTensor, StateEntry, listed, state_entries
from recipes.tensor import LowRank, QuantizedTensor
from recipes.tensor.attached_codes import as_evaluated, attach_codes
from recipes.tensor.dynamic import int8_linear, replace_layers, require_only_int8_linears

_FIX = "Pass a model like the saved one as into=."


def load(
    path: str | os.PathLike[str], into: nn.Module | Checkpoint | None = None, *, partial: bool = False
) -> nn.Module:
    """A new model on the CPU in eval mode, from a file of ``save`` or of the notebook "Saving PruneBERT".

    ``into`` gives the architecture in place of the file's config. It is copied and never changed, so use the result.
    ``partial`` allows an encoder-only file: the embeddings and the pooler are copied from ``into``, with a warning.
    """
    into = into.model if isinstance(into, Checkpoint) else into
    if not isinstance(into, nn.Module | None):
        raise InputError(f"into is a {type(into).__name__}. Pass a torch module like the one that was saved.")
    path = Path(path).expanduser()
    with _open(path) as (stored, record), progress.waiting("Loading"):
        if into is not None:
            require_only_int8_linears(into)
            with as_evaluated(into):
                model = state_dict.empty_copy(into)
        elif record is not None:
            model = architecture.build(record, len(stored))
        else:
            raise InputError("it holds no config. Build a model like the saved one, and pass it as into=.")
        state = state_entries(model)
        tensors = {name: tensor for name, tensor in stored.items() if name in state or not tensor.optional}
        absent = state_dict.outside_encoder(state) - tensors.keys()
        kept = [name for name, entry in state.items() if name in absent and not entry.derived]
        state_dict.require_fit(tensors, state, kept)
        if into is not None and record and isinstance(model, transformers.PreTrainedModel):
            architecture.reconcile(record, model.config)
        if kept and (into is None or not partial):
            raise InputError(
                f"it lacks {listed(kept)}, as an encoder-only file does. "
                "To take those from a model of yours, call recipes.load with into=model, partial=True."
            )
        derived = [entry.tensor.nbytes for entry in state.values() if entry.derived and entry.tensor.is_meta]
        hdf5.require_room(sum(t.decoded_size for t in set(tensors.values())) + sum(derived), path.stat().st_size)
        model = _load_tensors(model, tensors | (state_dict.model_tensors(into, kept) if into is not None else {}))
    if dropped := [name for name in stored if "pooler" in name and name not in tensors]:
        warnings.warn(f"Dropped {', '.join(dropped)} from {path}: the model has no pooler.", stacklevel=2)
    if kept:
        warnings.warn(f"{path} lacks these, which were kept from into: {', '.join(kept)}.", stacklevel=2)
    return model


@dataclass(frozen=True)
class TensorInfo:
    name: str
    form: str  # the codec: "dense", "csr", "entropy" or "context"; or "tied", for another name of a listed tensor
    dtype: str  # as stored
    shape: tuple[int, ...]
    bytes: int  # with its scales and tables, and without HDF5's own records


def describe(path: str | os.PathLike[str]) -> list[TensorInfo]:
    """Where a file's bytes go. No tensor is decoded. ``pandas.DataFrame`` takes the result."""
    rows, seen = [], set()
    with _open(Path(path).expanduser()) as (tensors, _):
        for name, tensor in tensors.items():
            codec, size = ("tied", 0) if tensor in seen else (tensor.codec, tensor.size)
            rows.append(TensorInfo(name, codec, tensor.stored, tensor.shape, size))
            seen.add(tensor)
    return rows


def entropy_bytes(codes: Tensor | np.ndarray) -> float:
    """The order-0 entropy of integer codes, zeros included: the least bytes for a coder that knows their counts."""
    array = np.asarray(codes.detach().cpu() if isinstance(codes, Tensor) else codes)
    if array.dtype.kind not in "iub":
        raise InputError(f"The codes are {array.dtype}. Pass integers, such as a QuantizedTensor's .codes.")
    return entropy_coding.entropy_bits(array) / 8


@contextmanager
def _open(path: Path) -> Iterator[tuple[dict[str, StoredTensor], dict[str, Any] | None]]:
    """A file's tensors, not read yet, and architecture. Whatever goes wrong in the block is an error that names it."""
    try:
        if path.is_dir():
            raise InputError(f"it is a folder. Pass the file that recipes.save wrote, such as {path / 'model.h5'}.")
        if not path.is_file():
            raise InputError("there is no such file. Pass the .h5 file that recipes.save wrote.")
        ours = hdf5.verify(path)
        if not ours and not h5py.is_hdf5(path):
            raise InputError("it is not an HDF5 file. Pass the .h5 file that recipes.save wrote.")
        with h5py.File(path, "r", locking=False) as file:
            datasets = hdf5.datasets(file, path.stat().st_size)
            if not ours and manifest.DATASET in datasets:
                raise InputError(f"its header is damaged, or a tool that rewrote it left that out. {hdf5.AGAIN}")
            yield manifest.read(datasets) if ours else (prunebert.read(file, datasets), None)
    except InputError as error:
        raise InputError(f"Can't load {path}: {error}") from error
    except PermissionError as error:
        raise InputError(f"Can't load {path}: {error.strerror}. Ask for the right to read it.") from error
    except MemoryError:
        raise
    except Exception as error:  # h5py, json, numpy and torch each have several ways to refuse malformed data
        cause = f"{first_line(error)} is missing" if isinstance(error, KeyError) else first_line(error)
        raise InputError(f"Can't load {path}: it is damaged ({cause}). {hdf5.AGAIN}") from error


def _load_tensors(model: nn.Module, tensors: Mapping[str, StoredTensor | ModelTensor]) -> nn.Module:
    """The finished model. The empty one, whose shapes are checked already, is changed."""
    state = state_entries(model)
    _derive_buffers(model, {n: entry for n, entry in state.items() if n not in tensors and entry.tensor.is_meta})
    first_names: dict[tuple[nn.Module, str], str] = {}
    for name, saved in tensors.items():
        entry = state[name]
        if tensors[first := first_names.setdefault((entry.module, entry.attribute), name)] is not saved:
            raise InputError(f"the model has one layer for {first} and {name}, and the file has two. {_FIX}")
        if saved.int8 and (type(entry.module) is not nn.Linear or entry.attribute != "weight"):
            raise InputError(f"{name} is the weight of an nn.Linear in the file, and not in the model. {_FIX}")
        if saved.dtype.is_floating_point != entry.tensor.is_floating_point():
            raise InputError(f"{name} is {saved.dtype} in the file and {entry.tensor.dtype} in the model. {_FIX}")
    layers: dict[nn.Module, nn.Module] = {}
    # The int8 weights come last, since their layers are built with the bias.
    for names in sorted(state_dict.tied_names(tensors), key=lambda names: tensors[names[0]].int8):
        saved, tied = tensors[names[0]], [state[name] for name in names]
        try:
            value = saved.read()
            if saved.int8:
                layers |= {entry.module: _int8_layer(value, entry.module.bias) for entry in tied}
            else:
                _assign(tied, value, saved.dtype)
        except MemoryError:
            raise
        except Exception as error:
            raise ValueError(f"in {names[0]}, {first_line(error)}") from error
    modules = model.named_modules(remove_duplicate=False)
    return replace_layers(model, {path: layers[module] for path, module in modules if module in layers}).cpu()


def _derive_buffers(model: Any, empty: Mapping[str, StateEntry]) -> None:
    """Compute buffers such as ``position_ids`` as ``from_pretrained`` does. The weights are still empty."""
    if not empty:
        return
    model = model.base_model if isinstance(model, Embedder) else model
    if not isinstance(model, transformers.PreTrainedModel):
        raise InputError(f"neither it nor into has values for {min(empty)}. Pass a model that is on the CPU.")
    for entry in empty.values():
        setattr(entry.module, entry.attribute, torch.zeros_like(entry.tensor, device="cpu"))
    owners = {entry.module for entry in empty.values()}
    for module in model.modules():
        module._is_hf_initialized = module not in owners
    model.initialize_weights()


def _assign(tied: list[StateEntry], value: Tensor | QuantizedTensor | LowRank, dtype: torch.dtype) -> None:
    tensor = (value if isinstance(value, Tensor) else value.dequantize()).to(dtype)
    parameter = nn.Parameter(tensor, any(entry.tensor.requires_grad for entry in tied))
    for entry in tied:
        setattr(entry.module, entry.attribute, parameter if isinstance(entry.tensor, nn.Parameter) else tensor)
        if not isinstance(value, Tensor):
            attach_codes(entry.module, entry.attribute, value)


def _int8_layer(weight: Tensor | QuantizedTensor | LowRank, bias: Any) -> nn.Module:
    if not isinstance(weight, QuantizedTensor) or weight.codes.dtype != torch.int8:
        raise ValueError("an int8 layer has no int8 codes")
    plain = weight.grids is None and weight.offset is None
    if not plain or weight.group_size not in (weight.codes.shape[1], weight.codes.numel()):
        raise ValueError("an int8 layer is quantized neither per-tensor nor per-channel")
    valid = (weight.scale > 0) & weight.scale.isfinite() & (weight.zero_point >= -128) & (weight.zero_point <= 127)
    if not valid.all():
        raise ValueError("a scale or a zero point is out of range")
    return int8_linear(weight, bias)
