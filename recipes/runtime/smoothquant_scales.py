"""Keep SmoothQuant scales in a model's config, so that an export with no calibration set can still use them.

``config.smoothing`` maps a weight's name to one letter for each input channel: "k" is 1, and each later letter doubles
it. Any scales give the same model in float, so stale or edited ones can only change the rounding error.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from recipes.tensor import weight_layers

SMOOTHING = "smoothing"


def store_scales(model: Any, scales: Mapping[str, Tensor]) -> None:
    """Put these ``input_scales`` in the config, each to the nearest power of two. The model is changed."""
    letters = {name: (each.log2().round() + ord("k")).clamp(ord("a"), ord("z")) for name, each in scales.items()}
    stored = {name: bytes(each.int().tolist()).decode() for name, each in letters.items()}
    for config in (model.config, model.base_model.config):  # an embedder has two
        setattr(config, SMOOTHING, stored)


def noted_scales(model: Any) -> dict[str, Tensor]:
    """The stored scales that still fit their layers. Equal ones are one tensor, so that layers can share a product."""
    stored, layers = getattr(model.config, SMOOTHING, None), weight_layers(model)
    if not isinstance(stored, dict):
        return {}
    tables = {name for layer, name in layers.items() if not isinstance(layer, nn.Linear)}
    read = cache(lambda letters: 2.0 ** (torch.tensor(list(letters.encode())) - ord("k")))
    return {
        name: read(stored[name])
        for layer, name in layers.items()
        if name not in tables and re.fullmatch(f"[a-z]{{{layer.in_features}}}", str(stored.get(name)))
    }
