"""Fine-tune the scales of a quantized model by knowledge distillation (Chen et al., 2024, EfficientQAT).

Each row's step size is trained, with the biases and norms. The codes stay as they are, and so does the file's size.
"""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from recipes.quantize.post_training.encoder import assign, round_rest_to_float16
from recipes.quantize.post_training.linear import by_rows
from recipes.tensor.attached_codes import recall
from recipes.tensor.plan import FEWEST_ROWS
from recipes.training.cached_teacher import Teacher

LEARNING_RATE = 1e-3
SCALE_RATE = 10.0  # how many times faster than the other parameters the step sizes' logarithms move


def fine_tune_scales(model: Any, teacher: Teacher, seconds: float, per_octave: int = 16) -> int:
    """Train a model from ``GPTQQuantizer``, which is changed, and return the tokens that it read.

    At the end the step sizes are rounded to ``per_octave`` values for each doubling, so that each takes few bits.
    """
    codes = {m: found for m in model.modules() if type(m) is nn.Linear and (found := recall(m, "weight"))}
    log_gains = {layer: nn.Parameter(torch.zeros(layer.out_features)) for layer in codes}
    unquantized = [p for p in model.parameters() if p.numel() and (p.ndim <= 1 or len(p) < FEWEST_ROWS)]

    def gain(layer: Any) -> Tensor:
        return (SCALE_RATE * log_gains[layer]).exp()

    model.requires_grad_(False)
    for parameter in unquantized:
        parameter.requires_grad_(True)
    with ExitStack() as hooks:
        for layer in codes:  # scaling a layer's output is the same as scaling its step sizes and its bias
            hooks.enter_context(layer.register_forward_hook(lambda layer, _, y: y * gain(layer).to(y.dtype)))
        tokens = teacher.train(model, [*log_gains.values(), *unquantized], seconds, LEARNING_RATE)
    model.requires_grad_(True)
    for layer, old in codes.items():
        octaves = (old.spread(old.scale)[:, 0] * gain(layer).detach()).log2()
        resolution = min(per_octave, 254 / max(float(octaves.max() - octaves.min()), 1))  # a byte must index them
        assign(layer, by_rows(old.codes, 2 ** ((octaves * resolution).round() / resolution)))
        if layer.bias is not None:
            layer.bias.detach().mul_(gain(layer).detach())
    round_rest_to_float16(model)
    return tokens
