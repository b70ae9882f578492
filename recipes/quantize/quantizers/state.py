"""A quantized model as plain data, which ``torch.load(weights_only=True)`` opens. docs/quantizers.md has the layout."""

from __future__ import annotations

import copy
import io
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from recipes.errors import InputError, first_line
from recipes.quantize.quantizers.entries import read_entry
from recipes.storage.state_dict import find_slots, listed
from recipes.tensor import QuantizedTensor
from recipes.tensor.attached_codes import QUANTIZER, remember

FORMAT = 1

Found = dict[str, tuple[Tensor, QuantizedTensor | None]]


def restore_quantized_state(model: nn.Module, state: Mapping[str, Any]) -> None:
    """Put a quantized state's weights and buffers into ``model``. One that doesn't fit is refused before any change."""
    if not isinstance(model, nn.Module):
        raise InputError(f"model is a {type(model).__name__}. Pass a torch.nn.Module, and then the state.")
    if QUANTIZER in vars(model) and vars(model)[QUANTIZER].model is model:
        vars(model)[QUANTIZER].restore_quantized_state(state)
        return
    slots = {name: slot for name, slot in find_slots(model).items() if not slot.derived}
    tensors = {name: slot.tensor for name, slot in slots.items()}
    found = read(state, tensors)
    write(found, tensors)
    for name, (_, codes) in found.items():
        if codes is not None:
            remember(slots[name].module, slots[name].attribute, codes)


def build(tensors: Mapping[str, Tensor], entries: Mapping[str, Any], share: bool) -> dict[str, Any]:
    """The state of these tensors. Those that have no entry are stored as they are."""
    state: dict[str, Any] = {"format": FORMAT, "tensors": {}, "tied": {}}
    firsts: dict[int, str] = {}
    for name, tensor in tensors.items():
        first, value = firsts.setdefault(id(tensor), name), entries.get(name, tensor)
        if share and first != name:
            state["tied"][name] = first
        elif torch.is_tensor(value):
            state["tensors"][name] = value.detach().to("cpu", copy=True)
        else:
            state["tensors"][name] = value if first == name else copy.deepcopy(value)
    return state


def saved(state: Mapping[str, Any]) -> memoryview:
    file = io.BytesIO()
    torch.save(state, file)
    return file.getbuffer()


def read(
    state: Mapping[str, Any], tensors: Mapping[str, Tensor], decode: Callable[[QuantizedTensor], Tensor] | None = None
) -> Found:
    """The values and codes for each of a model's tensors. Nothing is changed."""
    if not isinstance(state, Mapping) or not isinstance(state.get("format"), int):
        raise InputError("This is no quantized state. Pass what get_quantized_state returned, or torch.load of that.")
    if state["format"] > FORMAT:
        raise InputError(f"The state has format {state['format']}, newer than {FORMAT}. Upgrade compression-recipes.")
    try:
        firsts = {name: name for name in state["tensors"]} | state["tied"]
        shapes = {name: _shape(state["tensors"][first]) for name, first in firsts.items()}
        _require_fit(shapes, tensors)
        stored = {name: read_entry(name, item, decode) for name, item in state["tensors"].items()}
    except InputError as error:
        raise InputError(f"Can't restore the state: {error}") from error
    except (KeyError, TypeError, ValueError, AttributeError, IndexError, RuntimeError) as error:
        raise InputError(f"The state is damaged ({first_line(error)}). Copy or save it again.") from error
    found, owners = {name: stored[first] for name, first in firsts.items()}, dict[int, str]()
    for name, tensor in tensors.items():
        values, other = found[name][0], owners.setdefault(id(tensor), name)
        if values.is_floating_point() != tensor.is_floating_point():
            raise InputError(f"{name} is {values.dtype} in the state and {tensor.dtype} in the model. Pass another.")
        if firsts[other] != firsts[name] and not torch.equal(found[other][0], values):
            raise InputError(f"The model ties {name} to {other}, and in the state they differ. Pass an untied model.")
    return found


def write(found: Found, tensors: Mapping[str, Tensor]) -> None:
    with torch.no_grad():
        for name, tensor in tensors.items():
            tensor.copy_(found[name][0])


def _shape(item: Any) -> tuple[int, ...]:
    return tuple(item.shape if torch.is_tensor(item) else item["shape"])


def _require_fit(shapes: Mapping[str, tuple[int, ...]], tensors: Mapping[str, Tensor]) -> None:
    faults = {
        "it lacks ": [name for name in tensors if name not in shapes],
        "the model lacks ": [name for name in shapes if name not in tensors],
        "": [
            f"{name} is {shapes[name]} in the state and {tuple(tensor.shape)} in the model"
            for name, tensor in tensors.items()
            if shapes.get(name, tensor.shape) != tensor.shape
        ],
        "the model has no room for the values of ": [name for name, tensor in tensors.items() if tensor.is_meta],
    }
    if found := "; ".join(lead + listed(names) for lead, names in faults.items() if names):
        raise InputError(f"{found}. Pass a model like the one that was quantized.")
