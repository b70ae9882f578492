"""Calibration statistics: how much a model's outputs move when a layer's weights do, to second order.

For a change ``D`` to the weights of ``y = x @ W.T``, K-FAC (Martens and Grosse, 2015) puts the loss at
``trace(G @ D @ H @ D.T)``. Both factors are measured on a calibration set, which is a few thousand tokens of text.

- ``H``, the covariance of the inputs ``x``, is the Hessian of the layer's own squared error. It says which inputs can
  stand in for each other. GPTQ and SparseGPT use this alone, and so protect outputs that the task never reads.
- ``G``, the second moment of the gradient at ``y``, is the factor of the Fisher information that says which directions
  the rest of the model reads.

Three departures from K-FAC. The gradients come from a random perturbation of the outputs, so that no label is needed
and any kind of head will do. Texts with large gradients are scaled down. And each token is weighted by the length of
its gradient, so padding, and all but the first token of a classifier's last layer, count for nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from recipes import machine
from recipes.errors import InputError
from recipes.models.shapes import require_encoder
from recipes.training import packed

_COMPONENT_DAMPING = 0.3  # of G, for principal components
_BAND = 384  # columns at a time of a symmetric product, so that most of its lower triangle is never computed


class Moments:
    """The running sums for ``H`` and ``G`` at one place in a model. Only their upper triangles are filled."""

    def __init__(self, values: int, gradients: int, device: torch.device | None = None) -> None:
        self._x, self._xx = torch.zeros(values, device=device), torch.zeros(values, values, device=device)
        self._gg = torch.zeros(gradients, gradients, device=device)
        self._weight, self._squares = 1e-30, 0.0
        # The sums are taken about the first batch's mean. About zero, rounding would swamp a small variance.
        self._origin = torch.zeros(values, device=device)

    def add(self, x: Tensor, gradient: Tensor) -> Tensor:
        """Both have a row for each token. Returns the tokens' weights."""
        weights = gradient.norm(dim=1)
        x, gradient, weight = (part[weights != 0] for part in (x.detach().float(), gradient, weights[:, None]))
        if len(x) and not self._squares:
            self._origin = (x * weight).sum(0) / weight.sum()
        x = x - self._origin
        _add_gram(self._xx, x * weight.sqrt())
        _add_gram(self._gg, gradient / weight.sqrt())
        self._x += (x * weight).sum(0)
        self._weight += float(weights.sum())
        self._squares += float(weights.square().sum())
        return weights

    @property
    def tokens(self) -> float:
        """The effective sample size: how many tokens of equal weight would tell as much."""
        return max(1.0, self._weight**2 / (self._squares or 1))

    def mean(self) -> Tensor:
        return self._origin + self._x / self._weight

    def covariance(self) -> Tensor:
        """The Hessian ``H``."""
        offset = self._x / self._weight
        return _symmetric(self._xx / self._weight - torch.outer(offset, offset))

    def curvature(self) -> Tensor:
        """The Fisher factor ``G``. Its trace is the sum of the gradients' squares, so layers can be compared."""
        return _symmetric(self._gg * (self._squares / self._weight))


class ForwardPass(NamedTuple):
    """What a model gave for one batch."""

    outputs: Tensor  # (texts, ...), as ``packed.outputs`` gives them
    mask: Tensor  # (texts, length): False at padding
    watched: Sequence[tuple[Any, Tensor, Tensor]] = ()  # a key, ``x`` and ``y`` for each place that is to be measured
    text_ids: Tensor | None = None  # (tokens,): the text that each token is from, if the batch is packed


def calibrate(
    model: Any, batches: Iterable[Any], forward: Callable[[Any], ForwardPass], layers: Iterable[nn.Linear], seed: int
) -> tuple[dict[Any, Moments], list[list[Tensor]]]:
    """Give each batch one forward and one backward pass. The model is not changed.

    Returns the moments of each place that ``forward`` watches, by its key, and of each of ``layers`` that ran, by the
    layer itself. With them come the tokens' weights, for each batch and place.
    """
    loss, generator = packed.output_loss(model), torch.Generator().manual_seed(seed)
    moments: dict[Any, Moments] = {}
    token_weights: list[list[Tensor]] = []
    calls: list[tuple[Any, Tensor, Tensor]] = []

    def record(layer: nn.Module, inputs: tuple[Tensor], y: Tensor) -> None:
        calls.append((layer, inputs[0].detach(), y.requires_grad_()))

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(record))
        for count, batch in enumerate(batches, 1):
            calls.clear()
            if count % 8 == 0:  # batches of ever new shapes leave gaps in the heap
                machine.release_memory()
            with torch.enable_grad():
                outputs, mask, watched, text_ids = forward(batch)
                direction = _random_direction(outputs, mask, loss, generator)
            keys, xs, ys = zip(*watched, *calls, strict=True)
            gradients = [each.float() for each in torch.autograd.grad(outputs, ys, direction, materialize_grads=True)]
            token_weights.append([])
            for key, x, gradient in zip(keys, xs, _balance_texts(gradients, len(outputs), text_ids), strict=True):
                if key not in moments:
                    moments[key] = Moments(x.shape[-1], gradient.shape[-1], gradient.device)
                token_weights[-1].append(moments[key].add(x.flatten(0, -2), gradient.flatten(0, -2)))
            if not torch.cat(token_weights[-1]).isfinite().all():
                raise InputError("The model's gradients are not finite. Check that its outputs on this data are.")
    return moments, token_weights


@dataclass(frozen=True)
class CalibrationStatistics:
    """What structured pruning and distillation need to know of an encoder."""

    batches: Sequence[packed.Batch]  # the calibration set
    written: list[Moments]  # for each sublayer: its activations, and the gradient at the output of its last matrix
    states: list[Moments]  # the embeddings' output and each layer's, and the gradient there
    weights: list[list[Tensor]] = field(default_factory=list)  # for each batch and sublayer, how much each token counts
    outputs: list[Tensor] = field(default_factory=list)  # the model's, for each batch


def collect_statistics(model: Any, batches: Sequence[packed.Batch], seed: int = 0) -> CalibrationStatistics:
    """``calibrate`` at each sublayer's last matrix, and at the hidden states."""
    encoder, outputs = require_encoder(model), []

    def forward(batch: packed.Batch) -> ForwardPass:
        with packed.bfloat16_autocast():
            start = packed.first_state(encoder, packed.summed_embeddings(encoder, batch)).detach().requires_grad_()
            activations, totals, normalised = zip(*packed.steps(encoder, start, batch), strict=True)
            result = packed.outputs(encoder, normalised[-1], batch)
        states = (start, *map(partial(packed.hidden_state, encoder), totals[1::2], normalised[1::2]))
        carried = (
            start,
            *(totals if encoder.pre_norm else normalised)[1::2],
        )  # all later layers' gradients reach these
        outputs.append(result.detach())
        pairs = zip((*activations, *states), (*totals, *carried), strict=True)
        return ForwardPass(result, batch.mask, [(key, x, y) for key, (x, y) in enumerate(pairs)], batch.text_ids)

    by_key, weights = calibrate(model, batches, forward, (), seed)
    moments, count = list(by_key.values()), len(packed.sublayers(encoder))
    return CalibrationStatistics(batches, moments[:count], moments[count:], [each[:count] for each in weights], outputs)


def principal_components(covariance: Tensor, curvature: Tensor) -> tuple[Tensor, Tensor]:
    """The loss from doing without each component of a hidden state, largest first, and the components as columns.

    They are weighted by how much the outputs depend on them: with ``G = L @ L.T``, they are ``L @ u`` for the leading
    eigenvectors ``u`` of ``L.T @ H @ L``. Control theory knows this as balanced truncation (Moore, 1981).
    """
    root = torch.linalg.cholesky(damped(curvature, _COMPONENT_DAMPING))
    values, vectors = torch.linalg.eigh(root.T @ covariance @ root)
    return values.flip(0).clamp(min=0), root @ vectors.flip(1)


def damped(matrix: Tensor, share: float) -> Tensor:
    """With this share added to its diagonal. A calibration set misses many directions, and those must not look free."""
    diagonal = matrix.diagonal().clamp(min=0)
    return matrix + torch.diag(share * (diagonal + diagonal.mean()) / 2 + 1e-20)


def _random_direction(outputs: Tensor, mask: Tensor, loss: Callable[..., Tensor], generator: torch.Generator) -> Tensor:
    """For each text, the gradient of the loss against a noisy copy of its outputs, scaled to a length of 1."""
    perturbed = outputs.detach() + torch.randn(outputs.shape, generator=generator).to(outputs.device)
    (gradient,) = torch.autograd.grad(loss(outputs, perturbed, mask), outputs)
    return nn.functional.normalize(gradient.flatten(1), dim=1, eps=1e-30).view(gradient.shape)


def _balance_texts(gradients: Sequence[Tensor], texts: int, text_ids: Tensor | None) -> Iterator[Tensor]:
    """Divide each text's gradients by the square root of their total length.

    A few texts on the edge between two answers would otherwise outweigh all the rest.
    """
    device = gradients[0].device
    # The first axis of a gradient runs over texts, or over packed tokens. If it is neither, no text can be told apart.
    by_length = {} if text_ids is None else {len(text_ids): text_ids}
    by_length[texts] = torch.arange(texts, device=device)
    owners = [by_length.get(len(gradient)) for gradient in gradients]
    squares = torch.full((texts,), 1e-30, device=device)
    for gradient, owner in zip(gradients, owners, strict=True):
        if owner is not None:
            squares.index_add_(0, owner, gradient.flatten(1).square().sum(1))
    divisors = squares**0.25
    for gradient, owner in zip(gradients, owners, strict=True):
        yield gradient / (divisors.mean() if owner is None else divisors[owner].view(-1, *[1] * (gradient.ndim - 1)))


def _add_gram(total: Tensor, x: Tensor) -> None:
    """Add ``x.T @ x`` to the upper triangle of ``total``."""
    for start in range(0, len(total), _BAND):
        total[start : start + _BAND, start:].addmm_(x[:, start : start + _BAND].T, x[:, start:])


def _symmetric(upper: Tensor) -> Tensor:
    return upper.triu() + upper.triu(1).T
