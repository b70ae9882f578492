"""Magnitude pruning: keep the weights with the largest absolute values, and set the rest to zero.

Han, Pool, Tran and Dally (2015), "Learning both Weights and Connections for Efficient Neural Networks".
Zhu and Gupta (2017), "To prune, or not to prune: exploring the efficacy of pruning for model compression".

A layer computes with ``W * M``, where the mask ``M`` is 1 at the largest ``|W|``. To prune gradually, choose new masks
every few steps of training, at a density ``d`` that falls as the progress ``t`` goes from 0 to 1:

    d(t) = d_end + (d_start - d_end) * (1 - t)^3

Departures from the papers: they speak of sparsity, which is 1 - density, and give each layer a threshold of its own.
Here the default is one global threshold, with an optional floor so that no layer is emptied.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor


def magnitude_masks(weights: Mapping[str, Tensor], density: float, **options: Any) -> dict[str, Tensor]:
    """For each matrix, True at the weights that stay. The options are those of ``keep_top``."""
    return keep_top({name: weight.detach().abs() for name, weight in weights.items()}, density, **options)


def cubic_density(progress: float, start: float, end: float) -> float:
    """The schedule ``d(t)``. It prunes fast while many weights are redundant, and slowly near the end."""
    return end + (start - end) * (1 - min(max(progress, 0.0), 1.0)) ** 3


def keep_top(
    scores: Mapping[str, Tensor],
    density: float,
    *,
    scope: str = "global",
    floor: float = 0.0,
    sizes: Mapping[str, int] | None = None,
) -> dict[str, Tensor]:
    """For each matrix, True at the weights that stay: those with the highest scores, ``density`` of all.

    With ``scope="layer"`` every matrix keeps that share of its own. With ``"global"`` they share one threshold, but
    each keeps at least ``floor * density`` of its own. ``sizes`` gives the matrices' full numbers of weights, where
    ``scores`` covers only some of them.
    """
    sizes = sizes or {name: score.numel() for name, score in scores.items()}
    if scope == "layer":
        return {name: _top(score, round(density * sizes[name])) for name, score in scores.items()}
    ranked = [
        score.detach().masked_fill(_top(score, int(floor * density * sizes[name])), torch.inf).flatten()
        for name, score in scores.items()
    ]
    kept = _top(torch.cat(ranked), round(density * sum(sizes.values()))).split([len(part) for part in ranked])
    return {name: mask.view_as(score) for (name, score), mask in zip(scores.items(), kept, strict=True)}


def _top(scores: Tensor, count: int) -> Tensor:
    """True at exactly ``count`` scores, or at all if there are fewer. Among equals, the first stay."""
    if not 0 < count < scores.numel():
        return torch.full_like(scores, count > 0, dtype=torch.bool)
    values = scores.detach().float().cpu().numpy().ravel()
    threshold = np.partition(values, -count)[-count]  # several times faster than torch.topk or torch.kthvalue
    keep = values > threshold
    keep[np.flatnonzero(values == threshold)[: count - np.count_nonzero(keep)]] = True
    return torch.from_numpy(keep).view_as(scores).to(scores.device)
