"""How much the task's outputs move when a layer's weights do, to second order.

For a change ``D`` to the weights of ``y = x @ W.T``, K-FAC (Martens and Grosse, 2015) puts the loss at
``trace(G @ D @ H @ D.T)``. ``H`` is the covariance of the inputs ``x``: it knows which can stand in for each other.
``G`` is the second moment of the gradient at ``y``: it knows which directions the rest of the model reads.
SparseGPT (Frantar and Alistarh, 2023) uses ``H`` alone, and so guards outputs that the task never looks at.

Two departures. Tokens count by the length of their gradient, so padding, and all but the first token of a
classifier's last layer, count for nothing. Gradients are those of the logits and need no labels.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from recipes import progress
from recipes.errors import InputError
from recipes.prune.selection import encoder_layers
from recipes.training.calibration import add_gram
from recipes.training.distillation import TEMPERATURE, task_logits

# A few thousand tokens leave many directions unseen, and those must not look free. For G, and for H:
_LEAST_DIAGONAL, _DAMPING = (0.1, 1e-3), (0.1, 0.03)


class Factor(NamedTuple):
    """``G`` or ``H`` as ``U @ basis @ diag(values) @ basis.T @ U``, where ``U = diag(units)`` carries its diagonal."""

    units: Tensor
    values: Tensor
    basis: Tensor


class Curvature(NamedTuple):
    outputs: Factor  # G
    inputs: Factor  # H
    mean: Tensor  # of the inputs, which a bias can absorb; zero for a layer without one


class _Sums:
    """Running sums for one layer. Only the upper triangles of the two matrices are filled."""

    def __init__(self, layer: nn.Linear) -> None:
        outputs, inputs = layer.weight.shape
        self._xx, self._gg = layer.weight.new_zeros(inputs, inputs), layer.weight.new_zeros(outputs, outputs)
        self._x, self._weight, self._squares = layer.weight.new_zeros(inputs), 0.0, 0.0
        self._centred = layer.bias is not None

    def add(self, x: Tensor, gradient: Tensor) -> None:
        """``x`` is (tokens, inputs) and ``gradient`` is (tokens, outputs)."""
        length = gradient.norm(dim=1, keepdim=True)
        x, gradient, length = (part[length[:, 0] != 0] for part in (x, gradient, length))
        add_gram(self._xx, x * length.sqrt())
        add_gram(self._gg, gradient / length.sqrt())
        self._x += (x * length).sum(0)
        self._weight += float(length.sum())
        self._squares += float(length.square().sum())

    def curvature(self) -> Curvature:
        if not math.isfinite(self._squares):
            raise InputError("The model's gradients are not finite. Check that it gives finite logits on this data.")
        weight = self._weight or 1.0
        mean = self._x / weight if self._centred else torch.zeros_like(self._x)
        matrices = self._gg * (self._squares / weight), self._xx / weight - torch.outer(mean, mean)
        outputs, inputs = map(_factor, matrices, _LEAST_DIAGONAL, _DAMPING)
        return Curvature(outputs, inputs, mean)


def measure_curvature(
    model: Any, batches: Iterable[Mapping[str, Tensor]], outputs: Sequence[str] = ("logits",), seed: int = 0
) -> dict[str, Curvature]:
    """One forward and one backward pass a batch, for a model in eval mode. Memory doesn't grow with the batches."""
    layers = encoder_layers(model)
    sums = {name: _Sums(layer) for name, layer in layers.items()}
    calls: list[tuple[str, Tensor, Tensor]] = []
    generator = torch.Generator().manual_seed(seed)

    def record(name: str) -> Any:
        return lambda _, inputs, y: calls.append((name, inputs[0].detach(), y.requires_grad_()))

    with ExitStack() as hooks, torch.enable_grad(), progress.bar("Measuring the curvature", None, "token") as bar:
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_hook(record(name)))
        for batch in batches:
            inputs = {name: value.to(model.device) for name, value in batch.items()}
            heads = task_logits(model(**inputs, return_dict=True), outputs, inputs["attention_mask"])
            probe = torch.stack([(z * _direction(z.detach(), generator)).sum() for z in heads]).sum()
            gradients = torch.autograd.grad(probe, [y for *_, y in calls], materialize_grads=True)
            by_row = [g.ndim == 3 and len(g) == len(heads[0]) for g in gradients]
            # A few texts on the edge between two answers would otherwise outweigh all the rest.
            rows = [g.square().sum((1, 2), keepdim=True) for g, fits in zip(gradients, by_row, strict=True) if fits]
            temper = sum(rows, torch.tensor(1e-30, device=model.device)) ** 0.25
            for (name, x, _), g, fits in zip(calls, gradients, by_row, strict=True):
                sums[name].add(x.flatten(0, -2), (g / (temper if fits else temper.mean())).flatten(0, -2))
            calls.clear()
            bar.update(int(inputs["attention_mask"].sum()))
    with progress.waiting("Factoring the curvature"):
        return {name: sums.pop(name).curvature() for name in layers}


def _direction(logits: Tensor, generator: torch.Generator) -> Tensor:
    """For each row, a random unit vector along which the answers that the model finds likely trade places."""
    if logits.shape[1] == 1:
        return torch.ones_like(logits)
    p = (logits / TEMPERATURE).softmax(dim=1)
    noise = p.sqrt() * torch.randn(logits.shape, generator=generator).to(logits.device)
    return nn.functional.normalize(noise - p * noise.sum(dim=1, keepdim=True), dim=1)


def _factor(matrix: Tensor, least: float, damping: float) -> Factor:
    diagonal = matrix.diagonal().clamp(min=0)
    units = (diagonal + least * diagonal.mean() + 1e-20).sqrt()
    scaled = matrix / units / units[:, None]
    scaled.diagonal().fill_(1)
    values, basis = torch.linalg.eigh(scaled if matrix.is_cuda else scaled.cpu(), UPLO="U")  # Apple's GPUs have none
    return Factor(units, ((1 - damping) * values.clamp(min=0) + damping).to(matrix.device), basis.to(matrix.device))
