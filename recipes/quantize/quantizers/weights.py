"""A model's parameters, each with all the places that use it, and which of them a quantizer rounds."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from numbers import Real

import torch
from torch import nn

from recipes.errors import InputError
from recipes.storage.slots import find_slots

MB = 2**20


@dataclass(frozen=True, eq=False)
class Weight:
    names: tuple[str, ...]
    places: tuple[tuple[nn.Module, str], ...]  # the module and attribute of each name
    rounded: bool  # or else left in float

    @property
    def parameter(self) -> nn.Parameter:
        """Looked up each time, since loading or casting a model may replace it."""
        module, attribute = self.places[0]
        return module._parameters[attribute]  # type: ignore[return-value]


def find_weights(model: nn.Module, min_size: float, exclude: Iterable[str]) -> list[Weight]:
    """Every float parameter, once."""
    if not isinstance(model, nn.Module):
        raise InputError(f"model is a {type(model).__name__}. Pass a torch.nn.Module.")
    if not isinstance(min_size, Real) or not min_size >= 0:
        raise InputError(f"min_size={min_size!r} is out of range; pass a number of MB from 0 up.")
    slots, uses = find_slots(model), dict[int, list[str]]()
    for name, slot in slots.items():
        if nn.parameter.is_lazy(slot.tensor) or slot.tensor.is_meta:
            raise InputError(f"{name} has no values yet. Load the weights, or run the model once, before quantizing.")
        if isinstance(slot.tensor, nn.Parameter) and torch.is_floating_point(slot.tensor):
            uses.setdefault(id(slot.tensor), []).append(name)
    excluded = set()
    for pattern in [exclude] if isinstance(exclude, str) else exclude:
        found = {name for name in slots if fnmatchcase(name, pattern) or fnmatchcase(name.split(".")[-1], pattern)}
        if not found:
            hint = f"It is a glob for a whole name or its last part; try '*{pattern.strip('*')}*'."
            warnings.warn(f"exclude={pattern!r} matches no parameter. {hint}", stacklevel=4)
        excluded |= found
    return [
        Weight(
            tuple(names),
            tuple((slots[name].module, slots[name].attribute) for name in names),
            slots[names[0]].tensor.nbytes > min_size * MB and excluded.isdisjoint(names),
        )
        for names in uses.values()
    ]
