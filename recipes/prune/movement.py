"""Movement pruning: learn a score for each weight during fine-tuning, and keep the weights with the highest scores.

Sanh, Wolf and Rush (2020), "Movement Pruning: Adaptive Sparsity by Fine-Tuning".

A layer computes with ``W * M``, where the mask ``M = Top_v(S)`` is 1 at the share ``v`` of the scores ``S`` that are
highest. Top-k has no gradient, so the straight-through estimator treats ``M`` as if it were ``S``:

    dL/dW = dL/d(W * M) * M        dL/dS = dL/d(W * M) * W

So a score rises while training moves its weight away from zero, and a masked weight can come back. To use it, replace
linear layers by ``MaskedLinear``, give the scores a learning rate of their own, and call ``update_masks`` during
training with a falling ``v``. The paper lowers it on a cubic schedule.

Departures from the paper: masks change when the caller says so, not at every step, and scores need not start equal.
The paper starts from a model that has yet to learn the task. One that equals its teacher has next to no gradient, and
with equal scores it would lose weights at random.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

Tensors = Mapping[str, Tensor]  # by the name of the layer


class MaskedLinear(nn.Module):
    """Replaces a linear layer during training. It holds only the nonzero weights, so a zero stays a zero."""

    keep: Tensor  # M, for each of the values
    positions: Tensor  # of the values in the flattened matrix

    def __init__(self, layer: nn.Linear, saliency: Tensor | None = None) -> None:
        """The scores start at the logarithm of ``saliency``, which has the weight's shape. Ones give the paper's start.

        Without ``saliency`` there are no scores, and the caller sets ``keep`` by some other rule.
        """
        super().__init__()
        present = layer.weight != 0
        self.shape, self.bias = layer.weight.shape, layer.bias
        self.values = nn.Parameter(layer.weight.detach()[present], layer.weight.requires_grad)
        self.scores = None if saliency is None else nn.Parameter(saliency[present].clamp(min=1e-30).log())
        self.register_buffer("positions", present.flatten().nonzero()[:, 0])
        self.register_buffer("keep", torch.ones_like(self.values))

    def masked_values(self) -> Tensor:
        if self.scores is None or not self.scores.requires_grad:
            return self.values * self.keep
        straight_through = self.keep + (self.scores - self.scores.detach())  # the value of M, the gradient of S
        return self.values * straight_through

    @property
    def weight(self) -> Tensor:
        whole = self.values.new_zeros(self.shape.numel()).scatter(0, self.positions, self.masked_values())
        return whole.view(self.shape)

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight, self.bias)

    def as_linear(self) -> nn.Linear:
        """An ordinary layer with zeros in it, for when training has ended."""
        layer = nn.Linear(self.shape[1], self.shape[0], bias=False, device="meta")
        layer.weight = nn.Parameter(self.weight.detach() + 0.0, self.values.requires_grad)  # + 0.0 makes -0.0 plain 0.0
        layer.bias = self.bias
        return layer


def top_v(scores: Tensors, v: float) -> Tensors:
    """The paper's ``Top_v``: in each layer, True at the share ``v`` of its scores that are highest."""
    return {name: s.argsort(descending=True).argsort() < round(v * len(s)) for name, s in scores.items()}


def update_masks(
    layers: Mapping[str, MaskedLinear], v: float, select: Callable[[Tensors, float], Tensors] = top_v
) -> None:
    """Set each layer's mask from the scores. Another ``select`` can apply one global threshold to all the layers."""
    scores = {name: layer.scores.detach() for name, layer in layers.items() if layer.scores is not None}
    for name, keep in select(scores, v).items():
        layers[name].keep.copy_(keep)
