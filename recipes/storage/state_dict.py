"""A model's state dict entry by entry, and the check that saved weights fit it."""

from __future__ import annotations

import copy
import functools
import hashlib
from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from recipes.errors import InputError
from recipes.tensor import LowRank, QuantizedTensor
from recipes.tensor.attached_codes import CODES, get_codes_or_factors
from recipes.tensor.dynamic import as_quantized_tensor, copy_model, dynamic_linears, layer_tensors


@dataclass(frozen=True)
class StateEntry:
    """A parameter or buffer, and the module that holds it."""

    module: nn.Module
    attribute: str
    tensor: Tensor
    derived: bool  # a non-persistent buffer, such as position_ids, which ``state_dict()`` leaves out


@dataclass(frozen=True, eq=False)
class ModelTensor:
    """A tensor as a file would keep it: its integer codes if it has any, and otherwise its values."""

    value: Tensor | QuantizedTensor | LowRank
    dtype: torch.dtype  # in the model
    int8: bool = False  # the weight of a linear layer that computes in int8

    def read(self) -> Tensor | QuantizedTensor | LowRank:
        return copy.deepcopy(self.value.to("cpu"))


def state_entries(model: nn.Module) -> dict[str, StateEntry]:
    """Every parameter and buffer, under each of its names. A dynamic int8 layer has neither."""
    entries = {}
    for path, module in model.named_modules(remove_duplicate=False):
        for members in (module.named_parameters, module.named_buffers):
            for attribute, tensor in members(recurse=False, remove_duplicate=False):
                derived = attribute in module._non_persistent_buffers_set
                entries[f"{path}.{attribute}" if path else attribute] = StateEntry(module, attribute, tensor, derived)
    return entries


def empty_copy(model: nn.Module) -> nn.Module:
    """A copy whose parameters are on the meta device, with float layers for the dynamic ones. Buffers are kept."""
    empty: dict[int, Any] = {
        id(layer): nn.Linear(layer.in_features, layer.out_features, "bias" in layer_tensors(layer), device="meta")
        for layer in dynamic_linears(model).values()
    }
    empty |= {id(p): nn.Parameter(torch.empty_like(p, device="meta"), p.requires_grad) for p in model.parameters()}
    empty |= {id(vars(module)[CODES]): {} for module in model.modules() if CODES in vars(module)}
    return copy_model(model, empty, "the model")


def model_tensors(model: nn.Module, names: Iterable[str]) -> dict[str, ModelTensor]:
    """The tensors of these names, those packed in dynamic int8 layers included. Tied names share one ModelTensor."""
    entries, unpack = state_entries(model), functools.cache(layer_tensors)
    distinct: dict[Hashable, ModelTensor] = {}
    found = {}
    for name in names:
        path, _, attribute = name.rpartition(".")
        tensor = entries[name].tensor if name in entries else unpack(model.get_submodule(path))[attribute]
        if tensor.is_meta:
            raise InputError(
                f"{name} has no values, in the file or in the model. Pass a model with its weights loaded."
            )
        key: Hashable
        if tensor.is_quantized:  # each int8 layer packs its own copy, so tied weights are recognized by their content
            weight = as_quantized_tensor(tensor)
            parts = weight.codes, weight.scale, weight.zero_point
            key = tensor.shape, *(hashlib.sha256(part.contiguous().numpy().data).digest() for part in parts)
            own = ModelTensor(weight, torch.float32, int8=True)
        else:
            key = tensor.device, tensor.data_ptr() or id(tensor), tensor.dtype, tensor.shape, tensor.stride()
            codes = get_codes_or_factors(entries[name].module, attribute) if name in entries else None
            own = ModelTensor(codes or tensor.detach(), tensor.dtype)
        found[name] = distinct.setdefault(key, own)
    return found


def tied_names(tensors: Mapping[str, Any]) -> list[list[str]]:
    """The names, grouped by the object that they refer to."""
    groups: dict[int, list[str]] = {}
    for name, tensor in tensors.items():
        groups.setdefault(id(tensor), []).append(name)
    return list(groups.values())


def outside_encoder(entries: Mapping[str, StateEntry]) -> set[str]:
    """The names that an encoder-only file lacks: the embeddings, the pooler, and what is tied to them."""
    outside = {
        id(entry.tensor)
        for name, entry in entries.items()
        if "embedding" in name or "pooler" in name or isinstance(entry.module, nn.Embedding)
    }
    return {name for name, entry in entries.items() if id(entry.tensor) in outside}


def find_mismatches(saved: Mapping[str, Any], wanted: Mapping[str, Any], source: str = "file") -> str:
    """In words, where the ``saved`` tensors don't fit the state dict ``wanted``; or else empty.

    Only names and shapes are compared, so a saved tensor may be anything with a ``shape``, or a shape itself.
    """
    reshaped = []
    for name, value in saved.items():
        shape = tuple(value.shape) if hasattr(value, "shape") else value if isinstance(value, tuple) else "no tensor"
        own = wanted.get(name)
        if isinstance(own, Tensor) and not nn.parameter.is_lazy(own) and shape != own.shape:
            reshaped.append(f"{name} is {shape} in the {source} and {tuple(own.shape)} in the model")
    missing, unexpected = [n for n in wanted if n not in saved], [n for n in saved if n not in wanted]
    return describe_mismatches(missing, unexpected, reshaped, source)


def require_fit(tensors: Mapping[str, Any], state: Mapping[str, StateEntry], optional: Collection[str] = ()) -> None:
    """Refuse a file's tensors that don't fit the model. Derived buffers and ``optional`` names may be missing."""
    wanted = {n: entry.tensor for n, entry in state.items() if n in tensors or not (entry.derived or n in optional)}
    if faults := find_mismatches(tensors, wanted):
        raise InputError(f"its tensors don't fit the model: {faults}. Pass a model like the saved one as into=.")


def find_broken_tie(values: Mapping[str, Tensor], wanted: Mapping[str, Tensor], source: str = "file") -> str:
    """In words, two names that are one tensor in the model and have different saved ``values``; or else empty."""
    for first, *others in tied_names(wanted):
        for name in others:
            if values[name] is not values[first] and not torch.equal(values[name], values[first]):
                return f"the model ties {name} to {first}, and in the {source} they differ"
    return ""


def describe_mismatches(
    missing: Collection[str], unexpected: Collection[str], reshaped: Collection[str], source: str = "file"
) -> str:
    faults = {f"the {source} lacks ": missing, "the model lacks ": unexpected, "": reshaped}
    return "; ".join(lead + listed(names) for lead, names in faults.items() if names)


def listed(names: Iterable[str], most: int = 3) -> str:
    names = list(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
