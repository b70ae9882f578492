"""The places in a model that hold tensors, and whether a file's tensors fit them."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from torch import Tensor, nn

from recipes.errors import InputError


@dataclass(frozen=True)
class Slot:
    module: nn.Module
    attribute: str
    tensor: Tensor
    derived: bool  # a buffer that the state dict leaves out


def find_slots(model: nn.Module) -> dict[str, Slot]:
    """Every parameter and buffer, under each of its names."""
    slots = {}
    for path, module in model.named_modules(remove_duplicate=False):
        for members in (module.named_parameters, module.named_buffers):
            for attribute, tensor in members(recurse=False, remove_duplicate=False):
                derived = attribute in module._non_persistent_buffers_set
                slots[f"{path}.{attribute}" if path else attribute] = Slot(module, attribute, tensor, derived)
    return slots


def outside_encoder(slots: Mapping[str, Slot]) -> set[str]:
    """The names that an encoder-only file lacks: the embeddings, the pooler, and what is tied to them."""
    outside = {
        id(slot.tensor)
        for name, slot in slots.items()
        if "embedding" in name or "pooler" in name or isinstance(slot.module, nn.Embedding)
    }
    return {name for name, slot in slots.items() if id(slot.tensor) in outside}


def require_fit(shapes: Mapping[str, tuple[int, ...]], slots: Mapping[str, Slot], excused: Collection[str]) -> None:
    """Refuse tensors that are missing (unless ``excused``), left over, or of another shape than the model's."""
    missing = [name for name, slot in slots.items() if name not in shapes and not slot.derived and name not in excused]
    reshaped = [
        f"{name} is {shape} in the file and {tuple(slots[name].tensor.shape)} in the model"
        for name, shape in shapes.items()
        if name in slots and shape != slots[name].tensor.shape
    ]
    faults = {"the file lacks ": missing, "the model lacks ": [n for n in shapes if n not in slots], "": reshaped}
    if found := "; ".join(lead + listed(names) for lead, names in faults.items() if names):
        raise InputError(f"its tensors don't fit the model: {found}. Pass a model like the saved one as into=.")


def listed(names: Iterable[str], most: int = 3) -> str:
    names = list(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
