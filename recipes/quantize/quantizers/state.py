"""A quantized model as plain data, which ``torch.load(weights_only=True)`` opens. docs/quantizers.md has the layout."""

from __future__ import annotations

import copy
import io
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from recipes.errors import InputError, first_line
from recipes.storage.slots import find_slots, listed
from recipes.tensor import QuantizedTensor, pack_bits, unpack_bits
from recipes.tensor.packing import MOST_BITS, code_type
from recipes.tensor.remembered import QUANTIZER, remember

FORMAT = 1
_TYPES = {name: getattr(torch, name) for name in ("uint8", "int8", "int16", "int32", "int64")}
_GRID = {"scale": torch.float32, "zero_point": torch.int32, "offset": torch.float32}
_SHORT = 32  # numbers; up to here a list is smaller in a file than a tensor

Found = dict[str, tuple[Tensor, QuantizedTensor | None]]


def restore_quantized_state(model: nn.Module, state: Mapping[str, Any]) -> None:
    """Put a quantized state's weights and buffers into ``model``. One that doesn't fit is refused before any change."""
    if not isinstance(model, nn.Module):
        raise InputError(f"model is a {type(model).__name__}. Pass a torch.nn.Module, and then the state.")
    if QUANTIZER in vars(model):
        vars(model)[QUANTIZER].restore_quantized_state(state)
        return
    slots = {name: slot for name, slot in find_slots(model).items() if not slot.derived}
    tensors = {name: slot.tensor for name, slot in slots.items()}
    found = read(state, tensors)
    write(found, tensors)
    for name, (_, codes) in found.items():
        if codes is not None:
            remember(slots[name].module, slots[name].attribute, codes)


def checked(codes: Any, weight: Tensor) -> QuantizedTensor:
    """What a method's ``encode`` returned, if it can be stored."""
    if not isinstance(codes, QuantizedTensor) or codes.codes.dtype not in _TYPES.values():
        raise InputError("encode must return a recipes.tensor.QuantizedTensor whose codes are integers.")
    if codes.codes.shape != weight.shape or (codes.scale.dtype, codes.zero_point.dtype) != (torch.float32, torch.int32):
        raise InputError("The codes need the weight's shape, float32 scales and int32 zero points. Mend encode.")
    if not 1 <= codes.bits <= MOST_BITS or int(codes.codes.max()) - int(codes.codes.min()) >= 2**codes.bits:
        raise InputError(f"The codes don't fit in bits={codes.bits}, from 1 to {MOST_BITS}. Mend encode.")
    return codes


def entry(quantized: QuantizedTensor, values: Tensor, packed: bool) -> dict[str, Any]:
    quantized, values = quantized.to("cpu"), values.cpu()
    codes, least = quantized.codes, int(quantized.codes.min())
    found: dict[str, Any] = {"shape": list(codes.shape), "group_size": quantized.group_size, "bits": quantized.bits}
    for name in _GRID:
        if (part := getattr(quantized, name)) is not None:
            found[name] = part.tolist() if len(part) <= _SHORT else part.clone()
    if not torch.equal(quantized.dequantize().to(values.dtype), values):
        found |= {"least": least, "table": _table(quantized, values, least)}
    if not packed:
        return found | {"codes": codes.clone(), "grids": copy.deepcopy(quantized.grids)}
    found["type"] = str(codes.dtype).removeprefix("torch.")
    if quantized.grids is None:
        least = least if least < 0 or int(codes.max()) >> quantized.bits else 0
        unsigned = codes.long() - least if least else codes
        return found | {"packed": pack_bits(unsigned, quantized.bits), "shift": least}
    least, (runs, widths) = min(least, 0), _by_grid(quantized)
    parts = [pack_bits(quantized.grids, _index_bits(len(runs))), *map(pack_bits, runs, widths)]
    return found | {"packed": torch.cat(parts), "shift": least, "widths": widths, "lengths": list(map(len, parts))}


def needed_bits(quantized: QuantizedTensor) -> int:
    """The bits of a tensor's codes, of its grids, and of the list of which grid each group is on."""
    grids = len(quantized.scale)
    if quantized.grids is None:
        return quantized.bits * quantized.codes.numel() + 64 * grids
    runs, widths = _by_grid(quantized)
    codes = sum(run.numel() * width for run, width in zip(runs, widths, strict=True))
    return codes + 64 * grids + _index_bits(grids) * len(quantized.grids)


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
        stored = {name: _values(name, item, decode) for name, item in state["tensors"].items()}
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


def _values(
    name: str, item: Any, decode: Callable[[QuantizedTensor], Tensor] | None
) -> tuple[Tensor, QuantizedTensor | None]:
    if torch.is_tensor(item):
        return item, None
    grid = {part: torch.as_tensor(item[part], dtype=kind).cpu() for part, kind in _GRID.items() if part in item}
    codes, grids = _unpacked(item) if "packed" in item else (item["codes"].clone(), item["grids"])
    if list(codes.shape) != item["shape"] or not grid["scale"].isfinite().all():
        raise ValueError(f"the codes or scales of {name} are not what it declares")
    quantized = QuantizedTensor(codes, group_size=item["group_size"], bits=item["bits"], grids=grids, **grid).to("cpu")
    if "table" not in item:
        return quantized.dequantize(), quantized
    if item["table"] is not None:
        return item["table"].cpu().take(_cells(quantized, item["least"])), quantized
    if decode is None:
        raise InputError(f"{name} needs its method's own decode. Attach that quantizer to the model first.")
    return decode(quantized), quantized


def _unpacked(item: Mapping[str, Any]) -> tuple[Tensor, Tensor | None]:
    count, size, packed, grids = math.prod(item["shape"]), item["group_size"], item["packed"].cpu(), None
    if "widths" not in item:
        codes = unpack_bits(packed, item["bits"], count)
    else:
        index, *runs = packed.split(item["lengths"])
        grids = unpack_bits(index, _index_bits(len(runs)), -(-count // size))
        codes = torch.zeros(len(grids), min(size, count), dtype=code_type(max(item["widths"])))
        for grid, (run, width) in enumerate(zip(runs, item["widths"], strict=True)):
            chosen = grids == grid
            length = int(chosen.sum()) * codes.shape[1]
            codes[chosen] = unpack_bits(run, width, length).to(codes.dtype).view(-1, codes.shape[1])
    codes = codes.flatten()[:count].view(item["shape"])
    return (codes.long() + item["shift"] if item["shift"] else codes).to(_TYPES[item["type"]]), grids


def _by_grid(quantized: QuantizedTensor) -> tuple[list[Tensor], list[int]]:
    """The groups on each grid, the last one padded, as codes from 0 up; and the bits that those need."""
    codes, size = quantized.codes.flatten(), min(quantized.group_size, quantized.codes.numel())
    codes = codes.int() - least if (least := int(codes.min())) < 0 else codes
    groups = functional.pad(codes, (0, -len(codes) % size)).view(-1, size)
    runs = [groups[quantized.grids == grid] for grid in range(len(quantized.scale))]
    return runs, [max(1, int(run.max()).bit_length()) if run.numel() else 1 for run in runs]


def _index_bits(grids: int) -> int:
    return max(1, (grids - 1).bit_length())


def _table(quantized: QuantizedTensor, values: Tensor, least: int) -> Tensor | None:
    """The value of each code on each grid, so that an uneven grid is restored without its method's code.

    None if a value depends on more than that, or if the table would be larger than the tensor.
    """
    size = len(quantized.scale) << quantized.bits
    if size > max(values.numel(), 2**MOST_BITS):
        return None
    cells = _cells(quantized, least)
    table = values.new_zeros(size).put_(cells, values)
    return table if torch.equal(table.take(cells), values) else None


def _cells(quantized: QuantizedTensor, least: int) -> Tensor:
    return quantized.spread(torch.arange(len(quantized.scale)) << quantized.bits) + quantized.codes - least
