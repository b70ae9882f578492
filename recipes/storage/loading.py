"""From a file to a model: build it empty, check that the file fits it, and read in one tensor at a time."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from recipes import progress
from recipes.errors import InputError, first_line
from recipes.models import Checkpoint, Embedder
from recipes.storage import architecture, container, state_dict
from recipes.storage.contents import Contents, open_file
from recipes.storage.entries import StoredTensor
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
    with open_file(path) as contents, progress.waiting("Loading"):
        model = _empty_model(contents, into)
        state = state_entries(model)
        dropped = [n for n in contents.tensors if contents.from_tutorial and "pooler" in n and n not in state]
        tensors = {n: t for n, t in contents.tensors.items() if n in state or not (t.derived or n in dropped)}
        absent = state_dict.outside_encoder(state) - tensors.keys()
        kept = [name for name, entry in state.items() if name in absent and not entry.derived]
        state_dict.require_fit(tensors, state, kept)
        if into is not None and contents.architecture and isinstance(model, transformers.PreTrainedModel):
            architecture.reconcile(contents.architecture, model.config)
        if kept and (into is None or not partial):
            raise InputError(
                f"it lacks {listed(kept)}, as an encoder-only file does. "
                "To take those from a model of yours, call recipes.load with into=model, partial=True."
            )
        derived = [entry.tensor.nbytes for entry in state.values() if entry.derived and entry.tensor.is_meta]
        container.require_room(sum(t.decoded_size for t in set(tensors.values())) + sum(derived), path.stat().st_size)
        model = _load_tensors(model, tensors | (state_dict.model_tensors(into, kept) if into is not None else {}))
    if dropped:
        warnings.warn(f"Dropped {', '.join(dropped)} from {path}: the model has no pooler.", stacklevel=2)
    if kept:
        warnings.warn(f"{path} lacks these, which were kept from into: {', '.join(kept)}.", stacklevel=2)
    return model


def _empty_model(contents: Contents, into: nn.Module | None) -> nn.Module:
    if into is not None:
        require_only_int8_linears(into)
        with as_evaluated(into):
            return state_dict.empty_copy(into)
    if contents.architecture is None:
        raise InputError("it holds no config. Build a model like the saved one, and pass it as into=.")
    return architecture.build(contents.architecture, len(contents.tensors))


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
