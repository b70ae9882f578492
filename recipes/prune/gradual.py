"""Gradual pruning: a Trainer callback that prunes by magnitude or movement, and distillation with that callback."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from recipes.errors import InputError, unknown
from recipes.prune.magnitude import cubic_density, keep_top, magnitude_masks
from recipes.prune.movement import update_masks
from recipes.prune.selection import check_target, encoder_layers
from recipes.prune.sparse_product import SparseMaskedLinear
from recipes.training import Examples
from recipes.training.distillation import HIDDEN_WEIGHT
from recipes.training.trainer import launched, train

METHODS = ("magnitude", "movement")
_EVERY = 4  # steps between new masks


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
        self.method = method
        self.layers: dict[str, SparseMaskedLinear] = {}
        for name, layer in encoder_layers(model).items():
            first = layer.weight.detach().abs() if saliency is None else saliency[name]
            self.layers[name] = SparseMaskedLinear(layer, first if method == "movement" else None)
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
        density = cubic_density(progress, max(self.start, self.density), self.density)
        options: dict[str, Any] = {"scope": self.scope, "floor": self.floor, "sizes": self.sizes}
        if self.method == "movement":
            update_masks(self.layers, density, partial(keep_top, **options))
        else:
            weights = {name: layer.values for name, layer in self.layers.items()}
            for name, keep in magnitude_masks(weights, density, **options).items():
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


def distil(
    pruning: GradualPruning,
    teacher: Any,
    examples: Examples,
    steps: int,
    *,
    batch_size: int = 32,
    learning_rate: float = 1e-4,
    hidden_weight: float = HIDDEN_WEIGHT,
    seed: int = 0,
    until: ExitStack | None = None,
) -> Any:
    """Train and prune ``pruning.model`` towards ``teacher``, and return it. Embeddings stay as they are.

    ``until`` keeps the training checkpoint, as in ``train``.
    """
    student = pruning.model.to(launched().device)
    for module in student.modules():
        for parameter in module.parameters(recurse=False):
            parameter.requires_grad_(not isinstance(module, nn.Embedding))
    return train(
        student,
        examples.inputs,
        batch_size,
        {"max_steps": steps, "warmup_steps": 0.05, "seed": seed},
        key=(pruning.density, pruning.scope, pruning.floor, pruning.ramp, learning_rate, hidden_weight),
        until=until,
        teacher=teacher,
        outputs=examples.outputs,
        hidden_weight=hidden_weight,
        processing_class=examples.tokenizer,
        callbacks=[pruning],
        optimizers=(pruning.optimizer(learning_rate), None),
    ).requires_grad_()
