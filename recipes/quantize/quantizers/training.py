"""Train a transformer with a quantizer attached to give the outputs of the float original, on ``Trainer``."""

from __future__ import annotations

import copy
import tempfile
from numbers import Real
from typing import Any

import torch

from recipes.errors import InputError, require_counts, require_positive, require_seed
from recipes.quantize.quantizers.base import BaseQuantizer
from recipes.training import DistillationTrainer, Examples
from recipes.training.resuming import run_resumably
from recipes.training.running import shared_arguments


class _Trainer(DistillationTrainer):
    quantizer: BaseQuantizer
    penalty: float  # for each MB

    def compute_loss(self, model: Any, inputs: Any, return_outputs: bool = False, **kwargs: Any) -> Any:
        loss, outputs = super().compute_loss(model, inputs, return_outputs=True)
        if self.penalty:
            loss = loss + self.penalty * self.quantizer.model_size()
        return (loss, outputs) if return_outputs else loss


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

    The loss is the distance from ``teacher``, a model without the quantizer, plus ``penalty * model_size()``.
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
    with tempfile.TemporaryDirectory() as scratch:
        # Clipping would cost a pass over every gradient, and Adam bounds the steps already.
        arguments = shared_arguments(scratch, batch_size, max_steps=steps, max_grad_norm=0, seed=seed)
        student.to(arguments.device)
        optimizer = torch.optim.Adam(student.parameters(), learning_rate, eps=1e-12, fused=True)
        quantizer.setup_optimizer(optimizer, quantizer_rate)
        trainer = _Trainer(
            student,
            arguments,
            train_dataset=examples.inputs,
            processing_class=examples.tokenizer,
            optimizers=(optimizer, None),
            teacher=teacher if teacher.device == student.device else copy.deepcopy(teacher).to(student.device),
            outputs=examples.outputs,
            hidden_weight=hidden_weight,
        )
        trainer.quantizer, trainer.penalty = quantizer, penalty
        settings = quantizer, list(quantizer._by_name), penalty, learning_rate, quantizer_rate, hidden_weight
        run_resumably(trainer, "Distilling", *settings)
    student.cpu().zero_grad()
