"""The calibration statistics that structured pruning needs: of each sublayer's output matrix, and of the hidden states.

``training.calibration`` says what the Hessian ``H`` and the Fisher factor ``G`` are, and measures them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from recipes.models.shapes import require_encoder
from recipes.training import packed
from recipes.training.calibration import ForwardPass, Moments, calibrate, damped

__all__ = ["CalibrationStatistics", "Moments", "collect_statistics", "damped"]


@dataclass(frozen=True)
class CalibrationStatistics:
    batches: Sequence[packed.Batch]  # the calibration set
    written: list[Moments]  # for each sublayer: its activations, and the gradient at the output of its last matrix
    states: list[Moments]  # the embeddings' output and each layer's, and the gradient there
    weights: list[list[Tensor]] = field(default_factory=list)  # for each batch and sublayer, how much each token counts
    outputs: list[Tensor] = field(default_factory=list)  # the model's, for each batch


def collect_statistics(model: Any, batches: Sequence[packed.Batch], seed: int = 0) -> CalibrationStatistics:
    """One forward and one backward pass a batch. The model is not changed."""
    encoder, outputs = require_encoder(model), []

    def forward(batch: packed.Batch) -> ForwardPass:
        with packed.quick_precision():
            start = encoder.embedding_norm(packed.summed_embeddings(encoder, batch)).detach().requires_grad_()
            activations, totals, normalised = zip(*packed.steps(encoder, start, batch), strict=True)
            result, states = packed.outputs(encoder, normalised[-1], batch), (start, *normalised[1::2])
        outputs.append(result.detach())
        pairs = zip((*activations, *states), (*totals, *states), strict=True)
        return ForwardPass(result, batch.mask, [(key, x, y) for key, (x, y) in enumerate(pairs)], batch.text_ids)

    by_key, weights = calibrate(model, batches, forward, (), seed)
    moments, count = list(by_key.values()), len(packed.sublayers(encoder))
    return CalibrationStatistics(batches, moments[:count], moments[count:], [each[:count] for each in weights], outputs)
