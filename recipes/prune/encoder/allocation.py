"""Rank the heads and neurons of each of a model's sublayers, and choose how many stay within a latency budget."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from recipes.models.shapes import Shape, require_encoder
from recipes.prune.encoder.latency import Latency
from recipes.prune.encoder.moments import CalibrationStatistics
from recipes.prune.structured import Ranking, knapsack, rank
from recipes.training.calibration import damped
from recipes.training.packed import sublayers

_COVARIANCE_DAMPING, _FISHER_DAMPING = 0.05, 0.1


def rank_sublayers(model: Any, found: CalibrationStatistics) -> list[Ranking]:
    """For attention and feed-forward in turn. The losses are those of the model's outputs, so they can be compared."""
    rankings = []
    for sublayer, moments in zip(sublayers(require_encoder(model)), found.written, strict=True):
        root = torch.linalg.cholesky(damped(moments.curvature(), _FISHER_DAMPING))
        weight = root.T @ sublayer.writer.weight.detach()
        rankings.append(rank(weight, damped(moments.covariance(), _COVARIANCE_DAMPING), sublayer.size))
    return rankings


def allocate(rankings: Sequence[Ranking], latency: Latency, width: int, seconds: float) -> tuple[float, Shape] | None:
    """The least loss of any shape of hidden size ``width`` that takes ``seconds`` or less, and that shape; or None.

    ``rankings`` are for attention and feed-forward in turn. One head always stays, or no token would see another.
    """
    layers, found = len(rankings) // 2, []
    # What a layer costs may depend on which is the last with attention, so each is tried.
    for last in (layer for layer in range(layers) if len(rankings[2 * layer].order)):
        options = []
        for index, ranking in enumerate(rankings):
            layer, attention = index // 2, index % 2 == 0
            sizes = [n for n in ranking.losses if not attention or layer < last or (n > 0) == (layer == last)]
            first_only = latency.first_only and layer >= last
            options.append([(n, ranking.losses[n], latency.sublayer(attention, first_only, width, n)) for n in sizes])
        if best := knapsack(options, seconds - latency.base(width, last if latency.first_only else layers)):
            found.append((best[0], Shape(width, best[1][0::2], best[1][1::2])))
    return min(found, key=lambda each: each[0], default=None)
