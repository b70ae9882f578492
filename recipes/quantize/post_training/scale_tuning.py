"""Distillation of a rounded model that leaves its codes as they are, and so its size (Chen et al., 2024, EfficientQAT).

Each row's step is trained, with the biases and norms. The model computes with its real codes throughout.
"""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from recipes.quantize.post_training.encoder import assign, halve
from recipes.quantize.post_training.linear import by_rows
from recipes.tensor.attached_codes import recall
from recipes.tensor.plan import FEWEST_ROWS
from recipes.training.cached_teacher import Teacher

RATE, STEP_RATE = 1e-3, 10.0  # the learning rate, and how many times faster the steps' logarithms move


def fine_tune_scales(model: Any, teacher: Teacher, seconds: float, per_octave: int = 16) -> int:
    """Train a model from ``GPTQQuantizer``, which is changed, and return the tokens that it read.

    The steps end on a scale with ``per_octave`` of them to each doubling, so that each takes few bits.
    """
    codes = {m: found for m in model.modules() if type(m) is nn.Linear and (found := recall(m, "weight"))}
    gains = {layer: nn.Parameter(torch.zeros(layer.out_features)) for layer in codes}
    free = [p for p in model.parameters() if p.numel() and (p.ndim <= 1 or len(p) < FEWEST_ROWS)]
    model.requires_grad_(False)
    for parameter in free:
        parameter.requires_grad_(True)
    with ExitStack() as hooks:
        for layer in gains:
            scaled = layer.register_forward_hook(lambda layer, _, y: y * (STEP_RATE * gains[layer]).exp().to(y.dtype))
            hooks.enter_context(scaled)
        tokens = teacher.train(model, [*gains.values(), *free], seconds, RATE)
    model.requires_grad_(True)
    for layer, old in codes.items():
        gain = (STEP_RATE * gains[layer].detach()).exp()
        logs = (old.spread(old.scale)[:, 0] * gain).log2()
        fineness = min(per_octave, 254 / max(float(logs.max() - logs.min()), 1))
        assign(layer, by_rows(old.codes, 2 ** ((logs * fineness).round() / fineness)))
        if layer.bias is not None:
            layer.bias.detach().mul_(gain)
    halve(model)
    return tokens
