"""What each sublayer's activations look like on real text, and how much the outputs depend on what it writes.

For a change ``D`` to the weights of ``y = a @ W.T``, the loss is about ``trace(G @ D @ H @ D.T)``, with ``H`` the
covariance of ``a`` and ``G`` the second moment of the gradient at ``y`` (see ``prune.curvature``). Tokens count by the
length of their gradient.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from recipes.models.shapes import require_encoder
from recipes.training import packed
from recipes.training.calibration import Moments, damped, nudged_gradients
from recipes.training.objective import Objective

__all__ = ["CalibrationStatistics", "Moments", "collect_statistics", "damped"]


@dataclass(frozen=True)
class CalibrationStatistics:
    batches: Sequence[packed.Batch]
    written: list[Moments]  # for each sublayer: its activations, and the gradient at what it writes
    states: list[Moments]  # the embeddings' output and each layer's, and the gradient there
    weights: list[list[Tensor]] = field(default_factory=list)  # for each batch and sublayer, how much each token counts
    outputs: list[Tensor] = field(default_factory=list)


def collect_statistics(model: Any, batches: Sequence[packed.Batch], seed: int = 0) -> CalibrationStatistics:
    """One forward and one backward pass a batch. The model is not changed."""
    encoder, objective, generator = require_encoder(model), Objective.of(model), torch.Generator().manual_seed(seed)
    width, sublayers = encoder.words.embedding_dim, packed.sublayers(encoder)
    found = CalibrationStatistics(
        batches,
        [Moments(sublayer.writer.in_features, width) for sublayer in sublayers],
        [Moments(width, width) for _ in range(len(encoder.blocks) + 1)],
    )
    for batch in batches:
        with torch.enable_grad(), packed.quick_precision():
            start = encoder.embedding_norm(packed.summed_embeddings(encoder, batch)).detach().requires_grad_()
            activations, totals, after = zip(*packed.steps(encoder, start, batch), strict=True)
            outputs, states = packed.outputs(encoder, after[-1], batch), (start, *after[1::2])
        gradients = nudged_gradients(outputs, (*totals, *states), batch, objective, generator)
        everything = zip((*found.written, *found.states), (*activations, *states), gradients, strict=True)
        found.weights.append([moments.add(x, gradient) for moments, x, gradient in everything][: len(totals)])
        found.outputs.append(outputs.detach())
    return found
