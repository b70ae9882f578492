"""Structured pruning of a whole encoder: fewer heads, fewer feed-forward neurons and a smaller hidden size.

The steps are ``collect_statistics``, ``rank_sublayers``, ``measure_latency``, ``allocate`` and ``refit``.

The last builds the smaller model, and fits its weights by least squares to do what the larger one did (Kwon et al.,
2022). The two run side by side on the calibration set, one sublayer at a time. Each sublayer's output layer is fitted
from the activations that the *new* model has, to the residual sum that the old one has. So it makes up for its own
removed heads or neurons, and for the errors of every sublayer before it.

To reduce the hidden size, the state ``x`` becomes ``A @ x``, where ``A`` keeps its principal components. Layers that
write to the state are multiplied by ``A``, and those that read it by the best linear estimate of the old state from the
new. LayerNorm would now divide by the length of what is kept, which varies far more than that of the whole. So the
biases add a constant offset, orthogonal to what is kept and as long as what was left out.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from recipes.errors import InputError
from recipes.models import Encoder
from recipes.models.heads import SEQUENCE
from recipes.models.positions import Disentangled, RelativeBias
from recipes.models.shapes import Shape, blank, require_encoder
from recipes.prune.latency import Latency, allocate, measure_latency
from recipes.prune.structured import Ranking, columns, least_squares, rank
from recipes.training import packed
from recipes.training.calibration import CalibrationStatistics, collect_statistics, damped, principal_components

__all__ = ["Latency", "Ranking", "allocate", "collect_statistics", "measure_latency", "rank_sublayers", "refit"]

_COVARIANCE_DAMPING, _FISHER_DAMPING = 0.05, 0.1


def rank_sublayers(model: Any, found: CalibrationStatistics) -> list[Ranking]:
    """For attention and feed-forward in turn. The losses are those of the model's outputs, so they can be compared."""
    rankings = []
    for sublayer, moments in zip(packed.sublayers(require_encoder(model)), found.written, strict=True):
        root = torch.linalg.cholesky(damped(moments.curvature(), _FISHER_DAMPING))
        weight = root.T @ sublayer.writer.weight.detach()
        rankings.append(rank(weight, damped(moments.covariance(), _COVARIANCE_DAMPING), sublayer.size))
    return rankings


class _Reduction:
    """The map ``A`` from the old state to the new. It is the identity if the hidden size stays."""

    def __init__(self, found: CalibrationStatistics, old: int, new: int) -> None:
        self.active, self.matrix, self.direction = new < old, torch.eye(old), torch.zeros(())
        if self.active:
            # LayerNorm removes the direction of all ones, and the offset takes another. Rotating the rest at random
            # gives all channels a like range, which suits int8.
            rotation = torch.randn(new, new, generator=torch.Generator().manual_seed(0))
            rotation[:, 0] = 1
            rotation = torch.linalg.qr(rotation).Q
            kept = torch.linalg.qr(_shared_components(found)[:, : new - 2]).Q
            self.matrix, self.direction = rotation[:, 2:] @ kept.T, rotation[:, 1]

    def __call__(self, x: Tensor) -> Tensor:
        return x @ self.matrix.T if self.active else x

    def before_norm(self, total: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """What is kept of a sum that LayerNorm is about to read, and the offset."""
        if not self.active:
            return total, self.direction
        total = total - total.mean(1, keepdim=True)
        kept = self(total)
        left_out = (total.square().sum(1) - kept.square().sum(1))[weights > 0]
        return kept, self.direction * (left_out.median().clamp(min=0).sqrt() if len(left_out) else 0)

    def back(self, new: Tensor, old: Tensor, weights: Tensor) -> tuple[Tensor, Tensor] | None:
        """The weight and bias that estimate the old state from the new."""
        return least_squares(new, old, weights, self.matrix.T) if self.active else None


@torch.no_grad()
def refit(model: Any, found: CalibrationStatistics, rankings: Sequence[Ranking], shape: Shape) -> Any:
    """A new model of this shape, which is nowhere larger than that of ``model``. ``model`` is not changed.

    Below, ``x`` is the old model's hidden state, ``z`` the new model's, and ``weights`` how much each token counts.
    ``old_sum`` and ``new_sum`` are what their residual connections carry.
    """
    smaller = blank(model, shape)
    old, new, batches = require_encoder(model), require_encoder(smaller), found.batches
    if shape.width < old.hidden_size and not old.can_narrow:
        raise InputError(f"The hidden size of this {type(model).__name__} can't change. Keep it at {old.hidden_size}.")
    reduce = _Reduction(found, old.hidden_size, shape.width)
    counts = [len(batch.ids) for batch in batches]
    weights = torch.cat([(torch.arange(len(batch.ids)) < batch.count).float() for batch in batches])
    firsts = torch.cat([batch.rows[:, 0] + sum(counts[:i]) for i, batch in enumerate(batches)])

    def split(x: Tensor) -> Sequence[Tensor]:
        return x.split(counts if len(x) == sum(counts) else [len(batch.rows) for batch in batches])

    def run(sublayer: packed.Sublayer, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        residuals, activations = zip(*map(sublayer.activations, split(x), batches, split(residual)), strict=True)
        return torch.cat(residuals), torch.cat(activations).float()

    def rows_like(z: Tensor, x: Tensor) -> Tensor:
        """The rows of ``x`` that ``z`` has. The new model may drop all but the first tokens sooner than the old."""
        return x if len(x) == len(z) else x[firsts]

    total = torch.cat([packed.summed_embeddings(old, batch) for batch in batches])
    x, z = packed.first_state(old, total), _fit_embeddings(old, new, total, reduce, weights)
    start, old_sum, new_sum = x, x, z
    pairs = zip(packed.sublayers(old), packed.sublayers(new), rankings, strict=True)
    for index, (before, after, ranking) in enumerate(pairs):
        groups = ranking.order[: after.size].sort().values
        keep = columns(groups, before.writer.in_features // max(before.size, 1))
        if after.size:
            _keep_inputs(before, after, groups, keep, reduce.back(z, rows_like(z, x), weights))
        with packed.bfloat16_autocast():
            total, (z, activations) = before.total(*run(before, x, old_sum)), run(after, z, new_sum)
        x = before.norm(total)
        weights = rows_like(z, torch.cat([each[index] for each in found.weights]))
        weights = weights + 0.1 * weights.mean() * (weights > 0)  # no token with a gradient counts for next to nothing
        kept, offset = reduce.before_norm(rows_like(z, total), weights)
        prior = reduce(before.writer.weight[:, keep].T).T
        # Under pre-norm an error counts over the size of its token's sum, which the later norms divide by.
        sizes = rows_like(z, total).var(1) + 1e-12 if old.pre_norm else 1
        _assign(after.writer, *least_squares(activations, kept + offset - z, weights / sizes, prior))
        new_sum = after.total(z, activations)
        del activations  # the largest tensor here, which must not outlive its sublayer
        z = _fit_norm(after.norm, before.norm, new_sum, reduce, rows_like(z, x), weights)
        if index == 1 and old.convolution and new.convolution:
            _copy((new.convolution.layer, old.convolution.layer), (new.convolution.norm, old.convolution.norm))
            convolve = partial(packed.convolved, old.convolution)
            x, z = (torch.cat(list(map(convolve, split(each), split(start), batches))) for each in (x, z))
        old_sum, new_sum = (total, new_sum) if old.pre_norm else (x, z)
    x, back = rows_like(z, x), reduce.back(z, rows_like(z, x), weights)
    if old.head == SEQUENCE and not old.reads_first:
        x, z = (torch.cat(list(map(packed.Batch.means, batches, split(each)))) for each in (x, z))
        weights = torch.ones(len(x))
    _fit_head(old, new, x, z, back, weights)
    return smaller


def _keep_inputs(
    before: packed.Sublayer, after: packed.Sublayer, groups: Tensor, keep: Tensor, back: tuple[Tensor, Tensor] | None
) -> None:
    """Copy all that makes the activations ``keep``, which are those of these ``groups`` of heads or neurons."""
    pairs = dict(zip(after.readers, before.readers, strict=True))
    old, new = (each.block.positions if each.activation is None else None for each in (before, after))
    if isinstance(old, RelativeBias) and isinstance(new, RelativeBias):
        new.table.weight.copy_(old.table.weight[:, groups])
    elif isinstance(old, Disentangled) and isinstance(new, Disentangled):
        _copy((new.table, old.table), (new.norm, old.norm))
        pairs |= {to: of for to, of in ((new.key, old.key), (new.query, old.query)) if to and of}
    for target, source in pairs.items():  # one matrix may hold query, key and value, or the neurons and their gates
        rows = torch.arange(source.out_features).view(-1, before.writer.in_features)[:, keep].flatten()
        _assign(target, *_reading(source, rows, back))


def _shared_components(found: CalibrationStatistics) -> Tensor:
    """The principal components of all the layers at once, since the residual connections carry one space through."""

    def mean(matrices: list[Tensor]) -> Tensor:
        return torch.stack([matrix / matrix.trace().clamp(min=1e-30) for matrix in matrices]).mean(0)

    covariance, curvature = mean([s.covariance() for s in found.states]), mean([s.curvature() for s in found.states])
    return principal_components(covariance, curvature)[1]


def _fit_embeddings(old: Encoder, new: Encoder, total: Tensor, reduce: _Reduction, weights: Tensor) -> Tensor:
    """Returns the new model's first state. ``total`` is the sum of the old one's embeddings."""
    kept, offset = reduce.before_norm(total, weights)
    for source, target in ((old.words, new.words), (old.positions, new.positions), (old.segments, new.segments)):
        if source is not None and target is not None:
            table = source.weight - source.weight.mean(1, keepdim=True) if reduce.active else source.weight
            target.weight.copy_(reduce(table))
    (new.positions or new.words).weight.add_(offset)
    _fit_norm(new.embedding_norm, old.embedding_norm, kept + offset, reduce, old.embedding_norm(total), weights)
    _copy((new.projection, old.projection))
    return packed.first_state(new, kept + offset)


def _fit_norm(
    norm: nn.LayerNorm, source: nn.LayerNorm, total: Tensor, reduce: _Reduction, x: Tensor, weights: Tensor
) -> Tensor:
    """Set the norm's weight and bias, and return its output. Rotated channels have no gain of their own to inherit."""
    if not reduce.active:
        _assign(norm, source.weight, source.bias)
        return norm(total)
    weights = (weights / weights.sum().clamp(min=1e-30))[:, None]
    found, wanted = functional.layer_norm(total, total.shape[1:], eps=norm.eps), reduce(x)
    means = [(each * weights).sum(0) for each in (found, wanted)]
    variances = [(each.square() * weights).sum() + 1e-12 for each in (found - means[0], wanted - means[1])]
    gain = (variances[1] / variances[0]).sqrt()
    _assign(norm, gain.expand_as(norm.weight), means[1] - gain * means[0])
    return norm(total)


def _fit_head(
    old: Encoder, new: Encoder, x: Tensor, z: Tensor, back: tuple[Tensor, Tensor] | None, weights: Tensor
) -> None:
    if old.embedder is not None and new.embedder is not None:
        sources, targets = (list[Any](each.dense) for each in (old.embedder, new.embedder))
        for source, target in zip(reversed(sources), reversed(targets[back is not None :]), strict=False):
            target.load_state_dict(source.state_dict())
        if back is not None:
            poolings = len(old.embedder.settings.pooling)
            weight, bias = back = torch.block_diag(*[back[0]] * poolings), back[1].repeat(poolings)
            if len(sources) == len(targets):
                weight, bias = _reading(sources[0][0], slice(None), back)
            _assign(targets[0][0], weight, bias)
    elif old.pooler is None:
        _assign(new.classifier, *_reading(old.classifier, slice(None), back))
    else:  # the pooler has as many neurons as the hidden size
        neurons = packed.pooled(old, x)
        effect = neurons.std(0, correction=0) * old.classifier.weight.norm(dim=0)
        keep = effect.topk(new.pooler.out_features).indices.sort().values
        _assign(new.pooler, *_reading(old.pooler, keep, back))
        if (norm := old.pooler_norm) and new.pooler_norm:
            _assign(new.pooler_norm, norm.weight[keep], None if norm.bias is None else norm.bias[keep])
        prior, weights = old.classifier.weight[:, keep], (weights > 0).float()
        _assign(new.classifier, *least_squares(packed.pooled(new, z), old.classifier(neurons), weights, prior))


def _reading(layer: nn.Linear, rows: Tensor | slice, back: tuple[Tensor, Tensor] | None) -> tuple[Tensor, Tensor]:
    """These outputs of a layer that read the old state, made to read the new one."""
    weight = layer.weight[rows]
    bias = torch.zeros(len(weight)) if layer.bias is None else layer.bias[rows]
    return (weight, bias) if back is None else (weight @ back[0], bias + weight @ back[1])


def _assign(layer: nn.Linear | nn.LayerNorm, weight: Tensor, bias: Tensor | None) -> None:
    layer.weight.copy_(weight)
    if bias is not None:  # otherwise it stays zero
        layer.bias.copy_(bias)


def _copy(*pairs: tuple[nn.Module | None, nn.Module | None]) -> None:
    """Each pair is a part of the new model and the same part of the old, if they have it."""
    for target, source in pairs:
        if target is not None and source is not None:
            target.load_state_dict(source.state_dict())
