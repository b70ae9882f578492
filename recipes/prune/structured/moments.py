"""What each sublayer's activations look like on real text, and how much the outputs depend on what it writes.

For a change ``D`` to the weights of ``y = a @ W.T``, the loss is about ``trace(G @ D @ H @ D.T)``, with ``H`` the
covariance of ``a`` and ``G`` the second moment of the gradient at ``y`` (see ``prune.curvature``). Tokens count by the
length of their gradient. The gradient is that of a random nudge to the outputs, so no label is needed.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from recipes.errors import InputError
from recipes.models.shapes import require_encoder
from recipes.prune.curvature import add_gram
from recipes.training import packed
from recipes.training.objective import Objective


class Moments:
    """Weighted running sums of values, and of the gradients that go with them."""

    def __init__(self, values: int, gradients: int) -> None:
        self._xx, self._x, self._gg = (
            torch.zeros(values, values),
            torch.zeros(values),
            torch.zeros(gradients, gradients),
        )
        self._weight, self._squares = 1e-30, 0.0

    def add(self, x: Tensor, gradient: Tensor) -> Tensor:
        """Both have a row for each token. Returns the tokens' weights."""
        x, weights = x.detach().float(), gradient.norm(dim=1, keepdim=True)
        add_gram(self._xx, x * weights.sqrt())
        add_gram(self._gg, gradient / weights.sqrt().clamp(min=1e-15))
        self._x += (x * weights).sum(0)
        self._weight += float(weights.sum())
        self._squares += float(weights.square().sum())
        return weights[:, 0]

    def mean(self) -> Tensor:
        return self._x / self._weight

    def covariance(self) -> Tensor:
        return _symmetric(self._xx / self._weight - torch.outer(self.mean(), self.mean()))

    def curvature(self) -> Tensor:
        """Its trace is the sum of the gradients' squares, so that the losses of two layers can be compared."""
        return _symmetric(self._gg * (self._squares / self._weight))


@dataclass(frozen=True)
class Survey:
    batches: Sequence[packed.Batch]
    written: list[Moments]  # for each sublayer: its activations, and the gradient at what it writes
    states: list[Moments]  # the embeddings' output and each layer's, and the gradient there
    weights: list[list[Tensor]] = field(default_factory=list)  # for each batch and sublayer, how much each token counts
    outputs: list[Tensor] = field(default_factory=list)


def survey(model: Any, batches: Sequence[packed.Batch], seed: int = 0) -> Survey:
    """One forward and one backward pass a batch. The model is not changed."""
    encoder, objective, generator = require_encoder(model), Objective.of(model), torch.Generator().manual_seed(seed)
    width, sublayers = encoder.words.embedding_dim, packed.sublayers(encoder)
    found = Survey(
        batches,
        [Moments(sublayer.writer.in_features, width) for sublayer in sublayers],
        [Moments(width, width) for _ in range(len(encoder.blocks) + 1)],
    )
    for batch in batches:
        with torch.enable_grad(), packed.quick_precision():
            start = encoder.embedding_norm(packed.summed_embeddings(encoder, batch)).detach().requires_grad_()
            activations, totals, after = zip(*packed.steps(encoder, start, batch), strict=True)
            outputs, states = packed.outputs(encoder, after[-1], batch), (start, *after[1::2])
            nudged = outputs.detach() + torch.randn(outputs.shape, generator=generator)
            (nudge,) = torch.autograd.grad(objective(outputs, nudged, batch.mask), outputs)
        nudge = torch.nn.functional.normalize(nudge.flatten(1), dim=1, eps=1e-30).view(nudge.shape)
        gradients = _tempered(torch.autograd.grad(outputs, (*totals, *states), nudge), batch)
        if not gradients[0].isfinite().all():
            raise InputError("The model's gradients are not finite. Check that it gives finite outputs on this data.")
        everything = zip((*found.written, *found.states), (*activations, *states), gradients, strict=True)
        found.weights.append([moments.add(x, gradient) for moments, x, gradient in everything][: len(totals)])
        found.outputs.append(outputs.detach())
    return found


def damped(matrix: Tensor, share: float) -> Tensor:
    """A few thousand tokens leave many directions unseen, and those must not look free."""
    diagonal = matrix.diagonal().clamp(min=0)
    return matrix + torch.diag(share * (diagonal + diagonal.mean()) / 2 + 1e-20)


def _tempered(gradients: Sequence[Tensor], batch: packed.Batch) -> list[Tensor]:
    """A few texts on the edge between two answers would otherwise outweigh all the rest."""
    texts = len(batch.rows)
    owners = batch.cells // batch.mask.shape[1]
    # A state has a row for each token, or for each text. Where the two counts are equal, so are the rows.
    by_row = [torch.arange(texts) if len(gradient) == texts else owners for gradient in gradients]
    sizes = torch.full((texts,), 1e-30)
    for gradient, rows in zip(gradients, by_row, strict=True):
        sizes.index_add_(0, rows, gradient.square().sum(1))
    return [gradient / sizes[rows, None] ** 0.25 for gradient, rows in zip(gradients, by_row, strict=True)]


def _symmetric(upper: Tensor) -> Tensor:
    return upper.triu() + upper.triu(1).T
