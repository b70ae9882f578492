"""A plan that keeps the integers that a model has already, and the SmoothQuant scales that its config carries."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import torch

from recipes.runtime.graph import fits_kernel
from recipes.tensor import Int8Plan, LowRank, QuantizedTensor, quantized_weights, round_weights, weight_layers
from recipes.tensor.attached_codes import get_codes_or_factors

_SEVEN_BITS = 63  # no pair of such codes can saturate a kernel
_MOST_LEFT = 4  # an outlier channel that would stay this many times too large is multiplied in float


def with_stored_codes(model: Any, in_float: Any, int8: bool) -> Int8Plan:
    """``in_float`` is the model with plain layers. With ``int8``, the weights that have no codes are rounded."""
    kept, layers = quantized_weights(model), weight_layers(model)
    tables = {name: layer for layer, name in layers.items() if isinstance(layer, torch.nn.Embedding)}
    attached = {name: get_codes_or_factors(layer, "weight") for name, layer in tables.items()}
    factors = {name: table for name, table in attached.items() if isinstance(table, LowRank)}
    if not int8:  # what computes in float goes on doing so, with the very same values
        floats = dict(model.named_parameters())
        kept = {n: codes for n, codes in kept.items() if n not in floats or (n in tables and fits_kernel(codes))}
        return Int8Plan(kept, factors=factors)
    wanted = stored_scales(in_float)
    plan = round_weights(in_float, input_scales=wanted)
    scales = dict(plan.input_scales)
    for shared in {id(each): each for each in scales.values()}.values():
        names = [name for name, each in plan.input_scales.items() if each is shared]
        if all(name in kept and _is_symmetric(kept[name]) for name in names):
            room = _exact_scales(shared, torch.cat([kept[name].codes for name in names]))
            scales |= dict.fromkeys(names, room)
            kept |= {name: replace(kept[name], codes=kept[name].codes * room.clamp(min=1).char()) for name in names}
        else:
            kept = {name: codes for name, codes in kept.items() if name not in names}
    return Int8Plan({**plan.weights, **kept}, scales, factors=factors)


def _exact_scales(wanted: torch.Tensor, codes: torch.Tensor) -> torch.Tensor:
    """SmoothQuant multiplies a column of weights. By a power of two, that changes no value while the codes fit."""
    room = (_SEVEN_BITS / codes.float().abs().amax(0).clamp(1, _SEVEN_BITS)).log2().floor().exp2()
    return wanted.clamp(min=1).minimum(room).where((wanted > 0) & (wanted < _MOST_LEFT * room), 0)


def _is_symmetric(weight: QuantizedTensor) -> bool:
    return weight.codes.dtype == torch.int8 and not weight.zero_point.any() and fits_kernel(weight)


def store_scales(model: Any, scales: Mapping[str, torch.Tensor]) -> None:
    """Keep SmoothQuant scales in the model's config, so that an export with no calibration set can still use them.

    ``config.smoothing`` maps a weight's name to one letter for each input channel: "k" is 1, and each later letter
    doubles it; "-" is 0, for an outlier channel. Any scales give the same model in float, so stale or edited ones
    can only change the rounding error.
    """
    letters = {name: (each.log2().round() + ord("k")).clamp(ord("a"), ord("z")) for name, each in scales.items()}
    stored = {
        name: bytes(each.where(scales[name] > 0, ord("-")).int().tolist()).decode() for name, each in letters.items()
    }
    for config in (model.config, model.base_model.config):  # an embedder has two
        config.smoothing = stored


def stored_scales(model: Any) -> dict[str, torch.Tensor]:
    """The stored scales that still fit their layers. Equal ones are one tensor, so that layers can share a product."""
    stored, layers = getattr(model.config, "smoothing", None), weight_layers(model)
    if not isinstance(stored, dict):
        return {}
    tables = {name for layer, name in layers.items() if not isinstance(layer, torch.nn.Linear)}
    read = cache(
        lambda letters: torch.tensor([0.0 if each == "-" else 2.0 ** (ord(each) - ord("k")) for each in letters])
    )
    return {
        name: read(stored[name])
        for layer, name in layers.items()
        if name not in tables and re.fullmatch(f"[a-z-]{{{layer.in_features}}}", str(stored.get(name)))
    }
