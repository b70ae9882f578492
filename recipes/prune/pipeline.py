"""Unstructured pruning of a model: second-order pruning in one shot, then gradual pruning and distillation."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from recipes import processes, progress
from recipes.data import Data, load_data, sample_rows
from recipes.errors import InputError, python_number, require_counts, require_positive, require_seed, unknown
from recipes.models import Checkpoint, Model, answers_questions, for_inference, load_checkpoint
from recipes.prune import second_order
from recipes.prune.gradual import METHODS, GradualPruning, distil
from recipes.prune.magnitude import keep_top
from recipes.prune.second_order import Curvature, factor
from recipes.prune.selection import check_target, encoder_density, encoder_layers
from recipes.training import Examples
from recipes.training.calibration import ForwardPass, Moments, calibrate
from recipes.training.distillation import HIDDEN_WEIGHT, task_logits
from recipes.training.trainer import launched, require_empty, save_checkpoint

FLOOR = 0.05  # under the global threshold, each matrix keeps at least this share of the density
HEAD_START = 1.5  # a gradual method begins at this many times the final density


def prune_model(
    model: Model,
    data: Data,
    density: float = 0.1,
    *,
    method: str = "second_order",
    start: float | None = None,
    scope: str = "global",
    floor: float = FLOOR,
    steps: int = 300,
    batch_size: int | None = None,
    learning_rate: float = 1e-4,
    hidden_weight: float = HIDDEN_WEIGHT,
    calibration_tokens: int = 24_000,
    tokenizer: Any = None,
    max_length: int | None = None,
    out: str | os.PathLike[str] | None = None,
    seed: int = 0,
) -> Checkpoint:
    """A copy of a fine-tuned model with ``density`` of its encoder's weights left, and zeros for the rest.

    "second_order" prunes straight to ``density``, guided by ``calibration_tokens`` of the ``train`` split, and then
    trains what is left for ``steps`` to imitate the given model. With "magnitude" or "movement" it prunes only to
    ``start``, and that method does the rest during the training; ``start=1`` is the method alone, as in its paper.
    No label is read. ``out``, a new or empty folder, receives the result.
    """
    check_target(density, scope, floor)
    _check(density, start, method, steps, hidden_weight)
    gradual = method in METHODS
    start = start or (min(1.0, HEAD_START * density) if gradual else density)
    require_counts(batch_size=batch_size, calibration_tokens=calibration_tokens, max_length=max_length)
    require_positive(learning_rate=learning_rate)
    require_seed(seed)
    seed, steps, density, start, floor = map(python_number, (seed, steps, density, start, floor))
    learning_rate, hidden_weight, max_length = map(python_number, (learning_rate, hidden_weight, max_length))
    if out is not None:
        require_empty(Path(out).expanduser())
    splits = load_data(data)
    if "train" not in splits:
        raise InputError("Pruning learns from a 'train' split, and the data has none. Pass the rows to learn from.")
    dense = load_checkpoint(model, tokenizer)
    batch_size = batch_size or (6 if answers_questions(dense.model) else 32)  # about a thousand tokens
    if (found := encoder_density(dense.model)) <= density:
        raise InputError(f"{dense.name} has {found:.1%} of its encoder left already. Pass a lower density, or save it.")
    device = launched().device
    rows = sample_rows(splits["train"], max(steps * batch_size * processes.count(), calibration_tokens // 2), seed)
    examples = Examples.of(dense, rows, max_length)
    student = copy.deepcopy(dense.model).to(device)
    scores = None
    if start < 1:
        curvature = measure_curvature(student, examples.sample(calibration_tokens, seed), examples.outputs, seed)
        prune_second_order(student, curvature, start, scope=scope, floor=floor)
        processes.copy_from_main(student.parameters())  # unlike machines round differently, and so prune differently
        scores = saliency(student, curvature) if method == "movement" else None
        del curvature
    with ExitStack() as saved:
        if steps:
            kind = method if gradual else "magnitude"  # the masks are final already
            pruning = GradualPruning(student, density, method=kind, scope=scope, floor=floor, saliency=scores)
            student = distil(
                pruning,
                dense.model,
                examples,
                steps,
                batch_size=batch_size,
                learning_rate=learning_rate,
                hidden_weight=hidden_weight,
                seed=seed,
                until=saved,
            )
        if not all(layer.weight.isfinite().all() for layer in encoder_layers(student).values()):
            raise InputError(
                f"Pruning ended in weights that are not finite. Check {dense.name}, or lower learning_rate."
            )
        pruned = Checkpoint(f"{dense.name}, pruned to {density * 100:g}%", for_inference(student), dense.tokenizer)
        if out is not None:
            save_checkpoint(pruned, Path(out).expanduser())
    return pruned


def measure_curvature(
    model: Any, batches: Iterable[Mapping[str, Tensor]], outputs: Sequence[str] = ("logits",), seed: int = 0
) -> dict[str, Curvature]:
    """Each layer's K-FAC factors, for a model in eval mode on any device. ``batches`` are the calibration set."""
    layers = encoder_layers(model)

    def forward(batch: Mapping[str, Tensor]) -> ForwardPass:
        inputs = {name: value.to(model.device) for name, value in batch.items()}
        logits = task_logits(model(**inputs, return_dict=True), outputs, mask := inputs["attention_mask"])
        bar.update(int(mask.sum()))
        return ForwardPass(torch.stack(logits, dim=1) if len(logits) > 1 else logits[0], mask.bool())

    with progress.bar("Collecting calibration statistics", None, "token") as bar:
        moments, _ = calibrate(model, batches, forward, layers.values(), seed)
    with progress.waiting("Factoring the Hessians"):
        return {name: _curvature(layer, moments.pop(layer, None)) for name, layer in layers.items()}


def _curvature(layer: nn.Linear, moments: Moments | None) -> Curvature:
    moments = moments or Moments(layer.in_features, layer.out_features)  # the model may never have called the layer
    fisher, hessian, mean = (x.to(layer.weight) for x in (moments.curvature(), moments.covariance(), moments.mean()))
    if layer.bias is None:  # nothing can absorb the inputs' mean, so it counts in the Hessian
        hessian, mean = hessian + torch.outer(mean, mean), torch.zeros_like(mean)
    return Curvature(factor(fisher, floor=0.1, damping=0.1), factor(hessian, floor=1e-3, damping=0.03), mean)


def prune_second_order(
    model: nn.Module,
    curvature: Mapping[str, Curvature],
    density: float,
    *,
    scope: str = "global",
    floor: float = 0.0,
    rounds: int = second_order.ROUNDS,
) -> None:
    """Prune and refit ``model``, which is changed."""
    layers = {name: (layer.weight, layer.bias) for name, layer in encoder_layers(model).items()}
    with progress.bar("Pruning and refitting", rounds, "round") as bar:
        second_order.prune(layers, curvature, density, rounds, partial(keep_top, scope=scope, floor=floor), bar.update)


def saliency(model: nn.Module, curvature: Mapping[str, Curvature]) -> dict[str, Tensor]:
    """By layer name, the root of the loss from removing each weight with no refit, not even of the bias."""
    layers = encoder_layers(model).items()
    return {name: second_order.saliency(layer.weight.detach(), curvature[name]) for name, layer in layers}


def _check(density: float, start: float | None, method: str, steps: int, hidden: float) -> None:
    if method not in ("second_order", *METHODS):
        raise unknown("method", method, ("second_order", *METHODS))
    if start is not None and method not in METHODS:
        raise InputError(f"start is where a gradual method begins. Leave it out, or pass a method from {METHODS}.")
    if start is not None and (isinstance(start, bool) or not (isinstance(start, Real) and density < start <= 1)):
        raise InputError(f"start={start!r} is outside ({density}, 1]. Training can only lower the density from there.")
    if isinstance(steps, bool) or not isinstance(steps, Integral) or steps < 0:
        raise InputError(f"steps={steps!r} is not a count; pass a whole number, or 0 for no training.")
    if not steps and method in METHODS:
        raise InputError(f"{method} pruning happens during training. Pass steps above 0, or method='second_order'.")
    if isinstance(hidden, bool) or not isinstance(hidden, Real) or not 0 <= hidden < float("inf"):
        raise InputError(f"hidden_weight={hidden!r} is out of range; pass a number from 0 up.")
