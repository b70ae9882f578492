"""From a model to a file."""

from __future__ import annotations

import hashlib
import json
import os
import warnings
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from recipes import files, progress
from recipes.errors import InputError, first_line, unknown
from recipes.models import Checkpoint, Embedder
from recipes.storage import architecture, container, entries
from recipes.storage.contents import MANIFEST, dataset_name
from recipes.storage.state_dict import Slot, find_slots, outside_encoder, require_fit
from recipes.tensor import LowRank, QuantizedTensor, quantize_symmetric
from recipes.tensor.attached_codes import as_evaluated, recall_any
from recipes.tensor.dynamic import empty_copy, int8_state, require_plain_int8
from recipes.tensor.plan import FEWEST_ROWS


@dataclass(frozen=True)
class _Item:
    value: Tensor | QuantizedTensor | LowRank
    dtype: torch.dtype
    int8: bool = False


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

    Nothing is lost unless asked for. ``int8`` rounds the weights of the linear layers, one scale a tensor, and the
    loaded model computes in int8. ``embeddings`` rounds the embedding tables to "int8", one scale a row, or "float16".
    ``encoder_only`` leaves out the embeddings and the pooler. ``codec`` is the form for tensors with many zeros:
    "entropy" is the smallest, and "csr" is what SciPy reads. With a quantizer attached, the quantized model is written.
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
            require_plain_int8(model)
            _require_tensors(model)
            slots = find_slots(empty_copy(model))
            names = _chosen(slots, int8, embeddings, encoder_only)
            manifest: dict[str, Any] = {"model": _architecture(model, path), "tensors": {}, "tied": {}}
            image = container.build(_datasets(_items(model, names, int8, embeddings), slots, codec, manifest))
        decoded = sum(slots[name].tensor.nbytes for name in manifest["tensors"])
        if decoded > container.growth_limit(len(image)):
            raise InputError("it is large and nearly all zeros, and such a file would not load. Keep more weights.")
        container.write(path, image)
    except InputError as error:
        raise InputError(f"Can't save the model to {path}: {error}") from error
    except OSError as error:
        raise InputError(f"Can't write {path} ({error.strerror}). Make room, or choose another place.") from error
    return path


def _require_tensors(model: nn.Module) -> None:
    for name, slot in find_slots(model).items():
        if nn.parameter.is_lazy(slot.tensor) or slot.tensor.is_meta:
            raise InputError(f"{name} has no values yet. Load the model's weights first.")
        if slot.tensor.dtype not in entries.DTYPES.values() or slot.tensor.layout != torch.strided:
            raise InputError(f"{name} is {slot.tensor.dtype}, {slot.tensor.layout}. Make it a dense, real tensor.")
    for module in model.modules():
        if why := getattr(module, "why_unsavable", None):
            raise InputError(why)
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            raise InputError(f"a {type(module).__name__} has state that is not a tensor. Keep that in a buffer.")


def _chosen(slots: dict[str, Slot], int8: bool, embeddings: str | None, encoder_only: bool) -> list[str]:
    """The names to store. Derived buffers in float are among them, since a cast or another CPU would change them."""
    left_out = outside_encoder(slots) if encoder_only else set()
    names = [
        n for n, slot in slots.items() if n not in left_out and (not slot.derived or slot.tensor.is_floating_point())
    ]
    if encoder_only and not left_out:
        raise InputError("it has no embeddings or pooler to leave out. Drop encoder_only=True.")
    if int8 and not any(_is_linear(slots[name]) for name in names):
        raise InputError("it has no nn.Linear weight to round. Drop int8=True.")
    if embeddings and not any(_is_table(slots[name]) for name in names):
        raise InputError(f"the file would have no embedding table to round. Drop embeddings={embeddings!r}.")
    return names


def checked_record(model: nn.Module) -> dict[str, Any]:
    """The class and config. It raises unless they do make a model with these tensors."""
    shapes = {
        name: tuple(slot.tensor.shape) for name, slot in find_slots(empty_copy(model)).items() if not slot.derived
    }
    record = json.loads(json.dumps(architecture.record(model)))
    require_fit(shapes, find_slots(architecture.build(record, len(shapes))), ())
    return dict(record)


def _architecture(model: nn.Module, path: Path) -> dict[str, Any] | None:
    if not isinstance(model, transformers.PreTrainedModel | Embedder):
        return None
    try:
        return checked_record(model)
    except (InputError, TypeError) as error:
        warnings.warn(f"{path} will hold no config and load only with into=: {first_line(error)}.", stacklevel=3)
        return None


def _items(model: nn.Module, names: list[str], int8: bool, embeddings: str | None) -> Iterator[tuple[list[str], _Item]]:
    """One tensor at a time, rounded as asked, with all of its names."""
    slots, packed = find_slots(model), int8_state(model)
    uses: dict[Hashable, list[str]] = {}
    for name in names:
        uses.setdefault(_identity(packed[name] if name in packed else slots[name].tensor), []).append(name)
    for tied in uses.values():
        if tied[0] in packed:
            item = _Item(packed[tied[0]], torch.float32, isinstance(packed[tied[0]], QuantizedTensor))
        else:
            try:
                item = _rounded([slots[name] for name in tied], int8, embeddings)
            except InputError as error:
                raise InputError(f"{tied[0]} can't be rounded. {error}") from error
        yield tied, item


def _rounded(tied: list[Slot], int8: bool, embeddings: str | None) -> _Item:
    tensor = tied[0].tensor.detach()
    if int8 and tensor.numel() and all(map(_is_linear, tied)):  # one that is tied to a table stays tied, so in float
        if tensor.dtype != torch.float32:
            raise InputError(f"It is {tensor.dtype}, and int8 layers work in float32. Pass model.float().")
        # PyTorch rounds activations to 7 bits on x86, so full-range codes can't saturate on a CPU without VNNI.
        return _Item(quantize_symmetric(tensor.cpu()), tensor.dtype, int8=True)
    if codes := recall_any(tied[0].module, tied[0].attribute):
        return _Item(codes, tensor.dtype)
    if embeddings == "int8" and any(map(_is_table, tied)):
        return _Item(quantize_symmetric(tensor.cpu(), per_channel=True), tensor.dtype)
    if embeddings == "float16" and any(map(_is_table, tied)) and tensor.itemsize > 2:
        if not (half := tensor.half()).isfinite().all():
            raise InputError("It holds NaN or values beyond float16's range. Drop embeddings='float16'.")
        return _Item(half, tensor.dtype)
    return _Item(tensor, tensor.dtype)


def _datasets(
    items: Iterator[tuple[list[str], _Item]], slots: dict[str, Slot], codec: str, manifest: dict[str, Any]
) -> Iterator[tuple[str, container.Packed]]:
    """Each tensor's datasets, entered in ``manifest`` as they go, and then the manifest itself."""
    for (name, *others), item in items:
        manifest["tied"] |= dict.fromkeys(others, name)
        entry, parts = entries.encode(item.value, codec)
        entry["dtype"] = entries.dtype_name(item.dtype)
        entry |= ({"compute": "int8"} if item.int8 else {}) | ({"derived": True} if slots[name].derived else {})
        manifest["tensors"][name] = entry
        yield from ((dataset_name(name, part), packed) for part, packed in parts.items())
    text = json.dumps(manifest, separators=(",", ":")).encode()
    yield MANIFEST, container.pack(np.frombuffer(text, np.uint8), find_repeats=True)


def _identity(value: Tensor | QuantizedTensor) -> Hashable:
    """Equal for tensors that are tied. Each int8 layer packs its own copy, so those are told by their content."""
    if isinstance(value, QuantizedTensor):
        parts = (value.codes, value.scale, value.zero_point)
        return value.codes.shape, *(hashlib.sha256(part.contiguous().numpy().data).digest() for part in parts)
    return value.device, value.data_ptr() or id(value), value.dtype, value.shape, value.stride()


def _is_linear(slot: Slot) -> bool:
    return type(slot.module) is nn.Linear and slot.attribute == "weight"


def _is_table(slot: Slot) -> bool:
    tables = nn.Embedding | nn.EmbeddingBag
    return isinstance(slot.module, tables) and slot.attribute == "weight" and len(slot.tensor) >= FEWEST_ROWS
