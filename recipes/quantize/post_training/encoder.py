"""Measure once what each tensor's errors cost, and then round the whole model as coarsely as is asked."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from recipes.errors import require_positive
from recipes.models import Embedder, find_encoder
from recipes.models.shapes import require_encoder
from recipes.quantize.gptq import LARGEST_CODE, usable_steps
from recipes.quantize.post_training.embeddings import Table
from recipes.quantize.post_training.linear import Layer, by_rows
from recipes.tensor import LowRank, QuantizedTensor, weight_layers
from recipes.tensor.attached_codes import remember
from recipes.tensor.plan import FEWEST_ROWS
from recipes.training import packed
from recipes.training.calibration import Moments, nudged_gradients
from recipes.training.objective import Objective

TABLE_LEVEL = 0.6  # a direction that a table drops is lost for every token alike, which costs more than noise does


class GPTQQuantizer:
    def __init__(self, model: Any, batches: Iterable[packed.Batch], texts: Sequence[np.ndarray], seed: int = 0) -> None:
        """``batches`` get a forward and a backward pass. ``texts`` give the tokens' counts.

        The model is not changed.
        """
        self.model, encoder = model, require_encoder(model)
        names = {module: name for name, module in model.named_modules()}
        moments, curvature = _measure(model, batches, seed)
        self.layers = {names[layer]: Layer(layer, moments.pop(layer)) for layer in list(moments)}
        ranked = sorted(self.layers.values(), key=lambda layer: layer.importance)
        ends = np.cumsum([layer.weight.numel() for layer in ranked])
        self.importance = ranked[np.searchsorted(ends, ends[-1] / 2)].importance  # of the median weight
        first = 0 if encoder.padding_index is None else encoder.padding_index + 1
        words = np.concatenate([text[0] for text in texts])
        places = np.concatenate([np.arange(text.shape[1]) + first for text in texts])
        self.tables = {}
        for table, read in ((encoder.words, words), (encoder.positions, places)):
            counts = torch.from_numpy(np.bincount(read, minlength=len(table.weight))[: len(table.weight)])
            self.tables[names[table]] = Table(table.weight, curvature, counts.float())

    @torch.no_grad()
    def at(self, coarseness: float) -> Any:
        """A new model that remembers its codes. ``coarseness`` is about the median weight's step, in standard
        deviations; every other step is set so that one more bit would buy the same there."""
        require_positive(coarseness=coarseness)
        model, level = _copy(self.model), coarseness**2 * self.importance
        for name, table in self.tables.items():
            assign(model.get_submodule(name), table.at(TABLE_LEVEL * level))
        for name, layer in self.layers.items():
            assign(linear := model.get_submodule(name), layer.at(level))
            if linear.bias is not None:
                linear.bias += (layer.weight - linear.weight) @ layer.mean
        halve(model)
        return model


@torch.no_grad()
def round_to_nearest(model: Any, coarseness: float) -> Any:
    """A copy of any model, with each weight at the nearest step of ``coarseness`` standard deviations of its tensor."""
    require_positive(coarseness=coarseness)
    model, rounded = _copy(model), {}
    for layer, name in weight_layers(model).items():
        weight = model.get_parameter(name)
        if len(weight) >= FEWEST_ROWS and weight.numel():
            if name not in rounded:
                steps = usable_steps(coarseness**2 * weight.square().mean(), weight)
                codes = (weight / steps[:, None]).round().clamp(-LARGEST_CODE, LARGEST_CODE)
                rounded[name] = by_rows(codes.to(torch.int8), steps)
            assign(layer, rounded[name])
    halve(model)
    return model


def assign(module: Any, codes: QuantizedTensor | LowRank) -> None:
    module.weight.detach().copy_(codes.dequantize())
    remember(module, "weight", codes)


def halve(model: Any) -> None:
    """Round what has no codes to values that float16 holds, which ``recipes.save`` stores in half the bytes."""
    for parameter in model.parameters():
        if (parameter.ndim <= 1 or len(parameter) < FEWEST_ROWS) and parameter.half().isfinite().all():
            parameter.detach().copy_(parameter.half())


def _copy(model: Any) -> Any:
    """Without BERT's own pooler, if this is an embedder, which never reads it."""
    model = copy.deepcopy(model)
    if isinstance(model, Embedder) and find_encoder(model) and hasattr(model.base_model, "pooler"):
        model.base_model.pooler = None
    return model


def _measure(model: Any, batches: Iterable[packed.Batch], seed: int) -> tuple[dict[nn.Linear, Moments], Tensor]:
    """Each linear layer's moments, and the curvature at the embeddings."""
    encoder, objective, generator = require_encoder(model), Objective.of(model), torch.Generator().manual_seed(seed)
    linears = [m for m in model.modules() if type(m) is nn.Linear and m.in_features and m.out_features >= FEWEST_ROWS]
    moments: dict[nn.Linear, Moments] = {}
    embeddings = Moments(0, encoder.words.embedding_dim)
    calls: list[tuple[Any, Tensor, Tensor]] = []
    with ExitStack() as hooks:
        for layer in linears:
            hooks.enter_context(layer.register_forward_hook(lambda layer, x, y: calls.append((layer, x[0], y))))
        for batch in batches:
            start = torch.zeros(len(batch.ids), encoder.words.embedding_dim, requires_grad=True)
            with torch.enable_grad(), packed.quick_precision():
                outputs = packed.forward(encoder, batch, start)[0]
            first, *others = nudged_gradients(outputs, [start, *(y for *_, y in calls)], batch, objective, generator)
            embeddings.add(first[:, :0], first)
            for (layer, x, _), gradient in zip(calls, others, strict=True):
                if layer not in moments:
                    moments[layer] = Moments(layer.in_features, layer.out_features)
                moments[layer].add(x, gradient)
            calls.clear()
    return moments, embeddings.curvature()
