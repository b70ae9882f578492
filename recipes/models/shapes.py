"""Encoders whose layers differ in size.

transformers builds all layers alike. A pruned model's config has one more setting, ``layer_shapes``: the heads and the
feed-forward neurons of each layer. ``fit_to_config`` makes a newly built model match it. The model stays an instance
of transformers' own class, and a sublayer that is gone keeps its bias and its LayerNorm.
"""

from __future__ import annotations

import copy
import warnings
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from recipes.errors import InputError
from recipes.models.blocks import Encoder, find_encoder, head_size, network_layers
from recipes.models.embedder import Embedder

LAYER_SHAPES = "layer_shapes"


@dataclass(frozen=True)
class Shape:
    width: int  # the hidden size, a multiple of the size of a head
    heads: tuple[int, ...]  # the attention heads of each layer
    units: tuple[int, ...]  # the feed-forward neurons of each layer

    def __str__(self) -> str:
        heads, neurons = ("/".join(map(str, sizes)) for sizes in (self.heads, self.units))
        return f"hidden size {self.width}, heads {heads}, feed-forward neurons {neurons}"


class NoAttention(nn.Module):
    """Stands for an attention module with no heads, which transformers' own can't reshape its tensors for."""

    def __init__(self, attention: nn.Module) -> None:
        super().__init__()
        for name, layer in attention.named_children():
            self.add_module(name, layer)

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
        nothing, output = hidden_states[..., :0], self._modules.get("out_lin")  # DistilBERT's has its output layer
        return (nothing if output is None else output(nothing)), None


def require_encoder(model: Any) -> Encoder:
    """The model's embeddings and blocks, or an error if they can't be resized."""
    if (encoder := find_encoder(model)) is None:
        raise InputError(
            f"The layers of this {type(model).__name__} can't be resized. Use a float model of the BERT, DistilBERT or "
            "RoBERTa family."
        )
    return encoder


def shape_of(model: Any) -> Shape:
    """The hidden size, and the numbers of heads and of feed-forward neurons in each layer."""
    encoder = require_encoder(model)
    heads, neurons = zip(*((block.heads, block.up.out_features) for block in encoder.blocks), strict=True)
    return Shape(encoder.words.embedding_dim, heads, neurons)


def fit_to_config(model: Any) -> Any:
    """Give a newly built transformers model the ``layer_shapes`` of its config, if it has any. The model is changed."""
    config = model.config
    if (shapes := getattr(config, LAYER_SHAPES, None)) is None:
        return model
    layers, size = network_layers(model), head_size(config)
    sizes_fit = all(len(pair) == 2 and all(type(n) is int and n >= 0 for n in pair) for pair in shapes)
    if not layers or len(shapes) != len(layers) or not sizes_fit:
        raise InputError(f"{LAYER_SHAPES} doesn't fit this {type(model).__name__}. Save the model again.")
    for (layer, parts), (heads, neurons) in zip(layers, shapes, strict=True):
        for name in ("query", "key", "value"):
            _resize(parts[name], config.hidden_size, heads * size)
        _resize(parts["up"], config.hidden_size, neurons)
        _resize(parts["attention_output"], heads * size, config.hidden_size)
        _resize(parts["down"], neurons, config.hidden_size)
        if not heads:
            name = "attention.self" if hasattr(layer.attention, "self") else "attention"
            layer.set_submodule(name, NoAttention(layer.get_submodule(name)))
    return model


def blank(model: Any, shape: Shape, **settings: Any) -> Any:
    """A model like this one, of another shape, whose weights are all zero. ``settings`` go into its config.

    If an embedder's hidden size changes, a linear layer after pooling keeps its vectors at their old dimension.
    """
    network = model.base_model if isinstance(model, Embedder) else model
    config = copy.deepcopy(model.config)
    config.num_attention_heads, config.hidden_size = shape.width // head_size(config), shape.width
    config.num_hidden_layers = len(shape.heads)
    config.update({LAYER_SHAPES: [list(pair) for pair in zip(shape.heads, shape.units, strict=True)], **settings})
    no_pooler = {"add_pooling_layer": False} if network is not model and hasattr(network, "pooler") else {}
    with torch.device("meta"):
        new = fit_to_config(type(network)(config, **no_pooler)).to_empty(device="cpu")
    for name, buffer in network.named_buffers():
        new.get_buffer(name).copy_(buffer)
    if isinstance(model, Embedder):
        new = _blank_embedder(model, new)
    for parameter in new.parameters():
        parameter.detach().zero_()
    return new.eval()


def _blank_embedder(model: Embedder, network: Any) -> Embedder:
    settings, dense = model.settings, list[Any](copy.deepcopy(model.dense))
    before, after = (len(settings.pooling) * each.config.hidden_size for each in (model, network))
    if before != after:
        if list(settings.steps[:1]) != ["dense"]:
            settings = replace(settings, steps=("dense", *settings.steps))
            dense.insert(0, nn.Sequential(nn.Linear(before, before), nn.Identity()))
        dense[0][0] = nn.Linear(after, dense[0][0].out_features)
    return Embedder(network, settings, dense)


def _resize(layer: nn.Linear, inputs: int, outputs: int) -> None:
    with warnings.catch_warnings(action="ignore"):  # torch warns of a layer with no weights to initialise
        new = nn.Linear(inputs, outputs, device=layer.weight.device, dtype=layer.weight.dtype)
    layer.weight, layer.bias, layer.in_features, layer.out_features = new.weight, new.bias, inputs, outputs
