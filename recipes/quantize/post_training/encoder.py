"""Quantize a whole model: by GPTQ, from calibration statistics that are collected once, or by rounding to nearest."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from recipes.errors import require_positive
from recipes.models import Embedder, find_encoder
from recipes.models.shapes import require_encoder
from recipes.quantize.gptq import LARGEST_CODE, step_sizes
from recipes.quantize.post_training.linear import EmbeddingQuantizer, LinearQuantizer, by_rows
from recipes.tensor import LowRank, QuantizedTensor, weight_layers
from recipes.tensor.attached_codes import remember
from recipes.tensor.plan import FEWEST_ROWS
from recipes.training import packed
from recipes.training.calibration import ForwardPass, calibrate

# Of the layers' distortion. A component that a table drops is lost for every token alike, which costs more than noise.
EMBEDDING_DISTORTION = 0.6


class GPTQQuantizer:
    def __init__(self, model: Any, batches: Iterable[packed.Batch], texts: Sequence[np.ndarray], seed: int = 0) -> None:
        """``batches`` are the calibration set, and ``texts`` give the tokens' counts. The model is not changed."""
        self.model, encoder = model, require_encoder(model)
        names = {module: name for name, module in model.named_modules()}
        linears = [m for m in names if type(m) is nn.Linear and m.in_features and m.out_features >= FEWEST_ROWS]

        def forward(batch: packed.Batch) -> ForwardPass:
            zeros = torch.zeros(len(batch.ids), encoder.words.embedding_dim, requires_grad=True)
            with packed.quick_precision():
                outputs, _ = packed.forward(encoder, batch, extra=zeros)
            # The gradient at these zeros is that at the embeddings, which have no inputs to measure.
            return ForwardPass(outputs, batch.mask, [("embeddings", zeros[:, :0], zeros)], batch.text_ids)

        moments, _ = calibrate(model, batches, forward, linears, seed)
        fisher = moments.pop("embeddings").curvature()
        self.layers = {names[layer]: LinearQuantizer(layer, moments.pop(layer)) for layer in list(moments)}
        ranked = sorted(self.layers.values(), key=lambda layer: layer.sensitivity)
        ends = np.cumsum([layer.weight.numel() for layer in ranked])
        self.sensitivity = ranked[np.searchsorted(ends, ends[-1] / 2)].sensitivity  # of the median weight

        first = 0 if encoder.padding_index is None else encoder.padding_index + 1
        words = np.concatenate([text[0] for text in texts])
        positions = np.concatenate([np.arange(text.shape[1]) + first for text in texts])
        self.tables = {}
        for table, ids in ((encoder.words, words), (encoder.positions, positions)):
            counts = torch.from_numpy(np.bincount(ids, minlength=len(table.weight))[: len(table.weight)])
            self.tables[names[table]] = EmbeddingQuantizer(table.weight, fisher, counts.float())

    @torch.no_grad()
    def at(self, step_size: float) -> Any:
        """A quantized copy of the model, with its codes attached. ``step_size`` is about that of the median weight, in
        standard deviations. Every other row gets the step size at which one more bit would buy the same."""
        require_positive(step_size=step_size)
        model, distortion = _copy(self.model), step_size**2 * self.sensitivity
        for name, table in self.tables.items():
            assign(model.get_submodule(name), table.at(EMBEDDING_DISTORTION * distortion))
        for name, layer in self.layers.items():
            assign(linear := model.get_submodule(name), layer.at(distortion))
            if linear.bias is not None:  # bias correction: the mean output stays where it was
                linear.bias += (layer.weight - linear.weight) @ layer.mean
        round_rest_to_float16(model)
        return model


@torch.no_grad()
def round_to_nearest(model: Any, step_size: float) -> Any:
    """A quantized copy of any model. ``step_size`` is in standard deviations of each tensor."""
    require_positive(step_size=step_size)
    model, rounded = _copy(model), {}
    for layer, name in weight_layers(model).items():
        weight = model.get_parameter(name)
        if len(weight) >= FEWEST_ROWS and weight.numel():
            if name not in rounded:
                steps = step_sizes(step_size**2 * weight.square().mean(), weight)
                codes = (weight / steps[:, None]).round().clamp(-LARGEST_CODE, LARGEST_CODE)
                rounded[name] = by_rows(codes.to(torch.int8), steps)
            assign(layer, rounded[name])
    round_rest_to_float16(model)
    return model


def assign(module: Any, codes: QuantizedTensor | LowRank) -> None:
    """Set the module's weight to the values of these codes, and attach the codes for ``recipes.save``."""
    module.weight.detach().copy_(codes.dequantize())
    remember(module, "weight", codes)


def round_rest_to_float16(model: Any) -> None:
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
