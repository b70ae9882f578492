"""Which changes inside a model its outputs depend on. The gradient is that of a random nudge, so no label is needed."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from recipes.errors import InputError
from recipes.training import packed
from recipes.training.objective import Objective

_BAND = 384  # columns at a time of a symmetric product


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

    @property
    def tokens(self) -> float:
        """How many tokens of equal weight would tell as much."""
        return max(1.0, self._weight**2 / (self._squares or 1))

    def mean(self) -> Tensor:
        return self._x / self._weight

    def covariance(self) -> Tensor:
        return _symmetric(self._xx / self._weight - torch.outer(self.mean(), self.mean()))

    def curvature(self) -> Tensor:
        """Its trace is the sum of the gradients' squares, so that the losses of two layers can be compared."""
        return _symmetric(self._gg * (self._squares / self._weight))


def nudged_gradients(
    outputs: Tensor, places: Sequence[Tensor], batch: packed.Batch, objective: Objective, generator: torch.Generator
) -> list[Tensor]:
    """At each of the tensors that ``outputs`` was computed from."""
    nudged = outputs.detach() + torch.randn(outputs.shape, generator=generator)
    with torch.enable_grad():
        (nudge,) = torch.autograd.grad(objective(outputs, nudged, batch.mask), outputs)
    nudge = torch.nn.functional.normalize(nudge.flatten(1), dim=1, eps=1e-30).view(nudge.shape)
    gradients = _tempered([each.float() for each in torch.autograd.grad(outputs, places, nudge)], batch)
    if not gradients[0].isfinite().all():
        raise InputError("The model's gradients are not finite. Check that it gives finite outputs on this data.")
    return gradients


def damped(matrix: Tensor, share: float) -> Tensor:
    """A few thousand tokens leave many directions unseen, and those must not look free."""
    diagonal = matrix.diagonal().clamp(min=0)
    return matrix + torch.diag(share * (diagonal + diagonal.mean()) / 2 + 1e-20)


def add_gram(total: Tensor, x: Tensor) -> None:
    """Add ``x.T @ x`` to the upper triangle of ``total``."""
    for start in range(0, len(total), _BAND):
        total[start : start + _BAND, start:].addmm_(x[:, start : start + _BAND].T, x[:, start:])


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
