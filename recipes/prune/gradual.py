"""Gradual pruning: a layer computes with ``W * M``, and the mask ``M`` keeps fewer weights as training goes on.

Magnitude pruning (Han et al., 2015; Zhu and Gupta, 2017) keeps the largest ``|W|``.

Movement pruning (Sanh et al., 2020) keeps the largest learned scores ``S``. Top-k has no gradient, so the backward
pass treats ``M`` as if it were ``S``: ``dL/dS = dL/d(W * M) * W``. A score rises while training pushes its weight
away from zero, and a masked weight can come back. Departures from the paper: masks are chosen every few steps and
not at each, they are fixed once the schedule ends, and scores need not start equal. The paper starts from a model
that has yet to learn the task; one that equals its teacher has next to no gradient, and would lose weights at random.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

from recipes.errors import InputError, unknown
from recipes.prune.selection import check_target, cubic_density, encoder_layers, keep_top
from recipes.prune.sparse_product import Pattern, SparseProduct

METHODS = ("magnitude", "movement")
_EVERY = 4  # steps between new masks
_SPARSE_BELOW = 0.25  # above this density the ordinary product is faster


class MaskedLinear(nn.Module):
    """Stands in for a linear layer during training. Only its nonzero weights are held, so a zero stays a zero."""

    keep: Tensor
    positions: Tensor
    why_unsavable = "it is still being pruned. Call the GradualPruning's finish(), or put it among Trainer's callbacks."

    def __init__(self, layer: nn.Linear, saliency: Tensor | None = None) -> None:
        """With ``saliency``, one for each weight, scores are learned and start at its logarithm."""
        super().__init__()
        present = layer.weight != 0
        self.shape, self.bias = layer.weight.shape, layer.bias
        self.values = nn.Parameter(layer.weight.detach()[present], layer.weight.requires_grad)
        self.scores = None if saliency is None else nn.Parameter(saliency[present].clamp(min=1e-30).log())
        self.register_buffer("positions", present.flatten().nonzero()[:, 0])
        self.register_buffer("keep", torch.ones_like(self.values))
        self.pattern = Pattern.of(present) if 0 < len(self.values) < _SPARSE_BELOW * present.numel() else None

    def importance(self) -> Tensor:
        return self.values.detach().abs() if self.scores is None else self.scores.detach()

    def masked_values(self) -> Tensor:
        if self.scores is None or not self.scores.requires_grad:
            return self.values * self.keep
        return self.values * (self.keep + (self.scores - self.scores.detach()))  # the value of M, the gradient of S

    @property
    def weight(self) -> Tensor:
        whole = self.values.new_zeros(self.shape.numel()).scatter(0, self.positions, self.masked_values())
        return whole.view(self.shape)

    def forward(self, x: Tensor) -> Tensor:
        if self.pattern is None or not x.is_cpu or torch.is_autocast_enabled("cpu"):
            return functional.linear(x, self.weight, self.bias)
        y = SparseProduct.apply(x.flatten(0, -2), self.masked_values(), self.pattern).unflatten(0, x.shape[:-1])
        return y if self.bias is None else y + self.bias

    def as_linear(self) -> nn.Linear:
        layer = nn.Linear(self.shape[1], self.shape[0], bias=False, device="meta")
        layer.weight = nn.Parameter(self.weight.detach() + 0.0, self.values.requires_grad)  # + 0.0 makes -0.0 plain 0.0
        layer.bias = self.bias
        return layer


class GradualPruning(transformers.TrainerCallback):
    """Puts masked layers into ``model``, which is changed, and takes them out again when training ends.

    Make it before the Trainer, so that the optimizer finds the new parameters.
    """

    def __init__(
        self,
        model: nn.Module,
        density: float,
        *,
        method: str = "movement",
        scope: str = "global",
        floor: float = 0.0,
        saliency: Mapping[str, Tensor] | None = None,
        ramp: tuple[float, float] = (0.05, 0.6),
    ) -> None:
        """Movement's scores start from ``saliency``, by layer name, or else from the magnitudes.

        The density falls between the two shares of the training in ``ramp``. Equal scores need a late one.
        """
        check_target(density, scope, floor)
        if not 0 <= ramp[0] < ramp[1] <= 1:
            raise InputError(f"ramp={ramp!r} is not two rising shares of the training, such as (0.1, 0.7).")
        if method not in METHODS:
            raise unknown("method", method, METHODS)
        self.model, self.density, self.scope, self.floor, self.ramp = model, density, scope, floor, ramp
        self.layers: dict[str, MaskedLinear] = {}
        for name, layer in encoder_layers(model).items():
            first = layer.weight.detach().abs() if saliency is None else saliency[name]
            self.layers[name] = MaskedLinear(layer, first if method == "movement" else None)
            model.set_submodule(name, self.layers[name])
        self.sizes = {name: layer.shape.numel() for name, layer in self.layers.items()}
        self.start = sum(len(layer.values) for layer in self.layers.values()) / sum(self.sizes.values())
        self.fixed = self.start <= density

    def scores(self) -> list[nn.Parameter]:
        return [layer.scores for layer in self.layers.values() if layer.scores is not None]

    def optimizer(self, learning_rate: float, score_rate: float = 1e-2) -> torch.optim.Optimizer:
        """Adam for the model's trainable parameters. Scores are on another scale, so they have a rate of their own."""
        scores = {id(scores) for scores in self.scores()}
        weights = [p for p in self.model.parameters() if p.requires_grad and id(p) not in scores]
        groups: list[dict[str, Any]] = [{"params": weights}, {"params": self.scores(), "lr": score_rate}]
        return torch.optim.Adam(groups, lr=learning_rate, fused=True)

    def advance(self, progress: float) -> None:
        """Choose the masks for this share of the schedule. At 1 they are final."""
        if self.fixed:
            return
        importance = {name: layer.importance() for name, layer in self.layers.items()}
        density = cubic_density(progress, max(self.start, self.density), self.density)
        for name, keep in keep_top(importance, density, scope=self.scope, floor=self.floor, sizes=self.sizes).items():
            self.layers[name].keep.copy_(keep)
        if progress >= 1:
            self._fix()

    def finish(self) -> None:
        """Leave ordinary linear layers with zeros in them."""
        self.advance(1)
        for name, layer in self.layers.items():
            self.model.set_submodule(name, layer.as_linear())

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if args.load_best_model_at_end:
            raise InputError("load_best_model_at_end would bring back a model from before the pruning. Turn it off.")
        scores = {id(scores) for scores in self.scores()}
        groups = [{id(parameter) for parameter in group["params"]} for group in kwargs["optimizer"].param_groups]
        if any(group & scores and group - scores for group in groups):
            raise InputError(
                "At the weights' learning rate, movement's scores would hardly move. "
                "Give Trainer optimizers=(pruning.optimizer(learning_rate), None)."
            )
        if state.global_step and self._progress((state.global_step - 1) // _EVERY * _EVERY, state.max_steps) >= 1:
            self._fix()  # the checkpoint that training resumes from has the final masks

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        progress = self._progress(state.global_step, state.max_steps)
        if progress > 0 and state.global_step % _EVERY == 0:
            self.advance(progress)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.finish()

    def _progress(self, step: int, steps: int) -> float:
        return (step / steps - self.ramp[0]) / (self.ramp[1] - self.ramp[0])

    def _fix(self) -> None:
        self.fixed = True
        for scores in self.scores():
            scores.requires_grad_(False)
