"""A quantized model as plain data, which ``torch.load(weights_only=True)`` opens. docs/quantizers.md has the layout."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from recipes.errors import InputError, first_line
from recipes.storage.state_dict import find_broken_tie, find_mismatches, listed, state_entries, tied_names
from recipes.tensor import QuantizedTensor, pack_bits, unpack_bits
from recipes.tensor.attached_codes import QUANTIZER, attach_codes
from recipes.tensor.packing import MOST_BITS, code_type

FORMAT = 1
_CODE_TYPES = {name: getattr(torch, name) for name in ("uint8", "int8", "int16", "int32", "int64")}
_PARAMETERS = {"scale": torch.float32, "zero_point": torch.int32, "offset": torch.float32}
_SHORT = 32  # numbers; up to here a list is smaller in a file than a tensor

Decode = Callable[[QuantizedTensor], Tensor]


class Quantized(NamedTuple):
    values: Tensor
    codes: QuantizedTensor | None  # None for a tensor that stays in float


def restore_quantized_state(model: nn.Module, state: Mapping[str, Any]) -> None:
    """Put a quantized state's weights and buffers into ``model``. One that doesn't fit is refused before any change."""
    if not isinstance(model, nn.Module):
        raise InputError(f"model is a {type(model).__name__}. Pass a torch.nn.Module, and then the state.")
    if QUANTIZER in vars(model) and vars(model)[QUANTIZER].model is model:
        vars(model)[QUANTIZER].restore_quantized_state(state)
        return
    places = {name: place for name, place in state_entries(model).items() if not place.derived}
    tensors = {name: place.tensor for name, place in places.items()}
    found = read_state(state, tensors)
    copy_into_model(found, tensors)
    for name, (_, codes) in found.items():
        if codes is not None:
            attach_codes(places[name].module, places[name].attribute, codes)


def build_state(tensors: Mapping[str, Tensor], entries: Mapping[str, Any], share: bool) -> dict[str, Any]:
    """The state of these tensors. Those that have no entry are stored as they are."""
    state: dict[str, Any] = {"format": FORMAT, "tensors": {}, "tied": {}}
    for first, *others in tied_names(tensors):
        item = entries.get(first, tensors[first])
        item = state["tensors"][first] = item.detach().to("cpu", copy=True) if torch.is_tensor(item) else item
        if share:
            state["tied"] |= dict.fromkeys(others, first)
        else:
            state["tensors"] |= {name: copy.deepcopy(item) for name in others}
    return state


def read_state(
    state: Mapping[str, Any], tensors: Mapping[str, Tensor], decode: Decode | None = None
) -> dict[str, Quantized]:
    """The values and codes for each of a model's tensors. Nothing is changed."""
    if not isinstance(state, Mapping) or not isinstance(state.get("format"), int):
        raise InputError("This is no quantized state. Pass what get_quantized_state returned, or torch.load of that.")
    if state["format"] > FORMAT:
        raise InputError(f"The state has format {state['format']}, newer than {FORMAT}. Upgrade compression-recipes.")
    if empty := [name for name, tensor in tensors.items() if tensor.is_meta]:
        raise InputError(f"The model has no room for the values of {listed(empty)}. Move it off the meta device.")
    try:
        firsts = {name: name for name in state["tensors"]} | state["tied"]
        items = {name: state["tensors"][first] for name, first in firsts.items()}
        shapes = {name: tuple(item.shape if torch.is_tensor(item) else item["shape"]) for name, item in items.items()}
        if faults := find_mismatches(shapes, tensors, "state"):
            raise InputError(f"{faults}. Pass a model like the one that was quantized.")
        stored = {name: _read_entry(name, item, decode) for name, item in state["tensors"].items()}
    except InputError as error:
        raise InputError(f"Can't restore the state: {error}") from error
    except (KeyError, TypeError, ValueError, AttributeError, IndexError, RuntimeError) as error:
        raise InputError(f"The state is damaged ({first_line(error)}). Copy or save it again.") from error
    found = {name: stored[first] for name, first in firsts.items()}
    for name, tensor in tensors.items():
        if (values := found[name].values).is_floating_point() != tensor.is_floating_point():
            raise InputError(f"{name} is {values.dtype} in the state and {tensor.dtype} in the model. Pass another.")
    if tie := find_broken_tie({name: each.values for name, each in found.items()}, tensors, "state"):
        raise InputError(f"Can't restore the state: {tie}. Pass an untied model.")
    return found


def copy_into_model(found: Mapping[str, Quantized], tensors: Mapping[str, Tensor]) -> None:
    with torch.no_grad():
        for name, tensor in tensors.items():
            tensor.copy_(found[name].values)


# One quantized tensor, which is an entry of the state


def require_storable(codes: Any, weight: Tensor) -> None:
    """Check what a subclass's ``encode`` returned for this weight."""
    if not isinstance(codes, QuantizedTensor) or codes.codes.dtype not in _CODE_TYPES.values():
        raise InputError("encode must return a recipes.tensor.QuantizedTensor whose codes are integers.")
    if codes.codes.shape != weight.shape or (codes.scale.dtype, codes.zero_point.dtype) != (torch.float32, torch.int32):
        raise InputError("The codes need the weight's shape, float32 scales and int32 zero points. Fix encode.")
    if not 1 <= codes.bits <= MOST_BITS or int(codes.codes.max()) - int(codes.codes.min()) >= 2**codes.bits:
        raise InputError(f"The codes don't fit in bits={codes.bits}, from 1 to {MOST_BITS}. Fix encode.")


def build_entry(quantized: QuantizedTensor, values: Tensor, packed: bool) -> dict[str, Any]:
    """``values`` are what the codes stand for. ``packed`` stores each code in just the bits that it needs."""
    quantized, values = quantized.to("cpu"), values.cpu()
    codes, least = quantized.codes, int(quantized.codes.min())
    found: dict[str, Any] = {"shape": list(codes.shape), "group_size": quantized.group_size, "bits": quantized.bits}
    for name in _PARAMETERS:
        if (part := getattr(quantized, name)) is not None:
            found[name] = part.tolist() if len(part) <= _SHORT else part.clone()
    if not torch.equal(quantized.dequantize().to(values.dtype), values):
        found |= {"least": least, "table": _lookup_table(quantized, values, least)}
    if not packed:
        return found | {"codes": codes.clone(), "grids": copy.deepcopy(quantized.grids)}
    found["type"] = str(codes.dtype).removeprefix("torch.")
    if quantized.grids is None:
        least = least if least < 0 or int(codes.max()) >> quantized.bits else 0
        unsigned = codes.long() - least if least else codes
        return found | {"packed": pack_bits(unsigned, quantized.bits), "shift": least}
    least, (runs, widths) = min(least, 0), _groups_by_scale(quantized)
    parts = [pack_bits(quantized.grids, _index_bits(len(runs))), *map(pack_bits, runs, widths)]
    return found | {"packed": torch.cat(parts), "shift": least, "widths": widths, "lengths": list(map(len, parts))}


def _read_entry(name: str, item: Any, decode: Decode | None) -> Quantized:
    if torch.is_tensor(item):
        return Quantized(item, None)
    terms = {part: torch.as_tensor(item[part], dtype=kind).cpu() for part, kind in _PARAMETERS.items() if part in item}
    codes, grids = _unpacked(item) if "packed" in item else (item["codes"].clone(), item["grids"])
    if list(codes.shape) != item["shape"] or not terms["scale"].isfinite().all():
        raise ValueError(f"the codes or scales of {name} are not what it declares")
    quantized = QuantizedTensor(codes, group_size=item["group_size"], bits=item["bits"], grids=grids, **terms).to("cpu")
    if "table" not in item:
        return Quantized(quantized.dequantize(), quantized)
    if item["table"] is not None:
        return Quantized(item["table"].cpu().take(_table_positions(quantized, item["least"])), quantized)
    if decode is None:
        raise InputError(f"{name} needs its method's own decode. Attach that quantizer to the model first.")
    return Quantized(decode(quantized), quantized)


def needed_bits(quantized: QuantizedTensor) -> int:
    """The bits of a tensor's codes, of its scales and zero points, and of the list of which scale each group has."""
    scales = len(quantized.scale)
    if quantized.grids is None:
        return quantized.bits * quantized.codes.numel() + 64 * scales
    runs, widths = _groups_by_scale(quantized)
    codes = sum(run.numel() * width for run, width in zip(runs, widths, strict=True))
    return codes + 64 * scales + _index_bits(scales) * len(quantized.grids)


def _unpacked(item: Mapping[str, Any]) -> tuple[Tensor, Tensor | None]:
    count, size, packed, grids = math.prod(item["shape"]), item["group_size"], item["packed"].cpu(), None
    if "widths" not in item:
        codes = unpack_bits(packed, item["bits"], count)
    else:
        index, *runs = packed.split(item["lengths"])
        grids = unpack_bits(index, _index_bits(len(runs)), -(-count // size))
        codes = torch.zeros(len(grids), min(size, count), dtype=code_type(max(item["widths"])))
        for scale, (run, width) in enumerate(zip(runs, item["widths"], strict=True)):
            chosen = grids == scale
            length = int(chosen.sum()) * codes.shape[1]
            codes[chosen] = unpack_bits(run, width, length).to(codes.dtype).view(-1, codes.shape[1])
    codes = codes.flatten()[:count].view(item["shape"])
    return (codes.long() + item["shift"] if item["shift"] else codes).to(_CODE_TYPES[item["type"]]), grids


def _groups_by_scale(quantized: QuantizedTensor) -> tuple[list[Tensor], list[int]]:
    """The groups that have each scale, the last one padded, as codes from 0 up; and the bits that those need."""
    codes, size = quantized.codes.flatten(), min(quantized.group_size, quantized.codes.numel())
    codes = codes.int() - least if (least := int(codes.min())) < 0 else codes
    groups = functional.pad(codes, (0, -len(codes) % size)).view(-1, size)
    runs = [groups[quantized.grids == scale] for scale in range(len(quantized.scale))]
    return runs, [max(1, int(run.max()).bit_length()) if run.numel() else 1 for run in runs]


def _index_bits(scales: int) -> int:
    return max(1, (scales - 1).bit_length())


def _lookup_table(quantized: QuantizedTensor, values: Tensor, least: int) -> Tensor | None:
    """The value of each code under each scale, so that non-uniform quantization is restored without its class.

    None if a value depends on more than that, or if the table would be larger than the tensor.
    """
    size = len(quantized.scale) << quantized.bits
    if size > max(values.numel(), 2**MOST_BITS):
        return None
    positions = _table_positions(quantized, least)
    table = values.new_zeros(size).put_(positions, values)
    return table if torch.equal(table.take(positions), values) else None


def _table_positions(quantized: QuantizedTensor, least: int) -> Tensor:
    return quantized.spread(torch.arange(len(quantized.scale)) << quantized.bits) + quantized.codes - least
