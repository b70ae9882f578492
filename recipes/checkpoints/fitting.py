"""Put a checkpoint's weights into a copy of a model, all of them or none."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn

from recipes.errors import InputError, first_line
from recipes.storage.state_dict import Slot, find_slots, listed
from recipes.tensor.attached_codes import attached

_WRAPPERS = ("module", "_orig_mod")  # what DataParallel and torch.compile add to a name


def float_copy(model: nn.Module, argument: str) -> nn.Module:
    """Our own copy of the caller's model: unwrapped, in float32, on the CPU and in eval mode."""
    if not isinstance(model, nn.Module):
        raise InputError(f"{argument}= is a {type(model).__name__}. Pass an instance of your nn.Module, like Net().")
    while isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel) or "_orig_mod" in model._modules:
        (model,) = model.children()
    attributes = [value for module in model.modules() for value in vars(module).values()]
    computed = {id(value): value.detach() for value in attributes if torch.is_tensor(value) and not value.is_leaf}
    try:
        model = copy.deepcopy(model, computed)
    except (TypeError, RuntimeError) as error:
        raise InputError(f"{argument}= can't be copied ({first_line(error)}). Pass a newly built model.") from error
    for quantizer in attached(model):
        quantizer.unquantize()
    return model.cpu().float().eval()


def fill(model: nn.Module, weights: Mapping[str, Any], source: object) -> nn.Module:
    """Load the weights into this model, which is changed."""
    wanted, slots = model.state_dict(), find_slots(model)
    weights = _renamed(weights, {*wanted, *slots})
    # Older libraries saved buffers that are now computed; safetensors keeps one name of each tied tensor.
    weights = {name: value for name, value in weights.items() if name not in slots or not slots[name].derived}
    given = {id(slots[name].tensor): value for name, value in weights.items() if name in slots}
    weights = {n: given[id(s.tensor)] for n, s in slots.items() if id(s.tensor) in given and not s.derived} | weights
    refuse_learned([name for name in weights if name not in wanted], source)
    if faults := misfits(weights, wanted) or _untied(weights, slots):
        raise InputError(f"{source} doesn't fit the {type(model).__name__}: {faults}. Use the model that was trained.")
    wanted.update(weights)  # this dict also carries the layers' version numbers
    try:
        model.load_state_dict(wanted)
    except RuntimeError as error:
        raise InputError(f"Can't load {source}: {' '.join(str(error).split())[:300]} Pass float weights.") from error
    return model


def misfits(found: Mapping[str, Any], wanted: Mapping[str, Any]) -> str:
    """In words, the tensors that are missing, surplus or of another shape. Empty if there are none."""
    shapes = [
        f"{name} is {_shape(value)} in the file and {_shape(wanted[name])} in the model"
        for name, value in found.items()
        if torch.is_tensor(wanted.get(name))
        and not nn.parameter.is_lazy(wanted[name])
        and _shape(value) != _shape(wanted[name])
    ]
    return describe_faults([n for n in wanted if n not in found], [n for n in found if n not in wanted], shapes)


def describe_faults(missing: Collection[str], surplus: Collection[str], shapes: Collection[str]) -> str:
    faults = {"missing weights: ": missing, "surplus weights: ": surplus, "another shape: ": shapes}
    return "; ".join(lead + listed(names) for lead, names in faults.items() if names)


def refuse_learned(surplus: Collection[str], source: object) -> None:
    if learned := sorted(name for name in surplus if name.endswith("_learned")):
        raise InputError(
            f"{source} was saved with a quantizer attached, whose parameters are surplus weights: {listed(learned)}. "
            "Build the model, attach a DiffQuantizer or LSQ with the run's settings, and pass it as model=."
        )


def _untied(weights: Mapping[str, Any], slots: Mapping[str, Slot]) -> str:
    firsts: dict[int, str] = {}
    for name in (name for name in slots if name in weights):
        first = firsts.setdefault(id(slots[name].tensor), name)
        if weights[first] is not weights[name] and not torch.equal(weights[first], weights[name]):
            return f"the model ties {name} to {first}, and in the file they differ"
    return ""


def _shape(value: Any) -> object:
    return tuple(value.shape) if torch.is_tensor(value) else "no tensor"


def _renamed(weights: Mapping[str, Any], names: Collection[str]) -> Mapping[str, Any]:
    """Drop wrappers from the names, and then the prefix (such as Lightning's ``model.``) that makes most fit."""

    def bare(name: str) -> str:
        *path, last = name.split(".")
        return ".".join([*(part for part in path if part not in _WRAPPERS), last])

    if all(name in names for name in weights):
        return weights
    real, prefixes = {bare(name): name for name in names}, Counter({"": 0})
    for name in map(bare, weights):
        cuts = [0, *(i + 1 for i, letter in enumerate(name) if letter == ".")]
        prefixes.update(name[:cut] for cut in cuts if name[cut:] in real)
    ((prefix, _),) = prefixes.most_common(1)
    renamed = {real.get(bare(name).removeprefix(prefix), name): value for name, value in weights.items()}
    return renamed if len(renamed) == len(weights) else weights
