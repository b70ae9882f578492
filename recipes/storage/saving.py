"""From a model to a file."""

from __future__ import annotations

import io
import json
import os
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from recipes import files, progress
from recipes.errors import InputError, first_line, unknown
from recipes.models import Checkpoint, Embedder
from recipes.storage import architecture, hdf5, manifest, state_dict
from recipes.storage.state_dict import ModelTensor, StateEntry, empty_copy, require_fit, state_entries
from recipes.tensor import quantize_symmetric
from recipes.tensor.attached_codes import as_evaluated
from recipes.tensor.dynamic import require_only_int8_linears
from recipes.tensor.plan import FEWEST_ROWS


def save(
    model: nn.Module | Checkpoint,
    path: str | os.PathLike[str],
    int8: bool = False,
    *,
    codec: str = "entropy",
    embeddings: str | None = None,
    encoder_only: bool = False,
) -> Path:
    """Write a model as one HDF5 file, which appears whole or not at all. The model is not changed.

    Nothing is lost unless asked for. ``int8`` quantizes the weights of the linear layers per-tensor, and the loaded
    model computes in int8. ``embeddings`` rounds the embedding tables to "int8", with a scale per row, or "float16".
    ``encoder_only`` leaves out the embeddings and the pooler. ``codec`` is for tensors with many zeros: "entropy" is
    the smallest, and "csr" is what SciPy reads. With a quantizer attached, the quantized model is written.
    """
    model = model.model if isinstance(model, Checkpoint) else model
    if not isinstance(model, nn.Module):
        raise InputError(f"model is a {type(model).__name__}. Pass a loaded transformers model or any torch module.")
    path = Path(path).expanduser()
    if int8 not in (True, False):
        raise InputError(f"int8={int8!r} is not True or False. Name the other arguments, as in codec='csr'.")
    if codec not in manifest.CODECS:
        raise unknown("codec", codec, manifest.CODECS)
    if embeddings not in (None, "int8", "float16"):
        raise unknown("embeddings", embeddings, ("int8", "float16"))
    if path.is_dir():
        raise InputError(f"{path} is a folder. Pass a file name, such as {path / 'model.h5'}.")
    files.require_writable(path.parent)
    try:
        with progress.waiting("Saving"), as_evaluated(model):
            require_only_int8_linears(model)
            _require_tensors(model)
            state = state_entries(empty_copy(model))
            tensors = state_dict.model_tensors(model, _names_to_store(state, int8, embeddings, encoder_only))
            image, version = _file_bytes(_architecture(model, path), tensors, state, int8, embeddings, codec)
        hdf5.write(path, image, version)
    except InputError as error:
        raise InputError(f"Can't save the model to {path}: {error}") from error
    except OSError as error:
        raise InputError(f"Can't write {path} ({error.strerror}). Make room, or choose another place.") from error
    return path


def _require_tensors(model: nn.Module) -> None:
    for name, entry in state_entries(model).items():
        if nn.parameter.is_lazy(entry.tensor) or entry.tensor.is_meta:
            raise InputError(f"{name} has no values yet. Load the model's weights first.")
        if entry.tensor.dtype not in manifest.DTYPES.values() or entry.tensor.layout != torch.strided:
            raise InputError(f"{name} is {entry.tensor.dtype}, {entry.tensor.layout}. Make it a dense, real tensor.")
    for module in model.modules():
        if why := getattr(module, "why_unsavable", None):
            raise InputError(why)
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            raise InputError(f"a {type(module).__name__} has state that is not a tensor. Keep that in a buffer.")


def _names_to_store(state: dict[str, StateEntry], int8: bool, embeddings: str | None, encoder_only: bool) -> list[str]:
    """The names to store. Derived buffers in float are among them, since a cast or another CPU would change them."""
    left_out = state_dict.outside_encoder(state) if encoder_only else set()
    names = [
        n for n, entry in state.items() if n not in left_out and (not entry.derived or entry.tensor.is_floating_point())
    ]
    if encoder_only and not left_out:
        raise InputError("it has no embeddings or pooler to leave out. Drop encoder_only=True.")
    if int8 and not any(_is_linear(state[name]) for name in names):
        raise InputError("it has no nn.Linear weight to round. Drop int8=True.")
    if embeddings and not any(_is_table(state[name]) for name in names):
        raise InputError(f"the file would have no embedding table to round. Drop embeddings={embeddings!r}.")
    return names


def checked_record(model: nn.Module) -> dict[str, Any]:
    """The class and config. It raises unless they do make a model with these tensors."""
    tensors = {name: entry.tensor for name, entry in state_entries(empty_copy(model)).items() if not entry.derived}
    record = json.loads(json.dumps(architecture.record(model)))
    require_fit(tensors, state_entries(architecture.build(record, len(tensors))))
    return dict(record)


def _architecture(model: nn.Module, path: Path) -> dict[str, Any] | None:
    if not isinstance(model, transformers.PreTrainedModel | Embedder):
        return None
    try:
        return checked_record(model)
    except (InputError, TypeError) as error:
        warnings.warn(f"{path} will hold no config and load only with into=: {first_line(error)}.", stacklevel=3)
        return None


def _file_bytes(
    record: Any, tensors: dict[str, ModelTensor], state: dict[str, StateEntry], int8: bool, embeddings: Any, codec: str
) -> tuple[memoryview, int]:
    """Round and encode one tensor at a time, and then add the manifest that lists them. Returns its format too."""
    entries, tied, image = {}, dict[str, str](), io.BytesIO()
    with hdf5.create(image) as file:
        for name, *others in state_dict.tied_names(tensors):
            tensor = _rounded(name, tensors[name], [state[n] for n in (name, *others)], int8, embeddings)
            entry, parts = manifest.encode(tensor.value, codec)
            entry["dtype"] = manifest.dtype_name(tensor.dtype)
            entry |= {"compute": "int8"} if tensor.int8 else {}
            entry |= {"derived": True} if state[name].derived else {}
            entries[name] = entry
            tied |= dict.fromkeys(others, name)
            for part, array in parts.items():
                array.add_to(file, manifest.dataset_name(name, part))
        text = json.dumps({"model": record, "tensors": entries, "tied": tied}, separators=(",", ":")).encode()
        hdf5.compress(np.frombuffer(text, np.uint8), find_repeats=True).add_to(file, manifest.DATASET)
    if sum(state[name].tensor.nbytes for name in entries) > hdf5.growth_limit(len(image.getbuffer())):
        raise InputError("it is large and nearly all zeros, and such a file would not load. Keep more weights.")
    return image.getbuffer(), 2 if any(entry["form"] == manifest.CONTEXT for entry in entries.values()) else 1


def _rounded(name: str, tensor: ModelTensor, uses: list[StateEntry], int8: bool, embeddings: str | None) -> ModelTensor:
    """The tensor, rounded as the arguments of ``save`` ask. A weight that is tied to a table counts as a table."""
    value, dtype = tensor.value, tensor.dtype
    try:
        if int8 and not tensor.int8 and uses[0].tensor.numel() and all(map(_is_linear, uses)):
            if dtype != torch.float32:
                raise InputError(f"It is {dtype}, and int8 layers work in float32. Pass model.float().")
            # PyTorch rounds activations to 7 bits on x86, so full-range codes can't saturate on a CPU without VNNI.
            weight = value.cpu() if isinstance(value, Tensor) else value.dequantize()
            return ModelTensor(quantize_symmetric(weight), dtype, int8=True)
        if isinstance(value, Tensor) and any(map(_is_table, uses)):  # a table that has codes keeps them
            if embeddings == "int8":
                return ModelTensor(quantize_symmetric(value.cpu(), per_channel=True), dtype)
            if embeddings == "float16" and dtype.itemsize > 2:
                if not (half := value.half()).isfinite().all():
                    raise InputError("It holds NaN or values beyond float16's range. Drop embeddings='float16'.")
                return ModelTensor(half, dtype)
    except InputError as error:
        raise InputError(f"{name} can't be rounded. {error}") from error
    return tensor


def _is_linear(entry: StateEntry) -> bool:
    return type(entry.module) is nn.Linear and entry.attribute == "weight"


def _is_table(entry: StateEntry) -> bool:
    tables = nn.Embedding | nn.EmbeddingBag
    return isinstance(entry.module, tables) and entry.attribute == "weight" and len(entry.tensor) >= FEWEST_ROWS
