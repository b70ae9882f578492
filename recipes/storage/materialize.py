"""Put tensors into an empty model, one at a time."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from recipes.errors import InputError, first_line
from recipes.models import Embedder
from recipes.storage.contents import Stored
from recipes.storage.entries import dtype_name
from recipes.storage.state_dict import Slot, find_slots
from recipes.tensor import LowRank, QuantizedTensor
from recipes.tensor.attached_codes import recall_any, remember
from recipes.tensor.dynamic import int8_linear, int8_state

_FIX = "Pass a model like the saved one as into=."


def fill(model: nn.Module, tensors: Mapping[str, Stored]) -> nn.Module:
    """The finished model. ``model``, whose shapes are checked already, is used up."""
    slots = find_slots(model)
    _derive_buffers(model, {name: slot for name, slot in slots.items() if name not in tensors and slot.tensor.is_meta})
    names: dict[Stored, list[str]] = {}
    owners: dict[tuple[nn.Module, str], str] = {}
    for name, stored in tensors.items():
        slot = slots[name]
        if tensors[other := owners.setdefault((slot.module, slot.attribute), name)] is not stored:
            raise InputError(f"the model has one layer for {other} and {name}, and the file has two. {_FIX}")
        if stored.int8 and (type(slot.module) is not nn.Linear or slot.attribute != "weight"):
            raise InputError(f"{name} is the weight of an nn.Linear in the file, and not in the model. {_FIX}")
        if stored.dtype.is_floating_point != slot.tensor.is_floating_point():
            raise InputError(f"{name} is {stored.dtype} in the file and {slot.tensor.dtype} in the model. {_FIX}")
        names.setdefault(stored, []).append(name)
    layers: dict[nn.Module, nn.Module] = {}
    for stored in sorted(names, key=lambda stored: stored.int8):  # an int8 layer is made from its bias, too
        tied = [slots[name] for name in names[stored]]
        try:
            value = stored.read()
            if stored.int8:
                layers |= {slot.module: _int8_layer(value, slot.module.bias) for slot in tied}
            else:
                _assign(tied, value, stored.dtype)
        except MemoryError:
            raise
        except Exception as error:
            raise ValueError(f"in {names[stored][0]}, {first_line(error)}") from error
    for path, module in list(model.named_modules(remove_duplicate=False)):
        if path and module in layers:
            model.set_submodule(path, layers[module])
    return layers.get(model, model).cpu().eval()


def state_of(model: nn.Module, names: list[str]) -> dict[str, Stored]:
    """These tensors of a model, as if a file held them."""
    slots, packed = find_slots(model), int8_state(model, names)

    def held(name: str) -> Stored:
        tensor = packed[name] if name in packed else slots[name].tensor.detach()
        if isinstance(tensor, QuantizedTensor):
            return Stored(tuple(tensor.codes.shape), torch.float32, "int8", "dense", 0, lambda: tensor, int8=True)
        if tensor.is_meta:
            raise InputError(f"neither it nor into has values for {name}. Pass a model with its weights loaded.")
        value = (name in slots and recall_any(slots[name].module, slots[name].attribute)) or tensor.cpu()
        return Stored(
            tuple(tensor.shape), tensor.dtype, dtype_name(tensor.dtype), "dense", 0, lambda: copy.deepcopy(value)
        )

    first: dict[Any, str] = {}
    tied = {name: first.setdefault(id(slots[name].tensor) if name in slots else name, name) for name in names}
    stored = {name: held(name) for name in first.values()}
    return {name: stored[tied[name]] for name in names}


def _derive_buffers(model: Any, empty: Mapping[str, Slot]) -> None:
    """Compute buffers such as ``position_ids`` as ``from_pretrained`` does. The weights are still empty."""
    if not empty:
        return
    model = model.base_model if isinstance(model, Embedder) else model
    if not isinstance(model, transformers.PreTrainedModel):
        raise InputError(f"neither it nor into has values for {min(empty)}. Pass a model that is on the CPU.")
    for slot in empty.values():
        setattr(slot.module, slot.attribute, torch.zeros_like(slot.tensor, device="cpu"))
    owners = {slot.module for slot in empty.values()}
    for module in model.modules():
        module._is_hf_initialized = module not in owners
    model.initialize_weights()


def _assign(tied: list[Slot], value: Tensor | QuantizedTensor | LowRank, dtype: torch.dtype) -> None:
    tensor = (value if isinstance(value, Tensor) else value.dequantize()).to(dtype)
    parameter = nn.Parameter(tensor, any(slot.tensor.requires_grad for slot in tied))
    for slot in tied:
        setattr(slot.module, slot.attribute, parameter if isinstance(slot.tensor, nn.Parameter) else tensor)
        if not isinstance(value, Tensor):
            remember(slot.module, slot.attribute, value)


def _int8_layer(weight: Tensor | QuantizedTensor | LowRank, bias: Any) -> nn.Module:
    if not isinstance(weight, QuantizedTensor) or weight.codes.dtype != torch.int8:
        raise ValueError("an int8 layer has no int8 codes")
    plain = weight.grids is None and weight.offset is None
    if not plain or weight.group_size not in (weight.codes.shape[1], weight.codes.numel()):
        raise ValueError("an int8 layer has neither one scale nor one a row")
    grid = (weight.scale > 0) & weight.scale.isfinite() & (weight.zero_point >= -128) & (weight.zero_point <= 127)
    if not grid.all():
        raise ValueError("a scale or a zero point is out of range")
    return int8_linear(weight, bias)
