"""The order in which a sublayer's heads or units should go, and the loss at each size (Kurtic et al., 2023, ZipLM).

Remove the activations ``S`` from ``y = a @ W.T``, and let the others make up for them as well as they can. By Optimal
Brain Surgeon, with ``K`` the inverse of the activations' covariance,

    loss = trace(W[:, S] @ inverse(K[S, S]) @ W[:, S].T)
    W   -= W[:, S] @ inverse(K[S, S]) @ K[S, :]
    K   -= K[:, S] @ inverse(K[S, S]) @ K[S, :]

Departures from the paper: ``W`` is first multiplied by the root of ``G``, so that the loss is that of the model's
outputs and can be compared between layers; and units go a few percent at a time, not singly.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from recipes.models.shapes import require_encoder
from recipes.prune.encoder.moments import CalibrationStatistics, damped
from recipes.training.packed import sublayers

UNIT_STEP = 16  # int8 kernels work on 16 columns at a time, so a part of 16 costs as much as the whole
_AT_ONCE = 0.1  # of the units that are left
_DAMPING, _GRADIENT_DAMPING = 0.05, 0.1


@dataclass(frozen=True)
class Ranking:
    order: Tensor  # the heads or units, from the one that is missed most
    losses: dict[int, float]  # for each number of them that may be kept, from all down to none


def rank(weight: Tensor, covariance: Tensor, count: int) -> Ranking:
    """``weight`` is (outputs, activations), and the activations are ``count`` equal runs: heads, or single units."""
    size, left = weight.shape[1] // max(count, 1), torch.arange(count)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(covariance))
    gone: list[Tensor] = []
    losses = {count: 0.0}
    while n := len(left):
        runs = weight.T.unflatten(0, (n, size))
        blocks = inverse.unflatten(0, (n, size)).unflatten(2, (n, size)).diagonal(dim1=0, dim2=2).permute(2, 0, 1)
        alone = (runs * (runs / blocks if size == 1 else torch.linalg.solve(blocks, runs))).sum((1, 2))
        kept = n - 1 if size > 1 else int(n * (1 - _AT_ONCE)) // UNIT_STEP * UNIT_STEP
        stay, go = alone.argsort(descending=True, stable=True).tensor_split([kept])
        s, rest = columns(go, size), columns(stay, size)
        solved = torch.linalg.solve(inverse[s][:, s], torch.cat([weight[:, s].T, inverse[s][:, rest]], dim=1))
        removed, shift = solved.tensor_split([len(weight)], dim=1)
        losses[kept] = losses[n] + max(0.0, float((weight[:, s].T * removed).sum()))
        weight, inverse = weight[:, rest] - weight[:, s] @ shift, inverse[rest]
        inverse = inverse[:, rest].addmm_(inverse[:, s], shift, alpha=-1)
        gone.insert(0, left[go])
        left = left[stay]
    return Ranking(torch.cat([left, *gone]), losses)


def rank_sublayers(model: Any, found: CalibrationStatistics) -> list[Ranking]:
    """For attention and feed-forward in turn."""
    rankings = []
    for sublayer, moments in zip(sublayers(require_encoder(model)), found.written, strict=True):
        root = torch.linalg.cholesky(damped(moments.curvature(), _GRADIENT_DAMPING))
        weight = root.T @ sublayer.writer.weight.detach()
        rankings.append(rank(weight, damped(moments.covariance(), _DAMPING), sublayer.size))
    return rankings


def columns(runs: Tensor, size: int) -> Tensor:
    """The activations of these heads or units."""
    return (runs[:, None] * size + torch.arange(size)).flatten()
