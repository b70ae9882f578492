"""A model's parameters: which are to be quantized, the places that use each, and whether one has changed."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from recipes.errors import InputError
from recipes.storage.state_dict import state_entries

MB = 2**20
_ROW = 1021  # words; a prime, so that the rows line up with no tensor's own


@dataclass(frozen=True, eq=False)
class Weight:
    names: tuple[str, ...]  # a tied parameter has several
    places: tuple[tuple[nn.Module, str], ...]  # the module and attribute of each name
    quantized: bool  # or else left in float

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def parameter(self) -> nn.Parameter:
        """Looked up each time, since loading or casting a model may replace it."""
        module, attribute = self.places[0]
        return module._parameters[attribute]  # type: ignore[return-value]

    def require_in(self, model: nn.Module) -> None:
        for name, (module, attribute) in zip(self.names, self.places, strict=True):
            found: Any = model
            for step in name.split(".")[:-1]:
                found = getattr(found, "_modules", {}).get(step)
            if found is not module or module._parameters.get(attribute) is None:
                raise InputError(
                    f"{name} has been replaced, pruned or removed since the quantizer was attached. "
                    "Attach again, by making a new quantizer for the model."
                )

    def has(self, option: str) -> bool:
        """Whether it is the table of an embedding that has this option set."""
        tables = [module for module, _ in self.places if isinstance(module, nn.Embedding | nn.EmbeddingBag)]
        return any(getattr(table, option) for table in tables)


def find_weights(model: nn.Module, min_size: float, exclude: Iterable[str] | None) -> list[Weight]:
    """Every float parameter once, except the tables of embeddings with ``max_norm``, which must be left alone."""
    if not isinstance(model, nn.Module):
        raise InputError(f"model is a {type(model).__name__}. Pass a torch.nn.Module.")
    if not isinstance(min_size, Real) or not min_size >= 0:
        raise InputError(f"min_size={min_size!r} is out of range; pass a number of MB from 0 up.")
    tensors, uses = state_entries(model), dict[int, list[str]]()
    for name, found in tensors.items():
        if nn.parameter.is_lazy(found.tensor) or found.tensor.is_meta:
            raise InputError(f"{name} has no values yet. Load the weights, or run the model once, before quantizing.")
        if isinstance(found.tensor, nn.Parameter) and torch.is_floating_point(found.tensor):
            uses.setdefault(id(found.tensor), []).append(name)
    excluded = set()
    for pattern in [exclude] if isinstance(exclude, str) or not isinstance(exclude, Iterable | None) else exclude or ():
        if not isinstance(pattern, str):
            raise InputError(
                f"exclude has an item of type {type(pattern).__name__}. Pass names or globs, like 'head.*'."
            )
        matches = {n for n in tensors if fnmatchcase(n, pattern) or fnmatchcase(n.split(".")[-1], pattern)}
        if not matches:
            hint = f"It is a glob for a whole name or its last part; try '*{pattern.strip('*')}*'."
            warnings.warn(f"exclude={pattern!r} matches no parameter. {hint}", stacklevel=4)
        excluded |= matches
    weights = [
        Weight(
            tuple(names),
            tuple((tensors[name].module, tensors[name].attribute) for name in names),
            tensors[names[0]].tensor.nbytes > min_size * MB and excluded.isdisjoint(names),
        )
        for names in uses.values()
    ]
    if renormed := [weight.name for weight in weights if weight.quantized and weight.has("max_norm")]:
        raise InputError(f"An embedding with max_norm rewrites its weight at each call. Pass exclude={renormed}.")
    return [weight for weight in weights if not weight.has("max_norm")]


def fingerprint(tensor: Tensor) -> tuple[Any, ...]:
    """What changes when the tensor does. PyTorch's own count of changes misses those made through ``.data``.

    So it has a checksum: lay the bits out in rows, and weigh the sum of each row and column by its position. The sums
    wrap, which is fast. A row's length is odd, so the same change to all of its words doesn't cancel.
    """
    integers = torch.int16 if tensor.itemsize == 2 else torch.int32
    words = tensor.detach().contiguous().view(-1).view(integers)
    rows = words[: len(words) // _ROW * _ROW].view(-1, _ROW)
    sums = torch.cat([rows.sum(0, dtype=integers), rows.sum(1, dtype=integers), words[rows.numel() :]])
    checksum = int((sums * torch.arange(1, len(sums) + 1, device=sums.device) ** 3).sum())
    return tensor.device, tensor.dtype, tensor.shape, tensor._version, checksum
