"""Structured pruning: remove whole attention heads and feed-forward neurons, so that the matrices become smaller.

Kurtic, Frantar and Alistarh (2023), "ZipLM: Inference-Aware Structured Pruning of Language Models".
Frantar and Alistarh (2022), "SPDY: Accurate Pruning with Speedup Guarantees".
Kwon et al. (2022), "A Fast Post-Training Pruning Framework for Transformers".

A sublayer, attention or feed-forward, ends in ``y = a @ W.T``. A neuron is one of the activations ``a``, and a head is
a group of them. There are three steps:

1. ``rank`` orders a sublayer's heads or neurons by Optimal Brain Surgeon (ZipLM). With ``K`` the inverse of the
   activations' covariance, removing the activations ``S`` and letting the others make up for them gives

       loss = trace(W[:, S] @ inverse(K[S, S]) @ W[:, S].T)
       W   -= W[:, S] @ inverse(K[S, S]) @ K[S, :]
       K   -= K[:, S] @ inverse(K[S, S]) @ K[S, :]

2. ``knapsack`` chooses a size for each sublayer, with the least total loss within a budget of time or bytes (SPDY).
3. ``least_squares`` refits ``W`` to give the old outputs from the activations that are left (Kwon et al.).

Departures from the papers: neurons go a tenth at a time, not singly. The sublayers' losses are added as they are,
with no search for SPDY's sensitivities; to make them comparable, multiply ``W`` by the root of the Fisher information
at ``y`` before ranking. The refit changes the whole matrix, where Kwon et al. fit one scale for each head or neuron.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

NEURON_STEP = 16  # int8 kernels work on 16 columns at a time, so a part of 16 costs as much as the whole
AT_ONCE = 0.1  # the share of the remaining neurons that go together, since each removal updates all of K
RESOLUTION = 2000  # costs are rounded to whole 2000ths of the budget, since dynamic programming needs integers
RIDGE = 0.02  # the least damping of the refit, which keeps it solvable when activations copy each other


@dataclass(frozen=True)
class Ranking:
    order: Tensor  # the heads or neurons, the most important first
    losses: dict[int, float]  # for each number of them that may be kept, from all down to none


def rank(weight: Tensor, covariance: Tensor, count: int) -> Ranking:
    """``weight`` is (outputs, activations), and the activations are ``count`` equal groups: heads, or single neurons.

    ``covariance`` must be positive definite, so add a little to its diagonal first.
    """
    size, left = weight.shape[1] // max(count, 1), torch.arange(count)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(covariance))
    removed: list[Tensor] = []
    losses = {count: 0.0}
    while n := len(left):
        groups = weight.T.unflatten(0, (n, size))
        blocks = inverse.unflatten(0, (n, size)).unflatten(2, (n, size)).diagonal(dim1=0, dim2=2).permute(2, 0, 1)
        loss_alone = (groups * (groups / blocks if size == 1 else torch.linalg.solve(blocks, groups))).sum((1, 2))
        kept = n - 1 if size > 1 else int(n * (1 - AT_ONCE)) // NEURON_STEP * NEURON_STEP
        stay, go = loss_alone.argsort(descending=True, stable=True).tensor_split([kept])
        s, rest = columns(go, size), columns(stay, size)
        solved = torch.linalg.solve(inverse[s][:, s], torch.cat([weight[:, s].T, inverse[s][:, rest]], dim=1))
        for_loss, for_update = solved.tensor_split([len(weight)], dim=1)
        losses[kept] = losses[n] + max(0.0, float((weight[:, s].T * for_loss).sum()))
        weight, inverse = weight[:, rest] - weight[:, s] @ for_update, inverse[rest]
        inverse = inverse[:, rest].addmm_(inverse[:, s], for_update, alpha=-1)
        removed.insert(0, left[go])
        left = left[stay]
    return Ranking(torch.cat([left, *removed]), losses)


def columns(groups: Tensor, size: int) -> Tensor:
    """The indices of the activations of these heads or neurons, which have ``size`` each."""
    return (groups[:, None] * size + torch.arange(size)).flatten()


def knapsack(
    sublayers: Sequence[Sequence[tuple[int, float, float]]], budget: float
) -> tuple[float, tuple[int, ...]] | None:
    """Take one (size, loss, cost) of each sublayer. Returns the least total loss and its sizes, or None if none fit."""
    if budget <= 0:
        return None
    least, steps = np.zeros(RESOLUTION + 1), []  # least[c] is the least loss so far at a cost of c or less
    for options in sublayers:
        costs = [min(round(cost / budget * RESOLUTION), RESOLUTION + 1) for _, _, cost in options]
        table = np.full((len(options), RESOLUTION + 1), np.inf)
        for row, (_, loss, _), cost in zip(table, options, costs, strict=True):
            row[cost:] = least[: RESOLUTION + 1 - cost] + loss
        least = table.min(0)
        steps.append((options, costs, table.argmin(0)))
    if np.isinf(least[-1]):
        return None
    sizes: list[int] = []
    left = RESOLUTION
    for options, costs, best in reversed(steps):
        sizes.insert(0, options[best[left]][0])
        left -= costs[best[left]]
    return float(least[-1]), tuple(sizes)


def least_squares(x: Tensor, y: Tensor, weights: Tensor, prior: Tensor) -> tuple[Tensor, Tensor]:
    """The weight and bias of the linear layer that best maps the rows of ``x`` to those of ``y``.

    Each row counts by its entry in ``weights``. This is ridge regression towards ``prior``, such as the old weight.
    """
    weights = (weights / weights.sum().clamp(min=1e-30))[:, None]
    x_mean, y_mean = weights[:, 0] @ x, weights[:, 0] @ y
    x, y = (x - x_mean).mul_(weights.sqrt()), (y - y_mean).mul_(weights.sqrt())
    covariance, rows = x.T @ x, 1 / float(weights.square().sum().clamp(min=1e-30))
    ridge = RIDGE + x.shape[1] / rows / 4  # few rows for many activations would be fitted exactly, noise and all
    damping = torch.diag(ridge * (covariance.diagonal() + covariance.diagonal().mean()) / 2 + 1e-20)
    weight = prior + torch.linalg.solve(covariance + damping, x.T @ y - covariance @ prior.T).T
    return weight, y_mean - weight @ x_mean
