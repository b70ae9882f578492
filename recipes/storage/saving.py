"""From a model to a file."""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from recipes import files, progress
from recipes.errors import InputError, first_line, unknown
from recipes.models import Checkpoint, Embedder
from recipes.storage import architecture, container, entries, state_dict
from recipes.storage.contents import MANIFEST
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
    if codec not in entries.CODECS:
        raise unknown("codec", codec, entries.CODECS)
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
            names = _names_to_store(state, int8, embeddings, encoder_only)
            manifest: dict[str, Any] = {"model": _architecture(model, path), "tensors": {}, "tied": {}}
            image = container.build(_datasets(model, names, int8, embeddings, codec, manifest))
        decoded = sum(state[name].tensor.nbytes for name in manifest["tensors"])
        if decoded > container.growth_limit(len(image)):
            raise InputError("it is large and nearly all zeros, and such a file would not load. Keep more weights.")
        container.write(path, image)
    except InputError as error:
        raise InputError(f"Can't save the model to {path}: {error}") from error
    except OSError as error:
        raise InputError(f"Can't write {path} ({error.strerror}). Make room, or choose another place.") from error
    return path


def _require_tensors(model: nn.Module) -> None:
    for name, entry in state_entries(model).items():
        if nn.parameter.is_lazy(entry.tensor) or entry.tensor.is_meta:
            raise InputError(f"{name} has no values yet. Load the model's weights first.")
        if entry.tensor.dtype not in entries.DTYPES.values() or entry.tensor.layout != torch.strided:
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


def _datasets(
    model: nn.Module, names: list[str], int8: bool, embeddings: str | None, codec: str, manifest: dict[str, Any]
) -> Iterator[tuple[str, container.Packed]]:
    """Each tensor's datasets, rounded as asked and entered in ``manifest`` as they go, and then the manifest itself."""
    state, tensors = state_entries(model), state_dict.model_tensors(model, names)
    for tied in state_dict.tied_names(tensors):
        name, tensor = tied[0], tensors[tied[0]]
        try:
            if name in state:  # the others are in layers that are int8 already
                tensor = _rounded(tensor, [state[each] for each in tied if each in state], int8, embeddings)
        except InputError as error:
            raise InputError(f"{name} can't be rounded. {error}") from error
        entry, parts = entries.encode(tensor.value, codec)
        entry["dtype"] = entries.dtype_name(tensor.dtype)
        entry |= {"compute": "int8"} if tensor.int8 else {}
        entry |= {"derived": True} if name in state and state[name].derived else {}
        manifest["tensors"][name] = entry
        manifest["tied"] |= dict.fromkeys(tied[1:], name)
        yield from ((entries.dataset_name(name, part), packed) for part, packed in parts.items())
    text = json.dumps(manifest, separators=(",", ":")).encode()
    yield MANIFEST, container.pack(np.frombuffer(text, np.uint8), find_repeats=True)


def _rounded(lossless: ModelTensor, tied: list[StateEntry], int8: bool, embeddings: str | None) -> ModelTensor:
    tensor = tied[0].tensor.detach()
    if int8 and tensor.numel() and all(map(_is_linear, tied)):  # one that is tied to a table stays tied, so in float
        if tensor.dtype != torch.float32:
            raise InputError(f"It is {tensor.dtype}, and int8 layers work in float32. Pass model.float().")
        # PyTorch rounds activations to 7 bits on x86, so full-range codes can't saturate on a CPU without VNNI.
        return ModelTensor(quantize_symmetric(tensor.cpu()), tensor.dtype, int8=True)
    if isinstance(lossless.value, Tensor) and any(map(_is_table, tied)):  # a table that has codes keeps them
        if embeddings == "int8":
            return ModelTensor(quantize_symmetric(tensor.cpu(), per_channel=True), tensor.dtype)
        if embeddings == "float16" and tensor.itemsize > 2:
            if not (half := tensor.half()).isfinite().all():
                raise InputError("It holds NaN or values beyond float16's range. Drop embeddings='float16'.")
            return ModelTensor(half, tensor.dtype)
    return lossless


def _is_linear(entry: StateEntry) -> bool:
    return type(entry.module) is nn.Linear and entry.attribute == "weight"


def _is_table(entry: StateEntry) -> bool:
    tables = nn.Embedding | nn.EmbeddingBag
    return isinstance(entry.module, tables) and entry.attribute == "weight" and len(entry.tensor) >= FEWEST_ROWS
