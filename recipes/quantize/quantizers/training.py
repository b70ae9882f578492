"""Quantization-aware training by distillation: a model with a quantizer attached learns from the float original."""

from __future__ import annotations

from numbers import Real
from typing import Any

import torch

from recipes.errors import InputError, require_counts, require_positive, require_seed
from recipes.quantize.quantizers.base import BaseQuantizer
from recipes.training import Examples
from recipes.training.trainer import launched, train


def distil_quantized(
    quantizer: BaseQuantizer,
    teacher: Any,
    examples: Examples,
    steps: int = 300,
    *,
    penalty: float = 0.0,
    batch_size: int = 32,
    learning_rate: float = 5e-5,
    quantizer_rate: float = 0.03,
    hidden_weight: float = 1.0,
    seed: int = 0,
) -> None:
    """Train ``quantizer.model`` and the quantizer's own parameters, in place. It ends on the CPU, in eval mode.

    The loss is the distance from ``teacher``, a model without the quantizer, plus ``penalty`` for each MB.
    No label is read. ``quantizer_rate`` is high, so that bits can move far in a few hundred steps.
    """
    require_counts(steps=steps, batch_size=batch_size)
    require_positive(learning_rate=learning_rate, quantizer_rate=quantizer_rate)
    require_seed(seed)
    if not isinstance(penalty, Real) or not 0 <= penalty < float("inf"):
        raise InputError(f"penalty={penalty!r} is out of range; pass a number from 0 up.")
    if penalty and not quantizer.model_size().requires_grad:
        raise InputError(f"This {type(quantizer).__name__} learns no bits, so a penalty does nothing. Leave it out.")
    student = quantizer.model
    if teacher is student:
        raise InputError("The teacher is the model being trained. Attach the quantizer to copy.deepcopy(model).")
    student.to(launched().device)
    optimizer = torch.optim.Adam(student.parameters(), learning_rate, eps=1e-12, fused=True)
    quantizer.setup_optimizer(optimizer, quantizer_rate)
    train(
        student,
        examples.inputs,
        batch_size,
        # Clipping would cost a pass over every gradient, and Adam bounds the steps already.
        {"max_steps": steps, "max_grad_norm": 0, "seed": seed},
        key=(quantizer, list(quantizer._by_name), penalty, learning_rate, quantizer_rate, hidden_weight),
        teacher=teacher,
        outputs=examples.outputs,
        hidden_weight=hidden_weight,
        penalty=(lambda: penalty * quantizer.model_size()) if penalty else None,
        processing_class=examples.tokenizer,
        optimizers=(optimizer, None),
    )
    student.cpu().zero_grad()
